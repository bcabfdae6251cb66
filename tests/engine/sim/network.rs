//! The links between machines, and their faults. As with TCP, messages arrive in order, and a cut
//! link holds them back until it is mended.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use corelane::ids::NodeId;
use corelane::log::Signal;

use super::Clock;
use super::threads::Thread;

/// The longest delay of a retransmitted packet, or of the news that a connection has broken.
const DELAY_MAX: Duration = Duration::from_millis(600);

pub struct Network {
    pub clock: Rc<Clock>,
    pub latency_max: Cell<Duration>,
    /// The share of messages that take up to `DELAY_MAX`.
    pub delay_rate: Cell<f32>,
    random: RefCell<fastrand::Rng>,
    /// The sender and the receiver of each link that passes nothing.
    cuts: RefCell<Vec<(NodeId, NodeId)>>,
    /// Machines without power, which neither close nor refuse a connection.
    dark: RefCell<Vec<NodeId>>,
    mended: RefCell<Signal>,
    pipes: RefCell<Vec<Weak<dyn Breakable>>>,
}

impl Network {
    /// A network without latency.
    pub fn new(clock: Rc<Clock>, seed: u64) -> Self {
        Self {
            clock,
            latency_max: Cell::default(),
            delay_rate: Cell::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            cuts: RefCell::default(),
            dark: RefCell::default(),
            mended: RefCell::default(),
            pipes: RefCell::default(),
        }
    }

    pub fn cut(&self, links: &[(NodeId, NodeId)]) {
        self.cuts.borrow_mut().extend(links);
    }

    /// Undoes one [`Self::cut`], but not another of the same links.
    pub fn mend(&self, links: &[(NodeId, NodeId)]) {
        let mut cuts = self.cuts.borrow_mut();
        for link in links {
            let at = cuts.iter().position(|cut| cut == link).expect("it was cut");
            cuts.swap_remove(at);
        }
        self.mended.borrow_mut().raise();
    }

    pub fn set_dark(&self, node: NodeId, is_dark: bool) {
        let mut dark = self.dark.borrow_mut();
        dark.retain(|&other| other != node);
        dark.extend(is_dark.then_some(node));
        self.mended.borrow_mut().raise();
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        std::future::poll_fn(|cx| {
            self.mended.borrow_mut().register(cx.waker());
            if holds() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Breaks every connection of `node`. Each end finds out in its own time.
    pub fn reset(&self, node: NodeId) {
        self.pipes.borrow().iter().filter_map(Weak::upgrade).for_each(|p| p.sever(self, node));
    }

    /// Closes every connection of a process that has died, whoever still refers to it.
    pub fn close_all(&self, node: NodeId) {
        self.pipes.borrow().iter().filter_map(Weak::upgrade).for_each(|p| p.close(self, node));
    }

    /// Returns the caller's end and the callee's, or `None` if the machine does not answer in time.
    pub async fn connect<A: 'static, B: 'static>(
        self: &Rc<Self>,
        from: NodeId,
        to: NodeId,
        timeout: Duration,
    ) -> Option<(End<A, B>, End<B, A>)> {
        self.clock.sleep(self.latency()).await;
        let passes = || !self.is_cut(from, to) && !self.is_cut(to, from) && !self.is_dark(to);
        if !passes() {
            self.clock.within(timeout, self.until(passes)).await?;
        }
        let (there, back) = (self.pipe(from, to), self.pipe(to, from));
        let caller = End { network: self.clone(), out: there.clone(), inbound: back.clone() };
        Some((caller, End { network: self.clone(), out: back, inbound: there }))
    }

    fn pipe<T: 'static>(&self, from: NodeId, to: NodeId) -> Rc<Pipe<T>> {
        let (queue, reader, writer, is_abandoned) = Default::default();
        let pipe = Rc::new(Pipe { from, to, queue, reader, writer, is_abandoned });
        let mut pipes = self.pipes.borrow_mut();
        pipes.retain(|pipe| pipe.strong_count() > 0);
        pipes.push(Rc::downgrade(&pipe) as Weak<dyn Breakable>);
        pipe
    }

    fn is_cut(&self, from: NodeId, to: NodeId) -> bool {
        self.cuts.borrow().contains(&(from, to))
    }

    fn is_dark(&self, node: NodeId) -> bool {
        self.dark.borrow().contains(&node)
    }

    fn up_to(&self, most: Duration) -> Duration {
        Duration::from_micros(self.random.borrow_mut().u64(..=most.as_micros() as u64))
    }

    fn latency(&self) -> Duration {
        let is_delayed = self.random.borrow_mut().f32() < self.delay_rate.get();
        self.up_to(if is_delayed { DELAY_MAX } else { self.latency_max.get() })
    }
}

/// One direction of a connection.
struct Pipe<T> {
    from: NodeId,
    to: NodeId,
    /// Each with its time of arrival. `None` is the end, and is never taken out.
    queue: RefCell<VecDeque<(Instant, Option<T>)>>,
    reader: RefCell<Option<Waker>>,
    /// A sender that waits for the receiver to read or to close.
    writer: RefCell<Signal>,
    /// The receiver has closed its end.
    is_abandoned: Cell<bool>,
}

impl<T> Pipe<T> {
    fn push(&self, clock: &Clock, delay: Duration, message: Option<T>) {
        let (mut queue, mut at) = (self.queue.borrow_mut(), clock.now() + delay);
        match queue.back() {
            Some((_, None)) => return,
            Some((last, _)) => at = at.max(*last),
            None => {}
        }
        queue.push_back((at, message));
        if let Some(reader) = &*self.reader.borrow() {
            clock.wake_at(at, reader);
        }
    }

    fn register_reader(&self, cx: &Context<'_>, clock: &Clock) {
        let mut reader = self.reader.borrow_mut();
        if !reader.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
            self.queue.borrow().iter().for_each(|(at, _)| clock.wake_at(*at, cx.waker()));
            *reader = Some(cx.waker().clone());
        }
    }

    fn has_arrived(&self, cx: &Context<'_>, network: &Network, at: Instant) -> bool {
        let is_cut = network.is_cut(self.from, self.to);
        if is_cut {
            network.mended.borrow_mut().register(cx.waker());
        }
        !is_cut && at <= network.clock.now()
    }

    fn abandon(&self) {
        self.is_abandoned.set(true);
        Thread::Kernel.run(|| self.writer.borrow_mut().raise());
    }

    fn finish(&self, network: &Network) {
        if !network.is_dark(self.from) {
            self.push(&network.clock, network.latency(), None);
        }
    }
}

trait Breakable {
    fn sever(&self, network: &Network, node: NodeId);
    fn close(&self, network: &Network, node: NodeId);
}

impl<T> Breakable for Pipe<T> {
    fn sever(&self, network: &Network, node: NodeId) {
        if node != self.from && node != self.to {
            return;
        }
        let in_flight = self.queue.take();
        let (kept, is_late) = {
            let mut random = network.random.borrow_mut();
            (random.usize(..=in_flight.len()), random.bool())
        };
        let delay = if is_late { network.up_to(DELAY_MAX) } else { Duration::ZERO };
        let delivered = in_flight.into_iter().take(kept).map(|(_, message)| message);
        delivered.chain([None]).for_each(|message| self.push(&network.clock, delay, message));
    }

    fn close(&self, network: &Network, node: NodeId) {
        if node == self.to {
            self.abandon();
        } else if node == self.from {
            self.finish(network);
        }
    }
}

/// Sends `S` and receives `R`. Dropping it closes the connection.
pub struct End<S, R> {
    network: Rc<Network>,
    out: Rc<Pipe<S>>,
    inbound: Rc<Pipe<R>>,
}

impl<S, R> End<S, R> {
    pub fn send(&self, message: S) {
        if self.out.is_abandoned.get() {
            // The other machine answers with a reset.
            self.inbound.finish(&self.network);
        } else {
            self.out.push(&self.network.clock, self.network.latency(), Some(message));
        }
    }

    /// `None` once the connection has ended. Only the last task to call it is woken.
    pub fn poll_receive(&self, cx: &Context<'_>) -> Poll<Option<R>> {
        let (network, pipe) = (&self.network, &self.inbound);
        pipe.register_reader(cx, &network.clock);
        let mut queue = pipe.queue.borrow_mut();
        match queue.front().filter(|(at, _)| pipe.has_arrived(cx, network, *at)) {
            None => Poll::Pending,
            Some((_, None)) => Poll::Ready(None),
            Some(_) => Poll::Ready(queue.pop_front().and_then(|(_, message)| message)),
        }
    }

    pub async fn receive(&self) -> Option<R> {
        std::future::poll_fn(|cx| self.poll_receive(cx)).await
    }

    /// The total `size` of the messages that have arrived and have not been received.
    pub fn arrived(&self, size: impl Fn(&R) -> usize) -> usize {
        let (network, pipe) = (&self.network, &self.inbound);
        let (queue, is_cut) = (pipe.queue.borrow(), network.is_cut(pipe.from, pipe.to));
        let arrived = queue.iter().take_while(|(at, _)| !is_cut && *at <= network.clock.now());
        arrived.flat_map(|(_, message)| message).map(size).sum()
    }

    /// Whether this end has learnt that the connection has ended, even behind unread messages.
    pub fn has_ended(&self, cx: &Context<'_>) -> bool {
        let (network, pipe) = (&self.network, &self.inbound);
        pipe.register_reader(cx, &network.clock);
        let queue = pipe.queue.borrow();
        queue.back().is_some_and(|(at, last)| last.is_none() && pipe.has_arrived(cx, network, *at))
    }

    /// Wakes the task when the other end calls [`Self::wake_sender`], or is found to be closed.
    pub fn wait_to_send(&self, cx: &Context<'_>) {
        self.out.writer.borrow_mut().register(cx.waker());
        if self.out.is_abandoned.get() {
            // TCP probes a full window, and gets a reset as soon as the machine has power.
            self.network.mended.borrow_mut().register(cx.waker());
            self.inbound.finish(&self.network);
        }
    }

    pub fn wake_sender(&self) {
        Thread::Kernel.run(|| self.inbound.writer.borrow_mut().raise());
    }

    pub fn close(&self) {
        self.inbound.abandon();
        self.out.finish(&self.network);
    }
}

impl<S, R> Drop for End<S, R> {
    fn drop(&mut self) {
        self.close();
    }
}

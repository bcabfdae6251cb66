//! Connections that behave as TCP's do: what arrives is in order, and a cut link holds it back.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use corelane::ids::NodeId;
use corelane::log::Signal;

use super::Clock;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);
/// For a lost packet, and for the last words of a broken connection.
const DELAY_MAX: Duration = Duration::from_millis(600);

pub struct Network {
    pub clock: Rc<Clock>,
    pub latency_max: Cell<Duration>,
    /// The share of messages that take up to `DELAY_MAX`.
    pub delay_rate: Cell<f32>,
    random: RefCell<fastrand::Rng>,
    /// From whom to whom nothing passes.
    cuts: RefCell<Vec<(NodeId, NodeId)>>,
    /// Machines without power, which neither close nor refuse a connection.
    dark: RefCell<Vec<NodeId>>,
    mended: RefCell<Signal>,
    mendings: Cell<u64>,
    pipes: RefCell<Vec<Weak<dyn Breakable>>>,
}

impl Network {
    /// At first without any delay.
    pub fn new(clock: Rc<Clock>, seed: u64) -> Self {
        Self {
            clock,
            latency_max: Cell::default(),
            delay_rate: Cell::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            cuts: RefCell::default(),
            dark: RefCell::default(),
            mended: RefCell::default(),
            mendings: Cell::new(0),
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
        self.mendings.update(|count| count + 1);
    }

    pub fn set_dark(&self, node: NodeId, is_dark: bool) {
        let mut dark = self.dark.borrow_mut();
        dark.retain(|&other| other != node);
        dark.extend(is_dark.then_some(node));
        self.mended.borrow_mut().raise();
        self.mendings.update(|count| count + 1);
    }

    /// Before another attempt to connect. It ends early if that may now succeed, so that a test
    /// need not move the clock for it.
    pub async fn pause(&self, time: Duration) {
        let known = self.mendings.get();
        self.clock.within(time, self.until(|| self.mendings.get() > known)).await;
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

    /// The caller's end and the callee's. `None`, after a while, if the machine does not answer.
    pub async fn connect<A: 'static, B: 'static>(
        self: &Rc<Self>,
        from: NodeId,
        to: NodeId,
    ) -> Option<(End<A, B>, End<B, A>)> {
        self.clock.sleep(self.latency()).await;
        let passes = || !self.is_cut(from, to) && !self.is_cut(to, from) && !self.is_dark(to);
        if !passes() {
            self.clock.within(CONNECT_TIMEOUT, self.until(passes)).await?;
        }
        let (there, back) = (self.pipe(from, to), self.pipe(to, from));
        let caller = End { network: self.clone(), out: there.clone(), inbound: back.clone() };
        Some((caller, End { network: self.clone(), out: back, inbound: there }))
    }

    fn pipe<T: 'static>(&self, from: NodeId, to: NodeId) -> Rc<Pipe<T>> {
        let (queue, reader) = Default::default();
        let pipe = Rc::new(Pipe { from, to, queue, reader, is_abandoned: Cell::new(false) });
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
    reader: OnceCell<Waker>,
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
        if let Some(reader) = self.reader.get() {
            clock.wake_at(at, reader);
        }
    }
}

trait Breakable {
    fn sever(&self, network: &Network, node: NodeId);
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
        let last_words = in_flight.into_iter().take(kept).map(|(_, message)| message);
        last_words.chain([None]).for_each(|message| self.push(&network.clock, delay, message));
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
        let network = &self.network;
        if !self.out.is_abandoned.get() {
            self.out.push(&network.clock, network.latency(), Some(message));
        } else if !network.is_dark(self.out.to) {
            self.inbound.push(&network.clock, network.latency(), None);
        }
    }

    /// `None` once the connection has ended. Only one task may ever call it.
    pub fn poll_receive(&self, cx: &Context<'_>) -> Poll<Option<R>> {
        let (network, pipe) = (&self.network, &self.inbound);
        let mut queue = pipe.queue.borrow_mut();
        pipe.reader.get_or_init(|| {
            queue.iter().for_each(|(at, _)| network.clock.wake_at(*at, cx.waker()));
            cx.waker().clone()
        });
        match queue.front().filter(|(at, _)| *at <= network.clock.now()) {
            None => Poll::Pending,
            Some(_) if network.is_cut(pipe.from, pipe.to) => {
                network.mended.borrow_mut().register(cx.waker());
                Poll::Pending
            }
            Some((_, None)) => Poll::Ready(None),
            Some(_) => Poll::Ready(queue.pop_front().and_then(|(_, message)| message)),
        }
    }

    pub async fn receive(&self) -> Option<R> {
        std::future::poll_fn(|cx| self.poll_receive(cx)).await
    }
}

impl<S, R> Drop for End<S, R> {
    fn drop(&mut self) {
        self.inbound.is_abandoned.set(true);
        if !self.network.is_dark(self.out.from) {
            self.out.push(&self.network.clock, self.network.latency(), None);
        }
    }
}

//! Messages to a shard from other threads. A message is a closure that runs on that shard.
//!
//! Calls between shards and their answers travel in batches. A shard gathers them for each other
//! shard, and sends them once its ready tasks have run. So a whole batch costs one message, one
//! wake-up and one task, and no call has memory of its own that another thread must free.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use crossbeam_queue::SegQueue;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use slab::Slab;

use super::schedule::SharedLoad;
use crate::log::Signal;
use crate::runtime::Doorbell;

/// In a long turn, batches are sent each time that connections have moved this many bytes, so that
/// the other shards are not left idle.
const SEND_AFTER_BYTES: usize = 64 << 10;

/// What messages run on. It is the shard, which itself holds a [`Mail`].
pub trait Recipient: Sized + 'static {
    type Doorbell: Doorbell;

    fn mail(&self) -> &Mail<Self>;

    fn spawn(&self, task: impl Future<Output = ()> + 'static);

    /// Called after each message and each call, with nothing borrowed.
    fn after_message(&self);
}

type Message<S> = Box<dyn FnOnce(&Rc<S>) + Send>;

/// A lock-free queue. Its senders bound its length: a connection has only so many requests in
/// flight, and each of those sends at most one message to each shard.
pub struct Mailbox<S: Recipient> {
    messages: SegQueue<Message<S>>,
    pub doorbell: Arc<S::Doorbell>,
    load: SharedLoad,
}

impl<S: Recipient> Default for Mailbox<S> {
    fn default() -> Self {
        let (messages, doorbell, load) = Default::default();
        Self { messages, doorbell, load }
    }
}

impl<S: Recipient> Mailbox<S> {
    pub fn post(&self, message: impl FnOnce(&Rc<S>) + Send + 'static) {
        self.messages.push(Box::new(message));
        self.doorbell.ring();
    }
}

/// Items of one kind for one shard.
trait Batch<S>: Any + Send {
    fn receive(self: Box<Self>, shard: &Rc<S>, sender: usize);
}

struct Call<W> {
    key: usize,
    work: W,
}

struct Return<T> {
    key: usize,
    value: T,
}

impl<S, W, F> Batch<S> for Vec<Call<W>>
where
    S: Recipient,
    W: FnOnce(Rc<S>) -> F + Send + 'static,
    F: Future<Output: Send + 'static> + 'static,
{
    fn receive(self: Box<Self>, shard: &Rc<S>, sender: usize) {
        let start = |Call { key, work }: Call<W>| {
            let outcome = work(shard.clone());
            shard.after_message();
            outcome.map(move |value| Return { key, value })
        };
        let mut running: FuturesUnordered<_> = self.into_iter().map(start).collect();
        let owner = shard.clone();
        shard.spawn(async move {
            while let Some(answer) = running.next().await {
                owner.mail().gather(sender, answer);
            }
        });
    }
}

impl<S: Recipient, T: Send + 'static> Batch<S> for Vec<Return<T>> {
    fn receive(self: Box<Self>, shard: &Rc<S>, _: usize) {
        self.into_iter().for_each(|Return { key, value }| shard.mail().deliver(key, value));
    }
}

/// A shard's unsent batches, as its connections see them.
pub trait Outbox {
    /// Counts bytes that a connection has read or sent.
    fn note_work(&self, bytes: usize);
}

struct Answer<T> {
    value: Option<T>,
    arrived: Signal,
}

/// One shard's access to the mailboxes of all, and the answers that it waits for.
pub struct Mail<S: Recipient> {
    index: usize,
    mailboxes: Arc<[Arc<Mailbox<S>>]>,
    answers: RefCell<Slab<Rc<dyn Any>>>,
    /// For each shard, the batch that is being gathered.
    batches: RefCell<Vec<Option<Box<dyn Batch<S>>>>>,
    has_batches: RefCell<Signal>,
    /// What connections have moved since the oldest batch was begun. `None` if there is none.
    work_bytes: Cell<Option<usize>>,
}

impl<S: Recipient> Outbox for Mail<S> {
    fn note_work(&self, bytes: usize) {
        self.work_bytes.update(|done| done.map(|done| done + bytes));
        if self.work_bytes.get() >= Some(SEND_AFTER_BYTES) {
            self.send_batches();
        }
    }
}

impl<S: Recipient> Mail<S> {
    pub fn new(index: usize, mailboxes: Arc<[Arc<Mailbox<S>>]>) -> Self {
        let batches = RefCell::new(mailboxes.iter().map(|_| None).collect());
        let (answers, has_batches, work_bytes) = Default::default();
        Self { index, mailboxes, answers, batches, has_batches, work_bytes }
    }

    pub fn shard_count(&self) -> usize {
        self.mailboxes.len()
    }

    /// Sends `message` at once, behind what has been gathered for that shard.
    pub fn post(&self, target: usize, message: impl FnOnce(&Rc<S>) + Send + 'static) {
        self.end_batch(target);
        self.mailboxes[target].post(message);
    }

    /// Runs `work` on another shard, and then awaits the future that it returns there.
    pub fn call<W, F>(
        &self,
        target: usize,
        work: W,
    ) -> impl Future<Output = F::Output> + use<S, W, F>
    where
        W: FnOnce(Rc<S>) -> F + Send + 'static,
        F: Future<Output: Send + 'static> + 'static,
    {
        let (key, arrival) = self.expect_answer();
        self.gather(target, Call { key, work });
        arrival
    }

    fn gather<I>(&self, target: usize, item: I)
    where
        Vec<I>: Batch<S>,
    {
        if let Some(batch) = self.batches.borrow_mut()[target].as_deref_mut()
            && let Some(items) = (batch as &mut dyn Any).downcast_mut::<Vec<I>>()
        {
            return items.push(item);
        }
        self.end_batch(target);
        self.batches.borrow_mut()[target] = Some(Box::new(vec![item]));
        if self.work_bytes.get().is_none() {
            self.work_bytes.set(Some(0));
            self.has_batches.borrow_mut().raise();
        }
    }

    /// Puts the batch for `target`, if there is one, in its mailbox without ringing.
    fn end_batch(&self, target: usize) -> bool {
        let Some(batch) = self.batches.borrow_mut()[target].take() else { return false };
        let sender = self.index;
        self.mailboxes[target].messages.push(Box::new(move |shard| batch.receive(shard, sender)));
        true
    }

    fn send_batches(&self) {
        self.work_bytes.set(None);
        for target in (0..self.shard_count()).filter(|&target| self.end_batch(target)) {
            self.mailboxes[target].doorbell.ring();
        }
    }

    /// The task that sends the batches. The first item wakes it, behind all tasks that are ready.
    pub async fn keep_sending(&self) {
        poll_fn(|cx| {
            self.has_batches.borrow_mut().register(cx.waker());
            self.send_batches();
            Poll::Pending
        })
        .await
    }

    /// Posts to every shard, this one included.
    pub fn broadcast(&self, message: impl FnOnce(&Rc<S>) + Copy + Send + 'static) {
        (0..self.shard_count()).for_each(|target| self.post(target, message));
    }

    /// The messages that are here now. Later ones ring the doorbell again, and so wait until the
    /// sockets have had a turn.
    pub fn receive(&self, cx: &Context<'_>) -> impl Iterator<Item = Message<S>> {
        let mailbox = &self.mailboxes[self.index];
        mailbox.doorbell.answer(cx);
        (0..mailbox.messages.len()).map_while(|_| mailbox.messages.pop())
    }

    pub fn own_load(&self) -> &SharedLoad {
        &self.mailboxes[self.index].load
    }

    pub fn all_loads(&self) -> impl Iterator<Item = &SharedLoad> {
        self.mailboxes.iter().map(|mailbox| &mailbox.load)
    }

    /// A key for [`Self::deliver`], and the future of the value that is delivered.
    fn expect_answer<T: 'static>(&self) -> (usize, impl Future<Output = T> + use<S, T>) {
        let answer = Rc::new(RefCell::new(Answer { value: None::<T>, arrived: Signal::default() }));
        let key = self.answers.borrow_mut().insert(answer.clone() as Rc<dyn Any>);
        let arrival = poll_fn(move |cx| {
            let mut answer = answer.borrow_mut();
            answer.value.take().map(Poll::Ready).unwrap_or_else(|| {
                answer.arrived.register(cx.waker());
                Poll::Pending
            })
        });
        (key, arrival)
    }

    fn deliver<T: 'static>(&self, key: usize, value: T) {
        let answer = self.answers.borrow_mut().remove(key);
        let answer = answer.downcast::<RefCell<Answer<T>>>().expect("the key was made for a `T`");
        let mut answer = answer.borrow_mut();
        answer.value = Some(value);
        answer.arrived.raise();
    }

    /// A function that any thread may call, and the future of the value that it is given.
    pub fn answer_slot<T: Send + 'static>(
        &self,
    ) -> (impl FnOnce(T) + Send + use<S, T>, impl Future<Output = T> + use<S, T>) {
        let ((key, arrival), home) = (self.expect_answer(), self.mailboxes[self.index].clone());
        (move |value: T| home.post(move |shard| shard.mail().deliver(key, value)), arrival)
    }
}

//! Messages to a shard from other threads. A message is a closure that runs on that shard.

use std::any::Any;
use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use crossbeam_queue::SegQueue;
use slab::Slab;

use super::schedule::SharedLoad;
use crate::log::Signal;
use crate::runtime::Doorbell;

/// What messages run on. It is the shard, which itself holds a [`Mail`].
pub trait Recipient: Sized + 'static {
    type Doorbell: Doorbell;

    fn mail(&self) -> &Mail<Self>;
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

struct Answer<T> {
    value: Option<T>,
    arrived: Signal,
}

/// One shard's access to the mailboxes of all, and the answers that it waits for.
pub struct Mail<S: Recipient> {
    index: usize,
    mailboxes: Arc<[Arc<Mailbox<S>>]>,
    answers: RefCell<Slab<Rc<dyn Any>>>,
}

impl<S: Recipient> Mail<S> {
    pub fn new(index: usize, mailboxes: Arc<[Arc<Mailbox<S>>]>) -> Self {
        Self { index, mailboxes, answers: RefCell::default() }
    }

    pub fn shard_count(&self) -> usize {
        self.mailboxes.len()
    }

    pub fn post(&self, target: usize, message: impl FnOnce(&Rc<S>) + Send + 'static) {
        self.mailboxes[target].post(message);
    }

    /// Posts to every shard, this one included.
    pub fn broadcast(&self, message: impl FnOnce(&Rc<S>) + Copy + Send + 'static) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(message));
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
    pub fn expect_answer<T: 'static>(&self) -> (usize, impl Future<Output = T> + use<S, T>) {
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

    pub fn deliver<T: 'static>(&self, key: usize, value: T) {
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

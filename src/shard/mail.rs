//! Work handed to a shard from another thread.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use crossbeam_queue::SegQueue;
use futures_util::future::{Either, join_all};

use super::background::PostedTraffic;
use super::state::Shard;
use crate::log::Signal;
use crate::metadata::{Request, Response, Unanswered};
use crate::runtime::{Doorbell as _, Runtime};

type Letter<R> = Box<dyn FnOnce(&Rc<Shard<R>>) + Send>;

/// A lock-free queue. What may be in it is bounded by its senders: each connection has only so
/// many requests in flight, and each of those at most one letter for each shard.
pub struct Mailbox<R: Runtime> {
    letters: SegQueue<Letter<R>>,
    pub doorbell: Arc<R::Doorbell>,
    pub(super) traffic: PostedTraffic,
}

impl<R: Runtime> Default for Mailbox<R> {
    fn default() -> Self {
        let (letters, doorbell, traffic) = Default::default();
        Self { letters, doorbell, traffic }
    }
}

impl<R: Runtime> Mailbox<R> {
    pub fn post(&self, letter: impl FnOnce(&Rc<Shard<R>>) + Send + 'static) {
        self.letters.push(Box::new(letter));
        self.doorbell.ring();
    }
}

struct Answer<T> {
    value: Option<T>,
    arrived: Signal,
}

impl<R: Runtime> Shard<R> {
    pub(super) async fn read_mail(self: Rc<Self>) {
        let mailbox = &self.mailboxes[self.index];
        std::future::poll_fn(|cx| {
            mailbox.doorbell.answer(cx);
            // Later letters have rung again, so sockets get their turn first.
            for letter in (0..mailbox.letters.len()).map_while(|_| mailbox.letters.pop()) {
                letter(&self);
                self.attend_to_disk();
            }
            Poll::Pending
        })
        .await
    }

    /// A function that any thread may call, and the future of the value that it is given.
    pub fn answer_slot<T: Send + 'static>(
        &self,
    ) -> (impl FnOnce(T) + Send + use<R, T>, impl Future<Output = T> + use<R, T>) {
        let answer = Rc::new(RefCell::new(Answer { value: None::<T>, arrived: Signal::default() }));
        let slot = self.answers.borrow_mut().insert(answer.clone() as Rc<dyn Any>);
        let home = self.mailboxes[self.index].clone();
        let send = move |value: T| {
            home.post(move |shard| {
                let answer = shard.answers.borrow_mut().remove(slot);
                let answer =
                    answer.downcast::<RefCell<Answer<T>>>().expect("the slot is this call's");
                let mut answer = answer.borrow_mut();
                answer.value = Some(value);
                answer.arrived.raise();
            });
        };
        let arrival = std::future::poll_fn(move |cx| {
            let mut answer = answer.borrow_mut();
            answer.value.take().map(Poll::Ready).unwrap_or_else(|| {
                answer.arrived.register(cx.waker());
                Poll::Pending
            })
        });
        (send, arrival)
    }

    /// Runs `work` on shard `target`. The closure itself runs at once, or as its letter is read,
    /// so calls from one shard to another take effect in order whenever their futures are polled.
    pub fn call<T, F, W>(
        self: &Rc<Self>,
        target: usize,
        work: W,
    ) -> impl Future<Output = T> + use<R, T, F, W>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        W: FnOnce(Rc<Shard<R>>) -> F + Send + 'static,
    {
        if target == self.index {
            return Either::Left(work(self.clone()));
        }
        let (send, arrival) = self.answer_slot();
        self.meters.letters.add(1);
        self.mailboxes[target].post(move |shard| {
            let outcome = work(shard.clone());
            shard.spawn(async move { send(outcome.await) });
        });
        Either::Right(arrival)
    }

    /// Gives each shard its `items` in one call, and returns the results in the items' order.
    pub fn scatter<I, T, F, W, S>(
        self: &Rc<Self>,
        items: S,
        work: W,
    ) -> impl Future<Output = Vec<T>> + use<R, I, T, F, W, S>
    where
        I: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Vec<T>> + 'static,
        W: FnOnce(Rc<Shard<R>>, Vec<I>) -> F + Clone + Send + 'static,
        S: IntoIterator<Item = (usize, I)>,
    {
        let mut shares: Vec<(usize, Vec<I>)> = Vec::new();
        let mut share_of_item = Vec::new();
        for (target, item) in items {
            let share =
                shares.iter().position(|(known, _)| *known == target).unwrap_or_else(|| {
                    shares.push((target, Vec::new()));
                    shares.len() - 1
                });
            shares[share].1.push(item);
            share_of_item.push(share);
        }
        let call = |(target, items)| {
            let work = work.clone();
            self.call(target, move |shard| work(shard, items))
        };
        let calls = join_all(shares.into_iter().map(call).collect::<Vec<_>>());
        async move {
            let mut results: Vec<_> = calls.await.into_iter().map(Vec::into_iter).collect();
            let next = |share: usize| results[share].next().expect("each item has a result");
            share_of_item.into_iter().map(next).collect()
        }
    }

    /// As [`Self::scatter`], for work that is done item by item. An item that has failed already
    /// keeps its error.
    pub async fn scatter_each<I, T, E, F>(
        self: &Rc<Self>,
        items: impl Iterator<Item = Result<(usize, I), E>>,
        work: impl Fn(Rc<Shard<R>>, I) -> F + Clone + Send + 'static,
    ) -> Vec<Result<T, E>>
    where
        I: Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
        F: Future<Output = Result<T, E>> + 'static,
    {
        let items = items.map(|item| match item {
            Ok((target, item)) => (target, Ok(item)),
            Err(error) => (self.index, Err(error)),
        });
        let each = move |shard: Rc<Shard<R>>, items: Vec<Result<I, E>>| async move {
            let mut results = Vec::with_capacity(items.len());
            for item in items {
                results.push(async { work(shard.clone(), item?).await }.await);
            }
            results
        };
        self.scatter(items, each).await
    }

    /// Sends `request` now, even if the future is dropped.
    pub fn ask_controller(
        &self,
        request: Request,
        timeout: Duration,
    ) -> impl Future<Output = Result<Response, Unanswered>> + use<R> {
        let (send, arrival) = self.answer_slot();
        self.controller.submit(request, timeout, Box::new(send));
        arrival
    }
}

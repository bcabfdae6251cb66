//! The acknowledgements that one request waits for on one shard.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use kafka_protocol::ResponseError;

use crate::ids::NodeId;

/// How one append's wait ended.
#[derive(Clone, Copy, Debug)]
pub struct Settled {
    /// The number under which it joined.
    pub number: usize,
    /// When the leader had stored it, if it had.
    pub stored_at: Option<Instant>,
    /// `None` if it ended because the leader resigned.
    pub at: Option<Instant>,
    /// The last follower that it waited for.
    pub follower: Option<NodeId>,
}

/// Completes once every append that has joined it is acknowledged or has failed. Its output is the
/// failures, each with the number under which its append joined.
#[derive(Clone, Default)]
pub struct PendingAcks(Rc<RefCell<Outcome>>);

#[derive(Default)]
struct Outcome {
    outstanding: usize,
    failures: Vec<(usize, ResponseError)>,
    last: Option<Settled>,
    waker: Option<Waker>,
}

/// One append's part of a [`PendingAcks`].
pub(super) struct PendingAck {
    all: PendingAcks,
    number: usize,
}

impl PendingAcks {
    /// The append that has waited longest.
    pub fn last_settled(&self) -> Option<Settled> {
        self.0.borrow().last
    }

    pub(super) fn join(&self, number: usize) -> PendingAck {
        self.0.borrow_mut().outstanding += 1;
        PendingAck { all: self.clone(), number }
    }
}

impl PendingAck {
    #[inline]
    pub fn note_wait(&self, [stored_at, at]: [Option<Instant>; 2], follower: Option<NodeId>) {
        self.all.0.borrow_mut().last =
            Some(Settled { number: self.number, stored_at, at, follower });
    }

    pub fn settle(self, result: Result<(), ResponseError>) {
        let mut outcome = self.all.0.borrow_mut();
        if let Err(error) = result {
            outcome.failures.push((self.number, error));
        }
        outcome.outstanding -= 1;
        if outcome.outstanding == 0
            && let Some(waker) = outcome.waker.take()
        {
            waker.wake();
        }
    }
}

impl Future for PendingAcks {
    type Output = Vec<(usize, ResponseError)>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut outcome = self.0.borrow_mut();
        if outcome.outstanding == 0 {
            return Poll::Ready(std::mem::take(&mut outcome.failures));
        }
        outcome.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        Poll::Pending
    }
}

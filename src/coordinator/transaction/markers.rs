//! Hands the markers of decided transactions to the task that delivers them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Weak;
use std::task::Poll;

use futures_util::task::AtomicWaker;
use kafka_protocol::protocol::StrBytes;

use crate::ids::PartitionId;
use crate::wire::marker::Marker;

/// The markers of one transaction. Once all are written, its coordinator must be told with
/// [`Turn::on_markers_written`](super::Turn::on_markers_written).
pub struct MarkerJob {
    /// The partition of `__transaction_state`.
    pub coordinator: PartitionId,
    pub transactional_id: StrBytes,
    pub marker: Marker,
    pub raises_epoch: bool,
    pub partitions: Vec<PartitionId>,
    pub(super) machine: Weak<()>,
}

impl MarkerJob {
    /// False once its coordinator has been unloaded. The next one makes a job of its own.
    pub fn is_wanted(&self) -> bool {
        self.machine.strong_count() > 0
    }
}

/// Shared by a shard's coordinators. Each transactional id has at most one job at a time.
#[derive(Default)]
pub struct MarkerQueue {
    jobs: RefCell<VecDeque<MarkerJob>>,
    taker: AtomicWaker,
}

impl MarkerQueue {
    pub(super) fn push(&self, job: MarkerJob) {
        self.jobs.borrow_mut().push_back(job);
        self.taker.wake();
    }

    /// Only one task may wait here.
    pub async fn next(&self) -> MarkerJob {
        poll_fn(|cx| {
            self.taker.register(cx.waker());
            self.jobs.borrow_mut().pop_front().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

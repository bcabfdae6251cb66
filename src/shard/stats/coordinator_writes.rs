//! Finds out which write of a coordinator a request has waited for. The coordinators know nothing
//! of requests, but append while the request's own code runs.

use std::cell::Cell;
use std::time::Instant;

use super::request_notes::WriteTimes;
use crate::ids::PartitionId;
use crate::replication::PendingAcks;

pub struct CoordinatorWrite {
    pub partition: PartitionId,
    pub appended_at: Instant,
    pub acks: PendingAcks,
}

impl CoordinatorWrite {
    /// `None` until its wait has ended.
    pub fn times(&self) -> Option<WriteTimes> {
        let appended_at = self.appended_at;
        self.acks.last_settled().map(|settled| WriteTimes { appended_at, settled })
    }
}

#[derive(Default)]
pub struct CoordinatorWrites(Cell<Option<CoordinatorWrite>>);

impl CoordinatorWrites {
    pub(crate) fn note(&self, write: CoordinatorWrite) {
        self.0.set(Some(write));
    }

    /// If `work` makes any write, puts its last one in `last`.
    pub fn watch<T>(&self, last: &mut Option<CoordinatorWrite>, work: impl FnOnce() -> T) -> T {
        self.0.set(None);
        let result = work();
        *last = self.0.take().or(last.take());
        result
    }
}

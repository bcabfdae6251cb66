//! Lists the aborted transactions in the records that a `read_committed` fetch has read.

use std::ops::Range;

use kafka_protocol::ResponseError;

use super::owner::read_failure;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::log::{Aborted, Log, LogKey};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::wire::fetch::AbortedTransaction;

/// A read below the last stable offset of a log that has had transactions, as it began.
pub(super) struct CommittedRead {
    id: PartitionId,
    key: LogKey,
    epoch: LeaderEpoch,
    rewrites: u64,
    /// Empty until the records have been read.
    pub offsets: Range<Offset>,
}

impl CommittedRead {
    pub fn begin(log: &Log, key: LogKey, epoch: LeaderEpoch, from: Offset) -> Self {
        Self { id: log.identity().id(), key, epoch, rewrites: log.rewrites(), offsets: from..from }
    }

    /// `None` if the records must be read again. A log forgets the transactions that compaction or
    /// retention has removed, so its list may no longer fit records that were read before.
    pub async fn aborted<R: Runtime>(
        &self,
        owner: &Shard<R>,
    ) -> Result<Option<Vec<AbortedTransaction>>, ResponseError> {
        let (key, offsets) = (self.key, self.offsets.clone());
        let listed = |log: &Log| {
            let aborted = log.transactions().aborted();
            let is_complete = aborted.search_length(offsets.clone()).is_none();
            is_complete.then(|| aborted.listed_in(offsets.clone()).map(on_wire).collect())
        };
        match self.if_unchanged(owner, listed)? {
            Some(None) => {}
            settled => return Ok(settled.flatten()),
        }
        let search =
            owner.disk.run(key, async move |storage| storage.find_aborted(key, offsets).await);
        let found = search.await.map_err(read_failure)?;
        self.if_unchanged(owner, |_| found.into_iter().map(on_wire).collect())
    }

    fn if_unchanged<R: Runtime, T>(
        &self,
        owner: &Shard<R>,
        look: impl FnOnce(&Log) -> T,
    ) -> Result<Option<T>, ResponseError> {
        let (store, now) = (owner.storage.store(), owner.runtime.now());
        let log = &store[owner.replicas().still_readable(&store, (self.id, self.epoch), now)?];
        let is_unchanged = log.rewrites() == self.rewrites && log.start() <= self.offsets.start;
        Ok(is_unchanged.then(|| look(log)))
    }
}

fn on_wire(Aborted { producer_id, first, .. }: Aborted) -> AbortedTransaction {
    AbortedTransaction { producer_id, first_offset: first }
}

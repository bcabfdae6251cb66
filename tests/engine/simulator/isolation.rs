//! What one partition's committed batches say of its transactions, and the checks of reads and
//! replicas against that.

use std::collections::BTreeMap;

use corelane::ids::{NodeId, Offset};
use corelane::log::{Log, LogKey};
use corelane::wire::batch::{BatchHeader, batches};

use super::counts::Event;
use super::history::{History, Written};
use super::world::World;
use crate::sim::{Shard, ensure, visible_batches};

/// The end of a transaction in one partition.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub marker: Offset,
    pub commits: bool,
}

/// The highest epoch that each producer has committed to a partition.
#[derive(Default)]
pub struct ProducerEpochs(BTreeMap<i64, (i16, Offset)>);

impl ProducerEpochs {
    /// A replica that was added after the log's start had passed a batch has never seen its epoch.
    pub fn check(&mut self, (name, start): (&str, Offset), written: &Written) {
        let header = written.batch.header();
        if !header.is_transactional() {
            return;
        }
        let (producer, epoch) = (header.producer_id(), header.producer_epoch());
        let last = self.0.insert(producer, (epoch, written.base));
        ensure!(
            last.is_none_or(|(last, at)| last <= epoch || at < start || at > written.base),
            "a fenced producer writes nothing",
            "{name} at {}: producer {producer} has epoch {epoch} after {last:?}",
            written.base
        );
    }
}

impl History {
    /// Whether the record at `offset` is a transaction's, and no marker.
    fn is_in_transaction(&self, offset: Offset) -> bool {
        self.committed_at(offset).is_some_and(|it| it.batch.header().has_transactional_records())
    }

    /// That of the transaction with the record at `offset`, once its marker is committed.
    pub fn ending(&self, offset: Offset) -> Option<Ending> {
        let producer = self.committed_at(offset)?.batch.header().producer_id();
        (offset..self.committed_end()).find_map(|at| {
            let marker =
                self.committed_at(at)?.batch.marker.filter(|it| it.producer_id == producer)?;
            Some(Ending { marker: at, commits: marker.commits })
        })
    }

    pub fn is_aborted(&self, offset: Offset) -> bool {
        self.is_in_transaction(offset) && self.ending(offset).is_some_and(|it| !it.commits)
    }

    /// Whether a `read_committed` consumer is to get the record at `offset`, unless it is compacted.
    pub fn is_visible(&self, offset: Offset) -> bool {
        match self.committed_at(offset) {
            Some(written) if written.batch.marker.is_some() => false,
            _ if self.is_in_transaction(offset) => self.ending(offset).is_some_and(|it| it.commits),
            written => written.is_some(),
        }
    }

    /// Checks the batches that `node` serves as stable, with its list of aborted transactions.
    /// Returns how many of them are aborted.
    pub fn check_committed_read(
        &self,
        node: NodeId,
        reply: &[u8],
        aborted: Vec<(i64, i64)>,
    ) -> usize {
        let base_of = |batch: &[u8]| BatchHeader::peek(batch).unwrap().base_offset();
        let visible: Vec<_> =
            visible_batches(reply, aborted.clone()).into_iter().map(base_of).collect();
        let (name, mut count) = (&self.name, 0);
        for (header, _) in batches(reply).filter(|(it, _)| it.has_transactional_records()) {
            let (offset, is_visible) =
                (header.last_offset(), visible.contains(&header.base_offset()));
            if offset < self.start {
                continue;
            }
            let Some(Ending { commits, .. }) = self.ending(offset) else {
                ensure!(false, "no open transaction is read", "{name} on node {node} at {offset}");
                continue;
            };
            let detail = format_args!("{name} on node {node} at {offset}, with {aborted:?}");
            ensure!(commits || !is_visible, "no aborted record is read", "{detail}");
            ensure!(!commits || is_visible, "no committed record is hidden", "{detail}");
            count += usize::from(!commits);
        }
        count
    }

    /// A record among those that a replica has `kept` up to `end`, whose marker is not.
    pub fn record_without_marker(&self, kept: &[Offset], end: Offset) -> Option<Offset> {
        let is_missing = |it: Ending| it.marker < end && kept.binary_search(&it.marker).is_err();
        kept.iter()
            .copied()
            .find(|&at| self.is_in_transaction(at) && self.ending(at).is_some_and(is_missing))
    }
}

impl World {
    /// Checks what a replica, leader or not, would serve of the `read` that it has just made. It
    /// had been rewritten `rewrites` times before that.
    pub async fn audit_transactions(
        &self,
        (shard, key): (&Shard, LogKey),
        (read, rewrites): (&[u8], u64),
        must_agree: impl Fn() -> bool,
    ) {
        let look = |log: &Log| (log.identity().id(), log.start(), log.last_stable_offset());
        let Some((id, start, end)) = shard.storage.store().get(key).map(look) else { return };
        let stable =
            batches(read).filter(|(it, _)| it.base_offset() >= start && it.next_offset() <= end);
        let stable: Vec<_> = stable.collect();
        let (Some((first, _)), Some((last, _))) = (stable.first(), stable.last()) else { return };
        let offsets = first.base_offset()..last.next_offset();
        let search =
            shard.storage.store()[key].transactions().aborted().search_length(offsets.clone());
        let found = shard.storage.find_aborted(key, offsets).await;
        let node = shard.config.node_id;
        let Ok(found) = found.inspect_err(|error| self.check_read_error(node, error)) else {
            return;
        };
        let is_unchanged = |log: &Log| (log.rewrites(), log.start()) == (rewrites, start);
        if shard.storage.store().get(key).is_some_and(is_unchanged) && must_agree() {
            let reply: Vec<_> = stable.iter().flat_map(|(_, batch)| *batch).copied().collect();
            let aborted = found.iter().map(|it| (it.producer_id, it.first)).collect();
            if self.history(id).check_committed_read(node, &reply, aborted) > 0 && search.is_some()
            {
                self.count(Event::AbortsFoundInLog);
            }
        }
    }
}

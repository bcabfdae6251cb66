//! Reads a replica below its high watermark, and compares the bytes with what was produced.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, NodeId, Offset};
use corelane::log::{Limit, LogKey, ReadError};
use corelane::wire::batch::{BatchHeader, batches, checksum_holds};
use corelane::wire::records::for_each_record;

use super::counts::Event;
use super::ensure;
use super::history::{History, PRODUCED_FROM, State};
use super::produced::Batch;
use super::world::World;
use crate::sim::Shard;

impl World {
    /// Adds the offset of each record to `kept`, and returns where the read ended. `None` if it
    /// found nothing.
    async fn read(
        &self,
        (shard, key): (&Shard, LogKey),
        from: Offset,
        bytes: usize,
        kept: &mut Vec<Offset>,
    ) -> Option<Offset> {
        let (id, state) = {
            let replicas = shard.replicas();
            let (_, replica) = replicas.iter().find(|(known, _)| *known == key)?;
            (
                replica.id,
                State::of(replica, replicas.leader(key).is_some(), &shard.storage.store()[key]),
            )
        };
        let limit = Limit { end: state.high_watermark, bytes, at_least_one: true };
        let from = from.max(state.start);
        let rewrites = shard.storage.store()[key].rewrites();
        let hot = shard.storage.store().read_hot(key, from, limit);
        let read = match hot {
            Some(records) => Ok(records),
            None => shard.storage.read(key, from, limit).await,
        };
        let node = shard.config.node_id;
        let records = match read {
            Ok(records) => records,
            Err(error) => {
                self.check_read_error(node, &error);
                return None;
            }
        };
        if shard.storage.store().get(key).is_some_and(|log| log.transactions().is_used()) {
            let must_agree = || self.history(id).must_agree(node, state);
            self.audit_transactions((shard, key), (&records.parts.concat(), rewrites), must_agree)
                .await;
        }
        let history = self.history(id);
        if history.has_skipped {
            return None;
        }
        let must_agree = history.must_agree(node, state);
        let (next, epochs) = history.check_read((node, must_agree), from, &records.parts);
        ensure!(
            records.parts.iter().map(Bytes::len).sum::<usize>() == records.len
                && (records.len == 0 || next == records.next),
            "what is read is what was produced",
            "{} on node {node}: the read does not end with the batch before {next}",
            history.name
        );
        for (_, batch) in
            records.parts.iter().flat_map(|part| batches(part)).filter(|_| history.compacts)
        {
            let _ = for_each_record(batch, |record| {
                kept.push(record.offset);
                ControlFlow::Continue(())
            });
        }
        self.counts.borrow_mut().add(Event::BatchesRead, epochs.len());
        epochs.last().map(|_| next)
    }

    pub fn check_read_error(&self, node: NodeId, error: &ReadError) {
        let has_cause = match error {
            ReadError::Changed | ReadError::BeforeStart => true,
            ReadError::Damaged { .. } => self.may_be_damaged(node),
            ReadError::Io(_) => self.has_lost_a_disk(node),
        };
        ensure!(has_cause, "a log can be read", "node {node}: {error}");
    }

    /// Reads a whole replica, and returns how far it came.
    pub async fn audit(&self, shard: &Shard, key: LogKey) -> Offset {
        let (mut from, mut kept) = (0, Vec::new());
        while let Some(next) = self.read((shard, key), from, 1 << 20, &mut kept).await {
            from = next;
        }
        let log = shard.storage.store().get(key).map(|log| (log.identity().id(), log.start()));
        let Some((id, start)) = log else { return from };
        if self.history(id).compacts && (kept.len() as Offset) < from - start {
            let is_internal = self.history(id).is_internal;
            self.count(if is_internal {
                Event::CompactedOffsetsRead
            } else {
                Event::CompactedLogsRead
            });
        }
        let unmarked = self.history(id).record_without_marker(&kept, from);
        if let Some(offset) = unmarked.filter(|_| self.history(id).loss_excused_before.is_none()) {
            // The record may have gone too since it was read.
            let mut again = Vec::new();
            self.read((shard, key), offset, 1, &mut again).await;
            ensure!(
                !again.contains(&offset),
                "a marker outlasts its records",
                "{} on node {} has offset {offset}",
                self.history(id).name,
                shard.config.node_id
            );
        }
        let dropped = self.history(id).dropped_tombstones(start..from, &kept);
        self.counts.borrow_mut().add(Event::TombstonesDropped, dropped.len());
        for (tombstone, value) in dropped {
            // The value may have gone too since it was read.
            let (Some(value), mut again) = (value, Vec::new()) else { continue };
            self.read((shard, key), value, 1, &mut again).await;
            let epoch = self.history(id).committed_at(value).map(|written| written.epoch);
            // After a loss, a replica may have other records at those offsets.
            let own = shard.storage.store().get(key).and_then(|log| log.epochs().at(value));
            let is_excused = self
                .history(id)
                .loss_excused_before
                .is_some_and(|since| epoch < Some(since) || own != epoch);
            ensure!(
                !again.contains(&value) || is_excused,
                "a deleted key stays deleted",
                "{} on node {} has offset {value}, but not its tombstone at {tombstone}",
                self.history(id).name,
                shard.config.node_id
            );
        }
        from
    }
}

impl History {
    /// Checks a read that began at `next`. Returns where it ended, and the epoch of each batch.
    pub fn check_read(
        &self,
        (node, must_agree): (NodeId, bool),
        mut next: Offset,
        parts: &[Bytes],
    ) -> (Offset, Vec<LeaderEpoch>) {
        let (name, mut epochs, mut len) = (&self.name, Vec::new(), 0);
        for (header, bytes) in parts.iter().flat_map(|part| batches(part)) {
            let (base, epoch) = (header.base_offset(), header.leader_epoch());
            let original = self.written.get(&(epoch, base));
            // A repair ends its segment with an empty batch where the leader has compacted the last.
            let is_filler = header.record_count() == 0 && header.last_offset() == base;
            let dropped = original.and_then(|batch| dropped_from(batch, header, bytes));
            let dropped = dropped.or((is_filler && checksum_holds(bytes)).then(|| vec![base]));
            ensure!(
                dropped.is_some() && (epochs.is_empty() || base >= next),
                "what is read is what was produced",
                "{name} on node {node}: the batch at {base} of epoch {epoch} differs"
            );
            ensure!(
                !must_agree
                    || self.committed_at(base).is_none_or(|known| known.epoch == epoch)
                        && header.next_offset() <= self.committed_end(),
                "only committed records are read",
                "{name} on node {node}: the batch at {base} of epoch {epoch}"
            );
            for offset in (next..base).chain(dropped.into_iter().flatten()) {
                ensure!(
                    offset < self.start || self.is_expendable(offset, must_agree),
                    "no committed record is lost",
                    "{name} on node {node} lacks offset {offset}"
                );
            }
            epochs.push(epoch);
            (next, len) = (header.next_offset(), len + bytes.len());
        }
        ensure!(
            len == parts.iter().map(Bytes::len).sum::<usize>(),
            "what is read is what was produced",
            "{name} on node {node}: the read does not end with the batch before {next}"
        );
        (next, epochs)
    }

    /// Checks the offset and timestamp that were `found` for `time`, in a log that had reached `end`.
    pub fn check_lookup(
        &self,
        node: NodeId,
        (time, end): (i64, Offset),
        found: Option<(Offset, i64)>,
    ) {
        let time_at = |offset| self.committed_at(offset).map(|written| written.batch.timestamp);
        let passed = (self.start..found.map_or(end, |(offset, _)| offset))
            .find(|&offset| time_at(offset) >= Some(time) && !self.is_expendable(offset, true));
        let is_right = |(offset, stated)| {
            stated >= time && (offset < self.start || time_at(offset) == Some(stated))
        };
        ensure!(
            passed.is_none() && found.is_none_or(is_right),
            "a lookup by time finds the first record",
            "{} on node {node}: {found:?} for {time}, and it has passed over {passed:?}",
            self.name
        );
    }

    /// `None` for a marker, and for a record that is aborted or may yet be.
    fn record_at(&self, at: Offset) -> Option<&(Vec<u8>, Option<Vec<u8>>)> {
        self.committed_at(at)
            .filter(|_| self.is_visible(at))
            .map(|written| &written.batch.records[(at - written.base) as usize])
    }

    /// The tombstones among `offsets` that are not `kept`, each with a value that it hid and that is.
    fn dropped_tombstones(
        &self,
        offsets: Range<Offset>,
        kept: &[Offset],
    ) -> Vec<(Offset, Option<Offset>)> {
        let (mut values, mut dropped) = (BTreeMap::new(), Vec::new());
        for offset in offsets.filter(|_| self.compacts) {
            let Some((key, value)) = self.record_at(offset) else { continue };
            if kept.binary_search(&offset).is_ok() {
                values.insert(key, value.as_ref().map(|_| offset));
            } else if value.is_none() {
                dropped.push((offset, values.get(key).copied().flatten()));
            }
        }
        // A later record of the key supersedes the value just as well.
        let is_last = |key: &Vec<u8>, value: &Offset| values.get(key) == Some(&Some(*value));
        let revived = |(offset, value): (Offset, Option<Offset>)| {
            let key = &self.record_at(offset).expect("it was just found").0;
            let is_final = (offset + 1..self.committed_end())
                .all(|at| self.record_at(at).is_none_or(|it| it.0 != *key));
            (offset, value.filter(|value| is_final && is_last(key, value)))
        };
        dropped.into_iter().map(revived).collect()
    }

    /// Whether compaction may have dropped the record.
    pub fn is_expendable(&self, offset: Offset, must_agree: bool) -> bool {
        let record = |at| self.record_at(at);
        let is_superseded = |(key, value): &(Vec<u8>, Option<_>)| {
            let mut later = (offset + 1..self.committed_end()).filter_map(record);
            value.is_none() || later.any(|(other, _)| other == key)
        };
        // The record that superseded one from before a loss may be among those that were lost.
        let is_excused = self.loss_excused_before.is_some_and(|epoch| {
            !must_agree || self.committed_at(offset).is_none_or(|written| written.epoch < epoch)
        });
        // An audit checks that a marker outlasts its records.
        let is_marker = self.committed_at(offset).is_some_and(|it| it.batch.marker.is_some());
        self.compacts
            && (is_excused
                || is_marker
                || self.is_aborted(offset)
                || record(offset).is_some_and(is_superseded))
    }
}

/// The offsets that `bytes` lack, if they are otherwise the `original`.
fn dropped_from(original: &Batch, header: &BatchHeader, bytes: &[u8]) -> Option<Vec<Offset>> {
    let base = header.base_offset();
    let offsets: Range<Offset> = base..base + original.records.len() as Offset;
    if bytes[PRODUCED_FROM..] == original.bytes[PRODUCED_FROM..] {
        return Some(Vec::new());
    }
    let numbering = (header.producer_id(), header.base_sequence());
    let is_emptied_marker = original.marker.is_some() && header.record_count() == 0;
    let mut agrees = header.next_offset() == offsets.end
        && numbering == original.numbering.filter(|_| !is_emptied_marker).unwrap_or((-1, -1))
        && checksum_holds(bytes);
    let mut dropped: Vec<_> = offsets.collect();
    let read = for_each_record(bytes, |record| {
        let own = original.records.get((record.offset - base) as usize);
        agrees &= dropped.contains(&record.offset)
            && own.is_some_and(|(key, value)| {
                (record.key, record.value) == (Some(key), value.as_deref())
            });
        dropped.retain(|&offset| offset != record.offset);
        ControlFlow::Continue(())
    });
    (agrees && read.is_ok()).then_some(dropped)
}

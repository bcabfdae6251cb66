//! Keeps only the latest record of each key.
//!
//! A pass finds the records that those which no pass has seen supersede. Then it rewrites the
//! segments up to there, oldest first, so that a tombstone never goes before the values that it
//! hides.
//!
//! Aborted records go, and supersede nothing. A marker is like a tombstone for its transaction: it
//! stays while any record of that does, and for `delete.retention.ms` more.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use bytes::Bytes;

use super::rewrite::{Rewriter, Source};
use super::roles::Roles;
use super::slices::{Batch, CleanupHost, Role};
use super::superseded::Superseded;
use crate::ids::Offset;
use crate::log::partition::LogSettings;
use crate::log::read::{LogReader, ReadError};
use crate::wire::records::{EXPANDED_BYTES_MAX, Record, RecordsError, for_each_record};
use crate::wire::rewrite;

/// A record's length field, and what its timestamp can grow by when counted from a horizon.
const RECORD_GROWTH_BYTES_MAX: usize = 15;

/// Makes one pass over a log, with at most `memory_bytes` for its keys.
pub async fn compact(
    reader: &LogReader<'_>,
    memory_bytes: usize,
    host: &impl CleanupHost,
) -> Result<(), ReadError> {
    let (store, key, now_ms) = (reader.store, reader.key, reader.volume.clock.now_ms());
    let (settings, tombstone_bound, sources) = reader.log(|log| {
        let sources = log.policy(now_ms).cleanable().iter().map(|segment| Source::of(log, segment));
        (log.settings(), log.cleaning.tombstone_bound, sources.collect::<Vec<_>>())
    })?;
    if sources.is_empty() || !settings.cleanup.compacts {
        return Ok(());
    }
    let (mut rewriter, lock) = Rewriter::begin(reader, host).await?;
    rewriter.roles = Some(Roles::default());
    let cleaned_end = reader.log(|log| log.state.cleaned_end)?;
    let superseded = Superseded::find(&mut rewriter, &sources, cleaned_end, memory_bytes).await?;
    let mut rest = &sources[..sources.partition_point(|s| s.id.base < superseded.end)];
    let mut compactor = Compactor {
        settings,
        now_ms,
        tombstone_bound,
        cleaned_end,
        superseded,
        ..Compactor::default()
    };
    while let Some(first) = rest.first() {
        let copy = async |draft| {
            let with = rewriter.copy(draft, &mut rest, &mut compactor, Compactor::clean).await?;
            // The bound falls when a replica comes back with an older log, which needs them.
            let bound = reader.log(|log| log.cleaning.tombstone_bound)?;
            (compactor.tombstones.bound_min <= bound).then_some(with).ok_or(ReadError::Changed)
        };
        let mut with = lock.write_draft(first.id.base, copy).await?;
        let tombstones = std::mem::take(&mut compactor.tombstones);
        with.segment.delete_horizon_ms = tombstones.horizon_ms;
        with.segment.first_held_tombstone = tombstones.first_held;
        let mut store = store.get();
        if rest.is_empty() {
            store[key].cleaning.synced_cleaned_end = Some(with.cleaned_end);
            with.cleaned_end = with.cleaned_end.max(compactor.superseded.end);
        }
        store.note_tombstones_removed(key, tombstones.removed_below);
        store.writer(key).replace(with, settings.cleanup.file_delete_delay);
    }
    let lsn = store.get().journal(reader.volume.index).want_sync();
    store
        .until(|store| store.journal(reader.volume.index).synced() >= lsn || store[key].is_deleted)
        .await;
    store.get()[key].cleaning.synced_cleaned_end = None;
    Ok(())
}

/// What became of the tombstones of one new segment.
#[derive(Default)]
struct Tombstones {
    /// When the first of those that stay may go.
    horizon_ms: Option<i64>,
    /// The first that stays only because of the bound.
    first_held: Option<Offset>,
    removed_below: Offset,
    /// The lowest bound that allows those removals.
    bound_min: Offset,
}

impl Tombstones {
    fn remove(&mut self, offset: Offset, bound_min: Offset) {
        (self.removed_below, self.bound_min) = (offset + 1, self.bound_min.max(bound_min));
    }

    fn note_due(&mut self, due_ms: Option<i64>) {
        self.horizon_ms = self.horizon_ms.into_iter().chain(due_ms).min();
    }

    fn hold(&mut self, offset: Offset) {
        self.first_held = Some(self.first_held.map_or(offset, |first| first.min(offset)));
    }
}

/// Decides which records one pass keeps.
#[derive(Default)]
struct Compactor {
    settings: LogSettings,
    now_ms: i64,
    tombstone_bound: Offset,
    /// Where the earlier passes have ended.
    cleaned_end: Offset,
    superseded: Superseded,
    tombstones: Tombstones,
    /// The producers with records since their last marker, and whether any of those stay.
    transactions: BTreeMap<i64, bool>,
}

impl Compactor {
    /// Whether an expired tombstone must stay because a replica may still hold its value.
    fn holds(&mut self, offset: Offset) -> bool {
        let is_held = offset >= self.tombstone_bound;
        if is_held {
            self.tombstones.hold(offset);
        } else {
            self.tombstones.remove(offset, offset + 1);
        }
        is_held
    }

    /// What is left of a batch, if anything.
    fn clean(&mut self, batch: Batch) -> Result<Option<Bytes>, RecordsError> {
        let header = batch.header;
        if header.base_offset() >= self.superseded.end {
            return Ok(Some(batch.bytes));
        }
        if batch.role != Role::Records {
            self.superseded.skip(&batch);
        }
        let kept = match batch.role {
            Role::Records => self.clean_records(batch)?,
            Role::Aborted => None,
            Role::Marker | Role::LastMarker => return self.clean_marker(batch),
        };
        if header.has_transactional_records() {
            *self.transactions.entry(header.producer_id()).or_default() |= kept.is_some();
        }
        Ok(kept)
    }

    fn clean_marker(&mut self, batch: Batch) -> Result<Option<Bytes>, RecordsError> {
        let Batch { header, bytes, role } = batch;
        let (offset, keeps_records) =
            (header.base_offset(), self.transactions.remove(&header.producer_id()));
        // A new replica learns the producer's epoch from its last marker.
        if keeps_records == Some(true) || role == Role::LastMarker {
            return Ok(Some(bytes));
        }
        let Some(due_ms) = header.delete_horizon_ms() else {
            let due_ms = self.now_ms.saturating_add(self.settings.cleanup.delete_retention_ms);
            self.tombstones.note_due(Some(due_ms));
            let marked = rewrite::retain(&bytes, &[true], Some(due_ms), self.settings.levels)?;
            return Ok(Some(marked.into()));
        };
        // An earlier pass must have removed the records, and have ended.
        if due_ms <= self.now_ms && keeps_records.is_none() && offset < self.cleaned_end {
            // A replica may still have those records until it has compacted as far as this one had,
            // and a copy or a repair could take them from there without their marker.
            if self.cleaned_end <= self.tombstone_bound {
                self.tombstones.remove(offset, self.cleaned_end);
                return Ok(None);
            }
            self.tombstones.hold(self.cleaned_end.max(self.superseded.end) - 1);
        }
        self.tombstones.note_due(Some(due_ms));
        Ok(Some(bytes))
    }

    fn clean_records(&mut self, batch: Batch) -> Result<Option<Bytes>, RecordsError> {
        let (Batch { header, bytes, .. }, mapped_end) = (batch, self.superseded.end);
        // A batch that is only partly mapped gets no horizon: it would count for all its
        // tombstones.
        let is_mapped = header.next_offset() <= mapped_end;
        let has_expired = header.delete_horizon_ms().is_some_and(|horizon| horizon <= self.now_ms);
        let (mut verdicts, mut keeps_tombstone, mut grown_bytes) = (Vec::new(), false, 0);
        for_each_record(&bytes, |Record { offset, key, value, size, .. }| {
            let is_live = !self.superseded.includes_next(key, offset);
            let stays = offset >= mapped_end
                || (is_live && (value.is_some() || !has_expired || self.holds(offset)));
            keeps_tombstone |= stays && value.is_none();
            grown_bytes += if stays { size + RECORD_GROWTH_BYTES_MAX } else { 0 };
            verdicts.push(stays);
            ControlFlow::Continue(())
        })?;
        let fresh = self.now_ms.saturating_add(self.settings.cleanup.delete_retention_ms);
        // No later pass could read a batch that its horizon had taken past the limit.
        let fresh = (grown_bytes <= EXPANDED_BYTES_MAX).then_some(fresh);
        let due_ms = header.delete_horizon_ms().or(fresh).filter(|_| is_mapped && keeps_tombstone);
        self.tombstones.note_due(due_ms);
        let horizon_ms = header.delete_horizon_ms().or(due_ms);
        Ok(if !verdicts.contains(&true) {
            None
        } else if !verdicts.contains(&false) && horizon_ms == header.delete_horizon_ms() {
            Some(bytes)
        } else {
            Some(rewrite::retain(&bytes, &verdicts, horizon_ms, self.settings.levels)?.into())
        })
    }
}

//! Keeps only the latest record of each key.
//!
//! A pass finds the records that those which no pass has seen supersede. Then it rewrites the
//! segments up to there, oldest first, so that a tombstone never goes before the values that it
//! hides.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::rewrite::{Rewriter, Source};
use super::slices::{Batch, CleanupHost};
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
    let cleaned_end = reader.log(|log| log.state.cleaned_end)?;
    let superseded = Superseded::find(&mut rewriter, &sources, cleaned_end, memory_bytes).await?;
    let mut rest = &sources[..sources.partition_point(|s| s.id.base < superseded.end)];
    let tombstones = Tombstones::default();
    let mut compactor = Compactor { settings, now_ms, tombstone_bound, superseded, tombstones };
    while let Some(first) = rest.first() {
        let copy = async |draft| {
            let with = rewriter.copy(draft, &mut rest, &mut compactor, Compactor::clean).await?;
            // The bound falls when a replica comes back with an older log, which needs them.
            let bound = reader.log(|log| log.cleaning.tombstone_bound)?;
            (compactor.tombstones.removed_below <= bound).then_some(with).ok_or(ReadError::Changed)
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
    let lsn = store.get().journal().want_sync();
    store.until(|store| store.journal().synced() >= lsn || store[key].is_deleted).await;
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
}

/// Decides which records one pass keeps.
#[derive(Default)]
struct Compactor {
    settings: LogSettings,
    now_ms: i64,
    tombstone_bound: Offset,
    superseded: Superseded,
    tombstones: Tombstones,
}

impl Compactor {
    /// Whether an expired tombstone must stay because a replica may still hold its value.
    fn holds(&mut self, offset: Offset) -> bool {
        let is_held = offset >= self.tombstone_bound;
        if is_held {
            self.tombstones.first_held.get_or_insert(offset);
        } else {
            self.tombstones.removed_below = offset + 1;
        }
        is_held
    }

    /// What is left of a batch, if anything.
    fn clean(&mut self, batch: Batch) -> Result<Option<Bytes>, RecordsError> {
        let (Batch { header, bytes }, mapped_end) = (batch, self.superseded.end);
        if header.base_offset() >= mapped_end {
            return Ok(Some(bytes));
        }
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
        self.tombstones.horizon_ms = self.tombstones.horizon_ms.into_iter().chain(due_ms).min();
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

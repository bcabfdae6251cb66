//! Keeps only the latest record of each key.
//!
//! A pass finds the records that those which no pass has seen supersede. Then it rewrites the
//! segments up to there, oldest first, so that a tombstone never goes before the values that it
//! hides.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::entry::Entry;
use super::partition::{Log, LogSettings};
use super::read::ReadError;
use super::rewrite::{Batch, Rewrite, Source};
use super::segment::Segment;
use super::storage::Storage;
use super::store::{LogKey, Store};
use super::superseded::{RECORD_COST_BYTES, Superseded};
use crate::ids::Offset;
use crate::wire::records::{EXPANDED_BYTES_MAX, Record, RecordsError, for_each_record};
use crate::wire::rewrite;

/// A record's length field, and what its timestamp can grow by when counted from a horizon.
const RECORD_GROWTH_BYTES_MAX: usize = 15;

impl Log {
    /// Below this, the log holds no record that another one below it supersedes, even after a
    /// crash. It falls when the log is cut, and when it is damaged: a repair may bring such records.
    pub fn compacted_end(&self) -> Offset {
        let damaged = self.damaged_segment().map(|id| id.base);
        let ends = [damaged, self.synced_cleaned_end].into_iter().flatten();
        ends.fold(self.state.cleaned_end, Offset::min).max(self.stored_start)
    }

    /// Lets compaction remove only the tombstones below `bound`. No replica may still hold a value
    /// that one of those hides. Until this is called, there is no bound.
    pub fn set_tombstone_bound(&mut self, bound: Offset) {
        self.tombstone_bound = bound;
    }

    /// The log may lack tombstones below this offset, so a replica that ends before it could keep
    /// a deleted key for ever. It never falls.
    pub fn tombstones_removed_below(&self) -> Offset {
        self.state.tombstones_removed_below
    }

    /// The closed, committed segments that are past `min.compaction.lag.ms`.
    fn cleanable(&self, now_ms: i64) -> &[Segment] {
        let (segments, lag_ms) =
            (&self.state.segments, self.settings.cleanup.min_compaction_lag_ms);
        let is_cleanable = |pair: &&[Segment]| {
            pair[1].base <= self.high_watermark()
                && (lag_ms == 0 || now_ms - pair[0].latest_ms() >= lag_ms)
        };
        &segments[..segments.windows(2).take_while(is_cleanable).count()]
    }

    /// The share of its cleanable bytes that no pass has seen, if a pass is due.
    fn dirty_ratio_if_due(&self, now_ms: i64) -> Option<f64> {
        let cleanup = Some(&self.settings.cleanup).filter(|cleanup| cleanup.compacts)?;
        let cleanable = if self.is_damaged() { &[] } else { self.cleanable(now_ms) };
        let is_clean = |s: &Segment| self.state.segment_end(s.base) <= self.state.cleaned_end;
        let dirty = &cleanable[cleanable.partition_point(is_clean)..];
        let bytes = |segments: &[Segment]| segments.iter().map(|s| s.bytes).sum::<u64>() as f64;
        let ratio = bytes(dirty) / bytes(cleanable).max(1.0);
        let is_dirty = dirty.first().is_some_and(|oldest| {
            ratio >= cleanup.min_dirty_ratio
                || now_ms - oldest.opened_ms > cleanup.max_compaction_lag_ms
        });
        let has_expired = |s: &Segment| {
            s.delete_horizon_ms.is_some_and(|horizon| horizon <= now_ms)
                && s.first_held_tombstone.unwrap_or(s.base) < self.tombstone_bound
        };
        (is_dirty || cleanable.iter().any(has_expired)).then_some(ratio)
    }
}

impl Store {
    /// The logs that are due for [`Storage::compact`], the dirtiest first.
    pub fn logs_to_compact(&mut self) -> Vec<LogKey> {
        let compacted = self.logs().filter(|(_, log)| log.settings.cleanup.compacts);
        let keys: Vec<_> = compacted.map(|(key, _)| key).collect();
        keys.iter().for_each(|&key| self.roll_if_aged(key));
        let rate = |key| Some((self[key].dirty_ratio_if_due(self.now_ms)?, key));
        let mut due: Vec<_> = keys.into_iter().filter_map(rate).collect();
        due.sort_by(|a, b| b.0.total_cmp(&a.0));
        due.into_iter().map(|(_, key)| key).collect()
    }

    /// Raises [`Log::tombstones_removed_below`], as a follower must to its leader's. Only format 2
    /// can store that, so nothing happens until it is [allowed](Self::allow_format_2).
    pub fn note_tombstones_removed(&mut self, key: LogKey, below: Offset) {
        if self.may_write_format_2 && below > self[key].state.tombstones_removed_below {
            self.seal(key);
            let state = &mut self[key].state;
            state.tombstones_removed_below = below;
            let entry = Entry::TombstonesRemoved { log: state.identity.name, below };
            self.record(key, &entry, []);
        }
    }
}

impl Storage {
    /// Makes one pass over a log, with at most `memory_bytes` for its keys. It awaits `pause`
    /// often, and may be abandoned at any point. A failure leaves the log whole.
    pub async fn compact(
        &self,
        key: LogKey,
        memory_bytes: usize,
        pause: impl AsyncFn(),
    ) -> Result<(), ReadError> {
        let (view, now_ms) = (self.view(key)?, self.store().now_ms);
        let (settings, tombstone_bound, sources) = view.log(|log| {
            let sources = log.cleanable(now_ms).iter().map(|segment| Source::of(log, segment));
            (log.settings, log.tombstone_bound, sources.collect::<Vec<_>>())
        })?;
        if sources.is_empty() || !settings.cleanup.compacts {
            return Ok(());
        }
        let mut rewrite = Rewrite::begin(view, pause).await?;
        let cleaned_end = rewrite.view.log(|log| log.state.cleaned_end)?;
        let superseded =
            Superseded::find(&mut rewrite, &sources, cleaned_end, memory_bytes).await?;
        let mut rest = &sources[..sources.partition_point(|s| s.id.base < superseded.end)];
        let tombstones = Tombstones::default();
        let mut pass = Pass { settings, now_ms, tombstone_bound, superseded, tombstones };
        while !rest.is_empty() {
            let mut with = rewrite.copy(&mut rest, |batch| pass.clean(batch)).await?;
            let Tombstones { horizon_ms, first_held, removed_below } =
                std::mem::take(&mut pass.tombstones);
            (with.segment.delete_horizon_ms, with.segment.first_held_tombstone) =
                (horizon_ms, first_held);
            let mut store = self.store();
            if rest.is_empty() {
                store[key].synced_cleaned_end = Some(with.cleaned_end);
                with.cleaned_end = with.cleaned_end.max(pass.superseded.end);
            }
            store.note_tombstones_removed(key, removed_below);
            store.replace(key, with, settings.cleanup.file_delete_delay);
        }
        let ticket = self.store().journal.want_sync();
        self.until(|store| store.journal.synced >= ticket || store[key].is_deleted).await;
        self.store()[key].synced_cleaned_end = None;
        Ok(())
    }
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

struct Pass {
    settings: LogSettings,
    now_ms: i64,
    tombstone_bound: Offset,
    superseded: Superseded,
    tombstones: Tombstones,
}

impl Pass {
    /// Whether a tombstone whose time is up stays all the same.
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
        let (Batch { header, bytes, work_bytes }, mapped_end) = (batch, self.superseded.end);
        if header.base_offset() >= mapped_end {
            return Ok(Some(bytes));
        }
        // A batch that is only partly mapped gets no horizon: it would count for all its tombstones.
        let is_mapped = header.next_offset() <= mapped_end;
        let has_expired = header.delete_horizon_ms().is_some_and(|horizon| horizon <= self.now_ms);
        let (mut verdicts, mut keeps_tombstone, mut grown_bytes) = (Vec::new(), false, 0);
        for_each_record(&bytes, |Record { offset, key, value, size, .. }| {
            *work_bytes += RECORD_COST_BYTES + size;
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

//! When a topic's settings call for a roll, for retention and for compaction.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::state::LogState;
use crate::config::Cleanup;
use crate::ids::Offset;
use crate::log::segment::Segment;

/// One log's cleanup settings, applied at one time.
pub struct CleanupPolicy<'a> {
    pub(super) state: &'a LogState,
    pub(super) cleanup: &'a Cleanup,
    pub(super) tombstone_bound: Offset,
    pub(super) now_ms: i64,
}

impl<'a> CleanupPolicy<'a> {
    /// Whether the active segment is too old by the clock, or to take a batch with `timestamp`.
    pub fn is_aged(&self, timestamp: Option<i64>) -> bool {
        let (active, cleanup) = (self.state.active(), self.cleanup);
        let mut age_max_ms = cleanup.segment_ms;
        if cleanup.compacts {
            age_max_ms = age_max_ms.min(cleanup.max_compaction_lag_ms);
        }
        if cleanup.segment_jitter_ms > 0 {
            let draw = FxBuildHasher.hash_one((self.state.identity.id(), active.base));
            age_max_ms -= (draw % cleanup.segment_jitter_ms.min(age_max_ms) as u64) as i64;
        }
        let span = timestamp
            .filter(|_| active.first_timestamp >= 0)
            .map_or(0, |timestamp| timestamp.saturating_sub(active.first_timestamp));
        span.max(self.now_ms - active.opened_ms) > age_max_ms
    }

    /// Where the log starts without the segments that retention lets go, the active one included.
    pub fn retained_start(&self) -> Offset {
        let (cleanup, mut start) = (self.cleanup, self.state.start);
        let mut size: u64 = self.state.segments.iter().map(|segment| segment.bytes).sum();
        for segment in self.state.segments.iter().filter(|_| cleanup.deletes) {
            size -= segment.bytes;
            let is_old =
                cleanup.retention_ms.is_some_and(|ms| self.now_ms - segment.latest_ms() > ms);
            let is_surplus = cleanup.retention_bytes.is_some_and(|bytes| size >= bytes);
            let end = self.state.segment_end(segment.base);
            if end > self.state.high_watermark || !(is_old || is_surplus) {
                break;
            }
            start = start.max(end);
        }
        start
    }

    /// The closed segments below the last stable offset that are past `min.compaction.lag.ms`.
    pub fn cleanable(&self) -> &'a [Segment] {
        let (segments, lag_ms) = (&self.state.segments, self.cleanup.min_compaction_lag_ms);
        let stable_end = self.state.last_stable_offset();
        let is_cleanable = |pair: &&[Segment]| {
            pair[1].base <= stable_end
                && (lag_ms == 0 || self.now_ms - pair[0].latest_ms() >= lag_ms)
        };
        &segments[..segments.windows(2).take_while(is_cleanable).count()]
    }

    /// The share of its cleanable bytes that no pass has seen, if a pass is due.
    pub fn dirty_ratio_if_due(&self) -> Option<f64> {
        let cleanup = Some(self.cleanup).filter(|cleanup| cleanup.compacts)?;
        let is_damaged = self.state.segments.iter().any(|segment| segment.is_damaged);
        let cleanable = if is_damaged { &[] } else { self.cleanable() };
        let is_clean = |s: &Segment| self.state.segment_end(s.base) <= self.state.cleaned_end;
        let dirty = &cleanable[cleanable.partition_point(is_clean)..];
        let bytes = |segments: &[Segment]| segments.iter().map(|s| s.bytes).sum::<u64>() as f64;
        let ratio = bytes(dirty) / bytes(cleanable).max(1.0);
        let is_dirty = dirty.first().is_some_and(|oldest| {
            ratio >= cleanup.min_dirty_ratio
                || self.now_ms - oldest.opened_ms > cleanup.max_compaction_lag_ms
        });
        let has_expired = |s: &Segment| {
            s.delete_horizon_ms.is_some_and(|horizon| horizon <= self.now_ms)
                && s.first_held_tombstone.unwrap_or(s.base) < self.tombstone_bound
        };
        (is_dirty || cleanable.iter().any(has_expired)).then_some(ratio)
    }
}

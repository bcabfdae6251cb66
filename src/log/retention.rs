//! Rolling by age, and taking records from the front of a log.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::entry::Entry;
use super::partition::{FileWork, Log};
use super::store::{LogKey, Store};
use crate::ids::Offset;

impl Log {
    /// Whether the active segment is too old by the clock, or to take a batch with `timestamp`.
    pub(super) fn is_aged(&self, now_ms: i64, timestamp: Option<i64>) -> bool {
        let (active, cleanup) = (self.state.active(), &self.settings.cleanup);
        let mut age_max_ms = cleanup.segment_ms;
        if cleanup.compacts {
            age_max_ms = age_max_ms.min(cleanup.max_compaction_lag_ms);
        }
        if cleanup.segment_jitter_ms > 0 {
            let draw = FxBuildHasher.hash_one((self.identity().id(), active.base));
            age_max_ms -= (draw % cleanup.segment_jitter_ms.min(age_max_ms) as u64) as i64;
        }
        let span = timestamp
            .filter(|_| active.first_timestamp >= 0)
            .map_or(0, |timestamp| timestamp.saturating_sub(active.first_timestamp));
        span.max(now_ms - active.opened_ms) > age_max_ms
    }

    /// Where the log starts without the segments that retention lets go, the active one included.
    fn retained_start(&self, now_ms: i64) -> Offset {
        let cleanup = &self.settings.cleanup;
        let (mut start, mut size) = (self.start(), self.size_bytes());
        for segment in self.state.segments.iter().filter(|_| cleanup.deletes) {
            size -= segment.bytes;
            let is_old = cleanup.retention_ms.is_some_and(|ms| now_ms - segment.latest_ms() > ms);
            let is_surplus = cleanup.retention_bytes.is_some_and(|bytes| size >= bytes);
            let end = self.state.segment_end(segment.base);
            if end > self.high_watermark() || !(is_old || is_surplus) {
                break;
            }
            start = start.max(end);
        }
        start
    }
}

impl Store {
    /// Closes the active segment of a log that has been quiet for long enough.
    pub fn roll_if_aged(&mut self, key: LogKey) {
        if self[key].is_aged(self.now_ms, None) {
            self.roll(key);
        }
    }

    /// Drops the segments that are too old or too many. Returns whether there were any.
    pub fn enforce_retention(&mut self, key: LogKey) -> bool {
        self.advance_start(key, self[key].retained_start(self.now_ms))
    }

    /// Raises the log's start, but not past its high watermark. Returns whether it rose.
    pub fn advance_start(&mut self, key: LogKey, start: Offset) -> bool {
        let start = start.min(self[key].high_watermark());
        if start <= self[key].start() {
            return false;
        }
        self.seal(key);
        if start == self[key].end() {
            self.roll(key);
        }
        let (now, log) = (self.now, &mut self[key]);
        let entry = Entry::AdvanceStart { log: log.state.identity.name, start };
        let (removed, delay) =
            (log.state.advance_start(start), log.settings.cleanup.file_delete_delay);
        let pending = log.purge_at.filter(|_| removed.is_empty());
        log.purge_at = (log.state.segments[0].base < start).then(|| pending.unwrap_or(now + delay));
        if delay.is_zero() {
            self.record(key, &entry, removed.into_iter().map(FileWork::RemoveSegment));
        } else {
            self.retired.extend(removed.iter().map(|&base| (self.now + delay, key, base)));
            self.record(key, &entry, removed.into_iter().map(FileWork::Retire));
        }
        self.erase_after(delay);
        true
    }

    pub(super) fn remove_retired(&mut self) {
        while let Some(&(due, key, base)) = self.retired.first()
            && (due <= self.now || !self.has_room())
        {
            self.retired.pop_first();
            // Work is queued in the order of its tickets.
            let latest = self.journal.next_ticket() - 1;
            if let Some(log) = self.get_mut(key).filter(|log| !log.is_deleted) {
                log.flushing.work.push_back((latest, FileWork::RemoveRetired(base)));
                self.flush_soon(key);
            }
        }
    }
}

//! Decides whether a read that misses the page cache should fill it.

use std::ops::Range;
use std::time::{Duration, Instant};

/// A replay is over once nobody has read further for this long.
const PAUSE: Duration = Duration::from_millis(500);

/// The reads of a segment that have missed the page cache.
#[derive(Clone, Debug, Default)]
pub struct CacheMisses {
    span: Range<u64>,
    grew_at: Option<Instant>,
    /// The core was busy then, so the disk was not what held the replay back.
    was_core_busy: bool,
}

impl CacheMisses {
    /// Notes a miss, and returns whether an earlier replay has waited for the disk to read those
    /// bytes. Only the middle counts, since a reader's next read overlaps its last.
    pub fn is_worth_caching(
        &mut self,
        bytes: Range<u64>,
        now: Instant,
        is_core_busy: bool,
    ) -> bool {
        if self.span.contains(&bytes.start.midpoint(bytes.end)) {
            return !self.was_core_busy && self.grew_at.is_some_and(|at| now >= at + PAUSE);
        }
        let start = self.grew_at.map_or(bytes.start, |_| self.span.start.min(bytes.start));
        (self.span, self.grew_at) = (start..self.span.end.max(bytes.end), Some(now));
        self.was_core_busy = is_core_busy;
        false
    }
}

//! Tells a later replay of a segment from its first, which may have several readers.

use std::ops::Range;
use std::time::{Duration, Instant};

/// A replay is over once nobody has read further for this long.
const PAUSE: Duration = Duration::from_millis(500);

/// The reads of a segment that have missed the page cache.
#[derive(Clone, Debug, Default)]
pub struct CacheMisses {
    span: Range<u64>,
    grew_at: Option<Instant>,
}

impl CacheMisses {
    /// Notes a miss, and returns whether an earlier replay has read those bytes. Only the middle
    /// counts, since a reader's next read overlaps its last.
    pub fn is_repeat(&mut self, bytes: Range<u64>, now: Instant) -> bool {
        if self.span.contains(&bytes.start.midpoint(bytes.end)) {
            return self.grew_at.is_some_and(|at| now >= at + PAUSE);
        }
        let start = self.grew_at.map_or(bytes.start, |_| self.span.start.min(bytes.start));
        (self.span, self.grew_at) = (start..self.span.end.max(bytes.end), Some(now));
        false
    }
}

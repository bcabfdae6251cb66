//! Which entries each part of a recycled journal file may still hold.

use std::ops::Range;

use crate::log::disk::BLOCK_BYTES;
use crate::log::partition::Lsn;

/// Commits from the start of a file to byte `end`, with no entry before `first`. Those of earlier
/// runs count as entry 0.
#[derive(Clone, Copy, Default)]
struct Extent {
    end: u64,
    first: Lsn,
}

impl Extent {
    fn is_before(self, lsn: Lsn) -> bool {
        self.end > 0 && self.first < lsn.max(1)
    }

    fn join(self, other: Self) -> Self {
        match (self.end, other.end) {
            (0, _) => other,
            (_, 0) => self,
            _ => Self { end: self.end.max(other.end), first: self.first.min(other.first) },
        }
    }

    fn beyond(self, position: u64) -> Self {
        if self.end > position { self } else { Self::default() }
    }
}

/// What a journal file holds: the commits of its last use, and behind them those of earlier ones.
#[derive(Clone, Copy, Default)]
pub struct Contents {
    latest: Extent,
    earlier: Extent,
}

impl Contents {
    pub fn of_an_earlier_run(len: u64) -> Self {
        Self::default().overwritten(len.next_multiple_of(BLOCK_BYTES as u64), 0)
    }

    /// After a use that began with entry `first`, and got to byte `end`.
    pub fn overwritten(self, end: u64, first: Lsn) -> Self {
        let earlier = self.latest.beyond(end).join(self.earlier.beyond(end));
        Self { latest: Extent { end, first }, earlier }
    }

    /// After a write up to byte `end` that may or may not have got there.
    pub fn partly_overwritten(self, end: u64, first: Lsn) -> Self {
        Self { earlier: self.earlier.join(Extent { end, first }), ..self }
    }

    /// The bytes that may hold an entry before `lsn`.
    pub fn before(self, lsn: Lsn) -> Range<u64> {
        match (self.latest.is_before(lsn), self.earlier.is_before(lsn)) {
            (true, _) => 0..self.latest.join(self.earlier).end,
            (false, true) => self.latest.end..self.earlier.end,
            (false, false) => 0..0,
        }
    }

    pub fn has_any_before(self, lsn: Lsn) -> bool {
        !self.before(lsn).is_empty()
    }

    pub fn erased_before(self, lsn: Lsn) -> Self {
        let latest = if self.latest.is_before(lsn) { Extent::default() } else { self.latest };
        Self { latest, earlier: Extent::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recycled_file_is_zeroed_only_where_old_commits_are_left() {
        let recycled = Contents::of_an_earlier_run(16 << 12).overwritten(14 << 12, 50);
        assert_eq!([0, 50].map(|at| recycled.before(at)), [14 << 12..16 << 12, 14 << 12..16 << 12]);
        assert_eq!(recycled.before(51), 0..16 << 12);
        assert_eq!([50, 51].map(|at| recycled.erased_before(50).before(at)), [0..0, 0..14 << 12]);
        assert_eq!(recycled.overwritten(16 << 12, 90).before(90), 0..0);
    }
}

//! A log's aborted transactions, in a bounded amount of memory.
//!
//! A full list drops its shortest transactions, and notes where they were and how long the longest
//! of them was. The log still has their markers, so a reader of those offsets finds them by reading
//! ahead, and never has to read further than that length.

use std::ops::Range;

use crate::ids::Offset;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aborted {
    pub producer_id: i64,
    pub first: Offset,
    pub marker: Offset,
}

impl Aborted {
    fn length(&self) -> Offset {
        self.marker.saturating_sub(self.first)
    }
}

/// What is known of the aborted transactions that the list has dropped.
#[derive(Clone, Debug, PartialEq)]
pub struct Unlisted {
    /// All their batches and markers are in here.
    pub offsets: Range<Offset>,
    /// No marker is further than this from its transaction's first offset.
    pub length_max: Offset,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AbortedList {
    /// In the order of their markers.
    pub(in crate::log) listed: Vec<Aborted>,
    pub(in crate::log) unlisted: Option<Unlisted>,
}

impl AbortedList {
    pub(super) const EMPTY: Self = Self { listed: Vec::new(), unlisted: None };

    /// The listed transactions with a part in `offsets`. One whose marker is before them must not be
    /// among these, or a client would drop its producer's later records.
    pub fn listed_in(&self, offsets: Range<Offset>) -> impl Iterator<Item = Aborted> {
        let later = &self.listed[self.listed.partition_point(|it| it.marker < offsets.start)..];
        later.iter().copied().filter(move |it| it.first < offsets.end)
    }

    /// How far past `offsets` the log must be read, if the list is not enough for them.
    pub fn search_length(&self, offsets: Range<Offset>) -> Option<Offset> {
        let Unlisted { offsets: dropped, length_max } = self.unlisted.as_ref()?;
        (offsets.start < dropped.end && dropped.start < offsets.end).then_some(*length_max)
    }

    /// Drops half of a list that has more than `most` entries. The newest quarter stays, for the
    /// consumers that read along.
    pub(super) fn limit_to(&mut self, most: usize) {
        let count = self.listed.len();
        if count <= most {
            return;
        }
        let mut dropped = self.listed[..count - most / 4].to_vec();
        dropped.sort_unstable_by_key(|it| (it.length(), it.marker));
        dropped.truncate(count - most / 2);
        dropped.sort_unstable_by_key(|it| it.marker);
        self.listed.retain(|it| dropped.binary_search_by_key(&it.marker, |it| it.marker).is_err());
        self.listed.shrink_to(most + 1);
        for it in dropped {
            self.unlist(Unlisted { offsets: it.first..it.marker + 1, length_max: it.length() });
        }
    }

    fn unlist(&mut self, more: Unlisted) {
        let known = self.unlisted.get_or_insert(more.clone());
        known.offsets.start = known.offsets.start.min(more.offsets.start);
        known.offsets.end = known.offsets.end.max(more.offsets.end);
        known.length_max = known.length_max.max(more.length_max);
    }

    /// No aborted record is left below `offset`.
    pub(super) fn forget_below(&mut self, offset: Offset) {
        self.listed.retain(|it| it.marker >= offset);
        self.unlisted.take_if(|it| it.offsets.end <= offset);
    }

    pub(super) fn truncate(&mut self, end: Offset) {
        self.listed.retain(|it| it.marker < end);
    }

    /// Takes what a reading of the log from offset `from` on has `found`. That has seen only the end
    /// of a transaction that began earlier.
    pub(super) fn replace_from(&mut self, from: Offset, found: Self) {
        self.listed.retain(|it| it.first < from);
        self.listed.extend(found.listed);
        self.listed.sort_unstable_by_key(|it| (it.marker, it.first));
        self.listed.dedup_by_key(|it| it.marker);
        found.unlisted.into_iter().for_each(|more| self.unlist(more));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn aborted(first: Offset, marker: Offset) -> Aborted {
        Aborted { producer_id: first, first, marker }
    }

    #[test]
    fn a_transaction_is_listed_from_its_first_offset_through_its_marker() {
        let list = AbortedList { listed: vec![aborted(4, 6), aborted(2, 9)], unlisted: None };
        let count = |offsets| list.listed_in(offsets).count();
        assert_eq!([0..2, 0..3, 6..7, 7..8, 10..11].map(count), [0, 1, 2, 1, 0]);
    }

    #[test]
    fn a_million_aborts_leave_the_long_and_the_new_ones_listed() {
        let mut list = AbortedList { listed: vec![aborted(0, 500)], unlisted: None };
        for first in (1000..3_001_000).step_by(3) {
            list.listed.push(aborted(first, first + 2));
            list.limit_to(16);
            assert!(list.listed.len() <= 16);
        }
        assert_eq!(list.listed[0], aborted(0, 500));
        let lengths = [0..1000, 999..1001, 3_000_990..3_001_000].map(|it| list.search_length(it));
        assert_eq!(lengths, [None, Some(2), None]);
        list.forget_below(3_001_000);
        assert_eq!(list, AbortedList::EMPTY);
    }
}

//! What a reading of part of a log has shown of its aborted transactions.

use std::collections::BTreeMap;
use std::ops::Range;

use super::aborted::Aborted;
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;
use crate::wire::marker::Marker;

/// A transaction that began before the search has its first offset within it.
#[derive(Debug)]
pub struct AbortSearch {
    /// What has been read.
    offsets: Range<Offset>,
    /// By producer, the first offset of each transaction whose marker has not been read.
    open: BTreeMap<i64, Offset>,
    /// In the order of their markers.
    aborted: Vec<Aborted>,
}

impl AbortSearch {
    pub fn starting_at(start: Offset) -> Self {
        Self { offsets: start..start, open: BTreeMap::new(), aborted: Vec::new() }
    }

    /// Where it goes on reading.
    pub fn next(&self) -> Offset {
        self.offsets.end
    }

    /// Whether a search for the offsets from `start` on can go on from this one.
    pub fn reaches(&self, start: Offset) -> bool {
        (self.offsets.start..=self.offsets.end).contains(&start)
    }

    /// Whether it has met the marker of every transaction with a batch before `end`.
    pub fn has_outcomes_before(&self, end: Offset) -> bool {
        self.offsets.end >= end && self.open.values().all(|&first| first >= end)
    }

    pub fn entries(&self) -> usize {
        self.open.len() + self.aborted.len()
    }

    /// Takes the next transactional batch.
    pub fn observe(&mut self, header: &BatchHeader, batch: &[u8]) {
        let (producer_id, offset) = (header.producer_id(), header.base_offset());
        if let Some(marker) = Marker::of(batch) {
            let first = self.open.remove(&producer_id).filter(|_| !marker.commits);
            self.aborted.extend(first.map(|first| Aborted { producer_id, first, marker: offset }));
        } else if header.has_transactional_records() {
            self.open.entry(producer_id).or_insert(offset);
        }
    }

    pub fn advance_to(&mut self, next: Offset) {
        self.offsets.end = next;
    }

    /// Its reader needs nothing before `start` any more.
    pub fn forget_below(&mut self, start: Offset) {
        self.aborted.drain(..self.aborted.partition_point(|it| it.marker < start));
        self.offsets.start = start;
    }

    /// Those with a batch before `end`.
    pub fn aborted_before(&self, end: Offset) -> impl Iterator<Item = Aborted> {
        self.aborted.iter().copied().filter(move |it| it.first < end)
    }
}

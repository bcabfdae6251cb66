//! A log's open and aborted transactions, kept on every replica from the batches themselves.
//!
//! A transaction opens with its producer's first transactional batch and ends with a marker. It
//! holds the last stable offset back until that marker is below the high watermark. Until then a
//! truncation can undo the marker exactly.
//!
//! A deeper truncation, or damage, leaves the state *in doubt* from some offset on. The last stable
//! offset then stays there until the log has been read again from that offset.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::aborted::{Aborted, AbortedList};
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;
use crate::wire::marker::Marker;
use crate::wire::mirror::is_copied_producer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    pub producer_id: i64,
    pub first: Offset,
    /// By this node's clock.
    pub since_ms: i64,
}

/// A producer's last marker, which fences older producers and coordinators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastMarker {
    pub offset: Offset,
    pub producer_epoch: i16,
    pub coordinator_epoch: i32,
    /// By this node's clock.
    pub seen_ms: i64,
}

/// What it takes to undo a marker that is not below the high watermark yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnreplicatedMarker {
    pub producer_id: i64,
    pub offset: Offset,
    /// The first offset of the transaction that it ended, if one was open.
    pub first: Option<Offset>,
    pub previous: Option<LastMarker>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transactions {
    /// The log is known to have had a transactional batch.
    pub(in crate::log) is_used: bool,
    /// For each producer with an open transaction, its first offset.
    pub(in crate::log) open: BTreeMap<i64, Offset>,
    /// By first offset, those that are open or whose marker is unreplicated.
    pub(in crate::log) unstable: BTreeMap<Offset, OpenTransaction>,
    pub(in crate::log) last_markers: BTreeMap<i64, LastMarker>,
    /// Oldest first.
    pub(in crate::log) unreplicated: VecDeque<UnreplicatedMarker>,
    /// The offset after the last marker that can no longer be undone.
    pub(in crate::log) replicated_end: Offset,
    /// No marker has been further than this from its transaction's first offset.
    pub(in crate::log) length_max: Offset,
    pub(in crate::log) aborted: AbortedList,
    /// The state is right only for transactions that began before these offsets. Batches in them
    /// may have gone unseen.
    pub(in crate::log) doubt: Option<Range<Offset>>,
    /// Damage from before the log's first transaction. It may never be repaired, so it is a doubt
    /// only once something that it hides can be read.
    pub(in crate::log) old_damage: Option<Range<Offset>>,
}

/// The state of a log that has had no transaction.
pub(super) static NONE: Transactions = Transactions {
    is_used: false,
    open: BTreeMap::new(),
    unstable: BTreeMap::new(),
    last_markers: BTreeMap::new(),
    unreplicated: VecDeque::new(),
    replicated_end: 0,
    length_max: 0,
    aborted: AbortedList::EMPTY,
    doubt: None,
    old_damage: None,
};

/// Queries.
impl Transactions {
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_used && self.doubt.is_some()
    }

    /// The transaction that holds the last stable offset back. Its marker may be on its way.
    pub fn oldest_open(&self) -> Option<&OpenTransaction> {
        self.unstable.values().next()
    }

    /// The first offset of the producer's open transaction.
    pub fn first_offset_of(&self, producer_id: i64) -> Option<Offset> {
        self.open.get(&producer_id).copied()
    }

    pub fn producers_with_open_transactions(&self) -> impl Iterator<Item = i64> {
        self.open.keys().copied()
    }

    pub fn last_markers(&self) -> &BTreeMap<i64, LastMarker> {
        &self.last_markers
    }

    pub fn aborted(&self) -> &AbortedList {
        &self.aborted
    }

    /// No transaction that began before this offset can change its outcome any more.
    pub(super) fn first_unstable(&self) -> Offset {
        let in_doubt = self.doubt.as_ref().filter(|_| self.is_used).map(|doubt| doubt.start);
        let open = self.oldest_open().map(|open| open.first);
        open.unwrap_or(Offset::MAX).min(in_doubt.unwrap_or(Offset::MAX))
    }
}

/// Changes.
impl Transactions {
    /// Accounts for a transactional batch. Only a marker needs more than its header in `batch`.
    pub(in crate::log) fn observe(&mut self, header: &BatchHeader, batch: &[u8], now_ms: i64) {
        let (producer_id, offset) = (header.producer_id(), header.base_offset());
        self.is_used = true;
        if let Some(marker) = Marker::of(batch) {
            self.end(marker, offset, now_ms);
        } else if header.has_transactional_records() && !self.open.contains_key(&producer_id) {
            self.open.insert(producer_id, offset);
            let open = OpenTransaction { producer_id, first: offset, since_ms: now_ms };
            self.unstable.insert(offset, open);
        }
    }

    fn end(&mut self, marker: Marker, offset: Offset, seen_ms: i64) {
        let Marker { producer_id, producer_epoch, coordinator_epoch, commits } = marker;
        let last = LastMarker { offset, producer_epoch, coordinator_epoch, seen_ms };
        let previous = match is_copied_producer(producer_id) {
            true => None,
            false => self.last_markers.insert(producer_id, last),
        };
        let first = self.open.remove(&producer_id);
        self.unreplicated.push_back(UnreplicatedMarker { producer_id, offset, first, previous });
        if let Some(first) = first {
            self.length_max = self.length_max.max(offset.saturating_sub(first));
            if !commits {
                self.aborted.listed.push(Aborted { producer_id, first, marker: offset });
            }
        }
    }

    pub(in crate::log) fn on_high_watermark(&mut self, high_watermark: Offset) {
        while let Some(marker) = self.unreplicated.pop_front_if(|it| it.offset < high_watermark) {
            self.replicated_end = marker.offset + 1;
            marker.first.and_then(|first| self.unstable.remove(&first));
        }
    }

    pub(in crate::log) fn limit_aborted(&mut self, most: usize) {
        self.aborted.limit_to(most);
    }

    pub(super) fn forget_aborted_below(&mut self, offset: Offset) {
        self.aborted.forget_below(offset);
    }

    /// Forgets the batches from `end` on. A transaction that loses its marker is open again.
    pub(super) fn truncate(&mut self, end: Offset) {
        while let Some(marker) = self.unreplicated.pop_back_if(|it| it.offset >= end) {
            let UnreplicatedMarker { producer_id, first, previous, .. } = marker;
            self.last_markers.remove(&producer_id);
            self.last_markers.extend(previous.map(|previous| (producer_id, previous)));
            self.open.extend(first.map(|first| (producer_id, first)));
        }
        self.open.retain(|_, first| *first < end);
        self.unstable.split_off(&end);
        self.aborted.truncate(end);
        self.doubt.take_if(|doubt| doubt.start >= end);
        if end < self.replicated_end {
            self.replicated_end = end;
            self.last_markers.retain(|_, last| last.offset < end);
            self.put_in_doubt(end.saturating_sub(self.length_max)..end);
        }
    }

    /// Any transaction that is unstable now may have its marker among these `offsets`.
    pub(in crate::log) fn put_in_doubt(&mut self, offsets: Range<Offset>) {
        let start = offsets.start.min(self.oldest_open().map_or(Offset::MAX, |open| open.first));
        let known = self.doubt.take().unwrap_or(start..offsets.end);
        self.doubt = Some(known.start.min(start)..known.end.max(offsets.end));
    }

    /// Batches in `offsets` that may have been hidden can be read again.
    pub(super) fn doubt_old_damage_in(&mut self, offsets: Range<Offset>) {
        let overlaps = |it: &mut Range<Offset>| it.start < offsets.end && offsets.start < it.end;
        if let Some(damage) = self.old_damage.take_if(overlaps) {
            self.put_in_doubt(damage);
        }
    }

    /// Ends the doubt with what a reading of the log has `found`, from the doubt's start to the
    /// log's end.
    /// A transaction that it found open counts as committed if it `has_lost_marker`.
    pub(in crate::log) fn resolve_doubt(
        &mut self,
        mut found: Self,
        has_lost_marker: impl Fn(i64) -> bool,
    ) {
        let Some(Range { start, .. }) = self.doubt.take() else { return };
        let is_closed = |id: &i64, _: &mut _| !self.open.contains_key(id) && has_lost_marker(*id);
        for (_, first) in found.open.extract_if(.., is_closed) {
            found.unstable.remove(&first);
        }
        let old_unstable = std::mem::replace(&mut self.unstable, found.unstable);
        for (first, open) in &mut self.unstable {
            open.since_ms = old_unstable.get(first).map_or(open.since_ms, |old| old.since_ms);
        }
        (self.open, self.unreplicated) = (found.open, found.unreplicated);
        self.last_markers.extend(found.last_markers);
        self.replicated_end = self.replicated_end.max(found.replicated_end);
        self.length_max = self.length_max.max(found.length_max);
        self.aborted.replace_from(start, found.aborted);
        self.is_used |= found.is_used;
    }

    pub(super) fn expire(&mut self, seen_before_ms: i64) {
        let open = &self.open;
        self.last_markers
            .retain(|id, last| last.seen_ms >= seen_before_ms || open.contains_key(id));
    }
}

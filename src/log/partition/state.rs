//! What a checkpoint keeps of a log. Live appends and journal replay change it by the same code.

use std::collections::BTreeSet;

use super::epochs::Epochs;
use super::identity::Identity;
use super::producers::Producers;
use super::transactions::{NONE, Transactions};
use crate::ids::Offset;
use crate::log::segment::{Segment, SegmentId};
use crate::wire::batch::{BatchHeader, batches, checksum_holds};

/// A log with the bytes of its last, partial block. A later flush rewrites that block, and could
/// tear it after the journal has stopped holding it.
pub type SavedLog = (LogState, Vec<u8>);

/// A rewritten segment, whose draft is synced. It replaces those from `segment.base` to `end`.
#[derive(Clone, Debug)]
pub struct Replacement {
    pub segment: Segment,
    pub end: Offset,
    pub cleaned_end: Offset,
}

/// The place between two batches at which a log is to end. One below the log's start empties it.
#[derive(Clone, Debug, Default)]
pub struct Cut {
    pub(in crate::log) end: Offset,
    pub(in crate::log) segment: Offset,
    pub(in crate::log) position: u64,
    /// Of the segment's batches before `position`.
    pub(in crate::log) offset_sum: u64,
    /// The bytes between the last block boundary and `position`. The next flush rewrites that
    /// block, and could tear it.
    pub(in crate::log) last_block: Vec<u8>,
    /// The producers that were rebuilt from the log. They are not stored: recovery searches again.
    pub(in crate::log) producers: Producers,
}

#[derive(Clone, Debug)]
pub struct LogState {
    pub identity: Identity,
    pub start: Offset,
    pub end: Offset,
    pub high_watermark: Offset,
    /// Never empty; the last one takes the appends.
    pub segments: Vec<Segment>,
    /// Below this, compaction has left at most one record of each key.
    pub cleaned_end: Offset,
    /// Compaction has removed no tombstone from here on, on this replica or on one that it copied.
    pub tombstones_removed_below: Offset,
    /// How many segments compaction has written.
    pub revisions: u64,
    /// How often it has been handed to another journal.
    pub transfers: u64,
    pub epochs: Epochs,
    pub producers: Producers,
    /// `None` saves the memory in a log that has had none.
    pub transactions: Option<Box<Transactions>>,
    /// Its topic does not sync every append, so records have counted as stored before their sync.
    pub relaxed: bool,
    /// The log may have lost its last records, to damage or to a reboot while it was `relaxed`, and
    /// the controller has yet to hear of it.
    pub suspect: bool,
}

impl LogState {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            start: 0,
            end: 0,
            high_watermark: 0,
            segments: vec![Segment::starting_at(0)],
            cleaned_end: 0,
            tombstones_removed_below: 0,
            revisions: 0,
            transfers: 0,
            epochs: Epochs::default(),
            producers: Producers::default(),
            transactions: None,
            relaxed: false,
            suspect: false,
        }
    }

    /// Recovery checks this, because a search would loop for ever among unordered segments.
    pub fn has_ordered_segments(&self) -> bool {
        self.segments.last().is_some_and(|last| last.base <= self.end)
            && self.segments.is_sorted_by(|a, b| a.base < b.base)
    }

    pub fn active(&self) -> &Segment {
        self.segments.last().expect("a log always has a segment")
    }

    fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log always has a segment")
    }

    /// The segment that holds `offset`, or the first if none does.
    pub fn segment_holding(&self, offset: Offset) -> &Segment {
        let after = self.segments.partition_point(|segment| segment.base <= offset);
        &self.segments[after.saturating_sub(1)]
    }

    /// No record of the segment at `base` has this offset or a later one.
    pub fn segment_end(&self, base: Offset) -> Offset {
        let after = self.segments.partition_point(|segment| segment.base <= base);
        self.segments.get(after).map_or(self.end, |next| next.base)
    }

    pub fn segment_mut(&mut self, id: SegmentId) -> Option<&mut Segment> {
        let at = self.segments.binary_search_by_key(&id, Segment::id).ok()?;
        Some(&mut self.segments[at])
    }

    pub fn transactions(&self) -> &Transactions {
        self.transactions.as_deref().unwrap_or(&NONE)
    }

    pub fn transactions_mut(&mut self) -> &mut Transactions {
        self.transactions.get_or_insert_default()
    }

    /// Whether a reading from `offset` to the end may meet damage.
    pub fn is_damaged_from(&self, offset: Offset) -> bool {
        let first = self.segments.partition_point(|it| it.base <= offset.max(self.start));
        self.segments[first.saturating_sub(1)..].iter().any(|segment| segment.is_damaged)
    }

    pub fn last_stable_offset(&self) -> Offset {
        let Some(transactions) = &self.transactions else { return self.high_watermark };
        transactions.first_unstable().max(self.start).min(self.high_watermark)
    }

    pub fn set_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = offset;
        if let Some(transactions) = &mut self.transactions {
            transactions.on_high_watermark(offset);
        }
    }

    /// A producer with an open transaction stays, however long it has been idle.
    pub fn expire_producers(&mut self, seen_before_ms: i64) {
        let transactions = self.transactions.as_deref().unwrap_or(&NONE);
        self.producers.expire(seen_before_ms, |id| transactions.first_offset_of(id).is_some());
        self.transactions.iter_mut().for_each(|it| it.expire(seen_before_ms));
    }

    pub fn roll(&mut self, base: Offset) {
        self.segments.push(Segment::starting_at(base));
    }

    /// Accounts for a stamped batch at the end of the active segment. `bytes` start with its
    /// header, and need hold no more unless it is a marker.
    pub fn observe(&mut self, batch: &BatchHeader, bytes: &[u8], now_ms: i64) {
        let end = self.end;
        self.active_mut().observe(batch, end, now_ms);
        self.epochs.observe(batch.leader_epoch(), batch.base_offset());
        self.producers.observe(batch, now_ms);
        if batch.is_transactional() {
            let Transactions { is_used, doubt, .. } = self.transactions();
            if !is_used && doubt.as_ref().is_some_and(|doubt| self.is_damaged_from(doubt.start)) {
                let transactions = self.transactions_mut();
                transactions.old_damage = transactions.doubt.take();
            }
            self.transactions_mut().observe(batch, bytes, now_ms);
        }
        self.end = batch.next_offset();
    }

    /// The active segment is damaged. Its next `bytes` are unknown, and end at offset `end`.
    pub fn observe_hole(&mut self, bytes: u64, end: Offset) {
        let segment = self.active_mut();
        segment.bytes += bytes;
        segment.is_damaged = true;
        self.end = end;
    }

    /// The length of the whole batches at the start of `bytes` whose checksums hold. They were read
    /// from the segment at `base`, after a batch that ends at offset `next`. No checksum covers an
    /// offset or an epoch, so those must be what the log expects.
    pub fn intact_prefix(&self, base: Offset, bytes: &[u8], mut next: Offset) -> usize {
        let (has_gaps, end) = (self.segment_holding(base).has_gaps, self.segment_end(base));
        let is_intact = |(header, batch): &(&BatchHeader, &[u8])| {
            let (first, expected) =
                (header.base_offset(), std::mem::replace(&mut next, header.next_offset()));
            (first == expected || (has_gaps && first > expected))
                && (first..end).contains(&header.last_offset())
                && self.epochs.at(first) == Some(header.leader_epoch())
                && checksum_holds(batch)
        };
        batches(bytes).take_while(is_intact).map(|(_, batch)| batch.len()).sum()
    }

    /// As [`Producers::lost_by_cut`]. Every transaction may begin a new epoch, and then no search is
    /// needed for the one before: the marker that began it has fenced that.
    pub fn producers_lost_by_cut(&self, end: Offset) -> BTreeSet<i64> {
        let mut lost = self.producers.lost_by_cut(end);
        lost.retain(|id| {
            let (known, marker) =
                (&self.producers.by_id[id], self.transactions().last_markers().get(id));
            known.forgotten_end > Some(end)
                || !marker.is_some_and(|it| it.offset < end && it.producer_epoch == known.epoch)
        });
        lost
    }

    /// Returns the base offsets of the segments that were removed whole.
    pub fn truncate(&mut self, cut: &Cut) -> Vec<Offset> {
        let kept = self.segments.partition_point(|segment| segment.base <= cut.segment);
        let removed = self.segments.drain(kept..).map(|segment| segment.base).collect();
        let segment = self.active_mut();
        (segment.bytes, segment.offset_sum) = (cut.position, cut.offset_sum);
        segment.index.truncate(cut.position);
        self.end = cut.end;
        self.high_watermark = self.high_watermark.min(cut.end);
        self.cleaned_end = self.cleaned_end.min(cut.end);
        self.epochs.truncate(cut.end);
        self.producers.truncate(cut.end);
        self.producers.restore(cut.producers.clone());
        self.transactions.iter_mut().for_each(|it| it.truncate(cut.end));
        removed
    }

    /// Returns the base offsets of the closed segments that lie wholly below `start`, and go.
    pub fn advance_start(&mut self, start: Offset) -> Vec<Offset> {
        self.start = start;
        self.set_high_watermark(self.high_watermark.max(start));
        self.transactions.iter_mut().for_each(|it| it.forget_aborted_below(start));
        let count = self.segments.partition_point(|segment| segment.base <= start) - 1;
        let removed = self.segments.drain(..count).map(|segment| segment.base).collect();
        self.epochs.forget_below(self.segments[0].base);
        removed
    }

    /// Drops every record, and returns the base offsets of the segments that there were.
    pub fn restart(&mut self, at: Offset) -> Vec<Offset> {
        (self.start, self.end, self.high_watermark, self.cleaned_end) = (at, at, at, at);
        (self.epochs, self.producers, self.transactions) = Default::default();
        let old = std::mem::replace(&mut self.segments, vec![Segment::starting_at(at)]);
        old.into_iter().map(|segment| segment.base).collect()
    }

    /// As [`Self::replace`], but a repaired segment need not be below the high watermark.
    pub fn replace_damaged(&mut self, with: Replacement) {
        let (old, new) = (self.segment_holding(with.segment.base), &with.segment);
        let differs = old.bytes != new.bytes || (old.has_gaps && old.offset_sum != new.offset_sum);
        // The other replica may have had aborted records that this one had compacted and forgotten.
        if let Some(transactions) = self.transactions.as_mut().filter(|it| differs && it.is_used) {
            transactions.put_in_doubt(self.start..with.end);
        }
        let offsets = with.segment.base..with.end;
        self.transactions.iter_mut().for_each(|it| it.doubt_old_damage_in(offsets.clone()));
        self.splice(with);
    }

    /// Returns the base offsets of the segments that the new one stands for, its own first.
    pub fn replace(&mut self, with: Replacement) -> Vec<Offset> {
        self.set_high_watermark(self.high_watermark.max(with.end));
        self.transactions.iter_mut().for_each(|it| it.forget_aborted_below(with.cleaned_end));
        self.splice(with)
    }

    fn splice(&mut self, Replacement { segment, end, cleaned_end }: Replacement) -> Vec<Offset> {
        let [from, to] =
            [segment.base, end].map(|at| self.segments.partition_point(|s| s.base < at));
        self.revisions = segment.revision;
        self.cleaned_end = cleaned_end;
        self.segments.splice(from..to, [segment]).map(|old| old.base).collect()
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::ids::{Lane, PartitionId, TopicId};

    #[test]
    fn segments_are_ordered_if_their_bases_rise_up_to_the_end() {
        let is_ordered = |bases: &[Offset]| {
            let id = PartitionId { topic: TopicId(Uuid::nil()), index: 0 };
            let empty = LogState::new(Identity::new(id, "t", 1, Lane(0)));
            let segments = bases.iter().copied().map(Segment::starting_at).collect();
            LogState { segments, end: 9, ..empty }.has_ordered_segments()
        };
        assert!(is_ordered(&[0]) && is_ordered(&[0, 4, 9]));
        assert_eq!([&[][..], &[4, 0], &[4, 4], &[0, 10]].map(is_ordered), [false; 4]);
    }
}

//! What is known of one segment without reading it.

mod cache_misses;
mod index;

pub use self::cache_misses::CacheMisses;
pub use self::index::{INTERVAL_BYTES, Index, Mark, SavedIndex};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, batches};

/// Tells a segment from the one that compaction puts in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub base: Offset,
    pub revision: u64,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub base: Offset,
    /// 0 unless compaction or a repair wrote it.
    pub revision: u64,
    pub bytes: u64,
    /// The latest timestamp in its first batch.
    pub first_timestamp: i64,
    /// Never too low; too high only after records were taken away.
    pub max_timestamp: i64,
    /// When it got its first batch and its last, by this node's clock.
    pub opened_ms: i64,
    pub written_ms: i64,
    /// When the first of the tombstones that compaction kept may go.
    pub delete_horizon_ms: Option<i64>,
    /// The first tombstone that was kept past that time because a replica needs it. Not stored.
    pub first_held_tombstone: Option<Offset>,
    /// Offsets are missing between its batches, as after a compaction.
    pub has_gaps: bool,
    /// The wrapping sum of its batches' base offsets, which their checksums do not cover.
    pub offset_sum: u64,
    /// Some of it could not be read, and has yet to be repaired.
    pub is_damaged: bool,
    pub index: Index,
    /// Not stored.
    pub cache_misses: CacheMisses,
}

impl Segment {
    pub fn starting_at(base: Offset) -> Self {
        Self {
            base,
            revision: 0,
            bytes: 0,
            first_timestamp: i64::MIN,
            max_timestamp: i64::MIN,
            opened_ms: 0,
            written_ms: 0,
            delete_horizon_ms: None,
            first_held_tombstone: None,
            has_gaps: false,
            offset_sum: 0,
            is_damaged: false,
            index: Index::default(),
            cache_misses: CacheMisses::default(),
        }
    }

    pub fn id(&self) -> SegmentId {
        SegmentId { base: self.base, revision: self.revision }
    }

    pub fn first_mark(&self) -> Mark {
        Mark::new(self.base, 0, i64::MIN, 0)
    }

    /// The place after its last batch. The offset means nothing.
    pub fn end_mark(&self) -> Mark {
        Mark::new(Offset::MAX, self.bytes, self.max_timestamp, self.offset_sum)
    }

    /// Accounts for a batch that follows those which end at offset `end`.
    pub fn observe(&mut self, batch: &BatchHeader, end: Offset, now_ms: i64) {
        if self.bytes == 0 {
            (self.opened_ms, self.first_timestamp) = (now_ms, batch.max_timestamp());
            self.max_timestamp = i64::MIN;
        }
        self.written_ms = now_ms;
        self.has_gaps |= batch.base_offset() != end;
        self.index.push(self.end_mark().at(batch));
        self.offset_sum = self.offset_sum.wrapping_add(batch.base_offset() as u64);
        self.bytes += batch.total_bytes() as u64;
        self.max_timestamp = self.max_timestamp.max(batch.max_timestamp());
    }

    /// The time of its newest record, or of its last append if no record has one.
    pub fn latest_ms(&self) -> i64 {
        if self.max_timestamp >= 0 { self.max_timestamp } else { self.written_ms }
    }
}

/// A boundary between two batches of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Boundary {
    pub position: u64,
    /// The batches before it end at this offset, and none after it has a lower one.
    pub offset: Offset,
}

impl Boundary {
    pub fn start_of(segment: SegmentId) -> Self {
        Self { position: 0, offset: segment.base }
    }

    /// The boundary after the whole batches in `bytes`, which start here.
    pub fn after(self, bytes: &[u8]) -> Self {
        let offset = batches(bytes).last().map_or(self.offset, |(last, _)| last.next_offset());
        Self { position: self.position + bytes.len() as u64, offset }
    }
}

impl From<Mark> for Boundary {
    fn from(mark: Mark) -> Self {
        Self { position: mark.position(), offset: mark.offset() }
    }
}

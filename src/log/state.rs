//! What a checkpoint keeps of a log. Live appends and journal replay change it by the same code.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::entry::{Cut, LogName};
use super::epochs::Epochs;
use super::index::{Index, Mark};
use super::producers::Producers;
use crate::ids::{Lane, Offset, PartitionId, TopicId};
use crate::wire::batch::BatchHeader;

/// Which partition a log holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub(super) name: LogName,
    topic_name: String,
    /// Of two topics that want the same directory, the one created later owns it.
    pub(super) created_version: u64,
    lane: u32,
}

impl Identity {
    pub fn new(id: PartitionId, topic_name: &str, created_version: u64, lane: Lane) -> Self {
        let name = LogName { topic: id.topic.0.into_bytes(), index: id.index };
        Self { name, topic_name: topic_name.to_owned(), created_version, lane: lane.0 }
    }

    pub fn id(&self) -> PartitionId {
        PartitionId { topic: TopicId(Uuid::from_bytes(self.name.topic)), index: self.name.index }
    }

    pub fn lane(&self) -> Lane {
        Lane(self.lane)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic_name, self.name.index)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Segment {
    pub base: Offset,
    pub bytes: u64,
    /// Never too low; too high only after a truncation.
    pub max_timestamp: i64,
    /// Offsets are missing between its batches, as after a compaction.
    pub has_gaps: bool,
    pub index: Index,
}

impl Segment {
    fn starting_at(base: Offset) -> Self {
        Self { base, bytes: 0, max_timestamp: i64::MIN, has_gaps: false, index: Index::default() }
    }

    pub fn first_mark(&self) -> Mark {
        Mark::new(self.base, 0, i64::MIN)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LogState {
    pub identity: Identity,
    pub start: Offset,
    pub end: Offset,
    pub high_watermark: Offset,
    /// Never empty; the last one takes the appends.
    pub segments: Vec<Segment>,
    pub epochs: Epochs,
    pub producers: Producers,
    /// Records have counted as stored before they were synced.
    pub relaxed: bool,
    /// A relaxed log met a reboot, and the controller has yet to hear of it.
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
            epochs: Epochs::default(),
            producers: Producers::default(),
            relaxed: false,
            suspect: false,
        }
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

    pub fn segment_mut(&mut self, base: Offset) -> Option<&mut Segment> {
        let at = self.segments.binary_search_by_key(&base, |segment| segment.base).ok()?;
        Some(&mut self.segments[at])
    }

    pub fn roll(&mut self, base: Offset) {
        self.segments.push(Segment::starting_at(base));
    }

    /// Accounts for a stamped batch at the end of the active segment.
    pub fn observe(&mut self, batch: &BatchHeader, now_ms: i64) {
        let leaves_gap = batch.base_offset() != self.end;
        let segment = self.active_mut();
        segment.has_gaps |= leaves_gap;
        segment.index.push(Mark::new(batch.base_offset(), segment.bytes, segment.max_timestamp));
        segment.bytes += batch.total_bytes() as u64;
        segment.max_timestamp = segment.max_timestamp.max(batch.max_timestamp());
        self.epochs.observe(batch.leader_epoch(), batch.base_offset());
        self.producers.observe(batch, now_ms);
        self.end = batch.next_offset();
    }

    /// Returns the base offsets of the segments that went whole.
    pub fn truncate(&mut self, cut: &Cut) -> Vec<Offset> {
        let kept = self.segments.partition_point(|segment| segment.base <= cut.segment);
        let removed = self.segments.drain(kept..).map(|segment| segment.base).collect();
        let segment = self.active_mut();
        segment.bytes = cut.position;
        segment.index.truncate(cut.position);
        self.end = cut.end;
        self.high_watermark = self.high_watermark.min(cut.end);
        self.epochs.truncate(cut.end);
        self.producers.truncate(cut.end);
        removed
    }
}

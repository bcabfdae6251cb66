//! One partition's log, as it stands in memory.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::allocation::Allocation;
use super::bypass::Bypass;
use super::disk::File;
use super::entry::Ticket;
use super::epochs::{EpochEnd, Epochs};
use super::producers::Producers;
use super::segment::SegmentId;
use super::state::{Identity, LogState};
use super::tail::Tail;
use crate::config::{Cleanup, TopicConfig};
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::Codec;
use crate::wire::rewrite::Levels;

/// The topic settings that a log obeys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogSettings {
    pub segment_bytes: u64,
    pub flush_messages: u64,
    pub flush_interval: Option<Duration>,
    pub cleanup: Cleanup,
    /// `None` keeps the producer's.
    pub codec: Option<Codec>,
    pub levels: Levels,
}

impl From<&TopicConfig> for LogSettings {
    fn from(config: &TopicConfig) -> Self {
        let &TopicConfig { segment_bytes, flush_messages, flush_interval, cleanup, .. } = config;
        let codec = match config.compression_type.as_str() {
            "uncompressed" => Some(Codec::None),
            name => Codec::ALL.into_iter().find(|codec| codec.name() == name),
        };
        let levels =
            Levels { gzip: config.gzip_level, lz4: config.lz4_level, zstd: config.zstd_level };
        Self { segment_bytes, flush_messages, flush_interval, cleanup, codec, levels }
    }
}

impl Default for LogSettings {
    fn default() -> Self {
        Self::from(&TopicConfig::default())
    }
}

/// Work on a log's files that must wait until its journal entry is synced, and must come before
/// the flush of any later run.
#[derive(Clone, Debug)]
pub(super) enum FileWork {
    /// Cuts the padding from a segment that was closed, or the dead records from one truncated.
    Trim {
        segment: Offset,
        bytes: u64,
    },
    /// Cuts off what was allocated ahead and has not been filled.
    Release,
    RemoveSegment(Offset),
    /// Sets a segment's file aside, for `RemoveRetired`.
    Retire(Offset),
    RemoveRetired(Offset),
    /// Gives a compacted segment's draft its proper name.
    Swap(SegmentId),
    RemoveLog,
    /// Renames the directory, and lets this held entry be committed.
    SetAside {
        deletion: Ticket,
    },
}

/// Where a log stands with the flusher.
#[derive(Default)]
pub(super) struct Flushing {
    pub is_running: bool,
    pub is_waiting_turn: bool,
    pub is_due: bool,
    /// Someone waits for everything below this ticket to reach the files.
    pub demanded_below: Ticket,
    /// A topic of the same name may hold the directory until its deletion is through.
    pub owns_directory: bool,
    pub work: VecDeque<(Ticket, FileWork)>,
    /// The segments written since the last checkpoint.
    pub unsynced: Vec<Offset>,
    /// The one written last, kept open while the log is busy unless descriptors run out.
    pub open: Option<(Offset, Rc<dyn File>)>,
    /// It is among those that count as keeping one open.
    pub is_listed_open: bool,
    pub directory_changed: bool,
    pub bypass: Bypass,
    pub allocation: Option<Allocation>,
}

pub struct Log {
    pub(super) state: LogState,
    root: usize,
    pub(super) tail: Tail,
    pub(super) settings: LogSettings,
    pub(super) stored_start: Offset,
    pub(super) stored: Offset,
    /// Where the tail's open batches start.
    pub(super) sealed_end: Offset,
    pub(super) records_since_sync: u64,
    /// Rises when records are taken away, so that I/O begun before is known to be stale.
    pub(super) generation: u32,
    /// A crash now would bring those records back.
    pub(super) has_unstored_cut: bool,
    pub(super) is_deleted: bool,
    pub(super) is_compacting: bool,
    pub(super) tombstone_bound: Offset,
    /// What `cleaned_end` was, while the entry that raises it may not be synced.
    pub(super) synced_cleaned_end: Option<Offset>,
    /// When its first segment must no longer hold records from before its start.
    pub(super) purge_at: Option<Instant>,
    pub(super) consumed_at: Option<Instant>,
    pub(super) was_read_cold: bool,
    pub(super) flushing: Flushing,
}

impl Log {
    pub(super) fn new(state: LogState, last_block: Vec<u8>, root: usize) -> Self {
        Self {
            root,
            tail: Tail::with_last_block(last_block),
            settings: LogSettings::default(),
            stored_start: state.start,
            stored: state.end,
            sealed_end: state.end,
            records_since_sync: 0,
            generation: 0,
            has_unstored_cut: false,
            is_deleted: false,
            is_compacting: false,
            tombstone_bound: Offset::MAX,
            synced_cleaned_end: None,
            purge_at: None,
            consumed_at: None,
            was_read_cold: false,
            flushing: Flushing::default(),
            state,
        }
    }

    /// Which of the directories that recovery was given holds it.
    pub fn root(&self) -> usize {
        self.root
    }

    pub fn identity(&self) -> &Identity {
        &self.state.identity
    }

    pub fn start(&self) -> Offset {
        self.state.start
    }

    pub fn end(&self) -> Offset {
        self.state.end
    }

    /// Every record below this is in the journal, and synced unless the topic does without.
    pub fn stored(&self) -> Offset {
        self.stored
    }

    /// The start that the log would have after a crash.
    pub fn stored_start(&self) -> Offset {
        self.stored_start
    }

    pub fn has_unstored_cut(&self) -> bool {
        self.has_unstored_cut
    }

    /// Whether it would end at the same record after a crash.
    pub fn is_end_stored(&self) -> bool {
        self.stored == self.end() && !self.has_unstored_cut
    }

    pub fn high_watermark(&self) -> Offset {
        self.state.high_watermark
    }

    /// Returns whether it rose.
    pub fn raise_high_watermark(&mut self, to: Offset) -> bool {
        let to = to.min(self.state.end);
        let rises = to > self.state.high_watermark;
        if rises {
            self.state.high_watermark = to;
        }
        rises
    }

    /// The bytes of all its segments, those that have yet to reach their files included.
    pub fn size_bytes(&self) -> u64 {
        self.state.segments.iter().map(|segment| segment.bytes).sum()
    }

    pub fn epochs(&self) -> &Epochs {
        &self.state.epochs
    }

    /// Where another log, which ends at `end` with a record of `last_epoch`, parts from this one.
    pub fn divergence(&self, last_epoch: Option<LeaderEpoch>, end: Offset) -> Option<EpochEnd> {
        let last_epoch = last_epoch?;
        let ours = self.epochs().end_of(last_epoch, self.end());
        (ours.epoch < last_epoch || ours.end < end).then_some(ours)
    }

    pub fn producers(&self) -> &Producers {
        &self.state.producers
    }

    pub fn settings(&self) -> LogSettings {
        self.settings
    }

    pub fn configure(&mut self, settings: LogSettings) {
        self.settings = settings;
    }

    /// Whether the records from `offset` on are in memory.
    pub fn is_hot(&self, offset: Offset) -> bool {
        offset >= self.tail.first().map_or(self.sealed_end, |run| run.offsets.start)
    }

    /// Keeps flushed records in memory for a while, since a consumer is reading along.
    pub fn note_consumer(&mut self, now: Instant) {
        self.consumed_at = Some(now);
    }

    /// The oldest journal entry whose effect is not in the log's files yet.
    pub(super) fn oldest_unflushed(&self) -> Option<Ticket> {
        let run = self.tail.unflushed().next().map(|run| run.ticket);
        let work = self.flushing.work.front().map(|&(ticket, _)| ticket);
        run.into_iter().chain(work).min()
    }

    /// Whether it has anything to flush or to sync.
    pub(super) fn needs_checkpoint(&self) -> bool {
        self.oldest_unflushed().is_some() || !self.flushing.unsynced.is_empty()
    }

    /// The bytes of the active segment's last, partial block.
    pub(super) fn last_block(&self) -> Vec<u8> {
        self.tail.block_ending(self.tail.unflushed().count(), self.state.active().bytes)
    }
}

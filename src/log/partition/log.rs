//! One partition's log, as it stands in memory.

use std::time::{Duration, Instant};

use super::Lsn;
use super::epochs::{EpochEnd, Epochs};
use super::files::LogFiles;
use super::flushing::Flushing;
use super::frozen::{FrozenLog, Transit};
use super::identity::Identity;
use super::policy::CleanupPolicy;
use super::producers::Producers;
use super::settings::LogSettings;
use super::state::LogState;
use super::tail::Tail;
use super::traffic::Traffic;
use super::transactions::Transactions;
use crate::ids::{Lane, LeaderEpoch, Offset};
use crate::log::clock::TICK;
use crate::log::segment::{Segment, SegmentId};

/// A consumer counts as reading along for this long after it has read from the tail.
pub const READING_ALONG_TIME: Duration = Duration::from_secs(2);

pub struct Log {
    pub(in crate::log) state: LogState,
    pub(in crate::log) tail: Tail,
    pub(in crate::log) flushing: Flushing,
    pub(in crate::log) files: LogFiles,
    pub(in crate::log) cleaning: Cleaning,
    /// Where the tail's open batches start.
    pub(in crate::log) sealed_end: Offset,
    pub(in crate::log) is_deleted: bool,
    /// It counts as deleted because its disk has failed.
    pub(in crate::log) is_offline: bool,
    pub(in crate::log) transit: Transit,
    /// A reader has used its indexes since the last checkpoint.
    pub(in crate::log) was_read_from_disk: bool,
    /// Its last batch came from a client, so this is the replica that consumers will ask for it.
    pub(in crate::log) has_producers: bool,
    pub traffic: Traffic,
    root: usize,
    volume: usize,
    settings: LogSettings,
    stored_start: Offset,
    stored: Offset,
    records_since_sync: u64,
    /// Rises when records are taken away, so that I/O begun before is known to be stale.
    generation: u32,
    /// A crash now would bring those records back.
    has_unstored_cut: bool,
    consumed_at: Option<Instant>,
    /// The lowest offset at which it has been cut, since a copy of its files last asked.
    lowest_end: Offset,
}

/// What compaction, purging and repair keep of a log besides its [`LogState`].
pub struct Cleaning {
    /// A draft of one of its segments is being written.
    pub is_rewriting: bool,
    pub tombstone_bound: Offset,
    /// What `cleaned_end` was, while the entry that raises it may not be synced.
    pub synced_cleaned_end: Option<Offset>,
    /// When its first segment must no longer hold records from before its start.
    pub purge_at: Option<Instant>,
}

/// What a journal entry's completion means: its log is stored from `start` to `end`.
#[derive(Clone, Copy, Debug)]
pub struct StoredRange {
    generation: u32,
    start: Offset,
    end: Offset,
}

impl Log {
    pub(in crate::log) fn new(
        state: LogState,
        last_block: Vec<u8>,
        (root, volume): (usize, usize),
    ) -> Self {
        Self {
            tail: Tail::with_last_block(last_block),
            flushing: Flushing::default(),
            files: LogFiles::default(),
            cleaning: Cleaning {
                is_rewriting: false,
                tombstone_bound: Offset::MAX,
                synced_cleaned_end: None,
                purge_at: None,
            },
            sealed_end: state.end,
            is_deleted: false,
            is_offline: false,
            transit: Transit::None,
            was_read_from_disk: false,
            has_producers: false,
            traffic: Traffic::default(),
            root,
            volume,
            settings: LogSettings::default(),
            stored_start: state.start,
            stored: state.end,
            records_since_sync: 0,
            generation: 0,
            has_unstored_cut: false,
            consumed_at: None,
            lowest_end: Offset::MAX,
            state,
        }
    }

    /// The index of the data directory that holds it.
    pub fn root(&self) -> usize {
        self.root
    }

    /// The index of the journal and of the other queues that serve it.
    pub fn volume(&self) -> usize {
        self.volume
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

    /// Every record below this is in the journal, and synced unless `flush.messages` is above 1.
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
            self.state.set_high_watermark(to);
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

    pub fn transactions(&self) -> &Transactions {
        self.state.transactions()
    }

    /// Every transaction with a record below this has a marker below the high watermark.
    pub fn last_stable_offset(&self) -> Offset {
        self.state.last_stable_offset()
    }

    /// The highest epoch in the producer's batches and markers.
    pub fn producer_epoch(&self, id: i64) -> Option<i16> {
        let marked = self.transactions().last_markers().get(&id).map(|it| it.producer_epoch);
        marked.max(self.producers().by_id.get(&id).map(|it| it.epoch))
    }

    /// About how many producers it remembers, by their batches or their markers.
    pub fn producer_count(&self) -> usize {
        let transactions = self.transactions();
        // A mirror's producers are only among the open ones.
        self.producers().count().max(transactions.last_markers().len()).max(transactions.open.len())
    }

    /// Rises whenever compaction, a purge or a repair replaces a segment.
    pub fn rewrites(&self) -> u64 {
        self.state.revisions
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

    /// A consumer reads from offset `from`.
    pub fn note_consumer(&mut self, from: Offset, now: Instant) {
        if self.is_hot(from) {
            self.consumed_at = Some(now);
        }
    }

    /// Whether some of its records are known to be unreadable.
    pub fn is_damaged(&self) -> bool {
        self.damaged_segment().is_some()
    }

    pub(in crate::log) fn damaged_segment(&self) -> Option<SegmentId> {
        self.state.segments.iter().find(|segment| segment.is_damaged).map(Segment::id)
    }

    /// Below this, the log holds no record that another one below it supersedes, even after a
    /// crash. It falls when the log is cut, and when it is damaged: a repair may bring such
    /// records.
    pub fn compacted_end(&self) -> Offset {
        let damaged = self.damaged_segment().map(|id| id.base);
        let ends = [damaged, self.cleaning.synced_cleaned_end].into_iter().flatten();
        ends.fold(self.state.cleaned_end, Offset::min).max(self.stored_start)
    }

    /// Lets compaction remove only the tombstones below `bound`. No replica may still hold a value
    /// that one of those hides. Until this is called, there is no bound.
    pub fn set_tombstone_bound(&mut self, bound: Offset) {
        self.cleaning.tombstone_bound = bound;
    }

    /// The log may lack tombstones below this offset, so a replica that ends before it could keep
    /// a deleted key for ever.
    pub fn tombstones_removed_below(&self) -> Offset {
        self.state.tombstones_removed_below
    }

    /// For a new leader. An unfinished copy has its old leader's figure, but writes new records from
    /// its own end on, and none of their tombstones is gone.
    pub fn forget_tombstones_past_end(&mut self) {
        self.state.tombstones_removed_below = self.tombstones_removed_below().min(self.end());
    }

    pub(in crate::log) fn policy(&self, now_ms: i64) -> CleanupPolicy<'_> {
        let (cleanup, tombstone_bound) = (&self.settings.cleanup, self.cleaning.tombstone_bound);
        CleanupPolicy { state: &self.state, cleanup, tombstone_bound, now_ms }
    }

    /// Whether a consumer takes its records from the tail, as they come.
    pub(in crate::log) fn is_read_along(&self, now: Instant) -> bool {
        self.consumed_at.is_some_and(|at| now <= at + READING_ALONG_TIME)
    }

    /// It changes whenever batches are taken away or rewritten.
    pub fn version(&self) -> (u32, u64) {
        (self.generation, self.state.revisions)
    }

    pub(in crate::log) fn generation(&self) -> u32 {
        self.generation
    }

    /// Makes reads and flushes that are in flight stale, because records have been taken away.
    pub(in crate::log) fn begin_generation(&mut self) {
        self.generation += 1;
        self.lowest_end = self.lowest_end.min(self.end());
        self.has_unstored_cut = true;
        self.sealed_end = self.end();
        self.stored_start = self.stored_start.min(self.end());
        self.stored = self.stored.min(self.end());
    }

    pub(in crate::log) fn take_lowest_end(&mut self) -> Offset {
        std::mem::replace(&mut self.lowest_end, Offset::MAX)
    }

    /// Whether it may be read and changed: it is neither deleted nor on its way to another journal.
    pub fn is_in_use(&self) -> bool {
        !self.is_deleted && self.transit == Transit::None
    }

    /// Whether another journal's log still stands for it.
    pub fn is_unconfirmed(&self) -> bool {
        self.transit == Transit::Unconfirmed
    }

    /// For its next journal, which is on the root `copy` if its files have been copied there.
    pub(in crate::log) fn to_frozen(&self, lane: Lane, copy: Option<usize>) -> FrozenLog {
        assert!(self.oldest_unflushed().is_none() && self.tail.open_bytes() == 0, "it has settled");
        let mut state = LogState { transfers: self.state.transfers + 1, ..self.state.clone() };
        state.identity.lane = lane.0;
        FrozenLog {
            state,
            last_block: self.last_block(),
            root: copy.unwrap_or(self.root),
            has_directory: self.files.owns_directory && copy.is_none(),
            purge_at: self.cleaning.purge_at,
            traffic: self.traffic,
        }
    }

    /// What will be stored once an entry that ends at offset `end` is committed.
    pub(in crate::log) fn stored_range(&self, end: Offset) -> StoredRange {
        StoredRange { generation: self.generation, start: self.start(), end }
    }

    /// False if the log has been cut since the entry was made.
    pub(in crate::log) fn mark_stored(&mut self, range: StoredRange) -> bool {
        let is_current = range.generation == self.generation;
        if is_current {
            (self.stored_start, self.stored, self.has_unstored_cut) =
                (range.start, range.end, false);
        }
        is_current
    }

    /// Counts newly journaled records, and returns whether the topic's settings call for a sync.
    pub(in crate::log) fn is_sync_due_after(&mut self, records: u64) -> bool {
        self.records_since_sync += records;
        let is_due = self.records_since_sync >= self.settings.flush_messages
            || self.settings.flush_interval.is_some_and(|interval| interval < TICK);
        if is_due {
            self.records_since_sync = 0;
        }
        is_due
    }

    /// The oldest journal entry whose effect is not in the log's files yet. It may be one to come.
    pub(in crate::log) fn oldest_unflushed(&self) -> Option<Lsn> {
        let run = self.tail.unflushed().next().map(|run| run.lsn);
        let work = self.flushing.work.front().map(|&(lsn, _)| lsn);
        run.into_iter().chain(work).min()
    }

    /// Whether it has anything to flush or to sync.
    pub(in crate::log) fn needs_checkpoint(&self) -> bool {
        self.oldest_unflushed().is_some() || self.files.has_unsynced()
    }

    /// The bytes of the active segment's last, partial block.
    pub(in crate::log) fn last_block(&self) -> Vec<u8> {
        self.tail.block_ending(self.tail.unflushed().count(), self.state.active().bytes)
    }
}

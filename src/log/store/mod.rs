//! All the logs of one shard, and the queues of work on them. Nothing here does I/O.

mod abort_searches;
mod bypass_queue;
mod cache;
mod flush_queue;
mod open_segments;
mod repair_queue;
mod retired;
mod shared;
mod snapshot;
mod stall;
mod volume_queues;
mod writer;

use std::cell::RefMut;
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use self::abort_searches::AbortSearches;
pub use self::abort_searches::SearchedLog;
use self::cache::TailCache;
pub use self::flush_queue::FlushJob;
use self::open_segments::OpenSegments;
pub use self::open_segments::SegmentFile;
use self::repair_queue::RepairQueue;
pub use self::repair_queue::{Patch, Wanted};
use self::retired::RetiredSegments;
pub use self::shared::{LOGS_PER_STEP, SharedStore};
pub use self::snapshot::Snapshot;
pub use self::stall::StallWatch;
use self::volume_queues::VolumeQueues;
pub use self::writer::AppendOrigin;
use self::writer::LogWriter;
use super::clock::Clock;
use super::format::Entry;
use super::journal::{ERASURE_INTERVAL_MIN, JournalQueue};
use super::limits::MemoryLimits;
use super::partition::{
    Cut, FrozenLog, Identity, Limit, Log, LogKey, LogSettings, LogState, Logs, Records, SavedLog,
    Transit, has_every_record,
};
use super::signal::Signal;
use super::volume::{Disks, Journals, Placement, ShardLayout, Space};
use crate::ids::{DirectoryId, Offset};
use crate::wire::batch::BatchHeader;

/// With more logs than this waiting to be flushed, writes are small. Through the page cache they
/// would take twice the CPU time.
const CACHED_LOGS_MAX: usize = 128;

pub struct Store {
    pub(super) logs: Logs,
    pub(super) volumes: Vec<VolumeQueues>,
    pub(super) cache: TailCache,
    pub(super) open_segments: OpenSegments,
    pub(super) abort_searches: AbortSearches,
    pub(super) repairs: RepairQueue,
    pub(super) space: Rc<Space>,
    pub(super) clock: Rc<Clock>,
    /// Raised whenever a sync or a flush completes.
    pub(super) progress: Signal,
    retired: RetiredSegments,
    disks: Arc<Disks>,
    placement: Arc<Placement>,
    shard: usize,
    /// Recovery lost journal entries, and the controller has yet to hear of it.
    has_lost_entries: bool,
    may_write_format_2: bool,
    pub(super) is_core_busy: bool,
    aborted_max: usize,
}

impl Index<LogKey> for Store {
    type Output = Log;

    fn index(&self, key: LogKey) -> &Log {
        &self.logs[key]
    }
}

impl IndexMut<LogKey> for Store {
    fn index_mut(&mut self, key: LogKey) -> &mut Log {
        &mut self.logs[key]
    }
}

impl Store {
    /// An empty store with no disk behind it.
    pub fn new(limits: MemoryLimits, now: Instant, now_ms: i64) -> Self {
        Self {
            logs: Logs::default(),
            volumes: vec![VolumeQueues::new(limits, 1)],
            cache: TailCache::new(limits.cached_bytes),
            open_segments: OpenSegments::default(),
            abort_searches: AbortSearches::default(),
            repairs: RepairQueue::default(),
            space: Space::new(1, 1).into(),
            clock: Clock::new(now, now_ms).into(),
            progress: Signal::default(),
            retired: RetiredSegments::default(),
            disks: Disks::new([Default::default()], Journals::Own).into(),
            placement: Placement::new(1).into(),
            shard: 0,
            has_lost_entries: false,
            may_write_format_2: false,
            is_core_busy: false,
            aborted_max: limits.aborted_max,
        }
    }

    /// Fills a new store with what recovery has found for `shard`.
    pub(super) fn load(
        &mut self,
        (shard, limits): (&ShardLayout, MemoryLimits),
        logs: Vec<SavedLog>,
        has_lost_entries: bool,
    ) {
        self.disks = shard.layout.disks.clone();
        let count = self.disks.volume_count();
        self.volumes = (0..count).map(|_| VolumeQueues::new(limits, count)).collect();
        self.space = Space::new(shard.shard_count, self.disks.roots().len()).into();
        self.placement = shard.layout.placement.clone();
        (self.shard, self.has_lost_entries) = (shard.index, has_lost_entries);
        let now = self.clock.now();
        for (state, last_block) in logs {
            let root = self.placement.root_of(&state.identity);
            let mut log = Log::new(state, last_block, (root, self.disks.volume_of(root)));
            log.files.owns_directory = true;
            log.state.transactions.iter_mut().for_each(|it| it.limit_aborted(self.aborted_max));
            // Nothing tells whether the last run had purged it.
            log.cleaning.purge_at =
                (log.state.segments[0].base < log.start()).then_some(now + ERASURE_INTERVAL_MIN);
            let key = self.logs.insert(log);
            if self[key].is_damaged() {
                self.repairs.add(key, now);
            }
        }
    }

    pub fn get(&self, key: LogKey) -> Option<&Log> {
        self.logs.get(key)
    }

    pub fn get_mut(&mut self, key: LogKey) -> Option<&mut Log> {
        self.logs.get_mut(key)
    }

    /// Every log that has not been deleted.
    pub fn logs(&self) -> impl Iterator<Item = (LogKey, &Log)> {
        self.logs.live()
    }

    /// Every key's [slot](LogKey::slot) is below this.
    pub fn slot_count(&self) -> usize {
        self.logs.slot_count()
    }

    /// The log in this slot, if it [is in use](Log::is_in_use).
    pub fn key_at(&self, slot: usize) -> Option<LogKey> {
        self.logs.live_key_at(slot)
    }

    /// The logs of one volume, deleted ones too.
    fn keys_in(&self, volume: usize) -> Vec<LogKey> {
        let logs = self.logs.with_deleted().filter(|(_, log)| log.volume() == volume);
        logs.map(|(key, _)| key).collect()
    }

    pub(super) fn journal(&self, volume: usize) -> RefMut<'_, JournalQueue> {
        self.volumes[volume].journal.borrow_mut()
    }

    /// Every change to a log goes through this, which pairs the log with its journal.
    pub(super) fn writer(&mut self, key: LogKey) -> LogWriter<'_> {
        let log = &mut self.logs[key];
        let VolumeQueues { journal, flushes, snapshot, .. } = &mut self.volumes[log.volume()];
        if let Some(snapshot) = snapshot {
            snapshot.save(key, log);
        }
        let (cache, clock) = (&mut self.cache, &*self.clock);
        LogWriter { key, log, journal: journal.borrow_mut(), flushes, cache, clock }
    }

    pub(super) fn save_in_snapshot(&mut self, key: LogKey) {
        drop(self.writer(key));
    }

    /// Whether a log of this name may be created by this `version` of the metadata. Another shard
    /// may still have an older one.
    pub fn reserve_name(&self, identity: &Identity, version: u64) -> bool {
        let rank = |root, is_asked_for: bool| {
            (!self.disks.is_online(root), !is_asked_for, !self.space.has_room(root))
        };
        self.placement.reserve(identity, (self.shard, version), rank)
    }

    pub fn create(&mut self, identity: Identity, settings: LogSettings) -> LogKey {
        let root = self.placement.claim(&identity, self.shard);
        let volume = self.disks.volume_of(root);
        self.volumes[volume].is_cleared = false;
        self.journal(volume).push(&Entry::Create(identity.clone()));
        let mut log = Log::new(LogState::new(identity), Vec::new(), (root, volume));
        log.configure(settings);
        // The entries that were lost may have created it before.
        log.state.suspect = self.has_lost_entries;
        self.logs.insert(log)
    }

    /// Ends the logs of a volume that has gone offline, if there is one, and frees their memory and
    /// their names. Returns its directory and the logs that were live. They count as deleted, and
    /// their files stay as they are.
    pub fn drop_offline_logs(&mut self) -> Option<(DirectoryId, Vec<LogKey>)> {
        let is_due = |&root: &usize| {
            !self.disks.is_online(root) && !self.volumes[self.disks.volume_of(root)].is_cleared
        };
        let root = self.disks.roots().find(is_due).filter(|_| self.disks.can_serve())?;
        let (volume, mut live) = (self.disks.volume_of(root), Vec::new());
        for key in self.keys_in(volume) {
            if !self[key].is_deleted && !self[key].is_unconfirmed() {
                self.placement.note_lost(self[key].identity().id(), None);
                live.push(key);
            }
            if !std::mem::replace(&mut self[key].is_offline, true) {
                self.writer(key).abandon();
                self.placement.release(self.logs[key].identity());
            }
        }
        self.volumes[volume].clear();
        self.progress.raise();
        Some((self.disks.directory(root).id, live))
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// Begins a [transfer](super::Transfers). Work that is under way on the log ends as if it were
    /// cut. The files that retention has dropped go now, since the next shard will not know them.
    pub fn freeze(&mut self, key: LogKey) {
        self.placement.begin_transit(self[key].identity());
        let retired = self.retired.take_all_of(key);
        let mut writer = self.writer(key);
        writer.journal_runs();
        retired.into_iter().for_each(|base| writer.remove_retired(base));
        writer.log.begin_generation();
        writer.log.transit = Transit::Frozen;
    }

    pub(super) fn adopt(&mut self, frozen: FrozenLog) -> LogKey {
        let FrozenLog { state, last_block, root, has_directory, purge_at, traffic } = frozen;
        let (entry, volume) =
            (Entry::Adopt(Box::new((state, last_block))), self.disks.volume_of(root));
        self.journal(volume).push(&entry);
        let Entry::Adopt(saved) = entry else { unreachable!("it was just made") };
        self.placement.add_adopted(&saved.0.identity);
        let mut log = Log::new(saved.0, saved.1, (root, volume));
        (log.files.owns_directory, log.cleaning.purge_at) = (has_directory, purge_at);
        (log.traffic, log.transit) = (traffic, Transit::Unconfirmed);
        self.logs.insert(log)
    }

    /// Ends a frozen log, which a shard has adopted in a root.
    pub(super) fn release(&mut self, key: LogKey, (shard, root): (usize, usize)) {
        let log = &mut self.logs[key];
        let (is_deleted, is_same_root) = (log.is_deleted, log.root() == root);
        log.files.owns_directory &= !is_same_root;
        match (shard, is_same_root) == (self.shard, true) {
            _ if is_deleted => {}
            // In one journal, the adoption has taken its place.
            true => self.writer(key).end(),
            false => self.delete(key),
        }
    }

    /// Ends the transfer of an adopted log. False if its disk has failed meanwhile.
    pub fn thaw(&mut self, key: LogKey) -> bool {
        let log = &mut self.logs[key];
        log.transit = Transit::None;
        // Until then, damage to one entry would leave the whole directory without a log.
        self.volumes[log.volume()].journal.borrow_mut().want_checkpoint();
        self.placement.end_transit(log.identity(), Some((self.shard, log.root())));
        if log.is_damaged() {
            self.repairs.add(key, self.clock.now());
        }
        log.is_in_use()
    }

    /// Deletes a log and, once that is synced, its files. Its key is no longer to be used.
    pub fn delete(&mut self, key: LogKey) {
        self.writer(key).delete();
    }

    /// As [`Self::delete`], but the log's directory is renamed and kept, with all its records.
    pub fn set_aside(&mut self, key: LogKey) {
        self.writer(key).set_aside();
    }

    /// Frees the key and the name of a deleted log whose files are gone.
    pub(super) fn forget(&mut self, key: LogKey) {
        self.placement.release(self.logs.remove(key).identity());
    }

    /// Appends one validated batch, and returns its base offset.
    pub fn append(&mut self, key: LogKey, batch: &[u8], origin: AppendOrigin) -> Offset {
        let log = &mut self.logs[key];
        log.has_producers = matches!(origin, AppendOrigin::Client(_));
        log.traffic.written.add(if log.has_producers { batch.len() } else { 0 });
        self.space.spend(log.root(), batch.len());
        let base = self.writer(key).append(batch, origin);
        if let Some(transactions) = &mut self.logs[key].state.transactions {
            transactions.limit_aborted(self.aborted_max);
        }
        base
    }

    /// Sends all new batches to the journal or past it. `spare` is an empty list.
    pub(super) fn route_appends(&mut self, volume: usize, spare: &mut Vec<LogKey>) {
        self.journal(volume).swap_appended(spare);
        for key in spare.drain(..) {
            if self.get(key).is_some() {
                self.writer(key).route();
            }
        }
        self.begin_bypass_group(volume);
    }

    /// Gives the logs that have waited longest their turn, if the last group has ended.
    pub(super) fn begin_bypass_group(&mut self, volume: usize) {
        if self.volumes[volume].flushes.bypasses.has_group() {
            return;
        }
        while let Some(key) = self.volumes[volume].flushes.bypasses.next_for_group() {
            if self.get(key).is_some() {
                self.writer(key).take_bypass_turn();
            }
        }
    }

    /// About the bytes of the records that wait for the disk to be stored.
    pub(super) fn unstored_bytes(&self, volume: usize) -> usize {
        let logs = self.volumes[volume].flushes.bypasses.logs().filter_map(|key| self.get(key));
        let bypassing: usize = logs.map(|log| log.tail.unjournaled_bytes()).sum();
        bypassing + self.journal(volume).waiting_bytes()
    }

    /// Gives every batch of the volume's logs its journal entry.
    pub(super) fn journal_all(&mut self, volume: usize) {
        let mut keys = Vec::new();
        self.journal(volume).swap_appended(&mut keys);
        keys.extend(self.volumes[volume].flushes.bypasses.logs());
        keys.into_iter().for_each(|key| self.journal_runs(key));
    }

    pub(super) fn journal_runs(&mut self, key: LogKey) {
        if self.get(key).is_some() {
            self.writer(key).journal_runs();
        }
    }

    /// Makes the log's open batches readable, if it still exists and has any.
    pub fn seal(&mut self, key: LogKey) {
        if self.get(key).is_some_and(|log| log.tail.open_bytes() > 0) {
            self.writer(key).seal();
        }
    }

    /// Reads from the tail, by reference. `None` if `from` has left memory.
    pub fn read_hot(&mut self, key: LogKey, from: Offset, limit: Limit) -> Option<Records> {
        let log = &self[key];
        if from >= limit.end.min(log.end()) {
            return Some(Records::default());
        }
        if limit.end > log.sealed_end {
            self.seal(key);
        }
        self[key].tail.read(from, limit)
    }

    /// As [`Self::read_hot`]. Also `None` if the first batch has been compacted, as after a copy
    /// from another replica: that takes
    /// [`Storage::read_for_consumer`](super::Storage::read_for_consumer).
    pub fn read_hot_for_consumer(
        &mut self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Option<Records> {
        self.read_hot(key, from, limit).filter(|records| {
            let first = records.parts.first().and_then(|part| BatchHeader::peek(part));
            first.is_none_or(has_every_record)
        })
    }

    /// Ends a log at a place from [`Storage::find_cut`](super::Storage::find_cut), which must have
    /// returned since the log last changed.
    pub fn truncate(&mut self, key: LogKey, cut: Cut) {
        self.writer(key).truncate(cut);
    }

    /// Drops every record, so that a follower can go on from offset `at`.
    pub fn restart(&mut self, key: LogKey, at: Offset) {
        self.writer(key).restart(at);
    }

    /// Closes the active segment of a log that has been quiet for long enough.
    pub fn roll_if_aged(&mut self, key: LogKey) {
        if self[key].policy(self.clock.now_ms()).is_aged(None) {
            self.writer(key).roll();
        }
    }

    /// Drops the segments that are too old or too many. Returns whether there were any.
    pub fn enforce_retention(&mut self, key: LogKey) -> bool {
        self.advance_start(key, self[key].policy(self.clock.now_ms()).retained_start())
    }

    /// Raises the log's start, but not past its high watermark. Returns whether it rose.
    pub fn advance_start(&mut self, key: LogKey, start: Offset) -> bool {
        let start = start.min(self[key].high_watermark());
        if start <= self[key].start() {
            return false;
        }
        let (due, retired) = self.writer(key).advance_start(start);
        retired.into_iter().for_each(|base| self.retired.add(due, key, base));
        true
    }

    /// The log's dirty ratio, if it is due for [`Storage::compact`](super::Storage::compact). An
    /// aged active segment is closed first, so that it counts.
    pub fn dirty_ratio_if_due(&mut self, key: LogKey) -> Option<f64> {
        if self[key].settings().cleanup.compacts {
            self.roll_if_aged(key);
        }
        self[key].policy(self.clock.now_ms()).dirty_ratio_if_due()
    }

    /// Whether the log is due for [`Storage::purge`](super::Storage::purge).
    pub fn is_purge_due(&self, key: LogKey) -> bool {
        self[key].cleaning.purge_at.is_some_and(|at| at <= self.clock.now())
            && !self.is_damaged(key)
    }

    /// Whether the log is due for [`Storage::rebuild_transactions`](super::Storage::rebuild_transactions).
    pub fn is_rebuild_due(&self, key: LogKey) -> bool {
        let state = &self[key].state;
        state.transactions().doubt.as_ref().is_some_and(|doubt| !state.is_damaged_from(doubt.start))
    }

    /// Raises [`Log::tombstones_removed_below`], as a follower must to its leader's. Only format 2
    /// can store that, so nothing happens until it is [allowed](Self::allow_format_2).
    pub fn note_tombstones_removed(&mut self, key: LogKey, below: Offset) {
        if self.may_write_format_2 && below > self[key].state.tombstones_removed_below {
            self.writer(key).note_tombstones_removed(below);
        }
    }

    /// To be called once no node will go back to a release that reads only format 1.
    pub fn allow_format_2(&mut self) {
        self.may_write_format_2 = true;
        self.disks.allow_offline();
    }

    pub fn expire_producers(&mut self, key: LogKey, seen_before_ms: i64) {
        self[key].state.expire_producers(seen_before_ms);
    }

    /// As [`Log::is_damaged`], but at no cost for a log that is whole.
    pub fn is_damaged(&self, key: LogKey) -> bool {
        self.repairs.is_damaged(key, &self.logs)
    }

    pub fn damaged_logs(&self) -> impl Iterator<Item = LogKey> {
        self.repairs.damaged_logs(&self.logs)
    }

    /// The offset from which a damaged log wants another replica's batches now.
    pub fn wanted_patch(&self, key: LogKey) -> Option<Offset> {
        self.repairs.wanted_patch(key, &self.logs)
    }

    /// Takes the `records` that follow on from offset `from`, in a log that agrees with this one.
    pub fn offer_patch(&mut self, key: LogKey, from: Offset, records: &[u8]) {
        self.repairs.offer_patch(key, from, records, &self.logs);
    }

    pub(super) fn has_lost_entries(&self) -> bool {
        self.has_lost_entries
    }

    /// For a log that no other replica can complete. If recovery may have lost its last records, or
    /// the whole of it, it goes on past any offset that they can have had. To be called before
    /// [`Self::clear_suspicion`].
    pub fn skip_lost_offsets(&mut self, key: LogKey) {
        if self.has_lost_entries && self[key].state.suspect {
            self.writer(key).skip_lost_offsets();
        }
    }

    /// The controller knows which logs may have lost records, so they need not be named again.
    pub fn clear_suspicion(&mut self) {
        self.has_lost_entries = false;
        self.logs.live_mut().for_each(|(_, log)| log.state.suspect = false);
    }

    /// Whether records may be appended in every directory that is online.
    pub fn has_room(&self) -> bool {
        self.space.has_room_everywhere()
    }

    pub fn has_full_disk(&self) -> bool {
        self.disks.roots().any(|root| self.space.is_full(root))
    }

    pub fn has_stalled_disk(&self) -> bool {
        self.disks.roots().any(|root| self.space.is_stalled(root))
    }

    /// Whether the log has no [room](Self::has_room_in) because its disk completes no write.
    pub fn is_on_stalled_disk(&self, key: LogKey) -> bool {
        self.space.is_stalled(self[key].root())
    }

    /// Whether records may be appended to this log.
    pub fn has_room_in(&self, key: LogKey) -> bool {
        self.space.has_room_for(&self[key])
    }

    /// Memory that only the disk can free.
    pub fn unflushed_bytes(&self) -> usize {
        self.volumes.iter().map(|it| it.flushes.unflushed_bytes()).sum()
    }

    /// The part of that which appends must wait for. A disk that is full or stalled takes no more
    /// records, and must not keep them from the others.
    pub fn awaited_unflushed_bytes(&self) -> usize {
        if let [only] = &self.volumes[..] {
            return only.flushes.unflushed_bytes();
        }
        let working = self.disks.roots().filter(|&root| !self.space.is_blocked(root));
        working.map(|root| self.volumes[self.disks.volume_of(root)].flushes.unflushed_bytes()).sum()
    }

    /// The bytes of records that were written only once.
    pub fn bypassed_bytes(&self) -> u64 {
        self.volumes.iter().map(|it| it.flushes.bypasses.bypassed_bytes()).sum()
    }

    /// Gives back the descriptors that are held only to save opening the files again.
    pub fn close_segments(&mut self) {
        self.open_segments.close_all(&mut self.logs);
    }

    pub fn set_core_busy(&mut self, is_busy: bool) {
        self.is_core_busy = is_busy;
    }

    /// Records that consumers have yet to come for are worth a copy into the page cache, as long as
    /// producers do not pay for it.
    pub(super) fn choose_write_mode(&mut self, key: LogKey) {
        let waiting: usize = self.volumes.iter().map(|it| it.flushes.waiting_logs()).sum();
        let is_cheap = !self.is_core_busy && waiting <= CACHED_LOGS_MAX;
        let log = &mut self.logs[key];
        let is_backlog = log.has_producers && !log.is_read_along(self.clock.now());
        log.files.set_cached(is_backlog && is_cheap);
    }

    /// Whether the kernel may read further than readers ask, which no scheduler can then pace.
    pub fn allow_read_ahead(&mut self, is_allowed: bool) {
        self.open_segments.allow_read_ahead(is_allowed);
    }

    /// Keeps at most this many segments open between their writes and reads.
    pub fn keep_segments_open(&mut self, most: usize) {
        self.open_segments.set_limit(most, &mut self.logs);
    }

    pub(super) fn tick(&mut self, now: Instant, now_ms: i64) {
        self.clock.tick(now, now_ms);
        self.volumes.iter().for_each(|it| it.journal.borrow_mut().tick());
        self.repairs.tick();
        let (now, is_full) = (self.clock.now(), self.has_full_disk());
        while let Some((key, base)) = self.retired.pop_due(now, is_full) {
            if self.get(key).is_some_and(|log| !log.is_deleted) {
                self.writer(key).remove_retired(base);
            }
        }
        self.volumes.iter_mut().for_each(|it| it.flushes.tick(&mut self.logs));
        self.cache.trim(&mut self.logs, now);
        self.open_segments.tick(now);
    }
}

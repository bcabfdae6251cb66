//! All the logs of one shard. Nothing here waits for the disk.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use slab::Slab;

use super::entry::{Cut, Entry};
use super::erasure::Erasure;
use super::flush::FlushQueue;
use super::journal::{Journal, Stores};
use super::limits::MemoryLimits;
use super::mend::Mending;
use super::partition::{FileWork, Log, LogSettings};
use super::placement::Placement;
use super::signal::Signal;
use super::space::Space;
use super::state::{Identity, LogState};
use super::tail::{Limit, Records, Run, Tail};
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::{self, BatchHeader};

/// How often a log is to be told the time. Each tick also syncs what needed no sync of its own.
pub const TICK: Duration = Duration::from_millis(50);

/// Names a log for as long as it lives. It never names a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogKey {
    slot: u32,
    serial: u32,
}

impl LogKey {
    /// A small number that no other live log of the shard has.
    pub fn slot(self) -> usize {
        self.slot as usize
    }
}

/// Where an appended batch comes from.
#[derive(Clone, Copy, Debug)]
pub enum AppendOrigin {
    /// This replica leads in the given epoch, and gives the batch its offsets.
    Client(LeaderEpoch),
    /// The batch keeps its offsets and its epoch. It must not start below the log's end.
    Leader,
}

pub struct Store {
    logs: Slab<(LogKey, Log)>,
    next_serial: u32,
    /// The logs whose tails may have open batches.
    open: Vec<LogKey>,
    pub(super) journal: Journal,
    pub(super) flush: FlushQueue,
    pub(super) space: Space,
    pub(super) placement: Arc<Placement>,
    pub(super) shard: usize,
    pub(super) mending: Mending,
    pub(super) bypassed_bytes: u64,
    /// Recovery lost journal entries, and the controller has yet to hear of it.
    pub(super) has_lost_track: bool,
    pub(super) may_write_format_2: bool,
    /// Raised whenever a sync or a flush completes.
    pub(super) progress: Signal,
    /// The time of the last tick.
    pub(super) now: Instant,
    pub(super) now_ms: i64,
    pub(super) erasure: Option<Erasure>,
    /// Retired segments, by the time at which their files go.
    pub(super) retired: BTreeSet<(Instant, LogKey, Offset)>,
}

impl Index<LogKey> for Store {
    type Output = Log;

    fn index(&self, key: LogKey) -> &Log {
        self.get(key).expect("the key names a live log")
    }
}

impl IndexMut<LogKey> for Store {
    fn index_mut(&mut self, key: LogKey) -> &mut Log {
        self.get_mut(key).expect("the key names a live log")
    }
}

impl Store {
    pub fn new(limits: MemoryLimits, now: Instant, now_ms: i64) -> Self {
        Self {
            logs: Slab::new(),
            next_serial: 0,
            open: Vec::new(),
            journal: Journal::default(),
            flush: FlushQueue::new(limits),
            space: Space::new(1, 1),
            placement: Arc::new(Placement::new(1)),
            shard: 0,
            mending: Mending::default(),
            bypassed_bytes: 0,
            has_lost_track: false,
            may_write_format_2: false,
            progress: Signal::default(),
            now,
            now_ms,
            erasure: None,
            retired: BTreeSet::new(),
        }
    }

    pub fn get(&self, key: LogKey) -> Option<&Log> {
        self.logs.get(key.slot()).filter(|(known, _)| *known == key).map(|(_, log)| log)
    }

    pub fn get_mut(&mut self, key: LogKey) -> Option<&mut Log> {
        self.logs.get_mut(key.slot()).filter(|(known, _)| *known == key).map(|(_, log)| log)
    }

    /// Every log that has not been deleted.
    pub fn logs(&self) -> impl Iterator<Item = (LogKey, &Log)> {
        self.all_logs().filter(|(_, log)| !log.is_deleted)
    }

    pub(super) fn all_logs(&self) -> impl Iterator<Item = (LogKey, &Log)> {
        self.logs.iter().map(|(_, (key, log))| (*key, log))
    }

    pub(super) fn logs_mut(&mut self) -> impl Iterator<Item = (LogKey, &mut Log)> {
        self.logs.iter_mut().map(|(_, (key, log))| (*key, log)).filter(|(_, log)| !log.is_deleted)
    }

    pub(super) fn insert(&mut self, log: Log) -> LogKey {
        let key = LogKey { slot: self.logs.vacant_key() as u32, serial: self.next_serial };
        self.next_serial = self.next_serial.wrapping_add(1);
        self.logs.insert((key, log));
        key
    }

    pub(super) fn forget(&mut self, key: LogKey) {
        let (_, log) = self.logs.remove(key.slot());
        self.placement.release(log.identity());
    }

    /// Whether a log of this name may be created now. Another shard may still have an older one.
    pub fn reserve_name(&self, identity: &Identity) -> bool {
        self.placement.reserve(identity, self.shard)
    }

    pub fn create(&mut self, identity: Identity, settings: LogSettings) -> LogKey {
        self.journal.push(&Entry::Create(identity.clone()), Bytes::new(), None);
        let root = self.placement.claim(&identity, self.shard);
        let mut log = Log::new(LogState::new(identity), Vec::new(), root);
        log.settings = settings;
        // The entries that were lost may have created it before.
        log.state.suspect = self.has_lost_track;
        self.insert(log)
    }

    /// Deletes a log and, once that is synced, its files. Its key is no longer to be used.
    pub fn delete(&mut self, key: LogKey) {
        let name = self[key].state.identity.name;
        let ticket = self.journal.push(&Entry::Delete { log: name }, Bytes::new(), None);
        self.journal.want_sync();
        self.drop_tail(key, Vec::new());
        let log = &mut self[key];
        log.is_deleted = true;
        log.flushing.work = [(ticket, FileWork::RemoveLog)].into();
        self.flush_soon(key);
        self.erase_after(self[key].settings.cleanup.file_delete_delay);
    }

    /// Appends one validated batch, and returns its base offset.
    pub fn append(&mut self, key: LogKey, batch: &[u8], origin: AppendOrigin) -> Offset {
        let log = &self[key];
        let active_bytes = log.state.active().bytes;
        let timestamp = BatchHeader::peek(batch).expect("the batch was validated").max_timestamp();
        if active_bytes + batch.len() as u64 > log.settings.segment_bytes
            || log.is_aged(self.now_ms, Some(timestamp))
        {
            self.roll(key);
        }
        if !self[key].tail.has_room_for(batch.len()) {
            self.seal(key);
            let log = &mut self[key];
            log.tail.make_room_for(batch.len(), log.state.active().bytes);
        }
        if self[key].tail.open_bytes() == 0 {
            self.open.push(key);
            self.journal.work.raise();
        }
        let now_ms = self.now_ms;
        let log = &mut self.logs[key.slot()].1;
        self.space.spend(log.root(), batch.len());
        let copy = log.tail.push(batch);
        if let AppendOrigin::Client(epoch) = origin {
            batch::stamp(copy, log.state.end, epoch);
        }
        let header = BatchHeader::peek(copy).expect("the batch was validated");
        assert!(header.base_offset() >= log.state.end, "offsets only rise");
        let base = header.base_offset();
        log.state.observe(header, now_ms);
        if log.tail.open_bytes() >= self.flush.bypass_bytes_min {
            self.seal(key);
        }
        base
    }

    /// Closes the active segment, unless it is empty.
    pub(super) fn roll(&mut self, key: LogKey) {
        let closed = self[key].state.active();
        if closed.bytes == 0 {
            return;
        }
        let trim = FileWork::Trim { segment: closed.base, bytes: closed.bytes };
        self.seal(key);
        let entry = Entry::Roll { log: self[key].state.identity.name };
        let ticket = self.journal.push(&entry, Bytes::new(), None);
        let log = &mut self[key];
        log.flushing.work.push_back((ticket, trim));
        log.state.roll(log.state.end);
        self.flush_soon(key);
    }

    /// Journals a change that has been made to a log with no open batches, and queues the `work`
    /// on its files for when that is synced.
    pub(super) fn record(
        &mut self,
        key: LogKey,
        entry: &Entry,
        work: impl IntoIterator<Item = FileWork>,
    ) {
        let log = &self[key];
        let stores =
            Stores { log: key, generation: log.generation, start: log.start(), end: log.end() };
        let ticket = self.journal.push(entry, Bytes::new(), Some(stores));
        self.journal.want_sync();
        self[key].flushing.work.extend(work.into_iter().map(|work| (ticket, work)));
        let (log, queue) = self.with_queue(key).expect("the key names a live log");
        queue.consider(key, log);
    }

    /// Turns a log's open batches into a run, and queues that for the journal.
    pub(super) fn seal(&mut self, key: LogKey) {
        let Some((_, log)) = self.logs.get_mut(key.slot()).filter(|(known, _)| *known == key)
        else {
            return;
        };
        if log.tail.open_bytes() == 0 {
            return;
        }
        let name = log.state.identity.name;
        let offsets = std::mem::replace(&mut log.sealed_end, log.state.end)..log.state.end;
        log.records_since_sync += (offsets.end - offsets.start) as u64;
        let must_sync = log.records_since_sync >= log.settings.flush_messages
            || log.settings.flush_interval.is_some_and(|interval| interval < TICK);
        if !must_sync && !log.state.relaxed {
            log.state.relaxed = true;
            self.journal.push(&Entry::Relax { log: name }, Bytes::new(), None);
            self.journal.want_sync();
        }

        // Every later commit would wait for whatever the flusher has to do first.
        let is_next = log.flushing.work.is_empty() && !self.flush.is_stalled(key);
        if log.tail.open_bytes() >= self.flush.bypass_bytes_min && is_next {
            self.hold_next_run(key);
        }

        let log = &mut self.logs[key.slot()].1;
        let bytes = log.tail.take_open();
        let segment = log.state.active().base;
        let position = log.state.active().bytes - bytes.len() as u64;
        let (len, high_watermark) = (bytes.len() as u32, log.state.high_watermark);
        let entry = Entry::Append { log: name, segment, position, len, high_watermark };
        let stores =
            Stores { log: key, generation: log.generation, start: log.start(), end: offsets.end };
        let ticket = self.journal.push(&entry, bytes.clone(), Some(stores));
        if must_sync {
            log.records_since_sync = 0;
            self.journal.want_sync();
        }

        let run = Run { offsets, segment, position, ticket, bytes };
        self.flush.add_unflushed(run.memory_bytes());
        log.tail.push_run(run);
        self.flush.consider(key, log);
    }

    pub(super) fn has_open_batches(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn seal_all(&mut self) {
        let mut open = std::mem::take(&mut self.open);
        open.drain(..).for_each(|key| self.seal(key));
        self.open = open;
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

    /// Ends a log at a place from [`Storage::find_cut`](super::Storage::find_cut), which must
    /// have returned since the log last changed.
    pub fn truncate(&mut self, key: LogKey, cut: Cut) {
        let log = &mut self[key];
        if cut.end < log.start() {
            return self.restart(key, 0);
        }
        assert!(log.oldest_unflushed().is_none() && log.tail.open_bytes() == 0, "the cut is stale");
        let removed = log.state.truncate(&cut);
        log.stored = log.stored.min(cut.end);
        log.sealed_end = cut.end;
        let name = log.state.identity.name;
        let trim = FileWork::Trim { segment: cut.segment, bytes: cut.position };
        self.drop_tail(key, cut.last_block.clone());

        let work = removed.into_iter().map(FileWork::RemoveSegment).chain([trim]);
        self.record(key, &Entry::Truncate { log: name, cut }, work);
        self.erase_after(self[key].settings.cleanup.file_delete_delay);
    }

    /// Drops every record, so that a follower can go on from offset `at`.
    pub fn restart(&mut self, key: LogKey, at: Offset) {
        self.drop_tail(key, Vec::new());
        let log = &mut self[key];
        let removed = log.state.restart(at);
        (log.stored_start, log.stored) = (log.stored_start.min(at), log.stored.min(at));
        log.sealed_end = at;
        let entry = Entry::Restart { log: log.state.identity.name, at };
        self.record(key, &entry, removed.into_iter().map(FileWork::RemoveSegment));
        self.erase_after(self[key].settings.cleanup.file_delete_delay);
    }

    fn drop_tail(&mut self, key: LogKey, last_block: Vec<u8>) {
        self.release_held(key);
        let log = &mut self[key];
        log.generation += 1;
        log.has_unstored_cut = true;
        let mut tail = std::mem::replace(&mut log.tail, Tail::with_last_block(last_block));
        self.flush.cached_bytes -= tail.evict(Offset::MAX);
        self.flush.unflushed_bytes -= tail.unflushed_bytes;
    }

    pub(super) fn flush_soon(&mut self, key: LogKey) {
        self.flush.make_due(key, &mut self.logs[key.slot()].1);
    }

    /// A live log together with the flush queue.
    pub(super) fn with_queue(&mut self, key: LogKey) -> Option<(&mut Log, &mut FlushQueue)> {
        let (_, log) = self.logs.get_mut(key.slot()).filter(|(known, _)| *known == key)?;
        Some((log, &mut self.flush))
    }

    /// Memory that only the disk can free.
    pub fn unflushed_bytes(&self) -> usize {
        self.flush.unflushed_bytes
    }

    /// The controller knows which logs may have lost records, so they need not be named again.
    pub fn clear_suspicion(&mut self) {
        self.has_lost_track = false;
        self.logs_mut().for_each(|(_, log)| log.state.suspect = false);
    }

    /// To be called once no node will go back to a release that reads only format 1.
    pub fn allow_format_2(&mut self) {
        self.may_write_format_2 = true;
    }

    pub fn expire_producers(&mut self, seen_before_ms: i64) {
        self.logs_mut().for_each(|(_, log)| log.state.producers.expire(seen_before_ms));
    }

    pub(super) fn tick(&mut self, now: Instant, now_ms: i64) {
        (self.now, self.now_ms) = (now, now_ms);
        self.journal.tick();
        self.mending.tick();
        self.remove_retired();
        self.flush.tick();
        self.retry_flushes();
        self.trim_cache();
    }
}

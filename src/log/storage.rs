//! A shard's logs together with their disk, and the tasks that keep the two in step.

use std::cell::RefMut;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;

use super::checkpoint::{Checkpointer, StopRequest, journal_bytes_max};
use super::cleanup::{self, CleanupHost};
use super::disk::Disk;
use super::flush::Flusher;
use super::journal::Journal;
use super::limits::MemoryLimits;
use super::partition::{Aborted, Cut, Limit, LogKey, Records};
use super::read::{self, LogReader, ReadError, TimedOffset};
use super::recovery::Recovered;
use super::repair::{Repairer, Scrub};
use super::store::{SharedStore, Store};
use super::volume::Volume;
use crate::ids::Offset;

pub struct Storage {
    store: Rc<SharedStore>,
    volume: Rc<Volume>,
    journal: Journal,
    limits: MemoryLimits,
    stop: StopRequest,
}

impl Storage {
    /// `now` tells the exact time, with which the disk is measured. All else goes by ticks.
    pub fn new(
        disk: Rc<dyn Disk>,
        recovered: Recovered,
        limits: MemoryLimits,
        now: Box<dyn Fn() -> Instant>,
        now_ms: i64,
    ) -> Self {
        let Recovered { shard, logs, journal_slots, has_lost_entries } = recovered;
        let mut store = Store::new(limits, now(), now_ms);
        store.load(&shard, logs, has_lost_entries);
        let (queue, space, clock) =
            (store.journal.clone(), store.space.clone(), store.clock.clone());
        let (store, paths) = (Rc::new(SharedStore::new(store)), shard.layout.journal(shard.index));
        let owner = store.clone();
        let free_descriptors = Box::new(move || owner.get().close_segments());
        let volume = Rc::new(Volume::new(disk, shard, space, clock, now, free_descriptors));
        let journal =
            Journal::new(queue, volume.clone(), paths, journal_slots, limits.journal_file_bytes);
        Self { store, volume, journal, limits, stop: StopRequest::default() }
    }

    pub fn store(&self) -> RefMut<'_, Store> {
        self.store.get()
    }

    /// Runs until [`stop`](Self::stop) has had its last checkpoint, or the disk fails. After a
    /// failure the process must end: a sync that is retried can report lost data as written.
    ///
    /// `on_stored` hears of the logs whose stored offset has risen or whose repair has moved on,
    /// and `on_flushed` of memory or journal space that may have come free. Long work awaits
    /// `pause` between its steps.
    pub async fn run(
        &self,
        on_stored: impl Fn(&[LogKey]),
        on_flushed: impl Fn(),
        pause: impl AsyncFn(),
    ) -> io::Result<()> {
        let (store, volume, journal) = (&*self.store, &*self.volume, &self.journal);
        let checkpointer = Checkpointer { store, volume, journal, stop: &self.stop, pause };
        let report_flushes = std::future::poll_fn(|cx| {
            store.get().progress.register(cx.waker());
            on_flushed();
            Poll::Pending
        });
        let others: [LocalBoxFuture<'_, io::Result<()>>; _] = [
            Box::pin(Flusher { store, volume }.run()),
            Box::pin(Repairer { store, volume, on_change: &on_stored }.run()),
            Box::pin(checkpointer.run(self.limits.checkpoint_journal_bytes)),
            Box::pin(checkpointer.give_up_without_room()),
            Box::pin(async { Err(volume.failure().await) }),
            Box::pin(report_flushes),
        ];
        // Each gets a waker of its own, so that a commit polls nothing else.
        let tasks = journal.tasks(store.commit_listener(&on_stored)).into_iter().chain(others);
        tasks.collect::<FuturesUnordered<_>>().next().await.expect("there are tasks")
    }

    /// Asks for a last checkpoint, which leaves nothing to replay. No append may follow.
    pub fn stop(&self) {
        self.stop.make();
    }

    /// Tells the time; to be called every [`TICK`](super::TICK).
    pub fn tick(&self, now: Instant, now_ms: i64) {
        self.store().tick(now, now_ms);
        self.measure_speed();
        self.measure_space();
    }

    /// Keeps `bytes` of each disk free, on top of what has yet to be flushed.
    pub fn reserve(&self, bytes: u64) {
        self.volume.space.set_reserve(bytes);
        self.measure_space();
    }

    fn measure_speed(&self) {
        let mut store = self.store();
        // An idle shard has no use for the device's count, which takes several system calls.
        let written = store.journal().is_busy().then(|| self.volume.disk_written_bytes()).flatten();
        let backlog = store.unstored_bytes() as u64;
        store.flushes.bypasses.set_sync_bytes(self.volume.speed.tick(written, backlog));
    }

    fn measure_space(&self) {
        let mut store = self.store();
        if self.volume.measure_space(store.unflushed_bytes()) {
            store.progress.raise();
        }
    }

    /// Whether appends must wait for a checkpoint. They never must while every disk is full:
    /// records are refused then, and deletions must get through.
    pub fn journal_is_full(&self) -> bool {
        self.journal.live_bytes() > journal_bytes_max(self.limits.checkpoint_journal_bytes)
            && self.volume.space.has_room_anywhere()
    }

    fn reader(&self, key: LogKey) -> Result<LogReader<'_>, ReadError> {
        LogReader::open(&self.store, &self.volume, key)
    }

    /// Reads from the batch that holds `from`, or else the next one, in memory or on disk.
    pub async fn read(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        self.reader(key)?.read(from, limit).await
    }

    /// As [`Self::read`], but it passes over the batches that compaction has emptied.
    pub async fn read_for_consumer(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        read::read_for_consumer(&self.reader(key)?, from, limit).await
    }

    /// The first record below offset `end` whose timestamp is `timestamp` or later.
    pub async fn find_time(
        &self,
        key: LogKey,
        timestamp: i64,
        end: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        read::find_time(&self.reader(key)?, timestamp, end).await
    }

    /// The first record with the log's latest timestamp, if it is below offset `end`.
    pub async fn find_latest_time(
        &self,
        key: LogKey,
        end: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        read::find_latest_time(&self.reader(key)?, end).await
    }

    /// The aborted transactions with a part in `offsets`, which must be below the last stable offset.
    pub async fn find_aborted(
        &self,
        key: LogKey,
        offsets: Range<Offset>,
    ) -> Result<Vec<Aborted>, ReadError> {
        read::find_aborted(&self.reader(key)?, offsets).await
    }

    /// Reads the transactions that damage or a truncation has left in doubt from the log again.
    pub async fn rebuild_transactions(&self, key: LogKey) -> Result<(), ReadError> {
        read::rebuild_transactions(&self.reader(key)?, self.limits.aborted_max).await
    }

    /// Where [`Store::truncate`] must cut so that nothing from `offset` on is left. `None` if there
    /// is nothing to cut.
    pub async fn find_cut(&self, key: LogKey, offset: Offset) -> Result<Option<Cut>, ReadError> {
        let reader = self.reader(key)?;
        reader.retry(async || read::find_cut(&reader, offset).await).await
    }

    /// Makes one compaction pass over a log, with at most `memory_bytes` for its keys. It may be
    /// abandoned at any point. A failure leaves the log whole.
    pub async fn compact(
        &self,
        key: LogKey,
        memory_bytes: usize,
        host: &impl CleanupHost,
    ) -> Result<(), ReadError> {
        cleanup::compact(&self.reader(key)?, memory_bytes, host).await
    }

    /// Removes the records before a log's start from its first segment. A failure leaves the log
    /// whole, and still due.
    pub async fn purge(&self, key: LogKey, host: &impl CleanupHost) -> Result<(), ReadError> {
        cleanup::purge(&self.reader(key)?, host).await
    }

    /// A round that has no logs yet.
    pub fn new_scrub(&self) -> Scrub {
        Scrub::new(self.volume.shard.run, self.volume.shard.shard_count)
    }

    /// Reads the segments of one `round`, and tells `pause` the bytes of each step.
    pub async fn scrub(&self, round: &Scrub, pause: impl AsyncFn(usize)) {
        round.run(&self.store, &self.volume, pause).await;
    }
}

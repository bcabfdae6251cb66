//! A shard's logs together with their disks, and the tasks that keep the two in step.

use std::cell::RefMut;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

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
use super::transfer::Transfers;
use super::volume::{Destinations, Disks, ShardLayout, Volume};
use crate::ids::Offset;

pub struct Storage {
    store: Rc<SharedStore>,
    volumes: Vec<Rc<Volume>>,
    /// One for each volume.
    journals: Vec<Journal>,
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
        let Recovered { volumes, logs, has_lost_entries } = recovered;
        let mut store = Store::new(limits, now(), now_ms);
        store.load((&volumes[0].0, limits), logs, has_lost_entries);
        let (space, clock) = (store.space.clone(), store.clock.clone());
        let (store, now) = (Rc::new(SharedStore::new(store)), Rc::new(now));
        let open = |(shard, slots): (ShardLayout, _)| {
            let (owner, now, paths) =
                (store.clone(), now.clone(), shard.layout.journal(shard.index));
            let free_descriptors = Box::new(move || owner.get().close_segments());
            let (space, clock, now) = (space.clone(), clock.clone(), Box::new(move || now()));
            let volume =
                Rc::new(Volume::new(disk.clone(), shard, space, clock, now, free_descriptors));
            let queue = store.get().volumes[volume.index].journal.clone();
            (volume.clone(), Journal::new(queue, volume, paths, slots, limits.journal_file_bytes))
        };
        let (volumes, journals) = volumes.into_iter().map(open).unzip();
        Self { store, volumes, journals, limits, stop: StopRequest::default() }
    }

    pub fn store(&self) -> RefMut<'_, Store> {
        self.store.get()
    }

    pub fn disks(&self) -> &Arc<Disks> {
        &self.volumes[0].layout().disks
    }

    pub fn destinations(&self) -> &Destinations {
        &self.volumes[0].layout().placement.destinations
    }

    pub fn transfers(&self) -> Transfers<'_> {
        Transfers { store: &self.store, volumes: &self.volumes }
    }

    /// Runs until [`stop`](Self::stop) has had its last checkpoints. A disk that fails is never
    /// touched again, because a sync that is retried can report lost data as written. If the node
    /// cannot serve without it, this returns its error, and the process must end.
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
        let (store, volumes) = (&*self.store, &self.volumes[..]);
        let report_flushes = std::future::poll_fn(|cx| {
            store.get().progress.register(cx.waker());
            on_flushed();
            Poll::Pending
        });
        // Each gets a waker of its own, so that a commit polls nothing else.
        let mut tasks = FuturesUnordered::new();
        let repairs = Repairer { store, volumes, on_change: &on_stored }.run();
        tasks.push(repairs.map(|never| match never {}).boxed_local());
        tasks.push(report_flushes.boxed_local());
        for volume in volumes {
            for task in self.tasks_of(volume, &on_stored, &pause) {
                let outcome = volume.unless_offline(task).map(Result::flatten);
                tasks.push(outcome.map(|it| (volume.index, it)).boxed_local());
            }
        }
        let mut running: BTreeSet<_> = (0..volumes.len()).collect();
        while !running.is_empty() {
            let (volume, outcome) = tasks.next().await.expect("some tasks never end");
            running.remove(&volume);
            if let Err(error) = outcome {
                volumes[volume].fail(&error);
                if !self.disks().can_serve() {
                    return Err(error);
                }
                self.journals[volume].close();
            }
        }
        Ok(())
    }

    /// The first of them to end tells how the volume has ended.
    fn tasks_of<'a>(
        &'a self,
        volume: &'a Volume,
        on_stored: &'a impl Fn(&[LogKey]),
        pause: &'a impl AsyncFn(),
    ) -> impl Iterator<Item = LocalBoxFuture<'a, io::Result<()>>> {
        let (store, journal) = (&*self.store, &self.journals[volume.index]);
        let checkpointer = move || Checkpointer { store, volume, journal, stop: &self.stop, pause };
        let others: [LocalBoxFuture<'a, io::Result<()>>; _] = [
            Box::pin(Flusher { store, volume }.run()),
            Box::pin(async move { checkpointer().run(self.limits.checkpoint_journal_bytes).await }),
            Box::pin(async move { checkpointer().give_up_without_room().await }),
            Box::pin(async { Err(volume.failure().await) }),
        ];
        journal.tasks(store.commit_listener(volume.index, on_stored)).into_iter().chain(others)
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
        self.store().space.set_reserve(bytes);
        self.measure_space();
    }

    fn measure_speed(&self) {
        let mut store = self.store();
        for volume in self.volumes.iter().filter(|it| it.offline_cause().is_none()) {
            // An idle shard has no use for the device's count, which takes several system calls.
            let is_busy = store.journal(volume.index).is_busy();
            let written = is_busy.then(|| volume.disk_written_bytes()).flatten();
            let sync_bytes = volume.speed.tick(written, store.unstored_bytes(volume.index) as u64);
            store.volumes[volume.index].flushes.bypasses.set_sync_bytes(sync_bytes);
        }
    }

    fn measure_space(&self) {
        let mut store = self.store();
        for volume in &self.volumes {
            if volume.offline_cause().is_some() {
                volume.layout().roots.clone().for_each(|root| volume.space.set_offline(root));
            } else if volume.measure_space(store.volumes[volume.index].flushes.unflushed_bytes()) {
                store.progress.raise();
            }
        }
    }

    /// Whether appends must wait for a checkpoint. They never must for a volume without room:
    /// its records are refused then, and deletions must get through.
    pub fn journal_is_full(&self) -> bool {
        let bytes_max = journal_bytes_max(self.limits.checkpoint_journal_bytes);
        let mut volumes = self.volumes.iter().zip(&self.journals);
        volumes.any(|(volume, it)| it.live_bytes() > bytes_max && volume.has_room_anywhere())
    }

    /// Does `work` on a log, unless its disk fails first.
    async fn with_reader<T>(
        &self,
        key: LogKey,
        work: impl AsyncFnOnce(&LogReader<'_>) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let reader = LogReader::open_among(&self.store, &self.volumes, key)?;
        reader.volume.unless_offline(work(&reader)).await?
    }

    /// Reads from the batch that holds `from`, or else the next one, in memory or on disk.
    pub async fn read(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        self.with_reader(key, async |log| log.read(from, limit).await).await
    }

    /// As [`Self::read`], but it passes over the batches that compaction has emptied.
    pub async fn read_for_consumer(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        self.with_reader(key, async |log| read::read_for_consumer(log, from, limit).await).await
    }

    /// The first record below offset `end` whose timestamp is `timestamp` or later.
    pub async fn find_time(
        &self,
        key: LogKey,
        timestamp: i64,
        end: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        self.with_reader(key, async |log| read::find_time(log, timestamp, end).await).await
    }

    /// The first record with the log's latest timestamp, if it is below offset `end`.
    pub async fn find_latest_time(
        &self,
        key: LogKey,
        end: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        self.with_reader(key, async |log| read::find_latest_time(log, end).await).await
    }

    /// The aborted transactions with a part in `offsets`, which must be below the last stable offset.
    pub async fn find_aborted(
        &self,
        key: LogKey,
        offsets: Range<Offset>,
    ) -> Result<Vec<Aborted>, ReadError> {
        self.with_reader(key, async |log| read::find_aborted(log, offsets).await).await
    }

    /// Reads the transactions that damage or a truncation has left in doubt from the log again.
    pub async fn rebuild_transactions(&self, key: LogKey) -> Result<(), ReadError> {
        self.with_reader(key, async |log| {
            read::rebuild_transactions(log, self.limits.aborted_max).await
        })
        .await
    }

    /// Where [`Store::truncate`] must cut so that nothing from `offset` on is left. `None` if there
    /// is nothing to cut.
    pub async fn find_cut(&self, key: LogKey, offset: Offset) -> Result<Option<Cut>, ReadError> {
        self.with_reader(key, async |log| {
            log.retry(async || read::find_cut(log, offset).await).await
        })
        .await
    }

    /// Makes one compaction pass over a log, with at most `memory_bytes` for its keys. It may be
    /// abandoned at any point. A failure leaves the log whole.
    pub async fn compact(
        &self,
        key: LogKey,
        memory_bytes: usize,
        host: &impl CleanupHost,
    ) -> Result<(), ReadError> {
        self.with_reader(key, async |log| cleanup::compact(log, memory_bytes, host).await).await
    }

    /// Removes the records before a log's start from its first segment. A failure leaves the log
    /// whole, and still due.
    pub async fn purge(&self, key: LogKey, host: &impl CleanupHost) -> Result<(), ReadError> {
        self.with_reader(key, async |log| cleanup::purge(log, host).await).await
    }

    /// A round that has no logs yet.
    pub fn new_scrub(&self) -> Scrub {
        Scrub::new(self.volumes[0].shard.run, self.volumes[0].shard.shard_count)
    }

    /// Reads the segments of one `round`, and tells `pause` the bytes of each step.
    pub async fn scrub(&self, round: &Scrub, pause: impl AsyncFn(usize)) {
        round.run(&self.store, &self.volumes, pause).await;
    }
}

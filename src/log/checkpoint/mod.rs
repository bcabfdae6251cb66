//! Makes the segments stand for a prefix of the journal, so that its files can be reused.
//!
//! The order is what keeps it safe: note every log's state at one journal entry, sync the journal
//! to there, flush, sync the segments, sync their directories, replace the checkpoint file, and
//! only then retire journal files.

mod file;
mod indexes;
mod schedule;
mod segments;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::{StreamExt, stream};

pub use self::file::{read_checkpoint, write_checkpoint};
use self::indexes::save_indexes;
pub use self::schedule::journal_bytes_max;
use self::schedule::{Reason, Schedule};
use self::segments::sync_logs;
use super::format::{Body, CheckpointHeader};
use super::journal::Journal;
use super::partition::{FileWork, Log, LogKey, Lsn};
use super::signal::Signal;
use super::store::{SharedStore, Snapshot, Store};
use super::volume::Volume;

/// How long a stop waits for room for its checkpoint.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// A log that has not been written for this long gives back the blocks that it has not filled.
const ALLOCATION_UNUSED_MAX: Duration = Duration::from_secs(30);

/// Tells a [`Checkpointer`] to write its last checkpoint.
#[derive(Default)]
pub struct StopRequest {
    is_made: Cell<bool>,
    made: RefCell<Signal>,
}

impl StopRequest {
    pub fn make(&self) {
        self.is_made.set(true);
        self.made.borrow_mut().raise();
    }
}

pub struct Checkpointer<'a, P> {
    pub store: &'a SharedStore,
    pub volume: &'a Volume,
    pub journal: &'a Journal,
    pub stop: &'a StopRequest,
    /// Lets the shard's other work have a turn.
    pub pause: &'a P,
}

impl<P: AsyncFn()> Checkpointer<'_, P> {
    /// Runs until the last checkpoint is written. It waits for at most `bytes_max` of journal.
    pub async fn run(&self, bytes_max: u64) -> io::Result<()> {
        let mut schedule = Schedule::new(self.volume.clock.now(), bytes_max);
        while let Some(reason) = self.next_reason(&schedule).await {
            schedule.note_start(reason, self.volume.clock.now());
            if reason != Reason::Quiet
                || self.store.get().journal(self.volume.index).bytes_since_checkpoint() > 0
            {
                schedule.note_size(self.checkpoint(schedule.state_bytes()).await?);
            } else {
                self.release_quiet_logs().await;
            }
            if reason == Reason::Quiet {
                self.journal.remove_surplus_files().await?;
            }
        }
        self.finish(schedule.state_bytes()).await
    }

    /// Ends a stop whose checkpoint finds no room. The next start replays the journal instead.
    pub async fn give_up_without_room(&self) -> io::Result<()> {
        let Volume { clock, shard, .. } = self.volume;
        let mut since = clock.now();
        while clock.now() < since + STOP_TIMEOUT {
            clock.next_tick().await;
            if !self.stop.is_made.get() || !self.volume.awaits_room() {
                since = clock.now();
            }
        }
        tracing::warn!("shard {} stops without a checkpoint: the disk has no room", shard.index);
        Ok(())
    }

    /// `None` once the shard is to stop.
    async fn next_reason(&self, schedule: &Schedule) -> Option<Reason> {
        std::future::poll_fn(|cx| {
            if self.stop.is_made.get() {
                return Poll::Ready(None);
            }
            self.stop.made.borrow_mut().register(cx.waker());
            self.volume.clock.wake_at_tick(cx.waker());
            let store = self.store.get();
            let is_demanded = self.journal.poll_wants_checkpoint(cx.waker())
                || store.journal(self.volume.index).wants_checkpoint();
            let (bytes, logs) = (
                store.journal(self.volume.index).bytes_since_checkpoint(),
                store.volumes[self.volume.index].flushes.waiting_logs(),
            );
            let reason = schedule.reason(
                store.clock.now(),
                bytes,
                logs,
                is_demanded,
                self.volume.has_room(),
            );
            if reason.is_some() { Poll::Ready(reason) } else { Poll::Pending }
        })
        .await
    }

    /// Syncs everything, so that a reboot leaves no log in doubt, and leaves no file longer than
    /// its records.
    async fn finish(&self, last_bytes: usize) -> io::Result<()> {
        self.store.get().journal_all(self.volume.index);
        self.store
            .get()
            .logs
            .live_in(self.volume.index)
            .for_each(|(_, log)| log.state.relaxed = false);
        self.checkpoint(last_bytes).await?;
        {
            let Store { volumes, logs, clock, .. } = &mut *self.store.get();
            for (key, log) in logs.live_in(self.volume.index) {
                volumes[self.volume.index].flushes.trim_allocation(
                    key,
                    log,
                    Duration::ZERO,
                    clock.now(),
                );
            }
        }
        let is_trim = |work: &FileWork| matches!(work, FileWork::TrimAllocation);
        let waits = |log: &Log| log.volume() == self.volume.index && log.flushing.has_work(is_trim);
        self.store.until(|store| !store.logs().any(|(_, log)| waits(log))).await;
        Ok(())
    }

    /// Logs that were not written since the last checkpoint give back what they hold in reserve.
    async fn release_quiet_logs(&self) {
        let release = |store: &mut Store, key: LogKey| {
            let unused =
                if self.volume.has_room() { ALLOCATION_UNUSED_MAX } else { Duration::ZERO };
            let log = &mut store.logs[key];
            if log.is_deleted {
                return;
            }
            if !log.needs_checkpoint() {
                log.files.close();
            }
            store.volumes[self.volume.index].flushes.trim_allocation(
                key,
                log,
                unused,
                store.clock.now(),
            );
        };
        self.store.for_each_log(self.volume.index, self.pause, release).await;
        let Store { volumes, logs, .. } = &mut *self.store.get();
        volumes[self.volume.index].flushes.drop_quiet_turns(logs);
    }

    /// Returns the size of the state that it saved, which was `last_bytes` the last time.
    async fn checkpoint(&self, last_bytes: usize) -> io::Result<usize> {
        let (store, volume) = (self.store, self.volume);
        save_indexes(store, volume, self.pause).await?;
        self.release_quiet_logs().await;
        let (body, lsn, keys) = self.snapshot(last_bytes).await;
        self.journal.sync().await;

        let width = (keys.len() / 16).clamp(2, 32);
        let keys: Vec<_> = keys.into_iter().map(|(_, key)| key).collect();
        stream::iter(&keys).for_each_concurrent(width, |&key| store.flush_below(key, lsn)).await;
        sync_logs((store, volume), &keys, width, self.pause).await?;
        volume.sync_changed_roots().await?;

        // A log deleted since the snapshot dropped its tail unflushed. Only the entry that deletes
        // it keeps recovery from missing those bytes.
        self.journal.sync().await;

        let (path, body) = (volume.layout().shard_checkpoint(volume.shard.index), Rc::new(body));
        volume
            .with_room(|_| {
                let (disk, path, body) = (volume.disk.clone(), path.clone(), body.clone());
                Box::pin(async move { write_checkpoint(&*disk, &path, &body).await })
            })
            .await?;
        volume.sync_dir(&volume.layout().checkpoints()).await?;
        self.journal.note_checkpoint(lsn);
        store.get().progress.raise();
        Ok(body.bytes.len())
    }

    /// The checkpoint's body, the entry that replay will start at, and the logs with files to sync,
    /// in the order in which to flush them.
    async fn snapshot(&self, last_bytes: usize) -> (Body, Lsn, BTreeSet<(Option<Lsn>, LogKey)>) {
        let replay_from = self.begin_snapshot(last_bytes);
        let mut dirty = BTreeSet::new();
        let save = |store: &mut Store, key: LogKey| {
            store.save_in_snapshot(key);
            if store[key].needs_checkpoint() {
                dirty.insert((store[key].oldest_unflushed(), key));
            }
        };
        self.store.for_each_log(self.volume.index, self.pause, save).await;
        let snapshot = self.store.get().volumes[self.volume.index].snapshot.take();
        let snapshot = snapshot.expect("it was begun above");
        (snapshot.finish(), replay_from, dirty)
    }

    fn begin_snapshot(&self, last_bytes: usize) -> Lsn {
        let mut store = self.store.get();
        store.journal_all(self.volume.index);
        let replay_from = store.journal(self.volume.index).begin_checkpoint();
        let (run, has_lost_entries) = (self.volume.shard.run, store.has_lost_entries());
        let header = CheckpointHeader { run, replay_from, has_lost_entries };
        let keys = store.logs.live_in(self.volume.index).map(|(key, _)| key);
        let snapshot = Snapshot::begin(&header, keys, last_bytes);
        store.volumes[self.volume.index].snapshot = Some(snapshot);
        replay_from
    }
}

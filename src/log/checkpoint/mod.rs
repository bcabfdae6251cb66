//! Makes the segments stand for a prefix of the journal, so that its files can be reused.
//!
//! The order is what keeps it safe: note every log's state at one journal entry, sync the journal
//! to there, flush, sync the segments, sync their directories, replace the checkpoint file, and
//! only then retire journal files.

mod file;
mod indexes;
mod schedule;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

pub use self::file::{read_checkpoint, write_checkpoint};
use self::indexes::save_indexes;
pub use self::schedule::journal_bytes_max;
use self::schedule::{Reason, Schedule};
use super::format::{Body, CheckpointHeader, encode_checkpoint};
use super::journal::Journal;
use super::partition::{FileWork, LogKey, Lsn};
use super::signal::Signal;
use super::store::{SharedStore, Store};
use super::volume::Volume;
use super::volume::layout::segment_path;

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

pub struct Checkpointer<'a> {
    pub store: &'a SharedStore,
    pub volume: &'a Volume,
    pub journal: &'a Journal,
    pub stop: &'a StopRequest,
}

impl Checkpointer<'_> {
    /// Runs until the last checkpoint is written. It waits for at most `bytes_max` of journal.
    pub async fn run(&self, bytes_max: u64) -> io::Result<()> {
        let mut schedule = Schedule::new(self.volume.clock.now(), bytes_max);
        while let Some(reason) = self.next_reason(&schedule).await {
            schedule.note_start(reason, self.volume.clock.now());
            if reason != Reason::Quiet || self.store.get().journal().bytes_since_checkpoint() > 0 {
                schedule.note_size(self.checkpoint().await?);
            } else {
                self.release_quiet_logs(&mut self.store.get());
            }
            if reason == Reason::Quiet {
                self.journal.remove_surplus_files().await?;
            }
        }
        self.finish().await
    }

    /// Ends a stop whose checkpoint finds no room. The next start replays the journal instead.
    pub async fn give_up_without_room(&self) -> io::Result<()> {
        let Volume { clock, space, shard, .. } = self.volume;
        let mut since = clock.now();
        while clock.now() < since + STOP_TIMEOUT {
            clock.next_tick().await;
            if !self.stop.is_made.get() || !space.awaits_room() {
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
            let is_demanded = self.journal.poll_wants_checkpoint(cx.waker());
            let store = self.store.get();
            let (bytes, logs) =
                (store.journal().bytes_since_checkpoint(), store.flushes.waiting_logs());
            let reason =
                schedule.reason(store.clock.now(), bytes, logs, is_demanded, store.has_room());
            if reason.is_some() { Poll::Ready(reason) } else { Poll::Pending }
        })
        .await
    }

    /// Syncs everything, so that a reboot leaves no log in doubt, and leaves no file longer than
    /// its records.
    async fn finish(&self) -> io::Result<()> {
        self.store.get().seal_all(&mut Vec::new());
        self.store.get().logs.live_mut().for_each(|(_, log)| log.state.relaxed = false);
        self.checkpoint().await?;
        {
            let Store { flushes, logs, clock, .. } = &mut *self.store.get();
            flushes.trim_allocations(logs, Duration::ZERO, clock.now());
        }
        let is_trim = |work: &FileWork| matches!(work, FileWork::TrimAllocation);
        self.store
            .until(|store| !store.logs().any(|(_, log)| log.flushing.has_work(is_trim)))
            .await;
        Ok(())
    }

    fn release_quiet_logs(&self, store: &mut Store) {
        store.flushes.release_quiet_logs(&mut store.logs);
        let unused = if store.has_room() { ALLOCATION_UNUSED_MAX } else { Duration::ZERO };
        store.flushes.trim_allocations(&mut store.logs, unused, store.clock.now());
    }

    /// Returns the size of the state that it saved.
    async fn checkpoint(&self) -> io::Result<usize> {
        let (store, volume) = (self.store, self.volume);
        save_indexes(store, volume).await?;
        let (body, lsn, keys) = self.snapshot();
        self.journal.sync().await;

        let width = (keys.len() / 16).clamp(2, 32);
        let keys = || stream::iter(keys.iter().copied());
        keys().for_each_concurrent(width, |key| store.flush_below(key, lsn)).await;
        keys().map(Ok).try_for_each_concurrent(width, |key| self.sync_log(key)).await?;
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

    /// The checkpoint's body, the entry that replay will start at, and the logs with files to sync.
    fn snapshot(&self) -> (Body, Lsn, Vec<LogKey>) {
        let mut store = self.store.get();
        store.seal_all(&mut Vec::new());
        let replay_from = store.journal().begin_checkpoint();
        self.release_quiet_logs(&mut store);
        let logs: Vec<_> = store.logs().map(|(_, log)| (&log.state, log.last_block())).collect();
        let (run, has_lost_entries) = (self.volume.shard.run, store.has_lost_entries());
        let body =
            encode_checkpoint(&CheckpointHeader { run, replay_from, has_lost_entries }, &logs);

        let dirty = store.logs.with_deleted().filter(|(_, log)| log.needs_checkpoint());
        let mut dirty: Vec<_> = dirty.map(|(key, log)| (log.oldest_unflushed(), key)).collect();
        dirty.sort_unstable();
        (body, replay_from, dirty.into_iter().map(|(_, key)| key).collect())
    }

    async fn sync_log(&self, key: LogKey) -> io::Result<()> {
        let (directory, unsynced) = match self.store.get().get_mut(key) {
            Some(log) => (self.volume.layout().directory(log), log.files.take_unsynced()),
            None => return Ok(()),
        };
        if let Some(file) = unsynced.open {
            file.sync().await?;
        }
        for base in unsynced.closed {
            self.volume.sync_file(&segment_path(&directory, base)).await?;
        }
        if !unsynced.directory {
            return Ok(());
        }
        let is_deleted = || self.store.get().logs.is_deleted(key);
        match self.volume.sync_dir(&directory).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_deleted() => Ok(()),
            synced => synced,
        }
    }
}

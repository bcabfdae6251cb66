//! A [`Store`] that a shard's tasks share, and on which they can wait.

use std::cell::{RefCell, RefMut};
use std::task::Poll;

use super::Store;
use crate::log::journal::{CommitListener, Stored};
use crate::log::partition::{Log, LogKey, Lsn};

/// Work on this many logs takes a small part of a millisecond.
pub const LOGS_PER_STEP: usize = 64;

pub struct SharedStore(RefCell<Store>);

impl SharedStore {
    pub fn new(store: Store) -> Self {
        Self(store.into())
    }

    /// No task may keep this across an `await`.
    pub fn get(&self) -> RefMut<'_, Store> {
        self.0.borrow_mut()
    }

    /// Looks again after each sync and each flush.
    pub async fn until(&self, holds: impl Fn(&Store) -> bool) {
        std::future::poll_fn(|cx| {
            let mut store = self.get();
            if holds(&store) {
                return Poll::Ready(());
            }
            store.progress.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// Visits the logs that `volume` has now, deleted ones too, and awaits `pause` after each few.
    pub async fn for_each_log(
        &self,
        volume: usize,
        pause: &impl AsyncFn(),
        mut visit: impl FnMut(&mut Store, LogKey),
    ) {
        let keys = self.get().keys_in(volume);
        for (step, keys) in keys.chunks(LOGS_PER_STEP).enumerate() {
            if step > 0 {
                pause().await;
            }
            let store = &mut *self.get();
            for &key in keys {
                if store.get(key).is_some() {
                    visit(store, key);
                }
            }
        }
    }

    /// Waits until all that the log had journaled below `lsn` is in its files.
    pub async fn flush_below(&self, key: LogKey, lsn: Lsn) {
        {
            let Store { logs, volumes, .. } = &mut *self.get();
            let Some(log) = logs.get_mut(key) else { return };
            log.flushing.demanded_below = log.flushing.demanded_below.max(lsn);
            volumes[log.volume()].flushes.consider(key, log);
        }
        let oldest = |store: &Store| store.get(key).and_then(Log::oldest_unflushed);
        self.until(|store| oldest(store).is_none_or(|oldest| oldest >= lsn)).await;
    }

    /// Waits until all that the log holds now is in its files.
    pub async fn flush_all(&self, key: LogKey) {
        self.get().journal_runs(key);
        let Some(volume) = self.get().get(key).map(Log::volume) else { return };
        let lsn = self.get().journal(volume).want_sync();
        self.flush_below(key, lsn).await;
    }

    /// Applies a journal's commits to the logs, and tells `on_stored` which have advanced.
    pub fn commit_listener(
        &self,
        volume: usize,
        on_stored: impl Fn(&[LogKey]),
    ) -> impl CommitListener {
        Commits { store: self, volume, on_stored, keys: Vec::new() }
    }
}

struct Commits<'a, F> {
    store: &'a SharedStore,
    volume: usize,
    on_stored: F,
    /// Empty between calls, and kept so that a commit allocates nothing.
    keys: Vec<LogKey>,
}

impl<F: Fn(&[LogKey])> CommitListener for Commits<'_, F> {
    fn before_commit(&mut self) {
        self.store.get().route_appends(self.volume, &mut self.keys);
    }

    fn on_synced(&mut self) {
        let mut store = self.store.get();
        store.volumes[self.volume].flushes.wake_if_wanted();
        store.progress.raise();
    }

    fn on_committed(&mut self, stored: &[Stored]) {
        let mut store = self.store.get();
        for &(key, range) in stored {
            if store.get_mut(key).is_some_and(|log| log.mark_stored(range)) {
                self.keys.push(key);
            }
        }
        drop(store);
        self.keys.sort_unstable();
        self.keys.dedup();
        (self.on_stored)(&self.keys);
        self.keys.clear();
    }
}

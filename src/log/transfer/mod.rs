//! Hands a log from one journal to another: that of another shard, of another disk, or both.
//!
//! ```text
//! freeze    the log takes no more changes
//! settle    all of it is flushed and synced; for another disk, so is a copy of its files there
//! adopt     the target's journal syncs an entry with the log's state; the copy gets the log's name
//! release   the source's journal syncs the log's deletion
//! thaw      the target may change the log
//! ```
//!
//! So after a crash at least one journal has the log. If both have, they have the same log, and
//! recovery may take either one that has its directory. The target makes a new [`LogKey`], and work
//! that was under way on the old one ends as it does for a log that is deleted.

mod future_copy;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;

pub use self::future_copy::FutureCopy;
use super::partition::{FrozenLog, LogKey, Transit};
use super::store::{SharedStore, Store};
use super::volume::Volume;
use super::volume::layout::{future_directory, root_above, segment_path};
use crate::ids::Lane;

/// One shard's steps in transfers. [`Storage::transfers`](super::Storage::transfers) makes one.
#[derive(Clone, Copy)]
pub struct Transfers<'a> {
    pub(super) store: &'a SharedStore,
    pub(super) volumes: &'a [Rc<Volume>],
}

impl<'a> Transfers<'a> {
    fn volume_at(self, root: usize) -> &'a Volume {
        &self.volumes[self.volumes[0].layout().disks.volume_of(root)]
    }

    fn volume_of(self, key: LogKey) -> &'a Volume {
        self.volume_at(self.store.get()[key].root())
    }

    /// Makes the files of a frozen log stand for all of it. An error means that its disk is offline.
    pub async fn settle(self, key: LogKey) -> io::Result<()> {
        let volume = self.volume_of(key);
        let synced = volume.unless_offline(self.sync_files(key, volume)).await.flatten();
        synced.inspect_err(|error| volume.fail(error))
    }

    async fn sync_files(self, key: LogKey, volume: &Volume) -> io::Result<()> {
        let store = self.store;
        // Recovery could not tell whether an older log of this name came before the adopted one.
        while !volume.layout().placement.is_alone_in_transit(store.get()[key].identity()) {
            volume.clock.next_tick().await;
        }
        store.until(|store| !store[key].cleaning.is_rewriting).await;
        store.flush_all(key).await;
        {
            let Store { logs, volumes, clock, .. } = &mut *store.get();
            let flushes = &mut volumes[volume.index].flushes;
            flushes.trim_allocation(key, &mut logs[key], Duration::ZERO, clock.now());
        }
        store
            .until(|it| it[key].oldest_unflushed().is_none() && !it[key].flushing.is_running)
            .await;
        let (directory, segments) = {
            let log = &mut store.get()[key];
            if !log.files.owns_directory {
                return Ok(());
            }
            // The target could not lock a file that this shard has open.
            log.files.close();
            (volume.layout().directory(log), log.files.maybe_unsynced())
        };
        let paths: Vec<_> = segments.into_iter().map(|it| segment_path(&directory, it)).collect();
        try_join_all(paths.iter().map(|path| volume.sync_file(path))).await?;
        let names = [&directory, root_above(&directory)];
        try_join_all(names.map(|path| volume.sync_dir(path))).await.map(drop)
    }

    /// What the target needs of a settled log. With a finished `copy`, the log changes its disk.
    pub fn describe(
        self,
        key: LogKey,
        lane: Lane,
        copy: Option<&FutureCopy>,
    ) -> io::Result<FrozenLog> {
        self.volume_of(key).check_online()?;
        Ok(self.store.get()[key].to_frozen(lane, copy.map(FutureCopy::root)))
    }

    /// Puts the log in this shard's journal, where it stays frozen. [`Self::confirm`] must follow.
    pub fn adopt(self, log: FrozenLog) -> io::Result<LogKey> {
        self.volume_at(log.root).check_online()?;
        Ok(self.store.get().adopt(log))
    }

    /// Waits until the adoption is synced. It may be abandoned at any point.
    pub async fn until_adopted(self, key: LogKey) -> io::Result<()> {
        let volume = self.volume_of(key);
        volume.unless_offline(self.until_synced(volume)).await
    }

    async fn until_synced(self, volume: &Volume) {
        let end = self.store.get().journal(volume.index).want_sync();
        self.store.until(|store| store.journal(volume.index).synced() >= end).await;
    }

    /// Gives the copy of an adopted log its proper name, if it has changed its disk.
    pub async fn confirm(self, key: LogKey, is_copy: bool) -> io::Result<()> {
        let volume = self.volume_of(key);
        if is_copy {
            let directory = volume.layout().directory(&self.store.get()[key]);
            let root = root_above(&directory);
            let future = future_directory(root, self.store.get()[key].identity());
            volume.unless_offline(volume.disk.rename(&future, &directory)).await??;
            self.store.get()[key].files.owns_directory = true;
            let synced = volume.unless_offline(volume.sync_dir(root)).await.flatten();
            synced.inspect_err(|error| volume.fail(error))?;
        }
        volume.check_online()?;
        self.store.get()[key].transit = Transit::Frozen;
        Ok(())
    }

    /// Takes back an adoption that has failed. The source still has the log.
    pub fn revoke(self, key: LogKey) {
        let mut store = self.store.get();
        if !store[key].is_deleted {
            store.delete(key);
        }
    }

    /// Ends the log in this shard's journal, once the shard `to.0` has confirmed it in root `to.1`.
    pub async fn release(self, key: LogKey, to: (usize, usize)) {
        let volume = self.volume_of(key);
        self.store.get().release(key, to);
        // If the disk has failed, recovery will take its log for an older copy.
        let _ = volume.unless_offline(self.until_synced(volume)).await;
    }
}

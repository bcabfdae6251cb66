//! Takes a log out of service, and keeps its records for the operator.
//!
//! The journal records this as a deletion. That entry is held, and with it all later ones, until
//! the log's records are synced in their directory and that has its new name. After a crash
//! before the rename, the log is still there, to be set aside again. After a later one, recovery
//! knows the directory by its new name.

use std::io;
use std::path::Path;

use bytes::Bytes;

use super::disk::Mode;
use super::entry::{Entry, Ticket};
use super::layout::{aside_directory, root_above, segment_path};
use super::partition::FileWork;
use super::storage::Storage;
use super::store::{LogKey, Store};

impl Store {
    /// As [`Self::delete`], but the log's directory is renamed, with all its records.
    pub fn set_aside(&mut self, key: LogKey) {
        self.roll(key);
        let name = self[key].state.identity.name;
        // This entry changes nothing. Once it is synced, so is all that the log must flush.
        let last = self.journal.push(&Entry::Bypass { log: name }, Bytes::new(), None);
        let deletion = self.journal.hold_next();
        self.journal.push(&Entry::Delete { log: name }, Bytes::new(), None);
        self.journal.want_sync();
        let log = &mut self[key];
        log.generation += 1;
        log.is_deleted = true;
        log.flushing.work.push_back((last, FileWork::SetAside { deletion }));
        self.flush_soon(key);
    }
}

impl Storage {
    pub(super) async fn move_aside(
        &self,
        key: LogKey,
        directory: &Path,
        deletion: Ticket,
    ) -> io::Result<()> {
        let segments: Vec<_> = self.store()[key].state.segments.iter().map(|s| s.base).collect();
        for path in segments.into_iter().map(|base| segment_path(directory, base)) {
            match self.patiently(|disk| disk.open(&path, Mode::Read)).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => opened?.sync().await?,
            }
        }
        self.patiently(|disk| disk.sync_dir(directory)).await?;
        let aside = aside_directory(directory, (self.run, self.shard), deletion);
        self.with_room(|disk| disk.rename(directory, &aside)).await?;
        self.patiently(|disk| disk.sync_dir(root_above(directory))).await?;
        tracing::warn!(
            "{directory:?} is no longer served, and is kept as {aside:?}. `corelane dump --records` \
             reads it; remove it once it is not needed"
        );
        Ok(())
    }
}

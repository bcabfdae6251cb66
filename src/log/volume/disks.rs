//! A node's data directories, and which of them have failed. All threads share one [`Disks`].
//!
//! A directory's index in the list is its *root*. A *volume* is the roots that share journals and
//! checkpoints, and so can only fail together. A failure lasts until the process ends.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::ids::DirectoryId;

#[derive(Clone, Debug, Default)]
pub struct DataDirectory {
    pub path: PathBuf,
    pub id: DirectoryId,
    /// The version of the metadata with which it was last in use.
    pub applied_version: u64,
    /// It has been offline since, so it may have lost what was not synced even without a reboot.
    pub was_offline: bool,
}

/// Where the journals and the checkpoints are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Journals {
    /// Each directory has those of its own partitions.
    Own,
    /// As `Own`, but the last run may have been `Shared`.
    NewlyOwn,
    /// As at feature level 1: each shard's journal is spread over all directories, and the first
    /// has the checkpoints.
    Shared,
}

#[derive(Debug)]
pub struct Disks {
    /// Each with the cause of its failure.
    directories: Vec<(DataDirectory, OnceLock<String>)>,
    journals: Journals,
    may_go_offline: AtomicBool,
}

impl Disks {
    pub fn new(directories: impl IntoIterator<Item = DataDirectory>, journals: Journals) -> Self {
        let directories = directories.into_iter().map(|it| (it, OnceLock::new())).collect();
        Self { directories, journals, may_go_offline: false.into() }
    }

    /// Directories of which only the paths are known.
    pub fn at(paths: &[PathBuf], journals: Journals) -> Self {
        let directory = |path: &PathBuf| DataDirectory { path: path.clone(), ..Default::default() };
        Self::new(paths.iter().map(directory), journals)
    }

    pub fn roots(&self) -> Range<usize> {
        0..self.directories.len()
    }

    pub fn online_roots(&self) -> impl Iterator<Item = usize> {
        self.roots().filter(|&root| self.is_online(root))
    }

    pub fn offline_roots(&self) -> impl Iterator<Item = usize> {
        self.roots().filter(|&root| !self.is_online(root))
    }

    pub fn offline_ids(&self) -> Vec<DirectoryId> {
        self.offline_roots().map(|root| self.directory(root).id).collect()
    }

    pub fn directory(&self, root: usize) -> &DataDirectory {
        &self.directories[root].0
    }

    pub fn path(&self, root: usize) -> &Path {
        &self.directory(root).path
    }

    pub fn journals(&self) -> Journals {
        self.journals
    }

    pub fn volume_count(&self) -> usize {
        if self.journals == Journals::Shared { 1 } else { self.directories.len() }
    }

    pub fn volume_of(&self, root: usize) -> usize {
        if self.journals == Journals::Shared { 0 } else { root }
    }

    pub fn roots_of(&self, volume: usize) -> Range<usize> {
        if self.journals == Journals::Shared { self.roots() } else { volume..volume + 1 }
    }

    /// Why the directory is offline.
    pub fn failure(&self, root: usize) -> Option<&str> {
        self.directories[root].1.get().map(String::as_str)
    }

    pub fn is_online(&self, root: usize) -> bool {
        self.failure(root).is_none()
    }

    /// To be called once the controller can be told of a failed disk, at feature level 2.
    pub fn allow_offline(&self) {
        self.may_go_offline.store(true, Ordering::Relaxed);
    }

    /// Takes the directory offline, with the rest of its volume.
    pub fn fail(&self, root: usize, cause: &str) {
        let set = |&root: &usize| self.directories[root].1.set(cause.to_owned()).is_ok();
        let is_new = self.roots_of(self.volume_of(root)).filter(set).count() > 0;
        if is_new && self.can_serve() {
            tracing::error!(
                "the data directory {:?} is offline: {cause}. Other replicas take over its \
                 partitions, and this node serves the rest. Repair or replace the disk, or take it \
                 out of log.dirs, and restart the node",
                self.path(root)
            );
        }
    }

    /// Whether the node would go on if another directory failed.
    pub fn can_lose_one(&self) -> bool {
        self.may_go_offline.load(Ordering::Relaxed)
            && self.volume_count() > 1
            && self.online_roots().count() > 1
    }

    /// False once the node must stop.
    pub fn can_serve(&self) -> bool {
        let online = self.online_roots().count();
        online == self.directories.len()
            || (online > 0 && self.may_go_offline.load(Ordering::Relaxed))
    }
}

//! The half of recovery that only reads: finds the files, and replays each journal in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use super::replay::{Replayed, replay};
use crate::log::checkpoint::read_checkpoint;
use crate::log::disk::Disk;
use crate::log::format::{BaseHeader, RecoveryError, Version};
use crate::log::journal::reader::JournalFrames;
use crate::log::partition::{Identity, Lsn, SavedLog};
use crate::log::volume::Layout;
use crate::log::volume::layout::{aside_directory, is_partition_name, parse_journal_name};

const CONCURRENT_FILES_MAX: u64 = 128;
/// Work on one file takes up to four, several kinds of work overlap, and the node has its own.
const DESCRIPTORS_PER_FILE: u64 = 16;
/// As many cores as a process can be pinned among.
const SHARDS_MAX: usize = 1024;

/// How many files to work on at once. On a busy disk, each round of waiting is slow.
pub fn width(disk: &dyn Disk) -> usize {
    (disk.descriptors_max() / DESCRIPTORS_PER_FILE).clamp(1, CONCURRENT_FILES_MAX) as usize
}

pub struct JournalFile {
    pub shard: usize,
    pub slot: u32,
    pub path: PathBuf,
    pub len: u64,
}

/// The path and length of each of the shard's journal files.
pub fn files_of(shard: usize, journals: &[JournalFile]) -> Vec<(PathBuf, u64)> {
    let files = journals.iter().filter(|file| file.shard == shard);
    files.map(|file| (file.path.clone(), file.len)).collect()
}

pub struct Scan<'a> {
    pub disk: &'a dyn Disk,
    pub layout: Layout,
    pub has_rebooted: bool,
    /// This recovery or an earlier one lost entries, and the controller has yet to hear of it.
    pub has_lost_entries: bool,
    /// This recovery lost entries, so the files may hold records that no log knows of.
    pub keeps_surplus: bool,
    /// Journal files with entries that could not all be replayed.
    pub damaged_files: BTreeSet<PathBuf>,
    /// For each partition directory that was ever named, the latest topic that still has a log
    /// there.
    owners: BTreeMap<String, Option<u64>>,
    /// The names of the directories that have been set aside.
    aside: BTreeSet<PathBuf>,
}

impl<'a> Scan<'a> {
    pub fn new(disk: &'a dyn Disk, layout: Layout) -> Self {
        Self {
            disk,
            layout,
            has_rebooted: true,
            has_lost_entries: false,
            keeps_surplus: false,
            damaged_files: BTreeSet::new(),
            owners: BTreeMap::new(),
            aside: BTreeSet::new(),
        }
    }

    /// Whether a checkpoint or a journal has named this partition, even if it has been deleted.
    pub fn knows(&self, name: &str) -> bool {
        self.owners.contains_key(name)
    }

    pub fn known_names(&self) -> BTreeSet<String> {
        self.owners.keys().cloned().collect()
    }

    pub async fn journals(&self, has_base: bool) -> Result<Vec<JournalFile>, RecoveryError> {
        let mut journals = Vec::new();
        for directory in self.layout.journal_directories() {
            let parse = |(name, len): (String, u64)| {
                let (shard, slot) = parse_journal_name(&name)?;
                Some(JournalFile { shard, slot, path: directory.join(name), len })
            };
            journals.extend(self.disk.list(&directory).await?.into_iter().filter_map(parse));
        }
        if !has_base && !journals.is_empty() {
            return Err(RecoveryError::CheckpointDamaged(self.layout.base_checkpoint()));
        }
        Ok(journals)
    }

    /// The root, name and path of everything that is named like a partition's directory.
    pub async fn partition_directories(&self) -> io::Result<Vec<(usize, String, PathBuf)>> {
        let mut found = Vec::new();
        for (index, root) in self.layout.roots.iter().enumerate() {
            let names = self.disk.list(root).await?.into_iter().map(|(name, _)| name);
            let names = names.filter(|name| is_partition_name(name));
            found.extend(names.map(|name| (index, name.clone(), root.join(name))));
        }
        Ok(found)
    }

    /// A partition stays where it is found, so an operator may move one between runs.
    pub async fn find_partitions(&self) -> Result<(), RecoveryError> {
        for (root, name, path) in self.partition_directories().await? {
            let first = self.layout.placement.found(&name, root);
            // Files of others may have such names too.
            if first != root && self.disk.list(&path).await.is_ok() {
                return Err(RecoveryError::TwoDirectories(
                    self.layout.roots[first].join(name),
                    path,
                ));
            }
        }
        Ok(())
    }

    /// `None` before the first run.
    pub async fn read_base(&self) -> Result<Option<(BaseHeader, Vec<SavedLog>)>, RecoveryError> {
        let path = self.layout.base_checkpoint();
        let base = read_checkpoint(self.disk, &path, Version::decode_base).await?;
        let is_sound = base.iter().all(|(base, _)| (1..=SHARDS_MAX).contains(&base.shard_count));
        if is_sound { Ok(base) } else { Err(RecoveryError::CheckpointDamaged(path)) }
    }

    fn note_owner(&mut self, identity: &Identity) {
        let latest = self.owners.entry(identity.to_string()).or_default();
        *latest = Some(identity.created_version).max(*latest);
    }

    /// False for a topic whose deletion was cut short, when a newer one has taken its name.
    pub fn is_owner(&self, identity: &Identity) -> bool {
        self.owners.get(&identity.to_string()) == Some(&Some(identity.created_version))
    }

    /// For each shard of the last run, the entry at which its replay starts, and its logs there.
    pub async fn starts(
        &mut self,
        base: &BaseHeader,
        base_logs: Vec<SavedLog>,
    ) -> Result<Vec<(Lsn, Vec<SavedLog>)>, RecoveryError> {
        let mut starts: Vec<(Lsn, Vec<SavedLog>)> = vec![(0, Vec::new()); base.shard_count];
        self.has_lost_entries = base.has_lost_entries;
        for root in &self.layout.roots {
            let names = self.disk.list(root).await?.into_iter().map(|(name, _)| name);
            self.aside.extend(names.filter(|name| name.ends_with(".aside")).map(PathBuf::from));
        }
        for log in base_logs {
            starts[log.0.identity.lane().shard(base.shard_count)].1.push(log);
        }
        for (shard, start) in starts.iter_mut().enumerate() {
            let saved = read_checkpoint(
                self.disk,
                &self.layout.shard_checkpoint(shard),
                Version::decode_checkpoint,
            )
            .await?;
            if let Some((header, logs)) = saved.filter(|(header, _)| header.run == base.run) {
                self.has_lost_entries &= header.has_lost_entries;
                *start = (header.replay_from, logs);
            }
        }
        Ok(starts)
    }

    /// Replays one journal in memory, and notes the topics that it names.
    pub fn replay_shard(
        &mut self,
        (run, shard): (u64, usize),
        journal: JournalFrames,
        start: (Lsn, Vec<SavedLog>),
        now_ms: i64,
    ) -> Result<Replayed, RecoveryError> {
        let mut replayed = replay(journal, start, self.has_rebooted, now_ms)?;
        // A log is set aside before the entry that deletes it is committed.
        replayed.logs.retain(|_, log| {
            let name = PathBuf::from(log.state.identity.to_string());
            !self.aside.contains(&aside_directory(&name, (run, shard), replayed.end))
        });
        self.keeps_surplus |= replayed.has_lost_entries;
        self.has_lost_entries |= replayed.has_lost_entries;
        self.damaged_files.extend(replayed.damaged_files.iter().cloned());
        replayed.logs.values().for_each(|log| self.note_owner(&log.state.identity));
        for identity in &replayed.deleted {
            self.owners.entry(identity.to_string()).or_default();
        }
        Ok(replayed)
    }
}

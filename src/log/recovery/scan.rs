//! The half of recovery that only reads: finds the files, and replays each journal in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::replay::{Replayed, replay};
use super::replayed_log::ReplayedLog;
use super::settle::Claim;
use crate::log::checkpoint::read_checkpoint;
use crate::log::disk::Disk;
use crate::log::format::{BaseHeader, RecoveryError, Version};
use crate::log::journal::reader::JournalFrames;
use crate::log::partition::{Identity, Lsn, SavedLog};
use crate::log::volume::layout::{
    aside_directory, future_directory, is_future_name, is_partition_name, parse_journal_name,
};
use crate::log::volume::{Journals, Layout};

const CONCURRENT_FILES_MAX: u64 = 128;
/// Work on one file takes up to four, several kinds of work overlap, and the node has its own.
const DESCRIPTORS_PER_FILE: u64 = 16;
/// As many cores as a process can be pinned among.
const SHARDS_MAX: usize = 1024;

/// How many files to work on at once. On a busy disk, each round of waiting is slow.
pub fn width(disk: &dyn Disk) -> usize {
    (disk.descriptors_max() / DESCRIPTORS_PER_FILE).clamp(1, CONCURRENT_FILES_MAX) as usize
}

/// An error, and the root that it came from.
pub type Blamed = (usize, RecoveryError);

pub fn blame<E: Into<RecoveryError>>(root: usize) -> impl Fn(E) -> Blamed {
    move |error| (root, error.into())
}

pub struct JournalFile {
    pub root: usize,
    pub shard: usize,
    pub slot: u32,
    pub path: PathBuf,
    pub len: u64,
}

/// One journal of the last run, and the checkpoint from which it is replayed.
#[derive(Clone)]
pub struct LastJournal {
    /// The root that has its checkpoint, and its shard.
    pub id: (usize, usize),
    pub run: u64,
    pub from: Lsn,
    /// The path and length of each file that may be a part of it.
    pub files: Vec<(PathBuf, u64)>,
    pub sync_marker: PathBuf,
    has_rebooted: bool,
    logs: Vec<SavedLog>,
}

pub struct Scan<'a> {
    pub disk: &'a dyn Disk,
    /// Of all directories together.
    pub layout: Layout,
    /// Those that were online when the scan began.
    pub roots: Vec<usize>,
    /// Those of them that have a folder for checkpoints.
    pub checkpoint_roots: Vec<usize>,
    pub journal_files: Vec<JournalFile>,
    /// This recovery or an earlier one lost entries, and the controller has yet to hear of it.
    pub has_lost_entries: bool,
    /// This recovery lost entries, so the files may hold records that no log knows of.
    pub keeps_surplus: bool,
    /// Journal files with entries that could not all be replayed.
    pub damaged_files: BTreeSet<PathBuf>,
    /// The roots that have something of each name that a partition's directory could have.
    pub found: BTreeMap<String, Vec<usize>>,
    /// The unfinished copies of moves between disks, each with its root.
    pub futures: BTreeMap<PathBuf, usize>,
    /// Those of them that were complete and adopted, each with its partition's name.
    unconfirmed: BTreeMap<PathBuf, String>,
    claims: BTreeMap<String, Vec<Claim>>,
    /// The roots whose journals have deleted a log of each name.
    deleted: BTreeMap<String, BTreeSet<usize>>,
    /// The names of the directories that have been set aside.
    aside: BTreeSet<PathBuf>,
}

impl<'a> Scan<'a> {
    /// Lists the directories that are online.
    pub async fn begin(disk: &'a dyn Disk, layout: Layout) -> Result<Self, Blamed> {
        let mut scan = Self {
            disk,
            roots: layout.disks.online_roots().collect(),
            layout,
            checkpoint_roots: Vec::new(),
            journal_files: Vec::new(),
            has_lost_entries: false,
            keeps_surplus: false,
            damaged_files: BTreeSet::new(),
            found: BTreeMap::new(),
            futures: BTreeMap::new(),
            unconfirmed: BTreeMap::new(),
            claims: BTreeMap::new(),
            deleted: BTreeMap::new(),
            aside: BTreeSet::new(),
        };
        for root in scan.roots.clone() {
            scan.list(root).await.map_err(blame(root))?;
        }
        Ok(scan)
    }

    async fn list(&mut self, root: usize) -> Result<(), RecoveryError> {
        let path = self.layout.disks.path(root).to_owned();
        for (name, _) in self.disk.list(&path).await? {
            if name == "checkpoint" {
                self.checkpoint_roots.push(root);
            } else if name == "journal" {
                let parse = |(file, len): (String, u64)| {
                    let (shard, slot) = parse_journal_name(&file)?;
                    Some(JournalFile { root, shard, slot, path: path.join(&name).join(file), len })
                };
                let files = self.disk.list(&path.join(&name)).await?;
                self.journal_files.extend(files.into_iter().filter_map(parse));
            } else if name.ends_with(".aside") {
                self.aside.insert(name.into());
            } else if is_future_name(&name) {
                self.futures.insert(path.join(name), root);
            } else if is_partition_name(&name) {
                self.found.entry(name).or_default().push(root);
            }
        }
        Ok(())
    }

    /// Whether the journals of the checkpoints in root `owner` may have files in `root`.
    fn may_reach(&self, owner: usize, root: usize) -> bool {
        owner == root || (owner == 0 && self.layout.disks.journals() != Journals::Own)
    }

    /// Reads the checkpoints. There are none before the first run.
    pub async fn journals(&mut self, boot_id: Option<&str>) -> Result<Vec<LastJournal>, Blamed> {
        let mut journals = Vec::new();
        for root in self.checkpoint_roots.clone() {
            journals.extend(self.journals_of(root, boot_id).await.map_err(blame(root))?);
        }
        let owners: BTreeSet<_> = journals.iter().map(|journal| journal.id.0).collect();
        let has_owner = |root| owners.iter().any(|&owner| self.may_reach(owner, root));
        if let Some(&JournalFile { root, .. }) =
            self.journal_files.iter().find(|file| !has_owner(file.root))
        {
            let layout = self.layout.of_volume(self.layout.disks.volume_of(root));
            return Err((root, RecoveryError::CheckpointDamaged(layout.base_checkpoint())));
        }
        Ok(journals)
    }

    async fn journals_of(
        &mut self,
        root: usize,
        boot_id: Option<&str>,
    ) -> Result<Vec<LastJournal>, RecoveryError> {
        let layout = self.layout.of_root(root);
        let Some((base, logs)) = self.read_base(&layout).await? else { return Ok(Vec::new()) };
        let journal = |shard| {
            let is_part = |it: &&JournalFile| it.shard == shard && self.may_reach(root, it.root);
            let files = self.journal_files.iter().filter(is_part);
            LastJournal {
                id: (root, shard),
                run: base.run,
                from: 0,
                files: files.map(|file| (file.path.clone(), file.len)).collect(),
                sync_marker: layout.journal(shard).sync_marker,
                has_rebooted: boot_id != Some(&base.boot_id)
                    || layout.disks.directory(root).was_offline,
                logs: Vec::new(),
            }
        };
        let mut journals: Vec<_> = (0..base.shard_count).map(journal).collect();
        for log in logs {
            journals[log.0.identity.lane().shard(base.shard_count)].logs.push(log);
        }
        let mut has_lost_entries = base.has_lost_entries;
        for (shard, journal) in journals.iter_mut().enumerate() {
            let path = layout.shard_checkpoint(shard);
            let saved = read_checkpoint(self.disk, &path, Version::decode_checkpoint).await?;
            if let Some((header, logs)) = saved.filter(|(header, _)| header.run == base.run) {
                has_lost_entries &= header.has_lost_entries;
                (journal.from, journal.logs) = (header.replay_from, logs);
            }
        }
        self.has_lost_entries |= has_lost_entries;
        Ok(journals)
    }

    async fn read_base(
        &self,
        layout: &Layout,
    ) -> Result<Option<(BaseHeader, Vec<SavedLog>)>, RecoveryError> {
        let path = layout.base_checkpoint();
        let base = read_checkpoint(self.disk, &path, Version::decode_base).await?;
        let is_sound = base.iter().all(|(base, _)| (1..=SHARDS_MAX).contains(&base.shard_count));
        if is_sound { Ok(base) } else { Err(RecoveryError::CheckpointDamaged(path)) }
    }

    /// Replays one journal in memory.
    pub fn replay(
        &self,
        journal: &LastJournal,
        frames: JournalFrames,
        now_ms: i64,
    ) -> Result<Replayed, RecoveryError> {
        let &LastJournal { id: (root, shard), run, from, has_rebooted, ref logs, .. } = journal;
        let mut replayed = replay(frames, (from, logs.clone()), has_rebooted, now_ms)?;
        // A log is set aside before the entry that deletes it is committed.
        replayed.logs.retain(|_, log| {
            let name = PathBuf::from(log.state.identity.to_string());
            !self.aside.contains(&aside_directory(&name, (run, shard), replayed.end))
        });
        let unconfirmed = replayed.logs.extract_if(.., |_, log| self.is_unconfirmed(log, root));
        replayed.unconfirmed = unconfirmed.map(|(_, log)| log.state.identity).collect();
        for log in replayed.logs.values_mut() {
            log.state.suspect |= std::mem::take(&mut log.state.relaxed) && has_rebooted;
        }
        Ok(replayed)
    }

    /// Whether the log was adopted from another disk, and its copy never got the partition's name.
    /// The other disk then has the log, even if it is offline now, and may have gone on with it.
    fn is_unconfirmed(&self, log: &ReplayedLog, root: usize) -> bool {
        let (identity, path) = (&log.state.identity, self.layout.disks.path(root));
        log.state.transfers > 0
            && log.pieces.is_empty()
            && self.futures.contains_key(&future_directory(path, identity))
            && !self.is_found_in(&identity.to_string(), root)
    }

    fn is_found_in(&self, name: &str, root: usize) -> bool {
        self.found.get(name).is_some_and(|roots| roots.contains(&root))
    }

    /// Takes in the damage that a journal has shown, and the logs that it names.
    pub fn note(&mut self, journal: (usize, usize), replayed: &Replayed) {
        self.keeps_surplus |= replayed.has_lost_entries;
        self.has_lost_entries |= replayed.has_lost_entries;
        self.damaged_files.extend(replayed.damaged_files.iter().cloned());
        let version = self.layout.disks.directory(journal.0).applied_version;
        for log in replayed.logs.values() {
            let name = log.state.identity.to_string();
            let is_there = self.is_found_in(&name, journal.0);
            self.claims.entry(name).or_default().push(Claim::new(log, journal, version, is_there));
        }
        for identity in &replayed.unconfirmed {
            let path = future_directory(self.layout.disks.path(journal.0), identity);
            self.unconfirmed.insert(path, identity.to_string());
        }
        for identity in &replayed.deleted {
            self.deleted.entry(identity.to_string()).or_default().insert(journal.0);
        }
    }

    /// Once every journal is noted, gives each directory to one log, and each log its root.
    pub async fn settle(&mut self) -> Result<(), Blamed> {
        for claims in self.claims.values_mut() {
            let best = (0..claims.len()).max_by(|&a, &b| claims[a].compare(&claims[b]));
            claims.swap(0, best.expect("a name is listed with its first claim"));
        }
        for (name, claims) in &self.claims {
            let (owner, home) = (&claims[0], claims[0].journal.0);
            let is_unclaimed = |root: &usize| claims.iter().all(|it| it.journal.0 != *root);
            let path_in = |root| self.layout.disks.path(root).join(name);
            let mut root = owner.has_directory.then_some(home);
            for other in self.found.get(name).into_iter().flatten().copied().filter(is_unclaimed) {
                let is_deleted = self.deleted.get(name).is_some_and(|roots| roots.contains(&other));
                let first = *root.get_or_insert(other);
                // Files of others may have such names too.
                if first != other && !is_deleted && self.disk.list(&path_in(other)).await.is_ok() {
                    let error = RecoveryError::TwoDirectories(path_in(first), path_in(other));
                    return Err((other, error));
                }
            }
            let fits = |it| root.map_or_else(|| self.may_reach(home, it), |root| it == root);
            self.layout.placement.place(&owner.identity, |it| !fits(it));
        }
        Ok(())
    }

    /// The logs of this name, its owner first.
    pub fn claims(&self, name: &str) -> &[Claim] {
        self.claims.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether this journal's log has its directory.
    pub fn is_owner(&self, journal: (usize, usize), identity: &Identity) -> bool {
        let owner = self.claims(&identity.to_string()).first();
        owner.is_some_and(|owner| (owner.journal, &owner.identity) == (journal, identity))
    }

    /// Whether this `.future` directory is a complete copy of a log that no disk online has.
    pub fn is_last_copy(&self, future: &Path) -> bool {
        self.unconfirmed.get(future).is_some_and(|name| self.claims(name).is_empty())
    }

    /// Whether a journal has deleted a log of this name.
    pub fn has_deleted(&self, name: &str) -> bool {
        self.deleted.contains_key(name)
    }

    /// Every partition that a checkpoint or a journal has named, even if it has been deleted.
    pub fn known_names(&self) -> BTreeSet<String> {
        self.claims.keys().chain(self.deleted.keys()).cloned().collect()
    }
}

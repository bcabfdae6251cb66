//! Brings the data directories to a clean state before any shard starts, so that the number of
//! shards may differ from the last run's.
//!
//! It ends by writing the *base* checkpoint, which holds every log and names a new run. That one
//! rename makes all older shard checkpoints and journal frames void. Until then recovery changes
//! nothing that it could not do again, so it may itself be interrupted.

mod leftovers;
mod rehearsal;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use futures_util::future::try_join;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

pub(super) use self::rehearsal::{Rehearsal, rehearse};
use super::checkpoint::{BaseHeader, SavedLog, write_checkpoint};
use super::disk::{Disk, Mode, ensure_dir, is_out_of_space, read_readable};
use super::entry::Ticket;
use super::erasure::Contents;
use super::format::{Version, encode_base};
use super::frame::{self, CHECKPOINT_MAGIC};
use super::frames::{Journal, read_frames};
use super::journal_files::Slot;
use super::layout::{Layout, aside_directory, is_partition_name, parse_journal_name};
use super::replay::{Replayed, ReplayedLog, Trust, replay};
use super::state::Identity;
use super::tidy::Tidier;
use crate::ids::PartitionId;

const CONCURRENT_FILES_MAX: u64 = 128;
/// Work on one file takes up to four, several kinds of work overlap, and the node has its own.
const DESCRIPTORS_PER_FILE: u64 = 16;
const CONCURRENT_JOURNALS: usize = 2;
/// As many cores as a process can be pinned among.
const SHARDS_MAX: usize = 1024;
/// Journals beyond this are read twice rather than kept in memory until their turn.
const KEPT_BYTES_MAX: usize = 1 << 30;
const REMEDY: &str = "Nothing was removed. If every partition here has another replica, move the \
                      data directory aside and start again: the node will fetch them anew";

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("{}: the checkpoint is damaged. {REMEDY}", .0.display())]
    CheckpointDamaged(PathBuf),
    #[error("{}: written in format {}, and this release reads formats up to {}. Nothing was changed; run the Corelane that wrote it, or a later one", .0.display(), .1, Version::LATEST as u32)]
    OtherFormat(PathBuf, u32),
    #[error("{}: journal entry {ticket} had been synced, but is damaged or missing. {REMEDY}", path.display())]
    JournalDamaged { path: PathBuf, ticket: Ticket },
    #[error("{}: no checkpoint knows this partition directory. Move it out of the data directory", .0.display())]
    UnknownDirectory(PathBuf),
    #[error(
        "{0:?} and {1:?} hold the same partition. Keep the whole one, and move the other out of log.dirs"
    )]
    TwoDirectories(PathBuf, PathBuf),
    #[error("{0}{hint}", hint = if is_out_of_space(.0) { NO_ROOM } else { "" })]
    Io(io::Error),
}

const NO_ROOM: &str = ". Nothing is lost; free some space on the disk and start again";

impl From<io::Error> for RecoveryError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// What one shard starts from.
pub struct Recovered {
    pub(super) layout: Layout,
    pub(super) shard: usize,
    pub(super) shard_count: usize,
    pub(super) run: u64,
    pub(super) has_lost_track: bool,
    pub(super) logs: Vec<SavedLog>,
    pub(super) journal_slots: Vec<Slot>,
}

impl Recovered {
    /// The partitions that may have lost records which had counted as stored.
    pub fn suspects(&self) -> impl Iterator<Item = PartitionId> {
        let logs = self.logs.iter().filter(|(state, _)| state.suspect && !self.has_lost_track);
        let every = self.has_lost_track.then_some(PartitionId::EVERY);
        logs.map(|(state, _)| state.identity.id()).chain(every)
    }
}

/// Recovers the logs under `roots`, of which the first holds the checkpoints, for `shard_count`
/// shards. `run` must be a fresh random number.
pub async fn recover(
    disk: &dyn Disk,
    roots: &[PathBuf],
    shard_count: usize,
    run: u64,
    boot_id: &str,
    now_ms: i64,
) -> Result<Vec<Recovered>, RecoveryError> {
    let layout = Layout::new(roots);
    ensure_dir(disk, &layout.checkpoints()).await?;
    let mut recovery = Recovery::new(disk, layout, run);
    // First, so that a directory of a later format is left as it is.
    let base = recovery.read_base().await?;
    for directory in recovery.layout.all_journals() {
        ensure_dir(disk, &directory).await?;
    }
    let mut journals = recovery.journals(base.is_some()).await?;
    if roots.len() > 1 {
        // A directory that a killed process removed must stay away, now that its name may move.
        recovery.sync_roots().await?;
        recovery.find_partitions().await?;
    }

    let mut logs = Vec::new();
    if let Some((base, base_logs)) = base {
        recovery.has_rebooted = base.boot_id != boot_id;
        logs = recovery.replay_shards(&base, base_logs, &journals, now_ms).await?;
        for (state, _) in &mut logs {
            state.suspect |= std::mem::take(&mut state.relaxed) && recovery.has_rebooted;
        }
    }
    recovery.tidy(&mut logs).await?;

    let (layout, has_lost_track) = (&recovery.layout, recovery.has_lost_track);
    let header = BaseHeader { run, shard_count, boot_id: boot_id.to_owned(), has_lost_track };
    write_checkpoint(disk, &layout.base_checkpoint(), &encode_base(&header, &logs)).await?;
    disk.sync_dir(&layout.checkpoints()).await?;
    for path in &recovery.damaged_files {
        recovery.tidier().set_aside(path).await?;
    }
    journals.retain(|file| !recovery.damaged_files.contains(&file.path));

    let mut shards: Vec<_> = (0..shard_count)
        .map(|shard| Recovered {
            layout: layout.clone(),
            shard,
            shard_count,
            run,
            has_lost_track,
            logs: vec![],
            journal_slots: vec![],
        })
        .collect();
    for log in logs {
        // Not left to its shard: one that starts earlier could give the name up meanwhile.
        let shard = log.0.identity.lane().shard(shard_count);
        layout.placement.claim(&log.0.identity, shard);
        shards[shard].logs.push(log);
    }
    for JournalFile { shard, slot, path, len } in journals {
        let contents = Contents::of_an_earlier_run(len);
        // With other roots, or in another order, its slot stands for another path.
        match shards.get_mut(shard).filter(|_| path == layout.journal(shard, slot)) {
            Some(shard) => shard.journal_slots.push(Slot { number: slot, contents }),
            None => disk.remove(&path).await?,
        }
    }
    // The last run may have ended between making a journal file and syncing its name.
    for directory in layout.all_journals() {
        disk.sync_dir(&directory).await?;
    }
    leftovers::clear_checkpoints(disk, layout, &header, &shards).await?;
    Ok(shards)
}

struct JournalFile {
    shard: usize,
    slot: u32,
    path: PathBuf,
    len: u64,
}

/// The path and length of each of the shard's.
fn files_of(shard: usize, journals: &[JournalFile]) -> Vec<(PathBuf, u64)> {
    let files = journals.iter().filter(|file| file.shard == shard);
    files.map(|file| (file.path.clone(), file.len)).collect()
}

struct Recovery<'a> {
    disk: &'a dyn Disk,
    layout: Layout,
    /// For each partition directory that was ever named, the latest topic that still has a log there.
    owners: BTreeMap<String, Option<u64>>,
    /// The names of the directories that have been set aside.
    aside: BTreeSet<PathBuf>,
    run: u64,
    has_rebooted: bool,
    has_lost_track: bool,
    /// This recovery lost entries, so the files may hold records that no log knows of.
    keeps_surplus: bool,
    /// Journal files with entries that could not all be replayed.
    damaged_files: BTreeSet<PathBuf>,
}

impl<'a> Recovery<'a> {
    fn new(disk: &'a dyn Disk, layout: Layout, run: u64) -> Self {
        let (owners, has_lost_track, keeps_surplus, damaged_files) = Default::default();
        let has_rebooted = true;
        Self {
            disk,
            layout,
            run,
            owners,
            aside: BTreeSet::new(),
            has_rebooted,
            has_lost_track,
            keeps_surplus,
            damaged_files,
        }
    }

    fn tidier(&self) -> Tidier<'_> {
        let keeps_surplus = self.keeps_surplus;
        Tidier { disk: self.disk, layout: &self.layout, run: self.run, keeps_surplus }
    }

    async fn journals(&self, has_base: bool) -> Result<Vec<JournalFile>, RecoveryError> {
        let mut journals = Vec::new();
        for directory in self.layout.all_journals() {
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
    async fn partition_directories(&self) -> io::Result<Vec<(usize, String, PathBuf)>> {
        let mut found = Vec::new();
        for (index, root) in self.layout.roots.iter().enumerate() {
            let names = self.disk.list(root).await?.into_iter().map(|(name, _)| name);
            let names = names.filter(|name| is_partition_name(name));
            found.extend(names.map(|name| (index, name.clone(), root.join(name))));
        }
        Ok(found)
    }

    /// A partition stays where it is found, so an operator may move one between runs.
    async fn find_partitions(&self) -> Result<(), RecoveryError> {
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

    async fn sync_roots(&self) -> io::Result<()> {
        for root in &self.layout.roots {
            self.disk.sync_dir(root).await?;
        }
        Ok(())
    }

    /// `None` before the first run.
    async fn read_base(&self) -> Result<Option<(BaseHeader, Vec<SavedLog>)>, RecoveryError> {
        let path = self.layout.base_checkpoint();
        let base = self.read_checkpoint(&path, Version::decode_base).await?;
        let is_sound = base.iter().all(|(base, _)| (1..=SHARDS_MAX).contains(&base.shard_count));
        if is_sound { Ok(base) } else { Err(RecoveryError::CheckpointDamaged(path)) }
    }

    async fn read_checkpoint<H>(
        &self,
        path: &Path,
        decode: impl Fn(Version, &[u8]) -> Option<(H, Vec<SavedLog>)>,
    ) -> Result<Option<(H, Vec<SavedLog>)>, RecoveryError> {
        let files = self.disk.list(&self.layout.checkpoints()).await?;
        let Some((_, len)) = files.into_iter().find(|(name, _)| path.ends_with(name)) else {
            return Ok(None);
        };
        let (file, half) = (self.disk.open(path, Mode::Read).await?, len / 2);
        let mut bytes = read_readable(&file, 0, len as usize).await?;
        if frame::open(&bytes, CHECKPOINT_MAGIC).is_none() {
            tracing::error!("{path:?} is damaged; trying the copy in its second half");
            bytes = read_readable(&file, half, half as usize).await?;
        }
        let damaged = || RecoveryError::CheckpointDamaged(path.to_owned());
        let (envelope, body) = frame::open(&bytes, CHECKPOINT_MAGIC).ok_or_else(damaged)?;
        let (header, logs) = decode(envelope.version(path)?, body).ok_or_else(damaged)?;
        if !logs.iter().all(|(state, _)| state.has_ordered_segments()) {
            return Err(damaged());
        }
        Ok(Some((header, logs)))
    }

    fn note_owner(&mut self, identity: &Identity) {
        let latest = self.owners.entry(identity.to_string()).or_default();
        *latest = Some(identity.created_version).max(*latest);
    }

    /// False for a topic whose deletion was cut short, when a newer one has taken its name.
    fn is_owner(&self, identity: &Identity) -> bool {
        self.owners.get(&identity.to_string()) == Some(&Some(identity.created_version))
    }

    /// For each shard of the last run, the entry at which its replay starts, and its logs there.
    async fn starts(
        &mut self,
        base: &BaseHeader,
        base_logs: Vec<SavedLog>,
    ) -> Result<Vec<(Ticket, Vec<SavedLog>)>, RecoveryError> {
        let mut starts: Vec<(Ticket, Vec<SavedLog>)> = vec![(0, Vec::new()); base.shard_count];
        self.has_lost_track = base.has_lost_track;
        for root in &self.layout.roots {
            let names = self.disk.list(root).await?.into_iter().map(|(name, _)| name);
            self.aside.extend(names.filter(|name| name.ends_with(".aside")).map(PathBuf::from));
        }
        for log in base_logs {
            starts[log.0.identity.lane().shard(base.shard_count)].1.push(log);
        }
        for (shard, start) in starts.iter_mut().enumerate() {
            let saved = self
                .read_checkpoint(&self.layout.shard_checkpoint(shard), Version::decode_checkpoint)
                .await?;
            if let Some((header, logs)) = saved.filter(|(header, _)| header.run == base.run) {
                self.has_lost_track &= header.has_lost_track;
                *start = (header.replay_from, logs);
            }
        }
        Ok(starts)
    }

    async fn replay_shards(
        &mut self,
        base: &BaseHeader,
        base_logs: Vec<SavedLog>,
        journals: &[JournalFile],
        now_ms: i64,
    ) -> Result<Vec<SavedLog>, RecoveryError> {
        let starts = self.starts(base, base_logs).await?;

        // A later shard's journal may create the topic that owns an earlier one's directory, so
        // all are replayed before any is written.
        let (disk, layout) = (self.disk, self.layout.clone());
        let read = |shard| {
            let files = (files_of(shard, journals), layout.synced(shard));
            read_journal(disk, files, base.run, starts[shard].0)
        };
        let mut reads = stream::iter(0..starts.len()).map(read).buffered(CONCURRENT_JOURNALS);
        let (mut kept, mut kept_bytes, mut dropped) = (Vec::new(), 0, Vec::new());
        for (shard, start) in starts.iter().enumerate() {
            let journal = reads.next().await.expect("each shard has a read")?;
            let replayed = self.replay_shard((base.run, shard), journal, start.clone(), now_ms)?;
            report(&replayed);
            let pieces = replayed.logs.values().flat_map(|log| &log.pieces);
            kept_bytes += pieces.map(|piece| piece.bytes.len()).sum::<usize>();
            if kept_bytes <= KEPT_BYTES_MAX {
                kept.extend(replayed.logs.into_values());
            } else {
                dropped.push(shard);
            }
        }
        let mut recovered = self.write_logs(kept).await?;
        for shard in dropped {
            let (journal, start) = (read(shard).await?, starts[shard].clone());
            let replayed = self.replay_shard((base.run, shard), journal, start, now_ms)?;
            recovered.extend(self.write_logs(replayed.logs.into_values().collect()).await?);
        }
        Ok(recovered)
    }

    /// Puts what was replayed into the segments of the logs that own their directories.
    async fn write_logs(&self, mut logs: Vec<ReplayedLog>) -> io::Result<Vec<SavedLog>> {
        logs.retain(|log| self.is_owner(&log.state.identity));
        let (tidier, writes) = (self.tidier(), stream::iter(&mut logs).map(Ok));
        writes.try_for_each_concurrent(width(self.disk), |log| tidier.write_pieces(log)).await?;
        logs.iter_mut().for_each(|log| log.state.suspect |= log.trust != Trust::Sure);
        Ok(logs.into_iter().map(|log| (log.state, log.last_block)).collect())
    }

    /// Replays one journal in memory, and notes the topics that it names.
    fn replay_shard(
        &mut self,
        (run, shard): (u64, usize),
        journal: Journal,
        start: (Ticket, Vec<SavedLog>),
        now_ms: i64,
    ) -> Result<Replayed, RecoveryError> {
        let mut replayed = replay(journal, start, self.has_rebooted, now_ms)?;
        // A log is set aside before the entry that deletes it is committed.
        replayed.logs.retain(|_, log| {
            let name = PathBuf::from(log.state.identity.to_string());
            !self.aside.contains(&aside_directory(&name, (run, shard), replayed.end))
        });
        self.keeps_surplus |= replayed.has_lost_track;
        self.has_lost_track |= replayed.has_lost_track;
        self.damaged_files.extend(replayed.damaged_files.iter().cloned());
        replayed.logs.values().for_each(|log| self.note_owner(&log.state.identity));
        for identity in &replayed.deleted {
            self.owners.entry(identity.to_string()).or_default();
        }
        Ok(replayed)
    }

    /// Checks the files against the logs, then removes what the logs no longer hold.
    async fn tidy(&self, logs: &mut [SavedLog]) -> Result<(), RecoveryError> {
        let live: BTreeSet<String> =
            logs.iter().map(|(state, _)| state.identity.to_string()).collect();
        let (tidier, mut deleted) = (self.tidier(), Vec::new());
        for (_, name, path) in self.partition_directories().await? {
            if live.contains(&name) {
                continue;
            }
            self.layout.placement.vacate(&name);
            if self.owners.contains_key(&name) {
                deleted.push(path);
            } else if let Ok(files) = self.disk.list(&path).await {
                // Left where it is, it would keep a partition of its name from ever being flushed.
                if files.is_empty() {
                    deleted.push(path);
                } else if tidier.keeps_surplus {
                    tidier.set_aside(&path).await?;
                } else {
                    return Err(RecoveryError::UnknownDirectory(path));
                }
            }
        }
        let states = stream::iter(logs).map(|(state, _)| Ok(state));
        states.try_for_each_concurrent(width(self.disk), |state| tidier.tidy(state)).await?;
        for directory in deleted {
            self.disk.remove(&directory).await?;
        }
        Ok(self.sync_roots().await?)
    }
}

/// As [`read_frames`], and syncs the files: the segments are about to rest on what they hold.
async fn read_journal(
    disk: &dyn Disk,
    (files, synced): (Vec<(PathBuf, u64)>, PathBuf),
    run: u64,
    from: Ticket,
) -> Result<Journal, RecoveryError> {
    // Opening a file for writing waits for a killed process's last writes, so no read comes first.
    let opened = || stream::iter(&files).then(|(path, _)| disk.open(path, Mode::Write));
    opened().try_for_each(async |_| Ok(())).await?;
    let syncs = opened().try_for_each_concurrent(width(disk), |file| file.sync()).err_into();
    Ok(try_join(syncs, read_frames(disk, (&files, &synced), run, from, width(disk))).await?.1)
}

/// How many files to work on at once. On a busy disk, each round of waiting is slow.
fn width(disk: &dyn Disk) -> usize {
    (disk.descriptors_max() / DESCRIPTORS_PER_FILE).clamp(1, CONCURRENT_FILES_MAX) as usize
}

fn report(replayed: &Replayed) {
    replayed.faults.iter().for_each(|fault| tracing::error!("{fault}"));
    if !replayed.has_lost_track {
        return;
    }
    tracing::error!(
        "journal entries are lost, so this node leads no partition that has another replica until \
         it has caught up. A sole copy skips the offsets that it may have lost"
    );
    for log in replayed.logs.values().filter(|log| log.trust != Trust::Sure) {
        let (partition, end) = (&log.state.identity, log.state.end);
        tracing::error!("{partition}: records from offset {end} on may have been lost");
    }
}

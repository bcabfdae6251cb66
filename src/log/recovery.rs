//! Brings a data directory to a clean state before any shard starts, so that the number of
//! shards may differ from the last run's.
//!
//! It ends by writing the *base* checkpoint, which holds every log and names a new run. That one
//! rename makes all older shard checkpoints and journal frames void. Until then recovery changes
//! nothing that it could not do again, so it may itself be interrupted.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checkpoint::{CheckpointHeader, SavedLog, encode, write_checkpoint};
use super::disk::{Disk, Mode, ensure_dir, write_padded};
use super::entry::Ticket;
use super::frame::{self, CHECKPOINT_MAGIC, FORMAT_VERSION};
use super::layout::{
    Layout, draft_path, is_partition_name, is_transient, parse_journal_name, parse_segment_name,
    segment_path,
};
use super::replay::{Replayed, ReplayedLog, replay};
use super::state::{Identity, LogState};
use crate::ids::PartitionId;

const CONCURRENT_LOGS: usize = 32;
const REMEDY: &str = "Nothing was removed. If every partition here has another replica, move the \
                      data directory aside and start again: the node will fetch them anew";

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("{}: the checkpoint is damaged. {REMEDY}", .0.display())]
    CheckpointDamaged(PathBuf),
    #[error("{}: written in format {}, and this version reads format {FORMAT_VERSION}; run the Corelane that wrote it", .0.display(), .1)]
    OtherFormat(PathBuf, u32),
    #[error("{}: journal entry {ticket} had been synced, but is damaged or missing. {REMEDY}", path.display())]
    JournalDamaged { path: PathBuf, ticket: Ticket },
    #[error("{}: the segment should hold {expected} bytes, but holds {found}. {REMEDY}", path.display())]
    SegmentShort { path: PathBuf, expected: u64, found: u64 },
    #[error("{}: no checkpoint knows this partition directory. Move it out of the data directory", .0.display())]
    UnknownDirectory(PathBuf),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What one shard starts from.
pub struct Recovered {
    pub(super) layout: Layout,
    pub(super) shard: usize,
    pub(super) run: u64,
    pub(super) logs: Vec<SavedLog>,
    pub(super) journal_slots: Vec<u32>,
}

impl Recovered {
    /// The partitions that may have lost records which had counted as stored.
    pub fn suspects(&self) -> impl Iterator<Item = PartitionId> {
        self.logs.iter().filter(|(state, _)| state.suspect).map(|(state, _)| state.identity.id())
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct BaseHeader {
    run: u64,
    shard_count: usize,
    /// While the machine stays up, a write that completed is not lost, synced or not.
    boot_id: String,
}

/// Recovers the logs under `root` for `shard_count` shards. `run` must be a fresh random number.
pub async fn recover(
    disk: &dyn Disk,
    root: &Path,
    shard_count: usize,
    run: u64,
    boot_id: &str,
    now_ms: i64,
) -> Result<Vec<Recovered>, RecoveryError> {
    let layout = Layout { root: root.to_owned() };
    ensure_dir(disk, &layout.journals()).await?;
    ensure_dir(disk, &layout.checkpoints()).await?;
    let mut recovery = Recovery { disk, layout, owners: BTreeMap::new() };
    let journals = recovery.journals().await?;

    let mut logs = Vec::new();
    let base = recovery.read_checkpoint::<BaseHeader>(&recovery.layout.base_checkpoint()).await?;
    if let Some((base, base_logs)) = base {
        logs = recovery.replay_shards(&base, base_logs, &journals, now_ms).await?;
        for (state, _) in &mut logs {
            state.suspect |= std::mem::take(&mut state.relaxed) && base.boot_id != boot_id;
        }
    } else if !journals.is_empty() {
        return Err(RecoveryError::CheckpointDamaged(recovery.layout.base_checkpoint()));
    }
    recovery.tidy(&logs).await?;

    let layout = recovery.layout;
    let header = BaseHeader { run, shard_count, boot_id: boot_id.to_owned() };
    write_checkpoint(disk, &layout.base_checkpoint(), &encode(&(header, &logs))).await?;
    disk.sync_dir(&layout.checkpoints()).await?;

    let mut shards: Vec<_> = (0..shard_count)
        .map(|shard| Recovered {
            layout: layout.clone(),
            shard,
            run,
            logs: vec![],
            journal_slots: vec![],
        })
        .collect();
    for log in logs {
        shards[log.0.identity.lane().shard(shard_count)].logs.push(log);
    }
    for JournalFile { shard, slot, .. } in journals {
        match shards.get_mut(shard) {
            Some(shard) => shard.journal_slots.push(slot),
            None => disk.remove(&layout.journal(shard, slot)).await?,
        }
    }
    // The last run may have ended between making a journal file and syncing its name.
    disk.sync_dir(&layout.journals()).await?;
    Ok(shards)
}

struct JournalFile {
    shard: usize,
    slot: u32,
    len: u64,
}

struct Recovery<'a> {
    disk: &'a dyn Disk,
    layout: Layout,
    /// For each partition directory, the latest topic known to have had its name.
    owners: BTreeMap<String, u64>,
}

impl Recovery<'_> {
    async fn journals(&self) -> io::Result<Vec<JournalFile>> {
        let files = self.disk.list(&self.layout.journals()).await?.into_iter();
        let parse = |(name, len): (String, u64)| {
            parse_journal_name(&name).map(|(shard, slot)| JournalFile { shard, slot, len })
        };
        Ok(files.filter_map(parse).collect())
    }

    async fn read_checkpoint<H: DeserializeOwned>(
        &self,
        path: &Path,
    ) -> Result<Option<(H, Vec<SavedLog>)>, RecoveryError> {
        let files = self.disk.list(&self.layout.checkpoints()).await?;
        let Some((_, len)) = files.into_iter().find(|(name, _)| path.ends_with(name)) else {
            return Ok(None);
        };
        let bytes = self.disk.open(path, Mode::Read).await?.read(0, len as usize).await?;
        let damaged = || RecoveryError::CheckpointDamaged(path.to_owned());
        let (envelope, body) = frame::open(&bytes, CHECKPOINT_MAGIC).ok_or_else(damaged)?;
        if envelope.version != FORMAT_VERSION {
            return Err(RecoveryError::OtherFormat(path.to_owned(), envelope.version.get()));
        }
        postcard::from_bytes(body).map(Some).map_err(|_| damaged())
    }

    fn note_owner(&mut self, identity: &Identity) {
        let latest = self.owners.entry(identity.to_string()).or_default();
        *latest = identity.created_version.max(*latest);
    }

    /// False for a topic whose deletion was cut short, when a newer one has taken its name.
    fn is_owner(&self, identity: &Identity) -> bool {
        self.owners.get(&identity.to_string()) == Some(&identity.created_version)
    }

    async fn replay_shards(
        &mut self,
        base: &BaseHeader,
        base_logs: Vec<SavedLog>,
        journals: &[JournalFile],
        now_ms: i64,
    ) -> Result<Vec<SavedLog>, RecoveryError> {
        let mut starts: Vec<(Ticket, Vec<SavedLog>)> = vec![(0, Vec::new()); base.shard_count];
        for log in base_logs {
            starts[log.0.identity.lane().shard(base.shard_count)].1.push(log);
        }
        for (shard, start) in starts.iter_mut().enumerate() {
            let saved = self
                .read_checkpoint::<CheckpointHeader>(&self.layout.shard_checkpoint(shard))
                .await?;
            if let Some((header, logs)) = saved.filter(|(header, _)| header.run == base.run) {
                *start = (header.replay_from, logs);
            }
            start.1.iter().for_each(|(state, _)| self.note_owner(&state.identity));
        }

        // A later shard's journal may create the topic that owns an earlier one's directory. Reading
        // it twice keeps only one journal in memory at a time.
        for (shard, start) in starts.iter().enumerate().skip(1) {
            self.replay_shard((base.run, shard), start.clone(), journals, now_ms).await?;
        }
        let mut recovered = Vec::new();
        for (shard, start) in starts.into_iter().enumerate() {
            let replayed = self.replay_shard((base.run, shard), start, journals, now_ms).await?;
            let owners = replayed.logs.values().filter(|log| self.is_owner(&log.state.identity));
            let writes = stream::iter(owners).map(Ok);
            writes.try_for_each_concurrent(CONCURRENT_LOGS, |log| self.write_pieces(log)).await?;
            recovered.extend(replayed.logs.into_values().map(|log| (log.state, log.last_block)));
        }
        recovered.retain(|(state, _)| self.is_owner(&state.identity));
        Ok(recovered)
    }

    /// Replays one journal in memory, and notes the topics that it names.
    async fn replay_shard(
        &mut self,
        (run, shard): (u64, usize),
        (from, logs): (Ticket, Vec<SavedLog>),
        journals: &[JournalFile],
        now_ms: i64,
    ) -> Result<Replayed, RecoveryError> {
        let files = journals.iter().filter(|file| file.shard == shard);
        let files: Vec<_> =
            files.map(|file| (self.layout.journal(shard, file.slot), file.len)).collect();
        // What is read back may not have been synced, and the segments are about to rest on it.
        for (path, _) in &files {
            self.disk.open(path, Mode::Write).await?.sync().await?;
        }
        let replayed = replay(self.disk, &files, run, from, logs, now_ms).await?;
        let live = replayed.logs.values().map(|log| &log.state.identity);
        live.chain(&replayed.deleted).for_each(|identity| self.note_owner(identity));
        Ok(replayed)
    }

    /// Puts in place the compacted segments that the journal vouches for.
    async fn finish_swaps(&self, state: &LogState) -> io::Result<()> {
        if state.segments.iter().all(|segment| segment.revision == 0) {
            return Ok(());
        }
        let directory = self.layout.partition(&state.identity);
        ensure_dir(self.disk, &directory).await?;
        let files = self.disk.list(&directory).await?.into_iter();
        let files: BTreeSet<_> = files.map(|(name, _)| directory.join(name)).collect();
        for segment in &state.segments {
            let draft = draft_path(&directory, segment.id());
            if files.contains(&draft) {
                self.disk.rename(&draft, &segment_path(&directory, segment.base)).await?;
            }
        }
        Ok(())
    }

    async fn write_pieces(&self, log: &ReplayedLog) -> Result<(), RecoveryError> {
        self.finish_swaps(&log.state).await?;
        if log.pieces.is_empty() {
            return Ok(());
        }
        let directory = self.layout.partition(&log.state.identity);
        ensure_dir(self.disk, &directory).await?;
        for pieces in log.pieces.chunk_by(|a, b| a.segment == b.segment) {
            let (path, start) = (segment_path(&directory, pieces[0].segment), pieces[0].position);
            let file = self.disk.open(&path, Mode::Write).await?;
            // Writing past the end would hide the loss behind a hole of zeroes.
            let reader = self.disk.open(&path, Mode::Read).await?;
            if start > 0 && reader.read(start - 1, 1).await?.is_empty() {
                let files = self.disk.list(&directory).await?.into_iter();
                let found =
                    files.filter(|(name, _)| path.ends_with(name)).map(|(_, len)| len).sum();
                return Err(RecoveryError::SegmentShort { path, expected: start, found });
            }
            write_padded(&file, start, pieces.iter().map(|piece| &piece.bytes[..])).await?;
            file.sync().await?;
        }
        Ok(self.disk.sync_dir(&directory).await?)
    }

    /// Checks the files against the logs, then removes what the logs no longer hold.
    async fn tidy(&self, logs: &[SavedLog]) -> Result<(), RecoveryError> {
        let live: BTreeSet<String> =
            logs.iter().map(|(state, _)| state.identity.to_string()).collect();
        let mut deleted = Vec::new();
        for (name, _) in self.disk.list(&self.layout.root).await? {
            let path = self.layout.root.join(&name);
            if self.owners.contains_key(&name) {
                deleted.extend((!live.contains(&name)).then_some(path));
            } else if is_partition_name(&name) && self.holds_segments(&path).await {
                return Err(RecoveryError::UnknownDirectory(path));
            }
        }
        let states = stream::iter(logs).map(|(state, _)| Ok(state));
        states.try_for_each_concurrent(CONCURRENT_LOGS, |state| self.tidy_log(state)).await?;
        for directory in deleted {
            self.disk.remove(&directory).await?;
        }
        Ok(self.disk.sync_dir(&self.layout.root).await?)
    }

    async fn holds_segments(&self, directory: &Path) -> bool {
        let files = self.disk.list(directory).await.unwrap_or_default();
        files.iter().any(|(name, _)| parse_segment_name(name).is_some())
    }

    async fn tidy_log(&self, state: &LogState) -> Result<(), RecoveryError> {
        let directory = self.layout.partition(&state.identity);
        ensure_dir(self.disk, &directory).await?;
        let files = self.disk.list(&directory).await?.into_iter();
        let files: BTreeMap<PathBuf, u64> =
            files.map(|(name, len)| (directory.join(name), len)).collect();
        for segment in &state.segments {
            let path = segment_path(&directory, segment.base);
            let found = files.get(&path).copied().unwrap_or(0);
            if found < segment.bytes {
                return Err(RecoveryError::SegmentShort { path, expected: segment.bytes, found });
            }
            if found > segment.bytes {
                self.disk.open(&path, Mode::Write).await?.set_len(segment.bytes).await?;
            }
        }
        for path in files.keys() {
            let base = path.file_name().and_then(|name| parse_segment_name(name.to_str()?));
            if is_transient(path)
                || base.is_some_and(|base| state.segment_holding(base).base != base)
            {
                self.disk.remove(path).await?;
            }
        }
        Ok(())
    }
}

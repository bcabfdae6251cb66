//! Brings the data directories to a clean state before any shard starts, so that the number of
//! shards may differ from the last run's.
//!
//! It ends by writing the *base* checkpoint, which holds every log and names a new run. That one
//! rename makes all older shard checkpoints and journal frames void. Until then recovery changes
//! nothing that it could not do again, so it may itself be interrupted.

mod dry_run;
mod leftovers;
mod reconcile;
mod replay;
mod replayed_log;
mod reread;
mod scan;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use futures_util::future::try_join;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

pub use self::dry_run::{DryRun, dry_run};
use self::reconcile::Reconciler;
use self::replay::Replayed;
use self::replayed_log::Trust;
pub use self::replayed_log::{Piece, ReplayedLog};
use self::scan::{JournalFile, Scan, files_of, width};
use super::checkpoint::write_checkpoint;
use super::disk::{Disk, Mode, ensure_dir};
use super::format::{BaseHeader, RecoveryError, encode_base};
use super::journal::reader::{JournalFrames, read_frames};
use super::journal::{Contents, Slot};
use super::partition::{Lsn, SavedLog};
use super::volume::{Layout, ShardLayout};
use crate::ids::PartitionId;

const CONCURRENT_JOURNALS: usize = 2;
/// Journals beyond this are read twice rather than kept in memory until their turn.
const KEPT_BYTES_MAX: usize = 1 << 30;

/// What one shard starts from.
pub struct Recovered {
    pub(in crate::log) shard: ShardLayout,
    pub(in crate::log) has_lost_entries: bool,
    pub(in crate::log) logs: Vec<SavedLog>,
    pub(in crate::log) journal_slots: Vec<Slot>,
}

impl Recovered {
    /// The partitions that may have lost records which had counted as stored.
    pub fn suspects(&self) -> impl Iterator<Item = PartitionId> {
        let logs = self.logs.iter().filter(|(state, _)| state.suspect && !self.has_lost_entries);
        let every = self.has_lost_entries.then_some(PartitionId::EVERY);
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
    let mut scan = Scan::new(disk, layout);
    // First, so that a directory of a later format is left as it is.
    let base = scan.read_base().await?;
    for directory in scan.layout.journal_directories() {
        ensure_dir(disk, &directory).await?;
    }
    let mut journals = scan.journals(base.is_some()).await?;
    if roots.len() > 1 {
        // Makes a killed process's removals durable, since their names may now go to another root.
        sync_roots(disk, &scan.layout).await?;
        scan.find_partitions().await?;
    }

    scan.has_rebooted = base.as_ref().is_none_or(|(base, _)| base.boot_id != boot_id);
    let (mut recovery, mut logs) = (Recovery { scan, run }, Vec::new());
    if let Some((base, base_logs)) = base {
        logs = recovery.replay_shards(&base, base_logs, &journals, now_ms).await?;
        for (state, _) in &mut logs {
            state.suspect |= std::mem::take(&mut state.relaxed) && recovery.scan.has_rebooted;
        }
    }
    recovery.reconcile(&mut logs).await?;

    let (layout, has_lost_entries) = (&recovery.scan.layout, recovery.scan.has_lost_entries);
    let header = BaseHeader { run, shard_count, boot_id: boot_id.to_owned(), has_lost_entries };
    write_checkpoint(disk, &layout.base_checkpoint(), &encode_base(&header, &logs)).await?;
    disk.sync_dir(&layout.checkpoints()).await?;
    for path in &recovery.scan.damaged_files {
        recovery.reconciler().set_aside(path).await?;
    }
    journals.retain(|file| !recovery.scan.damaged_files.contains(&file.path));

    let mut shards: Vec<_> = (0..shard_count)
        .map(|shard| Recovered {
            shard: ShardLayout { index: shard, run, shard_count, layout: layout.clone() },
            has_lost_entries,
            logs: vec![],
            journal_slots: vec![],
        })
        .collect();
    for log in logs {
        // Claimed here, because a shard that starts before this log's could give the name up.
        let shard = log.0.identity.lane().shard(shard_count);
        layout.placement.claim(&log.0.identity, shard);
        shards[shard].logs.push(log);
    }
    for JournalFile { shard, slot, path, len } in journals {
        let contents = Contents::of_an_earlier_run(len);
        // If `log.dirs` has changed, the file may not be where its slot number now points.
        match shards.get_mut(shard).filter(|_| path == layout.journal(shard).file(slot)) {
            Some(shard) => shard.journal_slots.push(Slot { number: slot, contents }),
            None => disk.remove(&path).await?,
        }
    }
    // The last run may have ended between making a journal file and syncing its name.
    for directory in layout.journal_directories() {
        disk.sync_dir(&directory).await?;
    }
    leftovers::clear_checkpoints(disk, layout, &header, &shards).await?;
    Ok(shards)
}

/// The half of recovery that writes.
struct Recovery<'a> {
    scan: Scan<'a>,
    run: u64,
}

impl Recovery<'_> {
    fn reconciler(&self) -> Reconciler<'_> {
        let Scan { disk, ref layout, keeps_surplus, .. } = self.scan;
        Reconciler { disk, layout, run: self.run, keeps_surplus }
    }

    async fn replay_shards(
        &mut self,
        base: &BaseHeader,
        base_logs: Vec<SavedLog>,
        journals: &[JournalFile],
        now_ms: i64,
    ) -> Result<Vec<SavedLog>, RecoveryError> {
        let starts = self.scan.starts(base, base_logs).await?;

        // A later shard's journal may create the topic that owns an earlier one's directory, so
        // all are replayed before any is written.
        let (disk, layout) = (self.scan.disk, self.scan.layout.clone());
        let read = |shard| {
            let files = (files_of(shard, journals), layout.journal(shard).sync_marker);
            read_journal(disk, files, base.run, starts[shard].0)
        };
        let mut reads = stream::iter(0..starts.len()).map(read).buffered(CONCURRENT_JOURNALS);
        let (mut kept, mut kept_bytes, mut dropped) = (Vec::new(), 0, Vec::new());
        for (shard, start) in starts.iter().enumerate() {
            let journal = reads.next().await.expect("each shard has a read")?;
            let replayed =
                self.scan.replay_shard((base.run, shard), journal, start.clone(), now_ms)?;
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
            let replayed = self.scan.replay_shard((base.run, shard), journal, start, now_ms)?;
            recovered.extend(self.write_logs(replayed.logs.into_values().collect()).await?);
        }
        Ok(recovered)
    }

    /// Puts what was replayed into the segments of the logs that own their directories.
    async fn write_logs(&self, mut logs: Vec<ReplayedLog>) -> io::Result<Vec<SavedLog>> {
        logs.retain(|log| self.scan.is_owner(&log.state.identity));
        let (reconciler, writes) = (self.reconciler(), stream::iter(&mut logs).map(Ok));
        writes
            .try_for_each_concurrent(width(self.scan.disk), |log| reconciler.write_pieces(log))
            .await?;
        logs.iter_mut().for_each(|log| log.state.suspect |= log.trust != Trust::Sure);
        Ok(logs.into_iter().map(|log| (log.state, log.last_block)).collect())
    }

    /// Checks the files against the logs, then removes what the logs no longer hold.
    async fn reconcile(&self, logs: &mut [SavedLog]) -> Result<(), RecoveryError> {
        let live: BTreeSet<String> =
            logs.iter().map(|(state, _)| state.identity.to_string()).collect();
        let (reconciler, mut deleted) = (self.reconciler(), Vec::new());
        for (_, name, path) in self.scan.partition_directories().await? {
            if live.contains(&name) {
                continue;
            }
            self.scan.layout.placement.vacate(&name);
            if self.scan.knows(&name) {
                deleted.push(path);
            } else if let Ok(files) = self.scan.disk.list(&path).await {
                // Left where it is, it would keep a partition of its name from ever being flushed.
                if files.is_empty() {
                    deleted.push(path);
                } else if reconciler.keeps_surplus {
                    reconciler.set_aside(&path).await?;
                } else {
                    return Err(RecoveryError::UnknownDirectory(path));
                }
            }
        }
        let states = stream::iter(logs).map(|(state, _)| Ok(state));
        states
            .try_for_each_concurrent(width(self.scan.disk), |state| reconciler.reconcile(state))
            .await?;
        for directory in deleted {
            self.scan.disk.remove(&directory).await?;
        }
        Ok(sync_roots(self.scan.disk, &self.scan.layout).await?)
    }
}

async fn sync_roots(disk: &dyn Disk, layout: &Layout) -> io::Result<()> {
    for root in &layout.roots {
        disk.sync_dir(root).await?;
    }
    Ok(())
}

/// As [`read_frames`], and syncs the files: their entries must be durable before they reach the
/// segments.
async fn read_journal(
    disk: &dyn Disk,
    (files, synced): (Vec<(PathBuf, u64)>, PathBuf),
    run: u64,
    from: Lsn,
) -> Result<JournalFrames, RecoveryError> {
    // Opening a file for writing waits for a killed process's last writes, so no read comes first.
    let opened = || stream::iter(&files).then(|(path, _)| disk.open(path, Mode::Write));
    opened().try_for_each(async |_| Ok(())).await?;
    let syncs = opened().try_for_each_concurrent(width(disk), |file| file.sync()).err_into();
    Ok(try_join(syncs, read_frames(disk, (&files, &synced), run, from, width(disk))).await?.1)
}

fn report(replayed: &Replayed) {
    replayed.faults.iter().for_each(|fault| tracing::error!("{fault}"));
    if !replayed.has_lost_entries {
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

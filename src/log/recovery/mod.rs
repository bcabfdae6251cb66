//! Brings the data directories to a clean state before any shard starts, so that the number of
//! shards may differ from the last run's.
//!
//! It ends by writing each volume's *base* checkpoint, which holds its logs and names a new run.
//! That one rename makes the volume's older checkpoints and journal frames void. Until then recovery
//! changes nothing that it could not do again, so it may itself be interrupted. If a disk fails
//! meanwhile, it begins again without that one.

mod dry_run;
mod leftovers;
mod reconcile;
mod replay;
mod replayed_log;
mod reread;
mod scan;
mod settle;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::{join_all, try_join};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

pub use self::dry_run::{DryRun, dry_run};
use self::reconcile::Reconciler;
use self::replay::Replayed;
use self::replayed_log::Trust;
pub use self::replayed_log::{Piece, ReplayedLog};
use self::scan::{Blamed, JournalFile, LastJournal, Scan, blame, width};
use super::checkpoint::write_checkpoint;
use super::disk::{Disk, Mode, ensure_dir};
use super::format::{BaseHeader, RecoveryError, encode_base};
use super::journal::reader::{JournalFrames, read_frames};
use super::journal::{Contents, Slot};
use super::partition::{Identity, SavedLog};
use super::volume::layout::future_directory;
use super::volume::{Destination, Disks, Layout, ShardLayout};
use crate::ids::PartitionId;

const CONCURRENT_JOURNALS: usize = 2;
/// Journals beyond this are read twice rather than kept in memory until their turn.
const KEPT_BYTES_MAX: usize = 1 << 30;

/// What one shard starts from.
pub struct Recovered {
    /// For each volume, also the journal's files.
    pub(in crate::log) volumes: Vec<(ShardLayout, Vec<Slot>)>,
    pub(in crate::log) has_lost_entries: bool,
    pub(in crate::log) logs: Vec<SavedLog>,
}

impl Recovered {
    /// The partitions that may have lost records which had counted as stored.
    pub fn suspects(&self) -> impl Iterator<Item = PartitionId> {
        let logs = self.logs.iter().filter(|(state, _)| state.suspect && !self.has_lost_entries);
        let every = self.has_lost_entries.then_some(PartitionId::EVERY);
        logs.map(|(state, _)| state.identity.id()).chain(every)
    }

    pub fn partitions_in(&self, root: usize) -> impl Iterator<Item = PartitionId> {
        let placement = &self.volumes[0].0.layout.placement;
        let identities = self.logs.iter().map(|(state, _)| &state.identity);
        identities.filter(move |it| placement.root_of(it) == root).map(Identity::id)
    }
}

/// Recovers the logs on the `disks` that are online, for `shard_count` shards. `run` must be a
/// fresh random number.
pub async fn recover(
    disk: &dyn Disk,
    disks: &Arc<Disks>,
    shard_count: usize,
    mut run: u64,
    boot_id: &str,
    now_ms: i64,
) -> Result<Vec<Recovered>, RecoveryError> {
    loop {
        let attempt = async {
            let scan = Scan::begin(disk, Layout::new(disks.clone())).await?;
            Recovery { scan, run, shard_count, boot_id }.run(now_ms).await
        };
        let (root, error) = match attempt.await {
            Ok(shards) => return Ok(shards),
            Err(blamed) => blamed,
        };
        if !error.is_of_one_disk() {
            return Err(error);
        }
        disks.fail(root, &error.to_string());
        if !disks.can_serve() {
            return Err(error);
        }
        run = run.wrapping_add(disks.roots().len() as u64);
    }
}

/// The half of recovery that writes.
struct Recovery<'a> {
    scan: Scan<'a>,
    /// That of the first volume. The others count on from it.
    run: u64,
    shard_count: usize,
    boot_id: &'a str,
}

impl Recovery<'_> {
    async fn run(mut self, now_ms: i64) -> Result<Vec<Recovered>, Blamed> {
        // First, so that a directory of a later format is left as it is.
        let journals = self.scan.journals(Some(self.boot_id)).await?;
        self.on_each_volume(self.no_items::<()>(), async |layout, _| self.prepare(layout).await)
            .await?;
        let logs = self.replay(&journals, now_ms).await?;
        drop(journals);
        self.resume_moves(&logs);
        let mut unowned = self.find_unowned().await?;
        let logs = self.on_each_volume(logs, async |_, logs| self.reconcile(logs).await).await?;
        self.keep_copies_of_damaged(&logs, &mut unowned);
        self.on_each_volume(unowned, async |it, unowned| self.remove(it, unowned).await).await?;
        self.pass_logs_on(&logs).await?;
        let write = async |layout: &Layout, logs: Vec<SavedLog>| {
            self.write_base(layout, &logs).await.map(|()| logs)
        };
        let logs = self.on_each_volume(logs, write).await?;
        // Only now, since a journal may have had files on other volumes than its own.
        let shares =
            self.on_each_volume(logs, async |it, logs| self.finish(it, logs).await).await?;
        Ok(self.deal_out(shares))
    }

    fn reconciler(&self) -> Reconciler<'_> {
        let Scan { disk, ref layout, keeps_surplus, .. } = self.scan;
        Reconciler { disk, layout, run: self.run, keeps_surplus }
    }

    fn disks(&self) -> &Disks {
        &self.scan.layout.disks
    }

    fn volume_of(&self, identity: &Identity) -> usize {
        self.disks().volume_of(self.scan.layout.placement.root_of(identity))
    }

    /// How many files each volume may work on at once.
    fn width(&self) -> usize {
        width(self.scan.disk).div_ceil(self.disks().volume_count())
    }

    fn no_items<T>(&self) -> Vec<Vec<T>> {
        (0..self.disks().volume_count()).map(|_| Vec::new()).collect()
    }

    /// Gives each volume that is online its list of `items`. They work side by side, and all to
    /// their end, so that no write is left in flight on a disk that recovery will go on with.
    async fn on_each_volume<T, U: Default>(
        &self,
        items: Vec<Vec<T>>,
        work: impl AsyncFn(&Layout, Vec<T>) -> io::Result<U>,
    ) -> Result<Vec<U>, Blamed> {
        let each = async |(volume, items)| {
            let layout = self.scan.layout.of_volume(volume);
            if !self.scan.roots.contains(&layout.roots.start) {
                return Ok(U::default());
            }
            work(&layout, items).await.map_err(blame(layout.roots.start))
        };
        join_all(items.into_iter().enumerate().map(each)).await.into_iter().collect()
    }

    async fn prepare(&self, layout: &Layout) -> io::Result<()> {
        for directory in [layout.checkpoints()].into_iter().chain(layout.journal_directories()) {
            ensure_dir(self.scan.disk, &directory).await?;
        }
        if self.disks().roots().len() > 1 {
            // Makes a killed process's removals durable, since their names may now go to another root.
            sync_roots(self.scan.disk, layout).await?;
        }
        Ok(())
    }

    /// Returns the logs of each volume.
    async fn replay(
        &mut self,
        journals: &[LastJournal],
        now_ms: i64,
    ) -> Result<Vec<Vec<SavedLog>>, Blamed> {
        // A later journal may have the log that owns an earlier one's directory, so all are replayed
        // before any is written.
        let disk = self.scan.disk;
        let reads = stream::iter(journals).map(|journal| read_journal(disk, journal));
        let mut reads = reads.buffered(CONCURRENT_JOURNALS);
        let (mut kept, mut kept_bytes, mut dropped) = (Vec::new(), 0, Vec::new());
        for journal in journals {
            let frames = reads.next().await.expect("each journal has a read");
            let replayed = frames.and_then(|frames| self.scan.replay(journal, frames, now_ms));
            let replayed = replayed.map_err(blame(journal.id.0))?;
            self.scan.note(journal.id, &replayed);
            report(&replayed);
            let pieces = replayed.logs.values().flat_map(|log| &log.pieces);
            kept_bytes += pieces.map(|piece| piece.bytes.len()).sum::<usize>();
            if kept_bytes <= KEPT_BYTES_MAX {
                kept.push((journal.id, replayed));
            } else {
                dropped.push(journal);
            }
        }
        self.scan.settle().await?;
        let mut recovered = self.write_logs(kept).await?;
        for journal in dropped {
            let frames = read_journal(disk, journal).await;
            let replayed = frames.and_then(|frames| self.scan.replay(journal, frames, now_ms));
            let replayed = replayed.map_err(blame(journal.id.0))?;
            let written = self.write_logs(vec![(journal.id, replayed)]).await?;
            recovered.iter_mut().zip(written).for_each(|(all, more)| all.extend(more));
        }
        Ok(recovered)
    }

    /// Puts what was replayed into the segments of the logs that own their directories.
    async fn write_logs(
        &self,
        journals: Vec<((usize, usize), Replayed)>,
    ) -> Result<Vec<Vec<SavedLog>>, Blamed> {
        let (reconciler, mut logs) = (self.reconciler(), self.no_items());
        for (journal, replayed) in journals {
            let is_owner = |log: &ReplayedLog| self.scan.is_owner(journal, &log.state.identity);
            for log in replayed.logs.into_values().filter(is_owner) {
                logs[self.volume_of(&log.state.identity)].push(log);
            }
        }
        let write = async |_: &Layout, mut logs: Vec<ReplayedLog>| {
            let writes = stream::iter(&mut logs).map(Ok);
            writes
                .try_for_each_concurrent(self.width(), |log| reconciler.write_pieces(log))
                .await?;
            logs.iter_mut().for_each(|log| log.state.suspect |= log.trust != Trust::Sure);
            Ok(logs.into_iter().map(|log| (log.state, log.last_block)).collect())
        };
        self.on_each_volume(logs, write).await
    }

    /// Checks the files against the logs, and removes what the logs no longer hold.
    async fn reconcile(&self, mut logs: Vec<SavedLog>) -> io::Result<Vec<SavedLog>> {
        let (reconciler, states) = (self.reconciler(), logs.iter_mut().map(|(it, _)| Ok(it)));
        let check = |state| reconciler.reconcile(state);
        stream::iter(states).try_for_each_concurrent(self.width(), check).await?;
        Ok(logs)
    }

    /// The partition directories of each volume that belong to no log.
    async fn find_unowned(&self) -> Result<Vec<Vec<Unowned>>, Blamed> {
        let (disk, mut unowned) = (self.scan.disk, self.no_items());
        for (name, roots) in &self.scan.found {
            let claims = self.scan.claims(name);
            let home = claims.first().map(|it| self.scan.layout.placement.root_of(&it.identity));
            for &root in roots.iter().filter(|&&root| Some(root) != home) {
                let path = self.disks().path(root).join(name);
                let mut losers = claims.iter().filter(|it| it.journal.0 == root).peekable();
                let extension = if losers.peek().is_some() {
                    losers.any(|loser| !claims[0].replaces(loser)).then_some("aside")
                } else if self.scan.has_deleted(name) {
                    // The entries that are lost may have adopted it.
                    self.scan.keeps_surplus.then_some("damaged")
                } else {
                    // Left where it is, it would keep a partition of its name from being flushed.
                    match disk.list(&path).await {
                        Err(_) => continue,
                        Ok(files) if files.is_empty() => None,
                        Ok(_) if self.scan.keeps_surplus => Some("damaged"),
                        Ok(_) => return Err((root, RecoveryError::UnknownDirectory(path))),
                    }
                };
                unowned[self.disks().volume_of(root)].push((path, extension));
            }
        }
        Ok(unowned)
    }

    /// Has the moves between disks begin again, whose copies are about to be removed.
    fn resume_moves(&self, logs: &[Vec<SavedLog>]) {
        let roots: BTreeSet<_> = self.scan.futures.values().copied().collect();
        for (root, (state, _)) in
            roots.iter().flat_map(|&it| logs.iter().flatten().map(move |log| (it, log)))
        {
            if self
                .scan
                .futures
                .contains_key(&future_directory(self.disks().path(root), &state.identity))
            {
                let destination = Destination { root, ..Destination::default() };
                self.scan.layout.placement.destinations.set(state.identity.id(), destination);
            }
        }
    }

    /// A log whose files have turned out to be damaged does not replace its copy on another disk.
    fn keep_copies_of_damaged(&self, logs: &[Vec<SavedLog>], unowned: &mut [Vec<Unowned>]) {
        for (state, _) in logs.iter().flatten().filter(|(it, _)| it.is_damaged_from(it.start)) {
            let name = state.identity.to_string();
            for loser in &self.scan.claims(&name)[1..] {
                let copy = self.disks().path(loser.journal.0).join(&name);
                let found = unowned.iter_mut().flatten().filter(|(path, _)| *path == copy);
                found.for_each(|(_, extension)| _ = extension.get_or_insert("aside"));
            }
        }
    }

    async fn remove(&self, layout: &Layout, unowned: Vec<Unowned>) -> io::Result<()> {
        for (path, extension) in unowned {
            match extension {
                Some(extension) => self.reconciler().set_aside(&path, extension).await?,
                None => self.scan.disk.remove(&path).await?,
            }
        }
        sync_roots(self.scan.disk, layout).await
    }

    /// A log that changes its volume must be in the new one's base before it leaves the old one's.
    /// So the volumes that gain a log first write a base that also has those that they lose.
    async fn pass_logs_on(&self, logs: &[Vec<SavedLog>]) -> Result<(), Blamed> {
        let source = |(state, _): &SavedLog| {
            self.disks().volume_of(self.scan.claims(&state.identity.to_string())[0].journal.0)
        };
        let mut unions = self.no_items();
        for (volume, own) in logs.iter().enumerate() {
            if own.iter().any(|log| source(log) != volume) {
                let others = logs.iter().enumerate().filter(|&(other, _)| other != volume);
                let lost = others.flat_map(|(_, logs)| logs).filter(|log| source(log) == volume);
                unions[volume] = own.iter().chain(lost).cloned().collect();
            }
        }
        let write = async |layout: &Layout, logs: Vec<SavedLog>| {
            if !logs.is_empty() {
                self.write_base(layout, &logs).await?;
            }
            Ok(())
        };
        self.on_each_volume(unions, write).await.map(drop)
    }

    fn header(&self, layout: &Layout) -> BaseHeader {
        BaseHeader {
            run: self.run.wrapping_add(layout.roots.start as u64),
            shard_count: self.shard_count,
            boot_id: self.boot_id.to_owned(),
            has_lost_entries: self.scan.has_lost_entries,
        }
    }

    async fn write_base(&self, layout: &Layout, logs: &[SavedLog]) -> io::Result<()> {
        let body = encode_base(&self.header(layout), logs);
        write_checkpoint(self.scan.disk, &layout.base_checkpoint(), &body).await?;
        self.scan.disk.sync_dir(&layout.checkpoints()).await
    }

    /// Clears away what the last run left. Returns each shard's logs and journal files.
    async fn finish(&self, layout: &Layout, logs: Vec<SavedLog>) -> io::Result<Vec<Share>> {
        let disk = self.scan.disk;
        for &root in self.scan.checkpoint_roots.iter().filter(|&&it| it != layout.roots.start) {
            // It had journals of its own. Without its base, the other checkpoints mean nothing.
            if layout.roots.contains(&root) {
                let former = layout.of_root(root);
                disk.remove(&former.base_checkpoint()).await?;
                disk.sync_dir(&former.checkpoints()).await?;
                disk.remove(&former.checkpoints()).await?;
            }
        }
        // Until the base was written, these showed which adoptions were never confirmed.
        for (path, &root) in self.scan.futures.iter().filter(|it| layout.roots.contains(it.1)) {
            match self.scan.is_last_copy(path) {
                true => self.reconciler().set_aside(path, "aside").await?,
                false => disk.remove(path).await?,
            }
            disk.sync_dir(self.disks().path(root)).await?;
        }
        let mut slots = vec![Vec::new(); self.shard_count];
        let files = self.scan.journal_files.iter().filter(|it| layout.roots.contains(&it.root));
        for &JournalFile { shard, slot, ref path, len, .. } in files {
            if self.scan.damaged_files.contains(path) {
                self.reconciler().set_aside(path, "damaged").await?;
            } else if shard < self.shard_count && *path == layout.journal(shard).file(slot) {
                slots[shard]
                    .push(Slot { number: slot, contents: Contents::of_an_earlier_run(len) });
            } else {
                // If `log.dirs` has changed, the file may not be where its slot number now points.
                disk.remove(path).await?;
            }
        }
        // The last run may have ended between making a journal file and syncing its name.
        for directory in layout.journal_directories() {
            disk.sync_dir(&directory).await?;
        }
        let mut shards: Vec<Vec<SavedLog>> = vec![Vec::new(); self.shard_count];
        for log in logs {
            shards[log.0.identity.lane().shard(self.shard_count)].push(log);
        }
        leftovers::clear_checkpoints(disk, layout, &self.header(layout), &shards).await?;
        Ok(shards.into_iter().zip(slots).collect())
    }

    fn deal_out(&self, mut volumes: Vec<Vec<Share>>) -> Vec<Recovered> {
        let (shard_count, has_lost_entries) = (self.shard_count, self.scan.has_lost_entries);
        let shard = |index| {
            let mut shard = Recovered { volumes: Vec::new(), has_lost_entries, logs: Vec::new() };
            for (volume, shares) in volumes.iter_mut().enumerate() {
                let (logs, slots): Share =
                    shares.get_mut(index).map(std::mem::take).unwrap_or_default();
                let layout = self.scan.layout.of_volume(volume);
                // Claimed here, because a shard that starts before this one could give a name up.
                logs.iter().for_each(|(it, _)| _ = layout.placement.claim(&it.identity, index));
                let run = self.header(&layout).run;
                shard.volumes.push((ShardLayout { index, run, shard_count, layout }, slots));
                shard.logs.extend(logs);
            }
            shard
        };
        (0..shard_count).map(shard).collect()
    }
}

/// A directory, and the extension with which it is to be kept, if it is.
type Unowned = (PathBuf, Option<&'static str>);

/// One shard's logs and journal files on one volume.
type Share = (Vec<SavedLog>, Vec<Slot>);

async fn sync_roots(disk: &dyn Disk, layout: &Layout) -> io::Result<()> {
    for root in layout.root_paths() {
        disk.sync_dir(root).await?;
    }
    Ok(())
}

/// As [`read_frames`], and syncs the files: their entries must be durable before they reach the
/// segments.
async fn read_journal(
    disk: &dyn Disk,
    LastJournal { files, sync_marker, run, from, .. }: &LastJournal,
) -> Result<JournalFrames, RecoveryError> {
    // Opening a file for writing waits for a killed process's last writes, so no read comes first.
    let opened = || stream::iter(files).then(|(path, _)| disk.open(path, Mode::Write));
    opened().try_for_each(async |_| Ok(())).await?;
    let syncs = opened().try_for_each_concurrent(width(disk), |file| file.sync()).err_into();
    Ok(try_join(syncs, read_frames(disk, (files, sync_marker), *run, *from, width(disk))).await?.1)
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

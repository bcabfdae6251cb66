//! Makes the segments stand for a prefix of the journal, so that its files can be reused.
//!
//! The order is what keeps it safe: note every log's state at one ticket, sync the journal to
//! there, flush, sync the segments, sync their directories, replace the checkpoint file, and only
//! then retire journal files.

use std::io;
use std::path::Path;
use std::task::Poll;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::disk::{BLOCK_BYTES, Disk, Mode, is_out_of_descriptors, is_out_of_space, write_padded};
use super::entry::Ticket;
use super::format::{Body, encode_checkpoint};
use super::frame::{self, CHECKPOINT_MAGIC, Envelope};
use super::layout::{index_path, segment_path};
use super::schedule::Occasion;
use super::segment::SegmentId;
use super::state::LogState;
use super::storage::Storage;
use super::store::LogKey;

/// After a restart, a reader scans at most this much of a segment for want of an index.
const UNINDEXED_BYTES_MAX: u64 = 4 << 20;

/// Of the checkpoint that recovery ends with.
#[derive(Debug)]
pub(super) struct BaseHeader {
    pub run: u64,
    pub shard_count: usize,
    /// While the machine stays up, a write that completed is not lost, synced or not.
    pub boot_id: String,
    /// Journal entries were lost, and the controller has yet to hear of it.
    pub has_lost_track: bool,
}

/// Of a shard's checkpoint.
#[derive(Debug)]
pub(super) struct CheckpointHeader {
    pub run: u64,
    pub replay_from: Ticket,
    /// The controller has yet to hear that journal entries were lost.
    pub has_lost_track: bool,
}

/// A log with the bytes of its last, partial block: a later flush rewrites that block when the
/// journal no longer holds it.
pub(super) type SavedLog = (LogState, Vec<u8>);

/// Replaces the file at `path` in one step. It holds `body` twice, since every log rests on it.
pub(super) async fn write_checkpoint(disk: &dyn Disk, path: &Path, body: &Body) -> io::Result<()> {
    let draft = path.with_extension("new");
    let file = disk.open(&draft, Mode::Write).await?;
    let len = (size_of::<Envelope>() + body.bytes.len()).next_multiple_of(BLOCK_BYTES);
    let mut fill = |buffer: &mut [u8]| {
        frame::seal(buffer, (CHECKPOINT_MAGIC, body.version), [&body.bytes[..]].into_iter())
    };
    file.clone().write(0, len, &mut fill).await?;
    file.clone().write(len as u64, len, &mut fill).await?;
    file.clone().set_len(2 * len as u64).await?;
    // Whatever its cause, a failed sync must not pass for something to try again.
    file.sync().await.map_err(io::Error::other)?;
    disk.rename(&draft, path).await
}

impl Storage {
    pub(super) async fn checkpoint_until_stopped(&self) -> io::Result<()> {
        loop {
            let occasion = std::future::poll_fn(|cx| {
                self.schedule.borrow_mut().work.register(cx.waker());
                self.occasion().map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            // One that is demanded must not put off what a quiet shard does besides.
            if occasion != Occasion::Demanded {
                self.schedule.borrow_mut().last = self.store().now;
            }
            if occasion == Occasion::Stop {
                self.prepare_to_stop();
                self.checkpoint().await?;
                self.release_all_allocations().await;
                return Ok(());
            }
            if occasion != Occasion::Quiet || self.store().journal.bytes_since_checkpoint > 0 {
                self.checkpoint().await?;
            } else {
                self.store().release_quiet_logs();
            }
            if occasion == Occasion::Quiet {
                self.remove_spare_journal_files().await?;
            }
        }
    }

    fn occasion(&self) -> Option<Occasion> {
        let store = self.store();
        let (bytes, logs) = (store.journal.bytes_since_checkpoint, store.flush.waiting_logs());
        self.schedule.borrow().occasion(store.now, bytes, logs, store.has_room())
    }

    /// The last checkpoint syncs everything, so a reboot leaves no log in doubt.
    fn prepare_to_stop(&self) {
        let mut store = self.store();
        store.seal_all();
        store.logs_mut().for_each(|(_, log)| log.state.relaxed = false);
    }

    async fn checkpoint(&self) -> io::Result<()> {
        self.save_indexes().await?;
        let (body, ticket, keys) = self.snapshot();
        self.until(|store| store.journal.synced >= ticket).await;

        let width = (keys.len() / 16).clamp(2, 32);
        let keys = || stream::iter(keys.iter().copied());
        keys().for_each_concurrent(width, |key| self.flush_below(key, ticket)).await;
        keys().map(Ok).try_for_each_concurrent(width, |key| self.sync_log(key)).await?;
        if self.root_changed.take() {
            for root in &self.layout.roots {
                self.patiently(|disk| disk.sync_dir(root)).await?;
            }
        }

        // A log deleted since the snapshot dropped its tail unflushed. Only the entry that deletes
        // it keeps recovery from missing those bytes.
        let latest = self.store().journal.want_sync();
        self.until(|store| store.journal.synced >= latest).await;

        let path = self.layout.shard_checkpoint(self.shard);
        let body = std::rc::Rc::new(body);
        self.with_room(|_| {
            let (disk, path, body) = (self.disk.clone(), path.clone(), body.clone());
            Box::pin(async move { write_checkpoint(&*disk, &path, &body).await })
        })
        .await?;
        self.patiently(|disk| disk.sync_dir(&self.layout.checkpoints())).await?;
        self.files.borrow_mut().retire_below(ticket);
        self.schedule.borrow_mut().reached = ticket;
        self.store().progress.raise();
        Ok(())
    }

    /// The checkpoint's body, the ticket that it stands for, and the logs with files to sync.
    fn snapshot(&self) -> (Body, Ticket, Vec<LogKey>) {
        let mut store = self.store();
        store.seal_all();
        let ticket = store.journal.want_sync();
        (store.journal.replay_from, store.journal.bytes_since_checkpoint) = (ticket, 0);
        store.release_quiet_logs();
        let logs: Vec<_> = store.logs().map(|(_, log)| (&log.state, log.last_block())).collect();
        let has_lost_track = store.has_lost_track;
        let header = CheckpointHeader { run: self.run, replay_from: ticket, has_lost_track };
        let body = encode_checkpoint(&header, &logs);
        self.schedule.borrow_mut().state_bytes = body.bytes.len() as u64;

        let mut dirty: Vec<_> = store
            .all_logs()
            .filter(|(_, log)| log.needs_checkpoint())
            .map(|(key, log)| (log.oldest_unflushed(), key))
            .collect();
        dirty.sort_unstable();
        (body, ticket, dirty.into_iter().map(|(_, key)| key).collect())
    }

    async fn sync_log(&self, key: LogKey) -> io::Result<()> {
        let (directory, segments, open, directory_changed) = {
            let mut store = self.store();
            let Some(log) = store.get_mut(key) else { return Ok(()) };
            let directory = self.layout.directory(log);
            let flushing = &mut log.flushing;
            let changed = std::mem::take(&mut flushing.directory_changed);
            let segments = std::mem::take(&mut flushing.unsynced);
            let open = flushing.open.clone().filter(|(base, _)| segments.contains(base));
            (directory, segments, open, changed)
        };
        let synced = open.as_ref().map(|&(base, _)| base);
        if let Some((_, file)) = open {
            file.sync().await?;
        }
        for base in segments.into_iter().filter(|&base| Some(base) != synced) {
            let path = segment_path(&directory, base);
            match self.patiently(|disk| disk.open(&path, Mode::Read)).await {
                // Files are removed only once the journal has synced the reason.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => opened?.sync().await?,
            }
        }
        if !directory_changed {
            return Ok(());
        }
        match self.patiently(|disk| disk.sync_dir(&directory)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.is_gone(key) => Ok(()),
            synced => synced,
        }
    }

    fn is_gone(&self, key: LogKey) -> bool {
        self.store().get(key).is_none_or(|log| log.is_deleted)
    }

    /// Writes the indexes that have fallen behind, and frees those that nobody reads.
    async fn save_indexes(&self) -> io::Result<()> {
        let mut behind = Vec::new();
        for (key, log) in self.store().logs_mut().filter(|(_, log)| log.flushing.owns_directory) {
            let active = log.state.active().base;
            let was_read = std::mem::take(&mut log.was_read_cold);
            for segment in &mut log.state.segments {
                let unsaved =
                    segment.bytes - segment.index.saved.map_or(0, |saved| saved.covers_bytes);
                let is_closed = segment.base != active;
                if unsaved > if is_closed { 0 } else { UNINDEXED_BYTES_MAX } {
                    behind.push((key, segment.id()));
                } else if is_closed && !was_read {
                    segment.index.unload();
                }
            }
        }
        let saves = stream::iter(behind).map(Ok);
        saves
            .try_for_each_concurrent(8, |(key, id)| async move {
                match self.save_index(key, id).await {
                    Err(error) if is_out_of_space(&error) => Ok(()),
                    Err(error) if is_out_of_descriptors(&error) || self.is_gone(key) => Ok(()),
                    saved => saved,
                }
            })
            .await
    }

    /// Not synced: the checkpoint holds the file's checksum, and a lost index is rebuilt.
    async fn save_index(&self, key: LogKey, id: SegmentId) -> io::Result<()> {
        let Ok(view) = self.view(key) else { return Ok(()) };
        if view.load_index(id).await.is_err() {
            return Ok(());
        }
        let Ok((contents, covers_bytes)) = view.segment(id, |s| (s.index.to_file(), s.bytes))
        else {
            return Ok(());
        };
        let file = self.disk.open(&index_path(&view.directory, id.base), Mode::Write).await?;
        write_padded(&file, 0, [&contents[..]].into_iter()).await?;
        // A log that was cut meanwhile keeps its older claim, which the checksum then judges.
        let _ = view.segment(id, |segment| segment.index.mark_saved(&contents, covers_bytes));
        Ok(())
    }
}

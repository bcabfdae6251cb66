//! Carries out one flush step in a log's directory.

use std::cell::RefMut;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;

use crate::ids::Offset;
use crate::log::disk::{
    BLOCK_BYTES, File, block_start, gather, is_out_of_descriptors, is_out_of_space, rename_if_there,
};
use crate::log::partition::{FileWork, FlushStep, LogFiles, LogKey, Lsn, Run};
use crate::log::store::{SharedStore, Store};
use crate::log::volume::Volume;
use crate::log::volume::layout::{
    aside_directory, draft_path, index_path, retired_path, root_above, segment_path,
};

/// An allocation takes at most this fraction of the room, so that the last of a disk goes to
/// records.
const ALLOCATION_ROOM_DIVISOR: u64 = 64;

pub enum Outcome {
    Done,
    /// The directory is still an older topic's, or there is no file descriptor to be had.
    TryLater,
}

/// The flusher tries a step again if it fails for lack of room. A failed sync must never be tried
/// again, whatever its cause, so its error is wrapped in `io::Error::other`.
pub struct FileWriter<'a> {
    store: &'a SharedStore,
    volume: &'a Volume,
    key: LogKey,
    directory: PathBuf,
}

impl<'a> FileWriter<'a> {
    pub fn new(store: &'a SharedStore, volume: &'a Volume, key: LogKey) -> Self {
        Self { store, volume, key, directory: volume.layout().directory(&store.get()[key]) }
    }

    fn files(&self) -> RefMut<'_, LogFiles> {
        RefMut::map(self.store.get(), |store| &mut store[self.key].files)
    }

    pub async fn run(&self, step: &FlushStep) -> io::Result<Outcome> {
        match step {
            FlushStep::Write { last_block, runs, must_sync } => {
                self.write(last_block, runs, *must_sync).await
            }
            FlushStep::Files(work) => self.change_files(work).await,
        }
    }

    async fn write(
        &self,
        last_block: &Bytes,
        runs: &[Run],
        must_sync: bool,
    ) -> io::Result<Outcome> {
        let Run { segment, position, .. } = runs[0];
        self.store.get().choose_write_mode(self.key);
        let Some(file) = self.open(segment).await? else { return Ok(Outcome::TryLater) };
        let len: u64 = runs.iter().map(|run| run.bytes.len() as u64).sum();
        if let Some(end) = self.plan_allocation(segment, position..position + len) {
            match file.clone().allocate(block_start(position)..end).await {
                // The write works without it.
                Err(error) if is_out_of_space(&error) || error.kind() == ErrorKind::Unsupported => {
                }
                allocated => allocated?,
            }
        }
        let parts = [last_block].into_iter().chain(runs.iter().map(|run| &run.bytes));
        file.clone().write_parts(block_start(position), parts.cloned().collect()).await?;
        self.note_written(segment, file.clone(), position == 0);
        if !must_sync {
            return Ok(Outcome::Done);
        }
        file.sync().await.map_err(io::Error::other)?;
        self.sync_name(segment).await
    }

    /// Where the segment's file should end, if it is to grow before `bytes` are written.
    fn plan_allocation(&self, segment: Offset, bytes: Range<u64>) -> Option<u64> {
        let (log, space) = (&mut self.store.get()[self.key], &self.volume.space);
        let room = space.room_in(log.root()) / ALLOCATION_ROOM_DIVISOR;
        let (segment_bytes, now) = (log.settings().segment_bytes, self.volume.clock.now());
        let ahead = log.files.plan_allocation(segment, bytes, room, segment_bytes, now)?;
        space.spend(log.root(), (ahead.end - ahead.start) as usize);
        Some(ahead.end)
    }

    /// Makes sure that a power loss keeps the segment's file.
    async fn sync_name(&self, segment: Offset) -> io::Result<Outcome> {
        if self.files().synced_name != Some(segment) {
            for path in [&self.directory, root_above(&self.directory)] {
                match self.volume.disk.sync_dir(path).await {
                    Err(error) if is_out_of_descriptors(&error) => return Ok(Outcome::TryLater),
                    synced => synced.map_err(io::Error::other)?,
                }
            }
            self.files().synced_name = Some(segment);
        }
        Ok(Outcome::Done)
    }

    async fn change_files(&self, work: &FileWork) -> io::Result<Outcome> {
        let (disk, directory) = (&*self.volume.disk, &self.directory);
        let owns_directory = self.files().owns_directory;
        match *work {
            FileWork::Trim { segment, bytes } => return self.trim(segment, bytes).await,
            FileWork::Truncate { segment, bytes, ref last_block } => {
                // A socket may yet have to send dead records from the page cache, where the cut
                // would zero them. A direct write takes their folio out of the file.
                self.files().set_cached(false);
                let Some(file) = self.open(segment).await? else { return Ok(Outcome::TryLater) };
                let mut fill = |block: &mut [u8]| gather(block, [&last_block[..]].into_iter());
                match file.write(block_start(bytes), BLOCK_BYTES, &mut fill).await {
                    // The file had no such block, and so no records there.
                    Err(error) if is_out_of_space(&error) => {}
                    written => written?,
                }
                return self.trim(segment, bytes).await;
            }
            FileWork::TrimAllocation => {
                let Some((segment, len)) = self.files().allocated() else {
                    return Ok(Outcome::Done);
                };
                let Some(file) = self.open(segment).await? else { return Ok(Outcome::TryLater) };
                // Recovery takes either length, so this needs no sync.
                file.set_len(len).await?;
                self.files().note_trimmed(segment);
            }
            // Whatever is there is another topic's.
            _ if !owns_directory => {}
            FileWork::RemoveLog => {
                disk.remove(directory).await?;
                self.volume.note_root_change();
                // The name's next log may go to another root, and a power cut must not leave both.
                if self.volume.layout().disks.roots().len() > 1 {
                    self.volume.sync_dir(root_above(directory)).await.map_err(io::Error::other)?;
                }
            }
            FileWork::SetAside { deletion } => {
                self.set_aside(deletion).await.map_err(io::Error::other)?;
            }
            FileWork::RemoveSegment(base) => {
                disk.remove(&segment_path(directory, base)).await?;
                disk.remove(&index_path(directory, base)).await?;
                self.files().note_replaced(base);
            }
            FileWork::Retire(base) => {
                let (from, to) = (segment_path(directory, base), retired_path(directory, base));
                rename_if_there(disk, &from, &to).await?;
                disk.remove(&index_path(directory, base)).await?;
                self.files().note_replaced(base);
            }
            FileWork::RemoveRetired(base) => disk.remove(&retired_path(directory, base)).await?,
            FileWork::Swap(id) => {
                let (from, to) = (draft_path(directory, id), segment_path(directory, id.base));
                rename_if_there(disk, &from, &to).await?;
                self.files().note_replaced(id.base);
            }
        }
        Ok(Outcome::Done)
    }

    async fn trim(&self, segment: Offset, bytes: u64) -> io::Result<Outcome> {
        let Some(file) = self.open(segment).await? else { return Ok(Outcome::TryLater) };
        file.clone().set_len(bytes).await?;
        self.files().note_trimmed(segment);
        self.note_written(segment, file, true);
        Ok(Outcome::Done)
    }

    async fn set_aside(&self, deletion: Lsn) -> io::Result<()> {
        let (volume, directory) = (self.volume, &self.directory);
        let bases: Vec<_> =
            self.store.get()[self.key].state.segments.iter().map(|s| s.base).collect();
        for base in bases {
            volume.sync_file(&segment_path(directory, base)).await?;
        }
        volume.sync_dir(directory).await?;
        let aside = aside_directory(directory, (volume.shard.run, volume.shard.index), deletion);
        volume.with_room(|disk| disk.rename(directory, &aside)).await?;
        volume.sync_dir(root_above(directory)).await?;
        tracing::warn!(
            "{directory:?} is no longer served, and is kept as {aside:?}. `corelane dump --records` \
             reads it; remove it once it is not needed"
        );
        Ok(())
    }

    /// Opens a segment for writing. `None` stands for [`Outcome::TryLater`].
    async fn open(&self, base: Offset) -> io::Result<Option<Rc<dyn File>>> {
        if let Some(file) = self.files().open_segment(base) {
            return Ok(Some(file));
        }
        if !self.files().owns_directory {
            match self.volume.disk.create_dir(&self.directory).await {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
                created => created?,
            }
            self.files().owns_directory = true;
            self.volume.note_root_change();
        }
        let mode = self.files().write_mode();
        match self.volume.disk.open(&segment_path(&self.directory, base), mode).await {
            Err(error) if is_out_of_descriptors(&error) => {
                self.store.get().close_segments();
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    fn note_written(&self, base: Offset, file: Rc<dyn File>, may_be_new: bool) {
        let Store { logs, open_segments, .. } = &mut *self.store.get();
        logs[self.key].files.note_written(base, file, may_be_new);
        open_segments.note_open(self.key, logs);
    }
}

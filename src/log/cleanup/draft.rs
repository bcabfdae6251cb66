//! A compacted or repaired segment while it is written.

use std::io;
use std::rc::Rc;

use crate::ids::Offset;
use crate::log::disk::{
    BLOCK_BYTES, File, Mode, is_out_of_descriptors, is_out_of_space, write_padded,
};
use crate::log::read::{LogReader, ReadError};
use crate::log::segment::{Segment, SegmentId};
use crate::log::volume::layout::{draft_path, root_above};
use crate::wire::batch::BatchHeader;

const PACED_WRITE_BYTES: usize = 128 << 10;
const UNPACED_WRITE_BYTES: usize = 1 << 20;

/// The sole right to write drafts of a log's segments. It also keeps the log's directory in place.
pub struct RewriteLock<'a>(&'a LogReader<'a>);

impl<'a> RewriteLock<'a> {
    /// Brings the log's files up to date first. Fails with `Changed` if another has the lock.
    pub async fn take(reader: &'a LogReader<'a>) -> Result<Self, ReadError> {
        reader.store.flush_all(reader.key).await;
        match reader.log(|log| std::mem::replace(&mut log.cleaning.is_rewriting, true))? {
            true => Err(ReadError::Changed),
            false => Ok(Self(reader)),
        }
    }

    /// Has `write` fill and finish a draft of the segment at `base`. A failure removes the draft.
    pub async fn write_draft<T>(
        &self,
        base: Offset,
        write: impl AsyncFnOnce(Draft<'a>) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let reader = self.0;
        let id = SegmentId { base, revision: reader.log(|log| log.state.revisions + 1)? };
        let (disk, path) = (&reader.volume.disk, draft_path(&reader.directory, id));
        let written = async {
            let file = disk.open(&path, Mode::Write).await?;
            let segment = Segment { revision: id.revision, ..Segment::starting_at(base) };
            write(Draft { reader, file, segment, end: base, unwritten: Vec::new(), is_paced: true })
                .await
        };
        let written = written.await;
        if written.is_err() {
            disk.remove(&path).await?;
        }
        written
    }
}

impl Drop for RewriteLock<'_> {
    fn drop(&mut self) {
        let mut store = self.0.store.get();
        store[self.0.key].cleaning.is_rewriting = false;
        store.volumes[self.0.volume.index].flushes.wake_if_wanted();
        store.progress.raise();
    }
}

/// Its errors are those worth another try. A failure of the disk halts the storage instead.
pub struct Draft<'a> {
    reader: &'a LogReader<'a>,
    file: Rc<dyn File>,
    segment: Segment,
    end: Offset,
    /// The end of the segment, from a block boundary on.
    unwritten: Vec<u8>,
    /// Its writes are small, so that commits hardly wait behind one.
    pub is_paced: bool,
}

impl Draft<'_> {
    /// The offset after its last batch.
    pub fn end(&self) -> Offset {
        self.end
    }

    pub fn bytes(&self) -> u64 {
        self.segment.bytes
    }

    pub async fn push(&mut self, batch: &[u8]) -> io::Result<()> {
        let header = BatchHeader::peek(batch).expect("a batch starts with its header");
        self.segment.observe(header, std::mem::replace(&mut self.end, header.next_offset()), 0);
        self.unwritten.extend_from_slice(batch);
        if self.unwritten.len()
            >= if self.is_paced { PACED_WRITE_BYTES } else { UNPACED_WRITE_BYTES }
        {
            self.write(self.unwritten.len() / BLOCK_BYTES * BLOCK_BYTES).await?;
        }
        Ok(())
    }

    async fn write(&mut self, len: usize) -> io::Result<()> {
        let position = self.segment.bytes - self.unwritten.len() as u64;
        let write = write_padded(&self.file, position, [&self.unwritten[..len]].into_iter());
        self.reader.volume.halt_on_failure(write, is_out_of_space).await?;
        self.unwritten.drain(..len);
        Ok(())
    }

    /// Syncs the file, and its name.
    pub async fn finish(mut self) -> io::Result<Segment> {
        self.write(self.unwritten.len()).await?;
        self.reader
            .volume
            .halt_on_failure(self.file.clone().set_len(self.segment.bytes), is_out_of_space)
            .await?;
        self.reader.volume.halt_on_failure(self.file.clone().sync(), |_| false).await?;
        let Self { reader: LogReader { volume, directory, .. }, file, segment, .. } = self;
        drop(file);
        // No checkpoint may have synced the directory's own name yet.
        for path in [directory, root_above(directory)] {
            volume.halt_on_failure(volume.disk.sync_dir(path), was_not_opened).await?;
        }
        Ok(segment)
    }
}

/// A directory that could not be opened was not synced, so the sync may be tried again.
fn was_not_opened(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || is_out_of_descriptors(error)
}

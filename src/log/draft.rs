//! A compacted or repaired segment while it is written.

use std::io;
use std::path::Path;
use std::rc::Rc;

use super::disk::{BLOCK_BYTES, File, is_out_of_descriptors, is_out_of_space, write_padded};
use super::layout::root_above;
use super::segment::{Segment, SegmentId};
use super::storage::Storage;
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

const WRITE_BYTES: usize = 128 << 10;

/// Its errors are those worth another try. A failure of the disk halts the storage instead.
pub(super) struct Draft<'a> {
    storage: &'a Storage,
    file: Rc<dyn File>,
    segment: Segment,
    end: Offset,
    /// The end of the segment, from a block boundary on.
    unwritten: Vec<u8>,
}

impl<'a> Draft<'a> {
    pub fn new(storage: &'a Storage, file: Rc<dyn File>, id: SegmentId) -> Self {
        let SegmentId { base, revision } = id;
        let segment = Segment { revision, ..Segment::starting_at(base) };
        Self { storage, file, segment, end: base, unwritten: Vec::new() }
    }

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
        if self.unwritten.len() >= WRITE_BYTES {
            self.write(self.unwritten.len() / BLOCK_BYTES * BLOCK_BYTES).await?;
        }
        Ok(())
    }

    async fn write(&mut self, len: usize) -> io::Result<()> {
        let position = self.segment.bytes - self.unwritten.len() as u64;
        let write = write_padded(&self.file, position, [&self.unwritten[..len]].into_iter());
        self.storage.halt_on_failure(write, is_out_of_space).await?;
        self.unwritten.drain(..len);
        Ok(())
    }

    /// Syncs the file, and its name in `directory`.
    pub async fn finish(mut self, directory: &Path) -> io::Result<Segment> {
        self.write(self.unwritten.len()).await?;
        self.storage
            .halt_on_failure(self.file.clone().set_len(self.segment.bytes), is_out_of_space)
            .await?;
        self.storage.halt_on_failure(self.file.clone().sync(), |_| false).await?;
        let Self { storage, file, segment, .. } = self;
        drop(file);
        // No checkpoint may have synced the directory's own name yet.
        for path in [directory, root_above(directory)] {
            storage.halt_on_failure(storage.disk.sync_dir(path), was_not_opened).await?;
        }
        Ok(segment)
    }
}

/// Then no sync was tried.
fn was_not_opened(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || is_out_of_descriptors(error)
}

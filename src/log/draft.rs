//! A compacted or repaired segment while it is written.

use std::io;
use std::rc::Rc;

use super::disk::{BLOCK_BYTES, File, write_padded};
use super::segment::{Segment, SegmentId};
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

const WRITE_BYTES: usize = 256 << 10;

pub(super) struct Draft {
    file: Rc<dyn File>,
    segment: Segment,
    end: Offset,
    /// The end of the segment, from a block boundary on.
    unwritten: Vec<u8>,
}

impl Draft {
    pub fn new(file: Rc<dyn File>, SegmentId { base, revision }: SegmentId) -> Self {
        let segment = Segment { revision, ..Segment::starting_at(base) };
        Self { file, segment, end: base, unwritten: Vec::new() }
    }

    /// The offset after its last batch.
    pub fn end(&self) -> Offset {
        self.end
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
        write_padded(&self.file, position, [&self.unwritten[..len]].into_iter()).await?;
        self.unwritten.drain(..len);
        Ok(())
    }

    /// Syncs the file, but not its name.
    pub async fn finish(mut self) -> io::Result<Segment> {
        self.write(self.unwritten.len()).await?;
        self.file.clone().set_len(self.segment.bytes).await?;
        self.file.sync().await?;
        Ok(self.segment)
    }
}

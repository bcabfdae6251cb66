//! The newest batches of a log, in memory. Readers get them by reference.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes, BytesMut};

use super::Lsn;
use super::records::{Limit, Records};
use crate::ids::Offset;
use crate::log::disk::BLOCK_BYTES;

const CHUNK_BYTES_MAX: usize = 128 * 1024;
/// A chunk for fewer batches would waste too much at its end, unless it fits them exactly.
const ROUNDED_BATCHES_MIN: usize = 8;
/// From this size a chunk is aligned in memory as it will be on disk, so it is written without a
/// copy.
const ALIGNED_BYTES_MIN: usize = 64 * 1024;

/// The LSN of a run that has no entry yet. It is after that of every entry.
pub const UNJOURNALED: Lsn = Lsn::MAX - 1;

/// Adjacent batches of one segment.
#[derive(Clone, Debug)]
pub struct Run {
    pub offsets: Range<Offset>,
    pub segment: Offset,
    pub position: u64,
    /// The entry that stands for it.
    pub lsn: Lsn,
    pub bytes: Bytes,
}

impl Run {
    pub fn memory_bytes(&self) -> usize {
        self.bytes.len() + size_of::<Self>()
    }
}

#[derive(Debug, Default)]
pub struct Tail {
    runs: VecDeque<Run>,
    /// How many runs, from the front, are in their segment.
    flushed: usize,
    /// How many runs, from the back, have no journal entry yet.
    unjournaled: usize,
    /// The bytes of those runs and of the open batches.
    unjournaled_bytes: usize,
    /// Batches that are not in a run yet, and room for more.
    open: BytesMut,
    /// The bytes of the last, partial block that was flushed; the next flush starts with them.
    last_block: Vec<u8>,
    unflushed_bytes: usize,
}

impl Tail {
    pub fn with_last_block(last_block: Vec<u8>) -> Self {
        Self { last_block, ..Self::default() }
    }

    pub fn flushed_last_block(&self) -> &[u8] {
        &self.last_block
    }

    pub fn unflushed_bytes(&self) -> usize {
        self.unflushed_bytes
    }

    pub fn open_bytes(&self) -> usize {
        self.open.len()
    }

    pub fn unjournaled_bytes(&self) -> usize {
        self.unjournaled_bytes
    }

    pub fn has_room_for(&self, len: usize) -> bool {
        self.open.capacity() - self.open.len() >= len
    }

    /// Starts a new chunk, sized by the log's pace so that a quiet log wastes little. It is for
    /// the bytes from `position` in their segment.
    pub fn make_room_for(&mut self, len: usize, position: u64) {
        debug_assert!(self.open.is_empty());
        let batches = (self.unflushed_bytes / 2).min(CHUNK_BYTES_MAX).div_ceil(len).max(1);
        let mut bytes = batches * len;
        // The allocator keeps pages for each size in use. A full chunk must still hold a bypass.
        if batches >= ROUNDED_BATCHES_MIN && bytes < CHUNK_BYTES_MAX {
            bytes = 1 << bytes.ilog2();
        }
        if bytes < ALIGNED_BYTES_MIN {
            self.open = BytesMut::with_capacity(bytes);
            return;
        }
        self.open = BytesMut::with_capacity(bytes + BLOCK_BYTES);
        let skipped = (position as usize).wrapping_sub(self.open.as_ptr().addr()) % BLOCK_BYTES;
        self.open.resize(skipped, 0);
        self.open.advance(skipped);
    }

    /// Copies a batch in, which frees the receive buffer that it came in, and returns the copy.
    pub fn push(&mut self, batch: &[u8]) -> &mut [u8] {
        let start = self.open.len();
        self.open.extend_from_slice(batch);
        self.unjournaled_bytes += batch.len();
        &mut self.open[start..]
    }

    /// Turns the open batches into a run that ends at byte `end` of `segment`. Returns the memory
    /// that it holds.
    pub fn seal(&mut self, offsets: Range<Offset>, segment: Offset, end: u64) -> usize {
        let bytes = self.open.split().freeze();
        let position = end - bytes.len() as u64;
        let run = Run { offsets, segment, position, lsn: UNJOURNALED, bytes };
        let memory_bytes = run.memory_bytes();
        self.unflushed_bytes += memory_bytes;
        self.unjournaled += 1;
        self.runs.push_back(run);
        memory_bytes
    }

    pub fn first_unjournaled(&self) -> Option<&Run> {
        self.runs.get(self.runs.len() - self.unjournaled)
    }

    /// Entry `lsn` now stands for the first run that had none.
    pub fn mark_journaled(&mut self, lsn: Lsn) {
        let at = self.runs.len() - self.unjournaled;
        self.runs[at].lsn = lsn;
        self.unjournaled -= 1;
        self.unjournaled_bytes -= self.runs[at].bytes.len();
    }

    pub fn first(&self) -> Option<&Run> {
        self.runs.front()
    }

    /// The rest of the run that holds this byte of this segment.
    pub fn run_at(&self, segment: Offset, position: u64) -> Option<Bytes> {
        let after =
            self.runs.partition_point(|run| (run.segment, run.position) <= (segment, position));
        let run = self.runs.get(after.checked_sub(1)?).filter(|run| run.segment == segment)?;
        Some(run.bytes.slice((position - run.position) as usize..))
    }

    pub fn unflushed(&self) -> impl DoubleEndedIterator<Item = &Run> + Clone {
        self.runs.range(self.flushed..)
    }

    /// The partial block at the end of a segment of `segment_bytes`, which ends with the first
    /// `count` unflushed runs.
    pub fn block_ending(&self, count: usize, segment_bytes: u64) -> Vec<u8> {
        let mut block = vec![0; (segment_bytes % BLOCK_BYTES as u64) as usize];
        let runs = self.runs.range(self.flushed..self.flushed + count).map(|run| &run.bytes[..]);
        let mut missing = block.len();
        for part in runs.rev().chain([&self.last_block[..]]) {
            let len = missing.min(part.len());
            block[missing - len..missing].copy_from_slice(&part[part.len() - len..]);
            missing -= len;
            if missing == 0 {
                break;
            }
        }
        assert_eq!(missing, 0, "the tail always holds its segment's last block");
        block
    }

    /// Records that `count` more runs are in their segment; returns the memory that they hold.
    pub fn mark_flushed(&mut self, count: usize) -> usize {
        let last = &self.runs[self.flushed + count - 1];
        self.last_block = self.block_ending(count, last.position + last.bytes.len() as u64);
        let bytes: usize = self.unflushed().take(count).map(Run::memory_bytes).sum();
        self.flushed += count;
        self.unflushed_bytes -= bytes;
        bytes
    }

    /// Drops flushed runs that end by `end`; returns the memory that they held.
    pub fn evict(&mut self, end: Offset) -> usize {
        let mut freed = 0;
        while self.flushed > 0
            && let Some(run) = self.runs.pop_front_if(|run| run.offsets.end <= end)
        {
            freed += run.memory_bytes();
            self.flushed -= 1;
        }
        if self.runs.is_empty() && self.open.is_empty() {
            self.runs = VecDeque::new();
            self.open = BytesMut::new();
        }
        freed
    }

    /// `None` if `from` is older than the tail.
    pub fn read(&self, from: Offset, limit: Limit) -> Option<Records> {
        if from < self.first()?.offsets.start {
            return None;
        }
        let mut records = Records::default();
        for run in self.runs.range(self.runs.partition_point(|run| run.offsets.end <= from)..) {
            let wanted_whole = from <= run.offsets.start && run.offsets.end <= limit.end;
            if wanted_whole && records.len + run.bytes.len() <= limit.bytes {
                records.len += run.bytes.len();
                records.next = run.offsets.end;
                records.parts.push(run.bytes.clone());
            } else if !records.take(&run.bytes, from, limit) {
                break;
            }
        }
        Some(records)
    }
}

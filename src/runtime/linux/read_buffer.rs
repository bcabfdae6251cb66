//! The memory of one read. The kernel fills it, and the bytes are then sent from where they are.

use std::mem::MaybeUninit;

use bytes::{Buf, Bytes};

use crate::log::BLOCK_BYTES;

/// The most that one system call is asked for.
const STEP_BYTES_MAX: usize = 1 << 30;

/// Covers a range of a file with whole blocks, in aligned memory, as direct I/O needs.
#[derive(Default)]
pub struct ReadBuffer {
    memory: Vec<u8>,
    /// The place in the file of the next byte to read.
    position: u64,
    /// Where the wanted bytes start and end in `memory`.
    start: usize,
    end: usize,
    is_at_end_of_file: bool,
}

impl ReadBuffer {
    pub fn new(position: u64, len: usize) -> Self {
        let skipped = (position % BLOCK_BYTES as u64) as usize;
        let blocks = (skipped + len).next_multiple_of(BLOCK_BYTES);
        let mut memory = Vec::<u8>::with_capacity(blocks + BLOCK_BYTES);
        memory.resize(memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES, 0);
        let (position, start) = (position - skipped as u64, memory.len() + skipped);
        Self { memory, position, start, end: start + len, is_at_end_of_file: false }
    }

    /// The place to read next and the memory for it, unless the read is complete.
    pub fn next_step(&mut self) -> Option<(u64, &mut [MaybeUninit<u8>])> {
        let missing = self.end.saturating_sub(self.memory.len());
        let len = missing.next_multiple_of(BLOCK_BYTES).min(STEP_BYTES_MAX);
        (len > 0 && !self.is_at_end_of_file)
            .then(|| (self.position, &mut self.memory.spare_capacity_mut()[..len]))
    }

    /// # Safety
    ///
    /// The first `count` bytes of the last [step](Self::next_step) must have been written.
    pub unsafe fn note_filled(&mut self, count: usize) {
        // SAFETY: the caller vouches for those bytes, and a step lies within the capacity.
        unsafe { self.memory.set_len(self.memory.len() + count) };
        self.position += count as u64;
        // A read that stops between two blocks may only have been cut short.
        self.is_at_end_of_file = count == 0 || !count.is_multiple_of(BLOCK_BYTES);
    }

    pub fn into_bytes(mut self) -> Bytes {
        self.memory.truncate(self.end);
        let mut bytes = Bytes::from(self.memory);
        bytes.advance(self.start.min(bytes.len()));
        bytes
    }
}

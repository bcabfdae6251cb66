//! The memory of one read. The kernel fills it, and the bytes are then sent from where they are.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use bytes::{Buf, Bytes};
use rustix::pipe::{SpliceFlags, splice};

use super::pinned_pages::{Lease, PIPE_BYTES, READ_BYTES_MIN};
use crate::log::BLOCK_BYTES;

/// The most that one system call is asked for.
const STEP_BYTES_MAX: usize = 1 << 30;

/// Covers a range of a file with whole blocks, in aligned memory, as direct I/O needs.
#[derive(Default)]
pub struct ReadBuffer {
    /// They name addresses in `memory`, and so are dropped first.
    leases: Vec<Lease>,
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
        Self { memory, position, start, end: start + len, ..Self::default() }
    }

    /// The place and the length to splice next, and the pipe for them. What is left once this
    /// returns `None` is [read](Self::next_step).
    pub fn next_splice(&mut self) -> Option<(u64, usize, Lease)> {
        let (position, into) = self.next_step().filter(|(_, it)| it.len() >= READ_BYTES_MIN)?;
        Some((position, into.len().min(PIPE_BYTES), Lease::take()?))
    }

    /// Takes the `count` bytes that the last [splice](Self::next_splice) has put in its pipe.
    /// Returns whether it could.
    pub fn note_spliced(&mut self, mut lease: Lease, count: usize) -> bool {
        let into = &mut self.memory.spare_capacity_mut()[..count];
        // SAFETY: `memory` never grows past its capacity, what is filled is never written again,
        // and the lease is dropped before it.
        if count == 0 || unsafe { lease.copy_out(into) }.is_none() {
            return false;
        }
        self.leases.push(lease);
        // SAFETY: they have just been copied there.
        unsafe { self.note_filled(count) };
        true
    }

    /// Makes all the splices, and blocks meanwhile. The read that follows meets any error.
    pub fn splice_from(&mut self, file: &File) {
        while let Some((mut position, len, lease)) = self.next_splice() {
            // SAFETY: the lease keeps the descriptor open.
            let pipe = unsafe { BorrowedFd::borrow_raw(lease.writer()) };
            let count = splice(file, Some(&mut position), pipe, None, len, SpliceFlags::empty());
            if !count.is_ok_and(|count| self.note_spliced(lease, count)) {
                return;
            }
        }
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
        let start = self.start.min(self.memory.len());
        let mut bytes = Bytes::from_owner(self);
        bytes.advance(start);
        bytes
    }
}

impl AsRef<[u8]> for ReadBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

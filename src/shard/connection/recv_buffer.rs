//! Bytes read from a socket and not yet used.
//!
//! A connection borrows a large buffer from its shard only while it holds part of a message, so
//! idle connections cost no memory, and busy ones keep reading into the same warm cache lines.

use std::cell::RefCell;
use std::io;
use std::task::{Poll, ready};

use bytes::{Bytes, BytesMut};

/// Holds a batch of the default largest size, and what follows it.
pub(super) const BUFFER_BYTES: usize = 1280 << 10;
const POOLED_MAX: usize = 8;
const READ_BYTES: usize = 128 << 10;
/// Up to this many bytes are copied out, so that the buffer can go back to the pool.
pub(super) const SMALL_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct BufferPool(RefCell<Vec<BytesMut>>);

impl BufferPool {
    /// An empty buffer of at least `capacity`, all of whose bytes have been initialised.
    fn take(&self, capacity: usize) -> BytesMut {
        let mut pool = self.0.borrow_mut();
        // A request that another shard still holds keeps the start of its buffer in use. Such a
        // buffer stays in the pool even if its rest is too small, since it will soon be free.
        let fits = |it: &mut BytesMut| it.try_reclaim(BUFFER_BYTES) || it.capacity() >= capacity;
        if capacity <= BUFFER_BYTES
            && let Some(at) = pool.iter_mut().rposition(fits)
        {
            return pool.remove(at);
        }
        let mut buffer = BytesMut::zeroed(capacity.max(BUFFER_BYTES));
        buffer.clear();
        buffer
    }

    fn give(&self, mut buffer: BytesMut) {
        let mut pool = self.0.borrow_mut();
        if pool.len() == POOLED_MAX {
            pool.remove(0);
        }
        buffer.clear();
        pool.push(buffer);
    }
}

#[derive(Default)]
pub struct RecvBuffer {
    /// Its spare capacity is initialised: it came from the pool, or has none.
    buffer: BytesMut,
    is_pooled: bool,
    /// The size of the allocation that the buffer lies in.
    memory_bytes: usize,
    /// Reads ahead by at most [`SMALL_BYTES`], so that it holds little if it must wait for memory.
    pub limits_read_ahead: bool,
}

impl RecvBuffer {
    pub fn holding(bytes: &[u8]) -> Self {
        Self::with_room(bytes, bytes.len())
    }

    fn with_room(bytes: &[u8], capacity: usize) -> Self {
        let mut buffer = BytesMut::zeroed(capacity);
        buffer.clear();
        buffer.extend_from_slice(bytes);
        Self { buffer, memory_bytes: capacity, ..Self::default() }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer
    }

    pub fn take(&mut self, len: usize) -> Bytes {
        self.buffer.split_to(len).freeze()
    }

    fn replace(&mut self, pool: &BufferPool, with: Self) {
        let old =
            std::mem::replace(self, Self { limits_read_ahead: self.limits_read_ahead, ..with });
        if old.is_pooled {
            pool.give(old.buffer);
        }
    }

    /// Gives the buffer back to the pool, unless it holds more than a few bytes.
    pub fn release(&mut self, pool: &BufferPool) {
        let held = self.buffer.len();
        if held <= SMALL_BYTES && (self.memory_bytes > SMALL_BYTES || held == 0) {
            self.replace(pool, Self::holding(&self.buffer));
        }
    }

    /// Replaces a buffer from the pool with one that is just large enough for `wanted` bytes.
    pub fn shrink_to(&mut self, pool: &BufferPool, wanted: usize) {
        let capacity = wanted.max(self.buffer.len());
        if self.is_pooled && capacity < BUFFER_BYTES {
            self.replace(pool, Self::with_room(&self.buffer, capacity));
        }
    }

    /// Reads once, to get closer to holding `wanted` bytes. The end of the stream is an error.
    pub fn poll_fill(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Poll<io::Result<usize>>,
        pool: &BufferPool,
        wanted: usize,
    ) -> Poll<io::Result<()>> {
        let held = self.buffer.len();
        let missing = wanted.saturating_sub(held);
        // A read stops at the end of a large message, which leaves nothing over to be moved. The
        // buffer grows with the bytes that have come, and not with the length that was claimed.
        let len = if missing > SMALL_BYTES {
            missing.min(held.max(BUFFER_BYTES - held.min(BUFFER_BYTES)))
        } else if self.limits_read_ahead {
            missing.max(SMALL_BYTES.saturating_sub(held))
        } else {
            READ_BYTES
        };
        if held == 0 && self.is_pooled {
            let _ = self.buffer.try_reclaim(BUFFER_BYTES);
        }
        let needed = if held > SMALL_BYTES { missing } else { missing.max(SMALL_BYTES) };
        if self.buffer.capacity() - held < len.min(needed).min(READ_BYTES) {
            let mut buffer = pool.take(held + len);
            buffer.extend_from_slice(&self.buffer);
            let (is_pooled, memory_bytes) =
                (held + len <= BUFFER_BYTES, (held + len).max(BUFFER_BYTES));
            self.replace(pool, Self { buffer, is_pooled, memory_bytes, limits_read_ahead: false });
        }
        let end = (held + len).min(self.buffer.capacity());
        // SAFETY: `end` is within the capacity, and every buffer here was allocated zeroed.
        unsafe { self.buffer.set_len(end) };
        let read = read(&mut self.buffer[held..]);
        self.buffer.truncate(held + if let Poll::Ready(Ok(count)) = read { count } else { 0 });
        if read.is_pending() {
            self.release(pool);
        }
        Poll::Ready(if ready!(read)? == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        })
    }
}

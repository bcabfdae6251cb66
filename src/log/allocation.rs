//! Gives a busy segment its blocks ahead of its writes.
//!
//! A write that makes its file longer is handed to a kernel thread, and allocates as it goes. One
//! into blocks that the file has already is started by the shard itself.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::disk::{BLOCK_BYTES, File, block_start, is_out_of_space};
use super::partition::FileWork;
use super::storage::Storage;
use super::store::{LogKey, Store};
use crate::ids::Offset;

/// How many more writes like the present one an allocation is for. Fewer would not repay it.
const WRITES_AHEAD: Range<u64> = 4..32;
const AHEAD_BYTES_MAX: u64 = 16 << 20;
/// It takes at most this fraction of the room, so that the last of a disk goes to records.
const ROOM_DIVISOR: u64 = 64;
/// A log that has not been written for this long gives back what it has not filled.
const UNUSED_TIME_MAX: Duration = Duration::from_secs(30);

/// A segment whose file may go on past its records.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub segment: Offset,
    /// The end of the last block with records.
    pub filled: u64,
    end: u64,
    written_at: Instant,
}

impl Store {
    /// Notes a write of `bytes`, and returns where the file should end if it is to grow first.
    fn plan_allocation(&mut self, key: LogKey, segment: Offset, bytes: Range<u64>) -> Option<u64> {
        let (filled, written_at) = (bytes.end.next_multiple_of(BLOCK_BYTES as u64), self.now);
        let (root, len) = (self[key].root(), bytes.end - bytes.start);
        let room = self.space.room_in(root) / ROOM_DIVISOR;
        let log = &mut self[key];
        if let Some(known) = &mut log.flushing.allocation
            && known.segment == segment
        {
            (known.filled, known.written_at) = (filled, written_at);
            if filled <= known.end {
                return None;
            }
        }
        // No more than the segment holds already, so a log that is written once takes nothing.
        let wanted = (WRITES_AHEAD.end * len).min(bytes.start).min(AHEAD_BYTES_MAX).min(room);
        let ahead = block_start(wanted.min(log.settings.segment_bytes.saturating_sub(filled)));
        if ahead < WRITES_AHEAD.start * len {
            return None;
        }
        let end = filled + ahead;
        log.flushing.allocation = Some(Allocation { segment, filled, end, written_at });
        self.space.spend(root, ahead as usize);
        Some(end)
    }

    /// A full disk gets back all of them.
    pub(super) fn release_unused_allocations(&mut self) {
        self.release_allocations(if self.has_room() { UNUSED_TIME_MAX } else { Duration::ZERO });
    }

    /// Has the flusher cut the files of the logs that were not written for `unused`.
    fn release_allocations(&mut self, unused: Duration) {
        let is_stale = |allocation: Allocation| allocation.written_at + unused <= self.now;
        let stale = self.logs().filter(|(_, log)| {
            log.flushing.allocation.is_some_and(is_stale) && log.oldest_unflushed().is_none()
        });
        for key in stale.map(|(key, _)| key).collect::<Vec<_>>() {
            // It changes no record, and so waits for no entry.
            self[key].flushing.work.push_back((0, FileWork::Release));
            self.flush_soon(key);
        }
    }
}

impl Storage {
    /// Comes before each write of `bytes` to a segment.
    pub(super) async fn allocate_ahead(
        &self,
        key: LogKey,
        (segment, file): (Offset, &Rc<dyn File>),
        bytes: Range<u64>,
    ) -> io::Result<()> {
        let start = block_start(bytes.start);
        let Some(end) = self.store().plan_allocation(key, segment, bytes) else { return Ok(()) };
        match file.clone().allocate(start..end).await {
            // The write does without.
            Err(error) if is_out_of_space(&error) || error.kind() == ErrorKind::Unsupported => {
                Ok(())
            }
            allocated => allocated,
        }
    }

    /// For a shard that stops: its files are left no longer than their records.
    pub(super) async fn release_all_allocations(&self) {
        self.store().release_allocations(Duration::ZERO);
        let is_release = |(_, work): &(_, FileWork)| matches!(work, FileWork::Release);
        self.until(|store| !store.logs().any(|(_, log)| log.flushing.work.iter().any(is_release)))
            .await;
    }
}

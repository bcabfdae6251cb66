//! What is known of one log's directory and of the segment files that were written lately.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::ids::Offset;
use crate::log::disk::{BLOCK_BYTES, File, Mode, block_start};

/// How many more writes like the present one an allocation is for. Fewer would not repay it.
const WRITES_AHEAD: Range<u64> = 4..32;
const AHEAD_BYTES_MAX: u64 = 16 << 20;

#[derive(Default)]
pub struct LogFiles {
    /// False until it has made its directory. A deleted topic of the same name may still have that.
    pub owns_directory: bool,
    /// It is in the shard's list of logs that may keep a segment open.
    pub is_listed_open: bool,
    /// The segment that was written last, kept open while the log is busy.
    open: Option<(Offset, Rc<dyn File>)>,
    /// Its writes go through the page cache.
    is_cached: bool,
    /// The segments that were written since the last checkpoint.
    unsynced: Vec<Offset>,
    /// Those that the last checkpoint has taken, and may still be syncing.
    taken: Vec<Offset>,
    directory_changed: bool,
    /// The segment whose directory entry is known to be synced.
    pub synced_name: Option<Offset>,
    allocation: Option<Allocation>,
}

/// A segment whose file goes on past its records. A write that extends its file is handed to a
/// kernel thread, while the shard itself starts a write into blocks that the file already has.
#[derive(Clone, Copy)]
struct Allocation {
    segment: Offset,
    /// The end of the last block with records.
    filled: u64,
    end: u64,
    written_at: Instant,
}

/// What a checkpoint must sync of one log.
pub struct Unsynced {
    pub segments: Vec<Offset>,
    pub directory: bool,
}

impl LogFiles {
    pub fn open_segment(&self, base: Offset) -> Option<Rc<dyn File>> {
        self.open.as_ref().filter(|(open, _)| *open == base).map(|(_, file)| file.clone())
    }

    pub fn write_mode(&self) -> Mode {
        if self.is_cached { Mode::CachedWrite } else { Mode::Write }
    }

    pub fn set_cached(&mut self, is_cached: bool) {
        if std::mem::replace(&mut self.is_cached, is_cached) != is_cached {
            self.close();
        }
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    /// To be called after the write, so that a checkpoint that runs meanwhile cannot overlook it.
    pub fn note_written(&mut self, base: Offset, file: Rc<dyn File>, may_be_new: bool) {
        self.directory_changed |= may_be_new;
        if !self.unsynced.contains(&base) {
            self.unsynced.push(base);
        }
        self.open = Some((base, file));
    }

    /// The segment's name now stands for another file, or for none.
    pub fn note_replaced(&mut self, base: Offset) {
        self.open.take_if(|(open, _)| *open == base);
        self.synced_name.take_if(|synced| *synced == base);
        self.note_trimmed(base);
    }

    pub fn note_trimmed(&mut self, base: Offset) {
        self.allocation.take_if(|allocation| allocation.segment == base);
    }

    pub fn has_unsynced(&self) -> bool {
        !self.unsynced.is_empty()
    }

    /// The segments that are not known to be synced.
    pub fn maybe_unsynced(&self) -> BTreeSet<Offset> {
        self.unsynced.iter().chain(&self.taken).copied().collect()
    }

    pub fn take_unsynced(&mut self) -> Unsynced {
        let directory = std::mem::take(&mut self.directory_changed);
        self.taken.clone_from(&self.unsynced);
        Unsynced { segments: std::mem::take(&mut self.unsynced), directory }
    }

    /// Notes a coming write of `bytes`. Returns the range to allocate after the write's last block,
    /// if the file should grow first. That is at most `room` bytes, and ends by `segment_bytes`.
    pub fn plan_allocation(
        &mut self,
        segment: Offset,
        bytes: Range<u64>,
        room: u64,
        segment_bytes: u64,
        written_at: Instant,
    ) -> Option<Range<u64>> {
        let (filled, len) =
            (bytes.end.next_multiple_of(BLOCK_BYTES as u64), bytes.end - bytes.start);
        if let Some(known) = self.allocation.as_mut().filter(|known| known.segment == segment) {
            (known.filled, known.written_at) = (filled, written_at);
            if filled <= known.end {
                return None;
            }
        }
        // No more than the segment holds already, so a log that is written once takes nothing.
        let wanted = (WRITES_AHEAD.end * len).min(bytes.start).min(AHEAD_BYTES_MAX).min(room);
        let ahead = block_start(wanted.min(segment_bytes.saturating_sub(filled)));
        if ahead < WRITES_AHEAD.start * len {
            return None;
        }
        let end = filled + ahead;
        self.allocation = Some(Allocation { segment, filled, end, written_at });
        Some(filled..end)
    }

    /// The segment that has blocks allocated ahead, and the length that it has without them.
    pub fn allocated(&self) -> Option<(Offset, u64)> {
        self.allocation.map(|allocation| (allocation.segment, allocation.filled))
    }

    pub fn has_allocation_unused_for(&self, time: Duration, now: Instant) -> bool {
        self.allocation.is_some_and(|allocation| allocation.written_at + time <= now)
    }
}

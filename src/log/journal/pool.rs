//! A journal's files. They are recycled, because a sync of blocks that were written before has no
//! file system metadata to wait for.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::contents::Contents;
use crate::log::disk::File;
use crate::log::partition::Lsn;
use crate::log::signal::Signal;

/// How many unused files a quiet shard keeps.
const QUIET_SPARES: usize = 2;

/// One file of the pool.
#[derive(Clone, Copy)]
pub struct Slot {
    pub number: u32,
    pub contents: Contents,
}

pub struct OpenFile {
    /// As it was before this use.
    slot: Slot,
    /// The first entry of this use.
    first: Lsn,
    pub plain: Rc<dyn File>,
    /// The same file, opened with O_DSYNC.
    pub through: Rc<dyn File>,
    /// The same file, written through the page cache.
    pub buffered: Rc<dyn File>,
    pub position: u64,
    /// It was not zeroed to its end, so a full disk may refuse its writes.
    is_short: bool,
}

impl OpenFile {
    pub fn new(slot: Slot, [plain, through, buffered]: [Rc<dyn File>; 3], is_short: bool) -> Self {
        Self { slot, first: 0, plain, through, buffered, position: 0, is_short }
    }

    /// Some of the bytes up to `end` may have been written.
    pub fn note_refused_writes(&mut self, end: u64) {
        self.slot.contents = self.slot.contents.partly_overwritten(end, self.first);
    }
}

pub struct FilePool {
    file_bytes: u64,
    /// The file that is ready to follow the one in use.
    next: Option<OpenFile>,
    spare: Vec<Slot>,
    unused_slot: u32,
    /// Full files that a restart would replay, each with the number after its last entry.
    live: VecDeque<(Slot, Lsn)>,
    /// What the file in use may hold, since when it is in use, and how far it is written.
    in_use: Contents,
    switched_at: Instant,
    filled_bytes: u64,
    /// The file in use was not zeroed to its end.
    is_short: bool,
    /// The writer is waiting for the next file.
    is_awaited: bool,
    /// The last checkpoint stands for the entries below the first number. An erasure waits for one
    /// that reaches the second.
    checkpointed: Lsn,
    checkpoint_wanted: Lsn,
    writer: Signal,
    preparer: Signal,
    checkpointer: Signal,
}

impl FilePool {
    pub fn new(spare: Vec<Slot>, file_bytes: u64, now: Instant) -> Self {
        Self {
            file_bytes,
            next: None,
            unused_slot: spare.iter().map(|slot| slot.number + 1).max().unwrap_or(0),
            spare,
            live: VecDeque::new(),
            in_use: Contents::default(),
            switched_at: now,
            filled_bytes: 0,
            is_short: true,
            is_awaited: false,
            checkpointed: 0,
            checkpoint_wanted: 0,
            writer: Signal::default(),
            preparer: Signal::default(),
            checkpointer: Signal::default(),
        }
    }

    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    pub fn switched_at(&self) -> Instant {
        self.switched_at
    }

    pub fn filled_bytes(&self) -> u64 {
        self.filled_bytes
    }

    pub fn is_short(&self) -> bool {
        self.is_short
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    /// Takes the next file into use, for the entries from `first` on.
    pub fn poll_next(&mut self, waker: &Waker, first: Lsn, now: Instant) -> Poll<OpenFile> {
        self.is_awaited = self.next.is_none();
        self.filled_bytes = 0;
        self.is_short = self.next.as_ref().is_none_or(|next| next.is_short);
        self.preparer.raise();
        let Some(next) = self.next.take() else {
            self.writer.register(waker);
            return Poll::Pending;
        };
        self.in_use = next.slot.contents.partly_overwritten(u64::MAX, first);
        self.switched_at = now;
        Poll::Ready(OpenFile { first, ..next })
    }

    pub fn set_next(&mut self, file: OpenFile) {
        self.next = Some(file);
        self.writer.raise();
    }

    /// Wakes `waker` when the next file is taken, and at each commit while there is none.
    pub fn wake_preparer(&mut self, waker: &Waker) {
        self.preparer.register(waker);
    }

    pub fn take_spare(&mut self) -> Option<Slot> {
        self.spare.pop()
    }

    /// Of the next `count` unused slots, takes the first whose disk has `room` for a file, or else
    /// the one whose disk has the most.
    pub fn new_slot(&mut self, count: usize, room: impl Fn(u32) -> u64) -> Slot {
        let slots = (self.unused_slot..).take(count);
        let number = slots.min_by_key(|&slot| self.file_bytes.saturating_sub(room(slot)));
        let number = number.expect("a journal has a directory");
        self.unused_slot = number + 1;
        Slot { number, contents: Contents::default() }
    }

    pub fn take_surplus(&mut self) -> Vec<Slot> {
        self.spare.split_off(self.spare.len().min(QUIET_SPARES))
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.len() as u64 * self.file_bytes
    }

    pub fn has_next(&self) -> bool {
        self.next.is_some()
    }

    pub fn note_filled(&mut self, bytes: u64) {
        self.filled_bytes = bytes;
        if self.next.is_none() {
            self.preparer.raise();
        }
    }

    pub fn close(&mut self, file: OpenFile, end: Lsn) {
        let contents = file.slot.contents.overwritten(file.position, file.first);
        self.live.push_back((Slot { contents, ..file.slot }, end));
        self.note_checkpoint(self.checkpointed);
        self.checkpointer.raise();
    }

    /// Frees the files that hold no entry from `lsn` on.
    pub fn note_checkpoint(&mut self, lsn: Lsn) {
        self.checkpointed = lsn;
        while let Some((slot, _)) = self.live.pop_front_if(|(_, end)| *end <= lsn) {
            self.spare.push(slot);
        }
    }

    pub fn poll_wants_checkpoint(&mut self, waker: &Waker) -> bool {
        self.checkpointer.register(waker);
        self.checkpointed < self.checkpoint_wanted
    }

    pub fn add_spare(&mut self, slot: Slot) {
        self.spare.push(slot);
    }

    /// A spare file, or else the next one if it `may_take_next`.
    pub fn take_unused_with_entries_before(
        &mut self,
        lsn: Lsn,
        may_take_next: bool,
    ) -> Option<Slot> {
        if let Some(at) = self.spare.iter().rposition(|it| it.contents.has_any_before(lsn)) {
            return Some(self.spare.remove(at));
        }
        let next = self.next.take_if(|it| may_take_next && it.slot.contents.has_any_before(lsn))?;
        self.preparer.raise();
        Some(next.slot)
    }

    pub fn spare_bytes_before(&self, lsn: Lsn) -> u64 {
        self.spare.iter().map(|it| it.contents.before(lsn)).map(|it| it.end - it.start).sum()
    }

    pub fn has_next_without_entries_before(&self, lsn: Lsn) -> bool {
        self.next.as_ref().is_some_and(|next| !next.slot.contents.has_any_before(lsn))
    }

    pub fn writes_to_a_file_with_entries_before(&self, lsn: Lsn) -> bool {
        self.in_use.has_any_before(lsn)
    }

    /// Asks for a checkpoint after which no full file has an entry before `lsn`. Returns whether
    /// there has been one already.
    pub fn demand_checkpoint_past(&mut self, lsn: Lsn) -> bool {
        let holders = self.live.iter().filter(|(slot, _)| slot.contents.has_any_before(lsn));
        let needed = holders.map(|&(_, end)| end).fold(lsn, Lsn::max);
        self.checkpoint_wanted = self.checkpoint_wanted.max(needed);
        self.checkpointer.raise();
        self.checkpointed >= needed
    }
}

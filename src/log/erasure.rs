//! Erases the copies of removed records that the journal and the checkpoint still hold.
//!
//! Journal files are recycled, so a busy shard overwrites most of them in time by itself. What is
//! left when the delay is over is zeroed. Only a spare file can be, so a quiet shard first moves on
//! to another file and makes a checkpoint. That also replaces the logs' last blocks in the old one.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::disk::{BLOCK_BYTES, Mode, is_out_of_space};
use super::entry::Ticket;
use super::journal_files::{Slot, ZEROING_STEP_BYTES};
use super::storage::Storage;
use super::store::Store;

/// Between two erasures, and before the one that each start makes: the last run may have owed one.
pub(super) const INTERVAL_MIN: Duration = Duration::from_secs(5);
/// A journal that fills a file in less than this is left to move on by itself.
const SWITCH_PATIENCE: Duration = Duration::from_secs(1);
/// While commits go on, each tick zeroes this fraction of what is left, within the bounds below.
const BUSY_STEP_DIVISOR: u64 = 200;
const BUSY_STEP_BYTES: Range<u64> = 64 << 10..1 << 20;

/// The journal's entries below a ticket are to be erased.
#[derive(Clone, Copy)]
pub(super) struct Erasure {
    pub due: Instant,
    pub below: Ticket,
}

/// Commits from the start of a file to byte `end`, with no entry before `first`. Those of earlier
/// runs count as entry 0.
#[derive(Clone, Copy, Default)]
struct Extent {
    end: u64,
    first: Ticket,
}

impl Extent {
    fn is_before(self, ticket: Ticket) -> bool {
        self.end > 0 && self.first < ticket.max(1)
    }

    fn join(self, other: Self) -> Self {
        match (self.end, other.end) {
            (0, _) => other,
            (_, 0) => self,
            _ => Self { end: self.end.max(other.end), first: self.first.min(other.first) },
        }
    }

    fn beyond(self, position: u64) -> Self {
        if self.end > position { self } else { Self::default() }
    }
}

/// What a journal file holds: the commits of its last use, and behind them those of earlier ones.
#[derive(Clone, Copy, Default)]
pub(super) struct Contents {
    latest: Extent,
    earlier: Extent,
}

impl Contents {
    pub fn of_an_earlier_run(len: u64) -> Self {
        Self::default().overwritten(len.next_multiple_of(BLOCK_BYTES as u64), 0)
    }

    /// After a use that began with entry `first`, and got to byte `end`.
    pub fn overwritten(self, end: u64, first: Ticket) -> Self {
        let earlier = self.latest.beyond(end).join(self.earlier.beyond(end));
        Self { latest: Extent { end, first }, earlier }
    }

    /// After a write up to byte `end` that may or may not have got there.
    pub fn partly_overwritten(self, end: u64, first: Ticket) -> Self {
        Self { earlier: self.earlier.join(Extent { end, first }), ..self }
    }

    /// The bytes that may hold an entry before `ticket`.
    pub fn before(self, ticket: Ticket) -> Range<u64> {
        match (self.latest.is_before(ticket), self.earlier.is_before(ticket)) {
            (true, _) => 0..self.latest.join(self.earlier).end,
            (false, true) => self.latest.end..self.earlier.end,
            (false, false) => 0..0,
        }
    }

    pub fn has_any_before(self, ticket: Ticket) -> bool {
        !self.before(ticket).is_empty()
    }

    fn erased_before(self, ticket: Ticket) -> Self {
        let latest = if self.latest.is_before(ticket) { Extent::default() } else { self.latest };
        Self { latest, earlier: Extent::default() }
    }
}

impl Store {
    /// The journal's last entry has removed records, of which no copy may be left after `delay`.
    pub(super) fn erase_after(&mut self, delay: Duration) {
        let due = self.erasure.iter().fold(self.now + delay, |due, other| due.min(other.due));
        self.erasure = Some(Erasure { due, below: self.journal.next_ticket() });
    }

    /// It may need one more journal file, so it waits while a disk is full.
    fn take_due_erasure(&mut self) -> Option<Ticket> {
        let (now, has_room) = (self.now, self.has_room());
        self.erasure.take_if(|erasure| erasure.due <= now && has_room).map(|it| it.below)
    }
}

impl Storage {
    pub(super) async fn erase_forever(&self) -> io::Result<()> {
        let mut earliest = self.store().now;
        loop {
            self.next_tick().await;
            let now = self.store().now;
            let due = (now >= earliest).then(|| self.store().take_due_erasure());
            if let Some(below) = due.flatten() {
                earliest = now + INTERVAL_MIN;
                self.until(|store| store.journal.synced >= below).await;
                while !self.erase_before(below).await? {
                    self.next_tick().await;
                }
            }
        }
    }

    /// Does what can be done now, and returns whether that was all.
    async fn erase_before(&self, ticket: Ticket) -> io::Result<bool> {
        loop {
            let now = self.store().now;
            let is_quiet = self.files.borrow().switched_at + SWITCH_PATIENCE <= now;
            let taken = self.files.borrow_mut().take_unused_with_entries_before(ticket, is_quiet);
            let Some(mut slot) = taken else { break };
            let erased = self.zero_before(&slot, ticket).await;
            if erased.is_ok() {
                slot.contents = slot.contents.erased_before(ticket);
            }
            self.files.borrow_mut().add_spare(slot);
            match erased {
                Err(error) if is_out_of_space(&error) => return Ok(false),
                erased => erased?,
            }
        }
        let (files, mut store) = (self.files.borrow(), self.store());
        if !files.has_next_without_entries_before(ticket) {
            return Ok(false);
        }
        if files.writes_to_a_file_with_entries_before(ticket) {
            if files.switched_at + SWITCH_PATIENCE <= store.now {
                store.journal.want_next_file();
            }
            return Ok(false);
        }
        let needed = files.checkpoint_that_frees_entries_before(ticket);
        Ok(self.schedule.borrow_mut().demand(needed))
    }

    async fn zero_before(&self, slot: &Slot, ticket: Ticket) -> io::Result<()> {
        let (path, mut left) =
            (self.layout.journal(self.shard, slot.number), slot.contents.before(ticket));
        let file = self.patiently(|disk| disk.open(&path, Mode::Write)).await?;
        let waiting = left.end - left.start + self.files.borrow().spare_bytes_before(ticket);
        let busy_step =
            (waiting / BUSY_STEP_DIVISOR).clamp(BUSY_STEP_BYTES.start, BUSY_STEP_BYTES.end);
        // Backwards, so that a file which is left half done has no gap between its commits.
        while !left.is_empty() {
            let is_busy = self.store().journal.is_busy();
            let step = if is_busy { busy_step } else { ZEROING_STEP_BYTES as u64 };
            let len = step.next_multiple_of(BLOCK_BYTES as u64).min(left.end - left.start);
            left.end -= len;
            file.clone().write(left.end, len as usize, &mut |zeroes| zeroes.fill(0)).await?;
            if is_busy {
                self.next_tick().await;
            }
        }
        // Whatever its cause, a failed sync must not pass for something to try again.
        file.sync().await.map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recycled_file_is_zeroed_only_where_old_commits_are_left() {
        let recycled = Contents::of_an_earlier_run(16 << 12).overwritten(14 << 12, 50);
        assert_eq!([0, 50].map(|at| recycled.before(at)), [14 << 12..16 << 12, 14 << 12..16 << 12]);
        assert_eq!(recycled.before(51), 0..16 << 12);
        assert_eq!([50, 51].map(|at| recycled.erased_before(50).before(at)), [0..0, 0..14 << 12]);
        assert_eq!(recycled.overwritten(16 << 12, 90).before(90), 0..0);
    }
}

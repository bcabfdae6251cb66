//! Erases the copies of removed records that the journal and the checkpoint still hold.
//!
//! Journal files are recycled, so a busy shard overwrites most of them in time by itself. What is
//! left when the delay is over is zeroed. Only a spare file can be, so a quiet shard first moves on
//! to another file and makes a checkpoint. That also replaces the logs' last blocks in the old one.

use std::io;
use std::ops::Range;
use std::time::Duration;

use super::pool::Slot;
use super::preparer::ZEROING_STEP_BYTES;
use super::state::JournalState;
use crate::log::disk::{BLOCK_BYTES, Mode, is_out_of_space};
use crate::log::partition::Lsn;

/// The least time between two erasures, and from a start to its first.
pub const ERASURE_INTERVAL_MIN: Duration = Duration::from_secs(5);
/// A journal that fills a file in less than this is left to move on by itself.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// While commits go on, each tick zeroes this fraction of what is left, within the bounds below.
const BUSY_STEP_DIVISOR: u64 = 200;
const BUSY_STEP_BYTES: Range<u64> = 64 << 10..1 << 20;

pub struct Eraser<'a>(pub &'a JournalState);

impl Eraser<'_> {
    pub async fn run(self) -> io::Result<()> {
        let clock = &self.0.volume.clock;
        let mut earliest = clock.now();
        loop {
            clock.next_tick().await;
            // An erasure may need one more journal file, so it waits while a disk is full.
            if clock.now() < earliest || !self.0.volume.has_room() {
                continue;
            }
            let Some(below) = self.0.queue().take_due_erasure(clock.now()) else {
                continue;
            };
            earliest = clock.now() + ERASURE_INTERVAL_MIN;
            self.0.until_synced(below).await;
            while !self.erase_before(below).await? {
                clock.next_tick().await;
            }
        }
    }

    fn is_quiet(&self) -> bool {
        self.0.pool().switched_at() + QUIET_TIME <= self.0.volume.clock.now()
    }

    /// Does what can be done now, and returns whether that was all.
    async fn erase_before(&self, lsn: Lsn) -> io::Result<bool> {
        loop {
            let is_quiet = self.is_quiet();
            let taken = self.0.pool().take_unused_with_entries_before(lsn, is_quiet);
            let Some(mut slot) = taken else { break };
            let erased = self.zero_before(&slot, lsn).await;
            if erased.is_ok() {
                slot.contents = slot.contents.erased_before(lsn);
            }
            self.0.pool().add_spare(slot);
            match erased {
                Err(error) if is_out_of_space(&error) => return Ok(false),
                erased => erased?,
            }
        }
        if !self.0.pool().has_next_without_entries_before(lsn) {
            return Ok(false);
        }
        if self.0.pool().writes_to_a_file_with_entries_before(lsn) {
            if self.is_quiet() {
                self.0.queue().want_next_file();
            }
            return Ok(false);
        }
        Ok(self.0.pool().demand_checkpoint_past(lsn))
    }

    async fn zero_before(&self, slot: &Slot, lsn: Lsn) -> io::Result<()> {
        let (path, mut left) = (self.0.paths.file(slot.number), slot.contents.before(lsn));
        let file = self.0.volume.with_descriptor(|disk| disk.open(&path, Mode::Write)).await?;
        let waiting = left.end - left.start + self.0.pool().spare_bytes_before(lsn);
        let busy_step =
            (waiting / BUSY_STEP_DIVISOR).clamp(BUSY_STEP_BYTES.start, BUSY_STEP_BYTES.end);
        // Backwards, so that a file which is left half done has no gap between its commits.
        while !left.is_empty() {
            let is_busy = self.0.queue().is_busy();
            let step = if is_busy { busy_step } else { ZEROING_STEP_BYTES as u64 };
            let len = step.next_multiple_of(BLOCK_BYTES as u64).min(left.end - left.start);
            left.end -= len;
            file.clone().write(left.end, len as usize, &mut |zeroes| zeroes.fill(0)).await?;
            if is_busy {
                self.0.volume.clock.next_tick().await;
            }
        }
        // Whatever its cause, a failed sync must not pass for something to try again.
        file.sync().await.map_err(io::Error::other)
    }
}

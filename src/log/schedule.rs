//! Decides when a checkpoint is worth its cost.

use std::time::{Duration, Instant};

use super::entry::Ticket;
use super::signal::Signal;

/// A checkpoint syncs every partition that was written, so it waits for this much journal for each.
const BYTES_PER_LOG: u64 = 256 << 10;
/// It also saves every log, idle or not, so it waits for this many times what those take.
const BYTES_PER_STATE_BYTE: u64 = 16;
const BYTES_MIN: u64 = 32 << 20;
/// A restart replays what the last checkpoint left, so a fast shard does not wait for the interval
/// once it has this many times what makes a checkpoint worthwhile.
const HASTE_FACTOR: u64 = 2;
const INTERVAL_MIN: Duration = Duration::from_secs(2);
const INTERVAL_MAX: Duration = Duration::from_secs(30);
/// Appends must pause while the journal holds this many times the most that a checkpoint waits for,
/// which bounds a restart's replay.
const PAUSE_FACTOR: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Occasion {
    Busy,
    Quiet,
    Demanded,
    Stop,
}

pub(super) struct Schedule {
    pub last: Instant,
    /// What the last checkpoint saved.
    pub state_bytes: u64,
    bytes_max: u64,
    /// The entry from which the last one has replay start, and the least that is wanted.
    pub reached: Ticket,
    demanded: Ticket,
    pub is_stopping: bool,
    pub work: Signal,
}

impl Schedule {
    pub fn new(now: Instant, bytes_max: u64) -> Self {
        let (state_bytes, reached, demanded, is_stopping, work) = Default::default();
        Self { last: now, state_bytes, bytes_max, reached, demanded, is_stopping, work }
    }

    /// Asks for a checkpoint past the entries below `ticket`. Returns whether there is one already.
    pub fn demand(&mut self, ticket: Ticket) -> bool {
        self.demanded = self.demanded.max(ticket);
        self.work.raise();
        self.reached >= ticket
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.work.raise();
    }

    pub fn journal_bytes_max(&self) -> u64 {
        self.bytes_max * PAUSE_FACTOR
    }

    /// `bytes` have been journaled since the last one, and `logs` wait to be flushed.
    pub fn occasion(
        &self,
        now: Instant,
        bytes: u64,
        logs: usize,
        has_room: bool,
    ) -> Option<Occasion> {
        let age = now - self.last;
        let worthwhile = (logs as u64 * BYTES_PER_LOG)
            .max(self.state_bytes * BYTES_PER_STATE_BYTE)
            .max(BYTES_MIN);
        if self.is_stopping {
            Some(Occasion::Stop)
        } else if bytes >= self.bytes_max.min(worthwhile * HASTE_FACTOR)
            || (bytes >= worthwhile && age >= INTERVAL_MIN)
        {
            Some(Occasion::Busy)
        } else if self.reached < self.demanded {
            Some(Occasion::Demanded)
        } else {
            // A full disk gets the journal's files back by it.
            let interval = if has_room { INTERVAL_MAX } else { INTERVAL_MIN };
            (age >= interval).then_some(Occasion::Quiet)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::limits::MemoryLimits;

    /// The MiB of journal that call for a checkpoint once the least interval is over.
    fn due_at(memory_mib: usize, state_mib: u64, logs: usize) -> u64 {
        let limits = MemoryLimits::for_shard(memory_mib << 20);
        let mut schedule = Schedule::new(Instant::now(), limits.checkpoint_journal_bytes);
        schedule.state_bytes = state_mib << 20;
        let now = schedule.last + INTERVAL_MIN;
        let due =
            (0..).find(|mib| schedule.occasion(now, mib << 20, logs, true).is_some()).unwrap();
        assert!(2 * (due << 20) <= schedule.journal_bytes_max(), "appends would pause first");
        due
    }

    #[test]
    fn a_checkpoint_that_saves_or_syncs_more_logs_waits_for_more_journal() {
        assert_eq!([0, 4, 40].map(|state_mib| due_at(256, state_mib, 16)), [32, 64, 256]);
        assert_eq!([16, 400, 10_000].map(|logs| due_at(256, 0, logs)), [32, 100, 256]);
    }

    #[test]
    fn more_memory_lengthens_the_journal_only_for_many_logs() {
        assert_eq!([16, 512, 2048].map(|memory| due_at(memory, 0, 10_000)), [256, 512, 1024]);
        assert_eq!(due_at(2048, 0, 16), 32);
    }
}

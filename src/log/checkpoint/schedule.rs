//! Decides when a checkpoint is worth its cost.

use std::time::{Duration, Instant};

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
pub enum Reason {
    /// Enough has been journaled.
    Busy,
    /// Enough time has passed.
    Quiet,
    /// An erasure waits for it, or a log has been adopted.
    Demanded,
}

pub struct Schedule {
    last: Instant,
    /// What the last checkpoint saved.
    state_bytes: u64,
    bytes_max: u64,
}

/// The size at which the journal is full, if a checkpoint waits for at most `bytes_max`.
pub fn journal_bytes_max(bytes_max: u64) -> u64 {
    bytes_max * PAUSE_FACTOR
}

impl Schedule {
    pub fn new(now: Instant, bytes_max: u64) -> Self {
        Self { last: now, state_bytes: 0, bytes_max }
    }

    pub fn note_start(&mut self, reason: Reason, now: Instant) {
        // One that is demanded must not put off what a quiet shard does besides.
        if reason != Reason::Demanded {
            self.last = now;
        }
    }

    pub fn state_bytes(&self) -> usize {
        self.state_bytes as usize
    }

    pub fn note_size(&mut self, state_bytes: usize) {
        self.state_bytes = state_bytes as u64;
    }

    /// `bytes` have been journaled since the last one, and `logs` wait to be flushed.
    pub fn reason(
        &self,
        now: Instant,
        bytes: u64,
        logs: usize,
        is_demanded: bool,
        has_room: bool,
    ) -> Option<Reason> {
        let age = now - self.last;
        let worthwhile = (logs as u64 * BYTES_PER_LOG)
            .max(self.state_bytes * BYTES_PER_STATE_BYTE)
            .max(BYTES_MIN);
        if bytes >= self.bytes_max.min(worthwhile * HASTE_FACTOR)
            || (bytes >= worthwhile && age >= INTERVAL_MIN)
        {
            Some(Reason::Busy)
        } else if is_demanded {
            Some(Reason::Demanded)
        } else {
            // A checkpoint frees journal files, which a full disk needs soon.
            let interval = if has_room { INTERVAL_MAX } else { INTERVAL_MIN };
            (age >= interval).then_some(Reason::Quiet)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::MemoryPlan;

    /// The MiB of journal that call for a checkpoint once the least interval is over.
    fn due_at(memory_mib: usize, state_mib: u64, logs: usize) -> u64 {
        let limits = MemoryPlan::new(memory_mib << 20).log;
        let mut schedule = Schedule::new(Instant::now(), limits.checkpoint_journal_bytes);
        schedule.state_bytes = state_mib << 20;
        let now = schedule.last + INTERVAL_MIN;
        let due =
            (0..).find(|mib| schedule.reason(now, mib << 20, logs, false, true).is_some()).unwrap();
        assert!(
            2 * (due << 20) <= journal_bytes_max(schedule.bytes_max),
            "appends would pause first"
        );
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

//! Decides which log is flushed next, so that writes are large and their pace is even.
//!
//! A log is flushed when it has gathered a large write, or when all tails together pass their
//! allowance and it has waited longest. The second rule frees only as much as comes in, which
//! staggers partitions that fill at the same rate.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::bypass_queue::{BypassQueue, Start};
use crate::log::journal::JournalQueue;
use crate::log::limits::MemoryLimits;
use crate::log::partition::{FileWork, FlushStep, Log, LogKey, Logs, Lsn, Run, UNJOURNALED};
use crate::log::signal::Signal;

const LARGE_WRITE_BYTES: usize = 1 << 20;
/// Unflushed tails may hold what came in over about this many ticks. A lightly loaded shard thus
/// flushes in small writes, and its commits never queue behind a large one.
const ALLOWANCE_TICKS: usize = 5;
/// The allowance is at least this for each tail, or the writes would be too many.
const ALLOWANCE_PER_LOG_MIN: usize = 32 << 10;
const ALLOWANCE_FOR_FEW_MAX: usize = 8 << 20;
/// With many tails the allowance is this for each, whatever the rate. Their writes are small even
/// so, and each costs the file system an allocation.
const ALLOWANCE_PER_LOG_MAX: usize = 64 << 10;
/// The journal's writes queue behind flushes, so few of those may be in flight.
const IN_FLIGHT_BYTES_MAX: usize = 4 << 20;

pub struct FlushJob {
    pub key: LogKey,
    /// The log's when the job began.
    pub generation: u32,
    pub step: FlushStep,
    bytes: usize,
}

pub struct FlushQueue {
    limits: MemoryLimits,
    /// Their writes go before all others, since producers wait for them.
    pub bypasses: BypassQueue,
    /// Logs to flush as soon as the journal allows.
    due: VecDeque<LogKey>,
    /// Logs with unflushed runs, longest waiting first.
    turns: VecDeque<LogKey>,
    /// Logs whose files could not be opened or had no room, to try again at the next tick.
    stalled: Vec<LogKey>,
    in_flight_bytes: usize,
    /// What has been appended, fading with each tick.
    recent_bytes: usize,
    unflushed_bytes: usize,
    flusher: Signal,
}

/// Runs without an entry are not the flusher's to write, unless they bypass the journal.
fn oldest_journaled(log: &Log) -> Option<Lsn> {
    log.oldest_unflushed().filter(|&lsn| lsn != UNJOURNALED)
}

impl FlushQueue {
    pub fn new(limits: MemoryLimits) -> Self {
        Self {
            limits,
            bypasses: BypassQueue::new(limits.bypass_run_bytes),
            due: VecDeque::new(),
            turns: VecDeque::new(),
            stalled: Vec::new(),
            in_flight_bytes: 0,
            recent_bytes: 0,
            unflushed_bytes: 0,
            flusher: Signal::default(),
        }
    }

    pub fn clear(&mut self) {
        let bypassed_bytes = self.bypasses.bypassed_bytes();
        *self = Self::new(self.limits);
        self.bypasses.count_bypassed(bypassed_bytes as usize);
    }

    pub fn in_flight_bytes(&self) -> usize {
        self.in_flight_bytes
    }

    pub fn unflushed_bytes(&self) -> usize {
        self.unflushed_bytes
    }

    /// Gives a log with unflushed work a turn, and makes it due if that work cannot wait.
    pub fn consider(&mut self, key: LogKey, log: &mut Log) {
        let Some(oldest) = oldest_journaled(log) else { return };
        if !std::mem::replace(&mut log.flushing.is_waiting_turn, true) {
            self.turns.push_back(key);
        }
        let is_demanded = oldest < log.flushing.demanded_below || !log.flushing.work.is_empty();
        if is_demanded || log.tail.unflushed_bytes() >= LARGE_WRITE_BYTES {
            self.make_due(key, log);
        }
    }

    pub fn make_due(&mut self, key: LogKey, log: &mut Log) {
        if !log.flushing.is_running && !std::mem::replace(&mut log.flushing.is_due, true) {
            self.due.push_back(key);
            self.flusher.raise();
        }
    }

    pub fn begin_bypass(&mut self, key: LogKey, start: Start) {
        self.bypasses.begin(key, start);
        self.flusher.raise();
    }

    pub fn is_stalled(&self, key: LogKey) -> bool {
        self.stalled.contains(&key)
    }

    pub fn waiting_logs(&self) -> usize {
        self.turns.len()
    }

    pub fn add_unflushed(&mut self, bytes: usize) {
        self.unflushed_bytes += bytes;
        self.recent_bytes += bytes;
    }

    pub fn remove_unflushed(&mut self, bytes: usize) {
        self.unflushed_bytes -= bytes;
    }

    pub fn tick(&mut self, logs: &mut Logs) {
        self.recent_bytes -= self.recent_bytes / ALLOWANCE_TICKS;
        self.wake_if_wanted();
        for key in std::mem::take(&mut self.stalled) {
            logs[key].flushing.is_running = false;
            self.make_due(key, &mut logs[key]);
        }
    }

    fn is_over_allowance(&self) -> bool {
        let logs = self.turns.len();
        let allowance = match logs * ALLOWANCE_PER_LOG_MAX {
            for_many if for_many > ALLOWANCE_FOR_FEW_MAX => for_many,
            _ => self.recent_bytes.clamp(logs * ALLOWANCE_PER_LOG_MIN, ALLOWANCE_FOR_FEW_MAX),
        };
        self.unflushed_bytes > allowance.min(self.limits.unflushed_bytes) + self.in_flight_bytes
    }

    pub fn wake_if_wanted(&mut self) {
        if self.bypasses.oldest().is_some() || !self.due.is_empty() || self.is_over_allowance() {
            self.flusher.raise();
        }
    }

    pub fn wake_flusher(&mut self, waker: &Waker) {
        self.flusher.register(waker);
    }

    pub fn next_job(&mut self, logs: &mut Logs, journal: &mut JournalQueue) -> Option<FlushJob> {
        let synced = journal.synced();
        let mut at = 0;
        while let Some(key) = self.bypasses.running(at) {
            at += 1;
            if let Some(job) = self.start(key, &mut logs[key], synced) {
                return Some(job);
            }
        }
        if self.in_flight_bytes >= IN_FLIGHT_BYTES_MAX {
            return None;
        }
        let waits_for_sync =
            |log: &Log| !log.flushing.is_running && oldest_journaled(log).is_some();
        // A log that still waits for the journal goes to the back; the next sync wakes the flusher.
        for _ in 0..self.due.len() {
            let key = self.due.pop_front()?;
            let Some(log) = logs.get_mut(key) else { continue };
            log.flushing.is_due = false;
            if let Some(job) = self.start(key, log, synced) {
                return Some(job);
            }
            if waits_for_sync(log) {
                log.flushing.is_due = true;
                self.due.push_back(key);
            }
        }
        while self.is_over_allowance() {
            let key = self.turns.pop_front()?;
            let Some(log) = logs.get_mut(key) else { continue };
            log.flushing.is_waiting_turn = false;
            if let Some(job) = self.start(key, log, synced) {
                return Some(job);
            }
            if waits_for_sync(log) {
                log.flushing.is_waiting_turn = true;
                self.turns.push_front(key);
                journal.want_sync();
                return None;
            }
        }
        None
    }

    fn start(&mut self, key: LogKey, log: &mut Log, synced: Lsn) -> Option<FlushJob> {
        if log.flushing.is_running {
            return None;
        }
        let step = log.flushing.next_step(&log.tail, synced, log.cleaning.is_rewriting)?;
        let bytes = match &step {
            FlushStep::Write { runs, .. } => runs.iter().map(Run::memory_bytes).sum(),
            FlushStep::Files(_) => 0,
        };
        log.flushing.is_running = true;
        self.in_flight_bytes += bytes;
        Some(FlushJob { key, generation: log.generation(), step, bytes })
    }

    /// To be called once the log reflects what the job has done.
    pub fn finish(&mut self, job: &FlushJob, log: Option<&mut Log>) {
        self.in_flight_bytes -= job.bytes;
        if let Some(log) = log {
            log.flushing.is_running = false;
            self.consider(job.key, log);
        }
    }

    /// The job is to be tried again at the next tick.
    pub fn postpone(&mut self, job: &FlushJob) {
        self.in_flight_bytes -= job.bytes;
        self.stalled.push(job.key);
    }

    /// Logs that were not written since the last checkpoint leave the turns, which a quiet shard
    /// never works through.
    pub fn drop_quiet_turns(&mut self, logs: &mut Logs) {
        self.turns.retain(|&key| {
            logs.get_mut(key).is_some_and(|log| {
                log.flushing.is_waiting_turn = log.needs_checkpoint();
                log.flushing.is_waiting_turn
            })
        });
    }

    /// Gives back the blocks that were allocated ahead, if the log was not written for `unused`.
    pub fn trim_allocation(&mut self, key: LogKey, log: &mut Log, unused: Duration, now: Instant) {
        if log.files.has_allocation_unused_for(unused, now) && log.oldest_unflushed().is_none() {
            // It changes no record, and so waits for no entry.
            log.flushing.work.push_back((0, FileWork::TrimAllocation));
            self.make_due(key, log);
        }
    }
}

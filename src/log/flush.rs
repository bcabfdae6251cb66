//! Moves journaled tails to their segments, in large writes and at an even pace.
//!
//! A log is flushed when it has gathered a large write, or when all tails together pass their
//! allowance and it has waited longest. The second rule frees only as much as comes in, which
//! staggers partitions that fill at the same rate.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::allocation::Allocation;
use super::disk::{
    File, Mode, block_start, is_out_of_descriptors, is_out_of_space, rename_if_there,
};
use super::entry::Ticket;
use super::layout::{draft_path, index_path, retired_path, root_above, segment_path};
use super::limits::MemoryLimits;
use super::partition::{FileWork, Log};
use super::signal::Signal;
use super::storage::Storage;
use super::store::{LogKey, Store};
use super::tail::Run;
use crate::ids::Offset;

const LARGE_WRITE_BYTES: usize = 1 << 20;
const WRITE_BYTES_MAX: usize = 2 << 20;
/// Unflushed tails may hold what came in over about this many ticks. A lightly loaded shard thus
/// flushes in small writes, and its commits never queue behind a large one.
const ALLOWANCE_TICKS: usize = 5;
/// The allowance is at least this for each tail, or the writes would be too many.
const ALLOWANCE_PER_LOG_MIN: usize = 32 << 10;
const ALLOWANCE_FOR_FEW_MAX: usize = 8 << 20;
/// For each of many tails, at any rate: their writes are small even so, and each costs the file
/// system an allocation.
const ALLOWANCE_PER_LOG_MAX: usize = 64 << 10;
/// The journal's writes queue behind these, so they are few.
const IN_FLIGHT_BYTES_MAX: usize = 4 << 20;
const IN_FLIGHT_MAX: usize = 32;
/// How long flushed records stay in memory for followers and consumers that are a little behind.
const CACHE_TIME: Duration = Duration::from_secs(2);

pub(super) struct FlushQueue {
    limits: MemoryLimits,
    pub bypass_bytes_min: usize,
    /// Logs with runs that the journal waits for.
    urgent: Vec<LogKey>,
    /// Logs to flush as soon as the journal allows.
    due: VecDeque<LogKey>,
    /// Logs with unflushed runs, longest waiting first.
    turns: VecDeque<LogKey>,
    /// Logs whose files could not be opened or had no room, to try again at the next tick.
    stalled: Vec<LogKey>,
    /// When each flush that left runs in memory completed, and where it ended.
    cached: VecDeque<(Instant, LogKey, Offset)>,
    pub in_flight_bytes: usize,
    /// Logs that may keep a segment open, in the order in which they began to.
    kept_open: VecDeque<LogKey>,
    kept_open_max: usize,
    /// What has been appended, fading with each tick.
    recent_bytes: usize,
    pub unflushed_bytes: usize,
    pub cached_bytes: usize,
    pub work: Signal,
}

impl FlushQueue {
    pub fn new(limits: MemoryLimits) -> Self {
        Self {
            limits,
            bypass_bytes_min: limits.bypass_run_bytes,
            urgent: Vec::new(),
            due: VecDeque::new(),
            turns: VecDeque::new(),
            stalled: Vec::new(),
            cached: VecDeque::new(),
            in_flight_bytes: 0,
            kept_open: VecDeque::new(),
            kept_open_max: usize::MAX,
            recent_bytes: 0,
            unflushed_bytes: 0,
            cached_bytes: 0,
            work: Signal::default(),
        }
    }

    /// Queues a log as its unflushed work deserves.
    pub fn consider(&mut self, key: LogKey, log: &mut Log) {
        let Some(oldest) = log.oldest_unflushed() else { return };
        if !std::mem::replace(&mut log.flushing.is_waiting_turn, true) {
            self.turns.push_back(key);
        }
        let is_demanded = oldest < log.flushing.demanded_below || !log.flushing.work.is_empty();
        if is_demanded || log.tail.unflushed_bytes >= LARGE_WRITE_BYTES {
            self.make_due(key, log);
        }
    }

    pub fn make_due(&mut self, key: LogKey, log: &mut Log) {
        if !log.flushing.is_running && !std::mem::replace(&mut log.flushing.is_due, true) {
            self.due.push_back(key);
            self.work.raise();
        }
    }

    pub fn make_urgent(&mut self, key: LogKey) {
        if !self.urgent.contains(&key) {
            self.urgent.push(key);
        }
        self.work.raise();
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

    pub fn tick(&mut self) {
        self.recent_bytes -= self.recent_bytes / ALLOWANCE_TICKS;
        self.wake_if_wanted();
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
        if !self.urgent.is_empty() || !self.due.is_empty() || self.is_over_allowance() {
            self.work.raise();
        }
    }
}

enum Step {
    /// Writes `runs`, led by the bytes that share their first block.
    Write {
        last_block: Bytes,
        runs: Vec<Run>,
        /// Some of them bypass the journal.
        must_sync: bool,
    },
    Files(FileWork),
}

struct Job {
    key: LogKey,
    generation: u32,
    bytes: usize,
    step: Step,
}

/// The log's next step, if the journal has synced it.
fn next_step(log: &Log, synced: Ticket) -> Option<Step> {
    let first = log.tail.unflushed().next();
    let next_work = log.flushing.work.front();
    if let Some((ticket, work)) = next_work
        && first.is_none_or(|run| *ticket < run.ticket)
    {
        // A compaction must stop writing to the directory before that can go.
        let must_wait =
            matches!(work, FileWork::RemoveLog | FileWork::SetAside { .. }) && log.is_compacting;
        return (*ticket < synced && !must_wait).then(|| Step::Files(work.clone()));
    }
    let writable = log.flushing.bypass.writable_below(synced);
    let below = next_work.map_or(writable, |&(ticket, _)| writable.min(ticket + 1));
    let mut bytes = 0;
    let fits = |run: &&Run| {
        let has_room = bytes < WRITE_BYTES_MAX;
        bytes += run.bytes.len();
        has_room && run.ticket < below
    };
    let runs: Vec<Run> = log.tail.unflushed().take_while(fits).cloned().collect();
    let starts_segment = runs.first()?.position == 0;
    let last_block = if starts_segment { Bytes::new() } else { log.tail.last_block.clone().into() };
    let must_sync = log.flushing.bypass.holds_any_through(runs.last()?.ticket);
    Some(Step::Write { last_block, runs, must_sync })
}

impl Store {
    fn next_urgent_job(&mut self) -> Option<Job> {
        let mut urgent = std::mem::take(&mut self.flush.urgent);
        urgent.retain(|&key| self.get(key).is_some_and(|log| log.flushing.bypass.holds_any()));
        let job = urgent.iter().find_map(|&key| self.start_job(key));
        self.flush.urgent = urgent;
        job
    }

    fn next_job(&mut self) -> Option<Job> {
        if let Some(job) = self.next_urgent_job() {
            return Some(job);
        }
        if self.flush.in_flight_bytes >= IN_FLIGHT_BYTES_MAX {
            return None;
        }
        // A log that still waits for the journal goes to the back; the next sync wakes us.
        for _ in 0..self.flush.due.len() {
            let key = self.flush.due.pop_front()?;
            let Some(log) = self.get_mut(key) else { continue };
            log.flushing.is_due = false;
            match self.start_job(key) {
                Some(job) => return Some(job),
                None if self[key].flushing.is_running || self[key].oldest_unflushed().is_none() => {
                }
                None => {
                    self[key].flushing.is_due = true;
                    self.flush.due.push_back(key);
                }
            }
        }
        while self.flush.is_over_allowance() {
            let key = self.flush.turns.pop_front()?;
            let Some(log) = self.get_mut(key) else { continue };
            log.flushing.is_waiting_turn = false;
            if let Some(job) = self.start_job(key) {
                return Some(job);
            }
            if !self[key].flushing.is_running && self[key].oldest_unflushed().is_some() {
                self[key].flushing.is_waiting_turn = true;
                self.flush.turns.push_front(key);
                self.journal.want_sync();
                return None;
            }
        }
        None
    }

    fn start_job(&mut self, key: LogKey) -> Option<Job> {
        let synced = self.journal.synced;
        let (log, queue) = self.with_queue(key).filter(|(log, _)| !log.flushing.is_running)?;
        let step = next_step(log, synced)?;
        let bytes = match &step {
            Step::Write { runs, .. } => runs.iter().map(Run::memory_bytes).sum(),
            Step::Files(_) => 0,
        };
        log.flushing.is_running = true;
        queue.in_flight_bytes += bytes;
        Some(Job { key, generation: log.generation, bytes, step })
    }

    fn finish_job(&mut self, job: Job, outcome: Outcome) {
        let now = self.now;
        self.progress.raise();
        match &job.step {
            _ if outcome == Outcome::Stalled => self.release_held(job.key),
            Step::Write { runs, must_sync: true, .. }
                if self[job.key].generation == job.generation =>
            {
                self.place_held(job.key, runs.len());
            }
            _ => {}
        }
        let (log, queue) = self.with_queue(job.key).expect("a log outlives its job");
        queue.in_flight_bytes -= job.bytes;
        if outcome == Outcome::Stalled {
            return queue.stalled.push(job.key);
        }
        log.flushing.is_running = false;
        match job.step {
            Step::Files(FileWork::RemoveLog) => return self.forget(job.key),
            Step::Files(FileWork::SetAside { deletion }) => {
                queue.cached_bytes -= log.tail.evict(Offset::MAX);
                // Its name is free once the deletion is synced.
                log.flushing.owns_directory = false;
                log.flushing.work = [(deletion, FileWork::RemoveLog)].into();
                queue.consider(job.key, log);
                return self.journal.release(deletion, None);
            }
            _ if log.generation != job.generation => {}
            Step::Files(_) => drop(log.flushing.work.pop_front()),
            Step::Write { runs, .. } => {
                let flushed = log.tail.mark_flushed(runs.len());
                queue.unflushed_bytes -= flushed;
                queue.cached_bytes += flushed;
                if log.consumed_at.is_none_or(|at| at + CACHE_TIME < now) {
                    queue.cached_bytes -= log.tail.evict(log.state.high_watermark);
                }
                let end = runs.last().map_or(0, |run| run.offsets.end);
                if log.tail.first().is_some_and(|run| run.offsets.start < end) {
                    queue.cached.push_back((now, job.key, end));
                }
            }
        }
        queue.consider(job.key, log);
        self.trim_cache();
    }

    /// Gives back the descriptors that are held only to save opening the files again.
    pub fn close_segments(&mut self) {
        self.logs_mut().for_each(|(_, log)| log.flushing.open = None);
    }

    /// Lets at most this many logs keep their segment open between writes.
    pub fn keep_segments_open(&mut self, most: usize) {
        self.flush.kept_open_max = most;
        while self.flush.kept_open.len() > most {
            let oldest = self.flush.kept_open.pop_front();
            if let Some(log) = oldest.and_then(|key| self.get_mut(key)) {
                (log.flushing.open, log.flushing.is_listed_open) = (None, false);
            }
        }
    }

    /// Logs that were not written since the last checkpoint close their files, and leave the turns,
    /// which a quiet shard never works through.
    pub(super) fn release_quiet_logs(&mut self) {
        for (_, log) in self.logs_mut().filter(|(_, log)| !log.needs_checkpoint()) {
            (log.flushing.open, log.flushing.is_waiting_turn) = (None, false);
        }
        let mut turns = std::mem::take(&mut self.flush.turns);
        turns.retain(|&key| self.get(key).is_some_and(|log| log.flushing.is_waiting_turn));
        self.flush.turns = turns;
        self.release_unused_allocations();
    }

    pub(super) fn retry_flushes(&mut self) {
        for key in std::mem::take(&mut self.flush.stalled) {
            self[key].flushing.is_running = false;
            self.flush_soon(key);
        }
    }

    pub(super) fn trim_cache(&mut self) {
        while let Some(&(at, key, end)) = self.flush.cached.front()
            && (at + CACHE_TIME < self.now
                || self.flush.cached_bytes > self.flush.limits.cached_bytes)
        {
            self.flush.cached.pop_front();
            if let Some((log, queue)) = self.with_queue(key) {
                queue.cached_bytes -= log.tail.evict(end);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Done,
    Stalled,
}

impl Storage {
    pub(super) async fn flush_forever(&self) -> io::Result<()> {
        let mut running = FuturesUnordered::new();
        std::future::poll_fn(|cx| {
            loop {
                while running.len() < IN_FLIGHT_MAX
                    && let Some(job) = self.store().next_job()
                {
                    running.push(async move { (self.run_job(&job).await, job) });
                }
                let Poll::Ready(Some((outcome, job))) = running.poll_next_unpin(cx) else {
                    self.store().flush.work.register(cx.waker());
                    return Poll::Pending;
                };
                let outcome = match outcome {
                    Err(error) if is_out_of_space(&error) => {
                        self.store().note_refused_write(&error);
                        Outcome::Stalled
                    }
                    outcome => outcome?,
                };
                self.store().finish_job(job, outcome);
            }
        })
        .await
    }

    /// Waits until all that the log had journaled below `ticket` is in its files.
    pub(super) async fn flush_below(&self, key: LogKey, ticket: Ticket) {
        if let Some((log, queue)) = self.store().with_queue(key) {
            log.flushing.demanded_below = log.flushing.demanded_below.max(ticket);
            queue.consider(key, log);
        }
        let oldest = |store: &Store| store.get(key).and_then(Log::oldest_unflushed);
        self.until(|store| oldest(store).is_none_or(|oldest| oldest >= ticket)).await;
    }

    /// Waits until all that the log holds now is in its files.
    pub(super) async fn flush_all(&self, key: LogKey) {
        self.store().seal(key);
        let ticket = self.store().journal.want_sync();
        self.flush_below(key, ticket).await;
    }

    async fn run_job(&self, job: &Job) -> io::Result<Outcome> {
        let directory = self.layout.directory(&self.store()[job.key]);
        match &job.step {
            Step::Write { last_block, runs, must_sync } => {
                let opened = self.open_segment(job.key, &directory, runs[0].segment).await;
                let Some(file) = opened? else { return Ok(Outcome::Stalled) };
                let (start, len) =
                    (runs[0].position, runs.iter().map(|run| run.bytes.len() as u64));
                let bytes = start..start + len.sum::<u64>();
                self.allocate_ahead(job.key, (runs[0].segment, &file), bytes).await?;
                let parts = [last_block].into_iter().chain(runs.iter().map(|run| &run.bytes));
                file.clone().write_parts(block_start(start), parts.cloned().collect()).await?;
                self.list_unsynced(job.key, runs[0].segment, file.clone(), runs[0].position == 0);
                if *must_sync {
                    // Whatever its cause, a failed sync must not pass for something to try again.
                    file.sync().await.map_err(io::Error::other)?;
                    if !self.sync_name(job.key, &directory, runs[0].segment).await? {
                        return Ok(Outcome::Stalled);
                    }
                }
            }
            Step::Files(FileWork::Trim { segment, bytes }) => {
                let opened = self.open_segment(job.key, &directory, *segment).await;
                let Some(file) = opened? else { return Ok(Outcome::Stalled) };
                file.clone().set_len(*bytes).await?;
                self.store()[job.key].flushing.allocation.take_if(|of| of.segment == *segment);
                self.list_unsynced(job.key, *segment, file, true);
            }
            Step::Files(FileWork::Release) => {
                let allocation = self.store()[job.key].flushing.allocation;
                let Some(Allocation { segment, filled, .. }) = allocation else {
                    return Ok(Outcome::Done);
                };
                let opened = self.open_segment(job.key, &directory, segment).await;
                let Some(file) = opened? else { return Ok(Outcome::Stalled) };
                // Recovery takes either length, so this needs no sync.
                file.set_len(filled).await?;
                self.store()[job.key].flushing.allocation = None;
            }
            // Until it owns the directory, whatever is there is another topic's.
            Step::Files(_) if !self.store()[job.key].flushing.owns_directory => {}
            Step::Files(FileWork::RemoveLog) => {
                self.disk.remove(&directory).await?;
                self.root_changed.set(true);
                // The name's next log may go to another root, and a power cut must not leave both.
                if self.layout.roots.len() > 1 {
                    let synced = self.patiently(|disk| disk.sync_dir(root_above(&directory))).await;
                    synced.map_err(io::Error::other)?;
                }
            }
            &Step::Files(FileWork::SetAside { deletion }) => {
                // Whatever its cause, a failed sync must not pass for something to try again.
                self.move_aside(job.key, &directory, deletion).await.map_err(io::Error::other)?;
            }
            &Step::Files(FileWork::RemoveSegment(base)) => {
                self.disk.remove(&segment_path(&directory, base)).await?;
                self.disk.remove(&index_path(&directory, base)).await?;
                self.note_name_change(job.key, base);
            }
            &Step::Files(FileWork::Retire(base)) => {
                let (from, to) = (segment_path(&directory, base), retired_path(&directory, base));
                rename_if_there(&*self.disk, &from, &to).await?;
                self.disk.remove(&index_path(&directory, base)).await?;
                self.note_name_change(job.key, base);
            }
            &Step::Files(FileWork::RemoveRetired(base)) => {
                self.disk.remove(&retired_path(&directory, base)).await?;
            }
            &Step::Files(FileWork::Swap(id)) => {
                let (from, to) = (draft_path(&directory, id), segment_path(&directory, id.base));
                rename_if_there(&*self.disk, &from, &to).await?;
                self.note_name_change(job.key, id.base);
            }
        }
        Ok(Outcome::Done)
    }

    /// The segment's name now stands for another file, or for none.
    fn note_name_change(&self, key: LogKey, base: Offset) {
        let flushing = &mut self.store()[key].flushing;
        flushing.open.take_if(|(open, _)| *open == base);
        flushing.bypass.named.take_if(|named| *named == base);
        flushing.allocation.take_if(|of| of.segment == base);
    }

    /// Opens a segment for writing. `None` means "later": its directory is still an older
    /// topic's, or there is no descriptor to be had.
    async fn open_segment(
        &self,
        key: LogKey,
        directory: &Path,
        base: Offset,
    ) -> io::Result<Option<Rc<dyn File>>> {
        if let Some((open, file)) = &self.store()[key].flushing.open
            && *open == base
        {
            return Ok(Some(file.clone()));
        }
        if !self.store()[key].flushing.owns_directory {
            match self.disk.create_dir(directory).await {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
                created => created?,
            }
            self.store()[key].flushing.owns_directory = true;
            self.root_changed.set(true);
        }
        match self.disk.open(&segment_path(directory, base), Mode::Write).await {
            Err(error) if is_out_of_descriptors(&error) => {
                self.store().close_segments();
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// Called after the write, so that a checkpoint that runs meanwhile cannot overlook it.
    fn list_unsynced(&self, key: LogKey, base: Offset, file: Rc<dyn File>, may_be_new: bool) {
        let mut store = self.store();
        let flushing = &mut store[key].flushing;
        flushing.directory_changed |= may_be_new;
        if !flushing.unsynced.contains(&base) {
            flushing.unsynced.push(base);
        }
        flushing.open = Some((base, file));
        if !std::mem::replace(&mut flushing.is_listed_open, true) {
            store.flush.kept_open.push_back(key);
            let most = store.flush.kept_open_max;
            store.keep_segments_open(most);
        }
    }
}

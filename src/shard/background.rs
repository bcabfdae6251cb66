//! Runs work on old records so that it leaves the core and the disk to producers.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::pace::{Pace, Traffic};
use super::state::Shard;
use crate::ids::Offset;
use crate::log::{Limit, LogKey, ReadError, Records};
use crate::runtime::{Runtime, RuntimeExt};

/// How many reads of old records may be with the disk at once.
const DEPTH: usize = 4;

pub(super) struct Background {
    depth: Semaphore,
    pub pace: RefCell<Pace>,
}

impl Background {
    pub fn new(percent: u32, now: Instant) -> Self {
        Self { depth: Semaphore::new(DEPTH), pace: RefCell::new(Pace::new(percent, now)) }
    }

    /// Accounts for a step that has just ended, and returns when its worker may take the next.
    pub fn book(&self, started: Instant, bytes: usize, now: Instant) -> Instant {
        self.pace.borrow_mut().book(started, bytes, now)
    }

    pub fn is_too_slow(&self, took: Duration, bytes: usize) -> bool {
        self.pace.borrow().is_too_slow(took, bytes)
    }

    pub fn step_bytes(&self) -> Option<usize> {
        self.pace.borrow().step_bytes()
    }
}

/// A shard's [`Traffic`] as of its last tick, for the others to read at theirs.
#[derive(Default)]
pub(super) struct PostedTraffic {
    live_bytes_per_second: AtomicU64,
    workers: AtomicU64,
}

impl<R: Runtime> Shard<R> {
    /// Runs work on old records at low priority, a few at a time.
    pub async fn in_background<T: 'static, F: Future<Output = T> + 'static>(
        self: &Rc<Self>,
        work: impl FnOnce(Rc<Self>) -> F,
    ) -> T {
        let (shard, work) = (self.clone(), work(self.clone()));
        let task = async move {
            let _permit = shard.background.depth.acquire().await;
            work.await
        };
        let runtime = self.runtime.clone();
        self.runtime.spawn_task(async move { runtime.after_others(task).await }).await
    }

    /// Reads old records for a consumer, at the pace that producers allow. It spends `patience` on
    /// its rests, and returns what it has once that is gone.
    pub async fn read_paced(
        self: &Rc<Self>,
        key: LogKey,
        from: Offset,
        limit: Limit,
        patience: &mut Duration,
    ) -> Result<Records, ReadError> {
        let mut records = Records { next: from, ..Records::default() };
        loop {
            let (from, left) = (records.next, limit.bytes - records.len);
            let bytes = self.background.step_bytes().map_or(left, |step| step.min(left));
            let (is_last, is_first) = (bytes == left, records.len == 0);
            let may_exceed = is_first && limit.at_least_one;
            let step = Limit { bytes, at_least_one: may_exceed || !is_last, ..limit };
            let reading = |shard: Rc<Self>| async move {
                let started = shard.runtime.now();
                let read = shard.storage.read_for_consumer(key, from, step).await;
                let len = read.as_ref().map_or(0, |read| read.len);
                (read, shard.background.book(started, len, shard.runtime.now()))
            };
            let (read, rested) = self.in_background(reading).await;
            if let Some(rest) = rested.checked_duration_since(self.runtime.now()) {
                *patience = patience.saturating_sub(rest);
                self.runtime.sleep_until(rested).await;
            }
            let read = match read {
                // The next fetch gets it, and may wait for records to follow.
                Ok(read) if read.is_empty_batch() && !is_first => return Ok(records),
                Ok(read) if read.len > 0 && (read.len <= left || may_exceed) => read,
                Err(error) if is_first => return Err(error),
                // The next fetch meets the error, after the records before it.
                _ => return Ok(records),
            };
            records.parts.extend(read.parts);
            (records.len, records.next) = (records.len + read.len, read.next);
            let is_rest_hot = self.storage.store().get(key).is_none_or(|log| log.is_hot(read.next));
            // Another batch that is larger than a step could be read only to be dropped.
            let is_full = records.len + if read.len > bytes { read.len } else { 1 } > limit.bytes;
            let is_done = is_last || is_rest_hot || is_full || records.next >= limit.end;
            if is_done || patience.is_zero() {
                return Ok(records);
            }
        }
    }

    pub(super) fn review_pace(&self, now: Instant) {
        let live_bytes = self.replicas().awaited_bytes();
        let mut pace = self.background.pace.borrow_mut();
        let (own, posted) = (pace.tick(live_bytes, now), &self.mailboxes[self.index].traffic);
        posted.live_bytes_per_second.store(own.live_bytes_per_second, Ordering::Relaxed);
        posted.workers.store(own.workers, Ordering::Relaxed);
        pace.node = Traffic::default();
        for posted in self.mailboxes.iter().map(|mailbox| &mailbox.traffic) {
            pace.node.live_bytes_per_second += posted.live_bytes_per_second.load(Ordering::Relaxed);
            pace.node.workers += posted.workers.load(Ordering::Relaxed);
        }
    }
}

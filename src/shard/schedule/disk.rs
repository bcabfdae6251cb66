//! The disk scheduler. It runs the work on old records so that commits hardly wait for it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::sync::Semaphore;

use super::read_ahead::{Ahead, ReadAhead};
use super::shares::{Class, STEP_BYTES_MIN, SharedLoad, Shares};
use crate::ids::Offset;
use crate::log::{Limit, LogKey, ReadError, Records, Storage};
use crate::runtime::{Runtime, RuntimeExt, Task};

/// How many jobs may be with one disk at once.
pub const QUEUE_DEPTH: usize = 8;
/// The kernel takes about half a millisecond to copy this much into a socket.
const SEND_BYTES_MAX: usize = 2 << 20;
/// No disk answers a lone read at this rate, in bytes a second. The page cache does.
const CACHED_RATE_MIN: f64 = 1.5e9;

pub struct DiskScheduler<R> {
    runtime: R,
    storage: Rc<Storage>,
    /// One for each volume, so that jobs which hang on one disk hold up no other.
    queues: Vec<Semaphore>,
    shares: RefCell<Shares>,
    ahead: RefCell<ReadAhead>,
}

impl<R: Runtime> DiskScheduler<R> {
    pub(crate) fn new(
        runtime: R,
        storage: Rc<Storage>,
        background_percent: u32,
        read_ahead_bytes: usize,
    ) -> Self {
        let shares = RefCell::new(Shares::new(background_percent, runtime.now()));
        let ahead = RefCell::new(ReadAhead::new(read_ahead_bytes));
        let volumes = 0..storage.disks().volume_count();
        let queues = volumes.map(|_| Semaphore::new(QUEUE_DEPTH)).collect();
        Self { runtime, storage, queues, shares, ahead }
    }

    /// Runs `job` once the queue of the log's disk has a place for it. A job that is never
    /// [charged](Self::charge) is in effect [`Class::Urgent`].
    pub async fn run<T: 'static>(
        self: &Rc<Self>,
        key: LogKey,
        job: impl AsyncFnOnce(&Storage) -> T + 'static,
    ) -> T {
        // The job finds out for itself that its log is gone.
        let volume = self.storage.store().get(key).map_or(0, |log| log.volume());
        self.start(volume, job).await
    }

    /// Queues `job` for a volume. Whenever it is woken, all other ready tasks go first.
    pub fn start<T: 'static>(
        self: &Rc<Self>,
        volume: usize,
        job: impl AsyncFnOnce(&Storage) -> T + 'static,
    ) -> Task<T> {
        let this = self.clone();
        let task = async move {
            let queued = async {
                let _place = this.queues[volume].acquire().await;
                job(&this.storage).await
            };
            this.runtime.after_others(queued).await
        };
        self.runtime.spawn_task(task)
    }

    /// The size of the class's next step, or `None` if it may run at full speed.
    pub fn step_bytes(&self, class: Class) -> Option<usize> {
        self.shares.borrow().step_bytes(class)
    }

    /// How much of a connection's `unsent` bytes may go to its socket before others have a turn.
    #[inline]
    pub fn send_step_bytes(&self, unsent: usize) -> usize {
        if unsent <= STEP_BYTES_MIN {
            return unsent;
        }
        self.step_bytes(Class::Fetch).unwrap_or(SEND_BYTES_MAX)
    }

    /// How many partitions one fetch may read at a time.
    pub fn reads_at_once(&self) -> usize {
        if self.step_bytes(Class::Fetch).is_some() { 1 } else { QUEUE_DEPTH }
    }

    /// Charges a step that has just ended, and returns when its worker may take the next.
    pub fn charge(&self, class: Class, bytes: usize, started: Instant) -> Instant {
        self.shares.borrow_mut().charge(class, bytes, started, self.runtime.now())
    }

    /// Whether the step that has just ended was so slow that its worker must become urgent.
    pub fn is_falling_behind(&self, class: Class, bytes: usize, started: Instant) -> bool {
        self.shares.borrow().is_falling_behind(class, self.runtime.now() - started, bytes)
    }

    /// Whether producers have lately written to any shard of the node.
    pub fn has_producers(&self) -> bool {
        self.shares.borrow().has_producers()
    }

    /// Publishes this shard's load in `own`, and takes the node's from `all`. Reads may be kept in
    /// `spare_bytes` of memory until the next tick.
    pub fn tick<'a>(
        &self,
        (produced_bytes, now): (u64, Instant),
        spare_bytes: usize,
        own: &SharedLoad,
        all: impl Iterator<Item = &'a SharedLoad>,
    ) {
        let mut shares = self.shares.borrow_mut();
        own.set(shares.measure(produced_bytes, now));
        shares.set_node_load(all.map(SharedLoad::get).sum());
        self.storage.store().allow_read_ahead(shares.step_bytes(Class::Fetch).is_none());
        self.ahead.borrow_mut().tick(now, spare_bytes);
    }

    /// Starts a read that a consumer is about to ask for, unless producers would notice it.
    pub fn read_ahead(self: &Rc<Self>, key: LogKey, from: Offset, limit: Limit) {
        self.start_shared_read(key, from, Limit { at_least_one: false, ..limit });
    }

    /// Returns whether it has started the read, which any consumer can then find.
    fn start_shared_read(self: &Rc<Self>, key: LogKey, from: Offset, limit: Limit) -> bool {
        let store = self.storage.store();
        let Some(log) = store.get(key).filter(|log| !log.is_hot(from)) else { return false };
        let is_allowed = self.step_bytes(Class::Fetch).is_none()
            && self.ahead.borrow_mut().admit(key, from, limit.bytes);
        if is_allowed {
            let job = async move |it: &Storage| it.read_for_consumer(key, from, limit).await;
            let read = self.start(log.volume(), job);
            self.ahead.borrow_mut().add(Ahead {
                key,
                from,
                log_version: log.version(),
                limit_bytes: limit.bytes,
                began: self.runtime.now(),
                is_used: false,
                records: read.map(Result::ok).boxed_local().shared(),
            });
        }
        is_allowed
    }

    /// Whether more than `bytes` are being read ahead from here. They are better left for the next
    /// reply than cut to fit this one.
    pub fn is_read_ahead_beyond(&self, key: LogKey, from: Offset, bytes: usize) -> bool {
        self.ahead.borrow().limit_bytes_of(key, from).is_some_and(|ahead| ahead > bytes)
    }

    /// Joins a read of the same records, or starts a large one so that others can. `None` unless the
    /// records are what a read would find now.
    async fn share_read(
        self: &Rc<Self>,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Option<Records> {
        let is_own = limit.bytes >= STEP_BYTES_MIN && self.start_shared_read(key, from, limit);
        let ahead = self.ahead.borrow_mut().find(key, from);
        let ahead = ahead.filter(|ahead| ahead.limit_bytes >= limit.bytes)?;
        let records = ahead.records.await?;
        if is_own {
            if records.len > limit.bytes {
                self.ahead.borrow_mut().forget(key, from);
            }
            return Some(records);
        }
        let store = self.storage.store();
        let log = store.get(key).filter(|log| log.version() == ahead.log_version)?;
        let is_whole = records.len > 0 && !records.is_empty_batch();
        let fits = records.len <= limit.bytes && records.next <= limit.end;
        (is_whole && fits && from >= log.start()).then_some(records)
    }

    /// Reads old records for a consumer, in steps of [`Class::Fetch`]. The rests between them are
    /// taken from `rest_left`, and when that runs out it returns what it has.
    pub async fn read_for_consumer(
        self: &Rc<Self>,
        key: LogKey,
        from: Offset,
        limit: Limit,
        rest_left: &Cell<Duration>,
    ) -> Result<Records, ReadError> {
        if let Some(records) = self.share_read(key, from, limit).await {
            return Ok(records);
        }
        let mut records = Records { next: from, ..Records::default() };
        loop {
            let (from, left) = (records.next, limit.bytes - records.len);
            let bytes = self.step_bytes(Class::Fetch).map_or(left, |step| step.min(left));
            let (is_last, is_first) = (bytes == left, records.len == 0);
            let may_exceed = is_first && limit.at_least_one;
            let step = Limit { bytes, at_least_one: may_exceed || !is_last, ..limit };
            let this = self.clone();
            let job = self.run(key, async move |storage| {
                let started = this.runtime.now();
                let read = storage.read_for_consumer(key, from, step).await;
                let len = read.as_ref().map_or(0, |read| read.len);
                // A read that has left the disk alone has delayed no sync.
                let took = this.runtime.now() - started;
                let is_cached = took.as_secs_f64() * CACHED_RATE_MIN < len as f64;
                (read, if is_cached { started } else { this.charge(Class::Fetch, len, started) })
            });
            let (read, rest_end) = job.await;
            if let Some(rest) = rest_end.checked_duration_since(self.runtime.now()) {
                rest_left.update(|left| left.saturating_sub(rest));
                self.runtime.sleep_until(rest_end).await;
            }
            let read = match read {
                // An empty batch is left to the next fetch, which may wait for records to follow.
                Ok(read) if read.is_empty_batch() && !is_first => return Ok(records),
                Ok(read) if read.len > 0 && (read.len <= left || may_exceed) => read,
                Err(error) if is_first => return Err(error),
                // The records before an error are served, and the next fetch meets the error.
                _ => return Ok(records),
            };
            records.parts.extend(read.parts);
            (records.len, records.next) = (records.len + read.len, read.next);
            let is_rest_hot = self.storage.store().get(key).is_none_or(|log| log.is_hot(read.next));
            // After a batch that is larger than a step, the next may be too, and might not fit.
            let is_full = records.len + if read.len > bytes { read.len } else { 1 } > limit.bytes;
            let is_done = is_last || is_rest_hot || is_full || records.next >= limit.end;
            if is_done || rest_left.get().is_zero() {
                return Ok(records);
            }
        }
    }
}

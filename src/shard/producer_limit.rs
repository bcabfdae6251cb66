//! Bounds how many idempotent producers a shard's partitions remember.

use std::cell::Cell;
use std::time::Duration;

use super::log_walk::for_each_log;
use crate::log::Storage;
use crate::runtime::Runtime;

/// No producer is forgotten sooner to make room. Clients give up retrying after 2 to 5 minutes.
const IDLE_MIN: Duration = Duration::from_secs(15 * 60);

pub(super) struct ProducerLimit {
    pub max: usize,
    /// As of the last count.
    count: Cell<usize>,
    /// They can add producers too, and are not among the bytes that come in.
    pub markers: Cell<u64>,
}

impl ProducerLimit {
    pub fn new(max: usize) -> Self {
        Self { max, count: Cell::new(0), markers: Cell::new(0) }
    }

    pub fn is_reached(&self) -> bool {
        self.count.get() >= self.max
    }

    pub fn room(&self) -> usize {
        self.max.saturating_sub(self.count.get())
    }

    /// For producers that come too many at once to wait for the next count.
    pub fn add(&self, producers: usize) {
        self.count.update(|count| count + producers);
    }

    /// Markers may go past the limit, or a transaction whose batch it refused could not abort.
    pub fn has_room_for_markers(&self) -> bool {
        self.count.get() < 2 * self.max
    }

    pub async fn count(&self, runtime: &impl Runtime, storage: &Storage) {
        let mut count = 0;
        for_each_log(runtime, storage, |store, key, _| count += store[key].producer_count()).await;
        self.count.set(count);
    }

    /// Forgets the producers that have been idle for `idle`. While the limit is still reached, it
    /// goes on with shorter times.
    pub async fn expire(&self, runtime: &impl Runtime, storage: &Storage, mut idle: Duration) {
        loop {
            let before_ms = runtime.wall_clock_ms().saturating_sub(idle.as_millis() as i64);
            for_each_log(runtime, storage, |store, key, _| store.expire_producers(key, before_ms))
                .await;
            self.count(runtime, storage).await;
            if !self.is_reached() || idle <= IDLE_MIN {
                return;
            }
            idle = (idle / 4).max(IDLE_MIN);
        }
    }
}

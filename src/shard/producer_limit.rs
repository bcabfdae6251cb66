//! Bounds how many idempotent producers a shard's partitions remember.

use std::cell::Cell;
use std::time::Duration;

use crate::log::Store;

/// No producer is forgotten sooner to make room. Clients give up retrying after 2 to 5 minutes.
const IDLE_MIN: Duration = Duration::from_secs(15 * 60);

pub(super) struct ProducerLimit {
    pub max: usize,
    /// As of the last count.
    is_reached: Cell<bool>,
}

impl ProducerLimit {
    pub fn new(max: usize) -> Self {
        Self { max, is_reached: Cell::new(false) }
    }

    pub fn is_reached(&self) -> bool {
        self.is_reached.get()
    }

    pub fn count(&self, store: &Store) {
        let count: usize = store.logs().map(|(_, log)| log.producers().count()).sum();
        self.is_reached.set(count >= self.max);
    }

    /// Forgets the producers that have been idle for `idle`. While the limit is still reached, it
    /// goes on with shorter times.
    pub fn expire(&self, store: &mut Store, mut idle: Duration, now_ms: i64) {
        loop {
            store.expire_producers(now_ms.saturating_sub(idle.as_millis() as i64));
            self.count(store);
            if !self.is_reached() || idle <= IDLE_MIN {
                return;
            }
            idle = (idle / 4).max(IDLE_MIN);
        }
    }
}

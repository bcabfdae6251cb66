//! The tasks that apply retention and compaction, and that scrub.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::state::Shard;
use crate::log::{LogKey, ReadError, TICK};
use crate::runtime::{Runtime, RuntimeExt};

/// Compaction's map of keys may take this fraction of the shard's memory budget.
const KEY_MAP_DIVISOR: usize = 8;
/// Between slices of a compaction. A timer that is due already would not let the sockets be read.
const PAUSE: Duration = Duration::from_micros(100);
/// What a slice gets through if its records are small.
const SLICE_BYTES_MIN: usize = 32 << 10;
/// By then the logs have their roles, and a node that restarts often still gets to a check.
const FIRST_CHECK_DELAY: Duration = Duration::from_secs(30);
const PURGE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node that has just started has its replicas to bring up to date first.
const FIRST_SCRUB_DELAY: Duration = Duration::from_secs(5);

impl<R: Runtime> Shard<R> {
    pub(super) async fn enforce_retention(self: Rc<Self>) {
        let interval = self.config.retention_check_interval.max(TICK);
        self.runtime.sleep(interval.min(FIRST_CHECK_DELAY)).await;
        loop {
            self.replicas().enforce_retention(&mut self.storage.store());
            self.runtime.sleep(interval).await;
        }
    }

    /// One log at a time. It rests when there is nothing to do, or after a failure.
    pub(super) async fn compact_logs(self: Rc<Self>) {
        let mut just_compacted = BTreeSet::new();
        loop {
            let due = self.storage.store().logs_to_compact();
            // A log that is due again at once is outgrowing its passes.
            let is_paced = !due.iter().any(|key| just_compacted.contains(key));
            let mut may_rest = due.is_empty();
            just_compacted.clear();
            for key in due {
                match self.compact(key, is_paced).await {
                    Ok(()) => drop(just_compacted.insert(key)),
                    Err(ReadError::Changed) => {}
                    Err(error) => {
                        tracing::error!("cannot compact a log, and will try again: {error}");
                        may_rest = true;
                    }
                }
            }
            let rest = if may_rest { self.config.cleaner_backoff.max(TICK) } else { TICK };
            self.runtime.sleep(rest).await;
        }
    }

    async fn compact(self: &Rc<Self>, key: LogKey, is_paced: bool) -> Result<(), ReadError> {
        let memory_bytes = self.config.shard_memory_bytes / KEY_MAP_DIVISOR;
        let pass = self.in_background(|shard| async move {
            shard.storage.compact(key, memory_bytes, shard.pause_between_slices(is_paced)).await
        });
        pass.await
    }

    fn pause_between_slices(&self, is_paced: bool) -> impl AsyncFn() {
        let started = Cell::new(self.runtime.now());
        async move || {
            let rested = is_paced
                .then(|| self.background.book(started.get(), SLICE_BYTES_MIN, self.runtime.now()));
            let soonest = self.runtime.now() + PAUSE;
            self.runtime.sleep_until(rested.map_or(soonest, |rested| rested.max(soonest))).await;
            started.set(self.runtime.now());
        }
    }

    /// A task of its own, since a round of compaction can take far longer than this may wait.
    pub(super) async fn purge_logs(self: Rc<Self>) {
        loop {
            let (due, mut rest) = (self.storage.store().logs_to_purge(), PURGE_CHECK_INTERVAL);
            for key in due {
                let purge = self.in_background(|shard| async move {
                    shard.storage.purge(key, shard.pause_between_slices(true)).await
                });
                if let Err(error @ (ReadError::Damaged { .. } | ReadError::Io(_))) = purge.await {
                    tracing::warn!("cannot erase deleted records yet, and will try again: {error}");
                    rest = rest.max(self.config.cleaner_backoff);
                }
            }
            self.runtime.sleep(rest).await;
        }
    }

    pub(super) async fn scrub_logs(self: Rc<Self>) {
        let mut next = self.runtime.now() + FIRST_SCRUB_DELAY;
        loop {
            self.runtime.sleep_until(next).await;
            let round = self.storage.plan_scrub(self.shard_count());
            next = self.runtime.now() + round.period();
            // Rests count from the end of the last one, so that a step's own time is part of them.
            let rested = Cell::new(self.runtime.now());
            let pause = async |bytes| {
                let is_busy = self.background.pace.borrow().node.live_bytes_per_second > 0;
                let until = rested.get() + round.rest(bytes, is_busy);
                rested.set(until.max(self.runtime.now() + PAUSE));
                self.runtime.sleep_until(rested.get()).await;
            };
            self.runtime.after_others(self.storage.scrub(&round, pause)).await;
        }
    }
}

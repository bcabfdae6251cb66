//! The tasks that apply retention and compaction.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::state::Shard;
use super::timer::sleep_until;
use crate::log::{LogKey, ReadError, TICK};

/// Compaction's map of keys may take this fraction of the shard's memory budget.
const KEY_MAP_DIVISOR: usize = 8;
/// Between slices of a compaction. A timer that is due already would not let the sockets be read.
const PAUSE: Duration = Duration::from_micros(100);
/// What a slice gets through if its records are small.
const SLICE_BYTES_MIN: usize = 32 << 10;
/// By then the logs have their roles, and a node that restarts often still gets to a check.
const FIRST_CHECK_DELAY: Duration = Duration::from_secs(30);

impl Shard {
    pub(super) async fn enforce_retention(self: Rc<Self>) {
        let interval = self.config.retention_check_interval.max(TICK);
        sleep_until(Instant::now() + interval.min(FIRST_CHECK_DELAY)).await;
        loop {
            self.replicas().enforce_retention(&mut self.storage.store());
            sleep_until(Instant::now() + interval).await;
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
            sleep_until(Instant::now() + rest).await;
        }
    }

    async fn compact(self: &Rc<Self>, key: LogKey, is_paced: bool) -> Result<(), ReadError> {
        let memory_bytes = self.config.shard_memory_bytes / KEY_MAP_DIVISOR;
        let pass = self.in_background(|shard| async move {
            let started = Cell::new(Instant::now());
            let pause = async || {
                let rested =
                    is_paced.then(|| shard.background.book(started.get(), SLICE_BYTES_MIN));
                let soonest = Instant::now() + PAUSE;
                sleep_until(rested.map_or(soonest, |rested| rested.max(soonest))).await;
                started.set(Instant::now());
            };
            shard.storage.compact(key, memory_bytes, pause).await
        });
        pass.await
    }
}

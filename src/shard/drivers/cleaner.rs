//! The background tasks for retention, compaction, the erasure of deleted records, the rebuilding of
//! transactions that are in doubt, and the scrub.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;
use futures_util::FutureExt;
use tokio::sync::Semaphore;

use crate::log::{CleanupHost, LogKey, ReadError, Store, TICK};
use crate::runtime::{Runtime, RuntimeExt, Task};
use crate::shard::schedule::Class;
use crate::shard::state::Shard;

/// The shortest rest between two steps. A timer that is already due would not let sockets be read.
const REST_MIN: Duration = Duration::from_micros(100);
/// What a step of compaction gets through at least, if its records are small.
const STEP_BYTES_MIN: usize = 32 << 10;
/// By then the logs have their roles, and a node that restarts often still gets to a check.
const FIRST_RETENTION_DELAY: Duration = Duration::from_secs(30);
const PURGE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node that has just started must bring its replicas up to date first.
const FIRST_SCRUB_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Cleaner<R: Runtime> {
    shard: Rc<Shard<R>>,
    /// One batch at a time, which bounds their memory and leaves helper threads for other work.
    helper_thread: Rc<Semaphore>,
}

/// The host of one compaction or purge. It rests for as long as the disk scheduler asks.
struct Job<R: Runtime> {
    cleaner: Cleaner<R>,
    class: Class,
    step_started: Cell<Instant>,
}

impl<R: Runtime> CleanupHost for Job<R> {
    async fn pause(&self) {
        let Shard { runtime, disk, .. } = &*self.cleaner.shard;
        let end = disk.charge(self.class, STEP_BYTES_MIN, self.step_started.get());
        // The scheduler gives others a turn whenever a job has waited, however briefly.
        runtime.sleep_until(end).await;
        yield_now().await;
        self.step_started.set(runtime.now());
    }

    fn is_paced(&self) -> bool {
        self.cleaner.shard.disk.step_bytes(self.class).is_some()
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let _permit = self.cleaner.helper_thread.acquire().await;
        self.cleaner.shard.runtime.run_blocking(work).await
    }
}

impl<R: Runtime> Cleaner<R> {
    /// Each job is a task of its own, since a round of compaction takes longer than the others
    /// may wait.
    pub fn spawn(shard: &Rc<Shard<R>>) {
        let cleaner = Self { shard: shard.clone(), helper_thread: Rc::new(Semaphore::new(1)) };
        shard.spawn(cleaner.clone().enforce_retention());
        shard.spawn(cleaner.clone().compact_logs());
        shard.spawn(cleaner.clone().purge_and_rebuild_logs());
        shard.spawn(cleaner.scrub_logs());
    }

    async fn enforce_retention(self) {
        let shard = &self.shard;
        let interval = shard.config.retention_check_interval.max(TICK);
        shard.runtime.sleep(interval.min(FIRST_RETENTION_DELAY)).await;
        loop {
            shard
                .for_each_log(|store, key, _| shard.replicas().enforce_retention(store, key))
                .await;
            shard.runtime.sleep(interval).await;
        }
    }

    /// Compacts one log at a time, and backs off when none is due or one has failed.
    async fn compact_logs(self) {
        let (shard, mut just_compacted) = (&self.shard, BTreeSet::new());
        loop {
            let due = self.logs_to_compact().await;
            // If a log is due again at once, compaction has fallen behind the producers.
            let is_behind = due.iter().any(|key| just_compacted.contains(key));
            let class = if is_behind { Class::Urgent } else { Class::Cleanup };
            let mut backs_off = due.is_empty();
            just_compacted.clear();
            for key in due {
                match self.compact(key, class).await {
                    Ok(()) => drop(just_compacted.insert(key)),
                    Err(ReadError::Changed) => {}
                    Err(error) => {
                        tracing::error!("cannot compact a log, and will try again: {error}");
                        backs_off = true;
                    }
                }
            }
            let pause = if backs_off { shard.config.cleaner_backoff.max(TICK) } else { TICK };
            shard.runtime.sleep(pause).await;
        }
    }

    /// The dirtiest first.
    async fn logs_to_compact(&self) -> Vec<LogKey> {
        let mut due = Vec::<(f64, LogKey)>::new();
        let rate = |store: &mut Store, key, _| {
            due.extend(store.dirty_ratio_if_due(key).map(|ratio| (ratio, key)));
        };
        self.shard.for_each_log(rate).await;
        due.sort_by(|a, b| b.0.total_cmp(&a.0));
        due.into_iter().map(|(_, key)| key).collect()
    }

    async fn compact(&self, key: LogKey, class: Class) -> Result<(), ReadError> {
        let (this, map_bytes) = (self.clone(), self.shard.memory.plan.key_map_bytes);
        let pass = self.shard.disk.run(key, async move |storage| {
            storage.compact(key, map_bytes, &this.into_job(class)).await
        });
        pass.await
    }

    fn into_job(self, class: Class) -> Job<R> {
        Job { step_started: Cell::new(self.shard.runtime.now()), cleaner: self, class }
    }

    /// One walk finds the work of both kinds, since an idle shard would notice a second. Neither
    /// kind waits for the other.
    async fn purge_and_rebuild_logs(self) {
        let runtime = &self.shard.runtime;
        let (mut purging, mut rebuilding) = (None::<Task<()>>, None::<Task<()>>);
        loop {
            let (mut due, mut in_doubt) = (Vec::<LogKey>::new(), Vec::<LogKey>::new());
            let visit = |store: &mut Store, key, _| {
                due.extend(store.is_purge_due(key).then_some(key));
                in_doubt.extend(store.is_rebuild_due(key).then_some(key));
            };
            purging.take_if(|task| task.now_or_never().is_some());
            rebuilding.take_if(|task| task.now_or_never().is_some());
            self.shard.for_each_log(visit).await;
            if purging.is_none() && !due.is_empty() {
                purging = Some(runtime.spawn_task(self.clone().purge_logs(due)));
            }
            if rebuilding.is_none() && !in_doubt.is_empty() {
                rebuilding = Some(runtime.spawn_task(self.clone().rebuild_transactions(in_doubt)));
            }
            runtime.sleep(PURGE_CHECK_INTERVAL).await;
        }
    }

    async fn purge_logs(self, keys: Vec<LogKey>) {
        let (shard, mut has_failed) = (&self.shard, false);
        for key in keys {
            let this = self.clone();
            let purge = shard.disk.run(key, async move |storage| {
                storage.purge(key, &this.into_job(Class::Cleanup)).await
            });
            if let Err(error @ (ReadError::Damaged { .. } | ReadError::Io(_))) = purge.await {
                tracing::warn!("cannot erase deleted records yet, and will try again: {error}");
                has_failed = true;
            }
        }
        if has_failed {
            shard.runtime.sleep(shard.config.cleaner_backoff).await;
        }
    }

    async fn rebuild_transactions(self, keys: Vec<LogKey>) {
        for key in keys {
            let rebuild = self
                .shard
                .disk
                .run(key, async move |storage| storage.rebuild_transactions(key).await);
            match rebuild.await {
                Ok(()) => self.shard.replicas().wake_watchers(key),
                Err(ReadError::Changed) => {}
                Err(error) => {
                    tracing::warn!(
                        "cannot read a log's transactions yet, and will try again: {error}"
                    )
                }
            }
        }
    }

    /// The scrub has a rate of its own, which follows from the time that a round may take.
    async fn scrub_logs(self) {
        let (shard, runtime) = (&self.shard, &self.shard.runtime);
        let mut next = runtime.now() + FIRST_SCRUB_DELAY;
        loop {
            runtime.sleep_until(next).await;
            let mut round = shard.storage.new_scrub();
            shard.for_each_log(|store, key, _| round.add(key, &store[key])).await;
            next = runtime.now() + round.period();
            // Each rest counts from the end of the last, so that it includes the step's own time.
            let rest_end = Cell::new(runtime.now());
            let rest = async |bytes| {
                let end = rest_end.get() + round.rest(bytes, shard.disk.has_producers());
                rest_end.set(end.max(runtime.now() + REST_MIN));
                runtime.sleep_until(rest_end.get()).await;
            };
            runtime.after_others(shard.storage.scrub(&round, rest)).await;
        }
    }
}

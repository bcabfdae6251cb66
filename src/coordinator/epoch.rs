//! One partition's state machine, from its load to the end of the leader epoch.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::FutureExt;
use futures_util::task::AtomicWaker;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::host::{CoordinatorHost, Leadership, LogRead, LogStatus};
use super::loader::Loader;
use super::machine::{Activity, StateMachine, TurnContext};
use crate::ids::{Offset, TopicId};

/// How much of the log is replayed before other tasks get to run.
const LOAD_STEP_BYTES: usize = 128 << 10;
/// Between the steps of a load, and between timed turns. A timer that is due would not yield.
const STEP_PAUSE: Duration = Duration::from_micros(100);
const LOAD_RETRY_PAUSE: Duration = Duration::from_secs(5);
const REPLICATION_POLL_MAX: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How long an append may wait for the replicas.
    pub commit_timeout: Duration,
    /// Memory for each [`Activity`], over all of a driver's partitions.
    pub active_bytes: usize,
    pub idle_bytes: usize,
}

/// The limits of a driver's partitions, and how much memory they use together.
pub(super) struct Shared {
    limits: Limits,
    /// By [`Activity`].
    used_bytes: [Cell<usize>; 2],
}

impl Shared {
    pub fn new(limits: Limits) -> Self {
        Self { limits, used_bytes: Default::default() }
    }

    pub fn memory_bytes(&self) -> usize {
        self.used_bytes.iter().map(Cell::get).sum()
    }

    fn spare_bytes(&self, kind: Activity) -> usize {
        let limit = match kind {
            Activity::Active => self.limits.active_bytes,
            Activity::Idle => self.limits.idle_bytes,
        };
        limit.saturating_sub(self.used_bytes[kind as usize].get())
    }
}

pub(super) struct CoordinatorEpoch<M> {
    leadership: Leadership,
    shared: Rc<Shared>,
    /// `None` while it loads, and once the epoch has ended.
    machine: RefCell<Option<M>>,
    /// The task that waits for the machine's next deadline.
    timer: AtomicWaker,
    /// Its part of [`Shared::used_bytes`], as of its last turn.
    counted_bytes: [Cell<usize>; 2],
    is_failing: Cell<bool>,
}

impl<M: StateMachine> CoordinatorEpoch<M> {
    pub fn new(leadership: Leadership, shared: Rc<Shared>) -> Self {
        let (machine, timer, counted_bytes, is_failing) = Default::default();
        Self { leadership, shared, machine, timer, counted_bytes, is_failing }
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.get()
    }

    /// Unloads the machine and returns `None` if the leader epoch has ended.
    pub fn check_leadership(&self, host: &impl CoordinatorHost) -> Option<LogStatus> {
        let log = host.log_status(self.leadership);
        if log.is_none() {
            self.machine.take();
            self.count_memory(|_| 0);
            self.timer.wake();
        }
        log
    }

    pub fn on_topics_deleted(&self, now: Instant) {
        if let Some(machine) = &mut *self.machine.borrow_mut() {
            machine.on_topics_deleted(now);
            self.timer.wake();
        }
    }

    /// `None` while the machine loads, and once the epoch has ended.
    pub fn turn<T>(
        self: &Rc<Self>,
        host: &impl CoordinatorHost,
        work: impl FnOnce(&mut M::Turn<'_>) -> T,
    ) -> Option<T> {
        let log = self.check_leadership(host)?;
        let mut machine = self.machine.borrow_mut();
        let machine = machine.as_mut()?;
        let before = machine.next_deadline();
        let result = self.with_context(host, log, |now, now_ms, context| {
            work(&mut machine.turn(now, now_ms, context))
        });
        self.count_memory(|kind| machine.memory_bytes(kind));
        self.is_failing.set(machine.withholds_state());
        if machine.next_deadline().is_some_and(|next| before.is_none_or(|at| next < at)) {
            self.timer.wake();
        }
        Some(result)
    }

    /// If `work` appends, the machine gets another turn once that is replicated or has failed.
    fn with_context<T, H: CoordinatorHost>(
        self: &Rc<Self>,
        host: &H,
        log: LogStatus,
        work: impl FnOnce(Instant, i64, &mut dyn TurnContext) -> T,
    ) -> T {
        let (now, leadership, shared) = (host.now(), self.leadership, &*self.shared);
        let mut context = Context { host, leadership, shared, log, now, last_commit: None };
        let result = work(now, host.wall_clock_ms(), &mut context);
        if let Some(commit) = context.last_commit {
            host.spawn(self.clone().turn_after(host.clone(), commit));
        }
        result
    }

    async fn turn_after<H: CoordinatorHost>(self: Rc<Self>, host: H, commit: H::Commit) {
        commit.await;
        self.turn(&host, |_| ());
    }

    fn count_memory(&self, bytes_of: impl Fn(Activity) -> usize) {
        for kind in [Activity::Active, Activity::Idle] {
            let (bytes, used) = (bytes_of(kind), &self.shared.used_bytes[kind as usize]);
            used.set(used.get() + bytes - self.counted_bytes[kind as usize].replace(bytes));
        }
    }

    /// Loads the machine, then gives it a turn at each deadline until the epoch ends.
    pub async fn run(self: Rc<Self>, host: impl CoordinatorHost, config: M::Config) {
        let Some((loader, log)) = self.load(&host).await else { return };
        let start = |now, now_ms, context: &mut dyn TurnContext| {
            loader.finish(config, now, now_ms, context)
        };
        self.machine.replace(Some(self.with_context(&host, log, start)));
        let next_deadline = || self.machine.borrow().as_ref().map(M::next_deadline);
        while self.turn(&host, |_| ()).is_some() {
            let armed = next_deadline().flatten();
            let moved = poll_fn(|cx| {
                self.timer.register(cx.waker());
                if next_deadline() == Some(armed) { Poll::Pending } else { Poll::Ready(()) }
            });
            match armed {
                Some(at) => moved.or(host.sleep_until(at.max(host.now() + STEP_PAUSE))).await,
                None => moved.await,
            }
        }
    }

    /// Replays the whole log. `None` if the epoch ended first.
    async fn load(&self, host: &impl CoordinatorHost) -> Option<(Loader<M>, LogStatus)> {
        let (leadership, mut loader) = (self.leadership, Loader::default());
        let name = format!("{}-{}", M::TOPIC, leadership.id.index);
        let LogStatus { start: mut from, end, .. } = host.log_status(leadership)?;
        while from < end {
            // The start moves only if the topic's cleanup policy has been changed to delete.
            let offsets = from.max(host.log_status(leadership)?.start)..end;
            let reader = host.clone();
            let replay = async move {
                (replay_step(&reader, leadership, &mut loader, offsets).await, loader)
            };
            let step;
            (step, loader) = host.in_background(leadership, replay).await;
            // A read that must be repeated has loaded nothing.
            if !step.as_ref().is_ok_and(|&next| next == from) {
                self.is_failing.set(step.is_err());
            }
            match step {
                Ok(next) => from = next,
                Err(error) => {
                    tracing::error!("cannot load {name}, and will retry: {error}");
                    host.sleep_until(host.now() + LOAD_RETRY_PAUSE).await;
                }
            }
            host.sleep_until(host.now() + STEP_PAUSE).await;
        }
        // Records above the high watermark may have been acknowledged by the last leader, or may
        // yet be lost. Neither showing nor hiding them is safe, so they must be replicated first.
        let mut pause = Duration::from_millis(1);
        while host.log_status(leadership)?.replicated < end {
            host.sleep_until(host.now() + pause).await;
            pause = (pause * 2).min(REPLICATION_POLL_MAX);
        }
        if loader.skipped() > 0 {
            tracing::warn!("skipped {} records of {name} in unknown formats", loader.skipped());
        }
        Some((loader, host.log_status(leadership)?))
    }
}

/// Replays the start of `offsets`, and returns the offset at which to go on.
async fn replay_step<M: StateMachine>(
    host: &impl CoordinatorHost,
    leadership: Leadership,
    loader: &mut Loader<M>,
    offsets: Range<Offset>,
) -> anyhow::Result<Offset> {
    match host.read(leadership, offsets.clone(), LOAD_STEP_BYTES).await? {
        LogRead::Batches { parts, next } => {
            parts.iter().try_for_each(|part| loader.replay(part))?;
            Ok(if parts.iter().all(Bytes::is_empty) { offsets.end } else { next })
        }
        LogRead::Damaged { path, offsets: lost, bytes } => {
            let (path, first, last) = (path.display(), lost.start, lost.end - 1);
            tracing::error!("{path}: offsets {first} to {last} are damaged. {}", M::DAMAGE_ADVICE);
            loader.replay_damaged(bytes.as_deref());
            Ok(lost.end.max(offsets.start + 1))
        }
        LogRead::Retry => Ok(offsets.start),
    }
}

struct Context<'a, H: CoordinatorHost> {
    host: &'a H,
    leadership: Leadership,
    shared: &'a Shared,
    log: LogStatus,
    now: Instant,
    last_commit: Option<H::Commit>,
}

impl<H: CoordinatorHost> TurnContext for Context<'_, H> {
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError> {
        let deadline = self.now + self.shared.limits.commit_timeout;
        let (end, commit) = self.host.append(self.leadership, batch, deadline)?;
        self.last_commit = Some(commit);
        Ok(end)
    }

    fn leadership(&self) -> Leadership {
        self.leadership
    }

    fn batch_bytes_max(&self) -> usize {
        self.log.batch_bytes_max
    }

    fn is_only_replica(&self) -> bool {
        self.host.replica_count(self.leadership.id) == 1
    }

    fn replicated(&self) -> Offset {
        self.log.replicated
    }

    fn topic_id(&self, name: &str) -> Option<TopicId> {
        self.host.topic_id(name)
    }

    fn topic_name(&self, id: TopicId) -> Option<StrBytes> {
        self.host.topic_name(id)
    }

    fn random_id(&mut self) -> Uuid {
        self.host.random_id()
    }

    fn spare_bytes(&self, kind: Activity) -> usize {
        self.shared.spare_bytes(kind)
    }

    fn warn(&self, kind: &'static str, line: fmt::Arguments<'_>) {
        self.host.warn(kind, line);
    }
}

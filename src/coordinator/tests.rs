//! The driver, with a tiny state machine that is not a group, on a scripted host.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::future::{FutureExt, LocalBoxFuture};
use futures_util::stream::{FuturesUnordered, StreamExt};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::writes::{CommitQueue, append_records};
use super::*;
use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};

const TIMEOUT_MS: u64 = 5000;
const MEMORY_BYTES: usize = 10;

type Written = oneshot::Receiver<Result<(), ResponseError>>;

/// Holds one string of bytes, which is `None` while it is withheld.
struct Register {
    value: Value,
    commits: CommitQueue<oneshot::Sender<Result<(), ResponseError>>>,
    /// Values that are in the log and not replicated yet.
    logged: BTreeMap<Offset, Vec<u8>>,
    topic_deletions: usize,
}

struct Value(Option<Vec<u8>>);

impl Default for Value {
    fn default() -> Self {
        Self(Some(Vec::new()))
    }
}

impl Replay for Value {
    fn apply(&mut self, _: &[u8], value: Option<&[u8]>) -> bool {
        self.0 = value.map(Vec::from);
        true
    }

    fn withhold(&mut self, _: &[u8], _: Option<&[u8]>) -> bool {
        self.withhold_everything();
        true
    }

    fn withhold_everything(&mut self) {
        self.0 = None;
    }
}

impl StateMachine for Register {
    const TOPIC: &'static str = "__registers";
    const DAMAGE_ADVICE: &'static str = "Set the register again";

    type Config = Duration;
    type Replayed = Value;
    type Turn<'a> = (&'a mut Self, Instant, &'a mut dyn TurnContext);

    fn start(value: Value, timeout: Duration, _: Instant, _: i64, _: &mut dyn TurnContext) -> Self {
        let commits = CommitQueue::new(timeout);
        Self { value, commits, logged: BTreeMap::new(), topic_deletions: 0 }
    }

    fn turn<'a>(
        &'a mut self,
        now: Instant,
        _: i64,
        context: &'a mut dyn TurnContext,
    ) -> Self::Turn<'a> {
        for (_, value) in self.logged.extract_if(..=context.replicated(), |_, _| true) {
            self.value.0 = Some(value);
        }
        while let Some((sender, result)) = self.commits.pop(context.replicated(), now) {
            let _ = sender.send(result);
        }
        (self, now, context)
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.commits.next_deadline()
    }

    fn memory_bytes(&self, kind: Activity) -> usize {
        self.value.0.as_ref().filter(|_| kind == Activity::Idle).map_or(0, Vec::len)
    }

    fn withholds_state(&self) -> bool {
        self.value.0.is_none()
    }

    fn on_topics_deleted(&mut self, _: Instant) {
        self.topic_deletions += 1;
    }
}

#[derive(Default)]
struct Log {
    /// `None` on a follower.
    epoch: Option<i32>,
    /// One offset each.
    batches: Vec<Bytes>,
    replicated: Offset,
    /// Dropped to resolve the commits.
    commits: Vec<oneshot::Sender<()>>,
    is_unreadable: bool,
    damaged: Option<Offset>,
}

struct HostState {
    now: Instant,
    logs: [Log; 2],
    timers: Vec<(Instant, Waker)>,
    spawned: Vec<LocalBoxFuture<'static, ()>>,
}

#[derive(Clone)]
struct Host(Rc<RefCell<HostState>>);

fn id(index: usize) -> PartitionId {
    PartitionId { topic: TopicId(Uuid::nil()), index: index as i32 }
}

impl Host {
    fn log(&self, id: PartitionId) -> std::cell::RefMut<'_, Log> {
        std::cell::RefMut::map(self.0.borrow_mut(), |host| &mut host.logs[id.index as usize])
    }
}

impl CoordinatorHost for Host {
    type Commit = oneshot::Receiver<()>;

    fn now(&self) -> Instant {
        self.0.borrow().now
    }

    fn wall_clock_ms(&self) -> i64 {
        0
    }

    fn random_id(&self) -> Uuid {
        Uuid::nil()
    }

    fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            if deadline <= self.now() {
                return Poll::Ready(());
            }
            self.0.borrow_mut().timers.push((deadline, cx.waker().clone()));
            Poll::Pending
        })
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.0.borrow_mut().spawned.push(task.boxed_local());
    }

    async fn in_background<T: 'static>(
        &self,
        _: Leadership,
        work: impl Future<Output = T> + 'static,
    ) -> T {
        work.await
    }

    fn warn(&self, _: &'static str, _: std::fmt::Arguments<'_>) {}

    fn topic_id(&self, _: &str) -> Option<TopicId> {
        None
    }

    fn topic_name(&self, _: TopicId) -> Option<StrBytes> {
        None
    }

    fn led_partitions(&self, topic: &str) -> Vec<Leadership> {
        assert_eq!(topic, Register::TOPIC);
        let led = |id| Some(Leadership { id, epoch: LeaderEpoch(self.log(id).epoch?) });
        (0..2).map(id).filter_map(led).collect()
    }

    fn serves_clients(&self, id: PartitionId) -> bool {
        self.log(id).epoch.is_some()
    }

    fn replica_count(&self, _: PartitionId) -> usize {
        1
    }

    fn log_status(&self, leadership: Leadership) -> Option<LogStatus> {
        let log = self.log(leadership.id);
        let (end, replicated) = (log.batches.len() as Offset, log.replicated);
        let status = LogStatus { start: 0, end, replicated, batch_bytes_max: 1000 };
        (log.epoch == Some(leadership.epoch.0)).then_some(status)
    }

    fn append(
        &self,
        leadership: Leadership,
        batch: Bytes,
        _: Instant,
    ) -> Result<(Offset, Self::Commit), ResponseError> {
        let (mut log, (sender, commit)) = (self.log(leadership.id), oneshot::channel());
        log.batches.push(batch);
        log.commits.push(sender);
        Ok((log.batches.len() as Offset, commit))
    }

    async fn read(
        &self,
        leadership: Leadership,
        offsets: Range<Offset>,
        _: usize,
    ) -> anyhow::Result<LogRead> {
        let (log, from) = (self.log(leadership.id), offsets.start);
        if log.is_unreadable {
            Err(anyhow::anyhow!("the disk is gone"))
        } else if log.damaged == Some(from) {
            Ok(LogRead::Damaged { path: "log".into(), offsets: from..from + 1, bytes: None })
        } else {
            Ok(LogRead::Batches { parts: vec![log.batches[from as usize].clone()], next: from + 1 })
        }
    }
}

struct World {
    host: Host,
    driver: Driver<Register>,
    /// Polls only the tasks that were woken, so a lost wake-up shows.
    tasks: FuturesUnordered<LocalBoxFuture<'static, ()>>,
}

impl World {
    /// Leads partition 0, and has loaded it.
    fn new() -> Self {
        let (logs, timers, spawned) = Default::default();
        let state = HostState { now: Instant::now(), logs, timers, spawned };
        let commit_timeout = Duration::from_millis(TIMEOUT_MS);
        let limits = Limits { commit_timeout, active_bytes: 0, idle_bytes: MEMORY_BYTES };
        let (host, driver) = (Host(Rc::new(state.into())), Driver::new(commit_timeout, limits));
        let mut world = Self { host, driver, tasks: FuturesUnordered::new() };
        world.lead(0, Some(0));
        world
    }

    /// Runs the tasks in steps of a millisecond.
    fn pass(&mut self, ms: u64) {
        for _ in 0..ms {
            let mut host = self.host.0.borrow_mut();
            host.now += Duration::from_millis(1);
            let now = host.now;
            host.timers.extract_if(.., |(at, _)| *at <= now).for_each(|(_, waker)| waker.wake());
            self.tasks.extend(host.spawned.drain(..));
            drop(host);
            let mut cx = Context::from_waker(Waker::noop());
            while self.tasks.poll_next_unpin(&mut cx) == Poll::Ready(Some(())) {}
        }
    }

    fn lead(&mut self, partition: usize, epoch: Option<i32>) {
        self.host.log(id(partition)).epoch = epoch;
        self.driver.on_metadata(&self.host, false);
        self.pass(10);
    }

    fn replicate(&mut self, partition: usize) {
        let mut log = self.host.log(id(partition));
        log.replicated = log.batches.len() as Offset;
        log.commits.clear();
        drop(log);
        self.pass(10);
    }

    fn set(&self, partition: usize, value: &str) -> Written {
        let (sender, written) = oneshot::channel();
        let set = self.driver.turn(&self.host, id(partition), |(register, now, context)| {
            let record = [(b"key".into(), Some(value.into()))];
            let end = append_records(*context, Register::TOPIC, format_args!("it"), 0, record);
            register.logged.insert(end.unwrap(), value.into());
            register.commits.push(end.unwrap(), *now, sender);
        });
        set.map(|()| written).unwrap()
    }

    fn get(&self, partition: usize) -> Result<String, ResponseError> {
        let value = self.driver.turn(&self.host, id(partition), |turn| turn.0.value.0.clone())?;
        Ok(value.map_or("withheld".into(), |value| String::from_utf8(value).unwrap()))
    }
}

#[test]
fn a_write_is_answered_when_it_is_replicated_or_at_its_deadline() {
    let mut world = World::new();
    let mut written = world.set(0, "a");
    world.pass(100);
    assert_eq!(written.try_recv(), Ok(None));
    world.replicate(0);
    assert_eq!(written.try_recv(), Ok(Some(Ok(()))));

    // The timer fires once for the first write, and then has nothing to wait for.
    world.pass(TIMEOUT_MS);
    let mut written = world.set(0, "b");
    world.pass(TIMEOUT_MS - 1);
    assert_eq!(written.try_recv(), Ok(None));
    world.pass(1);
    assert_eq!(written.try_recv(), Ok(Some(Err(CoordinatorNotAvailable))));
    assert_eq!(world.get(0).as_deref(), Ok("a"));
}

#[test]
fn a_new_epoch_serves_nothing_until_its_whole_log_is_replicated() {
    let mut world = World::new();
    drop(world.set(0, "a"));
    world.replicate(0);
    drop(world.set(0, "b"));
    world.lead(0, Some(1));
    world.pass(1000);
    assert_eq!(world.get(0), Err(CoordinatorLoadInProgress));
    world.replicate(0);
    world.pass(200);
    assert_eq!(world.get(0).as_deref(), Ok("b"));
}

#[test]
fn state_does_not_outlive_its_epoch_even_if_the_driver_has_not_heard_of_the_next() {
    let mut world = World::new();
    let mut written = world.set(0, "truncated");
    // Another broker led epoch 1, and this one followed it.
    *world.host.log(id(0)) = Log { epoch: Some(2), replicated: 1, ..Log::default() };
    assert_eq!(world.get(0), Err(CoordinatorLoadInProgress));
    assert_eq!(written.try_recv(), Err(oneshot::Canceled));
    world.lead(0, Some(2));
    assert_eq!(world.get(0).as_deref(), Ok(""));
}

#[test]
fn losing_a_partition_ends_its_tasks_whether_it_is_loaded_or_loading() {
    let mut world = World::new();
    drop(world.set(0, "unreplicated"));
    world.host.log(id(0)).commits.clear();
    world.lead(0, Some(1));
    world.lead(1, Some(0));
    assert_eq!((world.get(0), world.get(1)), (Err(CoordinatorLoadInProgress), Ok("".into())));
    (0..2).for_each(|partition| world.lead(partition, None));
    world.pass(200);
    assert_eq!((world.get(0), world.get(1)), (Err(NotCoordinator), Err(NotCoordinator)));
    assert!(world.tasks.is_empty());
}

#[test]
fn partitions_share_one_limit_on_memory_and_give_theirs_back() {
    let mut world = World::new();
    world.lead(1, Some(0));
    for (partition, value) in ["abc", "defg"].into_iter().enumerate() {
        drop(world.set(partition, value));
        world.replicate(partition);
    }
    let spare = |world: &World| {
        world.driver.turn_with_each(&world.host, |turn| turn.2.spare_bytes(Activity::Idle))
    };
    assert_eq!((world.driver.memory_bytes(), spare(&world)), (7, Ok(vec![3, 3])));
    world.lead(1, None);
    assert_eq!((world.driver.memory_bytes(), spare(&world)), (3, Ok(vec![7])));
}

#[test]
fn an_unreadable_log_is_reported_and_tried_again() {
    let mut world = World::new();
    drop(world.set(0, "a"));
    world.replicate(0);
    world.host.log(id(0)).is_unreadable = true;
    world.lead(0, Some(1));
    assert_eq!(world.get(0), Err(CoordinatorLoadInProgress));
    assert_eq!(world.driver.failed_partitions(), [id(0)]);
    world.host.log(id(0)).is_unreadable = false;
    world.pass(5100);
    assert_eq!((world.get(0), world.driver.failed_partitions()), (Ok("a".into()), vec![]));
}

#[test]
fn damage_withholds_what_came_before_it_and_not_what_came_after() {
    for (damaged, value, failed) in [(0, "b", vec![]), (1, "withheld", vec![id(0)])] {
        let mut world = World::new();
        drop(["a", "b"].map(|value| world.set(0, value)));
        world.replicate(0);
        world.host.log(id(0)).damaged = Some(damaged);
        world.lead(0, Some(1));
        assert_eq!((world.get(0), world.driver.failed_partitions()), (Ok(value.into()), failed));
    }
}

#[test]
fn machines_hear_of_deleted_topics() {
    let world = World::new();
    [false, true].into_iter().for_each(|deleted| world.driver.on_metadata(&world.host, deleted));
    assert_eq!(world.driver.turn(&world.host, id(0), |turn| turn.0.topic_deletions), Ok(1));
}

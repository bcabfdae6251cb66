//! Runs a group coordinator for each partition of `__consumer_offsets` that the shard leads.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::FutureExt;
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::metadata_cache::Route;
use super::state::Shard;
use crate::coordinator::group::{self, Activity, Coordinator, Host, Loader, OFFSETS_TOPIC, Turn};
use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};
use crate::log::{Disk, Limit, LogKey, Mode, ReadError, Signal};
use crate::replication::{Acks, AppendOptions, Origin, PendingAcks};
use crate::runtime::{Runtime, RuntimeExt};

/// How much of the log is replayed before other tasks get a turn.
const LOAD_STEP_BYTES: usize = 128 << 10;
/// Between the steps of a load or a sweep. A timer that is due already would not yield.
const STEP_PAUSE: Duration = Duration::from_micros(100);
/// More damage than this in one place is not looked into.
const DAMAGED_BYTES_MAX: u64 = 2 << 20;
const LOAD_RETRY_PAUSE: Duration = Duration::from_secs(5);
const REPLICATION_POLL_MAX: Duration = Duration::from_millis(200);

/// By partition index.
pub(super) type Tenures = BTreeMap<i32, Rc<Tenure>>;

/// One leader epoch of one partition. No group state outlives it.
pub(super) struct Tenure {
    id: PartitionId,
    epoch: LeaderEpoch,
    key: LogKey,
    /// `None` while it loads, and once it is over.
    coordinator: RefCell<Option<Coordinator>>,
    /// Raised when the tenure ends, or its next deadline comes nearer.
    stirred: RefCell<Signal>,
    /// The coordinator's for each [`Activity`], as of its last turn.
    memory_bytes: Cell<[usize; 2]>,
    /// Its log cannot be read, or damage to it has left some offsets unknown.
    is_failing: Cell<bool>,
}

/// The log as the coordinator sees it during one turn.
struct Desk<'a, R: Runtime> {
    shard: &'a Shard<R>,
    tenure: &'a Tenure,
    terms: AppendOptions,
    receipt: Option<PendingAcks>,
}

impl<R: Runtime> Host for Desk<'_, R> {
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError> {
        let (mut replicas, mut store) = (self.shard.replicas(), self.shard.storage.store());
        let receipt = (&*self.receipt.get_or_insert_default(), 0);
        let appended = replicas.append(&mut store, (self.tenure.id, batch), &self.terms, receipt);
        appended.map(|_| store[self.tenure.key].end()).map_err(|rejection| rejection.error)
    }

    fn batch_bytes_max(&self) -> usize {
        let replicas = self.shard.replicas();
        let config = replicas.elected(self.tenure.id, None).map(|(_, replica, _)| &replica.config);
        config.map_or(0, |config| config.max_message_bytes.min(config.segment_bytes as usize))
    }

    fn replicated(&self) -> Offset {
        self.shard.replicated(self.tenure.key)
    }

    fn topic_id(&self, name: &str) -> Option<TopicId> {
        self.shard.metadata.topic_named(name).ok().map(|entry| entry.topic.id)
    }

    fn random_id(&mut self) -> Uuid {
        self.shard.runtime.random_uuid()
    }

    fn spare_bytes(&self, kind: Activity) -> usize {
        let memory = self.shard.config.shard_memory_bytes;
        let limit = if kind == Activity::Active { memory / 8 } else { memory };
        limit.saturating_sub(self.shard.group_bytes_of(kind))
    }

    fn warn(&self, kind: &'static str, line: std::fmt::Arguments<'_>) {
        self.shard.warnings.warn(kind, line);
    }
}

impl<R: Runtime> Shard<R> {
    /// The partition that holds a group, if the offsets topic exists.
    pub fn route_group(&self, group: &str) -> Option<Route> {
        let entry = self.metadata.topic_named(OFFSETS_TOPIC).ok()?;
        let index = group::partition_for(group, entry.topic.partitions.len());
        entry.route(index).ok().map(|(route, _)| route)
    }

    /// Gives `work` a turn with the coordinator of `group`, which must be on this shard.
    pub fn coordinate<T>(
        self: &Rc<Self>,
        group: &str,
        work: impl FnOnce(&mut Turn<'_>) -> T,
    ) -> Result<T, ResponseError> {
        let route = self.route_group(group).ok_or(ResponseError::NotCoordinator)?;
        self.coordinate_partition(route.id, work)
    }

    /// Gives `work` a turn with each of the shard's coordinators.
    pub fn coordinate_all<T>(
        self: &Rc<Self>,
        mut work: impl FnMut(&mut Turn<'_>) -> T,
    ) -> Result<Vec<T>, ResponseError> {
        let led = self.led_offset_partitions().into_iter();
        led.map(|(id, ..)| self.coordinate_partition(id, &mut work)).collect()
    }

    fn coordinate_partition<T>(
        self: &Rc<Self>,
        id: PartitionId,
        work: impl FnOnce(&mut Turn<'_>) -> T,
    ) -> Result<T, ResponseError> {
        self.replicas().leading(id, None).map_err(|_| ResponseError::NotCoordinator)?;
        let tenure = self.tenures.borrow().get(&id.index).cloned();
        let outcome = tenure.and_then(|tenure| self.take_turn(&tenure, work));
        outcome.ok_or(ResponseError::CoordinatorLoadInProgress)
    }

    /// DeleteRecords for a partition of the offsets topic, which only a damaged one allows. All that
    /// its coordinator holds is written again first, and everything before that goes. Returns the
    /// log's new start.
    pub async fn delete_damaged_offsets(
        self: &Rc<Self>,
        id: PartitionId,
        deadline: Instant,
    ) -> Result<Offset, ResponseError> {
        let (key, epoch) = self.replicas().leading(id, None).map(|it| (it.0, it.1.leader_epoch))?;
        if !self.storage.store().is_damaged(key) {
            return Err(ResponseError::InvalidTopicException);
        }
        let end = self.storage.store()[key].end();
        let written = self.coordinate_partition(id, |turn| turn.write_all_again())??;
        written.await.map_err(|_| ResponseError::NotLeaderOrFollower)??;
        self.replicas().leading(id, Some(epoch))?;
        let times = (self.runtime.now(), deadline);
        let (start, receipt) =
            self.replicas().delete_records(&mut self.storage.store(), (id, Some(end)), times)?;
        self.coordinate_partition(id, |turn| turn.forget_damage())?;
        tracing::warn!("gave up the damaged records of {OFFSETS_TOPIC}-{}, as asked", id.index);
        receipt.await.pop().map_or(Ok(start), |(_, error)| Err(error))
    }

    pub(super) fn group_bytes(&self) -> usize {
        self.group_bytes_of(Activity::Active) + self.group_bytes_of(Activity::Idle)
    }

    fn group_bytes_of(&self, kind: Activity) -> usize {
        self.tenures.borrow().values().map(|tenure| tenure.memory_bytes.get()[kind as usize]).sum()
    }

    /// The led partitions of `__consumer_offsets` that refuse groups, other than while they load.
    pub(super) fn failed_coordinators(&self) -> Vec<PartitionId> {
        let tenures = self.tenures.borrow();
        tenures.values().filter(|it| it.is_failing.get()).map(|tenure| tenure.id).collect()
    }

    fn holds(&self, tenure: &Tenure) -> bool {
        self.replicas().elected(tenure.id, Some(tenure.epoch)).is_ok()
    }

    fn replicated(&self, key: LogKey) -> Offset {
        let log = &self.storage.store()[key];
        log.high_watermark().min(log.stored())
    }

    fn take_turn<T>(
        self: &Rc<Self>,
        tenure: &Rc<Tenure>,
        work: impl FnOnce(&mut Turn<'_>) -> T,
    ) -> Option<T> {
        let mut coordinator = tenure.coordinator.borrow_mut();
        if !self.holds(tenure) {
            *coordinator = None;
        }
        let coordinator = coordinator.as_mut()?;
        let before = coordinator.next_deadline();
        let result = self
            .at_desk(tenure, |now, now_ms, desk| work(&mut coordinator.turn(now, now_ms, desk)));
        let kinds = [Activity::Active, Activity::Idle];
        tenure.memory_bytes.set(kinds.map(|kind| coordinator.memory_bytes(kind)));
        tenure.is_failing.set(coordinator.has_unknown_offsets());
        if coordinator.next_deadline().is_some_and(|next| before.is_none_or(|at| next < at)) {
            tenure.stirred.borrow_mut().raise();
        }
        Some(result)
    }

    /// Whatever `work` appends brings another turn once it is replicated, or has failed.
    fn at_desk<T>(
        self: &Rc<Self>,
        tenure: &Rc<Tenure>,
        work: impl FnOnce(Instant, i64, &mut Desk<'_, R>) -> T,
    ) -> T {
        let (now, now_ms) = (self.runtime.now(), self.runtime.wall_clock_ms());
        let deadline = now + self.config.groups.commit_timeout;
        let terms =
            AppendOptions { acks: Acks::All, origin: Origin::Coordinator, now, now_ms, deadline };
        let mut desk = Desk { shard: self, tenure, terms, receipt: None };
        let result = work(now, now_ms, &mut desk);
        if let Some(receipt) = desk.receipt {
            self.spawn(self.clone().turn_after(receipt, tenure.clone()));
        }
        result
    }

    async fn turn_after(self: Rc<Self>, receipt: PendingAcks, tenure: Rc<Tenure>) {
        receipt.await;
        self.take_turn(&tenure, |_| ());
    }

    fn led_offset_partitions(&self) -> Vec<(PartitionId, LeaderEpoch, LogKey)> {
        let Ok(entry) = self.metadata.topic_named(OFFSETS_TOPIC) else { return Vec::new() };
        let replicas = self.replicas();
        let led = |index: usize| {
            let id = PartitionId { topic: entry.topic.id, index: index as i32 };
            let (key, replica, _) = replicas.elected(id, None).ok()?;
            Some((id, replica.leader_epoch, key))
        };
        (0..entry.topic.partitions.len()).filter_map(led).collect()
    }

    /// Starts and ends tenures as images come.
    pub(super) async fn follow_offsets_topic(self: Rc<Self>) {
        let mut seen = self.image();
        loop {
            self.tenures.borrow_mut().retain(|_, tenure| {
                let lasts = self.holds(tenure);
                if !lasts {
                    tenure.coordinator.take();
                    tenure.stirred.borrow_mut().raise();
                }
                lasts
            });
            for (id, epoch, key) in self.led_offset_partitions() {
                self.tenures.borrow_mut().entry(id.index).or_insert_with(|| {
                    let (coordinator, stirred, memory_bytes, is_failing) = Default::default();
                    let tenure = Rc::new(Tenure {
                        id,
                        epoch,
                        key,
                        coordinator,
                        stirred,
                        memory_bytes,
                        is_failing,
                    });
                    self.spawn(self.clone().serve_tenure(tenure.clone()));
                    tenure
                });
            }
            self.metadata.until(|image| !std::ptr::eq(image, &*seen)).await;
            let (old, now) = (std::mem::replace(&mut seen, self.image()), self.runtime.now());
            let tenures = self.tenures.borrow();
            if !tenures.is_empty() && seen.topic_changes(&old).any(|change| change.new.is_none()) {
                for tenure in tenures.values() {
                    if let Some(coordinator) = &mut *tenure.coordinator.borrow_mut() {
                        coordinator.on_topics_deleted(now);
                        tenure.stirred.borrow_mut().raise();
                    }
                }
            }
        }
    }

    async fn serve_tenure(self: Rc<Self>, tenure: Rc<Tenure>) {
        let Some(loader) = self.load(&tenure).await else { return };
        let config = self.config.groups.clone();
        let loaded = self.at_desk(&tenure, |now, ms, desk| loader.finish(config, now, ms, desk));
        tenure.coordinator.replace(Some(loaded));
        let next_deadline = || tenure.coordinator.borrow().as_ref().map(Coordinator::next_deadline);
        while self.take_turn(&tenure, |_| ()).is_some() {
            let armed = next_deadline().flatten();
            let moved = poll_fn(|cx| {
                tenure.stirred.borrow_mut().register(cx.waker());
                if next_deadline() == Some(armed) { Poll::Pending } else { Poll::Ready(()) }
            });
            match armed {
                Some(deadline) => {
                    moved
                        .or(self.runtime.sleep_until(deadline.max(self.runtime.now() + STEP_PAUSE)))
                        .await
                }
                None => moved.await,
            }
        }
    }

    /// Replays the whole log. `None` if the tenure ended first.
    async fn load(self: &Rc<Self>, tenure: &Tenure) -> Option<Loader> {
        let (key, name) = (tenure.key, format!("{OFFSETS_TOPIC}-{}", tenure.id.index));
        let bounds = || {
            let log = &self.storage.store()[key];
            (log.start(), log.end())
        };
        let (mut from, end) = self.holds(tenure).then(bounds)?;
        let loader = Rc::new(RefCell::new(Loader::default()));
        while from < end && self.holds(tenure) {
            let (shard, loader) = (self.clone(), loader.clone());
            match self.disk.run(async move |_| shard.replay(loader, key, from..end).await).await {
                Ok(next) => {
                    tenure.is_failing.set(false);
                    from = next;
                }
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(ReadError::Changed | ReadError::BeforeStart)
                    ) => {}
                Err(error) => {
                    tenure.is_failing.set(true);
                    tracing::error!("cannot load the groups in {name}, and will retry: {error}");
                    self.runtime.sleep(LOAD_RETRY_PAUSE).await;
                }
            }
            self.runtime.sleep(STEP_PAUSE).await;
        }
        // Records above the high watermark may have been acknowledged by the last leader, or may
        // yet be lost. Neither showing nor hiding them is safe, so they must be replicated first.
        let mut pause = Duration::from_millis(1);
        while self.holds(tenure) && self.replicated(key) < end {
            self.runtime.sleep(pause).await;
            pause = (pause * 2).min(REPLICATION_POLL_MAX);
        }
        let loader = loader.take();
        if loader.skipped > 0 {
            tracing::warn!("skipped {} records of {name} in unknown formats", loader.skipped);
        }
        self.holds(tenure).then_some(loader)
    }

    /// Replays the start of `offsets`, and returns where to go on.
    async fn replay(
        self: Rc<Self>,
        loader: Rc<RefCell<Loader>>,
        key: LogKey,
        offsets: Range<Offset>,
    ) -> anyhow::Result<Offset> {
        let limit = Limit { end: offsets.end, bytes: LOAD_STEP_BYTES, at_least_one: true };
        // The start moves only if the topic's cleanup policy has been changed to delete.
        let start = self.storage.store().get(key).map_or(0, |log| log.start());
        let records = match self.storage.read(key, offsets.start.max(start), limit).await {
            Err(ReadError::Damaged { path, hole }) => {
                tracing::error!(
                    "{}: offsets {} to {} are damaged. Groups go on, but a committed offset that \
                     may have been among them is not served. If no other replica repairs them, stop \
                     the node and restore the file. Or go back to the last commits that can be read, \
                     with kafka-delete-records on this partition at offset -1",
                    path.display(),
                    hole.offsets.start,
                    hole.offsets.end - 1
                );
                let bytes = read_damaged(&*self.runtime.disk(), &path, hole.bytes).await;
                loader.borrow_mut().replay_damaged(bytes.as_deref());
                return Ok(hole.offsets.end.max(offsets.start + 1));
            }
            read => read?,
        };
        for part in &records.parts {
            loader.borrow_mut().replay(part)?;
        }
        Ok(if records.len > 0 { records.next } else { offsets.end })
    }
}

async fn read_damaged(disk: &dyn Disk, path: &Path, place: Range<u64>) -> Option<Bytes> {
    let len = Some(place.end - place.start).filter(|&len| len <= DAMAGED_BYTES_MAX)? as usize;
    let file = disk.open(path, Mode::Read).await.ok()?;
    file.read(place.start, len).await.ok().filter(|bytes| bytes.len() == len)
}

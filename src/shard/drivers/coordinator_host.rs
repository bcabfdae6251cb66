//! Connects the coordinators' driver to a shard's clock, metadata and logs.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::coordinator::{CoordinatorHost, Leadership, LogRead, LogStatus};
use crate::ids::{Offset, PartitionId, TopicId};
use crate::log::{Disk, Limit, LogKey, Mode, ReadError};
use crate::replication::{Acks, AppendOptions, Origin, PendingAcks};
use crate::runtime::{Runtime, TaskKind};
use crate::shard::state::Shard;
use crate::shard::stats::CoordinatorWrite;
use crate::wire::TopicKey;

/// More damage than this in one place is not examined.
const DAMAGED_BYTES_MAX: u64 = 2 << 20;

#[derive(Clone)]
pub struct ShardHost<R: Runtime>(Rc<Shard<R>>);

impl<R: Runtime> ShardHost<R> {
    pub fn new(shard: &Rc<Shard<R>>) -> Self {
        Self(shard.clone())
    }

    /// Tells the drivers of each new image.
    pub async fn follow_images(self) {
        let (mut seen, mut were_topics_deleted) = (self.0.image(), false);
        loop {
            self.tell_drivers(were_topics_deleted);
            self.0.metadata.until(|image| !std::ptr::eq(image, &*seen)).await;
            let old = std::mem::replace(&mut seen, self.0.image());
            were_topics_deleted = seen.topic_changes(&old).any(|change| change.new.is_none());
        }
    }

    /// Has them load the partitions that the shard has come to lead, and unload the others.
    pub(super) fn tell_drivers(&self, were_topics_deleted: bool) {
        self.0.groups.on_metadata(self, were_topics_deleted);
        self.0.transactions.on_metadata(self, were_topics_deleted);
    }

    fn key(&self, Leadership { id, epoch }: Leadership) -> Result<LogKey, ResponseError> {
        self.0.replicas().elected(id, Some(epoch)).map(|(key, ..)| key)
    }
}

impl<R: Runtime> CoordinatorHost for ShardHost<R> {
    type Commit = PendingAcks;

    fn now(&self) -> Instant {
        self.0.runtime.now()
    }

    fn wall_clock_ms(&self) -> i64 {
        self.0.runtime.wall_clock_ms()
    }

    fn random_id(&self) -> Uuid {
        self.0.runtime.random_uuid()
    }

    fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> {
        self.0.runtime.sleep_until(deadline)
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.0.spawn_as(TaskKind::Coordinator, task);
    }

    async fn in_background<T: 'static>(
        &self,
        leadership: Leadership,
        work: impl Future<Output = T> + 'static,
    ) -> T {
        let Ok(key) = self.key(leadership) else { return work.await };
        self.0.disk.run(key, async move |_| work.await).await
    }

    fn warn(&self, kind: &'static str, line: fmt::Arguments<'_>) {
        self.0.warnings.warn(kind, line);
    }

    fn topic_id(&self, name: &str) -> Option<TopicId> {
        self.0.metadata.topic_named(name).ok().map(|entry| entry.topic.id)
    }

    fn topic_name(&self, id: TopicId) -> Option<StrBytes> {
        self.0.metadata.topic(&TopicKey::Id(id)).ok().map(|entry| entry.name.clone())
    }

    fn led_partitions(&self, topic: &str) -> Vec<Leadership> {
        let Ok(entry) = self.0.metadata.topic_named(topic) else { return Vec::new() };
        let replicas = self.0.replicas();
        let led = |index: usize| {
            let id = PartitionId { topic: entry.topic.id, index: index as i32 };
            let (_, replica, _) = replicas.elected(id, None).ok()?;
            Some(Leadership { id, epoch: replica.leader_epoch })
        };
        (0..entry.topic.partitions.len()).filter_map(led).collect()
    }

    fn serves_clients(&self, id: PartitionId) -> bool {
        self.0.replicas().leading(id, None).is_ok()
    }

    fn replica_count(&self, id: PartitionId) -> usize {
        self.0.image().partition(id).map_or(0, |partition| partition.replicas.len())
    }

    fn log_status(&self, Leadership { id, epoch }: Leadership) -> Option<LogStatus> {
        let replicas = self.0.replicas();
        let (key, replica, _) = replicas.elected(id, Some(epoch)).ok()?;
        let (log, config) = (&self.0.storage.store()[key], &replica.config);
        Some(LogStatus {
            start: log.start(),
            end: log.end(),
            replicated: log.high_watermark().min(log.stored()),
            batch_bytes_max: config.max_message_bytes.min(config.segment_bytes as usize),
        })
    }

    fn append(
        &self,
        leadership: Leadership,
        batch: Bytes,
        deadline: Instant,
    ) -> Result<(Offset, PendingAcks), ResponseError> {
        let (key, now, now_ms) = (self.key(leadership)?, self.now(), self.wall_clock_ms());
        let options =
            AppendOptions { acks: Acks::All, origin: Origin::Coordinator, now, now_ms, deadline };
        let (mut replicas, mut store) = (self.0.replicas(), self.0.storage.store());
        let acks = PendingAcks::default();
        let appended = replicas.append(&mut store, (leadership.id, batch), &options, (&acks, 0));
        appended.map_err(|rejection| rejection.error)?;
        let write =
            CoordinatorWrite { partition: leadership.id, appended_at: now, acks: acks.clone() };
        self.0.coordinator_writes.note(write);
        Ok((store[key].end(), acks))
    }

    async fn read(
        &self,
        leadership: Leadership,
        offsets: Range<Offset>,
        bytes: usize,
    ) -> anyhow::Result<LogRead> {
        let Ok(key) = self.key(leadership) else { return Ok(LogRead::Retry) };
        let limit = Limit { end: offsets.end, bytes, at_least_one: true };
        match self.0.storage.read(key, offsets.start, limit).await {
            Ok(read) => Ok(LogRead::Batches { parts: Vec::from_iter(read.parts), next: read.next }),
            Err(ReadError::Changed | ReadError::BeforeStart) => Ok(LogRead::Retry),
            Err(ReadError::Damaged { path, hole }) => {
                let bytes = read_damaged(&*self.0.runtime.disk(), &path, hole.bytes).await;
                Ok(LogRead::Damaged { path, offsets: hole.offsets, bytes })
            }
            Err(error) => Err(error.into()),
        }
    }
}

async fn read_damaged(disk: &dyn Disk, path: &Path, place: Range<u64>) -> Option<Bytes> {
    let len = Some(place.end - place.start).filter(|&len| len <= DAMAGED_BYTES_MAX)? as usize;
    let file = disk.open(path, Mode::Read).await.ok()?;
    file.read(place.start, len).await.ok().filter(|bytes| bytes.len() == len)
}

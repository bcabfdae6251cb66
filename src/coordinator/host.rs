//! What the driver needs from the shard that it runs on.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};

/// A partition, and the epoch in which this broker leads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leadership {
    pub id: PartitionId,
    pub epoch: LeaderEpoch,
}

#[derive(Clone, Copy, Debug)]
pub struct LogStatus {
    pub start: Offset,
    pub end: Offset,
    /// Every in-sync replica, this one included, has stored the records below this offset.
    pub replicated: Offset,
    pub batch_bytes_max: usize,
}

pub enum LogRead {
    /// Whole batches, and the offset at which to go on.
    Batches { parts: Vec<Bytes>, next: Offset },
    /// `bytes` are what the file has in place of these offsets, if they can be read.
    Damaged { path: PathBuf, offsets: Range<Offset>, bytes: Option<Bytes> },
    /// The log or its leader changed during the read.
    Retry,
}

/// A cheap handle to a shard.
pub trait CoordinatorHost: Clone + 'static {
    /// Resolves when an append is replicated, has failed or has timed out.
    type Commit: Future + 'static;

    fn now(&self) -> Instant;

    fn wall_clock_ms(&self) -> i64;

    fn random_id(&self) -> Uuid;

    fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()>;

    /// The task must not run before the caller yields.
    fn spawn(&self, task: impl Future<Output = ()> + 'static);

    /// Runs `work` on the partition's log at low priority.
    fn in_background<T: 'static>(
        &self,
        leadership: Leadership,
        work: impl Future<Output = T> + 'static,
    ) -> impl Future<Output = T>;

    /// Logs that a client met a limit, unless lines of this `kind` come too often.
    fn warn(&self, kind: &'static str, line: fmt::Arguments<'_>);

    fn topic_id(&self, name: &str) -> Option<TopicId>;

    fn topic_name(&self, id: TopicId) -> Option<StrBytes>;

    /// The partitions of `topic` that this shard leads, in order.
    fn led_partitions(&self, topic: &str) -> Vec<Leadership>;

    /// False on a follower, and on a new leader that is still comparing its log with the others'.
    fn serves_clients(&self, id: PartitionId) -> bool;

    /// `None` once the leadership has ended.
    fn log_status(&self, leadership: Leadership) -> Option<LogStatus>;

    fn replica_count(&self, id: PartitionId) -> usize;

    /// Appends with `acks=all`, and returns the offset after the batch. After an error, nothing of
    /// it is in the log. The commits of one partition resolve in order.
    fn append(
        &self,
        leadership: Leadership,
        batch: Bytes,
        deadline: Instant,
    ) -> Result<(Offset, Self::Commit), ResponseError>;

    /// Reads about `bytes` from the start of `offsets`, and at least one batch if there is any.
    fn read(
        &self,
        leadership: Leadership,
        offsets: Range<Offset>,
        bytes: usize,
    ) -> impl Future<Output = anyhow::Result<LogRead>>;
}

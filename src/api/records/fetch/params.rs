//! The parameters of one fetch, which go to every shard that it reads from.

use std::time::Instant;

use super::racks::Source;
use crate::replication::Watcher;

/// Each shard that a fetch reads from may return this much, however many there are.
pub(super) const SHARD_BYTES_MIN: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct FetchParams {
    pub min_bytes: usize,
    pub max_bytes: usize,
    /// The most that one shard reads.
    pub shard_bytes: usize,
    pub may_read_disk: bool,
    /// Its consumer comes back so fast that the next records are worth reading for it in advance.
    pub reads_ahead: bool,
    /// Its client is over its quota, and gets not even one batch.
    pub is_throttled: bool,
    pub watcher: Watcher,
    /// The slot of the session that is to hear of changes, in place of the connection.
    pub session: Option<u32>,
    /// The request claims to come from a follower. Real followers do not send Fetch.
    pub is_replica: bool,
    pub source: Source,
    pub read_committed: bool,
    /// Until when it may wait for more.
    pub deadline: Instant,
}

impl FetchParams {
    /// For a consumer that reads from leaders, and does not wait.
    pub fn at_once(watcher: Watcher, max_bytes: usize, now: Instant) -> Self {
        Self {
            min_bytes: 0,
            max_bytes,
            shard_bytes: max_bytes,
            may_read_disk: false,
            reads_ahead: false,
            is_throttled: false,
            watcher,
            session: None,
            is_replica: false,
            source: Source::Leader,
            read_committed: false,
            deadline: now,
        }
    }

    pub fn capped(self, bytes: usize) -> Self {
        self.limited_to(bytes.max(SHARD_BYTES_MIN))
    }

    pub fn on_disk(self, shards: usize) -> Self {
        let shard_bytes = (self.max_bytes / shards).max(SHARD_BYTES_MIN).min(self.max_bytes);
        Self { may_read_disk: true, shard_bytes, ..self }
    }

    pub fn limited_to(self, bytes: usize) -> Self {
        let max_bytes = self.max_bytes.min(bytes);
        Self { max_bytes, shard_bytes: max_bytes, ..self }
    }
}

//! Decides whether a log's new records go through the journal, or straight to their segment.
//!
//! A bypass saves writing the records twice, and costs a sync of its own. A large run is always
//! worth that. While the disk is the limit, smaller ones are too. Those go in groups, one group at
//! a time, so that their syncs can share a flush and the other logs gather more while they wait.

use std::collections::VecDeque;

use crate::log::partition::LogKey;

/// A log with less goes through the journal at once, and so keeps its low latency.
const WAITING_BYTES_MIN: usize = 8 << 10;
/// A bypass also writes two partial blocks again, and the file system's metadata.
const WORTHWHILE_BYTES: usize = 48 << 10;
/// If the disk can write more than this in the time of one sync, the second copy is the cheaper.
const SYNC_BYTES_MAX: u64 = 32 << 10;
const GROUP_LEN_MAX: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Alone,
    InGroup,
}

struct Running {
    key: LogKey,
    start: Start,
    /// How many began before it.
    number: u64,
}

pub struct BypassQueue {
    /// A run of this size bypasses the journal at once, whatever the disk is doing.
    large_bytes: usize,
    /// The disk's bandwidth is the limit, and its syncs are cheap.
    has_groups: bool,
    /// The oldest first.
    running: Vec<Running>,
    group_len: usize,
    begun: u64,
    waiting: VecDeque<LogKey>,
    bypassed_bytes: u64,
}

impl BypassQueue {
    pub fn new(large_bytes: usize) -> Self {
        let (running, group_len, begun, waiting, bypassed_bytes) = Default::default();
        Self { large_bytes, has_groups: false, running, group_len, begun, waiting, bypassed_bytes }
    }

    pub fn bypassed_bytes(&self) -> u64 {
        self.bypassed_bytes
    }

    pub fn count_bypassed(&mut self, bytes: usize) {
        self.bypassed_bytes += bytes as u64;
    }

    /// Takes what the disk can write in the time of its fastest sync, if it is the limit.
    pub fn set_sync_bytes(&mut self, bytes: Option<u64>) {
        self.has_groups = bytes.is_some_and(|bytes| bytes <= SYNC_BYTES_MAX);
    }

    /// Whether a log that has gathered `bytes`, the last `run_bytes` of them in one run, need not
    /// wait for its turn.
    pub fn is_large(&self, run_bytes: usize, bytes: usize) -> bool {
        self.large_bytes <= if self.has_groups { bytes } else { run_bytes }
    }

    pub fn is_worth_waiting(&self, bytes: usize) -> bool {
        self.has_groups && bytes >= WAITING_BYTES_MIN
    }

    pub fn is_worthwhile(&self, bytes: usize) -> bool {
        bytes >= if self.has_groups { WORTHWHILE_BYTES } else { self.large_bytes }
    }

    pub fn wait(&mut self, key: LogKey) {
        self.waiting.push_back(key);
    }

    pub fn has_group(&self) -> bool {
        self.group_len > 0
    }

    /// The log that has waited longest, unless the group is full.
    pub fn next_for_group(&mut self) -> Option<LogKey> {
        if self.group_len < GROUP_LEN_MAX { self.waiting.pop_front() } else { None }
    }

    pub fn begin(&mut self, key: LogKey, start: Start) {
        self.running.push(Running { key, start, number: self.begun });
        self.group_len += usize::from(start == Start::InGroup);
        self.begun += 1;
    }

    pub fn end(&mut self, key: LogKey) {
        let at = self.running.iter().position(|it| it.key == key).expect("it has begun");
        self.group_len -= usize::from(self.running.remove(at).start == Start::InGroup);
    }

    /// The log with the bypass at this place, counted from the oldest.
    pub fn running(&self, at: usize) -> Option<LogKey> {
        self.running.get(at).map(|it| it.key)
    }

    /// The logs that have a bypass or wait for one.
    pub fn logs(&self) -> impl Iterator<Item = LogKey> {
        self.running.iter().map(|it| it.key).chain(self.waiting.iter().copied())
    }

    /// The number of the oldest bypass that has not ended.
    pub fn oldest(&self) -> Option<u64> {
        self.running.first().map(|it| it.number)
    }
}

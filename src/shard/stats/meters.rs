//! Counts in plain local fields, which are copied out when monitoring asks for them.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;

use super::latencies::Latencies;
use crate::replication::Replicas;

/// At most one append in this time is followed through its stages.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Default)]
pub struct Count(Cell<u64>);

impl Count {
    pub fn add(&self, amount: usize) {
        self.0.set(self.0.get() + amount as u64);
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

/// Where an append's time goes.
#[derive(Clone, Default)]
pub struct Stages {
    pub queue: Latencies,
    pub disk: Latencies,
    pub replication: Latencies,
}

#[derive(Clone, Default)]
pub struct Meters {
    pub requests: Count,
    pub produced_bytes: Count,
    pub produced_records: Count,
    pub fetched_bytes: Count,
    pub fetched_records: Count,
    pub follower_fetched_bytes: Count,
    pub replicated_in_bytes: Count,
    pub replicated_out_bytes: Count,
    pub commits: Count,
    pub cross_shard_calls: Count,
    /// By API key.
    by_request: RefCell<Vec<Latencies>>,
    pub stages: RefCell<Stages>,
    next_sample: Cell<Option<Instant>>,
    /// When the last sampled append was made.
    sampled_at: Cell<Option<Instant>>,
}

impl Meters {
    /// The bytes of all records that the shard has taken, from producers and from leaders.
    pub(crate) fn incoming_bytes(&self) -> u64 {
        self.produced_bytes.get() + self.replicated_in_bytes.get()
    }

    /// A SASL message without a request around it may begin with any `key`.
    #[inline]
    pub(crate) fn time_request(&self, key: u16, duration: Duration) {
        let (mut by_request, key) = (self.by_request.borrow_mut(), usize::from(key));
        if by_request.len() <= key {
            if ApiKey::try_from(key as i16).is_err() {
                return;
            }
            by_request.resize(key + 1, Latencies::default());
        }
        by_request[key].record(duration);
    }

    /// The kinds of request that have been answered.
    pub fn by_request(&self) -> Vec<(ApiKey, Latencies)> {
        let all = self.by_request.borrow();
        let used = (0..).zip(all.iter()).filter(|(_, latencies)| latencies.count() > 0);
        used.filter_map(|(key, used): (i16, _)| Some((key.try_into().ok()?, used.clone())))
            .collect()
    }

    /// Whether to time the append of a batch that was read at `read_at`. If so, it counts as timed.
    #[inline]
    pub(crate) fn is_sample_due(&self, read_at: Instant) -> bool {
        let is_due = self.next_sample.get() <= Some(read_at);
        if is_due {
            self.next_sample.set(Some(read_at + SAMPLE_INTERVAL));
        }
        is_due
    }

    pub(crate) fn time_queue(&self, read_at: Instant, appended_at: Instant) {
        self.stages.borrow_mut().queue.record(appended_at - read_at);
        self.sampled_at.set(Some(appended_at));
    }

    /// About when a batch that was read at `read_at` has just been appended. The last sample stands
    /// in for the clock: it is of a batch that was read at most a millisecond earlier.
    #[inline]
    pub fn append_time(&self, read_at: Instant) -> Instant {
        self.sampled_at.get().map_or(read_at, |sampled_at| sampled_at.max(read_at))
    }

    /// Takes the times of the sampled appends that have been committed since the last call.
    pub(crate) fn collect_timings(&self, replicas: &mut Replicas) {
        let mut stages = self.stages.borrow_mut();
        for timing in replicas.effects.timings.drain(..) {
            stages.disk.record(timing.disk);
            stages.replication.record(timing.replication);
        }
    }
}

//! Counts in plain local fields, which are copied out when somebody asks.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;

use super::latencies::Latencies;
use super::state::Shard;
use crate::coordinator::group::OFFSETS_TOPIC;
use crate::ids::{NodeId, PartitionId};
use crate::runtime::Runtime;
use crate::wire::lag::{BrokerReport, Fault};

/// At most one append in this time is followed through its stages.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// A working follower always has a fetch waiting, or sends its next within a sync.
const FOLLOWER_SILENCE_MAX: Duration = Duration::from_secs(3);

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
    pub fetched_bytes: Count,
    pub replicated_in_bytes: Count,
    pub replicated_out_bytes: Count,
    pub commits: Count,
    pub letters: Count,
    /// By API key.
    by_request: RefCell<Vec<Latencies>>,
    pub stages: RefCell<Stages>,
    next_sample: Cell<Option<Instant>>,
}

impl Meters {
    /// `key` must be that of a request that is served.
    #[inline]
    pub(super) fn time_request(&self, key: u16, duration: Duration) {
        let (mut by_request, key) = (self.by_request.borrow_mut(), usize::from(key));
        if by_request.len() <= key {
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
}

/// What takes no longer to tell with more partitions.
pub struct Activity {
    pub meters: Meters,
    pub cpu: Duration,
}

pub struct Vitals {
    pub activity: Activity,
    pub bypassed_bytes: u64,
    pub connections: usize,
    pub connections_awaiting_memory: usize,
    pub group_bytes: usize,
    pub unflushed_bytes: usize,
    pub log_bytes: u64,
    pub refuses_writes: bool,
    pub replicas: usize,
    pub damaged_replicas: usize,
    pub leaders: usize,
    pub under_replicated: usize,
    /// Of the partitions that it leads, the followers that lack records, and how many.
    pub lags: Vec<(PartitionId, NodeId, u64)>,
}

impl<R: Runtime> Shard<R> {
    /// The partition has just taken a batch that was read at `read_at`.
    #[inline]
    pub(super) fn sample_append(&self, id: PartitionId, read_at: Instant) {
        if self.meters.next_sample.get() <= Some(read_at) {
            let now = self.runtime.now();
            self.meters.next_sample.set(Some(read_at + SAMPLE_INTERVAL));
            self.meters.stages.borrow_mut().queue.record(now - read_at);
            self.replicas().time_last_append(&self.storage.store(), id, now);
        }
    }

    pub(super) fn collect_timings(&self) {
        let mut stages = self.meters.stages.borrow_mut();
        for timing in self.replicas().effects.timings.drain(..) {
            stages.disk.record(timing.disk);
            stages.replication.record(timing.replication);
        }
    }

    pub fn activity(&self) -> Activity {
        self.collect_timings();
        let cpu = self.runtime.cpu_time();
        Activity { meters: self.meters.clone(), cpu }
    }

    /// This shard's part of the facts from which health is judged.
    pub fn report(&self) -> BrokerReport {
        let (image, failed_coordinators) = (self.image(), self.failed_coordinators());
        // The first shard reports what is the same for all.
        let is_first = self.index == 0;
        let of_broker = [
            (self.is_at_connection_limit(), Fault::ConnectionLimit),
            (is_first && self.security.has_expired_certificate(), Fault::CertificateExpired),
            (is_first && self.lacks_brokers_for_groups(), Fault::TooFewBrokers),
            (!self.storage.store().has_room(), Fault::DiskFull),
        ];
        let of_broker = of_broker.into_iter().filter(|(holds, _)| *holds);
        let mut faults: Vec<_> = of_broker.map(|(_, fault)| (None, fault)).collect();
        let (replicas, store, now) = (self.replicas(), self.storage.store(), self.runtime.now());
        let is_stalled = |leader| replicas.has_silent_member(leader, FOLLOWER_SILENCE_MAX, now);
        for (key, replica) in replicas.iter() {
            let of_replica = [
                (failed_coordinators.contains(&replica.id), Fault::CoordinatorFailed),
                (store[key].is_damaged(), Fault::Damaged),
                (replica.leader().is_some() && !store.has_room_in(key), Fault::DiskFull),
                (replica.leader().is_some_and(is_stalled), Fault::Stalled),
            ];
            for (_, fault) in of_replica.into_iter().filter(|(holds, _)| *holds) {
                let topic = image.topics.get(&replica.id.topic).map(|topic| topic.name.to_string());
                faults.extend(topic.map(|topic| (Some((topic, replica.id.index)), fault)));
            }
        }
        BrokerReport { lags: replicas.lags(&store, now), faults }
    }

    fn lacks_brokers_for_groups(&self) -> bool {
        let (image, set) = (self.image(), self.config.groups.topic_replication_factor);
        let wanted = set.map_or(image.usual_replication_factor(&self.config), |set| set as usize);
        image.topic_named(OFFSETS_TOPIC).is_none() && (1..wanted).contains(&image.brokers.len())
    }

    /// Whether a partition that it leads can commit a record without a controller's help.
    pub fn can_commit(&self) -> bool {
        let (image, replicas, now) = (self.image(), self.replicas(), self.runtime.now());
        let is_followed = |leader| !replicas.has_silent_member(leader, FOLLOWER_SILENCE_MAX, now);
        let has_min_isr = |id| image.partition(id).is_some_and(|p| p.isr.len() >= p.min_isr.into());
        replicas.iter().any(|(_, it)| it.leader().is_some_and(is_followed) && has_min_isr(it.id))
    }

    pub fn vitals(&self) -> Vitals {
        let (activity, group_bytes) = (self.activity(), self.group_bytes());
        let (replicas, store) = (self.replicas(), self.storage.store());
        let logs = || replicas.iter().map(|(key, _)| &store[key]);
        let led = || replicas.iter().filter_map(|(key, r)| Some((key, r.id, r.leader()?)));
        let lags = led().flat_map(|(key, id, leader)| {
            leader.lags(store[key].end()).map(move |(node, records)| (id, node, records))
        });
        Vitals {
            activity,
            bypassed_bytes: store.bypassed_bytes(),
            connections: self.connections.borrow().len(),
            connections_awaiting_memory: self.budget.waiting(),
            group_bytes,
            unflushed_bytes: store.unflushed_bytes(),
            log_bytes: logs().map(|log| log.size_bytes()).sum(),
            refuses_writes: !store.has_room(),
            replicas: logs().count(),
            damaged_replicas: logs().filter(|log| log.is_damaged()).count(),
            leaders: led().count(),
            under_replicated: led().filter(|(.., leader)| leader.is_under_replicated()).count(),
            lags: lags.filter(|&(.., records)| records > 0).collect(),
        }
    }
}

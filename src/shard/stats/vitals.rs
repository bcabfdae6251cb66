//! Snapshots of a shard for metrics and the live page.

use std::time::Duration;

use super::meters::Meters;
use crate::ids::{NodeId, PartitionId};
use crate::log::Store;
use crate::replication::Replicas;
use crate::runtime::PollTimes;

/// The part of a snapshot that is cheap to take, however many partitions there are.
#[derive(Default)]
pub struct Activity {
    pub meters: Meters,
    pub cpu: Duration,
}

#[derive(Default)]
pub struct Vitals {
    pub activity: Activity,
    pub polls: PollTimes,
    pub bypassed_bytes: u64,
    pub connections: usize,
    pub connections_awaiting_memory: usize,
    /// The memory that requests and replies hold. It is zero on a shard without any.
    pub connection_bytes: usize,
    pub group_bytes: usize,
    pub unflushed_bytes: usize,
    pub log_bytes: u64,
    pub refuses_writes: bool,
    pub replicas: usize,
    pub damaged_replicas: usize,
    pub leaders: usize,
    pub under_replicated: usize,
    /// For the partitions that the shard leads: each follower that lacks records, and how many.
    pub lags: Vec<(PartitionId, NodeId, u64)>,
}

impl Vitals {
    /// Fills in the fields that describe logs and replicas.
    pub(crate) fn of_replicas(replicas: &Replicas, store: &Store) -> Self {
        let logs = || replicas.iter().map(|(key, _)| &store[key]);
        let led =
            || replicas.iter().filter_map(|(key, r)| Some((key, r.id, replicas.leader(key)?)));
        let lags = led().flat_map(|(key, id, leader)| {
            leader.lags(store[key].end()).map(move |(node, records)| (id, node, records))
        });
        Self {
            bypassed_bytes: store.bypassed_bytes(),
            unflushed_bytes: store.unflushed_bytes(),
            log_bytes: logs().map(|log| log.size_bytes()).sum(),
            refuses_writes: !store.has_room(),
            replicas: logs().count(),
            damaged_replicas: logs().filter(|log| log.is_damaged()).count(),
            leaders: led().count(),
            under_replicated: led().filter(|(.., leader)| leader.is_under_replicated()).count(),
            lags: lags.filter(|&(.., records)| records > 0).collect(),
            ..Self::default()
        }
    }
}

//! Snapshots of a shard for metrics and the live page.

use std::time::Duration;

use super::meters::Meters;
use crate::ids::{NodeId, Offset, PartitionId};
use crate::log::{LogKey, Store};
use crate::metadata::BalancerStatus;
use crate::replication::Replicas;
use crate::runtime::PollTimes;

/// The part of a snapshot that is cheap to take, however many partitions there are.
#[derive(Default)]
pub struct Activity {
    pub meters: Meters,
    pub cpu: Duration,
}

/// The oldest open transaction of a partition, where `read_committed` consumers stop.
pub struct HeldBack {
    pub partition: PartitionId,
    pub producer_id: i64,
    pub first: Offset,
    pub age: Duration,
    /// How far the high watermark is beyond it.
    pub records: u64,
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
    pub transaction_bytes: usize,
    pub unflushed_bytes: usize,
    /// The places in `log.dirs` of the directories that are offline.
    pub offline_roots: Vec<usize>,
    pub log_bytes: u64,
    pub refuses_writes: bool,
    pub replicas: usize,
    pub damaged_replicas: usize,
    pub leaders: usize,
    pub under_replicated: usize,
    /// For the partitions that the shard leads: each follower that lacks records, and how many.
    pub lags: Vec<(PartitionId, NodeId, u64)>,
    /// For the partitions that the shard leads.
    pub held_back: Vec<HeldBack>,
    pub balancer: Option<BalancerStatus>,
}

impl Vitals {
    /// Counts the replica that has this log.
    pub(crate) fn add_replica(
        &mut self,
        replicas: &Replicas,
        store: &Store,
        key: LogKey,
        now_ms: i64,
    ) {
        let (Some(replica), log) = (replicas.get(key), &store[key]) else { return };
        self.replicas += 1;
        self.log_bytes += log.size_bytes();
        self.damaged_replicas += usize::from(log.is_damaged());
        if let Some(leader) = replicas.leader(key) {
            self.leaders += 1;
            self.under_replicated += usize::from(leader.is_under_replicated());
            let lags = leader.lags(log.end()).filter(|&(_, records)| records > 0);
            self.lags.extend(lags.map(|(node, records)| (replica.id, node, records)));
            self.held_back.extend(log.transactions().oldest_open().map(|open| HeldBack {
                partition: replica.id,
                producer_id: open.producer_id,
                first: open.first,
                age: Duration::from_millis(now_ms.saturating_sub(open.since_ms).max(0) as u64),
                records: (log.high_watermark() - open.first).max(0) as u64,
            }));
        }
    }
}

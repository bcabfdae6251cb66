//! Since when each broker has been down, and each replica offline, as far as this controller knows.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::ids::{BrokerEpoch, NodeId, PartitionId};
use crate::metadata::{Image, MoveReason};

#[derive(Default)]
pub(super) struct Outages {
    brokers: BTreeMap<NodeId, Instant>,
    replicas: BTreeMap<(PartitionId, NodeId), Instant>,
    active: Vec<(NodeId, BrokerEpoch)>,
}

impl Outages {
    /// Returns whether the active brokers have changed.
    pub fn follow_brokers(&mut self, image: &Image, now: Instant) -> bool {
        let down = image.brokers.keys().filter(|&&node| !image.is_active(node));
        self.brokers = since(&self.brokers, down.copied(), now);
        let active = image.brokers.values().filter(|broker| image.is_active(broker.id));
        let active: Vec<_> = active.map(|broker| (broker.id, broker.epoch)).collect();
        std::mem::replace(&mut self.active, active) != self.active
    }

    pub fn follow_replicas(&mut self, image: &Image, now: Instant) {
        let offline = image.partitions();
        let offline =
            offline.flat_map(|(id, it)| it.offline.iter().map(move |&(node, _)| (id, node)));
        self.replicas = since(&self.replicas, offline, now);
    }

    /// Why the replica has been out of service for `time`, if it has.
    pub fn lasting(
        &self,
        replica: (PartitionId, NodeId),
        time: Duration,
        now: Instant,
    ) -> Option<MoveReason> {
        let has_lasted = |since: Option<&Instant>| since.is_some_and(|&at| at + time <= now);
        let is_offline = || has_lasted(self.replicas.get(&replica));
        (has_lasted(self.brokers.get(&replica.1)).then_some(MoveReason::BrokerDown))
            .or_else(|| is_offline().then_some(MoveReason::ReplicaOffline))
    }

    /// How many brokers and replicas have been out of service for `time`.
    pub fn count_lasting(&self, time: Duration, now: Instant) -> usize {
        self.brokers.values().chain(self.replicas.values()).filter(|&&at| at + time <= now).count()
    }

    /// A broker that has been down for less than `time`.
    pub fn lately_down(&self, time: Duration, now: Instant) -> Option<NodeId> {
        self.brokers.iter().find(|&(_, &at)| now < at + time).map(|(&node, _)| node)
    }
}

fn since<K: Ord + Copy>(
    known: &BTreeMap<K, Instant>,
    present: impl Iterator<Item = K>,
    now: Instant,
) -> BTreeMap<K, Instant> {
    present.map(|key| (key, known.get(&key).copied().unwrap_or(now))).collect()
}

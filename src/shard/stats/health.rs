//! The facts about a shard's partitions from which the cluster's health is judged.

use std::time::{Duration, Instant};

use crate::ids::PartitionId;
use crate::log::{LogKey, Store};
use crate::replication::Replicas;
use crate::wire::lag::{BrokerReport, Fault};

/// A working follower always has a fetch waiting, or sends its next one within a sync.
const FOLLOWER_SILENCE_MAX: Duration = Duration::from_secs(3);

pub struct Health<'a> {
    pub replicas: &'a Replicas,
    pub store: &'a Store,
    pub now: Instant,
}

impl Health<'_> {
    /// Adds the faults of the replica that has this log, and the lags of its followers.
    pub fn add_replica(
        &self,
        report: &mut BrokerReport,
        key: LogKey,
        failed_coordinators: &[PartitionId],
    ) {
        let Self { replicas, store, now } = *self;
        let (Some(replica), leader) = (replicas.get(key), replicas.leader(key)) else { return };
        let is_stalled = |leader| replicas.has_silent_member(leader, FOLLOWER_SILENCE_MAX, now);
        let is_full = !store.has_room_in(key) && !store.is_on_stalled_disk(key);
        let faults = [
            (failed_coordinators.contains(&replica.id), Fault::CoordinatorFailed),
            (store[key].is_damaged(), Fault::Damaged),
            (leader.is_some() && is_full, Fault::DiskFull),
            (leader.is_some_and(is_stalled), Fault::Stalled),
        ];
        for (_, fault) in faults.into_iter().filter(|(holds, _)| *holds) {
            let topic = replicas.image().topics.get(&replica.id.topic);
            let place = topic.map(|topic| (topic.name.to_string(), replica.id.index));
            report.faults.extend(place.map(|place| (Some(place), fault)));
        }
        if let Some(leader) = leader {
            leader.add_lags(&mut report.lags, &store[key], now);
        }
    }

    /// Whether some partition that the shard leads can commit a record without a controller.
    pub fn can_commit(&self) -> bool {
        let Self { replicas, now, .. } = *self;
        let is_followed = |leader| !replicas.has_silent_member(leader, FOLLOWER_SILENCE_MAX, now);
        let has_min_isr =
            |id| replicas.image().partition(id).is_some_and(|p| p.isr.len() >= p.min_isr.into());
        replicas
            .iter()
            .any(|(key, it)| replicas.leader(key).is_some_and(is_followed) && has_min_isr(it.id))
    }
}

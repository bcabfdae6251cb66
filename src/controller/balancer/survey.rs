//! Describes the cluster to the planner.

use std::time::Instant;

use super::history::History;
use super::loads::Loads;
use super::outages::Outages;
use crate::balance::{self, Cluster, Mobility};
use crate::config::BalancerConfig;
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{Image, MoveReason, Partition};

/// All that the balancer knows at one moment.
pub(super) struct Survey<'a> {
    pub image: &'a Image,
    pub config: &'a BalancerConfig,
    pub loads: &'a Loads,
    pub outages: &'a Outages,
    pub history: &'a History,
    pub now: Instant,
}

/// The replicas that a partition has once its reassignment, if any, is over.
pub(super) fn target_of(partition: &Partition) -> &Vec<NodeId> {
    partition.reassignment.as_ref().map_or(&partition.replicas, |moving| &moving.target)
}

/// What the partition's own state allows. One that is short of a replica is only repaired, and an
/// operator's reassignment is never changed.
pub(super) fn mobility_of(partition: &Partition) -> Mobility {
    match &partition.reassignment {
        _ if partition.leader.is_none() => Mobility::Nothing,
        Some(moving) if moving.automatic.is_none() => Mobility::Nothing,
        None if partition.isr.len() == partition.replicas.len() => Mobility::Everything,
        _ => Mobility::Repairs,
    }
}

impl Survey<'_> {
    /// The cluster, and the id of each of its partitions.
    pub fn cluster(&self) -> (Cluster, Vec<PartitionId>) {
        let brokers = self.image.brokers.iter().map(|(&id, broker)| {
            let report = self.loads.report_of(id);
            let planned = balance::Broker {
                rack: broker.rack.clone(),
                is_open: report.is_some(),
                shard_count: broker.shard_count as usize,
                directories: report.map(|it| it.directories.clone()).unwrap_or_default(),
            };
            (id, planned)
        });
        let topics = self.image.topics.values().enumerate();
        let partitions = topics.flat_map(|(number, topic)| {
            topic.partitions_by_id().map(move |(id, it)| (self.partition(number, id, it), id))
        });
        let (partitions, ids) = partitions.unzip();
        (Cluster { brokers: brokers.collect(), partitions }, ids)
    }

    fn partition(&self, topic: usize, id: PartitionId, current: &Partition) -> balance::Partition {
        let (measured, replicas) = (self.loads.of(id), target_of(current).clone());
        let (mobility, has_left) = self.history.restraints(id);
        let unwanted = replicas.iter().filter_map(|&node| Some((node, self.why_lost(id, node)?)));
        balance::Partition {
            topic,
            lane: current.lane,
            load: measured.map(|it| it.averaged()).unwrap_or_default(),
            directories: measured.map(|it| it.directories.clone()).unwrap_or_default(),
            unwanted: unwanted.collect(),
            mobility: mobility.min(mobility_of(current)),
            has_left,
            replicas,
        }
    }

    fn why_lost(&self, id: PartitionId, node: NodeId) -> Option<MoveReason> {
        self.outages.lasting((id, node), self.config.dead_broker_timeout, self.now)
    }

    /// Why this is no time to even anything out, if it is not.
    pub fn unrest(&self) -> Option<String> {
        if let Some(node) = self.outages.lately_down(self.config.dead_broker_timeout, self.now) {
            return Some(format!("broker {node} is down, but not yet for long"));
        }
        self.image.partitions().find_map(|(id, partition)| {
            let is_behind =
                |&node| !partition.isr.contains(&node) && self.why_lost(id, node).is_none();
            let what = match partition.reassignment {
                Some(_) => "is being reassigned",
                None if partition.replicas.iter().any(is_behind) => "has a replica out of sync",
                None => return None,
            };
            Some(format!("{}-{} {what}", self.image.topics[&id.topic].name, id.index))
        })
    }
}

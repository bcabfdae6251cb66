//! Asks each broker for its load, and describes the cluster to the planner.

use std::collections::BTreeMap;

use super::layout::{self, Layout};
use crate::balance::{Broker, Cluster, Partition};
use crate::cli::tool;
use crate::client::Client;
use crate::config::Tolerances;
use crate::ids::{NodeId, PartitionId, TopicId};
use crate::metadata::{MoveReason, PlanningFacts};

pub struct Survey {
    /// Its partitions are in the layout's order.
    pub cluster: Cluster,
    pub tolerances: Tolerances,
}

impl Survey {
    /// Counts alone make a plan, so a broker that does not report its load is no failure.
    pub fn take(client: &mut Client, layout: &Layout, leaving: Option<i32>) -> Self {
        let mut survey =
            Self { cluster: unmeasured(layout, leaving), tolerances: Tolerances::default() };
        let ids = layout
            .partitions
            .values()
            .map(|it| PartitionId { topic: TopicId(it.topic_id), index: it.state.index });
        let positions: BTreeMap<_, _> = ids.zip(0..).collect();
        let mut unmeasured = Vec::new();
        for id in layout.running() {
            match client.node_admin().planning_facts(id) {
                Ok(facts) if facts.shard_count > 0 => survey.add(NodeId(id), facts, &positions),
                Ok(_) => unmeasured.push(id),
                Err(error) => {
                    tool::note(format!("the plan lacks the load of broker {id}: {error}"))
                }
            }
        }
        let sizes = layout::sizes(client, unmeasured);
        for (name, partition) in layout.partitions.keys().zip(&mut survey.cluster.partitions) {
            let held = sizes.values().filter_map(|of_broker| of_broker.get(name));
            partition.load.bytes = held.copied().fold(partition.load.bytes, u64::max);
        }
        survey
    }

    fn add(&mut self, id: NodeId, facts: PlanningFacts, positions: &BTreeMap<PartitionId, usize>) {
        let PlanningFacts { report, shard_count, tolerances } = facts;
        for replica in &report.replicas {
            let Some(&position) = positions.get(&replica.partition) else { continue };
            let (partition, directory) =
                (&mut self.cluster.partitions[position], usize::from(replica.directory));
            partition.load.merge(replica.load);
            partition.lane = replica.lane;
            if partition.replicas.contains(&id) && directory < report.directories.len() {
                partition.directories.push((id, directory));
            }
        }
        let broker = self.cluster.brokers.entry(id).or_default();
        (broker.shard_count, broker.directories) = (shard_count, report.directories);
        self.tolerances = tolerances;
    }
}

fn unmeasured(layout: &Layout, leaving: Option<i32>) -> Cluster {
    let brokers = layout.brokers.iter().map(|it| {
        let is_open = !it.is_fenced && Some(it.id) != leaving;
        (NodeId(it.id), Broker { rack: it.rack.clone(), is_open, ..Broker::default() })
    });
    let mut topics = BTreeMap::new();
    let partitions = layout.partitions.iter().map(|((topic, _), placed)| {
        let next = topics.len();
        Partition {
            topic: *topics.entry(topic).or_insert(next),
            replicas: placed.target().into_iter().map(NodeId).collect(),
            unwanted: Vec::from_iter(leaving.map(|id| (NodeId(id), MoveReason::Decommission))),
            ..Partition::default()
        }
    });
    Cluster { brokers: brokers.collect(), partitions: partitions.collect() }
}

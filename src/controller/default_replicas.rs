//! Gives more replicas, as brokers join, to topics that got too few by default.

use std::sync::Arc;

use super::Draft;
use super::inventory::Inventory;
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{
    DEFAULT_REPLICAS, NewReassignment, Partition, Reassignment, Topic, TopicSubset,
};

/// The topics that one of the `active` brokers could give another replica.
#[derive(Default)]
pub(super) struct Underreplicated {
    active: Vec<NodeId>,
    topics: TopicSubset,
}

impl Underreplicated {
    /// Starts an ordinary reassignment for each partition that can have more replicas now.
    pub fn add_replicas(&mut self, draft: &mut Draft, inventory: &mut Inventory) {
        let image = draft.image();
        let active: Vec<_> =
            image.brokers.keys().copied().filter(|&n| image.is_active(n)).collect();
        if active != self.active {
            *self = Underreplicated { active, topics: TopicSubset::default() };
        }
        let Underreplicated { active, topics } = self;
        let missing = |partition: &Partition| {
            let spare = active.iter().filter(|node| !partition.replicas.contains(node)).count();
            let wanted = DEFAULT_REPLICAS.saturating_sub(partition.replicas.len());
            if partition.reassignment.is_some() { 0 } else { spare.min(wanted) }
        };
        let can_grow = |topic: &Topic| {
            topic.follows_brokers && topic.partitions.iter().any(|partition| missing(partition) > 0)
        };
        let topics: Vec<_> = topics.of(image, can_grow).into_iter().cloned().collect();
        if topics.is_empty() {
            return;
        }
        let mut placer = inventory.of(image).placer;
        for topic in topics {
            placer.start_topic(&topic.partitions);
            for (index, current) in (0..).zip(&topic.partitions).filter(|(_, p)| missing(p) > 0) {
                let target = placer.extend(&current.replicas, missing(current));
                let (replicas, original) = (target.clone(), current.replicas.clone());
                let reassignment =
                    Some(Box::new(Reassignment { original, target, automatic: None }));
                let next = Partition { replicas, reassignment, ..current.clone() };
                let reason = "its topic has the default replication factor, and a broker joined";
                draft.change_partition(PartitionId { topic: topic.id, index }, next, reason);
            }
        }
    }
}

/// An operator who cancels a move or changes a replica count has chosen the replication factor.
/// `before` is the partition as it was until `request` was accepted.
pub(super) fn respect_choice(draft: &mut Draft, request: &NewReassignment, before: &Partition) {
    let count =
        before.reassignment.as_ref().map_or(&before.replicas, |moving| &moving.target).len();
    let id = request.partition.topic;
    if draft.image().topics[&id].follows_brokers
        && request.target.as_ref().is_none_or(|target| target.len() != count)
    {
        let topic = draft.edit().topics.get_mut(&id).expect("it was just read");
        Arc::make_mut(topic).follows_brokers = false;
    }
}

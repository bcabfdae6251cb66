//! Who leads a partition, and who may lead it later (KIP-966).

use super::{Controller, Draft};
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{Image, Partition};

impl Controller {
    /// Brings every partition in line with its brokers' status. `lost_records` names replicas
    /// that can no longer be trusted to hold what they once did.
    pub(super) fn review_partitions(
        &self,
        draft: &mut Draft,
        reason: &str,
        lost_records: impl Fn(PartitionId, NodeId) -> bool,
    ) {
        let image = draft.image();
        let mut changes = Vec::new();
        for topic in image.topics.values() {
            for (index, current) in (0..).zip(&topic.partitions) {
                let id = PartitionId { topic: topic.id, index };
                let mut next = elect_cleanly(image, current, |node| lost_records(id, node));
                let unclean = next.leader.is_none()
                    && self.config.topic_defaults.resolve(&topic.configs).unclean_leader_election
                    && elect_uncleanly(image, &mut next);
                if next != *current {
                    changes.push((id, next, unclean));
                }
            }
        }
        for (id, next, unclean) in changes {
            if unclean {
                let reason = format!("UNCLEAN election, records may be lost: {reason}");
                draft.change_partition(id, next, &reason);
            } else {
                draft.change_partition(id, next, reason);
            }
        }
    }
}

fn elect_cleanly(image: &Image, current: &Partition, lost: impl Fn(NodeId) -> bool) -> Partition {
    let mut next = current.clone();
    next.isr.retain(|&node| !lost(node));
    next.eligible.retain(|&node| !lost(node));
    let mut isr: Vec<_> = next.isr.iter().copied().filter(|&node| image.is_active(node)).collect();
    if isr.is_empty() {
        let usable = |node: &&NodeId| next.eligible.contains(node) && image.is_active(**node);
        isr.extend(next.replicas.iter().find(usable));
    }
    set_isr(&mut next, isr);
    if !next.leader.is_some_and(|leader| next.isr.contains(&leader)) {
        next.leader = next.replicas.iter().copied().find(|node| next.isr.contains(node));
    }
    next
}

fn elect_uncleanly(image: &Image, partition: &mut Partition) -> bool {
    let Some(leader) = partition.replicas.iter().copied().find(|&node| image.is_active(node))
    else {
        return false;
    };
    partition.leader = Some(leader);
    partition.isr = vec![leader];
    partition.eligible.clear();
    true
}

/// Below min ISR the high watermark stands still, so whoever leaves the ISR on the way there
/// keeps every committed record and stays eligible.
pub(super) fn set_isr(partition: &mut Partition, isr: Vec<NodeId>) {
    let frozen = isr.len() < usize::from(partition.min_isr);
    let was_complete = |node| partition.isr.contains(node) || partition.eligible.contains(node);
    partition.eligible = (partition.replicas.iter())
        .filter(|&node| frozen && was_complete(node) && !isr.contains(node))
        .copied()
        .collect();
    partition.isr = isr;
}

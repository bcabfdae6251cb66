//! Leaders' proposals to change an ISR.

use kafka_protocol::ResponseError;

use super::election::{elect_cleanly, set_isr};
use super::{Draft, moves, withdrawal};
use crate::ids::{BrokerEpoch, NodeId};
use crate::metadata::{Image, IsrProposal, Partition};

pub(super) fn alter(
    draft: &mut Draft,
    leader: NodeId,
    broker_epoch: BrokerEpoch,
    proposal: &IsrProposal,
) -> Result<(), ResponseError> {
    let image = draft.image();
    if !is_registered(image, leader, broker_epoch) {
        return Err(ResponseError::StaleBrokerEpoch);
    }
    if proposal.is_withdrawal() {
        return withdrawal::withdraw(draft, leader, proposal);
    }
    let topic = image.topics.get(&proposal.partition.topic).ok_or(ResponseError::UnknownTopicId)?;
    let current =
        topic.partition(proposal.partition.index).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let isr = check(image, current, leader, proposal)?;
    let reason = if proposal.hands_over {
        "its leader has drained"
    } else if current.isr.len() == isr.len() && isr.iter().all(|node| current.isr.contains(node)) {
        "its leader withdrew a proposal"
    } else if current.isr.iter().all(|node| isr.contains(node)) {
        "its leader reports that these replicas have caught up"
    } else {
        "its leader reports that a follower fell behind"
    };
    let mut next = current.clone();
    set_isr(&mut next, isr);
    // The successor of a planned move may be the replica that has left.
    next = elect_cleanly(image, &next);
    if proposal.hands_over {
        next = moves::complete(image, &next);
    }
    // Even with the same ISR: only a newer partition epoch ends the leader's wait.
    draft.change_partition(proposal.partition, next, reason);
    Ok(())
}

/// The order matters: a leader takes `IneligibleReplica` as proof that no copy of its proposal
/// was applied, so the epochs are checked first.
fn check(
    image: &Image,
    current: &Partition,
    leader: NodeId,
    proposal: &IsrProposal,
) -> Result<Vec<NodeId>, ResponseError> {
    if proposal.leader_epoch > current.leader_epoch || proposal.partition_epoch > current.epoch {
        return Err(ResponseError::NotController);
    }
    if proposal.leader_epoch < current.leader_epoch {
        return Err(ResponseError::FencedLeaderEpoch);
    }
    if current.leader != Some(leader) {
        return Err(ResponseError::InvalidRequest);
    }
    if proposal.partition_epoch < current.epoch {
        return Err(ResponseError::InvalidUpdateVersion);
    }
    let is_proposed = |node: &NodeId| proposal.isr.iter().any(|(member, _)| member == node);
    let isr: Vec<_> = current.replicas.iter().copied().filter(is_proposed).collect();
    if isr.len() != proposal.isr.len() || !isr.contains(&leader) {
        return Err(ResponseError::InvalidRequest);
    }
    let may_join = |&(node, epoch)| {
        (node == leader || image.is_active(node))
            && is_registered(image, node, epoch)
            && !current.is_offline(node)
    };
    if !proposal.isr.iter().all(may_join) {
        return Err(ResponseError::IneligibleReplica);
    }
    Ok(isr)
}

fn is_registered(image: &Image, node: NodeId, epoch: BrokerEpoch) -> bool {
    image.brokers.get(&node).is_some_and(|broker| broker.epoch == epoch)
}

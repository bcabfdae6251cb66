//! Moving a partition to other replicas.
//!
//! ```text
//! begin:   the target's new replicas join the old ones, and copy the log as any follower does
//! ready:   they are in the ISR, and the target has enough members there to do without the rest
//! drain:   a leader that is not in the target hands over to one that is
//! finish:  the rest leave, and delete their logs
//! ```
//!
//! To cancel is to make the original replicas the target.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::{
    InvalidReplicaAssignment, InvalidReplicationFactor, NoReassignmentInProgress,
    UnknownTopicOrPartition,
};

use super::election::{effective_min_isr, set_isr};
use super::{Draft, default_replicas, moves, refuse};
use crate::config::{NodeConfig, TopicConfig};
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{
    AutomaticMove, Image, NewReassignment, Partition, Reassignment, Refusal, Topic, TopicSubset,
};

pub(super) fn reassign(
    draft: &mut Draft,
    request: &NewReassignment,
    may_change_factor: bool,
) -> Result<(), Refusal> {
    let NewReassignment { partition: id, target } = request;
    let image = draft.image();
    let Some(current) = image.partition(*id) else {
        return refuse(UnknownTopicOrPartition, "The partition has been deleted.");
    };
    let (target, reason) = match target {
        Some(target) => {
            check_target(image, target)?;
            check_factor(current, target, may_change_factor)?;
            (target.clone(), "an operator reassigned it")
        }
        None => (original_to_return_to(current)?, "an operator cancelled its reassignment"),
    };
    let (before, next) = (current.clone(), with_target(current, target, None));
    if next != before {
        draft.change_partition(*id, next, reason);
    }
    default_replicas::respect_choice(draft, request, &before);
    Ok(())
}

#[derive(Default)]
pub(super) struct Reassignments {
    ongoing: TopicSubset,
}

impl Reassignments {
    /// Takes each reassignment as far as it can go now.
    pub fn advance(&mut self, draft: &mut Draft, node: &NodeConfig, may_drain: bool) {
        let image = draft.image();
        let mut ready = Vec::new();
        let is_moving = |topic: &Topic| topic.partitions.iter().any(|p| p.reassignment.is_some());
        for topic in self.ongoing.of(image, is_moving) {
            let mut config = None;
            for (index, partition) in (0..).zip(&topic.partitions) {
                let Some(moving) = &partition.reassignment else { continue };
                let config: &TopicConfig = config
                    .get_or_insert_with(|| image.topic_defaults(node).resolve(&topic.configs));
                let min_isr = effective_min_isr(config, moving.target.len());
                if is_ready(partition, moving, min_isr) {
                    let id = PartitionId { topic: topic.id, index };
                    ready.push((id, moving.target.clone(), min_isr));
                }
            }
        }
        for (id, target, min_isr) in ready {
            let image = draft.image();
            let current = image.partition(id).expect("it was just found");
            if current.leader.is_none_or(|leader| target.contains(&leader)) {
                // A move to a replica that is about to leave must finish, or be called off, first.
                if current.successor.is_some_and(|node| !target.contains(&node)) {
                    continue;
                }
                let next = finish(current, target, min_isr);
                draft.change_partition(id, next, "its reassignment is over");
            } else if may_drain
                && current.successor.is_none()
                && let Some(&successor) =
                    target.iter().find(|&&n| moves::may_succeed(image, current, n))
            {
                moves::begin(draft, id, successor, "its reassignment removes its leader");
            }
        }
    }
}

fn check_target(image: &Image, target: &[NodeId]) -> Result<(), Refusal> {
    let message = if target.is_empty() {
        "A partition needs a replica. List one, or send no list to cancel.".to_owned()
    } else if let Some(node) = target.iter().find(|node| !image.brokers.contains_key(node)) {
        format!("The cluster has no broker {node}. Start it first, or name another.")
    } else if target.iter().collect::<BTreeSet<_>>().len() != target.len() {
        "The replicas name a broker twice. List each once.".to_owned()
    } else {
        return Ok(());
    };
    refuse(InvalidReplicaAssignment, message)
}

fn check_factor(current: &Partition, target: &[NodeId], may_change: bool) -> Result<(), Refusal> {
    let factor = current.reassignment.as_ref().map_or(&current.replicas, |m| &m.target).len();
    if may_change || factor == target.len() {
        return Ok(());
    }
    let message = format!(
        "The partition would go from {factor} replica(s) to {}, and the request forbids a change \
         of replication factor.",
        target.len()
    );
    refuse(InvalidReplicationFactor, message)
}

pub(super) fn original_to_return_to(partition: &Partition) -> Result<Vec<NodeId>, Refusal> {
    let Some(moving) = &partition.reassignment else {
        return refuse(NoReassignmentInProgress, "The partition is not being reassigned.");
    };
    if !keeps_every_record(partition, &moving.original) {
        let message = "Only the new replicas have every record, so cancelling would lose some. \
                       Wait until an old one is in sync, or reassign the partition.";
        return refuse(InvalidReplicaAssignment, message);
    }
    Ok(moving.original.clone())
}

/// Whether `kept` includes a replica that has every committed record, if any replica has. The last
/// such copy may be on a disk that is not mounted.
fn keeps_every_record(partition: &Partition, kept: &[NodeId]) -> bool {
    let absent = partition.absent.iter().map(|copy| copy.node).collect();
    let complete =
        [&partition.isr, &partition.eligible, &absent].into_iter().find(|it| !it.is_empty());
    complete.is_none_or(|nodes| nodes.iter().any(|node| kept.contains(node)))
}

/// The partition on its way to `target`.
pub(super) fn with_target(
    current: &Partition,
    target: Vec<NodeId>,
    automatic: Option<AutomaticMove>,
) -> Partition {
    let original = current.reassignment.as_ref().map_or(&current.replicas, |m| &m.original).clone();
    // A replica that an earlier target added is of no use unless it has caught up.
    let stays = |node: &NodeId| {
        [&original, &current.isr, &current.eligible].iter().any(|nodes| nodes.contains(node))
            || current.absent.iter().any(|copy| copy.node == *node)
    };
    let leaving: BTreeSet<_> =
        current.replicas.iter().filter(|node| !target.contains(node) && stays(node)).collect();
    let replicas: Vec<_> = target.iter().chain(leaving).copied().collect();
    let only_reorders = replicas.len() == target.len() && replicas.len() == original.len();
    let reassignment =
        (!only_reorders).then(|| Box::new(Reassignment { original, target, automatic }));
    Partition { replicas, reassignment, ..current.clone() }
}

/// The target must be as safe and as writable as the partition is now, as far as its size allows.
/// An old replica that stays need not be in sync, or one dead broker would hold up every move. But
/// no copy is deleted while only one of those that stay is in sync.
fn is_ready(partition: &Partition, moving: &Reassignment, min_isr: u16) -> bool {
    let Reassignment { original, target, .. } = moving;
    let in_sync = |nodes: &[NodeId]| nodes.iter().filter(|n| partition.isr.contains(n)).count();
    let as_writable = partition.isr.len().min(min_isr.into());
    let is_leaving = |node: &NodeId| !target.contains(node);
    let two_copies = target.len().min(2);
    if original == target {
        let keeps_copies =
            in_sync(original) >= two_copies || !partition.complete().any(|node| is_leaving(&node));
        return keeps_every_record(partition, original)
            && keeps_copies
            && in_sync(original) >= as_writable;
    }
    let floor = if partition.replicas.iter().any(is_leaving) { two_copies } else { 1 };
    let as_safe = in_sync(original).min(target.len());
    target.iter().all(|node| original.contains(node) || partition.isr.contains(node))
        && in_sync(target) >= as_safe.max(as_writable).max(floor)
}

fn finish(current: &Partition, target: Vec<NodeId>, min_isr: u16) -> Partition {
    let isr = target.iter().copied().filter(|node| current.isr.contains(node)).collect();
    let mut next = Partition { replicas: target, min_isr, reassignment: None, ..current.clone() };
    set_isr(&mut next, isr);
    next
}

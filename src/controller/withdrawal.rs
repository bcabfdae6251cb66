//! Handles replicas' requests to be taken out of the ISR, or relieved as leader.

use kafka_protocol::ResponseError;

use super::election::{elect_cleanly, set_isr};
use super::{Draft, moves};
use crate::ids::{BrokerEpoch, NodeId, PartitionId};
use crate::metadata::{AbsentCopy, IsrProposal, Partition, WithdrawalCause};

pub(super) fn withdraw(
    draft: &mut Draft,
    node: NodeId,
    report: &IsrProposal,
) -> Result<(), ResponseError> {
    let id = report.partition;
    let current = draft.image().partition(id).ok_or(ResponseError::UnknownTopicOrPartition)?;
    if report.partition_epoch != current.epoch {
        return Err(ResponseError::InvalidUpdateVersion);
    }
    if report.cause != WithdrawalCause::Damage && current.leader != Some(node) {
        return Err(ResponseError::InvalidRequest);
    }
    let current = current.clone();
    match report.cause {
        WithdrawalCause::Damage => return withdraw_damaged(draft, node, report, current),
        WithdrawalCause::NoRoom { successor } => {
            return move_to_room(draft, (node, successor), report, current);
        }
        WithdrawalCause::LacksCommitted => depose(draft, node, id, current),
        WithdrawalCause::Shorter { successor, epoch } => {
            prefer_longer(draft, (successor, epoch), id, current)
        }
    }
    Ok(())
}

/// Takes `node` out of the ISR and the eligible set, unless nobody else could lead. A leader first
/// drains to its successor, and then reports again.
fn withdraw_damaged(
    draft: &mut Draft,
    node: NodeId,
    report: &IsrProposal,
    current: Partition,
) -> Result<(), ResponseError> {
    let (image, id, mut without) = (draft.image(), report.partition, current.clone());
    without.disqualify(node);
    let next = elect_cleanly(image, &without);
    let successor = next.leader.ok_or(ResponseError::EligibleLeadersNotAvailable)?;
    let reason = format!("the copy on broker {node} is damaged");
    if current.leader == Some(node) && !report.hands_over {
        if current.successor.is_none() && moves::may_succeed(image, &current, successor) {
            moves::begin(draft, id, successor, &reason);
        }
    } else if next != current {
        draft.change_partition(id, next, &reason);
    }
    Ok(())
}

/// Moves leadership off a full disk. A leader with no room at all cannot store its last appends, so
/// it may never drain, and then asks to be replaced anyway.
fn move_to_room(
    draft: &mut Draft,
    (node, successor): (NodeId, NodeId),
    report: &IsrProposal,
    current: Partition,
) -> Result<(), ResponseError> {
    if !moves::may_succeed(draft.image(), &current, successor) {
        return Err(ResponseError::EligibleLeadersNotAvailable);
    }
    let reason = format!("the disk of broker {node} is full or has stalled");
    if report.hands_over {
        let next =
            moves::complete(draft.image(), &Partition { successor: Some(successor), ..current });
        draft.change_partition(report.partition, next, &reason);
    } else if current.successor.is_none() {
        moves::begin(draft, report.partition, successor, &reason);
    }
    Ok(())
}

/// Removes a leader that has lost committed records. If no other replica is known to be complete,
/// the partition waits until all of them can be compared.
fn depose(draft: &mut Draft, node: NodeId, id: PartitionId, mut partition: Partition) {
    let directory = draft.image().brokers[&node].online_disks().next().unwrap_or_default();
    partition.disqualify(node);
    partition.absent.push(AbsentCopy { node, directory, versions: 0..0 });
    let next = elect_cleanly(draft.image(), &partition);
    let reason = format!("broker {node} lacks records that a follower knows to be committed");
    draft.change_partition(id, next, &reason);
}

/// The successor has all that the leader has, so it is as fit to lead. If it has gone meanwhile,
/// only the partition epoch rises, which tells the leader to go on.
fn prefer_longer(
    draft: &mut Draft,
    (successor, epoch): (NodeId, BrokerEpoch),
    id: PartitionId,
    mut next: Partition,
) {
    let image = draft.image();
    if next.replicas.contains(&successor)
        && image.is_active(successor)
        && image.brokers[&successor].epoch == epoch
    {
        set_isr(&mut next, vec![successor]);
        (next.leader, next.successor) = (Some(successor), None);
    }
    draft.change_partition(
        id,
        next,
        &format!("broker {successor} has a longer log than its leader"),
    );
}

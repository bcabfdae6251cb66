//! Replicas that report their own copy damaged.

use kafka_protocol::ResponseError;

use super::election::elect_cleanly;
use super::{Draft, moves};
use crate::ids::NodeId;
use crate::metadata::IsrProposal;

/// Takes `node` out of the ISR and the eligible set, unless nobody else could lead. A leader first
/// drains to its successor, and then reports again.
pub(super) fn withdraw(
    draft: &mut Draft,
    node: NodeId,
    report: &IsrProposal,
) -> Result<(), ResponseError> {
    let (image, id) = (draft.image(), report.partition);
    let current = image.partition(id).ok_or(ResponseError::UnknownTopicOrPartition)?;
    if report.partition_epoch != current.epoch {
        return Err(ResponseError::InvalidUpdateVersion);
    }
    let next = elect_cleanly(image, current, |replica| replica == node);
    let heir = next.leader.ok_or(ResponseError::EligibleLeadersNotAvailable)?;
    let reason = format!("the copy on broker {node} is damaged");
    if current.leader == Some(node) && !report.hands_over {
        if current.successor.is_none() && moves::may_succeed(image, current, heir) {
            moves::begin(draft, id, heir, &reason);
        }
    } else if next != *current {
        draft.change_partition(id, next, &reason);
    }
    Ok(())
}

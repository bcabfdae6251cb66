//! Changes of a partition's lane, which move its replicas to other shards.
//!
//! A lane changes only together with the leader epoch, so that no shard leads in an epoch in which
//! another has. The leader drains first, and no producer is refused a batch that was stored. If it
//! has not drained in time, the lane changes anyway: the leader stays, and so do its records.

use kafka_protocol::ResponseError::UnknownTopicOrPartition;

use super::{Draft, refuse};
use crate::ids::{Lane, LeaderEpoch, PartitionId};
use crate::metadata::{Partition, Refusal};

pub(super) fn change(
    draft: &mut Draft,
    id: PartitionId,
    lane: Lane,
    reason: &str,
) -> Result<(), Refusal> {
    let current = find(draft, id)?;
    if current.next_lane.unwrap_or(current.lane) != lane {
        begin(draft, id, Partition { next_lane: Some(lane), ..current }, reason);
    }
    Ok(())
}

/// A leader's log changes its disk between two epochs, as it would change its shard.
pub(super) fn end_epoch(
    draft: &mut Draft,
    id: PartitionId,
    epoch: LeaderEpoch,
) -> Result<(), Refusal> {
    let current = find(draft, id)?;
    if current.leader_epoch == epoch && current.next_lane.is_none() {
        let next = Partition { next_lane: Some(current.lane), ..current };
        begin(draft, id, next, "its leader's log moves to another directory");
    }
    Ok(())
}

/// The partition in its next lane, if it has one.
pub(super) fn complete(partition: Partition) -> Partition {
    Partition { lane: partition.next_lane.unwrap_or(partition.lane), next_lane: None, ..partition }
}

fn begin(draft: &mut Draft, id: PartitionId, next: Partition, reason: &str) {
    draft.change_partition(id, if next.leader.is_some() { next } else { complete(next) }, reason);
}

fn find(draft: &Draft, id: PartitionId) -> Result<Partition, Refusal> {
    draft.image().check_replicas_may_move()?;
    match draft.image().partition(id) {
        Some(partition) => Ok(partition.clone()),
        None => refuse(UnknownTopicOrPartition, "The partition has been deleted."),
    }
}

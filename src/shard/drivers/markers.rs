//! Ends a transaction in a partition that the shard leads.

use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::ResponseError::{self, *};

use super::coordinator_host::ShardHost;
use crate::coordinator::group::{OFFSETS_TOPIC, Written};
use crate::ids::PartitionId;
use crate::replication::{Acks, AppendOptions, Origin, PendingAcks};
use crate::runtime::Runtime;
use crate::shard::state::Shard;
use crate::wire::marker::Marker;
use crate::wire::mirror::is_copied_producer;

enum Replication {
    Acks(PendingAcks),
    Offsets(Written),
}

/// Appends the marker now, and resolves once it is replicated. `raises_epoch` is for the protocol
/// in which each marker has a higher epoch than its transaction's batches.
pub fn write_marker<R: Runtime>(
    owner: &Rc<Shard<R>>,
    id: PartitionId,
    marker: Marker,
    raises_epoch: bool,
    deadline: Instant,
) -> impl Future<Output = Result<(), ResponseError>> + use<R> {
    let appended = append(owner, id, (marker, raises_epoch), deadline);
    async move {
        match appended? {
            Replication::Acks(acks) => acks.await.pop().map_or(Ok(()), |(_, error)| Err(error)),
            Replication::Offsets(written) => {
                written.await.map_err(|_| NotLeaderOrFollower)?.map_err(|_| RequestTimedOut)
            }
        }
    }
}

fn append<R: Runtime>(
    owner: &Rc<Shard<R>>,
    id: PartitionId,
    (marker, raises_epoch): (Marker, bool),
    deadline: Instant,
) -> Result<Replication, ResponseError> {
    if owner.replicas().leading(id, None)?.1.config.is_mirror {
        // A marker would take an offset of the source's. A producer of this cluster has no record
        // here, and only the source may end the transactions that were copied.
        let is_copied = is_copied_producer(marker.producer_id);
        return if is_copied {
            Err(PolicyViolation)
        } else {
            Ok(Replication::Acks(PendingAcks::default()))
        };
    }
    if !owner.appender.has_room_for_marker(id, marker.producer_id) {
        return Err(NotEnoughReplicas);
    }
    let key = owner.replicas().admit_marker(&owner.storage.store(), id, &marker, raises_epoch)?;
    if owner.storage.store()[key].identity().topic_name() == OFFSETS_TOPIC {
        // Only the group coordinator may write there, or its memory would not match its log.
        let turn =
            owner.groups.turn(&ShardHost::new(owner), id, |turn| turn.end_transaction(marker));
        return turn.map_err(|_| NotLeaderOrFollower)?.map(Replication::Offsets);
    }
    let (now, now_ms) = (owner.runtime.now(), owner.runtime.wall_clock_ms());
    let options =
        AppendOptions { acks: Acks::All, origin: Origin::Coordinator, now, now_ms, deadline };
    let (acks, batch) = (PendingAcks::default(), (id, marker.to_batch(now_ms)));
    let appended = owner.replicas().append(&mut owner.storage.store(), batch, &options, (&acks, 0));
    appended.map(|_| Replication::Acks(acks)).map_err(|rejection| rejection.error)
}

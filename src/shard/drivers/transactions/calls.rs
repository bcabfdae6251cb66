//! Sends a call to the broker that must carry it out, and carries it out there.

use std::future::{poll_fn, ready};
use std::rc::Rc;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{Either, LocalBoxFuture};
use kafka_protocol::ResponseError::{
    self, CoordinatorNotAvailable, NetworkException, NotLeaderOrFollower,
};

use super::caller;
use super::requests::{coordinate_transaction, transaction_route};
use crate::coordinator::transaction::{Producer, Request};
use crate::ids::{NodeId, PartitionId};
use crate::peer::transactions::{Answer, Call, MarkerWrite, Outcome, ShareCall, Verification};
use crate::runtime::{Runtime, TaskKind};
use crate::shard::drivers::coordinator_host::ShardHost;
use crate::shard::state::Shard;
use crate::shard::write_marker;
use crate::wire::TopicKey;

/// Asks a transaction's coordinator whether it has these partitions, or has it add them. The answer
/// comes in a bounded time.
pub async fn verify<R: Runtime>(
    shard: &Rc<Shard<R>>,
    asked: Verification,
) -> Result<i32, ResponseError> {
    let coordinator = transaction_route(shard, &asked.transactional_id)?.id;
    match call_leader(shard, coordinator, Call::Verification(asked)).await? {
        Outcome::CoordinatorEpoch(epoch) => Ok(epoch),
        _ => Err(ResponseError::UnknownServerError),
    }
}

/// Has the leader of partition `id` carry out `call`. The answer comes in a bounded time.
pub async fn call_leader<R: Runtime>(shard: &Rc<Shard<R>>, id: PartitionId, call: Call) -> Answer {
    let leader = shard.metadata.topic(&TopicKey::Id(id.topic))?.route(id.index)?.1.leader;
    send(shard, leader.ok_or(CoordinatorNotAvailable)?, call).await
}

/// Sends `call` now. After an error it may or may not have been carried out.
pub(super) fn send<R: Runtime>(
    shard: &Rc<Shard<R>>,
    node: NodeId,
    call: Call,
) -> impl Future<Output = Answer> + use<R> {
    if node == shard.config.node_id {
        return Either::Left(perform(shard, call));
    }
    let (sender, answer) = oneshot::channel();
    if let Some(generation) = shard.transaction_links.borrow_mut().queue(node, (call, sender)) {
        shard.spawn_as(TaskKind::Coordinator, caller::run(shard.clone(), node, generation));
    }
    Either::Right(answer.map(|answer| answer.unwrap_or(Err(NetworkException))))
}

/// Passes `call` to its shard on this broker. Markers are appended in the order of these calls.
pub(super) fn perform<R: Runtime>(
    shard: &Rc<Shard<R>>,
    call: Call,
) -> LocalBoxFuture<'static, Answer> {
    let route = match &call {
        Call::Verification(asked) => transaction_route(shard, &asked.transactional_id),
        Call::Marker(MarkerWrite { partition, .. })
        | Call::Share(ShareCall { coordinator: partition, .. })
        | Call::End(partition) => shard
            .metadata
            .topic(&TopicKey::Id(partition.topic))
            .and_then(|entry| Ok(entry.route(partition.index)?.0)),
    };
    let on_owner = move |owner| match call {
        Call::Marker(write) => append_marker(&owner, write).boxed_local(),
        Call::Verification(asked) => ask_coordinator(owner, asked).boxed_local(),
        Call::Share(asked) => serve_share_leader(owner, asked).boxed_local(),
        Call::End(id) => ready(high_watermark(&owner, id)).boxed_local(),
    };
    match route {
        Ok(route) => shard.call(route.shard, on_owner).boxed_local(),
        Err(error) => ready(Err(error)).boxed_local(),
    }
}

/// A marker that was meant for an earlier leader epoch may be a late copy of one that is written.
fn append_marker<R: Runtime>(
    owner: &Rc<Shard<R>>,
    MarkerWrite { partition, leader_epoch, marker, raises_epoch }: MarkerWrite,
) -> impl Future<Output = Answer> + use<R> {
    let is_leading = owner.replicas().leading(partition, Some(leader_epoch)).is_ok();
    let deadline = owner.runtime.now() + owner.config.transactions.commit_timeout;
    let written =
        is_leading.then(|| write_marker(owner, partition, marker, raises_epoch, deadline));
    let outcome = Outcome::CoordinatorEpoch(marker.coordinator_epoch);
    async move { written.ok_or(NotLeaderOrFollower)?.await.map(|()| outcome) }
}

async fn ask_coordinator<R: Runtime>(owner: Rc<Shard<R>>, asked: Verification) -> Answer {
    let Verification { transactional_id, producer_id, producer_epoch, adds, partitions } = asked;
    let producer = Producer { id: producer_id, epoch: producer_epoch };
    let request = match adds {
        true => Request::Add { producer, partitions },
        false => Request::Verify { producer, partitions },
    };
    let granted = coordinate_transaction(owner, transactional_id, request, None).await?;
    let outcome = granted.map(|it| Outcome::CoordinatorEpoch(it.coordinator_epoch));
    outcome.ok_or(ResponseError::UnknownServerError)
}

async fn serve_share_leader<R: Runtime>(owner: Rc<Shard<R>>, asked: ShareCall) -> Answer {
    let image = owner.image();
    let sizes = |topic| image.partition_count_of(topic);
    let (replies, written) =
        owner.groups.turn(&ShardHost::new(&owner), asked.coordinator, |turn| {
            turn.shares().serve_leader(&asked.group, &asked.requests, &sizes)
        })??;
    written.await.map_err(|_| ResponseError::NotCoordinator)??;
    poll_fn(|cx| owner.memory.poll_room_for_appends(cx)).await;
    Ok(Outcome::Share(replies))
}

fn high_watermark<R: Runtime>(owner: &Shard<R>, id: PartitionId) -> Answer {
    Ok(Outcome::End(owner.replicas().readable(&owner.storage.store(), id, None, false)?.end))
}

//! DeleteRecords for a partition of the offsets topic, which only a damaged one allows.

use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::ResponseError;

use crate::coordinator::group::OFFSETS_TOPIC;
use crate::ids::{Offset, PartitionId};
use crate::runtime::Runtime;
use crate::shard::{Shard, ShardHost};

/// Writes all that the coordinator holds again, and once that is replicated, deletes everything
/// before it. Returns the log's new start.
pub async fn delete<R: Runtime>(
    owner: &Rc<Shard<R>>,
    id: PartitionId,
    deadline: Instant,
) -> Result<Offset, ResponseError> {
    let (key, epoch) = owner.replicas().leading(id, None).map(|it| (it.0, it.1.leader_epoch))?;
    if !owner.storage.store().is_damaged(key) {
        return Err(ResponseError::InvalidTopicException);
    }
    let (host, end) = (ShardHost::new(owner), owner.storage.store()[key].end());
    let written = owner.groups.turn(&host, id, |turn| turn.write_all_again())??;
    written.await.map_err(|_| ResponseError::NotLeaderOrFollower)??;
    owner.replicas().leading(id, Some(epoch))?;
    let times = (owner.runtime.now(), deadline);
    let (start, acks) =
        owner.replicas().delete_records(&mut owner.storage.store(), (id, Some(end)), times)?;
    owner.groups.turn(&host, id, |turn| turn.forget_damage())?;
    tracing::warn!("gave up the damaged records of {OFFSETS_TOPIC}-{}, as asked", id.index);
    acks.await.pop().map_or(Ok(start), |(_, error)| Err(error))
}

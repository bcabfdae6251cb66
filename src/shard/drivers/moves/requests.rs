//! Takes requests for a replica's directory, on any shard.

use kafka_protocol::ResponseError::{
    self, KafkaStorageError, ReplicaNotAvailable, UnknownTopicOrPartition, UnsupportedVersion,
};

use crate::ids::PartitionId;
use crate::log::Destination;
use crate::metadata::topic_names;
use crate::runtime::Runtime;
use crate::shard::state::Shard;

/// Begins to move this node's replica to the directory with index `root`, or cancels its move if it
/// is there. `ReplicaNotAvailable` means that the replica will be created there, if it ever comes.
pub fn move_to_directory<R: Runtime>(
    shard: &Shard<R>,
    id: PartitionId,
    root: usize,
    bytes_per_second: Option<u64>,
) -> Result<(), ResponseError> {
    let (image, disks) = (shard.image(), shard.storage.disks());
    let partition = image.partition(id).ok_or(UnknownTopicOrPartition)?;
    let topic = &*image.topics[&id.topic].name;
    let is_replica = partition.replicas.contains(&shard.config.node_id);
    match is_replica {
        true if partition.is_offline(shard.config.node_id) => return Err(KafkaStorageError),
        true => check_online(shard, root)?,
        false => prefer_directory(shard, (topic, id.index), root)?,
    }
    let name = format!("{topic}-{}", id.index);
    if image.check_replicas_may_move().is_ok() && disks.volume_count() > 1 {
        // Another shard may have a later image, and have created the replica already.
        let version = image.version + u64::from(!is_replica);
        let destination = Destination { root, bytes_per_second, version, ..Default::default() };
        shard.storage.destinations().set(id, destination);
    } else if is_replica
        && shard.storage.store().placement().find_root(&name).is_some_and(|it| it != root)
    {
        let line = format_args!(
            "{name} cannot move to another directory before feature level 2. Upgrade every node, \
             and then restart this one"
        );
        shard.warnings.warn("directory move", line);
        return Err(UnsupportedVersion);
    }
    is_replica.then_some(()).ok_or(ReplicaNotAvailable)
}

/// Chooses the directory in which a replica will be created. Its topic need not exist yet.
pub fn prefer_directory<R: Runtime>(
    shard: &Shard<R>,
    (topic, index): (&str, i32),
    root: usize,
) -> Result<(), ResponseError> {
    check_online(shard, root)?;
    if topic_names::is_legal(topic) && index >= 0 {
        shard.storage.destinations().prefer(format!("{topic}-{index}"), root);
    }
    Ok(())
}

fn check_online<R: Runtime>(shard: &Shard<R>, root: usize) -> Result<(), ResponseError> {
    shard.storage.disks().is_online(root).then_some(()).ok_or(KafkaStorageError)
}

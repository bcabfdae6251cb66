//! AlterReplicaLogDirs: moves this broker's replicas between its directories.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{self, LogDirNotFound, UnknownTopicOrPartition};
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, TopicName,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, find_partition};
use crate::config::absolute_dir;
use crate::metadata::Action;
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::{Shard, move_to_directory, prefer_directory};

pub(in crate::api) async fn handle<R: Runtime>(
    shard: &Shard<R>,
    cx: &Context,
    request: AlterReplicaLogDirsRequest,
) -> AlterReplicaLogDirsResponse {
    let admitted = cx.require(Action::ALTER, CLUSTER).map_err(ResponseError::from);
    let roots: Vec<_> =
        shard.config.log_dirs().map(|path| absolute_dir(path).display().to_string()).collect();
    // As in Kafka, a partition that is named twice goes to the later directory.
    let mut targets = BTreeMap::new();
    for directory in &request.dirs {
        let root = roots.iter().position(|root| root == directory.path.as_str());
        for topic in &directory.topics {
            targets.extend(topic.partitions.iter().map(|&index| ((&topic.name, index), root)));
        }
    }
    let (mut targets, mut results) = (targets.into_iter(), Vec::new());
    let step = |_| {
        let Some(((name, index), root)) = targets.next() else { return false };
        let outcome = admitted.and_then(|()| alter(shard, (name, index), root));
        let result = AlterReplicaLogDirPartitionResult::default()
            .with_partition_index(index)
            .with_error_code(outcome.err().map_or(0, |error| error.code()));
        if results.last().is_none_or(|it: &AlterReplicaLogDirTopicResult| it.topic_name != *name) {
            results.push(AlterReplicaLogDirTopicResult::default().with_topic_name(name.clone()));
        }
        results.last_mut().expect("the topic has a result").partitions.push(result);
        true
    };
    shard.runtime.in_slices(step).await;
    AlterReplicaLogDirsResponse::default().with_results(results)
}

fn alter<R: Runtime>(
    shard: &Shard<R>,
    (name, index): (&TopicName, i32),
    root: Option<usize>,
) -> Result<(), ResponseError> {
    let root = root.ok_or(LogDirNotFound)?;
    match find_partition(&shard.image(), name, index) {
        Ok(id) => move_to_directory(shard, id, root, None),
        Err(_) => prefer_directory(shard, (name, index), root).and(Err(UnknownTopicOrPartition)),
    }
}

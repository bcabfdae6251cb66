//! DescribeLogDirs: the size of each replica in each of this broker's directories.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};

use crate::api::access::CLUSTER;
use crate::api::context::Context;
use crate::ids::PartitionId;
use crate::metadata::{Action, Image};
use crate::runtime::Runtime;
use crate::shard::Shard;

const ERROR_FROM: i16 = 3;

pub(in crate::api) async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    if let Err(denied) = cx.require(Action::DESCRIBE, CLUSTER) {
        let code = if cx.version >= ERROR_FROM { denied.code() } else { 0 };
        return DescribeLogDirsResponse::default().with_error_code(code);
    }
    let image = shard.image();
    let wanted: Option<BTreeSet<_>> = request.topics.map(|topics| {
        let known = topics.iter().filter_map(|t| Some((image.topic_named(&t.topic)?.id, t)));
        let ids = known.flat_map(|(topic, asked)| {
            asked.partitions.iter().map(move |&index| PartitionId { topic, index })
        });
        ids.collect()
    });
    let shares = join_all((0..shard.shard_count()).map(|owner| shard.call(owner, log_sizes))).await;
    let mut sizes = shares.concat();
    sizes.retain(|(_, id, _)| wanted.as_ref().is_none_or(|wanted| wanted.contains(id)));
    sizes.sort_unstable();
    let results = shard.config.log_dirs().enumerate().map(|(root, path)| {
        let own: Vec<_> =
            sizes.iter().filter(|log| log.0 == root).map(|log| (log.1, log.2)).collect();
        let volume =
            shard.storage.disks().is_online(root).then(|| shard.runtime.volume_bytes(path));
        directory(path, volume, by_topic(&image, &own))
    });
    DescribeLogDirsResponse::default().with_results(results.collect())
}

fn by_topic(image: &Image, sizes: &[(PartitionId, u64)]) -> Vec<DescribeLogDirsTopic> {
    let topics = sizes.chunk_by(|(a, _), (b, _)| a.topic == b.topic).filter_map(|logs| {
        let name = TopicName(image.topics.get(&logs[0].0.topic)?.name.to_string().into());
        let partitions = logs.iter().map(|&(id, bytes)| {
            DescribeLogDirsPartition::default()
                .with_partition_index(id.index)
                .with_partition_size(bytes as i64)
        });
        Some(DescribeLogDirsTopic::default().with_name(name).with_partitions(partitions.collect()))
    });
    let mut topics: Vec<_> = topics.collect();
    topics.sort_by(|a, b| a.name.cmp(&b.name));
    topics
}

/// Each replica comes with the index of its directory.
async fn log_sizes<R: Runtime>(owner: Rc<Shard<R>>) -> Vec<(usize, PartitionId, u64)> {
    let (replicas, store) = (owner.replicas(), owner.storage.store());
    replicas
        .iter()
        .map(|(key, replica)| (store[key].root(), replica.id, store[key].size_bytes()))
        .collect()
}

/// An offline directory has no `volume`.
fn directory(
    path: &Path,
    volume: Option<io::Result<(u64, u64)>>,
    topics: Vec<DescribeLogDirsTopic>,
) -> DescribeLogDirsResult {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let result =
        DescribeLogDirsResult::default().with_log_dir(absolute.display().to_string().into());
    match volume {
        None => result.with_error_code(ResponseError::KafkaStorageError.code()),
        Some(Ok((total, usable))) => {
            let bytes = |bytes: u64| bytes.min(i64::MAX as u64);
            result
                .with_topics(topics)
                .with_total_bytes(bytes(total) as i64)
                .with_usable_bytes(bytes(usable) as i64)
        }
        Some(Err(error)) => {
            tracing::warn!("cannot measure the volume of {absolute:?}: {error}");
            result.with_error_code(ResponseError::KafkaStorageError.code())
        }
    }
}

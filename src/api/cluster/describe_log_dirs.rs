//! DescribeLogDirs: the size of each replica in each of this broker's directories.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};

use crate::api::access::CLUSTER;
use crate::api::context::Context;
use crate::config::absolute_dir;
use crate::ids::{Lane, Offset, PartitionId};
use crate::log::Destination;
use crate::metadata::{Action, Image};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::wire::lanes;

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
    let shares = join_all((0..shard.shard_count()).map(|owner| shard.call(owner, replicas))).await;
    let mut replicas = shares.concat();
    replicas.retain(|it| wanted.as_ref().is_none_or(|wanted| wanted.contains(&it.id)));
    // Two shards may have answered at different steps of a transfer.
    replicas.sort_unstable_by_key(|it| (it.id, it.lag.is_some(), !it.is_in_use));
    replicas.dedup_by_key(|it| (it.id, it.lag.is_some()));
    let shows_lanes = lanes::read(&request.unknown_tagged_fields).is_some();
    let results = shard.config.log_dirs().enumerate().map(|(root, path)| {
        let own: Vec<_> = replicas.iter().filter(|it| it.root == root).collect();
        let volume =
            shard.storage.disks().is_online(root).then(|| shard.runtime.volume_bytes(path));
        directory(path, volume, by_topic(&image, &own, shows_lanes))
    });
    DescribeLogDirsResponse::default()
        .with_results(results.collect())
        .with_unknown_tagged_fields(tagged(shows_lanes, shard.shard_count() as u32))
}

#[derive(Clone, Copy)]
struct Replica {
    id: PartitionId,
    root: usize,
    bytes: u64,
    lane: Lane,
    is_in_use: bool,
    /// Only a future replica has one.
    lag: Option<Offset>,
}

fn tagged(is_shown: bool, number: u32) -> BTreeMap<i32, Bytes> {
    if is_shown { lanes::field(number) } else { BTreeMap::new() }
}

fn by_topic(image: &Image, replicas: &[&Replica], shows_lanes: bool) -> Vec<DescribeLogDirsTopic> {
    let topics = replicas.chunk_by(|a, b| a.id.topic == b.id.topic).filter_map(|replicas| {
        let name = TopicName(image.topics.get(&replicas[0].id.topic)?.name.to_string().into());
        let partitions = replicas.iter().map(|replica| {
            DescribeLogDirsPartition::default()
                .with_partition_index(replica.id.index)
                .with_partition_size(replica.bytes as i64)
                .with_is_future_key(replica.lag.is_some())
                .with_offset_lag(replica.lag.unwrap_or(0))
                .with_unknown_tagged_fields(tagged(shows_lanes, replica.lane.0))
        });
        Some(DescribeLogDirsTopic::default().with_name(name).with_partitions(partitions.collect()))
    });
    let mut topics: Vec<_> = topics.collect();
    topics.sort_by(|a, b| a.name.cmp(&b.name));
    topics
}

/// A shard's replicas, those in transit and the future ones included.
async fn replicas<R: Runtime>(owner: Rc<Shard<R>>) -> Vec<Replica> {
    let (image, destinations) = (owner.image(), owner.storage.destinations().all());
    let (store, mut replicas) = (owner.storage.store(), Vec::new());
    for (_, log) in store.logs().filter(|(_, log)| !log.is_unconfirmed()) {
        let (id, root, is_in_use) = (log.identity().id(), log.root(), log.is_in_use());
        // A log's own lane changes only with its shard.
        let assigned = image.partition(id).map(|it| it.lane);
        let lane = assigned.filter(|it| it.shard(owner.shard_count()) == owner.index);
        let lane = lane.unwrap_or(log.identity().lane());
        let replica = Replica { id, root, bytes: log.size_bytes(), lane, is_in_use, lag: None };
        replicas.push(replica);
        if let Some(&Destination { root, progress, .. }) =
            destinations.get(&id).filter(|it| it.root != root)
        {
            let lag = Some((log.end() - progress.end.max(log.start())).max(0));
            replicas.push(Replica { root, bytes: progress.bytes, lag, ..replica });
        }
    }
    replicas
}

/// An offline directory has no `volume`.
fn directory(
    path: &Path,
    volume: Option<io::Result<(u64, u64)>>,
    topics: Vec<DescribeLogDirsTopic>,
) -> DescribeLogDirsResult {
    let absolute = absolute_dir(path).display().to_string();
    let result = DescribeLogDirsResult::default().with_log_dir(absolute.clone().into());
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

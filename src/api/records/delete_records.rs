//! DeleteRecords.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use crate::api::access::{CLUSTER, topic};
use crate::api::context::Context;
use crate::api::groups::damaged_offsets;
use crate::config::mirror;
use crate::coordinator::group::OFFSETS_TOPIC;
use crate::ids::{Offset, PartitionId};
use crate::metadata::Action;
use crate::metadata::topic_names::is_internal;
use crate::runtime::Runtime;
use crate::shard::Shard;

const HIGH_WATERMARK: Offset = -1;

enum Deletion {
    /// Up to this offset, or else the high watermark.
    Records(PartitionId, Option<Offset>),
    /// For a partition of the offsets topic, whose coordinator decides.
    DamagedOffsets(PartitionId),
}

type Query = Result<Deletion, ResponseError>;

pub(in crate::api) async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let deadline = shard.runtime.now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    // Of two offsets for one partition, the last counts.
    let mut asked = BTreeMap::new();
    for topic in &request.topics {
        asked.extend(topic.partitions.iter().map(|p| ((&topic.name, p.partition_index), p.offset)));
    }
    let queries = asked.iter().map(|(&(name, index), &offset)| {
        let allowed = cx.require(Action::DELETE, topic(name)).map_err(ResponseError::from);
        let routed = allowed.and(shard.metadata.topic_named(name)).and_then(|entry| {
            // The mirror would not copy them again.
            if mirror::is_active(&entry.topic.configs) {
                cx.require(Action::ALTER, CLUSTER)?;
            }
            Ok(entry.route(index)?.0)
        });
        let offset = Some(offset).filter(|&offset| offset != HIGH_WATERMARK);
        match routed {
            Ok(route) if name.as_str() == OFFSETS_TOPIC && offset.is_none() => {
                (route.shard, Ok(Deletion::DamagedOffsets(route.id)))
            }
            Ok(_) if is_internal(name) => (shard.index, Err(ResponseError::InvalidTopicException)),
            Ok(route) => (route.shard, Ok(Deletion::Records(route.id, offset))),
            Err(error) => (shard.index, Err(error)),
        }
    });
    let outcomes =
        shard.scatter(queries, move |owner, queries| delete(owner, queries, deadline)).await;

    let answers: Vec<_> = asked.into_keys().zip(outcomes).collect();
    let topics = answers.chunk_by(|a, b| a.0.0 == b.0.0).map(|answers| {
        let partitions = answers.iter().map(|((_, index), outcome)| {
            DeleteRecordsPartitionResult::default()
                .with_partition_index(*index)
                .with_low_watermark(outcome.unwrap_or(-1))
                .with_error_code(outcome.err().map_or(0, |error| error.code()))
        });
        DeleteRecordsTopicResult::default()
            .with_name(answers[0].0.0.clone())
            .with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

/// Starts every deletion before it waits for any.
async fn delete<R: Runtime>(
    owner: Rc<Shard<R>>,
    queries: Vec<Query>,
    deadline: Instant,
) -> Vec<Result<Offset, ResponseError>> {
    let times = (owner.runtime.now(), deadline);
    let delete = async |query: Query| match query? {
        Deletion::DamagedOffsets(id) => damaged_offsets::delete(&owner, id, deadline).await,
        Deletion::Records(id, offset) => {
            let (start, pending_acks) =
                owner.replicas().delete_records(&mut owner.storage.store(), (id, offset), times)?;
            pending_acks.await.pop().map_or(Ok(start), |(_, error)| Err(error))
        }
    };
    join_all(queries.into_iter().map(&delete)).await
}

//! OffsetForLeaderEpoch, with which a consumer checks its position after an election.

use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use crate::api::access::{CLUSTER, topic};
use crate::api::context::Context;
use crate::ids::{LeaderEpoch, PartitionId};
use crate::log::EpochEnd;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

struct Query {
    id: PartitionId,
    current: Option<LeaderEpoch>,
    asked: Option<LeaderEpoch>,
}

pub(in crate::api) async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let asked = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(move |p| (&topic.topic, p)));
    let queries = asked.map(|(name, partition)| {
        if !cx.may(Action::CLUSTER_ACTION, CLUSTER) {
            cx.require(Action::DESCRIBE, topic(name))?;
        }
        let (route, _) = shard.metadata.topic_named(name)?.route(partition.partition)?;
        let current = LeaderEpoch::from_wire(partition.current_leader_epoch);
        Ok((
            route.shard,
            Query { id: route.id, current, asked: LeaderEpoch::from_wire(partition.leader_epoch) },
        ))
    });
    let mut found = shard.scatter_each(queries, find).await.into_iter();

    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(found.by_ref()).map(|(asked, found)| {
            let response = EpochEndOffset::default().with_partition(asked.partition);
            match found {
                Ok(None) => response,
                Ok(Some(EpochEnd { epoch, end })) => {
                    response.with_leader_epoch(epoch.0).with_end_offset(end)
                }
                Err(error) => response.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_topic(topic.topic.clone())
            .with_partitions(partitions.collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

async fn find<R: Runtime>(
    owner: Rc<Shard<R>>,
    query: Query,
) -> Result<Option<EpochEnd>, ResponseError> {
    let (replicas, store) = (owner.replicas(), owner.storage.store());
    let (key, replica, _) = replicas.leading(query.id, query.current)?;
    let log = &store[key];
    Ok(query.asked.filter(|&asked| asked <= replica.leader_epoch).map(|asked| {
        // The log lists only epochs that wrote something, and the present one may not have yet.
        if asked == replica.leader_epoch {
            EpochEnd { epoch: asked, end: log.end() }
        } else {
            log.epochs().end_of(asked, log.end())
        }
    }))
}

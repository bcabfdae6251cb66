//! AddPartitionsToTxn, in the versions that clients send. It adds all of its partitions or none.

use std::collections::BTreeMap;
use std::rc::Rc;

use kafka_protocol::ResponseError::{self, OperationNotAttempted, TopicAuthorizationFailed};
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, TopicName};

use super::{code, coordinate};
use crate::api::access::{topic, transactional_id};
use crate::api::context::Context;
use crate::coordinator::transaction::{Producer, Request};
use crate::ids::PartitionId;
use crate::metadata::{Action, topic_names};
use crate::runtime::Runtime;
use crate::shard::Shard;

type Found = Result<PartitionId, ResponseError>;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let id = &request.v3_and_below_transactional_id;
    let mut asked = BTreeMap::<_, Vec<_>>::new();
    for topic in request.v3_and_below_topics.iter().filter(|it| !it.partitions.is_empty()) {
        asked.entry(&topic.name).or_default().extend(&topic.partitions);
    }
    let allowed = cx.require(Action::WRITE, transactional_id(id)).map_err(ResponseError::from);
    let topics: Vec<_> = asked
        .into_iter()
        .map(|(name, indexes)| (name, find(shard, cx, allowed, (name, indexes))))
        .collect();
    let found = topics.iter().flat_map(|(_, partitions)| partitions).map(|(_, found)| *found);
    let added = match allowed.and(found.collect()) {
        Ok(partitions) => {
            let (producer_id, epoch) =
                (request.v3_and_below_producer_id.0, request.v3_and_below_producer_epoch);
            let producer = Producer { id: producer_id, epoch };
            coordinate(shard, cx, id, Request::Add { producer, partitions }).await
        }
        Err(_) => Err(OperationNotAttempted),
    };
    let answer = |(index, found): (i32, Found)| {
        AddPartitionsToTxnPartitionResult::default()
            .with_partition_index(index)
            .with_partition_error_code(code(cx, &found.and(added)))
    };
    let results = topics.into_iter().map(|(name, partitions)| {
        AddPartitionsToTxnTopicResult::default()
            .with_name(name.clone())
            .with_results_by_partition(partitions.into_iter().map(answer).collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect())
}

fn find<R: Runtime>(
    shard: &Shard<R>,
    cx: &Context,
    allowed: Result<(), ResponseError>,
    (name, indexes): (&TopicName, Vec<i32>),
) -> Vec<(i32, Found)> {
    let entry = allowed.and_then(|()| {
        if topic_names::is_internal(name) {
            return Err(TopicAuthorizationFailed);
        }
        cx.require(Action::WRITE, topic(name))?;
        shard.metadata.topic_named(name)
    });
    let route = |index| entry.as_ref().map_err(|error| *error)?.route(index).map(|it| it.0.id);
    indexes.into_iter().map(|index| (index, route(index))).collect()
}

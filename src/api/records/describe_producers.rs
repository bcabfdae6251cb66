//! DescribeProducers, with which an operator finds the transaction that holds a partition back.

use std::collections::BTreeSet;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse, ProducerId};

use crate::api::access::topic;
use crate::api::context::{Context, Mentions};
use crate::ids::PartitionId;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

pub(in crate::api) async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    mut request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let mut mentions = Mentions::default();
    for asked in &mut request.topics {
        asked.partition_indexes.retain(|&index| mentions.admit((asked.name.clone(), index)));
    }
    let asked = request
        .topics
        .iter()
        .flat_map(|it| it.partition_indexes.iter().map(move |&index| (&it.name, index)));
    let queries = asked.map(|(name, index)| {
        cx.require(Action::READ, topic(name))?;
        let (route, _) = shard.metadata.topic_named(name)?.route(index)?;
        Ok((route.shard, route.id))
    });
    let mut found = shard.scatter_each(queries, describe).await.into_iter();

    let topics = request.topics.iter().map(|asked| {
        let partitions =
            asked.partition_indexes.iter().zip(found.by_ref()).map(|(&index, found)| {
                let response = PartitionResponse::default().with_partition_index(index);
                match found {
                    Ok(producers) => response.with_active_producers(producers),
                    Err(error) => response
                        .with_error_code(error.code())
                        .with_error_message(Some(error.to_string().into())),
                }
            });
        TopicResponse::default().with_name(asked.name.clone()).with_partitions(partitions.collect())
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

async fn describe<R: Runtime>(
    owner: Rc<Shard<R>>,
    id: PartitionId,
) -> Result<Vec<ProducerState>, ResponseError> {
    let key = owner.replicas().leading(id, None)?.0;
    let log = &owner.storage.store()[key];
    let (producers, transactions) = (log.producers(), log.transactions());
    let mut ids: BTreeSet<_> = producers.ids().collect();
    ids.extend(transactions.last_markers().keys());
    ids.extend(transactions.producers_with_open_transactions());
    let describe = |id: i64| {
        // After a loss of records the epoch may be unknown. Any will then do for an abort.
        let (epoch, marker) =
            (log.producer_epoch(id).unwrap_or(0), transactions.last_markers().get(&id));
        let batch = producers.last_batch(id, epoch);
        let times =
            [batch.map(|it| (it.base, it.max_timestamp)), marker.map(|it| (it.offset, it.seen_ms))];
        ProducerState::default()
            .with_producer_id(ProducerId(id))
            .with_producer_epoch(epoch.into())
            .with_last_sequence(batch.map_or(-1, |it| it.last_sequence))
            .with_last_timestamp(times.into_iter().flatten().max().map_or(-1, |(_, time)| time))
            .with_coordinator_epoch(marker.map_or(-1, |it| it.coordinator_epoch))
            .with_current_txn_start_offset(transactions.first_offset_of(id).unwrap_or(-1))
    };
    Ok(ids.into_iter().map(describe).collect())
}

//! DescribeTransactions.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, ProducerId, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use crate::api::access::{topic, transactional_id};
use crate::api::context::{Context, Mentions};
use crate::coordinator::transaction::Transaction;
use crate::ids::PartitionId;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::{Shard, ShardHost, transaction_route};
use crate::wire::TopicKey;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let (mut ids, mut mentions) = (request.transactional_ids, Mentions::default());
    ids.retain(|id| mentions.admit(id.clone()));
    let routed = ids.iter().map(|id| {
        cx.require(Action::DESCRIBE, transactional_id(id))?;
        transaction_route(shard, id).map(|route| (route.shard, (route.id, id.0.clone())))
    });
    let look_up = |owner: Rc<Shard<R>>, (partition, id): (PartitionId, StrBytes)| {
        let host = ShardHost::new(&owner);
        let found = owner.transactions.turn(&host, partition, |turn| turn.get(&id).cloned());
        ready(found.and_then(|found| found.ok_or(ResponseError::TransactionalIdNotFound)))
    };
    let found = shard.scatter_each(routed, look_up).await;
    let states = ids.into_iter().zip(found).map(|(id, found)| {
        let described = match found {
            Ok(state) => describe(shard, cx, &state),
            Err(error) => TransactionState::default().with_error_code(error.code()),
        };
        described.with_transactional_id(id)
    });
    DescribeTransactionsResponse::default().with_transaction_states(states.collect())
}

fn describe<R: Runtime>(shard: &Shard<R>, cx: &Context, state: &Transaction) -> TransactionState {
    let topics = state.partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(|ids| {
        let name = shard.metadata.topic(&TopicKey::Id(ids[0].topic)).ok()?.name.clone();
        let data = TopicData::default().with_partitions(ids.iter().map(|id| id.index).collect());
        cx.may(Action::DESCRIBE, topic(&name)).then(|| data.with_topic(TopicName(name)))
    });
    TransactionState::default()
        .with_transaction_state(state.phase.name().into())
        .with_transaction_timeout_ms(state.timeout_ms)
        .with_transaction_start_time_ms(state.start_ms)
        .with_producer_id(ProducerId(state.producer.id))
        .with_producer_epoch(state.producer.epoch)
        .with_topics(topics.collect())
}

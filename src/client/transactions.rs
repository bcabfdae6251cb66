//! Looks into transactions and ends them, and writes in one.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, DescribeProducersRequest, DescribeTransactionsRequest,
    EndTxnRequest, InitProducerIdRequest, ListTransactionsRequest, TransactionalId,
    WriteTxnMarkersRequest, describe_transactions_response, list_transactions_response,
};
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::admin::PATIENCE;
use super::cluster::{CoordinatorKind, LOOKUP_TIMEOUT, topic_name};
use super::{Backoff, Client, Error, Result};
use crate::ids::TRANSACTIONS_TOPIC;

pub type Listed = list_transactions_response::TransactionState;
pub type Described = describe_transactions_response::TransactionState;

/// A transactional id, and the identity that its coordinator has given this client.
pub struct Transaction {
    pub id: TransactionalId,
    pub producer: (i64, i16),
    added: BTreeSet<i32>,
}

fn check(code: i16, id: &str) -> Result<()> {
    Error::check(code, None, || CoordinatorKind::Transaction.subject(id))
}

/// The requests about transactions. [`Client::transaction_admin`] makes one.
pub struct TransactionAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl TransactionAdmin<'_> {
    fn ask_coordinator<R: Request, T>(
        &mut self,
        id: &str,
        request: &R,
        read: impl Fn(R::Response) -> Result<T>,
    ) -> Result<T> {
        self.client.ask_coordinator((CoordinatorKind::Transaction, id), request, read)
    }

    /// One try at finding the broker that coordinates a transactional id.
    pub fn coordinator(&mut self, id: &str) -> Result<i32> {
        self.client.coordinator((CoordinatorKind::Transaction, id))
    }

    /// Each broker's transactional ids that pass the request's filters, with that broker, by name.
    pub fn list(&mut self, request: &ListTransactionsRequest) -> Result<Vec<(Listed, i32)>> {
        Backoff::new(PATIENCE).retry(|| {
            self.client.refresh_brokers()?;
            let mut all = BTreeMap::new();
            for id in self.client.broker_ids() {
                let reply = self.client.with_broker(id, |it| it.call(request, LOOKUP_TIMEOUT))?;
                Error::check(reply.error_code, None, || {
                    format!("the transactions of broker {id}")
                })?;
                let listed = reply.transaction_states.into_iter();
                all.extend(listed.map(|it| (it.transactional_id.clone(), (it, id))));
            }
            Ok(all.into_values().collect())
        })
    }

    pub fn describe(&mut self, id: &str) -> Result<Described> {
        let ids = vec![TransactionalId(id.to_owned().into())];
        let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
        self.ask_coordinator(id, &request, |mut reply| {
            let missing = ResponseError::TransactionalIdNotFound.code();
            let described = reply.transaction_states.pop();
            let described = described.unwrap_or(Described::default().with_error_code(missing));
            check(described.error_code, id).map(|()| described)
        })
    }

    /// The producers that one partition of a topic remembers, or that each does.
    pub fn producers(
        &mut self,
        name: &str,
        only: Option<i32>,
    ) -> Result<Vec<(i32, ProducerState)>> {
        Backoff::new(PATIENCE).retry(|| {
            let topic = self.client.topic(name)?;
            let all = topic.partitions.iter().map(|partition| partition.index);
            let mut led = BTreeMap::<_, Vec<_>>::new();
            for index in only.map_or_else(|| all.collect(), |index| vec![index]) {
                led.entry(topic.leader(index)?).or_default().push(index);
            }
            let mut producers = Vec::new();
            for (leader, indexes) in led {
                let wanted = TopicRequest::default().with_name(topic_name(name));
                let request = DescribeProducersRequest::default()
                    .with_topics(vec![wanted.with_partition_indexes(indexes)]);
                let reply =
                    self.client.with_broker(leader, |it| it.call(&request, LOOKUP_TIMEOUT))?;
                for found in reply.topics.into_iter().flat_map(|topic| topic.partitions) {
                    let index = found.partition_index;
                    Error::check(found.error_code, None, || topic.subject(index))?;
                    producers.extend(found.active_producers.into_iter().map(|it| (index, it)));
                }
            }
            producers.sort_by_key(|(index, producer)| (*index, producer.producer_id));
            Ok(producers)
        })
    }

    /// As [`Self::list`], but fails if an id could be missing. Brokers silently leave out those that
    /// have no coordinator, and those that the user may not describe.
    fn list_completely(&mut self, request: &ListTransactionsRequest) -> Result<Vec<(Listed, i32)>> {
        let any = TransactionalId(Uuid::new_v4().to_string().into());
        let probe = DescribeTransactionsRequest::default().with_transactional_ids(vec![any]);
        let denied = ResponseError::TransactionalIdAuthorizationFailed;
        if self
            .client
            .ask(&probe)?
            .transaction_states
            .iter()
            .any(|it| it.error_code == denied.code())
        {
            let why = "only a user with Describe on all of them can tell that a transaction hangs";
            return Err(Error::refused("transactional ids".into(), denied, Some(&why.into())));
        }
        let before = self.coordinators()?;
        let listed = self.list(request)?;
        if self.coordinators()? != before {
            let (code, why) = (ResponseError::NotCoordinator, "its leaders are moving; try again");
            return Err(Error::refused(TRANSACTIONS_TOPIC.into(), code, Some(&why.into())));
        }
        Ok(listed)
    }

    /// The leader of each partition of `__transaction_state`. Fails if one has none.
    fn coordinators(&mut self) -> Result<Vec<i32>> {
        match self.client.topic(TRANSACTIONS_TOPIC) {
            Ok(topic) => topic.partitions.iter().map(|it| topic.leader(it.index)).collect(),
            Err(error) if error.code() == Some(ResponseError::UnknownTopicOrPartition) => {
                Ok(Vec::new())
            }
            Err(error) => Err(error),
        }
    }

    /// The transactional id whose coordinator will end this producer's transaction in a partition.
    pub fn owner(&mut self, producer: i64, (topic, index): (&str, i32)) -> Result<Option<String>> {
        let request =
            ListTransactionsRequest::default().with_producer_id_filters(vec![producer.into()]);
        let Some((listed, _)) = self.list_completely(&request)?.pop() else { return Ok(None) };
        let topics = self.describe(&listed.transactional_id)?.topics;
        let has_it = topics.iter().any(|it| **it.topic == *topic && it.partitions.contains(&index));
        Ok(has_it.then(|| listed.transactional_id.to_string()))
    }

    /// Writes an abort marker for the producer's open transaction, without its coordinator.
    pub fn abort(&mut self, (name, index): (&str, i32), producer: &ProducerState) -> Result<()> {
        let partition = WritableTxnMarkerTopic::default().with_name(topic_name(name));
        let marker = WritableTxnMarker::default()
            .with_producer_id(producer.producer_id)
            .with_producer_epoch(producer.producer_epoch as i16)
            .with_coordinator_epoch(producer.coordinator_epoch.max(0))
            .with_topics(vec![partition.with_partition_indexes(vec![index])]);
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        // One try, since a second marker could end the producer's next transaction.
        let topic = self.client.topic(name)?;
        let reply =
            self.client.with_broker(topic.leader(index)?, |it| it.call(&request, PATIENCE))?;
        let topics = reply.markers.iter().flat_map(|marker| &marker.topics);
        let mut results = topics.flat_map(|topic| &topic.partitions);
        results.try_for_each(|it| Error::check(it.error_code, None, || topic.subject(index)))
    }

    /// Takes `id` over. That aborts its open transaction, and fences its last producer.
    pub fn begin(&mut self, id: &str, timeout_ms: i32) -> Result<Transaction> {
        let name = TransactionalId(id.to_owned().into());
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(name.clone()))
            .with_transaction_timeout_ms(timeout_ms);
        let producer = self.ask_coordinator(id, &request, |reply| {
            check(reply.error_code, id).map(|()| (reply.producer_id.0, reply.producer_epoch))
        })?;
        Ok(Transaction { id: name, producer, added: BTreeSet::new() })
    }

    /// Adds those of a topic's partitions that are new to the transaction, which has no other topic.
    pub(super) fn add(
        &mut self,
        transaction: &mut Transaction,
        topic: &str,
        partitions: impl Iterator<Item = i32>,
    ) -> Result<()> {
        let Transaction { id, producer, added } = transaction;
        let new: Vec<_> = partitions.filter(|index| !added.contains(index)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let topic = AddPartitionsToTxnTopic::default().with_name(topic_name(topic));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(id.clone())
            .with_v3_and_below_producer_id(producer.0.into())
            .with_v3_and_below_producer_epoch(producer.1)
            .with_v3_and_below_topics(vec![topic.with_partitions(new.clone())]);
        self.ask_coordinator(id, &request, |reply| {
            let topics = reply.results_by_topic_v3_and_below.iter();
            let codes =
                topics.flat_map(|it| &it.results_by_partition).map(|it| it.partition_error_code);
            let mut causes =
                codes.filter(|&code| code != ResponseError::OperationNotAttempted.code());
            causes.try_for_each(|code| check(code, id))
        })?;
        added.extend(new);
        Ok(())
    }

    pub(super) fn end(&mut self, transaction: &Transaction, commits: bool) -> Result<()> {
        let Transaction { id, producer, added } = transaction;
        if added.is_empty() {
            return Ok(());
        }
        let request = EndTxnRequest::default()
            .with_transactional_id(id.clone())
            .with_producer_id(producer.0.into())
            .with_producer_epoch(producer.1)
            .with_committed(commits);
        self.ask_coordinator(id, &request, |reply| check(reply.error_code, id))
    }
}

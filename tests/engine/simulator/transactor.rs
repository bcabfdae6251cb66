//! A consume-transform-produce loop, in either protocol of KIP-890.
//!
//! It consumes a partition of `__consumer_offsets`, because the operator deletes the other topics.
//! Now and then it starts again while its old instance goes on as a zombie.
//!
//! Under the older protocol, a late EndTxn or TxnOffsetCommit would be taken for one of the next
//! transaction (KAFKA-17754). So an instance that may have one in flight begins no other.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{NodeId, OFFSETS_TOPIC, Offset, PartitionId};
use corelane::wire::batch::batches;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::consumer::{Fetch, Position};
use super::counts::Event;
use super::outcomes::{Known, Transaction};
use super::produced::Batch;
use super::unreliable::Exchange;
use super::world::World;
use crate::sim::{Client, ensure, fetch_request, produce_request};

const TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS_MAX: usize = 6;
const SHORT_TIMEOUT_MS: i32 = 500;

/// Where a request goes. The numbers are FindCoordinator's key types.
#[derive(Clone, Copy)]
enum Coordinator {
    Group = 0,
    Transaction = 1,
}

/// One instance of the application. Its group has the name of its transactional id.
#[derive(Clone)]
pub struct Transactor {
    world: Rc<World>,
    name: &'static str,
    /// The newer protocol, in which each transaction has an epoch of its own.
    is_v2: bool,
    timeout_ms: i32,
    producer: (ProducerId, i16),
    sequences: Vec<(PartitionId, (i64, i32))>,
    /// The next offset of the input, and the transaction that committed it.
    position: (Offset, String),
    is_last: bool,
    /// In the newer protocol, the request that ended its last transaction.
    last_end: Option<EndTxnRequest>,
}

impl Transactor {
    /// Ends once it has committed a transaction after the faults.
    pub async fn run(world: Rc<World>, name: &'static str) {
        loop {
            let mut instance = Self {
                world: world.clone(),
                name,
                is_v2: world.one_in(2),
                timeout_ms: world.among(&[SHORT_TIMEOUT_MS, 3000, 3000]),
                producer: (ProducerId(-1), -1),
                sequences: Vec::new(),
                position: (0, String::new()),
                is_last: false,
                last_end: None,
            };
            if instance.start().await.is_none() {
                world.sleep(10..200).await;
            } else if world.has_faults() && world.one_in(4) {
                world.start_client(format!("a zombie of {name}"), async move {
                    instance.process().await;
                });
                world.sleep(world.among(&[0..20, 0..500])).await;
            } else if instance.process().await.is_some() {
                return instance.leave().await;
            }
        }
    }

    /// May leave a transaction open that no successor aborts, so that only its timeout can.
    async fn leave(&mut self) {
        if self.timeout_ms == SHORT_TIMEOUT_MS && (self.is_v2 || !self.is_last) {
            let transaction = self.begin();
            if self.write(&transaction, self.position.0).await.is_some() {
                self.world.count(Event::TransactionsLeftOpen);
            }
        }
    }

    fn begin(&self) -> Rc<Transaction> {
        self.world.outcomes.begin(Transaction {
            name: format!("<transaction {}>", self.world.next_serial()),
            transactional_id: self.name,
            predecessor: self.position.1.clone(),
            ..Transaction::default()
        })
    }

    async fn start(&mut self) -> Option<()> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.id()))
            .with_transaction_timeout_ms(self.timeout_ms);
        let reply =
            self.call(Coordinator::Transaction, 4, request, |it| it.error_code).await.ok()?;
        // A copy that is still on its way will only fence this instance.
        (self.producer, self.is_last) = ((reply.producer_id, reply.producer_epoch), false);
        self.fetch_position().await
    }

    /// `None` once the instance has to be replaced.
    async fn process(&mut self) -> Option<()> {
        let world = self.world.clone();
        loop {
            let is_after_faults = world.faults_are_over.get();
            let transaction = self.begin();
            let next = self.consume().await;
            let is_written = self.write(&transaction, next).await.is_some();
            // An instance that dies leaves its transaction to the timeout, or to its successor.
            if !is_after_faults && world.one_in(12) {
                world.sleep(0..800).await;
                return None;
            }
            let commits = is_written && (is_after_faults || !world.one_in(3));
            self.end(&transaction, commits).await?;
            if commits {
                self.position = (next, transaction.name.clone());
                if is_after_faults {
                    return Some(());
                }
            }
            if world.one_in(4) {
                self.fetch_position().await?;
            }
            let to_fault = world.next_fault.get().saturating_duration_since(world.clock.now());
            let pause = world.among(&[Duration::ZERO, world.millis(0..20), world.millis(0..400)]);
            let aimed = to_fault.checked_sub(world.millis(0..30)).filter(|_| world.has_faults());
            world.clock.sleep(aimed.map_or(pause, |aimed| aimed.min(pause))).await;
            // The sequence numbers of an unanswered batch are unknown.
            if !self.is_v2 && (self.is_last || !is_written) {
                return None;
            }
        }
    }

    fn id(&self) -> TransactionalId {
        TransactionalId(self.name.into())
    }

    async fn find(&self, coordinator: Coordinator) -> Option<NodeId> {
        let mut client =
            Client::connect(&self.world.tcp, self.world.among(&self.world.nodes)).await?;
        let request = FindCoordinatorRequest::default()
            .with_key(self.name.into())
            .with_key_type(coordinator as i8);
        let response = client.call(&request, TIMEOUT, |response| response).await?;
        (response.error_code == 0).then_some(NodeId(response.node_id.0))
    }

    /// Retries a few times, as long as the error allows it.
    async fn call<R: Request + Clone + 'static>(
        &mut self,
        coordinator: Coordinator,
        version: i16,
        request: R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, ResponseError> {
        for _ in 0..ATTEMPTS_MAX {
            if let Some(node) = self.find(coordinator).await {
                let exchange = Exchange { node, version, requests: vec![request.clone()] };
                let (replies, may_linger) = exchange.run(&self.world).await;
                self.is_last |= may_linger;
                if let Some(reply) = replies.and_then(|mut replies| replies.pop()) {
                    match error_code(&reply).err() {
                        None => return Ok(reply),
                        Some(error) => check_retriable(node, R::KEY, error)?,
                    }
                }
            }
            self.world.sleep(1..100).await;
        }
        Err(RequestTimedOut)
    }

    async fn fetch_position(&mut self) -> Option<()> {
        let (world, name) = (self.world.clone(), self.name);
        let node = self.find(Coordinator::Group).await?;
        let topic = OffsetFetchRequestTopic::default()
            .with_name(TopicName(OFFSETS_TOPIC.into()))
            .with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default()
            .with_group_id(GroupId(name.into()))
            .with_topics(Some(vec![topic]))
            .with_require_stable(true);
        let mut client = Client::connect(&world.tcp, node).await?;
        for _ in 0..ATTEMPTS_MAX {
            let (checker, was_current) = (world.clone(), world.is_coordinator(node, name));
            // As in Kafka, a deposed coordinator serves old offsets until it hears the news.
            let check =
                move |it| Some(it).filter(|_| was_current && checker.is_coordinator(node, name));
            let reply: OffsetFetchResponse = client.call(&request, TIMEOUT, check).await??;
            let answer = &reply.topics.first().filter(|_| reply.error_code == 0)?.partitions[0];
            if answer.error_code == 0 {
                self.position =
                    (answer.committed_offset.max(0), answer.metadata.as_ref()?.to_string());
                return Some(());
            }
            world.count(Event::UnstableOffsets);
            world.sleep(0..50).await;
        }
        None
    }

    /// Returns the offset after what it has read, which may be nothing.
    async fn consume(&self) -> Offset {
        let (world, from) = (self.world.clone(), self.position.0);
        let read = async {
            let id = PartitionId { topic: world.image().topic_named(OFFSETS_TOPIC)?.id, index: 0 };
            let (node, leader_epoch) =
                (world.guess_leader(id)?, world.history(id).partition.leader_epoch);
            let fetch =
                Fetch { id, node, leader_epoch, from: Position::at(from), read_committed: true };
            let request = fetch_request(&[(id, leader_epoch, from)], world.millis(0..5));
            let (mut client, checker) = (Client::connect(&world.tcp, node).await?, world.clone());
            let check = move |reply: FetchResponse| {
                let answer = &reply.responses[0].partitions[0];
                fetch.check_partition(&checker, answer);
                Some(batches(answer.records.as_ref()?).last()?.0.next_offset())
            };
            client.call(&request.with_isolation_level(1), TIMEOUT, check).await?
        };
        read.await.unwrap_or(from)
    }

    /// `None` unless every part of the transaction was acknowledged.
    async fn write(&mut self, transaction: &Transaction, next: Offset) -> Option<()> {
        let (world, image) = (self.world.clone(), self.world.image());
        for (id, _) in image.partitions().filter(|&(id, _)| !world.history(id).is_internal) {
            if !world.one_in(3) {
                self.produce(
                    transaction,
                    id,
                    TopicName(image.topics[&id.topic].name.to_string().into()),
                )
                .await?;
            }
        }
        // A late copy would do the most harm now, and seldom arrives just then by chance.
        if let Some(late) = self.last_end.take().filter(|_| world.has_faults() && world.one_in(4)) {
            let node = self.find(Coordinator::Transaction).await?;
            Exchange { node, version: 5, requests: vec![late] }.run(&world).await;
        }
        let (group, (producer, epoch)) = (GroupId(self.name.into()), self.producer);
        if !self.is_v2 {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(self.id())
                .with_producer_id(producer)
                .with_producer_epoch(epoch)
                .with_group_id(group.clone());
            self.call(Coordinator::Transaction, 3, request, |it| it.error_code).await.ok()?;
        }
        let partition = TxnOffsetCommitRequestPartition::default()
            .with_committed_offset(next)
            .with_committed_metadata(Some(transaction.name.clone().into()));
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(TopicName(OFFSETS_TOPIC.into()))
            .with_partitions(vec![partition]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id())
            .with_group_id(group)
            .with_producer_id(producer)
            .with_producer_epoch(epoch)
            .with_topics(vec![topic]);
        let code = |it: &TxnOffsetCommitResponse| it.topics[0].partitions[0].error_code;
        self.call(Coordinator::Group, if self.is_v2 { 5 } else { 3 }, request, code)
            .await
            .ok()
            .map(drop)
    }

    async fn produce(
        &mut self,
        transaction: &Transaction,
        id: PartitionId,
        topic: TopicName,
    ) -> Option<()> {
        let (world, (producer, epoch)) = (self.world.clone(), self.producer);
        if !self.is_v2 {
            let added = AddPartitionsToTxnTopic::default()
                .with_name(topic.clone())
                .with_partitions(vec![id.index]);
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(self.id())
                .with_v3_and_below_producer_id(producer)
                .with_v3_and_below_producer_epoch(epoch)
                .with_v3_and_below_topics(vec![added]);
            let code = |it: &AddPartitionsToTxnResponse| {
                it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
            };
            self.call(Coordinator::Transaction, 3, request, code).await.ok()?;
        }
        if self.sequences.iter().all(|(known, _)| *known != id) {
            self.sequences.push((id, (producer.0, 0)));
        }
        let mut requests = Vec::new();
        for _ in 0..world.among(&[1, 1, 3]) {
            let (_, numbering) = self.sequences.iter_mut().find(|(known, _)| *known == id)?;
            let batch = Batch::draw_in(&world, id, Some(numbering), Some(epoch));
            let mut request = produce_request(&[(id, batch.bytes.clone())], -1, TIMEOUT);
            request.topic_data[0].name = topic.clone();
            requests.push(request.with_transactional_id(Some(self.id())));
            transaction.batches.borrow_mut().push((id, batch));
        }
        for _ in 0..ATTEMPTS_MAX {
            let (node, version) = (world.guess_leader(id)?, if self.is_v2 { 13 } else { 11 });
            let (replies, _) =
                Exchange { node, version, requests: requests.clone() }.run(&world).await;
            let error =
                |it: &ProduceResponse| it.responses[0].partition_responses[0].error_code.err();
            match replies.map(|replies| replies.iter().find_map(error)) {
                Some(None) => return Some(()),
                Some(Some(error)) => check_retriable(node, ProduceRequest::KEY, error).ok()?,
                None => {}
            }
            world.sleep(1..100).await;
        }
        None
    }

    async fn end(&mut self, transaction: &Transaction, commits: bool) -> Option<()> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.id())
            .with_producer_id(self.producer.0)
            .with_producer_epoch(self.producer.1)
            .with_committed(commits);
        transaction.known.set(if commits { Known::Unknown } else { Known::Uncommitted });
        let version = if self.is_v2 { 5 } else { 3 };
        self.last_end = self.is_v2.then(|| request.clone());
        let ended = self.call(Coordinator::Transaction, version, request, |it| it.error_code).await;
        match ended {
            Ok(_) if commits => transaction.known.set(Known::Committed),
            // A fenced producer cannot know, since the attempt before may have succeeded.
            Err(InvalidTxnState) => transaction.known.set(Known::Uncommitted),
            Err(ProducerFenced) => self.world.count(Event::ProducersFenced),
            _ => {}
        }
        let reply = ended.ok()?;
        if self.is_v2 {
            (self.producer, self.sequences) =
                ((reply.producer_id, reply.producer_epoch), Vec::new());
        }
        Some(())
    }
}

/// Returns an error that ends the transaction. The requests are valid, so none may blame them.
fn check_retriable(node: NodeId, key: i16, error: ResponseError) -> Result<(), ResponseError> {
    match error {
        ProducerFenced | InvalidProducerEpoch | InvalidProducerIdMapping => Err(error),
        InvalidTxnState | TransactionAbortable | OutOfOrderSequenceNumber => Err(error),
        _ => {
            let has_cause = error.is_retriable() || error == ConcurrentTransactions;
            ensure!(
                has_cause,
                "an error has a cause",
                "node {node} answers API {key} with {error:?}"
            );
            Ok(())
        }
    }
}

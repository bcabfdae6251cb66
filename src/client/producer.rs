//! Writes records to one topic, in order and, when idempotent, exactly once.
//!
//! Each leader has a few requests in flight, each with at most one batch of a partition. After a
//! failure all replies are read, and then every batch that is not acknowledged is sent again, unchanged.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use super::cluster::{LOOKUP_TIMEOUT, topic_name};
use super::partitioner::Partitioner;
use super::transactions::Transaction;
use super::unacknowledged::Queue;
pub use super::unacknowledged::{OwnedHeader, Record};
use super::{Backoff, Client, Error, Result, Topic};
use crate::wire::records::Codec;

/// A new topic may take this long to reach a broker. After that it is taken not to exist.
const CREATION_PATIENCE: Duration = Duration::from_secs(10);
const METADATA_MAX_AGE: Duration = Duration::from_secs(60);
/// Lets the broker's own timeout, which says more, arrive before ours.
const REPLY_GRACE: Duration = Duration::from_secs(1);
/// For each leader. A broker recognises a retry of only this many of a producer's last batches.
const IN_FLIGHT_MAX: usize = 5;
/// A round sends for this long at most, since a login is renewed only with nothing in flight.
const ROUND_TIME_MAX: Duration = Duration::from_millis(100);

/// By leader, the partitions of each request that awaits a reply, the oldest first.
type InFlight = BTreeMap<i32, VecDeque<Vec<i32>>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    All = -1,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub acks: Acks,
    /// Takes effect with `Acks::All` only.
    pub idempotent: bool,
    pub codec: Codec,
    pub batch_bytes: usize,
    pub request_bytes: usize,
    pub request_timeout: Duration,
    pub delivery_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            acks: Acks::All,
            idempotent: true,
            codec: Codec::None,
            batch_bytes: 256 << 10,
            request_bytes: 1 << 20,
            request_timeout: Duration::from_secs(30),
            delivery_timeout: Duration::from_secs(120),
        }
    }
}

pub struct Producer<'a> {
    client: &'a mut Client,
    settings: Settings,
    topic: Topic,
    topic_read_at: Instant,
    partitioner: Partitioner,
    /// What a queue without an identity takes as its own.
    identity: Option<(i64, i16)>,
    transaction: Option<Transaction>,
    queues: BTreeMap<i32, Queue>,
}

impl<'a> Producer<'a> {
    pub fn new(client: &'a mut Client, topic: &str, settings: Settings) -> Result<Self> {
        let patience = CREATION_PATIENCE.min(settings.delivery_timeout);
        let topic = Backoff::new(patience).retry(|| client.topic_for_writing(topic))?;
        Ok(Self {
            client,
            settings,
            topic,
            topic_read_at: Instant::now(),
            partitioner: Partitioner::default(),
            identity: None,
            transaction: None,
            queues: BTreeMap::new(),
        })
    }

    /// Has all records written in one transaction. Call it before the first, and with `Acks::All`.
    pub fn begin_transaction(&mut self, id: &str, timeout_ms: i32) -> Result<()> {
        let transaction = self.client.transaction_admin().begin(id, timeout_ms)?;
        (self.identity, self.transaction) = (Some(transaction.producer), Some(transaction));
        Ok(())
    }

    /// A commit must follow a `flush` that has succeeded.
    pub fn end_transaction(mut self, commits: bool) -> Result<()> {
        let transaction = self.transaction.take();
        transaction.map_or(Ok(()), |it| self.client.transaction_admin().end(&it, commits))
    }

    /// Queues a record for the next `flush`.
    pub fn push(&mut self, record: Record) {
        let partition = self.partitioner.choose(record.key.as_deref(), &self.topic);
        self.push_to(partition, record);
    }

    pub fn push_to(&mut self, partition: i32, record: Record) {
        self.queues.entry(partition).or_default().push(record);
    }

    /// Returns once every queued record is acknowledged, or one of them cannot be.
    pub fn flush(&mut self) -> Result<()> {
        // Since the last flush a leader may have forgotten this producer, and would then store a
        // batch behind one that it had refused.
        self.queues.values_mut().for_each(Queue::rewind);
        if let Some(transaction) = &mut self.transaction {
            let partitions = self.queues.keys().copied();
            self.client.transaction_admin().add(transaction, &self.topic.name, partitions)?;
        }
        let mut backoff = Backoff::new(self.settings.delivery_timeout);
        let mut stale = self.topic_read_at.elapsed() > METADATA_MAX_AGE;
        while self.queues.values().any(|queue| !queue.is_empty()) {
            let outcome = if stale { self.refresh() } else { Ok(()) };
            let before = self.queued_records();
            let outcome = outcome.and_then(|()| self.identify()).and_then(|()| self.round());
            if outcome.is_ok() || self.queued_records() < before {
                backoff = Backoff::new(self.settings.delivery_timeout);
            }
            stale = outcome.is_err();
            if let Err(error) = outcome {
                backoff.absorb(error)?;
                self.client.change_contact();
            }
        }
        Ok(())
    }

    fn queued_records(&self) -> usize {
        self.queues.values().map(Queue::len).sum()
    }

    /// The tags of the records that a failed `flush` left, in ascending order.
    pub fn unacknowledged(&self) -> Vec<u64> {
        let mut tags: Vec<_> = self.queues.values().flat_map(Queue::tags).collect();
        tags.sort_unstable();
        tags
    }

    /// After a failure or a long time, a leader may no longer know this producer.
    fn refresh(&mut self) -> Result<()> {
        self.queues.values_mut().for_each(Queue::rewind);
        self.topic = self.client.topic(&self.topic.name)?;
        self.topic_read_at = Instant::now();
        Ok(())
    }

    fn identify(&mut self) -> Result<()> {
        if self.identity.is_none() && self.settings.idempotent && self.settings.acks == Acks::All {
            let request = InitProducerIdRequest::default()
                .with_transactional_id(None)
                .with_transaction_timeout_ms(i32::MAX);
            let reply = self.client.call_any(&request, LOOKUP_TIMEOUT)?;
            Error::check(reply.error_code, None, || "the request for a producer id".to_owned())?;
            self.identity = Some((reply.producer_id.0, reply.producer_epoch));
        }
        let is_transactional = self.transaction.is_some();
        self.queues.values_mut().for_each(|queue| queue.identify(self.identity, is_transactional));
        Ok(())
    }

    /// Sends a request for each reply. Reads every reply even after a failure, so that no
    /// acknowledgement is overlooked.
    fn round(&mut self) -> Result<()> {
        let (timeout, started) = (self.settings.request_timeout + REPLY_GRACE, Instant::now());
        let (mut in_flight, mut errors) = (InFlight::new(), Vec::new());
        // A partition's batches behind one that has failed will be sent again in any case.
        let mut failed = BTreeSet::new();
        self.send_requests(&mut in_flight, timeout, &mut errors);
        while !in_flight.is_empty() {
            in_flight.retain(|&leader, requests| {
                let partitions = requests.pop_front().expect("a leader is listed with a request");
                let received = self.receive((leader, requests.len()), &partitions, timeout);
                let Ok(results) = received.map_err(|error| errors.push(error)) else {
                    return false;
                };
                for result in results {
                    if !failed.contains(&result.index)
                        && self.settle(&result).map_err(|error| errors.push(error)) != Ok(true)
                    {
                        failed.insert(result.index);
                    }
                }
                !requests.is_empty()
            });
            if errors.is_empty() && failed.is_empty() && started.elapsed() < ROUND_TIME_MAX {
                self.send_requests(&mut in_flight, timeout, &mut errors);
            }
        }
        failed.into_iter().for_each(|index| self.queue(index).rewind());
        errors.into_iter().min_by_key(Error::is_retriable).map_or(Ok(()), Err)
    }

    /// Each request is built while the brokers work on those before it.
    fn send_requests(
        &mut self,
        in_flight: &mut InFlight,
        timeout: Duration,
        errors: &mut Vec<Error>,
    ) {
        for _ in 0..IN_FLIGHT_MAX {
            let requests = self.gather(in_flight, errors);
            let is_last = requests.is_empty();
            for (leader, batches) in requests {
                let partitions: Vec<_> = batches.iter().map(|batch| batch.index).collect();
                let (request, is_first) = (self.request(batches), !in_flight.contains_key(&leader));
                // With acks=0 no missing reply would reveal that an idle connection had been closed.
                let sent = self.client.with_broker(leader, |broker| match is_first {
                    true => broker.check_open().and_then(|()| broker.send(&request, timeout)),
                    false => broker.send_behind(&request, timeout),
                });
                match sent {
                    Ok(()) if self.settings.acks == Acks::None => {
                        partitions.iter().for_each(|index| self.queue(*index).acknowledge());
                    }
                    Ok(()) => in_flight.entry(leader).or_default().push_back(partitions),
                    Err(error) => {
                        // The earlier replies were lost with the connection.
                        in_flight.remove(&leader);
                        errors.push(error);
                    }
                }
            }
            if is_last || !errors.is_empty() {
                break;
            }
        }
    }

    /// The next batch of each partition, by leader, as far as they fit in a request.
    fn gather(
        &mut self,
        in_flight: &InFlight,
        errors: &mut Vec<Error>,
    ) -> Vec<(i32, Vec<PartitionProduceData>)> {
        let Settings { codec, batch_bytes, request_bytes, .. } = self.settings;
        let mut requests = BTreeMap::<i32, (usize, Vec<_>)>::new();
        for (&index, queue) in self.queues.iter_mut().filter(|(_, queue)| !queue.is_empty()) {
            let leader = self.topic.leader(index).map_err(|error| errors.push(error));
            let has_room = |it: &i32| in_flight.get(it).is_none_or(|it| it.len() < IN_FLIGHT_MAX);
            let Some(leader) = leader.ok().filter(has_room) else { continue };
            let Some(batch) = queue.next_batch(codec, batch_bytes.min(request_bytes)) else {
                continue;
            };
            let (bytes, batches) = requests.entry(leader).or_default();
            if batches.is_empty() || *bytes + batch.len() <= request_bytes {
                *bytes += batch.len();
                queue.note_sent();
                let data = PartitionProduceData::default().with_index(index);
                batches.push(data.with_records(Some(batch)));
            }
        }
        requests.into_iter().map(|(leader, (_, batches))| (leader, batches)).collect()
    }

    fn request(&self, batches: Vec<PartitionProduceData>) -> ProduceRequest {
        let topic = TopicProduceData::default()
            .with_name(topic_name(&self.topic.name))
            .with_partition_data(batches);
        ProduceRequest::default()
            .with_transactional_id(self.transaction.as_ref().map(|it| it.id.clone()))
            .with_acks(self.settings.acks as i16)
            .with_timeout_ms(self.settings.request_timeout.as_millis() as i32)
            .with_topic_data(vec![topic])
    }

    fn receive(
        &mut self,
        (leader, later): (i32, usize),
        partitions: &[i32],
        timeout: Duration,
    ) -> Result<Vec<PartitionProduceResponse>> {
        self.client.with_broker(leader, |broker| {
            let topics = broker.receive_before::<ProduceRequest>(later, timeout)?.responses;
            let mut results: Vec<_> =
                topics.into_iter().flat_map(|topic| topic.partition_responses).collect();
            results.sort_by_key(|result| result.index);
            if !results.iter().map(|result| &result.index).eq(partitions) {
                return Err(broker.violation("answered for other partitions".to_owned()));
            }
            Ok(results)
        })
    }

    /// Returns whether the partition's first batch was acknowledged. If not, it can be sent anew.
    fn settle(&mut self, result: &PartitionProduceResponse) -> Result<bool> {
        let queue = self.queues.entry(result.index).or_default();
        let code = match ResponseError::try_from_code(result.error_code) {
            None | Some(ResponseError::DuplicateSequenceNumber) => {
                queue.acknowledge();
                return Ok(true);
            }
            Some(code) => code,
        };
        let is_too_large =
            matches!(code, ResponseError::MessageTooLarge | ResponseError::RecordListTooLarge);
        if is_too_large && queue.split() {
            self.settings.batch_bytes /= 2;
        } else if code == ResponseError::UnknownProducerId && queue.start_afresh() {
            // The leader has forgotten a producer that was long idle: start again as a new one.
            self.identity = None;
        } else {
            let subject = self.topic.subject(result.index);
            return Err(Error::refused(subject, code, result.error_message.as_ref()));
        }
        Ok(false)
    }

    fn queue(&mut self, partition: i32) -> &mut Queue {
        self.queues.entry(partition).or_default()
    }
}

//! Writes records to one topic, in order and, when idempotent, exactly once.
//!
//! It works in rounds: each leader gets one request with a batch for each of its partitions, then
//! all the replies are read. A batch is sent again, unchanged, until it is acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use super::cluster::{LOOKUP_TIMEOUT, topic_name};
use super::partitioner::Partitioner;
use super::{Backoff, Client, Error, Result, Topic};
use crate::wire::records::{BatchBuilder, Codec, Header};

/// A new topic may take this long to reach a broker. After that it is taken not to exist.
const CREATION_PATIENCE: Duration = Duration::from_secs(10);
const METADATA_MAX_AGE: Duration = Duration::from_secs(60);
/// Lets the broker's own timeout, which says more, arrive before ours.
const REPLY_GRACE: Duration = Duration::from_secs(1);
/// About what a record's or a header's framing takes.
const FRAMING_BYTES: usize = 12;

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

/// A name and a value.
pub type OwnedHeader = (Vec<u8>, Option<Vec<u8>>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The caller's own number for it, by which `Producer::unacknowledged` names it.
    pub tag: u64,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<OwnedHeader>,
}

impl Record {
    fn bytes(&self) -> usize {
        let length = |field: &Option<Vec<u8>>| field.as_ref().map_or(0, Vec::len);
        let headers = self.headers.iter().map(|(key, value)| key.len() + length(value));
        (1 + self.headers.len()) * FRAMING_BYTES
            + length(&self.key)
            + length(&self.value)
            + headers.sum::<usize>()
    }
}

/// One partition's records that are not acknowledged yet.
#[derive(Default)]
struct Queue {
    records: VecDeque<Record>,
    /// The first of those records as they were sent, and how many they are.
    sealed: Option<(Bytes, usize)>,
    /// The producer id and epoch that `next_sequence` counts under.
    identity: Option<(i64, i16)>,
    next_sequence: i32,
}

impl Queue {
    fn batch(&mut self, settings: &Settings) -> Bytes {
        if let Some((batch, _)) = &self.sealed {
            return batch.clone();
        }
        let mut builder = BatchBuilder::new(settings.codec);
        if let Some((id, epoch)) = self.identity {
            builder.producer(id, epoch, self.next_sequence);
        }
        let limit = settings.batch_bytes.min(settings.request_bytes);
        for record in &self.records {
            if builder.record_count() > 0 && builder.plain_bytes() + record.bytes() > limit {
                break;
            }
            let headers: Vec<_> = (record.headers.iter())
                .map(|(key, value)| Header { key, value: value.as_deref() })
                .collect();
            let (key, value) = (record.key.as_deref(), record.value.as_deref());
            builder.push(record.timestamp, key, value, &headers);
        }
        let count = builder.record_count() as usize;
        self.sealed.insert((builder.finish(), count)).0.clone()
    }

    fn acknowledge(&mut self) {
        if let Some((_, count)) = self.sealed.take() {
            self.records.drain(..count);
            self.next_sequence = self.next_sequence.wrapping_add(count as i32) & i32::MAX;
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
            queues: BTreeMap::new(),
        })
    }

    /// Queues a record for the next `flush`.
    pub fn push(&mut self, record: Record) {
        let partition = self.partitioner.choose(record.key.as_deref(), &self.topic);
        self.push_to(partition, record);
    }

    pub fn push_to(&mut self, partition: i32, record: Record) {
        self.queues.entry(partition).or_default().records.push_back(record);
    }

    /// Returns once every queued record is acknowledged, or one of them cannot be.
    pub fn flush(&mut self) -> Result<()> {
        let mut backoff = Backoff::new(self.settings.delivery_timeout);
        let mut stale = self.topic_read_at.elapsed() > METADATA_MAX_AGE;
        while self.queues.values().any(|queue| !queue.records.is_empty()) {
            let outcome = if stale { self.refresh() } else { Ok(()) };
            match outcome.and_then(|()| self.identify()).and_then(|()| self.round()) {
                Ok(()) => {
                    backoff = Backoff::new(self.settings.delivery_timeout);
                    stale = false;
                }
                Err(error) => {
                    backoff.absorb(error)?;
                    self.client.change_contact();
                    stale = true;
                }
            }
        }
        Ok(())
    }

    /// The tags of the records that a failed `flush` left, in ascending order.
    pub fn unacknowledged(&self) -> Vec<u64> {
        let records = self.queues.values().flat_map(|queue| &queue.records);
        let mut tags: Vec<_> = records.map(|record| record.tag).collect();
        tags.sort_unstable();
        tags
    }

    fn refresh(&mut self) -> Result<()> {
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
        for queue in self.queues.values_mut() {
            queue.identity = queue.identity.or(self.identity);
        }
        Ok(())
    }

    /// Reads every reply even after a failure, so that no acknowledgement is overlooked.
    fn round(&mut self) -> Result<()> {
        let mut errors = Vec::new();
        let mut awaited = Vec::new();
        let timeout = self.settings.request_timeout + REPLY_GRACE;
        for (leader, batches) in self.gather(&mut errors) {
            let partitions: Vec<_> = batches.iter().map(|batch| batch.index).collect();
            let request = self.request(batches);
            // With acks=0 no missing reply would reveal that an idle connection had been closed.
            let sent = self.client.with_broker(leader, |broker| {
                broker.check_open().and_then(|()| broker.send(&request, timeout))
            });
            match sent {
                Ok(()) if self.settings.acks == Acks::None => {
                    partitions.iter().for_each(|index| self.queue(*index).acknowledge());
                }
                Ok(()) => awaited.push((leader, partitions)),
                Err(error) => errors.push(error),
            }
        }
        for (leader, partitions) in awaited {
            match self.receive(leader, &partitions, timeout) {
                Ok(results) => errors.extend(results.iter().filter_map(|r| self.settle(r).err())),
                Err(error) => errors.push(error),
            }
        }
        errors.into_iter().min_by_key(Error::is_retriable).map_or(Ok(()), Err)
    }

    /// The next batch of each partition, by leader, as far as they fit in a request.
    fn gather(&mut self, errors: &mut Vec<Error>) -> Vec<(i32, Vec<PartitionProduceData>)> {
        let mut requests = BTreeMap::<i32, (usize, Vec<_>)>::new();
        for (&index, queue) in self.queues.iter_mut().filter(|(_, q)| !q.records.is_empty()) {
            let leader = self.topic.leader(index).map_err(|error| errors.push(error));
            let Ok(leader) = leader else { continue };
            let (bytes, batches) = requests.entry(leader).or_default();
            let batch = queue.batch(&self.settings);
            if batches.is_empty() || *bytes + batch.len() <= self.settings.request_bytes {
                *bytes += batch.len();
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
            .with_acks(self.settings.acks as i16)
            .with_timeout_ms(self.settings.request_timeout.as_millis() as i32)
            .with_topic_data(vec![topic])
    }

    fn receive(
        &mut self,
        leader: i32,
        partitions: &[i32],
        timeout: Duration,
    ) -> Result<Vec<PartitionProduceResponse>> {
        self.client.with_broker(leader, |broker| {
            let topics = broker.receive::<ProduceRequest>(timeout)?.responses;
            let mut results: Vec<_> =
                topics.into_iter().flat_map(|topic| topic.partition_responses).collect();
            results.sort_by_key(|result| result.index);
            if !results.iter().map(|result| &result.index).eq(partitions) {
                return Err(broker.violation("answered for other partitions".to_owned()));
            }
            Ok(results)
        })
    }

    fn settle(&mut self, result: &PartitionProduceResponse) -> Result<()> {
        let queue = self.queues.entry(result.index).or_default();
        let splittable = queue.sealed.as_ref().is_some_and(|(_, count)| *count > 1);
        match ResponseError::try_from_code(result.error_code) {
            None | Some(ResponseError::DuplicateSequenceNumber) => queue.acknowledge(),
            Some(ResponseError::MessageTooLarge | ResponseError::RecordListTooLarge)
                if splittable =>
            {
                queue.sealed = None;
                self.settings.batch_bytes /= 2;
            }
            // The leader has forgotten a producer that was long idle: start again as a new one.
            Some(ResponseError::UnknownProducerId) if queue.next_sequence > 0 => {
                (queue.sealed, queue.identity, queue.next_sequence) = (None, None, 0);
                self.identity = None;
            }
            Some(code) => {
                let subject = self.topic.subject(result.index);
                return Err(Error::refused(subject, code, result.error_message.as_ref()));
            }
        }
        Ok(())
    }

    fn queue(&mut self, partition: i32) -> &mut Queue {
        self.queues.entry(partition).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::batch::BatchHeader;

    #[test]
    fn a_batch_is_resent_unchanged_and_the_next_continues_its_sequence() {
        let record = Record { value: Some(vec![0; 100]), ..Record::default() };
        let settings = Settings { batch_bytes: 400, ..Settings::default() };
        let mut queue = Queue { identity: Some((7, 0)), ..Queue::default() };
        queue.records.extend(vec![record.clone(); 2]);
        let first = queue.batch(&settings);
        queue.records.extend(vec![record; 5]);
        assert_eq!(queue.batch(&settings), first);

        queue.acknowledge();
        let second = queue.batch(&settings);
        let header = BatchHeader::peek(&second).unwrap();
        assert_eq!((header.base_sequence(), header.record_count()), (2, 3));
    }
}

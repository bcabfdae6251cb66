//! librdkafka, as a real client.

use std::ops::{Deref, Range};
use std::sync::Mutex;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::{Cluster, PATIENCE, wait_for, wait_until};

/// `prefix-0`, `prefix-1` and so on.
pub fn numbered(prefix: &str, numbers: Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("{prefix}-{number}")).collect()
}

/// As [`numbered`], each filled up to `bytes`.
pub fn padded(prefix: &str, numbers: Range<usize>, bytes: usize) -> Vec<String> {
    let pad = |value: String| value.clone() + &".".repeat(bytes - value.len());
    numbered(prefix, numbers).into_iter().map(pad).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub key: Option<String>,
    pub value: String,
}

/// A record as it was acknowledged, or why it was not.
pub type Delivery = Result<Record, RDKafkaErrorCode>;

impl Record {
    fn of(message: &impl Message) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            partition: message.partition(),
            offset: message.offset(),
            key: message.key().map(text),
            value: message.payload().map(text).unwrap_or_default(),
        }
    }
}

/// Each of `settings` is `key=value`; a later one wins.
fn client_config(servers: &str, settings: &[&[&str]]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", servers).set("reconnect.backoff.max.ms", "500");
    for setting in settings.concat() {
        let (key, value) = setting.split_once('=').expect("key=value");
        config.set(key, value);
    }
    config
}

#[derive(Default)]
pub struct Deliveries(Mutex<Vec<Delivery>>);

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.lock().unwrap().push(match result {
            Ok(message) => Ok(Record::of(message)),
            Err((error, _)) => Err(error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Fail)),
        });
    }
}

pub struct Producer(ThreadedProducer<Deliveries>);

impl Deref for Producer {
    type Target = ThreadedProducer<Deliveries>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Producer {
    /// librdkafka's defaults (`acks=all`, not idempotent) under `settings`, each `key=value`.
    pub fn new(servers: &str, settings: &[&str]) -> Self {
        let config = client_config(servers, &[settings]);
        Self(config.create_with_context(Deliveries::default()).unwrap())
    }

    /// Queues a record. Without a `partition`, the client chooses.
    pub fn send(&self, topic: &str, partition: Option<i32>, key: Option<&str>, value: &str) {
        wait_until("the producer's queue has room", || {
            let record = BaseRecord { partition, key, ..BaseRecord::to(topic).payload(value) };
            match self.0.send(record) {
                Ok(()) => true,
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), _)) => false,
                Err((error, _)) => panic!("cannot queue a record: {error}"),
            }
        });
    }

    /// How many records have had their outcome since the last flush.
    pub fn delivered(&self) -> usize {
        self.0.context().0.lock().unwrap().len()
    }

    /// Waits for every queued record, and returns the outcomes since the last flush.
    #[track_caller]
    pub fn flush(&self) -> Vec<Delivery> {
        wait_until("every record has an outcome", || self.0.in_flight_count() == 0);
        std::mem::take(&mut self.0.context().0.lock().unwrap())
    }

    /// Writes keyless records, all of which must be acknowledged.
    #[track_caller]
    pub fn write(&self, topic: &str, partition: i32, values: &[impl AsRef<str>]) -> Vec<Record> {
        for value in values {
            self.send(topic, Some(partition), None, value.as_ref());
        }
        let records = self.flush().into_iter().collect::<Result<Vec<_>, _>>().unwrap();
        assert_eq!(records.len(), values.len());
        records
    }
}

/// Repeats a transactional call for as long as its error says that it may be repeated.
pub fn retried(call: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    wait_for("the call has a final outcome", || match call() {
        Err(KafkaError::Transaction(error)) if error.is_retriable() => None,
        outcome => Some(outcome),
    })
}

/// Reads one partition, without joining a group.
pub struct Consumer(BaseConsumer);

impl Consumer {
    /// Starts at the partition's beginning. Each of `settings` is `key=value`.
    pub fn new(servers: &str, topic: &str, partition: i32, settings: &[&str]) -> Self {
        // librdkafka wants a group's name even to assign partitions.
        let base = [
            "group.id=unused",
            "enable.auto.commit=false",
            "enable.partition.eof=true",
            "auto.offset.reset=error",
            "check.crcs=true",
            "fetch.wait.max.ms=100",
        ];
        let consumer: BaseConsumer = client_config(servers, &[&base, settings]).create().unwrap();
        let mut assignment = TopicPartitionList::new();
        assignment.add_partition_offset(topic, partition, Offset::Beginning).unwrap();
        consumer.assign(&assignment).unwrap();
        Self(consumer)
    }

    /// The next record, or `None` on reaching the high watermark.
    #[track_caller]
    fn next(&self) -> Option<Record> {
        use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure};
        wait_for("the consumer gets a record or the end", || {
            match self.0.poll(Duration::from_millis(100))? {
                Ok(message) => Some(Some(Record::of(&message))),
                Err(KafkaError::PartitionEOF(_)) => Some(None),
                Err(KafkaError::MessageConsumption(AllBrokersDown | BrokerTransportFailure)) => {
                    None
                }
                Err(error) => panic!("cannot consume: {error}"),
            }
        })
    }

    /// Waits for the next `count` records.
    #[track_caller]
    pub fn read(&self, count: usize) -> Vec<Record> {
        std::iter::repeat_with(|| self.next()).flatten().take(count).collect()
    }

    /// The records from here up to the high watermark.
    #[track_caller]
    pub fn read_to_end(&self) -> Vec<Record> {
        std::iter::from_fn(|| self.next()).collect()
    }

    /// A partition's first offset and its high watermark.
    pub fn watermarks(&self, topic: &str, partition: i32) -> (i64, i64) {
        self.0.fetch_watermarks(topic, partition, PATIENCE).unwrap()
    }
}

impl Cluster {
    pub fn producer(&self, settings: &[&str]) -> Producer {
        Producer::new(&self.bootstrap_servers(), settings)
    }

    pub fn consumer(&self, topic: &str, partition: i32) -> Consumer {
        Consumer::new(&self.bootstrap_servers(), topic, partition, &[])
    }

    /// Every record of a partition, up to its high watermark.
    #[track_caller]
    pub fn records(&self, topic: &str, partition: i32) -> Vec<Record> {
        // A new leader's high watermark may trail the last one's for a moment.
        self.connect_leader(topic, partition);
        self.consumer(topic, partition).read_to_end()
    }

    #[track_caller]
    pub fn values(&self, topic: &str, partition: i32) -> Vec<String> {
        self.records(topic, partition).into_iter().map(|record| record.value).collect()
    }
}

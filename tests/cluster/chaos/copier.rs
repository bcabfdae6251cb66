//! A consume-transform-produce loop, which copies the offset of each record in a transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::KafkaResult;
use rdkafka::producer::{BaseRecord, Producer as _};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::workload::{PROMPT, group_config};
use super::{PARTITIONS, TOPIC};
use crate::support::{Cluster, Consumer, Producer, retried, wait_for};

const COPY: &str = "copy";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// librdkafka waits for a group coordinator that it has dropped, until any connection changes state.
const OWN: [&str; 2] = ["transactional.id=copier", "connections.max.idle.ms=10000"];
const TRANSACTION_RECORDS_MAX: usize = 500;

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    commits: AtomicUsize,
    restarts: AtomicUsize,
}

pub struct Copier(Arc<Shared>);

impl Copier {
    pub fn start(cluster: &Cluster) -> Self {
        cluster.create_topic(COPY, PARTITIONS, 3, &[]);
        let (servers, mut reading) = (cluster.bootstrap_servers(), group_config(cluster));
        reading.set("group.id", "copier");
        let copier = Self(Arc::default());
        let shared = copier.0.clone();
        // After an error, a new instance fences the old one and goes on from the group's offsets.
        thread::spawn(move || {
            while let Err(error) = copy(&servers, &reading, &shared) {
                println!("  the copier starts again: {error}");
                shared.restarts.fetch_add(1, Ordering::Relaxed);
            }
        });
        copier
    }

    pub fn commits(&self) -> usize {
        self.0.commits.load(Ordering::Relaxed)
    }

    /// Waits until every record has a committed copy, and checks that it has only one.
    pub fn assert_exact(&self, cluster: &Cluster) {
        for partition in 0..PARTITIONS {
            let originals = cluster.records(TOPIC, partition);
            let expected: Vec<_> = originals.iter().map(|it| it.offset.to_string()).collect();
            let copies: Vec<_> = wait_for("the last record is copied", || {
                let (servers, isolation) =
                    (cluster.bootstrap_servers(), ["isolation.level=read_committed"]);
                let read = Consumer::new(&servers, COPY, partition, &isolation).read_to_end();
                let copies: Vec<_> = read.into_iter().map(|it| it.value).collect();
                (copies.last() == expected.last()).then_some(copies)
            });
            let difference = copies.iter().zip(&expected).find(|(copy, offset)| copy != offset);
            assert_eq!((difference, copies.len()), (None, expected.len()), "{COPY}-{partition}");
        }
        let restarts = self.0.restarts.load(Ordering::Relaxed);
        println!("transactions committed: {}, with {restarts} restarts", self.commits());
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.0.stop.store(true, Ordering::Relaxed);
    }
}

fn copy(servers: &str, reading: &ClientConfig, shared: &Shared) -> KafkaResult<()> {
    let is_running = || !shared.stop.load(Ordering::Relaxed);
    if !is_running() {
        return Ok(());
    }
    let producer = Producer::new(servers, &[&PROMPT[..], &OWN].concat());
    producer.init_transactions(CALL_TIMEOUT)?;
    let consumer: BaseConsumer = reading.create()?;
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_range(TOPIC, 0, PARTITIONS - 1);
    partitions.set_all_offsets(Offset::Stored)?;
    consumer.assign(&partitions)?;
    while is_running() {
        let polled = std::iter::from_fn(|| consumer.poll(Duration::from_millis(5)));
        let records = polled.take(TRANSACTION_RECORDS_MAX).flatten();
        let records: Vec<_> = records.map(|it| (it.partition(), it.offset())).collect();
        if records.is_empty() {
            continue;
        }
        if shared.commits.load(Ordering::Relaxed).is_multiple_of(4) {
            write(&producer, &consumer, &records)?;
            retried(|| producer.abort_transaction(CALL_TIMEOUT))?;
        }
        write(&producer, &consumer, &records)?;
        retried(|| producer.commit_transaction(CALL_TIMEOUT))?;
        shared.commits.fetch_add(1, Ordering::Relaxed);
    }
    Ok(())
}

/// Begins a transaction with the copies of `records`, each a partition and an offset.
fn write(producer: &Producer, consumer: &BaseConsumer, records: &[(i32, i64)]) -> KafkaResult<()> {
    producer.begin_transaction()?;
    for &(partition, offset) in records {
        let value = offset.to_string();
        let copy = BaseRecord::<str, _>::to(COPY).partition(partition).payload(&value);
        (**producer).send(copy).map_err(|(error, _)| error)?;
    }
    let mut next = TopicPartitionList::new();
    for (partition, last) in records.iter().copied().collect::<BTreeMap<_, _>>() {
        next.add_partition_offset(TOPIC, partition, Offset::Offset(last + 1))?;
    }
    let group = consumer.group_metadata().expect("it has a group.id");
    retried(|| producer.send_offsets_to_transaction(&next, &group, CALL_TIMEOUT))?;
    // An abort would drop the records that have not been sent.
    producer.flush();
    Ok(())
}

//! Idempotent producers and a consumer group, which note all that they do and see.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::history::{GroupEvent, History, Id};
use super::{PARTITIONS, TOPIC};
use crate::support::{Cluster, PATIENCE, Producer, wait_for};

pub const MEMBERS: usize = 2;
/// Small batches keep five requests in flight after an outage.
const PRODUCERS: [&[&str]; 2] = [&["batch.num.messages=8"], &["compression.type=lz4"]];
const SEND_PERIOD: Duration = Duration::from_millis(25);
const COMMIT_PERIOD: Duration = Duration::from_millis(250);
/// Clients find a mended cluster soon, so that a run's time goes to faults.
pub const PROMPT: [&str; 4] = [
    "reconnect.backoff.ms=20",
    "reconnect.backoff.max.ms=100",
    "retry.backoff.ms=50",
    "retry.backoff.max.ms=200",
];

#[derive(Default)]
struct Shared {
    /// By partition.
    histories: Mutex<Vec<History>>,
    stop_sending: AtomicBool,
    stop_reading: AtomicBool,
    rejoin: [AtomicBool; MEMBERS],
}

impl Shared {
    fn histories(&self) -> MutexGuard<'_, Vec<History>> {
        self.histories.lock().unwrap()
    }

    fn note(&self, partition: i32, event: GroupEvent) {
        self.histories()[partition as usize].group.push(event);
    }
}

pub struct Workload {
    shared: Arc<Shared>,
    producers: Vec<JoinHandle<()>>,
}

/// How far each partition's history had come.
pub struct Mark(Vec<(Vec<usize>, usize)>);

impl Workload {
    pub fn start(cluster: &Cluster, seed: u64) -> Self {
        let shared = Arc::new(Shared::default());
        let empty = History { sent: vec![0; PRODUCERS.len()], ..History::default() };
        *shared.histories() = vec![empty; PARTITIONS as usize];
        let start_producer = |(index, own): (usize, &[&str])| {
            let patient = ["enable.idempotence=true", "message.timeout.ms=0"];
            let producer = cluster.producer(&[&PROMPT[..], &patient, own].concat());
            let (shared, rng) = (shared.clone(), fastrand::Rng::with_seed(seed ^ index as u64));
            thread::spawn(move || produce(&producer, index, &shared, rng))
        };
        let producers = PRODUCERS.into_iter().enumerate().map(start_producer).collect();
        for index in 0..MEMBERS {
            let member = Member { index, shared: shared.clone(), uncommitted: Mutex::default() };
            let consumer = group_config(cluster).create_with_context(member).unwrap();
            // Never joined: librdkafka can hang if it closes in mid-rebalance.
            thread::spawn(move || consume(&consumer));
        }
        Self { shared, producers }
    }

    pub fn rejoin(&self, member: usize) {
        self.shared.rejoin[member].store(true, Ordering::Relaxed);
    }

    pub fn mark(&self) -> Mark {
        Mark(self.shared.histories().iter().map(|h| (h.sent.clone(), h.group.len())).collect())
    }

    /// Whether the group has read, from every partition, a record that was sent after `mark`.
    pub fn has_flowed_since(&self, mark: &Mark) -> bool {
        self.shared.histories().iter().zip(&mark.0).all(|(history, (sent, events))| {
            history.group[*events..].iter().any(|event| {
                matches!(event, GroupEvent::Read { id, .. } if id.number >= sent[id.producer])
            })
        })
    }

    /// Waits until every record has its outcome.
    pub fn stop_sending(&mut self) {
        self.shared.stop_sending.store(true, Ordering::Relaxed);
        self.producers.drain(..).for_each(|producer| producer.join().unwrap());
    }

    /// Whether the group has committed this offset of the partition.
    pub fn has_committed(&self, partition: i32, offset: i64) -> bool {
        let events = &self.shared.histories()[partition as usize].group;
        events.contains(&GroupEvent::Committed { offset })
    }

    /// Completes the histories with what the cluster holds now.
    pub fn finish(self, cluster: &Cluster) -> Vec<History> {
        let mut histories = self.shared.histories().clone();
        drop(self);
        let observer: BaseConsumer = group_config(cluster).create().unwrap();
        let committed = wait_for("the group's offsets are loaded", || {
            let mut all = TopicPartitionList::new();
            all.add_partition_range(TOPIC, 0, PARTITIONS - 1);
            observer.committed_offsets(all, PATIENCE).ok()
        });
        for (partition, history) in (0..).zip(&mut histories) {
            let records = cluster.records(TOPIC, partition);
            history.log =
                records.iter().map(|record| (record.offset, id_of(&record.value))).collect();
            let offset = committed.find_partition(TOPIC, partition).unwrap().offset();
            history.committed = offset.to_raw().unwrap();
        }
        histories
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.shared.stop_sending.store(true, Ordering::Relaxed);
        self.shared.stop_reading.store(true, Ordering::Relaxed);
    }
}

/// A few are large, so that segments roll, reads come from the disk and runs bypass the journal.
fn value_of(Id { producer, number }: Id) -> String {
    let padding = if number % 211 == 210 { 140_000 } else { number % 200 };
    format!("{producer}-{number}-{}", ".".repeat(padding))
}

fn id_of(value: &str) -> Id {
    let mut numbers = value.split('-').map_while(|part| part.parse().ok());
    let id = numbers.next().zip(numbers.next()).map(|(producer, number)| Id { producer, number });
    // Anything else becomes a record that was never sent, for the checker to report.
    id.filter(|&id| value_of(id) == value).unwrap_or(Id { producer: 0, number: usize::MAX })
}

fn produce(producer: &Producer, index: usize, shared: &Shared, mut rng: fastrand::Rng) {
    while !shared.stop_sending.load(Ordering::Relaxed) {
        let partition = rng.i32(0..PARTITIONS);
        for _ in 0..rng.u8(1..=5) {
            let number = {
                let sent = &mut shared.histories()[partition as usize].sent[index];
                std::mem::replace(sent, *sent + 1)
            };
            producer.send(TOPIC, Some(partition), None, &value_of(Id { producer: index, number }));
        }
        thread::sleep(SEND_PERIOD);
    }
    for record in producer.flush().into_iter().flatten() {
        let outcome = (id_of(&record.value), Some(record.offset).filter(|&offset| offset >= 0));
        shared.histories()[record.partition as usize].acknowledged.push(outcome);
    }
}

pub fn group_config(cluster: &Cluster) -> ClientConfig {
    let own = [
        "group.id=chaos",
        "enable.auto.commit=false",
        "auto.offset.reset=earliest",
        "check.crcs=true",
        "session.timeout.ms=2000",
        "heartbeat.interval.ms=200",
        "fetch.wait.max.ms=100",
        "fetch.error.backoff.ms=50",
    ];
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", cluster.bootstrap_servers());
    for (key, value) in PROMPT.iter().chain(&own).filter_map(|setting| setting.split_once('=')) {
        config.set(key, value);
    }
    config
}

struct Member {
    index: usize,
    shared: Arc<Shared>,
    /// The next offset of each partition that was read since the last commit.
    uncommitted: Mutex<BTreeMap<i32, i64>>,
}

impl ClientContext for Member {}

impl ConsumerContext for Member {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        self.uncommitted.lock().unwrap().clear();
        if let Rebalance::Assign(partitions) = rebalance {
            for element in partitions.elements() {
                self.shared.note(element.partition(), GroupEvent::Assigned { member: self.index });
            }
        }
    }
}

fn consume(consumer: &BaseConsumer<Member>) {
    let Member { index: member, ref shared, ref uncommitted } = **consumer.context();
    consumer.subscribe(&[TOPIC]).unwrap();
    let mut last_commit = Instant::now();
    while !shared.stop_reading.load(Ordering::Relaxed) {
        // Errors tell of lost connections and sessions, which the client mends by itself.
        if let Some(Ok(message)) = consumer.poll(Duration::from_millis(50)) {
            let id = id_of(&String::from_utf8_lossy(message.payload().unwrap_or_default()));
            let (partition, offset) = (message.partition(), message.offset());
            shared.note(partition, GroupEvent::Read { member, offset, id });
            uncommitted.lock().unwrap().insert(partition, offset + 1);
        }
        if last_commit.elapsed() > COMMIT_PERIOD {
            commit(consumer);
            last_commit = Instant::now();
        }
        if shared.rejoin[member].swap(false, Ordering::Relaxed) {
            consumer.unsubscribe();
            consumer.subscribe(&[TOPIC]).unwrap();
        }
    }
}

fn commit(consumer: &BaseConsumer<Member>) {
    let member = consumer.context();
    let offsets = member.uncommitted.lock().unwrap().clone();
    let mut list = TopicPartitionList::new();
    for (&partition, &offset) in &offsets {
        list.add_partition_offset(TOPIC, partition, Offset::Offset(offset)).unwrap();
    }
    if !offsets.is_empty() && consumer.commit(&list, CommitMode::Sync).is_ok() {
        member.uncommitted.lock().unwrap().clear();
        for (partition, offset) in offsets {
            member.shared.note(partition, GroupEvent::Committed { offset });
        }
    }
}

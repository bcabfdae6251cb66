//! The `transactions` workload. Each producer commits one transaction after another, of one batch
//! and one offset, in the newer protocol of KIP-890. A `read_committed` consumer checks them.
//!
//! A transaction's requests wait for one another, so each producer has a thread of its own.

use std::ops::{ControlFlow, Range};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    EndTxnRequest, ProduceRequest, TopicName, TransactionalId, TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::Request;

use super::clock::Clock;
use super::generator::Progress;
use super::interrupt;
use super::recorder::Recorder;
use super::workload::Workload;
use crate::cli::tool;
use crate::client::admin::PATIENCE;
use crate::client::consumer::{Consumed, Consumer, Position};
use crate::client::{Backoff, Client, Error, Subscription, Topic};
use crate::wire::records::{BatchBuilder, Codec};

const TIMEOUT_MS: i32 = 60_000;
const POLL_WAIT: Duration = Duration::from_millis(50);
/// The versions that add their own partitions, and that raise the epoch.
const PRODUCE_VERSION: i16 = 12;
const COMMIT_VERSION: i16 = 5;
const END_VERSION: i16 = 5;

/// What each record's value begins with: its producer, its transaction's number, and when that began.
type Stamp = [u64; 3];
pub const STAMP_BYTES: u32 = size_of::<Stamp>() as u32;

struct Producer {
    client: Client,
    /// Also the name of its group.
    id: TransactionalId,
    identity: (i64, i16),
    place: (TopicName, i32),
    /// The partition's leader, the group's coordinator and the transaction's.
    brokers: [i32; 3],
    committed: u64,
}

impl Producer {
    fn connect(mut client: Client, id: String, (topic, index): (&Topic, i32)) -> Result<Self> {
        let identity = client.transaction_admin().begin(&id, TIMEOUT_MS)?.producer;
        // This waits until the group's coordinator has loaded.
        client.group_admin().committed(&id)?;
        let group = client.group_admin().coordinator(&id)?;
        let brokers = [topic.leader(index)?, group, client.transaction_admin().coordinator(&id)?];
        let (id, place) =
            (TransactionalId(id.into()), (TopicName(topic.name.clone().into()), index));
        Ok(Self { client, id, identity, place, brokers, committed: 0 })
    }

    /// Repeats a request while it is told to, as any client does.
    fn call<R: Request>(
        &mut self,
        (broker, version): (i32, i16),
        request: &R,
        code: impl Fn(&R::Response) -> Option<i16>,
    ) -> Result<R::Response> {
        Ok(Backoff::new(PATIENCE).retry(|| {
            let reply =
                self.client.with_broker(broker, |it| it.call_at(version, request, PATIENCE))?;
            let subject = || format!("transactional id {:?}", self.id.as_str());
            Error::check(code(&reply).unwrap_or(-1), None, subject).map(|()| reply)
        })?)
    }

    fn transact(&mut self, value: &[u8], records: u32) -> Result<()> {
        let ([leader, group, coordinator], (id, epoch)) = (self.brokers, self.identity);
        let (mut batch, (topic, index)) = (BatchBuilder::new(Codec::None), self.place.clone());
        batch.producer(id, epoch, 0).transactional();
        for _ in 0..records {
            batch.push(tool::now_ms(), None, Some(value), &[]);
        }
        let data = PartitionProduceData::default().with_index(index);
        let data = TopicProduceData::default()
            .with_name(topic.clone())
            .with_partition_data(vec![data.with_records(Some(batch.finish()))]);
        let produce = ProduceRequest::default()
            .with_transactional_id(Some(self.id.clone()))
            .with_acks(-1)
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_data(vec![data]);
        self.call((leader, PRODUCE_VERSION), &produce, |reply| {
            Some(reply.responses.first()?.partition_responses.first()?.error_code)
        })?;

        let offset = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(self.committed as i64 + 1);
        let offsets = TxnOffsetCommitRequestTopic::default().with_name(topic);
        let commit = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id.clone())
            .with_group_id(self.id.0.clone().into())
            .with_producer_id(id.into())
            .with_producer_epoch(epoch)
            .with_topics(vec![offsets.with_partitions(vec![offset])]);
        self.call((group, COMMIT_VERSION), &commit, |reply| {
            Some(reply.topics.first()?.partitions.first()?.error_code)
        })?;

        let end = EndTxnRequest::default().with_transactional_id(self.id.clone());
        let end = end.with_producer_id(id.into()).with_producer_epoch(epoch).with_committed(true);
        let next = self.call((coordinator, END_VERSION), &end, |reply| Some(reply.error_code))?;
        self.identity = (next.producer_id.0, next.producer_epoch);
        self.committed += 1;
        Ok(())
    }

    /// Checks that its group holds the last offset, once that transaction's marker has come, and
    /// deletes the group.
    fn finish(&mut self) -> Result<()> {
        let (mut groups, mut backoff) = (self.client.group_admin(), Backoff::new(PATIENCE));
        while groups.committed(&self.id)?.into_values().next().unwrap_or(0) != self.committed as i64
        {
            ensure!(backoff.pause(), "group {:?} lacks its last offset", self.id.as_str());
        }
        if self.committed > 0 {
            groups.delete_group(&self.id)?;
        }
        Ok(())
    }
}

/// What the threads of a run share.
struct Shared<'a> {
    workload: &'a Workload,
    progress: &'a Progress,
    clock: Clock,
    recorder: Mutex<Recorder>,
    /// `u64::MAX` until the producers have stopped.
    records_committed: AtomicU64,
}

impl Shared<'_> {
    fn record<T>(&self, note: impl FnOnce(&mut Recorder, u64) -> T) -> T {
        let mut recorder = self.recorder.lock().expect("a panic ends the process");
        let now_ns = self.clock.now_ns();
        recorder.advance(now_ns);
        self.progress.show_last_second(&recorder);
        note(&mut recorder, now_ns)
    }

    fn produce(&self, number: u64, producer: &mut Producer) -> Result<()> {
        let mut value = vec![0; self.workload.record_bytes as usize];
        value.fill_with(|| fastrand::u8(..));
        let in_window = |it: &mut Recorder, now_ns| (now_ns < it.window_ns.end).then_some(now_ns);
        while let Some(began_ns) = self.record(in_window) {
            interrupt::check()?;
            let stamp: Stamp = [number, producer.committed, began_ns];
            value[..STAMP_BYTES as usize]
                .copy_from_slice(stamp.map(u64::to_be_bytes).as_flattened());
            producer.transact(&value, self.workload.records_per_batch)?;
            self.record(|recorder, now_ns| recorder.acknowledged(began_ns, now_ns, 1));
        }
        Ok(())
    }

    /// Reads until it has every committed record, each once and in order. Returns their number.
    fn consume(&self, consumer: &mut Consumer) -> Result<u64> {
        let per_batch = u64::from(self.workload.records_per_batch);
        let (mut read, mut total) = (vec![0; self.workload.producers as usize], 0);
        self.record(|recorder, now_ns| recorder.progress_ns = now_ns);
        while total < self.records_committed.load(Ordering::Acquire) {
            interrupt::check()?;
            let mut fault = None;
            consumer.poll(POLL_WAIT, &mut |Consumed { record, partition, .. }| {
                let stamp = record.value.and_then(|value| value.as_chunks().0.first_chunk());
                let [number, transaction, began_ns]: Stamp =
                    stamp.map_or([u64::MAX; 3], |words| words.map(u64::from_be_bytes));
                let count = read.get_mut(number as usize);
                let Some(count) = count.filter(|count| **count / per_batch == transaction) else {
                    fault = Some((partition, record.offset));
                    return ControlFlow::Break(());
                };
                (*count, total) = (*count + 1, total + 1);
                if *count % per_batch == 0 {
                    self.record(|recorder, now_ns| recorder.consumed(began_ns, now_ns));
                }
                ControlFlow::Continue(())
            })?;
            if let Some((partition, offset)) = fault {
                anyhow::bail!(
                    "offset {offset} of partition {partition} is not its producer's next"
                );
            }
            let stalled_ns = self.record(|recorder, now_ns| now_ns - recorder.progress_ns);
            ensure!(Duration::from_nanos(stalled_ns) < PATIENCE, "committed records are missing");
        }
        Ok(total)
    }
}

pub struct TransactionLoad<'a> {
    shared: Shared<'a>,
    producers: Vec<Producer>,
    consumer: Consumer,
}

impl<'a> TransactionLoad<'a> {
    /// Connects, and then starts the clock.
    pub fn connect(
        client: &Client,
        workload: &'a Workload,
        (topic, start_offsets): (&Topic, &[i64]),
        window_ns: Range<u64>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let run = fastrand::u32(..);
        let producers = (0..workload.producers).map(|number| {
            let (id, index) =
                (format!("corelane-bench-{run:08x}-{number}"), number % workload.partitions);
            Producer::connect(client.another(), id, (topic, index as i32))
        });
        let producers = producers.collect::<Result<_>>()?;
        let (mut reader, subscription) =
            (client.another(), Subscription::Topic(topic.name.clone()));
        reader.reads_committed = true;
        let mut consumer =
            Consumer::new(reader, subscription, vec![topic.clone()], Position::At(0));
        let start = |(index, &at): (i32, &i64)| ((topic.name.clone(), index), Position::At(at));
        consumer.assign((0..).zip(start_offsets).map(start).collect());
        let shared = Shared {
            workload,
            progress,
            clock: Clock::start(),
            recorder: Mutex::new(Recorder::new(window_ns, workload.batch_payload_bytes())),
            records_committed: AtomicU64::new(u64::MAX),
        };
        Ok(Self { shared, producers, consumer })
    }

    pub fn clock(&self) -> Clock {
        self.shared.clock
    }

    /// Commits until the window ends, and then drops `writing`. Returns how many records were
    /// checked, if any consumer read them.
    pub fn run(&mut self, verifies: bool, writing: Sender<()>) -> Result<Option<u64>> {
        let Self { shared, producers, consumer } = self;
        let (shared, joined) = (&*shared, "a panic ends the process");
        let (produced, read) = thread::scope(|scope| {
            let reads_along = shared.workload.has_consumer;
            let reading = reads_along.then(|| scope.spawn(|| shared.consume(consumer)));
            let produced = thread::scope(|scope| {
                let start = |(number, it)| scope.spawn(move || shared.produce(number, it));
                let threads: Vec<_> = (0..).zip(producers.iter_mut()).map(start).collect();
                threads.into_iter().try_for_each(|thread| thread.join().expect(joined))
            });
            let transactions: u64 = producers.iter().map(|producer| producer.committed).sum();
            let records = transactions * u64::from(shared.workload.records_per_batch);
            shared.records_committed.store(records, Ordering::Release);
            drop(writing);
            (produced, reading.map(|thread| thread.join().expect(joined)))
        });
        produced?;
        let read = read.or_else(|| verifies.then(|| shared.consume(consumer))).transpose()?;
        producers.iter_mut().try_for_each(Producer::finish).context("after the run")?;
        Ok(read)
    }

    pub fn into_recorder(self) -> Recorder {
        self.shared.recorder.into_inner().expect("a panic ends the process")
    }
}

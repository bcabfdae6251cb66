//! The batches that producers make, and the check of a broker's answer to one.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::LazyLock;

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, NodeId, Offset, PartitionId};
use corelane::wire::batch::BatchHeader;
use corelane::wire::marker::Marker;
use corelane::wire::records::{BatchBuilder, Codec, Header, for_each_record};
use corelane::wire::validate::BRIEF_EFFORT_MAX;
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::ProduceResponse;

use super::counts::Event;
use super::producer::IN_FLIGHT_MAX;
use super::world::World;
use crate::sim::{ensure, filler};

/// More than fit in compaction's smallest key map.
const KEYS: u8 = 12;

/// It compresses to almost nothing, and is too large to be expanded on a shard's own thread.
static HUGE_VALUE: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; BRIEF_EFFORT_MAX + 1]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    All = -1,
}

/// A batch as its producer made it.
pub struct Batch {
    pub bytes: Bytes,
    /// The key and the value of each record.
    pub records: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// That of every record.
    pub timestamp: i64,
    /// An idempotent producer's id, and the first sequence number.
    pub numbering: Option<(i64, i32)>,
    pub marker: Option<Marker>,
    /// For a batch that is never retried: its connection, and a number that rises with each send.
    pub sent_once: Cell<Option<(i64, i64)>>,
    /// How often a leader has appended it.
    pub appends: Cell<u32>,
}

impl Batch {
    pub fn parse(bytes: Bytes) -> Self {
        let (header, mut records) = (*BatchHeader::peek(&bytes).unwrap(), Vec::new());
        let numbering = (header.producer_id(), header.base_sequence());
        for_each_record(&bytes, |record| {
            records.push((record.key.unwrap().to_vec(), record.value.map(<[u8]>::to_vec)));
            ControlFlow::Continue(())
        })
        .unwrap();
        let numbering = Some(numbering).filter(|&(producer, _)| producer >= 0);
        let (timestamp, (sent_once, appends)) = (header.max_timestamp(), Default::default());
        Self {
            marker: Marker::of(&bytes),
            bytes,
            records,
            timestamp,
            numbering,
            sent_once,
            appends,
        }
    }

    pub fn header(&self) -> &BatchHeader {
        BatchHeader::peek(&self.bytes).unwrap()
    }

    /// Makes a batch for the partition, and moves an idempotent producer's `numbering` past it.
    pub fn draw(world: &World, id: PartitionId, numbering: Option<&mut (i64, i32)>) -> Rc<Self> {
        Self::draw_in(world, id, numbering, None)
    }

    /// As [`Self::draw`], in the transaction of a producer's `epoch` if there is one.
    pub fn draw_in(
        world: &World,
        id: PartitionId,
        numbering: Option<&mut (i64, i32)>,
        epoch: Option<i16>,
    ) -> Rc<Self> {
        let bytes_max = if world.one_in(12) { world.large_value_bytes } else { 100 };
        let count = world.draw(|random| random.i32(1..4));
        let is_huge = world.has_huge_batches && world.one_in(100);
        let codec = if world.one_in(6) { world.among(&Codec::ALL) } else { Codec::None };
        let mut builder = BatchBuilder::new(if is_huge { Codec::Zstd } else { codec });
        if let Some((producer, sequence)) = numbering {
            builder.producer(*producer, epoch.unwrap_or(0), *sequence);
            *sequence += count;
        }
        if epoch.is_some() {
            builder.transactional();
        }
        // The header makes every batch differ from all others.
        let serial = world.next_serial().to_be_bytes();
        world.draw(|random| {
            for index in 0..count {
                let len = random.usize(..bytes_max);
                let value = match is_huge && index == 0 {
                    true => Some(&HUGE_VALUE[..]),
                    false => (random.u8(..6) > 0).then(|| filler(random, len)),
                };
                let (key, header) =
                    ([random.u8(..KEYS)], Header { key: b"n", value: Some(&serial) });
                builder.push(world.clock.now_ms(), Some(&key), value, &[header]);
            }
        });
        world.history(id).on_produced(builder.finish())
    }
}

/// A batch in a request, and what was known of it when that was sent.
pub struct Sent {
    id: PartitionId,
    node: NodeId,
    acks: Acks,
    batch: Rc<Batch>,
    epoch: LeaderEpoch,
    appends: u32,
    /// Where the broker had the batch below its high watermark, if this is a retry.
    known_at: Option<Offset>,
}

impl Sent {
    /// `connection` is a number that no other connection has.
    pub fn new(
        world: &World,
        (node, connection): (NodeId, i64),
        (id, batch): (PartitionId, Rc<Batch>),
        acks: Acks,
    ) -> Self {
        if batch.numbering.is_none() {
            batch.sent_once.set(Some((connection, world.next_serial())));
        }
        let (history, appends) = (world.history(id), batch.appends.get());
        let state = history.state(node);
        let replicated = if appends > 0 { 0..state.high_watermark } else { 0..0 };
        let known_at =
            replicated.take(history.committed.len()).find(|&at| history.holds(at, &batch));
        Self { id, node, acks, batch, epoch: state.epoch, appends, known_at }
    }

    pub fn in_request(&self) -> (PartitionId, Bytes) {
        (self.id, self.batch.bytes.clone())
    }

    pub fn check(&self, world: &World, response: &ProduceResponse) -> Result<(), ResponseError> {
        let Self { id, node, acks, batch, epoch, appends, .. } = self;
        let topics = response.responses.iter().filter(|topic| topic.topic_id == id.topic.0);
        let partitions = topics.flat_map(|topic| &topic.partition_responses);
        let answers: Vec<_> = partitions.filter(|answer| answer.index == id.index).collect();
        ensure!(answers.len() == 1, "each partition has one answer", "node {node}: {answers:?}");
        if let Some(error) = answers[0].error_code.err() {
            let base = answers[0].base_offset;
            ensure!(
                base == -1 || batch.appends.get() > 0 || world.history(*id).has_skipped,
                "a refused batch has no offset",
                "node {node} answers {error:?} and {base}"
            );
            self.check_error(world, error);
            return Err(error);
        }
        world.history(*id).on_ack((*node, *epoch), *acks, (answers[0].base_offset, batch));
        world.count(if *acks == Acks::All { Event::AcksAll } else { Event::AcksLeader });
        if batch.appends.get() == *appends {
            world.count(Event::RetriesRecognised);
        }
        if batch.records[0].1.as_ref().is_some_and(|value| value.len() == HUGE_VALUE.len()) {
            world.count(Event::HugeBatches);
        }
        Ok(())
    }

    /// Whether the broker must know the batch as a retry. Told that it is out of order, a client
    /// would send it again in a new epoch, and it would be stored twice.
    fn must_be_recognised(&self, world: &World) -> bool {
        let history = world.history(self.id);
        let is_later = |it: &&Rc<Batch>| {
            (it.numbering.zip(self.batch.numbering)).is_some_and(|(a, b)| a.0 == b.0 && a.1 > b.1)
        };
        self.known_at.is_some_and(|at| at >= history.start)
            && history.written.values().filter(is_later).count() < IN_FLIGHT_MAX
            && history.loss_excused_before.is_none()
            && !(history.has_lost_records || history.has_left(self.node))
            && !world.has_corrupted_records.get()
    }

    /// The batch is valid, so no error may blame it.
    fn check_error(&self, world: &World, error: ResponseError) {
        use ResponseError::*;
        let has_cause = match error {
            NotLeaderOrFollower | UnknownTopicId | UnknownTopicOrPartition | RequestTimedOut => {
                true
            }
            NotEnoughReplicas | NotEnoughReplicasAfterAppend => self.acks == Acks::All,
            OutOfOrderSequenceNumber => {
                self.batch.numbering.is_some() && !self.must_be_recognised(world)
            }
            KafkaStorageError => {
                world.count(Event::RefusedForRoom);
                true
            }
            _ => false,
        };
        ensure!(has_cause, "an error has a cause", "node {} answers {error:?}", self.node);
    }
}

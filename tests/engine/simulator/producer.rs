//! A producer of one partition, and the broker's end of its connection.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{NodeId, PartitionId};
use corelane::replication::{Acks, AppendOptions, Origin, PendingAcks};
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;

use super::counts::Event;
use super::history::Batch;
use super::world::{CLIENTS, World};
use crate::sim::{End, Shard, filler};

/// As Kafka's clients keep to, and as many as a log remembers.
const IN_FLIGHT_MAX: usize = 5;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
const AIM_AHEAD: Duration = Duration::from_millis(2);
/// More than the smallest map of a compaction takes.
const KEYS: u8 = 12;

type Answer = (Rc<Batch>, Result<(), ResponseError>);

struct Pending {
    batch: Rc<Batch>,
    is_acknowledged: bool,
    is_after_faults: bool,
}

pub struct Producer {
    world: Rc<World>,
    id: PartitionId,
    acks: Acks,
    /// Its id and next sequence number, if it is idempotent.
    numbering: Option<(i64, i32)>,
    /// From the oldest batch that is not acknowledged.
    window: VecDeque<Pending>,
}

impl Producer {
    /// One with `acks=all` is idempotent, and retries for ever.
    pub fn new(world: Rc<World>, id: PartitionId, acks: Acks) -> Self {
        let numbering = (acks == Acks::All).then(|| (world.draw(|random| random.i64(0..)), 0));
        Self { world, id, acks, numbering, window: VecDeque::new() }
    }

    pub async fn run(mut self) {
        while let Some(node) = self.world.guess_leader(self.id).filter(|_| !self.is_done()) {
            let error = self.talk_to(node).await;
            let gives_up = error == Some(ResponseError::OutOfOrderSequenceNumber);
            if self.numbering.is_none() || (gives_up && self.world.one_in(3)) {
                self = Self::new(self.world, self.id, self.acks);
            }
            self.world.sleep(10..200).await;
        }
    }

    fn is_done(&self) -> bool {
        let is_needed = self.acks == Acks::All && !self.world.history(self.id).is_writable;
        self.world.is_calm.get() && !is_needed
    }

    /// Goes on until something fails, and returns the broker's error if there was one.
    async fn talk_to(&mut self, node: NodeId) -> Option<ResponseError> {
        let world = self.world.clone();
        let (ours, theirs) = world.network.connect(CLIENTS, node).await?;
        let shard = world.shard(node, self.id)?;
        shard.executor.spawn(serve(world.clone(), shard.clone(), (self.id, self.acks), theirs));
        let unanswered = self.window.iter().filter(|pending| !pending.is_acknowledged);
        unanswered.for_each(|pending| ours.send(pending.batch.clone()));

        let (mut heard_at, mut next_burst) = (world.clock.now(), world.clock.now());
        while !self.is_done() {
            let now = world.clock.now();
            if self.window.is_empty() {
                heard_at = now;
            } else if now > heard_at + REQUEST_TIMEOUT {
                break;
            }
            if now >= next_burst {
                let room = IN_FLIGHT_MAX - self.window.len();
                (0..room.min(world.among(&[1, 1, 1, 2, 5]))).for_each(|_| ours.send(self.extend()));
                next_burst = now + world.among(&[world.millis(0..10), world.millis(50..1400)]);
                let near_fault = world.next_fault.get() + world.millis(0..3) - AIM_AHEAD;
                if near_fault > now + 2 * AIM_AHEAD {
                    next_burst = next_burst.min(near_fault);
                }
            }
            match world.clock.within(next_burst - now, ours.receive()).await {
                None => {}
                Some(answer) => match answer? {
                    (_, Err(error)) => {
                        if error == ResponseError::KafkaStorageError {
                            world.count(Event::RefusedForRoom);
                        }
                        return Some(error);
                    }
                    (batch, Ok(())) => {
                        heard_at = world.clock.now();
                        self.on_ack(&batch);
                    }
                },
            }
        }
        None
    }

    fn on_ack(&mut self, batch: &Rc<Batch>) {
        let pending = self.window.iter_mut().find(|pending| Rc::ptr_eq(&pending.batch, batch));
        let pending = pending.expect("each batch is sent once on a connection");
        pending.is_acknowledged = true;
        if pending.is_after_faults && self.acks == Acks::All {
            self.world.history(self.id).is_writable = true;
        }
        while self.window.pop_front_if(|pending| pending.is_acknowledged).is_some() {}
    }

    /// Makes up the next batch.
    fn extend(&mut self) -> Rc<Batch> {
        let (world, numbering) = (&self.world, self.numbering);
        let bytes_max = if world.one_in(12) { 5000 } else { 100 };
        let records: Vec<_> = world.draw(|random| {
            let record = |random: &mut fastrand::Rng| {
                let len = random.usize(..bytes_max);
                (random.u8(..KEYS), (random.u8(..6) > 0).then(|| filler(random, len)))
            };
            (0..random.u8(1..4)).map(|_| record(random)).collect()
        });
        let mut builder = BatchBuilder::new(Codec::None);
        if let Some((producer, sequence)) = &mut self.numbering {
            builder.producer(*producer, 0, *sequence);
            *sequence += records.len() as i32;
        }
        for &(key, value) in &records {
            builder.push(world.clock.now_ms(), Some(&[key]), value, &[]);
        }
        let batch = Rc::new(Batch { bytes: builder.finish(), records, numbering });
        let is_after_faults = world.is_calm.get();
        self.window.push_back(Pending {
            batch: batch.clone(),
            is_acknowledged: false,
            is_after_faults,
        });
        batch
    }
}

async fn serve(
    world: Rc<World>,
    shard: Rc<Shard>,
    (id, acks): (PartitionId, Acks),
    end: End<Answer, Rc<Batch>>,
) {
    let (end, node) = (Rc::new(end), shard.config.node_id);
    while let Some(batch) = end.receive().await {
        let (now, now_ms, receipt) =
            (world.clock.now(), world.clock.now_ms(), PendingAcks::default());
        let terms = AppendOptions {
            acks,
            origin: Origin::Client { zstd_allowed: true },
            now,
            now_ms,
            deadline: now + REQUEST_TIMEOUT,
        };
        let (mut replicas, mut store) = (shard.replicas.borrow_mut(), shard.storage.store());
        let before = replicas.leading(id, None).ok();
        let before = before.map(|(key, replica, _)| (replica.leader_epoch, store[key].end()));
        let appended =
            replicas.append(&mut store, (id, batch.bytes.clone()), &terms, (&receipt, 0));
        let placed = appended.map_err(|rejection| rejection.error).map(|appended| {
            let (epoch, old_end) = before.expect("only a leader appends");
            if appended.base == old_end {
                world.history(id).written.insert((epoch, old_end), batch.clone());
            } else {
                world.count(Event::RetriesRecognised);
            }
            (epoch, appended.base)
        });
        let (world, end) = (world.clone(), Rc::downgrade(&end));
        shard.executor.spawn(async move {
            let failure = receipt.await.pop().map(|(_, error)| error);
            let result = placed.and_then(|place| failure.map_or(Ok(place), Err));
            if let Ok((epoch, base)) = result {
                world.history(id).on_ack((node, epoch), acks, (base, &batch));
                world.count(if acks == Acks::All { Event::AcksAll } else { Event::AcksLeader });
            }
            if let Some(end) = end.upgrade() {
                end.send((batch, result.map(drop)));
            }
        });
    }
}

//! The state machine, on a log whose replication the tests control.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::*;
use crate::config::NodeConfig;
use crate::coordinator::{Activity, Leadership, Loader, StateMachine, TurnContext};
use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};

const ID: StrBytes = StrBytes::from_static_str("payments");
const TIMEOUT_MS: i32 = 60_000;
const EXPIRATION_MS: u64 = 7 * 86_400_000;
const ORDERS: TopicId = TopicId(Uuid::from_u128(1));

#[derive(Default)]
struct Log {
    /// One offset each.
    batches: Vec<Bytes>,
    /// Where replication is stuck, if it is.
    stalled_at: Option<Offset>,
    refuses: bool,
    is_only_replica: bool,
    epoch: i32,
    full: Option<Activity>,
}

impl TurnContext for Log {
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError> {
        if self.refuses {
            return Err(NotEnoughReplicas);
        }
        self.batches.push(batch);
        Ok(self.batches.len() as Offset)
    }

    fn leadership(&self) -> Leadership {
        Leadership { id: PartitionId::EVERY, epoch: LeaderEpoch(self.epoch) }
    }

    fn topic_id(&self, _: &str) -> Option<TopicId> {
        unreachable!("transactions go by topic ids")
    }

    fn topic_name(&self, id: TopicId) -> Option<StrBytes> {
        (id == ORDERS).then(|| "orders".into())
    }

    fn is_only_replica(&self) -> bool {
        self.is_only_replica
    }

    fn replicated(&self) -> Offset {
        self.stalled_at.unwrap_or(self.batches.len() as Offset)
    }

    fn batch_bytes_max(&self) -> usize {
        10_000
    }

    fn spare_bytes(&self, kind: Activity) -> usize {
        usize::MAX * usize::from(self.full != Some(kind))
    }

    fn random_id(&mut self) -> Uuid {
        unreachable!("transactions draw no ids")
    }

    fn warn(&self, _: &'static str, _: std::fmt::Arguments<'_>) {}
}

struct World {
    log: Log,
    machine: Coordinator,
    config: Config,
    now: Instant,
    now_ms: i64,
    next_id: i64,
    /// Every marker that was written: its producer, whether it commits, and its partitions.
    markers: Vec<(Producer, bool, Vec<i32>)>,
}

fn partitions(indexes: &[i32]) -> Vec<PartitionId> {
    indexes.iter().map(|&index| PartitionId { topic: ORDERS, index }).collect()
}

fn at(id: i64, epoch: i16) -> Producer {
    Producer { id, epoch }
}

fn init(known: Option<Producer>) -> Request {
    Request::Init { timeout_ms: TIMEOUT_MS, known }
}

fn add(producer: Producer, indexes: &[i32]) -> Request {
    Request::Add { producer, partitions: partitions(indexes) }
}

fn verify(producer: Producer, indexes: &[i32]) -> Request {
    Request::Verify { producer, partitions: partitions(indexes) }
}

fn end_v1(producer: Producer, commits: bool) -> Request {
    Request::End { producer, commits, raises_epoch: false }
}

fn end_v2(producer: Producer, commits: bool) -> Request {
    Request::End { producer, commits, raises_epoch: true }
}

impl World {
    /// Producer 7 has the id, in epoch 0.
    fn new() -> Self {
        let settings = NodeConfig::from_pairs(&[]).unwrap().transactions;
        let (config, mut log) = (Config { settings, markers: Rc::default() }, Log::default());
        let (now, now_ms) = (Instant::now(), 1_800_000_000_000);
        let machine = Loader::default().finish(config.clone(), now, now_ms, &mut log);
        let mut world = Self { log, machine, config, now, now_ms, next_id: 7, markers: Vec::new() };
        assert_eq!(world.ask(init(None)), Ok(at(7, 0)));
        world
    }

    /// Producer 7 is in the last epoch that a client may have.
    fn near_overflow() -> (Self, Producer) {
        let (mut world, last) = (Self::new(), at(7, i16::MAX - 1));
        let state = Transaction::empty(last, None, TIMEOUT_MS, world.now_ms);
        world.turn().table.set(&ID, state, 0);
        (world, last)
    }

    fn turn(&mut self) -> Turn<'_> {
        self.machine.turn(self.now, self.now_ms, &mut self.log)
    }

    fn phase(&mut self) -> Option<Phase> {
        self.turn().get(&ID).map(|state| state.phase)
    }

    /// Gives the machine only the turns that it asks for.
    fn pass(&mut self, ms: u64) {
        let end = self.now + Duration::from_millis(ms);
        while self.now < end {
            let next = self.machine.next_deadline().map_or(end, |at| at.clamp(self.now, end));
            self.now_ms += (next - self.now).as_millis() as i64;
            self.now = next;
            self.turn();
        }
    }

    fn next_job(&mut self) -> Option<MarkerJob> {
        self.turn();
        std::iter::from_fn(|| self.config.markers.next().now_or_never()).find(MarkerJob::is_wanted)
    }

    fn write_markers(&mut self) {
        let job = self.next_job().expect("markers are due");
        assert_eq!(job.marker.coordinator_epoch, self.log.epoch);
        let producer = at(job.marker.producer_id, job.marker.producer_epoch);
        let indexes = job.partitions.iter().map(|id| id.index).collect();
        self.markers.push((producer, job.marker.commits, indexes));
        self.turn().on_markers_written(&job);
    }

    /// Serves a request as the shard does, and writes markers whenever it is held.
    fn ask(&mut self, request: Request) -> Result<Producer, ResponseError> {
        let mut unused_id = None;
        loop {
            match self.turn().serve(&ID, &request, unused_id)? {
                Step::Answer(mut answer) => {
                    self.turn();
                    return answer.try_recv().unwrap().expect("it is due").map(|it| it.producer);
                }
                Step::Held(mut released) => {
                    assert_eq!(released.try_recv(), Ok(None));
                    self.write_markers();
                    assert!(released.try_recv().is_err());
                }
                Step::NeedsProducerId => {
                    unused_id = Some(self.next_id);
                    self.next_id += 1;
                }
            }
        }
    }

    fn grant(&mut self, requests: impl IntoIterator<Item = Request>) {
        for request in requests {
            self.ask(request.clone()).unwrap_or_else(|error| panic!("{request:?}: {error}"));
        }
    }

    /// Another broker loads the log, in which the batch at `damaged` cannot be read.
    fn fail_over_with(&mut self, damaged: Option<usize>) {
        let mut loader = Loader::default();
        for (offset, batch) in self.log.batches.iter().enumerate() {
            match damaged == Some(offset) {
                true => loader.replay_damaged(None),
                false => loader.replay(batch).unwrap(),
            }
        }
        assert_eq!(loader.skipped(), 0);
        self.log.epoch += 1;
        self.machine = loader.finish(self.config.clone(), self.now, self.now_ms, &mut self.log);
    }

    fn fail_over(&mut self) {
        self.fail_over_with(None);
    }
}

#[test]
fn neither_an_answer_nor_a_marker_leaves_before_the_outcome_is_replicated() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.grant([add(producer, &[2, 0])]);
    world.log.stalled_at = Some(world.log.replicated());
    let step = world.turn().serve(&ID, &end_v1(producer, true), None);
    let Ok(Step::Answer(mut answer)) = step else { panic!("it was not taken") };
    world.pass(4999);
    assert!(answer.try_recv() == Ok(None) && world.next_job().is_none());
    world.pass(1);
    assert_eq!(answer.try_recv(), Ok(Some(Err(CoordinatorNotAvailable))));

    // No commit reports a write that has timed out, so the machine must look by itself.
    world.log.stalled_at = None;
    assert!(world.machine.next_deadline() <= Some(world.now + Duration::from_secs(1)));
    assert_eq!(world.ask(end_v1(producer, true)), Ok(producer));
    assert_eq!(world.markers, [(producer, true, vec![0, 2])]);
}

#[test]
fn a_replaced_coordinator_gives_no_outcome_from_memory() {
    let producer = at(7, 0);
    for request in [end_v1(producer, true), end_v1(at(7, 5), true), verify(producer, &[0])] {
        let mut world = World::new();
        world.grant([add(producer, &[0]), end_v1(producer, true), end_v1(producer, true)]);
        world.log.stalled_at = Some(world.log.replicated());
        let Ok(Step::Answer(mut answer)) = world.turn().serve(&ID, &request, None) else {
            panic!()
        };
        world.pass(5000);
        assert_eq!(answer.try_recv(), Ok(Some(Err(CoordinatorNotAvailable))), "{request:?}");
    }
}

#[test]
fn a_refusal_writes_little_however_large_the_transaction_is() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.grant([add(producer, &Vec::from_iter(0..2000))]);
    assert_eq!(world.ask(end_v1(at(7, 5), true)), Err(ProducerFenced));
    assert!(world.log.batches.last().unwrap().len() < 100);
    world.fail_over();
    assert_eq!(world.turn().starting_at(&StrBytes::new()).count(), 1);
    world.grant([verify(producer, &[1999])]);
}

#[test]
fn back_to_back_transactions_take_two_records_each() {
    let (mut world, mut producer) = (World::new(), at(7, 0));
    let mut records = || {
        let before = world.log.batches.len();
        world.grant([add(producer, &[0]), add(producer, &[1]), verify(producer, &[0, 1])]);
        producer = world.ask(end_v2(producer, true)).unwrap();
        world.log.batches.len() - before
    };
    assert_eq!([records(), records(), records()], [3, 2, 2]);
    assert_eq!(world.markers, [1, 2].map(|epoch| (at(7, epoch), true, vec![0, 1])));
}

#[test]
fn an_expected_partition_counts_as_added_only_after_a_failover() {
    let producer = at(7, 0);
    for (fails_over, marked) in [(false, vec![0]), (true, vec![0, 1])] {
        let mut world = World::new();
        world.grant([add(producer, &[0, 1]), end_v1(producer, true), add(producer, &[0])]);
        assert_eq!(world.ask(verify(producer, &[1])), Err(TransactionAbortable));
        if fails_over {
            world.fail_over();
        }
        world.grant([end_v1(producer, false)]);
        world.write_markers();
        assert_eq!(world.markers[1], (producer, false, marked));
    }
}

#[test]
fn a_new_coordinator_confirms_no_partition_until_it_has_replicated_a_write() {
    let producer = at(7, 0);
    for request in [verify(producer, &[1]), add(producer, &[1])] {
        let mut world = World::new();
        world.grant([add(producer, &[0, 1]), end_v1(producer, true), add(producer, &[0])]);
        world.fail_over();
        world.log.refuses = true;
        assert_eq!(world.ask(request.clone()), Err(CoordinatorNotAvailable));
        world.log.refuses = false;
        world.grant([request.clone()]);
        world.log.refuses = true;
        world.grant([request]);
    }
}

#[test]
fn a_new_coordinator_repeats_markers_until_the_log_says_complete() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.grant([add(producer, &[3]), end_v2(producer, true)]);
    let old = world.next_job().unwrap();
    world.fail_over();
    world.turn().on_markers_written(&old);
    assert!(!old.is_wanted() && world.phase() == Some(Phase::PrepareCommit));
    world.write_markers();
    world.fail_over();
    assert!(world.next_job().is_some_and(|job| job.raises_epoch));
    world.fail_over();
    world.write_markers();
    world.pass(1000);
    world.fail_over();
    assert!(world.next_job().is_none());
    assert_eq!(world.ask(end_v2(producer, true)), Ok(at(7, 1)));
    assert_eq!(world.markers, vec![(at(7, 1), true, vec![3]); 2]);
}

#[test]
fn the_older_protocol_repeats_only_the_same_outcome() {
    let (mut world, producer) = (World::new(), at(7, 0));
    assert_eq!(world.ask(end_v1(producer, false)), Err(InvalidTxnState));
    for commits in [true, false] {
        world.grant([add(producer, &[0]), end_v1(producer, commits), end_v1(producer, commits)]);
        assert_eq!(world.ask(end_v1(producer, !commits)), Err(InvalidTxnState));
        assert_eq!(world.ask(verify(producer, &[0])), Err(TransactionAbortable));
    }
    assert_eq!(world.ask(add(at(8, 0), &[0])), Err(InvalidProducerIdMapping));
    assert_eq!(world.ask(add(at(7, 1), &[0])), Err(ProducerFenced));
    assert_eq!(world.markers.len(), 2);
}

#[test]
fn in_the_newer_protocol_no_late_request_touches_the_next_transaction() {
    let (mut world, [first, second, third]) = (World::new(), [0, 1, 2].map(|epoch| at(7, epoch)));
    world.grant([add(first, &[0]), end_v2(first, true)]);
    assert_eq!(world.ask(end_v2(first, false)), Err(InvalidTxnState));
    assert_eq!(world.ask(end_v2(second, true)), Err(InvalidTxnState));
    world.grant([add(second, &[0])]);
    for late in [end_v2(first, true), add(first, &[1]), init(Some(first))] {
        assert_eq!(world.ask(late), Err(ProducerFenced));
    }
    assert_eq!(world.phase(), Some(Phase::Ongoing));
    assert_eq!(world.ask(end_v2(second, false)), Ok(third));
    assert_eq!(world.ask(end_v2(third, false)), Ok(at(7, 3)));
    assert_eq!(world.markers, [(second, true, vec![0]), (third, false, vec![0])]);
}

#[test]
fn a_new_producer_aborts_and_fences_the_old_one_for_good() {
    let (mut world, old) = (World::new(), at(7, 0));
    world.grant([add(old, &[0])]);
    assert_eq!(world.ask(init(None)), Ok(at(7, 2)));
    assert_eq!(world.markers, [(at(7, 1), false, vec![0])]);
    world.grant([add(at(7, 2), &[0])]);
    for request in [add(old, &[0]), end_v1(old, true), end_v2(old, false), init(Some(old))] {
        assert_eq!(world.ask(request), Err(ProducerFenced));
    }
    assert_eq!(world.phase(), Some(Phase::Ongoing));
}

#[test]
fn a_producer_that_raises_its_own_epoch_may_ask_again_after_a_failover() {
    for is_ongoing in [false, true] {
        let (mut world, producer) = (World::new(), at(7, 0));
        world.grant(is_ongoing.then(|| add(producer, &[0])));
        assert_eq!(world.ask(init(Some(producer))), Ok(at(7, 1)));
        world.fail_over();
        assert_eq!(world.ask(init(Some(producer))), Ok(at(7, 1)));
    }
}

#[test]
fn a_transaction_times_out_from_its_start_through_failovers_and_refused_writes() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.grant([add(producer, &[0])]);
    world.pass(30_000);
    world.grant([add(producer, &[1])]);
    world.fail_over();
    world.pass(29_999);
    assert_eq!(world.phase(), Some(Phase::Ongoing));
    world.log.refuses = true;
    world.pass(1);
    world.log.refuses = false;
    world.pass(250);
    assert_eq!(world.ask(end_v1(producer, true)), Err(ProducerFenced));
    assert_eq!(world.markers, [(at(7, 1), false, vec![0, 1])]);
    assert_eq!(world.ask(end_v2(producer, true)), Err(ProducerFenced));
    assert_eq!(world.ask(init(Some(producer))), Ok(at(7, 1)));
}

#[test]
fn the_last_epoch_ends_with_markers_of_the_old_id_and_gives_a_new_one() {
    for retry in [end_v2(at(7, i16::MAX - 1), true), init(Some(at(7, i16::MAX - 1)))] {
        let (mut world, last) = World::near_overflow();
        world.grant([add(last, &[0])]);
        assert_eq!(world.ask(retry.clone()), Ok(at(8, 0)));
        assert_eq!(world.markers[0].0, at(7, i16::MAX));
        world.fail_over();
        assert_eq!(world.ask(retry), Ok(at(8, 0)));
        assert_eq!(world.ask(add(last, &[0])), Err(InvalidProducerIdMapping));
    }
}

#[test]
fn a_timeout_or_a_new_producer_in_the_last_epoch_gives_a_new_id_too() {
    for times_out in [false, true] {
        let (mut world, last) = World::near_overflow();
        world.grant([add(last, &[0])]);
        if times_out {
            world.pass(TIMEOUT_MS as u64);
            assert_eq!(world.ask(add(at(7, i16::MAX), &[0])), Err(ProducerFenced));
        }
        let request = if times_out { end_v2(last, false) } else { init(None) };
        assert_eq!(world.ask(request), Ok(at(8, 0)));
        assert_eq!(world.markers, [(at(7, i16::MAX), false, vec![0])]);
        if times_out {
            assert_eq!(world.ask(end_v2(last, true)), Err(ProducerFenced));
        }
    }
}

#[test]
fn an_idle_id_expires_and_gives_its_memory_back() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.pass(EXPIRATION_MS - 1000);
    world.grant([add(producer, &[0]), end_v1(producer, true)]);
    world.write_markers();
    world.pass(EXPIRATION_MS - 1);
    assert_eq!(world.phase(), Some(Phase::CompleteCommit));
    world.pass(3_600_000);
    let bytes = [Activity::Active, Activity::Idle].map(|kind| world.machine.memory_bytes(kind));
    assert_eq!((bytes, world.machine.next_deadline()), ([0, 0], None));
    world.fail_over();
    assert_eq!(world.ask(add(producer, &[0])), Err(InvalidProducerIdMapping));
    assert_eq!([(); 2].map(|()| world.ask(init(Some(producer)))), [Ok(at(8, 0)); 2]);
}

#[test]
fn full_memory_refuses_growth_and_lets_transactions_end() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.grant([add(producer, &[0])]);
    world.log.full = Some(Activity::Active);
    assert_eq!(world.ask(add(producer, &[1])), Err(CoordinatorNotAvailable));
    world.grant([add(producer, &[0]), end_v1(producer, true)]);
    world.log.full = Some(Activity::Idle);
    let refused = world.turn().serve(&"other".into(), &init(None), Some(9)).err();
    assert_eq!((refused, world.ask(init(None))), (Some(CoordinatorNotAvailable), Ok(at(7, 1))));
}

#[test]
fn partitions_are_added_only_if_their_record_fits() {
    let (mut world, producer) = (World::new(), at(7, 0));
    assert_eq!(world.ask(add(producer, &Vec::from_iter(0..3000))), Err(UnknownServerError));
    assert_eq!(world.phase(), Some(Phase::Empty));
}

#[test]
fn an_id_whose_outcome_may_be_lost_is_neither_aborted_nor_told_that_it_failed() {
    let (mut world, producer) = (World::new(), at(7, 0));
    world.grant([add(producer, &[0]), end_v1(producer, true)]);
    world.fail_over_with(Some(2));
    world.pass(2 * TIMEOUT_MS as u64);
    assert!(world.machine.withholds_state() && world.next_job().is_none());
    assert_eq!(world.ask(end_v1(producer, true)), Err(CoordinatorLoadInProgress));
    assert_eq!(world.ask(init(None)), Err(CoordinatorLoadInProgress));
    world.log.is_only_replica = true;
    assert_eq!(world.ask(init(None)), Ok(at(8, 0)));
}

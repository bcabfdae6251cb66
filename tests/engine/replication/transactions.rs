//! What a leader admits of transactions, and what it shows of them. The test plays the coordinator.

use std::sync::Arc;

use corelane::ids::{NodeId, Offset};
use corelane::log::TICK;
use corelane::metadata::BrokerStatus;
use corelane::replication::{Acks, AppendOptions, Origin, PendingAcks, Verified};
use corelane::shard::{AppendResult, Appending, write_marker};
use corelane::wire::marker::Marker;
use corelane::wire::records::{BatchBuilder, Codec};
use futures_channel::oneshot::Receiver;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::error::ParseResponseErrorCode;

use super::cluster::{A, ALL, B, C, Cluster, LAG, NEVER, TIMEOUT};
use crate::sim::{Task, fetch_request, list_offsets_request};

const PRODUCER: i64 = 7;
const COORDINATOR: i32 = 3;

/// The last stable offset, and the first offset of each aborted transaction.
type Shown = (Offset, Vec<Offset>);

pub fn marker(producer_epoch: i16, commits: bool) -> Marker {
    Marker { producer_id: PRODUCER, producer_epoch, coordinator_epoch: COORDINATOR, commits }
}

fn verified(coordinator_epoch: i32) -> Verified {
    Verified { coordinator_epoch, starts_sequence: false }
}

impl Cluster {
    fn leader(&self) -> NodeId {
        self.partition().leader.unwrap()
    }

    pub fn set_followers(&mut self, status: BrokerStatus) {
        for id in [B, C] {
            Arc::make_mut(self.image.brokers.get_mut(&id).unwrap()).status = status;
        }
    }

    fn offer(&mut self, epoch: i16, sequence: i32) -> Appending {
        let (now, now_ms) = (self.clock.now(), self.clock.now_ms());
        let (origin, deadline) = (Origin::Client { zstd_allowed: true }, now + TIMEOUT);
        let options = AppendOptions { acks: Acks::All, origin, now, now_ms, deadline };
        let mut builder = BatchBuilder::new(Codec::None);
        builder.producer(PRODUCER, epoch, sequence).transactional().push(now_ms, None, None, &[]);
        let (batch, acks) = ((self.id(), builder.finish()), PendingAcks::default());
        self.node(self.leader()).appender.append(batch, &options, (&acks, 0), 0)
    }

    /// Gives a verdict if one is needed, and returns the batch's offset.
    fn confirm(&mut self, offered: Appending, coordinator: i32) -> Result<Offset, ResponseError> {
        let mut later: Receiver<AppendResult> = match offered {
            Appending::Done(result) => return result.map(|it| it.base).map_err(|it| it.error),
            Appending::Deferred(result) => result,
            Appending::Unverified { verdict, result } => {
                verdict.send(Ok(verified(coordinator))).map(|()| result).unwrap()
            }
        };
        self.settle();
        later.try_recv().unwrap().unwrap().map(|it| it.base).map_err(|it| it.error)
    }

    pub fn transact(&mut self, epoch: i16, sequence: i32) -> Result<Offset, ResponseError> {
        let offered = self.offer(epoch, sequence);
        let written = self.confirm(offered, COORDINATOR);
        self.settle();
        written
    }

    /// `None` while the marker is not replicated.
    pub fn mark(
        &mut self,
        marker: Marker,
        raises_epoch: bool,
    ) -> Option<Result<(), ResponseError>> {
        let (leader, deadline) = (self.leader(), self.clock.now() + TIMEOUT);
        let written = write_marker(&self.node(leader), self.id(), marker, raises_epoch, deadline);
        let written = self.machines[&leader].executor.spawn(written);
        self.settle();
        written.take()
    }

    fn fetch_committed(&mut self, from: Offset) -> Task<Shown> {
        let request = fetch_request(&[(self.id(), self.partition().leader_epoch, from)], NEVER);
        self.with_client(self.leader(), async move |mut client| {
            let response = client.call(&request.with_isolation_level(1), NEVER, |it| it).await;
            let answer = &response.unwrap().responses[0].partitions[0];
            let aborted = answer.aborted_transactions.iter().flatten().map(|it| it.first_offset);
            (answer.last_stable_offset, aborted.collect())
        })
    }

    fn latest(&mut self, isolation_level: i8) -> Result<Offset, ResponseError> {
        let request = list_offsets_request("t", 0, -1).with_isolation_level(isolation_level);
        let answer = self.with_client(self.leader(), async move |mut client| {
            client
                .call(&request, NEVER, |it| it)
                .await
                .unwrap()
                .topics
                .remove(0)
                .partitions
                .remove(0)
        });
        let answer = answer.take().unwrap();
        answer.error_code.err().map_or(Ok(answer.offset), Err)
    }
}

#[test]
fn only_its_own_producer_waits_behind_a_batch_that_is_being_verified() {
    let mut cluster = Cluster::new(2);
    let (first, Appending::Unverified { verdict, mut result }) =
        (cluster.offer(0, 0), cluster.offer(0, 1))
    else {
        panic!("the second batch needs no verdict");
    };
    verdict.send(Ok(verified(COORDINATOR))).unwrap();
    assert_eq!(cluster.produce(A, Acks::All, "other").take(), Some(Ok(0)));
    assert_eq!(cluster.confirm(first, COORDINATOR), Ok(1));
    assert_eq!(result.try_recv().unwrap().unwrap().unwrap().base, 2);
    assert!(matches!(cluster.offer(0, 2), Appending::Done(Ok(_))));
}

#[test]
fn no_batch_overtakes_one_that_got_no_verdict() {
    let mut cluster = Cluster::new(2);
    drop(cluster.offer(0, 0));
    assert_eq!(cluster.transact(0, 1), Err(NotLeaderOrFollower));
    assert_eq!([cluster.transact(0, 0), cluster.transact(0, 1)], [Ok(0), Ok(1)]);
}

#[test]
fn in_the_newer_protocol_no_batch_overtakes_its_transactions_first() {
    let mut cluster = Cluster::new(2);
    let Appending::Unverified { verdict, result } = cluster.offer(0, 1) else { panic!() };
    verdict.send(Ok(Verified { starts_sequence: true, ..verified(COORDINATOR) })).unwrap();
    let refused = cluster.confirm(Appending::Deferred(result), COORDINATOR);
    assert!(matches!(refused, Err(NotLeaderOrFollower | OutOfOrderSequenceNumber)));
    assert_eq!([cluster.transact(0, 0), cluster.transact(0, 1)], [Ok(0), Ok(1)]);
}

#[test]
fn batches_that_wait_for_a_coordinator_leave_memory_for_other_producers() {
    let mut cluster = Cluster::configured(1, 2, |config| config.shard_memory_bytes = 1 << 20);
    let mut offers: Vec<_> = (0..5000).map(|sequence| cluster.offer(0, sequence)).collect();
    let refused = offers.pop().unwrap();
    assert_eq!(cluster.confirm(refused, COORDINATOR), Err(NotEnoughReplicas));
    assert_eq!(cluster.produce(A, Acks::All, "other").take(), Some(Ok(0)));
    drop(offers);
    cluster.settle();
    assert_eq!(cluster.transact(0, 0), Ok(1));
}

#[test]
fn at_twice_the_limit_on_producers_only_a_known_one_gets_a_marker() {
    let mut cluster = Cluster::configured(1, 2, |config| config.shard_memory_bytes = 64 << 10);
    cluster.transact(0, 0).unwrap();
    let of = |producer_id| Marker { producer_id, ..marker(0, false) };
    for ids in [100..164, 164..228] {
        ids.for_each(|id| assert_eq!(cluster.mark(of(id), false), Some(Ok(()))));
        cluster.pass(LAG / 2);
    }
    assert_eq!(cluster.mark(of(300), false), Some(Err(NotEnoughReplicas)));
    assert_eq!(cluster.mark(of(PRODUCER), false), Some(Ok(())));
}

#[test]
fn a_verdict_is_void_after_a_marker_an_election_or_a_later_coordinator() {
    let mut cluster = Cluster::new(2);
    let late = cluster.offer(0, 0);
    assert_eq!(cluster.mark(marker(0, false), false), Some(Ok(())));
    assert_eq!(cluster.confirm(late, COORDINATOR), Err(InvalidTxnState));
    let late = cluster.offer(0, 0);
    assert_eq!(cluster.confirm(late, COORDINATOR - 1), Err(NotEnoughReplicas));
    let late = cluster.offer(0, 0);
    cluster.elect(A, &ALL);
    assert_eq!(cluster.confirm(late, COORDINATOR), Err(NotLeaderOrFollower));
    let late = cluster.offer(0, 0);
    cluster.mark(marker(1, false), true);
    assert_eq!(cluster.confirm(late, COORDINATOR), Err(InvalidProducerEpoch));
    assert_eq!(cluster.latest(1), Ok(2));
}

#[test]
fn a_marker_that_raises_the_epoch_ends_only_the_transaction_before_it() {
    let mut cluster = Cluster::new(2);
    cluster.transact(0, 0).unwrap();
    assert_eq!(cluster.transact(1, 0), Err(InvalidTxnState));
    let next = cluster.offer(1, 0);
    assert_eq!([(); 2].map(|()| cluster.mark(marker(1, true), true)), [Some(Ok(())); 2]);
    assert_eq!(cluster.confirm(next, COORDINATOR), Ok(3));
    assert_eq!(cluster.mark(marker(1, true), true), Some(Err(InvalidProducerEpoch)));
    assert_eq!(cluster.mark(marker(0, true), false), Some(Err(InvalidProducerEpoch)));
    let deposed = Marker { coordinator_epoch: COORDINATOR - 1, ..marker(2, true) };
    assert_eq!(cluster.mark(deposed, true), Some(Err(TransactionCoordinatorFenced)));
    assert_eq!([cluster.latest(0), cluster.latest(1)], [Ok(4), Ok(3)]);
}

#[test]
fn a_fetch_waits_for_a_replicated_marker_and_lists_only_what_it_overlaps() {
    let mut cluster = Cluster::new(2);
    cluster.transact(0, 0).unwrap();
    let waiting = cluster.fetch_committed(0);
    cluster.isolate(&[C]);
    assert_eq!((cluster.mark(marker(0, false), false), waiting.is_done()), (None, false));
    cluster.heal();
    assert_eq!(waiting.take(), Some((2, vec![0])));
    cluster.transact(0, 1).unwrap();
    cluster.mark(marker(0, true), false);
    cluster.elect(B, &ALL);
    assert_eq!(
        [1, 2].map(|from| cluster.fetch_committed(from).take()),
        [Some((4, vec![0])), Some((4, vec![]))]
    );
}

#[test]
fn a_leader_whose_marker_was_cut_takes_the_outcome_of_its_successor() {
    for is_unclean in [false, true] {
        let mut cluster = Cluster::new(1);
        cluster.transact(0, 0).unwrap();
        cluster.isolate(&[A]);
        if is_unclean {
            // The leader would otherwise propose them again, and wait for them.
            cluster.set_followers(BrokerStatus::Fenced);
            cluster.set_isr(&[A]);
        }
        assert_eq!(cluster.mark(marker(0, true), false), is_unclean.then_some(Ok(())));
        if is_unclean {
            cluster.set_followers(BrokerStatus::Active);
            cluster.elect_uncleanly(B)
        } else {
            cluster.elect(B, &[B, C])
        }
        cluster.mark(marker(1, false), true);
        cluster.heal();
        cluster.elect(A, &ALL);
        let waiting = cluster.fetch_committed(0);
        if is_unclean {
            assert_eq!((cluster.latest(1), waiting.is_done()), (Err(OffsetNotAvailable), false));
        }
        cluster.pass(if is_unclean { LAG / 2 } else { TICK });
        assert_eq!((waiting.take(), cluster.latest(1)), (Some((2, vec![0])), Ok(2)));
    }
}

//! Replicas whose disks are damaged or full.

use std::time::Duration;

use corelane::ids::NodeId;
use corelane::log::TICK;
use corelane::replication::Acks;
use kafka_protocol::ResponseError;

use super::cluster::{A, ALL, B, C, Cluster, LAG};
use crate::sim::for_each_seed;
use crate::storage::SEGMENT;

const VALUES: [&str; 4] = ["first", "second", "third", "fourth"];
/// Long enough for a checkpoint, and for the records to leave memory after it.
const COOLING: Duration = Duration::from_secs(33);

pub fn with_cold_records(seed: u64) -> Cluster {
    let mut cluster = Cluster::seeded(seed, 1);
    VALUES.iter().for_each(|value| drop(cluster.produce(A, Acks::All, value)));
    cluster.pass(COOLING);
    cluster
}

pub fn flip(cluster: &Cluster, node: NodeId, value: &str) {
    cluster.machines[&node].disk.tamper(SEGMENT, |segment| {
        let at = segment.windows(value.len()).position(|bytes| bytes == value.as_bytes());
        segment[at.unwrap()] ^= 1;
    });
}

pub fn discover(cluster: &mut Cluster, node: NodeId) {
    assert!(cluster.machines.get_mut(&node).unwrap().read_all(&cluster.identity).is_err());
    cluster.pass(TICK);
}

#[test]
fn a_damaged_leader_withdraws_and_is_repaired_for_good() {
    for_each_seed(10, |seed| {
        let mut cluster = with_cold_records(seed);
        flip(&cluster, A, "second");
        flip(&cluster, A, "fourth");
        discover(&mut cluster, A);
        assert!(cluster.proposal(A).unwrap().is_withdrawal());
        cluster.elect(B, &[B, C]);
        cluster.produce(B, Acks::All, "next");
        cluster.pass(LAG);
        assert_eq!(cluster.proposed_isr(B).unwrap(), ALL);
        cluster.lose_power(A);
        cluster.start(A);
        assert!(!cluster.log(A).is_damaged());
        assert_eq!(cluster.contents(A), cluster.contents(B));
    });
}

#[test]
fn two_replicas_that_are_damaged_in_different_places_repair_each_other() {
    let mut cluster = with_cold_records(1);
    cluster.lose_power(C);
    flip(&cluster, A, "first");
    flip(&cluster, B, "third");
    cluster.elect(B, &[B]);
    discover(&mut cluster, B);
    assert_eq!(cluster.proposal(B).filter(|proposal| proposal.is_withdrawal()), None);
    discover(&mut cluster, A);
    cluster.pass(LAG);
    assert_eq!(cluster.values(A), VALUES);

    cluster.set_isr(&[A, B]);
    cluster.pass(TICK);
    assert!(cluster.proposal(B).unwrap().is_withdrawal());
    cluster.elect(A, &[A]);
    cluster.pass(LAG);
    assert_eq!(cluster.values(B), VALUES);
}

#[test]
fn a_replica_that_nobody_can_repair_keeps_its_files_and_stays_out() {
    let mut cluster = with_cold_records(1);
    cluster.lose_power(C);
    flip(&cluster, A, "second");
    flip(&cluster, B, "second");
    discover(&mut cluster, B);
    let before = cluster.machines[&B].disk.contents(SEGMENT);
    cluster.set_isr(&[A]);
    cluster.pass(3 * LAG);
    assert_eq!(cluster.proposal(A), None);
    assert!(cluster.machines[&B].disk.contents(SEGMENT) == before);

    delete_before(&mut cluster, 2);
    cluster.pass(2 * LAG);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
    assert_eq!(cluster.values(B), ["third", "fourth"]);
}

fn delete_before(cluster: &mut Cluster, offset: i64) {
    let (leader, now) = (cluster.node(A), cluster.clock.now());
    let (mut replicas, mut store) = (leader.replicas(), leader.storage.store());
    replicas.delete_records(&mut store, (cluster.id(), Some(offset)), (now, now + LAG)).unwrap();
}

#[test]
fn a_missing_segment_is_fetched_in_many_patches() {
    let mut cluster = Cluster::new(1);
    for number in 0..12 {
        cluster.produce(A, Acks::All, &format!("{number}{}", ".".repeat(300_000)));
    }
    cluster.pass(COOLING);
    cluster.lose_power(B);
    cluster.machines[&B].disk.unlink(SEGMENT);
    cluster.start(B);
    cluster.set_isr(&[A, C]);
    cluster.pass(LAG);
    assert!(cluster.contents(B) == cluster.contents(A));
}

#[test]
fn a_divergent_tail_is_cut_although_it_is_damaged() {
    let mut cluster = with_cold_records(1);
    cluster.isolate(&[A]);
    cluster.produce(A, Acks::Leader, "lost");
    cluster.pass(COOLING);
    cluster.machines[&A].disk.tamper(SEGMENT, |segment| segment[200..].fill(0));
    cluster.elect(B, &[B, C]);
    cluster.produce(B, Acks::All, "instead");
    cluster.heal();
    cluster.pass(2 * LAG);
    assert_eq!(cluster.contents(A), cluster.contents(B));
}

#[test]
fn a_full_leader_refuses_and_a_full_follower_still_learns_the_start() {
    let mut cluster = with_cold_records(1);
    cluster.node(A).storage.reserve(u64::MAX / 2);
    cluster.machines[&A].disk.limit_bytes(1 << 30);
    cluster.pass(TICK);
    let refused = cluster.produce(A, Acks::All, "refused").take();
    assert_eq!(refused, Some(Err(ResponseError::KafkaStorageError)));
    cluster.node(A).storage.reserve(0);

    cluster.machines[&B].disk.limit_bytes(1 << 30);
    cluster.node(B).storage.reserve(1 << 30);
    assert_eq!(cluster.produce(A, Acks::Leader, "fifth").take(), Some(Ok(4)));
    delete_before(&mut cluster, 3);
    cluster.pass(LAG);
    let start = cluster.log(B).start();
    assert_eq!((start, cluster.log(B).end()), (3, 4));
    cluster.node(B).storage.reserve(0);
    cluster.pass(LAG);
    assert_eq!(cluster.values(B), ["fourth", "fifth"]);
}

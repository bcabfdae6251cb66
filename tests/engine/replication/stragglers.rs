//! Followers that hold records back.

use std::sync::Arc;
use std::time::Duration;

use corelane::ids::{Lane, PartitionId};
use corelane::log::TICK;
use corelane::metadata::{BrokerStatus, Partition};
use corelane::replication::Acks;

use super::cluster::{A, ALL, B, C, Cluster};

const ALLOWED: Duration = Duration::from_millis(500);

fn cluster(min_isr: u16) -> Cluster {
    Cluster::with_times(1, min_isr, Duration::from_secs(3600), ALLOWED)
}

fn lose_b(cluster: &mut Cluster) {
    cluster.lose_power(B);
    Arc::make_mut(cluster.image.brokers.get_mut(&B).unwrap()).status = BrokerStatus::Fenced;
    cluster.change(|partition| partition.isr.retain(|&node| node != B));
}

/// `C` holds a record back until it is out of the ISR, and then catches up.
fn straggle(cluster: &mut Cluster) {
    cluster.isolate(&[C]);
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.pass(ALLOWED);
    assert_eq!(cluster.proposal(A), None);
    cluster.pass(TICK);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
    assert!(!answer.is_done(), "it counts until the controller has removed it");
    cluster.set_isr(&[A, B]);
    assert!(answer.take().unwrap().is_ok());
    cluster.heal();
}

/// Keeps the partition busy until `C` is proposed again, and admits it.
fn probation(cluster: &mut Cluster) -> Duration {
    let start = cluster.clock.now();
    while cluster.proposal(A).is_none() {
        cluster.pass(TICK);
        cluster.produce(A, Acks::All, "y");
    }
    cluster.set_isr(&ALL);
    cluster.clock.now() - start
}

fn held_ms(cluster: &Cluster) -> [u64; 3] {
    let lags = futures_lite::future::block_on(cluster.node(A).report()).lags;
    [1, 2, 3].map(|id| lags.get(&id).map_or(0, |lag| lag.held_us / 1000))
}

#[test]
fn a_stall_right_after_a_timed_write_counts() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "quick");
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::All, "held");
    cluster.pass(Duration::from_millis(300));
    assert_eq!(held_ms(&cluster), [0, 0, 300]);
    cluster.heal();
    cluster.pass(TICK);
    assert_eq!(held_ms(&cluster), [0, 0, 300]);
}

#[test]
fn a_wait_is_laid_to_the_last_replica_alone() {
    let mut cluster = Cluster::new(2);
    let step = Duration::from_millis(100);
    cluster.isolate(&[B, C]);
    cluster.produce(A, Acks::All, "timed");
    cluster.pass(step);
    cluster.isolate(&[C]);
    cluster.settle();
    cluster.pass(3 * step);
    assert_eq!(held_ms(&cluster), [0, 0, 300]);
    cluster.heal();
    cluster.pass(step);
    assert_eq!(held_ms(&cluster), [0, 0, 300]);
    cluster.pass(100 * step);
    assert_eq!(held_ms(&cluster), [0; 3]);
}

#[test]
fn a_straggler_leaves_and_its_probation_doubles_until_it_is_forgiven() {
    let mut cluster = cluster(2);
    for seconds in [1, 2, 4] {
        straggle(&mut cluster);
        assert_eq!(probation(&mut cluster), Duration::from_secs(seconds));
    }
    cluster.clock.advance(Duration::from_secs(600));
    straggle(&mut cluster);
    assert_eq!(probation(&mut cluster), Duration::from_secs(1));
}

#[test]
fn a_removed_straggler_holds_nothing_back_even_when_it_has_caught_up() {
    let mut cluster = cluster(2);
    straggle(&mut cluster);
    assert_eq!(cluster.log(C).stored(), 1);
    cluster.isolate(&[C]);
    assert_eq!(cluster.produce(A, Acks::All, "y").take(), Some(Ok(1)));
}

#[test]
fn probation_ends_when_the_isr_needs_the_follower() {
    let mut cluster = cluster(2);
    straggle(&mut cluster);
    lose_b(&mut cluster);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, C]);
}

#[test]
fn no_straggler_leaves_fewer_than_two_replicas_or_the_minimum() {
    for min_isr in [1, 3] {
        let mut cluster = cluster(min_isr);
        cluster.isolate(&[C]);
        if min_isr == 1 {
            lose_b(&mut cluster);
        }
        let answer = cluster.produce(A, Acks::All, "x");
        cluster.pass(ALLOWED * 4);
        assert_eq!((cluster.proposal(A), answer.is_done()), (None, false));
    }
}

#[test]
fn a_stall_that_the_replicas_share_blames_nobody() {
    for order in [[A, B, C], [B, C, A], [B, A, C]] {
        let mut cluster = cluster(1);
        ALL.iter().for_each(|id| cluster.machines[id].disk.hold("journal"));
        let answer = cluster.produce(A, Acks::All, "x");
        for id in order {
            cluster.pass(if id == order[2] { ALLOWED - TICK } else { ALLOWED * 2 });
            cluster.machines[&id].disk.release("journal");
            cluster.settle();
        }
        assert_eq!((cluster.proposal(A), answer.take()), (None, Some(Ok(0))));
    }
}

#[test]
fn a_leaders_own_pause_blames_nobody() {
    let mut cluster = cluster(2);
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::All, "x");
    cluster.pass(TICK);
    cluster.clock.advance(ALLOWED * 20);
    cluster.pass(TICK * 2);
    assert_eq!(cluster.proposal(A), None);
}

#[test]
fn each_record_has_its_own_time() {
    let mut cluster = cluster(2);
    cluster.machines[&C].disk.hold("journal");
    cluster.produce(A, Acks::Leader, "stored just in time");
    cluster.pass(TICK * 2);
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::Leader, "held back");
    cluster.pass(ALLOWED - TICK * 2);
    cluster.machines[&C].disk.release("journal");
    cluster.settle();
    cluster.machines[&C].disk.hold("journal");
    cluster.heal();
    cluster.pass(TICK * 2);
    assert_eq!((cluster.log(A).high_watermark(), cluster.proposal(A)), (1, None));
    cluster.pass(TICK);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
}

#[test]
fn a_straggler_leaves_idle_partitions_too_and_stays_out_while_it_is_silent() {
    let mut cluster = cluster(2);
    let [busy, idle, elsewhere] = [0, 1, 2].map(|index| PartitionId { index, ..cluster.id() });
    let topic = Arc::make_mut(cluster.image.topics.get_mut(&busy.topic).unwrap());
    topic.partitions.push(topic.partitions[0].clone());
    topic.partitions.push(Partition { lane: Lane(1), ..topic.partitions[0].clone() });
    cluster.publish();
    let proposed = |cluster: &Cluster| {
        Vec::from_iter(cluster.proposals(A).iter().map(|it| (it.partition, it.isr.len())))
    };
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::All, "x");
    cluster.pass(ALLOWED + TICK);
    let mut requests = [proposed(&cluster), proposed(&cluster)];
    requests.sort();
    assert_eq!(requests, [vec![(busy, 2), (idle, 2)], vec![(elsewhere, 2)]]);

    let partition = cluster.image.partition_mut(idle).unwrap();
    (partition.isr, partition.epoch.0) = (vec![A, B], 1);
    cluster.set_isr(&[A, B]);
    cluster.pass(ALLOWED * 10);
    assert_eq!(proposed(&cluster), []);
    cluster.heal();
    cluster.pass(ALLOWED * 2);
    assert!([(); 3].map(|()| proposed(&cluster)).concat().contains(&(idle, 3)));
}

//! Subscriptions and fetches.

use corelane::ids::NodeId;
use corelane::log::TICK;
use corelane::replication::Acks;
use corelane::replication::message::{FromFollower, Hello, Subscribe};

use super::cluster::{A, ALL, B, C, Cluster, FETCH_WAIT, RECONNECT_PAUSE, REPLY_BYTES_MAX};
use crate::sim::EVERYTHING;

const PACED: u32 = 1;
const UNPACED: u32 = 100;

#[test]
fn a_reply_holds_the_very_buffers_of_the_tail() {
    let mut cluster = Cluster::new(2);
    cluster.take_replies();
    cluster.produce(A, Acks::All, &"x".repeat(10_000));
    let key = cluster.key(A);
    let tail = cluster.node(A).storage.store().read_hot(key, 0, EVERYTHING).unwrap();
    let mut sent = Vec::new();
    for reply in cluster.take_replies() {
        assert_eq!(reply.buffers.len(), 2);
        sent.push((reply.follower, reply.buffers[1].clone()));
    }
    assert_eq!(sent, [B, C].map(|follower| (follower, tail.parts[0].as_ptr_range())));
}

#[test]
fn a_fetch_waits_for_records_a_tick_for_a_high_watermark_or_else_its_max_wait() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "x");
    assert_eq!((cluster.take_replies().len(), cluster.log(B).high_watermark()), (2, 0));
    cluster.pass(TICK);
    assert_eq!((cluster.take_replies().len(), cluster.log(B).high_watermark()), (2, 1));
    cluster.pass(FETCH_WAIT - TICK);
    assert_eq!(cluster.take_replies().len(), 0);
    cluster.pass(TICK);
    assert_eq!(cluster.take_replies().len(), 2);
}

#[test]
fn an_idle_partition_is_in_no_reply() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "x");
    cluster.pass(FETCH_WAIT);
    cluster.take_replies();
    cluster.pass(FETCH_WAIT);
    let sizes: Vec<_> = cluster.take_replies().iter().map(|reply| reply.part_count).collect();
    assert_eq!(sizes, [0, 0]);
}

#[test]
fn a_subscription_waits_for_the_leaders_image() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::Leader, "x");
    cluster.deaf = vec![B];
    cluster.elect(B, &ALL);
    cluster.isolate(&[]);
    cluster.settle();
    assert_eq!(cluster.log(C).end(), 0);
    cluster.heal();
    assert_eq!((cluster.log(C).end(), cluster.log(B).high_watermark()), (1, 1));
}

#[test]
fn a_follower_catches_up_from_disk() {
    let mut cluster = Cluster::new(2);
    cluster.lose_power(C);
    cluster.set_isr(&[A, B]);
    cluster.pass(FETCH_WAIT);
    for _ in 0..70 {
        cluster.produce(A, Acks::Leader, &"x".repeat(100_000));
    }
    cluster.start(C);
    cluster.publish();
    assert!(cluster.machines[&A].disk.take_read_bytes() > 4 * REPLY_BYTES_MAX);
    assert!(cluster.contents(C) == cluster.contents(A));
}

/// `C` returns to 70 records, all but the last of them large, that it has missed, and can store none of them. A
/// producer is active, for whose sake reads from disk get only `percent` of the time.
fn with_slow_returner(isr: &[NodeId], percent: u32) -> Cluster {
    let mut cluster = Cluster::configured(1, 2, |config| config.shard_background_percent = percent);
    cluster.lose_power(C);
    cluster.set_isr(isr);
    cluster.pass(FETCH_WAIT);
    for _ in 0..69 {
        cluster.produce(A, Acks::Leader, &"x".repeat(100_000));
    }
    cluster.pass(6 * FETCH_WAIT);
    cluster.produce(A, Acks::Leader, "live");
    cluster.pass(2 * TICK);
    cluster.start(C);
    cluster.machines[&C].disk.hold("journal");
    cluster.publish();
    cluster
}

#[test]
fn a_follower_that_catches_up_is_sent_little_more_than_it_has_stored() {
    let mut cluster = with_slow_returner(&[A, B], UNPACED);
    assert!((20..=30).contains(&cluster.log(C).end()), "it has {}", cluster.log(C).end());
    cluster.machines[&C].disk.release("journal");
    cluster.settle();
    assert_eq!(cluster.log(C).stored(), 70);
}

#[test]
fn a_paced_follower_gets_a_step_once_it_has_stored_the_last() {
    let mut cluster = with_slow_returner(&[A, B], PACED);
    cluster.pass(TICK);
    assert_eq!(cluster.log(C).end(), 2);
    cluster.machines[&C].disk.release("journal");
    cluster.settle();
    assert_eq!(cluster.log(C).end(), 2, "the leader rests after each step");
    cluster.pass(10 * FETCH_WAIT);
    assert_eq!(cluster.log(C).stored(), 70);
}

#[test]
fn reads_for_a_member_are_not_held_back() {
    assert_eq!(with_slow_returner(&[A, B, C], PACED).log(C).end(), 70);
}

#[test]
fn a_second_copy_is_not_paced() {
    let sent = |percent| with_slow_returner(&[A], percent).log(C).end();
    assert_eq!(sent(PACED), sent(UNPACED));
    assert!(sent(PACED) >= 20);

    let mut cluster = with_slow_returner(&[A, B], PACED);
    cluster.lose_power(B);
    cluster.set_isr(&[A]);
    cluster.pass(TICK);
    assert!(cluster.log(C).end() >= 20, "a read that was already waiting goes ahead");
}

#[test]
fn only_records_that_are_not_yet_committed_count_as_awaited() {
    let mut cluster = Cluster::new(2);
    cluster.lose_power(C);
    cluster.produce(A, Acks::Leader, &"x".repeat(10_000));
    cluster.set_isr(&[A, B]);
    cluster.pass(FETCH_WAIT);
    assert_eq!(cluster.log(A).high_watermark(), 1);
    cluster.start(C);
    cluster.publish();
    let awaited = |id| cluster.node(id).replicas().awaited_bytes();
    assert_eq!((cluster.log(C).end(), awaited(C)), (1, 0));
    assert_eq!(awaited(B), cluster.log(A).size_bytes());
}

#[test]
fn a_late_subscription_on_an_abandoned_connection_is_ignored() {
    let mut cluster = Cluster::new(2);
    cluster.elect(A, &ALL);
    let (node, now) = (cluster.node(A), cluster.clock.now());
    let (broker_epoch, leader_epoch) =
        (cluster.image.brokers[&B].epoch, cluster.partition().leader_epoch);
    let hello = Hello {
        cluster: cluster.image.cluster_id,
        follower: B,
        broker_epoch,
        incarnation: 0,
        leader: A,
        shard: 0,
    };
    let session = node.replicas().open_session(&hello, now).unwrap();
    let late =
        Subscribe { id: 0, partition: cluster.id(), leader_epoch, from: 0, last_epoch: None };
    let message = FromFollower { subscribe: vec![late], ..Default::default() };
    node.replicas().on_follower_message(&mut node.storage.store(), session, message, now);
    assert_eq!(cluster.produce(A, Acks::All, "x").take(), Some(Ok(0)));
}

#[test]
fn a_follower_that_registers_again_calls_again_without_a_timeout() {
    let mut cluster = Cluster::new(2);
    std::sync::Arc::make_mut(cluster.image.brokers.get_mut(&C).unwrap()).epoch.0 += 100;
    cluster.image.version += 100;
    cluster.set_isr(&[A, B]);
    cluster.pass(RECONNECT_PAUSE);
    assert_eq!(cluster.proposed_isr(A).unwrap(), ALL);
}

#[test]
fn a_follower_that_another_connection_has_displaced_gets_back_in() {
    let mut cluster = Cluster::new(2);
    let (node, now) = (cluster.node(A), cluster.clock.now());
    let (id, broker_epoch) = (cluster.image.cluster_id, cluster.image.brokers[&B].epoch);
    let hello =
        Hello { cluster: id, follower: B, broker_epoch, incarnation: 0, leader: A, shard: 0 };
    let session = node.replicas().open_session(&hello, now).unwrap();
    let leader_epoch = cluster.partition().leader_epoch;
    let usurper =
        Subscribe { id: 1000, partition: cluster.id(), leader_epoch, from: 0, last_epoch: None };
    let message = FromFollower { subscribe: vec![usurper], ..Default::default() };
    node.replicas().on_follower_message(&mut node.storage.store(), session, message, now);
    cluster.pass(2 * RECONNECT_PAUSE);
    node.replicas().close_session(session);
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.pass(2 * RECONNECT_PAUSE);
    assert_eq!(answer.take(), Some(Ok(0)));
}

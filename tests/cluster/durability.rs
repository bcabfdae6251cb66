//! An acknowledged record is on the disk.

use std::time::Duration;

use corelane::config::allowed_cores;

use crate::support::{
    ALL, Cluster, Connection, Layout, PATIENCE, batch_of, padded, values_in, wait_until,
};

#[test]
fn every_acknowledged_record_outlives_killing_all_nodes_and_changing_their_cores() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic("orders", 6, 3, &[]);
    let mut written = vec![Vec::new(); 6];
    let cores = allowed_cores();
    let (first, last) = (cores[0], cores[cores.len() - 1]);
    let both = if first == last { first.to_string() } else { format!("{first},{last}") };
    let one = last.to_string();
    for (round, cores) in
        [[&both, &both, &both], [&one, &one, &both], [&both, &one, &one]].iter().enumerate()
    {
        let producer = cluster.producer(&["enable.idempotence=true"]);
        for (partition, written) in (0..).zip(&mut written) {
            let values = padded(&format!("round-{round}"), 0..100, 300);
            written.extend(producer.write("orders", partition, &values));
        }
        cluster.kill_all();
        for (node, cores) in (1..).zip(cores) {
            cluster.set(node, &format!("shard.cores={cores}"));
        }
        cluster.start_all();
        cluster.wait_until_whole("orders");
        for (partition, written) in (0..).zip(&written) {
            assert_eq!(&cluster.records("orders", partition), written);
        }
    }
}

/// A topic on every broker, led by broker 1, that already holds one record.
fn gated(layout: Layout, configs: &[&str]) -> (Cluster, Connection) {
    let cluster = layout.gated().with("replica.lag.time.max.ms=600000").start();
    cluster.create_topic_on("orders", &cluster.brokers(), configs);
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.produce("orders", 0, ALL, &["first"]), Ok(0));
    (cluster, leader)
}

/// Holds `node`'s syncs back, and expects a write to wait for them, unseen by consumers.
fn assert_write_waits_for_sync(cluster: &Cluster, node: i32, acks: i16) {
    let (mut writer, mut reader) = (cluster.connect(1), cluster.connect(1));
    let offset = reader.log_end("orders");
    cluster.hold_syncs(node);
    let waiting = writer.send_produce("orders", 0, acks, batch_of(&["held"]));
    wait_until("the leader has the record", || reader.log_end("orders") > offset);
    cluster.wait_for_held_sync(node);
    // A wrong acknowledgement has the length of this fetch to show itself.
    let seen = reader.fetch("orders", 0, offset, Duration::from_millis(500)).unwrap();
    assert_eq!((seen.high_watermark, values_in(&seen)), (offset, vec![]));
    assert!(!writer.has_reply(), "acks={acks} was acknowledged before node {node} had synced");

    cluster.release_syncs(node);
    assert_eq!(writer.produced(waiting), Ok(offset));
    let seen = reader.fetch("orders", 0, offset, PATIENCE).unwrap();
    assert_eq!(values_in(&seen), ["held"]);
}

#[test]
fn a_sole_replica_acknowledges_nothing_until_its_sync_completes() {
    let (cluster, _) = gated(Layout::combined(1), &[]);
    assert_write_waits_for_sync(&cluster, 1, 1);
    assert_write_waits_for_sync(&cluster, 1, ALL);
}

#[test]
fn followers_copies_do_not_stand_in_for_the_leaders_sync() {
    let (cluster, _) = gated(Layout::combined(3), &[]);
    assert_write_waits_for_sync(&cluster, 1, 1);
    assert_write_waits_for_sync(&cluster, 1, ALL);
}

#[test]
fn a_followers_sync_holds_back_acks_all_and_not_acks_1() {
    let (cluster, mut leader) = gated(Layout::combined(3), &[]);
    assert_write_waits_for_sync(&cluster, 3, ALL);

    cluster.hold_syncs(3);
    assert_eq!(leader.produce("orders", 0, 1, &["leader only"]), Ok(2));
    cluster.wait_for_held_sync(3);
    assert_eq!(leader.high_watermark("orders", 0), 2);
    cluster.release_syncs(3);
    wait_until("the record is committed", || leader.high_watermark("orders", 0) == 3);
}

#[test]
fn with_a_larger_flush_messages_a_write_is_acknowledged_unsynced_and_outlives_a_kill() {
    let (mut cluster, mut leader) = gated(Layout::combined(1), &["flush.messages=1000"]);
    cluster.hold_syncs(1);
    assert_eq!(leader.produce("orders", 0, ALL, &["unsynced"]), Ok(1));
    cluster.kill(1);
    cluster.release_syncs(1);
    cluster.start(1);
    assert_eq!(cluster.values("orders", 0), ["first", "unsynced"]);
}

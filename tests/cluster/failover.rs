//! What survives the death of nodes.

use std::time::Duration;

use crate::support::{ALL, Cluster, Flow, Layout, Record, batch_of, numbered, wait_until};

const IDEMPOTENT: &[&str] = &["enable.idempotence=true"];

#[test]
fn a_leader_killed_under_load_loses_and_repeats_nothing() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let producer = cluster.producer(&["enable.idempotence=true", "batch.num.messages=10"]);
    let values = numbered("order", 0..6000);
    let (early, late) = values.split_at(5000);
    early.iter().for_each(|value| producer.send("orders", Some(0), None, value));
    wait_until("some records are acknowledged", || producer.delivered() > 100);
    cluster.kill(1);
    late.iter().for_each(|value| producer.send("orders", Some(0), None, value));
    assert!(producer.flush().iter().all(Result::is_ok));
    assert_eq!(cluster.values("orders", 0), values);

    cluster.start(1);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
    cluster.assert_same_segments("orders", &[1, 2, 3]);
}

#[test]
fn the_old_leader_cuts_its_divergent_tail() {
    let layout = Layout::separate(3, 1).proxied();
    let mut cluster = layout.with("replica.lag.time.max.ms=600000").start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.produce("orders", 0, ALL, &["kept"]), Ok(0));
    cluster.set_flow(2, 1, Flow::Stall);
    cluster.set_flow(3, 1, Flow::Stall);
    assert_eq!(leader.produce("orders", 0, 1, &["lost", "lost too"]), Ok(1));
    cluster.kill(1);

    // The new log grows longer than the old, so only epochs can show where they part.
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.produce("orders", 0, ALL, &["a", "b"]), Ok(1));
    assert_eq!(leader.produce("orders", 0, ALL, &["c"]), Ok(3));
    cluster.start(1);
    cluster.wait_for_isr("orders", &[1, 2, 3]);

    // The cut must outlast a crash, although the journal still holds the lost records.
    cluster.kill(1);
    cluster.wait_for_isr("orders", &[2, 3]);
    cluster.set_flow(2, 1, Flow::Pass);
    cluster.set_flow(3, 1, Flow::Pass);
    cluster.start(1);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
    cluster.stop(2);
    assert_eq!(cluster.leader("orders", 0), 1);
    assert_eq!(cluster.values("orders", 0), ["kept", "a", "b", "c"]);
    cluster.start(2);
    cluster.assert_same_segments("orders", &[1, 2, 3]);
}

#[test]
fn a_silent_leader_is_replaced_and_follows_when_it_wakes() {
    let mut cluster = Layout::separate(3, 1).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let mut old_leader = cluster.connect_leader("orders", 0);
    assert_eq!(old_leader.produce("orders", 0, ALL, &["before"]), Ok(0));
    cluster.pause(1);
    assert_eq!(cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["after"]), Ok(1));

    let stale = old_leader.send_produce("orders", 0, ALL, batch_of(&["stale"]));
    cluster.resume(1);
    assert!(old_leader.produced(stale).is_err());
    cluster.wait_for_isr("orders", &[1, 2, 3]);
    assert_eq!(cluster.values("orders", 0), ["before", "after"]);
    cluster.assert_same_segments("orders", &[1, 2, 3]);
}

#[test]
fn a_replica_that_may_lack_records_leads_only_by_unclean_election() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("careful", &[1, 2], &["min.insync.replicas=1"]);
    let unclean = ["min.insync.replicas=1", "unclean.leader.election.enable=true"];
    cluster.create_topic_on("unclean", &[1, 2], &unclean);
    // Nothing is committed below the minimum, so its follower stays eligible.
    cluster.create_topic_on("eligible", &[1, 2], &["min.insync.replicas=2"]);
    let write = |cluster: &Cluster, topic, value| {
        cluster.connect_leader(topic, 0).produce(topic, 0, ALL, &[value]).unwrap();
    };
    for topic in ["careful", "unclean", "eligible"] {
        write(&cluster, topic, "on both");
    }
    cluster.kill(2);
    for topic in ["careful", "unclean"] {
        cluster.wait_for_isr(topic, &[1]);
        write(&cluster, topic, "on one");
    }
    // An append stores the high watermark of those before it.
    write(&cluster, "unclean", "last");
    cluster.kill(1);
    cluster.start(2);

    assert_eq!((cluster.leader("unclean", 0), cluster.leader("eligible", 0)), (2, 2));
    assert_eq!(cluster.values("unclean", 0), ["on both"]);
    write(&cluster, "unclean", "instead");
    let mut survivor = cluster.connect(2);
    assert_eq!(survivor.partitions("careful")[0].leader, None);
    assert!(survivor.produce("careful", 0, 1, &["refused"]).is_err());
    assert!(survivor.fetch("careful", 0, 0, Duration::ZERO).is_err());

    cluster.start(1);
    assert_eq!(cluster.values("careful", 0), ["on both", "on one"]);
    assert_eq!(cluster.values("eligible", 0), ["on both"]);
    cluster.wait_for_isr("unclean", &[1, 2]);
    cluster.assert_same_segments("unclean", &[1, 2]);
    cluster.wait_for_log(1, "unclean-0: cutting acknowledged records at offsets 1 to");
}

/// Writes to each partition, and checks that each holds all that was ever acknowledged.
fn write_and_check(cluster: &Cluster, written: &mut [Vec<Record>], prefix: &str) {
    let producer = cluster.producer(IDEMPOTENT);
    for (partition, written) in (0..).zip(written) {
        written.extend(producer.write("orders", partition, &numbered(prefix, 0..50)));
        assert_eq!(&cluster.records("orders", partition), written);
    }
}

#[test]
fn with_a_separate_controller_one_broker_of_three_is_enough() {
    let mut cluster = Layout::separate(3, 1).start();
    cluster.create_topic("orders", 3, 3, &["min.insync.replicas=1"]);
    let mut written = vec![Vec::new(); 3];
    write_and_check(&cluster, &mut written, "three");
    cluster.kill_together(&[1, 2]);
    write_and_check(&cluster, &mut written, "one");
}

#[test]
fn any_one_of_three_combined_nodes_may_die() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic("orders", 3, 3, &[]);
    let mut written = vec![Vec::new(); 3];
    write_and_check(&cluster, &mut written, "all");
    // The controllers' leader keeps its office until it dies, so its turn comes too.
    for victim in 1..=3 {
        cluster.kill(victim);
        let name = format!("without-{victim}");
        write_and_check(&cluster, &mut written, &name);
        cluster.create_topic(&name, 1, 2, &[]);
        cluster.start(victim);
        cluster.wait_until_whole("orders");
    }
}

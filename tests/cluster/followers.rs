//! How followers fetch, and what becomes of one that falls behind.

use crate::support::{ALL, Cluster, Flow, Layout, padded, wait_until};

/// Two brokers on which nothing but a fetch's wait can run out during a test.
fn pair(fetch_wait_ms: u32) -> Cluster {
    let cluster = Layout::separate(2, 1)
        .proxied()
        .with(&format!("replica.fetch.wait.max.ms={fetch_wait_ms}"))
        .with("replica.lag.time.max.ms=3600000")
        .with("replica.socket.timeout.ms=3600000")
        .start();
    cluster.create_topic_on("orders", &[1, 2], &["min.insync.replicas=2"]);
    cluster
}

#[test]
fn a_followers_fetch_returns_as_soon_as_there_is_data() {
    let cluster = pair(3_600_000);
    let mut leader = cluster.connect_leader("orders", 0);
    for offset in 0..20 {
        assert_eq!(leader.produce("orders", 0, ALL, &["order"]), Ok(offset));
    }
    // A parked fetch must not keep the follower from taking on another partition either.
    for topic in ["second", "third"] {
        cluster.create_topic_on(topic, &[1, 2], &["min.insync.replicas=2"]);
        assert_eq!(cluster.connect_leader(topic, 0).produce(topic, 0, ALL, &["order"]), Ok(0));
    }
}

#[test]
fn a_followers_fetch_returns_without_data_once_its_wait_is_over() {
    let cluster = pair(50);
    assert_eq!(cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["only"]), Ok(0));
    for _ in 0..10 {
        let before = cluster.traffic(2, 1);
        wait_until("the idle pair talks again", || cluster.traffic(2, 1) > before);
    }
}

/// Broker 2 would be the next leader. Only its fetches are hindered, never its heartbeats.
fn a_hindered_follower_leaves_the_isr_is_not_elected_and_rejoins(flow: Flow) {
    let mut cluster = Layout::separate(3, 1)
        .proxied()
        .with("replica.lag.time.max.ms=3000")
        .with("replica.fetch.max.bytes=4096")
        .start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.create_topic_on("witness", &[2], &[]);
    let witness = cluster.connect(3).partitions("witness");
    let producer = cluster.producer(&["enable.idempotence=true"]);
    let mut written = producer.write("orders", 0, &["before"]);

    cluster.set_flow(2, 1, flow);
    cluster.set_flow(2, 3, flow);
    let hasty = cluster.producer(&["acks=1", "batch.num.messages=3"]);
    written.extend(hasty.write("orders", 0, &padded("order", 0..600, 1000)));
    // At `acks=all`, this can be acknowledged only once the ISR has shrunk.
    written.extend(producer.write("orders", 0, &["after"]));
    cluster.wait_for_isr("orders", &[1, 3]);
    if flow != Flow::Stall {
        let before = cluster.traffic(2, 1);
        wait_until("the follower fetches on", || cluster.traffic(2, 1) > before + 4096);
    }

    cluster.kill(1);
    assert_eq!(cluster.wait_for_isr("orders", &[3]).leader, Some(3));
    cluster.kill(3);
    cluster.wait_for_partition("orders", 0, "nobody leads", |state| state.leader.is_none());
    // Had it missed its heartbeats, the partition that it leads would have a new epoch.
    assert_eq!(cluster.connect(2).partitions("witness"), witness);

    cluster.set_flow(2, 3, Flow::Pass);
    cluster.start(3);
    cluster.wait_for_isr("orders", &[2, 3]);
    assert_eq!(cluster.records("orders", 0), written);
    cluster.assert_same_segments("orders", &[2, 3]);
}

#[test]
fn a_follower_that_stops_fetching_is_out_until_it_has_caught_up() {
    a_hindered_follower_leaves_the_isr_is_not_elected_and_rejoins(Flow::Stall);
}

#[test]
fn a_follower_that_fetches_too_slowly_is_out_until_it_has_caught_up() {
    let flow = Flow::Throttle { bytes_per_second: 4000 };
    a_hindered_follower_leaves_the_isr_is_not_elected_and_rejoins(flow);
}

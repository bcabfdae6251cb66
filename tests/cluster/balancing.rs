//! Leaders that return by themselves, plans that weigh load, and the balancer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use corelane::client::Client;
use serde_json::{Value, json};

use crate::live_page::rows;
use crate::monitoring::{address, get};
use crate::resizing::{FOUR_MORE, PARTITIONS, under_load};
use crate::support::{ALL, Cluster, Layout, Producer, padded, wait_for, wait_until};

const RETURNING_LEADERS: &str = "auto.leader.rebalance.enable=true";

fn column(cluster: &Cluster, name: &str) -> Vec<u64> {
    let report = cluster.health("");
    let brokers = report["nodes"].as_array().unwrap().iter().filter(|it| !it["broker"].is_null());
    brokers.map(|node| node[name].as_u64().unwrap()).collect()
}

/// Writes one record to each partition, round after round, and returns the longest round.
fn longest_pause(servers: &str, partitions: i32, is_done: &AtomicBool) -> Duration {
    let producer = Producer::new(servers, &["enable.idempotence=true", "linger.ms=0"]);
    let round = || {
        let started = Instant::now();
        (0..partitions).for_each(|index| producer.send("orders", Some(index), None, "order"));
        assert!(producer.flush().iter().all(Result::is_ok));
        started.elapsed()
    };
    // The first connects and gets a producer id, so it counts only if there is no other.
    let first = round();
    let rounds = std::iter::from_fn(|| (!is_done.load(Ordering::Relaxed)).then(round));
    rounds.max().unwrap_or(first)
}

#[test]
fn leaders_return_soon_after_a_restart_and_no_write_fails() {
    let mut cluster = Layout::separate(3, 1).with(RETURNING_LEADERS).start();
    cluster.create_topic("orders", 186, 3, &[]);
    [2, 3].into_iter().for_each(|id| cluster.stop(id));
    [2, 3].into_iter().for_each(|id| cluster.start(id));
    cluster.wait_until_whole("orders");
    let (in_sync_at, is_done) = (Instant::now(), AtomicBool::new(false));
    let servers = cluster.bootstrap_servers();
    let (returned_after, pause) = thread::scope(|scope| {
        let producer = scope.spawn(|| longest_pause(&servers, 186, &is_done));
        let mut connection = cluster.connect(1);
        let is_even = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until("the leaders are even", || {
                let partitions = connection.partitions("orders");
                [2, 3].map(|id| partitions.iter().filter(|it| it.leader == Some(id)).count())
                    == [62; 2]
            });
        }));
        let returned_after = in_sync_at.elapsed();
        is_done.store(true, Ordering::Relaxed);
        is_even.unwrap();
        (returned_after, producer.join().unwrap())
    });
    println!(
        "leaders returned after {returned_after:?}; the longest round of writes took {pause:?}"
    );
    assert!(returned_after < Duration::from_secs(30));
    assert!(cluster.run("cluster --slow-ms 3600000").stdout.ends_with("\nHealthy.\n"));
}

#[test]
fn the_verdict_names_a_broker_that_leads_everything() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic("orders", 6, 2, &[]);
    cluster.stop(2);
    cluster.start(2);
    cluster.wait_until_whole("orders");
    wait_until("it is healthy", || cluster.health("--slow-ms 3600000")["healthy"] == true);
    let verdict = cluster.run("cluster --slow-ms 3600000").stdout;
    assert!(verdict.contains("Healthy, but:\n- broker 1 leads 6 of 6 partitions"), "{verdict}");
    let address = address(&mut cluster, 2);
    wait_until("the page warns too", || {
        let page = get(&address, "/").1;
        page.contains("healthy, with a warning") && page.contains("<li>broker 1 leads 6 of 6")
    });
}

#[test]
fn a_plan_evens_out_bytes_where_the_counts_are_even() {
    let cluster = Layout::separate(2, 1).with("balancer.imbalance.min.bytes=10000").start();
    for (topic, broker, records) in [("a", 1, 100), ("b", 1, 100), ("c", 2, 1), ("d", 2, 1)] {
        cluster.create_topic_on(topic, &[broker], &[]);
        let values = padded("order", 0..records, 1000);
        let values: Vec<_> = values.iter().map(String::as_str).collect();
        cluster.connect_leader(topic, 0).produce(topic, 0, ALL, &values).unwrap();
    }
    let shown = cluster.run("cluster rebalance").stdout;
    assert!(shown.contains("the brokers' bytes are uneven"), "{shown}");
    let plan = cluster.run_json("cluster rebalance --execute");
    let reasons: Value =
        plan["moves"].as_array().unwrap().iter().map(|it| it["reason"].clone()).collect();
    assert_eq!(reasons, json!(["bytes", "replica-count"]));
    assert_eq!(plan["brokers"][0]["bytes"][1], plan["brokers"][1]["bytes"][1]);
    assert_eq!(cluster.run_json("cluster rebalance")["moves"], json!([]));
}

#[test]
fn the_balancer_fills_a_new_broker_and_replaces_a_dead_one() {
    let layout = Layout::separate(4, 1).with(FOUR_MORE).with(RETURNING_LEADERS);
    let mut cluster =
        layout.with("balancer.interval.ms=200").with("balancer.disk.max.percent=100").stopped();
    [100, 1, 2, 3].into_iter().for_each(|id| cluster.start(id));
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    assert_eq!(cluster.health("")["balancer"], Value::Null);
    let settings = "balancer.enable=true,balancer.dead.broker.timeout.ms=1000";
    cluster.run(&format!("configs --alter --broker-defaults --add-config {settings}"));
    assert!(cluster.run("configs --describe --broker-defaults").stdout.contains("balancer.enable"));
    under_load(&mut cluster, |cluster| {
        cluster.start(4);
        wait_until("broker 4 has its share", || column(cluster, "replicas") == [6; 4]);
        cluster.wait_for_log(100, "the balancer moves it: the brokers' replica counts are uneven");

        cluster.kill(1);
        wait_until("broker 1 is replaced", || column(cluster, "replicas") == [0, 8, 8, 8]);
        let begun = wait_for("the balancer says why", || {
            cluster.health("")["balancer"]["begun"]["broker-down"].as_u64().filter(|&it| it >= 6)
        });
        assert_eq!(begun, 6);
        let address = address(cluster, 2);
        wait_until("the page lists the moves", || {
            rows(&address, "/", "balancer").iter().any(|row| row[0].starts_with("orders-"))
        });
    });
}

#[test]
fn a_plan_spreads_busy_partitions_over_a_brokers_shards_and_disks() {
    let layout = Layout::separate(1, 1).with_on(1, "log.dirs=a,b");
    let layout = layout.with("balancer.interval.ms=1000").with("balancer.disk.max.percent=100");
    let cluster = layout.with("balancer.imbalance.min.bytes.per.second=0").start();
    cluster.create_topic("orders", 4, 1, &[]);
    let mut client = Client::connect(&cluster.bootstrap_servers(), Default::default()).unwrap();
    let names = [0, 1].map(|index| ("orders".to_owned(), index));
    client.replica_admin().change_lanes(&[(&names[0], 0), (&names[1], 0)]).unwrap();
    let first = client.replica_admin().describe(1).unwrap().directories[0].path.clone();
    client
        .replica_admin()
        .move_to_directories(1, &[(&names[0], &first), (&names[1], &first)])
        .unwrap();
    // For each of the two: its shard, and whether it is in the first directory.
    let mut places = || {
        let described = client.replica_admin().describe(1).unwrap();
        names.each_ref().map(|name| {
            let mut replicas = described.replicas();
            let (directory, replica) =
                replicas.find(|(_, it)| it.partition == *name && !it.is_future)?;
            Some((described.shard_of(replica)?, directory.path == first))
        })
    };
    wait_until("they share a shard and a disk", || places() == [Some((0, true)); 2]);

    let producer = cluster.producer(&["enable.idempotence=true"]);
    let mut written = 0;
    wait_until("a plan has parted them", || {
        for value in padded("order", written..written + 20, 1000) {
            (0..2).for_each(|index| producer.send("orders", Some(index), None, &value));
        }
        assert!(producer.flush().iter().all(Result::is_ok));
        written += 20;
        cluster.run("cluster rebalance --execute --throttle 10M");
        matches!(places(), [Some(a), Some(b)] if a.0 != b.0 && a.1 != b.1)
    });
    assert_eq!([0, 1].map(|index| cluster.records("orders", index).len()), [written; 2]);
}

//! Clusters that gain and lose nodes while they are written to.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::support::{ALL, Cluster, Layout, Producer, Record, padded, wait_until};

pub const PARTITIONS: i32 = 4;
/// The first consumer has the offsets topic made, which moves like any other.
pub const FOUR_MORE: &str = "offsets.topic.num.partitions=4";

/// Runs `change` while a producer writes, and then finds every record once, where it was stored.
pub fn under_load(cluster: &mut Cluster, change: impl FnOnce(&mut Cluster)) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (servers, is_done) = (cluster.bootstrap_servers(), AtomicBool::new(false));
    let write = || {
        let producer = Producer::new(&servers, &["enable.idempotence=true"]);
        let mut written: Vec<Record> = Vec::new();
        loop {
            let is_last = is_done.load(Ordering::Relaxed);
            let values = padded("order", written.len()..written.len() + 20, 200);
            for (partition, value) in (0..PARTITIONS).cycle().zip(values) {
                producer.send("orders", Some(partition), None, &value);
            }
            written.extend(producer.flush().into_iter().map(Result::unwrap));
            if is_last {
                return written;
            }
        }
    };
    let mut written = thread::scope(|scope| {
        let (writer, stop) = (scope.spawn(write), Stop(&is_done));
        let consumer = cluster.consumer("orders", 0);
        consumer.read(1);
        cluster.wait_until_whole("__consumer_offsets");
        drop(consumer);
        change(cluster);
        drop(stop);
        writer.join().unwrap()
    });
    written.sort_by_key(|record| (record.partition, record.offset));
    let read: Vec<_> = (0..PARTITIONS).flat_map(|index| cluster.records("orders", index)).collect();
    assert!(read == written, "{} records were written and {} read", written.len(), read.len());
}

/// One column of the health report, once that is healthy.
fn column(cluster: &Cluster, name: &str) -> Value {
    let mut report = Value::Null;
    wait_until("the cluster is healthy", || {
        report = cluster.health("--slow-ms 3600000");
        report["healthy"] == true
    });
    report["nodes"].as_array().unwrap().iter().map(|node| node[name].clone()).collect()
}

fn directories(cluster: &Cluster, node: i32) -> usize {
    let exists = |index: &i32| cluster.data_dir(node).join(format!("orders-{index}")).exists();
    (0..PARTITIONS).filter(exists).count()
}

#[test]
fn a_fourth_broker_takes_its_share_and_another_leaves() {
    let mut cluster = Layout::separate(4, 1).with(FOUR_MORE).stopped();
    [100, 1, 2, 3].into_iter().for_each(|id| cluster.start(id));
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    assert!(cluster.refusal("cluster decommission 1").contains("no running broker is free"));
    assert!(cluster.refusal("cluster decommission 9").contains("no broker 9, only 1,2,3"));
    under_load(&mut cluster, |cluster| {
        // A clean stop gives it segment files to delete.
        cluster.stop(1);
        cluster.start(1);
        assert!(directories(cluster, 1) > 0);
        cluster.start(4);
        wait_until("broker 4 is seen", || column(cluster, "replicas") == json!([8, 8, 8, 0, 0]));
        let shown = cluster.run("cluster rebalance").stdout;
        assert!(shown.contains("6 replica(s) to copy") && shown.contains("Nothing was"), "{shown}");

        assert_eq!(
            cluster.run_json("cluster rebalance --execute --throttle 10M")["executed"],
            true
        );
        assert_eq!(column(cluster, "replicas"), json!([6, 6, 6, 6, 0]));
        assert_eq!(column(cluster, "leaders"), json!([2, 2, 2, 2, 0]));
        assert_eq!(cluster.run_json("cluster rebalance")["moves"], json!([]));
        for entity in ["--topic orders", "--broker-defaults"] {
            assert!(
                !cluster.run(&format!("configs --describe {entity}")).stdout.contains("thrott")
            );
        }

        assert!(cluster.run("cluster decommission 1").stdout.contains("Broker 1 is removed"));
        wait_until("its records are deleted", || directories(cluster, 1) == 0);
        cluster.stop(1);
        assert_eq!(column(cluster, "id"), json!([2, 3, 4, 100]));
        assert_eq!(column(cluster, "replicas"), json!([8, 8, 8, 0]));
    });
}

#[test]
fn a_broker_that_restarts_during_a_rebalance_gets_its_leaderships_back() {
    let mut cluster = Layout::separate(3, 1).start();
    cluster.create_topic_on("quiet", &[1, 2], &[]);
    cluster.create_topic_on("idle", &[2, 1], &[]);
    cluster.create_topic_on("orders", &[3], &[]);
    // At a byte a second, only the first batch is copied.
    for value in ["first", "second"] {
        cluster.connect(3).produce("orders", 0, ALL, &[value]).unwrap();
    }
    let line = "cluster rebalance --replication-factor 2 --execute --throttle 1";
    let mut tool = cluster.spawn_tool(line, "");
    wait_until("the move has begun", || cluster.health("")["reassignments"] == 1);
    cluster.stop(1);
    cluster.start(1);
    assert_eq!(column(&cluster, "leaders"), json!([0, 2, 1, 0]));

    let rates = "leader.replication.throttled.rate,follower.replication.throttled.rate";
    cluster.run(&format!("configs --alter --broker-defaults --delete-config {rates}"));
    assert!(tool.wait_exit().success(), "{}", tool.stderr());
    wait_until("each leads one", || column(&cluster, "leaders") == json!([1, 1, 1, 0]));
}

#[test]
fn one_node_grows_into_three_and_then_dies_and_is_removed() {
    let mut cluster = Layout::combined(3).with(FOUR_MORE).stopped();
    let first = cluster.controller_address(1);
    cluster.set(1, &format!("controller.quorum.voters=1@{first}"));
    cluster.start(1);
    cluster.create_topic("orders", PARTITIONS, 1, &[]);
    under_load(&mut cluster, |cluster| {
        assert!(cluster.refusal("cluster remove-controller 1").contains("the only voter"));
        [2, 3].into_iter().for_each(|id| cluster.start(id));
        assert!(cluster.run("cluster add-controller 2").stderr.contains("keep an odd number"));
        assert_eq!(cluster.run_json("cluster add-controller 3")["voters"], json!([1, 2, 3]));
        cluster.run("cluster rebalance --replication-factor 3 --execute");
        assert_eq!(column(cluster, "replicas"), json!([8, 8, 8]));
        cluster.run("cluster rebalance --replication-factor 2 --execute");

        cluster.kill(1);
        wait_until("it is fenced", || cluster.health("")["nodes"][0]["broker"] == "fenced");
        assert!(cluster.refusal("cluster rebalance").contains("broker 1 is down"));
        cluster.run("cluster decommission 1");
        assert_eq!(column(cluster, "id"), json!([2, 3]));
        assert_eq!(column(cluster, "replicas"), json!([8, 8]));
        // Two replicas, although the settings still name three voters.
        cluster.run("topics --create --topic later");
    });
}

//! The verdict of health, as `corelane cluster`, the page, the metrics and `/readyz` give it.

use std::fs;

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{GroupId, OffsetCommitRequest};
use serde_json::json;

use crate::monitoring::{address, get, sum};
use crate::support::{ALL, Cluster, Flow, Layout, batch_of, topic_name, wait_for, wait_until};

/// Waits until the command, and the page and metrics of `node`, all show the problem.
#[track_caller]
fn wait_until_named(cluster: &mut Cluster, node: i32, kind: &str, words: &str) {
    wait_until_shown(&address(cluster, node), kind, words);
    wait_until("the command names it", || {
        let report = cluster.health("");
        let mut problems = report["problems"].as_array().unwrap().iter();
        problems.any(|problem| problem.as_str().unwrap().contains(words))
    });
}

#[track_caller]
fn wait_until_shown(address: &str, kind: &str, words: &str) {
    let series = format!("corelane_health_problems{{kind=\"{kind}\"}}");
    wait_until(&format!("the metrics have {kind}"), || sum(&[address.into()], &series) > 0.0);
    wait_until("the page names it", || {
        let page = get(address, "/").1;
        page.contains(words) && page.contains(r#"<span id="verdict"><span class="bad">"#)
    });
}

#[track_caller]
fn wait_until_ready_and_healthy(address: &str) {
    wait_until("it is ready and healthy", || {
        get(address, "/readyz").0 == 200
            && sum(&[address.into()], "corelane_health_") == 0.0
            && get(address, "/").1.contains(r#"<span id="verdict"><span class="good">"#)
    });
}

#[test]
fn the_report_names_a_slow_follower_and_then_dead_brokers() {
    let mut cluster = Layout::separate(3, 1).proxied().start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.create_topic_on("lone", &[3], &[]);
    let shown = cluster.run("cluster").stdout;
    assert!(shown.contains("active controller 100") && shown.ends_with("Healthy.\n"), "{shown}");

    let mut leader = cluster.connect_leader("orders", 0);
    cluster.set_flow(3, 1, Flow::Stall);
    let sent = leader.send_produce("orders", 0, ALL, batch_of(&["order"]));
    let report =
        wait_for("it is slow", || Some(cluster.health("")).filter(|it| it["healthy"] == false));
    assert!(report["problems"][0].as_str().unwrap().starts_with("broker 3 holds back"), "{report}");
    assert_eq!(report["nodes"][1]["holds_acks_ms"], json!(null));
    cluster.set_flow(3, 1, Flow::Pass);
    assert_eq!(leader.produced(sent), Ok(0));

    let troubles = |cluster: &Cluster| {
        let report = cluster.health("");
        let each = report["troubled_partitions"].as_array().unwrap().iter();
        json!(each.map(|it| [&it["topic"], &it["trouble"]]).collect::<Vec<_>>())
    };
    for (victim, trouble) in [(3, "under-replicated"), (2, "under-min-isr")] {
        cluster.kill(victim);
        let expected = json!([["lone", "offline"], ["orders", trouble]]);
        wait_until("the report has the troubles", || troubles(&cluster) == expected);
    }
    assert!(cluster.refusal("cluster").contains("unhealthy: broker 2 is fenced"));
    assert!(
        cluster.refusal("cluster decommission 3").contains("lone-0 has no leader to copy from")
    );
}

#[test]
fn the_survivor_of_three_nodes_is_neither_healthy_nor_ready() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[3, 1, 2], &[]);
    cluster.create_topic_on("theirs", &[1, 2, 3], &[]);
    let address = address(&mut cluster, 3);
    cluster.kill_together(&[1, 2]);
    wait_until("it is not ready", || get(&address, "/readyz") == (503, "no-controller\n".into()));
    wait_until_named(&mut cluster, 3, "no-controller", "start a majority");
    wait_until_named(&mut cluster, 3, "stalled", "does not fetch (orders-0 on broker 3)");
    wait_until_shown(&address, "leader-unreachable", "does not answer (theirs-0)");
    wait_until_shown(&address, "broker-unreachable", "broker 2 does not answer");
    assert_eq!(get(&address, "/").1.matches(">unreachable<").count(), 2);
    assert_eq!(
        (sum(std::slice::from_ref(&address), "corelane_ready"), get(&address, "/healthz").0),
        (0.0, 200)
    );
    cluster.start_all();
    wait_until_ready_and_healthy(&address);
}

#[test]
fn a_broker_that_can_commit_stays_ready_without_its_controllers() {
    let mut cluster = Layout::separate(1, 2).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let [broker, controller] = [1, 100].map(|node| address(&mut cluster, node));
    wait_until_ready_and_healthy(&controller);
    cluster.kill(101);
    for address in [&broker, &controller] {
        wait_until_shown(address, "no-controller", "start a majority");
    }
    assert_eq!([&broker, &controller].map(|address| get(address, "/readyz").0), [200, 503]);
    assert_eq!(cluster.connect(1).produce("orders", 0, ALL, &["order"]), Ok(0));
}

#[test]
fn a_full_disk_is_named_with_the_partitions_that_it_stops() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[2], &[]);
    cluster.stop(2);
    cluster.set(2, &format!("log.dir.reserved.bytes={}", i64::MAX));
    cluster.start(2);
    wait_until_named(&mut cluster, 1, "disk-full", "broker 2 has a full disk");
    wait_until_named(&mut cluster, 1, "leader-disk-full", "is full (orders-0 on broker 2)");
    let trouble = &cluster.health("")["troubled_partitions"][0];
    assert_eq!([&trouble["topic"], &trouble["trouble"]], ["orders", "leader-disk-full"]);
    assert_eq!(get(&address(&mut cluster, 2), "/readyz").0, 200, "it still serves consumers");
}

#[test]
fn damage_and_a_coordinator_that_cannot_load_are_named() {
    let mut cluster = Layout::combined(1).with("offsets.topic.num.partitions=1").start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.run("groups --reset-offsets --group g --topic orders --to-earliest");
    let offset =
        OffsetCommitRequestPartition::default().with_committed_metadata(Some("marker".into()));
    let topic = OffsetCommitRequestTopic::default().with_name(topic_name("orders"));
    let commit = OffsetCommitRequest::default()
        .with_group_id(GroupId("g".into()))
        .with_topics(vec![topic.with_partitions(vec![offset])]);
    assert_eq!(cluster.connect(1).call(8, &commit).topics[0].partitions[0].error_code, 0);
    cluster.stop(1);
    let segment = cluster.data_dir(1).join("__consumer_offsets-0/00000000000000000000.log");
    let mut bytes = fs::read(&segment).unwrap();
    let at = bytes.windows(6).position(|bytes| bytes == b"marker").unwrap();
    bytes[at] ^= 1;
    fs::write(segment, bytes).unwrap();
    cluster.start(1);
    for (kind, words) in [("coordinator-failed", "the remedy"), ("damaged", "the file")] {
        let words = format!("{words} (__consumer_offsets-0 on broker 1)");
        wait_until_named(&mut cluster, 1, kind, &words);
    }
    assert_eq!(cluster.health("")["troubled_partitions"][0]["trouble"], "coordinator-failed");
}

#[test]
fn a_broker_at_its_limit_of_connections_says_so() {
    let mut cluster = Layout::combined(1).with("max.connections=2").start();
    let address = address(&mut cluster, 1);
    let clients = [cluster.connect(1), cluster.connect(1)];
    wait_until_shown(&address, "connection-limit", "broker 1 refuses new connections");
    drop(clients);
    wait_until("the limit is lifted", || {
        sum(std::slice::from_ref(&address), "corelane_health_") == 0.0
    });
}

#[test]
fn a_cluster_too_small_for_its_offsets_topic_says_so() {
    let mut cluster = Layout::combined(1).with("offsets.topic.replication.factor=3").start();
    wait_until_named(&mut cluster, 1, "too-few-brokers", "broker 1 refuses groups until");
}

//! The HTTP port: health and metrics.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use corelane::client::Client;

use crate::live_page::rows;
use crate::support::{ALL, Cluster, Layout, PATIENCE, wait_until};

pub fn address(cluster: &mut Cluster, node: i32) -> String {
    cluster.process(node).wait_for_line("monitoring on http://")
}

pub fn exchange(address: &str, request: &[u8]) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // A refusal may close the connection before all is written or read.
    let _ = stream.write_all(request);
    let _ = stream.read_to_end(&mut reply);
    String::from_utf8(reply).unwrap()
}

/// The status and the body.
pub fn get(address: &str, path: &str) -> (u16, String) {
    let reply = exchange(address, format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes());
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// Of the series that start with `prefix`, over these nodes.
pub fn sum(addresses: &[String], prefix: &str) -> f64 {
    let texts: Vec<_> = addresses.iter().map(|address| get(address, "/metrics").1).collect();
    let lines = texts.iter().flat_map(|text| text.lines()).filter(|line| line.starts_with(prefix));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[track_caller]
fn wait_for_sum(addresses: &[String], prefix: &str, wanted: f64) {
    wait_until(&format!("{prefix} is {wanted}"), || sum(addresses, prefix) == wanted);
}

#[test]
fn a_node_is_healthy_before_it_is_ready() {
    let mut cluster = Layout::combined(3).stopped();
    cluster.spawn(1);
    let address = address(&mut cluster, 1);
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    assert_eq!(get(&address, "/healthz"), (200, "ok\n".into()));
    assert_eq!(get(&address, "/readyz"), (503, "starting\n".into()));
    assert!(get(&address, "/metrics").1.contains("\ncorelane_ready 0\n"));
    assert_eq!(get(&address, "/").0, 200);
    cluster.spawn(2);
    cluster.spawn(3);
    wait_until("it is ready", || get(&address, "/readyz") == (200, "ready\n".into()));
}

#[test]
fn metrics_follow_a_failure() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[3, 1, 2], &["min.insync.replicas=2"]);
    cluster.create_topic_on("strict", &[1, 3], &["min.insync.replicas=2"]);
    cluster.create_topic_on("lonely", &[3], &[]);
    let survivors = [1, 2].map(|node| address(&mut cluster, node));
    assert_eq!(sum(&survivors, "corelane_under_"), 0.0);

    cluster.kill(3);
    wait_for_sum(&survivors, "corelane_under_replicated_partitions", 2.0);
    wait_for_sum(&survivors, "corelane_under_min_isr_partitions", 1.0);
    wait_for_sum(&survivors[..1], "corelane_offline_partitions", 1.0);
    wait_for_sum(&survivors[..1], "corelane_fenced_brokers", 1.0);
    wait_for_sum(&survivors, "corelane_leader_elections_total", 1.0);
    wait_for_sum(&survivors, "corelane_isr_shrinks_total", 2.0);
    cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["a", "b", "c"]).unwrap();
    assert_eq!(sum(&survivors, "corelane_follower_lag_records{follower=\"3\"}"), 3.0);
    assert_eq!(
        sum(&survivors, "corelane_request_duration_seconds_count{request=\"Produce\"}"),
        1.0
    );
    assert_eq!(sum(&survivors, "corelane_append_stage_duration_seconds_count"), 3.0);
    for task in ["storage", "connection", "mail", "replication", "tick"] {
        let series = format!("corelane_shard_longest_step_seconds{{shard=\"0\",task=\"{task}\"}}");
        assert!(sum(&survivors, &series) > 0.0, "{task}");
    }

    for address in &survivors {
        wait_until("the page shows the lag", || {
            rows(address, "/topic?name=orders", "partitions")[0][3..] == ["3, 1, 2", "1, 2", "3"]
        });
    }
    wait_until("a controller answers", || sum(&survivors[..1], "corelane_controller_id") > 0.0);

    cluster.start(3);
    wait_until("it is back", || sum(&survivors, "corelane_isr_expansions_total") >= 2.0);
    wait_for_sum(&survivors, "corelane_follower_lag_records", 0.0);
    wait_for_sum(&survivors, "corelane_under_", 0.0);
}

#[test]
fn every_one_of_many_logs_is_counted() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("wide", 300, 1, &[]);
    let node = [address(&mut cluster, 1)];
    wait_for_sum(&node, "corelane_replicas", 300.0);
    wait_for_sum(&node, "corelane_leaders", 300.0);
}

#[test]
fn a_replica_that_is_being_added_is_no_fault() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1], &[]);
    cluster.stop(2);
    let mut client = Client::connect(&cluster.bootstrap_servers(), Default::default()).unwrap();
    client.partition_admin().reassign(&[(&("orders".into(), 0), &[1, 2])]).unwrap();
    let address = address(&mut cluster, 1);
    wait_until("the page shows the move", || {
        rows(&address, "/?topic=orders", "partitions")[0][1..5] == ["healthy", "1", "1, 2", "1"]
    });
    assert_eq!(sum(&[address], "corelane_under_"), 0.0);
    assert_eq!(cluster.health("")["troubled_partitions"], serde_json::json!([]));
}

#[test]
fn a_groups_lag_is_reported_once_and_goes_with_the_group() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic("orders", 3, 3, &[]);
    cluster.run_with_input("produce --topic orders", &"order\n".repeat(12));
    cluster.run("groups --reset-offsets --group g --topic orders --to-offset 1 --execute");
    let nodes = [1, 2, 3].map(|node| address(&mut cluster, node));
    wait_for_sum(&nodes, "corelane_consumer_lag_records{group=\"g\",topic=\"orders\"}", 9.0);
    cluster.run("groups --delete --group g");
    wait_for_sum(&nodes, "corelane_consumer_lag_records", 0.0);
}

#[test]
fn odd_and_idle_callers_do_not_keep_others_out() {
    let mut cluster = Layout::combined(1).start();
    let address = address(&mut cluster, 1);
    assert_eq!(get(&address, "/../etc/passwd").0, 404);
    assert!(exchange(&address, b"POST / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 405"));
    assert!(exchange(&address, b"\0\0\0\x0a\0\x12\0\0\r\n\r\n").starts_with("HTTP/1.1 400"));
    let huge = format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(1 << 20));
    assert!(!exchange(&address, huge.as_bytes()).contains("200 OK"));
    let _idle: Vec<_> = (0..40).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(get(&address, "/?topics.find=%3C%ff&topics.page=0&paused").0, 200);
}

#[test]
fn a_port_that_was_asked_for_must_be_free() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let setting = format!("http.listener={}", taken.local_addr().unwrap());
    let mut cluster = Layout::combined(1).with(&setting).stopped();
    assert!(cluster.spawn(1).wait_refusal().contains("change http.listener"));
    cluster.set(1, "http.listener=none");
    cluster.start(1);
    assert!(!cluster.process(1).stdout().contains("monitoring"));
}

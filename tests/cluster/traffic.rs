//! `corelane top`, and the metrics by topic, user and error.

use std::time::{Duration, Instant};

use corelane::wire::traffic::TAG;
use kafka_protocol::ResponseError::UnknownTopicOrPartition;
use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeClusterRequest, FetchRequest, MetadataRequest,
};
use serde_json::{Value, json};

use crate::monitoring::{address, get, sum};
use crate::support::{
    ALL, BY_NAME, Cluster, Connection, Layout, batch_of, fetch_request, produce_request, wait_for,
    wait_until,
};

/// Long enough to stand out from the ordinary delays of a busy machine.
const STALL: Duration = Duration::from_millis(700);
const LONG_US: u64 = STALL.as_micros() as u64 / 2;

pub fn connect_named(cluster: &Cluster, broker: i32, client_id: &str) -> Connection {
    let mut connection = cluster.connect(broker);
    connection.client_id = client_id.into();
    connection
}

#[track_caller]
pub fn find<'a>(rows: &'a Value, key: &str, name: &str) -> &'a Value {
    let row = rows.as_array().unwrap().iter().find(|row| row[key] == name);
    row.unwrap_or_else(|| panic!("no {name} in {rows:#}"))
}

fn totals<const N: usize>(table: &Value, name: &str, keys: [&str; N]) -> [u64; N] {
    keys.map(|key| find(&table["rows"], "name", name)["total"][key].as_u64().unwrap())
}

#[test]
fn top_adds_up_all_brokers_and_says_which_is_missing() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1], &[]);
    cluster.create_topic_on("audit", &[2], &[]);
    let value = "x".repeat(100_000);
    let batch_bytes = batch_of(&[&value, "small"]).len() as u64;
    let mut writers = [1, 2].map(|broker| connect_named(&cluster, broker, "loader\n\u{1b}[2J"));
    let hello = ApiVersionsRequest::default().with_client_software_name("demo".into());
    writers[0].call(3, &hello.with_client_software_version("1.2".into()));
    for (writer, topic, count) in [(0, "orders", 3), (1, "audit", 1)] {
        for _ in 0..count {
            writers[writer].produce(topic, 0, ALL, &[&value, "small"]).unwrap();
        }
    }
    // A new setting replaces the topic's entry in the metadata, but not its counts.
    cluster.run("configs --alter --topic orders --add-config retention.ms=86400000");
    let mut reader = connect_named(&cluster, 1, "reader");
    reader.call(BY_NAME, &fetch_request("orders", 0, 2, Duration::ZERO));
    assert_eq!(reader.produce("orders", 9, ALL, &["lost"]), Err(UnknownTopicOrPartition));
    assert_eq!(reader.produce("invented", 0, ALL, &["lost"]), Err(UnknownTopicOrPartition));
    drop(reader);

    let top = cluster.run_json("top");
    assert_eq!((&top["brokers"], &top["missing_brokers"]), (&json!([1, 2, 3]), &json!({})));
    let keys = ["bytes_in", "bytes_out", "records_in", "records_out", "requests", "errors"];
    assert_eq!(
        totals(&top["topics"], "orders", keys),
        [3 * batch_bytes, 2 * batch_bytes, 6, 4, 5, 1]
    );
    assert_eq!(totals(&top["topics"], "audit", keys), [batch_bytes, 0, 2, 0, 1, 0]);
    assert_eq!(top["topics"]["rows"].as_array().unwrap().len(), 2);
    assert_eq!(top["totals"]["total"]["records_in"], 8);
    let keys = ["records_in", "records_out", "requests", "errors"];
    assert_eq!(totals(&top["clients"], &writers[0].client_id, keys), [8, 0, 5, 0]);
    assert_eq!(totals(&top["clients"], "reader", keys), [0, 4, 3, 2]);
    let [sent] = totals(&top["clients"], &writers[0].client_id, ["bytes_in"]);
    assert!((4 * batch_bytes..4 * batch_bytes + 500).contains(&sent), "{sent}");
    let connection = find(&top["connections"], "software", "demo 1.2");
    assert_eq!(connection["address"], writers[0].stream.local_addr().unwrap().to_string());
    assert_eq!((&connection["broker"], &connection["user"]), (&json!(1), &json!("User:ANONYMOUS")));
    let failing = cluster.run_json("top clients --sort errors --limit 1");
    assert_eq!(failing["clients"]["rows"][0]["name"], "reader");

    let matched = cluster.run("top clients --match reader").stdout;
    assert!(matched.contains(" reader ") && !matched.contains("(others)"), "{matched}");

    let node = [address(&mut cluster, 1)];
    let error = r#"request_errors_total{request="Produce",error="UNKNOWN_TOPIC_OR_PARTITION"}"#;
    for (series, count) in [
        (r#"topic_in_bytes_total{topic="orders"}"#, 3 * batch_bytes),
        (r#"topic_out_records_total{topic="orders"}"#, 4),
        (r#"user_in_records_total{user="User:ANONYMOUS"}"#, 6),
        (error, 2),
    ] {
        assert_eq!(sum(&node, &format!("corelane_{series}")), count as f64, "{series}");
    }

    cluster.run("topics --delete --topic audit");
    let topics = || cluster.run_json("top topics")["topics"]["rows"].as_array().unwrap().len();
    wait_until("the deleted topic has no row", || topics() == 1);

    cluster.kill(3);
    writers[0].produce("orders", 0, ALL, &[&value]).unwrap();
    let text = cluster.run("top --match loader").stdout;
    assert!(
        text.starts_with("Brokers 1,2: ") && text.contains("broker 3 is not counted"),
        "{text}"
    );
    let row = text.lines().skip_while(|line| !line.contains("CLIENT")).nth(1).unwrap();
    assert!(row.contains(r"loader\n\u{1b}[2J") && !text.contains('\x1b'), "{text}");
}

#[test]
fn a_flood_of_invented_names_hides_no_busy_client_and_adds_no_series() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let (node, mut flood) = (address(&mut cluster, 1), cluster.connect(1));
    let (mut series, padding) = (Vec::new(), "x".repeat(1000));
    for round in 0..3 {
        for number in 0..1500 {
            flood.client_id = format!("{round}-{number}-{padding}");
            flood.produce(&format!("t-{round}-{number}"), 0, ALL, &["a"]).unwrap_err();
            // It shares the flood's shard, and never has a connection to itself.
            if round > 0 && number % 100 == 0 {
                flood.client_id = "busy".into();
                flood.produce("orders", 0, ALL, &[&padding, &padding]).unwrap();
            }
        }
        let metrics = get(&node, "/metrics").1;
        series.push(metrics.lines().filter(|line| line.contains("topic=")).count());
        assert!(!metrics.contains("xxx"));
    }
    assert_eq!(series, [7, 14, 14]);
    let top = cluster.run_json("top clients --limit 10000");
    let rows = top["clients"]["rows"].as_array().unwrap();
    assert!(rows.len() < 1100 && rows.iter().all(|row| row["name"].as_str().unwrap().len() <= 256));
    assert_eq!((&rows[0]["name"], &rows[0]["total"]["requests"]), (&json!("busy"), &json!(30)));
    assert_eq!(top["totals"]["total"]["errors"], 4500);

    // That long report does not make the next one call it slow.
    let query = DescribeClusterRequest::default().with_unknown_tagged_field(TAG, "{}".into());
    let mut asker = connect_named(&cluster, 1, "asker");
    assert!(asker.call(1, &query).unknown_tagged_fields[&TAG].len() > 10_000);
    assert_eq!(cluster.run_json("top slow --match asker")["slow_requests"], json!([]));
}

/// Checks that `top` blames a slow `write` to `leader` on whichever broker's syncs are held.
pub fn check_blame(
    cluster: &Cluster,
    (leader, topic): (i32, &str),
    mut write: impl FnMut(&mut Connection) + Send,
) {
    for stalled in cluster.brokers() {
        let slow = write_during_stall(cluster, [leader, stalled], &mut write);
        assert_eq!(slow["topic"], topic);
        let is_long = |part: &str| slow[part].as_u64().unwrap() > LONG_US;
        match stalled == leader {
            true => assert!(is_long("disk_us") && !is_long("replication_us"), "{slow}"),
            false => assert!(is_long("replication_us") && slow["follower"] == stalled, "{slow}"),
        }
    }
}

fn write_during_stall(
    cluster: &Cluster,
    [leader, stalled]: [i32; 2],
    write: impl FnOnce(&mut Connection) + Send,
) -> Value {
    let client_id = format!("writer-{stalled}");
    let mut writer = connect_named(cluster, leader, &client_id);
    cluster.hold_syncs(stalled);
    std::thread::scope(|scope| {
        scope.spawn(|| write(&mut writer));
        cluster.wait_for_held_sync(stalled);
        let end = Instant::now() + STALL;
        wait_until("the stall has lasted", || Instant::now() >= end);
        cluster.release_syncs(stalled);
    });
    let slow = cluster.run_json("top slow")["slow_requests"].take();
    let slow = find(&slow, "client_id", &client_id).clone();
    let parts = ["queue_us", "disk_us", "replication_us", "other_us"];
    let sum: u64 = parts.iter().map(|part| slow[part].as_u64().unwrap()).sum();
    assert!(slow["total_us"].as_u64().unwrap().abs_diff(sum) < 4, "{slow}");
    slow
}

#[test]
fn a_slow_write_names_the_disk_or_the_follower_and_a_long_poll_is_not_slow() {
    let cluster =
        Layout::separate(3, 1).with("replica.straggler.time.max.ms=60000").gated().start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.connect(1).produce("orders", 0, ALL, &["first"]).unwrap();
    check_blame(&cluster, (1, "orders"), |it| _ = it.produce("orders", 0, ALL, &["late"]).unwrap());
    let text = cluster.run("top slow --match writer-3").stdout;
    assert!(text.contains(" on 3 ") && text.contains("orders-0"), "{text}");

    // Neither is the request that waits behind it.
    let mut poller = connect_named(&cluster, 1, "poller");
    let fetch = fetch_request("orders", 0, 4, 2 * STALL);
    let ids = [poller.send(BY_NAME, &fetch), poller.send(1, &MetadataRequest::default())];
    let [fetch_id, metadata_id] = ids.map(Result::unwrap);
    poller.receive::<FetchRequest>(BY_NAME, fetch_id).unwrap();
    poller.receive::<MetadataRequest>(1, metadata_id).unwrap();
    let top = cluster.run_json("top --match poller");
    assert_eq!(totals(&top["clients"], "poller", ["requests"]), [2]);
    let slow = top["slow_requests"].as_array().unwrap();
    assert!(slow.iter().all(|it| it["total_us"].as_u64().unwrap() < 2 * LONG_US), "{slow:?}");
}

#[test]
fn throttled_time_is_counted_for_the_client_its_user_and_its_topic() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.run("quotas --client greedy --producer-byte-rate 1000");
    let mut greedy = connect_named(&cluster, 1, "greedy");
    let batch = batch_of(&[&"x".repeat(100_000)]);
    let request = produce_request("orders", 0, ALL, batch);
    let told_ms = wait_for("the quota applies", || {
        Some(greedy.call(BY_NAME, &request).throttle_time_ms as u64).filter(|&ms| ms > 0)
    });
    let top = cluster.run_json("top --sort throttled");
    for (list, name) in [("clients", "greedy"), ("users", "User:ANONYMOUS"), ("topics", "orders")] {
        assert_eq!(top[list]["rows"][0]["name"], name);
        assert_eq!(totals(&top[list], name, ["throttled_us"])[0] / 1000, told_ms, "{list}");
    }
}

#[test]
fn a_share_consumer_counts_the_records_that_it_acquires() {
    let cluster = Layout::combined(1).with("offsets.topic.num.partitions=1").start();
    cluster.create_topic("jobs", 1, 1, &[]);
    cluster.connect(1).produce("jobs", 0, ALL, &["a", "b", "c"]).unwrap();
    cluster.run("configs --alter --group queue --add-config share.auto.offset.reset=earliest");
    cluster.run("consume --share --group queue --topic jobs --max-messages 3");
    let topics = &cluster.run_json("top topics")["topics"];
    let bytes = batch_of(&["a", "b", "c"]).len() as u64;
    assert_eq!(totals(topics, "jobs", ["records_out", "bytes_out"]), [3, bytes]);
}

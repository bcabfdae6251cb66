//! Changing and inspecting a running cluster.

use kafka_protocol::ResponseError::{MessageTooLarge, NotEnoughReplicas};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeLogDirsRequest, DescribeTopicPartitionsRequest,
};
use serde_json::{Value, json};

use crate::support::{Cluster, Layout, Partition, batch_of, corelane, topic_name, wait_until};

/// Runs a command line against one broker, and returns its output or else its complaint.
fn run(cluster: &Cluster, broker: i32, line: &str) -> Result<String, String> {
    let mut command = corelane(&line.split(' ').collect::<Vec<_>>());
    let output = command.args(["--bootstrap-server", &cluster.address(broker)]).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn each_level_of_a_setting_reaches_live_logs_and_survives_a_restart() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("t", 2, 1, &[]);
    let large = "x".repeat(500);
    let expect = |cluster: &Cluster, error| {
        for partition in 0..2 {
            wait_until("the partition's shard obeys the limit", || {
                cluster.connect(1).produce("t", partition, -1, &[&large]).err() == error
            });
        }
    };
    for (change, error) in [
        ("--broker-defaults --add-config message.max.bytes=100", Some(MessageTooLarge)),
        ("--broker 1 --add-config message.max.bytes=2000", None),
        ("--topic t --add-config max.message.bytes=300,flush.ms=5", Some(MessageTooLarge)),
        ("--topic t --delete-config flush.ms", Some(MessageTooLarge)),
    ] {
        run(&cluster, 1, &format!("configs --alter {change}")).unwrap();
        expect(&cluster, error);
    }
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(
        run(&cluster, 1, "configs --describe --entity-type topics").unwrap(),
        "Dynamic configs for topic t are:\n  max.message.bytes=300 sensitive=false synonyms={\
         DYNAMIC_TOPIC_CONFIG:max.message.bytes=300, DYNAMIC_BROKER_CONFIG:message.max.bytes=2000, \
         DYNAMIC_DEFAULT_BROKER_CONFIG:message.max.bytes=100, \
         DEFAULT_CONFIG:message.max.bytes=1048588}\n"
    );
    let brokers = run(&cluster, 1, "configs --describe --entity-type brokers --json").unwrap();
    let brokers: Value = serde_json::from_str(&brokers).unwrap();
    let summary = |each: &Value| json!([each["entity_name"], each["configs"][0]["value"]]);
    assert_eq!(
        [&brokers[0], &brokers[1]].map(summary),
        [json!(["1", "2000"]), json!([null, "100"])]
    );
    assert_eq!(
        cluster.run_json("configs --alter --topic t --delete-config max.message.bytes"),
        json!({"entity_type": "topics", "entity_name": "t", "changes": {"max.message.bytes": null}})
    );
    expect(&cluster, None);

    for (line, complaint) in [
        ("--broker 1 --add-config node.id=2", "while the broker runs"),
        ("--broker 7 --add-config message.max.bytes=1", "broker 7 is not running"),
        ("--topic t --add-config flush.mss=1", "did you mean flush.ms?"),
        ("--entity-type topics --add-config flush.ms=1", "needs --entity-name"),
    ] {
        let said = run(&cluster, 1, &format!("configs --alter {line}")).unwrap_err();
        assert!(said.contains(complaint), "{line}: {said}");
    }
}

#[test]
fn lowering_min_isr_lets_a_lone_leader_take_writes() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic("t", 1, 2, &["min.insync.replicas=2"]);
    let leader = cluster.leader("t", 0);
    let follower = 3 - leader;
    cluster.kill(follower);
    cluster.wait_for_partition("t", 0, "the follower is out", |state| state.isr == [leader]);
    let mut client = cluster.connect(leader);
    wait_until("writes are refused", || {
        client.produce("t", 0, -1, &["a"]) == Err(NotEnoughReplicas)
    });

    let request = DescribeTopicPartitionsRequest::default();
    let partition = client.call(0, &request).topics.remove(0).partitions.remove(0);
    assert_eq!(partition.eligible_leader_replicas.unwrap(), [follower]);
    assert_eq!(partition.offline_replicas, [follower]);
    let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
    let brokers = client.call(2, &request).brokers;
    assert_eq!(brokers.iter().map(|b| b.is_fenced).collect::<Vec<_>>(), [leader != 1, leader != 2]);

    run(&cluster, leader, "configs --alter --topic t --add-config min.insync.replicas=1").unwrap();
    wait_until("writes are taken", || client.produce("t", 0, -1, &["b"]).is_ok());
}

#[test]
fn added_partitions_replicate_and_show_their_size() {
    let cluster = Layout::separate(2, 1).start();
    ["log-a", "log-b", "other"].into_iter().for_each(|name| cluster.create_topic(name, 1, 2, &[]));
    let grown = run(&cluster, 2, "topics --alter --topic log-.* --partitions 3 --json").unwrap();
    let expected = ["log-a", "log-b"].map(|name| json!({"topic": name, "partition_count": 3}));
    assert_eq!(grown.parse::<Value>().unwrap(), json!(expected));
    let line = "topics --alter --topic log-a --partitions 4 --replica-assignment 1:2,1:2,1:2,2:1";
    run(&cluster, 2, line).unwrap();
    assert!(run(&cluster, 2, line).unwrap_err().contains("can only grow"));
    let last = cluster.wait_for_partition("log-a", 3, "it is whole", Partition::is_whole);
    assert_eq!(last.replicas, [2, 1]);
    wait_until("the new partition takes a write", || {
        cluster.connect(2).produce("log-a", 3, -1, &["record"]).is_ok()
    });

    let sizes = |topics| {
        let request = DescribeLogDirsRequest::default().with_topics(topics);
        let directory = cluster.connect(1).call(4, &request).results.remove(0);
        assert!(directory.log_dir.ends_with("/node-1"));
        assert!((1..=directory.total_bytes).contains(&directory.usable_bytes));
        let topics = directory.topics.iter().map(|topic| {
            let sizes: Vec<_> = topic.partitions.iter().map(|p| p.partition_size).collect();
            format!("{}{sizes:?}", topic.name.0)
        });
        topics.collect::<Vec<_>>().join(" ")
    };
    let bytes = batch_of(&["record"]).len();
    assert_eq!(sizes(None), format!("log-a[0, 0, 0, {bytes}] log-b[0, 0, 0] other[0]"));
    let wanted = DescribableLogDirTopic::default().with_topic(topic_name("log-a"));
    assert_eq!(sizes(Some(vec![wanted.with_partitions(vec![3, 9])])), format!("log-a[{bytes}]"));
    assert_eq!(sizes(Some(Vec::new())), "");
}

#[test]
fn configs_leaves_out_a_broker_that_has_just_been_fenced() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("t", &[1, 2], &[]);
    cluster.kill(2);
    cluster.wait_for_isr("t", &[1]);
    let complaint = run(&cluster, 1, "configs --describe --broker 2").unwrap_err();
    assert!(complaint.contains("broker 2 is not running; these are: [1]"), "{complaint}");
}

#[test]
fn a_file_of_offsets_is_used_whole_or_not_at_all() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 2, 1, &[]);
    cluster.run_with_input("produce --topic orders", &"order\n".repeat(20));
    let reset = |groups: &str, bytes: &[u8]| {
        let path = cluster.scratch.join("plan.csv");
        std::fs::write(&path, bytes).unwrap();
        let flags = format!("{groups} --execute --from-file {}", path.display());
        run(&cluster, 1, &format!("groups --reset-offsets {flags}"))
    };
    let committed = |group: &str| {
        let rows = cluster.run_json(&format!("groups --describe --group {group}"));
        [0, 1].map(|at| rows[at]["current_offset"].as_i64().unwrap())
    };
    let both = "--group a --group b";
    reset(both, "\u{feff}a,orders,0,1\r\nb,orders,0,2\r\norders,1,3".as_bytes()).unwrap();
    assert_eq!(["a", "b"].map(committed), [[1, 3], [2, 3]]);

    for bad in ["orders,0,\"1,200\"", "c,orders,0,9"] {
        let error = reset(both, format!("orders,1,9\n{bad}\n").as_bytes()).unwrap_err();
        assert!(error.contains(&format!("line 2 ({bad})")), "{error}");
    }
    assert!(reset(both, b"a,orders,0,9").unwrap_err().contains("is for group \"b\""));
    let error = reset(both, b"orders,0,9\norders,2,9").unwrap_err();
    assert!(error.contains("partition 2 of topic \"orders\": it does not exist"), "{error}");
    let utf_16 = "\u{feff}b,orders,1,4".encode_utf16().flat_map(u16::to_le_bytes);
    reset("--all-groups", &utf_16.collect::<Vec<_>>()).unwrap();
    cluster.run("groups --reset-offsets --group a --group a --all-topics --shift-by 1 --execute");
    assert_eq!(["a", "b"].map(committed), [[2, 4], [2, 4]]);
}

#[test]
fn a_line_of_a_settings_file_that_another_replaces_is_named() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let path = cluster.scratch.join("twice.properties");
    std::fs::write(&path, "retention.ms=1000\nretention.ms=2000\n").unwrap();
    let path = path.display();
    let error =
        cluster.refusal(&format!("configs --alter --topic orders --add-config-file {path}"));
    let warning = cluster.run(&format!("topics --list --command-config {path}")).stderr;
    for message in [error, warning] {
        assert!(message.contains("set twice") && message.contains("line 1"), "{message}");
    }
}

//! `corelane produce` and `corelane consume`.

use std::collections::BTreeMap;

use crate::support::{Layout, Record, numbered, wait_until};

#[test]
fn keyed_lines_go_where_the_java_partitioner_puts_them_and_stay_in_order() {
    let cluster = Layout::combined(3).start();
    cluster.create_topic("ours", 7, 3, &[]);
    cluster.create_topic("theirs", 7, 3, &[]);
    // Every length modulo four, and bytes that are negative in Java.
    let key = |n: usize| format!("{}{}", ["k", "ké", "key", "鍵"][n % 4], n % 150);
    let pairs: Vec<_> = (0..900).map(|n| (key(n), format!("value:{n}"))).collect();

    let lines: String = pairs.iter().map(|(key, value)| format!("{key}:{value}\n")).collect();
    let produce = "produce --topic ours --property parse.key=true --property key.separator=:";
    cluster.run_with_input(produce, &lines);
    let reference = cluster.producer(&["partitioner=murmur2", "enable.idempotence=true"]);
    pairs.iter().for_each(|(key, value)| reference.send("theirs", None, Some(key), value));
    let mut expected = BTreeMap::<i32, Vec<Record>>::new();
    for record in reference.flush().into_iter().map(Result::unwrap) {
        expected.entry(record.partition).or_default().push(record);
    }

    assert_eq!(expected.len(), 7);
    for (partition, records) in expected {
        assert_eq!(cluster.records("ours", partition), records);
    }
}

#[test]
fn line_ends_and_a_byte_order_mark_do_not_reach_the_records() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.run_with_input("produce --topic orders", "\u{feff}one\rtwo\r\nthree\nfour\r");
    assert_eq!(cluster.values("orders", 0), ["one", "two", "three", "four"]);
}

#[test]
fn keyless_lines_go_round_robin() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 3, 1, &[]);
    let lines = numbered("order", 0..30);
    cluster.run_with_input("produce --topic orders", &lines.join("\n"));
    let mut partitions: Vec<_> = (0..3).map(|index| cluster.values("orders", index)).collect();
    partitions.sort();
    for (turn, values) in partitions.into_iter().enumerate() {
        assert_eq!(values, lines.iter().skip(turn).step_by(3).cloned().collect::<Vec<_>>());
    }
}

#[test]
fn consume_prints_what_its_flags_ask_for() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let produce = "produce --topic orders --property parse.key=true --compression-codec lz4";
    cluster.run_with_input(produce, "a\tone\nb\ttwo\nc\tthree\n");
    for (flags, printed) in [
        ("--from-beginning --max-messages 3", "one\ntwo\nthree\n"),
        ("--from-beginning --max-messages 1 --property print.key=true", "a\tone\n"),
        (
            "--partition 0 --offset 1 --max-messages 2 --property print.key=true \
             --property print.offset=true --property key.separator=|",
            "Offset:1|b|two\nOffset:2|c|three\n",
        ),
    ] {
        assert_eq!(cluster.run(&format!("consume --topic orders {flags}")).stdout, printed);
    }
}

#[test]
fn consume_follows_a_partition_to_its_next_leader() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let mut consume =
        cluster.spawn_tool("consume --topic orders --from-beginning --max-messages 2", "");
    cluster.run_with_input("produce --topic orders", "before\n");
    wait_until("the first line is printed", || consume.stdout() == "before\n");
    cluster.kill(1);
    cluster.run_with_input("produce --topic orders", "after\n");
    assert!(consume.wait_exit().success());
    assert_eq!(consume.stdout(), "before\nafter\n");
}

#[test]
fn consume_reads_every_topic_that_matches_alone_or_in_a_group() {
    let cluster = Layout::combined(1).start();
    let write = |topic: &str, lines: &str| {
        cluster.run_with_input(&format!("produce --topic {topic}"), lines);
    };
    for topic in ["eu.orders", "us.orders", "us.orders.old"] {
        cluster.create_topic(topic, 2, 1, &[]);
        write(topic, "a\nb\n");
    }
    let read = |flags: &str| {
        let line = "consume --include ..[.]orders --isolation-level read_committed --json";
        let printed = cluster.run(&format!("{line} --from-beginning {flags}")).stdout;
        let records = printed.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
        let mut seen: Vec<_> = records.map(|r| format!("{}{}", r["topic"], r["value"])).collect();
        seen.sort();
        seen.join(" ").replace('"', "")
    };
    let all = "eu.ordersa eu.ordersb us.ordersa us.ordersb";
    assert_eq!(read("--max-messages 4"), all);
    assert_eq!(read("--max-messages 4 --group g"), all);
    write("eu.orders", "c\n");
    write("us.orders", "d\n");
    assert_eq!(read("--max-messages 2 --group g"), "eu.ordersc us.ordersd");

    assert!(cluster.run("groups --validate-regex ..[.]orders").stdout.contains("is valid"));
    assert!(cluster.refusal("groups --validate-regex a)(b").contains("not a regular expression"));
}

#[test]
fn a_member_reads_a_topic_that_is_made_again_from_its_beginning() {
    let cluster = Layout::combined(1).start();
    for topic in ["a1", "a2"] {
        cluster.create_topic(topic, 1, 1, &[]);
    }
    let mut consume = cluster.spawn_tool("consume --include a. --group g --from-beginning", "");
    cluster.run_with_input("produce --topic a2", "old\n");
    wait_until("it reads", || consume.stdout() == "old\n");
    cluster.run("topics --delete --topic a2");
    // By the second of these, a fetch has failed and it has looked at the topics again.
    for line in ["one\n", "two\n"] {
        cluster.run_with_input("produce --topic a1", line);
        wait_until("it reads on", || consume.stdout().ends_with(line));
    }
    cluster.create_topic("a2", 1, 1, &[]);
    cluster.run_with_input("produce --topic a2", "new\nnewer\n");
    wait_until("it reads the new topic", || consume.stdout().ends_with("newer\n"));
    assert_eq!((&*consume.stdout(), consume.exit_status()), ("old\none\ntwo\nnew\nnewer\n", None));
}

#[test]
fn settings_come_from_files_and_flags_win_over_them() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let file = |name: &str, text: &str| {
        std::fs::write(cluster.scratch.join(name), text).unwrap();
        cluster.scratch.join(name).display().to_string()
    };
    let shared = "\u{feff}group.id=g\r\nauto.offset.reset=earliest\r\nlinger.ms=5\r\nacks=none\r\n";
    let (shared, keyed) =
        (file("shared", shared), file("keyed", "parse.key=true\nkey.separator=\\t"));
    let produce = format!("produce --topic orders --producer.config {shared}");
    assert!(cluster.refusal(&produce).contains("--command-config acks cannot be"));
    let produce = format!("{produce} --command-property acks=1 --reader-config {keyed}");
    cluster.run_with_input(&produce, "k\tv\n");

    let format = file("format", "print.key=true\nkey.separator=-\nline.separator=\\n");
    let consume = format!(
        "consume --topic orders --max-messages 1 --command-config {shared} \
         --formatter-config {format} --property key.separator=:"
    );
    assert_eq!(cluster.run(&consume).stdout, "k:v\n");
    assert_eq!(cluster.run(&format!("{consume} --partition 0")).stdout, "k:v\n");
    assert_eq!(cluster.run(&format!("groups --list --command-config {shared}")).stdout, "g\n");
}

#[test]
fn a_key_that_changes_what_is_written_or_read_is_obeyed_or_refused() {
    let cluster = Layout::combined(1).with("group.initial.rebalance.delay.ms=0").start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.run_with_input("produce --topic orders", "one\ntwo\n");
    let with = |command: &str, setting: &str| {
        let path = cluster.scratch.join("client.properties");
        std::fs::write(&path, setting).unwrap();
        format!("{command} --command-config {}", path.display())
    };
    let consume = "consume --include orders --group g --from-beginning --max-messages 1";
    for _ in 0..2 {
        assert_eq!(cluster.run(&with(consume, "enable.auto.commit=false")).stdout, "one\n");
    }
    for (command, key, value) in [
        ("produce --topic orders", "partitioner.class", "com.example.ByRegion"),
        ("produce --topic orders", "partitioner.ignore.keys", "true"),
        (consume, "interceptor.classes", "com.example.Decrypt"),
        (consume, "exclude.internal.topics", "false"),
        (consume, "group.instance.id", "one"),
    ] {
        let error = cluster.refusal(&with(command, &format!("{key}={value}")));
        assert!(error.contains(&format!("--command-config has {key}, but")), "{error}");
    }
}

#[test]
fn groups_gives_up_on_a_coordinator_after_its_timeout() {
    let cluster = Layout::combined(1).with("offsets.topic.replication.factor=3").start();
    let error = cluster.refusal("groups --describe --group g --timeout 50");
    assert!(error.contains("gave up") && !error.contains("after 30."), "{error}");
}

#[test]
fn a_topic_is_found_by_its_id() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("a", 1, 1, &[]);
    cluster.create_topic("b", 1, 1, &[]);
    let described = cluster.run_json("topics --describe --topic b");
    let id = described[0]["topic_id"].as_str().unwrap();
    assert_eq!(cluster.run_json(&format!("topics --describe --topic-id {id}")), described);
    assert!(cluster.refusal("topics --describe --topic-id x").contains("no topic has"));
}

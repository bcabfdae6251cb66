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

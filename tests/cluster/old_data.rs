//! Every version opens the data directory in `tests/fixtures/data-format-1.tar.gz`.
//!
//! That archive never changes. A new format gets one of its own, made by the ignored test here.

use std::fs;
use std::process::Command;

use corelane::config::allowed_cores;
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;

use crate::retention::delete_records;
use crate::support::{ALL, Cluster, EARLIEST, Layout, now_ms, numbered, wait_until};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/data-format-1.tar.gz");
const PRODUCER: i64 = 0;

/// Nothing expires, however old the archive grows.
fn node() -> Cluster {
    Layout::combined(1)
        .with("log.retention.ms=-1")
        .with(&format!("offsets.retention.minutes={}", i32::MAX))
        .with("offsets.topic.num.partitions=1")
        .with("shard.memory.bytes=16777216")
        .stopped()
}

fn tar(cluster: &Cluster, arguments: &[&str]) {
    let status = Command::new("tar").current_dir(cluster.scratch.path()).args(arguments).status();
    assert!(status.unwrap().success());
}

/// Sends the record `order-<sequence>`.
fn send(cluster: &Cluster, sequence: i32) -> Result<i64, ResponseError> {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.producer(PRODUCER, 0, sequence);
    builder.push(now_ms(), None, Some(format!("order-{sequence}").as_bytes()), &[]);
    cluster.connect_leader("orders", 0).produce_batch("orders", 0, ALL, builder.finish())
}

/// Large enough to bypass it.
fn past_the_journal() -> String {
    "x".repeat(200_000)
}

fn prices(cluster: &Cluster) -> Vec<String> {
    let records = cluster.records("prices", 0).into_iter();
    records.map(|r| format!("{}:{}={}", r.offset, r.key.unwrap(), r.value)).collect()
}

fn consume_one(cluster: &Cluster, group: &str) -> String {
    let line = format!("consume --topic orders --group {group} --from-beginning --max-messages 1");
    cluster.run(&line).stdout.trim().to_owned()
}

#[test]
fn a_data_directory_of_format_1_opens_with_all_that_it_holds() {
    let mut cluster = node();
    tar(&cluster, &["-xzf", ARCHIVE, "--no-same-owner"]);
    cluster.set(1, &format!("shard.cores={}", allowed_cores()[0]));
    cluster.start(1);

    assert_eq!(cluster.values("orders", 0), numbered("order", 1..6));
    assert_eq!(cluster.connect(1).offset_at("orders", 0, EARLIEST).unwrap().0, 1);
    assert_eq!(prices(&cluster), ["1:pear=1", "3:apple=3"]);
    assert_eq!(cluster.values("recent", 1), ["only in the journal"]);
    assert!(cluster.values("recent", 0) == [past_the_journal()]);
    assert_eq!(cluster.run("topics --list --exclude-internal").stdout, "orders\nprices\nrecent\n");
    let settings = cluster.run("configs --describe --topic prices").stdout;
    assert!(settings.contains("cleanup.policy=compact"), "{settings}");
    assert!(settings.contains("max.message.bytes=100299"), "{settings}");

    // The checkpoint knows of the first, and the journal of the second.
    assert_eq!([3, 5, 6].map(|sequence| send(&cluster, sequence)), [Ok(3), Ok(5), Ok(6)]);
    assert_eq!(
        [consume_one(&cluster, "early"), consume_one(&cluster, "late")],
        ["order-1", "order-2"]
    );
    assert!(!cluster.process(1).stderr().contains("ERROR"));
}

#[test]
#[ignore = "writes the archive of a new format"]
fn write_archive() {
    assert!(!fs::exists(ARCHIVE).unwrap(), "give a new format an archive of its own");
    let mut cluster = node();
    cluster.set(1, "log.cleaner.backoff.ms=50");
    cluster.start(1);
    let data = cluster.data_dir(1);
    cluster.create_topic("orders", 1, 1, &["segment.ms=1000"]);
    cluster.create_topic("doomed", 1, 1, &[]);
    let compacted = ["cleanup.policy=compact", "segment.ms=1000", "min.cleanable.dirty.ratio=0"];
    cluster.create_topic("prices", 1, 1, &compacted);
    // Enough changes for a snapshot of the metadata, and some after it.
    for bytes in 100_000..100_300 {
        cluster
            .run(&format!("configs --alter --topic prices --add-config max.message.bytes={bytes}"));
    }
    (0..4).for_each(|sequence| assert_eq!(send(&cluster, sequence), Ok(sequence.into())));
    assert_eq!(consume_one(&cluster, "early"), "order-0");
    let producer = cluster.producer(&[]);
    for (key, value) in [("apple", "1"), ("pear", "1"), ("apple", "2"), ("apple", "3")] {
        producer.send("prices", Some(0), Some(key), value);
        assert!(producer.flush()[0].is_ok());
    }
    wait_until("the topic is compacted", || prices(&cluster).len() == 2);
    let written = std::time::SystemTime::now();
    wait_until("every shard has made a checkpoint since", || {
        let files = fs::read_dir(data.join("checkpoint")).unwrap().flatten();
        let times = files.filter_map(|file| file.metadata().ok()?.modified().ok());
        times.filter(|&time| time > written).count() >= allowed_cores().len().min(2)
    });

    (4..6).for_each(|sequence| assert_eq!(send(&cluster, sequence), Ok(sequence.into())));
    assert_eq!(delete_records(&mut cluster.connect(1), 2, 0, 1), Ok(1));
    assert_eq!(consume_one(&cluster, "late"), "order-1");
    cluster.run("topics --delete --topic doomed");
    cluster.create_topic("recent", 2, 1, &[]);
    producer.write("recent", 1, &["only in the journal"]);
    producer.write("recent", 0, &[past_the_journal()]);
    cluster.kill(1);
    assert!(data.join("quorum/snapshot").exists());
    let anonymous = ["--owner=0", "--group=0", "--numeric-owner", "--exclude=ballast"];
    tar(&cluster, &[&anonymous[..], &["-czf", ARCHIVE, "node-1"]].concat());
}

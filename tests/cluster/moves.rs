//! Replicas that move between the shards and the directories of running nodes.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use corelane::config::allowed_cores;
use serde_json::Value;

use crate::support::{Cluster, Layout, numbered, padded, wait_until};
use crate::transactions::clients::{abort, begin, commit};
use crate::transactions::{read, small};

pub const THROTTLE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";

fn with_two_directories(nodes: i32) -> Layout {
    assert!(allowed_cores().len() > 1, "these tests need two shards");
    let own = |it: Layout, id| it.with_on(id, &format!("log.dirs=node-{id}-a,node-{id}-b"));
    (1..=nodes).fold(small(Layout::combined(nodes)), own)
}

impl Cluster {
    /// The row of a broker's replica of partition 0.
    fn replica(&self, topic: &str, broker: i32) -> Value {
        self.run_json(&format!("replicas list --topic {topic} --broker {broker}"))[0].take()
    }

    fn move_to_other_shard(&self, topic: &str, broker: i32) -> u64 {
        let shard = 1 - self.replica(topic, broker)["shard"].as_u64().unwrap();
        let line = format!("replicas move --topic {topic} --partition 0 --shard {shard}");
        let rows = self.run_json(&line);
        assert!(rows.as_array().unwrap().iter().all(|row| row["shard"] == shard), "{rows}");
        shard
    }

    /// The directory that has the replica, and the other one.
    fn present_and_other(&self, topic: &str, broker: i32) -> [String; 2] {
        let present = self.replica(topic, broker)["log_dir"].as_str().unwrap().to_owned();
        let (stem, last) = present.split_at(present.len() - 1);
        let other = format!("{stem}{}", if last == "a" { "b" } else { "a" });
        [present, other]
    }

    fn ask_for_directory(&self, topic: &str, broker: i32, path: &str) {
        let target = format!("--broker {broker} --log-dir {path}");
        self.run(&format!("replicas move --topic {topic} --partition 0 {target}"));
    }

    fn wait_for_directory(&self, topic: &str, broker: i32, path: &str) {
        wait_until("the replica has moved", || self.replica(topic, broker)["log_dir"] == path);
    }

    fn move_to_other_directory(&self, topic: &str, broker: i32) {
        let [_, other] = self.present_and_other(topic, broker);
        self.ask_for_directory(topic, broker, &other);
        self.wait_for_directory(topic, broker, &other);
    }
}

/// The directories of `orders`, future ones included.
fn copies_in(root: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("orders")).collect()
}

/// Ends the producer even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn under_load_no_record_is_lost_or_repeated_and_no_replica_leaves_the_isr() {
    let mut cluster = with_two_directories(3).with("shard.background.percent=100").start();
    cluster.create_topic_on("orders", &[1, 2, 3], &["segment.bytes=1048576"]);
    // It is not idempotent, so a batch that was stored and then refused would be there twice.
    let plain = cluster.producer(&["max.in.flight=1", "linger.ms=1"]);
    let idempotent = cluster.producer(&["enable.idempotence=true", "linger.ms=0"]);
    let (is_over, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let values = |prefix, rounds: std::ops::Range<usize>| {
        padded(prefix, rounds.start * 10..rounds.end * 10, 200)
    };
    let consumer = cluster.consumer("orders", 0);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let round = rounds.fetch_add(1, Relaxed);
                for (producer, prefix) in [(&plain, "p"), (&idempotent, "i")] {
                    let batch = values(prefix, round..round + 1);
                    batch.iter().for_each(|value| producer.send("orders", Some(0), None, value));
                }
                thread::sleep(Duration::from_millis(5));
            }
        });
        for broker in [1, 2, 1] {
            for is_disk in [false, true] {
                let before = idempotent.delivered();
                wait_until("records flow", || idempotent.delivered() > before + 200);
                match is_disk {
                    true => cluster.move_to_other_directory("orders", broker),
                    false => drop(cluster.move_to_other_shard("orders", broker)),
                }
            }
        }
    });
    assert!([plain.flush(), idempotent.flush()].concat().iter().all(Result::is_ok));
    let rounds = rounds.into_inner();
    let followed: Vec<_> = consumer.read(rounds * 20).into_iter().map(|it| it.value).collect();
    let of = |prefix| followed.iter().filter(move |value| value.starts_with(prefix));
    assert!(of("i").eq(&values("i", 0..rounds)));
    // librdkafka queues a second request behind the one in flight, and sends it before the retry.
    assert!(of("p").collect::<BTreeSet<_>>() == values("p", 0..rounds).iter().collect());
    for node in 1..=3 {
        assert!(!cluster.process(node).stderr().contains("orders-0: ISR [1, 2, 3] ->"));
    }
    let places = |cluster: &Cluster| cluster.run_json("replicas list --topic orders");
    let before = places(&cluster);
    cluster.kill_all();
    cluster.start_all();
    assert!(cluster.values("orders", 0) == followed);
    assert_eq!(places(&cluster), before);
}

#[test]
fn open_transactions_and_their_coordinators_move_too() {
    let cluster = with_two_directories(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let producer = begin(&cluster, &[]);
    let move_all = |topics: &[&str]| {
        for topic in topics {
            cluster.move_to_other_shard(topic, 1);
            cluster.move_to_other_directory(topic, 1);
        }
    };
    producer.write("orders", 0, &["aborted"]);
    move_all(&["orders"]);
    abort(&producer);
    producer.write("orders", 0, &["first"]);
    move_all(&["orders", "__transaction_state"]);
    assert!(read(&cluster, ("orders", 0), "read_committed").is_empty());
    producer.write("orders", 0, &["second"]);
    commit(&producer).unwrap();

    let consume = "consume --topic orders --group billing --from-beginning --max-messages 1 \
                   --isolation-level read_committed";
    assert_eq!(cluster.run(consume).stdout, "first\n");
    move_all(&["__consumer_offsets"]);
    assert_eq!(cluster.run(consume).stdout, "second\n");
}

#[test]
fn a_node_that_was_down_moves_its_replica_when_it_starts() {
    let mut cluster = with_two_directories(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let values = numbered("order", 0..10);
    cluster.producer(&[]).write("orders", 0, &values);
    cluster.kill(3);
    cluster.wait_for_isr("orders", &[1, 2]);
    let shard = cluster.move_to_other_shard("orders", 1);
    cluster.start(3);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
    assert_eq!(cluster.replica("orders", 3)["shard"], shard);
    assert!(cluster.process(3).stderr().contains(&format!("orders-0: has moved to shard {shard}")));

    let line = "replicas move --topic orders --partition";
    assert!(cluster.refusal(&format!("{line} 0 --shard 2")).contains("only shards 0 to 1"));
    assert!(cluster.refusal(&format!("{line} 1 --shard 0")).contains("only partitions 0 to 0"));
    let elsewhere = format!("{line} 0 --broker 1 --log-dir /elsewhere");
    assert!(cluster.refusal(&elsewhere).contains("its log.dirs are"));
}

#[test]
fn a_throttled_move_can_be_cancelled_and_goes_on_after_a_restart() {
    let mut cluster = with_two_directories(1).start();
    cluster.create_topic("orders", 1, 1, &["segment.bytes=1048576"]);
    let values = padded("order", 0..3000, 1000);
    cluster.producer(&[]).write("orders", 0, &values);
    cluster.run(&format!("configs --alter --broker 1 --add-config {THROTTLE}=20000"));
    let [present, other] = &cluster.present_and_other("orders", 1);
    let wait_for_copy = |cluster: &Cluster| {
        wait_until("the copy grows", || {
            cluster.replica("orders", 1)["copied_bytes"].as_u64().is_some_and(|bytes| bytes > 0)
        });
        assert_eq!(cluster.replica("orders", 1)["moving_to"], **other);
    };
    cluster.ask_for_directory("orders", 1, other);
    wait_for_copy(&cluster);
    cluster.ask_for_directory("orders", 1, present);
    assert!(cluster.replica("orders", 1)["moving_to"].is_null());
    wait_until("the copy is removed", || copies_in(other).is_empty());

    cluster.ask_for_directory("orders", 1, other);
    for restart in [Cluster::kill, Cluster::stop] {
        wait_for_copy(&cluster);
        restart(&mut cluster, 1);
        cluster.start(1);
    }
    cluster.run(&format!("configs --alter --broker 1 --delete-config {THROTTLE}"));
    cluster.wait_for_directory("orders", 1, other);
    wait_until("the old files are removed", || copies_in(present).is_empty());
    assert_eq!(copies_in(other), [PathBuf::from(other).join("orders-0")]);
    assert!(cluster.values("orders", 0) == values);
}

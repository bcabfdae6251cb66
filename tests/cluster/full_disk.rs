//! A disk that fills up.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use kafka_protocol::ResponseError::KafkaStorageError;

use crate::retention::delete_records;
use crate::support::{
    ALL, Cluster, Layout, Process, Scratch, padded, values_in, wait_for, wait_until,
};

const MIB: u64 = 1 << 20;

/// A small file system, which lasts as long as the process whose namespace holds it.
fn small_disk(scratch: &Scratch, bytes: u64) -> (Process, PathBuf) {
    let point = scratch.join("small");
    fs::create_dir(&point).unwrap();
    let script =
        format!("mount -t tmpfs -o size={bytes} small small && echo ready && exec sleep 900");
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &script]).stdin(Stdio::null());
    let mut holder = Process::spawn(scratch, "disk", command);
    holder.wait_ready();
    let path = format!("/proc/{}/root{}", holder.pid(), point.display());
    (holder, path.into())
}

/// Node 1 has 16 MiB in reserve, on a disk of 64 MiB.
fn cramped(layout: Layout) -> (Cluster, Process, PathBuf) {
    let mut cluster = layout.with("shard.memory.bytes=16777216").stopped();
    let (holder, disk) = small_disk(&cluster.scratch, 64 * MIB);
    cluster.set(1, &format!("log.dirs={}/data", disk.display()));
    cluster.set(1, &format!("log.dir.reserved.bytes={}", 16 * MIB));
    cluster.start_all();
    (cluster, holder, disk)
}

/// Writes until the broker refuses, and returns the offset after the last record.
fn write_until_refused(cluster: &Cluster, topic: &str) -> i64 {
    let (mut leader, value) = (cluster.connect_leader(topic, 0), ".".repeat(200_000));
    let refusal = (0..1000).find_map(|_| leader.produce(topic, 0, ALL, &[&value]).err());
    assert_eq!(refusal, Some(KafkaStorageError));
    leader.high_watermark(topic, 0)
}

fn wait_for_room(cluster: &Cluster, topic: &str) -> i64 {
    let mut leader = cluster.connect_leader(topic, 0);
    wait_for("a write is taken", || leader.produce(topic, 0, ALL, &["resumed"]).ok())
}

pub fn take_all_room(disk: &Path) {
    let mut file = File::options().append(true).create(true).open(disk.join("filler")).unwrap();
    let refusal = std::iter::repeat_with(|| file.write_all(&[0; 4096])).find_map(Result::err);
    assert_eq!(refusal.unwrap().kind(), ErrorKind::StorageFull);
}

#[test]
fn below_its_reserve_a_node_refuses_records_and_serves_everything_else() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.producer(&[]).write("orders", 0, &["first", "second"]);
    cluster.kill(1);
    cluster.set(1, &format!("log.dir.reserved.bytes={}", i64::MAX));
    cluster.start(1);
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.produce("orders", 0, ALL, &["refused"]), Err(KafkaStorageError));
    assert!(cluster.process(1).stderr().contains("log.dir.reserved.bytes"));
    assert_eq!(delete_records(&mut leader, 2, 0, 1), Ok(1));
    assert_eq!(cluster.values("orders", 0), ["second"]);
    cluster.run("topics --delete --topic orders");
    wait_until("the files are gone", || !cluster.data_dir(1).join("orders-0").exists());
    cluster.stop(1);
}

#[test]
#[ignore = "needs mount namespaces"]
fn a_disk_that_producers_filled_restarts_and_resumes_once_records_are_deleted() {
    let (mut cluster, _holder, _) = cramped(Layout::combined(1));
    cluster.create_topic("orders", 1, 1, &[&format!("segment.bytes={MIB}")]);
    let end = write_until_refused(&cluster, "orders");
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(cluster.records("orders", 0).len() as i64, end);

    let end = write_until_refused(&cluster, "orders");
    assert_eq!(delete_records(&mut cluster.connect(1), 2, 0, end), Ok(end));
    assert_eq!(wait_for_room(&cluster, "orders"), end);
}

#[test]
#[ignore = "needs mount namespaces"]
fn a_disk_that_another_program_filled_restarts_and_resumes_once_a_topic_is_deleted() {
    let (mut cluster, _holder, disk) = cramped(Layout::combined(1));
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.create_topic("bulk", 1, 1, &[]);
    write_until_refused(&cluster, "bulk");
    let ballast = || fs::metadata(disk.join("data/ballast")).unwrap().len();
    wait_until("the node has given back all that it will", || {
        take_all_room(&disk);
        ballast() == 2 * MIB
    });
    cluster.kill(1);
    take_all_room(&disk);
    cluster.start(1);

    let mut leader = cluster.connect_leader("bulk", 0);
    assert_eq!(leader.produce("bulk", 0, ALL, &["refused"]), Err(KafkaStorageError));
    assert!(!values_in(&leader.fetch("bulk", 0, 0, Duration::ZERO).unwrap()).is_empty());
    cluster.run("topics --delete --topic bulk");
    wait_until("the files are gone", || !disk.join("data/bulk-0").exists());
    fs::remove_file(disk.join("filler")).unwrap();
    assert_eq!(wait_for_room(&cluster, "orders"), 0);
    wait_until("the ballast is back", || ballast() == 4 * MIB);
    cluster.stop(1);
}

#[test]
#[ignore = "needs mount namespaces"]
fn a_leader_whose_disk_fills_hands_over_to_a_replica_with_room() {
    let (cluster, _holder, _) = cramped(Layout::combined(3));
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let values = padded("order", 0..400, 200_000);
    cluster.producer(&["enable.idempotence=true"]).write("orders", 0, &values);
    assert_ne!(cluster.wait_for_isr("orders", &[2, 3]).leader, Some(1));
    assert!(cluster.values("orders", 0) == values);
}

#[test]
#[ignore = "needs mount namespaces"]
fn so_does_one_that_has_no_room_at_all() {
    let (cluster, _holder, disk) = cramped(Layout::separate(3, 1));
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    wait_until("another broker leads", || {
        take_all_room(&disk);
        cluster.leader("orders", 0) != 1
    });
    cluster.producer(&[]).write("orders", 0, &["taken"]);
}

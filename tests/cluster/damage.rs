//! Files that rot, and disks that are replaced.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use kafka_protocol::ResponseError;

use crate::support::{ALL, Cluster, Layout, padded, values_in, wait_until};

const VALUES: [&str; 4] = ["first", "second", "third", "fourth"];

fn segment(cluster: &Cluster, node: i32) -> PathBuf {
    cluster.data_dir(node).join("orders-0/00000000000000000000.log")
}

fn flip(path: PathBuf, value: &str) {
    let bytes = fs::read(&path).unwrap();
    let at = bytes.windows(value.len()).position(|bytes| bytes == value.as_bytes()).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[bytes[at] ^ 1], at as u64).unwrap();
    file.sync_all().unwrap();
}

fn write_one_by_one(cluster: &Cluster) {
    let mut leader = cluster.connect_leader("orders", 0);
    for value in VALUES {
        leader.produce("orders", 0, ALL, &[value]).unwrap();
    }
}

#[test]
fn two_replicas_damaged_in_different_places_repair_each_other() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    write_one_by_one(&cluster);
    cluster.stop(2);
    cluster.stop(1);
    flip(segment(&cluster, 1), "first");
    flip(segment(&cluster, 2), "third");
    cluster.start_all();
    assert_eq!(cluster.wait_for_isr("orders", &[1, 2]).leader, Some(1));

    let mut served = Vec::new();
    wait_until("every record has been served", || {
        let mut leader = cluster.connect_leader("orders", 0);
        let fetched = leader.fetch("orders", 0, served.len() as i64, Duration::ZERO);
        served.extend(fetched.iter().flat_map(values_in));
        served.len() >= VALUES.len()
    });
    assert_eq!(served, VALUES);
    for (node, offset) in [(1, 0), (2, 2)] {
        cluster.wait_for_log(node, &format!("0.log: offsets {offset} to {offset}, at bytes"));
        cluster.wait_for_log(node, "orders-0: repaired");
    }
    cluster.wait_for_isr("orders", &[1, 2]);
    cluster.stop(1);
    cluster.stop(2);
    assert!(cluster.segments(1, "orders", 0)[&0] == cluster.segments(2, "orders", 0)[&0]);
}

#[test]
fn a_sole_copy_with_a_damaged_journal_serves_all_that_is_intact() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.create_topic("other", 1, 1, &[]);
    write_one_by_one(&cluster);
    cluster.connect_leader("other", 0).produce("other", 0, ALL, &["unharmed"]).unwrap();
    cluster.kill(1);
    let _ = fs::remove_file(segment(&cluster, 1));
    let holds_it = |path: &PathBuf| fs::read(path).unwrap().windows(6).any(|b| b == b"second");
    let journals = fs::read_dir(cluster.data_dir(1).join("journal")).unwrap();
    flip(journals.map(|entry| entry.unwrap().path()).find(holds_it).unwrap(), "second");
    cluster.start(1);

    cluster.wait_for_log(1, "offsets 1 to 1, at bytes");
    assert_eq!(cluster.values("other", 0), ["unharmed"]);
    let mut leader = cluster.connect_leader("orders", 0);
    let mut read = |at| leader.fetch("orders", 0, at, Duration::ZERO).map(|data| values_in(&data));
    assert_eq!(read(0).unwrap(), ["first"]);
    assert_eq!(read(1), Err(ResponseError::KafkaStorageError));
    assert_eq!(read(2).unwrap(), ["third", "fourth"]);
    assert_eq!(leader.produce("orders", 0, ALL, &["fifth"]), Ok(4));
}

#[test]
fn a_wiped_node_rejoins_and_refills() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let written = cluster.producer(&[]).write("orders", 0, &padded("order", 0..500, 5000));
    cluster.kill(1);
    fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    cluster.wait_for_isr("orders", &[2, 3]);
    cluster.start(1);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
    assert!(cluster.records("orders", 0) == written);
    cluster.assert_same_segments("orders", &[1, 2, 3]);
    let mut is_told =
        |id| cluster.process(id).stderr().contains("which is filled from the leaders");
    wait_until("the active controller logs the refill", || (1..=3).any(&mut is_told));
}

#[test]
fn damage_in_a_segment_that_nobody_reads_is_found_and_repaired() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &["segment.ms=1"]);
    write_one_by_one(&cluster);
    cluster.stop(2);
    let whole = fs::read(segment(&cluster, 2)).unwrap();
    flip(segment(&cluster, 2), "first");
    cluster.start(2);
    cluster.wait_for_log(2, "orders-0: repaired");
    wait_until("the file is whole", || fs::read(segment(&cluster, 2)).unwrap() == whole);
    cluster.wait_for_isr("orders", &[1, 2]);
}

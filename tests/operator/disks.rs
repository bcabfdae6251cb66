//! Several directories in `log.dirs`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use corelane::config::allowed_cores;
use kafka_protocol::ResponseError::KafkaStorageError;
use kafka_protocol::messages::DescribeLogDirsRequest;

use crate::dump::{dump, of_type};
use crate::support::{
    ALL, BY_NAME, Cluster, Layout, Process, Scratch, fetch_request, values_in, wait_until,
};

const PARTITIONS: i32 = 6;

/// With one shard, and journal files of 1 MiB.
fn layout(brokers: i32) -> Layout {
    Layout::combined(brokers)
        .with(&format!("shard.cores={}", allowed_cores()[0]))
        .with("shard.memory.bytes=16777216")
        .with("log.dir.reserved.bytes=0")
}

/// Node 1's partitions of `topic`, by the last part of their directory's path.
fn placement(cluster: &Cluster, topic: &str) -> BTreeMap<String, Vec<i32>> {
    let request = DescribeLogDirsRequest::default().with_topics(None);
    let mut placement = BTreeMap::new();
    for result in cluster.connect(1).call(4, &request).results {
        assert!(result.usable_bytes >= 0 && result.total_bytes > 0);
        let topics = result.topics.iter().filter(|found| found.name.as_str() == topic);
        let partitions = topics.flat_map(|topic| &topic.partitions).map(|p| p.partition_index);
        placement.insert(result.log_dir.rsplit('/').next().unwrap().into(), partitions.collect());
    }
    placement
}

fn counts(cluster: &Cluster, topic: &str) -> Vec<usize> {
    placement(cluster, topic).values().map(Vec::len).collect()
}

/// Too small to bypass the journal.
fn value(round: usize, partition: i32) -> String {
    format!("{round}-{partition}-{}", ".".repeat(100_000))
}

fn write_round(cluster: &Cluster, round: usize) {
    for partition in 0..PARTITIONS {
        let mut leader = cluster.connect_leader("orders", partition);
        leader.produce("orders", partition, ALL, &[&value(round, partition)]).unwrap();
    }
}

#[track_caller]
fn assert_holds_rounds(cluster: &Cluster, rounds: usize) {
    for partition in 0..PARTITIONS {
        let written: Vec<_> = (0..rounds).map(|round| value(round, partition)).collect();
        let mut leader = cluster.connect_leader("orders", partition);
        let mut read = Vec::new();
        while read.len() < rounds {
            let request = fetch_request("orders", partition, read.len() as i64, Duration::ZERO);
            let values = values_in(&leader.call(BY_NAME, &request).responses[0].partitions[0]);
            assert!(!values.is_empty(), "partition {partition} ends at {}", read.len());
            read.extend(values);
        }
        assert!(read == written, "partition {partition}");
    }
}

#[test]
fn records_survive_crashes_as_disks_are_added_swapped_and_rebalanced() {
    let mut cluster = layout(1).with("log.dirs=a,b").start();
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.scratch.join(name));
    cluster.create_topic("orders", PARTITIONS, 1, &[]);
    (0..4).for_each(|round| write_round(&cluster, round));
    assert_eq!(counts(&cluster, "orders"), [3, 3]);
    cluster.kill(1);
    for directory in [&a, &b] {
        let journal = dump(&["--json"], &[&directory.join("journal")]).success();
        assert!(of_type(&journal, "entry", "action").contains(&"append".into()), "{directory:?}");
    }
    let all = dump(&["--json", "--summary"], &[&a, &b]).success();
    assert_eq!(of_type(&all, "segment", "records"), [4; PARTITIONS as usize]);

    // The disks trade mount points, and the node gets another core.
    for (from, to) in [(&a, &c), (&b, &a), (&c, &b)] {
        fs::rename(from, to).unwrap();
    }
    let cores: Vec<_> = allowed_cores().iter().take(2).map(usize::to_string).collect();
    cluster.set(1, &format!("shard.cores={}", cores.join(",")));
    cluster.start(1);
    write_round(&cluster, 4);
    let moved = format!("orders-{}", placement(&cluster, "orders")["a"][0]);
    cluster.kill(1);

    cluster.set(1, "log.dirs=c,a,b");
    fs::create_dir(b.join(&moved)).unwrap();
    assert!(cluster.spawn(1).wait_refusal().contains("hold the same partition"));
    fs::remove_dir(b.join(&moved)).unwrap();
    fs::rename(a.join(&moved), c.join(&moved)).unwrap();
    cluster.start(1);
    assert_eq!(counts(&cluster, "orders"), [2, 3, 1]);
    write_round(&cluster, 5);
    assert_holds_rounds(&cluster, 6);
    cluster.create_topic("later", 3, 1, &[]);
    assert_eq!(counts(&cluster, "later"), [1, 0, 2]);

    cluster.run("topics --delete --topic orders");
    wait_until("the partition is removed", || !c.join(&moved).exists());
    cluster.stop(1);
    assert!(!cluster.process(1).stderr().contains("ERROR"));
    dump(&["--summary"], &[&a, &b, &c]).success();
}

#[test]
fn an_emptied_directory_refills_while_the_other_keeps_its_partitions() {
    let mut cluster = layout(3).with_on(1, "log.dirs=a,b").start();
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    write_round(&cluster, 0);
    let before = placement(&cluster, "orders");
    cluster.kill(1);
    cluster.wait_for_isr("orders", &[2, 3]);
    let roots = ["a", "b"].map(|name| cluster.scratch.join(name));
    fs::remove_dir_all(&roots[1]).unwrap();
    dump(&["--summary"], &[&roots[0]]).success();

    cluster.start(1);
    cluster.wait_until_whole("orders");
    assert_eq!(placement(&cluster, "orders"), before);
    cluster.stop(1);
    let all = dump(&["--json", "--summary"], &[&roots[0], &roots[1]]).success();
    assert_eq!(of_type(&all, "segment", "records"), [1; PARTITIONS as usize]);
}

/// Runs `script` as root in new user and mount namespaces, which the machine must allow. Its `$0`
/// is the built binary.
fn with_own_mounts(scratch: &Scratch, script: &str) -> Process {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_corelane"),
    ]);
    Process::spawn(scratch, "mounts", command)
}

#[test]
fn a_disk_below_its_reserve_refuses_only_its_own_partitions() {
    let mut cluster = layout(1).with("log.dir.reserved.bytes=16777216").stopped();
    let script =
        "mkdir small && mount -t tmpfs -o size=40m small small && echo ready && exec sleep 900";
    let mut holder = with_own_mounts(&cluster.scratch, script);
    holder.wait_ready();
    let small = Path::new("/proc").join(holder.pid().to_string()).join("cwd/small");
    cluster.set(1, &format!("log.dirs=large,{}", small.display()));
    cluster.start(1);
    cluster.create_topic("orders", 2, 1, &[]);
    let placement = placement(&cluster, "orders");
    let write = |partition| cluster.connect(1).produce("orders", partition, ALL, &[&value(0, 0)]);
    wait_until("it is full", || write(placement["small"][0]) == Err(KafkaStorageError));
    (0..40).for_each(|offset| assert_eq!(write(placement["large"][0]), Ok(offset)));
}

/// Minor number 0 of the disk's major number is a partition, which has no `queue` in `/sys`.
#[test]
fn a_node_starts_whatever_sys_says_of_its_disk() {
    let scratch = Scratch::new();
    let major = rustix::fs::major(fs::metadata(scratch.path()).unwrap().dev());
    let script = format!(
        "mount -t tmpfs sys /sys/dev/block && mkdir /sys/dev/block/{major}:0 && exec \"$0\" serve \
         --override listeners=PLAINTEXT://127.0.0.1:0 --override log.dirs=data"
    );
    with_own_mounts(&scratch, &script).wait_ready();
    assert!(scratch.join("data/checkpoint/base").exists());
}

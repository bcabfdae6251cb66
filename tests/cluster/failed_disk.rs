//! One of a node's disks fails, hangs, fills up, is missing or is replaced.
//!
//! The ignored tests use ext4 on loop devices, and so need root.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use kafka_protocol::ResponseError::KafkaStorageError;
use kafka_protocol::messages::DescribeLogDirsRequest;

use crate::full_disk::take_all_room;
use crate::monitoring::{address, sum};
use crate::moves::THROTTLE;
use crate::resizing::{FOUR_MORE, PARTITIONS, under_load};
use crate::restores::copy;
use crate::support::{
    ALL, Cluster, Layout, Process, batch_of, corelane, numbered, padded, wait_until,
};

/// `EXT4_IOC_SHUTDOWN`, and its flag that drops all that is not on the device yet.
const SHUT_DOWN: (libc::Ioctl, u32) = (0x8004_587d, 2);

/// An ext4 file system that only this thread and its children see.
struct LoopDisk {
    image: PathBuf,
    point: PathBuf,
    bytes: u64,
}

fn run(program: &str, arguments: &[&str], paths: &[&Path]) {
    let output = Command::new(program).args(arguments).args(paths).output().unwrap();
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
}

impl LoopDisk {
    /// Mounts a new one on the directory `name`.
    fn new(cluster: &Cluster, name: &str) -> Self {
        Self::with_image((cluster.scratch.path(), 128 << 20), cluster, name)
    }

    fn with_image((folder, bytes): (&Path, u64), cluster: &Cluster, name: &str) -> Self {
        // SAFETY: the call takes no pointer.
        let unshared = unsafe { libc::unshare(libc::CLONE_NEWNS) };
        assert_eq!(unshared, 0, "it needs root: {}", io::Error::last_os_error());
        run("mount", &["--make-rprivate", "/"], &[]);
        let (image, point) = (folder.join(format!("{name}.img")), cluster.scratch.join(name));
        fs::create_dir(&point).unwrap();
        let disk = Self { image, point, bytes };
        disk.format();
        disk
    }

    fn format(&self) {
        let _ = fs::remove_file(&self.image);
        File::create(&self.image).unwrap().set_len(self.bytes).unwrap();
        run("mkfs.ext4", &["-q", "-b", "4096", "-m", "0"], &[&self.image]);
        self.mount();
    }

    fn mount(&self) {
        run("mount", &["-o", "loop"], &[&self.image, &self.point]);
    }

    /// Waits until no process has a file open there.
    fn unmount(&self) {
        let umount = || Command::new("umount").arg(&self.point).output().unwrap().status.success();
        wait_until("the disk is let go", umount);
    }

    /// Every call fails with EIO until it is mounted again.
    fn fail(&self) {
        let directory = File::open(&self.point).unwrap();
        // SAFETY: the kernel only reads the flag, which outlives the call.
        assert_eq!(unsafe { libc::ioctl(directory.as_raw_fd(), SHUT_DOWN.0, &SHUT_DOWN.1) }, 0);
    }

    /// Every write waits until the result is dropped.
    fn freeze(&self) -> Frozen<'_> {
        run("fsfreeze", &["--freeze"], &[&self.point]);
        Frozen(&self.point)
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.point).output();
    }
}

/// A process that waits for a frozen disk cannot be killed, so even a failing test must thaw it.
struct Frozen<'a>(&'a Path);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze").arg("--unfreeze").arg(self.0).output();
    }
}

/// Node 1 has the directories `a`, with its `quorum/`, and `b`.
fn layout(nodes: i32) -> Layout {
    Layout::combined(nodes)
        .with(FOUR_MORE)
        .with("shard.memory.bytes=16777216")
        .with("log.dir.reserved.bytes=8388608")
        .with_on(1, "log.dirs=a,b")
}

impl Cluster {
    /// Node 1's partitions of `topic` in each directory, or `None` if that is offline.
    fn directories(&self, topic: &str) -> BTreeMap<String, Option<Vec<i32>>> {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let results = self.connect(1).call(4, &request).results.into_iter().map(|result| {
            assert!([0, KafkaStorageError.code()].contains(&result.error_code));
            let topics = result.topics.iter().filter(|it| it.name.as_str() == topic);
            let partitions = topics.flat_map(|it| &it.partitions).map(|it| it.partition_index);
            let name = result.log_dir.rsplit('/').next().unwrap().to_owned();
            (name, (result.error_code == 0).then(|| partitions.collect()))
        });
        results.collect()
    }

    fn partitions_in(&self, directory: &str, topic: &str) -> Vec<i32> {
        let partitions = self.directories(topic).remove(directory).unwrap().unwrap();
        assert!(!partitions.is_empty(), "{directory} has none of {topic}");
        partitions
    }

    /// Waits until node 1 has exactly these replicas of `topic` offline, and the others in sync.
    #[track_caller]
    fn wait_for_offline(&self, topic: &str, offline: &[i32]) {
        wait_until(&format!("only partitions {offline:?} of {topic} are offline"), || {
            let partitions = &self.connect(1).metadata(&[topic]).topics[0].partitions;
            partitions.iter().all(|it| {
                let is_offline = offline.contains(&it.partition_index);
                it.offline_replicas.contains(&1.into()) == is_offline
                    && it.isr_nodes.contains(&1.into()) != is_offline
            })
        });
    }

    fn has_problem(&self, words: &str) -> bool {
        self.health("--slow-ms 3600000")["problems"].to_string().contains(words)
    }

    /// Creates a topic that has only node 1, with a partition in each directory, and fills it.
    fn create_lonely(&self) -> [i32; 2] {
        self.run("topics --create --topic lonely --replica-assignment 1,1");
        self.wait_until_whole("lonely");
        (0..2).for_each(|it| drop(self.producer(&[]).write("lonely", it, &numbered("only", 0..3))));
        ["a", "b"].map(|directory| self.partitions_in(directory, "lonely")[0])
    }

    /// Node 1 must be down.
    fn verify_files(&self) {
        let mut dump =
            Process::spawn(&self.scratch, "dump", corelane(&["dump", "--summary", "a", "b"]));
        assert!(dump.wait_exit().success(), "{}", dump.stdout());
    }

    fn restart(&mut self, node: i32) {
        self.stop(node);
        self.start(node);
    }
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_failed_disk_costs_only_its_own_replicas_and_its_replacement_refills() {
    let mut cluster = layout(3).stopped();
    let disk = LoopDisk::new(&cluster, "b");
    cluster.start_all();
    let [kept, lost] = cluster.create_lonely();
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    let on_disk = cluster.partitions_in("b", "orders");
    under_load(&mut cluster, |cluster| {
        disk.fail();
        cluster.wait_for_offline("orders", &on_disk);
        cluster.wait_for_offline("lonely", &[lost]);
        cluster.wait_for_log(1, "/b\" is offline");
        assert_eq!(cluster.directories("orders")["b"], None);
        assert!(cluster.has_problem("data directory offline"));
        assert_eq!(sum(&[address(cluster, 1)], "corelane_disk_offline"), 1.0);
        cluster.producer(&[]).write("lonely", kept, &["only-3"]);
        cluster.create_topic("later", 4, 3, &[]);

        // It starts with the dead disk, and without it, and writes nothing under the mount point.
        cluster.restart(1);
        cluster.wait_for_offline("orders", &on_disk);
        disk.unmount();
        cluster.kill(1);
        cluster.start(1);
        cluster.wait_for_log(1, "which is not mounted");
        cluster.wait_for_offline("orders", &on_disk);
        assert_eq!(fs::read_dir(&disk.point).unwrap().count(), 0);

        disk.format();
        cluster.restart(1);
        cluster.wait_for_offline("orders", &[]);
        assert!(!cluster.has_problem("data directory offline"));
    });
    assert_eq!(cluster.values("lonely", kept), numbered("only", 0..4));
    assert!(cluster.directories("orders")["b"].as_ref().is_some_and(|it| !it.is_empty()));
    assert_eq!(cluster.connect(1).partitions("lonely")[lost as usize].leader, None);
    cluster.stop(1);
    cluster.verify_files();
}

#[test]
#[ignore = "needs root and loop devices"]
fn the_disk_with_the_metadata_fails_and_returns_with_its_sole_replicas() {
    let mut cluster = layout(3).stopped();
    let disk = LoopDisk::new(&cluster, "a");
    cluster.start_all();
    let [lost, kept] = cluster.create_lonely();
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    let on_disk = cluster.partitions_in("a", "orders");
    under_load(&mut cluster, |cluster| {
        disk.fail();
        cluster.wait_for_offline("orders", &on_disk);
        cluster.wait_for_log(1, "stopped being a controller");
        cluster.producer(&[]).write("lonely", kept, &["only-3"]);
        disk.unmount();

        // Its voter gets a log on the other disk, without which the two that are left elect nobody.
        cluster.restart(1);
        wait_until("its new log has a vote", || {
            [2, 3].iter().any(|&it| cluster.process(it).stderr().contains("is now a voter"))
        });
        cluster.kill(2);
        cluster.create_topic_on("later", &[1, 3], &[]);
        cluster.start(2);

        disk.mount();
        cluster.restart(1);
        cluster.wait_for_offline("orders", &[]);
    });
    assert_eq!(cluster.values("lonely", lost), numbered("only", 0..3));
    assert_eq!(cluster.values("lonely", kept), numbered("only", 0..4));
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_disk_that_hangs_holds_up_no_other_and_then_goes_offline() {
    let mut cluster = layout(1).with("log.dir.stall.timeout.ms=3600000").stopped();
    // While the file system under it is frozen, the loop device is one that has stopped answering.
    let device = LoopDisk::with_image((cluster.scratch.path(), 512 << 20), &cluster, "device");
    let disk = LoopDisk::with_image((&device.point, 256 << 20), &cluster, "b");
    cluster.start_all();
    cluster.create_topic("wide", 64, 1, &["segment.bytes=1048576"]);
    let [sound, hung] = ["a", "b"].map(|directory| cluster.partitions_in(directory, "wide"));
    let value = ".".repeat(300_000);
    let write_to_hung = |cluster: &Cluster| {
        let send = |&partition: &i32| {
            let mut connection = cluster.connect(1);
            connection.send_produce("wide", partition, ALL, batch_of(&[&value]));
            connection
        };
        hung.iter().map(send).collect::<Vec<_>>()
    };
    // Each has begun to bypass the journal, so all their next writes go to the disk at once.
    hung.iter().for_each(|&it| drop(cluster.producer(&[]).write("wide", it, &[&value])));
    for (round, frozen) in [&disk, &device].into_iter().enumerate() {
        let (thaw, _waiting) = (frozen.freeze(), write_to_hung(&cluster));
        wait_until("it refuses records", || {
            cluster.process(1).stderr().matches("shard 0 refuses records for").count() > round
        });
        assert!(cluster.has_problem("completes no write"));
        assert!(!cluster.has_problem("full"));
        // More than the shards' memory, in new files.
        let mut leader = cluster.connect(1);
        for &partition in sound.iter().cycle().take(4 * sound.len()) {
            leader.produce("wide", partition, ALL, &[&value]).unwrap();
        }
        drop(thaw);
        for &partition in &hung {
            wait_until("it takes records", || {
                leader.produce("wide", partition, ALL, &["x"]).is_ok()
            });
        }
    }

    cluster.set(1, "log.dir.stall.timeout.ms=5000");
    cluster.restart(1);
    let thaw = device.freeze();
    let _waiting = write_to_hung(&cluster);
    cluster.wait_for_offline("wide", &hung);
    cluster.wait_for_log(1, "log.dir.stall.timeout.ms");
    cluster.producer(&[]).write("wide", sound[0], &["after"]);
    drop(thaw);
    cluster.restart(1);
    cluster.wait_for_offline("wide", &[]);
    assert_eq!(cluster.values("wide", hung[0])[0], value);
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_disk_with_no_room_at_all_refuses_only_its_own_partitions_and_the_last_disk_stops_the_node() {
    let mut cluster = layout(1).stopped();
    let [first, second] = ["a", "b"].map(|name| LoopDisk::new(&cluster, name));
    cluster.start_all();
    let [roomy, full] = cluster.create_lonely();
    let (mut leader, value) = (cluster.connect(1), ".".repeat(100_000));
    wait_until("the full disk refuses records", || {
        take_all_room(&second.point);
        leader.produce("lonely", full, 1, &["x"]) == Err(KafkaStorageError)
    });
    // Many times the size of a journal file.
    for _ in 0..200 {
        take_all_room(&second.point);
        leader.produce("lonely", roomy, ALL, &[&value]).unwrap();
    }
    cluster.create_topic("later", 2, 1, &[]);
    assert_eq!(cluster.partitions_in("a", "later"), [0, 1]);
    fs::remove_file(second.point.join("filler")).unwrap();
    wait_until("it takes records again", || leader.produce("lonely", full, ALL, &["x"]).is_ok());

    second.fail();
    assert!(leader.produce("lonely", full, ALL, &["refused"]).is_err());
    cluster.wait_for_offline("lonely", &[full]);
    first.fail();
    leader.send_produce("lonely", roomy, ALL, batch_of(&["refused"]));
    assert!(!cluster.process(1).wait_exit().success());
    assert!(cluster.process(1).stderr().contains("Input/output error"));
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_move_to_a_disk_that_fills_or_fails_is_abandoned_and_loses_nothing() {
    let mut cluster = layout(1).stopped();
    let target = LoopDisk::new(&cluster, "b");
    cluster.start_all();
    let [moving, _] = cluster.create_lonely();
    let (producer, mut written) = (cluster.producer(&[]), numbered("only", 0..3));
    let mut write = |count| {
        let values = padded("more", written.len()..written.len() + count, 1000);
        producer.write("lonely", moving, &values);
        written.extend(values);
    };
    write(5000);
    cluster.run(&format!("configs --alter --broker 1 --add-config {THROTTLE}=50000"));
    let (replica, path) = (format!("--topic lonely --partition {moving}"), target.point.display());
    for fails in [false, true] {
        wait_until("the copy grows", || {
            write(1);
            let row =
                cluster.run_json(&format!("replicas move {replica} --broker 1 --log-dir {path}"));
            row[0]["copied_bytes"].as_u64() > Some(0)
        });
        match fails {
            true => target.fail(),
            false => take_all_room(&target.point),
        }
        wait_until("the move is abandoned", || {
            write(1);
            cluster.run_json("replicas list --topic lonely")[moving as usize]["moving_to"].is_null()
        });
        if !fails {
            cluster.wait_for_log(1, "is abandoned, and it stays where it is");
            fs::remove_file(target.point.join("filler")).unwrap();
        }
    }
    write(1);
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(cluster.partitions_in("a", "lonely"), [moving]);
    assert!(cluster.values("lonely", moving) == written);
}

#[test]
fn a_disk_that_was_given_up_returns_with_stale_copies_and_its_sole_replicas() {
    let mut cluster = layout(3).start();
    let [_, lost] = cluster.create_lonely();
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    let moved = cluster.partitions_in("b", "orders")[0];
    (0..PARTITIONS).for_each(|it| drop(cluster.producer(&[]).write("orders", it, &["before"])));
    cluster.kill(1);
    cluster.set(1, "log.dirs=a");
    cluster.start(1);
    cluster.wait_for_offline("orders", &[]);
    (0..PARTITIONS).for_each(|it| drop(cluster.producer(&[]).write("orders", it, &["after"])));
    assert_eq!(cluster.connect(1).partitions("lonely")[lost as usize].leader, None);

    cluster.kill(1);
    cluster.set(1, "log.dirs=b,a");
    cluster.start(1);
    assert_eq!(cluster.values("lonely", lost), numbered("only", 0..3));
    assert_eq!(cluster.partitions_in("b", "lonely"), [lost]);
    assert_eq!(cluster.directories("orders")["b"], Some(Vec::new()));
    assert!(!cluster.scratch.join(format!("b/orders-{moved}")).exists());
    cluster.wait_until_whole("orders");
    cluster.stop(1);
    cluster.verify_files();
}

#[test]
fn the_only_controller_waits_for_the_disk_with_its_metadata_or_for_a_backup_of_that() {
    let mut cluster = layout(1).start();
    let [lost, kept] = cluster.create_lonely();
    let [a, away, backup] = ["a", "away", "backup"].map(|name| cluster.scratch.join(name));
    let start_without_it = |cluster: &mut Cluster| {
        cluster.stop(1);
        fs::rename(&a, &away).unwrap();
        assert!(cluster.spawn(1).wait_refusal().contains("corelane recover"));
        fs::remove_dir_all(&a).unwrap();
    };
    start_without_it(&mut cluster);
    fs::rename(&away, &a).unwrap();
    cluster.start(1);
    assert_eq!(cluster.values("lonely", lost), numbered("only", 0..3));

    copy(&a.join("quorum"), &backup);
    start_without_it(&mut cluster);
    cluster.set(1, "log.dirs=b");
    copy(&backup, &cluster.scratch.join("b/quorum"));
    cluster.recover(1, &["--execute"]);
    cluster.start(1);
    assert_eq!(cluster.values("lonely", kept), numbered("only", 0..3));
    assert_eq!(cluster.connect(1).partitions("lonely")[lost as usize].leader, None);
}

//! Directories that were restored, copied or not mounted. The recipes are those of
//! `docs/operations.md`.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use kafka_protocol::messages::InitProducerIdRequest;

use crate::support::{ALL, Cluster, Layout, numbered, wait_for, wait_until};

pub fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-aT").args([from, to]).status().unwrap().success());
}

fn put_back(backup: &Path, to: &Path) {
    fs::remove_dir_all(to).unwrap();
    copy(backup, to);
}

impl Cluster {
    fn backup_of(&self, id: i32) -> PathBuf {
        self.scratch.join(format!("backup-{id}"))
    }

    /// Stops the node for as long as the copy takes.
    fn back_up(&mut self, id: i32) {
        self.stop(id);
        copy(&self.data_dir(id), &self.backup_of(id));
        self.start(id);
    }

    /// What a snapshot of the file system would hold.
    fn snapshot(&mut self, id: i32) {
        self.pause(id);
        copy(&self.data_dir(id), &self.backup_of(id));
        self.resume(id);
    }

    fn restore(&self, id: i32) {
        put_back(&self.backup_of(id), &self.data_dir(id));
    }

    fn write(&self, topic: &str, values: &[String]) {
        self.producer(&["enable.idempotence=true"]).write(topic, 0, values);
    }

    fn producer_id(&self) -> i64 {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let mut connection = self.connect(self.running_brokers()[0]);
        wait_for("a producer id is given", || {
            let answer = connection.call(4, &request);
            (answer.error_code == 0).then_some(answer.producer_id.0)
        })
    }

    fn leader_epoch(&self, topic: &str) -> i32 {
        self.wait_for_partition(topic, 0, "it has a leader", |it| it.leader.is_some()).leader_epoch
    }

    /// Runs `corelane recover`, which must succeed, and returns what it prints.
    pub fn recover(&self, id: i32, flags: &[&str]) -> String {
        let mut tool = self.spawn_offline(id, &[&["recover"], flags].concat());
        assert!(tool.wait_exit().success(), "{}", tool.stderr());
        tool.stdout()
    }
}

/// A snapshot of a block device keeps the birth times that would give a copy away.
fn hide_that_it_is_a_copy(directory: &Path) {
    let path = directory.join("corelane.identity");
    let text = fs::read_to_string(&path).unwrap();
    let kept = text.split_inclusive('\n').filter(|line| !line.starts_with("btime."));
    let body: String = kept.take_while(|line| !line.starts_with("crc32c=")).collect();
    fs::write(path, format!("{body}crc32c={:08x}\n", crc32c::crc32c(body.as_bytes()))).unwrap();
}

fn three_with_orders() -> Cluster {
    let cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.write("orders", &numbered("order", 0..300));
    cluster
}

/// Node 1 was the last to stop, so the metadata takes it for the one that has everything.
fn an_older_node_loses_nothing(take_copy: fn(&mut Cluster, i32), is_hidden: bool) {
    let mut cluster = three_with_orders();
    take_copy(&mut cluster, 1);
    cluster.wait_until_whole("orders");
    cluster.write("orders", &numbered("order", 300..900));
    [3, 2, 1].into_iter().for_each(|id| cluster.stop(id));
    cluster.restore(1);
    if is_hidden {
        hide_that_it_is_a_copy(&cluster.data_dir(1));
    }
    cluster.spawn(1);
    cluster.spawn(3);
    cluster.wait_for_log(1, "is a copy");
    cluster.start_all();
    [1, 3].into_iter().for_each(|id| cluster.process(id).wait_ready());
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.values("orders", 0), numbered("order", 0..900));
    cluster.assert_same_segments("orders", &[1, 2, 3]);
}

#[test]
fn a_node_restored_from_a_backup_never_leads_over_whole_replicas() {
    an_older_node_loses_nothing(Cluster::back_up, false);
}

#[test]
fn nor_does_a_copy_that_was_taken_while_it_ran() {
    an_older_node_loses_nothing(Cluster::snapshot, false);
}

#[test]
fn nor_does_a_disk_that_was_rolled_back_to_a_snapshot() {
    an_older_node_loses_nothing(Cluster::snapshot, true);
}

#[test]
fn a_leader_that_nobody_knows_to_be_older_steps_down_and_nothing_is_cut() {
    let mut cluster = Layout::separate(3, 1).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.write("orders", &numbered("order", 0..300));
    cluster.snapshot(3);
    cluster.write("orders", &numbered("order", 300..900));
    cluster.kill(1);
    cluster.wait_for_isr("orders", &[2, 3]);
    cluster.kill_all();
    // The identity stays current, so only the logs show what has happened.
    let identity = fs::read(cluster.data_dir(3).join("corelane.identity")).unwrap();
    cluster.restore(3);
    fs::write(cluster.data_dir(3).join("corelane.identity"), identity).unwrap();
    hide_that_it_is_a_copy(&cluster.data_dir(3));
    cluster.start(100);
    cluster.start(3);
    assert_eq!(cluster.leader("orders", 0), 3);
    cluster.start_all();
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.values("orders", 0), numbered("order", 0..900));
}

#[test]
fn a_whole_cluster_comes_back_from_snapshots_and_issues_no_number_twice() {
    let mut cluster = three_with_orders();
    cluster.snapshot(1);
    cluster.snapshot(2);
    cluster.write("orders", &numbered("order", 300..400));
    cluster.snapshot(3);
    cluster.write("orders", &numbered("lost", 0..10));
    cluster.stop(1);
    cluster.start(1);
    let (producer, epoch) = (cluster.producer_id(), cluster.leader_epoch("orders"));
    cluster.kill_all();
    (1..=3).for_each(|id| cluster.restore(id));
    cluster.start_all();
    cluster.wait_until_whole("orders");
    cluster.write("orders", &numbered("order", 400..500));
    assert_eq!(cluster.values("orders", 0), numbered("order", 0..500));
    assert!(cluster.producer_id() > producer && cluster.leader_epoch("orders") > epoch);
}

#[test]
fn older_metadata_is_refused_until_it_is_recovered_and_deletes_nothing() {
    let mut cluster = Layout::combined(1).start();
    let [quorum, older, latest] =
        ["node-1/quorum", "older", "latest"].map(|it| cluster.scratch.join(it));
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.stop(1);
    copy(&quorum, &older);
    cluster.start(1);
    cluster.create_topic("later", 1, 1, &[]);
    cluster.write("later", &["kept for the operator".into()]);
    cluster.write("orders", &["before".into()]);
    cluster.stop(1);
    copy(&quorum, &latest);

    put_back(&older, &quorum);
    let refusal = cluster.spawn(1).wait_refusal();
    assert!(refusal.contains("older than what this node has applied"), "{refusal}");
    put_back(&latest, &quorum);
    cluster.start(1);
    assert_eq!(cluster.values("later", 0), ["kept for the operator"]);
    cluster.stop(1);

    put_back(&older, &quorum);
    assert!(cluster.spawn(1).wait_refusal().contains("`corelane recover`"));
    let plan = cluster.recover(1, &[]);
    assert!(plan.contains("    later: 0\n") && plan.contains("Nothing was changed"), "{plan}");
    cluster.spawn(1).wait_refusal();
    cluster.recover(1, &["--execute"]);
    cluster.start(1);
    cluster.write("orders", &["after".into()]);
    assert_eq!(cluster.values("orders", 0), ["before", "after"]);
    cluster.wait_for_log(1, "later-0: the metadata neither has it nor shows it deleted");
    cluster.stop(1);
    let names = fs::read_dir(cluster.data_dir(1)).unwrap().map(|entry| entry.unwrap().path());
    let aside: Vec<_> = names.filter(|path| path.to_string_lossy().contains("later-0")).collect();
    let dumped = crate::support::corelane(&["dump", "--records"]).args(&aside).output().unwrap();
    assert!(
        String::from_utf8_lossy(&dumped.stdout).contains("kept for the operator"),
        "{dumped:?}"
    );
}

#[test]
fn running_brokers_ignore_a_restored_controller() {
    let mut cluster = Layout::separate(1, 1).start();
    cluster.back_up(100);
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.write("orders", &["before".into()]);
    cluster.kill(100);
    cluster.restore(100);
    cluster.start(100);
    cluster.wait_for_log(1, "older than what this node has applied");
    assert_eq!(cluster.connect(1).produce("orders", 0, ALL, &["after"]), Ok(1));
}

#[test]
fn a_checkpoint_that_was_restored_alone_is_refused() {
    let mut cluster = Layout::combined(1).start();
    cluster.back_up(1);
    cluster.stop(1);
    put_back(&cluster.backup_of(1).join("checkpoint"), &cluster.data_dir(1).join("checkpoint"));
    assert!(cluster.spawn(1).wait_refusal().contains("restore the whole directory"));
    cluster.restore(1);
    cluster.start(1);

    cluster.create_topic("later", 1, 1, &[]);
    cluster.write("later", &["kept".into()]);
    cluster.stop(1);
    let [older, base] =
        [cluster.backup_of(1), cluster.data_dir(1)].map(|it| it.join("checkpoint/base"));
    let latest = fs::read(&base).unwrap();
    fs::copy(older, &base).unwrap();
    assert!(cluster.spawn(1).wait_refusal().contains("restore the whole directory"));
    fs::write(&base, latest).unwrap();
    cluster.start(1);
    assert_eq!(cluster.values("later", 0), ["kept"]);
}

/// A cluster on other ports, with its own list of voters, on copies of the directories.
fn rehearsal_of(live: &mut Cluster) -> Cluster {
    let rehearsal = Layout::combined(3).stopped();
    for id in 1..=3 {
        live.snapshot(id);
        copy(&live.backup_of(id), &rehearsal.data_dir(id));
    }
    rehearsal
}

#[test]
fn a_restore_can_be_rehearsed_beside_the_live_cluster() {
    let mut live = three_with_orders();
    let mut rehearsal = rehearsal_of(&mut live);
    rehearsal.start_all();
    rehearsal.wait_until_whole("orders");
    rehearsal.write("orders", &["rehearsed".into()]);
    assert_eq!(rehearsal.values("orders", 0).len(), 301);
    drop(rehearsal);
    live.write("orders", &numbered("order", 300..400));
    assert_eq!(live.values("orders", 0), numbered("order", 0..400));
    live.wait_until_whole("orders");
}

#[test]
fn a_copy_never_calls_its_originals_addresses() {
    let mut live = three_with_orders();
    let mut rehearsal = rehearsal_of(&mut live);
    hide_that_it_is_a_copy(&rehearsal.data_dir(2));
    live.kill_all();
    let addresses = (1..=3).flat_map(|id| [live.address(id), live.controller_address(id)]);
    let traps: Vec<_> = addresses
        .map(|address| wait_for("the port is free", || TcpListener::bind(&address).ok()))
        .collect();
    rehearsal.start_all();
    rehearsal.wait_until_whole("orders");
    wait_until("the copy is healthy", || rehearsal.health("")["healthy"] == true);
    for trap in traps {
        trap.set_nonblocking(true).unwrap();
        assert_eq!(trap.accept().map(drop).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
#[ignore = "needs mount namespaces"]
fn nodes_whose_disks_are_not_mounted_form_no_cluster() {
    let mut cluster = Layout::combined(3).stopped();
    (1..=3).for_each(|id| cluster.set_mounted(id, true));
    cluster.start_all();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.write("orders", &["kept".into()]);
    (1..=3).for_each(|id| cluster.stop(id));

    for id in 1..=3 {
        cluster.set_mounted(id, false);
        cluster.spawn(id);
    }
    (1..=3).for_each(|id| cluster.wait_for_log(id, "which is not mounted"));
    let stopped = wait_for("a node gives up", || {
        (1..=3).find(|&id| cluster.process(id).exit_status().is_some())
    });
    assert!(cluster.process(stopped).wait_refusal().contains("forms no new cluster"));
    assert!((1..=3).all(|id| !cluster.process(id).stdout().contains("ready")));
    cluster.kill_all();

    // Without its disk a node still joins a cluster that lives.
    (1..=2).for_each(|id| cluster.set_mounted(id, true));
    cluster.start_all();
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.values("orders", 0), ["kept"]);
}

#[test]
#[ignore = "needs mount namespaces"]
fn a_disk_that_was_emptied_on_purpose_starts_a_new_cluster() {
    let mut cluster = Layout::combined(1).stopped();
    cluster.set_mounted(1, true);
    cluster.start(1);
    cluster.stop(1);
    fs::remove_dir_all(cluster.disk(1)).unwrap();
    cluster.set_mounted(1, true);
    cluster.start(1);
    cluster.stop(1);

    cluster.set_mounted(1, false);
    let refusal = cluster.spawn(1).wait_refusal();
    let note = refusal.rsplit_once("remove ").unwrap().1.trim_matches('"');
    fs::remove_file(note).unwrap();
    cluster.start(1);
}

#[test]
fn sole_replicas_come_back_with_their_disk() {
    let mut cluster = three_with_orders();
    cluster.create_topic_on("sole", &[1], &[]);
    cluster.write("sole", &["kept".into()]);
    cluster.stop(1);
    fs::rename(cluster.data_dir(1), cluster.backup_of(1)).unwrap();
    cluster.start(1);
    cluster.wait_until_whole("orders");
    cluster.write("orders", &numbered("order", 300..400));
    assert_eq!(cluster.connect(1).partitions("sole")[0].leader, None);

    cluster.stop(1);
    fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    fs::rename(cluster.backup_of(1), cluster.data_dir(1)).unwrap();
    cluster.start(1);
    assert_eq!(cluster.values("sole", 0), ["kept"]);
    cluster.wait_until_whole("orders");
    cluster.assert_same_segments("orders", &[1, 2, 3]);
}

#[test]
fn one_survivor_restarts_the_quorum_and_says_first_what_may_be_lost() {
    let mut cluster = three_with_orders();
    cluster.create_topic_on("elsewhere", &[1, 2], &[]);
    cluster.stop(3);
    let mut refused = cluster.spawn_offline(3, &["recover", "--execute"]);
    assert!(refused.wait_refusal().contains("is running and has this cluster's metadata"));
    cluster.kill_all();
    (1..=2).for_each(|id| fs::remove_dir_all(cluster.data_dir(id)).unwrap());

    let plan = cluster.recover(3, &[]);
    for line in [
        "only controllers 1, 2 had",
        "not in sync here:\n    orders: 0",
        "those nodes had:\n    elsewhere: 0",
    ] {
        assert!(plan.contains(line), "{plan}");
    }
    cluster.recover(3, &["--execute"]);
    cluster.start(3);
    assert_eq!(cluster.leader("orders", 0), 3);
    cluster.start_all();
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.values("orders", 0), numbered("order", 0..300));

    wait_until("all three vote", || {
        let health = cluster.health("");
        let has_vote = |node: &serde_json::Value| {
            ["active", "voter"].map(Into::into).contains(&node["controller"])
        };
        health["nodes"].as_array().unwrap().iter().all(has_vote)
    });
    cluster.kill(3);
    cluster.write("orders", &["after".into()]);
}

#[test]
fn a_controller_from_before_a_recovery_is_told_to_drop_its_metadata() {
    let mut cluster = three_with_orders();
    cluster.kill_all();
    cluster.recover(1, &["--execute"]);
    cluster.start(1);
    let refusal = wait_for("node 2 stops", || {
        let node = cluster.spawn(2);
        node.wait_exit();
        node.stderr().lines().last().map(String::from)
    });
    assert!(refusal.contains("aside, and start it again"), "{refusal}");
    for id in [2, 3] {
        fs::rename(cluster.data_dir(id).join("quorum"), cluster.backup_of(id)).unwrap();
    }
    cluster.start_all();
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.values("orders", 0), numbered("order", 0..300));
}

#[test]
fn a_wiped_node_whose_settings_name_only_itself_waits_for_the_cluster_that_it_grew_into() {
    let mut cluster = Layout::combined(3).stopped();
    let first = cluster.controller_address(1);
    cluster.set(1, &format!("controller.quorum.voters=1@{first}"));
    for id in [2, 3] {
        cluster.set(id, "controller.quorum.voters=");
        cluster.set(id, &format!("controller.quorum.bootstrap.servers={first}"));
    }
    cluster.start_all();
    [2, 3].into_iter().for_each(|id| drop(cluster.run(&format!("cluster add-controller {id}"))));
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.write("orders", &["kept".into()]);
    cluster.kill_all();
    fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    cluster.spawn(1);
    cluster.wait_for_log(1, "had controllers that its settings do not name");
    cluster.start_all();
    cluster.process(1).wait_ready();
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.values("orders", 0), ["kept"]);
}

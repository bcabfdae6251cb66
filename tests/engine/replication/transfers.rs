//! Replicas that move to another shard or disk of their node.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use corelane::ids::{Lane, NodeId};
use corelane::log::{Disks, Identity, Journals, TICK, recover};
use corelane::metadata::Request;
use corelane::replication::Acks;
use corelane::shard::move_to_directory;
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::{NotLeaderOrFollower, ReplicaNotAvailable};

use super::cluster::{A, ALL, Answer, B, C, Cluster, NEVER, RECONNECT_PAUSE};

const SECOND: Duration = Duration::from_secs(1);

/// A shard and a root.
type Place = (usize, usize);

impl Cluster {
    /// Every node has two shards, and `node` has two directories. Its log is at (0, 0).
    fn with_two_disks(seed: u64, node: NodeId) -> Self {
        let mut cluster = Self::with_times(1 + 8 * seed, 2, NEVER, NEVER);
        cluster.lose_power(node);
        cluster.machines.get_mut(&node).unwrap().add_root();
        cluster.start(node);
        cluster.elect(A, &ALL);
        cluster.pass(RECONNECT_PAUSE);
        for value in ["flushed".repeat(1000), "in the tail".into()] {
            assert!(cluster.produce(A, Acks::All, &value).take().unwrap().is_ok());
        }
        cluster
    }

    /// Sends the image, and lets nothing run.
    fn set_lane(&mut self, lane: u32) {
        let partition = self.image.partition_mut(self.identity.id()).unwrap();
        (partition.lane, partition.next_lane) = (Lane(lane), None);
        partition.epoch.0 += 1;
        partition.leader_epoch.0 += 1;
        self.image.version += 1;
        ALL.into_iter().for_each(|node| self.send_image(node));
    }

    fn ask_for_root(&self, node: NodeId, root: usize) {
        move_to_directory(&self.node(node), self.id(), root, None).unwrap();
    }

    fn begin_move(&mut self, (shard, root): Place) {
        self.ask_for_root(B, root);
        if shard == 1 {
            self.set_lane(1);
        }
    }

    /// Where the node has the log, and whether it is in use there.
    fn places(&self, node: NodeId) -> Vec<(Place, bool)> {
        let shards = self.machines[&node].shards.iter().enumerate();
        let of_shard = |(index, shard): (usize, &std::rc::Rc<corelane::log::Storage>)| {
            let store = shard.store();
            store.logs().map(|(_, it)| ((index, it.root()), it.is_in_use())).collect::<Vec<_>>()
        };
        shards.flat_map(of_shard).collect()
    }

    /// The node's only log.
    #[track_caller]
    fn whole_log(&mut self, node: NodeId) -> Vec<u8> {
        let [((shard, _), true)] = self.places(node)[..] else { panic!("{:?}", self.places(node)) };
        let identity = Identity::new(self.id(), "t", 1, Lane(shard as u32));
        self.machines.get_mut(&node).unwrap().read_all(&identity).unwrap()
    }

    /// The directories in which the node has segments.
    fn directories(&self, node: NodeId) -> Vec<PathBuf> {
        let files = self.machines[&node].disk.files("/").into_keys();
        let segments = files.filter(|path| path.extension().is_some_and(|it| it == "log"));
        let mut directories: Vec<_> = segments.map(|it| it.parent().unwrap().to_owned()).collect();
        directories.dedup();
        directories
    }

    fn produce_numbered(&mut self, producer: i64, sequence: i32) -> Answer {
        let mut batch = BatchBuilder::new(Codec::None);
        batch.producer(producer, 0, sequence).push(self.clock.now_ms(), None, Some(b"x"), &[]);
        self.produce_batch(A, Acks::All, batch.finish())
    }
}

/// Has `fault` strike after each step of `B`'s move to `target`, in a new cluster each time.
fn at_every_step(target: Place, fault: impl Fn(&mut Cluster, &[u8])) {
    for steps in 0.. {
        let mut cluster = Cluster::with_two_disks(steps, B);
        let contents = cluster.whole_log(B);
        cluster.begin_move(target);
        let (mut taken, began) = (0, cluster.clock.now());
        while taken < steps && cluster.clock.now() < began + SECOND {
            let disk = &cluster.machines[&B];
            // Only the disk's steps change what a fault leaves.
            if !disk.executor.step() {
                match disk.disk.step() {
                    true => taken += 1,
                    false => cluster.clock.advance(TICK),
                }
            }
        }
        let has_ended = cluster.places(B) == [(target, true)] && taken < steps;
        fault(&mut cluster, &contents);
        if has_ended {
            return assert!(steps > 10, "the move took only {steps} steps");
        }
        assert!(steps < 1000, "the move never ends");
    }
}

#[test]
fn after_a_power_loss_at_any_step_there_is_one_whole_log() {
    for target in [(1, 0), (0, 1)] {
        at_every_step(target, |cluster, contents| {
            cluster.lose_power(B);
            cluster.start(B);
            assert!(cluster.whole_log(B) == contents);
            assert_eq!(cluster.directories(B).len(), 1, "{:?}", cluster.directories(B));
            cluster.publish();
            cluster.pass(RECONNECT_PAUSE);
            assert_eq!(cluster.produce(A, Acks::All, "next").take(), Some(Ok(2)));
            assert!(cluster.whole_log(B) == cluster.whole_log(A));
            assert_eq!(cluster.places(B)[0].0.0, target.0);
        });
    }
}

#[test]
fn a_start_without_the_old_disk_finds_the_log_only_together_with_its_files() {
    let was_kept = Cell::new(false);
    at_every_step((0, 1), |cluster, contents| {
        cluster.lose_power(B);
        let machine = cluster.machines.get_mut(&B).unwrap();
        let (disk, now_ms) = (machine.disk.clone(), machine.clock.now_ms());
        let disks = Arc::new(Disks::at(&machine.roots, Journals::Own));
        disks.allow_offline();
        disks.fail(0, "the test says so");
        let shards =
            machine.block_on(async move { recover(&disk, &disks, 2, 7, "next", now_ms).await });
        let has_log = shards.unwrap().iter().any(|it| it.partitions_in(1).next().is_some());
        let directories = cluster.directories(B);
        assert_eq!(has_log, directories.contains(&"/disk1/t-0".into()));
        let is_aside = |path: &PathBuf| path.extension().is_some_and(|it| it == "aside");
        was_kept.update(|it| it || directories.iter().any(is_aside));
        cluster.lose_power(B);
        cluster.start(B);
        assert!(cluster.whole_log(B) == contents);
    });
    assert!(was_kept.get(), "a complete copy may be the only one");
}

#[test]
fn soon_after_a_move_the_log_no_longer_depends_on_its_journal_entry() {
    for target in [(1, 0), (0, 1)] {
        let mut cluster = Cluster::with_two_disks(0, B);
        let contents = cluster.whole_log(B);
        cluster.begin_move(target);
        cluster.pass(SECOND);
        assert_eq!(cluster.places(B), [(target, true)]);
        cluster.lose_power(B);
        let disk = &cluster.machines[&B].disk;
        for path in ["/journal", "/disk1/journal"].iter().flat_map(|it| disk.files(it).into_keys())
        {
            disk.tamper(path, |journal| journal.fill(0));
        }
        cluster.start(B);
        assert!(cluster.whole_log(B) == contents);
    }
}

#[test]
fn a_disk_that_fails_during_a_move_costs_the_replica_only_if_the_controller_hears_of_it() {
    for (target, failed) in [((0, 1), 1), ((0, 1), 0), ((1, 0), 0)] {
        at_every_step(target, |cluster, contents| {
            let is_only_on = |root| cluster.places(B).iter().all(|(place, _)| place.1 == root);
            let must_survive = is_only_on(1 - failed);
            cluster.node(B).storage.disks().fail(failed, "the test says so");
            cluster.pass(RECONNECT_PAUSE);
            let is_lost = |request| matches!(request, Request::ReportDiskFailure(it) if !it.partitions.is_empty());
            let is_reported = std::iter::from_fn(|| cluster.request(B)).take(20).any(is_lost);
            assert!(!(must_survive && is_reported));
            match cluster.places(B)[..] {
                [] => assert!(is_reported),
                _ => assert!(cluster.whole_log(B) == contents),
            }
        });
    }
}

#[test]
fn a_leader_takes_its_producers_and_its_refusals_to_its_new_shard() {
    let mut cluster = Cluster::with_two_disks(0, B);
    assert_eq!(cluster.produce_numbered(7, 0).take(), Some(Ok(2)));
    cluster.change(|partition| partition.next_lane = Some(Lane(1)));
    let refused = cluster.produce_numbered(8, 0);
    assert!(cluster.proposal(A).unwrap().hands_over);

    cluster.machines[&A].disk.hold("journal");
    cluster.set_lane(1);
    cluster.settle();
    assert!(!refused.is_done(), "its producer would come back too early");
    cluster.machines[&A].disk.release("journal");
    cluster.pass(SECOND);
    assert_eq!(refused.take(), Some(Err(NotLeaderOrFollower)));
    assert!(ALL.iter().all(|&node| cluster.places(node) == [((1, 0), true)]));

    let answers = [(7, 0), (8, 1), (8, 0), (7, 1)];
    let answers = answers.map(|(id, sequence)| cluster.produce_numbered(id, sequence).take());
    assert_eq!(answers, [Ok(2), Err(NotLeaderOrFollower), Ok(3), Ok(4)].map(Some));
    assert_eq!(cluster.proposal(A), None);
}

#[test]
fn a_leader_changes_its_disk_only_between_two_epochs() {
    let mut cluster = Cluster::with_two_disks(0, A);
    cluster.ask_for_root(A, 1);
    cluster.pass(10 * SECOND);
    let wanted = Request::EndLeaderEpochs(vec![(cluster.id(), cluster.partition().leader_epoch)]);
    assert!(std::iter::from_fn(|| cluster.request(A)).any(|it| it == wanted));
    assert_eq!(cluster.produce(A, Acks::All, "meanwhile").take(), Some(Ok(2)));
    assert_eq!(cluster.places(A), [((0, 0), true)]);
    // The lane changes too.
    cluster.set_lane(1);
    cluster.pass(SECOND);
    assert_eq!(cluster.places(A), [((1, 1), true)]);
    assert_eq!(cluster.produce(A, Acks::All, "after").take(), Some(Ok(3)));
    assert!(cluster.whole_log(A) == cluster.whole_log(B));
    assert_eq!(cluster.directories(A), [PathBuf::from("/disk1/t-0")]);
}

#[test]
fn a_move_is_abandoned_if_its_target_lacks_room_or_hangs() {
    for hangs in [false, true] {
        let mut cluster = Cluster::with_two_disks(0, B);
        (0..4).for_each(|_| drop(cluster.produce(A, Acks::All, &"x".repeat(500_000))));
        cluster.pass(SECOND);
        let disk = cluster.machines[&B].disk.clone();
        match hangs {
            true => disk.hold(".future/"),
            false => disk.limit_bytes(disk.files("/").values().sum::<u64>() + 1_500_000),
        }
        cluster.ask_for_root(B, 1);
        cluster.pass(11 * SECOND);
        assert!(cluster.node(B).storage.destinations().all().is_empty());
        assert_eq!(cluster.directories(B), [PathBuf::from("/t-0")]);
        assert_eq!(cluster.produce(A, Acks::All, "next").take(), Some(Ok(6)));
        assert!(cluster.whole_log(B) == cluster.whole_log(A));
    }
}

#[test]
fn a_replica_that_is_deleted_on_its_way_leaves_no_file() {
    for target in [(1, 0), (0, 1)] {
        at_every_step(target, |cluster, _| {
            cluster.image.remove_topic(cluster.id().topic);
            cluster.publish();
            cluster.pass(RECONNECT_PAUSE);
            assert_eq!((cluster.places(B), cluster.directories(B)), (vec![], vec![]));
            assert!(cluster.node(B).storage.destinations().all().is_empty());
        });
    }
}

#[test]
fn a_replica_that_is_yet_to_come_is_created_where_it_was_asked_for() {
    let mut cluster = Cluster::with_two_disks(0, B);
    cluster.change(|it| (it.replicas, it.isr) = (vec![A, C], vec![A, C]));
    assert_eq!(
        move_to_directory(&cluster.node(B), cluster.id(), 1, None),
        Err(ReplicaNotAvailable)
    );
    cluster.publish();
    cluster.pass(SECOND);
    cluster.change(|partition| partition.replicas = ALL.to_vec());
    assert_eq!(cluster.places(B), [((0, 1), true)]);
    assert!(cluster.node(B).storage.destinations().all().is_empty());
}

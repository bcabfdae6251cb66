//! What the balancer must never do, and stories in which it evens a cluster out and then rests.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corelane::config::NodeConfig;
use corelane::ids::{Lane, NodeId, PartitionId};
use corelane::metadata::{ConfigTarget, Image, Layout, MoveReason, NewTopic, Partition, Request};
use corelane::shard::move_to_directory;
use corelane::wire::records::{BatchBuilder, Codec};
use fastrand::Rng;

use super::admin::setting_of;
use super::counts::Event;
use super::process::Process;
use super::produced::{Acks, Batch, Sent};
use super::simulation::Simulation;
use super::world::{RESERVE_BYTES, World, rack_of};
use super::{ensure, trace};
use crate::sim::{Client, ROOT, Shard, produce_request};

const ANY_IMBALANCE: [(&str, &str); 3] = [
    ("balancer.enable", "true"),
    ("balancer.imbalance.min.bytes", "0"),
    ("balancer.imbalance.min.bytes.per.second", "0"),
];

/// The settings that switch a hasty balancer on, for one seed in three.
pub fn draw_settings(random: &mut Rng) -> Vec<(&'static str, &'static str)> {
    let mut among = |values: &[&'static str]| *random.choice(values).unwrap();
    let pace = [
        ("balancer.interval.ms", among(&["50", "100"])),
        ("balancer.dead.broker.timeout.ms", among(&["0", "200", "1500"])),
        ("balancer.throttle.bytes.per.second", among(&["100000", "50000000"])),
    ];
    if random.u8(..3) == 0 { [ANY_IMBALANCE, pace].concat() } else { Vec::new() }
}

/// Checks a committed change to a partition, as far as it is the balancer's.
pub fn check_change(world: &World, image: &Image, name: &str, old: &Partition, new: &Partition) {
    let (before, after) = (old.reassignment.as_deref(), new.reassignment.as_deref());
    let ended =
        before.filter(|it| it.automatic.is_some() && after.is_none() && new.epoch > old.epoch);
    if let Some(ended) = ended.filter(|it| new.replicas == it.target && it.target != it.original) {
        let mut added = ended.target.iter().filter(|node| !ended.original.contains(node));
        ensure!(
            added.all(|node| new.isr.contains(node)) && new.isr.len() >= new.replicas.len().min(2),
            "the balancer gives up a copy only for one that is in sync",
            "{name}: {old:?} -> {new:?}"
        );
        world.count(Event::AutomaticMoves);
    }
    // After several changes in one entry, `old` is not what the balancer saw.
    let begun = after.filter(|_| new.epoch.0 == old.epoch.0 + 1);
    let Some((after, automatic)) = begun.and_then(|it| Some((it, it.automatic?))) else { return };
    let is_own = before.is_none_or(|it| it.automatic.is_some());
    ensure!(is_own, "the balancer leaves an operator's reassignment alone", "{name}: {new:?}");
    let from = before.map_or(&old.replicas, |it| &it.target);
    if after.target == *from || after.target == after.original {
        return;
    }
    let is_replacing =
        matches!(automatic.reason, MoveReason::BrokerDown | MoveReason::ReplicaOffline);
    if is_replacing {
        world.count(Event::LostReplicasReplaced);
    }
    let racks = |nodes: &[NodeId]| {
        let counted = nodes
            .iter()
            .filter(|it| !is_replacing || after.target.contains(it) || old.isr.contains(it));
        BTreeSet::from_iter(counted.map(|&node| rack_of(node))).len()
    };
    let mut added = after.target.iter().filter(|node| !from.contains(node));
    ensure!(
        after.target.len() == from.len()
            && racks(&after.target) >= racks(from)
            && added.all(|&node| image.is_active(node))
            && old.leader.is_some()
            && (automatic.reason.is_repair() || old.isr.len() == old.replicas.len()),
        "the balancer lowers no partition's safety",
        "{name}: {old:?} -> {new:?}"
    );
}

const INTERVAL: Duration = Duration::from_millis(50);
/// Longer than the 180 intervals for which the balancer would refuse to move a partition back.
const REST: Duration = INTERVAL.saturating_mul(220);
const PATIENCE: Duration = Duration::from_secs(20);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Four brokers without random faults, and the topic `t`. Brokers 1 and 4 share a rack.
struct Story {
    simulation: Simulation,
    world: Rc<World>,
    is_loaded: Rc<Cell<bool>>,
}

impl Story {
    fn new(seed: u64, disk_count: usize, settings: &[(&str, &str)]) -> Self {
        let mut world = World::new(seed);
        let own = [
            ("balancer.interval.ms", "50"),
            ("balancer.imbalance.min.bytes", "20000"),
            ("balancer.imbalance.min.bytes.per.second", "0"),
            ("leader.imbalance.check.interval.seconds", "1"),
        ];
        let mut config = NodeConfig::from_pairs(&[&own, settings].concat()).unwrap();
        (config.shard_memory_bytes, config.log_dir_reserved_bytes) = (1 << 20, RESERVE_BYTES);
        (world.config, world.nodes) = (Arc::new(config), (1..=4).map(NodeId).collect());
        (world.has_only_planned_stops, world.has_huge_batches) = (false, false);
        (world.large_value_bytes, world.disk_count) = (100, disk_count);
        world.faults_are_over.set(true);
        world.network.latency_max.set(Duration::from_micros(500));
        let simulation = Simulation::new(world);
        let world = simulation.world.clone();
        world.elect_controller(Duration::ZERO);
        Self { simulation, world, is_loaded: Rc::new(true.into()) }
    }

    fn create(&mut self, assignment: &[[i32; 2]]) {
        let used: BTreeSet<_> = assignment.as_flattened().iter().copied().map(NodeId).collect();
        self.run_until("the brokers are active", |it| {
            used.iter().all(|&node| it.world.image().is_active(node))
        });
        let layout =
            Layout::Assigned(assignment.iter().map(|ids| ids.map(NodeId).into()).collect());
        let topics = vec![NewTopic { name: "t".into(), layout, configs: Default::default() }];
        let request = Request::CreateTopics { topics, validate_only: false };
        self.world.process(NodeId(1)).unwrap().link.submit(request);
        self.run_until("the topic exists", |it| !it.partitions().is_empty());
        // They would read some partitions for a while and then stop, which changes the load.
        self.run_until("the usual clients have finished", |it| {
            it.world.clients.borrow().iter().all(|(_, task)| task.is_done())
        });
    }

    /// Writes to the partitions in proportion to `weights`, and switches the balancer on.
    fn load(&self, weights: &[usize], is_noisy: bool) {
        let request = setting_of(ConfigTarget::Brokers(None), "balancer.enable", "true");
        self.world.process(NodeId(1)).unwrap().link.submit(request);
        for ((id, _), &weight) in self.partitions().into_iter().zip(weights) {
            let (world, is_loaded) = (self.world.clone(), self.is_loaded.clone());
            self.world.executor.spawn(async move {
                while is_loaded.get() {
                    produce(&world, (id, weight), is_noisy, &is_loaded).await;
                    world.sleep(5..10).await;
                }
            });
        }
    }

    fn partitions(&self) -> Vec<(PartitionId, Partition)> {
        self.world.image().partitions().map(|(id, it)| (id, it.clone())).collect()
    }

    /// For each broker, the sum of the weights of its replicas.
    fn sums(&self, weights: &[usize]) -> [usize; 4] {
        let partitions = self.partitions();
        [1, 2, 3, 4].map(|node| {
            let own = partitions
                .iter()
                .zip(weights)
                .filter(|((_, it), _)| it.replicas.contains(&NodeId(node)));
            own.map(|(_, weight)| weight).sum()
        })
    }

    fn is_moving(&self) -> bool {
        self.partitions().iter().any(|(_, it)| it.reassignment.is_some())
    }

    /// What broker 2 has last heard of the moves that this controller has begun.
    fn begun(&self) -> Vec<MoveReason> {
        let status =
            self.world.process(NodeId(2)).unwrap().shards[0].balancer_status.borrow().clone();
        status.unwrap_or_default().begun.into_keys().collect()
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.world.clock.now() + time;
        self.simulation.run_until(|| end);
    }

    #[track_caller]
    fn run_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let deadline = self.world.clock.now() + PATIENCE;
        while !holds(self) {
            assert!(self.world.clock.now() < deadline, "never {what}: {:#?}", self.partitions());
            self.run_for(INTERVAL / 5);
        }
    }

    /// Runs until no partition has changed in any way for [`REST`].
    #[track_caller]
    fn come_to_rest(&mut self) {
        let deadline = self.world.clock.now() + PATIENCE;
        let mut last = (self.partitions(), self.world.clock.now());
        while self.world.clock.now() < last.1 + REST {
            self.run_for(INTERVAL);
            if self.partitions() != last.0 {
                last = (self.partitions(), self.world.clock.now());
                assert!(last.1 < deadline, "it does not come to rest: {:#?}", last.0);
            }
        }
        assert!(!self.is_moving());
    }

    /// Stops the load, and makes every check that ends a random run.
    fn end(mut self) {
        self.is_loaded.set(false);
        assert!(self.world.counts.borrow().of(Event::AcksAll) > 50, "there was no load");
        self.simulation.heal();
        assert_eq!(self.world.counts.borrow().of(Event::PartitionsExcused), 0);
        self.simulation.stop();
    }
}

/// All are of one size, so that a steady pace is a steady load.
fn batch(world: &World, id: PartitionId) -> Rc<Batch> {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.push(
        world.clock.now_ms(),
        Some(&world.next_serial().to_be_bytes()),
        Some(&[0; 100]),
        &[],
    );
    world.history(id).on_produced(builder.finish())
}

/// Writes to the present leader until that fails. A noisy producer changes its pace about every
/// second interval, between half and one and a half of the usual pause.
async fn produce(
    world: &Rc<World>,
    (id, weight): (PartitionId, usize),
    is_noisy: bool,
    is_loaded: &Cell<bool>,
) -> Option<()> {
    let node = world.image().partition(id)?.leader?;
    let (mut client, to) = (Client::connect(&world.tcp, node).await?, (node, world.next_serial()));
    let usual = Duration::from_millis(120) / weight as u32;
    let (mut pause, mut next_change) = (usual, world.clock.now());
    while is_loaded.get() {
        let now = world.clock.now();
        if is_noisy && now >= next_change {
            pause = usual * world.draw(|random| random.u32(50..=150)) / 100;
            next_change = now + world.millis(50..150);
        }
        let sent = Sent::new(world, to, (id, batch(world, id)), Acks::All);
        let (request, own) =
            (produce_request(&[sent.in_request()], -1, REQUEST_TIMEOUT), world.clone());
        client.call(&request, REQUEST_TIMEOUT, move |it| sent.check(&own, &it)).await?.ok()?;
        world.clock.sleep(pause.saturating_sub(world.clock.now() - now)).await;
    }
    Some(())
}

/// Prints the story's log, without each replica's every step and fetch.
fn tell(story: impl FnOnce()) {
    let (outcome, lines) =
        trace::record(|| std::panic::catch_unwind(std::panic::AssertUnwindSafe(story)));
    lines
        .lines()
        .filter(|line| !line.contains("State {") && !line.contains("a fetch from"))
        .for_each(|line| println!("{line}"));
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// Half of the partitions are four times as busy as the others, and the counts alone would leave
/// all of those on two brokers.
fn even_out_after_a_broker_joins(seed: u64, is_noisy: bool) {
    let weights = [4, 4, 4, 4, 1, 1, 1, 1];
    let mut story = Story::new(seed, 1, &[("balancer.throttle.bytes.per.second", "20000")]);
    story.simulation.hosts[3].kill(Duration::from_secs(3));
    story.create(&[[1, 2], [2, 1], [1, 2], [2, 1], [3, 1], [3, 2], [1, 3], [2, 3]]);
    story.load(&weights, is_noisy);
    story.run_until("a copy to broker 4 is under way", |it| it.sums(&weights)[3] > 0);
    assert!(story.is_moving() && story.world.depose_controller(Duration::ZERO, INTERVAL));
    story.come_to_rest();
    let sums = story.sums(&weights);
    assert!(sums.iter().all(|sum| (8..=12).contains(sum)), "{sums:?}");
    story.end();
}

#[test]
fn a_broker_joins_under_a_steady_load_and_then_nothing_moves() {
    tell(|| even_out_after_a_broker_joins(1, false));
}

#[test]
fn a_broker_joins_under_a_noisy_load_and_then_nothing_moves() {
    tell(|| even_out_after_a_broker_joins(2, true));
}

#[test]
fn a_dead_broker_is_replaced_and_gets_its_share_again_when_it_returns() {
    tell(|| {
        let weights = [2; 4];
        let mut story = Story::new(3, 1, &[("balancer.dead.broker.timeout.ms", "2000")]);
        story.create(&[[1, 2], [2, 4], [3, 1], [4, 3]]);
        story.load(&weights, true);
        story.run_for(Duration::from_secs(1));
        story.simulation.hosts[3].kill(Duration::from_secs(5));
        story.run_for(Duration::from_millis(1900));
        assert_eq!((story.sums(&weights), story.is_moving()), ([4; 4], false));
        story.run_until("it is replaced", |it| it.sums(&weights)[3] == 0);
        assert!(story.partitions().iter().all(|(_, it)| it.isr.len() == 2));
        story.run_until("it says why", |it| it.begun().contains(&MoveReason::BrokerDown));
        story.come_to_rest();
        assert_eq!(story.sums(&weights), [4; 4]);
        story.end();
    });
}

#[test]
fn a_disk_that_nears_its_limit_is_relieved_and_not_filled_again() {
    tell(|| {
        let weights = [1; 4];
        let mut story = Story::new(4, 1, &[("balancer.disk.max.percent", "20")]);
        story.create(&[[1, 2], [2, 4], [3, 1], [4, 3]]);
        story.load(&[4; 4], false);
        story.run_for(Duration::from_secs(4));
        story.is_loaded.set(false);
        story.come_to_rest();
        assert_eq!(story.sums(&weights), [2; 4]);
        let disk = story.simulation.hosts[0].disk.clone();
        disk.limit_bytes((disk.files(ROOT).values().sum::<u64>() - 1000) * 5);
        story.run_until("it is relieved", |it| it.sums(&weights)[0] < 2);
        story.come_to_rest();
        assert!(story.begun().contains(&MoveReason::DiskFull) && story.sums(&weights)[0] < 2);
        story.end();
    });
}

#[test]
fn the_replicas_of_a_failed_disk_are_replaced() {
    tell(|| {
        let settings =
            [("balancer.dead.broker.timeout.ms", "1000"), ("log.dir.stall.timeout.ms", "2000")];
        let mut story = Story::new(5, 2, &settings);
        story.create(&[[1, 2], [2, 4], [3, 1], [4, 3]]);
        story.load(&[2; 4], false);
        story.run_for(Duration::from_secs(1));
        assert!(story.simulation.hosts[0].break_disk(Duration::from_secs(5)));
        let has_offline = |it: &Story| it.partitions().iter().any(|(_, it)| !it.offline.is_empty());
        story.run_until("a replica is offline", has_offline);
        story.run_until("it is replaced", |it| !has_offline(it));
        assert!(story.partitions().iter().all(|(_, it)| it.isr.len() == 2));
        story.run_until("it says why", |it| it.begun().contains(&MoveReason::ReplicaOffline));
        story.end();
    });
}

#[test]
fn busy_partitions_that_share_a_disk_and_a_shard_are_parted_and_then_stay() {
    tell(|| {
        let mut story = Story::new(6, 2, &[]);
        story.create(&[[1, 2], [2, 1], [3, 4], [4, 3]]);
        let has_shards = |it: &&Rc<Process>| it.shards.len() > 1;
        let process = story.world.processes.borrow().values().find(has_shards).unwrap().clone();
        let own =
            story.partitions().into_iter().filter(|(_, it)| it.replicas.contains(&process.node));
        let ids: Vec<_> = own.map(|(id, _)| id).collect();
        // The shard and the directory of each of the two.
        let places = || -> Vec<_> {
            let of_shard = |shard: &Rc<Shard>| {
                let (replicas, store) = (shard.replicas(), shard.storage.store());
                Vec::from_iter(replicas.iter().map(|(key, _)| (shard.index, store[key].root())))
            };
            process.shards.iter().flat_map(of_shard).collect()
        };
        story.run_until("it has both", |_| places().len() == 2);
        process.link.submit(Request::ChangeLanes(ids.iter().map(|&id| (id, Lane(0))).collect()));
        ids.iter().for_each(|&id| move_to_directory(&process.shards[0], id, 0, None).unwrap());
        story.run_until("they are together", |_| places() == [(0, 0); 2]);
        story.load(&[2; 4], true);
        story.come_to_rest();
        assert!(matches!(places()[..], [a, b] if a.0 != b.0 && a.1 != b.1), "{:?}", places());
        story.end();
    });
}

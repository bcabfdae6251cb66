//! What every part of one simulation shares.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane::config::NodeConfig;
use corelane::coordinator::group::partition_for;
use corelane::ids::{DirectoryId, NodeId, OFFSETS_TOPIC, PartitionId};
use corelane::metadata::{Image, Topic};
use fastrand::Rng;

use super::balancer;
use super::consumer_group::SESSION_MS;
use super::counts::{Counts, Event};
use super::history::History;
use super::offsets::CommittedOffsets;
use super::outcomes::Outcomes;
use super::process::Process;
use super::quorum::Quorum;
use super::share_group::LOCK_MS;
use crate::sim::{Clock, Executor, Network, Shard, Task, Tcp};

/// The machine on which the controller runs.
pub const CONTROLLER: NodeId = NodeId(0);

pub const DISKS_MAX: usize = 3;

/// Room for a few journal files.
pub const RESERVE_BYTES: u64 = 256 << 10;

pub struct World {
    pub nodes: Vec<NodeId>,
    pub config: Arc<NodeConfig>,
    /// Of each node.
    pub disk_count: usize,
    /// Planned stops are the only faults, one at a time, so even `acks=1` must lose nothing.
    pub has_only_planned_stops: bool,
    /// The faults have stopped.
    pub faults_are_over: Cell<bool>,
    /// The one node whose disk flips bits, once it has.
    pub corrupted_node: Cell<Option<NodeId>>,
    /// A flip on that node has hit a segment or a journal, of which it has no second copy.
    pub has_corrupted_records: Cell<bool>,
    pub has_damaged_journal_end: Cell<bool>,
    /// The nodes that have had a disk broken or offline.
    pub nodes_with_outages: RefCell<BTreeSet<NodeId>>,
    /// Clients send requests just before this time, so that the fault finds them in flight.
    pub next_fault: Cell<Instant>,
    pub clock: Rc<Clock>,
    pub network: Rc<Network>,
    pub tcp: Rc<Tcp>,
    /// The most that a producer's occasional large value takes.
    pub large_value_bytes: usize,
    /// Whether some batches expand to megabytes, which makes a run slow.
    pub has_huge_batches: bool,
    /// Runs the clients and the controller.
    pub executor: Executor,
    pub quorum: Quorum,
    /// Each client by name. All must finish once the faults have stopped.
    pub clients: RefCell<Vec<(String, Task<()>)>>,
    pub processes: RefCell<BTreeMap<NodeId, Rc<Process>>>,
    /// One for every partition that has ever existed.
    pub histories: RefCell<BTreeMap<PartitionId, History>>,
    /// The empty directories that have stood in for a disk that was not mounted.
    pub empty_mounts: RefCell<BTreeSet<DirectoryId>>,
    /// The start and end of each block of producer ids that a broker has been given.
    pub producer_id_blocks: RefCell<BTreeMap<i64, i64>>,
    /// The ids that producers have been given.
    pub producer_ids: RefCell<BTreeSet<i64>>,
    pub offsets: CommittedOffsets,
    pub outcomes: Outcomes,
    pub counts: RefCell<Counts>,
    serial: Cell<i64>,
    random: RefCell<Rng>,
}

pub fn rack_of(node: NodeId) -> String {
    format!("rack-{}", node.0 % 3)
}

/// Timeouts are short, so that a few seconds see many of them.
fn draw_config(random: &mut Rng) -> NodeConfig {
    let of_balancer = balancer::draw_settings(random);
    let mut among = |values: &[&'static str]| *random.choice(values).unwrap();
    let pairs = [
        ("broker.session.timeout.ms", among(&["300", "300", "600", "2000"])),
        ("log.dir.stall.timeout.ms", "2000"),
        ("replica.lag.time.max.ms", among(&["500", "1000", "30000"])),
        ("replica.straggler.time.max.ms", among(&["100", "500"])),
        ("leader.imbalance.check.interval.seconds", among(&["1", "300"])),
        ("replica.fetch.wait.max.ms", among(&["200", "500"])),
        ("replica.socket.timeout.ms", among(&["500", "1500"])),
        ("log.retention.check.interval.ms", among(&["200", "700"])),
        ("log.cleaner.backoff.ms", among(&["200", "700"])),
        ("shard.background.percent", among(&["5", "20", "100"])),
        ("group.initial.rebalance.delay.ms", among(&["0", "50"])),
        ("group.min.session.timeout.ms", "100"),
        ("group.consumer.session.timeout.ms", SESSION_MS),
        ("group.consumer.min.session.timeout.ms", SESSION_MS),
        ("group.consumer.heartbeat.interval.ms", "200"),
        ("group.consumer.min.heartbeat.interval.ms", "200"),
        ("group.share.record.lock.duration.ms", LOCK_MS),
        ("group.share.min.record.lock.duration.ms", LOCK_MS),
        ("group.share.delivery.count.limit", "25"),
        ("group.share.max.delivery.count.limit", "25"),
        ("group.share.partition.max.record.locks", among(&["100", "2000"])),
        ("offsets.commit.timeout.ms", among(&["300", "5000"])),
        ("offsets.topic.num.partitions", "2"),
        ("offsets.topic.replication.factor", among(&["2", "3", "3"])),
        ("transaction.state.log.num.partitions", "2"),
        ("transaction.state.log.replication.factor", among(&["2", "3", "3"])),
        // The other topics have their own values for these two.
        ("log.roll.ms", among(&["200", "600"])),
        ("log.cleaner.min.cleanable.ratio", "0.1"),
    ];
    let mut config = NodeConfig::from_pairs(&[&pairs[..], &of_balancer].concat()).unwrap();
    config.shard_memory_bytes = random.choice([4 << 10, 32 << 10, 1 << 20]).unwrap();
    (config.log_dir_reserved_bytes, config.selects_replica_by_rack) = (RESERVE_BYTES, true);
    config.replica_fetch_max_bytes = random.choice([1, 2000, 1 << 20]).unwrap();
    config.replica_fetch_response_max_bytes = random.choice([1, 1 << 20]).unwrap();
    config
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let clock = Rc::new(Clock::default());
        let network = Rc::new(Network::new(clock.clone(), random.u64(..)));
        network.latency_max.set(Duration::from_micros(random.choice([100, 1000, 8000]).unwrap()));
        let tcp = Rc::new(Tcp::new(network.clone(), random.u64(..)));
        tcp.window_bytes.set(random.choice([4 << 10, 32 << 10, 1 << 20]).unwrap());
        Self {
            nodes: (1..=random.choice([3, 3, 3, 4]).unwrap()).map(NodeId).collect(),
            config: Arc::new(draw_config(&mut random)),
            disk_count: random.choice([1, 1, 2, DISKS_MAX]).unwrap(),
            has_only_planned_stops: random.u8(..12) == 0,
            faults_are_over: Cell::new(false),
            corrupted_node: Cell::new(None),
            has_corrupted_records: Cell::new(false),
            has_damaged_journal_end: Cell::new(false),
            nodes_with_outages: RefCell::default(),
            next_fault: Cell::new(clock.now() + Duration::from_millis(random.u64(..1500))),
            clock,
            network,
            tcp,
            large_value_bytes: random.choice([5000, 5000, 30_000]).unwrap(),
            has_huge_batches: random.u8(..8) == 0,
            executor: Executor::new(random.u64(..)),
            quorum: Quorum::default(),
            clients: RefCell::default(),
            processes: RefCell::default(),
            histories: RefCell::default(),
            empty_mounts: RefCell::default(),
            producer_id_blocks: RefCell::default(),
            producer_ids: RefCell::default(),
            offsets: CommittedOffsets::default(),
            outcomes: Outcomes::default(),
            serial: Cell::new(0),
            counts: RefCell::default(),
            random: RefCell::new(random),
        }
    }

    pub fn draw<T>(&self, draw: impl FnOnce(&mut Rng) -> T) -> T {
        draw(&mut self.random.borrow_mut())
    }

    pub fn one_in(&self, count: u32) -> bool {
        self.draw(|random| random.u32(..count) == 0)
    }

    pub fn among<T: Clone>(&self, choices: &[T]) -> T {
        self.draw(|random| random.choice(choices)).expect("there is a choice").clone()
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.draw(|random| random.u64(range.start * 1000..range.end * 1000)))
    }

    pub async fn sleep(&self, millis: Range<u64>) {
        self.clock.sleep(self.millis(millis)).await;
    }

    /// Whether delays may be long enough to count as faults.
    pub fn has_faults(&self) -> bool {
        !self.has_only_planned_stops && !self.faults_are_over.get()
    }

    pub fn may_be_damaged(&self, node: NodeId) -> bool {
        self.corrupted_node.get() == Some(node) && self.has_corrupted_records.get()
    }

    pub fn count(&self, event: Event) {
        self.counts.borrow_mut().add(event, 1);
    }

    /// The committed metadata, which no broker may have seen yet.
    pub fn image(&self) -> Arc<Image> {
        self.quorum.image.borrow().clone()
    }

    pub fn history(&self, id: PartitionId) -> RefMut<'_, History> {
        RefMut::map(self.histories.borrow_mut(), |all| all.get_mut(&id).expect("it was created"))
    }

    /// A number that has not been returned before.
    pub fn next_serial(&self) -> i64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn start_client(&self, name: String, client: impl Future<Output = ()> + 'static) {
        self.clients.borrow_mut().push((name, self.executor.spawn(client)));
    }

    pub fn process(&self, node: NodeId) -> Option<Rc<Process>> {
        self.processes.borrow().get(&node).cloned()
    }

    /// The shard of `node` that owns the partition.
    pub fn shard(&self, node: NodeId, id: PartitionId) -> Option<Rc<Shard>> {
        let shards = &self.process(node)?.shards;
        Some(shards[self.history(id).partition.lane.shard(shards.len())].clone())
    }

    /// The topic that `node` has by this name, unless its shards disagree on which that is.
    pub fn topic_known_to(&self, node: NodeId, name: &str) -> Option<Arc<Topic>> {
        let process = self.process(node)?;
        let mut known = process.shards.iter().map(|it| it.image().topic_named(name).cloned());
        let first = known.next()??;
        known.all(|other| other.is_some_and(|other| other.id == first.id)).then_some(first)
    }

    /// Whether `node` coordinates the group, by the committed metadata and by its own.
    pub fn is_coordinator(&self, node: NodeId, group: &str) -> bool {
        self.image().topic_named(OFFSETS_TOPIC).is_some_and(|topic| {
            let index = partition_for(group, topic.partitions.len());
            let history = self.history(PartitionId { topic: topic.id, index });
            let state = history.state(node);
            state.leads && state.epoch == history.partition.leader_epoch
        })
    }

    /// The partitions that `node` leads, in the order of their topics.
    pub fn led_by(&self, node: NodeId) -> Vec<PartitionId> {
        let image = self.image();
        image.partitions().filter(|(_, it)| it.leader == Some(node)).map(|(id, _)| id).collect()
    }

    /// The partition's leader, or now and then another replica. `None` once it is deleted.
    pub fn guess_leader(&self, id: PartitionId) -> Option<NodeId> {
        let image = self.image();
        let partition = image.partition(id)?;
        let leader = partition.leader.filter(|_| !self.one_in(8));
        Some(leader.unwrap_or_else(|| self.among(&partition.replicas)))
    }
}

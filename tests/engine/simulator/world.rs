//! What every part of one simulation shares.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane::config::NodeConfig;
use corelane::ids::{DirectoryId, NodeId, PartitionId};
use corelane::metadata::Image;
use fastrand::Rng;

use super::counts::{Counts, Event};
use super::history::History;
use super::process::Process;
use super::quorum::Quorum;
use crate::sim::{Clock, Executor, Network, Peers, Shard};

/// The addresses of those who are not brokers.
pub const CONTROLLER: NodeId = NodeId(0);
pub const CLIENTS: NodeId = NodeId(99);

/// A few journal files.
pub const RESERVE_BYTES: u64 = 256 << 10;

pub struct World {
    pub nodes: Vec<NodeId>,
    pub config: Arc<NodeConfig>,
    /// Planned stops are the only faults, one at a time, so even `acks=1` must lose nothing.
    pub is_gentle: bool,
    /// The faults have stopped.
    pub is_calm: Cell<bool>,
    /// The one node whose disk flips bits, once it has.
    pub rotting: Cell<Option<NodeId>>,
    /// A flip there has struck what a checksum cannot get around: a segment or a journal.
    pub has_lost_bits: Cell<bool>,
    pub has_damaged_journal_end: Cell<bool>,
    /// Producers aim at it, so that it finds records on their way.
    pub next_fault: Cell<Instant>,
    pub clock: Rc<Clock>,
    pub network: Rc<Network>,
    /// Runs the clients and the controller.
    pub executor: Executor,
    pub quorum: Quorum,
    /// The nodes whose ports are bound, which they are during recovery too.
    pub listening: RefCell<BTreeSet<NodeId>>,
    pub processes: RefCell<BTreeMap<NodeId, Rc<Process>>>,
    pub peers: Rc<Peers>,
    /// Of every partition that there has ever been.
    pub histories: RefCell<BTreeMap<PartitionId, History>>,
    /// The empty directories that have stood in for a disk that was not mounted.
    pub stand_ins: RefCell<BTreeSet<DirectoryId>>,
    /// The start and end of each block of producer ids that a broker has been given.
    pub producer_ids: RefCell<BTreeMap<i64, i64>>,
    pub counts: RefCell<Counts>,
    random: RefCell<Rng>,
}

/// Timeouts are short, so that a few seconds see many of them.
fn draw_config(random: &mut Rng) -> NodeConfig {
    let mut among = |values: &[&'static str]| *random.choice(values).unwrap();
    let mut config = NodeConfig::from_pairs(&[
        ("broker.session.timeout.ms", among(&["300", "300", "600", "2000"])),
        ("replica.lag.time.max.ms", among(&["500", "1000", "30000"])),
        ("replica.straggler.time.max.ms", among(&["100", "500"])),
        ("leader.imbalance.check.interval.seconds", among(&["1", "300"])),
        ("replica.fetch.wait.max.ms", among(&["200", "500"])),
        ("replica.socket.timeout.ms", among(&["500", "1500"])),
        ("log.retention.check.interval.ms", among(&["200", "700"])),
        ("log.cleaner.backoff.ms", among(&["200", "700"])),
    ])
    .unwrap();
    config.shard_memory_bytes = random.choice([4 << 10, 32 << 10, 1 << 20]).unwrap();
    config.replica_fetch_max_bytes = random.choice([1, 2000, 1 << 20]).unwrap();
    config.replica_fetch_response_max_bytes = random.choice([1, 1 << 20]).unwrap();
    config
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let clock = Rc::new(Clock::default());
        let network = Network::new(clock.clone(), random.u64(..));
        network.latency_max.set(Duration::from_micros(random.choice([100, 1000, 8000]).unwrap()));
        Self {
            nodes: (1..=random.choice([3, 3, 3, 4]).unwrap()).map(NodeId).collect(),
            config: Arc::new(draw_config(&mut random)),
            is_gentle: random.u8(..12) == 0,
            is_calm: Cell::new(false),
            rotting: Cell::new(None),
            has_lost_bits: Cell::new(false),
            has_damaged_journal_end: Cell::new(false),
            next_fault: Cell::new(clock.now() + Duration::from_millis(random.u64(..1500))),
            clock,
            network: Rc::new(network),
            executor: Executor::new(random.u64(..)),
            quorum: Quorum::default(),
            listening: RefCell::default(),
            processes: RefCell::default(),
            peers: Rc::default(),
            histories: RefCell::default(),
            stand_ins: RefCell::default(),
            producer_ids: RefCell::default(),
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
    pub fn is_stormy(&self) -> bool {
        !self.is_gentle && !self.is_calm.get()
    }

    pub fn may_be_damaged(&self, node: NodeId) -> bool {
        self.rotting.get() == Some(node) && self.has_lost_bits.get()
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

    /// The shard of `node` that a client's request for the partition would reach.
    pub fn shard(&self, node: NodeId, id: PartitionId) -> Option<Rc<Shard>> {
        let peers = self.peers.borrow();
        let shards = peers.get(&node)?;
        Some(shards[self.history(id).partition.lane.shard(shards.len())].clone())
    }

    /// Whom a client takes for the leader: now and then a wrong node. `None` once it is deleted.
    pub fn guess_leader(&self, id: PartitionId) -> Option<NodeId> {
        let image = self.image();
        let partition = image.partition(id)?;
        let leader = partition.leader.filter(|_| !self.one_in(8));
        Some(leader.unwrap_or_else(|| self.among(&partition.replicas)))
    }
}

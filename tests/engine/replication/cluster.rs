//! Three nodes and one partition. The test plays the controller.

use std::cell::RefMut;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use corelane::config::NodeConfig;
use corelane::ids::{BrokerEpoch, NodeId, Offset, PartitionId};
use corelane::log::{Identity, Log, LogKey, TICK};
use corelane::metadata::{
    Broker, BrokerStatus, FeatureLevel, Image, IsrProposal, Partition, Topic,
};
use corelane::replication::message::Part;
use corelane::replication::{Acks, AppendOptions, Origin, PendingAcks};
use kafka_protocol::ResponseError;

use crate::sim::{Clock, Machine, Network, Peers, Shard, Task, batch, identity, values};

pub const A: NodeId = NodeId(1);
pub const B: NodeId = NodeId(2);
pub const C: NodeId = NodeId(3);
pub const ALL: [NodeId; 3] = [A, B, C];
pub const LAG: Duration = Duration::from_secs(2);
pub const FETCH_WAIT: Duration = Duration::from_millis(500);
pub const REPLY_BYTES_MAX: usize = 1 << 20;
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// A producer's answer: the offset of its batch, or an error.
pub type Answer = Task<Result<Offset, ResponseError>>;

pub struct Cluster {
    pub machines: BTreeMap<NodeId, Machine>,
    network: Rc<Network>,
    running: Rc<Peers>,
    cuts: Vec<(NodeId, NodeId)>,
    pub clock: Rc<Clock>,
    pub image: Image,
    pub identity: Identity,
    /// The nodes that get no images.
    pub deaf: Vec<NodeId>,
    /// How long a follower may lag, and hold a record back.
    times: (Duration, Duration),
}

fn broker(id: NodeId, epoch: BrokerEpoch) -> Arc<Broker> {
    Arc::new(Broker {
        id,
        epoch,
        status: BrokerStatus::Active,
        shard_count: 1,
        ..Broker::default()
    })
}

impl Cluster {
    /// `A` leads, and all three are in sync.
    pub fn new(min_isr: u16) -> Self {
        Self::seeded(1, min_isr)
    }

    /// No follower counts as a straggler.
    pub fn seeded(seed: u64, min_isr: u16) -> Self {
        Self::with_times(seed, min_isr, LAG, Duration::from_secs(3600))
    }

    pub fn with_times(seed: u64, min_isr: u16, lag: Duration, straggler: Duration) -> Self {
        let (identity, mut image) = (
            identity("t", 1, 0),
            Image { feature_level: FeatureLevel::LATEST, ..Image::default() },
        );
        let partition = Partition {
            replicas: ALL.to_vec(),
            leader: Some(A),
            isr: ALL.to_vec(),
            min_isr,
            ..Partition::default()
        };
        image.insert_topic(Arc::new(Topic {
            id: identity.id().topic,
            name: "t".into(),
            created_version: 1,
            configs: BTreeMap::new(),
            partitions: vec![partition],
            follows_brokers: false,
        }));
        let (machines, running, clock): (_, _, Rc<Clock>) = Default::default();
        let mut cluster = Self {
            machines,
            network: Rc::new(Network::new(clock.clone(), seed)),
            running,
            cuts: Vec::new(),
            clock,
            image,
            identity,
            deaf: Vec::new(),
            times: (lag, straggler),
        };
        for id in ALL {
            let mut machine = Machine::new(seed * 3 + id.0 as u64);
            machine.clock = cluster.clock.clone();
            cluster.machines.insert(id, machine);
            cluster.start(id);
        }
        cluster.publish();
        cluster
    }

    /// Starts a process and registers it. It hears of that with the next image.
    pub fn start(&mut self, id: NodeId) {
        let machine = self.machines.get_mut(&id).unwrap();
        machine.recover(1).unwrap();
        let mut config = NodeConfig::from_pairs(&[]).unwrap();
        (config.replica_lag_time_max, config.replica_straggler_time_max) = self.times;
        (config.node_id, config.shard_cores, config.replica_fetch_wait_max) =
            (id, vec![0], FETCH_WAIT);
        config.replica_fetch_response_max_bytes = REPLY_BYTES_MAX;
        config.replica_socket_timeout = Duration::from_secs(3600);
        let (storage, executor) = (machine.shards[0].clone(), machine.executor.clone());
        let neighbours = (self.network.clone(), self.running.clone());
        let node = Shard::new((Arc::new(config), 0), storage, executor, neighbours);
        node.replies.replace(Some(Vec::new()));
        node.run();
        self.running.borrow_mut().insert(id, vec![node]);
        self.network.set_dark(id, false);
        self.image.version += 1;
        self.image.brokers.insert(id, broker(id, BrokerEpoch(self.image.version as i64)));
    }

    pub fn lose_power(&mut self, id: NodeId) {
        self.running.borrow_mut().remove(&id);
        self.machines.get_mut(&id).unwrap().lose_power();
    }

    pub fn id(&self) -> PartitionId {
        self.identity.id()
    }

    pub fn node(&self, id: NodeId) -> Rc<Shard> {
        self.running.borrow()[&id][0].clone()
    }

    /// The fetch replies that each follower has taken since the last call.
    pub fn take_replies(&self) -> Vec<(NodeId, Vec<Part>)> {
        let taken = |id| self.node(id).replies.replace(Some(Vec::new())).unwrap();
        ALL.into_iter().flat_map(|id| taken(id).into_iter().map(move |parts| (id, parts))).collect()
    }

    pub fn key(&self, id: NodeId) -> LogKey {
        self.machines[&id].find(&self.identity).unwrap().1
    }

    pub fn log(&self, id: NodeId) -> RefMut<'_, Log> {
        let key = self.key(id);
        RefMut::map(self.machines[&id].shards[0].store(), |store| &mut store[key])
    }

    pub fn values(&mut self, id: NodeId) -> Vec<String> {
        values(&self.contents(id))
    }

    pub fn contents(&mut self, id: NodeId) -> Vec<u8> {
        self.machines.get_mut(&id).unwrap().read_all(&self.identity).unwrap()
    }

    pub fn step(&mut self) -> bool {
        self.machines.values_mut().map(Machine::step).filter(|&went_on| went_on).count() > 0
    }

    pub fn settle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the cluster never comes to rest");
    }

    pub fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis().div_ceil(TICK.as_millis()) {
            self.clock.advance(TICK);
            for node in self.running.borrow().values().flatten() {
                node.storage.tick(self.clock.now(), self.clock.now_ms());
                node.replicas.borrow_mut().tick(&mut node.storage.store(), self.clock.now());
            }
            self.settle();
        }
    }

    /// The messages of these nodes, and of no others, wait in both directions.
    pub fn isolate(&mut self, nodes: &[NodeId]) {
        self.network.mend(&self.cuts);
        let links = ALL.into_iter().flat_map(|from| ALL.map(|to| (from, to)));
        self.cuts = links.filter(|(from, to)| nodes.contains(from) || nodes.contains(to)).collect();
        self.network.cut(&self.cuts);
    }

    pub fn heal(&mut self) {
        self.isolate(&[]);
        self.deaf.clear();
        self.publish();
    }

    pub fn send_image(&self, id: NodeId) {
        let (node, epoch) = (self.node(id), self.image.brokers[&id].epoch);
        let (image, now) = (Arc::new(self.image.clone()), self.clock.now());
        node.replicas.borrow_mut().apply_image(&mut node.storage.store(), image, epoch, now);
    }

    pub fn publish(&mut self) {
        self.image.version += 1;
        let running: Vec<_> = self.running.borrow().keys().copied().collect();
        running.into_iter().filter(|id| !self.deaf.contains(id)).for_each(|id| self.send_image(id));
        self.settle();
    }

    pub fn partition(&self) -> &Partition {
        self.image.partition(self.id()).unwrap()
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Partition)) {
        let partition = self.image.partition_mut(self.identity.id()).unwrap();
        partition.epoch.0 += 1;
        change(partition);
        self.publish();
    }

    pub fn elect(&mut self, leader: NodeId, isr: &[NodeId]) {
        self.change(|partition| {
            partition.leader_epoch.0 += 1;
            (partition.leader, partition.isr) = (Some(leader), isr.to_vec());
        });
    }

    pub fn elect_uncleanly(&mut self, leader: NodeId) {
        self.change(|partition| {
            partition.leader_epoch.0 += 1;
            partition.unclean_epoch = partition.leader_epoch;
            (partition.leader, partition.isr) = (Some(leader), vec![leader]);
        });
    }

    pub fn set_isr(&mut self, isr: &[NodeId]) {
        self.change(|partition| partition.isr = isr.to_vec());
    }

    pub fn proposal(&self, leader: NodeId) -> Option<IsrProposal> {
        self.node(leader).replicas.borrow_mut().take_proposals(self.clock.now())?.1.pop()
    }

    pub fn proposed_isr(&self, leader: NodeId) -> Option<Vec<NodeId>> {
        let mut isr: Vec<_> = self.proposal(leader)?.isr.iter().map(|&(node, _)| node).collect();
        isr.sort();
        Some(isr)
    }

    /// Hands a batch to a node, and leaves the rest to later steps.
    pub fn submit(&self, id: NodeId, acks: Acks, batch: Bytes) -> Answer {
        let (node, receipt) = (self.node(id), PendingAcks::default());
        let (now, now_ms) = (self.clock.now(), self.clock.now_ms());
        let terms = AppendOptions {
            acks,
            origin: Origin::Client { zstd_allowed: true },
            now,
            now_ms,
            deadline: now + TIMEOUT,
        };
        let (mut replicas, mut store) = (node.replicas.borrow_mut(), node.storage.store());
        let appended = replicas.append(&mut store, (self.id(), batch), &terms, (&receipt, 0));
        node.executor.spawn(async move {
            let mut failures = receipt.await;
            let base = appended.map_err(|rejection| rejection.error)?.base;
            failures.pop().map_or(Ok(base), |(_, error)| Err(error))
        })
    }

    pub fn produce_batch(&mut self, id: NodeId, acks: Acks, batch: Bytes) -> Answer {
        let answer = self.submit(id, acks, batch);
        self.settle();
        answer
    }

    pub fn produce(&mut self, id: NodeId, acks: Acks, value: &str) -> Answer {
        self.produce_batch(id, acks, batch(self.clock.now_ms(), value))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.running.take();
    }
}

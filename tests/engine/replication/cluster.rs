//! Three nodes that run the real shard, and one partition. The test plays the controller.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use corelane::config::NodeConfig;
use corelane::ids::{BrokerEpoch, NodeId, Offset, PartitionId};
use corelane::log::{Identity, Log, LogKey, TICK};
use corelane::metadata::{
    Broker, BrokerStatus, FeatureLevel, Image, IsrProposal, OnAnswer, Partition, Request, Response,
    Topic, Unanswered,
};
use corelane::peer::replica::decode_fetch_reply;
use corelane::replication::Acks;
use corelane::shard::MemoryPlan;
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::ApiVersionsRequest;

use crate::sim::{
    Client, Clock, ControlThread, Executor, Hardware, Machine, Network, Shard, Task, Tcp, batch,
    endpoint, fetch_request, identity, produce_request, start_shards, values,
};

pub const A: NodeId = NodeId(1);
pub const B: NodeId = NodeId(2);
pub const C: NodeId = NodeId(3);
pub const ALL: [NodeId; 3] = [A, B, C];
pub const LAG: Duration = Duration::from_secs(2);
pub const FETCH_WAIT: Duration = Duration::from_millis(500);
pub const REPLY_BYTES_MAX: usize = 1 << 20;
pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const NEVER: Duration = Duration::from_secs(3600);
/// The longest that a follower waits before it calls its leader again.
pub const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// The logs keep little in memory, so that a few megabytes bring on flushes and reads from disk.
const LOG_MEMORY_BYTES: usize = 2 << 20;
/// The shares are large, so that a held disk does not stop producers or fetches.
const PLANNED_BYTES: usize = 256 << 20;

/// A producer's answer: the offset of its batch, or an error.
pub type Answer = Task<Result<Offset, ResponseError>>;

/// A fetch reply as a leader gave it to its socket.
pub struct FetchReply {
    pub follower: NodeId,
    pub part_count: usize,
    /// The addresses of the buffers that were written: the reply's table, and then its records.
    pub buffers: Vec<Range<*const u8>>,
}

/// The requests of one process that the test has not answered yet.
#[derive(Default)]
struct Outbox {
    queue: RefCell<VecDeque<(Request, OnAnswer)>>,
    taken: RefCell<Option<(Request, OnAnswer)>>,
}

impl ControlThread for Outbox {
    fn submit(&self, _: usize, request: Request, _: Duration, on_answer: OnAnswer) {
        self.queue.borrow_mut().push_back((request, on_answer));
    }

    fn image_version(&self) -> u64 {
        0
    }
}

struct Process {
    shards: Vec<Rc<Shard>>,
    outbox: Rc<Outbox>,
}

pub struct Cluster {
    pub machines: BTreeMap<NodeId, Machine>,
    tcp: Rc<Tcp>,
    clients: Executor,
    running: BTreeMap<NodeId, Process>,
    cuts: Vec<(NodeId, NodeId)>,
    replies: Rc<RefCell<Vec<FetchReply>>>,
    pub clock: Rc<Clock>,
    pub image: Image,
    pub identity: Identity,
    /// The nodes that get no images.
    pub deaf: Vec<NodeId>,
    config: NodeConfig,
    seed: u64,
}

/// From one to eight shards. The partition is on the first, and clients connect to each in turn.
fn config(seed: u64) -> NodeConfig {
    let mut config = NodeConfig::from_pairs(&[]).unwrap();
    config.shard_cores = (0..=seed as usize % 8).collect();
    (config.log_dir_reserved_bytes, config.shard_memory_bytes) = (0, PLANNED_BYTES);
    // No follower counts as a straggler, no read is paced, and only a test compacts.
    (config.replica_lag_time_max, config.replica_straggler_time_max) = (LAG, NEVER);
    (config.shard_background_percent, config.cleaner_backoff) = (100, NEVER);
    (config.replica_fetch_wait_max, config.replica_socket_timeout) = (FETCH_WAIT, NEVER);
    config.replica_fetch_response_max_bytes = REPLY_BYTES_MAX;
    config.selects_replica_by_rack = true;
    config
}

/// `None` for any other write between two brokers.
fn as_fetch_reply(follower: NodeId, buffers: &[IoSlice<'_>]) -> Option<FetchReply> {
    let part_count = decode_fetch_reply(buffers[0].get(4..)?).ok()?.len();
    let buffers = buffers.iter().map(|buffer| buffer.as_ptr_range()).collect();
    Some(FetchReply { follower, part_count, buffers })
}

impl Cluster {
    /// `A` leads, and all three are in sync.
    pub fn new(min_isr: u16) -> Self {
        Self::seeded(1, min_isr)
    }

    pub fn seeded(seed: u64, min_isr: u16) -> Self {
        Self::configured(seed, min_isr, |_| {})
    }

    pub fn with_times(seed: u64, min_isr: u16, lag: Duration, straggler: Duration) -> Self {
        Self::configured(seed, min_isr, |config| {
            (config.replica_lag_time_max, config.replica_straggler_time_max) = (lag, straggler);
        })
    }

    pub fn configured(seed: u64, min_isr: u16, change: impl FnOnce(&mut NodeConfig)) -> Self {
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
        let (clock, replies): (Rc<Clock>, Rc<RefCell<Vec<_>>>) = Default::default();
        let tcp = Rc::new(Tcp::new(Rc::new(Network::new(clock.clone(), seed)), seed));
        let sniffed = replies.clone();
        tcp.sniffer.replace(Some(Box::new(move |from, to, buffers| {
            if from == A && ALL.contains(&to) {
                sniffed.borrow_mut().extend(as_fetch_reply(to, buffers));
            }
        })));
        let mut cluster = Self {
            machines: BTreeMap::new(),
            tcp,
            clients: Executor::new(seed),
            running: BTreeMap::new(),
            cuts: Vec::new(),
            replies,
            clock,
            image,
            identity,
            deaf: Vec::new(),
            config: config(seed),
            seed,
        };
        change(&mut cluster.config);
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
        let config = Arc::new(NodeConfig { node_id: id, ..self.config.clone() });
        let recovery = machine.begin_recovery(config.shard_cores.len());
        let recovered = machine.finish(&recovery).unwrap();
        let (disk, executor) = (machine.disk.clone(), machine.executor.clone());
        let hardware = Hardware { node: id, disk, executor, tcp: self.tcp.clone() };
        let (outbox, listener) = (Rc::<Outbox>::default(), self.tcp.listen(id));
        let plan = MemoryPlan {
            log: MemoryPlan::new(LOG_MEMORY_BYTES).log,
            ..MemoryPlan::new(config.shard_memory_bytes)
        };
        let (shards, _) = start_shards(
            (&hardware, listener),
            (config.clone(), plan),
            recovered,
            outbox.clone(),
            self.seed,
        );
        machine.shards = shards.iter().map(|shard| shard.storage.clone()).collect();
        self.image.version += 1;
        let broker = Broker {
            id,
            epoch: BrokerEpoch(self.image.version as i64),
            status: BrokerStatus::Active,
            rack: Some(format!("rack-{id}")),
            shard_count: shards.len() as u32,
            endpoints: vec![endpoint(&config)],
            ..Broker::default()
        };
        self.image.brokers.insert(id, Arc::new(broker));
        self.running.insert(id, Process { shards, outbox });
    }

    pub fn lose_power(&mut self, id: NodeId) {
        self.running.remove(&id);
        self.machines.get_mut(&id).unwrap().lose_power();
        self.tcp.network.close_all(id);
    }

    pub fn id(&self) -> PartitionId {
        self.identity.id()
    }

    /// The shard that owns the partition.
    pub fn node(&self, id: NodeId) -> Rc<Shard> {
        self.running[&id].shards[0].clone()
    }

    /// The fetch replies that `A` has sent since the last call, by follower.
    pub fn take_replies(&self) -> Vec<FetchReply> {
        let mut replies = self.replies.take();
        replies.sort_by_key(|reply| reply.follower);
        replies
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
        let went_on = self.machines.values_mut().map(Machine::step).filter(|&it| it).count() > 0;
        self.clients.step() || went_on
    }

    pub fn settle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the cluster never comes to rest");
    }

    pub fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis().div_ceil(TICK.as_millis()) {
            self.clock.advance(TICK);
            self.settle();
        }
    }

    /// The messages of these nodes, and of no others, wait in both directions.
    pub fn isolate(&mut self, nodes: &[NodeId]) {
        self.tcp.network.mend(&self.cuts);
        let links = ALL.into_iter().flat_map(|from| ALL.map(|to| (from, to)));
        self.cuts = links.filter(|(from, to)| nodes.contains(from) || nodes.contains(to)).collect();
        self.tcp.network.cut(&self.cuts);
    }

    pub fn heal(&mut self) {
        self.isolate(&[]);
        self.deaf.clear();
        self.publish();
    }

    pub fn send_image(&self, id: NodeId) {
        let (image, epoch) = (Arc::new(self.image.clone()), self.image.brokers[&id].epoch);
        self.running[&id].shards.iter().for_each(|shard| shard.apply_image(image.clone(), epoch));
    }

    pub fn publish(&mut self) {
        self.image.version += 1;
        let running: Vec<_> = self.running.keys().copied().collect();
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

    /// Takes a node's next request to the controller. The one taken before it is accepted first,
    /// without a change of the image, unless the test has refused it.
    pub fn request(&self, id: NodeId) -> Option<Request> {
        self.answer(id, Ok(Ok(())));
        let outbox = &self.running[&id].outbox;
        let (request, on_answer) = outbox.queue.borrow_mut().pop_front()?;
        outbox.taken.replace(Some((request.clone(), on_answer)));
        Some(request)
    }

    /// Refuses the request that was taken last. Without an `error`, it times out.
    pub fn refuse(&self, id: NodeId, error: Option<ResponseError>) {
        self.answer(id, error.map(Err).ok_or(Unanswered));
    }

    fn answer(&self, id: NodeId, answer: Result<Result<(), ResponseError>, Unanswered>) {
        if let Some((request, on_answer)) = self.running[&id].outbox.taken.take() {
            on_answer(answer.map(|result| match request {
                Request::AlterIsr { proposals, .. } => {
                    Response::AlterIsr(vec![result; proposals.len()])
                }
                _ => Response::Outcomes(Vec::new()),
            }));
        }
        while self.machines[&id].executor.step() {}
    }

    /// Those of the next request that has any which the node's latest image has not made stale.
    pub fn proposals(&self, leader: NodeId) -> Vec<IsrProposal> {
        let image = self.node(leader).image();
        let is_current = |proposal: &IsrProposal| {
            image
                .partition(proposal.partition)
                .is_some_and(|it| it.epoch == proposal.partition_epoch)
        };
        while let Some(request) = self.request(leader) {
            if let Request::AlterIsr { proposals, .. } = request
                && proposals.iter().any(is_current)
            {
                return proposals.into_iter().filter(is_current).collect();
            }
        }
        Vec::new()
    }

    pub fn proposal(&self, leader: NodeId) -> Option<IsrProposal> {
        self.proposals(leader).pop()
    }

    pub fn proposed_isr(&self, leader: NodeId) -> Option<Vec<NodeId>> {
        let mut isr: Vec<_> = self.proposal(leader)?.isr.iter().map(|&(node, _)| node).collect();
        isr.sort();
        Some(isr)
    }

    pub fn cross_shard_calls(&self, id: NodeId) -> u64 {
        self.running[&id].shards.iter().map(|shard| shard.meters.cross_shard_calls.get()).sum()
    }

    /// Runs `work` on a new connection to a node, as far as it gets without time passing.
    pub fn with_client<T: 'static>(
        &mut self,
        id: NodeId,
        work: impl AsyncFnOnce(Client) -> T + 'static,
    ) -> Task<T> {
        let tcp = self.tcp.clone();
        let connected = async move { work(Client::connect(&tcp, id).await.unwrap()).await };
        let outcome = self.clients.spawn(connected);
        self.settle();
        outcome
    }

    /// Sends a consumer's fetch that waits at offset `from`. The answer is the high watermark.
    pub fn fetch(&mut self, id: NodeId, from: Offset) -> Answer {
        let request = fetch_request(&[(self.id(), self.partition().leader_epoch, from)], TIMEOUT);
        self.with_client(id, async move |mut client| {
            let response = client.call(&request, NEVER, |response| response).await.unwrap();
            let answer = &response.responses[0].partitions[0];
            answer.error_code.err().map_or(Ok(answer.high_watermark), Err)
        })
    }

    /// Sends a batch to a node in later steps. With `acks=0` there is no reply, and the answer is
    /// offset -1 once the node has answered the request behind it.
    pub fn submit(&self, id: NodeId, acks: Acks, batch: Bytes) -> Answer {
        let code = match acks {
            Acks::None => 0,
            Acks::Leader => 1,
            Acks::All => -1,
        };
        let (request, tcp) =
            (produce_request(&[(self.id(), batch)], code, TIMEOUT), self.tcp.clone());
        self.clients.spawn(async move {
            let lost = ResponseError::NetworkException;
            let mut client = Client::connect(&tcp, id).await.ok_or(lost)?;
            let reply = if acks == Acks::None {
                client.send_one_way(&request);
                client.send(&ApiVersionsRequest::default(), |_| Ok(-1))
            } else {
                client.send(&request, |response| {
                    let answer = &response.responses[0].partition_responses[0];
                    answer.error_code.err().map_or(Ok(answer.base_offset), Err)
                })
            };
            client.receive(&reply).await.ok_or(lost)?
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
        self.clients.kill();
        self.tcp.clear_taps();
    }
}

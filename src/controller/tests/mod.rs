//! Stories told to a controller in virtual time.

mod balancer;
mod brokers;
mod configs;
mod damage;
mod default_replicas;
mod directories;
mod failed_disks;
mod feature_level;
mod isr;
mod lanes;
mod moves;
mod new_partitions;
mod placement;
mod properties;
mod reassignment;
mod topics;
mod unclean;

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;

use super::*;
use crate::ids::{BrokerEpoch, DirectoryId, LeaderEpoch, PartitionId};
use crate::metadata::*;
use crate::peer::control::Message;

const SESSION: Duration = Duration::from_secs(2);

struct Cluster {
    config: Arc<NodeConfig>,
    controller: Controller,
    image: Arc<Image>,
    now: Instant,
    connections: BTreeMap<i32, ConnectionId>,
    counter: u64,
}

/// Everything that the stories send crosses the wire.
fn transmit(message: Message) -> Message {
    let received = Message::decode(&message.encode()).unwrap();
    assert_eq!(received, message);
    received
}

fn nodes(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

fn spread(partitions: i32, factor: i16) -> Layout {
    Layout::Spread { partitions: Some(partitions), replication_factor: Some(factor) }
}

fn new_topic(name: &str, layout: Layout, configs: &[(&str, &str)]) -> NewTopic {
    let configs = configs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    NewTopic { name: name.into(), layout, configs }
}

impl Cluster {
    /// A separate controller, and active brokers 1 to `brokers`.
    fn new(brokers: i32, settings: &[(&str, &str)]) -> Cluster {
        let mut pairs = vec![
            ("node.id", "100"),
            ("process.roles", "controller"),
            ("listeners", "CONTROLLER://127.0.0.1:9093"),
            ("controller.listener.names", "CONTROLLER"),
            ("controller.quorum.voters", "100@127.0.0.1:9093"),
        ];
        pairs.extend(settings);
        let config = Arc::new(NodeConfig::from_pairs(&pairs).unwrap());
        let (now, mut draft) = (Instant::now(), Draft::new(Arc::default()));
        let controller = Controller::new(config.clone(), &mut draft, 0, now);
        BrokerLevels::default().raise_feature_level(&mut draft, []);
        let (image, connections) = Default::default();
        let mut cluster = Cluster { config, controller, image, now, connections, counter: 0 };
        cluster.commit(draft);
        (1..=brokers).for_each(|node| cluster.start(node));
        cluster
    }

    /// Brokers 1 to 3, and the topic `t` with one partition on all of them.
    fn with_partition(configs: &[(&str, &str)]) -> Cluster {
        let mut cluster = Cluster::new(3, &[]);
        let layout = Layout::Assigned(vec![nodes(&[1, 2, 3])]);
        cluster.create(new_topic("t", layout, configs)).unwrap();
        cluster
    }

    fn commit(&mut self, draft: Draft) {
        let decided = draft.image().clone();
        if let Some((delta, _)) = draft.finish() {
            transmit(Message::Changed(delta.clone()));
            self.image = Arc::new(self.image.apply(delta).unwrap());
        }
        assert_eq!(*self.image, decided);
    }

    fn step<T>(&mut self, event: impl FnOnce(&mut Controller, &mut Draft, Instant) -> T) -> T {
        let mut draft = Draft::new(self.image.clone());
        let outcome = event(&mut self.controller, &mut draft, self.now);
        self.commit(draft);
        outcome
    }

    fn fail_over(&mut self) {
        self.counter += 1;
        self.connections.clear();
        let (config, seed) = (self.config.clone(), self.counter);
        self.step(|controller, draft, now| *controller = Controller::new(config, draft, seed, now));
    }

    /// A new process, on the data directory that the node had.
    fn process(&mut self, node: i32) -> Registration {
        self.counter += 1;
        let known = self.image.brokers.get(&NodeId(node));
        let endpoint = Endpoint { listener: "PLAINTEXT".into(), host: "broker".into(), port: 9092 };
        let broker = Broker {
            id: NodeId(node),
            directory: known.map_or_else(|| self.new_directory(), |broker| broker.directory),
            shard_count: 1,
            endpoints: vec![endpoint],
            ..Broker::default()
        };
        let applied = known.and(self.image.position());
        Registration { broker, incarnation: self.counter, applied, ..Registration::default() }
    }

    fn new_directory(&self) -> DirectoryId {
        DirectoryId(Uuid::from_u128(self.counter.into()))
    }

    fn connect(&mut self) -> ConnectionId {
        self.counter += 1;
        ConnectionId(self.counter)
    }

    fn register(&mut self, process: &Registration) -> Admission {
        let connection = self.connect();
        transmit(Message::Register(process.clone()));
        let admission =
            self.step(|c, draft, now| c.register(draft, connection, process.clone(), now));
        if let Admission::Granted(_) = admission {
            self.connections.insert(process.broker.id.0, connection);
        }
        admission
    }

    fn launch(&mut self, process: &Registration) {
        assert!(matches!(self.register(process), Admission::Granted(_)));
        self.beat(process.broker.id.0);
    }

    fn start(&mut self, node: i32) {
        let process = self.process(node);
        self.launch(&process);
    }

    fn broker(&self, node: i32) -> &Broker {
        &self.image.brokers[&NodeId(node)]
    }

    fn heartbeat_of(&self, node: i32) -> Heartbeat {
        let (epoch, version) = (self.broker(node).epoch, self.image.version);
        Heartbeat { node: NodeId(node), epoch, version, stored_version: version, leaving: false }
    }

    fn send(&mut self, beat: Heartbeat) {
        let fresh = self.connect();
        let connection = *self.connections.entry(beat.node.0).or_insert(fresh);
        self.step(|controller, draft, now| controller.heartbeat(draft, connection, beat, now));
    }

    fn beat(&mut self, node: i32) {
        self.send(self.heartbeat_of(node));
    }

    fn disconnect(&mut self, node: i32) {
        if let Some(connection) = self.connections.remove(&node) {
            self.controller.closed(connection, self.now);
        }
    }

    fn tick(&mut self) -> Vec<Probe> {
        self.step(|controller, draft, now| controller.tick(draft, now))
    }

    fn refuse_probes(&mut self, node: i32) {
        for probe in self.tick().iter().filter(|probe| probe.node == NodeId(node)) {
            self.step(|controller, draft, _| controller.refused(draft, probe));
        }
    }

    fn kill(&mut self, node: i32) {
        self.disconnect(node);
        self.refuse_probes(node);
    }

    fn pass(&mut self, time: Duration, beating: &[i32]) {
        let end = self.now + time;
        while self.now < end {
            self.now = end.min(self.now + SESSION / 4);
            beating.iter().for_each(|&node| self.beat(node));
            self.tick();
        }
    }

    fn ask(&mut self, request: Request) -> Response {
        transmit(Message::Request(1, request.clone()));
        let response = self.step(|controller, draft, _| controller.request(draft, request));
        transmit(Message::Response(1, response.clone()));
        response
    }

    fn create_all(
        &mut self,
        topics: Vec<NewTopic>,
        validate_only: bool,
    ) -> Vec<Result<CreatedTopic, ResponseError>> {
        let response = self.ask(Request::CreateTopics { topics, validate_only });
        let Response::CreateTopics(outcomes) = response else { panic!("{response:?}") };
        outcomes.into_iter().map(|outcome| outcome.map_err(|refusal| refusal.error)).collect()
    }

    fn create(&mut self, topic: NewTopic) -> Result<CreatedTopic, ResponseError> {
        self.create_all(vec![topic], false).remove(0)
    }

    fn id(&self) -> PartitionId {
        PartitionId { topic: self.image.topic_ids["t"], index: 0 }
    }

    fn partition(&self) -> &Partition {
        self.image.partition(self.id()).unwrap()
    }

    #[track_caller]
    fn expect(&self, leader: Option<i32>, isr: &[i32], eligible: &[i32]) {
        let partition = self.partition();
        assert_eq!(
            (partition.leader, &partition.isr, &partition.eligible),
            (leader.map(NodeId), &nodes(isr), &nodes(eligible))
        );
    }

    fn proposal(&self, isr: &[i32]) -> IsrProposal {
        let epoch = |node| self.image.brokers.get(&node).map_or(BrokerEpoch(0), |b| b.epoch);
        IsrProposal {
            partition: self.id(),
            leader_epoch: self.partition().leader_epoch,
            partition_epoch: self.partition().epoch,
            isr: nodes(isr).into_iter().map(|node| (node, epoch(node))).collect(),
            hands_over: false,
            cause: WithdrawalCause::default(),
        }
    }

    fn report(&mut self, node: i32, last_epoch: i32, end: i64) {
        self.report_committed(node, last_epoch, 0, end);
    }

    fn report_committed(&mut self, node: i32, last_epoch: i32, high_watermark: i64, end: i64) {
        let (partition, leader_epoch) = (self.id(), self.partition().leader_epoch);
        let last_epoch = LeaderEpoch::from_wire(last_epoch);
        let logs = vec![LogEnd { partition, leader_epoch, last_epoch, end, high_watermark }];
        let broker_epoch = self.broker(node).epoch;
        self.ask(Request::ReportLogEnds { replica: NodeId(node), broker_epoch, logs });
    }

    fn propose(&mut self, leader: i32, proposal: IsrProposal) -> Result<(), ResponseError> {
        let (broker_epoch, proposals) = (self.broker(leader).epoch, vec![proposal]);
        let response =
            self.ask(Request::AlterIsr { leader: NodeId(leader), broker_epoch, proposals });
        let Response::AlterIsr(outcomes) = response else { panic!("{response:?}") };
        outcomes[0]
    }
}

#[test]
fn producer_id_blocks_never_overlap() {
    let mut cluster = Cluster::new(1, &[]);
    let in_one_entry = cluster
        .step(|c, draft, _| [(); 2].map(|()| c.request(draft, Request::AllocateProducerIds)));
    assert_eq!(in_one_entry, [0..1000, 1000..2000].map(Response::AllocateProducerIds));
    cluster.fail_over();
    assert_eq!(
        cluster.ask(Request::AllocateProducerIds),
        Response::AllocateProducerIds(2000..3000)
    );
}

#[test]
fn a_change_shares_the_topics_that_it_leaves_alone() {
    let mut cluster = Cluster::with_partition(&[]);
    let other =
        cluster.create(new_topic("u", Layout::Assigned(vec![nodes(&[2])]), &[])).unwrap().id;
    let (before, changed) = (cluster.image.clone(), cluster.id().topic);
    cluster.kill(1);
    assert!(Arc::ptr_eq(&before.topics[&other], &cluster.image.topics[&other]));
    assert!(!Arc::ptr_eq(&before.topics[&changed], &cluster.image.topics[&changed]));

    let delta = Delta::between(&before, &cluster.image);
    assert!(matches!(cluster.image.apply(delta), Err(DeltaMismatch::Version { .. })));
}

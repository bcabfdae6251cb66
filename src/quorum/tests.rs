//! Whole control planes in one process, on loopback.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use kafka_protocol::ResponseError;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;
use uuid::Uuid;

use super::*;
use crate::ids::NodeId;
use crate::metadata::{
    BrokerStatus, Delta, FeatureLevel, Heartbeat, Image, Layout, NewTopic, Partition, Position,
    QuorumStatus, Request, Response, TopicRef, Unanswered, VoterChange,
};
use crate::peer::control::Message;
use crate::security::MaybeTlsStream;

/// Only bounds a failing test.
const PATIENCE: Duration = Duration::from_secs(60);

/// Stays ours while nothing listens on it, so that a node can restart there.
struct Port(Socket);

impl Port {
    fn reserve() -> Port {
        Port(Port::bind("127.0.0.1:0".parse().unwrap()))
    }

    fn bind(address: SocketAddr) -> Socket {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address.into()).unwrap();
        socket
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap().as_socket().unwrap()
    }

    fn listen(&self) -> TcpListener {
        let socket = Port::bind(self.address());
        socket.listen(128).unwrap();
        socket.into()
    }
}

struct Disk {
    directory: TempDir,
    id: DirectoryId,
    noted: Arc<Noted>,
}

#[derive(Default)]
struct Noted {
    cluster: Mutex<Option<ClusterId>>,
    applied: Mutex<Option<Position>>,
}

impl DirectoryRecord for Noted {
    fn adopt_cluster(&self, cluster: ClusterId) -> Result<()> {
        *self.cluster.lock().unwrap() = Some(cluster);
        Ok(())
    }

    fn store_applied(&self, image: &Image) -> Result<()> {
        *self.applied.lock().unwrap() = image.position();
        Ok(())
    }

    fn confirm_quorum(&self) -> Result<()> {
        Ok(())
    }
}

impl Disk {
    fn new() -> Disk {
        let directory = TempDir::new().unwrap();
        Disk { directory, id: DirectoryId(Uuid::new_v4()), noted: Arc::default() }
    }
}

struct Process {
    control: Control,
    events: std_mpsc::Receiver<Event>,
    _client_listener: TcpListener,
}

struct Node {
    id: i32,
    roles: &'static str,
    quorum: (&'static str, String),
    client_port: Port,
    controller_port: Port,
    process: Option<Process>,
    disk: Disk,
    image: Arc<Mutex<Arc<Image>>>,
}

impl Node {
    fn new(id: i32, roles: &'static str) -> Node {
        Node {
            id,
            roles,
            quorum: Default::default(),
            client_port: Port::reserve(),
            controller_port: Port::reserve(),
            process: None,
            disk: Disk::new(),
            image: Arc::default(),
        }
    }

    fn broker_of(controller: &Node, id: i32) -> Node {
        Node { quorum: controller.quorum.clone(), ..Node::new(id, "broker") }
    }

    fn config(&self) -> NodeConfig {
        let listener = |role| match role {
            "broker" => format!("PLAINTEXT://{}", self.client_port.address()),
            _ => format!("CONTROLLER://{}", self.controller_port.address()),
        };
        NodeConfig::from_pairs(&[
            ("node.id", &self.id.to_string()),
            ("process.roles", self.roles),
            ("listeners", &self.roles.split(',').map(listener).collect::<Vec<_>>().join(",")),
            ("controller.listener.names", "CONTROLLER"),
            ("log.dirs", self.disk.directory.path().to_str().unwrap()),
            (self.quorum.0, &self.quorum.1),
        ])
        .unwrap()
    }

    fn start(&mut self) {
        let config = Arc::new(self.config());
        let client_listener = self.client_port.listen();
        self.image = Arc::default();
        let image = self.image.clone();
        let images = Box::new(move |new: Arc<Image>, _| {
            let mut image = image.lock().unwrap();
            assert!(new.version > image.version);
            assert_eq!(new.feature_level, FeatureLevel::LATEST, "a new cluster starts there");
            *image = new;
        });
        let setup = Setup {
            security: crate::security::Security::load(&config).unwrap(),
            directory: self.disk.id,
            cluster: *self.disk.noted.cluster.lock().unwrap(),
            state: DirectoryState {
                applied: *self.disk.noted.applied.lock().unwrap(),
                has_fixed_address: true,
                ..DirectoryState::default()
            },
            record: self.disk.noted.clone(),
            controller_listeners: Vec::from_iter(
                config.is_controller.then(|| self.controller_port.listen()),
            ),
            broker: config.is_broker.then(|| BrokerSetup {
                disks: vec![],
                failed_disks: vec![],
                lost_disks: vec![],
                suspect_partitions: vec![],
                images,
            }),
            config,
        };
        let (sender, events) = std_mpsc::channel();
        let control = start(setup, Box::new(move |event| drop(sender.send(event)))).unwrap();
        self.process = Some(Process { control, events, _client_listener: client_listener });
    }

    fn kill(&mut self) {
        self.process = None;
    }

    fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    fn await_ready(&self) {
        let event = self.process().events.recv_timeout(PATIENCE);
        assert!(matches!(event, Ok(Event::Ready)), "node {}: {event:?}", self.id);
    }

    fn await_fatal(&self) -> String {
        match self.process().events.recv_timeout(PATIENCE) {
            Ok(Event::Fatal(error)) => format!("{error:#}"),
            other => panic!("node {}: {other:?}", self.id),
        }
    }

    fn image(&self) -> Arc<Image> {
        self.image.lock().unwrap().clone()
    }

    #[track_caller]
    fn await_image(&self, condition: impl Fn(&Image) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !condition(&self.image()) {
            assert!(Instant::now() < deadline, "node {}: {:#?}", self.id, self.image());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn ask_within(&self, request: Request, timeout: Duration) -> Result<Response, Unanswered> {
        let (sender, answer) = std_mpsc::channel();
        let on_answer = Box::new(move |answer| sender.send(answer).unwrap());
        self.process().control.link().submit(request, timeout, on_answer);
        answer.recv().unwrap()
    }

    fn allocate(&self) -> std::ops::Range<i64> {
        match self.ask_within(Request::AllocateProducerIds, PATIENCE) {
            Ok(Response::AllocateProducerIds(ids)) => ids,
            other => panic!("{other:?}"),
        }
    }

    fn quorum(&self) -> QuorumStatus {
        match self.ask_within(Request::DescribeQuorum, PATIENCE) {
            Ok(Response::DescribeQuorum(status)) => status,
            other => panic!("{other:?}"),
        }
    }

    fn voters(&self) -> Vec<i32> {
        self.quorum().members.iter().filter(|it| it.is_voter).map(|it| it.node.0).collect()
    }

    fn try_change(&self, node: &Node, adds: bool) -> Result<(), ResponseError> {
        let change = VoterChange { node: NodeId(node.id), directory: node.disk.id, adds };
        match self.ask_within(Request::ChangeVoter(change), PATIENCE) {
            Ok(Response::Outcomes(mut outcomes)) => outcomes.remove(0).map_err(|it| it.error),
            other => panic!("{other:?}"),
        }
    }

    fn change(&self, node: &Node, adds: bool) {
        self.await_image(|_| self.try_change(node, adds) != Err(ResponseError::RequestTimedOut));
        assert_eq!(self.voters().contains(&node.id), adds);
    }

    /// Asks again if the controller changed meanwhile.
    fn create(&self, name: &str, partitions: i32) {
        let layout = Layout::Spread { partitions: Some(partitions), replication_factor: None };
        let topics = vec![NewTopic { name: name.into(), layout, configs: BTreeMap::new() }];
        let request = Request::CreateTopics { topics, validate_only: false };
        let answer = (0..3).find_map(|_| self.ask_within(request.clone(), PATIENCE).ok());
        assert!(self.image().topic_named(name).is_some(), "{answer:?}");
    }
}

fn quorum_of(count: i32, roles: &'static str, with_ids: bool) -> Vec<Node> {
    let mut nodes: Vec<_> = (1..=count).map(|id| Node::new(id, roles)).collect();
    let voter = |node: &Node| match with_ids {
        true => format!("{}@{}", node.id, node.controller_port.address()),
        false => node.controller_port.address().to_string(),
    };
    let voters = nodes.iter().map(voter).collect::<Vec<_>>().join(",");
    let key =
        if with_ids { "controller.quorum.voters" } else { "controller.quorum.bootstrap.servers" };
    nodes.iter_mut().for_each(|node| node.quorum = (key, voters.clone()));
    nodes
}

fn start_all(nodes: &mut [Node]) {
    nodes.iter_mut().for_each(Node::start);
    nodes.iter().for_each(Node::await_ready);
    for node in nodes.iter().filter(|node| node.roles != "controller") {
        node.await_image(|image| nodes.iter().all(|other| image.is_active(NodeId(other.id))));
    }
}

fn combined(count: i32) -> Vec<Node> {
    let mut nodes = quorum_of(count, "broker,controller", true);
    start_all(&mut nodes);
    nodes
}

fn partitions(image: &Image) -> impl Iterator<Item = &Partition> {
    image.topics.values().flat_map(|topic| &topic.partitions)
}

fn all_have_leaders(image: &Image) -> bool {
    partitions(image).all(|partition| partition.leader.is_some_and(|node| image.is_active(node)))
}

#[test]
fn a_lone_node_keeps_its_metadata_across_a_snapshot_and_a_restart() {
    let node = &mut combined(1)[0];
    node.create("kept", 2);
    node.create("gone", 1);
    let delete = Request::DeleteTopics(vec![TopicRef::Name("gone".into())]);
    node.ask_within(delete, PATIENCE).unwrap();
    let last_ids = (0..raft::ENTRIES_PER_SNAPSHOT + 50).map(|_| node.allocate()).last().unwrap();
    let snapshot = node.disk.directory.path().join("quorum/snapshot");
    node.await_image(|_| snapshot.exists());
    let before = node.image();

    node.kill();
    node.start();
    node.await_ready();
    let after = node.image();
    assert_eq!((after.cluster_id, &after.topic_ids), (before.cluster_id, &before.topic_ids));
    assert_eq!(after.topics.len(), 1);
    for (old, new) in partitions(&before).zip(partitions(&after)) {
        assert!(new.leader == Some(NodeId(1)) && new.leader_epoch > old.leader_epoch);
    }
    assert!(node.allocate().start >= last_ids.end);
}

#[test]
fn voters_without_ids_find_each_other() {
    let mut nodes = quorum_of(3, "broker,controller", false);
    start_all(&mut nodes);
    nodes[2].create("orders", 3);
    let cluster = nodes[2].image().cluster_id;
    assert!(nodes.iter().all(|node| *node.disk.noted.cluster.lock().unwrap() == Some(cluster)));
    assert!(partitions(&nodes[2].image()).all(|partition| partition.replicas.len() == 3));
}

#[test]
fn a_cluster_forms_only_once_every_voter_is_there() {
    let mut nodes = quorum_of(3, "broker,controller", true);
    nodes[..2].iter_mut().for_each(Node::start);
    let early = nodes[0].ask_within(Request::AllocateProducerIds, Duration::from_secs(1));
    assert_eq!(early, Err(Unanswered));
    nodes[2].start();
    nodes.iter().for_each(Node::await_ready);
}

/// Each node dies in turn, so one of the deaths is that of the quorum's leader.
#[test]
fn any_node_may_die() {
    let mut nodes = combined(3);
    for victim in 0..3 {
        let (dead, witness) = (NodeId(nodes[victim].id), (victim + 1) % 3);
        let name = format!("before-{dead}");
        nodes[witness].create(&name, 6);
        let topic = nodes[witness].image().topic_ids[name.as_str()];
        nodes[victim].kill();
        nodes[witness].allocate();
        nodes[witness].await_image(|image| !image.is_active(dead));
        let image = nodes[witness].image();
        assert!(partitions(&image).all(|partition| !partition.isr.contains(&dead)));
        assert!(image.topics[&topic].partitions.iter().all(|p| p.leader.is_some()));
        nodes[victim].start();
        nodes[victim].await_ready();
    }
}

#[test]
fn every_partition_has_a_leader_after_a_full_restart() {
    let mut nodes = combined(3);
    nodes[0].create("orders", 6);
    let before = nodes[0].image();
    nodes.iter_mut().for_each(Node::kill);
    start_all(&mut nodes);
    for node in &nodes {
        node.await_image(all_have_leaders);
        assert_eq!(node.image().topic_ids, before.topic_ids);
    }
}

#[test]
fn a_wiped_voter_takes_its_old_place_as_a_new_member() {
    let mut nodes = combined(3);
    nodes[1].create("orders", 3);
    // So that the log has been purged, and it needs a snapshot.
    for _ in 0..raft::ENTRIES_PER_SNAPSHOT + 50 {
        nodes[1].allocate();
    }
    nodes[0].kill();
    nodes[0].disk = Disk::new();
    // As a controller alone, it is ready only once it is a voter.
    nodes[0].roles = "controller";
    nodes[0].start();
    nodes[0].await_ready();

    // A majority now needs its vote.
    nodes[2].kill();
    let ids = nodes[1].allocate();
    assert!(ids.start > 0);
    assert_eq!(*nodes[0].disk.noted.cluster.lock().unwrap(), Some(nodes[1].image().cluster_id));
}

#[test]
fn a_wiped_voter_does_not_make_a_majority() {
    let mut nodes = combined(3);
    nodes[0].create("orders", 3);
    nodes.iter_mut().for_each(Node::kill);
    nodes[0].disk = Disk::new();
    nodes[..2].iter_mut().for_each(Node::start);
    let early = nodes[1].ask_within(Request::AllocateProducerIds, Duration::from_secs(3));
    assert_eq!(early, Err(Unanswered));

    nodes[2].start();
    nodes.iter().for_each(Node::await_ready);
    nodes[0].await_image(all_have_leaders);
    assert_eq!(partitions(&nodes[0].image()).count(), 3);
    assert!(partitions(&nodes[0].image()).all(|p| !p.isr.contains(&NodeId(1))));
}

#[test]
fn a_leaving_node_hands_over_before_it_stops() {
    let mut nodes = combined(3);
    nodes[0].create("orders", 6);
    nodes[0].process().control.leave(PATIENCE);
    let image = nodes[0].image();
    assert_eq!(image.brokers[&NodeId(1)].status, BrokerStatus::Fenced);
    assert!(all_have_leaders(&image));
    assert!(partitions(&nodes[1].image()).all(|partition| partition.leader != Some(NodeId(1))));

    // The last node has no quorum to ask, and does not wait for one.
    nodes[0].kill();
    nodes[1].process().control.leave(PATIENCE);
    nodes[1].kill();
    nodes[2].process().control.leave(Duration::MAX);
}

#[test]
fn a_second_broker_with_one_node_id_is_refused() {
    let mut controller = quorum_of(1, "controller", true);
    start_all(&mut controller);
    let mut first = [Node::broker_of(&controller[0], 5)];
    start_all(&mut first);
    let epoch = first[0].image().brokers[&NodeId(5)].epoch;

    let mut second = Node::broker_of(&controller[0], 5);
    second.start();
    let message = second.await_fatal();
    let expected = format!("running broker at {}", first[0].client_port.address());
    assert!(message.contains("node.id 5") && message.contains(&expected), "{message}");
    first[0].allocate();
    assert_eq!(first[0].image().brokers[&NodeId(5)].epoch, epoch);
}

#[test]
fn a_broker_succeeds_one_that_called_the_controller_after_it_and_then_died() {
    let mut controller = quorum_of(1, "controller", true);
    start_all(&mut controller);
    let mut first = [Node::broker_of(&controller[0], 5)];
    start_all(&mut first);
    let (node, image) = (NodeId(5), first[0].image());
    let epoch = image.brokers[&node].epoch;

    let mut second = Node::broker_of(&controller[0], 5);
    second.start();
    // It learns the cluster's id on its first connection.
    first[0].await_image(|_| second.disk.noted.cluster.lock().unwrap().is_some());
    let last_words = async {
        let stream =
            tokio::net::TcpStream::connect(controller[0].controller_port.address()).await?;
        let mut call = connection::Connection::open(
            MaybeTlsStream::Plain(stream),
            FeatureLevel::V1,
            &Message::Follow,
        )
        .await?;
        assert!(matches!(call.reader.receive().await?, Message::Welcome { .. }));
        let beat =
            Heartbeat { node, epoch, version: image.version, stored_version: 0, leaving: false };
        call.writer.send(&Message::Heartbeat(beat)).await?;
        while !matches!(call.reader.receive().await?, Message::HeartbeatAnswer) {}
        anyhow::Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(last_words).unwrap();
    first[0].kill();
    second.await_ready();
    assert!(second.image().brokers[&node].epoch > epoch);
}

#[test]
fn a_directory_of_another_cluster_is_refused() {
    let mut nodes = quorum_of(3, "controller", true);
    start_all(&mut nodes);
    let mut broker = Node::broker_of(&nodes[0], 5);
    *broker.disk.noted.cluster.lock().unwrap() = Some(ClusterId(Uuid::new_v4()));
    broker.start();
    assert!(broker.await_fatal().contains("belongs to cluster"));

    let mut foreign = combined(1).remove(0);
    foreign.kill();
    nodes[0].kill();
    nodes[0].disk = foreign.disk;
    nodes[0].start();
    assert!(nodes[0].await_fatal().contains("belongs to cluster"));
}

#[test]
fn a_lone_nodes_quorum_grows_into_empty_nodes() {
    let mut lone = combined(1).remove(0);
    lone.create("kept", 1);
    lone.kill();
    let mut nodes = quorum_of(3, "controller", true);
    nodes[0].disk = lone.disk;
    start_all(&mut nodes);

    nodes[0].kill();
    let mut broker = [Node::broker_of(&nodes[1], 5)];
    start_all(&mut broker);
    assert!(broker[0].image().topic_named("kept").is_some());
}

/// Node 1 alone, and then others whose settings name only it.
fn grown_to(count: i32) -> Vec<Node> {
    let mut nodes = combined(1);
    nodes[0].create("kept", 1);
    let first =
        ("controller.quorum.bootstrap.servers", nodes[0].controller_port.address().to_string());
    for id in 2..=count {
        let mut node = Node { quorum: first.clone(), ..Node::new(id, "broker,controller") };
        node.start();
        node.await_ready();
        assert!(!nodes[0].voters().contains(&id));
        nodes[0].change(&node, true);
        nodes.push(node);
    }
    nodes
}

#[test]
fn controllers_added_while_running_outlive_the_first_and_a_restart() {
    let mut nodes = grown_to(3);
    assert_eq!(nodes[1].try_change(&nodes[2], true), Err(ResponseError::DuplicateVoter));
    nodes[0].await_image(|image| image.controllers.len() == 3);
    nodes[0].create("wide", 1);
    assert_eq!(nodes[0].image().topic_named("wide").unwrap().partitions[0].replicas.len(), 3);

    // No settings name nodes 2 and 3.
    nodes.iter_mut().for_each(Node::kill);
    nodes[1..].iter_mut().for_each(Node::start);
    nodes[1..].iter().for_each(Node::await_ready);
    assert!(nodes[2].image().topic_named("kept").is_some());

    // A broker that knows only a controller which is not the active one.
    nodes[0].start();
    let mut broker = Node::broker_of(&nodes[1], 5);
    broker.start();
    broker.await_ready();
}

#[test]
fn a_dead_controllers_id_moves_to_a_new_address_only_when_an_operator_says_so() {
    let mut nodes = grown_to(3);
    nodes[2] = Node { quorum: nodes[2].quorum.clone(), ..Node::new(3, "controller") };
    nodes[2].start();
    nodes[2].await_ready();
    let is_voter_now = |nodes: &[Node]| {
        let members = nodes[0].quorum().members;
        members.iter().any(|member| member.is_voter && member.directory == nodes[2].disk.id)
    };
    assert!(!is_voter_now(&nodes));
    nodes[0].change(&nodes[2], true);
    assert!(is_voter_now(&nodes) && nodes[0].voters() == [1, 2, 3]);
    nodes[1].kill();
    nodes[0].allocate();
}

#[test]
fn a_wiped_first_node_that_names_only_itself_joins_the_cluster_that_calls_it() {
    let mut nodes = grown_to(3);
    let old = nodes[0].disk.id;
    nodes[0].kill();
    nodes[1].allocate();
    nodes[0].disk = Disk::new();
    nodes[0].start();
    nodes[0].await_ready();
    assert_eq!(nodes[0].image().cluster_id, nodes[1].image().cluster_id);
    nodes[0].await_image(|image| {
        image.controllers.len() == 3
            && image.controllers.iter().all(|advertised| advertised.directory != old)
    });
}

#[test]
fn a_node_that_has_formed_its_own_cluster_does_not_stop_the_others() {
    let mut nodes = grown_to(3);
    let cluster = nodes[0].image().cluster_id;
    nodes.iter_mut().for_each(Node::kill);
    nodes[0].disk = Disk::new();
    nodes[0].start();
    nodes[0].await_ready();
    nodes[0].kill();
    nodes[1..].iter_mut().for_each(Node::start);
    nodes[1..].iter().for_each(Node::await_ready);
    nodes[0].start();
    nodes[0].await_ready();
    assert_ne!(nodes[0].image().cluster_id, cluster);
    for node in &nodes[1..] {
        node.allocate();
    }
}

#[test]
fn the_active_controller_can_be_removed_and_stays_out_until_it_is_added() {
    let mut nodes = combined(3);
    let leaving = nodes[0].quorum().leader.0 as usize - 1;
    let [other, last] = [1, 2].map(|step| (leaving + step) % 3);
    nodes[other].change(&nodes[leaving], false);
    nodes[leaving].kill();
    nodes[leaving].start();
    let is_candidate = |status: QuorumStatus| {
        status.members.iter().any(|member| !member.is_voter && member.advertised.is_some())
    };
    nodes[other].await_image(|_| is_candidate(nodes[other].quorum()));
    assert_eq!(nodes[other].try_change(&nodes[leaving], false), Err(ResponseError::VoterNotFound));

    nodes[other].change(&nodes[last], false);
    assert_eq!(nodes[other].try_change(&nodes[other], false), Err(ResponseError::InvalidRequest));
    nodes[other].change(&nodes[leaving], true);
    nodes[other].change(&nodes[last], true);
    nodes[other].kill();
    nodes[leaving].allocate();
}

#[test]
fn a_removal_that_would_leave_no_majority_is_refused() {
    let mut nodes = combined(3);
    nodes[2].kill();
    let is_missed = |status: QuorumStatus| {
        status.members[2].silence.is_none_or(|silence| silence > Duration::from_secs(2))
    };
    nodes[0].await_image(|_| is_missed(nodes[0].quorum()));
    assert_eq!(nodes[0].try_change(&nodes[1], false), Err(ResponseError::RequestTimedOut));
    nodes[0].change(&nodes[2], false);
}

#[test]
fn a_controller_knows_when_the_majority_is_lost() {
    let mut nodes = quorum_of(3, "controller", true);
    start_all(&mut nodes);
    let has_majority = |node: &Node| node.process().control.link().has_majority();
    nodes[0].await_image(|_| nodes.iter().all(has_majority));
    nodes[1..].iter_mut().for_each(Node::kill);
    nodes[0].await_image(|_| !has_majority(&nodes[0]));
    nodes[1].start();
    nodes[0].await_image(|_| has_majority(&nodes[0]));
}

#[test]
fn garbage_closes_only_its_own_connection() {
    let node = &combined(1)[0];
    let greeted = |bytes: &[u8]| [&connection::greeting(FeatureLevel::V1)[..], bytes].concat();
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        greeted(&u32::MAX.to_le_bytes()),
        greeted(&[0, 0, 0, 0]),
        connection::greeting(FeatureLevel(FeatureLevel::LATEST.0 + 1)),
        greeted(&[8, 0, 0, 0, 4, 0, 0, 0, 255, 255, 255, 127]),
    ] {
        let mut stream = TcpStream::connect(node.controller_port.address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(&garbage).unwrap();
        let outcome = stream.read(&mut [0; 16]).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{outcome:?}");
    }
    assert_eq!(node.allocate(), 0..1000);
}

#[test]
fn a_broker_that_is_too_old_for_its_cluster_stops_and_joins_nothing() {
    let later_release = quorum_of(1, "controller", true);
    let listener = later_release[0].controller_port.listen();
    let mut broker = Node::broker_of(&later_release[0], 5);
    broker.start();
    let (cluster, feature_level) = (ClusterId(Uuid::new_v4()), FeatureLevel(u16::MAX));
    let snapshot = Delta { version: 9, cluster_id: cluster, feature_level, ..Delta::default() };
    let mut answers = [
        Message::Welcome { session_timeout: PATIENCE, snapshot },
        Message::Refused { cluster, reason: "too old".into() },
    ]
    .into_iter();
    let mut streams = Vec::new();
    while answers.len() > 0 {
        let (mut stream, mut start) = (listener.accept().unwrap().0, [0; 12]);
        stream.read_exact(&mut start).unwrap();
        let mut opening = vec![0; u32::from_le_bytes(*start.last_chunk().unwrap()) as usize];
        stream.read_exact(&mut opening).unwrap();
        if Message::decode_with_level(&opening).unwrap() == (Message::Follow, FeatureLevel::LATEST)
        {
            let answer = answers.next().unwrap().encode();
            stream
                .write_all(&[&(answer.len() as u32).to_le_bytes()[..], &answer].concat())
                .unwrap();
            streams.push(stream);
        }
    }
    assert_eq!(broker.await_fatal(), "too old");
    assert_eq!((*broker.disk.noted.cluster.lock().unwrap(), broker.image().version), (None, 0));
}

#[test]
fn every_request_is_answered_once_even_without_a_controller() {
    let absent = quorum_of(1, "controller", true);
    let mut broker = Node::broker_of(&absent[0], 5);
    broker.start();
    let link = broker.process().control.link();
    let (sender, answers) = std_mpsc::channel();
    let submit = || {
        let sender = sender.clone();
        let on_answer = Box::new(move |answer| sender.send(answer).unwrap());
        link.submit(Request::AllocateProducerIds, PATIENCE, on_answer);
    };
    (0..=broker::channel::REQUESTS_MAX).for_each(|_| submit());
    assert_eq!(answers.try_iter().collect::<Vec<_>>(), [Err(Unanswered)]);
    broker.kill();
    submit();
    assert_eq!(
        answers.try_iter().filter(Result::is_err).count(),
        broker::channel::REQUESTS_MAX + 1
    );
}

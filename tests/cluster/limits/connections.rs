//! Connections and file descriptors.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use kafka_protocol::messages::ApiVersionsRequest;
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use socket2::{Domain, Socket, Type};

use super::{Capped, MIB, assert_served};
use crate::support::{ALL, Connection, Layout, PATIENCE, batch_of, wait_for, wait_until};

fn is_answered(client: &mut Connection) -> bool {
    client.try_call(0, &ApiVersionsRequest::default()).is_ok()
}

impl Capped {
    /// A client at 127.0.0.`host`, unless the node refuses it.
    fn try_connect(&self, host: u8) -> Option<Connection> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::new(127, 0, 0, host), 0)).into()).unwrap();
        socket.connect(&self.cluster.address(1).parse::<SocketAddr>().unwrap().into()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut client = Connection::over(socket.into());
        is_answered(&mut client).then_some(client)
    }

    fn limit_open_files(&mut self, current: Option<u64>) {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(self.pid(), Resource::Nofile, limit).unwrap();
    }
}

#[test]
fn clients_past_a_limit_are_closed_until_others_leave() {
    let layout = Layout::combined(1).with("max.connections=8").with("max.connections.per.ip=5");
    let mut node = Capped::start(layout, 16 * MIB);
    let admitted = |node: &Capped, host, count| -> Vec<_> {
        (0..count).map(|_| wait_for("there is room", || node.try_connect(host))).collect()
    };
    let first = admitted(&node, 2, 5);
    assert!((0..50).all(|_| node.try_connect(2).is_none()));
    node.wait_for_log("from 127.0.0.2: max.connections.per.ip allows 5 clients; raise it");
    assert!(node.cluster.process(1).stderr().matches("refused a connection").count() < 50);

    let _second = admitted(&node, 3, 3);
    assert!(node.try_connect(3).is_none());
    node.wait_for_log("from 127.0.0.3: max.connections allows 8 clients");
    drop(first);
    assert_served(&mut admitted(&node, 2, 5)[0], 10);
}

#[test]
fn an_override_replaces_the_limit_of_its_address_and_a_listener_has_its_own() {
    let layout = Layout::combined(1)
        .with("max.connections.per.ip=2")
        .with("max.connections.per.ip.overrides=127.0.0.2:4, 127.0.0.3:0, localhost:100")
        .with("listener.name.plaintext.max.connections=7");
    let mut node = Capped::start(layout, 16 * MIB);
    let mut clients = Vec::new();
    for (host, most, limit) in [
        (2, 4, "max.connections.per.ip.overrides allows 4"),
        (3, 0, "max.connections.per.ip.overrides allows 0"),
        (4, 2, "max.connections.per.ip allows 2"),
        (5, 1, "its listener's max.connections allows 7"),
    ] {
        clients.extend((0..most).map(|_| wait_for("there is room", || node.try_connect(host))));
        assert!(node.try_connect(host).is_none());
        node.wait_for_log(&format!("from 127.0.0.{host}: {limit}"));
    }
    clients.pop();
    wait_for("there is room again", || node.try_connect(5));
}

#[test]
fn clients_past_the_creation_rate_wait_and_are_served() {
    for prefix in ["", "listener.name.plaintext."] {
        let rate = format!("{prefix}max.connection.creation.rate=10");
        let mut cluster = Layout::combined(1).with(&rate).with("quota.window.num=2").start();
        wait_until("a crowd is delayed", || {
            let mut crowd: Vec<_> = (0..15).map(|_| cluster.connect(1)).collect();
            assert!(crowd.iter_mut().all(is_answered));
            cluster.process(1).stderr().contains("delays new connections")
        });
    }
}

#[test]
fn a_crowd_leaves_descriptors_for_followers_and_for_many_partitions() {
    let mut node = Capped::start(Layout::separate(2, 1), 32 * MIB);
    let mut client = node.cluster.connect(1);
    node.limit_open_files(Some(160));
    let crowd: Vec<_> = (0..300).map(|_| node.cluster.connect(1)).collect();
    node.wait_for_log("the limit on open files (ulimit -n) allows");

    // The first topic with two replicas, so its links are made only now.
    client.create_topic("wide", 400, 2, &[]).unwrap();
    let led = wait_for("the topic is known", || {
        let partitions = (0..).zip(client.partitions("wide"));
        let led: Vec<i32> = partitions.filter(|(_, p)| p.leader == Some(1)).map(|p| p.0).collect();
        (!led.is_empty()).then_some(led)
    });
    let batch = batch_of(&[&"x".repeat(100_000)]);
    let ids: Vec<_> =
        led.iter().map(|&index| client.send_produce("wide", index, ALL, batch.clone())).collect();
    ids.into_iter().for_each(|id| assert_eq!(client.produced(id), Ok(0)));
    assert!(client.partitions("wide").iter().all(|partition| partition.is_whole()));

    let data = node.cluster.data_dir(1);
    let has_file = |index: &&i32| data.join(format!("wide-{index}")).exists();
    wait_until("many segments are written", || led.iter().filter(has_file).count() > 100);
    let open = fs::read_dir(format!("/proc/{}/fd", node.cluster.process(1).pid())).unwrap();
    let targets = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let segments = targets
        .filter(|path| path.starts_with(&data) && path.extension().is_some_and(|e| e == "log"));
    // An eighth of the limit, and those being written.
    assert!(segments.count() <= 20 + 32);
    drop(crowd);
    assert_served(&mut wait_for("there is room", || node.try_connect(1)), 10);
}

#[test]
fn a_node_with_no_descriptor_at_all_waits_and_goes_on() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    node.limit_open_files(Some(3));
    // An accept that was under way still has the old limit.
    let _callers = [(); 3].map(|()| node.cluster.connect(1));
    node.wait_for_log("cannot accept connections for now");
    // Enough for a new segment and new journal files.
    let batch = batch_of(&[&"x".repeat(500_000)]);
    let mut producer = Connection::over(client.stream.try_clone().unwrap());
    let producing = std::thread::spawn(move || {
        (0..12).map(|_| producer.produce_batch("orders", 0, ALL, batch.clone())).collect::<Vec<_>>()
    });
    let failed_accepts =
        |node: &mut Capped| node.cluster.process(1).stderr().matches("cannot accept").count();
    wait_until("the shortage has lasted", || failed_accepts(&mut node) >= 10);
    node.limit_open_files(getrlimit(Resource::Nofile).maximum);

    assert_eq!(producing.join().unwrap(), (0..12).map(Ok).collect::<Vec<_>>());
    assert!(is_answered(&mut client));
    node.cluster.stop(1);
    node.cluster.start(1);
    assert_eq!(node.cluster.values("orders", 0).len(), 12);
}

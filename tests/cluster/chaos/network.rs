//! Every link between the nodes, each of which can be cut. Clients reach the nodes directly.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::Arc;

use corelane::node::listeners::ReservedPort;
use corelane::peer::replica::{self, HELLO_BYTES_MAX, PREAMBLE};
use corelane::peer::transactions;

use super::NODES;
use crate::support::{Cluster, Flow, Proxy, Way};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Plane {
    /// Records, and the markers and verifications of transactions.
    Replication,
    /// Raft, heartbeats and metadata.
    Control,
}

pub const PLANES: [Plane; 2] = [Plane::Replication, Plane::Control];

/// The bytes that one node sends to another, whichever of them made the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub plane: Plane,
    pub from: i32,
    pub to: i32,
}

/// Faults overlap, so it counts them, and mends a link or a port when the last has ended.
pub struct Network {
    /// By callee, which advertises one address to all.
    replication: BTreeMap<i32, Proxy>,
    /// By caller and callee.
    control: BTreeMap<(i32, i32), Proxy>,
    cuts: BTreeMap<Link, usize>,
    refusals: BTreeMap<i32, usize>,
}

impl Network {
    /// Routes a cluster that has not started yet through proxies.
    pub fn between(cluster: &mut Cluster) -> Self {
        let (mut replication, mut control) = (BTreeMap::new(), BTreeMap::new());
        for callee in NODES {
            let [peer, controller] = PLANES.map(|_| Arc::new(ReservedPort::new().unwrap()));
            replication.insert(callee, Proxy::identifying(peer, broker_of));
            for caller in NODES {
                let proxy = Proxy::identifying(controller.clone(), move |_| Some(caller));
                control.insert((caller, callee), proxy);
            }
        }
        for node in NODES {
            let peer = &replication[&node];
            let listeners = [
                format!("PLAINTEXT://{}", cluster.address(node)),
                format!("PEER://127.0.0.1:{}", peer.target.port),
                format!("CONTROLLER://127.0.0.1:{}", control[&(node, node)].target.port),
            ];
            let voters = NODES.map(|id| format!("{id}@127.0.0.1:{}", control[&(node, id)].port));
            cluster.set(node, &format!("listeners={}", listeners.join(",")));
            cluster.set(node, &format!("advertised.listeners=PEER://127.0.0.1:{}", peer.port));
            cluster.set(node, "listener.security.protocol.map=PEER:PLAINTEXT");
            cluster.set(node, "inter.broker.listener.name=PEER");
            cluster.set(node, &format!("controller.quorum.voters={}", voters.join(",")));
        }
        Self { replication, control, cuts: BTreeMap::new(), refusals: BTreeMap::new() }
    }

    fn proxy(&self, plane: Plane, caller: i32, callee: i32) -> &Proxy {
        match plane {
            Plane::Replication => &self.replication[&callee],
            Plane::Control => &self.control[&(caller, callee)],
        }
    }

    pub fn cut(&mut self, link: Link) {
        *self.cuts.entry(link).or_default() += 1;
        self.set(link, Flow::Stall);
    }

    /// What was held back arrives now, however stale it is.
    pub fn mend(&mut self, link: Link) {
        let cuts = self.cuts.get_mut(&link).expect("the link was cut");
        *cuts -= 1;
        if *cuts == 0 {
            self.set(link, Flow::Pass);
        }
    }

    fn set(&self, Link { plane, from, to }: Link, flow: Flow) {
        self.proxy(plane, from, to).set_one_way(from, Way::FromCaller, flow);
        self.proxy(plane, to, from).set_one_way(to, Way::ToCaller, flow);
    }

    /// Breaks the connections that the link's sender has made.
    pub fn reset(&self, Link { plane, from, to }: Link) {
        self.proxy(plane, from, to).reset(from);
    }

    /// Makes the node's ports refuse the other nodes, which then take it for dead.
    pub fn refuse(&mut self, node: i32) {
        *self.refusals.entry(node).or_default() += 1;
        self.before(node).for_each(Proxy::refuse);
    }

    pub fn admit(&mut self, node: i32) {
        let refusals = self.refusals.get_mut(&node).expect("the node was refusing");
        *refusals -= 1;
        if *refusals == 0 {
            self.before(node).for_each(Proxy::listen);
        }
    }

    fn before(&mut self, node: i32) -> impl Iterator<Item = &mut Proxy> {
        let control = self.control.iter_mut().filter(move |((_, callee), _)| *callee == node);
        control.map(|(_, proxy)| proxy).chain(self.replication.get_mut(&node))
    }
}

/// A broker names itself in its first write. The controller's probes send nothing.
fn broker_of(caller: &TcpStream) -> Option<i32> {
    let mut opening = [0; HELLO_BYTES_MAX];
    let length = caller.peek(&mut opening).ok().filter(|&length| length > 0)?;
    let hello = &opening[PREAMBLE.len() + size_of::<u32>()..length];
    let broker = match opening.starts_with(&PREAMBLE) {
        true => replica::decode_hello(hello).map(|it| it.follower),
        false => transactions::decode_hello(hello).map(|it| it.caller),
    };
    Some(broker.expect("a broker's first write holds its hello").0)
}

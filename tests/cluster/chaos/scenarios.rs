//! Faults of the network that last, where those of a random run soon end.

use super::NODES;
use super::network::{Link, Network, Plane};
use crate::support::{Cluster, Layout, wait_until};

/// The latest term in which a node became active, and that node.
fn controller(cluster: &mut Cluster) -> (u64, i32) {
    let last_term = |node| {
        let log = cluster.process(node).stderr();
        let term = log.rsplit_once("elected in term ")?.1.lines().next()?.parse().ok()?;
        Some((term, node))
    };
    NODES.into_iter().filter_map(last_term).max().expect("the cluster has formed")
}

#[test]
fn a_controller_that_is_heard_but_hears_nothing_is_replaced() {
    let mut cluster = Layout::combined(3).stopped();
    let mut network = Network::between(&mut cluster);
    cluster.start_all();
    let (_, deaf) = controller(&mut cluster);
    for from in NODES.into_iter().filter(|&node| node != deaf) {
        network.cut(Link { plane: Plane::Control, from, to: deaf });
    }
    wait_until("another controller takes office", || controller(&mut cluster).1 != deaf);
}

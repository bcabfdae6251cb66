//! Plans where replicas and leaders should be, and on which disks and shards. It does no I/O, and
//! serves both `corelane cluster` and the controller's balancer.
//!
//! The steps are in order of importance, and none undoes what an earlier one has achieved. That is
//! why repeated plans come to an end.
//!
//! 1. `repairs`: replicas that must go, the replication factor, racks, and disks that are full.
//! 2. `brokers`: the replicas' traffic, bytes and counts; then the leaders' traffic and counts.
//! 3. `directories`: the traffic and bytes of each broker's disks.
//! 4. `shards`: the traffic of each broker's shards.

mod brokers;
mod counts;
mod directories;
mod layout;
mod repairs;
mod shards;
mod space;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::layout::{Layout, Role};
use crate::config::Tolerances;
use crate::ids::{Lane, NodeId};
use crate::metadata::{DirectorySpace, Load, MoveReason};

/// What a plan starts from.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub brokers: BTreeMap<NodeId, Broker>,
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, Default)]
pub struct Broker {
    /// Brokers without one share a rack.
    pub rack: Option<String>,
    /// Whether it may be given replicas.
    pub is_open: bool,
    /// 0 if that is not known.
    pub shard_count: usize,
    /// Empty if they are not known.
    pub directories: Vec<DirectorySpace>,
}

#[derive(Clone, Debug, Default)]
pub struct Partition {
    /// Any number that tells topics apart.
    pub topic: usize,
    /// The preferred leader first.
    pub replicas: Vec<NodeId>,
    pub lane: Lane,
    pub load: Load,
    /// The directory of each replica, as far as that is known.
    pub directories: Vec<(NodeId, usize)>,
    /// The replicas that must be replaced.
    pub unwanted: Vec<(NodeId, MoveReason)>,
    pub mobility: Mobility,
    /// Brokers that it has lately left. Only a repair takes it back there.
    pub has_left: Vec<NodeId>,
}

/// What a plan may do with a partition. Each level allows all that the ones before it do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mobility {
    Nothing,
    Repairs,
    /// Its replicas may move to other brokers.
    Brokers,
    /// Its leader, its shard and its directories may change too.
    #[default]
    Everything,
}

/// How far a plan goes. Each level includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    UnwantedReplicas,
    FullDisks,
    Everything,
}

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub scope: Scope,
    pub replication_factor: Option<usize>,
    pub evens_leaders: bool,
    /// An operator sees the plan, so it may use a disk that is over the limit if there is no other.
    pub is_attended: bool,
    pub tolerances: Tolerances,
    /// The plan ends after about this many steps, which bounds the time that it takes to make.
    pub steps_max: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    /// An index into the cluster's partitions.
    pub partition: usize,
    pub change: Change,
    pub reason: MoveReason,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Other replicas, or the same ones in another order.
    Replicas {
        from: Vec<NodeId>,
        to: Vec<NodeId>,
    },
    Directory {
        broker: NodeId,
        from: usize,
        to: usize,
    },
    Lane {
        from: Lane,
        to: Lane,
    },
}

/// The moves that reach the goal, the most urgent first.
pub fn plan(cluster: &Cluster, goal: &Goal) -> Vec<Move> {
    let mut layout = Layout::new(cluster, goal);
    repairs::make_valid(&mut layout);
    if goal.scope >= Scope::FullDisks {
        repairs::relieve_full_disks(&mut layout);
    }
    brokers::even_out(&mut layout, Role::Replica);
    if goal.evens_leaders {
        brokers::even_out(&mut layout, Role::Leader);
    }
    let mut lane_moves = Vec::new();
    if goal.scope == Scope::Everything {
        directories::even_out(&mut layout);
        lane_moves = shards::even_out(&mut layout);
    }
    let mut moves = [layout.moves(), lane_moves].concat();
    moves.sort_by_key(|it| it.reason);
    moves
}

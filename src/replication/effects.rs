//! The work that replication asks of its shard, since it does no I/O itself.

use std::collections::BTreeSet;

use super::departure::Departure;
use super::message::SubscriptionId;
use super::stats::Timing;
use crate::ids::{NodeId, Offset, PartitionId};
use crate::log::{LogKey, Signal};

#[derive(Default)]
pub struct Effects {
    /// Waiting consumers whose partitions have changed.
    pub woken: Vec<Watcher>,
    /// Links to leaders, each of which needs a connection for as long as it lasts.
    pub new_links: Vec<LeaderLinkId>,
    pub truncations: Vec<Truncation>,
    /// Followers to pass to `Replicas::remove_straggler` on the other shards.
    pub stragglers: BTreeSet<NodeId>,
    /// Raised when anything is added to the fields above.
    pub work: Signal,
    /// Raised when `Replicas::take_proposals` may have a request for the controller.
    pub proposals: Signal,
    pub departures: Vec<Departure>,
    pub has_departures: Signal,
    pub timings: Vec<Timing>,
}

/// A consumer that waits for a partition to change, and the shard that has its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Watcher {
    pub shard: usize,
    pub waiter: Waiter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Waiter {
    /// A connection, whose parked fetch will look at all of its partitions again.
    Connection(usize),
    /// A fetch session, which will look only at this partition.
    Session { slot: u32, partition: PartitionId },
}

/// Names this shard's link to one shard of a leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaderLinkId {
    pub leader: NodeId,
    pub shard: usize,
}

/// A log must lose its records from `offset` on before it can follow its leader.
#[derive(Clone, Copy, Debug)]
pub struct Truncation {
    pub key: LogKey,
    pub offset: Offset,
    pub(super) subscription: SubscriptionId,
}

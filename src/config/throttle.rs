//! The settings that slow down replicas which are catching up.

use std::collections::BTreeSet;

use super::Overrides;
use super::key::items;
use crate::ids::NodeId;

/// Whether a throttle limits the sending leader or the receiving follower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Leader,
    Follower,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Leader, Self::Follower];

    pub fn rate_key(self) -> &'static str {
        match self {
            Self::Leader => "leader.replication.throttled.rate",
            Self::Follower => "follower.replication.throttled.rate",
        }
    }

    pub fn replicas_key(self) -> &'static str {
        match self {
            Self::Leader => "leader.replication.throttled.replicas",
            Self::Follower => "follower.replication.throttled.replicas",
        }
    }

    /// In bytes a second.
    pub fn rate(self, broker: &Overrides) -> Option<u64> {
        broker.get(self.rate_key())?.parse().ok()
    }

    pub fn replicas(self, topic: &Overrides) -> Option<ThrottledReplicas> {
        ThrottledReplicas::parse(topic.get(self.replicas_key())?)
    }
}

pub const DIRECTORY_MOVE_RATE_KEY: &str = "replica.alter.log.dirs.io.max.bytes.per.second";

/// The bytes a second that a broker may copy between its own directories.
pub fn directory_move_rate(broker: &Overrides) -> Option<u64> {
    broker.get(DIRECTORY_MOVE_RATE_KEY)?.parse().ok()
}

#[derive(Debug, PartialEq)]
pub enum ThrottledReplicas {
    All,
    Listed(BTreeSet<(i32, NodeId)>),
}

impl ThrottledReplicas {
    pub(super) fn parse(list: &str) -> Option<Self> {
        let number = |text: &str| text.parse().ok().filter(|_| !text.starts_with(['+', '-']));
        let replica = |item: &str| {
            let (partition, broker) = item.split_once(':')?;
            Some((number(partition)?, NodeId(number(broker)?)))
        };
        match list {
            "*" => Some(Self::All),
            _ => items(list).map(replica).collect::<Option<_>>().map(Self::Listed),
        }
    }

    pub fn contains(&self, partition: i32, broker: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(replicas) => replicas.contains(&(partition, broker)),
        }
    }
}

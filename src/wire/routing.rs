//! What Produce and Fetch share: how they name a topic, and how they redirect a client.

use kafka_protocol::protocol::StrBytes;

use crate::ids::{LeaderEpoch, NodeId, TopicId};

/// A topic as a request names it: by name up to version 12, by id from 13.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TopicKey {
    /// A slice of the request, which keeps the request's buffer alive.
    Name(StrBytes),
    Id(TopicId),
}

pub const TOPIC_IDS_FROM: i16 = 13;

/// The leader that a client should turn to (KIP-951).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderHint {
    pub leader: NodeId,
    pub epoch: LeaderEpoch,
}

/// Where to reach a leader that a [`LeaderHint`] names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeEndpoint {
    pub node: NodeId,
    pub host: String,
    pub port: u16,
    pub rack: Option<String>,
}

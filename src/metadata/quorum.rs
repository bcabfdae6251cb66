//! The controllers, as operators and brokers see them.

use std::time::Duration;

use super::Endpoint;
use crate::ids::{DirectoryId, NodeId};

/// A controller, and where it says that it listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControllerAddress {
    pub node: NodeId,
    pub directory: DirectoryId,
    pub endpoint: Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VoterChange {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// Whether the voter is added. If false, it is removed.
    pub adds: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct QuorumStatus {
    pub leader: NodeId,
    pub term: u64,
    /// How many entries are committed.
    pub committed: u64,
    pub members: Vec<QuorumMember>,
}

/// A voter, or an observer: a broker, or a controller that waits to be added.
#[derive(Clone, Debug, PartialEq)]
pub struct QuorumMember {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// Known for a controller that has introduced itself.
    pub advertised: Option<ControllerAddress>,
    pub is_voter: bool,
    /// How many entries it has. A broker has those that its image shows.
    pub log_end: Option<u64>,
    /// How long ago the active controller last heard from it.
    pub silence: Option<Duration>,
}

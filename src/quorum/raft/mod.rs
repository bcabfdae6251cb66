//! What openraft needs from us: storage, a state machine and a network. Its types stop here; files
//! and messages follow `schemas/raft.fbs`.

mod backlog;
mod codec;
mod file;
mod log;
mod machine;
mod message;
mod network;
mod offline;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use openraft::Instant as _;
use openraft::type_config::alias;

#[cfg(test)]
pub(super) use self::backlog::ENTRIES_PER_SNAPSHOT;
pub use self::log::LogStore;
pub(super) use self::log::LogView;
pub use self::machine::StateMachine;
pub use self::message::{Answer, Call};
pub(super) use self::network::{Network, hand_over_for};
pub(super) use self::offline::StoredQuorum;
use crate::ids::NodeId;
use crate::metadata::{ControllerAddress, Delta, FeatureLevel};
use crate::peer::control::LastEntry;
use crate::peer::metadata::encode_delta;

openraft::declare_raft_types!(
    pub Types: D = Proposal, R = bool, NodeId = MemberId, Node = Option<ControllerAddress>
);

pub(super) type Raft = openraft::Raft<Types, StateMachine>;
/// A member has no address until it has told the active controller where it listens.
pub type Membership = openraft::Membership<MemberId, Option<ControllerAddress>>;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
/// Its data is the encoded delta that builds the image from nothing.
pub type Snapshot = alias::SnapshotOf<Types, Bytes>;

pub(super) fn last_entry(id: Option<LogId>) -> LastEntry {
    id.map(|id| (id.leader_id.term, id.leader_id.node_id.0, id.index))
}

/// A node id and a number drawn when its log was created. Raft's promises are made by a log, so a
/// node that has lost its log is a new member to the quorum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(pub u64);

impl MemberId {
    fn draw(node: NodeId) -> Self {
        let random = uuid::Uuid::new_v4().as_fields().0;
        MemberId(u64::from(node.0 as u32) << 32 | u64::from(random))
    }

    pub fn node(self) -> NodeId {
        NodeId((self.0 >> 32) as i32)
    }
}

impl From<u64> for MemberId {
    fn from(id: u64) -> Self {
        MemberId(id)
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:08x}", self.node(), self.0 as u32)
    }
}

/// The leader that a voter follows, and for how long it has not heard from it.
pub(super) struct KnownLeader {
    vote: Vote,
    pub silence: Duration,
}

impl KnownLeader {
    /// `None` during an election.
    pub async fn of(raft: &Raft) -> Option<Self> {
        let state = raft.with_raft_state(|state| (*state.vote_ref(), state.vote_last_modified()));
        let (vote, heard_at) = state.await.ok().filter(|(vote, _)| vote.committed)?;
        Some(KnownLeader { vote, silence: heard_at?.elapsed() })
    }

    pub fn leader(&self) -> MemberId {
        self.vote.leader_id.node_id
    }

    pub fn term(&self) -> u64 {
        self.vote.leader_id.term
    }
}

/// An encoded [`Delta`] and its level. Applying it answers whether it fitted the image.
#[derive(Clone, PartialEq)]
pub struct Proposal(Bytes, FeatureLevel);

impl Proposal {
    pub fn of(delta: &Delta) -> Self {
        Proposal(encode_delta(delta), delta.feature_level)
    }
}

fn entry_bytes(entry: &Entry) -> usize {
    match &entry.payload {
        openraft::EntryPayload::Normal(proposal) => proposal.0.len(),
        _ => 0,
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a delta of {} bytes", self.0.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! The quorum's files while no node has them open. Everything here blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use openraft::StoredMembership;
use openraft::impls::leader_id_adv::LeaderId;

use super::log::{self, Log};
use super::{LogId, MemberId, Membership, Snapshot, SnapshotMeta, StateMachine, Vote, machine};
use crate::ids::NodeId;
use crate::metadata::{Delta, Image};
use crate::peer::metadata::encode_delta;

/// All that a voter has stored, as if every entry were committed.
pub struct StoredQuorum {
    pub image: Arc<Image>,
    pub voters: BTreeSet<NodeId>,
    term: u64,
    next_index: u64,
}

impl StoredQuorum {
    pub async fn read(directory: &Path, node: NodeId) -> io::Result<Self> {
        let (mut machine, (log, _)) = (StateMachine::open(directory)?, Log::read(directory, node)?);
        let first = machine.applied().last_log_id.map_or(0, |id| id.index + 1);
        for (_, entry) in log.entries.range(first..) {
            machine.apply_entry(entry.clone()).await?;
        }
        let SnapshotMeta { last_log_id: last, last_membership } = machine.applied();
        let terms =
            log.vote.map(|vote| vote.leader_id).into_iter().chain(last.map(|id| id.leader_id));
        Ok(Self {
            image: machine.images().borrow().clone(),
            voters: last_membership.voter_ids().map(MemberId::node).collect(),
            term: terms.map(|leader| leader.term).max().unwrap_or(0),
            next_index: last.map_or(0, |id| id.index + 1),
        })
    }

    /// Writes a quorum that has `image`, and a new member of `node` as its only voter. None of the
    /// former members can call it, or be called by it.
    pub fn write_successor(&self, directory: &Path, node: NodeId, image: &Image) -> io::Result<()> {
        let member = MemberId::draw(node);
        let leader_id = LeaderId { term: self.term + 1, node_id: member };
        let last = Some(LogId::new(leader_id, self.next_index));
        let membership = Membership::new(vec![[member].into()], BTreeMap::from([(member, None)]));
        let last_membership = StoredMembership::new(last, membership.map_err(io::Error::other)?);
        let meta = SnapshotMeta { last_log_id: last, last_membership };
        let snapshot = Snapshot { meta, snapshot: encode_delta(&Delta::snapshot(image)) };
        machine::write_file(&machine::snapshot_path(directory), &snapshot)?;
        let vote = Some(Vote { leader_id, committed: true });
        let log = Log { member, vote, purged: last, entries: BTreeMap::new() };
        log.write(&log::path_in(directory), image.feature_level).map(drop)
    }
}

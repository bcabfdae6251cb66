//! What has moved lately: for operators to read, and so that nothing is moved straight back.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::balance::{Change, Mobility};
use crate::ids::{NodeId, PartitionId};
use crate::metadata::MoveReason;

const LINES_KEPT: usize = 20;

/// What a plan must not do to a partition for a while.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Restraint {
    ReturnTo(NodeId),
    GoBeyond(Mobility),
}

#[derive(Default)]
pub(super) struct History {
    /// Each with the time at which it began.
    restraints: BTreeMap<PartitionId, BTreeMap<Restraint, Instant>>,
    /// The latest first.
    pub lines: VecDeque<String>,
    pub begun: BTreeMap<MoveReason, u64>,
}

impl History {
    pub fn note_operators_move(&mut self, id: PartitionId, now: Instant) {
        self.restrain(id, Restraint::GoBeyond(Mobility::Repairs), now);
    }

    pub fn note_move(
        &mut self,
        (id, change, reason): (PartitionId, &Change, MoveReason),
        line: String,
        now: Instant,
    ) {
        self.lines.push_front(line);
        self.lines.truncate(LINES_KEPT);
        *self.begun.entry(reason).or_default() += 1;
        match change {
            // A broker that comes back may have its share again at once.
            _ if matches!(reason, MoveReason::BrokerDown | MoveReason::ReplicaOffline) => {}
            Change::Replicas { from, to } if from.iter().any(|node| !to.contains(node)) => {
                for &node in from.iter().filter(|node| !to.contains(node)) {
                    self.restrain(id, Restraint::ReturnTo(node), now);
                }
            }
            _ => self.restrain(id, Restraint::GoBeyond(Mobility::Brokers), now),
        }
    }

    fn restrain(&mut self, id: PartitionId, restraint: Restraint, now: Instant) {
        self.restraints.entry(id).or_default().insert(restraint, now);
    }

    pub fn forget(&mut self, is_old: impl Fn(Instant) -> bool) {
        self.restraints.retain(|_, own| {
            own.retain(|_, &mut since| !is_old(since));
            !own.is_empty()
        });
    }

    /// How freely a plan may move the partition, and the brokers that it has lately left.
    pub fn restraints(&self, id: PartitionId) -> (Mobility, Vec<NodeId>) {
        let (mut mobility, mut has_left) = (Mobility::Everything, Vec::new());
        for restraint in self.restraints.get(&id).into_iter().flat_map(BTreeMap::keys) {
            match *restraint {
                Restraint::ReturnTo(node) => has_left.push(node),
                Restraint::GoBeyond(level) => mobility = mobility.min(level),
            }
        }
        (mobility, has_left)
    }
}

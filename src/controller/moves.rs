//! Planned leader moves.
//!
//! ```text
//! begin:     the controller names a successor in the ISR, and the leader takes no more writes
//! complete:  the leader reports that the ISR has stored its whole log
//! overdue:   a leader that is shutting down is replaced anyway; any other stays
//! ```

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::election::elect_cleanly;
use super::leader_returns::LeaderReturns;
use super::reassignment::Reassignments;
use super::{Draft, lanes};
use crate::config::NodeConfig;
use crate::ids::{LeaderEpoch, NodeId, PartitionId};
use crate::metadata::{DRAIN_TIME_MAX, Image, Partition, TopicSubset};

/// How long producers get after a reassignment's drain was overdue.
const DRAIN_RETRY_PAUSE: Duration = DRAIN_TIME_MAX.saturating_mul(2);

/// The moves under way. None of this is replicated: a new controller gives each move its full time
/// again.
#[derive(Default)]
pub(super) struct Moves {
    deadlines: BTreeMap<(PartitionId, LeaderEpoch), Instant>,
    /// The version of the image that `deadlines` was made from.
    version: Option<u64>,
    draining: TopicSubset,
    reassignments: Reassignments,
    returns: LeaderReturns,
    /// Set when a reassignment's drain was overdue, so that producers get a turn before the next.
    reassignments_resume_at: Option<Instant>,
}

impl Moves {
    pub fn restart_deadlines(&mut self, now: Instant) {
        self.deadlines.values_mut().for_each(|deadline| *deadline = now + DRAIN_TIME_MAX);
    }

    /// Starts the moves that are due, and ends the overdue ones.
    pub fn tick(&mut self, draft: &mut Draft, config: &NodeConfig, now: Instant) {
        if config.auto_leader_rebalance {
            self.returns.tick(draft, config.leader_imbalance_check_interval, now);
        }
        let resumes = self.reassignments_resume_at.take_if(|at| *at <= now).is_some();
        if resumes || self.version != Some(draft.image().version) {
            self.reassignments.advance(draft, config, self.reassignments_resume_at.is_none());
        }
        self.follow(draft.image(), now);
        for ((id, _), _) in self.deadlines.extract_if(.., |_, deadline| *deadline <= now) {
            end_overdue(draft, id);
            if draft.image().partition(id).is_some_and(|p| p.reassignment.is_some()) {
                self.reassignments_resume_at = Some(now + DRAIN_RETRY_PAUSE);
            }
        }
    }

    fn follow(&mut self, image: &Image, now: Instant) {
        if self.version.replace(image.version) == Some(image.version) {
            return;
        }
        let is_moving = Partition::is_draining;
        let topics = self.draining.of(image, |topic| topic.partitions.iter().any(is_moving));
        let partitions = topics.into_iter().flat_map(|topic| topic.partitions_by_id());
        let moving = partitions.filter(|(_, partition)| is_moving(partition));
        let with_deadline =
            |key| (key, self.deadlines.get(&key).copied().unwrap_or(now + DRAIN_TIME_MAX));
        self.deadlines = moving.map(|(id, p)| (id, p.leader_epoch)).map(with_deadline).collect();
    }
}

/// Whether `node` could take over from the present leader.
pub(super) fn may_succeed(image: &Image, partition: &Partition, node: NodeId) -> bool {
    partition.leader.is_some_and(|leader| leader != node)
        && partition.isr.contains(&node)
        && image.is_active(node)
}

/// Starts to move a partition to `successor`, for which [`may_succeed`] must hold.
pub(super) fn begin(draft: &mut Draft, id: PartitionId, successor: NodeId, reason: &str) {
    let current = draft.image().partition(id).expect("callers name known partitions");
    let next = Partition { successor: Some(successor), ..current.clone() };
    draft.change_partition(id, next, reason);
}

/// The partition once its leader has drained.
pub(super) fn complete(image: &Image, partition: &Partition) -> Partition {
    let leader = partition.successor.or(partition.leader);
    let next = lanes::complete(Partition { leader, successor: None, ..partition.clone() });
    elect_cleanly(image, &next)
}

fn end_overdue(draft: &mut Draft, id: PartitionId) {
    let image = draft.image();
    let current = image.partition(id).expect("deadlines follow the image");
    if current.leader.is_none_or(|leader| image.is_active(leader)) {
        let next = lanes::complete(Partition { successor: None, ..current.clone() });
        draft.change_partition(id, next, "its followers did not catch up in time");
    } else {
        let next = complete(image, current);
        let reason = "its leader is shutting down and did not drain in time; records written \
                      with acks=1 may be lost";
        draft.change_partition(id, next, reason);
    }
}

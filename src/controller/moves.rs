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
use super::reassignment::Reassignments;
use super::{Draft, lanes};
use crate::config::NodeConfig;
use crate::ids::{LeaderEpoch, NodeId, PartitionId};
use crate::metadata::{DRAIN_TIME_MAX, Image, Partition, TopicSubset};

/// At most this many partitions move back to their preferred leader at a time, which keeps each
/// one's pause short.
const RETURNS_MAX: usize = 1000;
/// The time between two such rounds. Every move of a round has ended by then.
const RETURNS_PAUSE: Duration = DRAIN_TIME_MAX.saturating_mul(2);

/// The moves under way. None of this is replicated: a new controller gives each move its full time
/// again.
pub(super) struct Moves {
    deadlines: BTreeMap<(PartitionId, LeaderEpoch), Instant>,
    /// The version of the image that `deadlines` was made from.
    version: Option<u64>,
    draining: TopicSubset,
    reassignments: Reassignments,
    next_rebalance: Instant,
    /// Set when a reassignment's drain was overdue, so that producers get a turn before the next.
    reassignments_resume_at: Option<Instant>,
}

impl Moves {
    pub fn new(next_rebalance: Instant) -> Self {
        Self {
            deadlines: BTreeMap::new(),
            version: None,
            draining: TopicSubset::default(),
            reassignments: Reassignments::default(),
            next_rebalance,
            reassignments_resume_at: None,
        }
    }

    pub fn restart_deadlines(&mut self, now: Instant) {
        self.deadlines.values_mut().for_each(|deadline| *deadline = now + DRAIN_TIME_MAX);
    }

    /// Starts the moves that are due, and ends the overdue ones.
    pub fn tick(&mut self, draft: &mut Draft, config: &NodeConfig, now: Instant) {
        if config.auto_leader_rebalance && now >= self.next_rebalance {
            let interval = config.leader_imbalance_check_interval;
            let has_more = return_to_preferred(draft);
            self.next_rebalance =
                now + if has_more { RETURNS_PAUSE.min(interval) } else { interval };
        }
        let resumes = self.reassignments_resume_at.take_if(|at| *at <= now).is_some();
        if resumes || self.version != Some(draft.image().version) {
            self.reassignments.advance(draft, config, self.reassignments_resume_at.is_none());
        }
        self.follow(draft.image(), now);
        for ((id, _), _) in self.deadlines.extract_if(.., |_, deadline| *deadline <= now) {
            end_overdue(draft, id);
            if draft.image().partition(id).is_some_and(|p| p.reassignment.is_some()) {
                self.reassignments_resume_at = Some(now + RETURNS_PAUSE);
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

/// Returns whether some had to be left for later.
fn return_to_preferred(draft: &mut Draft) -> bool {
    let image = draft.image();
    let misplaced = image.partitions().filter_map(|(id, partition)| {
        let preferred = *partition.replicas.first()?;
        (partition.successor.is_none() && may_succeed(image, partition, preferred))
            .then_some((id, preferred))
    });
    let misplaced: Vec<_> = misplaced.take(RETURNS_MAX + 1).collect();
    for &(id, preferred) in misplaced.iter().take(RETURNS_MAX) {
        begin(draft, id, preferred, "its preferred replica is in sync");
    }
    misplaced.len() > RETURNS_MAX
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

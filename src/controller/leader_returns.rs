//! Gives leadership back to each partition's first replica, once that has been in sync for a while.
//!
//! The wait starts again with every change to the partition, and grows each time that the replica
//! loses the leadership soon after it got it back. So a broker that keeps failing leads ever more
//! seldom. None of this is replicated: a new controller starts with the shortest wait.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Draft;
use super::moves::{self, may_succeed};
use crate::ids::{NodeId, PartitionEpoch, PartitionId};
use crate::metadata::{Election, Image, Partition, Topic, TopicSubset};

const FIRST_WAIT: Duration = Duration::from_secs(5);
const WAIT_GROWTH: u32 = 3;
/// A replica that has led for this long starts again with the first wait.
const STEADY_AFTER: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// At most this many partitions drain at a time, which keeps each one's pause short.
const DRAINING_MAX: usize = 200;

#[derive(Default)]
pub(super) struct LeaderReturns {
    displaced: TopicSubset,
    returns: BTreeMap<PartitionId, Return>,
    next_check: Option<Instant>,
}

struct Return {
    preferred: NodeId,
    wait: Duration,
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    /// The partition has been at this epoch since then.
    Waiting(PartitionEpoch, Instant),
    Begun(Instant),
}

fn is_displaced(partition: &Partition) -> bool {
    Election::Preferred.is_needed(partition)
}

impl LeaderReturns {
    /// Starts the moves that are due. No partition waits for longer than `wait_max`.
    pub fn tick(&mut self, draft: &mut Draft, wait_max: Duration, now: Instant) {
        if Some(now) < self.next_check {
            return;
        }
        self.next_check = Some(now + CHECK_INTERVAL);
        for (id, preferred) in self.take_due(draft.image(), wait_max, now) {
            moves::begin(draft, id, preferred, "its preferred replica is in sync");
        }
    }

    fn take_due(
        &mut self,
        image: &Image,
        wait_max: Duration,
        now: Instant,
    ) -> Vec<(PartitionId, NodeId)> {
        self.returns.retain(|&id, it| {
            let partition = image.partition(id).filter(|p| p.replicas[0] == it.preferred);
            partition.is_some_and(|partition| is_displaced(partition) || it.is_on_trial(now))
        });
        let has_displaced = |topic: &Topic| topic.partitions.iter().any(is_displaced);
        let topics = self.displaced.of(image, has_displaced);
        let partitions = topics.into_iter().flat_map(|topic| topic.partitions_by_id());
        let (mut due, mut draining) = (Vec::new(), 0);
        for (id, partition) in partitions.filter(|(_, partition)| is_displaced(partition)) {
            if partition.is_draining() {
                draining += 1;
                continue;
            }
            let (preferred, phase) = (partition.replicas[0], Phase::Waiting(partition.epoch, now));
            let first = Return { preferred, wait: FIRST_WAIT.min(wait_max), phase };
            let has_waited =
                self.returns.entry(id).or_insert(first).has_waited(partition.epoch, wait_max, now);
            if has_waited && may_succeed(image, partition, preferred) {
                due.push((id, preferred));
            }
        }
        due.truncate(DRAINING_MAX.saturating_sub(draining));
        for (id, _) in &due {
            self.returns.entry(*id).and_modify(|it| it.phase = Phase::Begun(now));
        }
        due
    }
}

impl Return {
    /// Whether the replica, which leads, has yet to show that it stays up.
    fn is_on_trial(&self, now: Instant) -> bool {
        match self.phase {
            Phase::Begun(at) => now < at + STEADY_AFTER,
            // An operator or a failure has made it the leader.
            Phase::Waiting(..) => false,
        }
    }

    /// For a partition that another replica leads, and that is not draining.
    fn has_waited(&mut self, epoch: PartitionEpoch, wait_max: Duration, now: Instant) -> bool {
        match self.phase {
            Phase::Waiting(seen, since) if seen == epoch => return since + self.wait <= now,
            Phase::Waiting(..) => {}
            Phase::Begun(_) => self.wait = self.wait.saturating_mul(WAIT_GROWTH).min(wait_max),
        }
        self.phase = Phase::Waiting(epoch, now);
        false
    }
}

//! What one member holds, and its next step towards its target.
//!
//! ```text
//! any --------> Unrevoked    it owns partitions that are not in its target; it keeps its epoch
//! any --------> Unreleased   it is at the target's epoch, but others still hold part of its target
//! any --------> Stable       it is at the target's epoch, and holds all of its target
//! ```
//!
//! A member leaves Unrevoked only by reporting that it no longer owns what it was told to revoke.

use std::collections::{BTreeMap, BTreeSet};

use crate::ids::{PartitionId, TopicId};
use crate::wire::member_epoch::{AWAY, JOINING};

/// Each partition with the member's epoch at the time when it got the partition.
pub type Held = BTreeMap<PartitionId, i32>;

/// What a member says that it is reading.
pub type Owned = BTreeSet<PartitionId>;

/// `as i8` gives the number in Kafka's records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Stable = 0,
    Unrevoked = 1,
    Unreleased = 2,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub progress: Progress,
    pub assigned: Held,
    /// It was told to give these up, and has not confirmed that.
    pub revoking: Held,
}

impl Assignment {
    pub fn held(&self) -> impl Iterator<Item = &PartitionId> {
        self.assigned.keys().chain(self.revoking.keys())
    }

    /// The epoch at which it got a partition that it still holds.
    pub fn held_since(&self, partition: &PartitionId) -> Option<i32> {
        self.assigned.get(partition).or(self.revoking.get(partition)).copied()
    }

    /// A heartbeat may have the previous epoch if the reply with the present one was lost.
    pub fn accepts(&self, epoch: i32, owned: Option<&Owned>) -> bool {
        let is_assigned = |owned: &Owned| owned.iter().all(|it| self.assigned.contains_key(it));
        epoch == self.epoch
            || (self.epoch != AWAY
                && epoch == self.previous_epoch
                && owned.is_some_and(is_assigned))
    }

    /// Of a static member that has stopped. Its successor owns nothing that it must revoke.
    pub fn away(&self) -> Self {
        let assigned = self.assigned.keys().map(|&partition| (partition, JOINING)).collect();
        Self { epoch: AWAY, previous_epoch: self.epoch, assigned, ..Self::default() }
    }

    /// Of the process that takes a static member's place.
    pub fn inherited(&self) -> Self {
        Self { epoch: JOINING, previous_epoch: JOINING, ..self.away() }
    }

    /// `None` if nothing changes. `target` is in order. Without `owned`, the member owns what it
    /// last reported, which may be anything that it holds.
    pub fn next(
        &self,
        (target_epoch, target): (i32, &[PartitionId]),
        owned: Option<&Owned>,
        is_free: impl Fn(&PartitionId) -> bool,
    ) -> Option<Self> {
        let owns_any = |held: &Held| held.keys().any(|it| owned.is_none_or(|all| all.contains(it)));
        let is_done = self.progress == Progress::Stable && self.epoch == target_epoch;
        if is_done || owns_any(&self.revoking) {
            return None;
        }
        let all = self.assigned.iter().map(|(&partition, &since)| (partition, since));
        let (mut assigned, revoking): (Held, Held) =
            all.partition(|(partition, _)| target.binary_search(partition).is_ok());
        if owns_any(&revoking) {
            return Some(Self { progress: Progress::Unrevoked, assigned, revoking, ..*self });
        }
        for partition in target {
            if is_free(partition) || self.revoking.contains_key(partition) {
                assigned.entry(*partition).or_insert(target_epoch);
            }
        }
        let is_whole = assigned.len() == target.len();
        let next = Self {
            epoch: target_epoch,
            previous_epoch: if self.epoch == target_epoch {
                self.previous_epoch
            } else {
                self.epoch
            },
            progress: if is_whole { Progress::Stable } else { Progress::Unreleased },
            assigned,
            revoking: Held::new(),
        };
        (next != *self).then_some(next)
    }
}

/// The indexes in each topic. `partitions` are in order.
pub fn by_topic<'a>(
    partitions: impl IntoIterator<Item = &'a PartitionId>,
) -> Vec<(TopicId, Vec<i32>)> {
    let mut topics: Vec<(TopicId, Vec<i32>)> = Vec::new();
    for &PartitionId { topic, index } in partitions {
        match topics.last_mut().filter(|(last, _)| *last == topic) {
            Some((_, indexes)) => indexes.push(index),
            None => topics.push((topic, vec![index])),
        }
    }
    topics
}

//! What a coordinator does about records of its log that cannot be read.
//!
//! A lost record may have been the last word on an offset. An older offset would have records
//! processed twice, and none at all might have them skipped, so neither is served. An offset is
//! known again once a later record names it, or an operator gives the lost records up.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, State};
use super::offsets::TopicPartition;
use super::{Turn, Written};

/// The offsets whose last record may be among the damaged ones.
#[derive(Default)]
pub(super) struct Unknown {
    /// Some damage could have been to any offset.
    is_unbounded: bool,
    /// Those that are unknown, or if the damage is unbounded, the only ones that are known.
    listed: BTreeSet<(StrBytes, TopicPartition)>,
}

impl Unknown {
    pub fn everything() -> Self {
        Self { is_unbounded: true, listed: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_unbounded && self.listed.is_empty()
    }

    pub fn set(&mut self, group: &StrBytes, partition: &TopicPartition, is_unknown: bool) {
        if is_unknown != self.is_unbounded {
            self.listed.insert((group.clone(), partition.clone()));
        } else if !self.listed.is_empty() {
            self.listed.remove(&(group.clone(), partition.clone()));
        }
    }

    pub fn contains(&self, group: &StrBytes, partition: &TopicPartition) -> bool {
        !self.is_empty()
            && self.listed.contains(&(group.clone(), partition.clone())) != self.is_unbounded
    }

    pub fn concerns(&self, group: &StrBytes) -> bool {
        let mut from_group = self.listed.range((group.clone(), (StrBytes::new(), i32::MIN))..);
        self.is_unbounded || from_group.next().is_some_and(|(next, _)| next == group)
    }
}

impl Turn<'_> {
    /// Fails if this offset of the group's is unknown, or without a partition, if any is.
    pub fn check_known(
        &self,
        group: &StrBytes,
        partition: Option<&TopicPartition>,
    ) -> Result<(), ResponseError> {
        let unknown = &self.offsets.unknown;
        if partition.map_or_else(|| unknown.concerns(group), |it| unknown.contains(group, it)) {
            let why = "an offset that it asks for may be among damaged records of \
                       __consumer_offsets; the error logged when they were found has the remedy";
            self.env.warn_of(group, why);
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        Ok(())
    }

    /// Appends every group and its last readable offsets again. Once they are replicated, the log
    /// before them may be deleted.
    pub fn write_all_again(&mut self) -> Result<Written, ResponseError> {
        let all = self.groups.starting_at(&StrBytes::new());
        let (ids, mut end): (Vec<_>, _) = (all.map(|group| group.id.clone()).collect(), None);
        for id in ids {
            let group = self.groups.get(&id).expect("it was just listed");
            end = Some(match group.state {
                State::Empty | State::Stable => self.env.save(group)?,
                // A rebalance cannot be stored. After a failover its members would join afresh.
                State::PreparingRebalance | State::CompletingRebalance => {
                    let (generation, protocol_type) =
                        (group.generation, group.protocol_type.clone());
                    let empty = Group::new(id.clone(), self.env.now_ms);
                    self.env.save(&Group { generation, protocol_type, ..empty })?
                }
            });
            let offsets = self.offsets.logged(&id).into_iter();
            let changes = offsets.map(|(key, committed)| (key, Some(committed.clone()))).collect();
            end = self.change_offsets_in_batches(&id, changes)?.or(end);
        }
        Ok(self.env.written(end))
    }

    /// The damaged records have been deleted.
    pub fn forget_damage(&mut self) {
        self.offsets.unknown = Unknown::default();
    }
}

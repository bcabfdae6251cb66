//! The committed offsets that damage to the log has made unknown.
//!
//! A lost record may have been the last commit of an offset. An older offset would have records
//! processed twice, and none at all might have them skipped, so neither is served. An offset is
//! known again once a later record names it, or an operator gives the lost records up.

use std::collections::BTreeSet;

use kafka_protocol::protocol::StrBytes;

use super::offsets::TopicPartition;

/// The offsets whose last record may be among the damaged ones.
#[derive(Default)]
pub(super) struct UnknownOffsets {
    /// Some lost records could have named any offset.
    is_unbounded: bool,
    /// Those that are unknown, or if the damage is unbounded, the only ones that are known.
    listed: BTreeSet<(StrBytes, TopicPartition)>,
}

impl UnknownOffsets {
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

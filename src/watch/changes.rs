//! Counts elections and ISR changes by comparing images. Each is counted by the partition's
//! leader, so a sum over the brokers counts it once.

use std::sync::Arc;

use crate::ids::NodeId;
use crate::metadata::Image;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Changes {
    pub elections: u64,
    pub isr_shrinks: u64,
    pub isr_expansions: u64,
}

impl Changes {
    pub fn count(&mut self, me: NodeId, before: &Image, after: &Image) {
        let missing = |from: &[NodeId], of: &[NodeId]| {
            of.iter().filter(|node| !from.contains(node)).count() as u64
        };
        for (id, topic) in &after.topics {
            let changed = before.topics.get(id).filter(|old| !Arc::ptr_eq(old, topic));
            let pairs = changed.iter().flat_map(|old| old.partitions.iter().zip(&topic.partitions));
            for (old, new) in pairs.filter(|(_, new)| new.leader == Some(me)) {
                self.elections += u64::from(old.leader != new.leader);
                self.isr_shrinks += missing(&new.isr, &old.isr);
                self.isr_expansions += missing(&old.isr, &new.isr);
            }
        }
    }
}

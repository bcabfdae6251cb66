//! Counts elections and ISR changes by comparing images. Each is counted by the partition's
//! leader, so a sum over the brokers counts it once.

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
        for (old, new) in after.topic_changes(before).filter_map(|it| it.old.zip(it.new)) {
            let pairs = old.partitions.iter().zip(&new.partitions);
            for (old, new) in pairs.filter(|(_, new)| new.leader == Some(me)) {
                self.elections += u64::from(old.leader != new.leader);
                self.isr_shrinks += missing(&new.isr, &old.isr);
                self.isr_expansions += missing(&old.isr, &new.isr);
            }
        }
    }
}

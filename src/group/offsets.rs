//! Committed offsets, as replicated and as logged.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::protocol::StrBytes;

use crate::ids::{Offset, TopicId};

pub type TopicPartition = (StrBytes, i32);

/// A new offset, or its deletion.
pub(super) type Change = (TopicPartition, Option<Committed>);

#[derive(Clone, Debug, PartialEq)]
pub struct Committed {
    pub offset: Offset,
    pub leader_epoch: i32,
    pub metadata: StrBytes,
    pub commit_ms: i64,
    /// Only old clients choose this themselves.
    pub expire_ms: Option<i64>,
    /// Older record formats do not have it.
    pub topic_id: Option<TopicId>,
}

/// An offset's place in a tree that is half full.
const ENTRY_BYTES: usize = 256;

fn weight((topic, _): &TopicPartition, committed: Option<&Committed>) -> usize {
    committed.map_or(0, |committed| ENTRY_BYTES + topic.len() + committed.metadata.len())
}

#[derive(Default)]
struct GroupOffsets {
    replicated: BTreeMap<TopicPartition, Committed>,
    unreplicated: VecDeque<Change>,
}

#[derive(Default)]
pub(super) struct Offsets {
    by_group: BTreeMap<StrBytes, GroupOffsets>,
    /// The end, group and number of changes of each batch that is not replicated yet.
    batches: VecDeque<(Offset, StrBytes, usize)>,
    unreplicated: usize,
    /// Of all offsets, and of those that are not replicated yet.
    bytes: usize,
    unreplicated_bytes: usize,
}

impl Offsets {
    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    /// How much more memory the group's offsets take once `changes` are replicated.
    pub fn growth(&self, group: &StrBytes, changes: &[Change]) -> usize {
        let known = self.replicated(group);
        let growth = |(partition, new): &Change| {
            let old = known.and_then(|known| known.get(partition));
            weight(partition, new.as_ref()).saturating_sub(weight(partition, old))
        };
        changes.iter().map(growth).sum()
    }

    /// What clients may see.
    pub fn replicated(&self, group: &StrBytes) -> Option<&BTreeMap<TopicPartition, Committed>> {
        self.by_group.get(group).map(|offsets| &offsets.replicated)
    }

    /// What the log holds. Deletions go by this, or they would miss or bury a commit in flight.
    pub fn logged(&self, group: &StrBytes) -> BTreeMap<&TopicPartition, &Committed> {
        let Some(offsets) = self.by_group.get(group) else { return BTreeMap::new() };
        let mut logged: BTreeMap<_, _> = offsets.replicated.iter().collect();
        for (partition, committed) in &offsets.unreplicated {
            match committed {
                Some(committed) => logged.insert(partition, committed),
                None => logged.remove(partition),
            };
        }
        logged
    }

    pub fn unreplicated(&self) -> usize {
        self.unreplicated
    }

    pub fn unreplicated_bytes(&self) -> usize {
        self.unreplicated_bytes
    }

    pub fn on_appended(&mut self, end: Offset, group: &StrBytes, changes: Vec<Change>) {
        self.unreplicated += changes.len();
        let bytes: usize = changes.iter().map(|(key, new)| weight(key, new.as_ref())).sum();
        self.bytes += bytes;
        self.unreplicated_bytes += bytes;
        self.batches.push_back((end, group.clone(), changes.len()));
        self.by_group.entry(group.clone()).or_default().unreplicated.extend(changes);
    }

    pub fn on_replicated(&mut self, through: Offset) {
        while let Some((_, group, count)) = self.batches.pop_front_if(|batch| batch.0 <= through) {
            self.unreplicated -= count;
            let offsets = self.by_group.get_mut(&group).expect("it has unreplicated changes");
            for (partition, committed) in offsets.unreplicated.drain(..count) {
                self.unreplicated_bytes -= weight(&partition, committed.as_ref());
                let old = match committed {
                    Some(committed) => offsets.replicated.insert(partition.clone(), committed),
                    None => offsets.replicated.remove(&partition),
                };
                self.bytes -= weight(&partition, old.as_ref());
            }
            if offsets.unreplicated.is_empty() {
                offsets.unreplicated.shrink_to_fit();
                if offsets.replicated.is_empty() {
                    self.by_group.remove(&group);
                }
            }
        }
    }
}

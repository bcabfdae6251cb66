//! Committed offsets, as replicated and as logged.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::protocol::StrBytes;

use super::damage::UnknownOffsets;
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

impl Committed {
    /// Whether its topic still exists, as `current`, and is not a later one of the same name.
    pub(super) fn is_current(&self, current: Option<TopicId>) -> bool {
        current.is_some() && (self.topic_id.is_none() || self.topic_id == current)
    }
}

const OFFSET_BYTES: usize = size_of::<(i32, Committed)>() + 16;
/// A topic's place in a tree that is half full.
const TOPIC_BYTES: usize = 224;

fn bytes_of(committed: Option<&Committed>) -> usize {
    committed.map_or(0, |committed| OFFSET_BYTES + committed.metadata.len())
}

/// One group's offsets in one topic, by partition. Most of the memory of idle groups is here, and
/// a tree would take three times as much.
type TopicOffsets = Vec<(i32, Committed)>;

fn search(offsets: &TopicOffsets, partition: i32) -> Result<usize, usize> {
    offsets.binary_search_by_key(&partition, |(index, _)| *index)
}

#[derive(Default)]
pub(super) struct Offsets {
    /// By group and topic.
    replicated: BTreeMap<(StrBytes, StrBytes), TopicOffsets>,
    /// By group.
    pending: BTreeMap<StrBytes, VecDeque<Change>>,
    /// The end, group and number of changes of each batch that is not replicated yet.
    batches: VecDeque<(Offset, StrBytes, usize)>,
    unreplicated: usize,
    /// Of all offsets, and of those that are not replicated yet.
    bytes: usize,
    unreplicated_bytes: usize,
    bytes_by_group: BTreeMap<StrBytes, usize>,
    pub unknown: UnknownOffsets,
}

impl Offsets {
    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    pub fn memory_bytes_of(&self, group: &StrBytes) -> usize {
        self.bytes_by_group.get(group).copied().unwrap_or(0)
    }

    /// About how much more memory the group's offsets take once `changes` are replicated.
    pub fn growth(&self, group: &StrBytes, changes: &[Change]) -> usize {
        let growth = |(partition, new): &Change| {
            bytes_of(new.as_ref()).saturating_sub(bytes_of(self.get(group, partition)))
        };
        changes.iter().map(growth).sum()
    }

    /// What clients may see.
    pub fn get(&self, group: &StrBytes, (topic, index): &TopicPartition) -> Option<&Committed> {
        let offsets = self.replicated.get(&(group.clone(), topic.clone()))?;
        Some(&offsets[search(offsets, *index).ok()?].1)
    }

    /// All that clients may see, by topic and partition.
    pub fn replicated(
        &self,
        group: &StrBytes,
    ) -> impl Iterator<Item = (TopicPartition, &Committed)> {
        let topics = self.replicated.range((group.clone(), StrBytes::new())..);
        topics.take_while(move |((owner, _), _)| owner == group).flat_map(
            |((_, topic), offsets)| {
                offsets.iter().map(|(index, committed)| ((topic.clone(), *index), committed))
            },
        )
    }

    /// What the log holds. Deletions go by this, or they would miss or wrongly delete a commit in flight.
    pub fn logged(&self, group: &StrBytes) -> BTreeMap<TopicPartition, &Committed> {
        let mut logged: BTreeMap<_, _> = self.replicated(group).collect();
        for (partition, committed) in self.pending.get(group).into_iter().flatten() {
            match committed {
                Some(committed) => logged.insert(partition.clone(), committed),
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
        let bytes: usize = changes.iter().map(|(_, new)| bytes_of(new.as_ref())).sum();
        self.count(group, bytes, 0);
        self.unreplicated_bytes += bytes;
        self.batches.push_back((end, group.clone(), changes.len()));
        self.pending.entry(group.clone()).or_default().extend(changes);
    }

    /// Makes the next batch visible if it ends by `through`, and returns its group.
    pub fn pop_replicated(&mut self, through: Offset) -> Option<StrBytes> {
        let (_, group, count) = self.batches.pop_front_if(|batch| batch.0 <= through)?;
        self.unreplicated -= count;
        let mut pending = self.pending.remove(&group).expect("it has unreplicated changes");
        for change in pending.drain(..count) {
            self.unreplicated_bytes -= bytes_of(change.1.as_ref());
            self.unknown.set(&group, &change.0, false);
            self.apply(&group, change);
        }
        if !pending.is_empty() {
            self.pending.insert(group.clone(), pending);
        }
        Some(group)
    }

    /// The new offset's own memory has been counted.
    fn apply(&mut self, group: &StrBytes, ((topic, index), committed): Change) {
        let (topic_bytes, key) = (TOPIC_BYTES + topic.len(), (group.clone(), topic));
        let offsets = self.replicated.entry(key.clone()).or_default();
        let added = if offsets.is_empty() { topic_bytes } else { 0 };
        let old = match (search(offsets, index), committed) {
            (Ok(at), Some(new)) => Some(std::mem::replace(&mut offsets[at].1, new)),
            (Ok(at), None) => Some(offsets.remove(at).1),
            (Err(at), Some(new)) => {
                offsets.reserve_exact(1);
                offsets.insert(at, (index, new));
                None
            }
            (Err(_), None) => None,
        };
        let mut freed = bytes_of(old.as_ref());
        if offsets.is_empty() {
            self.replicated.remove(&key);
            freed += topic_bytes;
        }
        self.count(group, added, freed);
    }

    fn count(&mut self, group: &StrBytes, added: usize, freed: usize) {
        self.bytes = self.bytes + added - freed;
        let bytes = self.bytes_by_group.entry(group.clone()).or_default();
        *bytes = *bytes + added - freed;
        if *bytes == 0 {
            self.bytes_by_group.remove(group);
        }
    }
}

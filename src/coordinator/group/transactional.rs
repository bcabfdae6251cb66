//! The offsets that were committed in transactions which have not ended (KIP-447).
//!
//! Such an offset takes effect with its transaction's commit marker, unless a later record for the
//! same partition has taken effect by then. So the last record wins, as it does in compaction,
//! whatever the order of the markers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kafka_protocol::protocol::StrBytes;

use super::offsets::{Change, Committed, TopicPartition};
use crate::ids::Offset;

/// A group and a partition.
type Key = (StrBytes, TopicPartition);

/// A producer's id and epoch.
pub(super) type Producer = (i64, i16);

/// An offset with its places in two trees that are half full, apart from its texts.
const OFFSET_BYTES: usize = 640;

struct Pending {
    producer: Producer,
    committed: Committed,
    is_superseded: bool,
}

#[derive(Default)]
pub(super) struct TransactionalOffsets {
    /// At most one for each producer, in the order of their records.
    by_key: BTreeMap<Key, Vec<Pending>>,
    by_producer: BTreeMap<i64, BTreeSet<Key>>,
    /// The end of each commit marker that is not replicated yet, and the keys that it settles.
    committing: VecDeque<(Offset, BTreeSet<Key>)>,
    bytes: usize,
}

pub(super) fn pending_bytes(changes: &[Change]) -> usize {
    changes.iter().filter_map(|((topic, _), it)| Some(bytes_of(topic, it.as_ref()?))).sum()
}

fn bytes_of(topic: &str, committed: &Committed) -> usize {
    OFFSET_BYTES + topic.len() + committed.metadata.len()
}

impl TransactionalOffsets {
    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    /// Whether a transaction may yet change what clients see of this offset.
    pub fn is_unstable(&self, group: &StrBytes, partition: &TopicPartition) -> bool {
        if self.by_key.is_empty() && self.committing.is_empty() {
            return false;
        }
        let key = (group.clone(), partition.clone());
        self.by_key.contains_key(&key)
            || self.committing.iter().any(|(_, keys)| keys.contains(&key))
    }

    /// The partitions in which the group has pending offsets.
    pub fn partitions(&self, group: &StrBytes) -> impl Iterator<Item = &TopicPartition> {
        let keys = self.by_key.range((group.clone(), (StrBytes::new(), i32::MIN))..);
        keys.map_while(move |((owner, partition), _)| (owner == group).then_some(partition))
    }

    /// The offsets that may still take effect, those of each partition in their order.
    pub fn live(&self) -> Vec<(Producer, StrBytes, Change)> {
        let all = self.by_key.iter().flat_map(|(key, all)| all.iter().map(move |it| (key, it)));
        let live = all.filter(|(_, it)| !it.is_superseded).map(|((group, partition), it)| {
            (it.producer, group.clone(), (partition.clone(), Some(it.committed.clone())))
        });
        live.collect()
    }

    pub fn add(&mut self, producer: Producer, group: &StrBytes, (partition, committed): Change) {
        let Some(committed) = committed else { return };
        let key = (group.clone(), partition);
        self.take(&key, producer.0);
        self.bytes += bytes_of(&key.1.0, &committed);
        self.by_producer.entry(producer.0).or_default().insert(key.clone());
        let all = self.by_key.entry(key).or_insert_with(|| Vec::with_capacity(1));
        all.push(Pending { producer, committed, is_superseded: false });
    }

    /// Removes a producer's offset from `by_key`, and returns it with how many were before it.
    fn take(&mut self, key: &Key, producer_id: i64) -> Option<(usize, Pending)> {
        let all = self.by_key.get_mut(key)?;
        let at = all.iter().position(|it| it.producer.0 == producer_id)?;
        let taken = all.remove(at);
        if all.is_empty() {
            self.by_key.remove(key);
        }
        self.bytes -= bytes_of(&key.1.0, &taken.committed);
        Some((at, taken))
    }

    /// The log has a later record of this offset, outside any transaction. A tombstone also ends
    /// the wait for the pending ones.
    pub fn supersede(&mut self, group: &StrBytes, (partition, committed): &Change) {
        if self.by_key.is_empty() {
            return;
        }
        let key = (group.clone(), partition.clone());
        let Some(all) = self.by_key.get_mut(&key) else { return };
        all.iter_mut().for_each(|it| it.is_superseded = true);
        let deleted = all.iter().filter(|_| committed.is_none()).map(|it| it.producer.0);
        for producer_id in deleted.collect::<Vec<_>>() {
            self.take(&key, producer_id);
            let keys = self.by_producer.get_mut(&producer_id).expect("it had an offset");
            keys.remove(&key);
            if keys.is_empty() {
                self.by_producer.remove(&producer_id);
            }
        }
    }

    /// Takes a marker that ends at offset `end`, and returns the changes that it makes, by group.
    pub fn end(&mut self, producer_id: i64, commits: bool, end: Offset) -> Vec<(StrBytes, Change)> {
        let (keys, mut changes) =
            (self.by_producer.remove(&producer_id).unwrap_or_default(), vec![]);
        for key in &keys {
            let (earlier, taken) = self.take(key, producer_id).expect("both maps have it");
            if commits && !taken.is_superseded {
                let others = self.by_key.get_mut(key).into_iter().flatten();
                others.take(earlier).for_each(|it| it.is_superseded = true);
                changes.push((key.0.clone(), (key.1.clone(), Some(taken.committed))));
            }
        }
        if commits && !keys.is_empty() {
            self.committing.push_back((end, keys));
        }
        changes
    }

    pub fn on_replicated(&mut self, replicated: Offset) {
        while self.committing.pop_front_if(|(end, _)| *end <= replicated).is_some() {}
    }
}

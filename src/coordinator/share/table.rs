//! The share groups' state in the partitions that one shard leads, and its queues for coordinators.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::time::Instant;

use futures_channel::oneshot;
use kafka_protocol::protocol::StrBytes;

use super::partition::SharePartition;
use crate::config::Delivery;
use crate::ids::{LeaderEpoch, PartitionId};
use crate::wire::share_state::{CALL_BYTES, StateRequest};

/// So that one call does not hold the coordinator's shard for long.
const CALL_PARTITIONS_MAX: usize = 512;
/// A group's first nodes, its place in the table and its task.
const GROUP_BYTES: usize = 2048;

/// What the shard must do after a change.
#[derive(Clone, Copy, Default)]
pub struct Effects {
    pub wakes_watchers: bool,
    /// The group needs a task that makes [`SharePartitions::next_call`] until there is none.
    pub starts_calls: bool,
}

/// One call to a group's coordinator, with those who wait for each of its requests.
#[derive(Default)]
pub struct Call {
    pub requests: Vec<StateRequest>,
    pub waiting: Vec<Vec<oneshot::Sender<()>>>,
}

struct Entry {
    partition: SharePartition,
    is_queued: bool,
    counted_bytes: usize,
}

#[derive(Default)]
struct Group {
    entries: BTreeMap<PartitionId, Box<Entry>>,
    queue: VecDeque<PartitionId>,
    /// It has one call under way at most, so whatever changes meanwhile shares the next.
    is_calling: bool,
}

pub struct SharePartitions {
    groups: BTreeMap<StrBytes, Group>,
    /// These make way when memory is short, since anyone can name groups that do not exist.
    refused: BTreeSet<(StrBytes, PartitionId)>,
    bytes: usize,
    bytes_max: usize,
    /// A task visits each partition from time to time.
    pub is_reviewed: bool,
}

impl SharePartitions {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            groups: BTreeMap::new(),
            refused: BTreeSet::new(),
            bytes: 0,
            bytes_max,
            is_reviewed: false,
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    /// For another partition. The other half is left to the records of those that are there.
    pub fn has_room_to_open(&self) -> bool {
        self.bytes < self.bytes_max / 2
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.bytes_max
    }

    /// Drops any state of another leader epoch. Returns false if there is none and no room for any.
    pub fn open(
        &mut self,
        (group, id): (&StrBytes, PartitionId),
        leader_epoch: LeaderEpoch,
        rules: Delivery,
        now: Instant,
    ) -> bool {
        match self.groups.get_mut(group).and_then(|group| group.entries.get_mut(&id)) {
            Some(entry) if entry.partition.leader_epoch() == leader_epoch => {
                entry.partition.on_use(rules, now);
                return true;
            }
            Some(_) => self.remove(group, id),
            None => {}
        }
        while !self.has_room_to_open() {
            let Some((group, id)) = self.refused.pop_first() else { return false };
            self.remove(&group, id);
        }
        let group = self.groups.entry(group.clone()).or_insert_with(|| {
            self.bytes += GROUP_BYTES + group.len();
            Group::default()
        });
        let partition = SharePartition::new(leader_epoch, rules, now);
        group.entries.insert(id, Box::new(Entry { partition, is_queued: false, counted_bytes: 0 }));
        true
    }

    /// The only way to change a partition, which keeps the queue and the count of memory in step.
    pub fn update<T>(
        &mut self,
        (group, id): (&StrBytes, PartitionId),
        change: impl FnOnce(&mut SharePartition) -> T,
    ) -> Option<(T, Effects)> {
        let Group { entries, queue, is_calling } = self.groups.get_mut(group)?;
        let Entry { partition, is_queued, counted_bytes } = &mut **entries.get_mut(&id)?;
        let (was_refused, result) = (partition.is_refused(), change(partition));
        match (was_refused, partition.is_refused()) {
            (false, true) => _ = self.refused.insert((group.clone(), id)),
            (true, false) => _ = self.refused.remove(&(group.clone(), id)),
            _ => {}
        }
        let bytes = partition.memory_bytes();
        self.bytes = self.bytes + bytes - std::mem::replace(counted_bytes, bytes);
        if partition.is_due() && !std::mem::replace(is_queued, true) {
            queue.push_back(id);
        }
        let starts_calls = !queue.is_empty() && !std::mem::replace(is_calling, true);
        Some((result, Effects { wakes_watchers: partition.take_wake(), starts_calls }))
    }

    pub fn remove(&mut self, name: &StrBytes, id: PartitionId) {
        let Some(group) = self.groups.get_mut(name) else { return };
        self.bytes -= group.entries.remove(&id).map_or(0, |entry| entry.counted_bytes);
        self.refused.remove(&(name.clone(), id));
        self.remove_if_unused(name);
    }

    fn remove_if_unused(&mut self, name: &StrBytes) {
        if self.groups.get(name).is_some_and(|it| it.entries.is_empty() && !it.is_calling) {
            self.groups.remove(name);
            self.bytes -= GROUP_BYTES + name.len();
        }
    }

    /// `None` ends the group's task.
    pub fn next_call(&mut self, name: &StrBytes) -> Option<Call> {
        let (group, mut call, mut bytes) = (self.groups.get_mut(name)?, Call::default(), 0);
        while bytes < CALL_BYTES
            && call.requests.len() < CALL_PARTITIONS_MAX
            && let Some(id) = group.queue.pop_front()
        {
            let Some(entry) = group.entries.get_mut(&id) else { continue };
            entry.is_queued = false;
            if entry.partition.is_due() {
                let (leader_epoch, (write, waiting)) =
                    (entry.partition.leader_epoch(), entry.partition.begin_call());
                bytes += write.as_ref().map_or(0, |state| state.snapshot.len());
                call.requests.push(StateRequest { partition: id, leader_epoch, write });
                call.waiting.push(waiting);
            }
        }
        group.is_calling = !call.requests.is_empty();
        self.remove_if_unused(name);
        Some(call).filter(|call| !call.requests.is_empty())
    }

    /// For a walk that other tasks may interrupt.
    pub fn after(&self, last: Option<&(StrBytes, PartitionId)>) -> Option<(StrBytes, PartitionId)> {
        let from = last.map_or(Bound::Unbounded, |(group, _)| Bound::Included(group));
        self.groups.range::<StrBytes, _>((from, Bound::Unbounded)).find_map(|(name, group)| {
            let visited = last.filter(|(group, _)| group == name);
            let from = visited.map_or(Bound::Unbounded, |&(_, id)| Bound::Excluded(id));
            Some((name.clone(), *group.entries.range((from, Bound::Unbounded)).next()?.0))
        })
    }
}

//! A partition's groups and offsets, kept in step with each other and with the log.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::any::AnyGroup;
use super::classic::{Generation, Group, Membership, State};
use super::consumer::ConsumerGroup;
use super::consumer::records::{self as consumer_records, Replayed};
use super::damage::UnknownOffsets;
use super::env::{Env, FRAMING_BYTES_MAX};
use super::offsets::{Change, Offsets, TopicPartition};
use super::records::{self, Entry};
use super::share::ShareGroup;
use super::share::records::{self as share_records, damage_key};
use super::table::GroupTable;
use super::transactional::{Producer, TransactionalOffsets};
use crate::coordinator::{Activity, Replay};
use crate::ids::Offset;
use crate::wire::marker::Marker;

#[derive(Default)]
pub struct GroupStore {
    groups: GroupTable,
    offsets: Offsets,
    transactional: TransactionalOffsets,
    /// These two are empty once the log has been replayed.
    consumer_records: Replayed,
    share_records: share_records::Replayed,
}

impl GroupStore {
    pub(super) fn groups(&self) -> &GroupTable {
        &self.groups
    }

    pub(super) fn offsets(&self) -> &Offsets {
        &self.offsets
    }

    pub(super) fn transactional(&self) -> &TransactionalOffsets {
        &self.transactional
    }

    /// The partitions in which the log has an offset of the group's, pending ones included.
    pub(super) fn logged_partitions(&self, id: &StrBytes) -> BTreeSet<TopicPartition> {
        self.offsets
            .logged(id)
            .into_keys()
            .chain(self.transactional.partitions(id).cloned())
            .collect()
    }

    pub(super) fn memory_bytes(&self, kind: Activity) -> usize {
        let active = self.groups.active_bytes();
        match kind {
            Activity::Active => active + self.transactional.memory_bytes(),
            Activity::Idle => self.groups.memory_bytes() + self.offsets.memory_bytes() - active,
        }
    }

    /// The log must have a record of the group, or of one of its offsets.
    pub(super) fn insert(&mut self, group: AnyGroup) {
        let id = group.id().clone();
        self.groups.insert(group);
        self.recount(&id);
    }

    pub(super) fn update<T>(
        &mut self,
        id: &StrBytes,
        change: impl FnOnce(&mut AnyGroup) -> T,
    ) -> Option<T> {
        self.groups.update(id, self.offsets.memory_bytes_of(id), change)
    }

    /// `None` unless the group exists and is a classic one.
    pub(super) fn update_classic<T>(
        &mut self,
        id: &StrBytes,
        change: impl FnOnce(&mut Group) -> T,
    ) -> Option<T> {
        self.update(id, |group| group.as_classic().map(change))?
    }

    /// `None` unless the group exists and is a share group.
    pub(super) fn update_share<T>(
        &mut self,
        id: &StrBytes,
        change: impl FnOnce(&mut ShareGroup) -> T,
    ) -> Option<T> {
        self.update(id, |group| match group {
            AnyGroup::Share(group) => Some(change(group)),
            _ => None,
        })?
    }

    /// Adds the `consumer` and share groups. Returns the group and id of each member that belongs
    /// to none, and the share state under the names of groups of other types.
    pub(super) fn finish_replay(&mut self) -> (Vec<(StrBytes, StrBytes)>, Vec<ShareGroup>) {
        let (groups, strays) = std::mem::take(&mut self.consumer_records).finish();
        let mut shared = std::mem::take(&mut self.share_records).0;
        for group in groups {
            self.insert(match group.is_share() {
                true => {
                    let partitions = shared.remove(group.id()).unwrap_or_default();
                    AnyGroup::Share(ShareGroup::new(group, partitions).into())
                }
                false => AnyGroup::Consumer(group.into()),
            });
        }
        // Damage has taken their groups' own records.
        let rest =
            shared.into_iter().map(|(id, it)| ShareGroup::new(ConsumerGroup::sharing(id, 0), it));
        let (free, taken): (Vec<_>, _) =
            rest.partition(|it| self.groups.get(it.members.id()).is_none());
        free.into_iter().for_each(|group| self.insert(AnyGroup::Share(group.into())));
        (strays, taken)
    }

    /// Fails if this offset of the group's is unknown, or without a partition, if any is.
    pub(super) fn check_known(
        &self,
        env: &Env<'_>,
        group: &StrBytes,
        partition: Option<&TopicPartition>,
    ) -> Result<(), ResponseError> {
        let unknown = &self.offsets.unknown;
        if partition.map_or_else(|| unknown.concerns(group), |it| unknown.contains(group, it)) {
            let why = "an offset that it asks for may be among damaged records of \
                       __consumer_offsets; the error logged when they were found has the remedy";
            env.warn_of(group, why);
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        Ok(())
    }

    /// The log has a record of it that is later than any damage.
    pub(super) fn mark_known(&mut self, group: &StrBytes, partition: &TopicPartition) {
        self.offsets.unknown.set(group, partition, false);
    }

    /// Counts a group's memory again after a change to its offsets.
    fn recount(&mut self, id: &StrBytes) {
        self.update(id, |_| ());
    }

    /// Makes the offsets that were logged below `replicated` visible.
    pub(super) fn on_replicated(&mut self, replicated: Offset) {
        self.transactional.on_replicated(replicated);
        while let Some(id) = self.offsets.pop_replicated(replicated) {
            self.recount(&id);
        }
    }

    pub(super) fn act_on_deadlines(&mut self, env: &mut Env<'_>) {
        while let Some(id) = self.groups.pop_alarm(env.now) {
            self.update(&id, |group| group.on_deadline(env));
        }
    }

    /// Writes one batch, and returns its end.
    pub(super) fn write_offsets(
        &mut self,
        env: &mut Env<'_>,
        group: &StrBytes,
        changes: Vec<Change>,
    ) -> Result<Offset, ResponseError> {
        let end = env.append(group, changes.iter().map(|change| records::offset(group, change)))?;
        changes.iter().for_each(|change| self.transactional.supersede(group, change));
        self.offsets.on_appended(end, group, changes);
        self.recount(group);
        Ok(end)
    }

    /// As [`Self::write_offsets`], for offsets that wait for the producer's marker.
    pub(super) fn write_in_transaction(
        &mut self,
        env: &mut Env<'_>,
        producer: Producer,
        group: &StrBytes,
        changes: Vec<Change>,
    ) -> Result<Offset, ResponseError> {
        let records = changes.iter().map(|change| records::offset(group, change));
        let end = env.append_in_transaction(producer, group, records)?;
        changes.into_iter().for_each(|change| self.transactional.add(producer, group, change));
        Ok(end)
    }

    /// Takes a marker that the log has, and that ends at offset `end`.
    pub(super) fn on_marker(&mut self, marker: Marker, end: Offset) {
        for (id, change) in self.transactional.end(marker.producer_id, marker.commits, end) {
            self.offsets.on_appended(end, &id, vec![change]);
            self.recount(&id);
        }
    }

    /// The group's own copy of its id, so that its offsets share one. An offset implies its group.
    fn replayed_id(&mut self, id: StrBytes, (_, committed): &Change) -> StrBytes {
        if committed.is_some() && self.groups.get(&id).is_none() {
            self.groups.insert(AnyGroup::Classic(Group::new(id.clone(), None)));
        }
        self.groups.get(&id).map_or(id, |group| group.id().clone())
    }

    /// Writes as many batches as `changes` need, and returns the end of the last.
    fn write_offsets_in_batches(
        &mut self,
        env: &mut Env<'_>,
        group: &StrBytes,
        changes: Vec<Change>,
    ) -> Result<Option<Offset>, ResponseError> {
        let text_bytes = |((topic, _), committed): &Change| {
            topic.len() + committed.as_ref().map_or(0, |committed| committed.metadata.len())
        };
        let longest = changes.iter().map(text_bytes).max().unwrap_or(0);
        let room = env.context.batch_bytes_max().saturating_sub(FRAMING_BYTES_MAX);
        let mut end = None;
        for batch in changes.chunks((room / (group.len() + longest + FRAMING_BYTES_MAX)).max(1)) {
            end = Some(self.write_offsets(env, group, batch.to_vec())?);
        }
        Ok(end)
    }

    pub(super) fn delete_offsets(
        &mut self,
        env: &mut Env<'_>,
        group: &StrBytes,
        partitions: impl IntoIterator<Item = TopicPartition>,
    ) -> Result<Option<Offset>, ResponseError> {
        let tombstones = partitions.into_iter().map(|key| (key, None)).collect();
        self.write_offsets_in_batches(env, group, tombstones)
    }

    /// The group's own tombstone goes last, so that no prefix of the log has orphaned offsets.
    pub(super) fn delete_group(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
    ) -> Result<Offset, ResponseError> {
        self.delete_offsets(env, id, self.logged_partitions(id))?;
        self.update_share(id, |group| group.delete_where(env, |_, _| true)).transpose()?;
        let is_classic = matches!(self.groups.get(id), Some(AnyGroup::Classic(_)));
        let also = (!is_classic).then(|| consumer_records::group(id, None));
        let end = env.append(id, also.into_iter().chain([records::group(id, None)]))?;
        self.groups.remove(id);
        Ok(end)
    }

    /// Appends every group and its last readable offsets again, and returns the end of the last.
    pub(super) fn write_all_again(
        &mut self,
        env: &mut Env<'_>,
    ) -> Result<Option<Offset>, ResponseError> {
        let ids: Vec<_> = self.groups.iter().map(|group| group.id().clone()).collect();
        let (pending, mut end) = (self.transactional.live(), None);
        for id in ids {
            let group = self.groups.get(&id).expect("it was just listed");
            end = Some(match group {
                AnyGroup::Consumer(group) => consumer_records::write_whole(group, env, [])?,
                AnyGroup::Share(group) => group.write_again(env)?,
                AnyGroup::Classic(it) if matches!(it.state(), State::Empty | State::Stable) => {
                    env.save(it)?
                }
                // A rebalance cannot be stored. After a failover its members would join afresh.
                AnyGroup::Classic(group) => {
                    let last = group.generation();
                    let generation =
                        Generation::new(last.id(), last.protocol_type().cloned(), None);
                    let (since_ms, nobody) = (Some(env.now_ms), Membership::default());
                    env.save(&Group::restore(id.clone(), since_ms, generation, nobody))?
                }
            });
            let offsets = self.offsets.logged(&id).into_iter();
            let changes = offsets.map(|(key, committed)| (key, Some(committed.clone()))).collect();
            end = self.write_offsets_in_batches(env, &id, changes)?.or(end);
            // They must stay later than the offsets that they are to replace.
            for (producer, _, change) in pending.iter().filter(|(_, group, _)| *group == id) {
                end = Some(self.write_in_transaction(env, *producer, &id, vec![change.clone()])?);
            }
        }
        Ok(end)
    }

    pub(super) fn forget_damage(&mut self) {
        self.offsets.unknown = UnknownOffsets::default();
    }
}

impl Replay for GroupStore {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> bool {
        let Some(entry) = records::decode(key, value) else { return false };
        match entry {
            Entry::Group(group) => self.groups.insert(AnyGroup::Classic(*group)),
            Entry::Consumer(entry) => self.consumer_records.apply(entry),
            Entry::ShareState(id, change) => {
                if !self.offsets.unknown.is_empty() {
                    self.mark_known(&id, &damage_key(change.0));
                }
                self.share_records.apply(id, change);
            }
            Entry::GroupDeleted(id) => self.groups.remove(&id),
            Entry::Offset(id, change) => {
                let id = self.replayed_id(id, &change);
                self.transactional.supersede(&id, &change);
                self.offsets.on_appended(0, &id, vec![change]);
                self.offsets.pop_replicated(0);
            }
        }
        true
    }

    fn apply_in_transaction(
        &mut self,
        producer: Producer,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> bool {
        let Some(Entry::Offset(id, change)) = records::decode(key, value) else { return false };
        let id = self.replayed_id(id, &change);
        self.transactional.add(producer, &id, change);
        true
    }

    fn end_transaction(&mut self, marker: Marker) {
        self.on_marker(marker, 0);
        self.on_replicated(0);
    }

    /// A lost record of a group's members needs nothing: they are told to join again.
    fn withhold(&mut self, key: &[u8], value: Option<&[u8]>) -> bool {
        let entry = records::decode(key, value);
        if let Some(Entry::Offset(id, change)) = &entry {
            self.offsets.unknown.set(id, &change.0, true);
            self.transactional.supersede(id, change);
        } else if let Some(Entry::ShareState(id, (partition, _))) = &entry {
            self.offsets.unknown.set(id, &damage_key(*partition), true);
        }
        entry.is_some()
    }

    fn withhold_everything(&mut self) {
        self.offsets.unknown = UnknownOffsets::everything();
        // Their markers may be lost, and they must not take the outcome of a later transaction.
        self.transactional = TransactionalOffsets::default();
    }
}

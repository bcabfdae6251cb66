//! The groups of one partition, indexed by id and by deadline, with the memory that they take.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::replace;
use std::time::Instant;

use kafka_protocol::protocol::StrBytes;

use super::any::AnyGroup;
use crate::coordinator::Activity;

struct Entry {
    group: AnyGroup,
    /// No later than the group's next deadline. Heartbeats leave it early, and so cost no timer.
    alarm: Option<Instant>,
    /// Its parts of the table's totals.
    bytes: usize,
    active_bytes: usize,
}

#[derive(Default)]
pub(super) struct GroupTable {
    by_id: BTreeMap<StrBytes, Box<Entry>>,
    alarms: BTreeSet<(Instant, StrBytes)>,
    bytes: usize,
    active_bytes: usize,
}

impl GroupTable {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn get(&self, id: &StrBytes) -> Option<&AnyGroup> {
        self.by_id.get(id).map(|entry| &entry.group)
    }

    pub fn starting_at<'a>(
        &'a self,
        id: &StrBytes,
    ) -> impl Iterator<Item = &'a AnyGroup> + use<'a> {
        self.by_id.range::<StrBytes, _>(id..).map(|(_, entry)| &entry.group)
    }

    pub fn iter(&self) -> impl Iterator<Item = &AnyGroup> {
        self.by_id.values().map(|entry| &entry.group)
    }

    /// Of all groups, without their offsets.
    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    /// Of the active groups, with their offsets.
    pub fn active_bytes(&self) -> usize {
        self.active_bytes
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|(at, _)| *at)
    }

    /// The caller must [`Self::update`] the group, which sets its next alarm.
    pub fn pop_alarm(&mut self, now: Instant) -> Option<StrBytes> {
        self.next_alarm().filter(|&at| at <= now)?;
        let (_, id) = self.alarms.pop_first()?;
        self.by_id.get_mut(&id)?.alarm = None;
        Some(id)
    }

    /// The group must be new or restored, so that it has no deadline yet.
    pub fn insert(&mut self, group: AnyGroup) {
        let (id, bytes) = (group.id().clone(), group.memory_bytes());
        self.remove(&id);
        self.bytes += bytes;
        self.by_id.insert(id, Box::new(Entry { group, alarm: None, bytes, active_bytes: 0 }));
    }

    /// The only way to change a group, which keeps its alarm and the totals in step.
    /// `offset_bytes` is the memory of its offsets.
    pub fn update<T>(
        &mut self,
        id: &StrBytes,
        offset_bytes: usize,
        change: impl FnOnce(&mut AnyGroup) -> T,
    ) -> Option<T> {
        let entry = self.by_id.get_mut(id)?;
        let result = change(&mut entry.group);
        let group = &entry.group;
        if let Some(next) = group.next_deadline()
            && entry.alarm.is_none_or(|alarm| next < alarm)
        {
            if let Some(later) = entry.alarm.replace(next) {
                self.alarms.remove(&(later, group.id().clone()));
            }
            self.alarms.insert((next, group.id().clone()));
        }
        let bytes = group.memory_bytes();
        let active_bytes =
            if group.activity() == Activity::Active { bytes + offset_bytes } else { 0 };
        self.bytes = self.bytes + bytes - replace(&mut entry.bytes, bytes);
        self.active_bytes += active_bytes;
        self.active_bytes -= replace(&mut entry.active_bytes, active_bytes);
        Some(result)
    }

    pub fn remove(&mut self, id: &StrBytes) {
        let Some((id, entry)) = self.by_id.remove_entry(id) else { return };
        self.bytes -= entry.bytes;
        self.active_bytes -= entry.active_bytes;
        if let Some(at) = entry.alarm {
            self.alarms.remove(&(at, id));
        }
    }
}

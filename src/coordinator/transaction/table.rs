//! The transactional ids of one partition, by name and by alarm, with the memory that they take.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use futures_channel::oneshot;
use kafka_protocol::protocol::StrBytes;

use super::records;
use super::state::Transaction;
use crate::coordinator::{Activity, Replay};
use crate::ids::{Offset, PartitionId};

/// An entry, its place in a tree that is half full, and the header of its name.
const ENTRY_BYTES: usize = size_of::<Entry>() + 128;

/// The `end` of an entry that this coordinator has not written yet.
pub(super) const LOADED: Offset = 0;

pub(super) struct Entry {
    pub state: Transaction,
    /// The end of its last record.
    pub end: Offset,
    /// An open transaction has one until its markers go out, and so does a complete one that the log
    /// shows as prepared.
    pub alarm: Option<Instant>,
    /// The requests that wait for the transaction to complete. Dropping a sender wakes one.
    held: Vec<oneshot::Sender<()>>,
}

/// The kind of memory that `state` counts as, and how much.
pub(super) fn memory_of(id: &str, state: &Transaction) -> (Activity, usize) {
    let partitions = state.partitions.len() + state.expected.len();
    let kind = if state.phase.is_open() { Activity::Active } else { Activity::Idle };
    (kind, ENTRY_BYTES + id.len() + partitions * size_of::<PartitionId>())
}

#[derive(Default)]
pub struct TransactionTable {
    by_id: BTreeMap<StrBytes, Box<Entry>>,
    alarms: BTreeSet<(Instant, StrBytes)>,
    /// By [`Activity`].
    bytes: [usize; 2],
    /// Damage has made it forget ids, so one that it lacks may have had a transaction.
    is_incomplete: bool,
}

impl TransactionTable {
    pub(super) fn get(&self, id: &StrBytes) -> Option<&Entry> {
        self.by_id.get(id).map(Box::as_ref)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    pub(super) fn starting_at<'a>(
        &'a self,
        id: &StrBytes,
    ) -> impl Iterator<Item = (&'a StrBytes, &'a Entry)> + use<'a> {
        self.by_id.range::<StrBytes, _>(id..).map(|(id, entry)| (id, &**entry))
    }

    pub(super) fn memory_bytes(&self, kind: Activity) -> usize {
        self.bytes[kind as usize]
    }

    pub(super) fn next_alarm(&self) -> Option<&(Instant, StrBytes)> {
        self.alarms.first()
    }

    /// Keeps the id's alarm. Unless the new state is prepared, its held requests go on.
    pub(super) fn set(&mut self, id: &StrBytes, state: Transaction, end: Offset) {
        let (kind, bytes) = memory_of(id, &state);
        self.bytes[kind as usize] += bytes;
        let Some(entry) = self.by_id.get_mut(id) else {
            let entry = Entry { state, end, alarm: None, held: Vec::new() };
            // A copy, or the name would keep its request in memory.
            self.by_id.insert(StrBytes::from_string(id.to_string()), Box::new(entry));
            return;
        };
        let (kind, bytes) = memory_of(id, &entry.state);
        self.bytes[kind as usize] -= bytes;
        if !state.phase.is_prepared() {
            entry.held = Vec::new();
        }
        (entry.state, entry.end) = (state, end);
    }

    pub(super) fn set_alarm(&mut self, id: &StrBytes, alarm: Option<Instant>) {
        let Some((id, entry)) = self.by_id.range_mut::<StrBytes, _>(id..=id).next() else { return };
        if entry.alarm != alarm {
            if let Some(old) = std::mem::replace(&mut entry.alarm, alarm) {
                self.alarms.remove(&(old, id.clone()));
            }
            self.alarms.extend(alarm.map(|at| (at, id.clone())));
        }
    }

    /// Completes once the id has no prepared transaction.
    pub(super) fn hold(&mut self, id: &StrBytes) -> oneshot::Receiver<()> {
        let (sender, released) = oneshot::channel();
        if let Some(entry) = self.by_id.get_mut(id).filter(|it| it.state.phase.is_prepared()) {
            entry.held.retain(|sender| !sender.is_canceled());
            entry.held.push(sender);
        }
        released
    }

    pub(super) fn remove(&mut self, id: &StrBytes) {
        self.set_alarm(id, None);
        if let Some(entry) = self.by_id.remove(id) {
            let (kind, bytes) = memory_of(id, &entry.state);
            self.bytes[kind as usize] -= bytes;
        }
    }
}

/// An id whose last record may be lost is forgotten. Acting on an older record could abort a
/// transaction that some partitions have committed.
impl Replay for TransactionTable {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> bool {
        match records::decode(key, value) {
            Some((id, Some(state))) => self.set(&id, state, LOADED),
            Some((id, None)) => self.remove(&id),
            None => return false,
        }
        true
    }

    fn withhold(&mut self, key: &[u8], _: Option<&[u8]>) -> bool {
        self.is_incomplete = true;
        self.apply(key, None)
    }

    fn withhold_everything(&mut self) {
        *self = Self { is_incomplete: true, ..Self::default() };
    }
}

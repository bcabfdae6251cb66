//! A deadline for each of some member ids.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kafka_protocol::protocol::StrBytes;

/// An id's places in both trees.
const ENTRY_BYTES: usize = 192;

#[derive(Debug, Default)]
pub(super) struct Deadlines {
    by_id: BTreeMap<StrBytes, Instant>,
    by_time: BTreeSet<(Instant, StrBytes)>,
    bytes: usize,
}

impl Deadlines {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn contains(&self, id: &StrBytes) -> bool {
        self.by_id.contains_key(id)
    }

    /// Includes the ids themselves.
    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn set(&mut self, id: StrBytes, at: Instant) {
        match self.by_id.insert(id.clone(), at) {
            Some(before) => drop(self.by_time.remove(&(before, id.clone()))),
            None => self.bytes += ENTRY_BYTES + id.len(),
        }
        self.by_time.insert((at, id));
    }

    pub fn remove(&mut self, id: &StrBytes) -> Option<Instant> {
        let (id, at) = self.by_id.remove_entry(id)?;
        self.bytes -= ENTRY_BYTES + id.len();
        self.by_time.remove(&(at, id));
        if self.is_empty() {
            // An emptied tree keeps its first node.
            *self = Self::default();
        }
        Some(at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<StrBytes> {
        let id = self.by_time.first().filter(|(at, _)| *at <= now)?.1.clone();
        self.remove(&id);
        Some(id)
    }
}

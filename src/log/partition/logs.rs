//! The table of a shard's logs.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::log::Log;

/// Names a log for as long as it lives. It never names a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogKey {
    slot: u32,
    serial: u32,
}

impl LogKey {
    #[cfg(test)]
    pub const FIRST: Self = Self { slot: 0, serial: 0 };

    /// A small number that no other live log of the shard has.
    pub fn slot(self) -> usize {
        self.slot as usize
    }
}

/// A deleted log stays here until its files are gone.
#[derive(Default)]
pub struct Logs {
    slots: Slab<(LogKey, Log)>,
    next_serial: u32,
}

impl Index<LogKey> for Logs {
    type Output = Log;

    fn index(&self, key: LogKey) -> &Log {
        self.get(key).expect("the key names a live log")
    }
}

impl IndexMut<LogKey> for Logs {
    fn index_mut(&mut self, key: LogKey) -> &mut Log {
        self.get_mut(key).expect("the key names a live log")
    }
}

impl Logs {
    pub fn get(&self, key: LogKey) -> Option<&Log> {
        self.slots.get(key.slot()).filter(|(known, _)| *known == key).map(|(_, log)| log)
    }

    pub fn get_mut(&mut self, key: LogKey) -> Option<&mut Log> {
        self.slots.get_mut(key.slot()).filter(|(known, _)| *known == key).map(|(_, log)| log)
    }

    pub fn is_deleted(&self, key: LogKey) -> bool {
        self.get(key).is_none_or(|log| log.is_deleted)
    }

    pub fn slot_count(&self) -> usize {
        self.slots.capacity()
    }

    pub fn live_key_at(&self, slot: usize) -> Option<LogKey> {
        self.slots.get(slot).filter(|(_, log)| log.is_in_use()).map(|(key, _)| *key)
    }

    pub fn with_deleted(&self) -> impl Iterator<Item = (LogKey, &Log)> {
        self.slots.iter().map(|(_, (key, log))| (*key, log))
    }

    pub fn live(&self) -> impl Iterator<Item = (LogKey, &Log)> {
        self.with_deleted().filter(|(_, log)| !log.is_deleted)
    }

    pub fn live_mut(&mut self) -> impl Iterator<Item = (LogKey, &mut Log)> {
        self.slots.iter_mut().map(|(_, (key, log))| (*key, log)).filter(|(_, log)| !log.is_deleted)
    }

    /// The live logs of one volume.
    pub fn live_in(&mut self, volume: usize) -> impl Iterator<Item = (LogKey, &mut Log)> {
        self.live_mut().filter(move |(_, log)| log.volume() == volume)
    }

    pub fn insert(&mut self, log: Log) -> LogKey {
        let key = LogKey { slot: self.slots.vacant_key() as u32, serial: self.next_serial };
        self.next_serial = self.next_serial.wrapping_add(1);
        self.slots.insert((key, log));
        key
    }

    pub fn remove(&mut self, key: LogKey) -> Log {
        self.slots.remove(key.slot()).1
    }
}

//! A map whose values can be found by partition id, or without hashing by their log's key.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

use crate::ids::PartitionId;
use crate::log::LogKey;

pub(super) struct PartitionMap<T> {
    keys: FxHashMap<PartitionId, LogKey>,
    slots: Vec<Option<(LogKey, PartitionId, T)>>,
}

impl<T> Default for PartitionMap<T> {
    fn default() -> Self {
        Self { keys: FxHashMap::default(), slots: Vec::new() }
    }
}

impl<T> PartitionMap<T> {
    pub fn key_of(&self, id: PartitionId) -> Option<LogKey> {
        self.keys.get(&id).copied()
    }

    pub fn get(&self, key: LogKey) -> Option<&T> {
        let (known, _, value) = self.slots.get(key.slot())?.as_ref()?;
        (*known == key).then_some(value)
    }

    pub fn get_mut(&mut self, key: LogKey) -> Option<&mut T> {
        let (known, _, value) = self.slots.get_mut(key.slot())?.as_mut()?;
        (*known == key).then_some(value)
    }

    pub fn by_id_mut(&mut self, id: PartitionId) -> Option<&mut T> {
        self.get_mut(self.key_of(id)?)
    }

    pub fn insert(&mut self, key: LogKey, id: PartitionId, value: T) {
        if self.slots.len() <= key.slot() {
            self.slots.resize_with(key.slot() + 1, || None);
        }
        self.slots[key.slot()] = Some((key, id, value));
        self.keys.insert(id, key);
    }

    pub fn remove(&mut self, key: LogKey) -> Option<T> {
        let (_, id, value) = self.slots.get_mut(key.slot())?.take_if(|slot| slot.0 == key)?;
        self.keys.remove(&id);
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (LogKey, &T)> {
        self.slots.iter().flatten().map(|(key, _, value)| (*key, value))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten().map(|(_, _, value)| value)
    }
}

impl<T> Index<LogKey> for PartitionMap<T> {
    type Output = T;

    fn index(&self, key: LogKey) -> &T {
        self.get(key).expect("the key is in the map")
    }
}

impl<T> IndexMut<LogKey> for PartitionMap<T> {
    fn index_mut(&mut self, key: LogKey) -> &mut T {
        self.get_mut(key).expect("the key is in the map")
    }
}

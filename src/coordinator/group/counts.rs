//! How many members have each of some values.

use std::collections::BTreeMap;

#[derive(Debug)]
pub(super) struct Counts<K>(BTreeMap<K, usize>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone> Counts<K> {
    pub fn get(&self, key: &K) -> usize {
        self.0.get(key).copied().unwrap_or(0)
    }

    /// The copy of `key` that was added first.
    pub fn stored(&self, key: &K) -> Option<&K> {
        self.0.get_key_value(key).map(|(key, _)| key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, usize)> {
        self.0.iter().map(|(key, &count)| (key, count))
    }

    /// Returns whether it is the first.
    pub fn add(&mut self, key: &K) -> bool {
        let count = self.0.entry(key.clone()).or_default();
        *count += 1;
        *count == 1
    }

    /// Returns whether it was the last.
    pub fn subtract(&mut self, key: &K) -> bool {
        let count = self.0.get_mut(key).expect("it was added before");
        *count -= 1;
        *count == 0 && self.0.remove(key).is_some()
    }
}

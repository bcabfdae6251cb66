//! The latest offset of each key, in a fixed amount of memory.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::ids::Offset;

/// Stands for a key. Two keys that shared one would lose a record, so it is wide, and made with a
/// secret that no producer knows.
type Digest = [u64; 2];

/// An entry, and the table's own byte for it.
const SLOT_BYTES: usize = size_of::<(Digest, Offset)>() + 1;

#[derive(Default)]
pub struct KeyMap {
    latest: FxHashMap<Digest, Offset>,
    keys_max: usize,
    secret: u64,
}

impl KeyMap {
    /// Takes its memory at once, since growing would hold up the shard.
    pub fn new(memory_bytes: usize, records: usize, secret: u64) -> Self {
        let slots = 1usize << (memory_bytes / SLOT_BYTES).max(8).ilog2();
        let keys_max = (slots / 8 * 7).min(records);
        Self {
            latest: FxHashMap::with_capacity_and_hasher(keys_max, FxBuildHasher),
            keys_max,
            secret,
        }
    }

    fn digest(&self, key: &[u8]) -> Digest {
        [0u8, 1].map(|half| {
            let mut hasher = DefaultHasher::new();
            (self.secret, half, key).hash(&mut hasher);
            hasher.finish()
        })
    }

    /// False if there is no room for the key.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let digest = self.digest(key);
        // `insert` would make room in a full table even for a key that it has.
        if let Some(latest) = self.latest.get_mut(&digest) {
            *latest = offset;
        } else if self.latest.len() < self.keys_max {
            self.latest.insert(digest, offset);
        } else {
            return false;
        }
        true
    }

    pub fn clear(&mut self) {
        self.latest.clear();
    }

    pub fn is_superseded(&self, key: &[u8], offset: Offset) -> bool {
        self.latest.get(&self.digest(key)).is_some_and(|&latest| latest > offset)
    }
}

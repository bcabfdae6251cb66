//! Which of a node's data directories holds each partition.
//!
//! A name must never be in two places that are online. All logs of one name share a place, which is given up only once the last
//! of them is durably gone. They also share a shard, whose journal puts them in order; recovery
//! could not tell which of two shards' logs came last. Shards lock only to create or delete a log.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use crate::log::partition::Identity;

#[derive(Debug)]
pub struct Placement(Mutex<Places>);

#[derive(Debug)]
struct Places {
    by_name: BTreeMap<String, Place>,
    /// How many names each root has.
    counts: Vec<usize>,
}

#[derive(Debug)]
struct Place {
    root: usize,
    logs: usize,
    shard: Option<usize>,
}

impl Places {
    /// A new name goes to the root that has the fewest, as in Kafka, among those that `rank` puts
    /// lowest.
    fn place<K: Ord>(&mut self, name: String, rank: impl Fn(usize) -> K) -> &mut Place {
        let counts = &mut self.counts;
        self.by_name.entry(name).or_insert_with(|| {
            let root = (0..counts.len()).min_by_key(|&root| (rank(root), counts[root]));
            let root = root.expect("there are roots");
            counts[root] += 1;
            Place { root, logs: 0, shard: None }
        })
    }

    fn forget(&mut self, name: &str) {
        if let Some(place) = self.by_name.remove(name) {
            self.counts[place.root] -= 1;
        }
    }
}

impl Placement {
    pub fn new(root_count: usize) -> Self {
        Self(Mutex::new(Places { by_name: BTreeMap::new(), counts: vec![0; root_count] }))
    }

    fn places(&self) -> MutexGuard<'_, Places> {
        self.0.lock().expect("a panic ends the process")
    }

    /// The name's root. If it has none yet, it gets one that `rank` puts lowest.
    pub fn place<K: Ord>(&self, identity: &Identity, rank: impl Fn(usize) -> K) -> usize {
        self.places().place(identity.to_string(), rank).root
    }

    pub fn root_of(&self, identity: &Identity) -> usize {
        self.place(identity, |_| ())
    }

    /// Gives the name to `shard`. False while another shard has a log of that name.
    pub fn reserve<K: Ord>(
        &self,
        identity: &Identity,
        shard: usize,
        rank: impl Fn(usize) -> K,
    ) -> bool {
        *self.places().place(identity.to_string(), rank).shard.get_or_insert(shard) == shard
    }

    /// As [`Self::root_of`], for a log that will [`release`](Self::release) it.
    pub fn claim(&self, identity: &Identity, shard: usize) -> usize {
        let mut places = self.places();
        let place = places.place(identity.to_string(), |_| ());
        (place.logs, place.shard) = (place.logs + 1, Some(shard));
        place.root
    }

    pub fn release(&self, identity: &Identity) {
        let (mut places, name) = (self.places(), identity.to_string());
        let place = places.by_name.get_mut(&name).expect("the log has claimed its place");
        place.logs -= 1;
        if place.logs == 0 {
            places.forget(&name);
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::ids::{Lane, PartitionId, TopicId};

    fn log(topic: &str, version: u64) -> Identity {
        let id = PartitionId { topic: TopicId(Uuid::from_u128(version.into())), index: 0 };
        Identity::new(id, topic, version, Lane(0))
    }

    #[test]
    fn a_name_keeps_its_root_and_its_shard_until_its_last_log_is_gone() {
        let placement = Placement::new(2);
        assert_eq!(["a", "b"].map(|topic| placement.place(&log(topic, 1), |it| it != 1)), [1, 1]);
        let (old, new) = (log("a", 1), log("a", 2));
        assert_eq!([placement.claim(&old, 0), placement.claim(&new, 0)], [1, 1]);
        placement.release(&old);
        assert_eq!(placement.root_of(&new), 1);
        assert_eq!(
            [0, 1].map(|shard| placement.reserve(&log("a", 3), shard, |_| ())),
            [true, false]
        );
        placement.release(&new);
        assert!(placement.reserve(&log("a", 3), 1, |_| ()));
        assert_eq!(["a", "c", "d"].map(|topic| placement.claim(&log(topic, 3), 1)), [0, 0, 1]);
    }
}

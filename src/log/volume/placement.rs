//! Which of a node's data directories holds each partition.
//!
//! A name must never be in two places that are online. All logs of one name share a place, which is given up only once the last
//! of them is durably gone. They also share a shard, whose journal puts them in order; recovery
//! could not tell which of two shards' logs came last. Shards lock only to create or delete a log.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use super::destinations::Destinations;
use crate::ids::PartitionId;
use crate::log::partition::Identity;

#[derive(Debug)]
pub struct Placement {
    places: Mutex<Places>,
    pub destinations: Destinations,
}

#[derive(Debug)]
struct Places {
    by_name: BTreeMap<String, Place>,
    /// How many names each root has.
    counts: Vec<usize>,
    /// The replicas that have gone with a disk, each with a version of the metadata that shows it.
    lost: BTreeMap<PartitionId, Option<u64>>,
}

#[derive(Debug)]
struct Place {
    root: usize,
    logs: usize,
    shard: Option<usize>,
    /// A log is between two journals. That counts as one more of the `logs`.
    is_in_transit: bool,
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
            Place { root, logs: 0, shard: None, is_in_transit: false }
        })
    }

    fn claimed(&mut self, identity: &Identity) -> &mut Place {
        self.by_name.get_mut(&identity.to_string()).expect("the log has claimed its place")
    }

    fn forget(&mut self, name: &str) {
        if let Some(place) = self.by_name.remove(name) {
            self.counts[place.root] -= 1;
        }
    }
}

impl Placement {
    pub fn new(root_count: usize) -> Self {
        let (by_name, lost, destinations) = Default::default();
        Self {
            places: Mutex::new(Places { by_name, counts: vec![0; root_count], lost }),
            destinations,
        }
    }

    fn places(&self) -> MutexGuard<'_, Places> {
        self.places.lock().expect("a panic ends the process")
    }

    /// The name's root. If it has none yet, it gets one that `rank` puts lowest.
    pub fn place<K: Ord>(&self, identity: &Identity, rank: impl Fn(usize) -> K) -> usize {
        self.places().place(identity.to_string(), rank).root
    }

    pub fn root_of(&self, identity: &Identity) -> usize {
        self.place(identity, |_| ())
    }

    /// Gives the name to `shard`. False while another shard has a log of that name, or one is in
    /// transit. `rank` also hears whether a root was asked for.
    pub fn reserve<K: Ord>(
        &self,
        identity: &Identity,
        (shard, version): (usize, u64),
        rank: impl Fn(usize, bool) -> K,
    ) -> bool {
        let (mut places, name) = (self.places(), identity.to_string());
        // The controller still counts on the lost log, whichever shard had it.
        if places.lost.get(&identity.id()).is_some_and(|known| known.is_none_or(|at| version < at))
        {
            return false;
        }
        let is_new = !places.by_name.contains_key(&name);
        let preferred = is_new.then(|| self.destinations.take_preferred(&name)).flatten();
        let place = places.place(name, |root| rank(root, Some(root) == preferred));
        *place.shard.get_or_insert(shard) == shard && !place.is_in_transit
    }

    /// As [`Self::root_of`], for a log that will [`release`](Self::release) it.
    pub fn claim(&self, identity: &Identity, shard: usize) -> usize {
        let mut places = self.places();
        let place = places.place(identity.to_string(), |_| ());
        (place.logs, place.shard) = (place.logs + 1, Some(shard));
        place.root
    }

    /// Keeps the name from being used for a new log, until [`Self::end_transit`].
    pub fn begin_transit(&self, identity: &Identity) {
        let mut places = self.places();
        let place = places.claimed(identity);
        (place.logs, place.is_in_transit) = (place.logs + 1, true);
    }

    /// Whether every older log of the name is gone.
    pub fn is_alone_in_transit(&self, identity: &Identity) -> bool {
        self.places().claimed(identity).logs <= 2
    }

    /// Counts the log that a shard has adopted, and will [`release`](Self::release).
    pub fn add_adopted(&self, identity: &Identity) {
        self.places().claimed(identity).logs += 1;
    }

    /// Gives the name the shard and the root at which its log has arrived, if it has.
    pub fn end_transit(&self, identity: &Identity, arrival: Option<(usize, usize)>) {
        {
            let mut places = self.places();
            let place = places.claimed(identity);
            let (old, (shard, root)) = (place.root, arrival.unzip());
            let root = root.unwrap_or(old);
            (place.shard, place.root, place.is_in_transit) = (shard.or(place.shard), root, false);
            places.counts[old] -= 1;
            places.counts[root] += 1;
        }
        self.release(identity);
    }

    pub fn find_root(&self, name: &str) -> Option<usize> {
        self.places().by_name.get(name).map(|place| place.root)
    }

    /// A replica has gone with its disk. The metadata shows that from version `known_at` on.
    pub fn note_lost(&self, id: PartitionId, known_at: Option<u64>) {
        self.places().lost.insert(id, known_at);
    }

    pub fn release(&self, identity: &Identity) {
        let mut places = self.places();
        let place = places.claimed(identity);
        place.logs -= 1;
        if place.logs == 0 {
            places.forget(&identity.to_string());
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
            [0, 1].map(|shard| placement.reserve(&log("a", 3), (shard, 0), |_, _| ())),
            [true, false]
        );
        placement.release(&new);
        assert!(placement.reserve(&log("a", 3), (1, 0), |_, _| ()));
        assert_eq!(["a", "c", "d"].map(|topic| placement.claim(&log(topic, 3), 1)), [0, 0, 1]);
    }
}

//! The directories that a node's replicas are to move to, and the rate of their copies.
//!
//! All shards share this, because a replica may change its shard while it waits for its disk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use crate::ids::{Offset, PartitionId};

/// As many as a topic can have partitions. A replica whose choice is forgotten is created in the
/// usual directory, and can be moved from there.
const PREFERRED_MAX: usize = 20_000;

/// A request to have a replica in one directory. It is done, or cancelled, once the replica is there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    pub root: usize,
    /// A limit besides the broker's own.
    pub bytes_per_second: Option<u64>,
    /// From this version of the metadata on, the request is void if the node has no such replica.
    pub version: u64,
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub bytes: u64,
    /// About the offset that the copy has reached.
    pub end: Offset,
}

#[derive(Debug, Default)]
pub struct Destinations(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    by_partition: BTreeMap<PartitionId, Destination>,
    /// The roots of replicas that are yet to come, by the names of their directories.
    preferred: BTreeMap<String, usize>,
    copying: BTreeSet<PartitionId>,
    /// What has been copied ahead of the rate, as of some time.
    debt: Option<(f64, Instant)>,
}

impl Destinations {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic ends the process")
    }

    /// Replaces any earlier request for the replica. A copy to the same root goes on.
    pub fn set(&self, id: PartitionId, mut new: Destination) {
        let all = &mut self.state().by_partition;
        if let Some(old) = all.get(&id).filter(|old| old.root == new.root) {
            new.progress = old.progress;
        }
        all.insert(id, new);
    }

    pub fn get(&self, id: PartitionId) -> Option<Destination> {
        self.state().by_partition.get(&id).copied()
    }

    pub fn all(&self) -> BTreeMap<PartitionId, Destination> {
        self.state().by_partition.clone()
    }

    /// Drops the request, unless a later one has named another root.
    pub fn remove(&self, id: PartitionId, root: usize) {
        let all = &mut self.state().by_partition;
        if all.get(&id).is_some_and(|it| it.root == root) {
            all.remove(&id);
        }
    }

    pub fn note_progress(&self, id: PartitionId, root: usize, progress: Progress) {
        if let Some(it) = self.state().by_partition.get_mut(&id).filter(|it| it.root == root) {
            it.progress = progress;
        }
    }

    pub fn prefer(&self, name: String, root: usize) {
        let preferred = &mut self.state().preferred;
        if preferred.len() >= PREFERRED_MAX {
            preferred.pop_first();
        }
        preferred.insert(name, root);
    }

    pub fn take_preferred(&self, name: &str) -> Option<usize> {
        self.state().preferred.remove(name)
    }

    /// False until the replica's last copy, on whichever shard, has [ended](Self::end_copy).
    pub fn begin_copy(&self, id: PartitionId) -> bool {
        self.state().copying.insert(id)
    }

    pub fn end_copy(&self, id: PartitionId) {
        self.state().copying.remove(&id);
    }

    /// Whether the node's copies are within `bytes_per_second`. If so, they are charged `bytes`.
    pub fn admit(&self, bytes: usize, bytes_per_second: u64, now: Instant) -> bool {
        let mut state = self.state();
        let (debt, since) = state.debt.unwrap_or((0.0, now));
        let earned = bytes_per_second as f64 * now.saturating_duration_since(since).as_secs_f64();
        // A step that starts late may not lower the rate, so it can save up for one more.
        let debt = (debt - earned).max(-(bytes as f64));
        let is_admitted = debt <= 0.0 && bytes_per_second > 0;
        state.debt = Some((debt + if is_admitted { bytes as f64 } else { 0.0 }, now.max(since)));
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn copies_keep_to_the_rate_and_a_raised_rate_applies_at_once() {
        let (destinations, start) = (Destinations::default(), Instant::now());
        let admitted = |millis: std::ops::Range<u64>, rate| {
            let times = millis.step_by(30).map(|ms| start + Duration::from_millis(ms));
            times.filter(|&now| destinations.admit(100, rate, now)).count()
        };
        assert_eq!(admitted(0..10_000, 1000), 100);
        assert_eq!(admitted(10_000..20_000, 0), 0);
        assert!(admitted(20_000..30_000, 1) <= 1);
        assert_eq!(admitted(30_000..30_300, 1 << 20), 10);
    }
}

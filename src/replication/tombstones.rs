//! When a tombstone may go, and what a replica does that has missed one.
//!
//! Each replica compacts by itself. If one dropped a tombstone that another had yet to act on, the
//! deleted key could come back from there. So followers report how far they have compacted, and the
//! leader allows tombstones to go only below the lowest of all, in sync or not.

use super::follower::start_again;
use super::replicas::Replicas;
use crate::ids::Offset;
use crate::log::{LogKey, Store};

impl Replicas {
    pub(super) fn share_tombstone_bound(&mut self, store: &mut Store, key: LogKey) {
        let compacts = |_: &_| store[key].settings().cleanup.compacts;
        let Some(leader) = self.table.leader_mut(key).filter(compacts) else { return };
        let (log, followers) = (&mut store[key], &mut leader.isr.followers);
        let Some(lowest) = followers.iter().map(|it| it.status.compacted_end).min() else {
            return log.set_tombstone_bound(Offset::MAX);
        };
        let bound = lowest.min(log.compacted_end());
        log.set_tombstone_bound(bound);
        // So that a follower which has every committed record never starts again.
        let removed_below = log.tombstones_removed_below().min(log.high_watermark());
        for follower in followers {
            self.sessions.tell_tombstones(follower, bound, removed_below);
        }
    }

    pub(super) fn on_tombstones(
        &mut self,
        store: &mut Store,
        key: LogKey,
        bound: Offset,
        removed_below: Offset,
    ) {
        // Only a log that has gone back in time, or a first copy, can end below a tombstone that is
        // gone. A copy that this process began is known to hold nothing that the tombstone hid.
        let is_checked = std::mem::replace(&mut self.table[key].knows_removed_tombstones, true);
        let log = &store[key];
        if !is_checked && log.end() < removed_below && log.size_bytes() > 0 {
            tracing::warn!("{}: its leader has dropped tombstones that it lacks", log.identity());
            start_again(store, key, 0);
            self.subscribe_again(key);
        }
        store[key].set_tombstone_bound(bound);
        store.note_tombstones_removed(key, removed_below);
    }
}

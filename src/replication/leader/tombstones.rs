//! Decides below which offset compaction may remove tombstones, and tells the followers.
//!
//! Each replica compacts by itself. If one removed a tombstone that another had yet to act on, the
//! deleted key could come back from there. So the bound is the lowest offset that any replica, in
//! sync or not, has compacted up to.

use super::progress::Progress;
use super::sessions::FollowerSessions;
use crate::ids::Offset;
use crate::log::Log;

pub(super) fn share_bound(
    log: &mut Log,
    followers: &mut [Progress],
    sessions: &mut FollowerSessions,
) {
    if !log.settings().cleanup.compacts {
        return;
    }
    let Some(lowest) = followers.iter().map(|it| it.status.compacted_end).min() else {
        return log.set_tombstone_bound(Offset::MAX);
    };
    let bound = lowest.min(log.compacted_end());
    log.set_tombstone_bound(bound);
    // Capped, so that a follower which has every committed record never drops its log.
    let removed_below = log.tombstones_removed_below().min(log.high_watermark());
    for follower in followers {
        if let Some((session, feed)) = sessions.feeding(follower) {
            session.send_tombstones(feed, bound, removed_below);
        }
    }
}

//! What the leaders of one shard have in common.

use std::collections::BTreeSet;
use std::time::Instant;

use super::fencing::Fencing;
use super::refusals::Refusals;
use super::sessions::FollowerSessions;
use crate::log::LogKey;
use crate::replication::stats::{Delays, LiveBytes};

pub(super) struct Shared {
    pub sessions: FollowerSessions,
    pub busy: BusyLeaders,
    pub refusals: Refusals,
    pub fencing: Fencing,
    pub delays: Delays,
    pub live_bytes: LiveBytes,
}

impl Shared {
    pub fn new(now: Instant) -> Self {
        let (sessions, busy, refusals, fencing, live_bytes) = Default::default();
        Self { sessions, busy, refusals, fencing, delays: Delays::new(now), live_bytes }
    }
}

/// The leaders that a tick must visit, so that idle partitions cost it nothing. The visit drops
/// entries that no longer apply.
#[derive(Default)]
pub(super) struct BusyLeaders {
    /// Requests wait, and may reach their deadlines.
    pub awaited: Vec<LogKey>,
    /// An ISR proposal has yet to be sent.
    pub proposing: Vec<LogKey>,
    /// The high watermark is short of the log's end, so a follower may be straggling.
    pub uncommitted: Vec<LogKey>,
    /// The leader is comparing logs or stepping down.
    pub not_serving: BTreeSet<LogKey>,
}

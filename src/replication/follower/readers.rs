//! The consumers that read one partition from its follower (KIP-392).

use std::time::{Duration, Instant};

use crate::replication::message::SILENCE_MAX;
use crate::replication::watchers::Watchers;

/// A consumer may be busy for this long between two fetches.
const KEPT_FOR: Duration = Duration::from_secs(10);

pub(super) struct Readers {
    pub watchers: Watchers,
    pub read_at: Instant,
    /// When the leader last sent its offsets, or else when the first consumer came.
    pub fed_at: Instant,
}

impl Readers {
    pub fn new(now: Instant) -> Self {
        Self { watchers: Watchers::default(), read_at: now, fed_at: now }
    }

    pub fn are_fed(&self, now: Instant) -> bool {
        now < self.fed_at + SILENCE_MAX
    }

    pub fn have_left(&self, now: Instant) -> bool {
        self.read_at + KEPT_FOR < now && !self.watchers.has_any(now)
    }
}

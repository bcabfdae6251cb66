//! Slows producers down when they would otherwise keep a follower from ever rejoining the ISR.
//!
//! Each appended byte adds one and a half bytes to the follower's debt, and each byte sent to it
//! pays one off. While it is in debt, the high watermarks of the partitions that it is catching up
//! on wait for it as if it were in the ISR, which slows their `acks=all` producers. A follower that
//! gains on the producers by itself is never in debt.

use std::time::{Duration, Instant};

/// A follower that is still in debt after this long is too slow to wait for. It is the default of
/// the time that a straggler in the ISR is allowed.
const WAIT_MAX: Duration = Duration::from_millis(500);
/// Producers then run freely for this long, and for twice as long after each repeat.
const REST_MIN: Duration = Duration::from_secs(1);
const REST_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Phase {
    Free,
    AwaitedSince(Instant),
    RestingUntil(Instant),
}

pub struct Backpressure {
    debt_bytes: i64,
    /// The lowest possible debt: a follower can save up at most one fetch reply.
    floor_bytes: i64,
    phase: Phase,
    next_rest: Duration,
}

impl Backpressure {
    pub fn new(reply_bytes_max: usize) -> Self {
        let floor_bytes = -(reply_bytes_max as i64);
        Self { debt_bytes: floor_bytes, floor_bytes, phase: Phase::Free, next_rest: REST_MIN }
    }

    pub fn on_append(&mut self, bytes: usize) {
        self.debt_bytes += (bytes + bytes / 2) as i64;
    }

    pub fn on_send(&mut self, bytes: usize) {
        self.debt_bytes = (self.debt_bytes - bytes as i64).max(self.floor_bytes);
    }

    /// Whether producers have outrun the follower by half of what puts it in debt.
    pub fn is_losing_ground(&self) -> bool {
        self.debt_bytes > self.floor_bytes / 2
    }

    /// Whether high watermarks wait for the follower now.
    pub fn is_on(&self) -> bool {
        matches!(self.phase, Phase::AwaitedSince(_))
    }

    pub fn tick(&mut self, now: Instant) {
        self.phase = match self.phase {
            Phase::Free if self.debt_bytes > 0 => Phase::AwaitedSince(now),
            Phase::AwaitedSince(_) if self.debt_bytes <= 0 => {
                self.next_rest = REST_MIN;
                Phase::Free
            }
            Phase::AwaitedSince(since) if since + WAIT_MAX <= now => {
                let end = now + self.next_rest;
                self.next_rest = (2 * self.next_rest).min(REST_MAX);
                Phase::RestingUntil(end)
            }
            Phase::RestingUntil(end) if end <= now => {
                self.debt_bytes = self.floor_bytes;
                Phase::Free
            }
            unchanged => unchanged,
        };
    }
}

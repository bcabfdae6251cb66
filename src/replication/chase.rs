//! Lets a follower outside the ISR catch up with producers that would otherwise outrun it.
//!
//! Each byte that it is sent pays for two thirds of a byte that is appended. While a session is in
//! debt, its partitions' high watermarks wait for the follower as if it were a member, which slows
//! their `acks=all` producers. A follower that gains by itself is never in debt.

use std::time::{Duration, Instant};

/// A follower that cannot pay within this is too slow to wait for. A member gets as long by
/// default.
const WAIT_MAX: Duration = Duration::from_millis(500);
/// Then producers are left alone for this long, and for twice as long after each repeat.
const REST_MIN: Duration = Duration::from_secs(1);
const REST_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Phase {
    Free,
    AwaitedSince(Instant),
    RestingUntil(Instant),
}

pub(super) struct Chase {
    debt_bytes: i64,
    /// The least that the debt can be. One whole fetch reply counts, but older savings do not.
    floor_bytes: i64,
    phase: Phase,
    next_rest: Duration,
}

impl Chase {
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

    /// The follower has been losing ground, and has used up half of what it may lose.
    pub fn is_pressed(&self) -> bool {
        self.debt_bytes > self.floor_bytes / 2
    }

    pub fn is_awaited(&self) -> bool {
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

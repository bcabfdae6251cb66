//! What a broker's shards and its control thread know of each other between images.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::voter::Voter;
use crate::metadata::OUTLOOK_WAIT_MAX;

/// A shard counts as stuck after this many session timeouts.
const STUCK_SESSIONS: u32 = 5;
/// Time enough for the controller to say whether it has noticed the same as a shard.
const HUNCH_TIME: Duration = Duration::from_millis(100);

/// Times are in milliseconds since `start`, plus one, so that zero can mean "never".
pub(super) struct Signs {
    start: Instant,
    stuck_after: Duration,
    /// When each shard last found itself and its disk working.
    pulses: Vec<AtomicU64>,
    /// Since when a broker or the controller has been unaccounted for.
    doubt_since: AtomicU64,
    hunch_since: AtomicU64,
    /// Of the latest image that the shards were given.
    version: AtomicU64,
}

impl Signs {
    pub fn new(shard_count: usize, session_timeout: Duration, start: Instant) -> Self {
        let pulses = (0..shard_count).map(|_| AtomicU64::new(0)).collect();
        let (doubt_since, hunch_since, version) = Default::default();
        let stuck_after = STUCK_SESSIONS * session_timeout;
        Self { start, stuck_after, pulses, doubt_since, hunch_since, version }
    }

    fn stamp(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.start).as_millis() as u64 + 1
    }

    fn age(&self, stamp: &AtomicU64, now: Instant) -> Option<Duration> {
        let stamp = Some(stamp.load(SeqCst)).filter(|&stamp| stamp > 0)?;
        Some(Duration::from_millis(self.stamp(now).saturating_sub(stamp)))
    }

    pub fn pulse(&self, shard: usize, now: Instant) {
        self.pulses[shard].store(self.stamp(now), SeqCst);
    }

    pub fn stuck_shard(&self, now: Instant) -> Option<usize> {
        self.pulses.iter().position(|pulse| self.age(pulse, now) > Some(self.stuck_after))
    }

    pub fn doubt(&self, now: Instant) {
        let _ = self.doubt_since.compare_exchange(0, self.stamp(now), SeqCst, SeqCst);
    }

    pub fn hunch(&self, now: Instant) {
        self.hunch_since.store(self.stamp(now), SeqCst);
    }

    pub fn settle(&self) {
        self.doubt_since.store(0, SeqCst);
    }

    pub fn published(&self, version: u64) {
        self.version.store(version, SeqCst);
    }

    pub fn settled_version(&self, now: Instant) -> Option<u64> {
        let is_within = |stamp, time| self.age(stamp, now).is_some_and(|age| age < time);
        let is_in_doubt = is_within(&self.doubt_since, OUTLOOK_WAIT_MAX)
            || is_within(&self.hunch_since, HUNCH_TIME);
        (!is_in_doubt).then(|| self.version.load(SeqCst))
    }

    /// Says in the log when a shard gets stuck, and gives up the quorum's lead then: its log is on
    /// the same disk.
    pub async fn report_stuck_shards(&self, voter: Option<&Voter>) -> Infallible {
        let mut was_stuck = false;
        loop {
            sleep(self.stuck_after / STUCK_SESSIONS / 2).await;
            let stuck = self.stuck_shard(Instant::now());
            match (stuck, std::mem::replace(&mut was_stuck, stuck.is_some())) {
                (Some(shard), false) => {
                    tracing::error!(
                        "shard {shard} or its disk has been stuck for {} ms, so this broker stops \
                         its heartbeats and will be fenced; check the disk",
                        self.stuck_after.as_millis()
                    );
                    if let Some(voter) = voter {
                        voter.hand_over("a shard of this node is stuck").await;
                    }
                }
                (None, true) => tracing::info!("every shard works again, and heartbeats resume"),
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: Duration = Duration::from_secs(2);

    #[test]
    fn a_shard_is_stuck_five_sessions_after_its_last_pulse() {
        let start = Instant::now();
        let signs = Signs::new(2, SESSION, start);
        assert_eq!(signs.stuck_shard(start + 9 * SESSION), None, "they have yet to start");
        signs.pulse(0, start + SESSION);
        signs.pulse(1, start);
        assert_eq!(signs.stuck_shard(start + 5 * SESSION), None);
        assert_eq!(signs.stuck_shard(start + 6 * SESSION), Some(1));
        signs.pulse(1, start + 6 * SESSION);
        assert_eq!(signs.stuck_shard(start + 6 * SESSION), None);
    }

    #[test]
    fn doubt_ends_when_it_is_settled_or_has_lasted_too_long() {
        let start = Instant::now();
        let signs = Signs::new(1, SESSION, start);
        signs.published(7);
        signs.doubt(start);
        assert_eq!(signs.settled_version(start), None);
        signs.doubt(start + OUTLOOK_WAIT_MAX);
        assert_eq!(signs.settled_version(start + OUTLOOK_WAIT_MAX), Some(7), "with no quorum");
        signs.settle();
        assert_eq!(signs.settled_version(start), Some(7));
        signs.hunch(start);
        assert_eq!(
            [start, start + HUNCH_TIME].map(|at| signs.settled_version(at)),
            [None, Some(7)]
        );
    }
}

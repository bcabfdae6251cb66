//! Whether this broker's shards are making progress, and whether another node may have died.
//!
//! The shards and the control thread share it through atomics.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::metadata::FAILOVER_WAIT_MAX;

/// A shard counts as stuck after this many session timeouts.
const STUCK_SESSIONS: u32 = 5;
/// Time enough for the controller to say whether it has noticed the same as a shard.
const SHARD_SUSPICION_TIME: Duration = Duration::from_millis(100);

/// Times are in milliseconds since `start`, plus one, so that zero can mean "never".
pub struct Liveness {
    start: Instant,
    stuck_after: Duration,
    /// When each shard last found itself and its disk working.
    progress_at: Vec<AtomicU64>,
    /// Since when a broker or the controller has been unaccounted for.
    unsettled_since: AtomicU64,
    /// When a shard last saw a sign that a broker has died.
    shard_suspicion_since: AtomicU64,
    /// Of the latest image that the shards were given.
    version: AtomicU64,
}

impl Liveness {
    pub fn new(shard_count: usize, session_timeout: Duration, start: Instant) -> Self {
        let progress_at = (0..shard_count).map(|_| AtomicU64::new(0)).collect();
        let (unsettled_since, shard_suspicion_since, version) = Default::default();
        let stuck_after = STUCK_SESSIONS * session_timeout;
        Self { start, stuck_after, progress_at, unsettled_since, shard_suspicion_since, version }
    }

    fn stamp(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.start).as_millis() as u64 + 1
    }

    fn age(&self, stamp: &AtomicU64, now: Instant) -> Option<Duration> {
        let stamp = Some(stamp.load(SeqCst)).filter(|&stamp| stamp > 0)?;
        Some(Duration::from_millis(self.stamp(now).saturating_sub(stamp)))
    }

    pub fn report_progress(&self, shard: usize, now: Instant) {
        self.progress_at[shard].store(self.stamp(now), SeqCst);
    }

    pub fn stuck_shard(&self, now: Instant) -> Option<usize> {
        self.progress_at.iter().position(|at| self.age(at, now) > Some(self.stuck_after))
    }

    pub fn unsettle(&self, now: Instant) {
        let _ = self.unsettled_since.compare_exchange(0, self.stamp(now), SeqCst, SeqCst);
    }

    pub fn note_shard_suspicion(&self, now: Instant) {
        self.shard_suspicion_since.store(self.stamp(now), SeqCst);
    }

    pub fn settle(&self) {
        self.unsettled_since.store(0, SeqCst);
    }

    pub fn published(&self, version: u64) {
        self.version.store(version, SeqCst);
    }

    pub fn settled_version(&self, now: Instant) -> Option<u64> {
        let is_within = |stamp, time| self.age(stamp, now).is_some_and(|age| age < time);
        let is_unsettled = is_within(&self.unsettled_since, FAILOVER_WAIT_MAX)
            || is_within(&self.shard_suspicion_since, SHARD_SUSPICION_TIME);
        (!is_unsettled).then(|| self.version.load(SeqCst))
    }

    /// Logs when a shard gets stuck, and calls `on_stuck` then.
    pub async fn report_stuck_shards(&self, on_stuck: impl AsyncFn()) -> Infallible {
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
                    on_stuck().await;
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
    fn a_shard_is_stuck_five_sessions_after_its_last_progress() {
        let start = Instant::now();
        let liveness = Liveness::new(2, SESSION, start);
        assert_eq!(liveness.stuck_shard(start + 9 * SESSION), None, "they have yet to start");
        liveness.report_progress(0, start + SESSION);
        liveness.report_progress(1, start);
        assert_eq!(liveness.stuck_shard(start + 5 * SESSION), None);
        assert_eq!(liveness.stuck_shard(start + 6 * SESSION), Some(1));
        liveness.report_progress(1, start + 6 * SESSION);
        assert_eq!(liveness.stuck_shard(start + 6 * SESSION), None);
    }

    #[test]
    fn a_suspicion_ends_when_it_is_settled_or_has_lasted_too_long() {
        let start = Instant::now();
        let liveness = Liveness::new(1, SESSION, start);
        liveness.published(7);
        liveness.unsettle(start);
        assert_eq!(liveness.settled_version(start), None);
        liveness.unsettle(start + FAILOVER_WAIT_MAX);
        assert_eq!(liveness.settled_version(start + FAILOVER_WAIT_MAX), Some(7), "with no quorum");
        liveness.settle();
        assert_eq!(liveness.settled_version(start), Some(7));
        liveness.note_shard_suspicion(start);
        assert_eq!(
            [start, start + SHARD_SUSPICION_TIME].map(|at| liveness.settled_version(at)),
            [None, Some(7)]
        );
    }
}

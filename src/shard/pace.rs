//! Decides how much of the time work on old records gets while producers wait for the same disk.
//!
//! A sync waits for whatever the disk was given before it, so priorities alone do not protect it.
//! The work goes in small steps instead, and each step books a slot several times its length.

use std::time::{Duration, Instant};

const STEP_BYTES_MIN: usize = 256 << 10;
/// A step may take what producers write in this time, since their commits are then large too.
const STEP_TIME: Duration = Duration::from_millis(10);
/// Producers that earn a step of this size wait for the disk anyway, and nothing is held back.
const STEP_BYTES_MAX: usize = 1 << 20;
/// Each worker may move this many times as fast as the node's producers, so that it gains on them.
const LEAD_FACTOR: f64 = 4.0;
/// A step that met a stalled disk says nothing about its cost.
const COST_MAX: Duration = Duration::from_millis(10);
/// However many share the time, each gets a step this often.
const PERIOD_MAX: Duration = Duration::from_millis(250);
/// A producer's rate and a shard's work count for this long.
const MEMORY: Duration = Duration::from_secs(1);

/// What one shard, or the whole node, has been doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Traffic {
    /// Of records that producers may be waiting for.
    pub live_bytes_per_second: u64,
    /// The shards that work on old records.
    pub workers: u64,
}

pub(super) struct Pace {
    percent: u32,
    pub node: Traffic,
    /// The count of live bytes at two times, up to [`MEMORY`] apart.
    marks: [(Instant, u64); 2],
    booked_until: Option<Instant>,
}

impl Pace {
    pub fn new(percent: u32, now: Instant) -> Self {
        Self { percent, node: Traffic::default(), marks: [(now, 0); 2], booked_until: None }
    }

    /// This shard's part of the node's traffic. It has taken `live_bytes` since it started.
    pub fn tick(&mut self, live_bytes: u64, now: Instant) -> Traffic {
        if self.marks[1].0 + MEMORY <= now {
            self.marks = [self.marks[1], (now, live_bytes)];
        }
        let (since, before) = self.marks[0];
        let rate = (live_bytes - before) as f64 / (now - since).max(MEMORY).as_secs_f64();
        let is_working = self.booked_until.is_some_and(|until| now < until + MEMORY);
        Traffic { live_bytes_per_second: rate.ceil() as u64, workers: is_working.into() }
    }

    /// `None` if the work need not hold back.
    pub fn step_bytes(&self) -> Option<usize> {
        let live = self.node.live_bytes_per_second;
        let earned = (live as f64 * STEP_TIME.as_secs_f64()) as usize;
        (self.percent < 100 && live > 0 && earned < STEP_BYTES_MAX)
            .then_some(earned.max(STEP_BYTES_MIN))
    }

    /// Whether steps like this one would hardly gain on the producers, even with no rests. One that
    /// is short, as at a segment's end, is judged as a whole one.
    pub fn is_too_slow(&self, took: Duration, bytes: usize) -> bool {
        let written = self.node.live_bytes_per_second as f64 * took.as_secs_f64();
        self.step_bytes().is_some_and(|step| 2.0 * written > bytes.max(step) as f64)
    }

    /// Accounts for a step that has just ended, and returns when its worker may take the next.
    pub fn book(&mut self, started: Instant, bytes: usize, now: Instant) -> Instant {
        if self.step_bytes().is_none() {
            return now;
        }
        // The node's shards have the same disks, and so one share between them.
        let sharers = self.node.workers.max(1) as u32;
        let slot = (now - started).min(COST_MAX) * sharers * 100 / self.percent;
        let free_from = self.booked_until.map_or(started, |until| until.max(started));
        let lead_rate = self.node.live_bytes_per_second as f64 * LEAD_FACTOR;
        let by_lead = Duration::from_secs_f64(bytes as f64 / lead_rate);
        let next = (free_from + slot).min(started + by_lead.min(PERIOD_MAX));
        self.booked_until = Some(next.max(free_from));
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn beside(live_bytes_per_second: u64, workers: u64, percent: u32) -> (Pace, Instant) {
        let now = Instant::now();
        (Pace { node: Traffic { live_bytes_per_second, workers }, ..Pace::new(percent, now) }, now)
    }

    /// The whole milliseconds from the start of a step of 256 KB to that of the next.
    fn period((mut pace, start): (Pace, Instant), took_ms: u32) -> u128 {
        let next = pace.book(start, 256_000, start + took_ms * MS);
        (next - start + MS / 2).as_millis()
    }

    #[test]
    fn work_holds_back_only_for_producers_that_would_notice() {
        let step = |live, percent| beside(live, 1, percent).0.step_bytes();
        assert_eq!(
            [0, 1, 50_000_000, 200_000_000].map(|live| step(live, 20)),
            [None, Some(STEP_BYTES_MIN), Some(500_000), None]
        );
        assert_eq!(step(1, 100), None);
        assert_eq!(period(beside(0, 1, 20), 2), 2);
    }

    #[test]
    fn the_shards_divide_one_share_of_the_time() {
        assert_eq!([1, 4, 20].map(|workers| period(beside(1000, workers, 20), 2)), [10, 40, 200]);
        assert_eq!(period(beside(1000, 1, 50), 2), 4);
    }

    #[test]
    fn the_workers_of_a_shard_take_turns() {
        let (mut pace, start) = beside(1000, 1, 25);
        let turns = [(); 3].map(|()| (pace.book(start, 256_000, start + MS) - start).as_millis());
        assert_eq!(turns, [4, 8, 12]);
    }

    #[test]
    fn every_reader_outpaces_the_producers_however_many_there_are() {
        let (mut pace, start) = beside(16_000_000, 8, 1);
        let turns = [(); 3].map(|()| (pace.book(start, 256_000, start + MS) - start).as_millis());
        assert_eq!(turns, [4; 3]);
    }

    #[test]
    fn steps_must_move_twice_what_producers_write_meanwhile() {
        let is_too_slow = |ms: u32| beside(50_000_000, 1, 20).0.is_too_slow(ms * MS, 1000);
        assert_eq!([4, 6].map(is_too_slow), [false, true]);
    }

    #[test]
    fn neither_a_stall_nor_a_crowd_stops_the_work() {
        assert_eq!(period(beside(1000, 1, 20), 40), 50);
        assert_eq!(period(beside(1000, 64, 1), 2), PERIOD_MAX.as_millis());
    }

    #[test]
    fn one_record_counts_as_traffic_for_a_second_or_two() {
        let (mut pace, start) = beside(0, 0, 20);
        let mut live_at = |ms: u32| pace.tick(1, start + ms * MS).live_bytes_per_second;
        assert_eq!([50, 1000, 1950, 2000].map(&mut live_at), [1, 1, 1, 0]);
    }
}

//! Divides the disk's time between commits and the classes of background work.
//!
//! A sync waits for whatever the disk was given before it, so priorities alone cannot protect it.
//! Background work therefore runs in small steps, and rests after each. Three rules set the rests:
//!
//! 1. **Contention.** Work rests only while producers would notice it: some are writing, and their
//!    commits are smaller than a step can be.
//! 2. **Share.** All background work together gets `shard.background.percent` of the node's time.
//!    The classes that are at work divide that by weight, and a class's workers take turns.
//! 3. **Floor.** No worker rests so long that it moves less than [`LEAD_FACTOR`] times the
//!    producers' rate, or takes less than one step in [`PERIOD_MAX`].

use std::iter::Sum;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub(super) const STEP_BYTES_MIN: usize = 256 << 10;
const STEP_BYTES_MAX: usize = 1 << 20;
/// A step may be as large as what producers write in this time, since their commits are too.
const STEP_TIME: Duration = Duration::from_millis(10);
/// Background work must be able to gain on the producers.
const LEAD_FACTOR: f64 = 4.0;
const PERIOD_MAX: Duration = Duration::from_millis(250);
/// A step that took longer has met a stalled disk, which says nothing about its own cost.
const COST_MAX: Duration = Duration::from_millis(10);
/// The producers' rate is averaged over this time, and a class counts as active for as long.
const WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Reads of old records for consumers.
    Fetch,
    /// Reads for a follower that is out of sync, and whose partition can do without it.
    CatchUp,
    /// Compaction, and the erasure of deleted records.
    Cleanup,
    /// Work that others are blocked on, or that has fallen behind the producers. It never rests.
    Urgent,
}

/// For each class that rests. Cleanup gets the least, because no client or follower waits for it.
const WEIGHTS: [u32; 3] = [2, 2, 1];

/// The demand for the disk, of one shard or of the whole node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// The rate of records that producers may be waiting for.
    produced_bytes_per_second: u64,
    /// The sum of the weights of the active classes.
    active_weight: u64,
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |a, b| Self {
            produced_bytes_per_second: a.produced_bytes_per_second + b.produced_bytes_per_second,
            active_weight: a.active_weight + b.active_weight,
        })
    }
}

/// A shard's load as of its last tick. The shards use the same disks, so each reads all of these.
#[derive(Default)]
pub struct SharedLoad {
    produced_bytes_per_second: AtomicU64,
    active_weight: AtomicU64,
}

impl SharedLoad {
    pub fn set(&self, load: Load) {
        self.produced_bytes_per_second.store(load.produced_bytes_per_second, Ordering::Relaxed);
        self.active_weight.store(load.active_weight, Ordering::Relaxed);
    }

    pub fn get(&self) -> Load {
        Load {
            produced_bytes_per_second: self.produced_bytes_per_second.load(Ordering::Relaxed),
            active_weight: self.active_weight.load(Ordering::Relaxed),
        }
    }
}

pub(super) struct Shares {
    percent: u32,
    node: Load,
    /// The shard's count of produced bytes at two times, up to a [`WINDOW`] apart.
    samples: [(Instant, u64); 2],
    /// That count at the last measurement, and when it last rose.
    produced_bytes: u64,
    produced_at: Option<Instant>,
    /// The longest recent pause between writes. It fades while they go on.
    pause: Duration,
    /// For each class, the time until which its steps so far have used up its share.
    spent_until: [Option<Instant>; WEIGHTS.len()],
}

impl Shares {
    pub fn new(percent: u32, now: Instant) -> Self {
        Self {
            percent,
            node: Load::default(),
            samples: [(now, 0); 2],
            produced_bytes: 0,
            produced_at: None,
            pause: WINDOW,
            spent_until: [None; _],
        }
    }

    /// The load of this shard, which has taken `produced_bytes` since it started.
    pub fn measure(&mut self, produced_bytes: u64, now: Instant) -> Load {
        if self.samples[1].0 + WINDOW <= now {
            self.samples = [self.samples[1], (now, produced_bytes)];
        }
        let (since, before) = self.samples[0];
        let rate = (produced_bytes - before) as f64 / (now - since).max(WINDOW).as_secs_f64();
        let rate = if self.have_producers_stopped(produced_bytes, now) { 0.0 } else { rate };
        let classes = WEIGHTS.into_iter().zip(self.spent_until);
        let active = classes.filter(|(_, until)| until.is_some_and(|until| now < until + WINDOW));
        let active_weight = active.map(|(weight, _)| u64::from(weight)).sum();
        Load { produced_bytes_per_second: rate.ceil() as u64, active_weight }
    }

    /// Whether they have been silent for well over their usual pause. So the end of a steady load is
    /// seen at once, while rare writes still count as traffic.
    fn have_producers_stopped(&mut self, produced_bytes: u64, now: Instant) -> bool {
        let silence = self.produced_at.map_or(WINDOW, |at| now - at);
        if std::mem::replace(&mut self.produced_bytes, produced_bytes) == produced_bytes {
            return silence > self.pause * 2;
        }
        self.pause = silence.min(WINDOW).max(self.pause * 3 / 4);
        self.produced_at = Some(now);
        false
    }

    pub fn set_node_load(&mut self, load: Load) {
        self.node = load;
    }

    pub fn has_producers(&self) -> bool {
        self.node.produced_bytes_per_second > 0
    }

    fn produced_in(&self, time: Duration) -> f64 {
        self.node.produced_bytes_per_second as f64 * time.as_secs_f64()
    }

    /// The size of the next step, or `None` if the work may run at full speed.
    pub fn step_bytes(&self, class: Class) -> Option<usize> {
        let bytes = (self.produced_in(STEP_TIME) as usize).max(STEP_BYTES_MIN);
        let is_contended = self.has_producers() && bytes < STEP_BYTES_MAX && self.percent < 100;
        (is_contended && class != Class::Urgent).then_some(bytes)
    }

    /// Whether steps like this one would hardly gain on the producers, even without rests. A short
    /// step, as at the end of a segment, is judged as if it had been whole.
    pub fn is_falling_behind(&self, class: Class, took: Duration, bytes: usize) -> bool {
        self.step_bytes(class)
            .is_some_and(|step| 2.0 * self.produced_in(took) > bytes.max(step) as f64)
    }

    /// Charges a step that has just ended, and returns when its worker may take the next.
    pub fn charge(
        &mut self,
        class: Class,
        bytes: usize,
        started: Instant,
        now: Instant,
    ) -> Instant {
        if self.step_bytes(class).is_none() {
            return now;
        }
        let (weight, spent_until) =
            (WEIGHTS[class as usize], &mut self.spent_until[class as usize]);
        let all_weights = weight.max(self.node.active_weight as u32);
        let slot = (now - started).min(COST_MAX) * all_weights * 100 / (weight * self.percent);
        let slot_start = spent_until.map_or(started, |until| until.max(started));
        let floor_rate = self.node.produced_bytes_per_second as f64 * LEAD_FACTOR;
        let period_max = Duration::from_secs_f64(bytes as f64 / floor_rate).min(PERIOD_MAX);
        let next = (slot_start + slot).min(started + period_max);
        *spent_until = Some(next.max(slot_start));
        next
    }
}

#[cfg(test)]
mod tests {
    use super::Class::*;
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const STEP: usize = 256_000;

    /// On a node where `shards` serve old records to consumers.
    fn beside(produced_bytes_per_second: u64, shards: u64, percent: u32) -> (Shares, Instant) {
        let active_weight = shards * u64::from(WEIGHTS[Fetch as usize]);
        let (now, node) = (Instant::now(), Load { produced_bytes_per_second, active_weight });
        (Shares { node, ..Shares::new(percent, now) }, now)
    }

    /// The whole milliseconds from the start of one step to that of the next.
    fn period((mut shares, start): (Shares, Instant), took_ms: u32) -> u128 {
        let next = shares.charge(Fetch, STEP, start, start + took_ms * MS);
        (next - start + MS / 2).as_millis()
    }

    /// When each worker may go on, after all have taken a step of one millisecond at once.
    fn turns<const N: usize>(of: &mut (Shares, Instant), workers: [Class; N]) -> [u128; N] {
        let (shares, start) = (&mut of.0, of.1);
        workers.map(|class| (shares.charge(class, STEP, start, start + MS) - start).as_millis())
    }

    #[test]
    fn work_holds_back_only_for_producers_that_would_notice() {
        let step = |rate, percent| beside(rate, 1, percent).0.step_bytes(Fetch);
        assert_eq!(
            [0, 1, 50_000_000, 200_000_000].map(|rate| step(rate, 20)),
            [None, Some(STEP_BYTES_MIN), Some(500_000), None]
        );
        assert_eq!(step(1, 100), None);
        assert_eq!(period(beside(0, 1, 20), 2), 2);
    }

    #[test]
    fn the_shards_divide_one_share_of_the_time() {
        assert_eq!([1, 4, 20].map(|shards| period(beside(1000, shards, 20), 2)), [10, 40, 200]);
        assert_eq!(period(beside(1000, 1, 50), 2), 4);
    }

    #[test]
    fn the_workers_of_a_class_take_turns_and_delay_no_other_class() {
        let workers = [Fetch, Fetch, Fetch, CatchUp, Urgent];
        assert_eq!(turns(&mut beside(1000, 1, 25), workers), [4, 8, 12, 4, 1]);
    }

    #[test]
    fn active_classes_divide_the_share_by_weight_and_a_lone_one_gets_all() {
        for (classes, periods) in [(&[Cleanup][..], &[5][..]), (&[Fetch, Cleanup], &[7, 15])] {
            let mut node = beside(1000, 0, 20);
            classes.iter().for_each(|&class| _ = turns(&mut node, [class]));
            node.1 += WINDOW;
            let load = node.0.measure(1000, node.1);
            node.0.set_node_load(load);
            let found: Vec<_> = classes.iter().flat_map(|&it| turns(&mut node, [it])).collect();
            assert_eq!(found, periods);
        }
    }

    #[test]
    fn every_reader_outpaces_the_producers_however_many_there_are() {
        assert_eq!(turns(&mut beside(16_000_000, 8, 1), [Fetch; 3]), [4; 3]);
    }

    #[test]
    fn steps_must_move_twice_what_producers_write_meanwhile() {
        let (shares, _) = beside(50_000_000, 1, 20);
        assert_eq!(
            [4, 6].map(|ms| shares.is_falling_behind(CatchUp, ms * MS, 1000)),
            [false, true]
        );
    }

    #[test]
    fn neither_a_stall_nor_a_crowd_stops_the_work() {
        assert_eq!(period(beside(1000, 1, 20), 40), 50);
        assert_eq!(period(beside(1000, 64, 1), 2), PERIOD_MAX.as_millis());
    }

    #[test]
    fn the_end_of_a_steady_load_is_seen_at_once_but_not_a_pause_between_rare_writes() {
        for (period_ms, last_ms) in [(50, 100), (400, 800)] {
            let (mut shares, start) = beside(0, 0, 20);
            let mut is_traffic = |ms: u32| {
                let load = shares.measure((ms.min(4000) / period_ms + 1).into(), start + ms * MS);
                load.produced_bytes_per_second > 0
            };
            let first_quiet = (0..).step_by(50).find(|&ms| !is_traffic(ms));
            assert_eq!(first_quiet, Some(4000 + last_ms + 50));
        }
    }

    #[test]
    fn one_record_counts_as_traffic_for_a_second_or_two() {
        let (mut shares, start) = beside(0, 0, 20);
        let rate_at = |ms: u32| shares.measure(1, start + ms * MS).produced_bytes_per_second;
        assert_eq!([50, 1000, 1950, 2000].map(rate_at), [1, 1, 1, 0]);
    }
}

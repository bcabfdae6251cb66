//! Measures the disk, to tell from what size a write is worth a sync of its own.
//!
//! While the disk keeps up, a second copy of the records costs nobody any time, and a sync does.
//! Once records wait for it for many times its fastest sync, its time goes to bytes. Then a sync is
//! worth about the bytes that it can write in the time of one.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The rates are those of this many ticks, which evens out a disk that is throttled in bursts.
const WINDOW_TICKS: usize = 10;
/// A backlog is long if it takes this many times the fastest sync to write.
const LONG_BACKLOG_SYNCS: u64 = 10;
/// A single window may have met a stall, so the first verdict waits for this many under load.
const FIRST_VERDICT_WINDOWS: u32 = 15;
/// Many syncs keep a disk from showing its bandwidth. So after this many ticks it is given a window
/// without them, and a quarter of its peak is forgotten.
const MEASURING_PERIOD_TICKS: u32 = 400;

struct Sample {
    at: Instant,
    /// What the shard, and all users of a disk together, had written by then.
    own_bytes: u64,
    disk_bytes: Option<u64>,
    /// The records that were waiting to be stored.
    backlog_bytes: u64,
}

#[derive(Default)]
struct History {
    samples: VecDeque<Sample>,
    peak_bytes_per_second: u64,
    ticks: u32,
    loaded_windows: u32,
    /// The device has told what it writes. It is asked only while the shard is busy.
    has_device_count: bool,
}

pub struct DiskSpeed {
    /// The exact time, unlike that of the log's clock.
    now: Box<dyn Fn() -> Instant>,
    /// Where a device does not tell what it writes, all are taken to write as much as this one.
    shard_count: u64,
    fastest_sync: Cell<Option<Duration>>,
    written_bytes: Cell<u64>,
    history: RefCell<History>,
}

impl DiskSpeed {
    pub fn new(now: Box<dyn Fn() -> Instant>, shard_count: u64) -> Self {
        let (fastest_sync, written_bytes, history) = Default::default();
        Self { now, shard_count, fastest_sync, written_bytes, history }
    }

    pub fn now(&self) -> Instant {
        (self.now)()
    }

    /// A synced write that began at `start` has just completed.
    pub fn note_sync(&self, start: Instant) {
        let took = self.now() - start;
        self.fastest_sync.update(|fastest| Some(fastest.map_or(took, |it| it.min(took))));
    }

    pub fn note_written(&self, bytes: usize) {
        self.written_bytes.update(|written| written + bytes as u64);
    }

    /// Takes the `disk_bytes` that a disk has written so far. If the disk is the limit, returns
    /// what it can write in the time of its fastest sync.
    pub fn tick(&self, disk_bytes: Option<u64>, backlog_bytes: u64) -> Option<u64> {
        let History {
            samples,
            peak_bytes_per_second: peak,
            ticks,
            loaded_windows,
            has_device_count,
        } = &mut *self.history.borrow_mut();
        *has_device_count |= disk_bytes.is_some();
        *ticks = (*ticks + 1) % MEASURING_PERIOD_TICKS;
        if *ticks == 0 {
            samples.clear();
            *peak -= *peak / 4;
        }
        let (at, own_bytes) = (self.now(), self.written_bytes.get());
        samples.push_back(Sample { at, own_bytes, disk_bytes, backlog_bytes });
        if samples.len() <= WINDOW_TICKS {
            return None;
        }
        let first = samples.pop_front()?;
        let rate = |bytes: u64| (bytes as f64 / (at - first.at).as_secs_f64()) as u64;
        let own = own_bytes - first.own_bytes;
        let told = disk_bytes.zip(first.disk_bytes).map(|(last, first)| last.saturating_sub(first));
        let estimated = if *has_device_count { own } else { own * self.shard_count };
        *peak = rate(told.unwrap_or(estimated)).max(*peak);

        let sync = self.fastest_sync.get()?;
        let in_one_sync = |rate: u64| (rate as f64 * sync.as_secs_f64()).round() as u64;
        let long = in_one_sync(rate(own)).saturating_mul(LONG_BACKLOG_SYNCS);
        let short_backlogs = samples.iter().filter(|it| it.backlog_bytes <= long).count();
        let is_loaded = short_backlogs <= 1;
        *loaded_windows = loaded_windows.saturating_add(is_loaded.into());
        (is_loaded && *loaded_windows >= FIRST_VERDICT_WINDOWS).then(|| in_one_sync(*peak))
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::log::TICK;

    const LONG: &[u64] = &[1 << 20];

    /// A disk whose fastest sync takes a millisecond.
    struct Rig {
        time: Rc<Cell<Instant>>,
        speed: DiskSpeed,
    }

    impl Rig {
        fn new() -> Self {
            let time = Rc::new(Cell::new(Instant::now()));
            let now = time.clone();
            let speed = DiskSpeed::new(Box::new(move || now.get()), 1);
            for ms in [5, 1, 9] {
                speed.note_sync(time.get() - Duration::from_millis(ms));
            }
            Self { time, speed }
        }

        /// Writes `rate` bytes in each millisecond, with the `backlogs` in turn.
        fn run(&self, ticks: usize, rate: usize, backlogs: &[u64]) -> Vec<Option<u64>> {
            let tick = |&backlog: &u64| {
                self.time.set(self.time.get() + TICK);
                self.speed.note_written(rate * TICK.as_millis() as usize);
                self.speed.tick(None, backlog)
            };
            backlogs.iter().cycle().take(ticks).map(tick).collect()
        }
    }

    #[test]
    fn a_disk_that_keeps_up_or_stalls_now_and_then_is_not_the_limit() {
        for backlogs in [&[3000][..], &[0, 0, 0, 1 << 30]] {
            assert_eq!(Rig::new().run(50, 1000, backlogs), [None; 50]);
        }
    }

    #[test]
    fn a_sync_is_worth_what_the_disk_has_shown_that_it_can_write() {
        let rig = Rig::new();
        let verdicts = [1000, 4000, 1000].map(|rate| rig.run(30, rate, LONG)[29]);
        assert_eq!(verdicts, [Some(1000), Some(4000), Some(4000)]);
    }

    #[test]
    fn a_slow_start_is_not_taken_for_the_disks_bandwidth() {
        let rig = Rig::new();
        let verdicts = [rig.run(12, 1000, LONG), rig.run(20, 4000, LONG)].concat();
        assert_eq!(verdicts.into_iter().flatten().min(), Some(4000));
    }

    #[test]
    fn what_others_write_to_the_same_disk_counts_towards_its_bandwidth() {
        let rig = Rig::new();
        let tick = |count: u64| {
            rig.time.set(rig.time.get() + TICK);
            rig.speed.tick(Some(count * 3000 * TICK.as_millis() as u64), 1)
        };
        assert_eq!((0..30).map(tick).fold(None, |_, last| last), Some(3000));
    }

    #[test]
    fn idle_ticks_without_the_devices_count_do_not_inflate_its_bandwidth() {
        let mut rig = Rig::new();
        rig.speed.shard_count = 16;
        rig.run(20, 0, &[0]);
        let bytes = 1000 * TICK.as_millis() as u64;
        let tick = |count: u64| {
            rig.time.set(rig.time.get() + TICK);
            rig.speed.note_written(bytes as usize);
            rig.speed.tick(Some(count * bytes), LONG[0])
        };
        assert_eq!((0..40).map(tick).fold(None, |_, last| last), Some(1000));
    }

    #[test]
    fn a_disk_that_has_slowed_down_is_measured_again() {
        let rig = Rig::new();
        rig.run(30, 4000, LONG);
        let verdicts = rig.run(2000, 1000, LONG);
        assert_eq!(verdicts.iter().filter(|it| it.is_none()).count(), 5 * WINDOW_TICKS);
        assert_eq!(verdicts.last(), Some(&Some(1000)));
    }
}

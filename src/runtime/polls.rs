//! Times each poll of a task. Nothing else runs on a shard meanwhile, so a long poll delays all of
//! the shard's requests.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;

/// No poll should take longer.
const LONG_POLL: Duration = Duration::from_millis(1);
/// The longest poll is that of the current window or the one before it.
const WINDOW: Duration = Duration::from_secs(30);

/// What a task is for. A task has the kind of the one that spawned it, unless it is given another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Storage,
    Connection,
    Mail,
    Replication,
    Coordinator,
    Cleanup,
    Tick,
    Monitoring,
}

const KINDS: usize = TaskKind::NAMES.len();

impl TaskKind {
    /// In the order of the variants.
    pub const NAMES: [&str; 8] = [
        "storage",
        "connection",
        "mail",
        "replication",
        "coordinator",
        "cleanup",
        "tick",
        "monitoring",
    ];

    /// Gives this kind to the tasks that `spawn` starts.
    pub fn scope<T>(self, spawn: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self);
        let result = spawn();
        CURRENT.set(outer);
        result
    }
}

/// One shard's polls, by [`TaskKind`].
#[derive(Clone, Copy, Debug, Default)]
pub struct PollTimes {
    /// In the last 30 to 60 seconds.
    pub longest: [Duration; KINDS],
    /// How many have taken over a millisecond, since the start.
    pub long_polls: [u64; KINDS],
}

struct Recorder {
    times: PollTimes,
    longest_in_window: [Duration; KINDS],
    window_end: Option<Instant>,
}

thread_local! {
    /// A shard's first task does the storage's work.
    static CURRENT: Cell<TaskKind> = const { Cell::new(TaskKind::Storage) };
    static RECORDER: RefCell<Recorder> = const { RefCell::new(Recorder::new()) };
}

impl Recorder {
    const fn new() -> Self {
        let times = PollTimes { longest: [Duration::ZERO; _], long_polls: [0; _] };
        Self { times, longest_in_window: [Duration::ZERO; _], window_end: None }
    }

    #[inline]
    fn record(&mut self, kind: TaskKind, started: Instant, ended: Instant) {
        if self.window_end <= Some(ended) {
            self.times.longest = std::mem::take(&mut self.longest_in_window);
            self.window_end = Some(ended + WINDOW);
        }
        let (kind, took) = (kind as usize, ended - started);
        if took > self.longest_in_window[kind] {
            self.longest_in_window[kind] = took;
            self.times.longest[kind] = self.times.longest[kind].max(took);
        }
        self.times.long_polls[kind] += u64::from(took > LONG_POLL);
    }
}

/// Wraps a whole task.
pub(super) fn timed(mut task: LocalBoxFuture<'static, ()>) -> impl Future<Output = ()> + Unpin {
    let kind = CURRENT.get();
    poll_fn(move |cx| {
        CURRENT.set(kind);
        let started = Instant::now();
        let outcome = task.as_mut().poll(cx);
        RECORDER.with_borrow_mut(|recorder| recorder.record(kind, started, Instant::now()));
        outcome
    })
}

pub(super) fn times() -> PollTimes {
    RECORDER.with_borrow(|recorder| recorder.times)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_poll_shows_for_two_windows_and_is_counted_for_good() {
        let (mut recorder, start, tick) = (Recorder::new(), Instant::now(), TaskKind::Tick);
        let mut poll = |windows: u32, micros| {
            let ended = start + windows * WINDOW;
            recorder.record(tick, ended - Duration::from_micros(micros), ended);
            let PollTimes { longest, long_polls } = recorder.times;
            (longest[tick as usize].as_micros(), long_polls[tick as usize])
        };
        assert_eq!([poll(1, 10), poll(1, 5000), poll(1, 1000)], [(10, 0), (5000, 1), (5000, 1)]);
        assert_eq!([poll(2, 20), poll(3, 10), poll(4, 5)], [(5000, 1), (20, 1), (10, 1)]);
    }
}

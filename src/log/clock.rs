//! The time as of the last tick. The log never reads a clock, so tests can control its time.

use std::cell::{Cell, RefCell};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::signal::Signal;

/// How often the log must be told the time. Each tick also syncs any entries that are unsynced.
pub const TICK: Duration = Duration::from_millis(50);

pub struct Clock {
    now: Cell<Instant>,
    now_ms: Cell<i64>,
    ticked: RefCell<Signal>,
}

impl Clock {
    pub fn new(now: Instant, now_ms: i64) -> Self {
        Self { now: now.into(), now_ms: now_ms.into(), ticked: RefCell::default() }
    }

    pub fn now(&self) -> Instant {
        self.now.get()
    }

    /// Wall-clock time.
    pub fn now_ms(&self) -> i64 {
        self.now_ms.get()
    }

    pub fn tick(&self, now: Instant, now_ms: i64) {
        self.now.set(self.now().max(now));
        self.now_ms.set(now_ms);
        self.ticked.borrow_mut().raise();
    }

    pub fn wake_at_tick(&self, waker: &Waker) {
        self.ticked.borrow_mut().register(waker);
    }

    pub async fn next_tick(&self) {
        let last = self.now();
        std::future::poll_fn(|cx| {
            self.wake_at_tick(cx.waker());
            if self.now() > last { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

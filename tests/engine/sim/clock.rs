//! Time that passes only when a test says so.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::threads::Thread;

pub struct Clock {
    origin: Instant,
    now: Cell<Instant>,
    /// The next one last.
    alarms: RefCell<Vec<(Instant, Waker)>>,
}

impl Default for Clock {
    fn default() -> Self {
        let origin = Instant::now();
        Self { origin, now: origin.into(), alarms: RefCell::default() }
    }
}

impl Clock {
    const ORIGIN_MS: i64 = 1_800_000_000_000;

    pub fn now(&self) -> Instant {
        self.now.get()
    }

    pub fn elapsed(&self) -> Duration {
        self.now() - self.origin
    }

    pub fn now_ms(&self) -> i64 {
        Self::ORIGIN_MS + self.elapsed().as_millis() as i64
    }

    pub fn advance(&self, by: Duration) {
        self.advance_to(self.now() + by);
    }

    pub fn advance_to(&self, at: Instant) {
        self.now.set(at.max(self.now()));
        let mut alarms = self.alarms.borrow_mut();
        while let Some((_, waker)) = alarms.pop_if(|(due, _)| *due <= self.now()) {
            waker.wake();
        }
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.borrow().last().map(|(at, _)| *at)
    }

    pub fn wake_at(&self, at: Instant, waker: &Waker) {
        if at <= self.now() {
            return Thread::Kernel.run(|| waker.wake_by_ref());
        }
        let mut alarms = self.alarms.borrow_mut();
        let later = alarms.iter().rposition(|(due, _)| *due > at).map_or(0, |index| index + 1);
        alarms.insert(later, (at, waker.clone()));
    }

    pub async fn sleep(&self, time: Duration) {
        let (mut alarm, at) = (Alarm::default(), self.now() + time);
        poll_fn(|cx| alarm.poll(cx, self, at)).await;
    }

    pub async fn within<T>(&self, time: Duration, work: impl Future<Output = T>) -> Option<T> {
        let give_up = async {
            self.sleep(time).await;
            None
        };
        futures_lite::future::or(async { Some(work.await) }, give_up).await
    }
}

/// Wakes one task by a deadline that may move.
#[derive(Default)]
pub struct Alarm(Option<Instant>);

impl Alarm {
    pub fn poll(&mut self, cx: &Context<'_>, clock: &Clock, deadline: Instant) -> Poll<()> {
        if deadline <= clock.now() {
            return Poll::Ready(());
        }
        if self.0.is_none_or(|set| set <= clock.now() || set > deadline) {
            clock.wake_at(deadline, cx.waker());
            self.0 = Some(deadline);
        }
        Poll::Pending
    }
}

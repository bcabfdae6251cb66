//! The timers of one thread. Its runtime calls [`wake_due`] when the earliest is due.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

#[derive(Default)]
struct Timers {
    waiting: BTreeMap<(Instant, u64), Waker>,
    issued: u64,
    /// A task to wake when a timer is set for before its alarm, if it has one.
    driver: Option<(Option<Instant>, Waker)>,
}

thread_local! {
    static TIMERS: RefCell<Timers> = RefCell::default();
}

pub struct Timer {
    deadline: Instant,
    /// Tells it from others with the same deadline. It is set once the timer has waited.
    serial: Option<u64>,
}

/// Works on any thread that runs a shard or recovery.
pub fn sleep_until(deadline: Instant) -> Timer {
    Timer { deadline, serial: None }
}

impl crate::runtime::Timer for Timer {
    fn deadline(&self) -> Instant {
        self.deadline
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline <= Instant::now() {
            return Poll::Ready(());
        }
        TIMERS.with_borrow_mut(|timers| {
            timers.issued += 1;
            let key = (self.deadline, *self.serial.get_or_insert(timers.issued));
            let waker = timers.waiting.entry(key).or_insert_with(|| cx.waker().clone());
            waker.clone_from(cx.waker());
            let driver = timers.driver.take_if(|(alarm, _)| alarm.is_none_or(|at| key.0 < at));
            driver.into_iter().for_each(|(_, driver)| driver.wake());
        });
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(serial) = self.serial {
            TIMERS.with_borrow_mut(|timers| timers.waiting.remove(&(self.deadline, serial)));
        }
    }
}

pub fn next_deadline() -> Option<Instant> {
    TIMERS.with_borrow(|timers| timers.waiting.keys().next().map(|&(deadline, _)| deadline))
}

pub fn wake_due(now: Instant) {
    while next_deadline().is_some_and(|deadline| deadline <= now) {
        let due = TIMERS.with_borrow_mut(|timers| timers.waiting.pop_first());
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

pub fn wake_on_earlier_timer(alarm: Option<Instant>, driver: &Waker) {
    TIMERS.with_borrow_mut(|timers| timers.driver = Some((alarm, driver.clone())));
}

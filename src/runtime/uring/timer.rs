//! A shard's timers. The [poller](super::poller) rings them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

#[derive(Default)]
struct Timers {
    waiting: BTreeMap<(Instant, u64), Waker>,
    issued: u64,
}

thread_local! {
    static TIMERS: RefCell<Timers> = RefCell::default();
}

/// One that is due when polled completes at once, and so lets no other task run.
pub struct Timer {
    deadline: Instant,
    /// Tells it from others with that deadline, once it has waited.
    serial: Option<u64>,
}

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

pub(super) fn next_deadline() -> Option<Instant> {
    TIMERS.with_borrow(|timers| timers.waiting.keys().next().map(|&(deadline, _)| deadline))
}

pub(super) fn wake_due(now: Instant) {
    while next_deadline().is_some_and(|deadline| deadline <= now) {
        let due = TIMERS.with_borrow_mut(|timers| timers.waiting.pop_first());
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

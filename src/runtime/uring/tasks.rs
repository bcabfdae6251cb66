//! Tells the [poller](super::poller) what glommio does not: whether any task can still run. Every
//! task must pass through here.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;
use glommio::{Task, TaskQueueHandle};

/// A turn ends once it has lasted this long, even if its tasks would go on waking one another.
pub(super) const TURN_TIME_MAX: Duration = Duration::from_millis(10);

thread_local! {
    static HAS_RUN: Cell<bool> = const { Cell::new(false) };
    static FOR_NEXT_TURN: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
}

/// A task that is cancelled is not polled, but may wake others as it goes.
struct RunsWhenDropped;

impl Drop for RunsWhenDropped {
    fn drop(&mut self) {
        HAS_RUN.set(true);
    }
}

/// Wraps a whole task, so that the poller knows whenever it has run.
pub(super) fn tracked<T>(task: impl Future<Output = T> + Unpin) -> impl Future<Output = T> {
    #[cfg(debug_assertions)]
    let task = {
        let shard = std::thread::current().id();
        crate::runtime::with_checked_wakes(task, move || std::thread::current().id() == shard)
    };
    let (mut task, guard) = (task, RunsWhenDropped);
    poll_fn(move |cx| {
        let _ = &guard;
        HAS_RUN.set(true);
        Pin::new(&mut task).poll(cx)
    })
}

/// Queues a task. glommio's own `spawn_local` runs it at once,
/// inside whatever the caller has borrowed.
pub fn spawn<T: 'static>(task: impl Future<Output = T> + Unpin + 'static) -> Task<T> {
    glommio::spawn_local_into(tracked(task), TaskQueueHandle::default()).expect("the queue exists")
}

/// Wakes the task after the sockets, the disk and the mail have had a turn.
pub fn wake_next_turn(cx: &Context<'_>) {
    FOR_NEXT_TURN.with_borrow_mut(|wakers| wakers.push(cx.waker().clone()));
}

/// The poller's side. Lets the other tasks run, and returns whether none is left that can.
pub(super) async fn run_all() -> bool {
    let deadline = Instant::now() + TURN_TIME_MAX;
    loop {
        // Tasks run in the order in which they woke, so this comes back after all that have.
        yield_now().await;
        if !HAS_RUN.take() {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
    }
}

pub(super) fn is_next_turn_wanted() -> bool {
    FOR_NEXT_TURN.with_borrow(|wakers| !wakers.is_empty())
}

pub(super) fn begin_turn() {
    FOR_NEXT_TURN.with_borrow_mut(|wakers| wakers.drain(..).for_each(Waker::wake));
}

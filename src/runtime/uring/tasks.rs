//! Tells the [poller](super::poller) what glommio does not: whether any task can still run, and
//! whether any waits for glommio itself. Every task and every such wait must pass through here.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;
use glommio::{Task, TaskQueueHandle};

/// A turn ends once it has lasted this long, even if its tasks would go on waking one another. Most
/// must end by themselves, since only then can glommio have a look at its rings.
pub(super) const TURN_TIME_MAX: Duration = Duration::from_millis(10);

struct Tasks {
    has_run: Cell<bool>,
    /// The poller, while it waits in glommio.
    parked: Cell<Option<Waker>>,
    /// How many tasks wait for glommio.
    pending_io: Cell<usize>,
    /// glommio may have queued something that nobody waits for, such as closing a file.
    needs_glommio_poll: Cell<bool>,
    for_next_turn: RefCell<Vec<Waker>>,
}

thread_local! {
    static TASKS: Tasks = const {
        Tasks {
            has_run: Cell::new(false),
            parked: Cell::new(None),
            pending_io: Cell::new(0),
            needs_glommio_poll: Cell::new(false),
            for_next_turn: RefCell::new(Vec::new()),
        }
    };
}

fn note_run() {
    TASKS.with(|tasks| {
        tasks.has_run.set(true);
        tasks.parked.take().into_iter().for_each(Waker::wake);
    });
}

/// A task that is cancelled is not polled, but may wake others as it goes.
struct RunsWhenDropped;

impl Drop for RunsWhenDropped {
    fn drop(&mut self) {
        note_run();
    }
}

/// Wraps a whole task, so that the poller knows whenever it has run.
pub(super) fn tracked<T>(mut task: impl Future<Output = T> + Unpin) -> impl Future<Output = T> {
    let guard = RunsWhenDropped;
    poll_fn(move |cx| {
        let _ = &guard;
        note_run();
        Pin::new(&mut task).poll(cx)
    })
}

/// Queues a task. glommio's own `spawn_local` runs it at once,
/// inside whatever the caller has borrowed.
pub fn spawn<T: 'static>(task: impl Future<Output = T> + Unpin + 'static) -> Task<T> {
    glommio::spawn_local_into(tracked(task), TaskQueueHandle::default()).expect("the queue exists")
}

struct PendingIo;

impl Drop for PendingIo {
    fn drop(&mut self) {
        TASKS.with(|tasks| tasks.pending_io.set(tasks.pending_io.get() - 1));
        request_glommio_poll();
    }
}

/// Wraps work that waits for glommio's rings, timers or helper threads.
pub(super) async fn in_glommio<T>(work: impl Future<Output = T>) -> T {
    TASKS.with(|tasks| tasks.pending_io.set(tasks.pending_io.get() + 1));
    let _pending_io = PendingIo;
    work.await
}

pub(super) async fn on_helper_thread<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> T {
    in_glommio(async { glommio::executor().spawn_blocking(call).await }).await
}

pub(super) fn request_glommio_poll() {
    TASKS.with(|tasks| tasks.needs_glommio_poll.set(true));
}

/// Wakes the task after the sockets, the disk and the mail have had a turn.
pub fn wake_next_turn(cx: &Context<'_>) {
    TASKS.with(|tasks| tasks.for_next_turn.borrow_mut().push(cx.waker().clone()));
}

/// The poller's side. Lets the other tasks run, and returns whether none is left that can.
pub(super) async fn run_all() -> bool {
    let deadline = Instant::now() + TURN_TIME_MAX;
    loop {
        // Tasks run in the order in which they woke, so this comes back after all that have.
        yield_now().await;
        if !TASKS.with(|tasks| tasks.has_run.take()) {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
    }
}

/// Whether glommio has to poll its own rings. If so, the caller must let it.
pub(super) fn take_need_of_glommio() -> bool {
    TASKS.with(|tasks| tasks.needs_glommio_poll.take() || tasks.pending_io.get() > 0)
}

pub(super) fn wake_when_any_runs(cx: &Context<'_>) {
    TASKS.with(|tasks| tasks.parked.set(Some(cx.waker().clone())));
}

pub(super) fn is_next_turn_wanted() -> bool {
    TASKS.with(|tasks| !tasks.for_next_turn.borrow().is_empty())
}

pub(super) fn begin_turn() {
    TASKS.with(|tasks| {
        tasks.parked.take();
        tasks.for_next_turn.borrow_mut().drain(..).for_each(Waker::wake);
    });
}

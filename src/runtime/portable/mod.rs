//! The runtime for hosts that refuse io_uring: tokio waits in epoll, and threads do the disk's work.

mod file;
mod stream;

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::unix::AsyncFd;
use tokio::runtime::LocalOptions;
use tokio::task::coop::unconstrained;

pub(super) use self::file::DiskThreads;
pub(super) use self::stream::{Listener, Stream};
use super::linux::{blocking_pool, timer};

/// Each call in flight takes a thread, and a commit should not queue behind flushes and reads.
/// Threads start only when all others are busy, so most shards have a few.
const DISK_THREADS_MAX: usize = 128;
/// A shard that always has a task to run looks at its sockets after this many of them.
const TASKS_PER_TURN: u32 = 16;

/// Runs `main` on this thread, pinned to `core` if there is one.
pub(super) fn run<T>(
    core: Option<usize>,
    spare_threads: usize,
    main: impl AsyncFnOnce(DiskThreads) -> T,
) -> io::Result<T> {
    let executor = blocking_pool::builder("disk", DISK_THREADS_MAX + spare_threads)?
        .enable_io()
        .event_interval(TASKS_PER_TURN)
        .build_local(LocalOptions::default())?;
    if core.is_some_and(|id| !core_affinity::set_for_current(core_affinity::CoreId { id })) {
        return Err(io::Error::last_os_error());
    }
    executor.block_on(unconstrained(async {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let alarm = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        spawn(Box::pin(drive_timers(register(alarm)?)));
        Ok(main(DiskThreads::default()).await)
    }))
}

fn register<T: AsRawFd + Into<OwnedFd>>(owner: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: `owner` owns its descriptor, and this module never asks for it mutably, so the
    // descriptor stays open and the same for as long as it is registered.
    Ok(unsafe { AsyncFd::register(owner) }?)
}

/// Tasks limit their own turns, so tokio's budget would only cut their batches short.
pub(super) fn spawn(task: impl Future<Output = ()> + 'static) {
    tokio::task::spawn_local(unconstrained(task));
}

/// tokio wakes a task that has yielded only after it has polled epoll again.
pub(super) fn wake_next_turn(cx: &Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(cx.waker()));
}

/// Rings the timers from a timerfd. tokio's own count in milliseconds, and background work pauses
/// for a tenth of one.
async fn drive_timers(alarm: AsyncFd<OwnedFd>) {
    let mut rings_at = None;
    poll_fn(|cx| -> Poll<()> {
        loop {
            let now = Instant::now();
            timer::wake_due(now);
            rings_at.take_if(|at| *at <= now);
            if let Some(next) = timer::next_deadline()
                && rings_at.is_none_or(|at| next < at)
            {
                set_alarm(alarm.get_ref(), next - now);
                rings_at = Some(next);
            }
            timer::wake_on_earlier_timer(rings_at, cx.waker());
            ready!(alarm.poll_read_ready(cx)).expect("tokio outlives its tasks").clear_ready();
        }
    })
    .await;
}

/// `delay` must not be zero, which would switch the alarm off.
fn set_alarm(alarm: &OwnedFd, delay: Duration) {
    let it_value = delay.try_into().expect("an Instant is a timespec too");
    let once = Itimerspec { it_value, it_interval: Timespec::default() };
    timerfd_settime(alarm, TimerfdTimerFlags::empty(), &once).expect("the time is valid");
}

//! The fast runtime: glommio runs the tasks, and a ring of the shard's own does all the waiting.

mod file;
mod helper_threads;
mod poller;
mod probe;
mod ring;
mod stream;
mod tasks;
#[cfg(test)]
mod tests;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use glommio::{GlommioError, LocalExecutorBuilder, Placement, PoolPlacement};

use self::helper_threads::HelperThreads;
use self::poller::Poller;
pub use self::probe::{IoUringRefusal, probe_io_uring};
pub(super) use self::ring::Ring;
use self::ring::Watch;
pub(super) use self::stream::{Listener, Stream};
pub(super) use self::tasks::{spawn, wake_next_turn};
use super::linux::blocking_pool;
use super::linux::doorbell::Doorbell;

/// The least that glommio takes. It is locked in memory, so more would need a higher `ulimit -l`.
const REGISTERED_BYTES: usize = 64 << 10;
/// Validation and cleanup may each take one for a large batch, which leaves one for directory
/// operations and name lookups.
const HELPER_THREADS_MAX: usize = 3;
/// glommio's timer must never ring. If it rings before the first task has run, as when the thread
/// has lost its core for that long, glommio 0.9 goes to sleep though tasks can run, and stays asleep.
const PREEMPT_TIMER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Runs `main` on this thread, pinned to `core`. It polls for `spin` before each sleep.
pub(super) fn run(
    (core, spare_threads): (usize, usize),
    doorbell: Arc<Doorbell>,
    spin: Duration,
    main: impl AsyncFnOnce(Rc<Ring>),
) -> io::Result<()> {
    let pool = blocking_pool::builder("helper", HELPER_THREADS_MAX + spare_threads)?.build()?;
    // The first thread starts now, while a refusal can do no harm.
    pool.spawn_blocking(|| ());
    let builder = LocalExecutorBuilder::new(Placement::Fixed(core))
        .io_memory(REGISTERED_BYTES)
        .preempt_timer(PREEMPT_TIMER)
        .blocking_thread_pool_placement(PoolPlacement::Unbound(1));
    builder.make().map_err(os_error)?.run(tasks::tracked(Box::pin(async {
        let ring = Rc::new(Ring::new(HelperThreads::new(pool.handle().clone())?)?);
        if spare_threads > 0 {
            ring.keep_disks_apart(spare_threads as u32);
        }
        // Dropping it ends it, and glommio then returns because no task can run.
        let _poller = Poller::start(ring.clone(), doorbell, spin)?;
        let watch = Watch::for_reading(&ring);
        let answering = ring.clone();
        let _answering =
            spawn(Box::pin(async move { answering.helpers.keep_answering(watch).await }));
        main(ring).await;
        Ok(())
    })))
}

/// glommio's own conversion drops the OS error code.
fn os_error(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

//! The fast runtime: glommio runs the tasks, and one more ring waits for sockets, timers and writes.

mod file;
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

use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};

pub use self::probe::{IoUringRefusal, probe_io_uring};
pub(super) use self::ring::Ring;
pub(super) use self::stream::{Listener, Stream};
pub(super) use self::tasks::{spawn, wake_next_turn};
use super::linux::doorbell::Doorbell;

/// The least that glommio takes. It is locked in memory, so more would need a higher `ulimit -l`.
const REGISTERED_BYTES: usize = 64 << 10;
/// Validation and cleanup may each take one for a large batch, which leaves one for directory
/// operations and name lookups.
const HELPER_THREADS: usize = 3;

/// Runs `main` on this thread, pinned to `core`. It polls for `spin` before each sleep.
pub(super) fn run(
    core: usize,
    doorbell: Arc<Doorbell>,
    spin: Duration,
    main: impl AsyncFnOnce(Rc<Ring>),
) -> io::Result<()> {
    let builder = LocalExecutorBuilder::new(Placement::Fixed(core))
        .io_memory(REGISTERED_BYTES)
        .blocking_thread_pool_placement(PoolPlacement::Unbound(HELPER_THREADS));
    builder.make().map_err(file::os_error)?.run(tasks::tracked(Box::pin(async {
        main(poller::start(doorbell, spin)?).await;
        // Only glommio can end the run, so the poller must not sleep in its own ring.
        tasks::request_glommio_poll();
        Ok(())
    })))
}

//! The runtime on glommio and io_uring.

mod deferred_unlink;
mod disk;
mod doorbell;
mod poller;
mod resubmit;
mod ring;
mod stream;
mod tasks;
mod timer;
mod write_layout;

use std::io;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use futures_lite::FutureExt as _;
use futures_util::FutureExt as _;
use futures_util::future::LocalBoxFuture;
use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};
use uuid::Uuid;

use self::disk::UringDisk;
use self::doorbell::Doorbell;
use self::ring::Ring;
use self::stream::{Listener, Stream};
pub use self::tasks::in_glommio;
use super::{Runtime, RuntimeExt};
use crate::log::Disk;

/// The least that glommio takes. It is locked in memory, so more would need a higher `ulimit -l`.
const REGISTERED_BYTES: usize = 64 << 10;
/// For directory operations and name lookups; two, so that neither holds up the other.
const HELPER_THREADS: usize = 2;
/// Recovery syncs and removes files in every partition, and on a busy disk each of those waits.
const RECOVERY_HELPER_THREADS: usize = 64;

/// Lets a test put faults between the logs and the real disk.
pub type WrapDisk = fn(Rc<dyn Disk>) -> Rc<dyn Disk>;

/// The runtime of a real node.
#[derive(Clone)]
pub struct Native {
    ring: Rc<Ring>,
    disk: Rc<dyn Disk>,
}

pub struct ShardThread {
    pub index: usize,
    pub core: usize,
    /// How long it polls before it sleeps.
    pub spin: Duration,
    pub doorbell: Arc<Doorbell>,
    pub wrap_disk: WrapDisk,
}

pub fn wall_clock_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

/// Read each time, since `prlimit` can change it.
fn descriptors_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn executor(placement: Placement, name: &str, helpers: usize) -> LocalExecutorBuilder {
    LocalExecutorBuilder::new(placement)
        .name(name)
        .io_memory(REGISTERED_BYTES)
        .blocking_thread_pool_placement(PoolPlacement::Unbound(helpers))
}

/// Runs `work` on a disk that waits for the last writes of a killed process.
pub fn recover<T: Send + 'static>(
    work: impl AsyncFnOnce(Rc<dyn Disk>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (has_failed, failure) = std::sync::mpsc::channel();
    let work = move || async move {
        match work(Rc::new(UringDisk::Recovering)).await {
            Ok(recovered) => recovered,
            Err(error) => {
                let _ = has_failed.send(error);
                // Helpers may still be at work, and panic if their executor has gone.
                std::future::pending().await
            }
        }
    };
    let failed = |error| anyhow!("cannot start io_uring: {error}");
    let builder = executor(Placement::Unbound, "recovery", RECOVERY_HELPER_THREADS);
    let thread = builder.spawn(work).map_err(failed)?;
    match failure.recv() {
        Ok(error) => Err(error),
        Err(_) => thread.join().map_err(failed),
    }
}

impl ShardThread {
    /// Runs `main` on a new thread, which lasts until the process ends.
    pub fn spawn(self, main: impl AsyncFnOnce(Native) + Send + 'static) -> Result<()> {
        let Self { index, core, spin, doorbell, wrap_disk } = self;
        let (has_started, started) = std::sync::mpsc::channel();
        let work = move || async move {
            match poller::start(doorbell, spin) {
                Err(error) => drop(has_started.send(Err(error))),
                Ok(ring) => {
                    let _ = has_started.send(Ok(()));
                    let disk = wrap_disk(Rc::new(UringDisk::Serving(ring.clone())));
                    tasks::tracked(Box::pin(main(Native { ring, disk }))).await;
                }
            }
            // Other threads may still post mail, and wait for the answer.
            std::future::pending::<()>().await;
        };
        let failed = |error| anyhow!("cannot start shard {index} on core {core}: {error}");
        let builder = executor(Placement::Fixed(core), &format!("shard-{index}"), HELPER_THREADS);
        let thread = builder.spawn(work).map_err(failed)?;
        match started.recv() {
            Ok(started) => started.map_err(|error| anyhow!("cannot start io_uring: {error}")),
            Err(_) => thread.join().map_err(failed),
        }
    }
}

impl Native {
    pub fn listen(&self, socket: TcpListener) -> io::Result<Listener> {
        Listener::new(&self.ring, socket)
    }
}

impl Runtime for Native {
    type Timer = timer::Timer;
    type Socket = TcpStream;
    type Stream = Stream;
    type Listener = Listener;
    type Doorbell = Doorbell;

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_clock_ms(&self) -> i64 {
        wall_clock_ms()
    }

    fn sleep_until(&self, deadline: Instant) -> Self::Timer {
        timer::sleep_until(deadline)
    }

    fn random_uuid(&self) -> Uuid {
        Uuid::new_v4()
    }

    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        tasks::spawn(task).detach();
    }

    fn wake_next_turn(&self, cx: &Context<'_>) {
        tasks::wake_next_turn(cx);
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        tasks::on_helper_thread(work).await
    }

    fn attach(&self, socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        Ok(Stream::new(&self.ring, socket))
    }

    async fn connect(&self, host: &str, port: u16, timeout: Duration) -> io::Result<Stream> {
        let name = (host.to_owned(), port);
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in self.run_blocking(move || name.to_socket_addrs()).await? {
            let give_up = self.sleep(timeout).map(|()| Err(io::ErrorKind::TimedOut.into()));
            match Stream::connect(&self.ring, address).or(give_up).await {
                Ok(stream) => return stream.socket.set_nodelay(true).map(|()| stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn disk(&self) -> Rc<dyn Disk> {
        self.disk.clone()
    }

    fn is_disk_idle(&self) -> bool {
        self.ring.is_disk_idle()
    }

    fn submit_disk(&self) {
        self.ring.submit();
    }

    #[inline]
    fn reap_disk(&self) -> bool {
        self.ring.reap_disk()
    }

    fn cpu_time(&self) -> Duration {
        clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
    }

    fn descriptors_max(&self) -> u64 {
        descriptors_max()
    }

    fn volume_bytes(&self, path: &Path) -> io::Result<(u64, u64)> {
        let volume = rustix::fs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
        Ok((bytes(volume.f_blocks), bytes(volume.f_bavail)))
    }
}

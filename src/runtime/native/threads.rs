//! Starts the shards' threads, on io_uring if the host allows it.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use anyhow::{Context, Result, bail};
use futures_util::future::LocalBoxFuture;

use super::{Driver, Native};
use crate::config::{IoBackend, NodeConfig};
use crate::log::Disk;
use crate::runtime::linux::disk::LinuxDisk;
use crate::runtime::linux::doorbell::Doorbell;
use crate::runtime::predecessor::retry_while;
use crate::runtime::{polls, portable, uring};

/// What a shard may have waiting for one disk. If that hangs, the others need threads of their own.
const CALLS_PER_DISK_MAX: usize = 96;

/// Lets a test put faults between the logs and the real disk.
pub type WrapDisk = fn(Rc<dyn Disk>) -> Rc<dyn Disk>;

type Main = Box<dyn FnOnce(Driver) -> LocalBoxFuture<'static, ()> + Send>;

/// A pinned thread whose runtime has started, and which waits for its shard.
pub struct ShardThread(mpsc::Sender<Main>);

impl ShardThread {
    /// One for each doorbell, all on the backend that is returned. It logs which that is.
    ///
    /// A probe cannot tell whether the locked memory will do for every shard's rings, so `auto`
    /// falls back also when one of them fails to start.
    pub fn start_all(
        config: &NodeConfig,
        doorbells: &[Arc<Doorbell>],
    ) -> Result<(IoBackend, Vec<Self>)> {
        let start_on = |backend| -> io::Result<_> {
            let start = |(index, doorbell)| Self::start(backend, config, index, doorbell);
            Ok((backend, doorbells.iter().enumerate().map(start).collect::<io::Result<_>>()?))
        };
        if config.io_backend == Some(IoBackend::Portable) {
            tracing::info!("using the portable runtime, as io.backend says; io_uring is faster");
        } else {
            let start = || retry_while(io::ErrorKind::OutOfMemory, || start_on(IoBackend::IoUring));
            match uring::probe_io_uring().and_then(|()| Ok(start()?)) {
                Ok(started) => {
                    tracing::info!("using io_uring");
                    return Ok(started);
                }
                Err(refusal) if config.io_backend.is_some() => {
                    bail!("io.backend is io_uring, but {refusal}; or set io.backend=auto")
                }
                Err(refusal) => {
                    tracing::warn!("using the slower portable runtime, because {refusal}");
                }
            }
        }
        start_on(IoBackend::Portable).context("cannot start the shards' threads on shard.cores")
    }

    fn start(
        backend: IoBackend,
        config: &NodeConfig,
        index: usize,
        doorbell: &Arc<Doorbell>,
    ) -> io::Result<Self> {
        let (core, spin, doorbell) =
            (config.shard_cores[index], config.shard_spin, doorbell.clone());
        let spare_threads = config.other_log_dirs.len() * CALLS_PER_DISK_MAX;
        let ((has_started, started), (sender, mains)) = (mpsc::channel(), mpsc::channel::<Main>());
        thread::Builder::new().name(format!("shard-{index}")).spawn(move || {
            let serve = async |driver| {
                let _ = has_started.send(Ok(()));
                if let Ok(main) = mains.recv() {
                    polls::timed(main(driver)).await;
                }
            };
            let outcome = match backend {
                IoBackend::IoUring => {
                    uring::run((core, spare_threads), doorbell, spin, async |ring| {
                        serve(Driver::Uring(ring)).await
                    })
                }
                IoBackend::Portable => {
                    doorbell.use_thread_safe_waker();
                    portable::run(Some(core), spare_threads, async |disk| {
                        serve(Driver::Portable(disk)).await
                    })
                }
            };
            let _ = has_started.send(outcome);
        })?;
        started.recv().map_err(io::Error::other)?.map(|()| Self(sender))
    }

    /// The thread ends when `main` does.
    pub fn run(self, wrap_disk: WrapDisk, main: impl AsyncFnOnce(Native) + Send + 'static) {
        let main: Main = Box::new(move |driver| {
            let disk: Rc<dyn Disk> = match driver.clone() {
                Driver::Uring(io) => Rc::new(LinuxDisk { io, is_recovering: false }),
                Driver::Portable(io) => Rc::new(LinuxDisk { io, is_recovering: false }),
            };
            Box::pin(async move { main(Native { driver, disk: wrap_disk(disk) }).await })
        });
        self.0.send(main).expect("the thread waits for this");
    }
}

/// Runs `work` on this thread, with a disk that waits for the last writes of a killed process.
///
/// It is always the portable runtime. Recovery syncs and removes files in every partition, and
/// that has more threads for it than io_uring would start.
pub fn recover<T>(work: impl AsyncFnOnce(Rc<dyn Disk>) -> Result<T>) -> Result<T> {
    let main = async |io| work(Rc::new(LinuxDisk { io, is_recovering: true })).await;
    portable::run(None, 0, main).context("cannot start recovery")?
}

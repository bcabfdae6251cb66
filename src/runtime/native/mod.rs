//! The runtime of a real node, which is io_uring or the portable one.
//!
//! The choice is an enum inside one type, not two implementations of [`Runtime`], so that the
//! shard and the request handlers are compiled once. Each call costs one predictable branch.

mod stream;
#[cfg(test)]
mod tests;
mod threads;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::rc::Rc;
use std::task::Context;
use std::time::{Duration, Instant, SystemTime};

use futures_lite::FutureExt as _;
use futures_util::FutureExt as _;
use futures_util::future::LocalBoxFuture;
use rustix::time::{ClockId, clock_gettime};
use uuid::Uuid;

use self::stream::{NativeListener, NativeStream};
pub use self::threads::{ShardThread, WrapDisk, recover};
use super::linux::disk::FileIo;
use super::linux::doorbell::Doorbell;
use super::linux::{descriptors_max, socket, timer};
use super::{PollTimes, Runtime, RuntimeExt, polls, portable, uring};
use crate::log::Disk;

#[derive(Clone)]
enum Driver {
    Uring(Rc<uring::Ring>),
    Portable(portable::DiskThreads),
}

#[derive(Clone)]
pub struct Native {
    driver: Driver,
    disk: Rc<dyn Disk>,
}

pub fn wall_clock_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

impl Native {
    pub fn listen(&self, socket: TcpListener) -> io::Result<NativeListener> {
        socket.set_nonblocking(true)?;
        Ok(match &self.driver {
            Driver::Uring(ring) => NativeListener::Uring(uring::Listener::new(ring, socket)),
            Driver::Portable(_) => NativeListener::Portable(portable::Listener::new(socket)?),
        })
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<NativeStream> {
        self.attach(socket::start_connecting(address)?)?.finish_connecting().await
    }
}

impl Runtime for Native {
    type Timer = timer::Timer;
    type Socket = TcpStream;
    type Stream = NativeStream;
    type Listener = NativeListener;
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
        let task = polls::timed(task);
        match &self.driver {
            Driver::Uring(_) => drop(uring::spawn(task).detach()),
            Driver::Portable(_) => portable::spawn(task),
        }
    }

    fn wake_next_turn(&self, cx: &Context<'_>) {
        match &self.driver {
            Driver::Uring(_) => uring::wake_next_turn(cx),
            Driver::Portable(_) => portable::wake_next_turn(cx),
        }
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        match &self.driver {
            Driver::Uring(ring) => ring.on_helper_thread(work).await,
            Driver::Portable(threads) => threads.on_helper_thread(work).await,
        }
    }

    fn attach(&self, socket: TcpStream) -> io::Result<NativeStream> {
        socket.set_nodelay(true)?;
        // A splice takes no flag for that.
        socket.set_nonblocking(true)?;
        Ok(match &self.driver {
            Driver::Uring(ring) => NativeStream::Uring(uring::Stream::new(ring, socket)),
            Driver::Portable(_) => NativeStream::Portable(portable::Stream::new(socket)?),
        })
    }

    async fn connect(&self, host: &str, port: u16, timeout: Duration) -> io::Result<NativeStream> {
        let name = (host.to_owned(), port);
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in self.run_blocking(move || name.to_socket_addrs()).await? {
            let give_up = self.sleep(timeout).map(|()| Err(io::ErrorKind::TimedOut.into()));
            match self.connect_to(address).or(give_up).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn disk(&self) -> Rc<dyn Disk> {
        self.disk.clone()
    }

    fn is_disk_idle(&self) -> bool {
        match &self.driver {
            Driver::Uring(ring) => ring.is_disk_idle(),
            Driver::Portable(threads) => threads.is_idle(),
        }
    }

    fn submit_disk(&self) {
        // The portable runtime starts every write at once.
        if let Driver::Uring(ring) = &self.driver {
            ring.submit();
        }
    }

    #[inline]
    fn reap_disk(&self) -> bool {
        match &self.driver {
            Driver::Uring(ring) => ring.reap_disk(),
            Driver::Portable(threads) => threads.reap(),
        }
    }

    fn cpu_time(&self) -> Duration {
        clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
    }

    fn process_cpu_time(&self) -> Duration {
        clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
    }

    fn poll_times(&self) -> PollTimes {
        polls::times()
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

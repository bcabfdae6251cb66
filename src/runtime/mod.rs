//! Everything that a shard gets from the outside: time, tasks, sockets, files and wake-ups.
//!
//! Code above this module reads no clock, descriptor or random number of its own, so a simulator
//! can run many shards on one thread in virtual time. A node runs on [`Native`].

mod ext;
mod linux;
mod native;
mod polls;
mod portable;
pub mod predecessor;
mod uring;
mod wake_check;

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use uuid::Uuid;

pub use self::ext::{RuntimeExt, Task};
pub use self::linux::timer::sleep_until as native_sleep_until;
pub use self::native::{Native, ShardThread, WrapDisk, recover, wall_clock_ms};
pub use self::polls::{PollTimes, TaskKind};
pub use self::uring::{IoUringRefusal, probe_io_uring};
pub use self::wake_check::with_checked_wakes;
use crate::log::Disk;

/// A cheap handle to one shard's executor. It stays on its thread, as do the wakers of its tasks.
///
/// A *turn* runs the tasks that are ready, and then looks at the sockets, disk, timers and doorbell.
pub trait Runtime: Clone + 'static {
    type Timer: Timer;
    type Socket: Socket;
    type Stream: Stream<Socket = Self::Socket>;
    type Listener: Listener<Socket = Self::Socket>;
    type Doorbell: Doorbell;

    fn now(&self) -> Instant;
    /// Since 1970. Unlike [`Self::now`], it may jump in either direction.
    fn wall_clock_ms(&self) -> i64;
    fn sleep_until(&self, deadline: Instant) -> Self::Timer;
    fn random_uuid(&self) -> Uuid;

    /// Queues a task. It never runs inside the caller, which may have state borrowed.
    fn spawn(&self, task: LocalBoxFuture<'static, ()>);
    /// Wakes the task in the next turn.
    fn wake_next_turn(&self, cx: &Context<'_>);
    /// Runs a long computation on another thread.
    fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T>;

    /// Makes a socket usable on this shard.
    fn attach(&self, socket: Self::Socket) -> io::Result<Self::Stream>;
    /// Tries each address of `host` for up to `timeout`.
    fn connect(
        &self,
        host: &str,
        port: u16,
        timeout: Duration,
    ) -> impl Future<Output = io::Result<Self::Stream>>;

    fn disk(&self) -> Rc<dyn Disk>;
    /// Whether no write or sync is in flight.
    fn is_disk_idle(&self) -> bool;
    /// Starts the writes that would otherwise wait for the end of the turn.
    fn submit_disk(&self);
    /// Delivers finished writes and syncs without waiting for the next turn, and returns whether
    /// there were any. It is called between any two requests, so it must be cheap.
    fn reap_disk(&self) -> bool;

    /// The CPU time that this shard has used.
    fn cpu_time(&self) -> Duration;
    /// That of the whole process, with the threads that the kernel runs for it.
    fn process_cpu_time(&self) -> Duration;
    /// For how long its tasks have held it at a stretch.
    fn poll_times(&self) -> PollTimes;
    /// How many files and sockets the whole process may have open.
    fn descriptors_max(&self) -> u64;
    /// The total and the usable bytes of the file system that holds `path`.
    fn volume_bytes(&self, path: &Path) -> io::Result<(u64, u64)>;
}

/// Completes at its deadline. One that is already due completes at once, without yielding.
pub trait Timer: Future<Output = ()> + Unpin + 'static {
    fn deadline(&self) -> Instant;
}

/// A connection that belongs to no shard, and so can move between threads. Dropping it closes it.
pub trait Socket: Send + Sized + 'static {
    /// TLS and SASL handshakes run on a thread of their own, which needs the kernel's socket. A
    /// runtime that has none returns `Unsupported` from both of these.
    fn into_tcp(self) -> io::Result<TcpStream>;
    fn from_tcp(socket: TcpStream) -> io::Result<Self>;
}

/// A connection on a shard, used by one task. Dropping it closes it.
pub trait Stream: 'static {
    type Socket;

    /// Returns 0 at the end of the stream.
    fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>>;
    fn poll_write(&mut self, cx: &mut Context<'_>, from: &[IoSlice<'_>])
    -> Poll<io::Result<usize>>;
    /// How many bytes have arrived and have not been read.
    fn unread_bytes(&self) -> usize;
    /// About how many bytes a write would take at once.
    fn send_room(&self) -> usize;
    fn peer(&self) -> Option<SocketAddr>;
    /// Ends both directions. What has already arrived can still be read.
    fn shut_down(&self);
    fn detach(self) -> Self::Socket;
}

pub trait Listener: 'static {
    type Socket;

    fn poll_accept(&mut self, cx: &mut Context<'_>)
    -> Poll<io::Result<(Self::Socket, SocketAddr)>>;
}

/// The only way for another thread to wake a shard. It exists before its shard starts.
pub trait Doorbell: Default + Send + Sync + 'static {
    /// Wakes the task that calls [`Self::answer`], even if that is the caller.
    fn ring(&self);
    /// Always called by the same task, before it takes its mail. Any later ring wakes it again.
    fn answer(&self, cx: &Context<'_>);
}

//! The [`Runtime`] on which the real shard runs in virtual time.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use corelane::ids::NodeId;
use corelane::log::Disk;
use corelane::runtime::{self, PollTimes, Runtime, with_checked_wakes};
use futures_util::future::LocalBoxFuture;
use futures_util::task::AtomicWaker;
use uuid::Uuid;

use super::socket::{Listener, Socket, Stream};
use super::threads::Thread;
use super::{Clock, Executor, MemoryDisk, ROOT, Tcp};

/// The one port on which a machine may listen.
pub const PORT: u16 = 9092;
const BLOCKING_MICROS_MAX: u64 = 2000;
/// Between two readings of the CPU time, which a shard takes four times a second.
const CPU_MILLIS_MAX: u64 = 300;

/// What the shards of one node share.
#[derive(Clone)]
pub struct Hardware {
    pub node: NodeId,
    pub disk: MemoryDisk,
    /// It runs the tasks of all shards, in a random order.
    pub executor: Rc<Executor>,
    pub tcp: Rc<Tcp>,
}

/// One shard's runtime. A host name is a node's id.
#[derive(Clone)]
pub struct Simulated(Rc<Core>);

struct Core {
    hardware: Hardware,
    random: RefCell<fastrand::Rng>,
    has_run: Cell<bool>,
    cpu_time: Cell<Duration>,
}

impl Simulated {
    pub fn new(hardware: Hardware, seed: u64) -> Self {
        let random = RefCell::new(fastrand::Rng::with_seed(seed));
        Self(Rc::new(Core {
            hardware,
            random,
            has_run: Cell::new(false),
            cpu_time: Cell::default(),
        }))
    }

    /// Whether any of its tasks has run since the last call.
    pub fn take_has_run(&self) -> bool {
        self.0.has_run.take()
    }

    fn clock(&self) -> &Rc<Clock> {
        &self.0.hardware.tcp.network.clock
    }
}

impl Runtime for Simulated {
    type Timer = Timer;
    type Socket = Socket;
    type Stream = Stream;
    type Listener = Listener;
    type Doorbell = Doorbell;

    fn now(&self) -> Instant {
        self.clock().now()
    }

    fn wall_clock_ms(&self) -> i64 {
        self.clock().now_ms()
    }

    fn sleep_until(&self, deadline: Instant) -> Timer {
        Timer { clock: self.clock().clone(), deadline, waker: None }
    }

    fn random_uuid(&self) -> Uuid {
        let bytes = self.0.random.borrow_mut().u128(..).to_be_bytes();
        uuid::Builder::from_random_bytes(bytes).into_uuid()
    }

    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        let (core, thread) = (self.0.clone(), Thread::Shard(Rc::as_ptr(&self.0).addr()));
        let mut task = with_checked_wakes(task, move || thread.may_be_woken());
        self.0.hardware.executor.spawn(poll_fn(move |cx| {
            core.has_run.set(true);
            thread.run(|| Pin::new(&mut task).poll(cx))
        }));
    }

    fn wake_next_turn(&self, cx: &Context<'_>) {
        self.0.hardware.executor.wake_next_turn(cx.waker());
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let micros = self.0.random.borrow_mut().u64(1..BLOCKING_MICROS_MAX);
        self.clock().sleep(Duration::from_micros(micros)).await;
        Thread::Helper.run(work)
    }

    fn attach(&self, socket: Socket) -> io::Result<Stream> {
        Ok(socket.attach())
    }

    async fn connect(&self, host: &str, port: u16, timeout: Duration) -> io::Result<Stream> {
        if port != PORT {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let Hardware { node, tcp, .. } = &self.0.hardware;
        tcp.connect(*node, NodeId(host.parse().map_err(io::Error::other)?), timeout).await
    }

    fn disk(&self) -> Rc<dyn Disk> {
        Rc::new(self.0.hardware.disk.clone())
    }

    fn is_disk_idle(&self) -> bool {
        !self.0.hardware.disk.is_busy()
    }

    fn submit_disk(&self) {}

    /// Completions are delivered between steps. Claiming some now and then makes the logs' work
    /// run inside other tasks, as it does on a busy shard.
    fn reap_disk(&self) -> bool {
        self.0.random.borrow_mut().u8(..8) == 0
    }

    /// A step takes no virtual time, so this makes up a load that is now high and now low.
    fn cpu_time(&self) -> Duration {
        let more = Duration::from_millis(self.0.random.borrow_mut().u64(..CPU_MILLIS_MAX));
        self.0.cpu_time.update(|time| time + more);
        self.0.cpu_time.get()
    }

    fn process_cpu_time(&self) -> Duration {
        self.0.cpu_time.get()
    }

    fn poll_times(&self) -> PollTimes {
        PollTimes::default()
    }

    fn descriptors_max(&self) -> u64 {
        1 << 16
    }

    fn volume_bytes(&self, _: &Path) -> io::Result<(u64, u64)> {
        let disk = &self.0.hardware.disk;
        Ok((disk.room().saturating_add(disk.files(ROOT).values().sum()), disk.room()))
    }
}

pub struct Timer {
    clock: Rc<Clock>,
    deadline: Instant,
    /// The task that the clock has been told to wake.
    waker: Option<Waker>,
}

impl Future for Timer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline <= self.clock.now() {
            return Poll::Ready(());
        }
        if !self.waker.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
            self.clock.wake_at(self.deadline, cx.waker());
            self.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl runtime::Timer for Timer {
    fn deadline(&self) -> Instant {
        self.deadline
    }
}

#[derive(Default)]
pub struct Doorbell(AtomicWaker);

impl runtime::Doorbell for Doorbell {
    fn ring(&self) {
        Thread::Kernel.run(|| self.0.wake());
    }

    fn answer(&self, cx: &Context<'_>) {
        self.0.register(cx.waker());
    }
}

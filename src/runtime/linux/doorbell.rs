//! Wakes a shard for its mail, with a system call only if it sleeps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};

use rustix::event::{EventfdFlags, eventfd};

/// On io_uring, whoever rings sets `is_rung` and then reads `is_asleep`, and the shard does the
/// reverse, so one of them sees the other.
#[derive(Default)]
pub struct Doorbell {
    /// Set from the first message until the shard takes its mail, so that a batch costs one wake-up.
    is_rung: AtomicBool,
    is_asleep: AtomicBool,
    eventfd: OnceLock<OwnedFd>,
    /// The task that reads the mail.
    reader: OnceLock<Waker>,
    /// Any thread may wake `reader`. That holds on tokio, but the io_uring poller would not notice.
    is_waker_thread_safe: AtomicBool,
}

pub fn add_to(eventfd: BorrowedFd<'_>) {
    rustix::io::write(eventfd, &1u64.to_ne_bytes()).expect("an eventfd takes far more");
}

impl crate::runtime::Doorbell for Doorbell {
    fn ring(&self) {
        if self.is_rung.swap(true, SeqCst) {
            return;
        }
        if self.is_waker_thread_safe.load(SeqCst) {
            self.reader.get().into_iter().for_each(Waker::wake_by_ref);
        } else if self.is_asleep.load(SeqCst) {
            add_to(self.descriptor());
        }
    }

    fn answer(&self, cx: &Context<'_>) {
        self.reader.get_or_init(|| cx.waker().clone());
        self.is_rung.swap(false, SeqCst);
    }
}

impl Doorbell {
    /// For the portable runtime, before any task runs.
    pub fn use_thread_safe_waker(&self) {
        self.is_waker_thread_safe.store(true, SeqCst);
    }

    /// For io_uring, before the shard first sleeps.
    pub fn install(&self) -> io::Result<()> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        self.eventfd.get_or_init(|| made);
        Ok(())
    }

    /// It becomes readable when the bell is rung for a shard that sleeps.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.eventfd.get().expect("it is installed before the shard sleeps").as_fd()
    }

    pub fn set_asleep(&self, is_asleep: bool) {
        self.is_asleep.store(is_asleep, SeqCst);
    }

    pub fn is_rung(&self) -> bool {
        self.is_rung.load(SeqCst)
    }

    pub fn wake_reader_if_rung(&self) {
        self.reader.get().filter(|_| self.is_rung()).into_iter().for_each(Waker::wake_by_ref);
    }
}

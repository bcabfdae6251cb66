//! The task in which a shard waits for its sockets, writes, timers and mail.
//!
//! Each time that glommio sleeps and wakes, it sets and cancels timers in nine calls to its rings,
//! and interrupts the other shards with a memory barrier. This sleeps in one call to the shard's own
//! [`Ring`]. It leaves the sleeping to glommio only while [a task waits for that](tasks::in_glommio).

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::{Stream, StreamExt, stream};
use glommio::TaskQueueHandle;
use glommio::io::BufferedFile;
use rustix::event::EventfdFlags;

use super::ring::{Ring, Watch};
use super::tasks;
use crate::runtime::linux::doorbell::{Doorbell, add_to};
use crate::runtime::linux::timer;

struct Poller {
    ring: Rc<Ring>,
    doorbell: Arc<Doorbell>,
    doorbell_watch: Watch,
    /// The eventfd that the ring reports to, as something that glommio can wait for.
    eventfd: Rc<BufferedFile>,
    spin: Duration,
}

/// Starts this thread's poller, which lasts as long as the executor, and returns its ring. It polls
/// for `spin` before it sleeps.
pub(super) fn start(doorbell: Arc<Doorbell>, spin: Duration) -> io::Result<Rc<Ring>> {
    let (ring, eventfd) =
        (Rc::new(Ring::new()?), rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?);
    ring.report_to(eventfd.as_fd())?;
    doorbell.install()?;
    // SAFETY: the descriptor is open, and its ownership passes to the file.
    let eventfd = Rc::new(unsafe { BufferedFile::from_raw_fd(eventfd.into_raw_fd()) });
    let doorbell_watch = Watch::for_reading(&ring);
    let poller = Poller { ring: ring.clone(), doorbell, doorbell_watch, eventfd, spin };
    let task = glommio::spawn_local_into(poller.run(), TaskQueueHandle::default());
    task.expect("the queue exists").detach();
    Ok(ring)
}

impl Poller {
    async fn run(mut self) {
        let mut completions =
            std::pin::pin!(stream::unfold(self.eventfd.clone(), |eventfd| async {
                eventfd.read_at(0, size_of::<u64>()).await.expect("an eventfd can be read");
                Some(((), eventfd))
            }));
        loop {
            if !tasks::run_all().await {
                self.ring.enter(0);
            } else if tasks::take_need_of_glommio() {
                self.wait_in_glommio(&mut completions).await;
            } else {
                self.wait();
            }
            self.doorbell.set_asleep(false);
            self.ring.wake_ready();
            self.doorbell.wake_reader_if_rung();
            timer::wake_due(Instant::now());
            tasks::begin_turn();
        }
    }

    fn has_work(&self) -> bool {
        self.ring.has_completions() || self.doorbell.is_rung() || tasks::is_next_turn_wanted()
    }

    /// After this, mail and timers also cause a completion in the ring.
    fn prepare_to_sleep(&mut self) {
        let descriptor = self.doorbell.descriptor();
        if self.doorbell_watch.poll(&Context::from_waker(Waker::noop())).is_ready() {
            let _ = rustix::io::read(descriptor, &mut [0; size_of::<u64>()]);
            self.doorbell_watch.arm(descriptor);
        }
        self.set_alarm();
        self.doorbell.set_asleep(true);
    }

    fn set_alarm(&self) {
        timer::next_deadline().into_iter().for_each(|deadline| self.ring.set_alarm(deadline));
    }

    fn wait(&mut self) {
        if self.has_work() {
            return self.ring.enter(0);
        }
        if !self.spin.is_zero() && self.finds_work_by(Instant::now() + self.spin) {
            return;
        }
        self.prepare_to_sleep();
        self.ring.enter(usize::from(!self.has_work()));
    }

    fn finds_work_by(&self, deadline: Instant) -> bool {
        self.set_alarm();
        while !self.has_work() && Instant::now() < deadline {
            self.ring.enter(0);
        }
        self.has_work()
    }

    /// Returns after glommio has looked at its rings, once either side has something.
    async fn wait_in_glommio(&mut self, completions: &mut (impl Stream<Item = ()> + Unpin)) {
        self.prepare_to_sleep();
        self.ring.submit();
        let mut has_waited = false;
        poll_fn(|cx| {
            if std::mem::replace(&mut has_waited, true) {
                return Poll::Ready(());
            }
            while completions.poll_next(cx).is_ready() {}
            if self.has_work() {
                // SAFETY: the file keeps its descriptor open.
                add_to(unsafe { BorrowedFd::borrow_raw(self.eventfd.as_raw_fd()) });
            }
            tasks::wake_when_any_runs(cx);
            Poll::Pending
        })
        .await;
    }
}

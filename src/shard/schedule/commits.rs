//! Runs the storage's commits and flushes ahead of the connections that wait to be read.
//!
//! Tasks run in the order in which they woke. Behind many full sockets a commit would wait for
//! milliseconds with the disk idle, and then the core would idle while the disk caught up. So the
//! storage's future is also polled from inside other tasks, between two of their messages.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};

use crate::runtime::Runtime;
use crate::shard::stats::Meters;

/// This many bytes of new records are worth a commit of their own. Fewer wait for the turn's end.
const COMMIT_BYTES: u64 = 192 << 10;

type Work = MaybeDone<LocalBoxFuture<'static, io::Result<()>>>;

pub struct CommitLoop<R> {
    runtime: R,
    meters: Rc<Meters>,
    /// The storage's future, and the waker of the task that awaits it.
    work: RefCell<Option<(Work, Waker)>>,
    /// The count of incoming bytes when the work was last polled.
    seen_bytes: Cell<u64>,
}

impl<R: Runtime> CommitLoop<R> {
    pub fn new(runtime: R, meters: Rc<Meters>) -> Self {
        Self { runtime, meters, work: RefCell::new(None), seen_bytes: Cell::new(0) }
    }

    /// Awaits `work`, and lets [`Self::poll_if_due`] advance it meanwhile.
    pub async fn run(&self, work: LocalBoxFuture<'static, io::Result<()>>) -> io::Result<()> {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.work.replace(Some((maybe_done(work), waker)));
        poll_fn(|_| if self.poll_work() { Poll::Ready(()) } else { Poll::Pending }).await;
        let (mut work, _) = self.work.take().expect("it was put there above");
        Pin::new(&mut work).take_output().expect("it is done")
    }

    /// Advances the work if the disk has finished something, or enough records have come in. The
    /// caller must have nothing of the shard borrowed.
    pub fn poll_if_due(&self) {
        let unseen_bytes = self.meters.incoming_bytes() - self.seen_bytes.get();
        if self.runtime.reap_disk() || unseen_bytes >= COMMIT_BYTES {
            self.poll_from_other_task();
        }
    }

    /// Starts a commit at once if the disk is idle, however few records there are. This is for a
    /// caller that knows that no more will come in this turn.
    pub fn start_if_disk_is_idle(&self) {
        if self.runtime.is_disk_idle() {
            self.poll_from_other_task();
            self.runtime.submit_disk();
        }
    }

    fn poll_from_other_task(&self) {
        if self.poll_work() {
            self.work.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
        }
    }

    /// Returns whether the work is done.
    fn poll_work(&self) -> bool {
        self.seen_bytes.set(self.meters.incoming_bytes());
        self.work.borrow_mut().as_mut().is_some_and(|(work, waker)| {
            Pin::new(work).poll(&mut Context::from_waker(waker)).is_ready()
        })
    }
}

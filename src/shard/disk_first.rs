//! Lets the logs' work go ahead of the connections that are still to be read.
//!
//! Tasks take turns in the order in which they woke. Behind many full sockets, a commit would wait
//! for milliseconds with the disk idle, and then the core would idle while the disk caught up.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};

use super::state::Shard;
use crate::runtime::Runtime;

/// So many new records are worth a commit of their own. Fewer wait for the rest of the turn.
const COMMIT_BYTES: u64 = 192 << 10;

type Work = MaybeDone<LocalBoxFuture<'static, io::Result<()>>>;

#[derive(Default)]
pub(super) struct DiskFirst {
    /// With the waker of the task that awaits it.
    work: RefCell<Option<(Work, Waker)>>,
    /// The bytes of records that had come in when the work last ran.
    seen_bytes: Cell<u64>,
}

impl<R: Runtime> Shard<R> {
    pub(super) fn incoming_bytes(&self) -> u64 {
        self.meters.produced_bytes.get() + self.meters.replicated_in_bytes.get()
    }

    /// Runs the logs' `work` in this task, and in any that calls [`Self::attend_to_disk`].
    pub(super) async fn run_first(
        &self,
        work: LocalBoxFuture<'static, io::Result<()>>,
    ) -> io::Result<()> {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.disk_first.work.replace(Some((maybe_done(work), waker)));
        poll_fn(|_| if self.advance_disk_work() { Poll::Ready(()) } else { Poll::Pending }).await;
        let (mut work, _) = self.disk_first.work.take().expect("it was put there above");
        Pin::new(&mut work).take_output().expect("it is done")
    }

    /// For a task that is between two messages, and has nothing of the shard borrowed.
    pub(super) fn attend_to_disk(&self) {
        let unseen_bytes = self.incoming_bytes() - self.disk_first.seen_bytes.get();
        if self.runtime.reap_disk() || unseen_bytes >= COMMIT_BYTES {
            self.advance_out_of_turn();
        }
    }

    /// As [`Self::attend_to_disk`], but an idle disk gets even a few records, and at once.
    pub(super) fn start_idle_disk(&self) {
        if self.runtime.is_disk_idle() {
            self.advance_out_of_turn();
            self.runtime.submit_disk();
        }
    }

    fn advance_out_of_turn(&self) {
        if self.advance_disk_work() {
            self.disk_first.work.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
        }
    }

    /// Returns whether the work is done.
    fn advance_disk_work(&self) -> bool {
        self.disk_first.seen_bytes.set(self.incoming_bytes());
        let mut work = self.disk_first.work.borrow_mut();
        work.as_mut().is_some_and(|(work, waker)| {
            Pin::new(work).poll(&mut Context::from_waker(waker)).is_ready()
        })
    }
}

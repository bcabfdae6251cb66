//! The threads that do a shard's blocking work. Results come back through an eventfd, because the
//! poller would not notice a waker from another thread.

use std::any::Any;
use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use futures_channel::oneshot;
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;
use tokio::runtime::Handle;

use super::ring::Watch;
use crate::runtime::linux::doorbell::add_to;

/// What a call returned, or its panic.
type Value = std::thread::Result<Box<dyn Any + Send>>;

struct Finished {
    /// Each has its key in `HelperThreads::callers`, which bounds them.
    values: SegQueue<(usize, Value)>,
    eventfd: OwnedFd,
}

pub struct HelperThreads {
    pool: Handle,
    finished: Arc<Finished>,
    callers: RefCell<Slab<oneshot::Sender<Value>>>,
}

impl HelperThreads {
    pub(super) fn new(pool: Handle) -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let finished = Arc::new(Finished { values: SegQueue::new(), eventfd });
        Ok(Self { pool, finished, callers: RefCell::default() })
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let ((reply, value), finished) = (oneshot::channel(), self.finished.clone());
        let key = self.callers.borrow_mut().insert(reply);
        self.pool.spawn_blocking(move || {
            let value = catch_unwind(AssertUnwindSafe(|| Box::new(call()) as _));
            finished.values.push((key, value));
            add_to(finished.eventfd.as_fd());
        });
        let value = value.await.expect("the threads outlive their callers");
        *value
            .unwrap_or_else(|panic| resume_unwind(panic))
            .downcast()
            .expect("it is the value of this call")
    }

    /// Hands the results to their callers, for as long as the shard runs.
    pub(super) async fn keep_answering(&self, mut watch: Watch) {
        let Finished { values, eventfd } = &*self.finished;
        loop {
            watch.arm(eventfd.as_fd());
            poll_fn(|cx| watch.poll(cx)).await;
            let _ = rustix::io::read(eventfd, &mut [0; size_of::<u64>()]);
            while let Some((key, value)) = values.pop() {
                let _ = self.callers.borrow_mut().remove(key).send(value);
            }
        }
    }
}

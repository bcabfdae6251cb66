//! Catches a task that is woken from outside its shard, as by a channel whose ends are on two
//! shards. On io_uring such a wake-up is lost, which shows only as a request that is slow.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

struct CheckedWaker<C> {
    inner: Waker,
    may_wake: C,
}

impl<C: Fn() -> bool> Wake for CheckedWaker<C> {
    fn wake(self: Arc<Self>) {
        assert!((self.may_wake)(), "a task was woken from outside its shard: send it mail instead");
        self.inner.wake_by_ref();
    }
}

/// Wraps a whole task. Whoever wakes it panics unless `may_wake` holds for the caller.
pub fn with_checked_wakes<T>(
    mut task: impl Future<Output = T> + Unpin,
    may_wake: impl Fn() -> bool + Copy + Send + Sync + Unpin + 'static,
) -> impl Future<Output = T> + Unpin {
    // Weak, since an executor may drop a task once nothing can wake it.
    let mut known = Weak::new();
    poll_fn(move |cx| {
        let waker = known.upgrade().unwrap_or_else(|| {
            let waker = Arc::new(CheckedWaker { inner: cx.waker().clone(), may_wake });
            known = Arc::downgrade(&waker);
            waker
        });
        Pin::new(&mut task).poll(&mut Context::from_waker(&waker.into()))
    })
}

//! What can be built from a [`Runtime`]'s own methods.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_lite::FutureExt as _;

use super::Runtime;

/// How long [`RuntimeExt::in_slices`] holds the shard at a stretch.
const SLICE_TIME: Duration = Duration::from_micros(300);

/// The result of a spawned task. Once this is dropped, the task is never polled again.
#[must_use = "dropping it cancels the task"]
pub struct Task<T>(oneshot::Receiver<T>);

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match self.0.poll(cx) {
            Poll::Ready(Ok(result)) => Poll::Ready(result),
            // A task is dropped unfinished only when its whole shard is.
            Poll::Ready(Err(_)) | Poll::Pending => Poll::Pending,
        }
    }
}

pub trait RuntimeExt: Runtime {
    fn sleep(&self, time: Duration) -> Self::Timer {
        self.sleep_until(self.now() + time)
    }

    fn spawn_task<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> Task<T> {
        let ((mut finished, result), mut work) = (oneshot::channel(), Box::pin(work));
        self.spawn(Box::pin(async move {
            let outcome = poll_fn(|cx| match finished.poll_canceled(cx) {
                Poll::Ready(()) => Poll::Ready(None),
                Poll::Pending => work.as_mut().poll(cx).map(Some),
            });
            if let Some(outcome) = outcome.await {
                let _ = finished.send(outcome);
            }
        }));
        Task(result)
    }

    /// Completes after the sockets, the disk and the mail have had a turn.
    fn next_turn(&self) -> impl Future<Output = ()> {
        self.after_others(async {})
    }

    /// Calls `step` with the time until it returns false, and lets the shard's other work go on
    /// between short runs of calls.
    fn in_slices(&self, mut step: impl FnMut(Instant) -> bool) -> impl Future<Output = ()> {
        async move {
            let mut now = self.now();
            let mut slice_end = now + SLICE_TIME;
            while step(now) {
                now = self.now();
                if now >= slice_end {
                    self.next_turn().await;
                    now = self.now();
                    slice_end = now + SLICE_TIME;
                }
            }
        }
    }

    /// Runs `work` at low priority: each time that it is woken, it waits for the next turn.
    fn after_others<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        async move {
            let (mut work, mut has_waited) = (pin!(work), false);
            poll_fn(|cx| {
                if std::mem::take(&mut has_waited) {
                    return work.as_mut().poll(cx);
                }
                has_waited = true;
                self.wake_next_turn(cx);
                Poll::Pending
            })
            .await
        }
    }
}

impl<R: Runtime> RuntimeExt for R {}

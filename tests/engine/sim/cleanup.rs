//! The host of a compaction or a purge that a test runs without a shard.

use std::cell::Cell;

use corelane::log::CleanupHost;
use futures_lite::future::yield_now;

/// It counts its calls, and lets other tasks run at each.
#[derive(Default)]
pub struct CountingHost {
    pub pauses: Cell<usize>,
    pub blocking_calls: Cell<usize>,
}

impl CleanupHost for CountingHost {
    async fn pause(&self) {
        self.pauses.update(|count| count + 1);
        yield_now().await;
    }

    fn is_paced(&self) -> bool {
        true
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.blocking_calls.update(|count| count + 1);
        yield_now().await;
        work()
    }
}

//! Work and waits that grow with the metadata, which can be hundreds of megabytes.

use std::panic::resume_unwind;
use std::time::Duration;

/// From this size on, encoding or decoding would keep the control thread from its heartbeats.
pub(super) const BULK_BYTES: usize = 1 << 20;
/// The least that a peer is expected to receive, check and store in a second.
const BYTES_PER_SECOND_MIN: usize = 2 << 20;

/// Does `work` on about `bytes` of data, on another thread if that is much.
pub(super) async fn run<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes < BULK_BYTES {
        return work();
    }
    match tokio::task::spawn_blocking(work).await {
        Ok(outcome) => outcome,
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        // The runtime is stopping, and drops the caller too.
        Err(_) => std::future::pending().await,
    }
}

/// How much longer than usual to wait for the answer to a call of this size.
pub(super) fn extra_time(bytes: usize) -> Duration {
    Duration::from_secs((bytes / BYTES_PER_SECOND_MIN) as u64)
}

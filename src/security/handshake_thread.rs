//! The thread that does TLS handshakes and node logins, whose signatures and hashing would stall a
//! shard.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

/// The thread is started only if some listener has TLS or SASL. The limits on connections bound its
/// queue.
pub struct HandshakeThread(Option<Handle>);

impl HandshakeThread {
    pub(super) fn start(is_needed: bool) -> Result<Self> {
        if !is_needed {
            return Ok(Self(None));
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let work = move || runtime.block_on(std::future::pending::<()>());
        let thread = std::thread::Builder::new().name("handshakes".into()).spawn(work);
        thread.context("cannot start the thread for handshakes")?;
        Ok(Self(Some(handle)))
    }

    /// Runs `job` on the handshake thread, and calls `on_done` there exactly once.
    pub fn run<T>(
        &self,
        timeout: Duration,
        job: impl Future<Output = Result<T>> + Send + 'static,
        on_done: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        self.0.as_ref().expect("only a listener with a handshake has jobs").spawn(async move {
            let outcome = tokio::time::timeout(timeout, job).await;
            on_done(
                outcome.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into())),
            );
        });
    }
}

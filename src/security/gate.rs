//! The thread that does the shards' handshakes, whose signatures and hashing would stall them.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

/// It has no thread on a node whose listeners need none. The jobs that wait are bounded by the
/// limits on connections.
pub struct Gate(Option<Handle>);

impl Gate {
    pub(super) fn start(is_needed: bool) -> Result<Self> {
        if !is_needed {
            return Ok(Self(None));
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let work = move || runtime.block_on(std::future::pending::<()>());
        let thread = std::thread::Builder::new().name("gate".into()).spawn(work);
        thread.context("cannot start the thread for handshakes")?;
        Ok(Self(Some(handle)))
    }

    /// Calls `on_done` exactly once, from the gate's thread.
    pub fn run<T>(
        &self,
        patience: Duration,
        job: impl Future<Output = Result<T>> + Send + 'static,
        on_done: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        self.0.as_ref().expect("only a door with a handshake has jobs").spawn(async move {
            let outcome = tokio::time::timeout(patience, job).await;
            on_done(
                outcome.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into())),
            );
        });
    }
}

//! Gives a process that was just killed time to let go of its ports, directory and locked memory.

use std::time::{Duration, Instant};
use std::{io, thread};

/// The kernel tears down an io_uring, and the sockets that it holds, after its process has gone.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 2 });

/// Repeats `attempt` for up to [`PATIENCE`], as long as it fails with `busy`.
pub fn retry_while<T>(
    busy: io::ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

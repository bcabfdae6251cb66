//! Waiting for conditions.

use std::thread;
use std::time::{Duration, Instant};

/// Only a failing test waits this long, so it can be generous enough for a very busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value. `what` completes "gave up waiting until ...".
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

//! Pauses between tries, up to a deadline.

use std::thread;
use std::time::{Duration, Instant};

use super::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// Short, because this is how long a finished failover may go unnoticed.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct Backoff {
    started: Instant,
    patience: Duration,
    pause: Duration,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { started: Instant::now(), patience, pause: FIRST_PAUSE }
    }

    /// Sleeps before the next try, or returns false if there is no time for one.
    pub fn pause(&mut self) -> bool {
        let left = self.patience.saturating_sub(self.started.elapsed());
        thread::sleep(self.pause.min(left));
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        !left.is_zero()
    }

    /// Sleeps if `error` may pass and there is time left; otherwise hands it back.
    pub fn absorb(&mut self, error: Error) -> Result<()> {
        if !error.is_retriable() {
            Err(error)
        } else if self.pause() {
            Ok(())
        } else {
            Err(Error::GaveUp { after: self.started.elapsed(), last: Box::new(error) })
        }
    }

    pub fn retry<T>(mut self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => self.absorb(error)?,
            }
        }
    }
}

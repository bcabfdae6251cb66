//! How many bytes clients write to a log and read from it.

use std::time::Duration;

/// Counts bytes, and turns them into a rate at the end of each period.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByteRate {
    counted: u64,
    per_second: u64,
}

impl ByteRate {
    #[inline]
    pub fn add(&mut self, bytes: usize) {
        self.counted += bytes as u64;
    }

    /// Over the last whole period.
    pub fn per_second(&self) -> u64 {
        self.per_second
    }

    fn end_period(&mut self, length: Duration) {
        self.per_second = (std::mem::take(&mut self.counted) as f64 / length.as_secs_f64()) as u64;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub written: ByteRate,
    pub read: ByteRate,
}

impl Traffic {
    pub fn end_period(&mut self, length: Duration) {
        self.written.end_period(length);
        self.read.end_period(length);
    }
}

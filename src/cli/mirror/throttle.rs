//! Holds all of a mirror's threads together to one rate.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::progress::lock;

const FETCH_BYTES_MIN: u64 = 16 << 10;
/// A copier holds one fetch and one request of this size.
const FETCH_BYTES_MAX: u64 = 8 << 20;

pub struct Throttle {
    bytes_per_second: Option<u64>,
    /// When the bytes so far have been paid for.
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, free_at: Mutex::new(Instant::now()) }
    }

    /// A quarter of a second's worth, so that the rate is even.
    pub fn fetch_bytes(&self) -> i32 {
        let bytes = self.bytes_per_second.map_or(FETCH_BYTES_MAX, |rate| rate / 4);
        bytes.clamp(FETCH_BYTES_MIN, FETCH_BYTES_MAX) as i32
    }

    pub fn wait_for(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second.filter(|_| bytes > 0) else { return };
        let (now, mut free_at) = (Instant::now(), lock(&self.free_at));
        *free_at = now.max(*free_at) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        let pause = *free_at - now;
        drop(free_at);
        thread::sleep(pause);
    }
}

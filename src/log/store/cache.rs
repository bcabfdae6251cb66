//! Keeps flushed records in memory for a while, for followers and consumers that are a little
//! behind.

use std::collections::VecDeque;
use std::time::Instant;

use crate::ids::Offset;
use crate::log::partition::{Log, LogKey, Logs, READING_ALONG_TIME, Tail};

/// Counts the flushed runs in all tails, and decides when they leave.
pub struct TailCache {
    bytes: usize,
    bytes_max: usize,
    /// When each flush that left runs in memory completed, and where it ended.
    flushes: VecDeque<(Instant, LogKey, Offset)>,
}

impl TailCache {
    pub fn new(bytes_max: usize) -> Self {
        Self { bytes: 0, bytes_max, flushes: VecDeque::new() }
    }

    /// Takes over the `bytes` of runs up to offset `end`, which have just been flushed.
    pub fn add(&mut self, key: LogKey, log: &mut Log, bytes: usize, end: Offset, now: Instant) {
        self.bytes += bytes;
        // Without a consumer, only followers read, and they have all below the high watermark.
        if !log.is_read_along(now) {
            self.evict(&mut log.tail, log.state.high_watermark);
        }
        if log.tail.first().is_some_and(|run| run.offsets.start < end) {
            self.flushes.push_back((now, key, end));
        }
    }

    pub fn evict(&mut self, tail: &mut Tail, end: Offset) {
        self.bytes -= tail.evict(end);
    }

    pub fn trim(&mut self, logs: &mut Logs, now: Instant) {
        while let Some(&(at, key, end)) = self.flushes.front()
            && (at + READING_ALONG_TIME < now || self.bytes > self.bytes_max)
        {
            self.flushes.pop_front();
            if let Some(log) = logs.get_mut(key) {
                self.evict(&mut log.tail, end);
            }
        }
    }
}

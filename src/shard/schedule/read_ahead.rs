//! Records that are read and checked before a fast consumer asks for them, and kept for others that
//! read the same.
//!
//! A consumer sends its next fetch only once it has received the last reply. Without these reads,
//! the shard and the disk would idle meanwhile, and the consumer would then wait for them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, Shared};

use crate::ids::Offset;
use crate::log::{COLD_READ_EXTRA_BYTES, LogKey, Records};

/// A consumer that has not come for its records by then has gone, or wants others.
const KEPT_TIME: Duration = Duration::from_millis(500);
/// Each read searches the list, and each takes a task.
const READS_MAX: usize = 256;

#[derive(Clone)]
pub struct Ahead<T> {
    pub key: LogKey,
    pub from: Offset,
    /// The log's, when the read began.
    pub log_version: (u32, u64),
    pub limit_bytes: usize,
    pub began: Instant,
    /// A consumer has had the records, so they give way to any new read.
    pub is_used: bool,
    pub records: T,
}

pub struct ReadAhead<T = Shared<LocalBoxFuture<'static, Option<Records>>>> {
    /// The oldest first.
    reads: VecDeque<Ahead<T>>,
    bytes: usize,
    bytes_max: usize,
}

/// The most that a read's records keep in memory. Only large ones keep what was read before them.
fn held_bytes(limit_bytes: usize) -> usize {
    limit_bytes + limit_bytes.min(COLD_READ_EXTRA_BYTES)
}

impl<T: Clone> ReadAhead<T> {
    pub fn new(bytes_max: usize) -> Self {
        Self { reads: VecDeque::new(), bytes: 0, bytes_max }
    }

    fn place_of(&self, key: LogKey, from: Offset) -> Option<usize> {
        self.reads.iter().position(|read| (read.key, read.from) == (key, from))
    }

    fn remove(&mut self, place: usize) {
        self.bytes -= self.reads.remove(place).map_or(0, |read| held_bytes(read.limit_bytes));
    }

    /// Makes room for a read. False if it has that read already, or cannot.
    pub fn admit(&mut self, key: LogKey, from: Offset, bytes: usize) -> bool {
        if self.place_of(key, from).is_some() {
            return false;
        }
        while self.bytes + held_bytes(bytes) > self.bytes_max || self.reads.len() == READS_MAX {
            let Some(used) = self.reads.iter().position(|read| read.is_used) else { return false };
            self.remove(used);
        }
        true
    }

    pub fn add(&mut self, read: Ahead<T>) {
        self.bytes += held_bytes(read.limit_bytes);
        self.reads.push_back(read);
    }

    pub fn limit_bytes_of(&self, key: LogKey, from: Offset) -> Option<usize> {
        Some(self.reads[self.place_of(key, from)?].limit_bytes)
    }

    pub fn find(&mut self, key: LogKey, from: Offset) -> Option<Ahead<T>> {
        let place = self.place_of(key, from)?;
        self.reads[place].is_used = true;
        Some(self.reads[place].clone())
    }

    pub fn forget(&mut self, key: LogKey, from: Offset) {
        self.place_of(key, from).into_iter().for_each(|place| self.remove(place));
    }

    pub fn expire(&mut self, now: Instant) {
        while self.reads.front().is_some_and(|read| read.began + KEPT_TIME <= now) {
            self.remove(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: LogKey = LogKey::FIRST;

    /// Starts reads of `limit_bytes` from ever later offsets, and returns how many were admitted.
    fn fill(ahead: &mut ReadAhead<()>, limit_bytes: usize, began: Instant) -> Offset {
        let mut from = 0;
        while ahead.admit(KEY, from, limit_bytes) {
            let (log_version, is_used) = ((0, 0), false);
            let key = KEY;
            ahead.add(Ahead { key, from, log_version, limit_bytes, began, is_used, records: () });
            assert!(!ahead.admit(KEY, from, 1), "no read is made twice");
            from += 1;
        }
        from
    }

    #[test]
    fn no_limit_that_a_client_chooses_exceeds_the_bounds() {
        let admitted = [1, 64 << 10, 1 << 20, 16 << 20]
            .map(|limit_bytes| fill(&mut ReadAhead::new(16 << 20), limit_bytes, Instant::now()));
        assert_eq!(admitted, [256, 128, 15, 0]);
    }

    #[test]
    fn a_read_serves_every_consumer_until_its_room_is_needed_or_its_time_is_over() {
        let (mut ahead, began) = (ReadAhead::new(3 << 20), Instant::now());
        assert_eq!(fill(&mut ahead, 1 << 20, began), 2);
        assert!(ahead.find(KEY, 0).is_some() && ahead.find(KEY, 0).is_some());
        assert!(ahead.admit(KEY, 2, 1 << 20) && ahead.find(KEY, 0).is_none());
        ahead.expire(began + KEPT_TIME / 2);
        assert_eq!(ahead.limit_bytes_of(KEY, 1), Some(1 << 20));
        ahead.expire(began + KEPT_TIME);
        assert_eq!(fill(&mut ahead, 1 << 20, began), 2);
    }
}

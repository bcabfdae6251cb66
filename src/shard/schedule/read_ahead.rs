//! Records that are read and checked before a fast consumer asks for them.
//!
//! A consumer sends its next fetch only once it has received the last reply. Without these reads,
//! the shard and the disk would idle meanwhile, and the consumer would then wait for them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::ids::Offset;
use crate::log::{COLD_READ_EXTRA_BYTES, LogKey, ReadError, Records};
use crate::runtime::Task;

/// A consumer that has not come for its records by then has gone, or wants others.
const KEPT_TIME: Duration = Duration::from_millis(500);
/// Each read searches the list, and each takes a task.
const READS_MAX: usize = 256;

pub struct Ahead<T> {
    pub key: LogKey,
    pub from: Offset,
    /// The log's, when the read began.
    pub log_version: (u32, u64),
    pub limit_bytes: usize,
    pub began: Instant,
    pub records: T,
}

pub struct ReadAhead<T = Task<Result<Records, ReadError>>> {
    /// The oldest first.
    reads: VecDeque<Ahead<T>>,
    bytes: usize,
    bytes_max: usize,
}

/// The most that a read's records keep in memory. Only large ones keep what was read before them.
fn held_bytes(limit_bytes: usize) -> usize {
    limit_bytes + limit_bytes.min(COLD_READ_EXTRA_BYTES)
}

impl<T> ReadAhead<T> {
    pub fn new(bytes_max: usize) -> Self {
        Self { reads: VecDeque::new(), bytes: 0, bytes_max }
    }

    fn place_of(&self, key: LogKey, from: Offset) -> Option<usize> {
        self.reads.iter().position(|read| (read.key, read.from) == (key, from))
    }

    /// False if it has that read already, or no room for it.
    pub fn admits(&self, key: LogKey, from: Offset, bytes: usize) -> bool {
        let has_room = self.bytes + held_bytes(bytes) <= self.bytes_max;
        has_room && self.reads.len() < READS_MAX && self.place_of(key, from).is_none()
    }

    pub fn add(&mut self, read: Ahead<T>) {
        self.bytes += held_bytes(read.limit_bytes);
        self.reads.push_back(read);
    }

    pub fn limit_bytes_of(&self, key: LogKey, from: Offset) -> Option<usize> {
        Some(self.reads[self.place_of(key, from)?].limit_bytes)
    }

    pub fn take(&mut self, key: LogKey, from: Offset) -> Option<Ahead<T>> {
        let read = self.reads.remove(self.place_of(key, from)?)?;
        self.bytes -= held_bytes(read.limit_bytes);
        Some(read)
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(read) = self.reads.pop_front_if(|read| read.began + KEPT_TIME <= now) {
            self.bytes -= held_bytes(read.limit_bytes);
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
        while ahead.admits(KEY, from, limit_bytes) {
            let log_version = (0, 0);
            ahead.add(Ahead { key: KEY, from, log_version, limit_bytes, began, records: () });
            assert!(!ahead.admits(KEY, from, 1), "no read is made twice");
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
    fn a_read_frees_its_room_once_it_is_taken_or_nobody_has_come_for_it() {
        let (mut ahead, began) = (ReadAhead::new(3 << 20), Instant::now());
        assert_eq!(fill(&mut ahead, 1 << 20, began), 2);
        assert!(ahead.take(KEY, 0).is_some() && ahead.take(KEY, 0).is_none());
        assert!(ahead.admits(KEY, 2, 1 << 20));
        ahead.expire(began + KEPT_TIME / 2);
        assert_eq!(ahead.limit_bytes_of(KEY, 1), Some(1 << 20));
        ahead.expire(began + KEPT_TIME);
        assert_eq!(fill(&mut ahead, 1 << 20, began), 2);
    }
}

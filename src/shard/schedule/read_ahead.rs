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
    /// What it may hold beyond `bytes_max` while consumers share its reads.
    spare_bytes: usize,
    /// When the latest read that has served more than one consumer began.
    shared_at: Option<Instant>,
}

/// The most that a read's records keep in memory. Only large ones keep what was read before them.
fn held_bytes(limit_bytes: usize) -> usize {
    limit_bytes + limit_bytes.min(COLD_READ_EXTRA_BYTES)
}

impl<T: Clone> ReadAhead<T> {
    pub fn new(bytes_max: usize) -> Self {
        Self { reads: VecDeque::new(), bytes: 0, bytes_max, spare_bytes: 0, shared_at: None }
    }

    /// Consumers of the same records drift apart by several replies. For a lone one, more room
    /// would only keep its reads out of the CPU's cache.
    fn room(&self) -> usize {
        self.bytes_max + self.shared_at.map_or(0, |_| self.spare_bytes)
    }

    /// Drops used reads until `bytes` more would fit. Returns whether they do.
    fn make_room(&mut self, bytes: usize) -> bool {
        while self.bytes + bytes > self.room() || self.reads.len() == READS_MAX {
            let Some(used) = self.reads.iter().position(|read| read.is_used) else { return false };
            self.remove(used);
        }
        true
    }

    fn place_of(&self, key: LogKey, from: Offset) -> Option<usize> {
        self.reads.iter().position(|read| (read.key, read.from) == (key, from))
    }

    fn remove(&mut self, place: usize) {
        self.bytes -= self.reads.remove(place).map_or(0, |read| held_bytes(read.limit_bytes));
    }

    /// Makes room for a read. False if it has that read already, or cannot.
    pub fn admit(&mut self, key: LogKey, from: Offset, bytes: usize) -> bool {
        self.place_of(key, from).is_none() && self.make_room(held_bytes(bytes))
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
        let read = &mut self.reads[place];
        if std::mem::replace(&mut read.is_used, true) {
            self.shared_at = self.shared_at.max(Some(read.began));
        }
        Some(read.clone())
    }

    pub fn forget(&mut self, key: LogKey, from: Offset) {
        self.place_of(key, from).into_iter().for_each(|place| self.remove(place));
    }

    /// `spare_bytes` is memory that its owner has no use for at present.
    pub fn tick(&mut self, now: Instant, spare_bytes: usize) {
        self.spare_bytes = spare_bytes;
        self.shared_at.take_if(|at| *at + KEPT_TIME <= now);
        self.make_room(0);
        while self.reads.front().is_some_and(|read| read.began + KEPT_TIME <= now) {
            self.remove(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: LogKey = LogKey::FIRST;

    fn read(from: Offset, limit_bytes: usize, began: Instant) -> Ahead<()> {
        let (key, log_version, is_used) = (KEY, (0, 0), false);
        Ahead { key, from, log_version, limit_bytes, began, is_used, records: () }
    }

    /// Starts reads of `limit_bytes` from ever later offsets, and returns how many were admitted.
    fn fill(ahead: &mut ReadAhead<()>, limit_bytes: usize, began: Instant) -> Offset {
        let mut from = 0;
        while ahead.admit(KEY, from, limit_bytes) {
            ahead.add(read(from, limit_bytes, began));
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
        ahead.tick(began + KEPT_TIME / 2, 0);
        assert_eq!(ahead.limit_bytes_of(KEY, 1), Some(1 << 20));
        ahead.tick(began + KEPT_TIME, 0);
        assert_eq!(fill(&mut ahead, 1 << 20, began), 2);
    }

    #[test]
    fn spare_memory_is_used_only_while_consumers_share_reads_and_is_given_back() {
        let (mut ahead, began) = (ReadAhead::new(3 << 20), Instant::now());
        let kept_after = |ahead: &mut ReadAhead<()>, offsets: std::ops::Range<Offset>, readers| {
            for from in offsets {
                assert!(ahead.admit(KEY, from, 1 << 20));
                ahead.add(read(from, 1 << 20, began));
                (0..readers).for_each(|_| assert!(ahead.find(KEY, from).is_some()));
            }
            ahead.reads.len()
        };
        ahead.tick(began, 6 << 20);
        assert_eq!(kept_after(&mut ahead, 0..20, 1), 2);
        assert_eq!(kept_after(&mut ahead, 20..40, 2), 8);
        ahead.tick(began, 0);
        assert_eq!(ahead.reads.len(), 2);
    }
}

//! Stops appends while each disk still has room to flush, checkpoint and delete.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::log::partition::Log;

/// A disk that refuses a write counts as full for this long, whatever it says is free.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// Appends resume once this fraction of the reserve is free on top of it.
const RESUME_DIVISOR: u64 = 16;
/// Every byte is written twice, and the journal rounds up and zeroes ahead.
const WRITTEN_PER_APPENDED: u64 = 4;

/// One shard's share of the free space in each data directory.
pub struct Space {
    /// The bytes of each disk to keep free.
    reserve: Cell<u64>,
    /// The node's shards take equal shares of what is free.
    shard_count: u64,
    rooms: Vec<Room>,
}

#[derive(Clone)]
struct Room {
    /// What may be appended before the disk is asked again.
    allowance: Cell<i64>,
    is_full: Cell<bool>,
    has_half_reserve: Cell<bool>,
    refused_at: Cell<Option<Instant>>,
    /// Its disk has stopped completing writes, so records would only pile up in memory.
    is_stalled: Cell<bool>,
    is_offline: Cell<bool>,
}

impl Room {
    fn close(&self) {
        self.allowance.set(0);
        self.has_half_reserve.set(false);
    }
}

impl Space {
    pub fn new(shard_count: usize, root_count: usize) -> Self {
        let unmeasured = Room {
            allowance: i64::MAX.into(),
            is_full: false.into(),
            has_half_reserve: true.into(),
            refused_at: None.into(),
            is_stalled: false.into(),
            is_offline: false.into(),
        };
        Self {
            reserve: 0.into(),
            shard_count: shard_count as u64,
            rooms: vec![unmeasured; root_count],
        }
    }

    pub fn reserve(&self) -> u64 {
        self.reserve.get()
    }

    pub fn set_reserve(&self, bytes: u64) {
        self.reserve.set(bytes);
    }

    pub fn spend(&self, root: usize, bytes: usize) {
        self.rooms[root].allowance.update(|allowance| allowance - bytes as i64);
    }

    /// The bytes that this shard may still write there.
    pub fn room_in(&self, root: usize) -> u64 {
        (self.rooms[root].allowance.get().max(0) as u64).saturating_mul(WRITTEN_PER_APPENDED)
    }

    /// Whether every directory that is online has room.
    pub fn has_room_everywhere(&self) -> bool {
        self.rooms.iter().all(|room| room.allowance.get() > 0 || room.is_offline.get())
    }

    /// Whether the directory is online, and refuses records because its writes do not complete.
    pub fn is_stalled(&self, root: usize) -> bool {
        self.rooms[root].is_stalled.get() && !self.rooms[root].is_offline.get()
    }

    /// Whether it refuses records for lack of space.
    pub fn is_full(&self, root: usize) -> bool {
        let room = &self.rooms[root];
        !self.has_room(root) && !room.is_stalled.get() && !room.is_offline.get()
    }

    pub fn has_room(&self, root: usize) -> bool {
        self.rooms[root].allowance.get() > 0
    }

    /// The offsets topic may use half of the reserve, or consumers in a group could not read on.
    pub fn has_room_for(&self, log: &Log) -> bool {
        self.has_room(log.root())
            || (self.has_half_reserve(log.root()) && log.identity().holds_groups())
    }

    /// The upper half of the reserve is for what consumers and the freeing of space depend on:
    /// groups' records, compaction and repair.
    pub fn has_half_reserve(&self, root: usize) -> bool {
        self.rooms[root].has_half_reserve.get()
    }

    /// Whether writes are waiting for room, and not for a disk that has stopped.
    pub fn awaits_room(&self, root: usize) -> bool {
        self.rooms[root].refused_at.get().is_some()
    }

    /// Whether no write can be expected to complete soon.
    pub fn is_blocked(&self, root: usize) -> bool {
        let room = &self.rooms[root];
        self.awaits_room(root) || room.is_stalled.get() || room.is_offline.get()
    }

    /// A write that waits for room holds up a journal or a checkpoint, and so all `roots` of its
    /// volume.
    pub fn note_refused_write(&self, roots: Range<usize>, error: &io::Error, now: Instant) {
        if !self.awaits_room(roots.start) {
            tracing::warn!("{error}; trying again until there is room");
        }
        for room in &self.rooms[roots] {
            room.refused_at.set(Some(now));
            room.close();
        }
    }

    /// It counts from the next [`Self::update`] on. Returns whether that is a change.
    pub fn set_stalled(&self, root: usize, is_stalled: bool) -> bool {
        self.rooms[root].is_stalled.replace(is_stalled) != is_stalled
    }

    pub fn set_offline(&self, root: usize) {
        self.rooms[root].is_offline.set(true);
        self.rooms[root].close();
    }

    /// Takes in that `root` has `free` bytes, of which `unflushed` are spoken for. Returns whether
    /// it is full, if that has changed.
    pub fn update(&self, root: usize, free: u64, unflushed: u64, now: Instant) -> Option<bool> {
        let (room, reserve) = (&self.rooms[root], self.reserve());
        if room.is_stalled.get() {
            room.close();
            return None;
        }
        room.refused_at.update(|at| at.filter(|&at| at + REFUSAL_TIME >= now));
        let usable = if self.awaits_room(root) { 0 } else { free };
        let share =
            |kept| (usable.saturating_sub(kept) / self.shard_count).saturating_sub(unflushed);
        let margin = if room.is_full.get() { reserve / RESUME_DIVISOR } else { 0 };
        room.allowance.set((share(reserve + margin) / WRITTEN_PER_APPENDED) as i64);
        room.has_half_reserve.set(share(reserve / 2) > 0);
        let is_full = room.allowance.get() == 0;
        (room.is_full.replace(is_full) != is_full).then_some(is_full)
    }
}

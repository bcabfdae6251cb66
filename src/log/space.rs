//! Stops appends while each disk still has room to flush, checkpoint and delete.

use std::io;
use std::time::{Duration, Instant};

use smallvec::{SmallVec, smallvec};

use super::disk::{Disk, Io, is_out_of_space};
use super::storage::Storage;
use super::store::{LogKey, Store};

/// A disk that refuses a write counts as full for this long, whatever it says is free.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// Appends resume once this fraction of the reserve is free on top of it.
const RESUME_DIVISOR: u64 = 16;
/// How long a stop waits for room for its checkpoint.
const STOP_PATIENCE: Duration = Duration::from_secs(2);
/// Every byte is written twice, and the journal rounds up and zeroes ahead.
const WRITTEN_PER_APPENDED: u64 = 4;

pub(super) struct Space {
    reserve: u64,
    /// The node's shards take equal shares of what is free.
    shard_count: u64,
    /// One for each data directory.
    rooms: SmallVec<[Room; 1]>,
    /// A write that waits for room holds up the journal or the checkpoint, and so every directory.
    refused_at: Option<Instant>,
}

#[derive(Clone)]
struct Room {
    /// What may be appended before the disk is asked again.
    allowance: i64,
    is_full: bool,
    has_half_reserve: bool,
}

impl Space {
    pub fn new(shard_count: usize, root_count: usize) -> Self {
        let unmeasured = Room { allowance: i64::MAX, is_full: false, has_half_reserve: true };
        Self {
            reserve: 0,
            shard_count: shard_count as u64,
            rooms: smallvec![unmeasured; root_count],
            refused_at: None,
        }
    }

    pub fn spend(&mut self, root: usize, bytes: usize) {
        self.rooms[root].allowance -= bytes as i64;
    }

    /// The bytes that this shard may still write there.
    pub fn room_in(&self, root: usize) -> u64 {
        (self.rooms[root].allowance.max(0) as u64).saturating_mul(WRITTEN_PER_APPENDED)
    }
}

impl Store {
    /// Whether records may be appended in every directory.
    pub fn has_room(&self) -> bool {
        self.space.rooms.iter().all(|room| room.allowance > 0)
    }

    pub(super) fn has_room_anywhere(&self) -> bool {
        self.space.rooms.iter().any(|room| room.allowance > 0)
    }

    /// Consumers in a group could not read on if it could not be written.
    pub fn has_room_in(&self, key: LogKey) -> bool {
        let log = &self[key];
        let room = &self.space.rooms[log.root()];
        room.allowance > 0 || (room.has_half_reserve && log.identity().holds_groups())
    }

    /// Whether the upper half of the reserve has room. It is for what consumers and the freeing of
    /// space depend on: groups' records, compaction and repair.
    pub(super) fn has_room_for_upkeep(&self, root: usize) -> bool {
        self.space.rooms[root].has_half_reserve
    }

    /// Whether writes are waiting for room, and not for a disk that has stopped.
    pub(super) fn awaits_room(&self) -> bool {
        self.space.refused_at.is_some()
    }

    pub(super) fn note_refused_write(&mut self, error: &io::Error) {
        if self.space.refused_at.replace(self.now).is_none() {
            tracing::warn!("{error}; trying again until there is room");
        }
        for room in &mut self.space.rooms {
            (room.allowance, room.has_half_reserve) = (0, false);
        }
    }
}

impl Storage {
    /// Keeps `bytes` of each disk free, on top of what the journal has yet to flush.
    pub fn reserve(&self, bytes: u64) {
        self.store().space.reserve = bytes;
        self.measure_space();
    }

    pub(super) fn measure_space(&self) {
        (0..self.layout.roots.len()).for_each(|root| self.measure_room(root));
    }

    fn measure_room(&self, index: usize) {
        let root = &self.layout.roots[index];
        // Without an answer, the disk's refusal of a write is the only sign.
        let free = self.disk.free_bytes(root).unwrap_or(u64::MAX);
        let mut store = self.store();
        let (now, owed) = (store.now, store.unflushed_bytes() as u64);
        let space = &mut store.space;
        space.refused_at.take_if(|at| *at + REFUSAL_TIME < now);
        let usable = if space.refused_at.is_some() { 0 } else { free };
        let share = |kept| (usable.saturating_sub(kept) / space.shard_count).saturating_sub(owed);
        let room = &mut space.rooms[index];
        let margin = if room.is_full { space.reserve / RESUME_DIVISOR } else { 0 };
        room.allowance = (share(space.reserve + margin) / WRITTEN_PER_APPENDED) as i64;
        room.has_half_reserve = share(space.reserve / 2) > 0;

        let (shard, reserve) = (self.shard, space.reserve);
        match (std::mem::replace(&mut room.is_full, room.allowance == 0), room.is_full) {
            (false, true) => tracing::warn!(
                "shard {shard} refuses records: {root:?} has {free} bytes free, and \
                 log.dir.reserved.bytes is {reserve}. Delete topics or records, lower their \
                 retention, or add space"
            ),
            (true, false) => tracing::info!("shard {shard} takes records again: {root:?} has room"),
            _ => return,
        }
        store.progress.raise();
    }

    /// As [`Self::patiently`], and also waits for room. The `operation` must be safe to repeat.
    pub(super) async fn with_room<T>(
        &self,
        operation: impl Fn(&dyn Disk) -> Io<T>,
    ) -> io::Result<T> {
        loop {
            match self.patiently(&operation).await {
                Err(error) if is_out_of_space(&error) => self.await_room(&error).await,
                result => return result,
            }
        }
    }

    pub(super) async fn await_room(&self, refusal: &io::Error) {
        self.store().note_refused_write(refusal);
        self.next_tick().await;
    }

    /// Ends a stop whose checkpoint finds no room. The next start replays the journal instead.
    pub(super) async fn stop_without_room(&self) -> io::Result<()> {
        let mut since = self.store().now;
        while self.store().now < since + STOP_PATIENCE {
            self.next_tick().await;
            if !self.schedule.borrow().is_stopping || !self.store().awaits_room() {
                since = self.store().now;
            }
        }
        tracing::warn!("shard {} stops without a checkpoint: the disk has no room", self.shard);
        Ok(())
    }
}

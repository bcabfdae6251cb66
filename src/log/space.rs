//! Stops appends while the disk still has room to flush, checkpoint and delete.

use std::io;
use std::time::{Duration, Instant};

use super::disk::{Disk, Io, is_out_of_space};
use super::storage::Storage;
use super::store::{LogKey, Store};

/// A disk that refuses a write counts as full for this long, whatever it says is free.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// Appends resume once this fraction of the reserve is free on top of it.
const RESUME_DIVISOR: u64 = 16;
/// How long a stop waits for room for its checkpoint.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Space {
    reserve: u64,
    /// The node's shards take equal shares of what is free.
    shard_count: u64,
    /// What may be appended before the disk is asked again.
    pub allowance: i64,
    is_full: bool,
    has_half_reserve: bool,
    refused_at: Option<Instant>,
}

impl Space {
    pub fn new(shard_count: usize) -> Self {
        Self {
            reserve: 0,
            shard_count: shard_count as u64,
            allowance: i64::MAX,
            is_full: false,
            has_half_reserve: true,
            refused_at: None,
        }
    }
}

impl Store {
    /// Whether records may be appended.
    pub fn has_room(&self) -> bool {
        self.space.allowance > 0
    }

    /// Consumers in a group could not read on if it could not be written.
    pub fn has_room_in(&self, key: LogKey) -> bool {
        self.has_room() || (self.has_room_for_upkeep() && self[key].identity().holds_groups())
    }

    /// Whether the upper half of the reserve has room. It is for what consumers and the freeing of
    /// space depend on: groups' records, compaction and repair.
    pub(super) fn has_room_for_upkeep(&self) -> bool {
        self.space.has_half_reserve
    }

    /// Whether writes are waiting for room, and not for a disk that has stopped.
    pub(super) fn awaits_room(&self) -> bool {
        self.space.refused_at.is_some()
    }

    pub(super) fn note_refused_write(&mut self, error: &io::Error) {
        if self.space.refused_at.replace(self.now).is_none() {
            tracing::warn!("{error}; trying again until there is room");
        }
        (self.space.allowance, self.space.has_half_reserve) = (0, false);
    }
}

impl Storage {
    /// Keeps `bytes` of the disk free, on top of what the journal has yet to flush.
    pub fn reserve(&self, bytes: u64) {
        self.store().space.reserve = bytes;
        self.measure_space();
    }

    pub(super) fn measure_space(&self) {
        // Without an answer, the disk's refusal of a write is the only sign.
        let free = self.disk.free_bytes(&self.layout.root).unwrap_or(u64::MAX);
        let mut store = self.store();
        let (now, owed) = (store.now, store.unflushed_bytes() as u64);
        let space = &mut store.space;
        space.refused_at.take_if(|at| *at + REFUSAL_TIME < now);
        let usable = if space.refused_at.is_some() { 0 } else { free };
        let share = |kept| (usable.saturating_sub(kept) / space.shard_count).saturating_sub(owed);
        let margin = if space.is_full { space.reserve / RESUME_DIVISOR } else { 0 };
        // Every byte is written twice, and the journal rounds up and zeroes ahead.
        space.allowance = (share(space.reserve + margin) / 4) as i64;
        space.has_half_reserve = share(space.reserve / 2) > 0;

        let (shard, root, reserve) = (self.shard, &self.layout.root, space.reserve);
        match (std::mem::replace(&mut space.is_full, space.allowance == 0), space.is_full) {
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

//! Derives every memory limit of a shard from `shard.memory.bytes`.
//!
//! The budget is divided in sixteenths. The shares are separate, so that a client who fills one
//! does not slow down the clients who need another.
//!
//! | Sixteenths | Hold |
//! |---|---|
//! | 7 | Records that are not yet in their segments, and unanswered Produce requests |
//! | 2 | Flushed records, for readers that are a little behind |
//! | 2 | Other requests |
//! | 2 | Replies that their sockets have not taken |
//! | 1 | Records that are being read from disk |
//! | 2 | Groups with members |
//!
//! The other limits subdivide these, or bound something that `docs/limits.md` lists as coming on
//! top of the budget.

use crate::log::MemoryLimits;

/// An idle connection takes far less, so this leaves room for those that are busy.
const BYTES_PER_CONNECTION: usize = 8 << 10;
/// About twice what a partition needs to remember one idempotent producer.
const BYTES_PER_PRODUCER: usize = 1 << 10;

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub log: MemoryLimits,
    /// Unflushed records and unanswered Produce requests, above which producers are not read.
    pub append_bytes: usize,
    /// The part of `append_bytes` for batches that wait for their transaction's coordinator.
    pub unverified_bytes: usize,
    /// Unflushed records above which even in-sync followers stop fetching. It is higher than
    /// `append_bytes`, because the acknowledgements that free memory depend on those fetches.
    pub replication_bytes: usize,
    /// Requests that have arrived in part, and unanswered ones other than Produce.
    pub request_bytes: usize,
    /// A larger request would crowd the others out of `request_bytes`, so such requests are read
    /// one at a time, on top of the budget.
    pub oversized_request_bytes: usize,
    /// Replies that their sockets have not taken.
    pub reply_bytes: usize,
    /// The records in one Fetch reply. It takes several stalled consumers to fill `reply_bytes`.
    pub fetch_bytes: usize,
    /// Records that are being read from disk for replies.
    pub disk_read_bytes: usize,
    /// The records in a Fetch reply that had to wait for memory, or reads few partitions from disk. It is
    /// reserved in advance, and four reservations fill `disk_read_bytes`, which keeps the disk's queue full.
    pub reserved_fetch_bytes: usize,
    /// Records that are read before a fast consumer asks for them, on top of the budget.
    pub read_ahead_bytes: usize,
    /// Groups with members, and their offsets.
    pub active_group_bytes: usize,
    /// Groups without members. They come on top of the budget, so that they never keep a consumer
    /// from joining, and no offset has to be deleted to make room.
    pub idle_group_bytes: usize,
    /// Open transactions, and the transactional ids without one. Both come on top of the budget.
    pub open_transaction_bytes: usize,
    pub transactional_id_bytes: usize,
    /// What the leaders of partitions keep for share groups, and the share consumers' sessions. Both
    /// come on top of the budget.
    pub share_partition_bytes: usize,
    pub share_session_bytes: usize,
    /// Compaction's map of keys, on top of the budget. A smaller map needs more passes.
    pub key_map_bytes: usize,
    pub connections_max: usize,
    /// Idempotent producers, counted once for each partition that remembers them.
    pub producers_max: usize,
}

impl MemoryPlan {
    pub fn new(memory_bytes: usize) -> Self {
        let sixteenth = memory_bytes / 16;
        let (request_bytes, reply_bytes, disk_read_bytes) =
            (2 * sixteenth, 2 * sixteenth, sixteenth);
        Self {
            log: MemoryLimits {
                // Well below `append_bytes`, so that flushing starts before producers are stopped.
                unflushed_bytes: 4 * sixteenth,
                cached_bytes: 2 * sixteenth,
                // Below 128 KiB, a sync of its own costs more than writing the run twice.
                bypass_run_bytes: sixteenth.min(128 << 10),
                journal_file_bytes: sixteenth.next_power_of_two().clamp(64 << 10, 16 << 20) as u64,
                checkpoint_journal_bytes: (memory_bytes as u64).clamp(256 << 20, 1 << 30),
                // By default 24 KiB, which is less than a busy partition's tail.
                aborted_max: (memory_bytes >> 18).clamp(4, 1024),
            },
            append_bytes: 6 * sixteenth,
            unverified_bytes: 2 * sixteenth,
            replication_bytes: 7 * sixteenth,
            request_bytes,
            oversized_request_bytes: request_bytes / 4,
            reply_bytes,
            fetch_bytes: reply_bytes / 4,
            disk_read_bytes,
            reserved_fetch_bytes: disk_read_bytes / 4,
            read_ahead_bytes: sixteenth,
            active_group_bytes: 2 * sixteenth,
            idle_group_bytes: memory_bytes,
            open_transaction_bytes: 2 * sixteenth,
            transactional_id_bytes: memory_bytes,
            share_partition_bytes: 4 * sixteenth,
            share_session_bytes: sixteenth,
            key_map_bytes: 2 * sixteenth,
            connections_max: memory_bytes / BYTES_PER_CONNECTION,
            producers_max: memory_bytes / BYTES_PER_PRODUCER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_add_up_to_the_budget() {
        for memory_bytes in [32 << 10, 48 << 20, 256 << 20] {
            let plan = MemoryPlan::new(memory_bytes);
            let logs = plan.replication_bytes + plan.log.cached_bytes;
            let clients = plan.request_bytes + plan.reply_bytes + plan.disk_read_bytes;
            assert_eq!(logs + clients + plan.active_group_bytes, memory_bytes);
            // Producers are stopped only after flushing has begun, or nothing would free memory.
            assert!(plan.log.unflushed_bytes < plan.append_bytes);
        }
    }

    #[test]
    fn the_default_gives_the_documented_limits() {
        let plan = MemoryPlan::new(256 << 20);
        let sizes = [plan.fetch_bytes, plan.reserved_fetch_bytes, plan.oversized_request_bytes];
        assert_eq!(sizes.map(|bytes| bytes >> 20), [8, 4, 8]);
        assert_eq!((plan.connections_max, plan.producers_max), (32_768, 262_144));
    }
}

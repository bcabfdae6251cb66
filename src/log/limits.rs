//! The sizes that depend on how much memory a shard has.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    /// Tails are flushed once all of them together hold this much.
    pub unflushed_bytes: usize,
    /// Flushed records that stay in memory for readers.
    pub cached_bytes: usize,
    /// A run of this size goes straight to its segment, and not through the journal.
    pub bypass_run_bytes: usize,
    pub journal_file_bytes: u64,
    /// The most journal that a checkpoint waits for. A restart holds the journal in memory.
    pub checkpoint_journal_bytes: u64,
}

impl MemoryLimits {
    /// For a shard with this `shard.memory.bytes`.
    pub fn for_shard(memory_bytes: usize) -> Self {
        let sixteenth = memory_bytes / 16;
        Self {
            unflushed_bytes: memory_bytes / 4,
            cached_bytes: memory_bytes / 8,
            // Below 128 KiB, a sync of its own costs more than writing the run twice.
            bypass_run_bytes: sixteenth.min(128 << 10),
            journal_file_bytes: sixteenth.next_power_of_two().clamp(64 << 10, 16 << 20) as u64,
            checkpoint_journal_bytes: (memory_bytes as u64).clamp(256 << 20, 1 << 30),
        }
    }
}

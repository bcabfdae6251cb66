//! The sizes that depend on how much memory a shard has. Its memory plan sets them.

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
    /// How many aborted transactions each log lists. It finds any others by reading ahead.
    pub aborted_max: usize,
}

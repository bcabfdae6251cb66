//! A log between two journals.

use std::time::Instant;

use super::state::LogState;
use super::traffic::Traffic;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transit {
    None,
    /// Nothing may read it, or change it.
    Frozen,
    /// As `Frozen`, and it does not count yet: the journal that it comes from still has it.
    Unconfirmed,
}

/// All that one shard hands to another. The log's files are synced, and hold every record.
pub struct FrozenLog {
    pub(in crate::log) state: LogState,
    pub(in crate::log) last_block: Vec<u8>,
    pub(in crate::log) root: usize,
    /// A log that was never flushed has none, and a copy's has yet to get its name.
    pub(in crate::log) has_directory: bool,
    pub(in crate::log) purge_at: Option<Instant>,
    /// Without it, the balancer would take a hot partition that it has just moved for an idle one.
    pub(in crate::log) traffic: Traffic,
}

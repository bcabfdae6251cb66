//! Tells a disk that is working from one that has stopped completing writes.

use super::Store;
use crate::log::partition::Lsn;

/// Compares a store with how it was at the last look.
#[derive(Default)]
pub struct StallWatch {
    journal: Option<Lsn>,
    bypass: Option<u64>,
    flushes: Option<(Lsn, usize, usize)>,
}

impl StallWatch {
    /// Whether the journal or the flushes were waiting for the disk then, and have not moved since.
    pub fn is_stalled(&mut self, store: &Store) -> bool {
        let (queue, flush) = (store.journal(), &store.flushes);
        let synced = queue.synced();
        let journal = (synced < queue.next_lsn()).then_some(synced);
        let bypass = flush.bypasses.oldest();
        // Commits go on for a while beside a stuck flush, until memory is full.
        let flushes = (flush.in_flight_bytes() > 0).then_some((
            synced,
            flush.in_flight_bytes(),
            flush.unflushed_bytes(),
        ));
        let last = std::mem::replace(self, Self { journal, bypass, flushes });
        let is_stuck = (journal.is_some() && journal == last.journal)
            || (bypass.is_some() && bypass == last.bypass)
            || (flushes.is_some() && flushes == last.flushes);
        is_stuck && !store.space.awaits_room()
    }
}

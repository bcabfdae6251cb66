//! Tells a disk that is working from one that has stopped completing writes.

use super::entry::Ticket;
use super::store::Store;

/// Compares a store with how it was at the last look.
#[derive(Default)]
pub struct StallWatch {
    journal: Option<Ticket>,
    flushes: Option<(Ticket, usize, usize)>,
}

impl StallWatch {
    /// Whether the journal or the flushes were waiting for the disk then, and have got nowhere.
    pub fn is_stalled(&mut self, store: &Store) -> bool {
        let (synced, flush) = (store.journal.synced, &store.flush);
        let journal = (synced < store.journal.next_ticket()).then_some(synced);
        // Commits go on for a while beside a stuck flush, until memory is full.
        let flushes = (flush.in_flight_bytes > 0).then_some((
            synced,
            flush.in_flight_bytes,
            flush.unflushed_bytes,
        ));
        let last = std::mem::replace(self, Self { journal, flushes });
        let is_stuck = (journal.is_some() && journal == last.journal)
            || (flushes.is_some() && flushes == last.flushes);
        is_stuck && !store.awaits_room()
    }
}

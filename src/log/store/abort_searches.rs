//! Keeps the latest searches for aborted transactions, for their readers' next fetches.
//!
//! A search reads ahead to the markers of its transactions. Without this, every fetch within a long
//! transaction would read all that again.

use std::collections::VecDeque;

use crate::ids::Offset;
use crate::log::partition::{AbortSearch, LogKey};

const SEARCHES_MAX: usize = 256;
/// A few megabytes, for all searches together.
const ENTRIES_MAX: usize = 1 << 17;

/// A log, and its [version](crate::log::Log::version).
pub type SearchedLog = (LogKey, (u32, u64));

/// The oldest first.
#[derive(Default)]
pub struct AbortSearches(VecDeque<(SearchedLog, AbortSearch)>);

impl AbortSearches {
    /// A search that has nothing before `start`. It is a new one if no other has got that far.
    pub fn take(&mut self, log: SearchedLog, start: Offset) -> AbortSearch {
        let place = self.0.iter().rposition(|(of, search)| *of == log && search.reaches(start));
        let kept = place.and_then(|place| self.0.remove(place));
        let mut search = kept.map_or(AbortSearch::starting_at(start), |(_, search)| search);
        search.forget_below(start);
        search
    }

    pub fn keep(&mut self, log: SearchedLog, search: AbortSearch) {
        self.0.push_back((log, search));
        let mut entries: usize = self.0.iter().map(|(_, search)| search.entries()).sum();
        while self.0.len() > SEARCHES_MAX || entries > ENTRIES_MAX {
            entries -= self.0.pop_front().map_or(0, |(_, search)| search.entries());
        }
    }
}

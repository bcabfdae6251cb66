//! Decides which log has each partition's directory, and on which disk.
//!
//! Several journals may name one directory:
//!
//! - A topic's deletion was cut short, and a later topic has its name.
//! - A [transfer](crate::log::transfer) was cut short, or damage has hidden its end.
//! - A disk has returned, and the node has fetched some of its partitions again meanwhile.
//! - A recovery was interrupted while it passed a log on. It does so when it finds the log's
//!   directory on another disk, because an operator has moved it or the journals were shared.

use std::cmp::Ordering;

use super::replayed_log::ReplayedLog;
use crate::ids::Offset;
use crate::log::partition::{Epochs, Identity};

/// One journal's account of a log.
#[derive(Clone)]
pub struct Claim {
    /// The root that has its checkpoint, and its shard in the last run.
    pub journal: (usize, usize),
    pub identity: Identity,
    /// The version of the metadata with which that root was last in use.
    applied_version: u64,
    /// That root has a directory of its name.
    pub has_directory: bool,
    /// Some of its records are only in its directory.
    needs_directory: bool,
    transfers: u64,
    epochs: Epochs,
    start: Offset,
    end: Offset,
    high_watermark: Offset,
}

impl Claim {
    pub fn new(
        log: &ReplayedLog,
        journal: (usize, usize),
        applied_version: u64,
        has_directory: bool,
    ) -> Self {
        let state = &log.state;
        let journaled: u64 = log.pieces.iter().map(|piece| piece.bytes.len() as u64).sum();
        Self {
            journal,
            identity: state.identity.clone(),
            applied_version,
            has_directory,
            needs_directory: journaled < state.segments.iter().map(|it| it.bytes).sum(),
            transfers: state.transfers,
            epochs: state.epochs.clone(),
            start: state.start,
            end: state.end,
            high_watermark: state.high_watermark,
        }
    }

    /// The greater claim gets the directory.
    ///
    /// The controller may count on the copy that was in use last. So that one loses only to a copy
    /// which has all of its records, and then always does: the controller may be waiting for the
    /// disk that has returned.
    pub fn compare(&self, other: &Self) -> Ordering {
        let rank =
            |it: &Self| (it.identity.created_version, it.has_directory || !it.needs_directory);
        let by_use = self.applied_version.cmp(&other.applied_version);
        // On another disk, a log that was fetched anew counts its transfers from zero.
        let by_transfers = self.transfers.cmp(&other.transfers);
        let on_one_disk =
            if self.journal.0 == other.journal.0 { by_transfers } else { Ordering::Equal };
        rank(self).cmp(&rank(other)).then(on_one_disk).then_with(|| {
            match (self.has_records_of(other, other.end), other.has_records_of(self, self.end)) {
                (true, true) => self
                    .has_directory
                    .cmp(&other.has_directory)
                    .then(by_use.reverse())
                    .then(by_transfers),
                (false, false) => by_use.then(self.epochs.last().cmp(&other.epochs.last())),
                (has_all, is_within) => has_all.cmp(&is_within),
            }
        })
    }

    /// Whether this log agrees with the `other` up to offset `end`, and reaches that far.
    fn has_records_of(&self, other: &Self, end: Offset) -> bool {
        let last = end - 1;
        end <= self.end && (end <= other.start || self.epochs.at(last) == other.epochs.at(last))
    }

    /// Whether no committed record is lost with the files of the `loser`, on another disk, as long
    /// as this log's are whole. An earlier topic need not have been deleted: a restore of the
    /// metadata may have dropped it.
    pub fn replaces(&self, loser: &Self) -> bool {
        self.identity.name == loser.identity.name
            && (loser.end <= self.start
                || self.has_records_of(loser, loser.end)
                || (loser.high_watermark > 0 && self.has_records_of(loser, loser.high_watermark)))
    }
}

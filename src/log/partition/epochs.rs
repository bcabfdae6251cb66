//! Where each leader epoch starts in a log, to find where two logs part (KIP-101, KIP-279).

use crate::ids::{LeaderEpoch, Offset};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Epochs {
    /// Epoch and first offset, both rising. An epoch that wrote nothing is not listed.
    pub(in crate::log) starts: Vec<(i32, Offset)>,
}

/// A log holds nothing of `epoch` or earlier from `end` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochEnd {
    pub epoch: LeaderEpoch,
    pub end: Offset,
}

impl Epochs {
    pub(in crate::log) fn observe(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if self.last().is_none_or(|last| last < epoch) {
            self.starts.push((epoch.0, offset));
        }
    }

    pub(in crate::log) fn truncate(&mut self, end: Offset) {
        self.starts.retain(|&(_, start)| start < end);
    }

    /// Keeps the epoch that wrote `offset`, or the last one: a follower is compared by it.
    pub(in crate::log) fn forget_below(&mut self, offset: Offset) {
        let begun = self.starts.partition_point(|&(_, start)| start <= offset);
        self.starts.drain(..begun.saturating_sub(1));
    }

    pub(in crate::log) fn starts_at(&self, offset: Offset) -> bool {
        self.starts.binary_search_by_key(&offset, |&(_, start)| start).is_ok()
    }

    pub fn first(&self) -> Option<LeaderEpoch> {
        self.starts.first().map(|&(epoch, _)| LeaderEpoch(epoch))
    }

    pub fn last(&self) -> Option<LeaderEpoch> {
        self.starts.last().map(|&(epoch, _)| LeaderEpoch(epoch))
    }

    /// The epoch that wrote `offset`.
    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let after = self.starts.partition_point(|&(_, start)| start <= offset);
        Some(LeaderEpoch(self.starts[after.checked_sub(1)?].0))
    }

    /// The latest epoch up to `asked` (`asked` itself if there is none), and where it ends.
    pub fn end_of(&self, asked: LeaderEpoch, log_end: Offset) -> EpochEnd {
        let after = self.starts.partition_point(|&(epoch, _)| epoch <= asked.0);
        EpochEnd {
            epoch: after.checked_sub(1).map_or(asked, |at| LeaderEpoch(self.starts[at].0)),
            end: self.starts.get(after).map_or(log_end, |&(_, start)| start),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epochs() -> Epochs {
        Epochs { starts: vec![(2, 0), (5, 10), (6, 30)] }
    }

    #[test]
    fn an_epoch_ends_where_the_next_known_one_starts() {
        let end_of = |asked| {
            let found = epochs().end_of(LeaderEpoch(asked), 40);
            (found.epoch.0, found.end)
        };
        assert_eq!(
            [1, 2, 4, 5, 6, 9].map(end_of),
            [(1, 0), (2, 10), (2, 10), (5, 30), (6, 40), (6, 40)]
        );
    }

    #[test]
    fn truncation_forgets_epochs_that_lose_every_record() {
        let mut epochs = epochs();
        epochs.truncate(10);
        assert_eq!(epochs.last(), Some(LeaderEpoch(2)));
        assert_eq!(epochs.at(9), Some(LeaderEpoch(2)));
    }
}

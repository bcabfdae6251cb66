//! What format 2 adds to format 1: the offset below which a log may lack tombstones, its
//! transactions, and its transfers between journals.
//!
//! A commit may hold three more kinds of entry. A checkpoint is that of format 1, followed by a
//! sequence with one [`LogExtension`] for each of its logs. The headers of a `Placed` entry have
//! each marker whole; a log has none before feature level 2.

use serde::{Deserialize, Serialize};

use super::v1::LogName;
use crate::log::partition::{self, AbortedList, LogState, OpenTransaction, Unlisted};

/// The first byte of a [`TombstonesRemoved`], which no entry of format 1 starts with.
pub(super) const TOMBSTONES_REMOVED: u8 = 12;
/// The first byte of the entry that says that a log has transactions. Its [`LogName`] follows.
pub(super) const HAS_TRANSACTIONS: u8 = 13;
/// The first byte of the entry that adopts a log. The log follows as in a checkpoint, and then its
/// [`LogExtension`].
pub(super) const ADOPT: u8 = 14;

#[derive(Serialize, Deserialize)]
pub(super) struct TombstonesRemoved {
    pub log: LogName,
    pub below: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogExtension {
    tombstones_removed_below: i64,
    transactions: Option<Box<Transactions>>,
    transfers: u64,
}

/// The fields mean what those of the struct of the same name in [`log`](crate::log) do.
#[derive(Serialize, Deserialize)]
struct Transactions {
    unstable: Vec<Unstable>,
    last_markers: Vec<(i64, LastMarker)>,
    unreplicated: Vec<UnreplicatedMarker>,
    replicated_end: i64,
    length_max: i64,
    aborted: Vec<Aborted>,
    /// A start, an end and a length.
    unlisted: Option<(i64, i64, i64)>,
    doubt: Option<(i64, i64)>,
    old_damage: Option<(i64, i64)>,
}

#[derive(Serialize, Deserialize)]
struct Unstable {
    producer_id: i64,
    first: i64,
    since_ms: i64,
    is_open: bool,
}

#[derive(Serialize, Deserialize)]
struct LastMarker {
    offset: i64,
    producer_epoch: i16,
    coordinator_epoch: i32,
    seen_ms: i64,
}

#[derive(Serialize, Deserialize)]
struct UnreplicatedMarker {
    producer_id: i64,
    offset: i64,
    first: Option<i64>,
    previous: Option<LastMarker>,
}

#[derive(Serialize, Deserialize)]
struct Aborted {
    producer_id: i64,
    first: i64,
    marker: i64,
}

same_fields!(
    partition::LastMarker,
    LastMarker { offset, producer_epoch, coordinator_epoch, seen_ms }
);
same_fields!(partition::Aborted, Aborted { producer_id, first, marker });

impl LogExtension {
    pub fn of(state: &LogState) -> Self {
        let used = Some(state.transactions()).filter(|it| it.is_used());
        Self {
            tombstones_removed_below: state.tombstones_removed_below,
            transactions: used.map(|it| Box::new(it.into())),
            transfers: state.transfers,
        }
    }

    /// Whether format 1 holds the whole log.
    pub fn is_empty(&self) -> bool {
        self.tombstones_removed_below == 0 && self.transactions.is_none() && self.transfers == 0
    }

    pub fn add_to(self, state: &mut LogState) {
        state.tombstones_removed_below = self.tombstones_removed_below;
        state.transfers = self.transfers;
        state.transactions = self.transactions.map(|record| Box::new((*record).into()));
    }
}

impl From<&partition::Transactions> for Transactions {
    fn from(live: &partition::Transactions) -> Self {
        let unstable =
            live.unstable.values().map(|&OpenTransaction { producer_id, first, since_ms }| {
                let is_open = live.first_offset_of(producer_id) == Some(first);
                Unstable { producer_id, first, since_ms, is_open }
            });
        let unreplicated = live.unreplicated.iter().map(|it| UnreplicatedMarker {
            producer_id: it.producer_id,
            offset: it.offset,
            first: it.first,
            previous: it.previous.as_ref().map(LastMarker::from),
        });
        let AbortedList { listed, unlisted } = &live.aborted;
        Self {
            unstable: unstable.collect(),
            last_markers: live.last_markers.iter().map(|(&id, last)| (id, last.into())).collect(),
            unreplicated: unreplicated.collect(),
            replicated_end: live.replicated_end,
            length_max: live.length_max,
            aborted: listed.iter().map(Aborted::from).collect(),
            unlisted: unlisted.as_ref().map(|it| (it.offsets.start, it.offsets.end, it.length_max)),
            doubt: live.doubt.as_ref().map(|it| (it.start, it.end)),
            old_damage: live.old_damage.as_ref().map(|it| (it.start, it.end)),
        }
    }
}

impl From<Transactions> for partition::Transactions {
    fn from(record: Transactions) -> Self {
        let open = record.unstable.iter().filter(|it| it.is_open);
        let unstable =
            record.unstable.iter().map(|&Unstable { producer_id, first, since_ms, .. }| {
                (first, OpenTransaction { producer_id, first, since_ms })
            });
        let unreplicated =
            record.unreplicated.into_iter().map(|it| partition::UnreplicatedMarker {
                producer_id: it.producer_id,
                offset: it.offset,
                first: it.first,
                previous: it.previous.map(Into::into),
            });
        let unlisted = |(start, end, length_max)| Unlisted { offsets: start..end, length_max };
        Self {
            is_used: true,
            open: open.map(|it| (it.producer_id, it.first)).collect(),
            unstable: unstable.collect(),
            last_markers: record.last_markers.into_iter().map(|(id, it)| (id, it.into())).collect(),
            unreplicated: unreplicated.collect(),
            replicated_end: record.replicated_end,
            length_max: record.length_max,
            aborted: AbortedList {
                listed: record.aborted.into_iter().map(Into::into).collect(),
                unlisted: record.unlisted.map(unlisted),
            },
            doubt: record.doubt.map(|(start, end)| start..end),
            old_damage: record.old_damage.map(|(start, end)| start..end),
        }
    }
}

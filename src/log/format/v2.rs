//! What format 2 adds to format 1: the offset below which a log may lack tombstones.
//!
//! A commit may hold one more kind of entry. A checkpoint is that of format 1, followed by a
//! sequence with one [`LogExtension`] for each of its logs.

use serde::{Deserialize, Serialize};

use super::v1::LogName;

/// The first byte of a [`TombstonesRemoved`], which no entry of format 1 starts with.
pub(super) const TOMBSTONES_REMOVED: u8 = 12;

#[derive(Serialize, Deserialize)]
pub(super) struct TombstonesRemoved {
    pub log: LogName,
    pub below: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogExtension {
    pub tombstones_removed_below: i64,
}

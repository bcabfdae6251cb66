//! Tells a copy of a data directory from the directory itself.
//!
//! A copied file has a new birth time, whatever else the copying keeps. So the identity file holds
//! its own, and those of the folders beside it. A snapshot of a whole file system or block device
//! keeps them too; there only the other nodes can tell.

use std::fs::Metadata;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};

use super::identity::{IDENTITY_FILE, Identity};

/// Nanoseconds since 1970, where the file exists and its file system records it.
pub(super) type BirthTime = Option<u64>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct BirthTimes {
    pub identity: BirthTime,
    pub quorum: BirthTime,
    pub checkpoint: BirthTime,
    pub journal: BirthTime,
}

fn birth_time(file: std::io::Result<Metadata>) -> BirthTime {
    file.ok()?.created().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok()
}

impl BirthTimes {
    pub fn of(directory: &Path, identity: std::io::Result<Metadata>) -> Self {
        let [quorum, checkpoint, journal] = ["quorum", "checkpoint", "journal"]
            .map(|name| birth_time(directory.join(name).metadata()));
        Self { identity: birth_time(identity), quorum, checkpoint, journal }
    }
}

/// What is a copy in one directory.
pub(super) struct Copied {
    /// Its logs may lack what its identity says that the node had applied.
    pub is_snapshot: bool,
    pub has_quorum: bool,
}

pub(super) fn inspect(directory: &Path, identity: &Identity) -> Result<Copied> {
    let noted = &identity.birth_times;
    let found = BirthTimes::of(directory, directory.join(IDENTITY_FILE).metadata());
    let differs =
        |noted: BirthTime, found: BirthTime| noted.zip(found).is_some_and(|(a, b)| a != b);
    let is_copy = differs(noted.identity, found.identity);
    // Recovery would cut every segment back to what that checkpoint knows.
    ensure!(
        is_copy || !differs(noted.checkpoint, found.checkpoint),
        "{:?} has been replaced by a copy, and the rest of the directory has not; put back the \
         folder that this node last used, or restore the whole directory from one backup",
        directory.join("checkpoint")
    );
    Ok(Copied {
        is_snapshot: identity.is_running && (is_copy || differs(noted.journal, found.journal)),
        has_quorum: found.quorum.is_some() && (is_copy || differs(noted.quorum, found.quorum)),
    })
}

//! Tells a copy of a data directory from the directory itself.
//!
//! A copied file has a new birth time, whatever else the copying keeps. So the identity file records
//! its own birth time and those of the folders beside it. A snapshot of a whole file system or block
//! device keeps birth times, and then only the other nodes can tell that it is a copy.

use std::fs::Metadata;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};

use super::identity::{IDENTITY_FILE, Identity};
use crate::checksum::crc32c;

const CHECKPOINT: &str = "checkpoint/base";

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

/// Checksums of `checkpoint/base`, which reveal an older file that was copied over it. The file
/// holds its contents twice, so each half has a checksum and one may be damaged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fingerprint {
    pub half_bytes: u64,
    pub checksums: [u64; 2],
}

impl Fingerprint {
    pub fn of(directory: &Path) -> Option<Self> {
        let bytes = std::fs::read(directory.join(CHECKPOINT)).ok()?;
        Some(Self::in_halves(&bytes, (bytes.len() as u64 / 2).max(1)))
    }

    fn in_halves(bytes: &[u8], half_bytes: u64) -> Self {
        let half = |index| bytes.chunks(half_bytes.max(1) as usize).nth(index).unwrap_or_default();
        Self { half_bytes, checksums: [0, 1].map(|index| crc32c(half(index)).into()) }
    }

    /// False for a file that cannot be read, which recovery reports itself.
    fn is_replaced(&self, directory: &Path) -> bool {
        std::fs::read(directory.join(CHECKPOINT)).is_ok_and(|bytes| {
            let found = Self::in_halves(&bytes, self.half_bytes).checksums;
            found.iter().zip(self.checksums).all(|(&found, noted)| found != noted)
        })
    }
}

/// Which parts of one directory are copies.
pub(super) struct Copied {
    /// It was copied from a running node, so its logs may be older than its identity file says.
    pub is_snapshot: bool,
    pub has_quorum: bool,
}

pub(super) fn inspect(directory: &Path, identity: &Identity) -> Result<Copied> {
    let noted = &identity.birth_times;
    let found = BirthTimes::of(directory, directory.join(IDENTITY_FILE).metadata());
    let differs =
        |noted: BirthTime, found: BirthTime| noted.zip(found).is_some_and(|(a, b)| a != b);
    let is_copy = differs(noted.identity, found.identity);
    // Its partitions would come back empty, and the controller would take them for whole.
    ensure!(
        !identity.has_own_journal || directory.join("checkpoint").exists(),
        "{directory:?} has its {IDENTITY_FILE} but no checkpoint; restore the whole directory, or \
         empty it"
    );
    // Recovery would cut every segment back to what that checkpoint knows.
    ensure!(
        is_copy || !differs(noted.checkpoint, found.checkpoint),
        "{:?} has been replaced by a copy, and the rest of the directory has not; put back the \
         folder that this node last used, or restore the whole directory from one backup",
        directory.join("checkpoint")
    );
    ensure!(
        !identity.checkpoint.is_some_and(|noted| noted.is_replaced(directory)),
        "{:?} is damaged, or is not the one that this node left; put that one back, or restore the \
         whole directory from one backup",
        directory.join(CHECKPOINT)
    );
    Ok(Copied {
        is_snapshot: identity.is_running && (is_copy || differs(noted.journal, found.journal)),
        has_quorum: found.quorum.is_some() && (is_copy || differs(noted.quorum, found.quorum)),
    })
}

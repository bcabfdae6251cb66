//! The reasons why stored data cannot be opened.

use std::io;
use std::path::PathBuf;

use super::Version;
use crate::log::disk::{is_out_of_descriptors, is_out_of_space};
use crate::log::partition::Lsn;

const REMEDY: &str = "Nothing was removed. If every partition here has another replica, move the \
                      data directory aside and start again: the node will fetch them anew";

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("{}: the checkpoint is damaged. {REMEDY}", .0.display())]
    CheckpointDamaged(PathBuf),
    #[error("{}: written in format {}, and this release reads formats up to {}. Nothing was changed; run the Corelane that wrote it, or a later one", .0.display(), .1, Version::LATEST as u32)]
    OtherFormat(PathBuf, u32),
    #[error("{}: journal entry {lsn} had been synced, but is damaged or missing. {REMEDY}", path.display())]
    JournalDamaged { path: PathBuf, lsn: Lsn },
    #[error("{}: no checkpoint knows this partition directory. Move it out of the data directory", .0.display())]
    UnknownDirectory(PathBuf),
    #[error(
        "{0:?} and {1:?} hold the same partition. Keep the whole one, and move the other out of log.dirs"
    )]
    TwoDirectories(PathBuf, PathBuf),
    #[error("{0}{hint}", hint = if is_out_of_space(.0) { NO_ROOM } else { "" })]
    Io(io::Error),
}

impl RecoveryError {
    /// Whether the node's other disks could do without the one that it came from.
    pub(in crate::log) fn is_of_one_disk(&self) -> bool {
        match self {
            Self::CheckpointDamaged(_) | Self::JournalDamaged { .. } => true,
            Self::Io(error) => !is_out_of_descriptors(error),
            Self::OtherFormat(..) | Self::UnknownDirectory(_) | Self::TwoDirectories(..) => false,
        }
    }
}

const NO_ROOM: &str = ". Nothing is lost; free some space on the disk and start again";

impl From<io::Error> for RecoveryError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

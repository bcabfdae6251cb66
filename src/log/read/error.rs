//! The reasons why a read fails.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use crate::ids::Offset;
use crate::log::segment::Boundary;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the log changed during the read")]
    Changed,
    #[error("the records are before the log's start")]
    BeforeStart,
    #[error(
        "{}: offsets {} to {}, at bytes {} to {}, are damaged",
        path.display(), hole.offsets.start, hole.offsets.end - 1, hole.bytes.start, hole.bytes.end - 1
    )]
    Damaged { path: PathBuf, hole: Hole },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A part of a segment that cannot be served.
#[derive(Clone, Debug, PartialEq)]
pub struct Hole {
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
}

impl Hole {
    pub(in crate::log) fn end(&self) -> Boundary {
        Boundary { position: self.bytes.end, offset: self.offsets.end }
    }
}

//! What the journal records. The [format](super::format) says how it is stored.

use super::producers::Producers;
use super::segment::Segment;
use super::state::Identity;
use crate::ids::Offset;

/// An entry's number in its shard's journal, counted from the start of the process.
pub(super) type Ticket = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LogName {
    pub topic: [u8; 16],
    pub index: i32,
}

#[derive(Clone, Debug)]
pub(super) enum Entry {
    Create(Identity),
    /// `len` bytes of batches follow.
    Append {
        log: LogName,
        segment: Offset,
        position: u64,
        len: u32,
        high_watermark: Offset,
    },
    Truncate {
        log: LogName,
        cut: Cut,
    },
    Delete {
        log: LogName,
    },
    /// From here on, the log's records may count as stored before they are synced.
    Relax {
        log: LogName,
    },
    /// Closes the active segment, and starts one at the log's end.
    Roll {
        log: LogName,
    },
    AdvanceStart {
        log: LogName,
        start: Offset,
    },
    /// Drops every record. The next one gets offset `at`.
    Restart {
        log: LogName,
        at: Offset,
    },
    Replace {
        log: LogName,
        with: Replacement,
    },
    /// A damaged segment gives way to a repaired copy.
    Mend {
        log: LogName,
        with: Replacement,
        producers: Producers,
    },
    /// From here on, the log's last block may be rewritten, and torn, with no later entry to say so.
    Bypass {
        log: LogName,
    },
    /// As `Append`, for batches that are synced in their segment with all that precedes them there.
    Placed {
        log: LogName,
        segment: Offset,
        position: u64,
        high_watermark: Offset,
        headers: Vec<u8>,
        /// The segment's partial block after them.
        last_block: Vec<u8>,
    },
    TombstonesRemoved {
        log: LogName,
        below: Offset,
    },
}

impl Entry {
    pub fn log(&self) -> LogName {
        match self {
            Self::Create(identity) => identity.name,
            Self::Append { log, .. }
            | Self::Truncate { log, .. }
            | Self::Delete { log }
            | Self::Relax { log }
            | Self::Roll { log }
            | Self::Bypass { log }
            | Self::Placed { log, .. }
            | Self::AdvanceStart { log, .. }
            | Self::Restart { log, .. }
            | Self::Replace { log, .. }
            | Self::TombstonesRemoved { log, .. }
            | Self::Mend { log, .. } => *log,
        }
    }
}

/// What compaction made of the segments from `segment.base` to `end`. Its draft is synced.
#[derive(Clone, Debug)]
pub(super) struct Replacement {
    pub segment: Segment,
    pub end: Offset,
    pub cleaned_end: Offset,
}

/// The place between two batches at which a log is to end. One below the log's start empties it.
#[derive(Clone, Debug, Default)]
pub struct Cut {
    pub(super) end: Offset,
    pub(super) segment: Offset,
    pub(super) position: u64,
    /// Of the segment's batches before `position`.
    pub(super) offset_sum: u64,
    /// The bytes between the last block boundary and `position`. The next flush rewrites that
    /// block, and could tear it.
    pub(super) last_block: Vec<u8>,
}

//! What the journal records. The parent module says how it is stored.

use crate::ids::Offset;
use crate::log::partition::{Cut, Identity, LogName, Producers, Replacement, SavedLog};

#[derive(Clone, Debug)]
pub enum Entry {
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
    Repair {
        log: LogName,
        with: Replacement,
        producers: Producers,
    },
    /// From here on, the log's last block may be rewritten, and torn, with no later entry to say
    /// so.
    Bypass {
        log: LogName,
    },
    /// As `Append`, for batches that are synced in their segment with all that precedes them there.
    Placed {
        log: LogName,
        segment: Offset,
        position: u64,
        high_watermark: Offset,
        /// A marker is here whole, since only its record has the transaction's outcome.
        headers: Vec<u8>,
        /// The segment's partial block after them.
        last_block: Vec<u8>,
    },
    TombstonesRemoved {
        log: LogName,
        below: Offset,
    },
    /// The log has transactions, though damage may have hidden all their batches from replay.
    HasTransactions {
        log: LogName,
    },
    /// The log comes from another journal. Its files are synced, and hold all of it.
    Adopt(Box<SavedLog>),
}

impl Entry {
    pub fn log(&self) -> LogName {
        match self {
            Self::Create(identity) => identity.name,
            Self::Adopt(log) => log.0.identity.name,
            Self::Append { log, .. }
            | Self::Truncate { log, .. }
            | Self::Delete { log }
            | Self::Relax { log }
            | Self::Roll { log }
            | Self::Bypass { log }
            | Self::HasTransactions { log }
            | Self::Placed { log, .. }
            | Self::AdvanceStart { log, .. }
            | Self::Restart { log, .. }
            | Self::Replace { log, .. }
            | Self::TombstonesRemoved { log, .. }
            | Self::Repair { log, .. } => *log,
        }
    }
}

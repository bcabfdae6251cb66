//! The records of format 1. postcard encodes fields and variants by their position, so nothing here
//! may be added, removed, reordered or given another type. Their meaning is that of the structs of
//! the same names in [`log`](crate::log).

mod convert;

use serde::{Deserialize, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
pub(super) enum Entry<'a> {
    Create(#[serde(borrow)] Identity<'a>),
    Append {
        log: LogName,
        segment: i64,
        position: u64,
        len: u32,
        high_watermark: i64,
    },
    Truncate {
        log: LogName,
        cut: Cut<'a>,
    },
    Delete {
        log: LogName,
    },
    Relax {
        log: LogName,
    },
    Roll {
        log: LogName,
    },
    AdvanceStart {
        log: LogName,
        start: i64,
    },
    Restart {
        log: LogName,
        at: i64,
    },
    Replace {
        log: LogName,
        with: Replacement,
    },
    Repair {
        log: LogName,
        with: Replacement,
        producers: Vec<Producer>,
    },
    Bypass {
        log: LogName,
    },
    Placed {
        log: LogName,
        segment: i64,
        position: u64,
        high_watermark: i64,
        headers: ByteString<'a>,
        last_block: ByteString<'a>,
    },
}

/// Encoded like any slice, but in one copy and not a byte at a time.
#[derive(Deserialize)]
pub(super) struct ByteString<'a>(&'a [u8]);

impl Serialize for ByteString<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogName {
    topic: [u8; 16],
    index: i32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Identity<'a> {
    name: LogName,
    topic_name: &'a str,
    created_version: u64,
    lane: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cut<'a> {
    end: i64,
    segment: i64,
    position: u64,
    offset_sum: u64,
    #[serde(borrow)]
    last_block: ByteString<'a>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Replacement {
    segment: Segment,
    end: i64,
    cleaned_end: i64,
}

#[derive(Serialize, Deserialize)]
struct Segment {
    base: i64,
    revision: u64,
    bytes: u64,
    first_timestamp: i64,
    max_timestamp: i64,
    opened_ms: i64,
    written_ms: i64,
    delete_horizon_ms: Option<i64>,
    has_gaps: bool,
    offset_sum: u64,
    is_damaged: bool,
    index: Option<SavedIndex>,
}

#[derive(Serialize, Deserialize)]
struct SavedIndex {
    len: usize,
    checksum: u32,
    covers_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Producer {
    id: i64,
    epoch: i16,
    next_sequence: i32,
    window: Vec<Written>,
    forgotten_end: Option<i64>,
    seen_ms: i64,
}

#[derive(Serialize, Deserialize)]
struct Written {
    first_sequence: i32,
    last_sequence: i32,
    base: i64,
    end: i64,
    max_timestamp: i64,
}

/// Followed by a sequence of [`Log`].
#[derive(Serialize, Deserialize)]
pub(super) struct BaseHeader {
    run: u64,
    shard_count: usize,
    boot_id: String,
    has_lost_entries: bool,
}

/// Followed by a sequence of [`Log`].
#[derive(Serialize, Deserialize)]
pub(super) struct CheckpointHeader {
    run: u64,
    replay_from: u64,
    has_lost_entries: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Log<'a> {
    #[serde(borrow)]
    identity: Identity<'a>,
    start: i64,
    end: i64,
    high_watermark: i64,
    segments: Vec<Segment>,
    cleaned_end: i64,
    revisions: u64,
    epochs: Vec<(i32, i64)>,
    producers: Vec<Producer>,
    relaxed: bool,
    suspect: bool,
    last_block: ByteString<'a>,
}

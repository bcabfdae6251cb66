//! Encodes and decodes journal entries and checkpoints.
//!
//! Each format has record types of its own, so the structs that the log works with can change
//! freely. A format never changes once it is released: to store something more, add a [`Version`].
//!
//! Everything is written in the oldest format that can hold it. So a node can go back to an earlier
//! release for as long as it keeps no state that needs a later format, which it begins to only
//! after [`Store::allow_format_2`](crate::log::Store::allow_format_2).

/// Converts both ways between a struct and a record that have the same fields.
macro_rules! same_fields {
    ($($live:ident)::+, $record:ident { $($field:ident),+ }) => {
        impl From<&$($live)::+> for $record {
            fn from(live: &$($live)::+) -> Self {
                Self { $($field: live.$field.to_owned()),+ }
            }
        }

        impl From<$record> for $($live)::+ {
            fn from(record: $record) -> Self {
                Self { $($field: record.$field),+ }
            }
        }
    };
}

mod entry;
mod error;
pub mod frame;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::entry::Entry;
pub use self::error::RecoveryError;
use crate::checksum::crc32c_append;
use crate::log::disk::BLOCK_BYTES;
use crate::log::partition::{LogState, Lsn, SavedLog};

/// The header of the base checkpoint, which recovery writes last.
#[derive(Debug)]
pub struct BaseHeader {
    pub run: u64,
    pub shard_count: usize,
    /// While the machine stays up, a write that completed is not lost, synced or not.
    pub boot_id: String,
    /// Journal entries were lost, and the controller has yet to hear of it.
    pub has_lost_entries: bool,
}

/// The header of a shard's checkpoint.
#[derive(Debug)]
pub struct CheckpointHeader {
    pub run: u64,
    pub replay_from: Lsn,
    /// The controller has yet to hear that journal entries were lost.
    pub has_lost_entries: bool,
}

/// The format of one commit or checkpoint, as its envelope states it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    #[default]
    V1 = 1,
    V2 = 2,
}

/// A checkpoint, ready for its envelope.
pub struct Body {
    pub version: Version,
    pub bytes: Vec<u8>,
    /// The CRC-32C of `bytes`.
    pub checksum: u32,
}

impl Version {
    pub const LATEST: Self = Self::V2;

    /// `None` if this release cannot read it.
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::V1, Self::V2].into_iter().find(|&version| version as u32 == number)
    }

    /// The entry at the start of `bytes`, and its length.
    pub fn decode_entry(self, bytes: &[u8]) -> Option<(Entry, usize)> {
        let (entry, rest) = match bytes {
            [v2::TOMBSTONES_REMOVED, record @ ..] if self >= Self::V2 => {
                let (v2::TombstonesRemoved { log, below }, rest) =
                    postcard::take_from_bytes(record).ok()?;
                (Entry::TombstonesRemoved { log: log.into(), below }, rest)
            }
            [v2::HAS_TRANSACTIONS, record @ ..] if self >= Self::V2 => {
                let (log, rest) = postcard::take_from_bytes::<v1::LogName>(record).ok()?;
                (Entry::HasTransactions { log: log.into() }, rest)
            }
            [v2::ADOPT, record @ ..] if self >= Self::V2 => {
                let ((log, extension), rest) =
                    postcard::take_from_bytes::<(v1::Log, v2::LogExtension)>(record).ok()?;
                let mut log = SavedLog::from(log);
                extension.add_to(&mut log.0);
                (log.0.has_ordered_segments().then(|| Entry::Adopt(log.into()))?, rest)
            }
            _ => postcard::take_from_bytes::<v1::Entry>(bytes)
                .map(|(record, rest)| (record.into(), rest))
                .ok()?,
        };
        Some((entry, bytes.len() - rest.len()))
    }

    pub fn decode_base(self, body: &[u8]) -> Option<(BaseHeader, Vec<SavedLog>)> {
        self.decode_logs::<v1::BaseHeader, _>(body)
    }

    pub fn decode_checkpoint(self, body: &[u8]) -> Option<(CheckpointHeader, Vec<SavedLog>)> {
        self.decode_logs::<v1::CheckpointHeader, _>(body)
    }

    fn decode_logs<R: DeserializeOwned, H: From<R>>(
        self,
        body: &[u8],
    ) -> Option<(H, Vec<SavedLog>)> {
        let ((header, logs), rest) = postcard::take_from_bytes::<(R, Vec<v1::Log>)>(body).ok()?;
        let mut logs: Vec<_> = logs.into_iter().map(SavedLog::from).collect();
        if self >= Self::V2 {
            let extensions: Vec<v2::LogExtension> = postcard::from_bytes(rest).ok()?;
            (extensions.len() == logs.len()).then_some(())?;
            for ((state, _), extension) in logs.iter_mut().zip(extensions) {
                extension.add_to(state);
            }
        }
        Some((header.into(), logs))
    }
}

fn append(record: &impl Serialize, buffer: &mut Vec<u8>) {
    *buffer =
        postcard::to_extend(record, std::mem::take(buffer)).expect("a vector takes every write");
}

/// Adds the entry to `buffer`, and returns the format that its commit needs. The records of
/// appends borrow all that they hold.
pub fn encode_entry(entry: &Entry, buffer: &mut Vec<u8>) -> Version {
    match *entry {
        Entry::TombstonesRemoved { ref log, below } => {
            let record = v2::TombstonesRemoved { log: log.into(), below };
            append(&(v2::TOMBSTONES_REMOVED, record), buffer);
        }
        Entry::HasTransactions { ref log } => {
            append(&(v2::HAS_TRANSACTIONS, v1::LogName::from(log)), buffer);
        }
        Entry::Adopt(ref log) => {
            let (state, last_block) = (&log.0, &log.1[..]);
            let record = (v1::Log::from((state, last_block)), v2::LogExtension::of(state));
            append(&(v2::ADOPT, record), buffer);
        }
        _ => {
            append(&v1::Entry::try_from(entry).expect("format 1 has all other entries"), buffer);
            return Version::V1;
        }
    }
    Version::V2
}

pub fn encode_base(header: &BaseHeader, logs: &[SavedLog]) -> Body {
    CheckpointEncoder::with_header(&v1::BaseHeader::from(header), logs.len(), 0).encode_all(logs)
}

pub fn encode_checkpoint(header: &CheckpointHeader, logs: &[SavedLog]) -> Body {
    CheckpointEncoder::new(header, logs.len(), 0).encode_all(logs)
}

/// Encodes and checksums one log at a time, so that no step is long.
pub struct CheckpointEncoder {
    body: Body,
    extensions: Vec<v2::LogExtension>,
}

impl CheckpointEncoder {
    /// For `count` logs, which took `last_bytes` the last time.
    pub fn new(header: &CheckpointHeader, count: usize, last_bytes: usize) -> Self {
        Self::with_header(&v1::CheckpointHeader::from(header), count, last_bytes)
    }

    fn with_header(header: &impl Serialize, count: usize, last_bytes: usize) -> Self {
        // Growing would copy it all in one step, and pages that are never touched cost nothing.
        let bytes = Vec::with_capacity(last_bytes + count * BLOCK_BYTES);
        let mut body = Body { version: Version::V1, bytes, checksum: 0 };
        body.append(&(header, count));
        Self { body, extensions: Vec::with_capacity(count) }
    }

    pub fn push(&mut self, state: &LogState, last_block: &[u8]) {
        self.body.append(&v1::Log::from((state, last_block)));
        self.extensions.push(v2::LogExtension::of(state));
    }

    pub fn finish(mut self) -> Body {
        if !self.extensions.iter().all(v2::LogExtension::is_empty) {
            self.body.version = Version::V2;
            self.body.append(&self.extensions);
        }
        self.body
    }

    fn encode_all(mut self, logs: &[SavedLog]) -> Body {
        logs.iter().for_each(|(state, last_block)| self.push(state, last_block));
        self.finish()
    }
}

impl Body {
    fn append(&mut self, record: &impl Serialize) {
        let start = self.bytes.len();
        append(record, &mut self.bytes);
        self.checksum = crc32c_append(self.checksum, &self.bytes[start..]);
    }
}

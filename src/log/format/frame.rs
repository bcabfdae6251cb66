//! The checksummed envelopes of journal commits and of checkpoint files.

use std::path::Path;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Body, RecoveryError, Version};
use crate::checksum::{crc32c, crc32c_combine};
use crate::log::disk::gather;

pub const JOURNAL_MAGIC: [u8; 4] = *b"CLJN";
pub const CHECKPOINT_MAGIC: [u8; 4] = *b"CLCP";

/// The same in every format, so that any release can tell a later format from damage.
#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Envelope {
    magic: [u8; 4],
    /// CRC-32C of everything after this field, to the end of the body.
    checksum: U32,
    version: U32,
    body_bytes: U32,
}

const CHECKED_FROM: usize = 8;

impl Envelope {
    /// Its checksum is yet to be set.
    fn new((magic, version): ([u8; 4], Version), body_bytes: usize) -> Self {
        let body_bytes = u32::try_from(body_bytes).expect("a frame is far below 4 GiB").into();
        Self { magic, checksum: 0.into(), version: (version as u32).into(), body_bytes }
    }

    pub fn of_checkpoint(body: &Body) -> Self {
        let envelope = Self::new((CHECKPOINT_MAGIC, body.version), body.bytes.len());
        let own = crc32c(&envelope.as_bytes()[CHECKED_FROM..]);
        let checksum = crc32c_combine(own, body.checksum, body.bytes.len());
        Self { checksum: checksum.into(), ..envelope }
    }

    /// The format of an intact envelope in the file at `path`.
    pub fn version(&self, path: &Path) -> Result<Version, RecoveryError> {
        let number = self.version.get();
        Version::from_number(number).ok_or_else(|| RecoveryError::OtherFormat(path.into(), number))
    }
}

/// The start of a journal frame's body; its entries follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CommitHeader {
    /// Drawn at random for each start of the process. Neither a recycled file's old frames nor a
    /// record made to look like a frame can have it.
    pub run: U64,
    pub first_lsn: U64,
    pub end_lsn: U64,
    /// Every entry below this was synced before this frame was written.
    pub synced_lsn: U64,
}

/// Fills `buffer` with an envelope, the `body` and padding.
pub fn seal<'a>(
    buffer: &mut [u8],
    (magic, version): ([u8; 4], Version),
    body: impl Iterator<Item = &'a [u8]>,
) {
    let mut body_bytes = 0;
    gather(&mut buffer[size_of::<Envelope>()..], body.inspect(|part| body_bytes += part.len()));
    let sealed = &mut buffer[..size_of::<Envelope>() + body_bytes];
    let envelope = Envelope::new((magic, version), body_bytes);
    sealed[..size_of::<Envelope>()].copy_from_slice(envelope.as_bytes());
    let checksum = crc32c(&sealed[CHECKED_FROM..]);
    sealed[magic.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
}

/// The envelope at the start of `bytes` and its body, if they are whole and intact.
pub fn open(bytes: &[u8], magic: [u8; 4]) -> Option<(&Envelope, &[u8])> {
    let (envelope, rest) = Envelope::ref_from_prefix(bytes).ok()?;
    let body =
        rest.get(..envelope.body_bytes.get() as usize).filter(|_| envelope.magic == magic)?;
    let checked = &bytes[CHECKED_FROM..size_of::<Envelope>() + body.len()];
    (crc32c(checked) == envelope.checksum.get()).then_some((envelope, body))
}

/// The length that the envelope at the start of `bytes` gives for itself and its body, unchecked.
pub fn claimed_len(bytes: &[u8]) -> usize {
    let body_bytes = Envelope::ref_from_prefix(bytes).map_or(0, |(e, _)| e.body_bytes.get());
    size_of::<Envelope>() + body_bytes as usize
}

/// The header and entries at the start of `bytes`, unchecked, if they claim to be of this `run`.
pub fn peek_commit(bytes: &[u8], run: u64) -> Option<(CommitHeader, &[u8])> {
    let body = bytes.get(size_of::<Envelope>()..claimed_len(bytes))?;
    let (header, entries) = CommitHeader::read_from_prefix(body).ok()?;
    (bytes.starts_with(&JOURNAL_MAGIC) && header.run == run).then_some((header, entries))
}

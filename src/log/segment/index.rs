//! A sparse map from offsets and times to positions in one segment.
//!
//! It may have gaps: a reader scans forward from the nearest entry and fills them in as it goes,
//! which is also how a lost or damaged index file is rebuilt.

use zerocopy::little_endian::{I64, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::checksum::crc32c;
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

/// Entries are about this far apart: 512 KiB of index for a 1 GiB segment.
pub const INTERVAL_BYTES: u64 = 64 * 1024;

/// One entry of the index: where a batch starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Mark {
    offset: I64,
    position: U64,
    max_timestamp_before: I64,
    offset_sum: U64,
}

impl Mark {
    pub fn new(offset: Offset, position: u64, max_timestamp_before: i64, offset_sum: u64) -> Self {
        Self {
            offset: offset.into(),
            position: position.into(),
            max_timestamp_before: max_timestamp_before.into(),
            offset_sum: offset_sum.into(),
        }
    }

    /// This place, now that `batch` is known to start there.
    pub fn at(self, batch: &BatchHeader) -> Self {
        Self { offset: batch.base_offset().into(), ..self }
    }

    /// The place after `batch`, which starts here.
    pub fn after(self, batch: &BatchHeader) -> Self {
        Self::new(
            batch.next_offset(),
            self.position() + batch.total_bytes() as u64,
            self.max_timestamp_before().max(batch.max_timestamp()),
            self.offset_sum().wrapping_add(batch.base_offset() as u64),
        )
    }

    /// The wrapping sum of the base offsets of the segment's earlier batches.
    pub fn offset_sum(&self) -> u64 {
        self.offset_sum.get()
    }

    /// No batch from here on holds an earlier offset.
    pub fn offset(&self) -> Offset {
        self.offset.get()
    }

    pub fn position(&self) -> u64 {
        self.position.get()
    }

    /// No earlier batch of the segment has a later timestamp.
    pub fn max_timestamp_before(&self) -> i64 {
        self.max_timestamp_before.get()
    }
}

/// What an index file must hold. The checkpoint keeps this, so a stale file is never believed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SavedIndex {
    pub len: usize,
    pub checksum: u32,
    /// Marks from here on were cut from the segment, or are not in the file yet.
    pub covers_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Index {
    pub saved: Option<SavedIndex>,
    marks: Vec<Mark>,
    file_is_loaded: bool,
}

impl Index {
    /// An index whose marks are all still to be read from its file, if it has one.
    pub fn in_file(saved: Option<SavedIndex>) -> Self {
        Self { saved, ..Self::default() }
    }

    /// Adds a mark past all others, if it is far enough from the last.
    pub fn push(&mut self, mark: Mark) {
        if mark.position() >= self.marks.last().map_or(0, Mark::position) + INTERVAL_BYTES {
            self.marks.push(mark);
        }
    }

    /// Adds a mark anywhere, if it is far enough from the one before.
    pub fn insert(&mut self, mark: Mark) {
        let at = self.marks.partition_point(|known| known.position() <= mark.position());
        if mark.position() >= self.marks[..at].last().map_or(0, Mark::position) + INTERVAL_BYTES {
            self.marks.insert(at, mark);
        }
    }

    /// The last mark for which `is_before` holds; it must hold for a prefix of them.
    pub fn last_where(&self, is_before: impl Fn(&Mark) -> bool) -> Option<Mark> {
        self.marks[..self.marks.partition_point(is_before)].last().copied()
    }

    pub fn first_after(&self, position: u64) -> Option<Mark> {
        self.marks.get(self.marks.partition_point(|mark| mark.position() <= position)).copied()
    }

    pub fn truncate(&mut self, position: u64) {
        self.marks.retain(|mark| mark.position() < position);
        if let Some(saved) = &mut self.saved {
            saved.covers_bytes = saved.covers_bytes.min(position);
        }
    }

    /// The file that is still to be read, if any.
    pub fn unloaded(&self) -> Option<SavedIndex> {
        self.saved.filter(|_| !self.file_is_loaded)
    }

    /// Takes in the index file's bytes, or forgets the file if they are not the expected ones.
    pub fn load(&mut self, file: &[u8]) {
        let Some(saved) = self.unloaded() else { return };
        self.file_is_loaded = true;
        let intact = file.len() == saved.len && crc32c(file) == saved.checksum;
        match <[Mark]>::ref_from_bytes(file) {
            Ok(marks) if intact => {
                self.marks.extend(marks.iter().filter(|mark| mark.position() < saved.covers_bytes));
                self.marks.sort_by_key(Mark::position);
                self.marks.dedup_by_key(|mark| mark.position());
            }
            _ => self.saved = None,
        }
    }

    pub fn to_file(&self) -> Vec<u8> {
        self.marks.as_bytes().to_vec()
    }

    pub fn mark_saved(&mut self, file: &[u8], covers_bytes: u64) {
        self.saved = Some(SavedIndex { len: file.len(), checksum: crc32c(file), covers_bytes });
        self.file_is_loaded = true;
    }

    /// Frees the marks of a segment whose file holds them all.
    pub fn unload(&mut self) {
        self.marks = Vec::new();
        self.file_is_loaded = false;
    }
}

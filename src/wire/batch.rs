//! The header of a record batch (format 2), read and stamped in place.

use zerocopy::big_endian::{I16, I32, I64, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use super::compression::Codec;
use crate::checksum::crc32c;
use crate::ids::{LeaderEpoch, Offset};

pub const HEADER_BYTES: usize = 61;
/// The base offset and the length field, which the length does not count.
pub(super) const PREFIX_BYTES: usize = 12;
pub(super) const MAGIC: u8 = 2;
/// The checksum starts at the attributes, so stamping an offset and an epoch leaves it valid.
pub(super) const CHECKSUM_FROM: usize = 21;

pub(super) const CODEC_MASK: i16 = 0b111;
pub(super) const LOG_APPEND_TIME: i16 = 1 << 3;
pub(super) const TRANSACTIONAL: i16 = 1 << 4;
pub(super) const CONTROL: i16 = 1 << 5;
pub(super) const DELETE_HORIZON: i16 = 1 << 6;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct BatchHeader {
    pub(super) base_offset: I64,
    pub(super) length: I32,
    pub(super) leader_epoch: I32,
    pub(super) magic: u8,
    pub(super) checksum: U32,
    pub(super) attributes: I16,
    pub(super) last_offset_delta: I32,
    pub(super) base_timestamp: I64,
    pub(super) max_timestamp: I64,
    pub(super) producer_id: I64,
    pub(super) producer_epoch: I16,
    pub(super) base_sequence: I32,
    pub(super) record_count: I32,
}

const _: () = assert!(size_of::<BatchHeader>() == HEADER_BYTES);

impl BatchHeader {
    /// The header at the start of `bytes`, unless they are too short for one or its length field
    /// is impossible. The records behind it need not be there.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Option<&Self> {
        let (header, _) = Self::ref_from_prefix(bytes).ok()?;
        (header.length.get() >= (HEADER_BYTES - PREFIX_BYTES) as i32).then_some(header)
    }

    pub(super) fn of_mut(batch: &mut [u8]) -> &mut Self {
        Self::mut_from_prefix(batch).expect("a batch starts with a whole header").0
    }

    pub fn base_offset(&self) -> Offset {
        self.base_offset.get()
    }

    /// Wraps rather than panics, since a header may be read before it has been checked.
    pub fn last_offset(&self) -> Offset {
        self.base_offset().wrapping_add(self.last_offset_delta.get().into())
    }

    pub fn next_offset(&self) -> Offset {
        self.last_offset().wrapping_add(1)
    }

    /// The size of the whole batch, this header included.
    pub fn total_bytes(&self) -> usize {
        PREFIX_BYTES + self.length.get() as u32 as usize
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        LeaderEpoch(self.leader_epoch.get())
    }

    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp.get()
    }

    pub fn record_count(&self) -> i32 {
        self.record_count.get()
    }

    /// Whether the offsets of a batch whose checksum fails can still be believed.
    pub fn is_plausible(&self) -> bool {
        let count = self.record_count();
        self.magic == MAGIC && count > 0 && self.last_offset_delta.get() == count - 1
    }

    /// Negative unless the producer is idempotent.
    pub fn producer_id(&self) -> i64 {
        self.producer_id.get()
    }

    pub fn producer_epoch(&self) -> i16 {
        self.producer_epoch.get()
    }

    pub fn base_sequence(&self) -> i32 {
        self.base_sequence.get()
    }

    /// Sequences wrap from `i32::MAX` to 0. A batch without one gives -1.
    pub fn last_sequence(&self) -> i32 {
        match self.base_sequence() {
            ..0 => -1,
            base => base.wrapping_add(self.last_offset_delta.get()) & i32::MAX,
        }
    }

    /// `None` for a codec number that Kafka has not assigned, which no validated batch has.
    pub fn codec(&self) -> Option<Codec> {
        Codec::from_id(self.attributes.get() & CODEC_MASK)
    }

    /// Whether the broker's clock, in the max timestamp, stands for every record's timestamp.
    pub fn has_log_append_time(&self) -> bool {
        self.attributes.get() & LOG_APPEND_TIME != 0
    }

    /// When compaction may drop the batch's tombstones. It stands in for the base timestamp.
    pub fn delete_horizon_ms(&self) -> Option<i64> {
        (self.attributes.get() & DELETE_HORIZON != 0).then(|| self.base_timestamp.get())
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes.get() & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes.get() & CONTROL != 0
    }

    /// False for a marker, and for a batch that compaction has emptied, whose marker may be gone.
    pub fn has_transactional_records(&self) -> bool {
        self.is_transactional() && !self.is_control() && self.record_count() > 0
    }
}

/// Each whole batch in `bytes` with its header, up to the first that is cut short or impossible.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = (&BatchHeader, &[u8])> {
    std::iter::from_fn(move || {
        let header = BatchHeader::peek(bytes)?;
        let (batch, rest) = bytes.split_at_checked(header.total_bytes())?;
        bytes = rest;
        Some((header, batch))
    })
}

/// Whether `batch` is exactly one batch of format 2 with the checksum that its header states.
pub fn checksum_holds(batch: &[u8]) -> bool {
    BatchHeader::peek(batch).is_some_and(|header| {
        header.magic == MAGIC
            && header.total_bytes() == batch.len()
            && header.checksum.get() == crc32c(&batch[CHECKSUM_FROM..])
    })
}

/// Gives a batch its place in the log.
pub fn stamp(batch: &mut [u8], base: Offset, epoch: LeaderEpoch) {
    let header = BatchHeader::of_mut(batch);
    header.base_offset.set(base);
    header.leader_epoch.set(epoch.0);
}

/// Sets the length and the checksum to match the batch's bytes.
pub(super) fn seal(batch: &mut [u8]) {
    let length = i32::try_from(batch.len() - PREFIX_BYTES).expect("a batch is below 2 GiB");
    let checksum = crc32c(&batch[CHECKSUM_FROM..]);
    let header = BatchHeader::of_mut(batch);
    header.length.set(length);
    header.checksum.set(checksum);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::records::BatchBuilder;

    fn batch(base_sequence: i32, count: i64) -> Vec<u8> {
        let mut builder = BatchBuilder::new(Codec::None);
        builder.producer(7, 1, base_sequence);
        for timestamp in 0..count {
            builder.push(timestamp, None, Some(b"value"), &[]);
        }
        builder.finish().to_vec()
    }

    #[test]
    fn stamping_moves_the_offsets_and_keeps_the_checksum() {
        let mut batch = batch(0, 3);
        stamp(&mut batch, 40, LeaderEpoch(5));
        let header = BatchHeader::peek(&batch).unwrap();
        assert_eq!(
            (header.base_offset(), header.last_offset(), header.next_offset()),
            (40, 42, 43)
        );
        assert_eq!(header.leader_epoch(), LeaderEpoch(5));
        assert!(checksum_holds(&batch));
    }

    #[test]
    fn damage_outside_the_stamp_fails_the_checksum() {
        let batch = batch(0, 2);
        for at in (8..12).chain(16..batch.len()) {
            let mut damaged = batch.clone();
            damaged[at] ^= 1;
            assert!(!checksum_holds(&damaged), "byte {at}");
        }
    }

    #[test]
    fn sequences_wrap_to_zero() {
        let last = |base| BatchHeader::peek(&batch(base, 3)).unwrap().last_sequence();
        assert_eq!([last(-1), last(4), last(i32::MAX - 2), last(i32::MAX)], [-1, 6, i32::MAX, 1]);
    }

    #[test]
    fn iteration_stops_at_a_partial_batch_or_padding() {
        let whole = [batch(0, 1), batch(1, 2)].concat();
        assert_eq!(batches(&whole[..whole.len() - 1]).count(), 1);
        assert_eq!(batches(&[whole, vec![0; 100]].concat()).count(), 2);
    }
}

//! The append with which `corelane mirror` writes batches at their own offsets.
//!
//! It is a Produce request whose `acks` is [`ACKS`], which any other broker refuses. A partition's
//! records are any number of whole batches, and then the offset that they follow, as an `i64`.
//! Without that offset, a request that was lost would look like a gap that compaction has left.

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, CorruptMessage, InvalidRecord};

use super::batch::{self, BatchHeader, batches, checksum_holds};
use super::marker::Marker;
use super::rewrite;
use super::validate::Rejection;
use crate::ids::Offset;

/// Waits for the same replicas as `acks=all`.
pub const ACKS: i16 = -100;
/// Far above any real offset, and far below where a sum of two would overflow.
const OFFSET_MAX: Offset = 1 << 61;
/// The top byte of each copied producer id. No cluster issues ids that high.
const PRODUCER_ID_PREFIX: i64 = b'm' as i64;
const PRODUCER_ID_BITS: u32 = 56;

/// Whether `id` is of a producer in another cluster. It can never write here, so a partition keeps
/// nothing of it but its open transaction.
#[inline]
pub fn is_copied_producer(id: i64) -> bool {
    id >> PRODUCER_ID_BITS == PRODUCER_ID_PREFIX
}

/// The id that a producer of the source has in a copy.
pub fn copied_producer(id: i64) -> i64 {
    PRODUCER_ID_PREFIX << PRODUCER_ID_BITS | id & ((1 << PRODUCER_ID_BITS) - 1)
}

/// Adds a batch of the source to `run`, under a producer id that no producer here can have. False
/// if the batch is damaged.
pub fn push_batch(run: &mut Vec<u8>, header: &BatchHeader, batch: &[u8]) -> bool {
    if !checksum_holds(batch) {
        return false;
    }
    let (start, id) = (run.len(), header.producer_id());
    if header.is_control() && Marker::of(batch).is_none() {
        // Kafka's compaction leaves such a batch of a marker.
        run.extend(rewrite::emptied(header));
        return true;
    }
    run.extend_from_slice(batch);
    if id >= 0 {
        BatchHeader::of_mut(&mut run[start..]).producer_id.set(copied_producer(id));
        batch::seal(&mut run[start..]);
    }
    true
}

/// One partition's batches in such a request.
pub struct Run<'a> {
    /// The source has no batch between this offset and the first of these.
    pub follows: Offset,
    pub batches: &'a [u8],
}

impl<'a> Run<'a> {
    pub fn encode(mut batches: Vec<u8>, follows: Offset) -> Bytes {
        batches.extend(follows.to_be_bytes());
        batches.into()
    }

    /// Checks the batches' headers and checksums. The source has checked their records.
    pub fn decode(records: &'a [u8]) -> Result<Self, Rejection> {
        let Some((bytes, follows)) = records.split_last_chunk() else {
            return Err(refusal(InvalidRecord, "a mirror's batches must end with an offset"));
        };
        let follows = Offset::from_be_bytes(*follows);
        let (mut end, mut length) = (follows.max(0), 0);
        for (header, batch) in batches(bytes) {
            if !checksum_holds(batch) {
                return Err(refusal(CorruptMessage, "a batch's checksum does not match its bytes"));
            }
            if let Some(fault) = fault_of(header, batch, end) {
                return Err(refusal(InvalidRecord, fault));
            }
            (end, length) = (header.next_offset(), length + batch.len());
        }
        if length != bytes.len() {
            return Err(refusal(InvalidRecord, "a mirror must send whole batches of format 2"));
        }
        Ok(Self { follows, batches: bytes })
    }
}

fn fault_of(header: &BatchHeader, batch: &[u8], end: Offset) -> Option<&'static str> {
    let (base, last) = (header.base_offset(), header.last_offset());
    let has_producer = header.producer_id() >= 0 || header.is_transactional();
    Some(if !(end <= base && base <= last && last < OFFSET_MAX) {
        "a mirror's offsets must rise, and stay below 2^61"
    } else if !(0..=last - base + 1).contains(&header.record_count().into()) {
        "a batch counts more records than it has offsets"
    } else if header.codec().is_none() {
        "a batch names an unknown compression codec"
    } else if has_producer && !is_copied_producer(header.producer_id()) {
        "a mirror's producer ids must lie in the range that is kept for them"
    } else if header.is_control() && !(header.is_transactional() && is_marker(header, batch)) {
        "a control batch must be a transaction's marker"
    } else {
        return None;
    })
}

/// A compressed one could take long to expand, and no broker writes one.
fn is_marker(header: &BatchHeader, batch: &[u8]) -> bool {
    header.codec() == Some(batch::Codec::None) && Marker::of(batch).is_some()
}

pub fn refusal(error: ResponseError, message: impl Into<String>) -> Rejection {
    Rejection { message: Some(message.into()), ..error.into() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::LeaderEpoch;
    use crate::wire::records::{BatchBuilder, Codec};

    fn at(base: Offset, batch: &[u8]) -> Vec<u8> {
        let mut batch = batch.to_vec();
        batch::stamp(&mut batch, base, LeaderEpoch(9));
        batch
    }

    fn copied(batch: &[u8]) -> Vec<u8> {
        let mut run = Vec::new();
        assert!(push_batch(&mut run, BatchHeader::peek(batch).unwrap(), batch));
        run
    }

    fn error_of(batches: &[&[u8]], follows: Offset) -> Option<ResponseError> {
        Run::decode(&Run::encode(batches.concat(), follows)).err().map(|it| it.error)
    }

    #[test]
    fn a_run_may_have_gaps_and_markers_but_no_overlap_or_foreign_producer() {
        let mut builder = BatchBuilder::new(Codec::Lz4);
        let own = at(5, &builder.producer(7, 0, 0).push(0, None, None, &[]).finish());
        let marker =
            Marker { producer_id: 7, producer_epoch: 0, coordinator_epoch: 0, commits: false };
        let (data, marker) = (copied(&own), copied(&at(9, &marker.to_batch(0))));
        assert!(is_copied_producer(Marker::of(&marker).unwrap().producer_id));
        assert_eq!(copied(&data), data);
        assert_eq!([error_of(&[&data, &marker], 2), error_of(&[], 0)], [None, None]);
        for (batches, follows) in [
            (&[&data[..]][..], 6),
            (&[&marker, &data], 0),
            (&[&own], 0),
            (&[&data[..data.len() - 1]], 0),
            (&[&at(-1, &data)], -5),
            (&[&at(Offset::MAX, &data)], 0),
        ] {
            assert_eq!(error_of(batches, follows), Some(InvalidRecord));
        }
        assert!(Run::decode(&[0; 7]).is_err());
    }

    #[test]
    fn a_damaged_batch_is_not_given_a_new_checksum() {
        let mut builder = BatchBuilder::new(Codec::None);
        let mut batch = builder.producer(7, 0, 0).push(0, None, None, &[]).finish().to_vec();
        *batch.last_mut().unwrap() ^= 1;
        assert!(!push_batch(&mut Vec::new(), BatchHeader::peek(&batch).unwrap(), &batch));
        assert_eq!(error_of(&[&batch], 0), Some(CorruptMessage));
    }
}

//! Makes a batch from another, with the same offsets, epoch and sequence numbers.

use std::ops::ControlFlow;

use zerocopy::IntoBytes;

use super::batch::{
    self, BatchHeader, CODEC_MASK, CONTROL, Codec, DELETE_HORIZON, HEADER_BYTES, TRANSACTIONAL,
};
pub use super::compression::Levels;
use super::compression::{compress, with_expanded};
use super::records::{RecordsError, for_each_record, put_record};

fn assemble(mut header: BatchHeader, codec: Codec, levels: Levels, plain: &[u8]) -> Vec<u8> {
    header.attributes.set(header.attributes.get() & !CODEC_MASK | codec as i16);
    let mut batch = header.as_bytes().to_vec();
    compress(codec, levels, plain, &mut batch);
    batch::seal(&mut batch);
    batch
}

fn header_and_codec(batch: &[u8]) -> Result<(BatchHeader, Codec), RecordsError> {
    let header = BatchHeader::peek(batch).ok_or(RecordsError::Truncated)?;
    Ok((*header, header.codec().ok_or(RecordsError::UnknownCodec)?))
}

/// The same records in another codec.
pub fn recompress(batch: &[u8], to: Codec, levels: Levels) -> Result<Vec<u8>, RecordsError> {
    let (header, from) = header_and_codec(batch)?;
    Ok(with_expanded(from, &batch[HEADER_BYTES..], |plain| assemble(header, to, levels, plain))?)
}

/// The batch with only the records whose verdict is true, and with this delete horizon.
pub fn retain(
    batch: &[u8],
    verdicts: &[bool],
    delete_horizon_ms: Option<i64>,
    levels: Levels,
) -> Result<Vec<u8>, RecordsError> {
    let (mut header, codec) = header_and_codec(batch)?;
    if let Some(horizon) = delete_horizon_ms {
        header.attributes.set(header.attributes.get() | DELETE_HORIZON);
        header.base_timestamp.set(horizon);
    }
    let (mut plain, mut verdicts) = (Vec::new(), verdicts.iter());
    let (mut count, mut max_timestamp) = (0, -1);
    for_each_record(batch, |record| {
        if verdicts.next() == Some(&true) {
            let timestamp_delta = record.timestamp.wrapping_sub(header.base_timestamp.get());
            let deltas = (record.offset - header.base_offset(), timestamp_delta);
            put_record(&mut plain, deltas, record.key, record.value, record.headers);
            (count, max_timestamp) = (count + 1, record.timestamp.max(max_timestamp));
        }
        ControlFlow::Continue(())
    })?;
    header.record_count.set(count);
    header.max_timestamp.set(max_timestamp);
    Ok(assemble(header, codec, levels, &plain))
}

/// The header alone, as a batch of no records.
pub fn emptied(header: &BatchHeader) -> Vec<u8> {
    let mut header = BatchHeader { record_count: 0.into(), base_timestamp: (-1).into(), ..*header };
    header.attributes.set(header.attributes.get() & !DELETE_HORIZON);
    // Sarama fails on a control batch that has no record.
    if header.is_control() {
        header.attributes.set(header.attributes.get() & !(CONTROL | TRANSACTIONAL));
        (header.producer_id, header.producer_epoch) = ((-1).into(), (-1).into());
    }
    assemble(header, Codec::None, Levels::DEFAULT, &[])
}

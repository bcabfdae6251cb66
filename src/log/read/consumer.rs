//! Reads for consumers, which leave out the batches that compaction has emptied.
//!
//! Some clients move on only by the offsets of the records that they get. A reply without one that
//! is new to them makes them ask for the same offset for ever. Others rely on a batch's header to
//! reach the log's end, so the last empty batch is sent if no record follows it.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::error::ReadError;
use super::log_reader::LogReader;
use super::segment_reader::COLD_READ_EXTRA_BYTES;
use crate::ids::Offset;
use crate::log::partition::{Limit, Records, has_every_record};
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::records::for_each_record;
use crate::wire::rewrite;

/// For a batch that ends after `from`.
fn has_record_from(header: &BatchHeader, batch: &[u8], from: Offset) -> bool {
    if header.base_offset() >= from || has_every_record(header) {
        return header.record_count() > 0;
    }
    let mut is_found = false;
    let decoded = for_each_record(batch, |record| {
        is_found = record.offset >= from;
        if is_found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    is_found || decoded.is_err()
}

/// As [`Records::take`], but only batches with a record for the consumer. Returns the last batch,
/// if it got to the end of `source` or to that of `limit` without taking any.
fn take_records(
    records: &mut Records,
    source: &Bytes,
    from: Offset,
    limit: Limit,
) -> Option<BatchHeader> {
    let (mut run, mut skipped) = (0..0, None);
    for (header, batch) in batches(source).take_while(|(h, _)| h.next_offset() <= limit.end) {
        if has_record_from(header, batch, from) {
            (run.end, skipped) = (run.end + batch.len(), None);
            continue;
        }
        if !records.take(&source.slice(run.clone()), from, limit) {
            return None;
        }
        (run, skipped) = (run.end + batch.len()..run.end + batch.len(), Some(*header));
    }
    records.take(&source.slice(run), from, limit);
    skipped.filter(|_| records.len == 0)
}

/// As [`LogReader::read`], but it starts at the first batch that has a record from offset `from`
/// on, in whichever segment that is.
pub async fn read_for_consumer(
    reader: &LogReader<'_>,
    from: Offset,
    limit: Limit,
) -> Result<Records, ReadError> {
    reader
        .retry(async || {
            let (mut records, mut skipped) = (Records::default(), None::<BatchHeader>);
            loop {
                reader.check_start(from)?;
                let next = skipped.map_or(from, |header| header.next_offset());
                let chunk = match next < limit.end {
                    true => reader.segment_holding(next)?.read_from(next, limit).await?,
                    false => None,
                };
                let Some(chunk) = chunk.filter(|chunk| {
                    BatchHeader::peek(&chunk.batches)
                        .is_some_and(|it| it.next_offset() <= limit.end)
                }) else {
                    let last = skipped.map(|header| rewrite::emptied(&header)).unwrap_or_default();
                    records.take(&last.into(), from, limit);
                    return Ok(records);
                };
                skipped = take_records(&mut records, &chunk.batches, from, limit);
                if skipped.is_none() {
                    reader.note_taken(&chunk, &records);
                    // A few records must not keep all that was read before them in memory.
                    if records.len < COLD_READ_EXTRA_BYTES {
                        records.parts.iter_mut().for_each(|it| *it = Bytes::copy_from_slice(it));
                    }
                    return Ok(records);
                }
            }
        })
        .await
}

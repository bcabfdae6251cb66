//! Finds a record by its time.

use std::ops::ControlFlow;

use super::error::ReadError;
use super::log_reader::LogReader;
use super::segment_reader::{SCAN_BYTES, SegmentReader};
use crate::ids::{LeaderEpoch, Offset};
use crate::log::disk::BLOCK_BYTES;
use crate::log::segment::{INTERVAL_BYTES, Mark, SegmentId};
use crate::wire::batch::BatchHeader;
use crate::wire::records::for_each_record;

/// A search ends about halfway between two marks, and checks all that it reads.
const LOOKUP_BYTES: usize = INTERVAL_BYTES as usize * 3 / 4 + BLOCK_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub epoch: LeaderEpoch,
}

/// The first record below offset `end` whose timestamp is `timestamp` or later.
pub async fn find_time(
    reader: &LogReader<'_>,
    timestamp: i64,
    end: Offset,
) -> Result<Option<TimedOffset>, ReadError> {
    let search = async || {
        let start = reader.log(|log| log.start())?;
        for (id, latest) in segment_times(reader)? {
            if id.base < end
                && latest >= timestamp
                && let Some(hit) = first_at_or_after(reader.segment(id), timestamp, start).await?
            {
                return Ok(Some(hit).filter(|hit| hit.offset < end));
            }
        }
        Ok(None)
    };
    reader.retry(search).await
}

/// The first record with the log's latest timestamp, unless that is at offset `end` or later. As in
/// Kafka, a deleted record counts until its segment goes.
pub async fn find_latest_time(
    reader: &LogReader<'_>,
    end: Offset,
) -> Result<Option<TimedOffset>, ReadError> {
    let search = async || loop {
        let latest = segment_times(reader)?.into_iter().rev().max_by_key(|&(_, latest)| latest);
        let Some((id, claimed)) = latest.filter(|&(_, latest)| latest > i64::MIN) else {
            return Ok(None);
        };
        match first_at_or_after(reader.segment(id), claimed, id.base).await? {
            None => recount_latest_time(reader.segment(id)).await?,
            hit => return Ok(hit.filter(|hit| hit.offset < end)),
        }
    };
    reader.retry(search).await
}

/// Shows `visit` the batch's records from offset `start` on, until it breaks.
fn for_each_time(
    (header, batch): (&BatchHeader, &[u8]),
    start: Offset,
    mut visit: impl FnMut(TimedOffset) -> ControlFlow<()>,
) {
    let epoch = header.leader_epoch();
    // A batch that cannot be decoded has no record to offer.
    let _ = for_each_record(batch, |record| match record.offset {
        offset if offset < start => ControlFlow::Continue(()),
        offset => visit(TimedOffset { offset, timestamp: record.timestamp, epoch }),
    });
}

/// Each segment with its latest timestamp.
fn segment_times(reader: &LogReader) -> Result<Vec<(SegmentId, i64)>, ReadError> {
    reader.log(|log| log.state.segments.iter().map(|s| (s.id(), s.max_timestamp)).collect())
}

async fn first_at_or_after(
    segment: SegmentReader<'_>,
    timestamp: i64,
    start: Offset,
) -> Result<Option<TimedOffset>, ReadError> {
    let mut hit = None;
    let is_before = |mark: &Mark| mark.max_timestamp_before() < timestamp || mark.offset() <= start;
    let holds_hit = |header: &BatchHeader, batch: &[u8]| {
        if header.max_timestamp() >= timestamp {
            for_each_time((header, batch), start, |record| {
                hit = Some(record).filter(|record| record.timestamp >= timestamp);
                if hit.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        }
        hit.is_some()
    };
    segment.scan(LOOKUP_BYTES, is_before, holds_hit).await?;
    Ok(hit)
}

/// Corrects a segment whose latest record has been taken away.
async fn recount_latest_time(segment: SegmentReader<'_>) -> Result<(), ReadError> {
    let (mut latest, start) = (i64::MIN, segment.id.base);
    let bytes = segment.with(|segment| segment.bytes)?;
    let note = |header: &BatchHeader, batch: &[u8]| {
        if header.max_timestamp() > latest {
            for_each_time((header, batch), start, |record| {
                latest = latest.max(record.timestamp.min(header.max_timestamp()));
                ControlFlow::Continue(())
            });
        }
        false
    };
    segment.scan(SCAN_BYTES, |mark| mark.offset() <= start, note).await?;
    segment.with(|segment| {
        if segment.bytes == bytes {
            segment.max_timestamp = latest;
        }
    })
}

//! Finds the place for a truncation.

use super::error::ReadError;
use super::log_reader::LogReader;
use super::segment_reader::{SCAN_BYTES, SegmentReader};
use crate::ids::Offset;
use crate::log::disk::block_start;
use crate::log::partition::{Cut, ProducerSearch, Producers};
use crate::log::segment::{Boundary, Mark};
use crate::wire::batch::BatchHeader;

const SEARCH_READ_BYTES: usize = 256 << 10;

/// Finds where to cut so that nothing from `offset` on is left. It first brings the log's files up
/// to date, so that no write is in flight. `None` if there is nothing to cut.
pub async fn find_cut(reader: &LogReader<'_>, offset: Offset) -> Result<Option<Cut>, ReadError> {
    reader.store.flush_all(reader.key).await;
    let (start, old_end) = reader.log(|log| (log.start(), log.end()))?;
    if offset < start {
        return Ok(Some(Cut { end: offset, ..Cut::default() }));
    }
    let segment = reader.segment_holding(offset)?;
    let place = match segment.seek(offset, SCAN_BYTES).await {
        Ok(None) => return Ok(None),
        Ok(Some(found)) => found.place,
        // Only damaged records lie between the hole's start and `offset`.
        Err(ReadError::Damaged { hole, .. }) => {
            Mark::new(hole.offsets.start, hole.bytes.start, i64::MAX, 0)
        }
        Err(error) => return Err(error),
    };
    let (id, position, mut end) = (segment.id, place.position(), place.offset());
    // A log ends where its last batch does, or no follower could ever reach its end.
    if segment.with(|segment| segment.has_gaps)? {
        end = match end_before(segment, position, end).await {
            Err(ReadError::Damaged { .. }) => end,
            found => found?,
        };
    }
    let from = block_start(position);
    let len = (position - from) as usize;
    let mut last_block = segment.read_file(from, len).await?.to_vec();
    let producers = rebuild_producers(segment, Boundary { position, offset: end }).await?;
    // While earlier segments were read, compaction or a repair may have replaced this one.
    segment.with(|_| ())?;
    if reader.log(|log| log.end() != old_end || log.oldest_unflushed().is_some())? {
        return Err(ReadError::Changed);
    }
    // What a short file lacks is a hole either way.
    last_block.resize(len, 0);
    let offset_sum = place.offset_sum();
    Ok(Some(Cut { end, segment: id.base, position, offset_sum, last_block, producers }))
}

/// The state at `cut` of the producers that cutting there would lose.
async fn rebuild_producers(last: SegmentReader<'_>, cut: Boundary) -> Result<Producers, ReadError> {
    let search = last.reader.log(|log| {
        let kept = log.state.segments.partition_point(|segment| segment.base <= last.id.base);
        let lost = log.state.producers_lost_by_cut(cut.offset);
        ProducerSearch::new(lost, &log.state.segments[..kept], cut.position)
    })?;
    let read = async |id, mut place: Boundary| {
        Ok(last
            .reader
            .segment(id)
            .read_on(&mut place, SEARCH_READ_BYTES)
            .await?
            .unwrap_or_default())
    };
    search.run(read).await
}

/// The offset at which the segment's batches before `position` end.
async fn end_before(
    segment: SegmentReader<'_>,
    position: u64,
    base: Offset,
) -> Result<Offset, ReadError> {
    let mut end = segment.id.base;
    let has_arrived = |header: &BatchHeader, _: &[u8]| {
        if header.base_offset() < base {
            end = header.next_offset();
        }
        header.base_offset() >= base
    };
    segment.scan(SCAN_BYTES, |mark| mark.position() < position, has_arrived).await?;
    Ok(end)
}

//! Reads the log for what its state of transactions does not hold.

use std::collections::BTreeMap;
use std::ops::Range;

use super::error::ReadError;
use super::log_reader::LogReader;
use crate::ids::Offset;
use crate::log::partition::{Aborted, Limit, Records, Transactions};
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::marker::Marker;

const READ_BYTES: usize = 256 << 10;

/// Shows `visit` the transactional ones of the next few batches from offset `from` on, and returns
/// the offset at which to go on.
async fn step(
    reader: &LogReader<'_>,
    from: Offset,
    mut visit: impl FnMut(&BatchHeader, &[u8]),
) -> Result<Offset, ReadError> {
    let limit = Limit { end: Offset::MAX, bytes: READ_BYTES, at_least_one: true };
    let (start, end) = reader.log(|log| (log.start(), log.end()))?;
    let Records { parts, len, next } = match reader.read(from.max(start), limit).await {
        Err(ReadError::BeforeStart) => return Ok(from),
        read => read?,
    };
    let all = parts.iter().flat_map(|part| batches(part));
    all.filter(|(header, _)| header.is_transactional()).for_each(|(it, batch)| visit(it, batch));
    Ok(if len == 0 { end } else { next })
}

/// The aborted transactions with a part in `offsets`, which must be below the last stable offset,
/// in the order of their markers. One that the log does not list is given its first offset there.
pub async fn find_aborted(
    reader: &LogReader<'_>,
    offsets: Range<Offset>,
) -> Result<Vec<Aborted>, ReadError> {
    let (mut found, search_length, log_end) = reader.log(|log| {
        let aborted = log.transactions().aborted();
        let listed: Vec<_> = aborted.listed_in(offsets.clone()).collect();
        (listed, aborted.search_length(offsets.clone()), log.end())
    })?;
    let Some(length) = search_length else { return Ok(found) };
    let end = offsets.end.saturating_add(length).min(log_end);
    let (mut open, mut next) = (BTreeMap::new(), offsets.start);
    while next < end && (next < offsets.end || !open.is_empty()) {
        let visit = |header: &BatchHeader, batch: &[u8]| {
            let (producer_id, offset) = (header.producer_id(), header.base_offset());
            if let Some(marker) = Marker::of(batch) {
                let aborted = open.remove(&producer_id).filter(|_| !marker.commits);
                found.extend(aborted.map(|first| Aborted { producer_id, first, marker: offset }));
            } else if header.has_transactional_records() && offset < offsets.end {
                open.entry(producer_id).or_insert(offset);
            }
        };
        next = step(reader, next, visit).await?;
    }
    found.sort_unstable_by_key(|it| (it.marker, it.first));
    found.dedup_by_key(|it| it.marker);
    Ok(found)
}

/// Reads the log from where its transactions are in doubt, and ends the doubt. Appends go on
/// meanwhile. Nothing is journaled, since a replay comes to the same doubt again.
pub async fn rebuild_transactions(
    reader: &LogReader<'_>,
    aborted_max: usize,
) -> Result<(), ReadError> {
    let version = || reader.log(|log| (log.transactions().doubt.clone(), log.state.revisions));
    let (Some(doubt), revisions) = version()? else { return Ok(()) };
    let (mut found, mut next) = (Transactions::default(), doubt.start);
    loop {
        let (is_used, high_watermark, end) =
            reader.log(|log| (log.transactions().is_used, log.high_watermark(), log.end()))?;
        found.on_high_watermark(high_watermark);
        found.limit_aborted(aborted_max);
        if next >= end || (next >= doubt.end && !is_used && !found.is_used) {
            break;
        }
        let now_ms = reader.volume.clock.now_ms();
        next = step(reader, next, |header, batch| found.observe(header, batch, now_ms)).await?;
    }
    if version()? != (Some(doubt), revisions) {
        return Err(ReadError::Changed);
    }
    reader.log(|log| log.state.transactions_mut().resolve_doubt(found))
}

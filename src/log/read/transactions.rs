//! Reads the log for what its state of transactions does not hold.

use std::collections::BTreeSet;
use std::ops::Range;

use super::error::ReadError;
use super::log_reader::LogReader;
use crate::ids::Offset;
use crate::log::partition::{AbortSearch, Aborted, Limit, LogState, Records, Transactions};
use crate::log::store::SearchedLog;
use crate::wire::batch::{BatchHeader, batches};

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

/// A search that the store gets back however its reader ends, so that a fetch which has timed out
/// has not read in vain.
struct Borrowed<'a> {
    reader: &'a LogReader<'a>,
    log: SearchedLog,
    search: AbortSearch,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let search = std::mem::replace(&mut self.search, AbortSearch::starting_at(0));
        self.reader.store.get().abort_searches.keep(self.log, search);
    }
}

/// The aborted transactions with a part in `offsets`, which must be below the last stable offset,
/// in the order of their markers. One that the log does not list may be given a later first offset,
/// but none after its first batch in `offsets`.
pub async fn find_aborted(
    reader: &LogReader<'_>,
    offsets: Range<Offset>,
) -> Result<Vec<Aborted>, ReadError> {
    let (mut found, search_length, log_end, version) = reader.log(|log| {
        let aborted = log.transactions().aborted();
        let listed: Vec<_> = aborted.listed_in(offsets.clone()).collect();
        (listed, aborted.search_length(offsets.clone()), log.end(), log.version())
    })?;
    let Some(length) = search_length else { return Ok(found) };
    let (end, log) = (offsets.end.saturating_add(length).min(log_end), (reader.key, version));
    let search = reader.store.get().abort_searches.take(log, offsets.start);
    let search = &mut Borrowed { reader, log, search }.search;
    while search.next() < end && !search.has_outcomes_before(offsets.end) {
        let next = step(reader, search.next(), |it, batch| search.observe(it, batch)).await?;
        search.advance_to(next);
    }
    found.extend(search.aborted_before(offsets.end));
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
        // A marker has its leader's time, so a producer that had expired does so again.
        let seen_ms = |it: &BatchHeader| {
            if it.is_control() { it.max_timestamp().min(now_ms) } else { now_ms }
        };
        next = step(reader, next, |it, batch| found.observe(it, batch, seen_ms(it))).await?;
    }
    if version()? != (Some(doubt), revisions) {
        return Err(ReadError::Changed);
    }
    reader.log(|log| {
        let LogState { producers, transactions, tombstones_removed_below, .. } = &mut log.state;
        // A repair can bring back a committed tombstone whose marker compaction has removed.
        let old_producers: BTreeSet<_> = (found.producers_with_open_transactions())
            .filter(|&id| found.first_offset_of(id) < Some(*tombstones_removed_below))
            .filter(|&id| !producers.has_batch_from(id, *tombstones_removed_below))
            .collect();
        transactions.get_or_insert_default().resolve_doubt(found, |id| old_producers.contains(&id));
    })
}

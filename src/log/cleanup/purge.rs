//! Rewrites a log's first segment without the records before the log's start.
//!
//! DeleteRecords puts the start inside a segment, and so does a leader whose segments end elsewhere
//! than its follower's. This waits for `file.delete.delay.ms`, by when a busy log's start has often
//! passed the whole segment.

use std::ops::ControlFlow;
use std::time::Duration;

use bytes::Bytes;

use super::rewrite::{EXPANSION_EFFORT, Rewriter, Source};
use super::slices::{Batch, CleanupHost, Role, Slices};
use crate::ids::Offset;
use crate::log::read::{LogReader, ReadError};
use crate::log::segment::Boundary;
use crate::wire::batch::batches;
use crate::wire::records::{RecordsError, for_each_record};
use crate::wire::rewrite::{self, Levels};

/// A first segment that is not committed to its end yet is left as it is, and stays due.
pub async fn purge(reader: &LogReader<'_>, host: &impl CleanupHost) -> Result<(), ReadError> {
    let (store, key, start) = (reader.store, reader.key, reader.log(|log| log.start())?);
    if has_records_before(reader, start, host).await? {
        if reader.log(|log| log.state.segments.len() == 1)? {
            store.get().writer(key).roll();
        }
        let (source, is_committed) = reader.log(|log| {
            let source = Source::of(log, &log.state.segments[0]);
            (source, log.state.segments.len() > 1 && source.end <= log.high_watermark())
        })?;
        if !is_committed {
            return Ok(());
        }
        let (mut rewriter, lock) = Rewriter::begin(reader, host).await?;
        let (start, levels) = (rewriter.start, rewriter.settings.levels);
        let filter = move |(): &mut (), batch| keep_from(start, batch, levels);
        let copy = async |draft| rewriter.copy(draft, &mut &[source][..], &mut (), filter).await;
        let mut with = lock.write_draft(source.id.base, copy).await?;
        with.segment.delete_horizon_ms =
            reader.segment(source.id).with(|old| old.delete_horizon_ms)?;
        store.get().writer(key).replace(with, Duration::ZERO);
    }
    if let Some(log) = store.get().get_mut(key) {
        let due = reader.volume.clock.now() + log.settings().cleanup.file_delete_delay;
        log.cleaning.purge_at = (log.start() != start).then_some(due);
    }
    Ok(())
}

/// Nothing on disk says whether a segment has been purged, but its first batch shows it.
async fn has_records_before(
    reader: &LogReader<'_>,
    start: Offset,
    host: &impl CleanupHost,
) -> Result<bool, ReadError> {
    let (id, bytes) =
        reader.log(|log| (log.state.segments[0].id(), log.state.segments[0].bytes))?;
    if id.base >= start || bytes == 0 {
        return Ok(false);
    }
    let chunk = match reader.segment(id).read_batches(Boundary::start_of(id), 0).await {
        Err(ReadError::Damaged { .. }) => return Ok(true),
        read => read?,
    };
    let Some((&header, bytes)) = batches(&chunk).next() else { return Ok(false) };
    if header.next_offset() <= start {
        return Ok(true);
    }
    let first =
        (Batch { header, bytes: chunk.slice_ref(bytes), role: Role::Records }, EXPANSION_EFFORT);
    let judge = move |(): &mut (), batch: Batch| verdicts(&batch.bytes, start);
    let verdicts = Slices::new(host).visit(first, &mut (), judge).await;
    Ok(verdicts.is_ok_and(|verdicts| verdicts.contains(&false)))
}

/// For each record of a batch, whether it is at `start` or later.
fn verdicts(batch: &[u8], start: Offset) -> Result<Vec<bool>, RecordsError> {
    let mut verdicts = Vec::new();
    for_each_record(batch, |record| {
        verdicts.push(record.offset >= start);
        ControlFlow::Continue(())
    })?;
    Ok(verdicts)
}

fn keep_from(start: Offset, batch: Batch, levels: Levels) -> Result<Option<Bytes>, RecordsError> {
    let Batch { header, bytes, .. } = batch;
    if header.base_offset() >= start {
        return Ok(Some(bytes));
    }
    let verdicts = verdicts(&bytes, start)?;
    let retain = || rewrite::retain(&bytes, &verdicts, header.delete_horizon_ms(), levels);
    verdicts.contains(&true).then(|| retain().map(Bytes::from)).transpose()
}

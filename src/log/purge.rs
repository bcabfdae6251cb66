//! Rewrites a log's first segment without the records before the log's start.
//!
//! DeleteRecords puts the start inside a segment, and so does a leader whose segments end elsewhere
//! than its follower's. This waits for `file.delete.delay.ms`, by when a busy log's start has often
//! passed the whole segment.

use std::ops::ControlFlow;
use std::time::Duration;

use bytes::Bytes;

use super::read::{ReadError, View};
use super::rewrite::{Batch, Rewrite, Source};
use super::storage::Storage;
use super::store::{LogKey, Store};
use crate::ids::Offset;
use crate::wire::batch::batches;
use crate::wire::records::{RecordsError, for_each_record};
use crate::wire::rewrite::{self, Levels};

impl Store {
    /// The logs that are due for [`Storage::purge`].
    pub fn logs_to_purge(&self) -> Vec<LogKey> {
        let due = self.logs().filter(|(_, log)| log.purge_at.is_some_and(|at| at <= self.now));
        due.filter(|&(key, _)| !self.is_damaged(key)).map(|(key, _)| key).collect()
    }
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

impl View<'_> {
    /// Nothing on disk says whether a segment has been purged, but its first batch shows it.
    async fn has_records_before(&self, start: Offset) -> Result<bool, ReadError> {
        let (id, bytes) =
            self.log(|log| (log.state.segments[0].id(), log.state.segments[0].bytes))?;
        if id.base >= start || bytes == 0 {
            return Ok(false);
        }
        let chunk = match self.read_batches(id, (0, id.base), 0).await {
            Err(ReadError::Damaged { .. }) => return Ok(true),
            read => read?,
        };
        Ok(batches(&chunk).next().is_some_and(|(first, batch)| {
            first.next_offset() <= start
                || verdicts(batch, start).is_ok_and(|verdicts| verdicts.contains(&false))
        }))
    }
}

impl Storage {
    /// Awaits `pause` often. A failure leaves the log whole and due, and so does a first segment
    /// that is not committed to its end yet.
    pub async fn purge(&self, key: LogKey, pause: impl AsyncFn()) -> Result<(), ReadError> {
        let view = self.view(key)?;
        let start = view.log(|log| log.start())?;
        if view.has_records_before(start).await? {
            if view.log(|log| log.state.segments.len() == 1)? {
                self.store().roll(key);
            }
            let (source, is_committed) = view.log(|log| {
                let source = Source::of(log, &log.state.segments[0]);
                (source, log.state.segments.len() > 1 && source.end <= log.high_watermark())
            })?;
            if !is_committed {
                return Ok(());
            }
            let mut rewrite = Rewrite::begin(view, pause).await?;
            let (start, levels) = (rewrite.start, rewrite.settings.levels);
            let mut with =
                rewrite.copy(&mut &[source][..], |it| keep_from(start, it, levels)).await?;
            with.segment.delete_horizon_ms =
                rewrite.view.segment(source.id, |old| old.delete_horizon_ms)?;
            self.store().replace(key, with, Duration::ZERO);
        }
        let mut store = self.store();
        let now = store.now;
        if let Some(log) = store.get_mut(key) {
            let has_moved = log.start() != start;
            log.purge_at = has_moved.then(|| now + log.settings.cleanup.file_delete_delay);
        }
        Ok(())
    }
}

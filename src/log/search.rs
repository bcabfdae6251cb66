//! Finds a record by its time, and the place for a truncation.

use std::ops::ControlFlow;

use super::disk::block_start;
use super::entry::Cut;
use super::index::Mark;
use super::read::{ReadError, SCAN_BYTES, View};
use super::segment::SegmentId;
use super::storage::Storage;
use super::store::LogKey;
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::BatchHeader;
use crate::wire::records::for_each_record;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub epoch: LeaderEpoch,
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

impl View<'_> {
    /// Each segment with its latest timestamp.
    fn segment_times(&self) -> Result<Vec<(SegmentId, i64)>, ReadError> {
        self.log(|log| log.state.segments.iter().map(|s| (s.id(), s.max_timestamp)).collect())
    }

    async fn first_at_or_after(
        &self,
        id: SegmentId,
        timestamp: i64,
        start: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let mut hit = None;
        let is_before =
            |mark: &Mark| mark.max_timestamp_before() < timestamp || mark.offset() <= start;
        let holds_hit = |header: &BatchHeader, batch: &[u8]| {
            if header.max_timestamp() >= timestamp {
                for_each_time((header, batch), start, |record| {
                    hit = Some(record).filter(|record| record.timestamp >= timestamp);
                    if hit.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                });
            }
            hit.is_some()
        };
        self.scan(id, SCAN_BYTES, is_before, holds_hit).await?;
        Ok(hit)
    }

    /// Corrects a segment whose latest record has been taken away.
    async fn recount_latest_time(&self, id: SegmentId) -> Result<(), ReadError> {
        let (mut latest, start) = (i64::MIN, id.base);
        let bytes = self.segment(id, |segment| segment.bytes)?;
        let note = |header: &BatchHeader, batch: &[u8]| {
            if header.max_timestamp() > latest {
                for_each_time((header, batch), start, |record| {
                    latest = latest.max(record.timestamp.min(header.max_timestamp()));
                    ControlFlow::Continue(())
                });
            }
            false
        };
        self.scan(id, SCAN_BYTES, |mark| mark.offset() <= start, note).await?;
        self.segment(id, |segment| {
            if segment.bytes == bytes {
                segment.max_timestamp = latest;
            }
        })
    }

    /// The offset at which the segment's batches before `position` end.
    async fn end_before(
        &self,
        id: SegmentId,
        position: u64,
        base: Offset,
    ) -> Result<Offset, ReadError> {
        let mut end = id.base;
        let has_arrived = |header: &BatchHeader, _: &[u8]| {
            if header.base_offset() < base {
                end = header.next_offset();
            }
            header.base_offset() >= base
        };
        self.scan(id, SCAN_BYTES, |mark| mark.position() < position, has_arrived).await?;
        Ok(end)
    }

    async fn find_cut(&self, offset: Offset) -> Result<Option<Cut>, ReadError> {
        self.storage.flush_all(self.key).await;
        let (start, old_end) = self.log(|log| (log.start(), log.end()))?;
        if offset < start {
            return Ok(Some(Cut { end: offset, ..Cut::default() }));
        }
        let (id, place) = match self.seek(offset, SCAN_BYTES).await {
            Ok(None) => return Ok(None),
            Ok(Some((id, found))) => (id, found.place),
            // Only damaged records lie between the hole's start and `offset`.
            Err(ReadError::Damaged { hole, .. }) => {
                let id = self.log(|log| log.state.segment_holding(offset).id())?;
                (id, Mark::new(hole.offsets.start, hole.bytes.start, i64::MAX, 0))
            }
            Err(error) => return Err(error),
        };
        let (position, mut end) = (place.position(), place.offset());
        // A log ends where its last batch does, or no follower could ever reach its end.
        if self.segment(id, |segment| segment.has_gaps)? {
            end = match self.end_before(id, position, end).await {
                Err(ReadError::Damaged { .. }) => end,
                found => found?,
            };
        }
        let from = block_start(position);
        let len = (position - from) as usize;
        let mut last_block = self.read_file(id, from, len).await?.to_vec();
        if self.log(|log| log.end() != old_end || log.oldest_unflushed().is_some())? {
            return Err(ReadError::Changed);
        }
        // What a short file lacks is a hole either way.
        last_block.resize(len, 0);
        let offset_sum = place.offset_sum();
        Ok(Some(Cut { end, segment: id.base, position, offset_sum, last_block }))
    }
}

impl Storage {
    /// The first record whose timestamp is `timestamp` or later.
    pub async fn find_time(
        &self,
        key: LogKey,
        timestamp: i64,
        end: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let view = self.view(key)?;
        view.persist(async || {
            let start = view.log(|log| log.start())?;
            for (id, latest) in view.segment_times()? {
                if latest >= timestamp
                    && let Some(hit) = view.first_at_or_after(id, timestamp, start).await?
                {
                    return Ok(Some(hit).filter(|hit| hit.offset < end));
                }
            }
            Ok(None)
        })
        .await
    }

    /// The first record with the log's latest timestamp. As in Kafka, a deleted record counts
    /// until its segment goes.
    pub async fn find_latest_time(
        &self,
        key: LogKey,
        end: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let view = self.view(key)?;
        view.persist(async || {
            loop {
                let latest =
                    view.segment_times()?.into_iter().rev().max_by_key(|&(_, latest)| latest);
                let Some((id, claimed)) = latest.filter(|&(_, latest)| latest > i64::MIN) else {
                    return Ok(None);
                };
                match view.first_at_or_after(id, claimed, id.base).await? {
                    None => view.recount_latest_time(id).await?,
                    hit => return Ok(hit.filter(|hit| hit.offset < end)),
                }
            }
        })
        .await
    }

    /// Finds where to cut so that nothing from `offset` on is left, having brought the log's files
    /// up to date so that no write is in flight. `None` if there is nothing to cut.
    pub async fn find_cut(&self, key: LogKey, offset: Offset) -> Result<Option<Cut>, ReadError> {
        let view = self.view(key)?;
        view.persist(async || view.find_cut(offset).await).await
    }
}

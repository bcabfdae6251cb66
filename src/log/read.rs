//! Reads that may need the disk: old records, a search by time, and the place for a truncation.

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;

use bytes::Bytes;

use super::disk::{Mode, block_start};
use super::entry::Cut;
use super::index::{INTERVAL_BYTES, Mark};
use super::layout::{index_path, segment_path};
use super::partition::Log;
use super::state::{LogState, Segment};
use super::storage::Storage;
use super::store::LogKey;
use super::tail::{Limit, Records};
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches, checksum_holds};
use crate::wire::records::for_each_record;

const SCAN_BYTES: usize = 2 * INTERVAL_BYTES as usize;
const READ_BYTES_MAX: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the log changed during the read")]
    Changed,
    #[error("{}: the batch at byte {position} is damaged", path.display())]
    Damaged { path: PathBuf, position: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub epoch: LeaderEpoch,
}

/// A log as of one generation: every look at it fails once records have been taken away.
pub(super) struct View<'a> {
    storage: &'a Storage,
    key: LogKey,
    generation: u32,
    pub directory: PathBuf,
}

/// A batch that a scan stopped at, and the whole batches that were read along after it.
struct Found {
    position: u64,
    batches: Bytes,
}

impl View<'_> {
    fn log<T>(&self, look: impl FnOnce(&mut Log) -> T) -> Result<T, ReadError> {
        let mut store = self.storage.store();
        let log = store.get_mut(self.key).filter(|log| log.generation == self.generation);
        log.map(look).ok_or(ReadError::Changed)
    }

    pub fn segment<T>(
        &self,
        base: Offset,
        look: impl FnOnce(&mut Segment) -> T,
    ) -> Result<T, ReadError> {
        self.log(|log| log.state.segment_mut(base).map(look))?.ok_or(ReadError::Changed)
    }

    pub async fn load_index(&self, base: Offset) -> Result<(), ReadError> {
        let Some(saved) = self.segment(base, |segment| segment.index.unloaded())? else {
            return Ok(());
        };
        let contents =
            match self.storage.disk.open(&index_path(&self.directory, base), Mode::Read).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Bytes::new(),
                opened => opened?.read(0, saved.len).await?,
            };
        self.segment(base, |segment| segment.index.load(&contents))
    }

    /// One or more intact batches from `position` on, about `wanted` bytes of them. Those
    /// before `position` end at offset `next`.
    async fn read_batches(
        &self,
        base: Offset,
        (position, next): (u64, Offset),
        wanted: usize,
    ) -> Result<Bytes, ReadError> {
        if let Some(hot) = self.log(|log| log.tail.run_at(base, position))? {
            return Ok(hot);
        }
        let on_disk = self.log(|log| {
            let hot = log.tail.first().filter(|run| run.segment == base).map(|run| run.position);
            hot.unwrap_or(log.state.segment_holding(base).bytes)
        })?;
        let available = (on_disk - position) as usize;
        let path = segment_path(&self.directory, base);
        let read = async {
            let file = self.storage.disk.open(&path, Mode::Read).await?;
            let bytes =
                file.clone().read(position, wanted.max(HEADER_BYTES).min(available)).await?;
            match BatchHeader::peek(&bytes).map(BatchHeader::total_bytes) {
                Some(first) if first > bytes.len() => {
                    file.read(position, first.min(available)).await
                }
                _ => Ok(bytes),
            }
        };
        let read = read.await;
        // Only a log that is unchanged says anything about its files.
        self.log(|_| ())?;
        let bytes = read?;
        match self.log(|log| intact_prefix(&log.state, base, &bytes, next))? {
            0 => Err(ReadError::Damaged { path, position }),
            len => Ok(bytes.slice(..len)),
        }
    }

    /// The segment's first batch that `is_wanted`, looking from the last mark that `is_before` it.
    async fn scan(
        &self,
        base: Offset,
        read_bytes: usize,
        is_before: impl Fn(&Mark) -> bool,
        mut is_wanted: impl FnMut(&BatchHeader, &[u8]) -> bool,
    ) -> Result<Option<Found>, ReadError> {
        self.log(|log| log.was_read_cold = true)?;
        self.load_index(base).await?;
        let (start, end) = self.segment(base, |segment| {
            (segment.index.last_where(is_before).unwrap_or(segment.first_mark()), segment.bytes)
        })?;
        let (mut position, mut max_timestamp) = (start.position(), start.max_timestamp_before());
        let mut next_offset = start.offset();
        while position < end {
            self.storage.store().seal(self.key);
            let chunk = self.read_batches(base, (position, next_offset), read_bytes).await?;
            let mut at = 0;
            for (header, batch) in batches(&chunk) {
                let mark = Mark::new(header.base_offset(), position, max_timestamp);
                self.segment(base, |segment| segment.index.insert(mark))?;
                if is_wanted(header, batch) {
                    return Ok(Some(Found { position, batches: chunk.slice(at..) }));
                }
                at += batch.len();
                position += batch.len() as u64;
                next_offset = header.next_offset();
                max_timestamp = max_timestamp.max(header.max_timestamp());
            }
        }
        Ok(None)
    }

    /// The first batch that ends after `offset`, and its segment.
    async fn seek(
        &self,
        offset: Offset,
        read_bytes: usize,
    ) -> Result<Option<(Offset, Found)>, ReadError> {
        let mut next = Some(self.log(|log| log.state.segment_holding(offset).base)?);
        while let Some(base) = next {
            let is_before = |mark: &Mark| mark.offset() <= offset;
            let found =
                self.scan(base, read_bytes, is_before, |h, _| h.next_offset() > offset).await?;
            if let Some(found) = found {
                return Ok(Some((base, found)));
            }
            next = self.log(|log| log.state.segments.iter().map(|s| s.base).find(|&b| b > base))?;
        }
        Ok(None)
    }

    /// Each segment's base offset and latest timestamp.
    fn segment_times(&self) -> Result<Vec<(Offset, i64)>, ReadError> {
        self.log(|log| log.state.segments.iter().map(|s| (s.base, s.max_timestamp)).collect())
    }

    async fn first_at_or_after(
        &self,
        base: Offset,
        timestamp: i64,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let mut hit = None;
        let is_before = |mark: &Mark| mark.max_timestamp_before() < timestamp;
        let holds_hit = |header: &BatchHeader, batch: &[u8]| {
            hit = (header.max_timestamp() >= timestamp)
                .then(|| find_in_batch(header, batch, timestamp))
                .flatten();
            hit.is_some()
        };
        self.scan(base, SCAN_BYTES, is_before, holds_hit).await?;
        Ok(hit)
    }
}

/// The length of the whole batches at the start of `bytes` whose checksums hold. No checksum
/// covers an offset or an epoch, so those must be what the log expects.
fn intact_prefix(state: &LogState, base: Offset, bytes: &[u8], mut next: Offset) -> usize {
    let (has_gaps, end) = (state.segment_holding(base).has_gaps, state.segment_end(base));
    let is_intact = |(header, batch): &(&BatchHeader, &[u8])| {
        let (first, expected) =
            (header.base_offset(), std::mem::replace(&mut next, header.next_offset()));
        (first == expected || (has_gaps && first > expected))
            && (first..end).contains(&header.last_offset())
            && state.epochs.at(first) == Some(header.leader_epoch())
            && checksum_holds(batch)
    };
    batches(bytes).take_while(is_intact).map(|(_, batch)| batch.len()).sum()
}

fn find_in_batch(header: &BatchHeader, batch: &[u8], timestamp: i64) -> Option<TimedOffset> {
    let mut hit = None;
    let epoch = header.leader_epoch();
    let decoded = for_each_record(batch, |record| {
        if record.timestamp < timestamp {
            return ControlFlow::Continue(());
        }
        hit = Some(TimedOffset { offset: record.offset, timestamp: record.timestamp, epoch });
        ControlFlow::Break(())
    });
    decoded.ok().and(hit)
}

impl Storage {
    pub(super) fn view(&self, key: LogKey) -> Result<View<'_>, ReadError> {
        let store = self.store();
        let log = store.get(key).filter(|log| !log.is_deleted).ok_or(ReadError::Changed)?;
        let directory = self.layout.partition(log.identity());
        Ok(View { storage: self, key, generation: log.generation, directory })
    }

    /// Reads from the batch that holds `from`, wherever it is.
    pub async fn read(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        let read_bytes = limit.bytes.min(READ_BYTES_MAX) + INTERVAL_BYTES as usize;
        let mut records = Records::default();
        if let Some((_, found)) = self.view(key)?.seek(from, read_bytes).await? {
            records.take(&found.batches, from, limit);
        }
        Ok(records)
    }

    /// The first record whose timestamp is `timestamp` or later.
    pub async fn find_time(
        &self,
        key: LogKey,
        timestamp: i64,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let view = self.view(key)?;
        for (base, _) in
            view.segment_times()?.into_iter().filter(|&(_, latest)| latest >= timestamp)
        {
            if let Some(hit) = view.first_at_or_after(base, timestamp).await? {
                return Ok(Some(hit));
            }
        }
        Ok(None)
    }

    /// The first record with the log's latest timestamp.
    pub async fn find_latest_time(&self, key: LogKey) -> Result<Option<TimedOffset>, ReadError> {
        let view = self.view(key)?;
        loop {
            let latest = view.segment_times()?.into_iter().rev().max_by_key(|&(_, latest)| latest);
            let Some((base, claimed)) = latest.filter(|&(_, latest)| latest > i64::MIN) else {
                return Ok(None);
            };
            let bytes = view.segment(base, |segment| segment.bytes)?;
            if let Some(hit) = view.first_at_or_after(base, claimed).await? {
                return Ok(Some(hit));
            }
            // A truncation took that record, so the segment's true latest has to be found.
            let mut latest = i64::MIN;
            let note = |header: &BatchHeader, _: &[u8]| {
                latest = latest.max(header.max_timestamp().min(claimed - 1));
                false
            };
            view.scan(base, READ_BYTES_MAX, |_| false, note).await?;
            let is_unchanged = view.segment(base, |segment| segment.bytes == bytes)?;
            if !is_unchanged {
                return Err(ReadError::Changed);
            }
            view.segment(base, |segment| segment.max_timestamp = latest)?;
        }
    }

    /// Finds where to cut so that nothing from `offset` on is left, having brought the log's files
    /// up to date so that no write is in flight. `None` if there is nothing to cut.
    pub async fn find_cut(&self, key: LogKey, offset: Offset) -> Result<Option<Cut>, ReadError> {
        let view = self.view(key)?;
        let end = view.log(|log| log.end())?;
        self.store().seal(key);
        let ticket = self.store().journal.want_sync();
        self.flush_below(key, ticket).await;

        let Some((segment, found)) = view.seek(offset, SCAN_BYTES).await? else { return Ok(None) };
        let first_cut = BatchHeader::peek(&found.batches).expect("a scan stops at a batch");
        let path = segment_path(&view.directory, segment);
        let from = block_start(found.position);
        let len = (found.position - from) as usize;
        let read = async { self.disk.open(&path, Mode::Read).await?.read(from, len).await }.await;
        if view.log(|log| log.end() != end)? {
            return Err(ReadError::Changed);
        }
        let last_block = read?.to_vec();
        if last_block.len() != len {
            return Err(ReadError::Damaged { path, position: from });
        }
        let end = first_cut.base_offset().min(offset.max(segment));
        Ok(Some(Cut { end, segment, position: found.position, last_block }))
    }
}

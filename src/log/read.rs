//! Reads that may need the disk.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;

use super::disk::{File, Mode};
use super::index::{INTERVAL_BYTES, Mark};
use super::layout::{draft_path, index_path, segment_path};
use super::partition::{FileWork, Log};
use super::segment::{Segment, SegmentId};
use super::state::LogState;
use super::storage::Storage;
use super::store::LogKey;
use super::tail::{Limit, Records};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches, checksum_holds};

pub(super) const SCAN_BYTES: usize = 2 * INTERVAL_BYTES as usize;
const READ_BYTES_MAX: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the log changed during the read")]
    Changed,
    #[error("the records are before the log's start")]
    BeforeStart,
    #[error("{}: the batch at byte {position} is damaged", path.display())]
    Damaged { path: PathBuf, position: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A log as of one generation: every look at it fails once it has been cut, and every look at a
/// segment once that has been dropped or compacted.
pub(super) struct View<'a> {
    pub storage: &'a Storage,
    pub key: LogKey,
    generation: u32,
    pub directory: PathBuf,
}

/// A batch that a scan stopped at, and the whole batches that were read along after it.
pub(super) struct Found {
    pub position: u64,
    pub batches: Bytes,
}

impl View<'_> {
    pub fn log<T>(&self, look: impl FnOnce(&mut Log) -> T) -> Result<T, ReadError> {
        let mut store = self.storage.store();
        let log = store.get_mut(self.key).filter(|log| log.generation == self.generation);
        log.map(look).ok_or(ReadError::Changed)
    }

    pub fn segment<T>(
        &self,
        id: SegmentId,
        look: impl FnOnce(&mut Segment) -> T,
    ) -> Result<T, ReadError> {
        self.log(|log| log.state.segment_mut(id).map(look))?.ok_or(ReadError::Changed)
    }

    /// Repeats an `attempt` that only retention or compaction got in the way of.
    pub async fn persist<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        loop {
            match attempt().await {
                Err(ReadError::Changed) => self.log(|_| ())?,
                outcome => return outcome,
            }
        }
    }

    pub async fn load_index(&self, id: SegmentId) -> Result<(), ReadError> {
        let Some(saved) = self.segment(id, |segment| segment.index.unloaded())? else {
            return Ok(());
        };
        let contents =
            match self.storage.disk.open(&index_path(&self.directory, id.base), Mode::Read).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Bytes::new(),
                opened => opened?.read(0, saved.len).await?,
            };
        self.segment(id, |segment| segment.index.load(&contents))
    }

    async fn open(&self, id: SegmentId) -> Result<Rc<dyn File>, ReadError> {
        let disk = &self.storage.disk;
        let is_swap =
            |(_, work): &(_, FileWork)| matches!(work, FileWork::Swap(swapped) if *swapped == id);
        if id.revision > 0 && self.log(|log| log.flushing.work.iter().any(is_swap))? {
            match disk.open(&draft_path(&self.directory, id), Mode::Read).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => return Ok(opened?),
            }
        }
        Ok(disk.open(&segment_path(&self.directory, id.base), Mode::Read).await?)
    }

    pub async fn read_file(
        &self,
        id: SegmentId,
        position: u64,
        len: usize,
    ) -> Result<Bytes, ReadError> {
        let read = async { Ok(self.open(id).await?.read(position, len).await?) }.await;
        // Only a segment that is unchanged says anything about its file.
        self.segment(id, |_| ())?;
        read
    }

    pub fn damage(&self, id: SegmentId, position: u64) -> ReadError {
        ReadError::Damaged { path: segment_path(&self.directory, id.base), position }
    }

    /// One or more intact batches from `position` on, about `wanted` bytes of them. Those
    /// before `position` end at offset `next`.
    pub async fn read_batches(
        &self,
        id: SegmentId,
        (position, next): (u64, Offset),
        wanted: usize,
    ) -> Result<Bytes, ReadError> {
        let segment_bytes = self.segment(id, |segment| segment.bytes)?;
        self.storage.store().seal(self.key);
        if let Some(hot) = self.log(|log| log.tail.run_at(id.base, position))? {
            return Ok(hot);
        }
        let first_hot = |log: &mut Log| {
            log.tail.first().filter(|run| run.segment == id.base).map(|run| run.position)
        };
        let available = (self.log(first_hot)?.unwrap_or(segment_bytes) - position) as usize;
        let mut bytes =
            self.read_file(id, position, wanted.max(HEADER_BYTES).min(available)).await?;
        let first = BatchHeader::peek(&bytes).map_or(0, BatchHeader::total_bytes);
        if first > bytes.len() && first <= available {
            bytes = self.read_file(id, position, first).await?;
        }
        match self.log(|log| intact_prefix(&log.state, id.base, &bytes, next))? {
            0 => Err(self.damage(id, position)),
            len => Ok(bytes.slice(..len)),
        }
    }

    /// The segment's first batch that `is_wanted`, looking from the last mark that `is_before` it.
    pub async fn scan(
        &self,
        id: SegmentId,
        read_bytes: usize,
        is_before: impl Fn(&Mark) -> bool,
        mut is_wanted: impl FnMut(&BatchHeader, &[u8]) -> bool,
    ) -> Result<Option<Found>, ReadError> {
        self.log(|log| log.was_read_cold = true)?;
        self.load_index(id).await?;
        let (start, end) = self.segment(id, |segment| {
            (segment.index.last_where(is_before).unwrap_or(segment.first_mark()), segment.bytes)
        })?;
        let (mut position, mut max_timestamp) = (start.position(), start.max_timestamp_before());
        let mut next_offset = start.offset();
        while position < end {
            let chunk = self.read_batches(id, (position, next_offset), read_bytes).await?;
            let mut at = 0;
            for (header, batch) in batches(&chunk) {
                let mark = Mark::new(header.base_offset(), position, max_timestamp);
                self.segment(id, |segment| segment.index.insert(mark))?;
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

    /// The first batch that ends after `offset`, and its segment. Every segment's last batch ends
    /// where the next segment starts, so one segment has the answer.
    pub async fn seek(
        &self,
        offset: Offset,
        read_bytes: usize,
    ) -> Result<Option<(SegmentId, Found)>, ReadError> {
        let id = self.log(|log| log.state.segment_holding(offset).id())?;
        let is_before = |mark: &Mark| mark.offset() <= offset;
        let found = self.scan(id, read_bytes, is_before, |h, _| h.next_offset() > offset).await?;
        Ok(found.map(|found| (id, found)))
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

impl Storage {
    pub(super) fn view(&self, key: LogKey) -> Result<View<'_>, ReadError> {
        let store = self.store();
        let log = store.get(key).filter(|log| !log.is_deleted).ok_or(ReadError::Changed)?;
        let directory = self.layout.partition(log.identity());
        Ok(View { storage: self, key, generation: log.generation, directory })
    }

    /// Reads from the batch that holds `from`, or else the next one, wherever it is.
    pub async fn read(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        let read_bytes = limit.bytes.min(READ_BYTES_MAX) + INTERVAL_BYTES as usize;
        let view = self.view(key)?;
        view.persist(async || {
            if from < view.log(|log| log.start())? {
                return Err(ReadError::BeforeStart);
            }
            let mut records = Records::default();
            if let Some((_, found)) = view.seek(from, read_bytes).await? {
                records.take(&found.batches, from, limit);
            }
            Ok(records)
        })
        .await
    }
}

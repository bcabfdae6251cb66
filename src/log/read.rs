//! Reads that may need the disk.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;

use super::disk::{File, Mode, read_readable};
use super::holes::{Hole, intact_prefix};
use super::index::{INTERVAL_BYTES, Mark};
use super::layout::{draft_path, index_path, segment_path};
use super::partition::{FileWork, Log};
use super::segment::{Segment, SegmentId};
use super::storage::Storage;
use super::store::LogKey;
use super::tail::{Limit, Records};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches};

pub(super) const SCAN_BYTES: usize = 2 * INTERVAL_BYTES as usize;
/// What a read from disk takes beyond its limit, as it starts at a mark of the index.
pub const COLD_READ_EXTRA_BYTES: usize = INTERVAL_BYTES as usize;
const READ_BYTES_MAX: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the log changed during the read")]
    Changed,
    #[error("the records are before the log's start")]
    BeforeStart,
    #[error(
        "{}: offsets {} to {}, at bytes {} to {}, are damaged",
        path.display(), hole.offsets.start, hole.offsets.end - 1, hole.bytes.start, hole.bytes.end - 1
    )]
    Damaged { path: PathBuf, hole: Hole },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A log as of one generation: every look at it fails once it has been cut, and every look at a
/// segment once that has been dropped or compacted.
pub(super) struct View<'a> {
    pub storage: &'a Storage,
    pub key: LogKey,
    generation: u32,
    root: usize,
    pub directory: PathBuf,
}

/// A batch that a scan stopped at, and the whole batches that were read along after it.
pub(super) struct Found {
    pub place: Mark,
    pub batches: Bytes,
}

pub(super) fn read_bytes_for(limit: Limit) -> usize {
    limit.bytes.min(READ_BYTES_MAX) + COLD_READ_EXTRA_BYTES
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

    pub fn check_start(&self, from: Offset) -> Result<(), ReadError> {
        self.log(|log| from >= log.start())?.then_some(()).ok_or(ReadError::BeforeStart)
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
                opened => read_readable(&opened?, 0, saved.len).await?,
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

    /// Stops short where the file does, or cannot be read. A missing file is empty.
    pub async fn read_file(
        &self,
        id: SegmentId,
        position: u64,
        len: usize,
    ) -> Result<Bytes, ReadError> {
        let read = match self.open(id).await {
            Ok(file) => read_readable(&file, position, len).await.map_err(ReadError::Io),
            Err(ReadError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Bytes::new())
            }
            Err(error) => Err(error),
        };
        // Only a segment that is unchanged says anything about its file.
        self.segment(id, |_| ())?;
        read
    }

    pub fn path(&self, id: SegmentId) -> PathBuf {
        segment_path(&self.directory, id.base)
    }

    /// The rest of the run that holds this place, if it is still in memory.
    pub fn read_tail(&self, id: SegmentId, position: u64) -> Result<Option<Bytes>, ReadError> {
        self.segment(id, |_| ())?;
        self.storage.store().seal(self.key);
        self.log(|log| log.tail.run_at(id.base, position))
    }

    /// Fails when a draft would take the room that is kept for deletions.
    pub fn check_room(&self) -> Result<(), ReadError> {
        let has_room = self.storage.store().has_room_for_upkeep(self.root);
        has_room.then_some(()).ok_or_else(|| io::Error::from(io::ErrorKind::StorageFull).into())
    }

    /// One or more intact batches from `position` on, about `wanted` bytes of them. Those
    /// before `position` end at offset `next`.
    pub async fn read_batches(
        &self,
        id: SegmentId,
        (position, next): (u64, Offset),
        wanted: usize,
    ) -> Result<Bytes, ReadError> {
        if let Some(hot) = self.read_tail(id, position)? {
            return Ok(hot);
        }
        let available = (self.cold_end(id)?.0 - position) as usize;
        let mut bytes =
            self.read_file(id, position, wanted.max(HEADER_BYTES).min(available)).await?;
        let first = BatchHeader::peek(&bytes).map_or(0, BatchHeader::total_bytes);
        // A damaged length must not have the whole segment read into memory.
        if first > bytes.len() && position + first as u64 <= self.landmark(id, position).await?.0 {
            bytes = self.read_file(id, position, first).await?;
        }
        bytes.truncate(self.log(|log| intact_prefix(&log.state, id.base, &bytes, next))?);
        if !bytes.is_empty() && self.segment(id, |segment| segment.has_gaps)? {
            let end = self.confirmed_end(id, position, &bytes).await?;
            bytes.truncate(end.saturating_sub(position) as usize);
        }
        if bytes.is_empty() { Err(self.damage(id, (position, next)).await) } else { Ok(bytes) }
    }

    /// The segment's first batch that `is_wanted`, looking from the last mark that `is_before` it.
    /// It passes over a hole whose end `is_before` it too.
    pub async fn scan(
        &self,
        id: SegmentId,
        read_bytes: usize,
        is_before: impl Fn(&Mark) -> bool,
        mut is_wanted: impl FnMut(&BatchHeader, &[u8]) -> bool,
    ) -> Result<Option<Found>, ReadError> {
        self.log(|log| log.was_read_cold = true)?;
        self.load_index(id).await?;
        let (mut place, end) = self.segment(id, |segment| {
            (segment.index.last_where(&is_before).unwrap_or(segment.first_mark()), segment.bytes)
        })?;
        let mut is_exact = true;
        while place.position() < end {
            let read = self.read_batches(id, (place.position(), place.offset()), read_bytes).await;
            if let Err(ReadError::Damaged { hole, .. }) = &read {
                let after = Mark::new(hole.offsets.end, hole.bytes.end, i64::MAX, 0);
                if is_before(&after) {
                    (place, is_exact) = (after, false);
                    continue;
                }
            }
            let (chunk, mut at) = (read?, 0);
            for (header, batch) in batches(&chunk) {
                if is_exact {
                    self.segment(id, |segment| segment.index.insert(place.at(header)))?;
                }
                if is_wanted(header, batch) {
                    return Ok(Some(Found { place: place.at(header), batches: chunk.slice(at..) }));
                }
                at += batch.len();
                place = place.after(header);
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

impl Storage {
    pub(super) fn view(&self, key: LogKey) -> Result<View<'_>, ReadError> {
        let store = self.store();
        let log = store.get(key).filter(|log| !log.is_deleted).ok_or(ReadError::Changed)?;
        let directory = self.layout.directory(log);
        Ok(View { storage: self, key, generation: log.generation, root: log.root(), directory })
    }

    /// Reads from the batch that holds `from`, or else the next one, wherever it is.
    pub async fn read(
        &self,
        key: LogKey,
        from: Offset,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        let view = self.view(key)?;
        view.persist(async || {
            view.check_start(from)?;
            let mut records = Records::default();
            if let Some((_, found)) = view.seek(from, read_bytes_for(limit)).await? {
                records.take(&found.batches, from, limit);
            }
            Ok(records)
        })
        .await
    }
}

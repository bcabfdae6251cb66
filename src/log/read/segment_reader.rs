//! Reads one segment's batches, from the tail or from its file.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;

use super::detect::DamageDetector;
use super::error::{Hole, ReadError};
use super::log_reader::LogReader;
use crate::ids::Offset;
use crate::log::disk::{BLOCK_BYTES, File, Mode, read_readable};
use crate::log::partition::{FileWork, Limit};
use crate::log::segment::{Boundary, INTERVAL_BYTES, Mark, Segment, SegmentId};
use crate::log::store::SegmentFile;
use crate::log::volume::layout::{draft_path, index_path, segment_path};
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches};

pub const SCAN_BYTES: usize = 2 * INTERVAL_BYTES as usize;
/// What a read from disk takes beyond its limit, as it starts at a mark of the index.
pub const COLD_READ_EXTRA_BYTES: usize = INTERVAL_BYTES as usize;
const READ_BYTES_MAX: usize = 4 << 20;
/// Smaller reads need the kernel's read-ahead to keep a disk busy.
const DIRECT_BYTES_MIN: usize = 192 << 10;

/// A batch that a scan stopped at, and the whole batches that were read along after it.
pub struct Found {
    pub place: Mark,
    pub batches: Bytes,
    /// How much of that read lay before the batch.
    skipped: usize,
}

/// Intact batches, and their place in a segment.
pub struct Chunk {
    pub segment: SegmentId,
    pub position: u64,
    pub batches: Bytes,
}

/// Every look at the segment fails with `Changed` once it has been dropped, cut or rewritten.
#[derive(Clone, Copy)]
pub struct SegmentReader<'a> {
    pub reader: &'a LogReader<'a>,
    pub id: SegmentId,
    /// It reads through the page cache, and not straight from the device.
    is_cached: bool,
}

impl<'a> SegmentReader<'a> {
    pub(super) fn new(reader: &'a LogReader<'a>, id: SegmentId) -> Self {
        Self { reader, id, is_cached: false }
    }

    pub fn with<T>(&self, look: impl FnOnce(&mut Segment) -> T) -> Result<T, ReadError> {
        self.reader.log(|log| log.state.segment_mut(self.id).map(look))?.ok_or(ReadError::Changed)
    }

    pub fn path(&self) -> PathBuf {
        segment_path(&self.reader.directory, self.id.base)
    }

    pub(super) fn name(&self) -> SegmentFile {
        (self.reader.key, self.reader.generation, self.id)
    }

    pub async fn load_index(&self) -> Result<(), ReadError> {
        let Some(saved) = self.with(|segment| segment.index.unloaded())? else { return Ok(()) };
        let path = index_path(&self.reader.directory, self.id.base);
        let contents = match self.reader.volume.disk.open(&path, Mode::Read).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Bytes::new(),
            opened => read_readable(&opened?, 0, saved.len).await?,
        };
        self.with(|segment| segment.index.load(&contents))
    }

    /// A rewritten segment is in its draft until the flusher has renamed that.
    async fn open(&self, mode: Mode) -> Result<Rc<dyn File>, ReadError> {
        let (reader, id) = (self.reader, self.id);
        let is_swap = |work: &FileWork| matches!(work, FileWork::Swap(swapped) if *swapped == id);
        if id.revision > 0 && reader.log(|log| log.flushing.has_work(is_swap))? {
            match reader.volume.disk.open(&draft_path(&reader.directory, id), mode).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => return Ok(opened?),
            }
        }
        Ok(reader.volume.disk.open(&self.path(), mode).await?)
    }

    /// The file stays open, because the kernel keeps its state of read-ahead there.
    async fn open_cached(&self) -> Result<Rc<dyn File>, ReadError> {
        let (LogReader { store, volume, .. }, name) = (self.reader, self.name());
        if let Some(file) = store.get().open_segments.find_for_reading(name, volume.clock.now()) {
            return Ok(file);
        }
        let mode = store.get().open_segments.read_mode();
        let file = self.open(mode).await?;
        // If the segment has changed meanwhile, this may be another one's file.
        self.with(|_| ())?;
        store.get().open_segments.keep_for_reading(name, file.clone(), volume.clock.now());
        Ok(file)
    }

    /// Filling the page cache takes more CPU time than all the rest of a read, and displaces other
    /// records. So a large read fills it only with bytes that are replayed for a second time, from a
    /// disk that is slower than the core.
    async fn open_for(&self, position: u64, len: usize) -> Result<Rc<dyn File>, ReadError> {
        let file = self.open_cached().await?;
        let (bytes, now) = (position..position + len as u64, self.reader.volume.clock.now());
        let is_busy = self.reader.store.get().is_core_busy;
        let goes_past_cache = len >= DIRECT_BYTES_MIN
            && file.misses_cache(bytes.end - 1)
            && !self.with(|segment| segment.cache_misses.is_worth_caching(bytes, now, is_busy))?;
        if goes_past_cache { self.open(Mode::Read).await } else { Ok(file) }
    }

    /// Unchecked bytes. Stops short where the file does, or cannot be read. A missing file is
    /// empty.
    pub async fn read_file(&self, position: u64, len: usize) -> Result<Bytes, ReadError> {
        let opened = match self.is_cached {
            true => self.open_for(position, len).await,
            false => self.open(Mode::Read).await,
        };
        let read = match opened {
            Ok(file) => read_readable(&file, position, len).await.map_err(ReadError::Io),
            Err(ReadError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Bytes::new())
            }
            Err(error) => Err(error),
        };
        // If the segment has changed meanwhile, the bytes may be another file's.
        self.with(|_| ())?;
        read
    }

    /// The rest of the run that holds this position, if it is still in memory.
    pub(super) fn read_tail(&self, position: u64) -> Result<Option<Bytes>, ReadError> {
        self.with(|_| ())?;
        self.reader.store.get().seal(self.reader.key);
        self.reader.log(|log| log.tail.run_at(self.id.base, position))
    }

    /// Where reads stop going to the file: at the tail, or else at the segment's end.
    pub fn file_end(&self) -> Result<Boundary, ReadError> {
        let (base, bytes) = (self.id.base, self.with(|segment| segment.bytes)?);
        self.reader.log(|log| match log.tail.first().filter(|run| run.segment == base) {
            Some(run) => Boundary { position: run.position, offset: run.offsets.start },
            None => Boundary { position: bytes, offset: log.state.segment_end(base) },
        })
    }

    /// One or more intact batches that start at `from`, about `wanted` bytes of them. It leaves the
    /// page cache alone, as work that reads each byte once should.
    pub async fn read_batches(&self, from: Boundary, wanted: usize) -> Result<Bytes, ReadError> {
        let bytes = self.read_intact(from, wanted).await?;
        if bytes.is_empty() { Err(DamageDetector(*self).report(from).await) } else { Ok(bytes) }
    }

    /// As [`Self::read_batches`], but through the page cache. Only what the device itself returns
    /// counts as damage.
    pub async fn read_cached_batches(
        &self,
        from: Boundary,
        wanted: usize,
    ) -> Result<Bytes, ReadError> {
        let bytes = Self { is_cached: true, ..*self }.read_intact(from, wanted).await?;
        if bytes.is_empty() { self.read_batches(from, wanted).await } else { Ok(bytes) }
    }

    /// The batches from the first that ends after `offset`, enough of them to fill `limit`. A reader
    /// that goes on from its last read needs neither the index nor any earlier batch.
    pub async fn read_from(
        &self,
        offset: Offset,
        limit: Limit,
    ) -> Result<Option<Chunk>, ReadError> {
        let (segment, wanted) = (self.id, limit.bytes.clamp(BLOCK_BYTES, READ_BYTES_MAX));
        let known = match offset == segment.base {
            true => Some(Boundary::start_of(segment)),
            false => self.reader.store.get().open_segments.take_read_end(self.name(), offset),
        };
        let end = self.with(|segment| segment.bytes)?;
        if let Some(from) = known.filter(|from| from.position < end) {
            self.reader.log(|log| log.was_read_from_disk = true)?;
            let batches = self.read_cached_batches(from, wanted).await?;
            return Ok(Some(Chunk { segment, position: from.position, batches }));
        }
        let found = self.seek(offset, wanted + COLD_READ_EXTRA_BYTES).await?;
        let Some(Found { place, mut batches, skipped }) = found else { return Ok(None) };
        // The index had a gap, so the read began too early to fill the limit.
        if skipped > COLD_READ_EXTRA_BYTES {
            batches = self.read_cached_batches(place.into(), wanted).await?;
        }
        Ok(Some(Chunk { segment, position: place.position(), batches }))
    }

    /// The first batch that ends after `offset`.
    pub async fn seek(&self, offset: Offset, bytes: usize) -> Result<Option<Found>, ReadError> {
        self.scan(bytes, |mark| mark.offset() <= offset, |h, _| h.next_offset() > offset).await
    }

    /// Empty if the first batch is damaged.
    async fn read_intact(&self, from: Boundary, wanted: usize) -> Result<Bytes, ReadError> {
        let (position, detector) = (from.position, DamageDetector(*self));
        if let Some(hot) = self.read_tail(position)? {
            return Ok(hot);
        }
        let available = (self.file_end()?.position - position) as usize;
        let mut bytes = self.read_file(position, wanted.max(HEADER_BYTES).min(available)).await?;
        let first = BatchHeader::peek(&bytes).map_or(0, BatchHeader::total_bytes);
        // A damaged length must not have the whole segment read into memory.
        if first > bytes.len()
            && position + first as u64 <= detector.known_boundary_after(position).await?.position
        {
            bytes = self.read_file(position, first).await?;
        }
        bytes.truncate(detector.intact_len(from, &bytes).await?);
        Ok(bytes)
    }

    /// The batches at `place` or the hole there, past which `place` is then moved.
    pub async fn read_on(
        &self,
        place: &mut Boundary,
        wanted: usize,
    ) -> Result<Result<Bytes, Hole>, ReadError> {
        match self.read_batches(*place, wanted).await {
            Ok(chunk) => {
                *place = place.after(&chunk);
                Ok(Ok(chunk))
            }
            Err(ReadError::Damaged { hole, .. }) => {
                *place = hole.end();
                Ok(Err(hole))
            }
            Err(error) => Err(error),
        }
    }

    /// The segment's first batch that `is_wanted`, looking from the last mark that `is_before` it.
    /// It passes over a hole whose end `is_before` it too.
    pub async fn scan(
        &self,
        read_bytes: usize,
        is_before: impl Fn(&Mark) -> bool,
        mut is_wanted: impl FnMut(&BatchHeader, &[u8]) -> bool,
    ) -> Result<Option<Found>, ReadError> {
        self.reader.log(|log| log.was_read_from_disk = true)?;
        self.load_index().await?;
        let (mut place, end) = self.with(|segment| {
            (segment.index.last_where(&is_before).unwrap_or(segment.first_mark()), segment.bytes)
        })?;
        let (mut is_exact, mut marked) = (true, place.position());
        while place.position() < end {
            let read = self.read_cached_batches(place.into(), read_bytes).await;
            if let Err(ReadError::Damaged { hole, .. }) = &read {
                let after = Mark::new(hole.offsets.end, hole.bytes.end, i64::MAX, 0);
                if is_before(&after) {
                    (place, is_exact) = (after, false);
                    continue;
                }
            }
            let (chunk, mut at) = (read?, 0);
            for (header, batch) in batches(&chunk) {
                if is_exact && place.position() >= marked + INTERVAL_BYTES {
                    self.with(|segment| segment.index.insert(place.at(header)))?;
                    marked = place.position();
                }
                if is_wanted(header, batch) {
                    return Ok(Some(Found {
                        place: place.at(header),
                        batches: chunk.slice(at..),
                        skipped: at,
                    }));
                }
                at += batch.len();
                place = place.after(header);
            }
        }
        Ok(None)
    }
}

//! Replaces closed segments by a copy that has fewer records.
//!
//! The copy is a synced draft until one journal entry puts it in place. Batches keep their offsets,
//! epoch and sequence numbers, so replicas that rewrite at different times still agree on all that
//! replication compares.

use std::io;

use bytes::Bytes;

use super::draft::{Draft, RewriteLock};
use crate::ids::Offset;
use crate::log::partition::{Log, LogSettings, Replacement};
use crate::log::read::{LogReader, ReadError};
use crate::log::segment::{Boundary, Segment, SegmentId};
use crate::wire::batch::BatchHeader;
use crate::wire::records::RecordsError;
use crate::wire::rewrite;

const READ_BYTES: usize = 128 << 10;
/// Others get to run after this much work, counted in bytes and in records. Twice as much makes
/// compaction a third faster, and doubles the producers' p99.
const SLICE_BYTES: usize = 128 << 10;

/// A segment to be read.
#[derive(Clone, Copy)]
pub struct Source {
    pub id: SegmentId,
    bytes: u64,
    pub end: Offset,
}

impl Source {
    pub fn of(log: &Log, segment: &Segment) -> Self {
        Self { id: segment.id(), bytes: segment.bytes, end: log.state.segment_end(segment.base) }
    }
}

/// One batch of a [`Source`]. `work_bytes` is for its visitor to add to.
pub struct Batch<'a> {
    pub header: BatchHeader,
    pub bytes: Bytes,
    pub work_bytes: &'a mut usize,
}

/// How far a [`Source`] has been read.
struct Cursor {
    source: Source,
    place: Boundary,
    unread: Bytes,
}

impl From<Source> for Cursor {
    fn from(source: Source) -> Self {
        Self { source, place: Boundary::start_of(source.id), unread: Bytes::new() }
    }
}

/// Reads a log's segments in slices, and copies them. It may be dropped at any point.
pub struct Rewriter<'a, P> {
    pub reader: &'a LogReader<'a>,
    pub settings: LogSettings,
    /// The log's start when this began. Batches before it are passed over, so that every walk meets
    /// the same ones.
    pub start: Offset,
    pause: P,
    work_bytes: usize,
}

impl<'a, P: AsyncFn()> Rewriter<'a, P> {
    /// `pause` is awaited between slices.
    pub async fn begin(
        reader: &'a LogReader<'a>,
        pause: P,
    ) -> Result<(Self, RewriteLock<'a>), ReadError> {
        let settings = reader.log(|log| log.settings())?;
        let lock = RewriteLock::take(reader).await?;
        let start = reader.log(|log| log.start())?;
        Ok((Self { reader, settings, start, pause, work_bytes: 0 }, lock))
    }

    /// This can take minutes, and must not go on deleting under settings that were withdrawn.
    fn check_settings(&self) -> Result<(), ReadError> {
        let are_current = self.reader.log(|log| log.settings().cleanup == self.settings.cleanup)?;
        are_current.then_some(()).ok_or(ReadError::Changed)
    }

    async fn read_on(&self, cursor: &mut Cursor) -> Result<(), ReadError> {
        self.check_settings()?;
        self.reader.check_room()?;
        match self.reader.segment(cursor.source.id).read_batches(cursor.place, READ_BYTES).await {
            Err(ReadError::Damaged { hole, .. }) if hole.offsets.end <= self.start => {
                cursor.place = hole.end();
            }
            read => cursor.unread = read?,
        }
        Ok(())
    }

    /// The next batch's header, and what `visit` makes of the batch. `None` at the segment's end.
    async fn visit_next<T>(
        &mut self,
        cursor: &mut Cursor,
        visit: impl FnOnce(Batch) -> Result<T, RecordsError>,
    ) -> Result<Option<(BatchHeader, T)>, ReadError> {
        while cursor.place.position < cursor.source.bytes {
            if self.work_bytes >= SLICE_BYTES {
                self.work_bytes = 0;
                (self.pause)().await;
            }
            let Some(&header) = BatchHeader::peek(&cursor.unread) else {
                self.read_on(cursor).await?;
                continue;
            };
            let (position, bytes) =
                (cursor.place.position, cursor.unread.split_to(header.total_bytes()));
            cursor.place = cursor.place.after(&bytes);
            self.work_bytes += bytes.len();
            if header.next_offset() > self.start {
                let visited = visit(Batch { header, bytes, work_bytes: &mut self.work_bytes });
                // Its checksum holds, so every replica has the same, and none can repair it.
                let undecodable = |_| {
                    let path = self.reader.segment(cursor.source.id).path();
                    io::Error::other(format!(
                        "{path:?}: cannot decode the batch at byte {position}"
                    ))
                };
                return Ok(Some((header, visited.map_err(undecodable)?)));
            }
        }
        Ok(None)
    }

    /// Shows `visit` each batch, until it returns false.
    pub async fn walk(
        &mut self,
        sources: &[Source],
        mut visit: impl FnMut(Batch) -> Result<bool, RecordsError>,
    ) -> Result<(), ReadError> {
        for mut cursor in sources.iter().copied().map(Cursor::from) {
            while let Some((_, goes_on)) = self.visit_next(&mut cursor, &mut visit).await? {
                if !goes_on {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Writes what `filter` leaves of the first of `sources`, and of as many more as fit in one
    /// segment, and takes those from the list. They are still in the log when it returns.
    pub async fn copy(
        &mut self,
        mut draft: Draft<'_>,
        sources: &mut &[Source],
        mut filter: impl FnMut(Batch) -> Result<Option<Bytes>, RecordsError>,
    ) -> Result<Replacement, ReadError> {
        let (mut count, mut has_records, mut last_dropped) = (0, false, None);
        for mut cursor in sources.iter().copied().map(Cursor::from) {
            if has_records && draft.bytes() + cursor.source.bytes > self.settings.segment_bytes {
                break;
            }
            count += 1;
            while let Some((header, kept)) = self.visit_next(&mut cursor, &mut filter).await? {
                last_dropped = None;
                if let Some(kept) = kept {
                    has_records = true;
                    draft.push(&kept).await?;
                } else if self.reader.log(|log| needs_header(log, &header))? {
                    draft.push(&rewrite::emptied(&header)).await?;
                } else {
                    last_dropped = Some(header);
                }
            }
        }
        // Searches and truncations rely on a segment's last batch ending where the next one starts.
        if let Some(header) = last_dropped {
            draft.push(&rewrite::emptied(&header)).await?;
        }
        let written = draft.finish().await?;
        self.check_settings()?;
        let mut segment = Segment { opened_ms: i64::MAX, ..written };
        let copied = sources.split_off(..count).expect("they were counted");
        for source in copied {
            self.reader.segment(source.id).with(|old| {
                segment.opened_ms = segment.opened_ms.min(old.opened_ms);
                segment.written_ms = segment.written_ms.max(old.written_ms);
            })?;
        }
        let cleaned_end = self.reader.log(|log| log.state.cleaned_end)?;
        Ok(Replacement { segment, end: copied[count - 1].end, cleaned_end })
    }
}

/// A replica that copies the log learns its epochs and its producers' sequences from headers.
fn needs_header(log: &Log, batch: &BatchHeader) -> bool {
    log.epochs().starts_at(batch.base_offset()) || log.producers().remembers(batch)
}

//! Replaces closed segments by a copy that has fewer records.
//!
//! The copy is a synced draft until one journal entry puts it in place. Batches keep their offsets,
//! epoch and sequence numbers, so replicas that rewrite at different times still agree on all that
//! replication compares.

use std::io;
use std::time::Duration;

use bytes::Bytes;

use super::disk::Mode;
use super::draft::Draft;
use super::entry::{Entry, Replacement};
use super::layout::draft_path;
use super::partition::{FileWork, Log, LogSettings};
use super::read::{ReadError, View};
use super::segment::{Segment, SegmentId};
use super::storage::Storage;
use super::store::{LogKey, Store};
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;
use crate::wire::records::RecordsError;
use crate::wire::rewrite;

const READ_BYTES: usize = 128 << 10;
/// Others get to run after this much work, counted in bytes and in records. Twice as much makes
/// compaction a third faster, and doubles the producers' p99.
const SLICE_BYTES: usize = 128 << 10;

/// Marks a log as having a segment rewritten for as long as it lives.
pub(super) struct Claim<'a>(&'a Storage, LogKey);

impl<'a> Claim<'a> {
    /// Fails with `Changed` if there is another.
    pub fn take(view: &View<'a>) -> Result<Self, ReadError> {
        match view.log(|log| std::mem::replace(&mut log.is_compacting, true))? {
            true => Err(ReadError::Changed),
            false => Ok(Self(view.storage, view.key)),
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut store = self.0.store();
        store[self.1].is_compacting = false;
        store.flush.wake_if_wanted();
    }
}

/// A segment to be read.
#[derive(Clone, Copy)]
pub(super) struct Source {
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
pub(super) struct Batch<'a> {
    pub header: BatchHeader,
    pub bytes: Bytes,
    pub work_bytes: &'a mut usize,
}

/// How far a [`Source`] has been read.
struct Cursor {
    source: Source,
    position: u64,
    next: Offset,
    unread: Bytes,
}

impl From<Source> for Cursor {
    fn from(source: Source) -> Self {
        Self { source, position: 0, next: source.id.base, unread: Bytes::new() }
    }
}

pub(super) struct Rewrite<'a, P> {
    pub view: View<'a>,
    pub settings: LogSettings,
    /// The log's start when this began. Batches before it are passed over, so that every walk meets
    /// the same ones.
    pub start: Offset,
    pause: P,
    work_bytes: usize,
    _claim: Claim<'a>,
}

impl<'a, P: AsyncFn()> Rewrite<'a, P> {
    /// It awaits `pause` often, and may be abandoned at any point.
    pub async fn begin(view: View<'a>, pause: P) -> Result<Self, ReadError> {
        let settings = view.log(|log| log.settings)?;
        view.storage.flush_all(view.key).await;
        let (start, _claim) = (view.log(|log| log.start())?, Claim::take(&view)?);
        Ok(Self { view, settings, start, pause, work_bytes: 0, _claim })
    }

    /// This can take minutes, and must not go on deleting under settings that were withdrawn.
    fn check_settings(&self) -> Result<(), ReadError> {
        let are_current = self.view.log(|log| log.settings.cleanup == self.settings.cleanup)?;
        are_current.then_some(()).ok_or(ReadError::Changed)
    }

    async fn read_on(&self, cursor: &mut Cursor) -> Result<(), ReadError> {
        self.check_settings()?;
        self.view.check_room()?;
        let place = (cursor.position, cursor.next);
        match self.view.read_batches(cursor.source.id, place, READ_BYTES).await {
            Err(ReadError::Damaged { hole, .. }) if hole.offsets.end <= self.start => {
                (cursor.position, cursor.next) = (hole.bytes.end, hole.offsets.end);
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
        while cursor.position < cursor.source.bytes {
            if self.work_bytes >= SLICE_BYTES {
                self.work_bytes = 0;
                (self.pause)().await;
            }
            let Some(&header) = BatchHeader::peek(&cursor.unread) else {
                self.read_on(cursor).await?;
                continue;
            };
            let (position, bytes) = (cursor.position, cursor.unread.split_to(header.total_bytes()));
            (cursor.position, cursor.next) = (position + bytes.len() as u64, header.next_offset());
            self.work_bytes += bytes.len();
            if header.next_offset() > self.start {
                let visited = visit(Batch { header, bytes, work_bytes: &mut self.work_bytes });
                // Its checksum holds, so every replica has the same, and none can repair it.
                let undecodable = |_| {
                    let path = self.view.path(cursor.source.id);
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
        sources: &mut &[Source],
        filter: impl FnMut(Batch) -> Result<Option<Bytes>, RecordsError>,
    ) -> Result<Replacement, ReadError> {
        let revision = self.view.log(|log| log.state.revisions + 1)?;
        let id = SegmentId { base: sources[0].id.base, revision };
        let written = self.write_draft(id, sources, filter).await;
        if written.is_err() {
            self.view.storage.disk.remove(&draft_path(&self.view.directory, id)).await?;
        }
        written
    }

    async fn write_draft(
        &mut self,
        id: SegmentId,
        sources: &mut &[Source],
        mut filter: impl FnMut(Batch) -> Result<Option<Bytes>, RecordsError>,
    ) -> Result<Replacement, ReadError> {
        let storage = self.view.storage;
        let file = storage.disk.open(&draft_path(&self.view.directory, id), Mode::Write).await?;
        let mut draft = Draft::new(storage, file, id);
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
                } else if self.view.log(|log| needs_header(log, &header))? {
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
        let written = draft.finish(&self.view.directory).await?;
        self.check_settings()?;
        let mut segment = Segment { opened_ms: i64::MAX, ..written };
        let copied = sources.split_off(..count).expect("they were counted");
        for source in copied {
            self.view.segment(source.id, |old| {
                segment.opened_ms = segment.opened_ms.min(old.opened_ms);
                segment.written_ms = segment.written_ms.max(old.written_ms);
            })?;
        }
        let cleaned_end = self.view.log(|log| log.state.cleaned_end)?;
        Ok(Replacement { segment, end: copied[count - 1].end, cleaned_end })
    }
}

/// A replica that copies the log learns its epochs and its producers' sequences from headers.
fn needs_header(log: &Log, batch: &BatchHeader) -> bool {
    log.epochs().starts_at(batch.base_offset()) || log.producers().remembers(batch)
}

impl Store {
    /// Puts a draft in place. Copies of what it lacks are erased after `delay`.
    pub(super) fn replace(&mut self, key: LogKey, with: Replacement, delay: Duration) {
        self.seal(key);
        let (log, queue) = self.with_queue(key).expect("the key names a live log");
        queue.cached_bytes -= log.tail.evict(with.end);
        let swap = FileWork::Swap(with.segment.id());
        let entry = Entry::Replace { log: log.state.identity.name, with: with.clone() };
        let merged = log.state.replace(with).into_iter().skip(1).map(FileWork::RemoveSegment);
        self.record(key, &entry, [swap].into_iter().chain(merged));
        self.erase_after(delay);
    }
}

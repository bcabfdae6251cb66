//! Replaces closed segments by a copy that has fewer records.
//!
//! The copy is a synced draft until one journal entry puts it in place. Batches keep their offsets,
//! epoch and sequence numbers, so replicas that rewrite at different times still agree on all that
//! replication compares.

use std::io;

use bytes::Bytes;

use super::draft::{Draft, RewriteLock};
use super::roles::Roles;
use super::slices::{Batch, CleanupHost, Role, Slices, Visitor};
use crate::ids::Offset;
use crate::log::partition::{Log, LogSettings, Replacement};
use crate::log::read::{LogReader, ReadError};
use crate::log::segment::{Boundary, Segment, SegmentId};
use crate::wire::batch::BatchHeader;
use crate::wire::records::Codec;
use crate::wire::rewrite;

const READ_BYTES: usize = 128 << 10;
/// What reading a compressed batch counts as, for each byte that it expands to.
pub const EXPANSION_EFFORT: usize = 2;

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
pub struct Rewriter<'a, H> {
    pub reader: &'a LogReader<'a>,
    pub settings: LogSettings,
    /// The log's start when this began. Batches before it are passed over, so that every walk meets
    /// the same ones.
    pub start: Offset,
    /// Without this, every batch is taken for records.
    pub roles: Option<Roles>,
    slices: Slices<'a, H>,
}

impl<'a, H: CleanupHost> Rewriter<'a, H> {
    pub async fn begin(
        reader: &'a LogReader<'a>,
        host: &'a H,
    ) -> Result<(Self, RewriteLock<'a>), ReadError> {
        let settings = reader.log(|log| log.settings())?;
        let lock = RewriteLock::take(reader).await?;
        let start = reader.log(|log| log.start())?;
        Ok((Self { reader, settings, start, roles: None, slices: Slices::new(host) }, lock))
    }

    /// This can take minutes, and must not go on deleting under settings that were withdrawn.
    fn check_settings(&self) -> Result<(), ReadError> {
        let are_current = self.reader.log(|log| log.settings().cleanup == self.settings.cleanup)?;
        are_current.then_some(()).ok_or(ReadError::Changed)
    }

    async fn read_on(&self, cursor: &mut Cursor) -> Result<(), ReadError> {
        self.check_settings()?;
        self.reader.check_room()?;
        // A pass reads most records twice, and the kernel reads ahead unless that is paced.
        match self
            .reader
            .segment(cursor.source.id)
            .read_cached_batches(cursor.place, READ_BYTES)
            .await
        {
            Err(ReadError::Damaged { hole, .. }) if hole.offsets.end <= self.start => {
                cursor.place = hole.end();
            }
            read => cursor.unread = read?,
        }
        Ok(())
    }

    /// The next batch's header, and what `visit` makes of the batch. `None` at the segment's end.
    async fn visit_next<S: Default + Send + 'static, T: Send + 'static>(
        &mut self,
        cursor: &mut Cursor,
        effort_for: impl Fn(Codec) -> usize,
        (state, visit): (&mut S, impl Visitor<S, T>),
    ) -> Result<Option<(BatchHeader, T)>, ReadError> {
        while cursor.place.position < cursor.source.bytes {
            self.slices.pause_if_due().await;
            let Some(&header) = BatchHeader::peek(&cursor.unread) else {
                self.read_on(cursor).await?;
                continue;
            };
            let (position, bytes) =
                (cursor.place.position, cursor.unread.split_to(header.total_bytes()));
            cursor.place = cursor.place.after(&bytes);
            self.slices.count(bytes.len());
            if header.next_offset() > self.start {
                let effort = header.codec().filter(|&it| it != Codec::None).map_or(1, &effort_for);
                let role = match &mut self.roles {
                    Some(roles) => roles.of(self.reader, &header, cursor.source.end).await?,
                    None => Role::Records,
                };
                let visited =
                    self.slices.visit((Batch { header, bytes, role }, effort), state, visit).await;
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
    pub async fn walk<S: Default + Send + 'static>(
        &mut self,
        sources: &[Source],
        state: &mut S,
        visit: impl Visitor<S, bool>,
    ) -> Result<(), ReadError> {
        let effort = |_| EXPANSION_EFFORT;
        for mut cursor in sources.iter().copied().map(Cursor::from) {
            while let Some((_, goes_on)) =
                self.visit_next(&mut cursor, effort, (&mut *state, visit)).await?
            {
                if !goes_on {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Writes what `filter` leaves of the first of `sources`, and of as many more as fit in one
    /// segment, and takes those from the list. They are still in the log when it returns.
    pub async fn copy<S: Default + Send + 'static>(
        &mut self,
        mut draft: Draft<'_>,
        sources: &mut &[Source],
        state: &mut S,
        filter: impl Visitor<S, Option<Bytes>>,
    ) -> Result<Replacement, ReadError> {
        let levels = self.settings.levels;
        let effort = |codec| levels.effort_per_byte(codec);
        let (mut count, mut has_records, mut last_dropped) = (0, false, None);
        for mut cursor in sources.iter().copied().map(Cursor::from) {
            if has_records && draft.bytes() + cursor.source.bytes > self.settings.segment_bytes {
                break;
            }
            count += 1;
            while let Some((header, kept)) =
                self.visit_next(&mut cursor, effort, (&mut *state, filter)).await?
            {
                (last_dropped, draft.is_paced) = (None, self.slices.host.is_paced());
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

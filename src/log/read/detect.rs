//! Tells a segment's intact batches from its damaged ones, and finds where the damage ends.

use bytes::Bytes;

use super::error::{Hole, ReadError};
use super::segment_reader::{SCAN_BYTES, SegmentReader};
use crate::ids::Offset;
use crate::log::segment::{Boundary, INTERVAL_BYTES, Mark};
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches};

/// How far past damage the next batch is sought, where no index tells of a nearer one.
const SEARCH_BYTES_MAX: u64 = 4 << 20;

/// Where the headers in `bytes` lead, if each follows on from the last, starting at `next`.
fn follow_headers(mut bytes: &[u8], mut next: Offset) -> Option<Offset> {
    while bytes.len() >= HEADER_BYTES {
        let header = BatchHeader::peek(bytes).filter(|header| header.base_offset() == next)?;
        next = header.next_offset();
        bytes = bytes.get(header.total_bytes()..).unwrap_or_default();
    }
    Some(next)
}

pub struct DamageDetector<'a>(pub SegmentReader<'a>);

impl DamageDetector<'_> {
    /// How many of the `bytes` that were read at `from` are whole, intact batches.
    pub async fn intact_len(&self, from: Boundary, bytes: &Bytes) -> Result<usize, ReadError> {
        let SegmentReader { reader, id, .. } = self.0;
        let len = reader.log(|log| log.state.intact_prefix(id.base, bytes, from.offset))?;
        if len == 0 || !self.0.with(|segment| segment.has_gaps)? {
            return Ok(len);
        }
        let end = self.confirmed_end(from.position, &bytes.slice(..len)).await?;
        Ok(len.min(end.saturating_sub(from.position) as usize))
    }

    /// The first place after `position` at which a batch is known to start, or the file to end.
    pub async fn known_boundary_after(&self, position: u64) -> Result<Boundary, ReadError> {
        self.0.load_index().await?;
        self.0.reader.store.get().seal(self.0.reader.key);
        let mark = self.0.with(|segment| segment.index.first_after(position))?;
        let end = self.0.file_end()?;
        Ok(mark.map_or(end, |mark| end.min(mark.into())))
    }

    /// Measures the hole that starts at `from`, and has the log repaired unless it is all deleted.
    pub async fn report(&self, from: Boundary) -> ReadError {
        let reader = self.0.reader;
        let measure = async {
            let end = self.end_of_hole(from).await?;
            if end.offset > reader.log(|log| log.start())? {
                self.0.with(|segment| segment.is_damaged = true)?;
                reader.store.get().repairs.add(reader.key, reader.volume.clock.now());
            }
            Ok(Hole { bytes: from.position..end.position, offsets: from.offset..end.offset })
        };
        match measure.await {
            Ok(hole) => ReadError::Damaged { path: self.0.path(), hole },
            Err(error) => error,
        }
    }

    async fn end_of_hole(&self, from: Boundary) -> Result<Boundary, ReadError> {
        let (segment, position) = (self.0, from.position);
        let known = self.known_boundary_after(position).await?;
        let has_gaps = segment.with(|segment| segment.has_gaps)?;
        let len = known.position - position;
        let window = segment.read_file(position, len.min(SEARCH_BYTES_MAX) as usize).await?;
        let file_end = segment.file_end()?;
        if window.is_empty() && segment.read_file(file_end.position - 1, 1).await?.is_empty() {
            return Ok(file_end);
        }
        if has_gaps && self.confirmed_end(position, &window).await? <= position {
            return Ok(known);
        }
        segment.reader.log(|log| {
            let intact_at = |at: usize| {
                let (header, batch) = batches(window.get(at..)?).next()?;
                let offset = header.base_offset();
                let is_later = (from.offset + 1..known.offset).contains(&offset);
                (is_later && log.state.intact_prefix(segment.id.base, batch, offset) > 0)
                    .then_some(Boundary { position: position + at as u64, offset })
            };
            let by_length = BatchHeader::peek(&window).and_then(|damaged| {
                let found = intact_at(damaged.total_bytes());
                found.filter(|found| has_gaps || found.offset == damaged.next_offset())
            });
            // A record's value may look like a batch, but not like all the rest of the segment.
            let leads_on = |at: &Boundary| {
                let end = follow_headers(&window[(at.position - position) as usize..], at.offset);
                end.is_some_and(|end| end == known.offset || (window.len() as u64) < len)
            };
            let by_search = || (1..window.len()).filter_map(intact_at).find(leads_on);
            by_length.or_else(by_search).unwrap_or(known)
        })
    }

    /// Where offsets are missing, a damaged base offset can look right. So the base offsets
    /// between two marks must add up. Returns how far they do, from the mark before `position`
    /// to the one after the `bytes` that were read there.
    async fn confirmed_end(&self, position: u64, bytes: &Bytes) -> Result<u64, ReadError> {
        self.0.load_index().await?;
        let mut from = self.0.with(|segment| {
            let before = segment.index.last_where(|mark| mark.position() <= position);
            before.unwrap_or(segment.first_mark())
        })?;
        while from.position() < position + bytes.len() as u64 {
            let to = self.0.with(|segment| {
                segment.index.first_after(from.position()).unwrap_or(segment.end_mark())
            })?;
            if !self.adds_up(from, to, (position, bytes)).await? {
                break;
            }
            from = to;
        }
        Ok(from.position())
    }

    async fn adds_up(&self, from: Mark, to: Mark, known: (u64, &Bytes)) -> Result<bool, ReadError> {
        let (mut mark, mut marks) = (from, vec![from]);
        let (mut read_at, mut read) = (0, Bytes::new());
        while mark.position() < to.position() {
            let at = mark.position();
            let header_in = |(start, bytes): (u64, &Bytes)| {
                BatchHeader::peek(bytes.get(at.checked_sub(start)? as usize..)?).copied()
            };
            let mut header = header_in(known).or_else(|| header_in((read_at, &read)));
            if header.is_none() {
                let len = SCAN_BYTES.min((to.position() - at) as usize);
                read = match self.0.read_tail(at)? {
                    Some(hot) => hot,
                    None => self.0.read_file(at, len).await?,
                };
                read_at = at;
                header = header_in((read_at, &read));
            }
            let Some(header) = header else { return Ok(false) };
            if at >= marks[marks.len() - 1].position() + INTERVAL_BYTES {
                marks.push(mark.at(&header));
            }
            mark = mark.after(&header);
        }
        let adds_up = (mark.position(), mark.offset_sum()) == (to.position(), to.offset_sum());
        if adds_up {
            self.0.with(|segment| marks.into_iter().for_each(|m| segment.index.insert(m)))?;
        }
        Ok(adds_up)
    }
}

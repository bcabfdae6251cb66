//! Tells a segment's intact batches from its damaged ones, and finds where the damage ends.

use std::ops::Range;

use bytes::Bytes;

use super::index::{INTERVAL_BYTES, Mark};
use super::read::{ReadError, SCAN_BYTES, View};
use super::segment::SegmentId;
use super::state::LogState;
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches, checksum_holds};

/// How far past damage the next batch is sought, where no index tells of a nearer one.
const SEARCH_BYTES_MAX: u64 = 4 << 20;

/// A part of a segment that cannot be served.
#[derive(Clone, Debug, PartialEq)]
pub struct Hole {
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
}

/// The length of the whole batches at the start of `bytes` whose checksums hold. No checksum
/// covers an offset or an epoch, so those must be what the log expects.
pub(super) fn intact_prefix(
    state: &LogState,
    base: Offset,
    bytes: &[u8],
    mut next: Offset,
) -> usize {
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

/// Where the headers in `bytes` lead, if each follows on from the last, starting at `next`.
fn follow_headers(mut bytes: &[u8], mut next: Offset) -> Option<Offset> {
    while bytes.len() >= HEADER_BYTES {
        let header = BatchHeader::peek(bytes).filter(|header| header.base_offset() == next)?;
        next = header.next_offset();
        bytes = bytes.get(header.total_bytes()..).unwrap_or_default();
    }
    Some(next)
}

impl View<'_> {
    /// Where the segment's file stops being the source: at the tail, or else at its end.
    pub fn cold_end(&self, id: SegmentId) -> Result<(u64, Offset), ReadError> {
        let bytes = self.segment(id, |segment| segment.bytes)?;
        self.log(|log| match log.tail.first().filter(|run| run.segment == id.base) {
            Some(run) => (run.position, run.offsets.start),
            None => (bytes, log.state.segment_end(id.base)),
        })
    }

    /// The first place after `position` at which a batch is known to start, or the segment to end.
    pub async fn landmark(&self, id: SegmentId, position: u64) -> Result<(u64, Offset), ReadError> {
        self.load_index(id).await?;
        self.storage.store().seal(self.key);
        let mark = self.segment(id, |segment| segment.index.first_after(position))?;
        let end = self.cold_end(id)?;
        Ok(mark.map_or(end, |mark| end.min((mark.position(), mark.offset()))))
    }

    /// Measures the hole that starts at `position`, and has the log repaired if it matters.
    pub async fn damage(&self, id: SegmentId, (position, next): (u64, Offset)) -> ReadError {
        let measure = async {
            let (end_position, end) = self.end_of_hole(id, (position, next)).await?;
            if end > self.log(|log| log.start())? {
                self.segment(id, |segment| segment.is_damaged = true)?;
                self.storage.store().note_damage(self.key);
            }
            Ok(Hole { bytes: position..end_position, offsets: next..end })
        };
        match measure.await {
            Ok(hole) => ReadError::Damaged { path: self.path(id), hole },
            Err(error) => error,
        }
    }

    async fn end_of_hole(
        &self,
        id: SegmentId,
        (position, next): (u64, Offset),
    ) -> Result<(u64, Offset), ReadError> {
        let landmark = self.landmark(id, position).await?;
        let has_gaps = self.segment(id, |segment| segment.has_gaps)?;
        let len = landmark.0 - position;
        let window = self.read_file(id, position, len.min(SEARCH_BYTES_MAX) as usize).await?;
        let cold_end = self.cold_end(id)?;
        if window.is_empty() && self.read_file(id, cold_end.0 - 1, 1).await?.is_empty() {
            return Ok(cold_end);
        }
        if has_gaps && self.confirmed_end(id, position, &window).await? <= position {
            return Ok(landmark);
        }
        self.log(|log| {
            let intact_at = |at: usize| {
                let (header, batch) = batches(window.get(at..)?).next()?;
                let base = header.base_offset();
                let is_later = (next + 1..landmark.1).contains(&base);
                (is_later && intact_prefix(&log.state, id.base, batch, base) > 0)
                    .then_some((position + at as u64, base))
            };
            let by_length = BatchHeader::peek(&window).and_then(|damaged| {
                let found = intact_at(damaged.total_bytes());
                found.filter(|&(_, base)| has_gaps || base == damaged.next_offset())
            });
            // A record's value may look like a batch, but not like all the rest of the segment.
            let leads_on = |&(at, base): &(u64, Offset)| {
                let end = follow_headers(&window[(at - position) as usize..], base);
                end.is_some_and(|end| end == landmark.1 || (window.len() as u64) < len)
            };
            let by_search = || (1..window.len()).filter_map(intact_at).find(leads_on);
            by_length.or_else(by_search).unwrap_or(landmark)
        })
    }

    /// Where offsets are missing, a damaged base offset can look right. So the base offsets
    /// between two marks must add up. Returns how far they do, from the mark before `position`
    /// to the one after the `bytes` that were read there.
    pub async fn confirmed_end(
        &self,
        id: SegmentId,
        position: u64,
        bytes: &Bytes,
    ) -> Result<u64, ReadError> {
        self.load_index(id).await?;
        let mut from = self.segment(id, |segment| {
            let before = segment.index.last_where(|mark| mark.position() <= position);
            before.unwrap_or(segment.first_mark())
        })?;
        while from.position() < position + bytes.len() as u64 {
            let to = self.segment(id, |segment| {
                segment.index.first_after(from.position()).unwrap_or(segment.end_mark())
            })?;
            if !self.adds_up(id, from, to, (position, bytes)).await? {
                break;
            }
            from = to;
        }
        Ok(from.position())
    }

    async fn adds_up(
        &self,
        id: SegmentId,
        from: Mark,
        to: Mark,
        known: (u64, &Bytes),
    ) -> Result<bool, ReadError> {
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
                read = match self.read_tail(id, at)? {
                    Some(hot) => hot,
                    None => self.read_file(id, at, len).await?,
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
            self.segment(id, |segment| marks.into_iter().for_each(|m| segment.index.insert(m)))?;
        }
        Ok(adds_up)
    }
}

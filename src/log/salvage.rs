//! Replay past a journal commit that was synced, and has been damaged since.
//!
//! If only batches were hit, every entry is still known, and those batches become holes. Otherwise
//! nobody knows what the commit held. Each log then takes the later entries that are sure to fit.

use bytes::Bytes;

use super::entry::Entry;
use super::frames::Frame;
use super::lost::LostBatches;
use super::replay::{Piece, Replayed, ReplayedLog, Trust};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, batches, checksum_holds};

/// The entries of a damaged frame, if damage within batches explains its checksum.
pub(super) fn entries_around_bad_batches(frame: &Frame) -> Option<Vec<(Entry, Bytes)>> {
    let entries = frame.entries()?;
    let mut is_explained = false;
    for (_, bytes) in &entries {
        let mut len = 0;
        for (header, batch) in batches(bytes) {
            len += batch.len();
            if !checksum_holds(batch) {
                header.is_plausible().then_some(())?;
                is_explained = true;
            }
        }
        (len == bytes.len()).then_some(())?;
    }
    is_explained.then_some(entries)
}

impl Replayed {
    pub fn lose_track(&mut self) {
        self.has_lost_track = true;
        for log in self.logs.values_mut().filter(|log| log.trust == Trust::Sure) {
            log.trust = Trust::Unsure;
        }
    }

    /// Applies an entry of a damaged frame, or one that follows lost entries.
    pub fn salvage(&mut self, entry: Entry, bytes: Bytes, now_ms: i64) {
        let name = entry.log();
        if matches!(entry, Entry::Create(_) | Entry::Delete { .. }) {
            self.apply(entry, bytes, now_ms);
            return;
        }
        let Some(log) = self.logs.get_mut(&name) else { return self.lose_track() };
        if let (Entry::Placed { segment, position, headers, .. }, Trust::Unsure) =
            (&entry, log.trust)
            && let Some(first) = BatchHeader::peek(headers)
            && log.bridge((*segment, *position), first).is_some()
        {
            log.trust = Trust::Sure;
        }
        let fits = match (entry, log.trust) {
            (_, Trust::Ended) => return,
            (Entry::Append { segment, position, .. }, _) => {
                log.salvage(Piece { segment, position, bytes }, now_ms)
            }
            (entry, Trust::Sure) | (entry @ (Entry::Relax { .. } | Entry::Restart { .. }), _) => {
                self.apply(entry, bytes, now_ms)
            }
            (entry @ (Entry::Bypass { .. } | Entry::TombstonesRemoved { .. }), _) => {
                self.apply(entry, bytes, now_ms)
            }
            // The next append tells where the segment ended.
            (Entry::Roll { .. }, _) => Some(()),
            (entry @ Entry::AdvanceStart { start, .. }, _) if start <= log.state.end => {
                self.apply(entry, bytes, now_ms)
            }
            _ => None,
        };
        if fits.is_none() {
            if !self.has_lost_track {
                self.lose_track();
            }
            self.logs.entry(name).and_modify(|log| log.trust = Trust::Ended);
        }
    }
}

impl ReplayedLog {
    fn salvage(&mut self, piece: Piece, now_ms: i64) -> Option<()> {
        let first = *BatchHeader::peek(&piece.bytes)?;
        if self.trust == Trust::Unsure {
            self.bridge((piece.segment, piece.position), &first)?;
            self.trust = Trust::Sure;
        }
        let (mut rest, segment) = (piece.bytes, piece.segment);
        let active = self.state.active();
        ((segment, piece.position) == (active.base, active.bytes)).then_some(())?;
        while let Some(&header) = BatchHeader::peek(&rest) {
            let (bytes, state) = (rest.split_to(header.total_bytes().min(rest.len())), &self.state);
            let (base, end, position) = (header.base_offset(), state.end, state.active().bytes);
            let follows = base == end || (base > end && state.active().has_gaps);
            (follows && Some(header.leader_epoch()) >= state.epochs.last()).then_some(())?;
            let is_intact = checksum_holds(&bytes);
            self.append(Piece { segment, position, bytes }, now_ms)?;
            if !is_intact {
                // A flush may have left a good copy in the segment.
                self.pieces.pop();
                self.state.observe_hole(0, self.state.end);
                let bytes = position..self.state.active().bytes;
                self.lost.push(LostBatches { segment, bytes, first: base });
            }
        }
        Some(())
    }

    /// Makes a hole of the appends that were lost before this place. Within one epoch a log is never
    /// cut, so nothing else can have been lost.
    fn bridge(&mut self, (segment, position): (Offset, u64), first: &BatchHeader) -> Option<()> {
        let (base, end) = (first.base_offset(), self.state.end);
        if segment == end && segment > self.state.active().base {
            self.roll();
        }
        let active = self.state.active();
        let missing = position.checked_sub(active.bytes)?;
        let is_same_epoch = self.state.epochs.last() == Some(first.leader_epoch());
        if segment != active.base || (missing > 0 && !(base > end && is_same_epoch)) {
            return None;
        }
        if missing > 0 {
            self.guard_last_block();
            self.state.observe_hole(missing, base);
            self.lost.push(LostBatches {
                segment,
                bytes: position - missing..position,
                first: end,
            });
        }
        Some(())
    }
}

//! Applies a shard's journal to the logs of its checkpoint.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;

use super::checkpoint::SavedLog;
use super::disk::{BLOCK_BYTES, block_start};
use super::entry::{Cut, Entry, LogName, Ticket};
use super::frames::{Frame, Journal};
use super::lost::LostBatches;
use super::recovery::RecoveryError;
use super::salvage::entries_around_bad_batches;
use super::state::{Identity, LogState};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches};

/// Bytes that belong at one place of a segment. Unless the journal is damaged, a segment's pieces
/// start on a block and leave no gap.
pub(super) struct Piece {
    pub segment: Offset,
    pub position: u64,
    pub bytes: Bytes,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trust {
    Sure,
    /// Entries were lost since the log's last append.
    Unsure,
    /// An entry did not fit, so the log takes no more.
    Ended,
}

pub(super) struct ReplayedLog {
    pub state: LogState,
    pub last_block: Vec<u8>,
    /// What the journal says its segments must hold, in order.
    pub pieces: Vec<Piece>,
    pub lost: Vec<LostBatches>,
    pub trust: Trust,
}

#[derive(Default)]
pub(super) struct Replayed {
    pub logs: BTreeMap<LogName, ReplayedLog>,
    pub deleted: Vec<Identity>,
    /// The entry that would have come next.
    pub end: Ticket,
    /// Where the journal is damaged, for the operator.
    pub faults: Vec<String>,
    /// Entries were lost. Any log may lack records, and any may be missing.
    pub has_lost_track: bool,
    /// The files that hold entries from the first damage on.
    pub damaged_files: Vec<PathBuf>,
}

/// Applies the journal from entry `from` on.
pub(super) fn replay(
    Journal { frames, unreadable, synced }: Journal,
    (from, logs): (Ticket, Vec<SavedLog>),
    has_rebooted: bool,
    now_ms: i64,
) -> Result<Replayed, RecoveryError> {
    let mut replayed = Replayed::default();
    for (state, last_block) in logs {
        replayed.logs.insert(state.identity.name, ReplayedLog::new(state, last_block));
    }
    let intact = frames.iter().filter(|frame| frame.is_intact);
    let mut synced = intact.map(|frame| frame.synced).fold(synced, Ticket::max);
    let (mut next, mut last_path, mut bad_path) = (from, None, None);
    for frame in &frames {
        let Frame { path, position, .. } = frame;
        let damaged = || RecoveryError::JournalDamaged { path: path.clone(), ticket: next };
        let entries = if frame.is_intact {
            frame.entries().ok_or_else(damaged)?
        } else {
            if !(frame.first..frame.end).contains(&next) {
                continue;
            }
            // A kill can stop a write between two blocks, but only a power loss tears one.
            let was_whole = !has_rebooted && frame.is_one_block();
            let is_damaged = was_whole || frame.end <= synced;
            synced = synced.max(next + Ticket::from(was_whole));
            let Some(entries) = is_damaged.then(|| entries_around_bad_batches(frame)).flatten()
            else {
                bad_path = Some(path.clone());
                continue;
            };
            replayed.faults.push(format!("{path:?}: the commit at byte {position} is damaged"));
            entries
        };
        if frame.first > next {
            // A commit that no later one calls synced is torn, and was never acknowledged.
            if synced <= next {
                break;
            }
            // Not a commit but whole files are gone, or the checkpoint that stood for them.
            if next == 0 && *position == 0 {
                return Err(damaged());
            }
            let last = frame.first - 1;
            replayed.faults.push(format!(
                "{path:?}: entries {next} to {last}, before byte {position}, are damaged or missing"
            ));
            replayed.damaged_files.extend(last_path.take());
            replayed.lose_track();
        }
        for (_, (entry, batches)) in (frame.first..).zip(entries).filter(|(at, _)| *at >= next) {
            if frame.is_intact && !replayed.has_lost_track {
                replayed.apply(entry, batches, now_ms).ok_or_else(damaged)?;
            } else {
                replayed.salvage(entry, batches, now_ms);
            }
        }
        if replayed.has_lost_track && replayed.damaged_files.last() != Some(path) {
            replayed.damaged_files.push(path.clone());
        }
        (next, last_path) = (next.max(frame.end), Some(path.clone()));
    }
    replayed.end = next;
    if next < synced {
        replayed.faults.push(format!(
            "the journal ends before entry {next}, which had been written: its last commits are \
             damaged, or its newest file is missing"
        ));
        replayed.damaged_files.extend(last_path.into_iter().chain(bad_path));
        replayed.lose_track();
    }
    // Nothing tells whether such a block held the last commits.
    for path in unreadable {
        replayed.faults.push(format!("{path:?}: the disk cannot read all of it"));
        replayed.damaged_files.push(path);
        replayed.lose_track();
    }
    // The last block of a segment with a hole is not known, so no flush may rewrite it.
    for log in replayed.logs.values_mut().filter(|_| !replayed.faults.is_empty()) {
        if log.state.active().is_damaged && log.state.active().bytes > 0 {
            log.roll();
        }
    }
    Ok(replayed)
}

impl Replayed {
    /// `None` if the entry does not fit the logs as they stand.
    pub fn apply(&mut self, entry: Entry, batches: Bytes, now_ms: i64) -> Option<()> {
        match entry {
            Entry::Create(identity) => {
                self.logs.insert(identity.name, ReplayedLog::new(LogState::new(identity), vec![]));
            }
            Entry::Append { log, segment, position, high_watermark, .. } => {
                let log = self.logs.get_mut(&log)?;
                log.append(Piece { segment, position, bytes: batches }, now_ms)?;
                // A log takes records only once the controller has heard of any earlier loss.
                log.state.suspect = false;
                log.state.high_watermark = high_watermark.min(log.state.end);
            }
            Entry::Bypass { log } => self.logs.get_mut(&log)?.guard_last_block(),
            Entry::Placed { log, segment, position, high_watermark, headers, last_block } => {
                let log = self.logs.get_mut(&log)?;
                log.place((segment, position), &headers, last_block, now_ms)?;
                log.state.high_watermark = high_watermark.min(log.state.end);
            }
            Entry::Truncate { log, cut } => self.logs.get_mut(&log)?.truncate(cut)?,
            Entry::Delete { log } => self.deleted.push(self.logs.remove(&log)?.state.identity),
            Entry::Relax { log } => self.logs.get_mut(&log)?.state.relaxed = true,
            Entry::Roll { log } => self.logs.get_mut(&log)?.roll(),
            Entry::AdvanceStart { log, start } => {
                let log = self.logs.get_mut(&log)?;
                let removed = log.state.advance_start(start);
                log.forget_pieces(&removed);
            }
            Entry::Restart { log, at } => {
                let log = self.logs.get_mut(&log)?;
                log.state.restart(at);
                (log.last_block, log.pieces) = Default::default();
                log.restore_last_block();
            }
            Entry::Replace { log, with } => {
                let log = self.logs.get_mut(&log)?;
                let replaced = log.state.replace(with);
                log.forget_pieces(&replaced);
            }
            Entry::TombstonesRemoved { log, below } => {
                self.logs.get_mut(&log)?.state.tombstones_removed_below = below;
            }
            Entry::Mend { log, with, producers } => {
                let log = self.logs.get_mut(&log)?;
                log.forget_pieces(&[with.segment.base]);
                log.state.mend(with);
                log.state.producers = producers;
            }
        }
        Some(())
    }
}

impl ReplayedLog {
    fn new(state: LogState, last_block: Vec<u8>) -> Self {
        Self { state, last_block, pieces: Vec::new(), lost: Vec::new(), trust: Trust::Sure }
    }

    pub fn roll(&mut self) {
        self.state.roll(self.state.end);
        self.last_block.clear();
        self.restore_last_block();
    }

    /// A flush may have torn the segment's last block, so it is always written again. Even an empty
    /// one has recovery open the file, and so wait for a killed process's write to it.
    pub fn restore_last_block(&mut self) {
        let active = self.state.active();
        let bytes = Bytes::copy_from_slice(&self.last_block);
        self.pieces.push(Piece {
            segment: active.base,
            position: block_start(active.bytes),
            bytes,
        });
    }

    pub fn guard_last_block(&mut self) {
        if self.pieces.is_empty() {
            self.restore_last_block();
        }
    }

    /// Accounts for batches that their segment has already.
    fn place(
        &mut self,
        place: (Offset, u64),
        headers: &[u8],
        last_block: Vec<u8>,
        now_ms: i64,
    ) -> Option<()> {
        (place == (self.state.active().base, self.state.active().bytes)).then_some(())?;
        for header in headers.chunks(HEADER_BYTES) {
            self.state.observe(BatchHeader::peek(header)?, now_ms);
        }
        (last_block.len() as u64 == self.state.active().bytes % BLOCK_BYTES as u64).then_some(())?;
        self.forget_pieces(&[place.0]);
        self.last_block = last_block;
        self.restore_last_block();
        Some(())
    }

    /// The files of these `segments` may be gone or replaced already.
    fn forget_pieces(&mut self, segments: &[Offset]) {
        self.pieces.retain(|piece| segments.binary_search(&piece.segment).is_err());
    }

    pub fn append(&mut self, piece: Piece, now_ms: i64) -> Option<()> {
        self.guard_last_block();
        let active = self.state.active();
        if (piece.segment, piece.position) != (active.base, active.bytes) {
            return None;
        }
        batches(&piece.bytes).for_each(|(header, _)| self.state.observe(header, now_ms));
        let block_bytes = (self.state.active().bytes % BLOCK_BYTES as u64) as usize;
        if block_bytes <= piece.bytes.len() {
            self.last_block.clear();
        }
        self.last_block
            .extend_from_slice(&piece.bytes[piece.bytes.len().saturating_sub(block_bytes)..]);
        self.pieces.push(piece);
        Some(())
    }

    fn truncate(&mut self, cut: Cut) -> Option<()> {
        (self.state.segment_holding(cut.segment).base == cut.segment).then_some(())?;
        self.state.truncate(&cut);
        let kept_end = block_start(cut.position);
        self.pieces.retain(|piece| (piece.segment, piece.position) < (cut.segment, kept_end));
        if let Some(last) = self.pieces.last_mut().filter(|last| last.segment == cut.segment) {
            last.bytes.truncate((kept_end - last.position) as usize);
        }
        self.last_block = cut.last_block;
        self.restore_last_block();
        Some(())
    }
}

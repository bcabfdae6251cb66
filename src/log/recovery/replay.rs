//! Applies a shard's journal to the logs of its checkpoint.
//!
//! Replay goes on past a commit that was synced, and has been damaged since. If only batches were
//! hit, every entry is still known, and those batches become holes. Otherwise nobody knows what the
//! commit held, and each log takes only the later entries that are sure to fit.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;

use super::replayed_log::{Piece, ReplayedLog, Trust};
use crate::log::format::{Entry, RecoveryError};
use crate::log::journal::reader::{Frame, JournalFrames};
use crate::log::partition::{Identity, LogName, LogState, Lsn, SavedLog};
use crate::wire::batch::{BatchHeader, batches, checksum_holds};

#[derive(Default)]
pub struct Replayed {
    pub logs: BTreeMap<LogName, ReplayedLog>,
    pub deleted: Vec<Identity>,
    /// Adopted from another disk, but their copies never got their names.
    pub unconfirmed: Vec<Identity>,
    /// The entry that would have come next.
    pub end: Lsn,
    /// Where the journal is damaged, for the operator.
    pub faults: Vec<String>,
    /// Entries were lost. Any log may lack records, and any may be missing.
    pub has_lost_entries: bool,
    /// The files that hold entries from the first damage on.
    pub damaged_files: Vec<PathBuf>,
}

/// Applies the journal from entry `from` on.
pub fn replay(
    JournalFrames { frames, unreadable, synced }: JournalFrames,
    (from, logs): (Lsn, Vec<SavedLog>),
    has_rebooted: bool,
    now_ms: i64,
) -> Result<Replayed, RecoveryError> {
    let mut replayed = Replayed::default();
    for (state, last_block) in logs {
        replayed.logs.insert(state.identity.name, ReplayedLog::new(state, last_block));
    }
    let intact = frames.iter().filter(|frame| frame.is_intact);
    let mut synced = intact.map(|frame| frame.synced).fold(synced, Lsn::max);
    let (mut next, mut last_path, mut bad_path) = (from, None, None);
    for frame in &frames {
        let Frame { path, position, .. } = frame;
        let damaged = || RecoveryError::JournalDamaged { path: path.clone(), lsn: next };
        let entries = if frame.is_intact {
            frame.entries().ok_or_else(damaged)?
        } else {
            if !(frame.first..frame.end).contains(&next) {
                continue;
            }
            // A kill can stop a write between two blocks, but only a power loss tears one.
            let was_whole = !has_rebooted && frame.is_one_block();
            let is_damaged = was_whole || frame.end <= synced;
            synced = synced.max(next + Lsn::from(was_whole));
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
            // The journal's first files are missing, or the checkpoint that replaced them is.
            if next == 0 && *position == 0 {
                return Err(damaged());
            }
            let last = frame.first - 1;
            replayed.faults.push(format!(
                "{path:?}: entries {next} to {last}, before byte {position}, are damaged or missing"
            ));
            replayed.damaged_files.extend(last_path.take());
            replayed.note_lost_entries();
        }
        for (_, (entry, batches)) in (frame.first..).zip(entries).filter(|(at, _)| *at >= next) {
            if frame.is_intact && !replayed.has_lost_entries {
                replayed.apply(entry, batches, now_ms).ok_or_else(damaged)?;
            } else {
                replayed.salvage(entry, batches, now_ms);
            }
        }
        if replayed.has_lost_entries && replayed.damaged_files.last() != Some(path) {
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
        replayed.note_lost_entries();
    }
    // Nothing tells whether such a block held the last commits.
    for path in unreadable {
        replayed.faults.push(format!("{path:?}: the disk cannot read all of it"));
        replayed.damaged_files.push(path);
        replayed.note_lost_entries();
    }
    // The last block of a segment with a hole is not known, so no flush may rewrite it.
    for log in replayed.logs.values_mut().filter(|_| !replayed.faults.is_empty()) {
        if log.state.active().is_damaged && log.state.active().bytes > 0 {
            log.roll();
        }
    }
    Ok(replayed)
}

/// The entries of a damaged frame, if damage within batches explains its checksum.
fn entries_around_bad_batches(frame: &Frame) -> Option<Vec<(Entry, Bytes)>> {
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
    /// `None` if the entry does not fit the logs as they stand.
    fn apply(&mut self, entry: Entry, batches: Bytes, now_ms: i64) -> Option<()> {
        match entry {
            Entry::Create(identity) => {
                self.logs.insert(identity.name, ReplayedLog::new(LogState::new(identity), vec![]));
            }
            Entry::Adopt(log) => {
                self.logs.insert(log.0.identity.name, ReplayedLog::new(log.0, log.1));
            }
            Entry::Append { log, segment, position, high_watermark, .. } => {
                let log = self.logs.get_mut(&log)?;
                log.append(Piece { segment, position, bytes: batches }, now_ms)?;
                // A log takes records only once the controller has heard of any earlier loss.
                log.state.suspect = false;
                log.state.set_high_watermark(high_watermark.min(log.state.end));
            }
            Entry::Bypass { log } => self.logs.get_mut(&log)?.guard_last_block(),
            Entry::Placed { log, segment, position, high_watermark, headers, last_block } => {
                let log = self.logs.get_mut(&log)?;
                log.place((segment, position), &headers, last_block, now_ms)?;
                log.state.set_high_watermark(high_watermark.min(log.state.end));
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
            Entry::HasTransactions { log } => {
                self.logs.get_mut(&log)?.state.transactions_mut().is_used = true;
            }
            Entry::Repair { log, with, producers } => {
                let log = self.logs.get_mut(&log)?;
                log.forget_pieces(&[with.segment.base]);
                log.state.replace_damaged(with);
                log.state.producers = producers;
            }
        }
        Some(())
    }

    fn note_lost_entries(&mut self) {
        self.has_lost_entries = true;
        for log in self.logs.values_mut().filter(|log| log.trust == Trust::Sure) {
            log.trust = Trust::Unsure;
        }
    }

    /// Applies an entry of a damaged frame, or one that follows lost entries.
    fn salvage(&mut self, entry: Entry, bytes: Bytes, now_ms: i64) {
        let name = entry.log();
        if matches!(entry, Entry::Create(_) | Entry::Adopt(_) | Entry::Delete { .. }) {
            self.apply(entry, bytes, now_ms);
            return;
        }
        let Some(log) = self.logs.get_mut(&name) else { return self.note_lost_entries() };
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
            (
                entry @ (Entry::Bypass { .. }
                | Entry::TombstonesRemoved { .. }
                | Entry::HasTransactions { .. }),
                _,
            ) => self.apply(entry, bytes, now_ms),
            // The next append tells where the segment ended.
            (Entry::Roll { .. }, _) => Some(()),
            (entry @ Entry::AdvanceStart { start, .. }, _) if start <= log.state.end => {
                self.apply(entry, bytes, now_ms)
            }
            _ => None,
        };
        if fits.is_none() {
            if !self.has_lost_entries {
                self.note_lost_entries();
            }
            self.logs.entry(name).and_modify(|log| log.trust = Trust::Ended);
        }
    }
}

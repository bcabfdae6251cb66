//! What the flusher has yet to do for one log.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Lsn;
use super::tail::{Run, Tail};
use crate::ids::Offset;
use crate::log::segment::SegmentId;

const WRITE_BYTES_MAX: usize = 2 << 20;

/// Work on a log's files that must wait until its journal entry is synced, and must come before
/// the flush of any later run.
#[derive(Clone, Debug)]
pub enum FileWork {
    /// Cuts the padding from a segment that was closed, or the dead records from one truncated.
    Trim {
        segment: Offset,
        bytes: u64,
    },
    /// Cuts off what was allocated ahead and has not been filled.
    TrimAllocation,
    RemoveSegment(Offset),
    /// Renames a dropped segment's file, which then waits for `RemoveRetired`.
    Retire(Offset),
    RemoveRetired(Offset),
    /// Gives a compacted segment's draft its proper name.
    Swap(SegmentId),
    RemoveLog,
    /// Renames the directory, and then lets the held entry `deletion` be committed.
    SetAside {
        deletion: Lsn,
    },
}

pub enum FlushStep {
    /// Writes `runs`, after the bytes that share their first block.
    Write {
        last_block: Bytes,
        runs: Vec<Run>,
        /// Some of the runs bypass the journal.
        must_sync: bool,
    },
    Files(FileWork),
}

#[derive(Default)]
pub struct Flushing {
    /// A step is in flight, or waits for a tick to be tried again.
    pub is_running: bool,
    /// Which of the flush queue's lists the log is in.
    pub is_waiting_turn: bool,
    pub is_due: bool,
    /// Someone waits for every entry below this to reach the files.
    pub demanded_below: Lsn,
    /// In the order of the entries that call for it.
    pub work: VecDeque<(Lsn, FileWork)>,
    pub bypass: Bypass,
}

impl Flushing {
    /// The next step that a journal which is synced below `synced` allows.
    pub fn next_step(&self, tail: &Tail, synced: Lsn, is_rewriting: bool) -> Option<FlushStep> {
        let next_work = self.work.front();
        if let Some((lsn, work)) = next_work
            && tail.unflushed().next().is_none_or(|run| *lsn < run.lsn)
        {
            // A rewrite must stop writing to the directory before that can go.
            let must_wait =
                is_rewriting && matches!(work, FileWork::RemoveLog | FileWork::SetAside { .. });
            return (*lsn < synced && !must_wait).then(|| FlushStep::Files(work.clone()));
        }
        let writable = self.bypass.writable_below(synced);
        let below = next_work.map_or(writable, |&(lsn, _)| writable.min(lsn + 1));
        let mut bytes = 0;
        let fits = |run: &&Run| {
            let has_room = bytes < WRITE_BYTES_MAX;
            bytes += run.bytes.len();
            has_room && run.lsn < below
        };
        let runs: Vec<Run> = tail.unflushed().take_while(fits).cloned().collect();
        let last_block = if runs.first()?.position == 0 { &[] } else { tail.flushed_last_block() };
        let must_sync = self.bypass.holds_any_through(runs.last()?.lsn);
        Some(FlushStep::Write { last_block: Bytes::copy_from_slice(last_block), runs, must_sync })
    }

    pub fn has_work(&self, is_it: impl Fn(&FileWork) -> bool) -> bool {
        self.work.iter().any(|(_, work)| is_it(work))
    }
}

/// The runs of a log that go straight to their segment, and so are written once and not twice.
///
/// Such a run's journal entry is *held*, and all later entries with it, until the segment is
/// synced. Then an entry with only the batches' headers takes its place. If the segment cannot be
/// written at once, the entry is committed as it was.
#[derive(Default)]
pub struct Bypass {
    /// The log's latest `Entry::Bypass`, which tells recovery that its last block may be torn.
    notice: Option<Lsn>,
    /// Each held run, with the notice that must be synced before the run is written.
    held: VecDeque<(Lsn, Lsn)>,
}

impl Bypass {
    pub fn notice(&self) -> Option<Lsn> {
        self.notice
    }

    pub fn hold(&mut self, run: Lsn, notice: Lsn) {
        self.notice = Some(notice);
        self.held.push_back((run, notice));
    }

    /// Returns whether `run` was the oldest held one.
    pub fn release(&mut self, run: Lsn) -> bool {
        self.held.pop_front_if(|(held, _)| *held == run).is_some()
    }

    pub fn release_all(&mut self) -> impl Iterator<Item = Lsn> {
        self.held.drain(..).map(|(run, _)| run)
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    fn holds_any_through(&self, lsn: Lsn) -> bool {
        self.held.front().is_some_and(|&(run, _)| run <= lsn)
    }

    /// Runs below this may be written, when the journal is synced below `synced`.
    fn writable_below(&self, synced: Lsn) -> Lsn {
        let noticed = self.held.iter().take_while(|&&(_, notice)| notice < synced);
        noticed.last().map_or(synced, |&(run, _)| run + 1)
    }
}

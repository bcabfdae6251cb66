//! What the flusher has yet to do for one log.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Lsn;
use super::tail::{Run, Tail, UNJOURNALED};
use crate::ids::Offset;
use crate::log::segment::SegmentId;

const WRITE_BYTES_MAX: usize = 2 << 20;

/// Work on a log's files that must wait until its journal entry is synced, and must come before
/// the flush of any later run.
#[derive(Clone, Debug)]
pub enum FileWork {
    /// Cuts the padding from a segment that was closed.
    Trim {
        segment: Offset,
        bytes: u64,
    },
    /// Cuts the dead records from a segment that was truncated.
    Truncate {
        segment: Offset,
        bytes: u64,
        last_block: Bytes,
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
        let must_sync = runs.last()?.lsn == UNJOURNALED;
        Some(FlushStep::Write { last_block: Bytes::copy_from_slice(last_block), runs, must_sync })
    }

    pub fn has_work(&self, is_it: impl Fn(&FileWork) -> bool) -> bool {
        self.work.iter().any(|(_, work)| is_it(work))
    }
}

/// The runs of a log that go straight to their segment, and so are written once and not twice.
///
/// They have no journal entry until the segment is synced, and then one with only their batches'
/// headers. If the log needs any other entry first, they go through the journal after all.
#[derive(Default)]
pub struct Bypass {
    /// The log's latest `Entry::Bypass`, which tells recovery that its last block may be torn.
    pub notice: Option<Lsn>,
    /// Up to this offset, the log had gathered so much that it need not wait for its turn.
    pub large_end: Offset,
    /// The runs that have no entry are being written, or will be once the notice is synced.
    pub is_running: bool,
    /// The log is in the bypass queue's list of those that wait for their turn.
    pub is_waiting: bool,
}

impl Bypass {
    /// Runs below this may be written, when the journal is synced below `synced`.
    fn writable_below(&self, synced: Lsn) -> Lsn {
        let is_ready = self.is_running && self.notice.is_some_and(|notice| notice < synced);
        if is_ready { UNJOURNALED + 1 } else { synced }
    }
}

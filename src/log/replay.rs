//! Reads a shard's journal back, and applies it to the logs of its checkpoint.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::{Buf, Bytes};
use zerocopy::FromBytes;

use super::checkpoint::SavedLog;
use super::disk::{BLOCK_BYTES, Disk, Mode, block_start};
use super::entry::{Cut, Entry, LogName, Ticket};
use super::frame::{self, CommitHeader, JOURNAL_MAGIC};
use super::recovery::RecoveryError;
use super::state::{Identity, LogState};
use crate::ids::Offset;
use crate::wire::batch::batches;

struct Frame {
    header: CommitHeader,
    entries: Bytes,
    path: PathBuf,
}

/// Bytes that belong at one place of a segment. Each segment's first piece starts on a block.
pub(super) struct Piece {
    pub segment: Offset,
    pub position: u64,
    pub bytes: Bytes,
}

pub(super) struct ReplayedLog {
    pub state: LogState,
    pub last_block: Vec<u8>,
    /// What the journal says its segments must hold, in order.
    pub pieces: Vec<Piece>,
}

#[derive(Default)]
pub(super) struct Replayed {
    pub logs: BTreeMap<LogName, ReplayedLog>,
    pub deleted: Vec<Identity>,
}

/// Applies the journal of `run` in `files`, from entry `from` on.
pub(super) async fn replay(
    disk: &dyn Disk,
    files: &[(PathBuf, u64)],
    run: u64,
    from: Ticket,
    logs: Vec<SavedLog>,
    now_ms: i64,
) -> Result<Replayed, RecoveryError> {
    let mut replayed = Replayed::default();
    for (state, last_block) in logs {
        replayed
            .logs
            .insert(state.identity.name, ReplayedLog { state, last_block, pieces: Vec::new() });
    }
    let mut next = from;
    for Frame { header, mut entries, path } in read_frames(disk, files, run, from).await? {
        if header.first_ticket.get() > next {
            // Frames may follow a torn one that was never synced; none of them may claim it was.
            if header.synced_ticket.get() > next {
                return Err(RecoveryError::JournalDamaged { path, ticket: next });
            }
            continue;
        }
        for ticket in header.first_ticket.get()..header.end_ticket.get() {
            let damaged = || RecoveryError::JournalDamaged { path: path.clone(), ticket };
            let (entry, batches) = take_entry(&mut entries).ok_or_else(damaged)?;
            if ticket >= next {
                replayed.apply(entry, batches, now_ms).ok_or_else(damaged)?;
            }
        }
        next = header.end_ticket.get();
    }
    Ok(replayed)
}

/// Every intact frame that reaches past `from`, in order.
async fn read_frames(
    disk: &dyn Disk,
    files: &[(PathBuf, u64)],
    run: u64,
    from: Ticket,
) -> Result<Vec<Frame>, RecoveryError> {
    let mut opened = Vec::new();
    for (path, len) in files {
        let file = disk.open(path, Mode::Read).await?;
        let start = file.clone().read(0, BLOCK_BYTES).await?;
        let first_ticket = frame::peek_commit(&start, run).map(|header| header.first_ticket.get());
        opened.push((first_ticket, path, *len, file));
    }
    let starts = opened.iter().filter_map(|(first_ticket, ..)| *first_ticket);
    let oldest_live = starts.filter(|&first| first <= from).max().unwrap_or(0);

    let mut frames = Vec::new();
    for (first_ticket, path, len, file) in opened {
        // A file that does not start with this run's frame may only have lost its first block.
        if first_ticket.is_some_and(|first| first < oldest_live) {
            continue;
        }
        let mut rest = file.read(0, len as usize).await?;
        while !rest.is_empty() {
            let mut frame_bytes = BLOCK_BYTES;
            if frame::peek_commit(&rest, run).is_some()
                && let Some((envelope, body)) = frame::open(&rest, JOURNAL_MAGIC)
                && let Ok((header, entries)) = CommitHeader::read_from_prefix(body)
            {
                frame_bytes = (size_of_val(envelope) + body.len()).next_multiple_of(BLOCK_BYTES);
                if header.end_ticket > from {
                    frames.push(Frame {
                        header,
                        entries: rest.slice_ref(entries),
                        path: path.clone(),
                    });
                }
            }
            rest.advance(frame_bytes.min(rest.len()));
        }
    }
    frames.sort_by_key(|frame| frame.header.first_ticket.get());
    Ok(frames)
}

fn take_entry(entries: &mut Bytes) -> Option<(Entry, Bytes)> {
    let (entry, rest) = postcard::take_from_bytes::<Entry>(entries).ok()?;
    entries.advance(entries.len() - rest.len());
    let len = if let Entry::Append { len, .. } = entry { len as usize } else { 0 };
    (len <= entries.len()).then(|| (entry, entries.split_to(len)))
}

impl Replayed {
    /// `None` if the entry does not fit the logs as they stand.
    fn apply(&mut self, entry: Entry, batches: Bytes, now_ms: i64) -> Option<()> {
        match entry {
            Entry::Create(identity) => {
                let state = LogState::new(identity);
                let name = state.identity.name;
                self.logs.insert(
                    name,
                    ReplayedLog { state, last_block: Vec::new(), pieces: Vec::new() },
                );
            }
            Entry::Append { log, segment, position, high_watermark, .. } => {
                let log = self.logs.get_mut(&log)?;
                log.append(Piece { segment, position, bytes: batches }, now_ms)?;
                log.state.high_watermark = high_watermark.min(log.state.end);
            }
            Entry::Truncate { log, cut } => self.logs.get_mut(&log)?.truncate(cut)?,
            Entry::Delete { log } => self.deleted.push(self.logs.remove(&log)?.state.identity),
            Entry::Relax { log } => self.logs.get_mut(&log)?.state.relaxed = true,
            Entry::Roll { log } => {
                let log = self.logs.get_mut(&log)?;
                log.state.roll(log.state.end);
                log.last_block.clear();
            }
            Entry::AdvanceStart { log, start } => {
                let log = self.logs.get_mut(&log)?;
                let removed = log.state.advance_start(start);
                log.forget_pieces(&removed);
            }
            Entry::Restart { log, at } => {
                let log = self.logs.get_mut(&log)?;
                log.state.restart(at);
                (log.last_block, log.pieces) = Default::default();
            }
            Entry::Replace { log, with } => {
                let log = self.logs.get_mut(&log)?;
                let replaced = log.state.replace(with);
                log.forget_pieces(&replaced);
            }
        }
        Some(())
    }
}

impl ReplayedLog {
    /// A flush may have torn the segment's last block, so it is always written again.
    fn restore_last_block(&mut self) {
        let active = self.state.active();
        let bytes = Bytes::copy_from_slice(&self.last_block);
        self.pieces.push(Piece {
            segment: active.base,
            position: block_start(active.bytes),
            bytes,
        });
    }

    /// The files of these `segments` may be gone or replaced already.
    fn forget_pieces(&mut self, segments: &[Offset]) {
        self.pieces.retain(|piece| segments.binary_search(&piece.segment).is_err());
    }

    fn append(&mut self, piece: Piece, now_ms: i64) -> Option<()> {
        if self.pieces.is_empty() {
            self.restore_last_block();
        }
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

//! One log during replay: its state, and the bytes that its segments must be given.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;

use crate::ids::Offset;
use crate::log::disk::{BLOCK_BYTES, block_start};
use crate::log::partition::{Cut, LogState};
use crate::wire::batch::{BatchHeader, HEADER_BYTES, batches, checksum_holds};

/// Bytes that belong at one place of a segment. Unless the journal is damaged, a segment's pieces
/// start on a block and leave no gap.
pub struct Piece {
    pub segment: Offset,
    pub position: u64,
    pub bytes: Bytes,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.position + self.bytes.len() as u64
    }
}

/// Batches that replay knows only the place of.
pub struct LostBatches {
    pub segment: Offset,
    pub bytes: Range<u64>,
    pub first: Offset,
}

/// How sure replay is that it has every entry of a log.
#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    Sure,
    /// Entries were lost since the log's last append.
    Unsure,
    /// An entry did not fit, so the log takes no more.
    Ended,
}

pub struct ReplayedLog {
    pub state: LogState,
    pub last_block: Vec<u8>,
    /// What the journal says its segments must hold, in order.
    pub pieces: Vec<Piece>,
    pub lost: Vec<LostBatches>,
    /// The producers that a truncation has left to be rebuilt from the segments.
    pub lost_producers: BTreeSet<i64>,
    pub trust: Trust,
}

impl ReplayedLog {
    pub fn new(mut state: LogState, last_block: Vec<u8>) -> Self {
        // Format 1 cannot store a doubt, and a hole may hide the log's first transactional batch.
        if !state.transactions().is_used() {
            let damaged = state.segments.iter().filter(|segment| segment.is_damaged);
            for offsets in damaged.map(|it| it.base..state.segment_end(it.base)).collect::<Vec<_>>()
            {
                state.transactions_mut().put_in_doubt(offsets);
            }
        }
        Self {
            state,
            last_block,
            pieces: Vec::new(),
            lost: Vec::new(),
            lost_producers: BTreeSet::new(),
            trust: Trust::Sure,
        }
    }

    pub fn roll(&mut self) {
        self.state.roll(self.state.end);
        self.last_block.clear();
        self.restore_last_block();
    }

    /// A flush may have torn the segment's last block, so it is always written again. An empty
    /// block counts too: it makes recovery open the file, which waits for a killed process's write
    /// to it.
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
    pub fn place(
        &mut self,
        place: (Offset, u64),
        mut headers: &[u8],
        last_block: Vec<u8>,
        now_ms: i64,
    ) -> Option<()> {
        (place == (self.state.active().base, self.state.active().bytes)).then_some(())?;
        while !headers.is_empty() {
            let header = BatchHeader::peek(headers)?;
            let len = if header.is_control() { header.total_bytes() } else { HEADER_BYTES };
            self.state.observe(header, headers.split_off(..len)?, now_ms);
        }
        (last_block.len() as u64 == self.state.active().bytes % BLOCK_BYTES as u64).then_some(())?;
        self.forget_pieces(&[place.0]);
        self.last_block = last_block;
        self.restore_last_block();
        Some(())
    }

    /// The files of these `segments` may be gone or replaced already.
    pub fn forget_pieces(&mut self, segments: &[Offset]) {
        self.pieces.retain(|piece| segments.binary_search(&piece.segment).is_err());
    }

    pub fn append(&mut self, piece: Piece, now_ms: i64) -> Option<()> {
        self.guard_last_block();
        let active = self.state.active();
        if (piece.segment, piece.position) != (active.base, active.bytes) {
            return None;
        }
        batches(&piece.bytes).for_each(|(header, it)| self.state.observe(header, it, now_ms));
        let block_bytes = (self.state.active().bytes % BLOCK_BYTES as u64) as usize;
        if block_bytes <= piece.bytes.len() {
            self.last_block.clear();
        }
        self.last_block
            .extend_from_slice(&piece.bytes[piece.bytes.len().saturating_sub(block_bytes)..]);
        self.pieces.push(piece);
        Some(())
    }

    pub fn truncate(&mut self, cut: Cut) -> Option<()> {
        (self.state.segment_holding(cut.segment).base == cut.segment).then_some(())?;
        self.lost_producers.extend(self.state.producers_lost_by_cut(cut.end));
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

    /// As [`Self::append`], for a piece that may be damaged or may follow lost entries.
    pub fn salvage(&mut self, piece: Piece, now_ms: i64) -> Option<()> {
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
            let epoch = state.producers.by_id.get(&header.producer_id()).map(|it| it.epoch);
            let before = (!is_intact).then(|| state.transactions.clone());
            self.append(Piece { segment, position, bytes }, now_ms)?;
            if let Some(transactions) = before {
                let offsets = base..self.state.end;
                self.state.transactions = transactions;
                self.state.transactions_mut().put_in_doubt(offsets);
                // A garbled epoch would fence the producer, and a new one starts at sequence 0.
                if let Some(epoch) = epoch.filter(|_| header.base_sequence() != 0) {
                    let producer = self.state.producers.by_id.entry(header.producer_id());
                    producer.and_modify(|it| it.epoch = epoch);
                }
                // A flush may have left a good copy in the segment.
                self.pieces.pop();
                self.state.observe_hole(0, self.state.end);
                let bytes = position..self.state.active().bytes;
                self.lost.push(LostBatches { segment, bytes, first: base });
            }
        }
        Some(())
    }

    /// Makes a hole of the appends that were lost before this place. Within one epoch a log is
    /// never cut, so nothing else can have been lost.
    pub fn bridge(
        &mut self,
        (segment, position): (Offset, u64),
        first: &BatchHeader,
    ) -> Option<()> {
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
            self.state.transactions_mut().put_in_doubt(end..base);
            self.lost.push(LostBatches {
                segment,
                bytes: position - missing..position,
                first: end,
            });
        }
        Some(())
    }
}

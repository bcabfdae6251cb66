//! What a read asks for, and what it returns.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::{self, BatchHeader, Codec, HEADER_BYTES, batches};
use crate::wire::records::BatchBuilder;
use crate::wire::rewrite;

/// How much a read may return.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// No batch that reaches past this offset.
    pub end: Offset,
    pub bytes: usize,
    /// Return the first batch even if it is larger than `bytes`, so that the reader makes progress.
    pub at_least_one: bool,
}

/// Whole batches, in order.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub parts: SmallVec<[Bytes; 2]>,
    pub len: usize,
    /// The offset after the last batch; meaningless while there is none.
    pub next: Offset,
}

impl Records {
    /// Whether this is one empty batch, which only tells a consumer where the log ends.
    pub fn is_empty_batch(&self) -> bool {
        self.len == HEADER_BYTES
    }

    /// Adds the batches of `source` from the one that holds `from`. False once `limit` is met.
    pub(in crate::log) fn take(&mut self, source: &Bytes, from: Offset, limit: Limit) -> bool {
        let mut taken = 0..0;
        let mut has_room = true;
        for (header, batch) in batches(source) {
            if header.next_offset() <= from {
                taken = taken.end + batch.len()..taken.end + batch.len();
                continue;
            }
            let before = self.len + taken.len();
            let fits = before + batch.len() <= limit.bytes || (before == 0 && limit.at_least_one);
            if !fits || header.next_offset() > limit.end {
                has_room = false;
                break;
            }
            taken.end += batch.len();
            self.next = header.next_offset();
        }
        if !taken.is_empty() {
            self.len += taken.len();
            self.parts.push(source.slice(taken));
        }
        has_room
    }
}

/// False if compaction has removed a record from the batch.
pub fn has_every_record(header: &BatchHeader) -> bool {
    Offset::from(header.record_count()) == header.next_offset() - header.base_offset()
}

/// A batch that takes up `offset`, and has no record.
pub fn empty_batch(offset: Offset, epoch: LeaderEpoch) -> Vec<u8> {
    let any = BatchBuilder::new(Codec::None).push(-1, None, None, &[]).finish();
    let mut batch = rewrite::emptied(BatchHeader::peek(&any).expect("it was just built"));
    batch::stamp(&mut batch, offset, epoch);
    batch
}

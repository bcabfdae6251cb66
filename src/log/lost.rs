//! What a log does about records whose journal entries were lost.

use std::io;
use std::ops::Range;

use super::disk::{Disk, Mode, read_readable};
use super::holes::intact_prefix;
use super::layout::{Layout, segment_path};
use super::mend::empty_batch;
use super::state::LogState;
use super::store::{AppendOrigin, LogKey, Store};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, batches};

/// A journal holds the appends of a minute or so, in which no partition gets this many records.
const SKIPPED_OFFSETS: Offset = 1 << 32;
const READ_BYTES: u64 = 1 << 20;

/// Batches that replay knows only the place of.
pub(super) struct LostBatches {
    pub segment: Offset,
    pub bytes: Range<u64>,
    pub first: Offset,
}

impl LostBatches {
    /// Learns the producers of those that had reached their segment, before any can retry.
    pub async fn reread(
        &self,
        disk: &dyn Disk,
        layout: &Layout,
        state: &mut LogState,
    ) -> io::Result<()> {
        let segment = state.segment_holding(self.segment);
        if segment.base != self.segment {
            return Ok(());
        }
        let (written_ms, path) =
            (segment.written_ms, segment_path(&layout.partition(&state.identity), self.segment));
        let file = match disk.open(&path, Mode::Read).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let (mut position, mut next) = (self.bytes.start, self.first);
        loop {
            let left = self.bytes.end - position;
            let mut bytes = read_readable(&file, position, left.min(READ_BYTES) as usize).await?;
            let first = BatchHeader::peek(&bytes).map_or(0, BatchHeader::total_bytes);
            if first > bytes.len() && first as u64 <= left {
                bytes = read_readable(&file, position, first).await?;
            }
            bytes.truncate(intact_prefix(state, self.segment, &bytes, next));
            if bytes.is_empty() {
                return Ok(());
            }
            for (header, _) in batches(&bytes) {
                state.producers.mend(header, written_ms);
                next = header.next_offset();
            }
            position += bytes.len() as u64;
        }
    }
}

impl Store {
    /// For a log that no other replica can complete. If recovery may have lost its last records, or
    /// the whole of it, it goes on past any offset that they can have had. To be called before
    /// [`Self::clear_suspicion`].
    pub fn skip_lost_offsets(&mut self, key: LogKey) {
        if !self.has_lost_track || !std::mem::take(&mut self[key].state.suspect) {
            return;
        }
        let log = &self[key];
        let (end, epoch) = (log.end(), log.epochs().last().unwrap_or_default());
        let next = end + SKIPPED_OFFSETS;
        tracing::error!(
            "{}: offsets from {end} on may have been acknowledged, and no replica has their \
             records. So that none is used twice, the next record gets offset {next}",
            log.identity()
        );
        self.append(key, &empty_batch(next - 1, epoch), AppendOrigin::Leader);
    }
}

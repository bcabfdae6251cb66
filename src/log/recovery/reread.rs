//! Reads back batches that replay has not seen, to learn their producers.

use std::io;
use std::path::Path;

use super::replayed_log::LostBatches;
use crate::log::disk::{Disk, Mode, read_readable};
use crate::log::partition::LogState;
use crate::log::volume::layout::segment_path;
use crate::wire::batch::{BatchHeader, batches};

const READ_BYTES: u64 = 1 << 20;

/// Learns the producers of the `lost` batches that had reached their segment, before any can retry.
pub async fn reread(
    lost: &LostBatches,
    disk: &dyn Disk,
    directory: &Path,
    state: &mut LogState,
) -> io::Result<()> {
    let segment = state.segment_holding(lost.segment);
    if segment.base != lost.segment {
        return Ok(());
    }
    let (written_ms, path) = (segment.written_ms, segment_path(directory, lost.segment));
    let file = match disk.open(&path, Mode::Read).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    let (mut position, mut next) = (lost.bytes.start, lost.first);
    loop {
        let left = lost.bytes.end - position;
        let mut bytes = read_readable(&file, position, left.min(READ_BYTES) as usize).await?;
        let first = BatchHeader::peek(&bytes).map_or(0, BatchHeader::total_bytes);
        if first > bytes.len() && first as u64 <= left {
            bytes = read_readable(&file, position, first).await?;
        }
        bytes.truncate(state.intact_prefix(lost.segment, &bytes, next));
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

//! Reads back the batches that replay needs for producer state, but has not seen in the journal.

use std::io;
use std::path::Path;

use bytes::Bytes;

use super::replayed_log::ReplayedLog;
use crate::ids::Offset;
use crate::log::disk::{Disk, Mode, read_readable};
use crate::log::partition::{LogState, ProducerReplay, ProducerSearch};
use crate::log::segment::{Boundary, SegmentId};
use crate::log::volume::layout::segment_path;
use crate::wire::batch::BatchHeader;

const READ_BYTES: u64 = 1 << 20;

/// Completes the log's producer state before any producer can retry. The segments must hold all
/// that was replayed.
pub async fn rebuild_producers(
    log: &mut ReplayedLog,
    disk: &dyn Disk,
    directory: &Path,
) -> io::Result<()> {
    let state = &mut log.state;
    let mut lost = std::mem::take(&mut log.lost_producers);
    lost.retain(|&id| !state.producers.has_batch_of(id));
    let read =
        async |id: SegmentId, from| read_batches(disk, directory, state, id.base, from).await;
    let found = ProducerSearch::new(lost, &state.segments, state.active().bytes).run(read).await?;
    state.producers.restore(found);

    // Batches whose entries were lost may have reached their segment before that.
    for lost in &log.lost {
        let segment = state.segment_holding(lost.segment);
        if segment.base != lost.segment {
            continue;
        }
        let (written_ms, replay) = (segment.written_ms, ProducerReplay::new(&state.producers));
        let mut place = Boundary { position: lost.bytes.start, offset: lost.first };
        while place.position < lost.bytes.end {
            let mut chunk = read_batches(disk, directory, state, lost.segment, place).await?;
            chunk.truncate((lost.bytes.end - place.position) as usize);
            if chunk.is_empty() {
                break;
            }
            replay.apply(state, &chunk, written_ms);
            place = place.after(&chunk);
        }
    }
    Ok(())
}

/// Intact batches of the segment at `base`, starting at `from`. Empty if there are none.
async fn read_batches(
    disk: &dyn Disk,
    directory: &Path,
    state: &LogState,
    base: Offset,
    from: Boundary,
) -> io::Result<Bytes> {
    let file = match disk.open(&segment_path(directory, base), Mode::Read).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Bytes::new()),
        opened => opened?,
    };
    let left = state.segment_holding(base).bytes.saturating_sub(from.position);
    let mut bytes = read_readable(&file, from.position, left.min(READ_BYTES) as usize).await?;
    let first = BatchHeader::peek(&bytes).map_or(0, BatchHeader::total_bytes);
    if first > bytes.len() && first as u64 <= left {
        bytes = read_readable(&file, from.position, first).await?;
    }
    bytes.truncate(state.intact_prefix(base, &bytes, from.offset));
    Ok(bytes)
}

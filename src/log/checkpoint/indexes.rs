//! Writes the indexes that have fallen behind, and frees the memory of those that nobody reads.

use std::io;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::log::disk::{Mode, is_out_of_descriptors, is_out_of_space, write_padded};
use crate::log::partition::LogKey;
use crate::log::read::{LogReader, SegmentReader};
use crate::log::store::{SharedStore, Store};
use crate::log::volume::Volume;
use crate::log::volume::layout::index_path;

/// After a restart, a reader scans at most this much of a segment for want of an index.
const UNINDEXED_BYTES_MAX: u64 = 4 << 20;

pub async fn save_indexes(
    store: &SharedStore,
    volume: &Volume,
    pause: &impl AsyncFn(),
) -> io::Result<()> {
    let mut behind = Vec::new();
    let visit = |store: &mut Store, key: LogKey| {
        let log = &mut store.logs[key];
        if !log.is_in_use() || !log.files.owns_directory {
            return;
        }
        let active = log.state.active().base;
        let was_read = std::mem::take(&mut log.was_read_from_disk);
        for segment in &mut log.state.segments {
            let unsaved = segment.bytes - segment.index.saved.map_or(0, |saved| saved.covers_bytes);
            let is_closed = segment.base != active;
            if unsaved > if is_closed { 0 } else { UNINDEXED_BYTES_MAX } {
                behind.push((key, segment.id()));
            } else if is_closed && !was_read {
                segment.index.unload();
            }
        }
    };
    store.for_each_log(volume.index, pause, visit).await;
    let save = |(key, id)| async move {
        let Ok(reader) = LogReader::open(store, volume, key) else { return Ok(()) };
        match save_index(reader.segment(id)).await {
            Err(error) if is_out_of_space(&error) || is_out_of_descriptors(&error) => Ok(()),
            Err(_) if store.get().logs.is_deleted(key) => Ok(()),
            saved => saved,
        }
    };
    stream::iter(behind).map(Ok).try_for_each_concurrent(8, save).await
}

/// The file is not synced: the checkpoint holds its checksum, and a lost index is rebuilt.
async fn save_index(segment: SegmentReader<'_>) -> io::Result<()> {
    let loaded = segment.load_index().await;
    let index = loaded.and_then(|()| segment.with(|it| (it.index.to_file(), it.bytes)));
    let Ok((contents, covers_bytes)) = index else { return Ok(()) };
    let path = index_path(&segment.reader.directory, segment.id.base);
    let file = segment.reader.volume.disk.open(&path, Mode::Write).await?;
    write_padded(&file, 0, [&contents[..]].into_iter()).await?;
    // A log that was cut meanwhile keeps its old checksum, which the new file then fails.
    let _ = segment.with(|it| it.index.mark_saved(&contents, covers_bytes));
    Ok(())
}

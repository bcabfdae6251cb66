//! Moves the logs out of the base checkpoint, so that removed records can be erased.
//!
//! A checkpoint holds the last block of each log. Each shard can replace its own when records are
//! removed, but the base stays until the next start. So its logs move to the shards' checkpoints.

use std::io;

use futures_util::{StreamExt, stream};

use super::scan::width;
use crate::log::checkpoint::write_checkpoint;
use crate::log::disk::{Disk, is_out_of_space};
use crate::log::format::{BaseHeader, CheckpointHeader, encode_base, encode_checkpoint};
use crate::log::partition::SavedLog;
use crate::log::volume::layout::{Layout, is_of_a_shard};

/// To be called once the volume's base of the new run is synced, with its logs on each shard.
pub async fn clear_checkpoints(
    disk: &dyn Disk,
    layout: &Layout,
    base: &BaseHeader,
    shards: &[Vec<SavedLog>],
) -> io::Result<()> {
    let directory = layout.checkpoints();
    for (name, _) in disk.list(&directory).await?.iter().filter(|(name, _)| is_of_a_shard(name)) {
        disk.remove(&directory.join(name)).await?;
    }
    let mut logs = shards.iter().flatten();
    if logs.any(|(_, last_block)| !last_block.is_empty()) {
        match move_logs(disk, layout, base, shards).await {
            // Every step leaves a whole state, and a start is the way out of a full disk.
            Err(error) if is_out_of_space(&error) => tracing::warn!(
                "{error}; {:?} keeps the last 4 KiB of each partition until the next start",
                layout.base_checkpoint()
            ),
            moved => moved?,
        }
    }
    disk.sync_dir(&directory).await
}

async fn move_logs(
    disk: &dyn Disk,
    layout: &Layout,
    base: &BaseHeader,
    shards: &[Vec<SavedLog>],
) -> io::Result<()> {
    let &BaseHeader { run, has_lost_entries, .. } = base;
    let header = CheckpointHeader { run, replay_from: 0, has_lost_entries };
    let write = async |(shard, logs): (usize, &Vec<SavedLog>)| {
        let body = encode_checkpoint(&header, logs);
        write_checkpoint(disk, &layout.shard_checkpoint(shard), &body).await
    };
    // None may be left in flight, so all run to their end.
    let written: Vec<_> =
        stream::iter(shards).enumerate().map(write).buffered(width(disk)).collect().await;
    written.into_iter().collect::<io::Result<()>>()?;
    // Whatever its cause, a failed sync must not pass for a lack of room.
    disk.sync_dir(&layout.checkpoints()).await.map_err(io::Error::other)?;
    write_checkpoint(disk, &layout.base_checkpoint(), &encode_base(base, &[])).await
}

//! Syncs the segments and directories that were written since the last checkpoint.

use std::io;
use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::log::partition::{LogKey, Unsynced};
use crate::log::store::{LOGS_PER_STEP, SharedStore};
use crate::log::volume::Volume;
use crate::log::volume::layout::segment_path;

/// With this many logs, one sync of the file system costs less than a sync of each.
const TOGETHER_LOGS_MIN: usize = 32;

/// Syncs up to `width` logs at a time, unless they can all be synced at once.
pub async fn sync_logs(
    (store, volume): (&SharedStore, &Volume),
    keys: &[LogKey],
    width: usize,
    pause: &impl AsyncFn(),
) -> io::Result<()> {
    let (mut logs, mut files, mut directories) = (Vec::new(), Vec::new(), Vec::new());
    for (number, &key) in keys.iter().enumerate() {
        if (number + 1).is_multiple_of(LOGS_PER_STEP) {
            pause().await;
        }
        if let Some(log) = store.get().get_mut(key) {
            let (directory, unsynced) = (volume.layout().directory(log), log.files.take_unsynced());
            files.extend(unsynced.segments.iter().map(|&base| segment_path(&directory, base)));
            directories.extend(unsynced.directory.then(|| directory.clone()));
            logs.push((key, directory, unsynced));
        }
    }
    files.append(&mut directories);
    if logs.len() >= TOGETHER_LOGS_MIN && volume.disk.sync_together(files).await? {
        return Ok(());
    }
    let sync = |log| sync_log(store, volume, log);
    stream::iter(logs).map(Ok).try_for_each_concurrent(width, sync).await
}

async fn sync_log(
    store: &SharedStore,
    volume: &Volume,
    (key, directory, unsynced): (LogKey, PathBuf, Unsynced),
) -> io::Result<()> {
    for base in unsynced.segments {
        let open = store.get().get(key).and_then(|log| log.files.open_segment(base));
        match open {
            Some(file) => file.sync().await?,
            None => volume.sync_file(&segment_path(&directory, base)).await?,
        }
    }
    if !unsynced.directory {
        return Ok(());
    }
    let is_deleted = || store.get().logs.is_deleted(key);
    match volume.sync_dir(&directory).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound && is_deleted() => Ok(()),
        synced => synced,
    }
}

//! Notes outside the journal how far it is synced.
//!
//! A journal whose last commits are damaged, or whose newest file is lost, looks by itself like one
//! that ended there. This file tells recovery that it went on. It holds two empty commits, which are
//! overwritten in turn. It is never synced, and recovery does without it if it is missing or torn.

use std::io;
use std::path::Path;
use std::time::Duration;

use super::disk::{BLOCK_BYTES, Disk, Mode, is_out_of_space};
use super::entry::Ticket;
use super::frames::read_file;
use super::journal::encode_empty_commit;
use super::recovery::RecoveryError;
use super::storage::Storage;

/// Each write may hold up a commit for a moment.
const INTERVAL_MIN: Duration = Duration::from_millis(200);
const FILE_BYTES: u64 = 2 * BLOCK_BYTES as u64;

/// Every entry of `run` below this was synced.
pub(super) async fn read_synced(
    disk: &dyn Disk,
    path: &Path,
    run: u64,
) -> Result<Ticket, RecoveryError> {
    let frames = match read_file(disk, &(path.to_owned(), FILE_BYTES), run).await {
        Err(RecoveryError::Io(error)) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read?.0,
    };
    Ok(frames.iter().filter(|frame| frame.is_intact).map(|frame| frame.synced).max().unwrap_or(0))
}

impl Storage {
    pub(super) async fn note_syncs_forever(&self) -> io::Result<()> {
        let (path, mut open) = (self.layout.synced(self.shard), None);
        let (mut noted, mut position, mut earliest) = (0, 0, self.store().now);
        loop {
            self.next_tick().await;
            let (synced, now) = {
                let store = self.store();
                (store.journal.synced, store.now)
            };
            if synced == noted || now < earliest {
                continue;
            }
            earliest = now + INTERVAL_MIN;
            let write = async {
                let file = match &open {
                    Some(file) => file,
                    None => {
                        open.insert(self.patiently(|disk| disk.open(&path, Mode::Write)).await?)
                    }
                };
                let mut fill = |buffer: &mut [u8]| encode_empty_commit(self.run, synced, buffer);
                file.clone().write(position, BLOCK_BYTES, &mut fill).await
            };
            match write.await {
                Ok(()) => {
                    (noted, position) = (synced, (position + BLOCK_BYTES as u64) % FILE_BYTES)
                }
                Err(error) if is_out_of_space(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

//! Notes outside the journal how far it is synced.
//!
//! A journal whose last commits are damaged, or whose newest file is lost, looks by itself like one
//! that ended there. This file tells recovery that it went on. It holds two empty commits, which
//! are overwritten in turn. It is never synced, and recovery does without it if it is missing or
//! torn.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::queue::encode_empty_commit;
use super::state::JournalState;
use crate::log::disk::{BLOCK_BYTES, File, Mode, is_out_of_space};
use crate::log::partition::Lsn;

/// Each write may hold up a commit for a moment.
const INTERVAL_MIN: Duration = Duration::from_millis(200);
pub const MARKER_BYTES: u64 = 2 * BLOCK_BYTES as u64;

pub struct SyncMarker<'a> {
    journal: &'a JournalState,
    file: Option<Rc<dyn File>>,
    position: u64,
}

impl<'a> SyncMarker<'a> {
    pub fn new(journal: &'a JournalState) -> Self {
        Self { journal, file: None, position: 0 }
    }

    pub async fn run(mut self) -> io::Result<()> {
        let clock = &self.journal.volume.clock;
        let (mut noted, mut earliest) = (0, clock.now());
        loop {
            clock.next_tick().await;
            let synced = self.journal.queue().synced();
            if synced == noted || clock.now() < earliest {
                continue;
            }
            earliest = clock.now() + INTERVAL_MIN;
            match self.write(synced).await {
                Ok(()) => noted = synced,
                Err(error) if is_out_of_space(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn write(&mut self, synced: Lsn) -> io::Result<()> {
        let (path, volume) = (&self.journal.paths.sync_marker, &self.journal.volume);
        let file = match &self.file {
            Some(file) => file,
            None => {
                self.file.insert(volume.with_descriptor(|disk| disk.open(path, Mode::Write)).await?)
            }
        };
        let mut fill = |buffer: &mut [u8]| encode_empty_commit(volume.shard.run, synced, buffer);
        file.clone().write(self.position, BLOCK_BYTES, &mut fill).await?;
        self.position = (self.position + BLOCK_BYTES as u64) % MARKER_BYTES;
        Ok(())
    }
}

//! Group commit: all that gathered while the last write was in flight goes out in the next.

use std::io;
use std::task::Poll;

use super::disk::is_out_of_space;
use super::journal::Stores;
use super::journal_files::OpenFile;
use super::storage::Storage;
use super::store::LogKey;

/// Bounds the time for which one commit holds the core and the disk.
const FRAME_BYTES_MAX: u64 = 4 << 20;

impl Storage {
    pub(super) async fn commit_forever(&self, on_stored: impl Fn(&[LogKey])) -> io::Result<()> {
        let (mut stores, mut advanced) = (Vec::new(), Vec::new());
        self.commit_wanted().await;
        let mut file = self.next_journal_file().await;
        loop {
            self.commit_wanted().await;
            self.store().seal_all();
            if self.store().journal.wants_next_file {
                self.switch_file(&mut file).await?;
            } else if !self.store().journal.has_entries() && self.store().journal.owes_sync() {
                self.sync_journal(&file).await?;
            } else if !self.store().journal.has_entries() && !self.store().journal.owes_voucher {
                continue;
            } else if self.write_frame(&mut file, &mut stores).await? {
                self.mark_stored(&mut stores, &mut advanced);
                on_stored(&advanced);
            } else {
                self.switch_file(&mut file).await?;
            }
        }
    }

    async fn switch_file(&self, file: &mut OpenFile) -> io::Result<()> {
        // Replay takes a gap before a later file for damage, so none may be left behind.
        self.sync_journal(file).await?;
        let closed = std::mem::replace(file, self.next_journal_file().await);
        let (mut files, mut schedule) = (self.files.borrow_mut(), self.schedule.borrow_mut());
        let journal = &mut self.store().journal;
        journal.wants_next_file = false;
        files.close(closed, journal.issued);
        files.retire_below(schedule.reached);
        schedule.work.raise();
        Ok(())
    }

    async fn commit_wanted(&self) {
        std::future::poll_fn(|cx| {
            let mut store = self.store();
            let journal = &store.journal;
            if store.has_open_batches()
                || journal.has_entries()
                || journal.owes_sync()
                || journal.owes_voucher
                || journal.wants_next_file
            {
                return Poll::Ready(());
            }
            store.journal.work.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// False if the file has no room for the next entry.
    async fn write_frame(&self, file: &mut OpenFile, stores: &mut Vec<Stores>) -> io::Result<bool> {
        let room = self.files.borrow().file_bytes.saturating_sub(file.position);
        let (commit, is_synced_so_far) = {
            let journal = &self.store().journal;
            (journal.plan(room.min(FRAME_BYTES_MAX) as usize), journal.synced == journal.issued)
        };
        if commit.frame_bytes as u64 > room && file.position > 0 {
            return Ok(false);
        }
        // A synchronous write saves a trip to the kernel, but vouches only for its own bytes.
        // Recovery skips a recycled file unless its first frame is new, so that is always synced.
        let must_sync = commit.must_sync || file.position == 0;
        let writes_through = must_sync && is_synced_so_far;
        let handle = if writes_through { &file.through } else { &file.plain }.clone();
        let mut fill = |buffer: &mut [u8]| self.store().journal.encode(commit, self.run, buffer);
        loop {
            match handle.clone().write(file.position, commit.frame_bytes, &mut fill).await {
                Err(error) if is_out_of_space(&error) => {
                    file.note_refused_write(commit.frame_bytes);
                    self.await_room(&error).await;
                    // This file was never zeroed to its end, but the next may have been.
                    if self.files.borrow().has_next() {
                        return Ok(false);
                    }
                }
                written => break written?,
            }
        }
        self.store().journal.complete(commit, stores);
        file.position += commit.frame_bytes as u64;
        self.files.borrow_mut().note_filled(file.position);
        if writes_through {
            self.mark_synced();
        } else if must_sync {
            self.sync_journal(file).await?;
        }
        Ok(true)
    }

    async fn sync_journal(&self, file: &OpenFile) -> io::Result<()> {
        let is_behind = {
            let journal = &self.store().journal;
            journal.synced < journal.issued
        };
        if is_behind {
            file.plain.clone().sync().await?;
            self.mark_synced();
        }
        Ok(())
    }

    fn mark_synced(&self) {
        let mut store = self.store();
        store.journal.synced = store.journal.issued;
        store.flush.wake_if_wanted();
        store.progress.raise();
    }

    fn mark_stored(&self, stores: &mut Vec<Stores>, advanced: &mut Vec<LogKey>) {
        let mut store = self.store();
        advanced.clear();
        for Stores { log: key, generation, start, end } in stores.drain(..) {
            if let Some(log) = store.get_mut(key).filter(|log| log.generation == generation) {
                (log.stored_start, log.stored, log.has_unstored_cut) = (start, end, false);
                advanced.push(key);
            }
        }
        advanced.sort_unstable();
        advanced.dedup();
    }
}

//! Group commit: all that gathered while the last write was in flight goes out in the next.

use std::cell::RefCell;
use std::io;

use super::pool::{FilePool, OpenFile};
use super::queue::{JournalQueue, Stored, Task};
use crate::log::disk::is_out_of_space;
use crate::log::volume::Volume;

/// Bounds the time for which one commit holds the core and the disk.
const FRAME_BYTES_MAX: u64 = 4 << 20;

/// The owner of the logs that a journal serves.
pub trait CommitListener {
    /// Must queue the batches of the unsealed logs.
    fn before_commit(&mut self);
    fn on_synced(&mut self);
    fn on_committed(&mut self, stored: &[Stored]);
}

pub struct JournalWriter<'a, L> {
    pub(super) queue: &'a RefCell<JournalQueue>,
    pub(super) pool: &'a RefCell<FilePool>,
    pub(super) volume: &'a Volume,
    pub(super) listener: L,
}

impl<L: CommitListener> JournalWriter<'_, L> {
    pub async fn run(mut self) -> io::Result<()> {
        let mut stored = Vec::new();
        self.until_work().await;
        let mut file = self.next_file().await;
        loop {
            self.until_work().await;
            self.listener.before_commit();
            let task = self.queue.borrow().next_task();
            match task {
                None => {}
                Some(Task::Sync) => self.sync(&file).await?,
                Some(Task::Commit) if self.commit(&mut file, &mut stored).await? => {
                    self.listener.on_committed(&stored);
                    stored.clear();
                }
                Some(Task::Commit | Task::SwitchFile) => self.switch_file(&mut file).await?,
            }
        }
    }

    async fn until_work(&self) {
        std::future::poll_fn(|cx| self.queue.borrow_mut().poll_work(cx.waker())).await;
    }

    async fn next_file(&self) -> OpenFile {
        std::future::poll_fn(|cx| {
            let (first, now) = (self.queue.borrow().written(), self.volume.clock.now());
            self.pool.borrow_mut().poll_next(cx.waker(), first, now)
        })
        .await
    }

    async fn switch_file(&mut self, file: &mut OpenFile) -> io::Result<()> {
        // Replay takes a gap before a later file for damage, so this one must be synced first.
        self.sync(file).await?;
        let closed = std::mem::replace(file, self.next_file().await);
        let mut queue = self.queue.borrow_mut();
        queue.note_file_switched();
        self.pool.borrow_mut().close(closed, queue.written());
        Ok(())
    }

    /// Writes one frame. False if the file has no room for the next entry.
    async fn commit(&mut self, file: &mut OpenFile, stored: &mut Vec<Stored>) -> io::Result<bool> {
        let room = self.pool.borrow().file_bytes().saturating_sub(file.position);
        let commit = self.queue.borrow().plan(room.min(FRAME_BYTES_MAX) as usize);
        if commit.frame_bytes as u64 > room && file.position > 0 {
            return Ok(false);
        }
        // Recovery skips a recycled file unless its first frame is new, so that is always synced.
        let must_sync = commit.must_sync || file.position == 0;
        // An O_DSYNC write saves a system call, but syncs only its own bytes.
        let writes_through = must_sync && self.is_synced();
        let handle = if writes_through { &file.through } else { &file.plain }.clone();
        let (queue, run) = (self.queue, self.volume.shard.run);
        let mut fill = |buffer: &mut [u8]| queue.borrow().encode(commit, run, buffer);
        loop {
            match handle.clone().write(file.position, commit.frame_bytes, &mut fill).await {
                Err(error) if is_out_of_space(&error) => {
                    file.note_refused_write(commit.frame_bytes);
                    self.volume.await_room(&error).await;
                    // This file was never zeroed to its end, but the next may have been.
                    if self.pool.borrow().has_next() {
                        return Ok(false);
                    }
                }
                written => break written?,
            }
        }
        queue.borrow_mut().complete(commit, stored);
        file.position += commit.frame_bytes as u64;
        self.pool.borrow_mut().note_filled(file.position);
        if writes_through {
            self.mark_synced();
        } else if must_sync {
            self.sync(file).await?;
        }
        Ok(true)
    }

    fn is_synced(&self) -> bool {
        let queue = self.queue.borrow();
        queue.synced() == queue.written()
    }

    async fn sync(&mut self, file: &OpenFile) -> io::Result<()> {
        if !self.is_synced() {
            file.plain.clone().sync().await?;
            self.mark_synced();
        }
        Ok(())
    }

    fn mark_synced(&mut self) {
        self.queue.borrow_mut().mark_synced();
        self.listener.on_synced();
    }
}

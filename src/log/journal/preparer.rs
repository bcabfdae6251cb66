//! Keeps the next journal file open and zeroed, so that a commit never waits for one.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::task::Poll;

use super::pool::{FilePool, OpenFile, Slot};
use super::queue::JournalQueue;
use crate::log::disk::{BLOCK_BYTES, File, Mode, is_out_of_space};
use crate::log::volume::{JournalPaths, Volume};

pub const ZEROING_STEP_BYTES: usize = 256 << 10;
/// Each commit waits for the zeroes that were written before it.
const ZEROING_STEP_BYTES_BUSY: usize = 32 << 10;

pub struct FilePreparer<'a> {
    pub(super) queue: &'a RefCell<JournalQueue>,
    pub(super) pool: &'a RefCell<FilePool>,
    pub(super) paths: &'a JournalPaths,
    pub(super) volume: &'a Volume,
}

impl FilePreparer<'_> {
    pub async fn run(self) -> io::Result<()> {
        loop {
            let file = self.prepare().await?;
            self.pool.borrow_mut().set_next(file);
            self.until(|pool| !pool.has_next()).await;
        }
    }

    async fn until(&self, holds: impl Fn(&FilePool) -> bool) {
        std::future::poll_fn(|cx| {
            self.pool.borrow_mut().wake_preparer(cx.waker());
            if holds(&self.pool.borrow()) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn new_slot(&self) -> Slot {
        let room = |slot| self.volume.space.room_in(self.paths.directory(slot).0);
        self.pool.borrow_mut().new_slot(self.paths.directory_count(), room)
    }

    async fn prepare(&self) -> io::Result<OpenFile> {
        let recycled = self.pool.borrow_mut().take_spare();
        let slot = recycled.unwrap_or_else(|| self.new_slot());
        let path = self.paths.file(slot.number);
        let plain = self.volume.with_room(|disk| disk.open(&path, Mode::Write)).await?;
        let through =
            self.volume.with_descriptor(|disk| disk.open(&path, Mode::WriteThrough)).await?;
        let mut is_short = false;
        if recycled.is_none() {
            is_short = !self.zero(&plain).await?;
            plain.clone().sync().await?;
            self.volume.sync_dir(&self.paths.directory(slot.number).1).await?;
        }
        Ok(OpenFile::new(slot, plain, through, is_short))
    }

    /// A full disk may refuse writes to a short file, and then the next one must be ready.
    fn may_zero_slowly(&self) -> bool {
        self.queue.borrow().is_busy() && !self.pool.borrow().is_short()
    }

    /// Returns whether it got to the file's end. While commits go on, it only keeps ahead of them.
    async fn zero(&self, file: &Rc<dyn File>) -> io::Result<bool> {
        let (file_bytes, mut position) = (self.pool.borrow().file_bytes(), 0);
        let target = |pool: &FilePool| pool.filled_bytes() * 3 / 2;
        // A journal that outruns the zeroing has large commits, which gain little from it.
        while position < file_bytes && !self.pool.borrow().is_awaited() {
            let behind = target(&self.pool.borrow()).saturating_sub(position);
            let step = match self.may_zero_slowly() {
                true => (behind as usize).clamp(ZEROING_STEP_BYTES_BUSY, ZEROING_STEP_BYTES),
                false => ZEROING_STEP_BYTES,
            };
            let step = step.next_multiple_of(BLOCK_BYTES).min((file_bytes - position) as usize);
            match file.clone().write(position, step, &mut |zeroes| zeroes.fill(0)).await {
                Err(error) if is_out_of_space(&error) => self.volume.await_room(&error).await,
                written => position += written.map(|()| step as u64)?,
            }
            let is_due = self.until(|pool| {
                pool.is_awaited() || target(pool) > position || !self.may_zero_slowly()
            });
            futures_lite::future::or(is_due, self.volume.clock.next_tick()).await;
        }
        Ok(position >= file_bytes)
    }
}

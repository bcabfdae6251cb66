//! Keeps the next journal file open and zeroed, so that a commit never waits for one.

use std::io;
use std::rc::Rc;
use std::task::Poll;

use super::pool::{FilePool, OpenFile, Slot};
use super::state::JournalState;
use crate::log::disk::{BLOCK_BYTES, File, Mode, is_out_of_space};

pub const ZEROING_STEP_BYTES: usize = 256 << 10;
/// Each commit waits for the zeroes that were written before it.
const ZEROING_STEP_BYTES_BUSY: usize = 32 << 10;
const TIMED_SYNCS: usize = 8;

pub struct FilePreparer<'a>(pub &'a JournalState);

impl FilePreparer<'_> {
    pub async fn run(self) -> io::Result<()> {
        let mut file = self.prepare().await?;
        match self.time_syncs().await {
            Err(error) if is_out_of_space(&error) => {}
            timed => timed?,
        }
        loop {
            self.0.pool().set_next(file);
            self.until(|pool| !pool.has_next()).await;
            file = self.prepare().await?;
        }
    }

    /// A shard that is busy from its start on would never see how fast a sync can be.
    /// The sync marker's file serves for this, since it says nothing before the first commit.
    async fn time_syncs(&self) -> io::Result<()> {
        let (volume, path) = (&self.0.volume, &self.0.paths.sync_marker);
        let file = volume.with_descriptor(|disk| disk.open(path, Mode::WriteThrough)).await?;
        for _ in 0..TIMED_SYNCS {
            let start = volume.speed.now();
            file.clone().write(0, BLOCK_BYTES, &mut |zeroes| zeroes.fill(0)).await?;
            volume.speed.note_sync(start);
        }
        Ok(())
    }

    async fn until(&self, holds: impl Fn(&FilePool) -> bool) {
        std::future::poll_fn(|cx| {
            self.0.pool().wake_preparer(cx.waker());
            if holds(&self.0.pool()) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn new_slot(&self) -> Slot {
        let room = |slot| self.0.volume.space.room_in(self.0.paths.directory(slot).0);
        self.0.pool().new_slot(self.0.paths.directory_count(), room)
    }

    async fn prepare(&self) -> io::Result<OpenFile> {
        let recycled = self.0.pool().take_spare();
        let slot = recycled.unwrap_or_else(|| self.new_slot());
        let path = self.0.paths.file(slot.number);
        let plain = self.0.volume.with_room(|disk| disk.open(&path, Mode::Write)).await?;
        let reopen =
            async |mode| self.0.volume.with_descriptor(|disk| disk.open(&path, mode)).await;
        let (through, buffered) =
            (reopen(Mode::WriteThrough).await?, reopen(Mode::BufferedWrite).await?);
        let mut is_short = false;
        if recycled.is_none() {
            is_short = !self.zero(&plain).await?;
            plain.clone().sync().await?;
            self.0.volume.sync_dir(&self.0.paths.directory(slot.number).1).await?;
        }
        Ok(OpenFile::new(slot, [plain, through, buffered], is_short))
    }

    /// A full disk may refuse writes to a short file, and then the next one must be ready.
    fn may_zero_slowly(&self, pool: &FilePool) -> bool {
        self.0.queue().is_busy() && !pool.is_short()
    }

    /// Returns whether it got to the file's end. While commits go on, it only keeps ahead of them.
    async fn zero(&self, file: &Rc<dyn File>) -> io::Result<bool> {
        let (file_bytes, mut position) = (self.0.pool().file_bytes(), 0);
        let target = |pool: &FilePool| pool.filled_bytes() * 3 / 2;
        // A journal that outruns the zeroing has large commits, which gain little from it.
        while position < file_bytes && !self.0.pool().is_awaited() {
            let behind = target(&self.0.pool()).saturating_sub(position);
            let step = match self.may_zero_slowly(&self.0.pool()) {
                true => (behind as usize).clamp(ZEROING_STEP_BYTES_BUSY, ZEROING_STEP_BYTES),
                false => ZEROING_STEP_BYTES,
            };
            let step = step.next_multiple_of(BLOCK_BYTES).min((file_bytes - position) as usize);
            match file.clone().write(position, step, &mut |zeroes| zeroes.fill(0)).await {
                Err(error) if is_out_of_space(&error) => self.0.volume.await_room(&error).await,
                written => position += written.map(|()| step as u64)?,
            }
            self.0.volume.speed.note_written(step);
            let is_due = self.until(|pool| {
                pool.is_awaited() || target(pool) > position || !self.may_zero_slowly(pool)
            });
            futures_lite::future::or(is_due, self.0.volume.clock.next_tick()).await;
        }
        Ok(position >= file_bytes)
    }
}

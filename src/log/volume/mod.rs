//! A node's data directories: their layout, their free space, and what a shard does when a disk
//! lacks room or fails.

mod destinations;
mod disks;
pub mod layout;
mod placement;
mod space;
mod speed;

use std::cell::{Cell, RefCell};
use std::io;
use std::path::Path;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

pub use self::destinations::{Destination, Destinations, Progress};
pub use self::disks::{DataDirectory, Disks, Journals};
pub use self::layout::{JournalPaths, Layout};
pub use self::placement::Placement;
pub use self::space::Space;
use self::speed::DiskSpeed;
use super::clock::Clock;
use super::disk::{Disk, Io, Mode, is_out_of_descriptors, is_out_of_space};
use super::signal::Signal;

/// The layout of a volume, and the numbers that name one shard's files in it.
#[derive(Clone)]
pub struct ShardLayout {
    pub index: usize,
    /// A random number for this start of the process and this volume.
    pub run: u64,
    pub shard_count: usize,
    pub layout: Layout,
}

/// One shard's access to the data directories that share a journal, which is normally one.
pub struct Volume {
    pub index: usize,
    pub disk: Rc<dyn Disk>,
    pub shard: ShardLayout,
    pub space: Rc<Space>,
    pub clock: Rc<Clock>,
    pub speed: DiskSpeed,
    /// Closes the files that are open only to save opening them again.
    free_descriptors: Box<dyn Fn()>,
    /// A partition's directory was made or removed since the last checkpoint.
    roots_changed: Cell<bool>,
    failure: Cell<Option<io::Error>>,
    failed: RefCell<Signal>,
}

impl Volume {
    pub fn new(
        disk: Rc<dyn Disk>,
        shard: ShardLayout,
        space: Rc<Space>,
        clock: Rc<Clock>,
        now: Box<dyn Fn() -> Instant>,
        free_descriptors: Box<dyn Fn()>,
    ) -> Self {
        let (roots_changed, failure, failed) = Default::default();
        let speed = DiskSpeed::new(now, shard.shard_count as u64);
        let index = shard.layout.disks.volume_of(shard.layout.roots.start);
        Self {
            index,
            disk,
            shard,
            space,
            clock,
            speed,
            free_descriptors,
            roots_changed,
            failure,
            failed,
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.shard.layout
    }

    /// Why the volume is offline.
    pub fn offline_cause(&self) -> Option<&str> {
        self.layout().disks.failure(self.layout().roots.start)
    }

    pub fn check_online(&self) -> io::Result<()> {
        let offline = |cause| Err(io::Error::other(format!("its disk is offline: {cause}")));
        self.offline_cause().map_or(Ok(()), offline)
    }

    pub fn fail(&self, error: &io::Error) {
        self.layout().disks.fail(self.layout().roots.start, &error.to_string());
    }

    /// Drops `work` once the volume is offline, since its disk may never answer.
    pub async fn unless_offline<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = pin!(work);
        std::future::poll_fn(|cx| {
            self.check_online()?;
            let poll = work.as_mut().poll(cx);
            // The process does not outlive its only volume.
            if poll.is_pending() && self.layout().disks.volume_count() > 1 {
                self.clock.wake_at_tick(cx.waker());
            }
            poll.map(Ok)
        })
        .await
    }

    /// Whether records may be appended in each of its directories.
    pub fn has_room(&self) -> bool {
        self.layout().roots.clone().all(|root| self.space.has_room(root))
    }

    pub fn has_room_anywhere(&self) -> bool {
        self.layout().roots.clone().any(|root| self.space.has_room(root))
    }

    pub fn awaits_room(&self) -> bool {
        self.space.awaits_room(self.layout().roots.start)
    }

    pub fn note_refused_write(&self, refusal: &io::Error) {
        self.space.note_refused_write(self.layout().roots.clone(), refusal, self.clock.now());
    }

    /// Asks each disk for its free space. Returns whether any has become full, or has room again.
    pub fn measure_space(&self, unflushed_bytes: usize) -> bool {
        let (shard, reserve, mut has_changed) = (self.shard.index, self.space.reserve(), false);
        for (index, root) in self.layout().roots.clone().zip(self.layout().root_paths()) {
            // Without an answer, the disk's refusal of a write is the only sign.
            let free = self.disk.free_bytes(root).unwrap_or(u64::MAX);
            match self.space.update(index, free, unflushed_bytes as u64, self.clock.now()) {
                Some(true) => tracing::warn!(
                    "shard {shard} refuses records: {root:?} has {free} bytes free, and \
                     log.dir.reserved.bytes is {reserve}. Delete topics or records, lower their \
                     retention, or add space"
                ),
                Some(false) => {
                    tracing::info!("shard {shard} takes records again: {root:?} has room")
                }
                None => continue,
            }
            has_changed = true;
        }
        has_changed
    }

    /// What the average disk has written so far, for this shard or for anyone else.
    pub fn disk_written_bytes(&self) -> Option<u64> {
        let written = self.layout().root_paths().map(|root| self.disk.written_bytes(root));
        written.sum::<Option<u64>>()?.checked_div(self.layout().roots.len() as u64)
    }

    /// Runs an operation that needs a file descriptor, once a tick until it gets one.
    pub async fn with_descriptor<T>(
        &self,
        operation: impl Fn(&dyn Disk) -> Io<T>,
    ) -> io::Result<T> {
        loop {
            match operation(&*self.disk).await {
                Err(error) if is_out_of_descriptors(&error) => (self.free_descriptors)(),
                result => return result,
            }
            self.clock.next_tick().await;
        }
    }

    /// As [`Self::with_descriptor`], and also waits for room. `operation` must be safe to repeat.
    pub async fn with_room<T>(&self, operation: impl Fn(&dyn Disk) -> Io<T>) -> io::Result<T> {
        loop {
            match self.with_descriptor(&operation).await {
                Err(error) if is_out_of_space(&error) => self.await_room(&error).await,
                result => return result,
            }
        }
    }

    pub async fn await_room(&self, refusal: &io::Error) {
        self.note_refused_write(refusal);
        self.clock.next_tick().await;
    }

    pub async fn sync_dir(&self, path: &Path) -> io::Result<()> {
        self.with_descriptor(|disk| disk.sync_dir(path)).await
    }

    /// A missing file is no error: files are removed only once the journal has synced the reason.
    pub async fn sync_file(&self, path: &Path) -> io::Result<()> {
        match self.with_descriptor(|disk| disk.open(path, Mode::Read)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            opened => opened?.sync().await,
        }
    }

    pub fn note_root_change(&self) {
        self.roots_changed.set(true);
    }

    pub async fn sync_changed_roots(&self) -> io::Result<()> {
        if self.roots_changed.take() {
            for root in self.layout().root_paths() {
                self.sync_dir(root).await?;
            }
        }
        Ok(())
    }

    /// Returns only an error that `is_harmless`. Any other goes to [`Self::failure`], and this call
    /// never returns, so that its caller cannot try again.
    pub async fn halt_on_failure(
        &self,
        operation: Io<()>,
        is_harmless: fn(&io::Error) -> bool,
    ) -> io::Result<()> {
        match operation.await {
            Err(error) if !is_harmless(&error) => {
                self.failure.set(Some(error));
                self.failed.borrow_mut().raise();
                std::future::pending().await
            }
            outcome => outcome,
        }
    }

    /// Waits until [`Self::halt_on_failure`] has met a failure.
    pub async fn failure(&self) -> io::Error {
        std::future::poll_fn(|cx| {
            self.failed.borrow_mut().register(cx.waker());
            self.failure.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

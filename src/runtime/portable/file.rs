//! Files whose system calls block on other threads.
//!
//! As on io_uring, a call starts when it is first polled. From then on it owns its file and its
//! bytes, and runs to its end even if its caller has gone.

use std::cell::Cell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use bytes::Bytes;
use futures_channel::oneshot;
use rustix::fs::{FallocateFlags, fallocate};

use crate::log::{File, Io, Mode};
use crate::runtime::linux::blocking_write::{self, AlignedBuffer, uninterrupted};
use crate::runtime::linux::disk::{FileIo, at};
use crate::runtime::linux::page_cache;
use crate::runtime::linux::pinned_pages::Pinning;
use crate::runtime::linux::read_buffer::ReadBuffer;
use crate::runtime::linux::write_layout::WriteLayout;

/// A shard's view of the writes and syncs that it has given to tokio's blocking threads.
#[derive(Clone, Default)]
pub struct DiskThreads {
    in_flight: Rc<Cell<usize>>,
    has_finished_any: Arc<AtomicBool>,
}

/// Counts a call until its caller has the result, or has gone.
struct InFlight<'a>(&'a Cell<usize>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

impl DiskThreads {
    pub fn is_idle(&self) -> bool {
        self.in_flight.get() == 0
    }

    /// Whether a write or a sync has finished since this last returned true.
    #[inline]
    pub fn reap(&self) -> bool {
        self.has_finished_any.load(Ordering::Relaxed)
            && self.has_finished_any.swap(false, Ordering::Acquire)
    }

    async fn run_counted(
        &self,
        call: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let ((reply, result), has_finished) = (oneshot::channel(), self.has_finished_any.clone());
        self.in_flight.set(self.in_flight.get() + 1);
        let _in_flight = InFlight(&self.in_flight);
        tokio::task::spawn_blocking(move || {
            let _ = reply.send(call());
            // Second, so that whoever sees the flag finds the result.
            has_finished.store(true, Ordering::Release);
        });
        result.await.expect("a disk thread does not panic")
    }
}

impl FileIo for DiskThreads {
    fn on_helper_thread<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + 'static {
        let start = || tokio::task::spawn_blocking(call);
        async { start().await.expect("a helper thread does not panic") }
    }

    fn adopt(&self, file: fs::File, path: PathBuf, mode: Mode) -> Rc<dyn File> {
        let pinning = Pinning::of(&file, mode);
        Rc::new(ThreadedFile { file: Arc::new(file), threads: self.clone(), path, mode, pinning })
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        self.blocking(path, "sync", |path| fs::File::open(path)?.sync_data())
    }
}

struct ThreadedFile {
    file: Arc<fs::File>,
    threads: DiskThreads,
    path: PathBuf,
    mode: Mode,
    pinning: Option<Pinning>,
}

fn read_into(file: &fs::File, mut buffer: ReadBuffer) -> io::Result<Bytes> {
    while let Some((position, into)) = buffer.next_step() {
        let read = || rustix::io::pread(file, &mut *into, position).map(|(read, _)| read.len());
        let count = rustix::io::retry_on_intr(read)?;
        // SAFETY: the kernel has written that many bytes.
        unsafe { buffer.note_filled(count) };
    }
    Ok(buffer.into_bytes())
}

impl ThreadedFile {
    fn write_layout(self: Rc<Self>, position: u64, layout: WriteLayout<AlignedBuffer>) -> Io<()> {
        let mode = self.mode;
        self.change("write", move |file| blocking_write::write(file, mode, position, &layout))
    }

    fn change(
        self: Rc<Self>,
        action: &'static str,
        call: impl Fn(&fs::File) -> io::Result<()> + Send + 'static,
    ) -> Io<()> {
        Box::pin(async move {
            let file = self.file.clone();
            let done = self.threads.run_counted(move || uninterrupted(|| call(&file))).await;
            done.map_err(|error| at(&self.path, action, error))
        })
    }
}

impl File for ThreadedFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        let mut buffer = AlignedBuffer::zeroed(len);
        fill(buffer.as_mut());
        self.write_layout(position, WriteLayout::of_buffer(buffer))
    }

    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        self.write_layout(position, WriteLayout::of_parts(parts, AlignedBuffer::zeroed))
    }

    fn allocate(self: Rc<Self>, bytes: Range<u64>) -> Io<()> {
        let (start, len) = (bytes.start, bytes.end - bytes.start);
        self.change("extend", move |file| Ok(fallocate(file, FallocateFlags::empty(), start, len)?))
    }

    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        let (file, pins) = (self.file.clone(), self.pinning.is_some());
        let read = move |_: &Path| {
            let mut buffer = ReadBuffer::new(position, len);
            if pins {
                buffer.splice_from(&file);
            }
            read_into(&file, buffer)
        };
        self.threads.blocking(&self.path, "read", read)
    }

    fn misses_cache(&self, position: u64) -> bool {
        page_cache::is_cached(&self.file, position).is_ok_and(|is_cached| !is_cached)
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        self.change("sync", fs::File::sync_data)
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.change("trim", move |file| file.set_len(len))
    }
}

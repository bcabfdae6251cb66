//! Files on io_uring: reads, writes and syncs go through the shard's ring, and the rest to its
//! helper threads.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use glommio::allocate_dma_buffer;
use glommio::io::DmaBuffer;

use super::ring::Ring;
use crate::log::{File, Io, Mode};
use crate::runtime::linux::blocking_write::{self, AlignedBuffer};
use crate::runtime::linux::disk::{FileIo, at};
use crate::runtime::linux::page_cache;
use crate::runtime::linux::pinned_pages::Pinning;
use crate::runtime::linux::read_buffer::ReadBuffer;
use crate::runtime::linux::write_layout::WriteLayout;

struct UringFile {
    file: Arc<fs::File>,
    ring: Rc<Ring>,
    path: PathBuf,
    mode: Mode,
    pinning: Option<Pinning>,
}

impl FileIo for Rc<Ring> {
    fn on_helper_thread<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + 'static {
        let ring = self.clone();
        async move { ring.helpers.run(call).await }
    }

    fn adopt(&self, file: fs::File, path: PathBuf, mode: Mode) -> Rc<dyn File> {
        let pinning = Pinning::of(&file, mode);
        Rc::new(UringFile { file: Arc::new(file), ring: self.clone(), path, mode, pinning })
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        let (ring, path) = (self.clone(), path.to_owned());
        Box::pin(async move {
            let directory = fs::File::open(&path).map_err(|error| at(&path, "open", error))?;
            ring.sync(Rc::new(directory)).await.map_err(|error| at(&path, "sync", error))
        })
    }
}

impl AsRawFd for UringFile {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

impl UringFile {
    /// The kernel runs a ring's writes to the page cache in 64 queues, chosen by inode. So one that
    /// hangs would hold up files on other disks.
    fn must_avoid_ring(&self) -> bool {
        self.ring.has_several_disks.get()
            && matches!(self.mode, Mode::CachedWrite | Mode::BufferedWrite)
    }

    fn write_on_helper(&self, position: u64, layout: WriteLayout<AlignedBuffer>) -> Io<()> {
        let (file, mode) = (self.file.clone(), self.mode);
        let write = move |_: &Path| blocking_write::write(&file, mode, position, &layout);
        self.ring.blocking(&self.path, "write", write)
    }

    fn write_layout(self: Rc<Self>, position: u64, layout: WriteLayout<DmaBuffer>) -> Io<()> {
        Box::pin(async move {
            let len = layout.len();
            let mut written = self.ring.write(self.clone(), position, layout).await;
            if written.is_ok() && self.mode == Mode::CachedWrite {
                written = self.ring.write_back(self.clone(), position, len).await;
            }
            written.map_err(|error| at(&self.path, "write", error))
        })
    }
}

impl File for UringFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        if self.must_avoid_ring() {
            let mut buffer = AlignedBuffer::zeroed(len);
            fill(buffer.as_mut());
            return self.write_on_helper(position, WriteLayout::of_buffer(buffer));
        }
        let mut buffer = allocate_dma_buffer(len);
        fill(buffer.as_bytes_mut());
        self.write_layout(position, WriteLayout::of_buffer(buffer))
    }

    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        if self.must_avoid_ring() {
            return self
                .write_on_helper(position, WriteLayout::of_parts(parts, AlignedBuffer::zeroed));
        }
        self.write_layout(position, WriteLayout::of_parts(parts, allocate_dma_buffer))
    }

    fn allocate(self: Rc<Self>, bytes: Range<u64>) -> Io<()> {
        Box::pin(async move {
            let allocated = self.ring.allocate(self.clone(), bytes).await;
            allocated.map_err(|error| at(&self.path, "extend", error))
        })
    }

    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        Box::pin(async move {
            let mut buffer = ReadBuffer::new(position, len);
            if self.pinning.is_some() {
                self.ring.splice(self.clone(), &mut buffer).await;
            }
            let read = self.ring.read(self.clone(), buffer).await;
            read.map_err(|error| at(&self.path, "read", error))
        })
    }

    fn misses_cache(&self, position: u64) -> bool {
        page_cache::is_cached(&self.file, position).is_ok_and(|is_cached| !is_cached)
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        Box::pin(async move {
            self.ring.sync(self.clone()).await.map_err(|error| at(&self.path, "sync", error))
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        let file = self.file.clone();
        self.ring.blocking(&self.path, "trim", move |_| file.set_len(len))
    }
}

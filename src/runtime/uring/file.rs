//! Files on io_uring: reads, writes and syncs go through the shard's own ring, and the rest
//! through glommio's.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use bytes::Bytes;
use glommio::io::{BufferedFile, Directory, DmaBuffer};
use glommio::{GlommioError, allocate_dma_buffer};

use super::ring::Ring;
use super::tasks::{self, in_glommio, request_glommio_poll};
use crate::log::{File, Io, Mode};
use crate::runtime::linux::disk::{FileIo, at};
use crate::runtime::linux::pinned_pages::Pinning;
use crate::runtime::linux::read_buffer::ReadBuffer;
use crate::runtime::linux::resubmit::until_done;
use crate::runtime::linux::write_layout::WriteLayout;

struct UringFile {
    /// Most have `O_DIRECT`, despite the type's name. glommio's `DmaFile` looks its device up in
    /// `/sys` by the major number alone, and panics if it finds a partition there.
    file: BufferedFile,
    ring: Rc<Ring>,
    path: PathBuf,
    mode: Mode,
    pinning: Option<Pinning>,
}

/// glommio's own conversion drops the OS error code.
pub(super) fn os_error(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

async fn in_glommio_until_done<T>(
    path: &Path,
    action: &str,
    call: impl AsyncFn() -> Result<T, GlommioError<()>>,
) -> io::Result<T> {
    let done = in_glommio(until_done(async |_| call().await.map_err(os_error))).await;
    done.map_err(|error| at(path, action, error))
}

impl FileIo for Rc<Ring> {
    fn on_helper_thread<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + 'static {
        tasks::on_helper_thread(call)
    }

    fn adopt(&self, file: fs::File, path: PathBuf, mode: Mode) -> Rc<dyn File> {
        let pinning = Pinning::of(&file, mode);
        // SAFETY: the descriptor is open, and `file` gives it up.
        let file = unsafe { BufferedFile::from_raw_fd(file.into_raw_fd()) };
        Rc::new(UringFile { file, ring: self.clone(), path, mode, pinning })
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        let path = path.to_owned();
        Box::pin(async move {
            let directory = in_glommio_until_done(&path, "open", || Directory::open(&path)).await?;
            in_glommio_until_done(&path, "sync", || directory.sync()).await
        })
    }
}

impl AsRawFd for UringFile {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

impl Drop for UringFile {
    /// glommio closes it through its ring.
    fn drop(&mut self) {
        request_glommio_poll();
    }
}

impl UringFile {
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
        let mut buffer = allocate_dma_buffer(len);
        fill(buffer.as_bytes_mut());
        self.write_layout(position, WriteLayout::of_buffer(buffer))
    }

    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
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

    fn sync(self: Rc<Self>) -> Io<()> {
        Box::pin(async move {
            self.ring.sync(self.clone()).await.map_err(|error| at(&self.path, "sync", error))
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        Box::pin(async move {
            in_glommio_until_done(&self.path, "trim", || self.file.truncate(len)).await
        })
    }
}

//! The real disk: direct I/O through the shard's io_uring.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use glommio::GlommioError;
use glommio::io::{Directory, DmaFile, OpenOptions};

use crate::log::{BLOCK_BYTES, Disk, File, Io, Mode};

pub(super) struct UringDisk;

struct UringFile {
    file: DmaFile,
    path: PathBuf,
}

fn at(path: &Path, action: &str, error: io::Error) -> io::Error {
    let kind = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => ErrorKind::ResourceBusy,
        _ => error.kind(),
    };
    io::Error::new(kind, format!("cannot {action} {}: {error}", path.display()))
}

/// glommio's own conversion drops the OS error code.
fn failed(path: &Path, action: &str, error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => {
            at(path, action, source)
        }
        other => at(path, action, other.into()),
    }
}

/// Runs a call that io_uring does not offer on the shard's helper thread.
fn blocking<T: Send + 'static>(
    path: &Path,
    action: &'static str,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Io<T> {
    let path = path.to_owned();
    let call = move || call(&path).map_err(|error| at(&path, action, error));
    Box::pin(async move { glommio::executor().spawn_blocking(call).await })
}

impl Disk for UringDisk {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>> {
        let path = path.to_owned();
        Box::pin(async move {
            let mut options = OpenOptions::new();
            // glommio tests a device for polled I/O by reading the first file opened on it, and takes
            // an empty file's success for a yes. It cannot read a write-only file, and so settles
            // for interrupts, which work everywhere.
            options.read(mode == Mode::Read).write(mode != Mode::Read).create(mode != Mode::Read);
            if mode == Mode::WriteThrough {
                options.custom_flags(libc::O_DSYNC);
            }
            let file =
                options.dma_open(&path).await.map_err(|error| failed(&path, "open", error))?;
            Ok(Rc::new(UringFile { file, path }) as Rc<dyn File>)
        })
    }

    fn create_dir(&self, path: &Path) -> Io<()> {
        blocking(path, "create", |path| std::fs::create_dir(path))
    }

    fn list(&self, path: &Path) -> Io<Vec<(String, u64)>> {
        blocking(path, "list", |path| {
            let describe = |entry: io::Result<std::fs::DirEntry>| {
                let entry = entry?;
                Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
            };
            std::fs::read_dir(path)?.map(describe).collect()
        })
    }

    fn remove(&self, path: &Path) -> Io<()> {
        blocking(path, "remove", |path| {
            let removed = if path.is_dir() {
                std::fs::remove_dir_all(path)
            } else {
                std::fs::remove_file(path)
            };
            removed.or_else(
                |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) },
            )
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let to = to.to_owned();
        blocking(from, "rename", move |from| std::fs::rename(from, to))
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        let path = path.to_owned();
        Box::pin(async move {
            let directory =
                Directory::open(&path).await.map_err(|error| failed(&path, "open", error))?;
            directory.sync().await.map_err(|error| failed(&path, "sync", error))
        })
    }
}

impl File for UringFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        let mut buffer = self.file.alloc_dma_buffer(len);
        fill(buffer.as_bytes_mut());
        Box::pin(async move {
            match self.file.write_at(buffer, position).await {
                Ok(written) if written == len => Ok(()),
                Ok(_) => Err(at(&self.path, "write", ErrorKind::StorageFull.into())),
                Err(error) => Err(failed(&self.path, "write", error)),
            }
        })
    }

    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        Box::pin(async move {
            if len == 0 {
                return Ok(Bytes::new());
            }
            let skipped = (position % BLOCK_BYTES as u64) as usize;
            let blocks_len = (skipped + len).next_multiple_of(BLOCK_BYTES);
            let read = self.file.read_at_aligned(position - skipped as u64, blocks_len).await;
            let blocks = read.map_err(|error| failed(&self.path, "read", error))?;
            // glommio's buffers cannot leave their thread, and a reply may have to.
            let wanted = blocks.get(skipped..).unwrap_or_default();
            Ok(Bytes::copy_from_slice(&wanted[..len.min(wanted.len())]))
        })
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        Box::pin(async move {
            self.file.fdatasync().await.map_err(|error| failed(&self.path, "sync", error))
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        Box::pin(async move {
            self.file.truncate(len).await.map_err(|error| failed(&self.path, "trim", error))
        })
    }
}

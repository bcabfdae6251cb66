//! The real disk: direct I/O through the shard's io_uring.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use glommio::io::{BufferedFile, Directory};
use glommio::{GlommioError, allocate_dma_buffer};
use rustix::fs::{FlockOperation, OFlags, flock};

use super::deferred_unlink;
use super::descriptors_max;
use super::resubmit::until_done;
use super::ring::Ring;
use super::tasks::{in_glommio, on_helper_thread, owe_glommio_a_visit};
use super::write_layout::WriteLayout;
use crate::log::{BLOCK_BYTES, Disk, File, Io, Mode, write_padded};

/// How long recovery waits for the last writes of a killed process.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(30);
const PREDECESSOR_PAUSE: Duration = Duration::from_millis(2);
/// A longer read is made in steps, so that it does not need its length in fresh memory twice.
const READ_STEP_BYTES: usize = 2 << 20;

/// A killed process loses the directory's lock before the kernel has finished its writes. A file's
/// own lock lasts until then, so shards lock what they write, and recovery waits for that.
#[derive(Clone)]
pub(super) enum UringDisk {
    /// It writes and syncs on its helper threads, of which it has more than io_uring would start.
    Recovering,
    Serving(Rc<Ring>),
}

struct UringFile {
    /// Direct all the same. glommio's `DmaFile` looks its device up in `/sys` by the major number
    /// alone, and panics if it finds a partition there.
    file: BufferedFile,
    disk: UringDisk,
    path: PathBuf,
}

fn at(path: &Path, action: &str, error: io::Error) -> io::Error {
    let kind = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => ErrorKind::ResourceBusy,
        Some(libc::EIO | libc::EBADMSG) if action == "read" => ErrorKind::InvalidData,
        _ => error.kind(),
    };
    io::Error::new(kind, format!("cannot {action} {}: {error}", path.display()))
}

/// glommio's own conversion drops the OS error code.
fn os_error(error: GlommioError<()>) -> io::Error {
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

/// Runs a call that io_uring does not offer on the shard's helper thread.
fn blocking<T: Send + 'static>(
    path: &Path,
    action: &'static str,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Io<T> {
    let path = path.to_owned();
    let call = move || call(&path).map_err(|error| at(&path, action, error));
    Box::pin(on_helper_thread(call))
}

fn open_direct(path: &Path, mode: Mode, creates: bool) -> io::Result<std::fs::File> {
    let flags = if mode == Mode::WriteThrough { libc::O_DSYNC } else { 0 };
    let mut options = std::fs::File::options();
    options.read(mode == Mode::Read).write(mode != Mode::Read).create(creates).custom_flags(flags);
    let file = options.open(path)?;
    // tmpfs has no device behind its cache, and refuses the flag before Linux 6.6.
    if rustix::fs::fstatfs(&file)?.f_type != libc::TMPFS_MAGIC as rustix::fs::FsWord {
        rustix::fs::fcntl_setfl(&file, OFlags::DIRECT)?;
    }
    Ok(file)
}

/// Creating a file may wait for the file system's journal, so a helper thread does that.
async fn open(path: &Path, mode: Mode) -> io::Result<BufferedFile> {
    let file = match open_direct(path, mode, false) {
        Err(error) if error.kind() == ErrorKind::NotFound && mode != Mode::Read => {
            blocking(path, "create", move |path| open_direct(path, mode, true)).await?
        }
        opened => opened.map_err(|error| at(path, "open", error))?,
    };
    // SAFETY: the descriptor is open, and `file` gives it up.
    Ok(unsafe { BufferedFile::from_raw_fd(file.into_raw_fd()) })
}

fn descriptor(file: &BufferedFile) -> BorrowedFd<'_> {
    // SAFETY: `file` keeps its descriptor open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) }
}

/// False if another lock is in the way. A file system without locks has none.
fn try_lock(file: &BufferedFile, operation: FlockOperation) -> bool {
    flock(descriptor(file), operation) != Err(rustix::io::Errno::WOULDBLOCK)
}

async fn outwait_writers(file: &BufferedFile, path: &Path) -> io::Result<()> {
    let deadline = Instant::now() + PREDECESSOR_PATIENCE;
    while !try_lock(file, FlockOperation::NonBlockingLockExclusive) {
        if Instant::now() > deadline {
            return Err(at(path, "open", io::Error::other("another process is still writing it")));
        }
        glommio::timer::sleep(PREDECESSOR_PAUSE).await;
    }
    try_lock(file, FlockOperation::Unlock);
    Ok(())
}

impl Disk for UringDisk {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>> {
        let (disk, path) = (self.clone(), path.to_owned());
        Box::pin(in_glommio(async move {
            let file = open(&path, mode).await?;
            match (&disk, mode) {
                (_, Mode::Read) => {}
                (Self::Recovering, _) => outwait_writers(&file, &path).await?,
                (Self::Serving(_), _) => {
                    try_lock(&file, FlockOperation::NonBlockingLockShared);
                }
            }
            Ok(Rc::new(UringFile { file, path, disk }) as Rc<dyn File>)
        }))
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
        blocking(path, "remove", |path| match deferred_unlink::remove(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let to = to.to_owned();
        blocking(from, "rename", move |from| deferred_unlink::rename(from, &to))
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        if matches!(self, Self::Recovering) {
            return blocking(path, "sync", |path| std::fs::File::open(path)?.sync_data());
        }
        let path = path.to_owned();
        Box::pin(async move {
            let directory = in_glommio_until_done(&path, "open", || Directory::open(&path)).await?;
            in_glommio_until_done(&path, "sync", || directory.sync()).await
        })
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        let volume = rustix::fs::statvfs(path)?;
        // Some file systems give no size at all.
        let free = volume.f_bavail.saturating_mul(volume.f_frsize);
        Ok(if volume.f_blocks == 0 { u64::MAX } else { free })
    }

    fn descriptors_max(&self) -> u64 {
        descriptors_max()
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
        owe_glommio_a_visit();
    }
}

impl UringFile {
    fn write_on(self: Rc<Self>, ring: Rc<Ring>, position: u64, layout: WriteLayout) -> Io<()> {
        Box::pin(async move {
            let written = ring.write(self.clone(), position, layout).await;
            written.map_err(|error| at(&self.path, "write", error))
        })
    }

    fn blocking(
        &self,
        action: &'static str,
        call: impl FnOnce(std::fs::File) -> io::Result<()> + Send + 'static,
    ) -> Io<()> {
        let copy = descriptor(&self.file).try_clone_to_owned();
        blocking(&self.path, action, |_| call(copy?.into()))
    }
}

impl File for UringFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        if let UringDisk::Serving(ring) = self.disk.clone() {
            let mut buffer = allocate_dma_buffer(len);
            fill(buffer.as_bytes_mut());
            return self.write_on(ring, position, WriteLayout::of_buffer(buffer));
        }
        let mut buffer = vec![0; len + BLOCK_BYTES];
        let start = buffer.as_ptr().align_offset(BLOCK_BYTES);
        fill(&mut buffer[start..][..len]);
        self.blocking("write", move |file| file.write_all_at(&buffer[start..][..len], position))
    }

    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        let UringDisk::Serving(ring) = self.disk.clone() else {
            return write_padded(&(self as Rc<dyn File>), position, parts.iter().map(|it| &it[..]));
        };
        let layout = WriteLayout::of_parts(parts, allocate_dma_buffer);
        self.write_on(ring, position, layout)
    }

    fn allocate(self: Rc<Self>, bytes: Range<u64>) -> Io<()> {
        Box::pin(async move {
            let allocated = match &self.disk {
                UringDisk::Recovering => Err(ErrorKind::Unsupported.into()),
                UringDisk::Serving(ring) => ring.allocate(self.clone(), bytes).await,
            };
            allocated.map_err(|error| at(&self.path, "extend", error))
        })
    }

    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        Box::pin(async move {
            // glommio's buffers cannot leave their thread, and a reply may have to.
            let mut bytes = Vec::with_capacity(len);
            while bytes.len() < len {
                let (at, left) = (position + bytes.len() as u64, len - bytes.len());
                let skipped = (at % BLOCK_BYTES as u64) as usize;
                let step = (skipped + left).next_multiple_of(BLOCK_BYTES).min(READ_STEP_BYTES);
                let read = || self.file.read_at(at - skipped as u64, step);
                let blocks = in_glommio_until_done(&self.path, "read", read).await?;
                let wanted = blocks.get(skipped..).unwrap_or_default();
                bytes.extend_from_slice(&wanted[..left.min(wanted.len())]);
                // A read that stops between two blocks may only have been cut short.
                if wanted.is_empty() || !blocks.len().is_multiple_of(BLOCK_BYTES) {
                    break;
                }
            }
            Ok(bytes.into_boxed_slice().into())
        })
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        let UringDisk::Serving(ring) = self.disk.clone() else {
            return self.blocking("sync", |file| file.sync_data());
        };
        Box::pin(async move {
            ring.sync(self.clone()).await.map_err(|error| at(&self.path, "sync", error))
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        Box::pin(async move {
            in_glommio_until_done(&self.path, "trim", || self.file.truncate(len)).await
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;

    use futures_util::future::{MaybeDone, maybe_done};

    use super::*;
    use crate::runtime::Stream as _;
    use crate::runtime::uring::poller::tests::{as_a_shard, connected};
    use crate::runtime::uring::timer::sleep_until;

    fn serving(test: impl AsyncFnOnce(UringDisk)) {
        as_a_shard(Arc::default(), Duration::ZERO, async |ring| {
            test(UringDisk::Serving(ring)).await
        });
    }

    #[test]
    fn writes_of_any_size_land_in_allocated_blocks_and_beyond() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        let mut contents = vec![0; 3 << 20];
        fastrand::fill(&mut contents);
        let start = contents.as_ptr().align_offset(BLOCK_BYTES);
        let contents = Bytes::from(contents).slice(start..start + (2 << 20) + 5);
        serving(async |disk| {
            let file = disk.open(&path, Mode::Write).await.unwrap();
            match file.clone().allocate(0..1 << 20).await {
                Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}"),
                Ok(()) => assert!(std::fs::read(&path).unwrap() == vec![0; 1 << 20]),
            }
            for cut in [0, BLOCK_BYTES, 256 << 10, contents.len()].windows(2) {
                let parts =
                    vec![contents.slice(cut[0]..cut[0] + 9), contents.slice(cut[0] + 9..cut[1])];
                file.clone().write_parts(cut[0] as u64, parts).await.unwrap();
            }
            file.sync().await.unwrap();
        });
        let expected = [&contents[..], &[0; BLOCK_BYTES - 5]].concat();
        assert!(std::fs::read(&path).unwrap() == expected);
    }

    #[test]
    fn a_write_that_the_kernel_takes_in_parts_arrives_whole() {
        let (mut reader, writer) = io::pipe().unwrap();
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
        let contents: Bytes = (0..1 << 20).map(|at| (at % 251) as u8).collect();
        let reading = thread::spawn(move || {
            let mut read = Vec::new();
            io::copy(&mut reader, &mut read).map(|_| read)
        });
        as_a_shard(Arc::default(), Duration::ZERO, async |ring| {
            let layout = WriteLayout::of_parts(vec![contents.clone()], allocate_dma_buffer);
            ring.write(Rc::new(writer), 0, layout).await.unwrap();
        });
        assert!(reading.join().unwrap().unwrap() == contents);
    }

    #[test]
    fn more_calls_than_the_ring_holds_all_complete() {
        let directory = tempfile::tempdir().unwrap();
        serving(async |disk| {
            let file = disk.open(&directory.path().join("file"), Mode::Write).await.unwrap();
            let mut syncs: Vec<_> = (0..1000).map(|_| maybe_done(file.clone().sync())).collect();
            for sync in &mut syncs {
                futures_lite::future::poll_once(sync).await;
            }
            for mut sync in syncs {
                (&mut sync).await;
                assert!(matches!(sync, MaybeDone::Done(Ok(()))));
            }
        });
    }

    #[test]
    fn a_write_keeps_its_bytes_after_its_caller_has_gone() {
        let directory = tempfile::tempdir().unwrap();
        serving(async |disk| {
            let file = disk.open(&directory.path().join("file"), Mode::Write).await.unwrap();
            let bytes = Bytes::from(vec![7; 1 << 20]);
            let write = file.clone().write_parts(0, vec![bytes.clone()]);
            assert!(futures_lite::future::poll_once(write).await.is_none());
            assert!(!bytes.is_unique());
            while !bytes.is_unique() {
                file.clone().sync().await.unwrap();
            }
        });
    }

    #[test]
    fn a_refused_write_names_its_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        std::fs::write(&path, "").unwrap();
        serving(async |disk| {
            let file = disk.open(&path, Mode::Read).await.unwrap();
            let write = file.write_parts(0, vec![vec![7; BLOCK_BYTES].into()]);
            let error = write.await.unwrap_err().to_string();
            assert!(error.starts_with(&format!("cannot write {}", path.display())), "{error}");
        });
    }

    #[test]
    fn recovery_waits_until_no_earlier_writer_has_the_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        serving(async |disk| {
            let writer = disk.open(&path, Mode::Write).await.unwrap();
            let mut opening = UringDisk::Recovering.open(&path, Mode::Write);
            let pause = sleep_until(Instant::now() + Duration::from_millis(100));
            let first = futures_util::future::select(&mut opening, pause).await;
            assert!(matches!(first, futures_util::future::Either::Right(_)));
            drop((first, writer));
            opening.await.unwrap();
        });
    }

    #[test]
    fn a_file_that_is_dropped_is_closed_before_the_shard_sleeps() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        serving(async |disk| {
            let writer = disk.open(&path, Mode::Write).await.unwrap();
            writer.clone().sync().await.unwrap();
            let rival = std::fs::File::open(&path).unwrap();
            assert!(rival.try_lock().is_err());
            drop(writer);
            on_another_thread(&disk, move || rival.lock().unwrap()).await;
        });
    }

    /// Unlike a helper thread, it does not make the shard visit glommio.
    async fn on_another_thread(disk: &UringDisk, call: impl FnOnce() + Send + 'static) {
        let UringDisk::Serving(ring) = disk else { unreachable!() };
        let (mut own, theirs) = connected(ring);
        thread::spawn(|| (call(), drop(theirs)));
        assert_eq!(std::future::poll_fn(|cx| own.poll_read(cx, &mut [0])).await.unwrap(), 0);
    }

    #[test]
    fn a_long_read_returns_the_bytes_asked_for_up_to_the_end() {
        let directory = tempfile::tempdir().unwrap();
        let (path, size) = (directory.path().join("file"), 2 * READ_STEP_BYTES + 5000);
        let contents: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        std::fs::write(&path, &contents).unwrap();
        serving(async |disk| {
            let file = disk.open(&path, Mode::Read).await.unwrap();
            for start in [0, 1, BLOCK_BYTES, READ_STEP_BYTES - 1, size, size + 1] {
                for len in [0, 1, READ_STEP_BYTES, READ_STEP_BYTES + 1, 2 * size] {
                    let read = file.clone().read(start as u64, len).await.unwrap();
                    let expected = &contents[start.min(size)..size.min(start + len)];
                    assert!(read == expected, "{len} bytes at {start}");
                }
            }
        });
    }

    #[test]
    fn a_file_may_vanish_while_it_is_opened() {
        let directory = tempfile::tempdir().unwrap();
        let (path, is_over) = (directory.path().join("file"), AtomicBool::new(false));
        let open_often = async |disk: UringDisk| {
            for mode in [Mode::Write, Mode::WriteThrough, Mode::Read].repeat(300) {
                if let Err(error) = disk.open(&path, mode).await {
                    assert_eq!((mode, error.kind()), (Mode::Read, ErrorKind::NotFound), "{error}");
                }
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::fs::write(&path, "").unwrap();
                    std::fs::remove_file(&path).unwrap();
                }
            });
            let run = std::panic::AssertUnwindSafe(|| serving(open_often));
            let outcome = std::panic::catch_unwind(run);
            is_over.store(true, Ordering::Relaxed);
            assert!(outcome.is_ok());
        });
    }
}

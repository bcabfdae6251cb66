//! The real disk: direct I/O through the shard's io_uring.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use glommio::GlommioError;
use glommio::io::{Directory, DmaFile, OpenOptions};
use rustix::fs::{FlockOperation, OFlags, flock};

use super::admission::descriptors_max;
use super::freeing;
use super::outlay::Outlay;
use super::ring::Ring;
use super::tasks::{in_glommio, on_helper_thread, owe_glommio_a_visit};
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
    /// It syncs on its helper threads, of which it has more than io_uring would start.
    Recovering,
    Serving(Rc<Ring>),
}

struct UringFile {
    file: DmaFile,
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
    Box::pin(on_helper_thread(call))
}

/// Holds on to a file, whatever becomes of its name.
async fn pin(path: &Path, mode: Mode) -> io::Result<OwnedFd> {
    match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, rustix::fs::Mode::empty()) {
        Err(rustix::io::Errno::NOENT) if mode != Mode::Read => {
            let create =
                |path: &Path| std::fs::File::options().append(true).create(true).open(path);
            blocking(path, "create", create).await.map(OwnedFd::from)
        }
        pinned => pinned.map_err(|error| at(path, "open", error.into())),
    }
}

fn descriptor(file: &DmaFile) -> BorrowedFd<'_> {
    // SAFETY: `file` keeps its descriptor open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) }
}

/// False if another lock is in the way. A file system without locks has none.
fn try_lock(file: &DmaFile, operation: FlockOperation) -> bool {
    flock(descriptor(file), operation) != Err(rustix::io::Errno::WOULDBLOCK)
}

async fn outwait_writers(file: &DmaFile, path: &Path) -> io::Result<()> {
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
            let mut options = OpenOptions::new();
            // glommio tests a device for polled I/O by reading the first file opened on it, and takes
            // an empty file's success for a yes. It cannot read a write-only file, and so settles
            // for interrupts, which work everywhere.
            options.read(mode == Mode::Read).write(mode != Mode::Read);
            if mode == Mode::WriteThrough {
                options.custom_flags(libc::O_DSYNC);
            }
            // glommio looks the name up again after opening it, and panics if it has gone.
            let pinned = pin(&path, mode).await?;
            let opened = options.dma_open(format!("/proc/self/fd/{}", pinned.as_raw_fd())).await;
            let file = opened.map_err(|error| failed(&path, "open", error))?;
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
        blocking(path, "remove", |path| match freeing::remove(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let to = to.to_owned();
        blocking(from, "rename", move |from| freeing::rename(from, &to))
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        if matches!(self, Self::Recovering) {
            return blocking(path, "sync", |path| std::fs::File::open(path)?.sync_data());
        }
        let path = path.to_owned();
        Box::pin(in_glommio(async move {
            let directory =
                Directory::open(&path).await.map_err(|error| failed(&path, "open", error))?;
            directory.sync().await.map_err(|error| failed(&path, "sync", error))
        }))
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
    fn write_on(self: Rc<Self>, ring: Rc<Ring>, position: u64, outlay: Outlay) -> Io<()> {
        Box::pin(async move {
            let len = outlay.len();
            let written = ring.write(self.clone(), position, outlay).await;
            self.check_whole(written.map_err(|error| at(&self.path, "write", error))?, len)
        })
    }

    fn check_whole(&self, written: usize, len: usize) -> io::Result<()> {
        match written == len {
            true => Ok(()),
            false => Err(at(&self.path, "write", ErrorKind::StorageFull.into())),
        }
    }
}

impl File for UringFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        let mut buffer = self.file.alloc_dma_buffer(len);
        fill(buffer.as_bytes_mut());
        if let UringDisk::Serving(ring) = self.disk.clone() {
            return self.write_on(ring, position, Outlay::of_buffer(buffer));
        }
        Box::pin(async move {
            let written = self.file.write_at(buffer, position).await;
            self.check_whole(written.map_err(|error| failed(&self.path, "write", error))?, len)
        })
    }

    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        let UringDisk::Serving(ring) = self.disk.clone() else {
            return write_padded(&(self as Rc<dyn File>), position, parts.iter().map(|it| &it[..]));
        };
        let outlay = Outlay::of_parts(parts, |len| self.file.alloc_dma_buffer(len));
        self.write_on(ring, position, outlay)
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
        Box::pin(in_glommio(async move {
            // glommio's buffers cannot leave their thread, and a reply may have to.
            let mut bytes = Vec::with_capacity(len);
            while bytes.len() < len {
                let (at, left) = (position + bytes.len() as u64, len - bytes.len());
                let skipped = (at % BLOCK_BYTES as u64) as usize;
                let step = (skipped + left).next_multiple_of(BLOCK_BYTES).min(READ_STEP_BYTES);
                let read = self.file.read_at_aligned(at - skipped as u64, step).await;
                let blocks = read.map_err(|error| failed(&self.path, "read", error))?;
                let wanted = blocks.get(skipped..).unwrap_or_default();
                bytes.extend_from_slice(&wanted[..left.min(wanted.len())]);
                if blocks.len() < step {
                    break;
                }
            }
            Ok(bytes.into_boxed_slice().into())
        }))
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        let UringDisk::Serving(ring) = self.disk.clone() else {
            let copy = descriptor(&self.file).try_clone_to_owned();
            return blocking(&self.path, "sync", |_| std::fs::File::from(copy?).sync_data());
        };
        Box::pin(async move {
            ring.sync(self.clone()).await.map_err(|error| at(&self.path, "sync", error))
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        Box::pin(in_glommio(async move {
            self.file.truncate(len).await.map_err(|error| failed(&self.path, "trim", error))
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;

    use futures_util::future::{MaybeDone, maybe_done};

    use super::*;
    use crate::shard::poller::tests::{as_a_shard, connected};
    use crate::shard::sleep_until;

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

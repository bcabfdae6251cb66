//! The real disk: its directories, and how files are opened and locked.
//!
//! A killed process loses the lock on its data directory before io_uring has finished its writes.
//! A lock on a file lasts until they are done. So a shard locks each file that it writes, and
//! recovery waits for those locks.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, FlockOperation, OFlags, flock};

use super::timer::sleep_until;
use super::{deferred_unlink, descriptors_max, file_systems};
use crate::log::{Disk, File, Io, Mode};

/// How long recovery waits for the last writes of a killed process.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(30);
const PREDECESSOR_PAUSE: Duration = Duration::from_millis(2);
/// The flags with which `sync_file_range` writes a range's dirty pages and waits for them.
pub const WRITE_BACK: u32 = libc::SYNC_FILE_RANGE_WAIT_BEFORE
    | libc::SYNC_FILE_RANGE_WRITE
    | libc::SYNC_FILE_RANGE_WAIT_AFTER;

/// The part of a disk that differs between the runtimes.
pub trait FileIo: Clone + 'static {
    fn on_helper_thread<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + 'static;

    fn adopt(&self, file: fs::File, path: PathBuf, mode: Mode) -> Rc<dyn File>;

    fn sync_dir(&self, path: &Path) -> Io<()>;

    /// Runs a system call on `path` on a helper thread, once the result is first polled.
    fn blocking<T: Send + 'static>(
        &self,
        path: &Path,
        action: &'static str,
        call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Io<T> {
        let path = path.to_owned();
        Box::pin(self.on_helper_thread(move || call(&path).map_err(|it| at(&path, action, it))))
    }
}

#[derive(Clone)]
pub struct LinuxDisk<F> {
    pub io: F,
    pub is_recovering: bool,
}

/// Names the file in an error, and gives it the kind that [`Io`] describes.
pub fn at(path: &Path, action: &str, error: io::Error) -> io::Error {
    let kind = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => ErrorKind::ResourceBusy,
        Some(libc::EIO | libc::EBADMSG) if action == "read" => ErrorKind::InvalidData,
        _ => error.kind(),
    };
    io::Error::new(kind, format!("cannot {action} {}: {error}", path.display()))
}

fn open_file(path: &Path, mode: Mode, creates: bool) -> io::Result<fs::File> {
    let flags = if mode == Mode::WriteThrough { libc::O_DSYNC } else { 0 };
    let mut options = fs::File::options();
    options.read(!mode.writes()).write(mode.writes()).create(creates).custom_flags(flags);
    let file = options.open(path)?;
    match mode {
        Mode::CachedRead { reads_ahead } => {
            let advice = if reads_ahead { Advice::Sequential } else { Advice::Random };
            // It is only a hint.
            let _ = rustix::fs::fadvise(&file, 0, None, advice);
        }
        Mode::CachedWrite | Mode::BufferedWrite => {}
        // tmpfs has no device behind its cache, and refuses the flag before Linux 6.6.
        _ if rustix::fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord => {}
        _ => rustix::fs::fcntl_setfl(&file, OFlags::DIRECT)?,
    }
    Ok(file)
}

/// False only if another lock is in the way, and so true on a file system without locks.
fn try_lock(file: &fs::File, operation: FlockOperation) -> bool {
    flock(file, operation) != Err(rustix::io::Errno::WOULDBLOCK)
}

async fn wait_for_earlier_writers(file: &fs::File, path: &Path) -> io::Result<()> {
    let deadline = Instant::now() + PREDECESSOR_PATIENCE;
    while !try_lock(file, FlockOperation::NonBlockingLockExclusive) {
        if Instant::now() > deadline {
            return Err(at(path, "open", io::Error::other("another process is still writing it")));
        }
        sleep_until(Instant::now() + PREDECESSOR_PAUSE).await;
    }
    try_lock(file, FlockOperation::Unlock);
    Ok(())
}

impl<F: FileIo> Disk for LinuxDisk<F> {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>> {
        let (Self { io, is_recovering }, path) = (self.clone(), path.to_owned());
        Box::pin(async move {
            let file = match open_file(&path, mode, false) {
                // Creating a file may wait for the file system's journal.
                Err(error) if error.kind() == ErrorKind::NotFound && mode.writes() => {
                    io.blocking(&path, "create", move |path| open_file(path, mode, true)).await?
                }
                opened => opened.map_err(|error| at(&path, "open", error))?,
            };
            if mode.writes() && is_recovering {
                wait_for_earlier_writers(&file, &path).await?;
            } else if mode.writes() {
                try_lock(&file, FlockOperation::NonBlockingLockShared);
            }
            Ok(io.adopt(file, path, mode))
        })
    }

    fn create_dir(&self, path: &Path) -> Io<()> {
        self.io.blocking(path, "create", |path| fs::create_dir(path))
    }

    fn list(&self, path: &Path) -> Io<Vec<(String, u64)>> {
        self.io.blocking(path, "list", |path| {
            let describe = |entry: io::Result<fs::DirEntry>| {
                let entry = entry?;
                Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
            };
            fs::read_dir(path)?.map(describe).collect()
        })
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.io.blocking(path, "remove", |path| match deferred_unlink::remove(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let to = to.to_owned();
        self.io.blocking(from, "rename", move |from| deferred_unlink::rename(from, &to))
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        self.io.sync_dir(path)
    }

    fn sync_together(&self, paths: Vec<PathBuf>) -> Io<bool> {
        Box::pin(self.io.on_helper_thread(move || file_systems::sync_together(&paths)))
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        let volume = rustix::fs::statvfs(path)?;
        // Some file systems give no size at all.
        let free = volume.f_bavail.saturating_mul(volume.f_frsize);
        Ok(if volume.f_blocks == 0 { u64::MAX } else { free })
    }

    fn written_bytes(&self, path: &Path) -> Option<u64> {
        let device = rustix::fs::stat(path).ok()?.st_dev;
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let counts = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).ok()?;
        // The seventh field counts sectors of 512 bytes, whatever the device's own size.
        counts.split_whitespace().nth(6)?.parse::<u64>().ok()?.checked_mul(512)
    }

    fn descriptors_max(&self) -> u64 {
        descriptors_max()
    }
}

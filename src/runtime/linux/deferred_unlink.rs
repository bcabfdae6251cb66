//! Removes a file's name at once, and gives its blocks back a little at a time.
//!
//! Freeing a segment whole can hold the disk for most of a second, above all where the file system
//! discards blocks, and every sync waits behind it.

use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};

use super::descriptors_max;

use super::page_cache::is_cached;

/// A device may take as long to discard blocks as to write them.
const STEP_BYTES: u64 = 512 << 10;
/// After each step the disk is left alone for this many times as long, within the bounds below.
const REST_FACTOR: u32 = 4;
/// A journaling file system does the work later, so a step may seem to take no time.
const REST_MIN: Duration = Duration::from_micros(500);
const REST_MAX: Duration = Duration::from_millis(5);
/// On x86-64. Where a larger folio stays cached, the steps are larger too.
const FOLIO_BYTES_MAX: u64 = 2 << 20;
const FILES_MAX: u64 = 1024;
/// No more than this fraction of the free space waits, so a disk that fills gets it back at once.
const FREE_SPACE_DIVISOR: u64 = 8;

static WAITING_BYTES: AtomicU64 = AtomicU64::new(0);

/// A file, or a directory with its files.
pub fn remove(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        return free_later(path, || fs::remove_file(path));
    }
    // `remove_dir_all` reports any error that is ignored here.
    for file in fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let _ = free_later(&file, || fs::remove_file(&file));
    }
    fs::remove_dir_all(path)
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    free_later(to, || fs::rename(from, to))
}

fn free_later(path: &Path, unlink: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    static QUEUE: LazyLock<SyncSender<(File, u64)>> = LazyLock::new(|| {
        let (queue, files) = sync_channel(FILES_MAX.min(descriptors_max() / 16) as usize);
        let work = || files.into_iter().for_each(free);
        // Without the thread, or with its queue full, the sender closes the file itself.
        let _ = thread::Builder::new().name("unlink".into()).spawn(work);
        queue
    });
    let held = File::options().read(true).write(true).open(path);
    unlink()?;
    // A file that has another hard link, as in a backup, must not be truncated.
    if let Ok(file) = held
        && let Ok(found) = file.metadata()
        && found.nlink() == 0
        && found.len() > STEP_BYTES
    {
        WAITING_BYTES.fetch_add(found.len(), Ordering::Relaxed);
        if QUEUE.try_send((file, found.len())).is_err() {
            WAITING_BYTES.fetch_sub(found.len(), Ordering::Relaxed);
        }
    }
    Ok(())
}

fn free((file, bytes): (File, u64)) {
    for len in (0..bytes.div_ceil(STEP_BYTES)).rev().map(|step| step * STEP_BYTES) {
        let started = Instant::now();
        if is_short_of_space(&file) || cut_unless_pinned(&file, len).is_err() {
            break;
        }
        thread::sleep((started.elapsed() * REST_FACTOR).clamp(REST_MIN, REST_MAX));
    }
    WAITING_BYTES.fetch_sub(bytes, Ordering::Relaxed);
}

/// A cut zeroes the rest of its folio, which a socket may [yet have to send](super::pinned_pages).
/// The kernel drops any other folio when it is asked to.
fn cut_unless_pinned(file: &File, len: u64) -> io::Result<()> {
    if is_cached(file, len)? {
        let from = len - len % FOLIO_BYTES_MAX;
        fadvise(file, from, NonZero::new(FOLIO_BYTES_MAX), Advice::DontNeed)?;
    }
    if is_cached(file, len)? { Ok(()) } else { file.set_len(len) }
}

fn is_short_of_space(file: &File) -> bool {
    let free = rustix::fs::fstatvfs(file).map_or(0, |it| it.f_bavail.saturating_mul(it.f_frsize));
    WAITING_BYTES.load(Ordering::Relaxed) > free / FREE_SPACE_DIVISOR
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::linux::pinned_pages::tests::{FILE_BYTES, pinned_file, sent};

    #[test]
    fn no_cut_zeroes_a_page_that_has_yet_to_be_sent() {
        let (file, bytes) = pinned_file();
        WAITING_BYTES.fetch_add(FILE_BYTES as u64, Ordering::Relaxed);
        free((file, FILE_BYTES as u64));
        assert!(sent(&[&bytes]) == bytes);
    }

    #[test]
    fn names_go_at_once_and_blocks_soon_but_a_backup_stays_whole() {
        let (directory, contents) =
            (tempfile::tempdir().unwrap(), vec![7; 2 * STEP_BYTES as usize]);
        let at = |name| directory.path().join(name);
        fs::create_dir(at("topic")).unwrap();
        for name in ["topic/segment", "linked", "old", "new"] {
            fs::write(at(name), &contents).unwrap();
        }
        fs::hard_link(at("linked"), at("backup")).unwrap();
        remove(&at("linked")).unwrap();
        remove(&at("topic")).unwrap();
        rename(&at("new"), &at("old")).unwrap();
        assert_eq!(remove(&at("linked")).unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);

        let is_open = || {
            let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
            let mut targets = descriptors.filter_map(|entry| entry.path().read_link().ok());
            targets.any(|target| target.starts_with(directory.path()))
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while is_open() {
            assert!(Instant::now() < deadline, "a file stays open");
            thread::yield_now();
        }
        assert!(["backup", "old"].iter().all(|name| fs::read(at(name)).unwrap() == contents));
    }
}

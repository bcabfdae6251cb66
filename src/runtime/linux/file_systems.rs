//! Syncs many files through their file systems, with one flush of each device.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, StatxFlags, statx};

use super::disk::at;

/// `syncfs` would also write every other program's dirty pages, and wait for them. It is worth that
/// for this many bytes, and for as many more for each file as take the time of its own sync.
const DIRTY_BYTES_MAX: u64 = 64 << 20;
const DIRTY_BYTES_PER_FILE: u64 = 128 << 10;

/// The file systems whose handling of syncs and of cached pages Corelane relies on in detail.
pub fn is_ext4_or_xfs(file: &File) -> bool {
    let known = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC];
    rustix::fs::fstatfs(file).is_ok_and(|it| known.contains(&(it.f_type as _)))
}

/// False where a direct write would silently go through the page cache, as with ext4's
/// `data=journal`. A kernel before 6.1 does not tell.
pub fn has_direct_io(file: &File) -> bool {
    let found = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    !found.is_ok_and(|it| {
        it.stx_mask & StatxFlags::DIOALIGN.bits() != 0 && it.stx_dio_offset_align == 0
    })
}

fn has_few_dirty_pages(files: usize) -> bool {
    let counts = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = |name| {
        counts.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse::<u64>().ok()
    };
    let waiting: Option<u64> = ["Dirty:", "Writeback:"].into_iter().map(kib).sum();
    waiting.is_some_and(|kib| kib << 10 <= DIRTY_BYTES_MAX + files as u64 * DIRTY_BYTES_PER_FILE)
}

/// See [`Disk::sync_together`](crate::log::Disk::sync_together).
pub fn sync_together(paths: &[PathBuf]) -> io::Result<bool> {
    if !has_few_dirty_pages(paths.len()) {
        return Ok(false);
    }
    // A partition's directory may be a link to another file system, so each path is looked up.
    let mut devices = Vec::<(u64, File, &PathBuf)>::new();
    for path in paths {
        let device = match fs::metadata(path) {
            Ok(found) => found.dev(),
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(_) => return Ok(false),
        };
        if devices.iter().all(|(known, ..)| *known != device) {
            let Some(file) = File::open(path).ok().filter(is_ext4_or_xfs) else { return Ok(false) };
            devices.push((device, file, path));
        }
    }
    for (_, file, path) in devices {
        // XFS flushes the device for `syncfs` only if it has metadata to write, and before Linux
        // 5.8 that call reports no error.
        let synced =
            rustix::fs::syncfs(&file).map_err(io::Error::from).and_then(|()| file.sync_data());
        synced.map_err(|error| io::Error::other(at(path, "sync the file system of", error)))?;
    }
    Ok(true)
}

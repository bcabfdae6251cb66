//! The log's only way to the disk.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

/// Every write starts and ends on a multiple of this. Devices take 512, but ext4 then falls back
/// to a far slower path.
pub const BLOCK_BYTES: usize = 4096;

/// An operation on the disk. Its error names the path. `StorageFull` means that it may be tried
/// again, and `InvalidData` that the device cannot read the place.
pub type Io<T> = LocalBoxFuture<'static, io::Result<T>>;

/// Files use direct I/O, unless their mode says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    /// Reads through the page cache. The kernel may be allowed to read further than it is asked to.
    CachedRead {
        reads_ahead: bool,
    },
    /// Creates the file if it is missing. It cannot be read.
    Write,
    /// As `Write`, and the bytes stay in the page cache. A write still completes only once the
    /// device has it, so no dirty pages build up and no error goes unseen.
    CachedWrite,
    /// As `Write`, but a write completes once it is in the page cache. Only a sync shows an error.
    BufferedWrite,
    /// As `Write`, and a write completes only once it is synced.
    WriteThrough,
}

impl Mode {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::CachedRead { .. })
    }
}

pub trait Disk {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>>;
    /// Fails with `AlreadyExists` if the directory exists.
    fn create_dir(&self, path: &Path) -> Io<()>;
    /// The name and length of everything in a directory.
    fn list(&self, path: &Path) -> Io<Vec<(String, u64)>>;
    /// Removes a file or a whole directory, if it is there.
    fn remove(&self, path: &Path) -> Io<()>;
    fn rename(&self, from: &Path, to: &Path) -> Io<()>;
    fn sync_dir(&self, path: &Path) -> Io<()>;
    /// Syncs those of the files and directories that exist, all in one step. The files come first.
    /// Returns false if that is not possible now, and they must be synced one by one.
    fn sync_together(&self, _paths: Vec<PathBuf>) -> Io<bool> {
        Box::pin(async { Ok(false) })
    }
    /// What can still be written under `path`. It does not wait for the device.
    fn free_bytes(&self, _path: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }
    /// What the device under `path` has written since some fixed time, if it tells.
    fn written_bytes(&self, _path: &Path) -> Option<u64> {
        None
    }
    /// How many files the whole process may have open.
    fn descriptors_max(&self) -> u64 {
        u64::MAX
    }
}

pub trait File {
    /// Writes `len` bytes at `position`, both whole blocks. `fill` is called before this returns
    /// and sets every byte, so that data is copied once, straight into the device's buffer.
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()>;
    /// Writes `parts` end to end from the block at `position`, padded with zeroes. Parts that are
    /// aligned in memory as they will be on disk need not be copied.
    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        let parts = parts.iter().map(|part| &part[..]);
        self.write(position, padded_len(parts.clone()), &mut |buffer| gather(buffer, parts.clone()))
    }
    /// Makes the file reach to the end of `bytes`, with blocks for all of them. What is new reads
    /// as zeroes.
    fn allocate(self: Rc<Self>, _bytes: Range<u64>) -> Io<()> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }
    /// Returns fewer bytes only at the end of the file.
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes>;
    /// Whether the page cache is known to lack the byte at this position.
    fn misses_cache(&self, _position: u64) -> bool {
        false
    }
    fn sync(self: Rc<Self>) -> Io<()>;
    fn set_len(self: Rc<Self>, len: u64) -> Io<()>;
}

pub(super) fn block_start(position: u64) -> u64 {
    position - position % BLOCK_BYTES as u64
}

fn padded_len<'a>(parts: impl Iterator<Item = &'a [u8]>) -> usize {
    parts.map(<[u8]>::len).sum::<usize>().next_multiple_of(BLOCK_BYTES)
}

/// Copies `parts` to the start of `buffer`, and zeroes the rest.
pub(crate) fn gather<'a>(mut buffer: &mut [u8], parts: impl Iterator<Item = &'a [u8]>) {
    for part in parts {
        let (filled, rest) = buffer.split_at_mut(part.len());
        filled.copy_from_slice(part);
        buffer = rest;
    }
    buffer.fill(0);
}

/// Writes `parts` end to end from the block at `position`, padded with zeroes.
pub(crate) fn write_padded<'a>(
    file: &Rc<dyn File>,
    position: u64,
    parts: impl Iterator<Item = &'a [u8]> + Clone,
) -> Io<()> {
    let len = padded_len(parts.clone());
    if len == 0 {
        return Box::pin(async { Ok(()) });
    }
    file.clone().write(position, len, &mut |buffer| gather(buffer, parts.clone()))
}

/// As [`File::read`], but it also stops short of a block that the device cannot read.
pub(super) async fn read_readable(
    file: &Rc<dyn File>,
    position: u64,
    len: usize,
) -> io::Result<Bytes> {
    let is_unreadable = |error: &io::Error| error.kind() == io::ErrorKind::InvalidData;
    match file.clone().read(position, len).await {
        Err(error) if is_unreadable(&error) => {}
        read => return read,
    }
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let at = position + bytes.len() as u64;
        let step = (BLOCK_BYTES - at as usize % BLOCK_BYTES).min(len - bytes.len());
        match file.clone().read(at, step).await {
            Err(error) if !is_unreadable(&error) => return Err(error),
            Ok(block) if !block.is_empty() => bytes.extend_from_slice(&block),
            _ => break,
        }
    }
    Ok(bytes.into())
}

pub(super) fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Creates a directory unless it is there.
pub(super) async fn ensure_dir(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    match disk.create_dir(path).await {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

/// Renames a file unless it is gone, which makes the step safe to repeat.
pub(super) async fn rename_if_there(disk: &dyn Disk, from: &Path, to: &Path) -> io::Result<()> {
    match disk.rename(from, to).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// A [`Disk`] reports the lack of a file descriptor as `ResourceBusy`, which is worth another try.
pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy
}

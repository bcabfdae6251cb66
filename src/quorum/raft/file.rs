//! The quorum's files: a header, then frames. Everything here blocks.
//!
//! The header's format version is the highest feature level that the file has held, so a release
//! that is too old refuses it.
//!
//! A frame is its payload's length, the payload's CRC-32C, the CRC-32C of those eight bytes, and
//! the payload. Numbers are little-endian. Each frame is synced before the next is written, so
//! only the last can be torn, and a bad frame with a good one after it is damage.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::checksum::crc32c;
use crate::metadata::{FeatureLevel, TooOld};

const MAGIC: &[u8; 8] = b"CLQUORUM";
const HEADER_BYTES: usize = 12;
const FRAME_HEADER_BYTES: usize = 12;
/// One warning for this many attempts.
const OPENS_PER_WARNING: u32 = 100;
const OPEN_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct FrameFile {
    file: File,
    path: PathBuf,
    len: u64,
}

impl FrameFile {
    /// Atomically replaces whatever is at `path` with a file of one frame.
    pub fn replace(path: &Path, level: FeatureLevel, payload: &[u8]) -> io::Result<Self> {
        Self::replace_with_all(path, level, [payload])
    }

    /// The same with several frames, which are all synced before the file takes its place.
    pub fn replace_with_all(
        path: &Path,
        level: FeatureLevel,
        payloads: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> io::Result<Self> {
        let write = || {
            let directory = path.parent().expect("it is a file's path");
            if !directory.is_dir() {
                fs::create_dir_all(directory)?;
                sync_parent(directory)?;
            }
            let unfinished = path.with_extension("new");
            // The metadata holds SCRAM keys, with which passwords can be guessed at leisure.
            let create = || {
                File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(&unfinished)
            };
            let file = retry_while_full(path, || retry_open(create))?;
            let header = [&MAGIC[..], &u32::from(level.0).to_le_bytes()].concat();
            let mut len = 0;
            for bytes in
                [header].into_iter().chain(payloads.into_iter().map(|it| frame(it.as_ref())))
            {
                retry_while_full(path, || file.write_all_at(&bytes, len))?;
                len += bytes.len() as u64;
            }
            file.sync_all()?;
            retry_while_full(path, || fs::rename(&unfinished, path))?;
            sync_parent(path)?;
            Ok(FrameFile { file, path: path.to_owned(), len })
        };
        write().map_err(|error| failed("write", path, error))
    }

    pub fn append(&mut self, payload: &[u8]) -> io::Result<()> {
        let frame = frame(payload);
        let written = retry_while_full(&self.path, || self.file.write_all_at(&frame, self.len));
        self.len += frame.len() as u64;
        written
            .and_then(|()| self.file.sync_data())
            .map_err(|error| failed("write", &self.path, error))
    }
}

pub(super) struct Contents {
    pub level: FeatureLevel,
    /// Up to a torn tail. There is at least one.
    pub payloads: Vec<Vec<u8>>,
}

/// `None` if there is no such file.
pub(super) fn read(path: &Path) -> io::Result<Option<Contents>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| failed("read", path, error))?,
    };
    let version = bytes.strip_prefix(MAGIC).and_then(|rest| number_at(rest, 0));
    let Some(Ok(level @ 1..)) = version.map(u16::try_from) else {
        return Err(damaged(path, "its header is not a quorum file's"));
    };
    let level = FeatureLevel(level);
    TooOld::check(level, FeatureLevel::LATEST).map_err(|cause| {
        io::Error::other(format!("{path:?} has format version {level}, so {cause}"))
    })?;
    let (mut payloads, mut position) = (Vec::new(), HEADER_BYTES);
    while let Some(payload) = payload_at(&bytes, position) {
        position += FRAME_HEADER_BYTES + payload.len();
        payloads.push(payload.to_vec());
    }
    if payloads.is_empty() || (position..bytes.len()).any(|at| payload_at(&bytes, at).is_some()) {
        return Err(damaged(path, format!("the checksum at byte {position} fails")));
    }
    Ok(Some(Contents { level, payloads }))
}

pub(super) fn damaged(path: &Path, cause: impl Display) -> io::Error {
    let directory = path.parent().unwrap_or(path);
    io::Error::other(format!(
        "{path:?} is damaged: {cause}. If a majority of the controllers is healthy, move \
         {directory:?} away and this one will copy the metadata from them; otherwise restore it \
         from a backup and run `corelane recover`"
    ))
}

fn failed(action: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {path:?}: {error}"))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    retry_open(|| File::open(parent.unwrap_or(Path::new("."))))?.sync_all()
}

/// Retries for as long as the process is out of file descriptors.
fn retry_open(open: impl Fn() -> io::Result<File>) -> io::Result<File> {
    let is_shortage = |e: &io::Error| matches!(e.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
    loop {
        for _ in 0..OPENS_PER_WARNING {
            match open() {
                Err(error) if is_shortage(&error) => std::thread::sleep(OPEN_PAUSE),
                outcome => return outcome,
            }
        }
        tracing::warn!(
            "the metadata cannot be written until a file descriptor is free; raise `ulimit -n`"
        );
    }
}

/// Repeats a `step`, which must not be a sync, for as long as the disk is full.
fn retry_while_full<T>(path: &Path, step: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let is_full =
        |e: &io::Error| matches!(e.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let mut outcome = step();
    if outcome.as_ref().is_err_and(is_full) {
        tracing::warn!("the disk has no room for {path:?}; trying again until it has");
    }
    while outcome.as_ref().is_err_and(is_full) {
        std::thread::sleep(OPEN_PAUSE);
        outcome = step();
    }
    outcome
}

fn frame(payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(FRAME_HEADER_BYTES + payload.len());
    frame.extend((payload.len() as u32).to_le_bytes());
    frame.extend(crc32c(payload).to_le_bytes());
    frame.extend(crc32c(&frame).to_le_bytes());
    frame.extend(payload);
    frame
}

fn payload_at(bytes: &[u8], position: usize) -> Option<&[u8]> {
    let (header, rest) = bytes.get(position..)?.split_at_checked(FRAME_HEADER_BYTES)?;
    if number_at(header, 8)? != crc32c(&header[..8]) {
        return None;
    }
    let payload = rest.get(..number_at(header, 0)? as usize)?;
    (number_at(header, 4)? == crc32c(payload)).then_some(payload)
}

fn number_at(bytes: &[u8], position: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(position..)?.first_chunk()?))
}

//! Reads a journal's files back as frames.

use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use zerocopy::FromBytes;

use super::sync_marker::MARKER_BYTES;
use crate::log::disk::{BLOCK_BYTES, Disk, Mode, read_readable};
use crate::log::format::frame::{self, CommitHeader, Envelope, JOURNAL_MAGIC};
use crate::log::format::{Entry, RecoveryError, Version};
use crate::log::partition::Lsn;

/// Files that are read whole at once.
const CONCURRENT_FILES: usize = 4;
/// A longer first frame is not worth reading to learn whether its file can be skipped.
const FIRST_FRAME_BYTES_MAX: usize = 8 << 20;

pub struct Frame {
    pub first: Lsn,
    pub end: Lsn,
    pub synced: Lsn,
    /// If not, it is torn or damaged, and nothing here is sure.
    pub is_intact: bool,
    pub path: PathBuf,
    pub position: usize,
    version: Version,
    body: Bytes,
}

/// What recovery has of one journal.
pub struct JournalFrames {
    /// In order.
    pub frames: Vec<Frame>,
    /// The files that may hold more in blocks that cannot be read.
    pub unreadable: Vec<PathBuf>,
    /// Every entry below this is known to have been synced, whatever the frames say.
    pub synced: Lsn,
}

impl Frame {
    pub fn is_one_block(&self) -> bool {
        size_of::<Envelope>() + size_of::<CommitHeader>() + self.body.len() <= BLOCK_BYTES
    }

    /// Each entry with its batches. `None` unless they make up the frame exactly.
    pub fn entries(&self) -> Option<Vec<(Entry, Bytes)>> {
        let mut rest = self.body.clone();
        let take = |_| {
            let (entry, entry_bytes) = self.version.decode_entry(&rest)?;
            rest.advance(entry_bytes);
            let len = if let Entry::Append { len, .. } = entry { len as usize } else { 0 };
            (len <= rest.len()).then(|| (entry, rest.split_to(len)))
        };
        let entries = (self.first..self.end).map(take).collect::<Option<_>>()?;
        rest.is_empty().then_some(entries)
    }
}

/// The header of the file's first frame, if that is intact.
async fn first_header(disk: &dyn Disk, path: &Path) -> Result<Option<CommitHeader>, RecoveryError> {
    let file = disk.open(path, Mode::Read).await?;
    let mut bytes = read_readable(&file, 0, BLOCK_BYTES).await?;
    let len = frame::claimed_len(&bytes);
    if bytes.starts_with(&JOURNAL_MAGIC) && (BLOCK_BYTES..=FIRST_FRAME_BYTES_MAX).contains(&len) {
        bytes = read_readable(&file, 0, len).await?;
    }
    let Some((envelope, body)) = frame::open(&bytes, JOURNAL_MAGIC) else { return Ok(None) };
    envelope.version(path)?;
    Ok(CommitHeader::read_from_prefix(body).ok().map(|(header, _)| header))
}

/// Reads the sync marker. Every entry of `run` below the result was synced.
async fn read_synced(disk: &dyn Disk, path: &Path, run: u64) -> Result<Lsn, RecoveryError> {
    let frames = match read_file(disk, &(path.to_owned(), MARKER_BYTES), run).await {
        Err(RecoveryError::Io(error)) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read?.0,
    };
    Ok(frames.iter().filter(|frame| frame.is_intact).map(|frame| frame.synced).max().unwrap_or(0))
}

/// Every frame of `run` that reaches past entry `from`. It looks into `width` files at a time.
pub async fn read_frames(
    disk: &dyn Disk,
    (files, synced): (&[(PathBuf, u64)], &Path),
    run: u64,
    from: Lsn,
    width: usize,
) -> Result<JournalFrames, RecoveryError> {
    // First, so that it is no newer than the frames even if a node is running.
    let synced = read_synced(disk, synced, run).await?;
    let headers = stream::iter(files).map(|(path, _)| first_header(disk, path));
    let headers: Vec<_> = headers.buffered(width).try_collect().await?;
    let starts = headers.iter().flatten().filter(|header| header.run == run);
    let starts = starts.map(|header| header.first_lsn.get());
    let oldest_live = starts.filter(|&first| first <= from).max().unwrap_or(0);
    // A file without an intact first frame may have lost only that.
    let live = files.iter().zip(headers).filter(|(_, header)| {
        header.is_none_or(|header| header.run == run && header.first_lsn >= oldest_live)
    });
    let reads = stream::iter(live).map(|(file, _)| read_file(disk, file, run));
    let read: Vec<_> = reads.buffered(CONCURRENT_FILES).try_collect().await?;
    let unreadable = read.iter().filter_map(|(_, path)| path.clone()).collect();
    let mut frames: Vec<Frame> = read.into_iter().flat_map(|(frames, _)| frames).collect();
    frames.retain(|frame| frame.end > from);
    frames.sort_by_key(|frame| (frame.first, !frame.is_intact, frame.end));
    Ok(JournalFrames { frames, unreadable, synced })
}

/// Also returns the path if some of the file cannot be read.
pub async fn read_file(
    disk: &dyn Disk,
    (path, len): &(PathBuf, u64),
    run: u64,
) -> Result<(Vec<Frame>, Option<PathBuf>), RecoveryError> {
    let (file, len) = (disk.open(path, Mode::Read).await?, *len as usize);
    let (mut frames, mut position, mut rest) = (Vec::new(), 0, Bytes::new());
    let mut is_whole = true;
    while position < len {
        if rest.is_empty() {
            rest = read_readable(&file, position as u64, len - position).await?;
            is_whole &= rest.len() == len - position;
        }
        let mut frame_bytes = BLOCK_BYTES;
        if let Some((header, body)) = frame::peek_commit(&rest, run) {
            let intact = frame::open(&rest, JOURNAL_MAGIC);
            // Each format so far reads the entries of those before it.
            let mut version = Version::LATEST;
            if let Some((envelope, _)) = intact {
                version = envelope.version(path)?;
                frame_bytes = frame::claimed_len(&rest).next_multiple_of(BLOCK_BYTES);
            }
            frames.push(Frame {
                first: header.first_lsn.get(),
                end: header.end_lsn.get(),
                synced: header.synced_lsn.get(),
                is_intact: intact.is_some(),
                path: path.clone(),
                position,
                version,
                body: rest.slice_ref(body),
            });
        }
        rest.advance(frame_bytes.min(rest.len()));
        position += frame_bytes;
    }
    Ok((frames, (!is_whole).then(|| path.clone())))
}

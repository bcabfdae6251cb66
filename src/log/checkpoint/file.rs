//! A checkpoint's file, which holds its contents twice because every log depends on it.

use std::io;
use std::path::Path;

use zerocopy::IntoBytes;

use crate::log::disk::{BLOCK_BYTES, Disk, Mode, read_readable, write_padded};
use crate::log::format::frame::{self, CHECKPOINT_MAGIC, Envelope};
use crate::log::format::{Body, RecoveryError, Version};
use crate::log::partition::SavedLog;

/// Bounds the time for which one write holds the core, and commits wait behind it.
const STEP_BYTES: usize = 512 << 10;

/// Replaces the file at `path` in one step.
pub async fn write_checkpoint(disk: &dyn Disk, path: &Path, body: &Body) -> io::Result<()> {
    let draft = path.with_extension("new");
    let file = disk.open(&draft, Mode::Write).await?;
    let len = (size_of::<Envelope>() + body.bytes.len()).next_multiple_of(BLOCK_BYTES);
    let envelope = Envelope::of_checkpoint(body);
    for copy in [0, len] {
        let (mut head, mut rest) = (envelope.as_bytes(), &body.bytes[..]);
        for position in (copy..copy + len).step_by(STEP_BYTES) {
            let (step, later) = rest.split_at(rest.len().min(STEP_BYTES - head.len()));
            write_padded(&file, position as u64, [head, step].into_iter()).await?;
            (head, rest) = (&[], later);
        }
    }
    file.clone().set_len(2 * len as u64).await?;
    // Whatever its cause, a failed sync must not pass for something to try again.
    file.sync().await.map_err(io::Error::other)?;
    disk.rename(&draft, path).await
}

/// `None` if there is no such file.
pub async fn read_checkpoint<H>(
    disk: &dyn Disk,
    path: &Path,
    decode: impl Fn(Version, &[u8]) -> Option<(H, Vec<SavedLog>)>,
) -> Result<Option<(H, Vec<SavedLog>)>, RecoveryError> {
    let files = disk.list(path.parent().expect("a checkpoint is in a directory")).await?;
    let Some((_, len)) = files.into_iter().find(|(name, _)| path.ends_with(name)) else {
        return Ok(None);
    };
    let (file, half) = (disk.open(path, Mode::Read).await?, len / 2);
    let mut bytes = read_readable(&file, 0, len as usize).await?;
    if frame::open(&bytes, CHECKPOINT_MAGIC).is_none() {
        tracing::error!("{path:?} is damaged; trying the copy in its second half");
        bytes = read_readable(&file, half, half as usize).await?;
    }
    let damaged = || RecoveryError::CheckpointDamaged(path.to_owned());
    let (envelope, body) = frame::open(&bytes, CHECKPOINT_MAGIC).ok_or_else(damaged)?;
    let (header, logs) = decode(envelope.version(path)?, body).ok_or_else(damaged)?;
    if !logs.iter().all(|(state, _)| state.has_ordered_segments()) {
        return Err(damaged());
    }
    Ok(Some((header, logs)))
}

//! Recovery's work on partition directories: brings their files in line with the replayed logs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;

use super::replayed_log::{Piece, ReplayedLog};
use super::reread::rebuild_producers;
use crate::log::disk::{
    BLOCK_BYTES, Disk, File, Mode, block_start, ensure_dir, read_readable, write_padded,
};
use crate::log::partition::LogState;
use crate::log::volume::layout::{
    Layout, aside_path, draft_path, is_transient, parse_segment_name, segment_path,
};

const COPY_BYTES: usize = 1 << 20;
/// Many logs are written at once, and fresh memory for all of their bytes is slower than the disk.
const STEP_BYTES: usize = 128 << 10;

pub struct Reconciler<'a> {
    pub disk: &'a dyn Disk,
    pub layout: &'a Layout,
    pub run: u64,
    /// Journal entries were lost, so the files may hold records that no log knows of.
    pub keeps_surplus: bool,
}

impl Reconciler<'_> {
    /// Puts in place the rewritten segments whose journal entries were synced.
    async fn finish_swaps(&self, state: &LogState) -> io::Result<()> {
        if state.segments.iter().all(|segment| segment.revision == 0) {
            return Ok(());
        }
        let directory = self.layout.partition(&state.identity);
        ensure_dir(self.disk, &directory).await?;
        let files = self.disk.list(&directory).await?.into_iter();
        let files: BTreeSet<_> = files.map(|(name, _)| directory.join(name)).collect();
        for segment in &state.segments {
            let draft = draft_path(&directory, segment.id());
            if files.contains(&draft) {
                self.disk.rename(&draft, &segment_path(&directory, segment.base)).await?;
            }
        }
        Ok(())
    }

    pub async fn write_pieces(&self, log: &mut ReplayedLog) -> io::Result<()> {
        self.finish_swaps(&log.state).await?;
        if log.pieces.is_empty() {
            return Ok(());
        }
        let directory = self.layout.partition(&log.state.identity);
        ensure_dir(self.disk, &directory).await?;
        let adjoin = |a: &Piece, b: &Piece| (a.segment, a.end()) == (b.segment, b.position);
        for pieces in log.pieces.chunk_by(adjoin) {
            let (start, end) = (pieces[0].position, pieces[pieces.len() - 1].end());
            let path = segment_path(&directory, pieces[0].segment);
            let file = self.disk.open(&path, Mode::Write).await?;
            let reader = self.disk.open(&path, Mode::Read).await?;
            let id = log.state.segment_holding(pieces[0].segment).id();
            let segment = log.state.segment_mut(id).expect("it was just found");
            // Writing past the end hides the loss behind zeroes.
            if start > 0 && read_readable(&reader, start - 1, 1).await?.is_empty() {
                segment.is_damaged = true;
            }
            let (mut before, mut after) = (Vec::new(), Bytes::new());
            if segment.is_damaged || self.keeps_surplus {
                let len = start as usize % BLOCK_BYTES;
                before = read_readable(&reader, block_start(start), len).await?.to_vec();
                before.resize(len, 0);
                let len = end.next_multiple_of(BLOCK_BYTES as u64) - end;
                after = read_readable(&reader, end, len as usize).await?;
            }
            let parts = pieces.iter().map(|piece| &piece.bytes[..]);
            let parts = [&before[..]].into_iter().chain(parts).chain([&after[..]]);
            write_in_steps(&file, block_start(start), parts).await?;
            file.sync().await?;
        }
        rebuild_producers(log, self.disk, &directory).await?;
        self.disk.sync_dir(&directory).await
    }

    /// Notes the segments that are short, and removes what the log no longer holds.
    pub async fn reconcile(&self, state: &mut LogState) -> io::Result<()> {
        let directory = self.layout.partition(&state.identity);
        ensure_dir(self.disk, &directory).await?;
        let files = self.disk.list(&directory).await?.into_iter();
        let files: BTreeMap<PathBuf, u64> =
            files.map(|(name, len)| (directory.join(name), len)).collect();
        for segment in &mut state.segments {
            let (path, bytes) = (segment_path(&directory, segment.base), segment.bytes);
            let found = files.get(&path).copied().unwrap_or(0);
            if found < bytes {
                tracing::error!("{path:?} should hold {bytes} bytes, but holds {found}");
                segment.is_damaged = true;
            } else if found > bytes {
                if self.keeps_surplus {
                    self.copy_aside(&path, bytes..found).await?;
                }
                self.disk.open(&path, Mode::Write).await?.set_len(bytes).await?;
            }
        }
        for path in files.keys() {
            let base = path.file_name().and_then(|name| parse_segment_name(name.to_str()?));
            let is_surplus = base.is_some_and(|base| state.segment_holding(base).base != base);
            if !is_surplus && !is_transient(path) {
                continue;
            }
            if self.keeps_surplus && path.extension().is_some_and(|extension| extension != "idx") {
                self.set_aside(path, "damaged").await?;
            } else {
                self.disk.remove(path).await?;
            }
        }
        Ok(())
    }

    pub async fn set_aside(&self, path: &Path, extension: &str) -> io::Result<()> {
        let aside = aside_path(path, self.run, extension);
        tracing::warn!("{path:?} may hold records that are not served, and is kept as {aside:?}");
        self.disk.rename(path, &aside).await
    }

    async fn copy_aside(&self, path: &Path, bytes: std::ops::Range<u64>) -> io::Result<()> {
        let (source, aside) =
            (self.disk.open(path, Mode::Read).await?, aside_path(path, self.run, "damaged"));
        if is_all_zeroes(&source, bytes.clone()).await? {
            return Ok(());
        }
        tracing::warn!("{path:?} goes on past its log's end; the rest is kept as {aside:?}");
        let copy = self.disk.open(&aside, Mode::Write).await?;
        for position in bytes.clone().step_by(COPY_BYTES) {
            let chunk = read_readable(&source, position, COPY_BYTES).await?;
            write_padded(&copy, position - bytes.start, [&chunk[..]].into_iter()).await?;
        }
        copy.sync().await?;
        self.disk.sync_dir(path.parent().expect("a segment is in a directory")).await
    }
}

/// Padding and blocks that were allocated ahead hold only zeroes.
async fn is_all_zeroes(file: &Rc<dyn File>, bytes: std::ops::Range<u64>) -> io::Result<bool> {
    for position in bytes.clone().step_by(COPY_BYTES) {
        let len = COPY_BYTES.min((bytes.end - position) as usize);
        let chunk = read_readable(file, position, len).await?;
        if chunk.len() < len || chunk.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// As [`write_padded`], through buffers of at most [`STEP_BYTES`].
async fn write_in_steps(
    file: &Rc<dyn File>,
    mut position: u64,
    parts: impl Iterator<Item = &[u8]>,
) -> io::Result<()> {
    let (mut step, mut room) = (Vec::new(), STEP_BYTES);
    for mut part in parts {
        while let Some((fitting, rest)) = part.split_at_checked(room) {
            step.push(fitting);
            write_padded(file, position, step.iter().copied()).await?;
            step.clear();
            (part, position, room) = (rest, position + STEP_BYTES as u64, STEP_BYTES);
        }
        step.push(part);
        room -= part.len();
    }
    write_padded(file, position, step.iter().copied()).await
}

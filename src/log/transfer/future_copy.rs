//! Copies a log's files to another disk, while the log goes on changing.
//!
//! It works in passes. Each notes the log's segments, has them flushed, removes the copies that a
//! cut, retention or compaction has made stale, and copies what is missing. A segment only grows
//! under one [`SegmentId`] unless the log is cut, so a later pass goes on where the last one ended.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::Transfers;
use crate::ids::Offset;
use crate::log::disk::{Mode, block_start, write_padded};
use crate::log::partition::{Log, LogKey};
use crate::log::segment::{SavedIndex, Segment, SegmentId};
use crate::log::volume::layout::{future_directory, index_path, root_above, segment_path};
use crate::log::volume::{Progress, Volume};

/// A segment, as far as it has been copied or is to be.
#[derive(Clone, Copy)]
struct Part {
    id: SegmentId,
    bytes: u64,
    /// None of those bytes has this offset or a later one.
    end: Offset,
    index: Option<SavedIndex>,
}

impl Part {
    fn of(segment: &Segment, log: &Log) -> Self {
        let end = log.state.segment_end(segment.base);
        Self { id: segment.id(), bytes: segment.bytes, end, index: segment.index.saved }
    }

    fn is_in(&self, log: &Log) -> bool {
        log.state.segment_holding(self.id.base).id() == self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.bytes, it.index.map(|index| index.checksum));
        key(self) == key(other)
    }
}

/// Its methods fail once the log is gone, or either disk is offline. The log is never harmed.
pub struct FutureCopy {
    key: LogKey,
    root: usize,
    source: PathBuf,
    directory: PathBuf,
    copied: BTreeMap<Offset, Part>,
    progress: Progress,
    /// What is left of the present pass, and the log's version when that began.
    pass: VecDeque<Part>,
    version: (u32, u64),
    /// The bytes of all the log's segments when the pass began.
    wanted_bytes: u64,
    was_cut_short: bool,
}

impl FutureCopy {
    pub fn new(on: Transfers<'_>, key: LogKey, root: usize) -> Self {
        let (layout, log) = (on.volume_at(root).layout(), &on.store.get()[key]);
        Self {
            key,
            root,
            source: layout.directory(log),
            directory: future_directory(layout.disks.path(root), log.identity()),
            copied: BTreeMap::new(),
            progress: Progress::default(),
            pass: VecDeque::new(),
            version: (0, 0),
            wanted_bytes: 0,
            was_cut_short: false,
        }
    }

    pub fn root(&self) -> usize {
        self.root
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn is_between_passes(&self) -> bool {
        self.pass.is_empty()
    }

    /// Whether it lacks only what has been appended since its last pass began.
    pub fn lacks_only_appends(&self, log: &Log) -> bool {
        self.pass.is_empty() && !self.was_cut_short && log.version() == self.version
    }

    /// How much of the log it lacks.
    pub fn missing_bytes(&self, log: &Log) -> u64 {
        let missing = |segment: &Segment| {
            let copied = self.copied.get(&segment.base).filter(|it| it.id == segment.id());
            segment.bytes.saturating_sub(copied.map_or(0, |it| it.bytes))
        };
        log.state.segments.iter().map(missing).sum()
    }

    /// Makes the empty directory. From then on, a restart begins the move again.
    pub async fn begin(&self, on: Transfers<'_>) -> io::Result<()> {
        let target = on.volume_at(self.root);
        let create = async {
            target.with_descriptor(|disk| disk.remove(&self.directory)).await?;
            target.disk.create_dir(&self.directory).await?;
            target.sync_dir(root_above(&self.directory)).await
        };
        target.unless_offline(create).await?
    }

    /// Removes the directory, unless the log has been adopted with it.
    pub async fn discard(&self, on: Transfers<'_>) -> io::Result<()> {
        let target = on.volume_at(self.root);
        let remove = async {
            target.with_descriptor(|disk| disk.remove(&self.directory)).await?;
            target.sync_dir(root_above(&self.directory)).await
        };
        target.unless_offline(remove).await?
    }

    /// Begins a pass if none is under way, and copies up to `bytes_max`, which is at least a block.
    pub async fn step(&mut self, on: Transfers<'_>, bytes_max: usize) -> io::Result<()> {
        let source = on.volume_at(self.log(on, |log| log.root())?);
        let target = on.volume_at(self.root);
        let step = async {
            if self.pass.is_empty() {
                self.begin_pass(on, target).await?;
            }
            match self.pass.front().copied() {
                Some(part) => self.copy(on, (source, target), part, bytes_max).await,
                None => Ok(()),
            }
        };
        target.unless_offline(source.unless_offline(step)).await??
    }

    /// Completes the copy of a log that has settled, and syncs its names.
    pub async fn finish(&mut self, on: Transfers<'_>, step_bytes: usize) -> io::Result<()> {
        self.pass.clear();
        self.step(on, step_bytes).await?;
        while !self.pass.is_empty() {
            self.step(on, step_bytes).await?;
        }
        assert_eq!(self.log(on, |log| self.missing_bytes(log))?, 0, "a frozen log stays as it is");
        let target = on.volume_at(self.root);
        target.unless_offline(target.sync_dir(&self.directory)).await?
    }

    fn log<T>(&self, on: Transfers<'_>, look: impl FnOnce(&mut Log) -> T) -> io::Result<T> {
        let mut store = on.store.get();
        let log = store.get_mut(self.key).filter(|log| !log.is_deleted);
        log.map(look).ok_or_else(|| io::Error::other("the log is gone"))
    }

    async fn begin_pass(&mut self, on: Transfers<'_>, target: &Volume) -> io::Result<()> {
        let mut copied = std::mem::take(&mut self.copied);
        let (stale, pass, version, wanted_bytes) = self.log(on, |log| {
            let cut = log.take_lowest_end();
            let stale: Vec<_> =
                copied.extract_if(.., |_, it| it.end > cut || !it.is_in(log)).collect();
            let parts =
                log.state.segments.iter().filter(|it| it.bytes > 0).map(|it| Part::of(it, log));
            let is_due = |part: &Part| copied.get(&part.id.base).is_none_or(|it| !it.is_like(part));
            (stale, parts.filter(is_due).collect(), log.version(), log.size_bytes())
        })?;
        (self.copied, self.pass, self.was_cut_short) = (copied, pass, false);
        (self.version, self.wanted_bytes) = (version, wanted_bytes);
        for (base, part) in stale {
            self.progress.bytes -= part.bytes;
            target.disk.remove(&segment_path(&self.directory, base)).await?;
            target.disk.remove(&index_path(&self.directory, base)).await?;
        }
        on.store.flush_all(self.key).await;
        Ok(())
    }

    async fn copy(
        &mut self,
        on: Transfers<'_>,
        (source, target): (&Volume, &Volume),
        part: Part,
        bytes_max: usize,
    ) -> io::Result<()> {
        self.check_room(target)?;
        let base = part.id.base;
        let before = self.copied.get(&base).map_or(0, |it| it.bytes);
        let from = block_start(before);
        let to = part.bytes.min(from + block_start(bytes_max as u64));
        let (path, len) = (segment_path(&self.source, base), (to - from) as usize);
        let read = read(source, &path, from, len).await;
        // Only now is it known that the file was still this segment's, and had not been cut.
        if !self.log(on, |log| log.generation() == self.version.0 && part.is_in(log))? {
            (self.pass, self.was_cut_short) = (VecDeque::new(), true);
            return Ok(());
        }
        let bytes = read?;
        if bytes.len() < len {
            return Err(io::Error::other(format!(
                "{path:?} is damaged, and has yet to be repaired"
            )));
        }
        let copy = segment_path(&self.directory, base);
        let file = target.with_descriptor(|disk| disk.open(&copy, Mode::Write)).await?;
        write_padded(&file, from, [&bytes[..]].into_iter()).await?;
        self.copied.insert(base, Part { bytes: to, index: None, ..part });
        let share = (part.end - base) as f64 * to as f64 / part.bytes as f64;
        self.progress =
            Progress { bytes: self.progress.bytes + to - before, end: base + share as Offset };
        if to == part.bytes {
            file.clone().set_len(to).await?;
            file.sync().await?;
            self.copy_index(source, target, part).await?;
            self.copied.insert(base, part);
            self.pass.pop_front();
        }
        Ok(())
    }

    /// It needs no sync and may be stale: readers rebuild an index that fails its checksum.
    async fn copy_index(&self, source: &Volume, target: &Volume, part: Part) -> io::Result<()> {
        let Some(SavedIndex { len, .. }) = part.index else { return Ok(()) };
        let [from, to] = [&self.source, &self.directory].map(|it| index_path(it, part.id.base));
        let Ok(bytes) = read(source, &from, 0, len).await else { return Ok(()) };
        let file = target.with_descriptor(|disk| disk.open(&to, Mode::Write)).await?;
        write_padded(&file, 0, [&bytes[..]].into_iter()).await
    }

    /// A copy that cannot fit ends at once, and not when the target's own partitions lack room.
    fn check_room(&self, target: &Volume) -> io::Result<()> {
        let missing = self.wanted_bytes.saturating_sub(self.progress.bytes);
        let free = target.disk.free_bytes(root_above(&self.directory))?;
        let usable = free.saturating_sub(target.space.reserve());
        let message = || {
            format!(
                "it needs {missing} more bytes, and {usable} are free above log.dir.reserved.bytes"
            )
        };
        (missing <= usable)
            .then_some(())
            .ok_or_else(|| io::Error::new(io::ErrorKind::StorageFull, message()))
    }
}

/// Past the page cache, which has better uses.
async fn read(volume: &Volume, path: &Path, position: u64, len: usize) -> io::Result<Bytes> {
    let file = volume.with_descriptor(|disk| disk.open(path, Mode::Read)).await?;
    file.read(position, len).await
}

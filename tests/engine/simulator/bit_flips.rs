//! Flips one bit on a disk, in any place where the log is meant to detect that.

use std::ops::Range;
use std::path::{Path, PathBuf};

use corelane::log::BLOCK_BYTES;
use fastrand::Rng;

use crate::sim::{MemoryDisk, ROOT};

type Target = (PathBuf, Range<usize>);

/// A journal commit that a power loss would keep.
struct Commit {
    place: Target,
    /// Its shard and its run.
    journal: (String, u64),
    entries: Range<u64>,
    synced: u64,
    /// In a recycled file, an unsynced commit may lie over an old one, and a flip would hit both.
    is_current: bool,
}

/// Returns where it struck. Of a checkpoint's two copies it only ever strikes the one numbered `copy`.
pub fn flip_bit(disk: &MemoryDisk, copy: usize, random: &mut Rng) -> Option<String> {
    let files = disk.files(ROOT).into_iter().map(|(path, len)| (path, 0..len as usize));
    let has = |path: &Path, wanted: &str| path.extension().is_some_and(|own| own == wanted);
    let mut targets: Vec<Target> = match random.u8(..10) {
        0 => files
            .filter(|(path, _)| {
                path.parent().unwrap().ends_with("checkpoint") && path.extension().is_none()
            })
            .map(|(path, all)| (path, all.end / 2 * copy..all.end / 2 * (copy + 1)))
            .collect(),
        1 => files.filter(|(path, _)| has(path, "idx")).collect(),
        2..5 => vouched_commits(disk, files.map(|(path, _)| path).filter(|p| has(p, "journal"))),
        _ => files.filter(|(path, _)| has(path, "log") || has(path, "cleaned")).collect(),
    };
    targets.retain(|(_, bytes)| !bytes.is_empty());
    Some(flip_in(disk, random.choice(targets)?, random))
}

/// Damages a commit that no later commit reports as synced. Recovery takes that for a torn write.
pub fn flip_at_journal_end(disk: &MemoryDisk, random: &mut Rng) -> Option<String> {
    let files =
        disk.files(ROOT).into_keys().filter(|it| it.extension().is_some_and(|e| e == "journal"));
    let commits: Vec<_> = files.flat_map(|path| commits_in(disk, path)).collect();
    let last = commits
        .iter()
        .filter(|it| it.is_current && !it.entries.is_empty() && !it.is_vouched(&commits));
    let target = random.choice(last.map(|commit| commit.place.clone()).collect::<Vec<_>>())?;
    Some(flip_in(disk, target, random))
}

fn flip_in(disk: &MemoryDisk, (path, bytes): Target, random: &mut Rng) -> String {
    // Headers come first, and padding last.
    let end = random.usize(bytes.start + 1..=bytes.end);
    let (position, bit) = (random.usize(bytes.start..end), random.u8(..8));
    disk.flip(&path, position, bit);
    format!("bit {bit} of byte {position} of {path:?}")
}

impl Commit {
    fn is_vouched(&self, commits: &[Commit]) -> bool {
        let vouches = |by: &Commit| by.journal == self.journal && by.synced >= self.entries.end;
        !self.entries.is_empty() && commits.iter().any(vouches)
    }
}

fn vouched_commits(disk: &MemoryDisk, files: impl Iterator<Item = PathBuf>) -> Vec<Target> {
    let commits: Vec<_> = files.flat_map(|path| commits_in(disk, path)).collect();
    let targets = commits.iter().filter(|commit| commit.is_current && commit.is_vouched(&commits));
    targets.map(|commit| commit.place.clone()).collect()
}

fn commits_in(disk: &MemoryDisk, path: PathBuf) -> Vec<Commit> {
    let (contents, latest) = (disk.durable_contents(&path), disk.contents(&path));
    let shard = path.to_string_lossy().split('-').next().unwrap().to_owned();
    let commit_at = |start: usize| {
        let bytes = contents[start..].strip_prefix(b"CLJN")?;
        let word = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
        let number = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
        let checked = bytes.get(4..12 + word(8) as usize)?;
        let whole = start..start + 8 + checked.len();
        (crc32c::crc32c(checked) == word(0)).then(|| Commit {
            is_current: latest.get(whole.clone()) == contents.get(whole.clone()),
            place: (path.clone(), whole),
            journal: (shard.clone(), number(12)),
            entries: number(20)..number(28),
            synced: number(36),
        })
    };
    (0..contents.len()).step_by(BLOCK_BYTES).filter_map(commit_at).collect()
}

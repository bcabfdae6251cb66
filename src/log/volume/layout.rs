//! The names of the files in a node's data directories.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disks::Disks;
use super::placement::Placement;
use crate::checksum::crc32c;
use crate::ids::Offset;
use crate::log::partition::{Identity, Log, Lsn};
use crate::log::segment::SegmentId;

/// The files of one volume.
#[derive(Clone, Debug)]
pub struct Layout {
    pub disks: Arc<Disks>,
    /// The first holds the checkpoints.
    pub roots: Range<usize>,
    pub placement: Arc<Placement>,
}

impl Layout {
    /// For all directories together, with no partition placed yet.
    pub fn new(disks: Arc<Disks>) -> Self {
        let roots = disks.roots();
        Self { placement: Arc::new(Placement::new(roots.len())), roots, disks }
    }

    pub fn of_volume(&self, volume: usize) -> Self {
        Self { roots: self.disks.roots_of(volume), ..self.clone() }
    }

    pub fn of_root(&self, root: usize) -> Self {
        Self { roots: root..root + 1, ..self.clone() }
    }

    pub fn root_paths(&self) -> impl Iterator<Item = &Path> {
        self.roots.clone().map(|root| self.disks.path(root))
    }

    pub fn journal_directories(&self) -> impl Iterator<Item = PathBuf> {
        self.root_paths().map(|root| root.join("journal"))
    }

    /// A shard's journal is spread over all roots of the volume.
    pub fn journal(&self, shard: usize) -> JournalPaths {
        JournalPaths {
            number: shard,
            directories: self.roots.clone().zip(self.journal_directories()).collect(),
            sync_marker: self.checkpoints().join(format!("synced-{shard}")),
        }
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.disks.path(self.roots.start).join("checkpoint")
    }

    pub fn base_checkpoint(&self) -> PathBuf {
        self.checkpoints().join("base")
    }

    pub fn shard_checkpoint(&self, shard: usize) -> PathBuf {
        self.checkpoints().join(format!("shard-{shard}"))
    }

    /// For recovery, which has no [`Log`] to ask yet.
    pub fn partition(&self, identity: &Identity) -> PathBuf {
        self.disks.path(self.placement.root_of(identity)).join(identity.to_string())
    }

    pub fn directory(&self, log: &Log) -> PathBuf {
        self.disks.path(log.root()).join(log.identity().to_string())
    }
}

/// Where one journal keeps its files.
pub struct JournalPaths {
    number: usize,
    /// Each with the index of its root. The journal's files take them in turn.
    directories: Vec<(usize, PathBuf)>,
    pub sync_marker: PathBuf,
}

impl JournalPaths {
    pub fn directory_count(&self) -> usize {
        self.directories.len()
    }

    /// The root and the directory of the file with this slot number.
    pub fn directory(&self, slot: u32) -> &(usize, PathBuf) {
        &self.directories[(self.number + slot as usize) % self.directories.len()]
    }

    pub fn file(&self, slot: u32) -> PathBuf {
        self.directory(slot).1.join(format!("{}-{slot}.journal", self.number))
    }
}

pub fn root_above(partition: &Path) -> &Path {
    partition.parent().expect("a partition is in a data directory")
}

pub fn segment_path(partition: &Path, base: Offset) -> PathBuf {
    partition.join(format!("{base:020}.log"))
}

/// Not Kafka's `.index`, which its tools would try to read in their own format.
pub fn index_path(partition: &Path, base: Offset) -> PathBuf {
    partition.join(format!("{base:020}.idx"))
}

/// Where compaction writes a segment, until the journal has synced the entry that puts it in place.
pub fn draft_path(partition: &Path, SegmentId { base, revision }: SegmentId) -> PathBuf {
    partition.join(format!("{base:020}.{revision}.cleaned"))
}

/// Where a segment that retention has dropped waits out `file.delete.delay.ms`.
pub fn retired_path(partition: &Path, base: Offset) -> PathBuf {
    partition.join(format!("{base:020}.log.deleted"))
}

/// Where a file or directory is left for the operator. Nothing reads or removes it.
pub fn aside_path(path: &Path, id: u64, extension: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // The longest topic name leaves no room for a suffix.
    let name = name.get(name.len().saturating_sub(200)..).unwrap_or(&name);
    path.with_file_name(format!("{name}.{id:016x}.{extension}"))
}

/// The new name of a partition's directory that is set aside by journal entry `deletion`.
pub fn aside_directory(path: &Path, (run, shard): (u64, usize), deletion: Lsn) -> PathBuf {
    // Two long names may be alike once they are shortened.
    let name = crc32c(path.file_name().unwrap_or_default().as_encoded_bytes());
    aside_path(path, run ^ deletion ^ (u64::from(name) << 16) ^ ((shard as u64) << 48), "aside")
}

/// Where a log is copied to on its way to another `root`.
pub fn future_directory(root: &Path, identity: &Identity) -> PathBuf {
    let id = u64::from(crc32c(&identity.name.topic));
    aside_path(&root.join(identity.to_string()), id, "future")
}

pub fn is_future_name(name: &str) -> bool {
    let id = name.strip_suffix(".future").and_then(|rest| rest.rsplit_once('.'));
    id.is_some_and(|(_, id)| id.len() == 16 && u64::from_str_radix(id, 16).is_ok())
}

/// Whether the file is a draft or a retired segment.
pub fn is_transient(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "cleaned" || extension == "deleted")
}

/// The base offset in the name of a segment or of its index.
pub fn parse_segment_name(name: &str) -> Option<Offset> {
    let digits = name.strip_suffix(".log").or_else(|| name.strip_suffix(".idx"))?;
    (digits.len() == 20).then(|| digits.parse().ok())?
}

/// Whether a file among the checkpoints is one that a shard writes.
pub fn is_of_a_shard(name: &str) -> bool {
    name.starts_with("shard-") || name.starts_with("synced-")
}

/// The shard and slot in the name of a journal file.
pub fn parse_journal_name(name: &str) -> Option<(usize, u32)> {
    let (shard, slot) = name.strip_suffix(".journal")?.split_once('-')?;
    Some((shard.parse().ok()?, slot.parse().ok()?))
}

pub fn is_partition_name(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok())
}

//! The names of the files in a node's data directories.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::entry::Ticket;
use super::partition::Log;
use super::placement::Placement;
use super::segment::SegmentId;
use super::state::Identity;
use crate::ids::Offset;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    /// The data directories. The first also holds the checkpoints.
    pub roots: Vec<PathBuf>,
    pub placement: Arc<Placement>,
}

impl Layout {
    pub fn new(roots: &[PathBuf]) -> Self {
        Self { roots: roots.into(), placement: Arc::new(Placement::new(roots.len())) }
    }

    pub fn journals(&self, root: usize) -> PathBuf {
        self.roots[root].join("journal")
    }

    pub fn all_journals(&self) -> impl Iterator<Item = PathBuf> {
        (0..self.roots.len()).map(|root| self.journals(root))
    }

    /// A shard's files take the roots in turn, so that even one shard uses every disk.
    pub fn journal_root(&self, shard: usize, slot: u32) -> usize {
        (shard + slot as usize) % self.roots.len()
    }

    pub fn journal(&self, shard: usize, slot: u32) -> PathBuf {
        self.journals(self.journal_root(shard, slot)).join(format!("{shard}-{slot}.journal"))
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.roots[0].join("checkpoint")
    }

    pub fn base_checkpoint(&self) -> PathBuf {
        self.checkpoints().join("base")
    }

    pub fn shard_checkpoint(&self, shard: usize) -> PathBuf {
        self.checkpoints().join(format!("shard-{shard}"))
    }

    /// See [`synced`](super::synced).
    pub fn synced(&self, shard: usize) -> PathBuf {
        self.checkpoints().join(format!("synced-{shard}"))
    }

    /// For recovery, which has no [`Log`] to ask yet.
    pub fn partition(&self, identity: &Identity) -> PathBuf {
        self.roots[self.placement.root_of(identity)].join(identity.to_string())
    }

    pub fn directory(&self, log: &Log) -> PathBuf {
        self.roots[log.root()].join(log.identity().to_string())
    }
}

pub(super) fn root_above(partition: &Path) -> &Path {
    partition.parent().expect("a partition is in a data directory")
}

pub(super) fn segment_path(partition: &Path, base: Offset) -> PathBuf {
    partition.join(format!("{base:020}.log"))
}

/// Not Kafka's `.index`, which its tools would try to read in their own format.
pub(super) fn index_path(partition: &Path, base: Offset) -> PathBuf {
    partition.join(format!("{base:020}.idx"))
}

/// Where compaction writes a segment, until the journal has synced that it counts.
pub(super) fn draft_path(partition: &Path, SegmentId { base, revision }: SegmentId) -> PathBuf {
    partition.join(format!("{base:020}.{revision}.cleaned"))
}

/// Where a segment that retention has dropped waits out `file.delete.delay.ms`.
pub(super) fn retired_path(partition: &Path, base: Offset) -> PathBuf {
    partition.join(format!("{base:020}.log.deleted"))
}

/// Where a file or directory is left for the operator. Nothing reads or removes it.
pub(super) fn aside_path(path: &Path, id: u64, extension: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // The longest topic name leaves no room for a suffix.
    let name = name.get(name.len().saturating_sub(200)..).unwrap_or(&name);
    path.with_file_name(format!("{name}.{id:016x}.{extension}"))
}

/// The new name of a partition's directory that is set aside by journal entry `deletion`.
pub(super) fn aside_directory(
    path: &Path,
    (run, shard): (u64, usize),
    deletion: Ticket,
) -> PathBuf {
    // Two long names may be alike once they are shortened.
    let name = crc32c::crc32c(path.file_name().unwrap_or_default().as_encoded_bytes());
    aside_path(path, run ^ deletion ^ (u64::from(name) << 16) ^ ((shard as u64) << 48), "aside")
}

/// Whether the file is a draft or a retired segment.
pub(super) fn is_transient(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "cleaned" || extension == "deleted")
}

/// The base offset in the name of a segment or of its index.
pub(super) fn parse_segment_name(name: &str) -> Option<Offset> {
    let digits = name.strip_suffix(".log").or_else(|| name.strip_suffix(".idx"))?;
    (digits.len() == 20).then(|| digits.parse().ok())?
}

/// Whether a file among the checkpoints is one that a shard writes.
pub(super) fn is_of_a_shard(name: &str) -> bool {
    name.starts_with("shard-") || name.starts_with("synced-")
}

/// The shard and slot in the name of a journal file.
pub(super) fn parse_journal_name(name: &str) -> Option<(usize, u32)> {
    let (shard, slot) = name.strip_suffix(".journal")?.split_once('-')?;
    Some((shard.parse().ok()?, slot.parse().ok()?))
}

pub(super) fn is_partition_name(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok())
}

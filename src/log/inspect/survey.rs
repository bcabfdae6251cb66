//! What a node's checkpoints and journals say that its segments hold.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::read_only::ReadOnlyDisk;
use crate::log::format::RecoveryError;
use crate::log::partition::LogName;
use crate::log::recovery::{DryRun, ReplayedLog, dry_run};
use crate::log::segment::Segment;
use crate::log::volume::Disks;
use crate::log::volume::layout::{draft_path, parse_segment_name, segment_path};

pub struct Survey {
    /// Why the next start would lose records.
    pub faults: Vec<String>,
    logs: BTreeMap<LogName, ReplayedLog>,
    /// Each segment's file, with its log and its place in that.
    segments: BTreeMap<PathBuf, (LogName, usize)>,
    /// The names of the partitions that it knows, deleted ones included.
    names: BTreeSet<String>,
}

impl Survey {
    /// Replays the journals on the `disks`, in memory.
    pub fn take(disks: Disks) -> Result<Self, RecoveryError> {
        let DryRun { layout, logs, names, faults } =
            futures_lite::future::block_on(dry_run(&ReadOnlyDisk, disks.into()))
                .map_err(|(_, error)| error)?;
        let mut segments = BTreeMap::new();
        for log in &logs {
            let directory = layout.partition(&log.state.identity);
            for (at, segment) in log.state.segments.iter().enumerate() {
                // The next start would put a draft whose journal entry is synced in place.
                let draft = Some(draft_path(&directory, segment.id())).filter(|d| d.exists());
                let path = draft.unwrap_or_else(|| segment_path(&directory, segment.base));
                segments.insert(path, (log.state.identity.name, at));
            }
        }
        let logs = logs.into_iter().map(|log| (log.state.identity.name, log)).collect();
        Ok(Self { faults, logs, segments, names })
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = &PathBuf> {
        self.segments.keys()
    }

    pub(super) fn expected(&self, path: &Path) -> Option<(&ReplayedLog, &Segment)> {
        let (name, at) = self.segments.get(path)?;
        Some((&self.logs[name], &self.logs[name].state.segments[*at]))
    }

    /// Whether this is a segment that the next start would remove.
    pub(super) fn is_surplus(&self, path: &Path) -> bool {
        let mut names = path.iter().rev().map(|name| name.to_string_lossy());
        names.next().is_some_and(|file| parse_segment_name(&file).is_some())
            && names.next().is_some_and(|directory| self.names.contains(&*directory))
            && !self.segments.contains_key(path)
    }

    pub(super) fn partition_name(&self, log: LogName) -> Option<String> {
        Some(self.logs.get(&log)?.state.identity.to_string())
    }
}

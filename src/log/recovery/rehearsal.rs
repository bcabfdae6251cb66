//! The half of recovery that only reads.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{Recovery, RecoveryError, files_of, width};
use crate::log::disk::Disk;
use crate::log::frames::read_frames;
use crate::log::layout::Layout;
use crate::log::replay::ReplayedLog;

/// What the next start would find.
pub(in crate::log) struct Rehearsal {
    pub layout: Layout,
    pub logs: Vec<ReplayedLog>,
    /// Of every partition that a checkpoint or a journal knows, deleted ones included.
    pub names: BTreeSet<String>,
    pub faults: Vec<String>,
}

pub(in crate::log) async fn rehearse(
    disk: &dyn Disk,
    roots: &[PathBuf],
) -> Result<Rehearsal, RecoveryError> {
    let mut recovery = Recovery::new(disk, Layout::new(roots), 0);
    recovery.find_partitions().await?;
    let (mut logs, mut faults) = (Vec::new(), Vec::new());
    // A node that is only a controller has no logs.
    let has_logs = disk
        .list(&roots[0])
        .await?
        .iter()
        .any(|(name, _)| name == "journal" || name == "checkpoint");
    let base = if has_logs { recovery.read_base().await? } else { None };
    let journals = if has_logs { recovery.journals(base.is_some()).await? } else { Vec::new() };
    if let Some((base, base_logs)) = base {
        for (shard, start) in recovery.starts(&base, base_logs).await?.into_iter().enumerate() {
            let (files, synced) = (files_of(shard, &journals), recovery.layout.synced(shard));
            let journal =
                read_frames(disk, (&files, &synced), base.run, start.0, width(disk)).await?;
            let replayed = recovery.replay_shard((base.run, shard), journal, start, 0)?;
            faults.extend(replayed.faults);
            logs.extend(replayed.logs.into_values());
        }
    }
    logs.retain(|log| recovery.is_owner(&log.state.identity));
    Ok(Rehearsal {
        layout: recovery.layout,
        logs,
        names: recovery.owners.into_keys().collect(),
        faults,
    })
}

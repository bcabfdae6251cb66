//! Finds what the next start would recover, and changes nothing.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::replayed_log::ReplayedLog;
use super::scan::{Scan, files_of, width};
use crate::log::disk::Disk;
use crate::log::format::RecoveryError;
use crate::log::journal::reader::read_frames;
use crate::log::volume::Layout;

pub struct DryRun {
    pub layout: Layout,
    pub logs: Vec<ReplayedLog>,
    /// The name of every partition that a checkpoint or a journal knows, deleted ones included.
    pub names: BTreeSet<String>,
    pub faults: Vec<String>,
}

pub async fn dry_run(disk: &dyn Disk, roots: &[PathBuf]) -> Result<DryRun, RecoveryError> {
    let mut scan = Scan::new(disk, Layout::new(roots));
    scan.find_partitions().await?;
    let (mut logs, mut faults) = (Vec::new(), Vec::new());
    // A node that is only a controller has no logs.
    let has_logs = disk
        .list(&roots[0])
        .await?
        .iter()
        .any(|(name, _)| name == "journal" || name == "checkpoint");
    let base = if has_logs { scan.read_base().await? } else { None };
    let journals = if has_logs { scan.journals(base.is_some()).await? } else { Vec::new() };
    if let Some((base, base_logs)) = base {
        for (shard, start) in scan.starts(&base, base_logs).await?.into_iter().enumerate() {
            let (files, synced) =
                (files_of(shard, &journals), scan.layout.journal(shard).sync_marker);
            let journal =
                read_frames(disk, (&files, &synced), base.run, start.0, width(disk)).await?;
            let replayed = scan.replay_shard((base.run, shard), journal, start, 0)?;
            faults.extend(replayed.faults);
            logs.extend(replayed.logs.into_values());
        }
    }
    logs.retain(|log| scan.is_owner(&log.state.identity));
    Ok(DryRun { names: scan.known_names(), layout: scan.layout, logs, faults })
}

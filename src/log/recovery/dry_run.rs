//! Finds what the next start would recover, and changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::replayed_log::ReplayedLog;
use super::scan::{Blamed, Scan, blame, width};
use crate::log::disk::Disk;
use crate::log::journal::reader::read_frames;
use crate::log::volume::{Disks, Layout};

pub struct DryRun {
    pub layout: Layout,
    pub logs: Vec<ReplayedLog>,
    /// The name of every partition that a checkpoint or a journal knows, deleted ones included.
    pub names: BTreeSet<String>,
    pub faults: Vec<String>,
}

pub async fn dry_run(disk: &dyn Disk, disks: Arc<Disks>) -> Result<DryRun, Blamed> {
    let mut scan = Scan::begin(disk, Layout::new(disks)).await?;
    let (mut logs, mut faults) = (Vec::new(), Vec::new());
    for journal in scan.journals(None).await? {
        let (files, blame) = ((&journal.files[..], &*journal.sync_marker), blame(journal.id.0));
        let frames = read_frames(disk, files, journal.run, journal.from, width(disk)).await;
        let replayed = frames.and_then(|frames| scan.replay(&journal, frames, 0)).map_err(blame)?;
        scan.note(journal.id, &replayed);
        faults.extend(replayed.faults);
        logs.extend(replayed.logs.into_values().map(|log| (journal.id, log)));
    }
    scan.settle().await?;
    logs.retain(|(journal, log)| scan.is_owner(*journal, &log.state.identity));
    let logs = logs.into_iter().map(|(_, log)| log).collect();
    Ok(DryRun { names: scan.known_names(), layout: scan.layout, logs, faults })
}

//! Ends a voter whose disk has failed, while its broker goes on.
//!
//! Raft's promises are made by a log. This one's can no longer be stored, so to the other voters it
//! must look as if the process had died. At the next start the node gets a new log on another disk,
//! which joins as a new member.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use openraft::error::Fatal;
use tokio::time::{sleep, timeout};

use super::voter::Voter;
use crate::quorum::DirectoryRecord;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Raft may be waiting for a disk that never answers.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(1);

/// Runs the voter's `work`, and returns its error unless the broker can do without the disk.
pub async fn run_while_disk_works(
    voter: &Voter,
    record: &dyn DirectoryRecord,
    work: impl Future<Output = Result<Infallible>>,
) -> Result<()> {
    let watch = async {
        loop {
            sleep(CHECK_INTERVAL).await;
            if let Some(cause) = record.quorum_disk_failure() {
                let _ = timeout(SHUTDOWN_WAIT, voter.hand_over("its disk is offline")).await;
                return anyhow!(cause);
            }
        }
    };
    let error = tokio::select! {
        Err(error) = work => error,
        error = watch => error,
    };
    let is_of_disk = record.quorum_disk_failure().is_some()
        || voter.inspect(|it| matches!(it.running_state, Err(Fatal::StorageError(_))));
    if !is_of_disk || !record.fail_quorum_disk(&format!("{error:#}")) {
        return Err(error);
    }
    let _ = timeout(SHUTDOWN_WAIT, voter.raft.shutdown()).await;
    report_lost_vote();
    Ok(())
}

/// Whether a node with the controller role can open its log. Without another voter to turn to, it
/// could not serve as a broker either.
pub fn has_disk(record: &dyn DirectoryRecord, named_voters: usize) -> Result<bool> {
    let Some(cause) = record.quorum_disk_failure() else { return Ok(true) };
    if named_voters <= 1 {
        bail!("the only controller's metadata is on a disk that is offline: {cause}");
    }
    report_lost_vote();
    Ok(false)
}

fn report_lost_vote() {
    tracing::error!(
        "this node has stopped being a controller, since its metadata log is on the disk that is \
         offline. If a majority of the controllers is left, it gets its vote back at a start \
         without that disk"
    );
}

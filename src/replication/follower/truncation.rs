//! Decides what a follower does with records that its leader does not have.
//!
//! Normally it cuts them, because they were never committed. It cuts committed records only after
//! an unclean election. In any other case it objects, and the leader steps down.

use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::log::{EpochEnd, Log};
use crate::replication::message::{Divergence, FORGOTTEN, Objection};

pub(super) enum Verdict {
    Cut(Offset),
    /// The leader has deleted every record that the logs could be compared by.
    StartAgain(Offset),
    Object(Objection),
    /// The follower will object once its whole log is stored.
    Wait,
    /// Both have committed records from this offset on, and they differ. Clients are using the
    /// leader's, so the follower keeps its own for the operator.
    SetAside(Offset),
}

/// The partition's epochs, as the follower knows them.
pub(super) struct Election {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub unclean_epoch: LeaderEpoch,
}

pub(super) fn judge(
    log: &Log,
    election: &Election,
    Divergence { at, leader }: Divergence,
) -> Verdict {
    let (cut, as_told) = match at {
        EpochEnd { epoch: FORGOTTEN, end } => (end, Verdict::StartAgain(end)),
        EpochEnd { epoch, end } => {
            let cut = log.epochs().end_of(epoch, log.end()).end.min(end);
            (cut, Verdict::Cut(cut))
        }
    };
    let is_from_before_unclean = log.epochs().last() < Some(election.unclean_epoch);
    let Some(leader) = leader.filter(|_| !is_from_before_unclean) else { return as_told };
    let Election { partition, leader_epoch, .. } = *election;
    let object =
        |is_committed| Verdict::Object(Objection { partition, leader_epoch, cut, is_committed });
    if cut < log.high_watermark() {
        return if leader.high_watermark > cut { Verdict::SetAside(cut) } else { object(true) };
    }
    // The last records of a leader that has restarted may have been acknowledged and then lost.
    let has_all = cut == at.end && (cut == 0 || log.epochs().at(cut - 1) == Some(at.epoch));
    match leader.yields_to_longer && has_all && !log.is_damaged() {
        true if log.is_end_stored() => object(false),
        true => Verdict::Wait,
        false => as_told,
    }
}

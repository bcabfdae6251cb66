//! Tells the controller where the logs of leaderless partitions end, for an unclean election.

use super::replicas::{Replicas, Role};
use crate::log::Store;
use crate::metadata::{LogEnd, Request};

impl Replicas {
    /// Called for each image and with each review, since a new controller knows nothing of earlier
    /// reports. A log waits until its end is stored: it will lead with the high watermark that it
    /// has, and no other replica need have those records.
    pub(super) fn report_leaderless(&mut self, store: &Store) {
        let idle = self.table.iter().filter(|(key, replica)| {
            matches!(replica.role, Role::Idle) && store[*key].is_end_stored()
        });
        let logs = idle.filter_map(|(key, replica)| {
            let partition = self.image.partition(replica.id).filter(|p| p.leader.is_none())?;
            Some(LogEnd {
                partition: replica.id,
                leader_epoch: partition.leader_epoch,
                last_epoch: store[key].epochs().last(),
                end: store[key].end(),
                high_watermark: store[key].high_watermark(),
            })
        });
        let logs: Vec<_> = logs.collect();
        self.log_ends = None;
        if !logs.is_empty() && !self.is_stopped {
            let (replica, broker_epoch) = (self.config.node_id, self.broker_epoch);
            self.log_ends = Some(Request::ReportLogEnds { replica, broker_epoch, logs });
            self.effects.proposals.raise();
        }
    }
}

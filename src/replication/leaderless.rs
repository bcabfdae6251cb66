//! Tells the controller where the logs of leaderless partitions end, for an unclean election.

use super::replicas::{Replicas, Role};
use crate::log::Store;
use crate::metadata::{LogEnd, Request, Topic};

impl Replicas {
    /// Called for each image and with each review, since a new controller knows nothing of earlier
    /// reports. A log waits until its end is stored: it will lead with the high watermark that it
    /// has, and no other replica need have those records.
    pub(super) fn report_leaderless(&mut self, store: &Store) {
        let lacks_leader = |topic: &Topic| topic.partitions.iter().any(|p| p.leader.is_none());
        let topics = self.topics_leaderless.of(&self.image, lacks_leader);
        let partitions = topics.into_iter().flat_map(|topic| topic.partitions_by_id());
        let logs = partitions.filter(|(_, p)| p.leader.is_none()).filter_map(|(id, partition)| {
            let key = *self.keys.get(&id)?;
            let is_ready = matches!(self.table[key].role, Role::Idle) && store[key].is_end_stored();
            is_ready.then(|| LogEnd {
                partition: id,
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

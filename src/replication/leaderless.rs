//! Tells the controller where the logs of leaderless partitions end, for an unclean election.

use super::env::Env;
use crate::ids::PartitionId;
use crate::log::LogKey;
use crate::metadata::{LogEnd, Request, Topic, TopicSubset};

#[derive(Default)]
pub(super) struct LogEndReports {
    leaderless_topics: TopicSubset,
    unsent: Option<Request>,
}

impl LogEndReports {
    /// Called for each image and at each review, because a new controller knows nothing of earlier
    /// reports. `idle_log` gives the log of a replica that has no role.
    ///
    /// A log is reported only once its end is stored. If elected, it leads with the high watermark
    /// that it has, and no other replica need have those records.
    pub fn refresh(&mut self, idle_log: impl Fn(PartitionId) -> Option<LogKey>, env: &mut Env) {
        let lacks_leader = |topic: &Topic| topic.partitions.iter().any(|p| p.leader.is_none());
        let topics = self.leaderless_topics.of(&env.node.image, lacks_leader);
        let partitions = topics.into_iter().flat_map(|topic| topic.partitions_by_id());
        let logs = partitions.filter(|(_, p)| p.leader.is_none()).filter_map(|(id, partition)| {
            let log = &env.store[idle_log(id)?];
            log.is_end_stored().then(|| LogEnd {
                partition: id,
                leader_epoch: partition.leader_epoch,
                last_epoch: log.epochs().last(),
                end: log.end(),
                high_watermark: log.high_watermark(),
            })
        });
        let logs: Vec<_> = logs.collect();
        self.unsent = None;
        if !logs.is_empty() && !env.node.is_stopped {
            let (replica, broker_epoch) = (env.node.id(), env.node.broker_epoch);
            self.unsent = Some(Request::ReportLogEnds { replica, broker_epoch, logs });
            env.effects.proposals.raise();
        }
    }

    pub fn take(&mut self) -> Option<Request> {
        self.unsent.take()
    }
}

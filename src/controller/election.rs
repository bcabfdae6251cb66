//! Who leads a partition, and who may lead it later (KIP-966).

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    ElectionNotNeeded, EligibleLeadersNotAvailable, PreferredLeaderNotAvailable,
    UnknownTopicOrPartition,
};

use super::moves::{self, may_succeed};
use super::unclean::LogEnds;
use super::{Draft, refuse};
use crate::config::{NodeConfig, TopicConfig};
use crate::ids::{BrokerEpoch, NodeId, PartitionId};
use crate::metadata::{BrokerStatus, Election, Image, LogEnd, Partition, Refusal};

pub(super) struct Elections {
    config: Arc<NodeConfig>,
    log_ends: LogEnds,
}

impl Elections {
    pub fn new(config: Arc<NodeConfig>) -> Self {
        Self { config, log_ends: LogEnds::default() }
    }

    /// Follows a change of the settings that elections depend on.
    pub fn review_settings(&self, draft: &mut Draft, reason: &str) {
        self.review_min_isr(draft, reason);
        self.review_partitions(draft, reason);
    }

    pub fn note_log_ends(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        epoch: BrokerEpoch,
        logs: Vec<LogEnd>,
    ) {
        if self.log_ends.note(draft.image(), node, epoch, logs) {
            self.review_partitions(draft, "its replicas said where their logs end");
        }
    }

    /// An election that an operator asks for. A preferred one only begins the move.
    pub fn elect(
        &self,
        draft: &mut Draft,
        id: PartitionId,
        election: Election,
    ) -> Result<(), Refusal> {
        let image = draft.image();
        let Some(current) = image.partition(id) else {
            return refuse(UnknownTopicOrPartition, "The partition has been deleted.");
        };
        if !election.is_needed(current) {
            return refuse(ElectionNotNeeded, "The partition has the leader that it would get.");
        }
        if election == Election::Preferred {
            let preferred = current.replicas[0];
            if !may_succeed(image, current, preferred) {
                let why =
                    "The first replica is down or out of sync. Ask again once it is in the ISR.";
                return refuse(PreferredLeaderNotAvailable, why);
            }
            if current.successor != Some(preferred) {
                moves::begin(draft, id, preferred, "an operator asked for its preferred replica");
            }
            return Ok(());
        }
        let mut next = current.clone();
        if !self.log_ends.elect(image, id, &mut next) {
            let why = "No replica is up, or one has yet to say where its log ends. Start the \
                       replicas, free or stop any whose disk is full, and ask again.";
            return refuse(EligibleLeadersNotAvailable, why);
        }
        draft.change_partition(
            id,
            next,
            "UNCLEAN election, records may be lost: an operator asked",
        );
        Ok(())
    }

    /// Brings every partition in line with its brokers' status.
    pub fn review_partitions(&self, draft: &mut Draft, reason: &str) {
        self.review_partitions_after(draft, reason, |_, _| {});
    }

    /// As [`Self::review_partitions`], after `judge` has corrected which replicas are complete.
    pub fn review_partitions_after(
        &self,
        draft: &mut Draft,
        reason: &str,
        judge: impl Fn(PartitionId, &mut Partition),
    ) {
        let image = draft.image();
        let defaults = image.topic_defaults(&self.config);
        let mut changes = Vec::new();
        for topic in image.topics.values() {
            for (index, current) in (0..).zip(&topic.partitions) {
                let (id, mut next) = (PartitionId { topic: topic.id, index }, current.clone());
                judge(id, &mut next);
                elect_among_complete(image, &mut next);
                let warning = if next.leader.is_some() {
                    ""
                } else if self.log_ends.elect_restored(image, id, &mut next) {
                    "no replica is known to be whole, so the one that reaches furthest leads: "
                } else if defaults.resolve(&topic.configs).unclean_leader_election
                    && self.log_ends.elect(image, id, &mut next)
                {
                    "UNCLEAN election, records may be lost: "
                } else {
                    ""
                };
                if next != *current {
                    changes.push((id, next, warning));
                }
            }
        }
        for (id, next, warning) in changes {
            draft.change_partition(id, next, &format!("{warning}{reason}"));
        }
    }

    /// Brings every partition's min ISR in line with the settings.
    fn review_min_isr(&self, draft: &mut Draft, reason: &str) {
        let image = draft.image();
        let defaults = image.topic_defaults(&self.config);
        let mut changes = Vec::new();
        for topic in image.topics.values() {
            let config = defaults.resolve(&topic.configs);
            for (index, current) in (0..).zip(&topic.partitions) {
                let min_isr = effective_min_isr(&config, current.replication_factor());
                if min_isr == current.min_isr {
                    continue;
                }
                let mut next = Partition { min_isr, ..current.clone() };
                // The high watermark may now pass the replicas that left the ISR, so they are no
                // longer eligible. With an empty ISR it cannot, and only they could lead again.
                if !next.isr.is_empty() {
                    next.eligible.clear();
                    next.absent.clear();
                }
                changes.push((PartitionId { topic: topic.id, index }, next));
            }
        }
        changes.into_iter().for_each(|(id, next)| draft.change_partition(id, next, reason));
    }
}

/// At most the number of replicas, as in Kafka. The high watermark could never move otherwise.
pub(super) fn effective_min_isr(config: &TopicConfig, replicas: usize) -> u16 {
    config.min_isr(replicas).min(replicas as u16)
}

pub(super) fn elect_cleanly(image: &Image, current: &Partition) -> Partition {
    let mut next = current.clone();
    elect_among_complete(image, &mut next);
    next
}

/// Drops the brokers that are not active from the ISR, and finds a leader if there is none.
fn elect_among_complete(image: &Image, next: &mut Partition) {
    // A leader that is shutting down stays for as long as it has somebody to drain to.
    let leaving =
        next.leader.filter(|&node| image.status(node) == Some(BrokerStatus::ShuttingDown));
    let mut candidates = next.successor.iter().chain(leaving.map_or(&[][..], |_| &next.replicas));
    let successor = candidates.find(|&&node| may_succeed(image, next, node)).copied();
    let stays =
        |&node: &NodeId| image.is_active(node) || (successor.is_some() && leaving == Some(node));
    let mut isr: Vec<_> = next.isr.iter().copied().filter(stays).collect();
    if isr.is_empty() {
        let usable = |node: &&NodeId| next.eligible.contains(node) && image.is_active(**node);
        isr.extend(next.replicas.iter().find(usable));
    }
    set_isr(next, isr);
    next.successor = successor;
    if !next.leader.is_some_and(|leader| next.isr.contains(&leader)) {
        let first = next.replicas.iter().copied().find(|node| next.isr.contains(node));
        next.leader = next.successor.take().or(first);
    }
}

/// Below min ISR the high watermark stands still, so whoever leaves the ISR on the way there
/// keeps every committed record and stays eligible.
pub(super) fn set_isr(partition: &mut Partition, isr: Vec<NodeId>) {
    let frozen = isr.len() < usize::from(partition.min_isr);
    let was_complete = |node| partition.isr.contains(node) || partition.eligible.contains(node);
    partition.eligible = (partition.replicas.iter())
        .filter(|&node| frozen && was_complete(node) && !isr.contains(node))
        .copied()
        .collect();
    let replicas = &partition.replicas;
    partition.absent.retain(|it| frozen && replicas.contains(&it.node) && !isr.contains(&it.node));
    partition.isr = isr;
}

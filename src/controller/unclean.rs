//! Elections among replicas that may lack committed records.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::ids::{BrokerEpoch, LeaderEpoch, NodeId, PartitionId};
use crate::metadata::{AbsentCopy, FeatureLevel, Image, LogEnd, Partition};

/// Where the logs of leaderless partitions end. It is not in the metadata log, because replicas
/// repeat their reports to every new controller.
#[derive(Default)]
pub(super) struct LogEnds(BTreeMap<(PartitionId, NodeId), (BrokerEpoch, LogEnd)>);

/// Whether a report is still true. A log cannot change while its partition has no leader, unless
/// its process is replaced.
fn still_holds(image: &Image, node: NodeId, (epoch, log): &(BrokerEpoch, LogEnd)) -> bool {
    image.brokers.get(&node).is_some_and(|broker| broker.epoch == *epoch)
        && image.partition(log.partition).is_some_and(|partition| {
            (partition.leader, partition.leader_epoch) == (None, log.leader_epoch)
                && partition.replicas.contains(&node)
                && !partition.is_offline(node)
        })
}

impl LogEnds {
    /// Takes one replica's report. Returns whether it says anything new.
    pub fn note(
        &mut self,
        image: &Image,
        node: NodeId,
        epoch: BrokerEpoch,
        logs: Vec<LogEnd>,
    ) -> bool {
        self.0.retain(|&(_, node), told| still_holds(image, node, told));
        let mut has_changed = false;
        for told in logs.into_iter().map(|log| (epoch, log)) {
            if still_holds(image, node, &told) {
                has_changed |= self.0.insert((told.1.partition, node), told) != Some(told);
            }
        }
        has_changed
    }

    /// `None` until all of `nodes` have reported.
    fn of(
        &self,
        image: &Image,
        id: PartitionId,
        nodes: impl Iterator<Item = NodeId>,
    ) -> Option<Vec<(NodeId, LogEnd)>> {
        let told = |node| self.0.get(&(id, node)).filter(|told| still_holds(image, node, told));
        nodes.map(|node| Some((node, told(node)?.1))).collect()
    }

    /// Gives the partition to the active replica with the highest (last epoch, end offset), once
    /// every active one has reported. Returns whether it did.
    pub fn elect(&self, image: &Image, id: PartitionId, partition: &mut Partition) -> bool {
        let is_up = |&node: &NodeId| image.is_active(node) && !partition.is_offline(node);
        let active = partition.replicas.iter().copied().filter(is_up);
        let logs = self.of(image, id, active).unwrap_or_default();
        let Some((leader, _)) = best(logs.iter(), |log| (log.last_epoch, log.end)) else {
            return false;
        };
        if image.feature_level >= FeatureLevel::V2 {
            partition.unclean_epoch = LeaderEpoch(partition.leader_epoch.0 + 1);
        }
        start_over_with(partition, leader);
        true
    }

    /// Elects a leader if every complete replica has come back as an older copy of itself, as after
    /// a restore. It waits for all replicas, and for any directory that may only be unmounted.
    pub fn elect_restored(
        &self,
        image: &Image,
        id: PartitionId,
        partition: &mut Partition,
    ) -> bool {
        let is_back = |copy: &AbsentCopy| {
            let broker = image.brokers.get(&copy.node);
            broker.is_some_and(|broker| broker.online_disks().any(|disk| disk == copy.directory))
        };
        if partition.absent.is_empty()
            || !partition.eligible.is_empty()
            || !partition.absent.iter().all(is_back)
            || !partition.replicas.iter().all(|&node| image.is_active(node))
        {
            return false;
        }
        let logs = self.of(image, id, partition.replicas.iter().copied()).unwrap_or_default();
        // The high watermark counts before the epoch, because a later epoch may hold only records
        // that an outdated leader accepted meanwhile.
        let committed = |log: &LogEnd| {
            (log.last_epoch >= Some(partition.unclean_epoch), log.high_watermark, log.last_epoch)
        };
        let Some((_, surest)) = best(logs.iter(), committed) else { return false };
        let in_its_epoch = logs.iter().filter(|(_, log)| log.last_epoch == surest.last_epoch);
        let (leader, _) = best(in_its_epoch, |log| log.end).expect("the surest is among them");
        start_over_with(partition, leader);
        true
    }
}

/// The log with the highest rank. A tie goes to the first in replica order.
fn best<'a, K: Ord>(
    logs: impl Iterator<Item = &'a (NodeId, LogEnd)>,
    rank: impl Fn(&LogEnd) -> K,
) -> Option<(NodeId, LogEnd)> {
    logs.min_by_key(|(_, log)| Reverse(rank(log))).copied()
}

fn start_over_with(partition: &mut Partition, leader: NodeId) {
    (partition.leader, partition.isr) = (Some(leader), vec![leader]);
    partition.eligible.clear();
    partition.absent.clear();
}

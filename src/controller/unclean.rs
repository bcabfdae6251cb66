//! Elections among replicas that may lack committed records.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Controller, Draft};
use crate::ids::{BrokerEpoch, NodeId, PartitionId};
use crate::metadata::{Image, LogEnd, Partition};

/// Where the logs of leaderless partitions end. Replicas repeat this, so it is not replicated.
#[derive(Default)]
pub(super) struct LogEnds(BTreeMap<(PartitionId, NodeId), (BrokerEpoch, LogEnd)>);

/// No log changes while its partition has no leader, unless its process is replaced.
fn still_holds(image: &Image, node: NodeId, (epoch, log): &(BrokerEpoch, LogEnd)) -> bool {
    image.brokers.get(&node).is_some_and(|broker| broker.epoch == *epoch)
        && image.partition(log.partition).is_some_and(|partition| {
            (partition.leader, partition.leader_epoch) == (None, log.leader_epoch)
                && partition.replicas.contains(&node)
        })
}

impl LogEnds {
    /// Gives the partition to the active replica with the highest (last epoch, end offset), once
    /// every active one has reported. Returns whether it did.
    pub fn elect(&self, image: &Image, id: PartitionId, partition: &mut Partition) -> bool {
        let active = partition.replicas.iter().filter(|&&node| image.is_active(node));
        let reach = |&node: &NodeId| {
            let (_, log) = self.0.get(&(id, node)).filter(|told| still_holds(image, node, told))?;
            Some((node, (log.last_epoch, log.end)))
        };
        let candidates: Vec<_> = active.map(reach).collect::<Option<_>>().unwrap_or_default();
        // Of equals, the first in replica order.
        let Some((leader, _)) = candidates.into_iter().min_by_key(|&(_, reach)| Reverse(reach))
        else {
            return false;
        };
        partition.leader = Some(leader);
        partition.isr = vec![leader];
        partition.eligible.clear();
        true
    }
}

impl Controller {
    pub(super) fn note_log_ends(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        epoch: BrokerEpoch,
        logs: Vec<LogEnd>,
    ) {
        let (image, known) = (draft.image(), &mut self.log_ends.0);
        known.retain(|&(_, node), told| still_holds(image, node, told));
        let mut has_news = false;
        for told in logs.into_iter().map(|log| (epoch, log)) {
            if still_holds(image, node, &told) {
                has_news |= known.insert((told.1.partition, node), told) != Some(told);
            }
        }
        if has_news {
            self.review_partitions(draft, "its replicas said where their logs end", |_, _| false);
        }
    }
}

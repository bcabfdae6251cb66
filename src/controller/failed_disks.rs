//! Takes the replicas on a running broker's failed disk offline.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Draft;
use super::election::Elections;
use crate::metadata::{AbsentCopy, DiskFailure, FeatureLevel};

/// The broker repeats its report until the image shows the result.
pub(super) fn take_offline(draft: &mut Draft, elections: &Elections, failure: DiskFailure) {
    let DiskFailure { node, broker_epoch, disk, partitions } = failure;
    let broker = draft.image().brokers.get(&node).filter(|it| it.epoch == broker_epoch);
    let Some(broker) = broker.filter(|_| draft.image().feature_level >= FeatureLevel::V2) else {
        return;
    };
    let reason = format!("data directory {disk} of broker {node} is offline");
    if !broker.disks.failed.contains(&disk) {
        let broker = draft.edit().brokers.get_mut(&node).expect("it was just read");
        Arc::make_mut(broker).disks.failed.push(disk);
        draft.note(reason.clone());
    }
    let partitions = BTreeSet::from_iter(partitions);
    let versions = broker_epoch.0 as u64..draft.next_version();
    elections.review_partitions_after(draft, &reason, |id, partition| {
        let is_new = partition.replicas.contains(&node) && !partition.is_offline(node);
        if is_new && partitions.contains(&id) {
            partition.offline.push((node, disk));
            if partition.disqualify(node) {
                let versions = versions.clone();
                partition.absent.push(AbsentCopy { node, directory: disk, versions });
            }
        }
    });
}

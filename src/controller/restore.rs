//! Keeps metadata that may have gone back in time from issuing any number twice.
//!
//! A copy cannot know which numbers its original went on to issue. So they jump ahead to values
//! taken from the wall clock, which rises faster than they can.

use std::sync::Arc;

use super::{Draft, election};
use crate::ids::{LeaderEpoch, NodeId};
use crate::metadata::{BrokerStatus, FeatureLevel, History, Image, Partition, Recovery, Term};

/// No controller gives out more than a block a millisecond for long.
const PRODUCER_IDS_PER_MS: i64 = super::PRODUCER_ID_BLOCK;
/// Leader epochs have 31 bits, so they count the seconds since 2026 began.
const LEADER_EPOCH_ORIGIN_MS: i64 = 1_767_225_600_000;

/// Adds this controller's term to the history, as soon as the feature level has one.
pub(super) fn note_term(draft: &mut Draft, id: u64) {
    let image = draft.image();
    let is_noted = image.position().is_some_and(|position| position.term == id);
    if image.feature_level >= FeatureLevel::V2 && !is_noted {
        let term = Term { id, base_version: draft.base_version() };
        Arc::make_mut(&mut draft.edit().history).begin(term);
    }
}

/// Every controller does this when it becomes active, since not every restore can be noticed.
pub fn skip_issued_producer_ids(draft: &mut Draft, now_ms: i64) {
    let first = now_ms.saturating_mul(PRODUCER_IDS_PER_MS);
    if draft.image().version > 0 && draft.image().next_producer_id < first {
        draft.edit().next_producer_id = first;
    }
}

/// For metadata that is a copy. The brokers that it lists may be another cluster's now, so none
/// counts, or is called, until it has spoken to this controller.
pub fn resume_from_copy(draft: &mut Draft, now_ms: i64) -> Recovery {
    draft.skip_to_version(now_ms.max(0) as u64);
    let image = draft.edit();
    image.controllers.clear();
    for broker in image.brokers.values_mut() {
        Arc::make_mut(broker).status = BrokerStatus::Fenced;
    }
    let seconds = i32::try_from((now_ms - LEADER_EPOCH_ORIGIN_MS) / 1000).unwrap_or(0);
    let epochs = image.partitions().map(|(_, partition)| partition.leader_epoch.0 + 1);
    let leader_epoch = LeaderEpoch(epochs.fold(seconds, i32::max));
    let ids: Vec<_> = image.partitions().map(|(id, _)| id).collect();
    for id in ids {
        let current = image.partition(id).expect("it was just listed");
        let mut next = Partition { leader_epoch, ..election::elect_cleanly(image, current) };
        next.epoch.0 += 1;
        *image.partition_mut(id).expect("it was just listed") = next;
    }
    let version = image.version;
    draft.note(format!(
        "the metadata is a copy: every broker is fenced until it is heard from, and leader epochs \
         go on from {leader_epoch}"
    ));
    Recovery { version, leader_epoch }
}

/// Whether only the `lost` nodes are known to hold all of a partition that `survivor` has too.
pub fn is_behind_lost_nodes(partition: &Partition, survivor: NodeId, lost: &[NodeId]) -> bool {
    partition.replicas.contains(&survivor) && partition.complete().all(|node| lost.contains(&node))
}

/// The metadata with which `survivor` goes on as the only voter. Every broker accepts it, whatever
/// it has applied before.
pub fn recover(image: Arc<Image>, survivor: NodeId, lost: &[NodeId], now_ms: i64) -> Image {
    let mut draft = Draft::new(image);
    let recovery = resume_from_copy(&mut draft, now_ms);
    let image = draft.edit();
    image.feature_level = FeatureLevel::LATEST;
    image.history = Arc::new(History { terms: Vec::new(), recovery: Some(recovery) });
    image.stored_versions.remove(&survivor);
    let behind = image.partitions().filter(|(_, p)| is_behind_lost_nodes(p, survivor, lost));
    for id in behind.map(|(id, _)| id).collect::<Vec<_>>() {
        image.partition_mut(id).expect("it was just listed").eligible.push(survivor);
    }
    image.clone()
}

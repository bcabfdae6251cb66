//! The replicas that have gone with a failed disk, until the metadata shows them as offline.
//!
//! Until then the controller counts on them, so they must not get new, empty logs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::env::{Env, NodeView};
use crate::ids::{DirectoryId, PartitionId};
use crate::log::Store;
use crate::metadata::{DiskFailure, Request};

const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct OfflineReports {
    by_disk: BTreeMap<DirectoryId, BTreeSet<PartitionId>>,
    unsent: Vec<Request>,
    retry_at: Option<Instant>,
}

impl OfflineReports {
    pub fn add(&mut self, disk: DirectoryId, partitions: impl Iterator<Item = PartitionId>) {
        self.by_disk.entry(disk).or_default().extend(partitions);
        self.retry_at = None;
    }

    /// Forgets what a new image shows to be known.
    pub fn on_image(&mut self, store: &Store, node: &NodeView) {
        let (image, me) = (&node.image, node.id());
        self.by_disk.retain(|disk, partitions| {
            partitions.retain(|&id| {
                let is_unknown = image
                    .partition(id)
                    .is_some_and(|it| it.replicas.contains(&me) && !it.is_offline(me));
                if !is_unknown {
                    store.placement().note_lost(id, Some(image.version));
                }
                is_unknown
            });
            let is_known = image.brokers.get(&me).is_none_or(|it| it.disks.failed.contains(disk));
            !(is_known && partitions.is_empty())
        });
        if !self.unsent.is_empty() {
            (self.unsent, self.retry_at) = (Vec::new(), None);
        }
    }

    /// Queues the reports that are due.
    pub fn refresh(&mut self, env: &mut Env) {
        let is_due = self.retry_at.is_none_or(|at| at <= env.now);
        if self.by_disk.is_empty() || !is_due || !env.node.has_level_2() {
            return;
        }
        let (node, broker_epoch) = (env.node.id(), env.node.broker_epoch);
        let report = |(&disk, partitions): (_, &BTreeSet<_>)| {
            let partitions = partitions.iter().copied().collect();
            Request::ReportDiskFailure(DiskFailure { node, broker_epoch, disk, partitions })
        };
        self.unsent = self.by_disk.iter().map(report).collect();
        self.retry_at = Some(env.now + RETRY_AFTER);
        env.effects.proposals.raise();
    }

    pub fn take(&mut self) -> Option<Request> {
        self.unsent.pop()
    }
}

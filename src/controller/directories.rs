//! Decides whether a registering broker's data directory still has all that it had.
//!
//! A broker stores the metadata version that it has applied, and the metadata records that in turn.
//! So a directory that shows a lower one has been put back from an older copy.

use std::collections::BTreeSet;

use crate::ids::{BrokerEpoch, DirectoryId, NodeId, PartitionId};
use crate::metadata::{AbsentCopy, FeatureLevel, Image, Partition, Registration};

/// A registering broker's directory, compared with the one that it last had.
pub(super) struct RegisteringDirectory {
    node: NodeId,
    directory: DirectoryId,
    /// `None` for a copy of a running node, which may lack records of any version.
    version: Option<u64>,
    kind: Kind,
    /// The directory that it last had, if this one differs and the feature level can record that.
    replaced: Option<AbsentCopy>,
    /// The partitions that may have lost records. `None` means all of them.
    suspects: Option<BTreeSet<PartitionId>>,
}

#[derive(PartialEq)]
enum Kind {
    Current,
    Older,
    Other,
}

impl RegisteringDirectory {
    pub fn new(image: &Image, registration: &Registration, epoch: BrokerEpoch) -> Self {
        let Registration { broker, suspect_partitions, is_snapshot, .. } = registration;
        let (node, directory) = (broker.id, broker.directory);
        let version = (!is_snapshot).then(|| registration.applied.map_or(0, |at| at.version));
        let recorded = image.stored_versions.get(&node).copied().unwrap_or(0);
        let last = image.brokers.get(&node).map(|old| old.directory);
        let kind = match last {
            Some(last) if last != directory => Kind::Other,
            Some(_) if version < Some(recorded) => Kind::Older,
            _ => Kind::Current,
        };
        let replaced = last
            .filter(|_| kind != Kind::Current && image.feature_level >= FeatureLevel::V2)
            .map(|directory| AbsentCopy { node, directory, versions: recorded..epoch.0 as u64 });
        let suspects = (!suspect_partitions.contains(&PartitionId::EVERY))
            .then(|| suspect_partitions.iter().copied().collect());
        Self { node, directory, version, kind, replaced, suspects }
    }

    /// What is unusual about it, for the log.
    pub fn describe(&self) -> &'static str {
        match self.kind {
            Kind::Other => " and another data directory, which is filled from the leaders",
            Kind::Older => " and an older copy of its data directory",
            Kind::Current if self.suspects.as_ref().is_some_and(BTreeSet::is_empty) => "",
            Kind::Current => " and replicas that may have lost records",
        }
    }

    /// Takes the replica out of the ISR and the eligible set if it may lack committed records, and
    /// makes it eligible again if the directory that had them is back.
    pub fn judge(&self, id: PartitionId, partition: &mut Partition) {
        let node = self.node;
        // A sole replica keeps leading, since no better one exists, unless its directory is gone.
        let has_others = partition.replicas != [node];
        let is_suspect = has_others && self.suspects.as_ref().is_none_or(|ids| ids.contains(&id));
        let is_replaced = self.kind == Kind::Other || (self.kind == Kind::Older && has_others);
        let was_complete = (is_replaced || is_suspect) && partition.disqualify(node);
        if was_complete && is_replaced {
            partition.absent.extend(self.replaced.clone());
        }
        let is_this = |copy: &mut AbsentCopy| {
            let is_whole = !has_others || self.version.is_some_and(|v| copy.versions.contains(&v));
            (copy.node, copy.directory) == (node, self.directory) && is_whole
        };
        if !is_suspect && partition.absent.extract_if(.., is_this).count() > 0 {
            partition.eligible.push(node);
        }
    }
}

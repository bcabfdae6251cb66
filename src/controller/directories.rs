//! Decides whether a registering broker's data directories still have all that they had.
//!
//! A broker stores the metadata version that it has applied, and the metadata records that in turn.
//! So a directory that shows a lower one has been put back from an older copy.
//!
//! The metadata does not say which directory has which replica. It lists a broker's directories,
//! and a registration says what each holds. If one has gone, so has every replica that none of the
//! others held.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::ids::{BrokerEpoch, DirectoryId, NodeId, PartitionId};
use crate::metadata::{AbsentCopy, Broker, FeatureLevel, Image, Partition, Registration};

/// A registering broker's directories, compared with those that it last had.
pub(super) struct RegisteringDirectories {
    node: NodeId,
    kind: Kind,
    /// The version that each shows as applied. `None` for a copy of a running node, which may lack
    /// records of any version.
    versions: BTreeMap<DirectoryId, Option<u64>>,
    holders: BTreeMap<PartitionId, DirectoryId>,
    /// Those that are in `log.dirs`, but offline.
    failed: Vec<DirectoryId>,
    /// Those that it last had. They are waited for if it has come back with other ones, or copies.
    replaced: Vec<AbsentCopy>,
    /// Some of those that it last had have gone.
    loss: Option<Loss>,
    /// The partitions that may have lost records. `None` means all of them.
    suspects: Option<BTreeSet<PartitionId>>,
}

#[derive(PartialEq)]
enum Kind {
    Current,
    Older,
    Other,
}

struct Loss {
    /// The directories that it has had all along. Any other may have stale copies.
    kept: Vec<DirectoryId>,
    /// Where the replicas were that those lack.
    sources: Vec<AbsentCopy>,
}

impl Loss {
    fn find(last: &Broker, registration: &Registration, versions: Range<u64>) -> Option<Self> {
        let now = registration.disks.iter().map(|disk| disk.id);
        let (mut kept, mut gone): (Vec<_>, Vec<_>) =
            last.disks.registered.iter().partition(|&&it| now.clone().any(|id| id == it));
        if last.disks.registered.is_empty() {
            (kept, gone) = (now.collect(), registration.lost_disks.clone());
        }
        if gone.is_empty() {
            return None;
        }
        // One that failed during the last run may have stale copies too. But the run may have ended
        // before every shard had reported its replicas there, which is the only cause if none else went.
        let is_whole = |disk: &DirectoryId| !last.disks.failed.contains(disk);
        kept.retain(is_whole);
        if gone.len() > 1 {
            gone.retain(is_whole);
        }
        let copy = |directory| AbsentCopy { node: last.id, directory, versions: versions.clone() };
        Some(Self { kept, sources: gone.into_iter().map(copy).collect() })
    }
}

impl RegisteringDirectories {
    pub fn new(image: &Image, registration: &Registration, epoch: BrokerEpoch) -> Self {
        let Registration { broker, suspect_partitions, is_snapshot, disks, .. } = registration;
        let node = broker.id;
        let shown = |version| (!is_snapshot).then_some(version);
        let version = shown(registration.applied.map_or(0, |at| at.version));
        let recorded = image.stored_versions.get(&node).copied().unwrap_or(0);
        let last = image.brokers.get(&node);
        let kind = match last {
            Some(last) if last.directory != broker.directory => Kind::Other,
            Some(_) if version < Some(recorded) => Kind::Older,
            _ => Kind::Current,
        };
        let last = last.filter(|_| image.feature_level >= FeatureLevel::V2);
        let copy = |directory| AbsentCopy { node, directory, versions: recorded..epoch.0 as u64 };
        let replaced = last.iter().flat_map(|last| last.online_disks()).map(copy).collect();
        // A disk that fails stores no later version, so only its registration is sure to be there.
        let loss = (last.filter(|_| kind != Kind::Other))
            .and_then(|last| Loss::find(last, registration, last.epoch.0 as u64..epoch.0 as u64));
        let versions = disks.iter().map(|disk| (disk.id, shown(disk.applied_version)));
        let unlisted = disks.is_empty().then_some((broker.directory, version));
        let holders = disks.iter().flat_map(|it| it.partitions.iter().map(|&id| (id, it.id)));
        Self {
            node,
            kind,
            versions: versions.chain(unlisted).collect(),
            holders: holders.collect(),
            failed: broker.disks.failed.clone(),
            replaced,
            loss,
            suspects: (!suspect_partitions.contains(&PartitionId::EVERY))
                .then(|| suspect_partitions.iter().copied().collect()),
        }
    }

    /// What is unusual about them, for the log.
    pub fn describe(&self) -> &'static str {
        match self.kind {
            Kind::Other => " and another data directory, which is filled from the leaders",
            Kind::Older => " and an older copy of its data directory",
            Kind::Current if self.loss.is_some() => " and without one of its data directories",
            Kind::Current if self.suspects.as_ref().is_some_and(BTreeSet::is_empty) => "",
            Kind::Current => " and replicas that may have lost records",
        }
    }

    /// Takes the replica out of the ISR and the eligible set if it may lack committed records, and
    /// makes it eligible again if the directory that had them is back.
    pub fn judge(&self, id: PartitionId, partition: &mut Partition) {
        let (node, holder) = (self.node, self.holders.get(&id));
        if !partition.replicas.contains(&node) {
            return;
        }
        // A sole replica keeps leading, since no better one exists, unless its directory is gone.
        let has_others = partition.replicas != [node];
        let is_suspect = has_others && self.suspects.as_ref().is_none_or(|ids| ids.contains(&id));
        let is_replaced = self.kind == Kind::Other || (self.kind == Kind::Older && has_others);
        let loss = self.loss.as_ref().filter(|it| holder.is_none_or(|id| !it.kept.contains(id)));
        let sources = loss.map(|loss| &loss.sources).or(is_replaced.then_some(&self.replaced));
        if (sources.is_some() || is_suspect) && partition.disqualify(node) {
            partition.absent.extend(sources.into_iter().flatten().cloned());
        }

        let is_failed = |disk: &DirectoryId| holder.is_none() && self.failed.contains(disk);
        partition.offline.retain(|(offline, disk)| *offline != node || is_failed(disk));
        if !partition.is_offline(node) {
            let mut disks = loss.iter().flat_map(|loss| &loss.sources).map(|copy| copy.directory);
            partition.offline.extend(disks.find(is_failed).map(|disk| (node, disk)));
        }

        if !is_suspect && self.has_absent_copy(partition, holder, has_others) {
            partition.absent.retain(|copy| copy.node != node);
            partition.eligible.push(node);
        }
    }

    /// Whether the replica's `holder` is the directory that was waited for, as it was then.
    fn has_absent_copy(
        &self,
        partition: &Partition,
        holder: Option<&DirectoryId>,
        has_others: bool,
    ) -> bool {
        let is_back = |copy: &AbsentCopy| {
            self.versions.get(&copy.directory).is_some_and(|version| {
                !has_others || version.is_some_and(|version| copy.versions.contains(&version))
            })
        };
        let mut copies = partition.absent.iter().filter(|copy| copy.node == self.node).peekable();
        match holder {
            Some(&holder) => copies.any(|copy| copy.directory == holder && is_back(copy)),
            // If all are back and none has it, its log had yet to be created.
            None => copies.peek().is_some() && copies.all(is_back),
        }
    }
}

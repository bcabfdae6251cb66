//! How full each disk is, and which replicas it holds, as a plan goes on.

use std::collections::BTreeMap;

use super::{Cluster, Goal};
use crate::ids::NodeId;
use crate::metadata::DirectorySpace;

/// Disks whose fills differ by less count as equally full.
const SAME_FILL: f64 = 0.005;

/// A broker, and the index of one of its directories.
pub type Disk = (NodeId, usize);

pub struct Space {
    disks: BTreeMap<NodeId, Vec<DirectorySpace>>,
    /// For each partition, as far as is known.
    places: Vec<Vec<Disk>>,
    /// The share of a disk that may be in use.
    pub limit: f64,
    /// How full a disk may be once it has been relieved.
    pub target: f64,
    is_attended: bool,
}

impl Space {
    pub fn new(cluster: &Cluster, goal: &Goal) -> Self {
        Self {
            disks: cluster.brokers.iter().map(|(&id, it)| (id, it.directories.clone())).collect(),
            places: cluster.partitions.iter().map(|it| it.directories.clone()).collect(),
            limit: goal.tolerances.fill_max(),
            target: goal.tolerances.fill_target(),
            is_attended: goal.is_attended,
        }
    }

    /// The broker's directories that work, each with its index.
    pub fn disks_of(&self, broker: NodeId) -> impl Iterator<Item = (usize, &DirectorySpace)> {
        let all = self.disks.get(&broker).into_iter().flatten().enumerate();
        all.filter(|(_, disk)| disk.total_bytes > 0)
    }

    pub fn fill_with(&self, (broker, index): Disk, added: u64) -> Option<f64> {
        self.disks.get(&broker)?.get(index)?.fill_with(added)
    }

    pub fn disk_of(&self, partition: usize, broker: NodeId) -> Option<Disk> {
        self.places[partition].iter().copied().find(|disk| disk.0 == broker)
    }

    /// The disk that is least full once it has `bytes` more, and how full that is.
    pub fn emptiest(&self, broker: NodeId, bytes: u64) -> Option<(Disk, f64)> {
        let disks = self.disks_of(broker);
        let fills = disks.filter_map(|(index, it)| Some(((broker, index), it.fill_with(bytes)?)));
        fills.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether `bytes` more leave one of the broker's disks at most so full. A broker whose disks
    /// are not known has room.
    pub fn has_room(&self, broker: NodeId, bytes: u64, fill_max: f64) -> bool {
        self.disks.get(&broker).is_none_or(Vec::is_empty)
            || self.emptiest(broker, bytes).is_some_and(|(_, fill)| fill <= fill_max)
    }

    /// How full a disk may get from a replica that leaves `from` only to even something out.
    pub fn fill_max_for_evening(&self, partition: usize, from: NodeId) -> f64 {
        let own = self.disk_of(partition, from).or_else(|| Some(self.emptiest(from, 0)?.0));
        let as_full = own.and_then(|disk| self.fill_with(disk, 0)).unwrap_or(0.0) + SAME_FILL;
        self.target.max(if self.is_attended { as_full } else { as_full.min(self.limit) })
    }

    pub fn add(&mut self, partition: usize, bytes: u64, disk: Disk) {
        self.places[partition].push(disk);
        self.change_free(disk, |free| free.saturating_sub(bytes));
    }

    pub fn remove(&mut self, partition: usize, bytes: u64, broker: NodeId) {
        if let Some(disk) = self.disk_of(partition, broker) {
            self.places[partition].retain(|&other| other != disk);
            self.change_free(disk, |free| free.saturating_add(bytes));
        }
    }

    fn change_free(&mut self, (broker, index): Disk, change: impl Fn(u64) -> u64) {
        if let Some(disk) = self.disks.get_mut(&broker).and_then(|all| all.get_mut(index)) {
            disk.free_bytes = change(disk.free_bytes);
        }
    }
}

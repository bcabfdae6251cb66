//! The brokers' latest reports, and each partition's load averaged over many of them.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::ids::{BrokerEpoch, NodeId, PartitionId};
use crate::metadata::{Image, Load, LoadReport};

/// Rates are averaged over about this many samples.
const SAMPLES_AVERAGED: u32 = 30;

#[derive(Default)]
pub(super) struct Loads {
    reports: BTreeMap<NodeId, (BrokerEpoch, Instant, LoadReport)>,
    /// Kept for each partition and not for each replica, so that a move loses no history.
    partitions: BTreeMap<PartitionId, Measured>,
    samples: u32,
}

#[derive(Default)]
pub(super) struct Measured {
    pub latest: Load,
    pub directories: Vec<(NodeId, usize)>,
    write_rate: f64,
    read_rate: f64,
}

impl Measured {
    pub fn averaged(&self) -> Load {
        let (write_rate, read_rate) = (self.write_rate as u64, self.read_rate as u64);
        Load { bytes: self.latest.bytes, write_rate, read_rate }
    }
}

impl Loads {
    pub fn note(&mut self, (node, epoch): (NodeId, BrokerEpoch), report: LoadReport, now: Instant) {
        self.reports.insert(node, (epoch, now, report));
    }

    pub fn report_of(&self, node: NodeId) -> Option<&LoadReport> {
        self.reports.get(&node).map(|(.., report)| report)
    }

    pub fn of(&self, id: PartitionId) -> Option<&Measured> {
        self.partitions.get(&id)
    }

    pub fn samples(&self) -> u32 {
        self.samples
    }

    /// Takes a sample if every active broker has a report that is fresh. If not, it names one that
    /// has none.
    pub fn sample(
        &mut self,
        image: &Image,
        is_fresh: impl Fn(Instant) -> bool,
    ) -> Result<(), NodeId> {
        self.reports.retain(|&node, (epoch, at, _)| {
            image.is_active(node) && image.brokers[&node].epoch == *epoch && is_fresh(*at)
        });
        let is_missing =
            |node: &&NodeId| image.is_active(**node) && !self.reports.contains_key(node);
        if let Some(&missing) = image.brokers.keys().find(is_missing) {
            return Err(missing);
        }
        self.partitions.retain(|&id, measured| {
            measured.latest = Load::default();
            measured.directories.clear();
            image.partition(id).is_some()
        });
        for (&node, (.., report)) in &self.reports {
            let is_hosted = |id| image.partition(id).is_some_and(|it| it.replicas.contains(&node));
            for replica in report.replicas.iter().filter(|it| is_hosted(it.partition)) {
                let measured = self.partitions.entry(replica.partition).or_default();
                measured.latest.merge(replica.load);
                measured.directories.push((node, replica.directory.into()));
            }
        }
        self.samples = self.samples.saturating_add(1);
        let weight = 1.0 / f64::from(self.samples.min(SAMPLES_AVERAGED));
        for Measured { latest, write_rate, read_rate, .. } in self.partitions.values_mut() {
            *write_rate += (latest.write_rate as f64 - *write_rate) * weight;
            *read_rate += (latest.read_rate as f64 - *read_rate) * weight;
        }
        Ok(())
    }
}

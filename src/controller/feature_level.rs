//! Raising the cluster's feature level once every node reads a higher one.

use std::collections::{BTreeMap, BTreeSet};

use super::Draft;
use crate::ids::{BrokerEpoch, NodeId};
use crate::metadata::{Broker, BrokerStatus, FeatureLevel};

/// The highest level that each broker process has said it reads. This is not replicated: a
/// controller of an older release would drop it, and a broker tells every controller anyway.
#[derive(Default)]
pub struct BrokerLevels(BTreeMap<NodeId, (BrokerEpoch, FeatureLevel)>);

impl BrokerLevels {
    pub fn note(&mut self, draft: &Draft, node: NodeId, epoch: BrokerEpoch, level: FeatureLevel) {
        if draft.image().brokers.get(&node).is_some_and(|broker| broker.epoch == epoch) {
            self.0.insert(node, (epoch, level));
        }
    }

    /// A broker that is down may come back with any release.
    fn of(&self, broker: &Broker) -> FeatureLevel {
        let is_running = |epoch| epoch == broker.epoch && broker.status == BrokerStatus::Active;
        let said = self.0.get(&broker.id).filter(|(epoch, _)| is_running(*epoch));
        said.map_or(FeatureLevel::V1, |(_, level)| *level)
    }

    /// Raises the level to the highest that all brokers and `controllers` read, and returns the
    /// nodes that keep it below this release's latest.
    pub fn raise_feature_level(
        &self,
        draft: &mut Draft,
        controllers: impl IntoIterator<Item = (NodeId, FeatureLevel)>,
    ) -> BTreeSet<NodeId> {
        let present = draft.image().feature_level;
        if present == FeatureLevel::LATEST {
            return BTreeSet::new();
        }
        let brokers = draft.image().brokers.values().map(|broker| (broker.id, self.of(broker)));
        let mut behind: Vec<_> = brokers.chain(controllers).collect();
        behind.retain(|(_, level)| *level < FeatureLevel::LATEST);
        let common = behind.iter().map(|(_, level)| *level).min().unwrap_or(FeatureLevel::LATEST);
        if common > present {
            draft.edit().feature_level = common;
            draft.note(format!("the feature level is now {common}: every node reads it"));
        }
        behind.into_iter().map(|(node, _)| node).collect()
    }
}

//! The difference between two images: what the quorum's log holds and what brokers are sent.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::topic_changes::sides;
use super::{
    Broker, BrokerConfigs, ControllerAddress, FeatureLevel, GrantChange, History, Image, Partition,
    Topic,
};
use crate::config::Overrides;
use crate::ids::{ClusterId, NodeId, PartitionId, TopicId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// The only version that it applies to.
    pub base_version: u64,
    pub version: u64,
    pub cluster_id: ClusterId,
    pub feature_level: FeatureLevel,
    pub next_producer_id: i64,
    pub brokers: Vec<Arc<Broker>>,
    pub removed_brokers: Vec<NodeId>,
    /// All of them, if any changed.
    pub broker_configs: Option<Arc<BrokerConfigs>>,
    /// All settings of each group whose settings changed.
    pub group_configs: Vec<(Arc<str>, Arc<Overrides>)>,
    /// All of them, if any changed.
    pub controllers: Option<Vec<ControllerAddress>>,
    pub grants: Vec<GrantChange>,
    /// All of it, if it changed.
    pub history: Option<Arc<History>>,
    /// All of them, if any changed.
    pub stored_versions: Option<BTreeMap<NodeId, u64>>,
    pub removed_topics: Vec<TopicId>,
    /// Topics that are new, or whose settings or partition count changed.
    pub topics: Vec<Arc<Topic>>,
    pub partitions: Vec<(TopicId, Vec<(i32, Partition)>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeltaMismatch {
    #[error("a change to metadata version {base} does not apply to version {current}")]
    Version { base: u64, current: u64 },
    #[error("a metadata change names partition {} of topic {}, which is unknown", .0.index, .0.topic)]
    Partition(PartitionId),
}

impl Delta {
    pub fn between(old: &Image, new: &Image) -> Delta {
        let brokers = new.brokers.values().filter(|b| old.brokers.get(&b.id) != Some(b));
        let unregistered = old.brokers.keys().filter(|id| !new.brokers.contains_key(id));
        let mut delta = Delta {
            base_version: old.version,
            version: new.version,
            cluster_id: new.cluster_id,
            feature_level: new.feature_level,
            next_producer_id: new.next_producer_id,
            brokers: brokers.cloned().collect(),
            removed_brokers: unregistered.copied().collect(),
            broker_configs: (old.broker_configs != new.broker_configs)
                .then(|| new.broker_configs.clone()),
            group_configs: (old.group_configs.diff(&new.group_configs).map(sides))
                .map(|(id, _, own)| (id.clone(), own.cloned().unwrap_or_default()))
                .collect(),
            controllers: (old.controllers != new.controllers).then(|| new.controllers.clone()),
            history: (old.history != new.history).then(|| new.history.clone()),
            stored_versions: (old.stored_versions != new.stored_versions)
                .then(|| new.stored_versions.clone()),
            grants: old.grants.changes_to(&new.grants),
            ..Delta::default()
        };
        for change in new.topic_changes(old) {
            match (change.old, change.new) {
                (_, None) => delta.removed_topics.push(change.id),
                (Some(before), Some(topic))
                    if before.configs == topic.configs
                        && before.follows_brokers == topic.follows_brokers
                        && before.partitions.len() == topic.partitions.len() =>
                {
                    delta.add_changed_partitions(before, topic);
                }
                (_, Some(topic)) => delta.topics.push(topic.clone()),
            }
        }
        delta
    }

    /// The delta that builds `image` from nothing.
    pub fn snapshot(image: &Image) -> Delta {
        Delta::between(&Image::default(), image)
    }

    fn add_changed_partitions(&mut self, before: &Topic, after: &Topic) {
        let changed: Vec<_> = (0..)
            .zip(before.partitions.iter().zip(&after.partitions))
            .filter(|(_, (before, after))| before != after)
            .map(|(index, (_, after))| (index, after.clone()))
            .collect();
        if !changed.is_empty() {
            self.partitions.push((after.id, changed));
        }
    }
}

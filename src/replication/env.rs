//! What every part of replication is given with an event.

use std::sync::Arc;
use std::time::Instant;

use super::effects::Effects;
use crate::config::NodeConfig;
use crate::ids::{BrokerEpoch, NodeId};
use crate::log::Store;
use crate::metadata::{FeatureLevel, Image, Partition};

/// This shard's view of its node and of the cluster. Only `Replicas` changes it.
pub(super) struct NodeView {
    pub config: Arc<NodeConfig>,
    pub shard: usize,
    pub image: Arc<Image>,
    pub broker_epoch: BrokerEpoch,
    pub is_stopped: bool,
}

impl NodeView {
    pub fn id(&self) -> NodeId {
        self.config.node_id
    }

    /// Whether this shard is to have a replica of the partition.
    pub fn hosts(&self, partition: &Partition) -> bool {
        partition.lane.shard(self.config.shard_cores.len()) == self.shard
            && partition.replicas.contains(&self.id())
    }

    pub fn has_level_2(&self) -> bool {
        self.image.feature_level >= FeatureLevel::V2
    }
}

pub(super) struct Env<'a> {
    pub node: &'a NodeView,
    pub store: &'a mut Store,
    pub effects: &'a mut Effects,
    pub now: Instant,
}

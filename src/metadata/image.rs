//! An immutable picture of the cluster.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;
use kafka_protocol::ResponseError::UnsupportedVersion;

use super::topic_changes::sides;
use super::{
    AutomaticMove, ControllerAddress, Delta, DeltaMismatch, FeatureLevel, Grants, History,
    Position, Refusal, TopicChange,
};
use crate::config::{self, BalancerConfig, NodeConfig, Overrides, TopicDefaults};
use crate::ids::{
    BrokerEpoch, ClusterId, DirectoryId, Lane, LeaderEpoch, NodeId, PartitionEpoch, PartitionId,
    TopicId,
};

/// How long a leader gets to drain to its successor.
pub const DRAIN_TIME_MAX: Duration = Duration::from_secs(3);
/// What a topic gets if no replication factor is set and the cluster is large enough.
pub const DEFAULT_REPLICAS: usize = 3;

/// The cluster as of one metadata version. The next image shares with it all that a change leaves
/// alone, so copying one is cheap, and so is [`Image::topic_changes`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    /// Rises with every change, and is the same on every node.
    pub version: u64,
    pub cluster_id: ClusterId,
    pub feature_level: FeatureLevel,
    pub brokers: BTreeMap<NodeId, Arc<Broker>>,
    pub topics: OrdMap<TopicId, Arc<Topic>>,
    pub topic_ids: OrdMap<Arc<str>, TopicId>,
    /// The lowest producer id that no broker has been given.
    pub next_producer_id: i64,
    pub broker_configs: Arc<BrokerConfigs>,
    /// The settings of the groups that have any.
    pub group_configs: OrdMap<Arc<str>, Arc<Overrides>>,
    /// A copy of the quorum's voters. It is empty until all have said where they listen.
    pub controllers: Vec<ControllerAddress>,
    pub grants: Grants,
    pub history: Arc<History>,
    /// For each broker, a version that it has stored in its data directory as applied.
    pub stored_versions: BTreeMap<NodeId, u64>,
}

/// The settings that were changed while running: each broker's, and under `None` those of all.
pub type BrokerConfigs = BTreeMap<Option<NodeId>, Overrides>;

impl Image {
    /// The settings on `node` of topics that do not override them.
    pub fn topic_defaults(&self, node: &NodeConfig) -> TopicDefaults {
        let configs = &self.broker_configs;
        node.topic_defaults.with_changes(configs.get(&None), configs.get(&Some(node.node_id)))
    }

    /// The client ids whose requests `node` logs.
    pub fn logged_client_ids(&self, node: NodeId) -> Vec<String> {
        let of = |whose| config::logged_client_ids(self.broker_configs.get(&whose)?);
        [Some(node), None].into_iter().find_map(of).unwrap_or_default()
    }

    /// The balancer's settings as `node` sees them. It is off below feature level 2.
    pub fn balancer(&self, node: &NodeConfig) -> BalancerConfig {
        let mut config = BalancerConfig::of(&node.settings, self.broker_configs.get(&None));
        config.is_enabled &= self.feature_level >= FeatureLevel::V2;
        config
    }

    /// The replication factor for topics when none is set. It depends on the brokers that have
    /// registered so far only if topics can gain replicas later. Otherwise a cluster's first topics
    /// would keep one replica for good.
    pub fn usual_replication_factor(&self, node: &NodeConfig) -> usize {
        if self.replicas_follow_brokers(node) {
            return self.brokers.len().clamp(1, DEFAULT_REPLICAS);
        }
        let named = node.voters.iter().filter_map(|voter| voter.id);
        let mut voters = named.chain(self.controllers.iter().map(|it| it.node));
        let is_combined = node.is_broker
            && (node.is_controller || voters.any(|id| self.brokers.contains_key(&id)));
        if is_combined {
            self.voter_count(node).clamp(1, DEFAULT_REPLICAS)
        } else {
            DEFAULT_REPLICAS
        }
    }

    /// Whether topics with the default replication factor gain replicas as brokers join. They do
    /// with a single voter, which gives no hint of how many brokers there will be.
    pub fn replicas_follow_brokers(&self, node: &NodeConfig) -> bool {
        self.feature_level >= FeatureLevel::V2 && self.voter_count(node) <= 1
    }

    /// Whether replicas may move between the shards and the directories of their brokers.
    pub fn check_replicas_may_move(&self) -> Result<(), Refusal> {
        let message = "Replicas move within a broker from feature level 2 on. Upgrade every node.";
        match self.feature_level >= FeatureLevel::V2 {
            true => Ok(()),
            false => Err(Refusal { error: UnsupportedVersion, message: message.into() }),
        }
    }

    fn voter_count(&self, node: &NodeConfig) -> usize {
        if self.controllers.is_empty() { node.voters.len() } else { self.controllers.len() }
    }

    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.topics.get(&id.topic)?.partition(id.index)
    }

    /// 0 for a topic that does not exist.
    pub fn partition_count_of(&self, topic: TopicId) -> i32 {
        self.topics.get(&topic).map_or(0, |topic| topic.partitions.len() as i32)
    }

    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        self.topics.values().flat_map(|topic| topic.partitions_by_id())
    }

    pub fn status(&self, node: NodeId) -> Option<BrokerStatus> {
        self.brokers.get(&node).map(|broker| broker.status)
    }

    pub fn is_active(&self, node: NodeId) -> bool {
        self.status(node) == Some(BrokerStatus::Active)
    }

    pub fn rack_of(&self, node: NodeId) -> Option<&str> {
        self.brokers.get(&node)?.rack.as_deref()
    }

    pub fn position(&self) -> Option<Position> {
        self.history.terms.last().map(|term| Position { term: term.id, version: self.version })
    }

    /// Whether a node that has applied the image at `applied` may go on with this one.
    pub fn follows(&self, applied: Position) -> bool {
        self.history.includes(applied, self.version)
    }

    /// The topics that differ from `old`, in order of id. It skips all that the two images share,
    /// so it is fast if this image was made from `old`.
    pub fn topic_changes<'a>(&'a self, old: &'a Image) -> impl Iterator<Item = TopicChange<'a>> {
        old.topics.diff(&self.topics).map(sides).map(|(&id, old, new)| TopicChange { id, old, new })
    }

    /// The image after `delta`. It shares every topic that the delta leaves alone.
    pub fn apply(&self, delta: Delta) -> Result<Image, DeltaMismatch> {
        if delta.base_version != self.version {
            return Err(DeltaMismatch::Version { base: delta.base_version, current: self.version });
        }
        let mut image = self.clone();
        image.version = delta.version;
        image.cluster_id = delta.cluster_id;
        image.feature_level = delta.feature_level;
        image.next_producer_id = delta.next_producer_id;
        image.brokers.retain(|id, _| !delta.removed_brokers.contains(id));
        image.brokers.extend(delta.brokers.into_iter().map(|broker| (broker.id, broker)));
        if let Some(configs) = delta.broker_configs {
            image.broker_configs = configs;
        }
        delta.group_configs.into_iter().for_each(|(id, own)| image.set_group_configs(id, own));
        if let Some(history) = delta.history {
            image.history = history;
        }
        if let Some(versions) = delta.stored_versions {
            image.stored_versions = versions;
        }
        if let Some(controllers) = delta.controllers {
            image.controllers = controllers;
        }
        delta.grants.into_iter().for_each(|change| image.grants.apply(change));
        for id in delta.removed_topics {
            image.remove_topic(id);
        }
        for topic in delta.topics {
            image.insert_topic(topic);
        }
        for (topic, partitions) in delta.partitions {
            for (index, partition) in partitions {
                let id = PartitionId { topic, index };
                *image.partition_mut(id).ok_or(DeltaMismatch::Partition(id))? = partition;
            }
        }
        Ok(image)
    }

    pub fn set_group_configs(&mut self, group: Arc<str>, configs: Arc<Overrides>) {
        match configs.is_empty() {
            true => self.group_configs.remove(&group),
            false => self.group_configs.insert(group, configs),
        };
    }

    /// Adds a topic, or replaces the one with its id.
    pub fn insert_topic(&mut self, topic: Arc<Topic>) {
        self.topic_ids.insert(topic.name.clone(), topic.id);
        self.topics.insert(topic.id, topic);
    }

    pub fn remove_topic(&mut self, id: TopicId) -> Option<Arc<Topic>> {
        let topic = self.topics.remove(&id)?;
        self.topic_ids.remove(&topic.name);
        Some(topic)
    }

    /// Copies the partition's topic first if another image shares it.
    pub fn partition_mut(&mut self, id: PartitionId) -> Option<&mut Partition> {
        let topic = Arc::make_mut(self.topics.get_mut(&id.topic)?);
        topic.partitions.get_mut(usize::try_from(id.index).ok()?)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Broker {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
    /// A random number drawn when the process started. A copy of the cluster may reach the same
    /// epoch, but not the same incarnation. It is 0 below feature level 2.
    pub incarnation: u64,
    /// The id of its first data directory, which goes on standing for all of them.
    pub directory: DirectoryId,
    pub disks: BrokerDisks,
    /// The version that its directory had applied when it registered, if it said.
    pub applied_version: Option<u64>,
    pub status: BrokerStatus,
    pub rack: Option<String>,
    pub shard_count: u32,
    /// The advertised address of every listener that is not a controller's, the inter-broker
    /// listener first.
    pub endpoints: Vec<Endpoint>,
}

impl Broker {
    pub fn endpoint(&self, listener: &str) -> Option<&Endpoint> {
        self.endpoints.iter().find(|e| e.listener == listener)
    }

    /// The data directories that it has registered with, and not lost since.
    pub fn online_disks(&self) -> impl Iterator<Item = DirectoryId> {
        let BrokerDisks { registered, failed } = &self.disks;
        let unlisted = registered.is_empty().then_some(self.directory);
        registered.iter().copied().chain(unlisted).filter(|disk| !failed.contains(disk))
    }
}

/// A broker's data directories. Both lists are empty below feature level 2.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerDisks {
    /// Those that were online when it registered.
    pub registered: Vec<DirectoryId>,
    /// Those of its `log.dirs` that are offline, since then or before.
    pub failed: Vec<DirectoryId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BrokerStatus {
    /// Hidden from clients; may neither lead nor be in an ISR.
    #[default]
    Fenced,
    Active,
    /// Still reachable, but only leads until it has drained, and may not join an ISR.
    ShuttingDown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn has_address_of(&self, other: &Endpoint) -> bool {
        (&self.host, self.port) == (&other.host, other.port)
    }
}

/// A topic. It is `Eq` so that comparing two `Arc`s of it can stop at equal pointers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    /// The metadata version that created it: of two topics with one name, the later one lives.
    pub created_version: u64,
    /// Only the settings that were set on the topic itself.
    pub configs: BTreeMap<String, String>,
    pub partitions: Vec<Partition>,
    /// Nobody chose its replication factor, and it grows to [`DEFAULT_REPLICAS`] as brokers join.
    pub follows_brokers: bool,
}

impl Topic {
    pub fn partitions_by_id(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        let with_id = |(index, partition)| (PartitionId { topic: self.id, index }, partition);
        (0..).zip(&self.partitions).map(with_id)
    }

    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    pub lane: Lane,
    /// The lane that it gets with its next leader epoch. The leader drains meanwhile.
    pub next_lane: Option<Lane>,
    /// In order of preference. During a reassignment: its target, then those that will go.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// During a planned move, the ISR member that the leader is draining to.
    pub successor: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub epoch: PartitionEpoch,
    pub isr: Vec<NodeId>,
    /// Replicas outside the ISR that still hold every committed record (KIP-966).
    pub eligible: Vec<NodeId>,
    /// Directories that would be eligible, but whose brokers came back without them.
    pub absent: Vec<AbsentCopy>,
    /// Replicas whose data directory is offline, each with that directory. Their brokers fetch them
    /// anew only once it is replaced or given up.
    pub offline: Vec<(NodeId, DirectoryId)>,
    /// The leader epoch of the last unclean election. Committed records from before it may be cut.
    pub unclean_epoch: LeaderEpoch,
    /// The effective `min.insync.replicas`. The controller decides it, so that it and the leader
    /// always agree on when the high watermark froze.
    pub min_isr: u16,
    pub reassignment: Option<Box<Reassignment>>,
}

/// A data directory as it was when it last held every committed record of a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AbsentCopy {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// The directory has stored one of these metadata versions as applied. An older copy of it has
    /// a lower one, and a higher one once a broker has run on it.
    pub versions: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reassignment {
    /// The replicas before it began, however often its target has changed since.
    pub original: Vec<NodeId>,
    /// The same as `original` once it is cancelled.
    pub target: Vec<NodeId>,
    /// `None` unless the balancer began it. From feature level 2 on.
    pub automatic: Option<AutomaticMove>,
}

impl Partition {
    /// Whether its leader is to take no more writes in this epoch.
    pub fn is_draining(&self) -> bool {
        self.successor.is_some() || self.next_lane.is_some()
    }

    /// The replicas that hold every committed record.
    pub fn complete(&self) -> impl Iterator<Item = NodeId> {
        self.isr.iter().chain(&self.eligible).copied()
    }

    pub fn is_offline(&self, node: NodeId) -> bool {
        self.offline.iter().any(|&(offline, _)| offline == node)
    }

    /// What clients are told: the replicas on a failed disk, and on brokers that they cannot reach.
    pub fn offline_replicas(
        &self,
        is_reachable: impl Fn(&NodeId) -> bool,
    ) -> impl Iterator<Item = &NodeId> {
        self.replicas.iter().filter(move |&node| !is_reachable(node) || self.is_offline(*node))
    }

    /// Takes `node` out of the ISR and the eligible set. Returns whether it was in either.
    pub fn disqualify(&mut self, node: NodeId) -> bool {
        let was_complete = self.complete().any(|complete| complete == node);
        self.isr.retain(|&member| member != node);
        self.eligible.retain(|&member| member != node);
        was_complete
    }

    /// Replicas that a reassignment is adding do not count until it is over.
    pub fn replication_factor(&self) -> usize {
        self.reassignment.as_ref().map_or(self.replicas.len(), |moving| moving.original.len())
    }
}

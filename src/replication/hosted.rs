//! The replicas that a shard hosts, whatever their role. Creates and deletes their logs.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::env::NodeView;
use super::offline::OfflineReports;
use super::partition_map::PartitionMap;
use crate::config::TopicConfig;
use crate::ids::{DirectoryId, LeaderEpoch, PartitionId, TopicId};
use crate::log::{Identity, Log, LogKey, LogSettings, Store};
use crate::metadata::{Image, Recovery};

pub struct Replica {
    pub id: PartitionId,
    pub config: Rc<TopicConfig>,
    /// Is -1 until an image has given the replica a role.
    pub leader_epoch: LeaderEpoch,
    /// The last image had this process in the ISR, so the log has not been reopened since.
    pub(super) was_in_sync: bool,
    /// Some image has given it to this process.
    pub(super) was_assigned: bool,
    /// It leads, and its log is to be transferred as soon as this epoch is over.
    pub(super) leaves_with_epoch: bool,
}

impl Replica {
    fn new(id: PartitionId, config: Rc<TopicConfig>) -> Self {
        Self {
            id,
            config,
            leader_epoch: LeaderEpoch(-1),
            was_in_sync: false,
            was_assigned: false,
            leaves_with_epoch: false,
        }
    }

    /// Whether the metadata shows that this replica, which it no longer has, was deleted or moved.
    /// That is so if it once had the replica. After a restore of the metadata, it is unknown for
    /// any log that has been idle since.
    fn is_deletion_recorded(&self, log: &Log, node: &NodeView) -> bool {
        if self.was_assigned {
            return true;
        }
        let (image, created) = (&node.image, log.identity().created_version());
        let me = image.brokers.get(&node.id());
        let was_known = match image.topics.get(&self.id.topic) {
            Some(topic) => topic.partition(self.id.index).is_some(),
            // The controller has checked that its metadata follows from what this node had applied.
            None => created <= me.and_then(|me| me.applied_version).unwrap_or(image.version),
        };
        let is_in_use_since = |recovery: Recovery| {
            created >= recovery.version || log.epochs().last() >= Some(recovery.leader_epoch)
        };
        was_known && image.history.recovery.is_none_or(is_in_use_since)
    }
}

pub(super) struct HostedReplicas {
    replicas: PartitionMap<Replica>,
    /// Topics with a log that cannot be created until another shard drops one of the same name,
    /// or that is being transferred.
    deferred_topics: BTreeSet<TopicId>,
    pub offline: OfflineReports,
}

impl HostedReplicas {
    pub fn new(store: &Store) -> Self {
        let (mut replicas, defaults) = (PartitionMap::default(), Rc::new(TopicConfig::default()));
        for (key, log) in store.logs() {
            let id = log.identity().id();
            replicas.insert(key, id, Replica::new(id, defaults.clone()));
        }
        Self { replicas, deferred_topics: BTreeSet::new(), offline: OfflineReports::default() }
    }

    pub fn key_of(&self, id: PartitionId) -> Option<LogKey> {
        self.replicas.key_of(id)
    }

    pub fn get(&self, key: LogKey) -> Option<&Replica> {
        self.replicas.get(key)
    }

    pub fn replica_mut(&mut self, key: LogKey) -> &mut Replica {
        &mut self.replicas[key]
    }

    pub fn iter(&self) -> impl Iterator<Item = (LogKey, &Replica)> {
        self.replicas.iter()
    }

    /// The replicas of the topics that differ between two images.
    pub fn keys_changed(&self, old: &Image, new: &Image) -> Vec<LogKey> {
        let before = new.topic_changes(old).filter_map(|change| change.old);
        let partitions = before.flat_map(|topic| topic.partitions_by_id());
        partitions.filter_map(|(id, _)| self.key_of(id)).collect()
    }

    /// Creates a replica with an empty log. `None` defers its topic, because the name is taken.
    pub fn create(
        &mut self,
        store: &mut Store,
        identity: Identity,
        config: &Rc<TopicConfig>,
        node: &NodeView,
    ) -> Option<LogKey> {
        let id = identity.id();
        if !store.reserve_name(&identity, node.image.version) {
            self.deferred_topics.insert(id.topic);
            return None;
        }
        let key = store.create(identity, LogSettings::from(&**config));
        self.replicas.insert(key, id, Replica::new(id, config.clone()));
        Some(key)
    }

    /// Takes on a replica whose log has just been transferred here.
    pub fn add_arrived(&mut self, key: LogKey, id: PartitionId, was_in_sync: bool) {
        let replica =
            Replica { was_in_sync, was_assigned: true, ..Replica::new(id, Rc::default()) };
        self.replicas.insert(key, id, replica);
    }

    /// Drops a replica, and freezes its log for a transfer.
    pub fn remove_departing(&mut self, store: &mut Store, key: LogKey) -> Replica {
        store.freeze(key);
        self.replicas.remove(key).expect("the key names a replica")
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred_topics.is_empty()
    }

    pub fn take_deferred(&mut self) -> BTreeSet<TopicId> {
        std::mem::take(&mut self.deferred_topics)
    }

    /// Drops a replica that the image no longer gives this shard. Its records are deleted only if
    /// the metadata shows that this was meant.
    pub fn delete(&mut self, store: &mut Store, key: LogKey, node: &NodeView) {
        if self.replicas[key].is_deletion_recorded(&store[key], node) {
            self.replicas.remove(key);
            store.delete(key);
        } else {
            let partition = store[key].identity();
            tracing::warn!("{partition}: the metadata neither has it nor shows it deleted");
            self.set_aside(store, key);
        }
    }

    /// Drops the replicas whose logs have gone with a `disk`.
    pub fn take_offline(&mut self, store: &Store, disk: DirectoryId, keys: &[LogKey]) {
        keys.iter().for_each(|&key| drop(self.replicas.remove(key)));
        self.offline.add(disk, keys.iter().map(|&key| store[key].identity().id()));
    }

    /// Drops a replica, and keeps its files for the operator.
    pub fn set_aside(&mut self, store: &mut Store, key: LogKey) -> Replica {
        store.set_aside(key);
        self.replicas.remove(key).expect("the key names a replica")
    }
}

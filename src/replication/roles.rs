//! Follows the cluster's image: makes and deletes logs, and gives each replica its role.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError;

use super::follower::{LeaderLinkId, Link};
use super::leader::Leader;
use super::replicas::{Replica, Replicas, Role};
use super::standing::Leadership;
use crate::config::TopicConfig;
use crate::ids::{BrokerEpoch, LeaderEpoch, PartitionId};
use crate::log::{Identity, Log, LogKey, LogSettings, Store};
use crate::metadata::{FeatureLevel, Image, Partition, Recovery, Topic};

impl Replicas {
    pub fn apply_image(
        &mut self,
        store: &mut Store,
        image: Arc<Image>,
        epoch: BrokerEpoch,
        now: Instant,
    ) {
        if self.is_stopped {
            return;
        }
        let old = std::mem::replace(&mut self.image, image.clone());
        if std::mem::replace(&mut self.broker_epoch, epoch) != epoch {
            self.links.values_mut().for_each(Link::wake);
        }
        if image.feature_level >= FeatureLevel::V2 {
            store.allow_format_2();
        }

        // A broker that came back may have another number of shards, and may rejoin ISRs. The
        // first image differs in its brokers too, and is compared with the logs on disk.
        let affects_all =
            old.brokers != image.brokers || old.broker_configs != image.broker_configs;
        let (mut gone, topics): (Vec<_>, Vec<_>) = if affects_all {
            (self.table.iter().map(|(key, _)| key).collect(), image.topics.values().collect())
        } else {
            let before = image.topic_changes(&old).filter_map(|change| change.old);
            let partitions = before.flat_map(|topic| topic.partitions_by_id());
            let keys = partitions.filter_map(|(id, _)| self.keys.get(&id).copied());
            (keys.collect(), image.topic_changes(&old).filter_map(|change| change.new).collect())
        };
        gone.retain(|&key| image.partition(self.table[key].id).is_none_or(|p| !self.hosts(p)));
        for key in gone {
            let is_recorded = self.is_deletion_recorded(key, &store[key]);
            self.remove(key);
            if is_recorded {
                store.delete(key);
            } else {
                let partition = store[key].identity();
                tracing::warn!("{partition}: the metadata neither has it nor shows it deleted");
                store.set_aside(key);
            }
        }

        let defaults = image.topic_defaults(&self.config);
        for topic in topics {
            self.apply_topic(store, topic, Rc::new(defaults.resolve(&topic.configs)), now);
        }
        self.confirm_logs(store);
        self.sessions.close_stale(&image);
        self.share_out_throttles();
        self.admit_waiting(store, now);
        self.report_leaderless(store);
    }

    /// Creates the logs that had to wait for another shard to drop one of the same name.
    pub(super) fn create_deferred_logs(&mut self, store: &mut Store, now: Instant) {
        if self.deferred_topics.is_empty() || self.is_stopped {
            return;
        }
        let (image, ids) = (self.image.clone(), std::mem::take(&mut self.deferred_topics));
        let defaults = image.topic_defaults(&self.config);
        for topic in ids.iter().filter_map(|id| image.topics.get(id)) {
            self.apply_topic(store, topic, Rc::new(defaults.resolve(&topic.configs)), now);
        }
        self.confirm_logs(store);
        self.share_out_throttles();
        self.admit_waiting(store, now);
    }

    /// The controller has heard of any loss, and every log that may have had one exists.
    fn confirm_logs(&self, store: &mut Store) {
        if self.deferred_topics.is_empty() {
            store.clear_suspicion();
        }
    }

    /// Gives up every role for good, so that no log changes any more.
    pub fn stop(&mut self) {
        self.is_stopped = true;
        let keys: Vec<_> = self.table.iter().map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.resign(key, ResponseError::NotLeaderOrFollower));
    }

    /// A log that the metadata does not give this node was deleted, or moved, if the metadata
    /// once had it. After a restore, that is not known for any log that has been idle since.
    fn is_deletion_recorded(&self, key: LogKey, log: &Log) -> bool {
        let (replica, image) = (&self.table[key], &self.image);
        if replica.leader_epoch >= LeaderEpoch(0) {
            return true;
        }
        let created = log.identity().created_version();
        let me = image.brokers.get(&self.config.node_id);
        let was_known = match image.topics.get(&replica.id.topic) {
            Some(topic) => topic.partition(replica.id.index).is_some(),
            // The controller has checked that its metadata follows from what this node had applied.
            None => created <= me.and_then(|me| me.applied_version).unwrap_or(image.version),
        };
        let is_in_use_since = |recovery: Recovery| {
            created >= recovery.version || log.epochs().last() >= Some(recovery.leader_epoch)
        };
        was_known && image.history.recovery.is_none_or(is_in_use_since)
    }

    fn remove(&mut self, key: LogKey) {
        self.resign(key, ResponseError::NotLeaderOrFollower);
        self.keys.remove(&self.table[key].id);
        self.table.set(key, None);
    }

    /// Sets a replica's log aside, and gives it an empty one.
    pub(super) fn replace_log(&mut self, store: &mut Store, key: LogKey, now: Instant) {
        let Replica { id, ref config, .. } = self.table[key];
        let (topic, config) = (self.image.topics[&id.topic].clone(), config.clone());
        self.remove(key);
        store.set_aside(key);
        self.apply_topic(store, &topic, config, now);
    }

    fn hosts(&self, partition: &Partition) -> bool {
        partition.lane.shard(self.config.shard_cores.len()) == self.shard
            && partition.replicas.contains(&self.config.node_id)
    }

    fn apply_topic(
        &mut self,
        store: &mut Store,
        topic: &Topic,
        config: Rc<TopicConfig>,
        now: Instant,
    ) {
        let settings = LogSettings::from(&*config);
        for (index, partition) in (0..).zip(&topic.partitions) {
            if !self.hosts(partition) {
                continue;
            }
            let id = PartitionId { topic: topic.id, index };
            if !self.keys.contains_key(&id) {
                let identity =
                    Identity::new(id, &topic.name, topic.created_version, partition.lane);
                if !store.reserve_name(&identity) {
                    self.deferred_topics.insert(topic.id);
                    continue;
                }
                let key = store.create(identity, settings);
                self.table.set(key, Some(Replica::idle(id, config.clone())));
                self.keys.insert(id, key);
            }
            let key = self.keys[&id];
            store[key].configure(settings);
            if partition.replicas.len() == 1 {
                store.skip_lost_offsets(key);
            }
            self.table[key].config = config.clone();
            self.apply_partition(store, key, partition, now);
        }
    }

    fn apply_partition(
        &mut self,
        store: &mut Store,
        key: LogKey,
        partition: &Partition,
        now: Instant,
    ) {
        let me = self.config.node_id;
        let link = partition.leader.filter(|&leader| leader != me).and_then(|leader| {
            let shard_count = self.image.brokers.get(&leader)?.shard_count as usize;
            Some(LeaderLinkId { leader, shard: partition.lane.shard(shard_count) })
        });
        let replica = &self.table[key];
        let has_moved =
            matches!(&replica.role, Role::Follower(follower) if Some(follower.link) != link);
        if replica.leader_epoch != partition.leader_epoch || has_moved {
            self.resign(key, ResponseError::NotLeaderOrFollower);
            self.table[key].leader_epoch = partition.leader_epoch;
            // An unclean election may give its offsets to other records.
            store[key].set_tombstone_bound(0);
            if partition.leader == Some(me) {
                let standing = Leadership::new(self.is_unproven(key, partition), now);
                if !standing.serves_clients() {
                    self.unsettled.insert(key);
                }
                let leader = Leader::new(me, partition, store[key].end(), standing, now);
                self.table[key].role = Role::Leader(Box::new(leader));
                self.uncommitted.push(key);
            } else if let Some(link) = link {
                self.follow(key, link);
            }
        }
        self.table[key].was_in_sync = partition.isr.contains(&me);
        if let Some(leader) = self.table.leader_mut(key) {
            leader.adopt(me, partition, now);
            self.review(store, key, now);
        }
    }

    /// Whether a new leader comes from outside the ISR, and has followers that may know better.
    fn is_unproven(&self, key: LogKey, partition: &Partition) -> bool {
        // The first epoch has no records before it, and an unclean election has compared the logs.
        self.image.feature_level >= FeatureLevel::V2
            && !self.table[key].was_in_sync
            && partition.isr.len() == 1
            && partition.replicas.len() > 1
            && partition.leader_epoch > partition.unclean_epoch
    }

    /// Nothing survives a leader epoch: a producer that waits could otherwise be acknowledged for
    /// other records that came to have its offsets.
    fn resign(&mut self, key: LogKey, error: ResponseError) {
        match std::mem::replace(&mut self.table[key].role, Role::Idle) {
            Role::Leader(leader) => leader.resign(error, &mut self.effects),
            Role::Follower(follower) => self.unfollow(key, follower),
            Role::Idle => {}
        }
    }
}

//! Follows the cluster's image: makes and deletes logs, and gives each replica its role.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError;

use super::follower::{Link, LinkId};
use super::leader::Leader;
use super::replicas::{Replica, Replicas, Role};
use crate::config::TopicConfig;
use crate::ids::{BrokerEpoch, LeaderEpoch, PartitionId};
use crate::log::{Identity, LogKey, LogSettings, Store};
use crate::metadata::{Image, Partition, Topic};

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

        let is_gone =
            |replica: &Replica| image.partition(replica.id).is_none_or(|p| !self.hosts(p));
        let gone: Vec<_> =
            self.table.iter().filter(|(_, replica)| is_gone(replica)).map(|(key, _)| key).collect();
        for key in gone {
            self.resign(key, ResponseError::NotLeaderOrFollower);
            self.keys.remove(&self.table[key].id);
            self.table.set(key, None);
            store.delete(key);
        }

        // A broker that came back may have another number of shards, and may rejoin ISRs.
        let brokers_changed = old.brokers != image.brokers;
        let defaults_changed = old.broker_configs != image.broker_configs;
        let defaults = image.topic_defaults(&self.config);
        for topic in image.topics.values() {
            if brokers_changed
                || defaults_changed
                || old.topics.get(&topic.id).is_none_or(|known| !Arc::ptr_eq(known, topic))
            {
                self.apply_topic(store, topic, Rc::new(defaults.resolve(&topic.configs)), now);
            }
        }
        store.clear_suspicion();
        self.sessions.close_stale(&image);
        self.share_out_throttles();
        self.admit_waiting(store, now);
        self.report_leaderless(store);
    }

    /// Gives up every role for good, so that no log changes any more.
    pub fn stop(&mut self) {
        self.is_stopped = true;
        let keys: Vec<_> = self.table.iter().map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.resign(key, ResponseError::NotLeaderOrFollower));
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
            let key = *self.keys.entry(id).or_insert_with(|| {
                let identity =
                    Identity::new(id, &topic.name, topic.created_version, partition.lane);
                let key = store.create(identity, settings);
                let (config, leader_epoch) = (config.clone(), LeaderEpoch(-1));
                self.table.set(key, Some(Replica { id, config, leader_epoch, role: Role::Idle }));
                key
            });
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
            Some(LinkId { leader, shard: partition.lane.shard(shard_count) })
        });
        let replica = &self.table[key];
        let has_moved =
            matches!(&replica.role, Role::Follower(follower) if Some(follower.link) != link);
        if replica.leader_epoch != partition.leader_epoch || has_moved {
            self.resign(key, ResponseError::NotLeaderOrFollower);
            self.table[key].leader_epoch = partition.leader_epoch;
            if partition.leader == Some(me) {
                let leader = Leader::new(me, partition, store[key].end(), now);
                self.table[key].role = Role::Leader(Box::new(leader));
                self.uncommitted.push(key);
            } else if let Some(link) = link {
                self.follow(key, link);
            }
        }
        if let Some(leader) = self.table.leader_mut(key) {
            leader.adopt(me, partition, now);
            self.review(store, key, now);
        }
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

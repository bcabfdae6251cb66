//! Applies the cluster's image: gives each hosted replica its log and its role.
//!
//! A replica that is neither a leader nor a follower is idle: its partition has no leader, no image
//! has come yet, or the node is stopping.

use std::rc::Rc;

use super::departure::{Arrival, Departure};
use super::effects::LeaderLinkId;
use super::env::Env;
use super::follower::Followers;
use super::hosted::{HostedReplicas, Replica};
use super::leader::{Leader, Leaders};
use crate::config::TopicConfig;
use crate::log::{Identity, LogKey, LogSettings};
use crate::metadata::{Image, Partition, Topic};

pub(super) struct RoleChange<'a> {
    pub hosted: &'a mut HostedReplicas,
    pub leaders: &'a mut Leaders,
    pub followers: &'a mut Followers,
    pub env: Env<'a>,
}

impl RoleChange<'_> {
    /// Follows the change from `old` to the node's present image.
    pub fn apply_image(&mut self, old: &Image) {
        let node = self.env.node;
        let image = &*node.image;
        self.hosted.offline.on_image(self.env.store, node);
        // A broker that came back may have another number of shards, and may rejoin ISRs. The
        // first image differs in its brokers too, so it is compared with all the logs on disk.
        let affects_all =
            old.brokers != image.brokers || old.broker_configs != image.broker_configs;
        let (keys, topics): (_, Vec<_>) = if affects_all {
            (self.hosted.iter().map(|(key, _)| key).collect(), image.topics.values().collect())
        } else {
            let changed = image.topic_changes(old).filter_map(|change| change.new);
            (self.hosted.keys_changed(old, image), changed.collect())
        };
        keys.into_iter().for_each(|key| self.remove_if_misplaced(key));
        self.apply_topics(topics.into_iter().map(|topic| &**topic));
        self.leaders.close_stale_sessions(image);
        self.leaders.on_roles_changed(&mut self.env);
    }

    /// Tries again to create the logs whose names were still taken on another shard.
    pub fn create_deferred_logs(&mut self) {
        if self.hosted.has_deferred() && !self.env.node.is_stopped {
            let (image, ids) = (&self.env.node.image, self.hosted.take_deferred());
            self.apply_topics(ids.iter().filter_map(|id| Some(&**image.topics.get(id)?)));
            self.leaders.on_roles_changed(&mut self.env);
        }
    }

    /// Drops the replicas on disks that have gone offline. Returns whether there were any.
    pub fn drop_offline_replicas(&mut self) -> bool {
        let mut has_dropped = false;
        while let Some((disk, keys)) = self.env.store.drop_offline_logs() {
            keys.iter().for_each(|&key| self.forget(key));
            self.hosted.take_offline(self.env.store, disk, &keys);
            has_dropped = true;
        }
        if has_dropped {
            self.leaders.on_roles_changed(&mut self.env);
        }
        self.hosted.offline.refresh(&mut self.env);
        has_dropped
    }

    /// Sets a replica's log aside, and gives the replica an empty one.
    pub fn replace_log(&mut self, key: LogKey) {
        self.forget(key);
        let (node, replica) = (self.env.node, self.hosted.set_aside(self.env.store, key));
        self.apply_topic(&node.image.topics[&replica.id.topic], replica.config);
    }

    /// Takes a replica out of its role, for the shard to transfer its log.
    pub fn depart(&mut self, key: LogKey) {
        let held = self.leaders.get_mut(key).map(Leader::take_held_replies).unwrap_or_default();
        self.forget(key);
        let Replica { id, was_in_sync, .. } = self.hosted.remove_departing(self.env.store, key);
        self.env.effects.departures.push(Departure { key, id, was_in_sync, held });
        self.env.effects.has_departures.raise();
    }

    /// Gives a transferred log its role. The image may have changed while it was on its way.
    pub fn arrive(&mut self, key: LogKey, Arrival { was_in_sync, refusals }: Arrival) {
        let (node, id) = (self.env.node, self.env.store[key].identity().id());
        refusals.into_iter().for_each(|(batch, at)| self.leaders.note_refusal(batch, at));
        self.hosted.add_arrived(key, id, was_in_sync);
        self.remove_if_misplaced(key);
        if self.hosted.get(key).is_some() {
            let topic = &node.image.topics[&id.topic];
            let config = Rc::new(node.image.topic_defaults(&node.config).resolve(&topic.configs));
            let settings = LogSettings::from(&*config);
            self.apply_partition(key, &topic.partitions[id.index as usize], (&config, settings));
            self.leaders.on_roles_changed(&mut self.env);
        }
    }

    /// Deletes a replica that the node is not to have, and sends off one that belongs elsewhere on
    /// the node.
    fn remove_if_misplaced(&mut self, key: LogKey) {
        let (node, replica) = (self.env.node, self.hosted.replica_mut(key));
        let partition = node.image.partition(replica.id);
        let Some(partition) = partition.filter(|it| it.replicas.contains(&node.id())) else {
            self.forget(key);
            return self.hosted.delete(self.env.store, key, node);
        };
        let is_new_epoch = replica.leader_epoch != partition.leader_epoch;
        if !node.hosts(partition) || (replica.leaves_with_epoch && is_new_epoch) {
            // Only the shard that recovered the log knows that it may have lost its end.
            self.skip_lost_offsets(key, partition);
            self.depart(key);
        }
    }

    fn apply_topics<'t>(&mut self, topics: impl Iterator<Item = &'t Topic>) {
        let node = self.env.node;
        let defaults = node.image.topic_defaults(&node.config);
        for topic in topics {
            self.apply_topic(topic, Rc::new(defaults.resolve(&topic.configs)));
        }
        // The controller has heard of any loss of records, and every log that may have had one
        // now exists, so the store need not report the loss again.
        if !self.hosted.has_deferred() {
            self.env.store.clear_suspicion();
        }
    }

    fn apply_topic(&mut self, topic: &Topic, config: Rc<TopicConfig>) {
        let (node, settings) = (self.env.node, LogSettings::from(&*config));
        for (id, partition) in topic.partitions_by_id().filter(|(_, it)| node.hosts(it)) {
            let key = self.hosted.key_of(id).or_else(|| {
                if partition.is_offline(node.id()) {
                    return None;
                }
                let identity =
                    Identity::new(id, &topic.name, topic.created_version, partition.lane);
                self.hosted.create(self.env.store, identity, &config, node)
            });
            let Some(key) = key else { continue };
            self.apply_partition(key, partition, (&config, settings));
        }
    }

    fn apply_partition(
        &mut self,
        key: LogKey,
        partition: &Partition,
        (config, settings): (&Rc<TopicConfig>, LogSettings),
    ) {
        self.env.store[key].configure(settings);
        self.skip_lost_offsets(key, partition);
        self.hosted.replica_mut(key).config = config.clone();
        let (node, me) = (self.env.node, self.env.node.id());
        let link = partition.leader.filter(|&leader| leader != me).and_then(|leader| {
            let shard_count = node.image.brokers.get(&leader)?.shard_count as usize;
            Some(LeaderLinkId { leader, shard: partition.lane.shard(shard_count) })
        });
        let has_moved = self.followers.link_of(key).is_some_and(|old| Some(old) != link);
        if self.hosted.replica_mut(key).leader_epoch != partition.leader_epoch || has_moved {
            self.resign(key);
            let replica = self.hosted.replica_mut(key);
            replica.leader_epoch = partition.leader_epoch;
            // An unclean election may give the log's offsets to other records.
            self.env.store[key].set_tombstone_bound(0);
            if partition.leader == Some(me) {
                self.env.store[key].forget_tombstones_past_end();
                self.leaders.insert(Leader::new(key, replica, partition, &self.env));
            } else if let Some(link) = link {
                self.followers.insert(key, replica, link, self.env.effects);
            }
        }
        let replica = self.hosted.replica_mut(key);
        (replica.was_in_sync, replica.was_assigned) = (partition.isr.contains(&me), true);
        self.leaders.adopt(key, &replica.config, partition, &mut self.env);
    }

    fn skip_lost_offsets(&mut self, key: LogKey, partition: &Partition) {
        if partition.replicas.len() == 1 {
            self.env.store.skip_lost_offsets(key);
        }
    }

    /// No state of a role outlives its leader epoch. A waiting producer could otherwise be
    /// acknowledged for other records that came to have its offsets.
    fn resign(&mut self, key: LogKey) {
        self.leaders.remove(key, self.env.effects);
        self.followers.remove(key, self.env.effects);
    }

    /// The replica's log is about to go.
    fn forget(&mut self, key: LogKey) {
        self.resign(key);
        self.followers.on_log_dropped(key);
    }
}

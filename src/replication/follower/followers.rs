//! All the partitions that a shard follows, and what they do with their leaders' replies.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll};
use std::time::Instant;

use super::link::{Follower, LeaderLink, Retry};
use super::readers::Readers;
use super::records::{Fetched, start_again};
use super::truncation::{Election, Verdict, judge};
use crate::ids::{NodeId, Offset};
use crate::log::{Cut, Log, LogKey, Store};
use crate::metadata::Endpoint;
use crate::replication::effects::{Effects, LeaderLinkId, Truncation};
use crate::replication::env::{Env, NodeView};
use crate::replication::hosted::Replica;
use crate::replication::message::{
    Divergence, Fetch, FromFollower, Hello, Part, Payload, SubscriptionId,
};
use crate::replication::partition_map::PartitionMap;
use crate::replication::stats::LiveBytes;
use crate::replication::watchers::Watchers;

const LINK_LASTS: &str = "a link lasts until its driver retires it";

#[derive(Default)]
pub(in crate::replication) struct Followers {
    followers: PartitionMap<Follower>,
    links: BTreeMap<LeaderLinkId, LeaderLink>,
    next_subscription: SubscriptionId,
    /// The logs for which some leader has told this process which tombstones are gone.
    told_of_tombstones: BTreeSet<LogKey>,
    live_bytes: LiveBytes,
}

impl Followers {
    pub fn insert(
        &mut self,
        key: LogKey,
        replica: &Replica,
        id: LeaderLinkId,
        effects: &mut Effects,
    ) {
        self.followers.insert(key, replica.id, Follower::new(key, replica, id));
        let link = self.links.entry(id).or_insert_with(|| {
            effects.new_links.push(id);
            effects.work.raise();
            LeaderLink::default()
        });
        link.add(key);
    }

    pub fn remove(&mut self, key: LogKey, effects: &mut Effects) {
        if let Some(mut follower) = self.followers.remove(key) {
            follower.wake_readers(effects);
            self.links.get_mut(&follower.link).expect(LINK_LASTS).remove(&follower);
        }
    }

    pub fn on_log_dropped(&mut self, key: LogKey) {
        self.told_of_tombstones.remove(&key);
    }

    pub fn link_of(&self, key: LogKey) -> Option<LeaderLinkId> {
        self.followers.get(key).map(|follower| follower.link)
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_bytes.total()
    }

    fn with_link(&mut self, key: LogKey) -> Option<(&mut Follower, &mut LeaderLink)> {
        let follower = self.followers.get_mut(key)?;
        let link = self.links.get_mut(&follower.link).expect(LINK_LASTS);
        Some((follower, link))
    }

    pub fn on_damaged(&mut self, key: LogKey) {
        if let Some((follower, link)) = self.with_link(key) {
            link.on_damaged(follower);
        }
    }

    pub fn report_stored(&mut self, key: LogKey) {
        if let Some((follower, link)) = self.with_link(key) {
            link.report_stored(follower);
        }
    }

    pub fn review(&mut self, key: LogKey, env: &mut Env) {
        let Some((follower, link)) = self.with_link(key) else { return };
        follower.readers.take_if(|readers| readers.have_left(env.now));
        if follower.readers.is_some() && !follower.may_serve(env.store, env.node, env.now) {
            follower.wake_readers(env.effects);
        }
        link.review(follower, env.store);
    }

    /// Notes that a consumer has come, and returns whether it may read. `None` for another role.
    pub fn admit_reader(
        &mut self,
        key: LogKey,
        store: &Store,
        node: &NodeView,
        now: Instant,
    ) -> Option<bool> {
        let (follower, link) = self.with_link(key)?;
        match &mut follower.readers {
            Some(readers) => readers.read_at = now,
            None => {
                follower.readers = Some(Box::new(Readers::new(now)));
                link.report_status(follower, store);
            }
        }
        Some(follower.may_serve(store, node, now))
    }

    pub fn watchers_mut(&mut self, key: LogKey) -> Option<&mut Watchers> {
        Some(&mut self.followers.get_mut(key)?.readers.as_mut()?.watchers)
    }

    pub fn wake_links(&mut self) {
        self.links.values_mut().for_each(LeaderLink::wake);
    }

    pub fn restart_link(
        &mut self,
        id: LeaderLinkId,
        node: &NodeView,
    ) -> Option<(Option<Endpoint>, Hello)> {
        let link = self.links.get_mut(&id)?;
        if link.partitions().is_empty() {
            self.links.remove(&id);
            return None;
        }
        link.restart(&mut self.followers);
        let brokers = &node.image.brokers;
        let endpoint =
            brokers.get(&id.leader).and_then(|it| it.endpoint(&node.config.inter_broker_listener));
        let hello = Hello {
            cluster: node.image.cluster_id,
            follower: node.id(),
            broker_epoch: node.broker_epoch,
            incarnation: brokers.get(&node.id()).map_or(0, |me| me.incarnation),
            leader: id.leader,
            shard: id.shard,
        };
        Some((endpoint.cloned(), hello))
    }

    pub fn is_awaited(&self, id: LeaderLinkId, node: &NodeView) -> bool {
        let partition = |&key: &LogKey| node.image.partition(self.followers[key].id);
        let mut partitions = self.links[&id].partitions().iter().filter_map(partition);
        partitions.any(|partition| partition.isr.contains(&node.id()))
    }

    pub fn poll_link(
        &mut self,
        cx: &Context<'_>,
        store: &Store,
        (id, hello): (LeaderLinkId, &Hello),
        may_fetch: bool,
        node: &NodeView,
    ) -> Poll<Option<FromFollower>> {
        let link = self.links.get_mut(&id).expect(LINK_LASTS);
        if link.partitions().is_empty() || hello.broker_epoch != node.broker_epoch {
            return Poll::Ready(None);
        }
        let fetch = may_fetch.then(|| Fetch {
            max_wait: node.config.replica_fetch_wait_max,
            max_bytes: node.config.replica_fetch_response_max_bytes,
            partition_max_bytes: node.config.replica_fetch_max_bytes,
        });
        let followers = (&mut self.followers, &mut self.next_subscription);
        let message = link.next_message(id, followers, store, fetch, cx.waker());
        message.map_or(Poll::Pending, |message| Poll::Ready(Some(message)))
    }

    pub fn on_reply_end(&mut self, id: LeaderLinkId) {
        self.links.get_mut(&id).expect(LINK_LASTS).on_reply_end();
    }

    /// Returns a log that the caller must set aside and replace with an empty one.
    pub fn on_part(
        &mut self,
        id: LeaderLinkId,
        part: &Part<usize>,
        records: &[u8],
        env: &mut Env,
    ) -> Option<LogKey> {
        let link = self.links.get_mut(&id).expect(LINK_LASTS);
        let key = link.key_of(part.subscription)?;
        let follower = &mut self.followers[key];
        follower.set_checked(!matches!(part.payload, Payload::Diverged(_)));
        match part.payload {
            Payload::Records { from, log_start, high_watermark, .. } => {
                let fetched = Fetched { from, log_start, high_watermark, records };
                let visible = |log: &Log| log.start()..log.high_watermark();
                let before = visible(&env.store[key]);
                if !fetched.store(follower, env.store, &mut self.live_bytes) {
                    link.resubscribe(follower, Retry::Later);
                }
                if let Some(readers) = &mut follower.readers {
                    readers.fed_at = env.now;
                    if visible(&env.store[key]) != before {
                        readers.watchers.wake(env.effects);
                    }
                }
            }
            Payload::Tombstones { bound, removed_below } => {
                // Only a log that has gone back in time, or a first copy, can end below a removed
                // tombstone. A copy that this process began holds nothing that the tombstone hid,
                // unless the tombstone went after the copy had begun.
                let (is_first, log) = (self.told_of_tombstones.insert(key), &env.store[key]);
                let is_news = is_first || removed_below > log.tombstones_removed_below();
                if is_news && log.end() < removed_below && log.size_bytes() > 0 {
                    let partition = log.identity();
                    tracing::warn!("{partition}: its leader has dropped tombstones that it lacks");
                    start_again(env.store, key, 0);
                    link.resubscribe(follower, Retry::Now);
                }
                env.store[key].set_tombstone_bound(bound);
                env.store.note_tombstones_removed(key, removed_below);
            }
            Payload::Diverged(at) => {
                match on_divergence(follower, link, part.subscription, at, env) {
                    Some(retry) => link.resubscribe(follower, retry),
                    None => return Some(key),
                }
            }
        }
        None
    }

    pub fn finish_truncation(
        &mut self,
        store: &mut Store,
        Truncation { key, offset, subscription }: Truncation,
        cut: Option<Cut>,
    ) {
        let Some((follower, link)) = self.with_link(key) else { return };
        if !follower.end_truncation(subscription) {
            return;
        }
        let Some(cut) = cut else { return link.subscribe_later(key) };
        let (last, leader) = (store[key].end() - 1, follower.link.leader);
        warn_of_committed_cut(&store[key], offset, leader);
        store.truncate(key, cut);
        let (partition, end) = (store[key].identity(), store[key].end());
        tracing::info!("{partition}: cut offsets {end} to {last}, which leader {leader} lacks");
        link.subscribe_now(key);
    }
}

/// Returns when to subscribe again, or `None` if the log must be set aside.
fn on_divergence(
    follower: &Follower,
    link: &mut LeaderLink,
    subscription: SubscriptionId,
    divergence: Divergence,
    env: &mut Env,
) -> Option<Retry> {
    let Follower { key, id: partition, leader_epoch, .. } = *follower;
    let (log, leader) = (&env.store[key], follower.link.leader);
    let unclean_epoch = env.node.image.partition(partition).expect("it has a role").unclean_epoch;
    match judge(log, &Election { partition, leader_epoch, unclean_epoch }, divergence) {
        Verdict::Cut(offset) => {
            env.effects.truncations.push(Truncation { key, offset, subscription });
            env.effects.work.raise();
            Some(Retry::AfterTruncation)
        }
        Verdict::StartAgain(at) => {
            warn_of_committed_cut(log, at, leader);
            start_again(env.store, key, at);
            Some(Retry::Now)
        }
        Verdict::Object(objection) => {
            link.object(objection);
            Some(Retry::Later)
        }
        Verdict::Wait => Some(Retry::Later),
        Verdict::SetAside(from) => {
            tracing::error!(
                "{}: its acknowledged records at offsets {from} to {} are no longer served, \
                 since leader {leader} had lost them and has committed others there. This replica \
                 is set aside with them, and fetched anew",
                log.identity(),
                log.high_watermark() - 1,
            );
            None
        }
    }
}

fn warn_of_committed_cut(log: &Log, from: Offset, leader: NodeId) {
    if from < log.high_watermark() {
        tracing::warn!(
            "{}: cutting acknowledged records at offsets {from} to {}, which leader {leader} lacks",
            log.identity(),
            log.high_watermark() - 1
        );
    }
}

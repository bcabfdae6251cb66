//! A link to one leader shard: the subscriptions of its partitions, and what is to be sent next.
//!
//! ```text
//! Unsubscribed -> Subscribed     the next message to the leader subscribes
//! Subscribed -> Unsubscribed     a fault, a new connection, or a repair that needs other offsets
//! Subscribed -> Truncating       the logs diverge, and the shard looks for the place to cut
//! Truncating -> Unsubscribed     the log is cut, or the search has failed
//! ```

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::readers::Readers;
use crate::ids::{LeaderEpoch, PartitionId};
use crate::log::{LogKey, Signal, Store};
use crate::replication::effects::{Effects, LeaderLinkId};
use crate::replication::env::NodeView;
use crate::replication::hosted::Replica;
use crate::replication::message::{
    Fetch, FromFollower, Objection, Status, Subscribe, SubscriptionId,
};
use crate::replication::partition_map::PartitionMap;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unsubscribed,
    Subscribed(SubscriptionId),
    Truncating(SubscriptionId),
}

/// One partition that this shard follows, for one leader epoch.
pub(super) struct Follower {
    pub key: LogKey,
    pub id: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub link: LeaderLinkId,
    pub readers: Option<Box<Readers>>,
    state: State,
    /// It is in its link's `to_report`.
    has_report: bool,
    /// The last status that was sent under its subscription.
    status: Status,
    /// This leader has found no divergence in the log.
    is_checked: bool,
    /// Its present or next subscription is for records that repair damage, not for the log's end.
    is_patching: bool,
}

impl Follower {
    pub fn new(key: LogKey, replica: &Replica, link: LeaderLinkId) -> Self {
        Self {
            key,
            id: replica.id,
            leader_epoch: replica.leader_epoch,
            link,
            readers: None,
            state: State::Unsubscribed,
            has_report: false,
            status: Status::default(),
            is_checked: false,
            is_patching: false,
        }
    }

    pub fn is_patching(&self) -> bool {
        self.is_patching
    }

    /// Whether its log is sound and current. Otherwise a consumer could wait here for ever.
    pub fn may_serve(&self, store: &Store, node: &NodeView, now: Instant) -> bool {
        let is_following = matches!(self.state, State::Subscribed(_)) && self.is_checked;
        is_following
            && !(self.is_patching || store.is_damaged(self.key))
            && self.readers.as_ref().is_none_or(|readers| readers.are_fed(now))
            && node.image.partition(self.id).is_some_and(|it| it.isr.contains(&node.id()))
    }

    pub fn wake_readers(&mut self, effects: &mut Effects) {
        if let Some(readers) = &mut self.readers {
            readers.watchers.wake(effects);
        }
    }

    fn present_status(&self, store: &Store) -> Status {
        let (log, has_readers) = (&store[self.key], self.readers.is_some());
        let compacted_end = if log.settings().cleanup.compacts { log.compacted_end() } else { 0 };
        Status { compacted_end, is_full: !store.has_room_in(self.key), has_readers }
    }

    pub fn set_checked(&mut self, is_checked: bool) {
        self.is_checked = is_checked;
    }

    /// Ends the truncation that `subscription` began. False if the follower has moved on since.
    pub fn end_truncation(&mut self, subscription: SubscriptionId) -> bool {
        let is_current = self.state == State::Truncating(subscription);
        if is_current {
            self.state = State::Unsubscribed;
        }
        is_current
    }
}

/// When a follower whose subscription has ended makes its next one.
pub(super) enum Retry {
    Now,
    /// At the next review, or once its repair has moved on.
    Later,
    AfterTruncation,
}

#[derive(Default)]
pub(super) struct LeaderLink {
    partitions: BTreeSet<LogKey>,
    subscriptions: FxHashMap<SubscriptionId, LogKey>,
    to_subscribe: BTreeSet<LogKey>,
    to_subscribe_later: BTreeSet<LogKey>,
    to_unsubscribe: Vec<SubscriptionId>,
    /// Partitions whose stored offsets are to be sent. Some may have left the link since.
    to_report: Vec<LogKey>,
    /// Partitions whose status is to be sent, if it has changed.
    to_send_status: BTreeSet<LogKey>,
    objections: Vec<Objection>,
    is_fetching: bool,
    work: Signal,
}

impl LeaderLink {
    pub fn partitions(&self) -> &BTreeSet<LogKey> {
        &self.partitions
    }

    pub fn key_of(&self, subscription: SubscriptionId) -> Option<LogKey> {
        self.subscriptions.get(&subscription).copied()
    }

    pub fn wake(&mut self) {
        self.work.raise();
    }

    pub fn add(&mut self, key: LogKey) {
        self.partitions.insert(key);
        self.subscribe_now(key);
    }

    pub fn remove(&mut self, follower: &Follower) {
        self.partitions.remove(&follower.key);
        self.to_subscribe.remove(&follower.key);
        self.to_subscribe_later.remove(&follower.key);
        self.to_send_status.remove(&follower.key);
        if let State::Subscribed(subscription) = follower.state {
            self.unsubscribe(subscription);
        }
        self.work.raise();
    }

    /// Forgets all that belonged to the last connection.
    pub fn restart(&mut self, followers: &mut PartitionMap<Follower>) {
        *self = Self { partitions: std::mem::take(&mut self.partitions), ..Self::default() };
        for &key in &self.partitions {
            let follower = &mut followers[key];
            follower.has_report = false;
            if !matches!(follower.state, State::Truncating(_)) {
                follower.state = State::Unsubscribed;
                self.to_subscribe.insert(key);
            }
        }
    }

    pub fn subscribe_now(&mut self, key: LogKey) {
        self.to_subscribe.insert(key);
        self.work.raise();
    }

    pub fn subscribe_later(&mut self, key: LogKey) {
        self.to_subscribe_later.insert(key);
    }

    /// Ends the follower's subscription, if it has one, and arranges the next.
    pub fn resubscribe(&mut self, follower: &mut Follower, retry: Retry) {
        match follower.state {
            State::Truncating(_) => return,
            State::Unsubscribed => drop(self.to_subscribe_later.remove(&follower.key)),
            State::Subscribed(subscription) => {
                self.unsubscribe(subscription);
                follower.state = match retry {
                    Retry::AfterTruncation => State::Truncating(subscription),
                    Retry::Now | Retry::Later => State::Unsubscribed,
                };
            }
        }
        match retry {
            Retry::Now => self.subscribe_now(follower.key),
            Retry::Later => self.subscribe_later(follower.key),
            Retry::AfterTruncation => {}
        }
    }

    fn unsubscribe(&mut self, subscription: SubscriptionId) {
        self.subscriptions.remove(&subscription);
        self.to_unsubscribe.push(subscription);
        self.work.raise();
    }

    /// A damaged log turns from following to repair once it is known to agree with the leader's.
    pub fn on_damaged(&mut self, follower: &mut Follower) {
        if follower.is_checked && !follower.is_patching {
            self.resubscribe(follower, Retry::Now);
        }
    }

    pub fn object(&mut self, objection: Objection) {
        self.objections.push(objection);
    }

    pub fn report_stored(&mut self, follower: &mut Follower) {
        if follower.is_patching || follower.state == State::Unsubscribed {
            self.resubscribe(follower, Retry::Now);
        } else if matches!(follower.state, State::Subscribed(_))
            && !std::mem::replace(&mut follower.has_report, true)
        {
            self.to_report.push(follower.key);
            self.work.raise();
        }
    }

    /// Queues the follower's status if it has changed.
    pub fn report_status(&mut self, follower: &Follower, store: &Store) {
        if follower.status != follower.present_status(store) {
            self.to_send_status.insert(follower.key);
            self.work.raise();
        }
    }

    /// Also queues its subscription if that was put off.
    pub fn review(&mut self, follower: &Follower, store: &Store) {
        self.report_status(follower, store);
        if self.to_subscribe_later.remove(&follower.key) {
            self.subscribe_now(follower.key);
        }
    }

    pub fn on_reply_end(&mut self) {
        self.is_fetching = false;
        self.work.raise();
    }

    /// Takes all that is queued, and adds `fetch` unless one is in flight. If there is nothing to
    /// send, `waker` is woken once there may be.
    pub fn next_message(
        &mut self,
        id: LeaderLinkId,
        (followers, next_subscription): (&mut PartitionMap<Follower>, &mut SubscriptionId),
        store: &Store,
        fetch: Option<Fetch>,
        waker: &Waker,
    ) -> Option<FromFollower> {
        let mut message = FromFollower {
            unsubscribe: std::mem::take(&mut self.to_unsubscribe),
            objections: std::mem::take(&mut self.objections),
            fetch: fetch.filter(|_| !std::mem::replace(&mut self.is_fetching, true)),
            ..Default::default()
        };
        for key in std::mem::take(&mut self.to_subscribe) {
            message.subscribe.extend(self.subscribe(&mut followers[key], next_subscription, store));
        }
        while let Some(key) = self.to_send_status.pop_first() {
            let present = followers[key].present_status(store);
            let Follower { state, status, .. } = &mut followers[key];
            if let State::Subscribed(subscription) = *state
                && std::mem::replace(status, present) != present
            {
                message.statuses.push((subscription, *status));
            }
        }
        for key in self.to_report.drain(..) {
            let Some(follower) = followers.get_mut(key).filter(|it| it.link == id) else {
                continue;
            };
            follower.has_report = false;
            // The replica must not join the ISR while a crash could bring back what it has cut.
            // After an unclean election, those records lie below its high watermark.
            if let State::Subscribed(subscription) = follower.state
                && !follower.is_patching
                && !store.is_damaged(key)
                && !store[key].has_unstored_cut()
            {
                message.stored.push((subscription, store[key].stored_start()..store[key].stored()));
            }
        }
        if message == FromFollower::default() {
            self.work.register(waker);
            return None;
        }
        Some(message)
    }

    /// `None` if the log is being repaired, and the repair needs no records now.
    fn subscribe(
        &mut self,
        follower: &mut Follower,
        next_subscription: &mut SubscriptionId,
        store: &Store,
    ) -> Option<Subscribe> {
        let Follower { key, id: partition, leader_epoch, .. } = *follower;
        follower.is_patching = follower.is_checked && store.is_damaged(key);
        let (from, last_epoch) = match store.wanted_patch(key) {
            _ if !follower.is_patching => (store[key].end(), store[key].epochs().last()),
            Some(from) => (from, None),
            None => {
                self.subscribe_later(key);
                return None;
            }
        };
        let id = *next_subscription;
        *next_subscription += 1;
        (follower.state, follower.status) = (State::Subscribed(id), Status::default());
        self.subscriptions.insert(id, key);
        self.to_report.push(key);
        self.to_send_status.insert(key);
        Some(Subscribe { id, partition, leader_epoch, from, last_epoch })
    }
}

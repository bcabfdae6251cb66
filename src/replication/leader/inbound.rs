//! Handles the messages of one follower's session: subscriptions, reports and objections.

use std::ops::Range;

use super::feed::FollowerSessionId;
use super::partition::{Leader, LeaderMap};
use super::shared::Shared;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::log::{EpochEnd, Log};
use crate::replication::env::Env;
use crate::replication::message::{
    Divergence, FORGOTTEN, FromFollower, Status, Subscribe, SubscriptionId,
};

/// Any step may close the session, so each one looks it up again.
pub(super) struct Inbound<'a, 'e> {
    pub id: FollowerSessionId,
    pub leaders: &'a mut LeaderMap,
    pub shared: &'a mut Shared,
    pub env: &'a mut Env<'e>,
}

impl Inbound<'_, '_> {
    /// Returns whether an objection has given some leader a new reason to step down.
    pub fn on_message(&mut self, message: FromFollower) -> bool {
        let Some(session) = self.shared.sessions.get_mut(self.id) else { return false };
        if !session.has_room_for(message.subscribe.len()) {
            self.shared.sessions.close(self.id, self.leaders);
            return false;
        }
        let process = session.process();
        let handing_over = session.on_message(message.fetch, self.env.now);
        for subscription in message.unsubscribe {
            session.unsubscribe(subscription, self.leaders);
        }
        for subscribe in message.subscribe {
            self.subscribe(subscribe);
        }
        for (subscription, status) in message.statuses {
            self.on_status(subscription, status);
        }
        for (subscription, stored) in message.stored {
            self.on_stored(subscription, stored);
        }
        let mut is_yielding = false;
        for objection in message.objections {
            let leader = leader_in(self.leaders, objection.partition, objection.leader_epoch);
            if let Some(leader) = leader
                && leader.on_objection(process, objection, self.env)
            {
                self.shared.busy.not_serving.insert(leader.key);
                is_yielding = true;
            }
        }
        for key in handing_over {
            if let Some(leader) = self.leaders.get_mut(key) {
                leader.continue_handover(self.shared, self.env);
            }
        }
        is_yielding
    }

    /// Tries again the subscriptions that came before this shard had heard of their epochs.
    pub fn retry_early_subscriptions(&mut self) {
        let Some(session) = self.shared.sessions.get_mut(self.id) else { return };
        for early in session.take_early() {
            self.subscribe(early.subscribe);
            self.on_status(early.subscribe.id, early.status);
            if let Some(stored) = early.stored {
                self.on_stored(early.subscribe.id, stored);
            }
        }
    }

    /// Starts a feed if this shard leads under the subscription's epoch and the two logs agree.
    fn subscribe(&mut self, subscribe: Subscribe) {
        let Some(session) = self.shared.sessions.get_mut(self.id) else { return };
        let Some(leader) = leader_in(self.leaders, subscribe.partition, subscribe.leader_epoch)
        else {
            return session.keep_early(subscribe);
        };
        let (key, log) = (leader.key, &self.env.store[leader.key]);
        let diverged = divergence(log, &subscribe)
            .map(|at| Divergence { at, leader: leader.state_for(at.end, self.env) });
        let (node, broker_epoch) = session.process();
        let Some(follower) = leader.follower_mut(node) else {
            return session.keep_early(subscribe);
        };
        // A connection that the follower has given up may still deliver its last messages. The
        // session with the older subscription is closed. If the follower was using that one after
        // all, it connects and subscribes again.
        let rival =
            follower.feed.as_ref().map(|it| (it.session, (it.broker_epoch, it.subscription)));
        if rival.is_some_and(|(_, rivals_age)| rivals_age > (broker_epoch, subscribe.id)) {
            return self.shared.sessions.close(self.id, self.leaders);
        }
        if let Some(diverged) = diverged {
            return session.send_divergence(subscribe.id, diverged);
        }
        follower.on_subscribe(session.start_feed(key, &subscribe, log), log.end(), self.env.now);
        if let Some((displaced, _)) = rival.filter(|&(session, _)| session != self.id) {
            self.shared.sessions.close(displaced, self.leaders);
        }
        self.leaders[key].share_tombstone_bound(self.shared, self.env.store);
        self.leaders[key].finish_comparing(self.shared, self.env);
    }

    fn on_status(&mut self, subscription: SubscriptionId, status: Status) {
        let Some(session) = self.shared.sessions.get_mut(self.id) else { return };
        if let Some((_, follower)) = session.subscriber(subscription, self.leaders) {
            follower.status = status;
        } else if let Some(early) = session.early_mut(subscription) {
            early.status = status;
        }
    }

    fn on_stored(&mut self, subscription: SubscriptionId, stored: Range<Offset>) {
        let Some(session) = self.shared.sessions.get_mut(self.id) else { return };
        let Some((key, follower)) = session.subscriber(subscription, self.leaders) else {
            if let Some(early) = session.early_mut(subscription) {
                early.stored = Some(stored);
            }
            return;
        };
        if !follower.on_stored(stored, self.env.store[key].end(), self.env.now) {
            return;
        }
        match follower.is_member() {
            true => self.leaders[key].advance(self.shared, self.env),
            false => self.leaders[key].review(self.shared, self.env),
        }
    }
}

fn leader_in(leaders: &mut LeaderMap, id: PartitionId, epoch: LeaderEpoch) -> Option<&mut Leader> {
    leaders.by_id_mut(id).map(|leader| &mut **leader).filter(|leader| leader.epoch == epoch)
}

/// Where the subscriber's log parts from the leader's, if it does.
fn divergence(log: &Log, subscribe: &Subscribe) -> Option<EpochEnd> {
    if subscribe.from < log.start() {
        // The follower will drop its whole log anyway.
        return None;
    }
    // The follower's old records could differ unnoticed, and its producer state with them.
    let is_forgotten = |last| log.epochs().first().is_none_or(|first| first > last);
    if log.start() > 0 && subscribe.last_epoch.is_some_and(is_forgotten) {
        return Some(EpochEnd { epoch: FORGOTTEN, end: log.start() });
    }
    // A log that was started again and is still empty has an end but no epoch.
    let past_end = EpochEnd { epoch: subscribe.leader_epoch, end: log.end() };
    let diverged = log.divergence(subscribe.last_epoch, subscribe.from);
    diverged.or((subscribe.from > log.end()).then_some(past_end))
}

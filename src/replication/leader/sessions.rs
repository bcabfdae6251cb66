//! The sessions of all the followers that are connected to this shard.

use std::collections::BTreeMap;
use std::time::Instant;

use super::feed::{Feed, FollowerSessionId};
use super::partition::LeaderMap;
use super::progress::Progress;
use super::session::FollowerSession;
use crate::ids::NodeId;
use crate::log::LogKey;
use crate::metadata::Image;
use crate::replication::catch_up::{Allowance, Throttle};
use crate::replication::env::NodeView;
use crate::replication::message::Hello;

#[derive(Default)]
pub(in crate::replication) struct FollowerSessions {
    open: BTreeMap<FollowerSessionId, FollowerSession>,
    opened: u64,
    allowances: BTreeMap<NodeId, Allowance>,
    /// The throttle debt of each follower's last session, so that reconnecting gains nothing.
    debts: BTreeMap<NodeId, f64>,
}

impl FollowerSessions {
    pub fn open(
        &mut self,
        hello: &Hello,
        node: &NodeView,
        now: Instant,
    ) -> Result<FollowerSessionId, &'static str> {
        if hello.cluster != node.image.cluster_id || hello.leader != node.id() {
            return Err("it meant another cluster or node");
        }
        let registered = node.image.brokers.get(&hello.follower);
        match registered.map(|broker| (broker.epoch, broker.incarnation)) {
            Some(process) if process == (hello.broker_epoch, hello.incarnation) => {}
            Some((epoch, _)) if epoch > hello.broker_epoch => {
                return Err("a newer process has its node id");
            }
            _ => {
                return Err("this cluster's controller has not registered that process; if it is \
                            a copy of a node, it belongs to another cluster and should be stopped");
            }
        }
        let id = FollowerSessionId(self.opened);
        self.opened += 1;
        let allowance = self.allowances.get(&hello.follower).cloned().unwrap_or_default();
        let last = self.open.values().rfind(|it| it.process().0 == hello.follower);
        let closed = self.debts.remove(&hello.follower);
        let debt_bytes = last.map(FollowerSession::throttle_debt).or(closed).unwrap_or(0.0);
        let throttle = Throttle::new(allowance, debt_bytes, now);
        self.open.insert(id, FollowerSession::new(id, hello, throttle, &node.config, now));
        Ok(id)
    }

    pub fn close(&mut self, id: FollowerSessionId, leaders: &mut LeaderMap) {
        if let Some(session) = self.open.remove(&id) {
            self.debts.insert(session.process().0, session.throttle_debt());
            session.close(leaders);
        }
    }

    /// Ends the sessions of processes that have been replaced.
    pub(super) fn close_stale(&mut self, image: &Image) {
        self.open.retain(|_, session| {
            let (follower, epoch) = session.process();
            session.wake_driver();
            self.debts.insert(follower, session.throttle_debt());
            image.brokers.get(&follower).is_some_and(|broker| broker.epoch == epoch)
        });
    }

    pub(super) fn get(&self, id: FollowerSessionId) -> Option<&FollowerSession> {
        self.open.get(&id)
    }

    pub fn get_mut(&mut self, id: FollowerSessionId) -> Option<&mut FollowerSession> {
        self.open.get_mut(&id)
    }

    pub(super) fn ids(&self) -> Vec<FollowerSessionId> {
        self.open.keys().copied().collect()
    }

    /// The follower's feed and the session that carries it. A feed whose session has ended is
    /// dropped.
    #[inline]
    pub(super) fn feeding<'a>(
        &'a mut self,
        follower: &'a mut Progress,
    ) -> Option<(&'a mut FollowerSession, &'a mut Feed)> {
        let session = self.open.get_mut(&follower.feed.as_ref()?.session);
        if session.is_none() {
            follower.feed = None;
        }
        session.zip(follower.feed.as_mut())
    }

    fn session_of(&self, follower: &Progress) -> Option<&FollowerSession> {
        self.get(follower.feed.as_ref()?.session)
    }

    /// Whether the partition's producers are to wait for a follower that they are outrunning.
    pub(super) fn is_outrun(&self, key: LogKey, follower: &Progress) -> bool {
        self.session_of(follower).is_some_and(|session| session.is_outrun(key))
    }

    /// When the follower last fetched. A parked fetch counts as one made `now`.
    pub(super) fn last_fetch(&self, follower: &Progress, now: Instant) -> Instant {
        let in_session = self.session_of(follower).map(|session| session.fetched_at(now));
        in_session.map_or(follower.fetched_at(), |at| at.max(follower.fetched_at()))
    }

    pub(super) fn set_allowances(&mut self, allowances: BTreeMap<NodeId, Allowance>) {
        for session in self.open.values_mut() {
            let allowance = allowances.get(&session.process().0);
            session.set_allowance(allowance.cloned().unwrap_or_default());
        }
        self.allowances = allowances;
    }

    pub(super) fn tick(&mut self, now: Instant) {
        self.open.values_mut().for_each(|session| session.tick(now));
    }
}

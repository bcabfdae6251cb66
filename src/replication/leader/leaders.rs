//! All the partitions that a shard leads. Finds the leader for an event, and visits the busy ones
//! on each tick.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::append::{Append, AppendOptions};
use super::feed::FollowerSessionId;
use super::fencing::Fencing;
use super::inbound::Inbound;
use super::partition::{Leader, LeaderMap};
use super::pending_acks::PendingAcks;
use super::refusals::BatchSequence;
use super::sessions::FollowerSessions;
use super::shared::Shared;
use super::stragglers::Stopwatch;
use crate::config::TopicConfig;
use crate::ids::{NodeId, Offset, PartitionId};
use crate::log::{LogKey, Store};
use crate::metadata::{Image, IsrProposal, Partition, WithdrawalCause};
use crate::replication::catch_up::ThrottleShares;
use crate::replication::effects::Effects;
use crate::replication::env::{Env, NodeView};
use crate::replication::message::FromFollower;
use crate::wire::lag::Lags;
use crate::wire::validate::Rejection;

/// How many busy leaders one call visits.
const VISITS_PER_CALL: usize = 32;

/// One visit to each leader that was busy at a tick. With many, it may last for several ticks.
#[derive(Default)]
struct Round {
    awaited: Vec<LogKey>,
    uncommitted: Vec<LogKey>,
    stragglers: BTreeSet<NodeId>,
}

impl Round {
    fn is_over(&self) -> bool {
        self.awaited.is_empty() && self.uncommitted.is_empty()
    }
}

pub(in crate::replication) struct Leaders {
    leaders: LeaderMap,
    shared: Shared,
    throttles: ThrottleShares,
    stopwatch: Stopwatch,
    round: Round,
}

/// Roles and requests.
impl Leaders {
    pub fn new(now: Instant) -> Self {
        let (leaders, throttles, round) = Default::default();
        Self { leaders, shared: Shared::new(now), throttles, stopwatch: Stopwatch::new(now), round }
    }

    pub fn get(&self, key: LogKey) -> Option<&Leader> {
        self.leaders.get(key).map(|leader| &**leader)
    }

    pub fn get_mut(&mut self, key: LogKey) -> Option<&mut Leader> {
        self.leaders.get_mut(key).map(|leader| &mut **leader)
    }

    pub fn by_id_mut(&mut self, id: PartitionId) -> Option<&mut Leader> {
        self.get_mut(self.leaders.key_of(id)?)
    }

    pub fn insert(&mut self, leader: Leader) {
        if !leader.serves_clients() {
            self.shared.busy.not_serving.insert(leader.key);
        }
        self.shared.busy.uncommitted.push(leader.key);
        self.leaders.insert(leader.key, leader.id, Box::new(leader));
    }

    pub fn remove(&mut self, key: LogKey, effects: &mut Effects) {
        if let Some(mut leader) = self.leaders.remove(key) {
            leader.resign(effects);
        }
    }

    pub fn adopt(
        &mut self,
        key: LogKey,
        config: &Rc<TopicConfig>,
        partition: &Partition,
        env: &mut Env,
    ) {
        if let Some(leader) = self.leaders.get_mut(key) {
            leader.adopt(config.clone(), partition, env);
            leader.review(&mut self.shared, env);
        }
    }

    /// Called once the roles follow a new image.
    pub fn on_roles_changed(&mut self, env: &mut Env) {
        let view = (&*env.node.image, &*env.node.config);
        let allowances = self.throttles.allowances(view, |id| self.leaders.key_of(id));
        self.shared.sessions.set_allowances(allowances);
        for id in self.shared.sessions.ids() {
            self.inbound(id, env).retry_early_subscriptions();
        }
    }

    #[inline]
    pub fn begin_append<'a>(
        &'a mut self,
        store: &'a mut Store,
        (id, records): (PartitionId, &[u8]),
        options: &'a AppendOptions,
        ack: (&'a PendingAcks, usize),
    ) -> Result<Append<'a>, Rejection> {
        let leader = self.leaders.by_id_mut(id).map(|leader| &mut **leader);
        let sequence = BatchSequence::of(records, id.index);
        Append::begin((leader, &mut self.shared), store, sequence, options, ack)
    }

    pub fn fencing(&mut self) -> &mut Fencing {
        &mut self.shared.fencing
    }

    pub fn note_refusal(&mut self, batch: BatchSequence, now: Instant) {
        self.shared.refusals.note(batch, now);
    }

    pub fn refusals_in(&self, index: i32, now: Instant) -> Vec<(BatchSequence, Instant)> {
        self.shared.refusals.of_partition(index, now)
    }

    pub fn delete_records(
        &mut self,
        id: PartitionId,
        offset: Option<Offset>,
        deadline: Instant,
        env: &mut Env,
    ) -> Result<(Offset, PendingAcks), ResponseError> {
        let leader = self.leaders.by_id_mut(id).filter(|leader| leader.serves_clients());
        let leader = leader.ok_or(ResponseError::NotLeaderOrFollower)?;
        leader.delete_records(&mut self.shared, (offset, deadline), env)
    }

    pub fn enforce_retention(&mut self, key: LogKey, store: &mut Store, effects: &mut Effects) {
        if let Some(leader) = self.leaders.get_mut(key)
            && store.enforce_retention(key)
        {
            leader.announce(&mut self.shared, effects, true);
        }
    }

    pub fn advance(&mut self, key: LogKey, env: &mut Env) {
        if let Some(leader) = self.leaders.get_mut(key) {
            leader.advance(&mut self.shared, env);
        }
    }

    pub fn live_bytes(&self) -> u64 {
        self.shared.live_bytes.total()
    }

    pub fn recent_delays(&self) -> Lags {
        self.shared.delays.recent()
    }
}

/// Followers' sessions.
impl Leaders {
    /// The sessions, and the leaders that their feeds belong to.
    pub fn sessions(&mut self) -> (&mut FollowerSessions, &mut LeaderMap) {
        (&mut self.shared.sessions, &mut self.leaders)
    }

    pub fn close_stale_sessions(&mut self, image: &Image) {
        self.shared.sessions.close_stale(image);
    }

    pub fn fetch_due(&self, id: FollowerSessionId) -> Option<Instant> {
        self.shared.sessions.get(id)?.fetch_due()
    }

    /// Returns whether the message has given some leader a new reason to step down.
    pub fn on_message(
        &mut self,
        id: FollowerSessionId,
        message: FromFollower,
        env: &mut Env,
    ) -> bool {
        self.inbound(id, env).on_message(message)
    }

    fn inbound<'a, 'e>(
        &'a mut self,
        id: FollowerSessionId,
        env: &'a mut Env<'e>,
    ) -> Inbound<'a, 'e> {
        Inbound { id, leaders: &mut self.leaders, shared: &mut self.shared, env }
    }

    pub fn has_silent_member(&self, leader: &Leader, silence: Duration, now: Instant) -> bool {
        let mut members = leader.isr().members();
        members.any(|follower| self.shared.sessions.last_fetch(follower, now) + silence < now)
    }
}

/// Time, and requests to the controller.
impl Leaders {
    pub fn tick(&mut self, env: &mut Env) {
        if self.round.is_over() {
            let (round, busy) = (&mut self.round, &mut self.shared.busy);
            std::mem::swap(&mut round.awaited, &mut busy.awaited);
            std::mem::swap(&mut round.uncommitted, &mut busy.uncommitted);
            // The leader of an earlier epoch may have listed the same log.
            round.uncommitted.sort_unstable();
            round.uncommitted.dedup();
        }
        self.stopwatch.tick(env.now);
        self.shared.sessions.tick(env.now);
        self.shared.delays.tick(env.now);
        for key in std::mem::take(&mut self.shared.busy.not_serving) {
            let Some(leader) = self.leaders.get_mut(key) else { continue };
            leader.finish_comparing(&mut self.shared, env);
            if !leader.serves_clients() {
                self.shared.busy.not_serving.insert(key);
            }
        }
        if !self.shared.busy.proposing.is_empty() {
            env.effects.proposals.raise();
        }
    }

    /// Returns whether the round has more leaders to visit.
    pub fn visit_busy(&mut self, env: &mut Env) -> bool {
        for _ in 0..VISITS_PER_CALL {
            if let Some(key) = self.round.awaited.pop() {
                self.expire_requests(key, env);
            } else if let Some(key) = self.round.uncommitted.pop() {
                self.find_stragglers(key, env);
            }
        }
        while self.round.is_over()
            && let Some(node) = self.round.stragglers.pop_first()
        {
            self.remove_straggler(node, env);
            env.effects.stragglers.insert(node);
            env.effects.work.raise();
        }
        !self.round.is_over()
    }

    fn expire_requests(&mut self, key: LogKey, env: &Env) {
        if self.leaders.get_mut(key).is_some_and(|it| it.expire_requests(env.store, env.now)) {
            self.shared.busy.awaited.push(key);
        }
    }

    fn find_stragglers(&mut self, key: LogKey, env: &mut Env) {
        let Some(leader) = self.leaders.get_mut(key) else { return };
        // Time alone can end the wait for a follower outside the ISR.
        leader.advance(&mut self.shared, env);
        let (stragglers, is_uncommitted) = leader.find_stragglers(self.stopwatch.awake(), env);
        self.round.stragglers.extend(stragglers);
        self.shared.busy.uncommitted.extend(is_uncommitted.then_some(key));
    }

    pub fn remove_straggler(&mut self, node: NodeId, env: &mut Env) {
        for leader in self.leaders.values_mut() {
            if let Some(follower) = leader.follower_mut(node).filter(|it| it.is_member()) {
                follower.probation.set_reported(true);
                leader.review(&mut self.shared, env);
            }
        }
    }

    pub fn review(&mut self, key: LogKey, env: &mut Env) {
        if let Some(leader) = self.leaders.get_mut(key) {
            leader.review(&mut self.shared, env);
        }
    }

    /// Adds the ISR proposals that are due to `proposals`.
    pub fn take_proposals(&mut self, proposals: &mut Vec<IsrProposal>, now: Instant) {
        self.shared.busy.proposing.retain(|&key| {
            let Some(leader) = self.leaders.get_mut(key) else { return false };
            proposals.extend(leader.take_proposal(now));
            leader.isr().has_unsent_proposal()
        });
    }

    pub fn on_isr_refusal(
        &mut self,
        sent: &IsrProposal,
        error: Option<ResponseError>,
        node: &NodeView,
        now: Instant,
    ) {
        if let Some(leader) = self.leaders.by_id_mut(sent.partition)
            && leader.on_isr_refusal(sent, error, node, now)
        {
            self.shared.busy.proposing.push(leader.key);
        }
    }

    /// The leaders that want to step down because a follower's log has more than theirs.
    pub fn yielding(&self) -> impl Iterator<Item = (LogKey, WithdrawalCause)> {
        let keys = self.shared.busy.not_serving.iter();
        keys.filter_map(|&key| Some((key, self.get(key)?.reason_to_yield()?)))
    }

    /// The leaders whose disk is full while that of a follower in the ISR is not. Below feature
    /// level 2 there are none, because a follower may not say whether it has room.
    pub fn without_room(
        &self,
        store: &Store,
        node: &NodeView,
    ) -> impl Iterator<Item = (LogKey, WithdrawalCause)> {
        let applies = !store.has_room() && node.has_level_2();
        let leaders = applies.then(|| self.leaders.iter()).into_iter().flatten();
        leaders.filter(|&(key, _)| !store.has_room_in(key)).filter_map(|(key, leader)| {
            let successor = leader.isr().members().find(|follower| {
                follower.stored_end().is_some()
                    && !follower.status.is_full
                    && node.image.is_active(follower.node)
            })?;
            Some((key, WithdrawalCause::NoRoom { successor: successor.node }))
        })
    }
}

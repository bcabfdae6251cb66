//! A group under the classic protocol: how JoinGroup, SyncGroup, Heartbeat, LeaveGroup and the
//! passing of time take it from one generation to the next. `phase.rs` lists the transitions.

mod generation;
mod join;
mod member;
mod members;
mod membership;
mod phase;

use std::time::{Duration, Instant};

use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupResponse, OffsetCommitRequest, SyncGroupRequest, SyncGroupResponse,
    TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::StrBytes;

pub(super) use self::generation::Generation;
pub(super) use self::join::Join;
pub use self::join::Joiner;
pub(super) use self::member::{JoinTerms, Member, millis};
pub use self::member::{refused_join, refused_sync};
pub(super) use self::membership::Membership;
use self::phase::Phase;
pub(super) use self::phase::State;
use super::env::{Env, OnCommit, ready};
use super::{PendingReply, copy_text};
use crate::coordinator::Activity;
use crate::ids::Offset;

const SKIP_ASSIGNMENT_FROM: i16 = 9;
const PENDING_MEMBERS_MAX: usize = 10_000;
/// Without a floor, a rebalance timeout of zero would spin until the sessions end.
const JOIN_EXTENSION_MIN: Duration = Duration::from_millis(100);

/// The JoinGroup of a restarted static member, which is answered once its new id is replicated.
pub(super) struct StaticRejoin {
    member: StrBytes,
    previous_leader: StrBytes,
    can_skip_assignment: bool,
}

pub(super) fn refuse_join(
    error: ResponseError,
    member_id: &StrBytes,
) -> PendingReply<JoinGroupResponse> {
    ready(refused_join(error, member_id.clone()))
}

#[derive(Debug, Default)]
pub(super) struct Group {
    id: StrBytes,
    phase: Phase,
    generation: Generation,
    membership: Membership,
}

impl Group {
    /// Itself, and its places in the coordinator's trees.
    pub const OVERHEAD_BYTES: usize = size_of::<Self>() + 288;

    pub fn new(id: StrBytes, since_ms: Option<i64>) -> Self {
        Self { id, phase: Phase::new(State::Empty, since_ms), ..Self::default() }
    }

    /// From a record. A stored group is stable if it has members.
    pub fn restore(
        id: StrBytes,
        since_ms: Option<i64>,
        mut generation: Generation,
        membership: Membership,
    ) -> Self {
        let state = if membership.is_idle() { State::Empty } else { State::Stable };
        generation.note_subscriptions(&membership);
        Self { id, phase: Phase::new(state, since_ms), generation, membership }
    }

    /// Starts the sessions of a restored group.
    pub fn resume(&mut self, env: &mut Env<'_>) {
        let ids = self.membership.ids_of(|_| true);
        ids.iter().for_each(|id| self.membership.renew_session(id, env.now));
        if ids.len() > env.config.max_size {
            self.rebalance(env, "it is larger than group.max.size");
        } else if !ids.is_empty() && self.state_since_ms().is_none() {
            self.rebalance(env, "it was converted from the consumer protocol");
        }
    }

    /// Tells the members whose requests it holds to join again.
    pub fn dismiss_requests(&mut self) {
        for id in self.membership.ids_of(|_| true) {
            self.membership
                .member(&id)
                .fail_requests(ResponseError::RebalanceInProgress, id.clone());
        }
    }

    pub fn id(&self) -> &StrBytes {
        &self.id
    }

    pub fn state(&self) -> State {
        self.phase.state()
    }

    pub fn state_since_ms(&self) -> Option<i64> {
        self.phase.since_ms()
    }

    pub fn generation(&self) -> &Generation {
        &self.generation
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn activity(&self) -> Activity {
        if self.membership.is_idle() { Activity::Idle } else { Activity::Active }
    }

    /// An estimate, without its offsets.
    pub fn memory_bytes(&self) -> usize {
        let parts = self.generation.memory_bytes() + self.membership.memory_bytes();
        Self::OVERHEAD_BYTES + self.id.len() + parts
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.phase.deadline().into_iter().chain(self.membership.next_deadline()).min()
    }

    pub fn join(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        join: Join,
    ) -> PendingReply<JoinGroupResponse> {
        let restarted = self.membership.id_of_instance(join.instance.as_ref());
        let known_as = restarted.filter(|_| id.is_empty()).unwrap_or(id).clone();
        let (size_max, is_rebalancing) = (env.config.max_size, self.is_preparing());
        if !self.membership.has_room_for(&known_as, &join.terms, size_max, is_rebalancing) {
            let limit = "it has group.max.size members, or 32 MiB of their metadata; split it";
            env.warn_of(&self.id, limit);
            let was_member = self.membership.members().contains(id);
            self.membership.remove(id);
            if was_member {
                self.rebalance(env, "it is too large");
            }
            return refuse_join(ResponseError::GroupMaxSizeReached, &StrBytes::default());
        }
        let growth = self.membership.growth(&known_as, &join);
        if let Err(error) = env.check_room(&self.id, Activity::Active, growth) {
            return refuse_join(error, id);
        }
        if !self.accepts_protocols(&join) {
            return refuse_join(ResponseError::InconsistentGroupProtocol, id);
        }
        if !id.is_empty() {
            if join.instance.is_none() && self.membership.take_pending(id) {
                return self.add_member(env, copy_text(id), join);
            }
            return match self.membership.check_member(id, join.instance.as_ref()) {
                Ok(()) => self.rejoin(env, id, join.terms),
                Err(error) => refuse_join(error, id),
            };
        }
        let new_id = join.new_member_id(env.context.random_id());
        if !known_as.is_empty() {
            self.replace_static_member(env, known_as, new_id, join)
        } else if !join.must_ask_for_id() {
            self.add_member(env, new_id, join)
        } else if self.membership.pending_count() >= PENDING_MEMBERS_MAX {
            env.warn_of(&self.id, "10,000 member ids were given out and not used; fix its clients");
            refuse_join(ResponseError::CoordinatorLoadInProgress, id)
        } else {
            self.membership.add_pending(new_id.clone(), env.now + join.terms.session_timeout);
            refuse_join(ResponseError::MemberIdRequired, &new_id)
        }
    }

    fn is_preparing(&self) -> bool {
        self.state() == State::PreparingRebalance
    }

    fn accepts_protocols(&self, join: &Join) -> bool {
        let type_fits = match self.state() {
            State::Empty => !join.protocol_type.is_empty(),
            _ => self.generation.protocol_type() == Some(&join.protocol_type),
        };
        let members = self.membership.members();
        type_fits && join.terms.protocols.iter().any(|(name, _)| members.all_offer(name))
    }

    fn add_member(
        &mut self,
        env: &mut Env<'_>,
        id: StrBytes,
        join: Join,
    ) -> PendingReply<JoinGroupResponse> {
        self.generation.set_protocol_type(join.protocol_type.clone());
        self.membership.add(id.clone(), join, env.now);
        self.phase.note_new_member();
        let reply = self.membership.hold_join(&id);
        self.rebalance(env, &format!("{:?} joined", id.as_str()));
        reply
    }

    fn rejoin(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        terms: JoinTerms,
    ) -> PendingReply<JoinGroupResponse> {
        let is_unchanged = self.membership.member(id).terms.protocols == terms.protocols;
        let only_missed_the_reply = match self.state() {
            State::CompletingRebalance => is_unchanged,
            // A leader joins again when something changed that only it can see, such as a topic.
            State::Stable => is_unchanged && !self.membership.is_leader(id),
            State::Empty | State::PreparingRebalance => false,
        };
        if only_missed_the_reply {
            return ready(self.generation.join_response(&self.membership, id));
        }
        self.membership.member(id).terms = terms;
        let reply = self.membership.hold_join(id);
        self.rebalance(env, &format!("{:?} joined again", id.as_str()));
        reply
    }

    /// Gives a static member's place to its new process, and fences the old one.
    fn replace_static_member(
        &mut self,
        env: &mut Env<'_>,
        old_id: StrBytes,
        id: StrBytes,
        mut join: Join,
    ) -> PendingReply<JoinGroupResponse> {
        let previous_leader = self.membership.leader().cloned().unwrap_or_default();
        let old = self.membership.members().get(&old_id);
        // Kafka does not compare the topics, and so leaves a member with those of its last process.
        let keeps_topics = old.and_then(|old| self.generation.topics_of(&old.terms))
            == self.generation.topics_of(&join.terms);
        self.membership.swap_static(&old_id, &id, &mut join);
        let keeps_generation = self.state() == State::Stable
            && keeps_topics
            && self.membership.elect_protocol().as_ref() == self.generation.protocol();
        if keeps_generation {
            match env.save(self) {
                Ok(end) => {
                    let can_skip_assignment = join.joiner.version >= SKIP_ASSIGNMENT_FROM;
                    let rejoin =
                        StaticRejoin { member: id.clone(), previous_leader, can_skip_assignment };
                    env.on_commit(end, OnCommit::StaticRejoin(self.id.clone(), rejoin));
                    self.generation.note_subscriptions(&self.membership);
                }
                Err(error) => {
                    self.membership.swap_static(&id, &old_id, &mut join);
                    return refuse_join(error, &StrBytes::default());
                }
            }
        }
        self.membership.member(&id).fail_requests(ResponseError::FencedInstanceId, old_id);
        self.membership.member(&id).owes_sync = false;
        let reply = self.membership.hold_join(&id);
        self.membership.renew_session(&id, env.now);
        if !keeps_generation {
            self.rebalance(env, &format!("{:?} came back", id.as_str()));
        }
        reply
    }

    pub fn finish_static_rejoin(
        &mut self,
        env: &Env<'_>,
        rejoin: StaticRejoin,
        saved: Result<(), ResponseError>,
    ) {
        // A rebalance that has begun since answers it instead.
        if self.state() != State::Stable || !self.membership.members().contains(&rejoin.member) {
            return;
        }
        let generation = self.generation.join_response(&self.membership, &rejoin.member);
        let response = match saved {
            Err(error) => refused_join(error, StrBytes::default()),
            Ok(()) if rejoin.can_skip_assignment => {
                generation.with_skip_assignment(self.membership.is_leader(&rejoin.member))
            }
            // An older client would make a new assignment if it knew that it leads.
            Ok(()) => generation.with_leader(rejoin.previous_leader).with_members(Vec::new()),
        };
        if self.membership.member(&rejoin.member).answer_join(response) {
            self.membership.renew_session(&rejoin.member, env.now);
        }
    }

    pub fn sync(
        &mut self,
        env: &mut Env<'_>,
        request: &SyncGroupRequest,
    ) -> Result<PendingReply<SyncGroupResponse>, ResponseError> {
        let id = &request.member_id;
        self.membership.check_member(id, request.group_instance_id.as_ref())?;
        self.generation.check_id(request.generation_id)?;
        self.generation.check_protocol(request)?;
        if self.is_preparing() {
            return Err(ResponseError::RebalanceInProgress);
        }
        let (mut member, (sender, reply)) = (self.membership.member(id), oneshot::channel());
        member.answer_sync(refused_sync(ResponseError::RebalanceInProgress));
        (member.syncing, member.owes_sync) = (Some(sender), false);
        drop(member);
        if self.state() == State::Stable {
            self.send_assignment(id, env.now);
        } else if self.membership.is_leader(id) && self.phase.saving().is_none() {
            // Ordinary assignments always fit, or full memory would stop the existing groups.
            let excess = self.membership.assign(&request.assignments);
            match env.check_room(&self.id, Activity::Active, excess).and_then(|()| env.save(self)) {
                Ok(end) => {
                    self.phase.note_saving(end);
                    env.on_commit(end, OnCommit::Assignment(self.id.clone(), end));
                }
                Err(error) => self.abandon_assignment(env, error),
            }
        }
        Ok(reply)
    }

    /// The assignment whose record ends at `end` has been replicated, or has timed out.
    pub fn finish_assignment(
        &mut self,
        env: &mut Env<'_>,
        end: Offset,
        saved: Result<(), ResponseError>,
    ) {
        if self.phase.saving() != Some(end) {
            return;
        }
        if let Err(error) = saved {
            return self.abandon_assignment(env, error);
        }
        self.phase.enter(State::Stable, env.now_ms, self.phase.deadline());
        for id in self.membership.ids_of(|member| member.syncing.is_some()) {
            self.send_assignment(&id, env.now);
        }
    }

    fn abandon_assignment(&mut self, env: &mut Env<'_>, error: ResponseError) {
        self.membership.withdraw_assignment(error, env.now);
        self.rebalance(env, "its assignment could not be stored");
    }

    fn send_assignment(&mut self, id: &StrBytes, now: Instant) {
        let response = self.generation.sync_response(&self.membership.member(id));
        self.membership.member(id).answer_sync(response);
        self.membership.renew_session(id, now);
    }

    pub fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        now: Instant,
    ) -> Result<(), ResponseError> {
        self.membership.check_member(&request.member_id, request.group_instance_id.as_ref())?;
        self.generation.check_id(request.generation_id)?;
        self.membership.renew_session(&request.member_id, now);
        if self.is_preparing() { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    /// One result for each of `leaving`.
    pub fn leave(
        &mut self,
        env: &mut Env<'_>,
        leaving: &[MemberIdentity],
    ) -> Vec<Result<(), ResponseError>> {
        let before = self.membership.members().len();
        let results = leaving.iter().map(|member| self.membership.leave(member)).collect();
        if self.membership.members().len() < before || self.is_preparing() {
            self.rebalance(env, "a member left");
        }
        results
    }

    /// Checks who commits. An accepted commit also counts as a heartbeat.
    pub fn accept_commit(
        &mut self,
        request: &OffsetCommitRequest,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let generation = request.generation_id_or_member_epoch;
        // From an operator's tool, or a consumer that assigns its own partitions.
        if generation < 0 && self.state() == State::Empty {
            return Ok(());
        }
        self.membership.check_member(&request.member_id, request.group_instance_id.as_ref())?;
        self.generation.check_id(generation)?;
        if self.state() == State::CompletingRebalance {
            return Err(ResponseError::RebalanceInProgress);
        }
        self.membership.renew_session(&request.member_id, now);
        Ok(())
    }

    /// As [`Self::accept_commit`]. An old producer names no member, and none has to wait for a
    /// rebalance to end.
    pub fn check_transactional_commit(
        &self,
        request: &TxnOffsetCommitRequest,
    ) -> Result<(), ResponseError> {
        let names_nobody = request.member_id.is_empty() && request.group_instance_id.is_none();
        let generation = request.generation_id_or_member_epoch;
        if generation < 0 && (names_nobody || self.state() == State::Empty) {
            return Ok(());
        }
        self.membership.check_member(&request.member_id, request.group_instance_id.as_ref())?;
        self.generation.check_id(generation)
    }

    /// Acts on every deadline that has passed.
    pub fn on_deadline(&mut self, env: &mut Env<'_>) {
        let pending = self.membership.pending_count();
        if let Some(id) = self.membership.expire(env.now).first() {
            self.rebalance(env, &format!("the session of {:?} timed out", id.as_str()));
        } else if self.membership.pending_count() < pending && self.is_preparing() {
            self.rebalance(env, "a pending member did not join");
        }
        if !self.phase.take_timeout(env.now) {
            return;
        }
        if self.is_preparing() {
            if !self.phase.extend_initial_delay(env.now, env.config.initial_rebalance_delay) {
                self.complete_join(env);
            }
        } else if let Some(id) = self.membership.remove_all(|member| member.owes_sync).first() {
            self.rebalance(env, &format!("{:?} did not ask for its assignment", id.as_str()));
        }
    }

    /// Starts a rebalance, or ends its joining phase if no member is missing any more.
    fn rebalance(&mut self, env: &mut Env<'_>, reason: &str) {
        if !self.is_preparing() {
            let (id, generation) = (self.id.as_str(), self.generation.id());
            tracing::info!("group {id:?} rebalances after generation {generation}: {reason}");
            let (before, timeout) = (self.state(), self.membership.rebalance_timeout());
            if before == State::CompletingRebalance {
                self.membership.withdraw_assignment(ResponseError::RebalanceInProgress, env.now);
            }
            self.phase.enter(State::PreparingRebalance, env.now_ms, Some(env.now + timeout));
            if before == State::Empty {
                self.phase.start_initial_delay(
                    env.now,
                    env.config.initial_rebalance_delay,
                    timeout,
                );
            }
        }
        if self.membership.have_all_joined() && !self.phase.is_in_initial_delay() {
            self.complete_join(env);
        }
    }

    fn complete_join(&mut self, env: &mut Env<'_>) {
        let can_complete = self.membership.settle_leader();
        let timeout = self.membership.rebalance_timeout();
        if !can_complete {
            return self.phase.extend_until(env.now + timeout.max(JOIN_EXTENSION_MIN));
        }
        self.generation.advance(&self.membership);
        if self.membership.members().is_empty() {
            self.phase.enter(State::Empty, env.now_ms, None);
            // If this is refused, a later coordinator sees the old members time out once more.
            let _ = env.save(self);
            return;
        }
        self.phase.enter(State::CompletingRebalance, env.now_ms, Some(env.now + timeout));
        for id in self.membership.ids_of(|_| true) {
            let response = self.generation.join_response(&self.membership, &id);
            let mut member = self.membership.member(&id);
            member.answer_join(response);
            (member.is_new, member.owes_sync) = (false, true);
            drop(member);
            self.membership.renew_session(&id, env.now);
        }
    }
}

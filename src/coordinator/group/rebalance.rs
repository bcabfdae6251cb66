//! Takes a group from one generation to the next, and keeps its deadlines.

use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::JoinGroupResponse;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::protocol::StrBytes;

use super::classic::{Gathering, Group, State};
use super::member::Member;
use super::refused_sync;
use super::writes::Env;

impl Group {
    /// Starts a rebalance, or ends the joining phase if nobody is missing from it any more.
    pub fn rebalance(&mut self, env: &mut Env<'_>, reason: &str) {
        if self.state != State::PreparingRebalance {
            let (id, generation) = (self.id.as_str(), self.generation);
            tracing::info!("group {id:?} rebalances after generation {generation}: {reason}");
            self.prepare(env);
        }
        let all_joined = self.members.joining() == self.members.len();
        if all_joined && self.invited.is_empty() && self.gathering.is_none() {
            self.complete_join(env);
        }
    }

    fn prepare(&mut self, env: &mut Env<'_>) {
        let (before, timeout) = (self.state, self.rebalance_timeout());
        if before == State::CompletingRebalance {
            self.withdraw_assignment(ResponseError::RebalanceInProgress, env.now);
        }
        self.enter(State::PreparingRebalance, env.now_ms);
        if before == State::Empty {
            let delay = env.config.initial_rebalance_delay;
            let extension_left = timeout.saturating_sub(delay);
            self.gathering = Some(Gathering { extension_left, has_newcomer: false });
            self.end_phase_at(env.now + delay);
        } else {
            self.end_phase_at(env.now + timeout);
        }
    }

    pub fn withdraw_assignment(&mut self, error: ResponseError, now: Instant) {
        self.clear_assignments();
        for id in self.ids_of(|member| member.syncing.is_some()) {
            self.member(&id).answer_sync(refused_sync(error));
            self.renew_session(&id, now);
        }
    }

    fn complete_join(&mut self, env: &mut Env<'_>) {
        // A static member keeps its place until its session ends.
        let is_late = |member: &Member| member.joining.is_none() && member.instance.is_none();
        self.ids_of(is_late).iter().for_each(|id| self.remove(id));
        let joined = self.ids_of(|member| member.joining.is_some());
        if joined.is_empty() && !self.members.is_empty() {
            // Without a floor, a timeout of zero would spin until the sessions end.
            let wait = self.rebalance_timeout().max(std::time::Duration::from_millis(100));
            return self.end_phase_at(env.now + wait);
        }
        if !joined.iter().any(|id| self.is_leader(id)) {
            self.leader = joined.into_iter().next();
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.elect_protocol();
        self.note_subscriptions();
        if self.members.is_empty() {
            self.enter(State::Empty, env.now_ms);
            // If this is refused, a later coordinator sees the old members time out once more.
            let _ = env.save(self);
            return;
        }
        self.enter(State::CompletingRebalance, env.now_ms);
        self.end_phase_at(env.now + self.rebalance_timeout());
        for id in self.ids_of(|_| true) {
            let response = self.generation_for(&id);
            let mut member = self.member(&id);
            member.answer_join(response);
            (member.is_new, member.owes_sync) = (false, true);
            drop(member);
            self.renew_session(&id, env.now);
        }
    }

    /// What a member is told of the present generation. Only the leader learns of the others.
    pub fn generation_for(&self, id: &StrBytes) -> JoinGroupResponse {
        let listed = |(id, member): (&StrBytes, &Member)| {
            JoinGroupResponseMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(member.instance.clone())
                .with_metadata(self.metadata_of(member))
        };
        let members = self.is_leader(id).then(|| self.members.iter().map(listed).collect());
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_name(self.protocol.clone())
            .with_leader(self.leader.clone().unwrap_or_default())
            .with_member_id(id.clone())
            .with_members(members.unwrap_or_default())
    }

    pub fn metadata_of(&self, member: &Member) -> Bytes {
        let metadata = self.protocol.as_ref().and_then(|name| member.terms.metadata(name));
        metadata.cloned().unwrap_or_default()
    }

    /// Acts on every deadline that has passed, and finds the next.
    pub fn wake(&mut self, env: &mut Env<'_>) {
        self.expire_sessions(env);
        if self.phase_ends.take_if(|deadline| *deadline <= env.now).is_some() {
            self.end_phase(env);
        }
        let deadlines = [self.sessions.next(), self.invited.next(), self.phase_ends];
        self.wake_at = deadlines.into_iter().flatten().min();
    }

    fn expire_sessions(&mut self, env: &mut Env<'_>) {
        let (now, invited) = (env.now, self.invited.len());
        while self.invited.pop_due(now).is_some() {}
        let due = std::iter::from_fn(|| self.sessions.pop_due(now));
        let is_silent = |id: &StrBytes| self.members.get(id).is_some_and(|it| !it.is_excused());
        let silent: Vec<_> = due.filter(is_silent).collect();
        silent.iter().for_each(|id| self.remove(id));
        if let Some(id) = silent.first() {
            self.rebalance(env, &format!("the session of {:?} timed out", id.as_str()));
        } else if self.invited.len() < invited && self.state == State::PreparingRebalance {
            self.rebalance(env, "an invited member did not come");
        }
    }

    fn end_phase(&mut self, env: &mut Env<'_>) {
        if self.state != State::PreparingRebalance {
            let late = self.ids_of(|member| member.owes_sync);
            late.iter().for_each(|id| self.remove(id));
            if let Some(id) = late.first() {
                self.rebalance(env, &format!("{:?} did not ask for its assignment", id.as_str()));
            }
            return;
        }
        match self.gathering.take() {
            Some(Gathering { extension_left, has_newcomer: true }) if !extension_left.is_zero() => {
                let delay = env.config.initial_rebalance_delay.min(extension_left);
                let extension_left = extension_left - delay;
                self.gathering = Some(Gathering { extension_left, has_newcomer: false });
                self.end_phase_at(env.now + delay);
            }
            _ => self.complete_join(env),
        }
    }
}

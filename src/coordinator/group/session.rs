//! SyncGroup, Heartbeat and LeaveGroup.

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{HeartbeatRequest, SyncGroupRequest, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, State};
use super::member::Member;
use super::writes::{Env, Then};
use super::{Activity, Later, Turn};

pub fn refused_sync(error: ResponseError) -> SyncGroupResponse {
    SyncGroupResponse::default().with_error_code(error.code())
}

impl Turn<'_> {
    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
    ) -> Result<Later<SyncGroupResponse>, ResponseError> {
        self.with_group(&request.group_id, |group, env| group.sync(env, request))
            .unwrap_or(Err(ResponseError::UnknownMemberId))
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest) -> Result<(), ResponseError> {
        let beat = |group: &mut Group, env: &mut Env<'_>| {
            group.check_member(&request.member_id, request.group_instance_id.as_ref())?;
            group.check_generation(request.generation_id)?;
            group.renew_session(&request.member_id, env.now);
            match group.state {
                State::PreparingRebalance => Err(ResponseError::RebalanceInProgress),
                _ => Ok(()),
            }
        };
        self.with_group(&request.group_id, beat).unwrap_or(Err(ResponseError::UnknownMemberId))
    }

    /// One result for each of `members`.
    pub fn leave(
        &mut self,
        group_id: &StrBytes,
        members: &[MemberIdentity],
    ) -> Vec<Result<(), ResponseError>> {
        let leave = |group: &mut Group, env: &mut Env<'_>| {
            let before = group.members.len();
            let results = members.iter().map(|member| group.let_go(member)).collect();
            if group.members.len() < before || group.state == State::PreparingRebalance {
                group.rebalance(env, "a member left");
            }
            results
        };
        self.with_group(group_id, leave)
            .unwrap_or_else(|| vec![Err(ResponseError::UnknownMemberId); members.len()])
    }
}

impl Group {
    fn sync(
        &mut self,
        env: &mut Env<'_>,
        request: &SyncGroupRequest,
    ) -> Result<Later<SyncGroupResponse>, ResponseError> {
        let id = &request.member_id;
        self.check_member(id, request.group_instance_id.as_ref())?;
        self.check_generation(request.generation_id)?;
        let differs = |asked: &Option<StrBytes>, actual| asked.is_some() && asked != actual;
        if differs(&request.protocol_type, &self.protocol_type)
            || differs(&request.protocol_name, &self.protocol)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if self.state == State::PreparingRebalance {
            return Err(ResponseError::RebalanceInProgress);
        }
        let (waiter, later) = oneshot::channel();
        let mut member = self.member(id);
        member.answer_sync(refused_sync(ResponseError::RebalanceInProgress));
        (member.syncing, member.owes_sync) = (Some(waiter), false);
        drop(member);
        if self.state == State::Stable {
            self.hand_out_assignment(env, id);
        } else if self.is_leader(id) && self.saving.is_none() {
            self.assign(env, request);
        }
        Ok(later)
    }

    fn assign(&mut self, env: &mut Env<'_>, request: &SyncGroupRequest) {
        self.clear_assignments();
        for share in &request.assignments {
            if let Some(mut member) = self.members.get_mut(&share.member_id) {
                member.assignment = Bytes::copy_from_slice(&share.assignment);
            }
        }
        // Ordinary assignments always fit, or full memory would stop the groups that are there.
        let assigned: usize = self.members.values().map(|member| member.assignment.len()).sum();
        let unusual = assigned.saturating_sub(self.members.len() * Member::OVERHEAD_BYTES);
        match env.check_room(&self.id, Activity::Active, unusual).and_then(|()| env.save(self)) {
            Ok(end) => {
                self.saving = Some(end);
                env.once_replicated(end, Then::Assign(self.id.clone()));
            }
            Err(error) => self.finish_assignment(env, Err(error)),
        }
    }

    pub fn finish_assignment(&mut self, env: &mut Env<'_>, saved: Result<(), ResponseError>) {
        if let Err(error) = saved {
            self.withdraw_assignment(error, env.now);
            return self.rebalance(env, "its assignment could not be stored");
        }
        let sync_deadline = self.phase_ends;
        self.enter(State::Stable, env.now_ms);
        self.phase_ends = sync_deadline;
        for id in self.ids_of(|member| member.syncing.is_some()) {
            self.hand_out_assignment(env, &id);
        }
    }

    fn hand_out_assignment(&mut self, env: &Env<'_>, id: &StrBytes) {
        let response = SyncGroupResponse::default()
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_name(self.protocol.clone())
            .with_assignment(self.member(id).assignment.clone());
        self.member(id).answer_sync(response);
        self.renew_session(id, env.now);
    }

    fn let_go(&mut self, who: &MemberIdentity) -> Result<(), ResponseError> {
        let (id, instance) = (&who.member_id, who.group_instance_id.as_ref());
        if id.is_empty() {
            // An operator names a static member by its instance id alone.
            let id = instance.and_then(|instance| self.instances.get(instance));
            self.remove(&id.ok_or(ResponseError::UnknownMemberId)?.clone());
            return Ok(());
        }
        if !self.invited.contains(id) {
            self.check_member(id, instance)?;
        }
        self.remove(id);
        Ok(())
    }
}

//! Who belongs to a classic group, who leads it, and when each session ends.

use std::collections::BTreeMap;
use std::mem::swap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::JoinGroupResponse;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::protocol::StrBytes;

use super::join::Join;
use super::member::{JoinTerms, Member, refused_join, refused_sync};
use super::members::{MemberMut, Members};
use crate::coordinator::group::PendingReply;
use crate::coordinator::group::deadlines::Deadlines;

/// The session of a member that is not in a generation yet. Its client may have given up.
const NEW_MEMBER_TIMEOUT: Duration = Duration::from_secs(300);
/// Far more than fits in the one record that a group is stored in.
const GROUP_BYTES_MAX: usize = 32 << 20;
/// The first nodes of the trees that hold the members.
const TREES_BYTES: usize = 1920;

#[derive(Debug, Default)]
pub struct Membership {
    members: Members,
    leader: Option<StrBytes>,
    /// When each member is removed, unless it is heard from.
    sessions: Deadlines,
    /// The ids of static members, by instance id.
    instances: BTreeMap<StrBytes, StrBytes>,
    /// Ids that were handed out with MEMBER_ID_REQUIRED, and when they lapse.
    pending: Deadlines,
}

impl Membership {
    /// From a stored group. No session has started yet.
    pub fn restore(
        members: impl IntoIterator<Item = (StrBytes, Member)>,
        leader: Option<StrBytes>,
    ) -> Self {
        let mut restored = Self::default();
        members.into_iter().for_each(|(id, member)| restored.insert(id, member));
        restored.leader = leader.filter(|id| restored.members.contains(id)).or(restored.leader);
        restored
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn leader(&self) -> Option<&StrBytes> {
        self.leader.as_ref()
    }

    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub fn id_of_instance(&self, instance: Option<&StrBytes>) -> Option<&StrBytes> {
        self.instances.get(instance?)
    }

    /// Whether it has no members, and expects none.
    pub fn is_idle(&self) -> bool {
        self.members.is_empty() && self.pending.is_empty()
    }

    pub fn have_all_joined(&self) -> bool {
        self.members.joining() == self.members.len() && self.pending.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        let trees = if self.members.is_empty() { 0 } else { TREES_BYTES };
        let deadlines = self.sessions.memory_bytes() + self.pending.memory_bytes();
        trees + self.members.memory_bytes() + deadlines
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.sessions.next().into_iter().chain(self.pending.next()).min()
    }

    pub fn member(&mut self, id: &StrBytes) -> MemberMut<'_> {
        self.members.get_mut(id).expect("the member was checked")
    }

    pub fn ids_of(&self, chosen: impl Fn(&Member) -> bool) -> Vec<StrBytes> {
        self.members.iter().filter(|(_, member)| chosen(member)).map(|(id, _)| id.clone()).collect()
    }

    pub fn is_leader(&self, id: &StrBytes) -> bool {
        self.leader.as_ref() == Some(id)
    }

    pub fn check_member(
        &self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
    ) -> Result<(), ResponseError> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(ResponseError::UnknownMemberId),
            Some(Some(current)) if current != id => Err(ResponseError::FencedInstanceId),
            _ if self.members.contains(id) => Ok(()),
            _ => Err(ResponseError::UnknownMemberId),
        }
    }

    pub fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.terms.rebalance_timeout).max().unwrap_or_default()
    }

    /// Each member votes for its favourite of those that all support. The leader breaks a tie.
    pub fn elect_protocol(&self) -> Option<StrBytes> {
        let offered = self.members.get(self.leader.as_ref()?)?.terms.protocols.iter();
        let mut votes: Vec<_> = offered
            .filter(|(name, _)| self.members.all_offer(name))
            .map(|(name, _)| (name, 0))
            .collect();
        for member in self.members.values() {
            let mut names = member.terms.protocols.iter().map(|(name, _)| name);
            let favourite = names.find_map(|name| votes.iter().position(|vote| vote.0 == name))?;
            votes[favourite].1 += 1;
        }
        votes.into_iter().rev().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone())
    }

    /// How much more memory the group takes if this join is accepted.
    pub fn growth(&self, id: &StrBytes, join: &Join) -> usize {
        let asked = join.joiner.client_id.len() + join.terms.bytes();
        match self.members.get(id) {
            // A subscription lists what its member owns, which changes with each generation.
            Some(known) => asked.saturating_sub(
                known.client_id.len() + known.terms.bytes().max(Member::OVERHEAD_BYTES),
            ),
            None => Member::OVERHEAD_BYTES + asked + join.instance.as_ref().map_or(0, |i| i.len()),
        }
    }

    pub fn has_room_for(
        &self,
        id: &StrBytes,
        terms: &JoinTerms,
        members_max: usize,
        is_rebalancing: bool,
    ) -> bool {
        let known = self.members.get(id);
        let fits = if is_rebalancing {
            // Counting only those who have joined again lets a group that is too large shrink.
            let has_joined = known.is_some_and(|member| member.joining.is_some());
            self.members.joining() - usize::from(has_joined) < members_max
        } else {
            known.is_some() || self.members.len() < members_max
        };
        let others = self.members.memory_bytes() - known.map_or(0, Member::memory_bytes);
        fits && others + terms.bytes() <= GROUP_BYTES_MAX
    }

    pub fn add_pending(&mut self, id: StrBytes, lapses: Instant) {
        self.pending.set(id, lapses);
    }

    /// Returns whether the id was pending.
    pub fn take_pending(&mut self, id: &StrBytes) -> bool {
        self.pending.remove(id).is_some()
    }

    pub fn add(&mut self, id: StrBytes, join: Join, now: Instant) {
        let member = Member {
            instance: join.instance,
            client_id: join.joiner.client_id,
            client_host: join.joiner.client_host,
            terms: join.terms,
            is_new: true,
            ..Member::default()
        };
        self.sessions.set(id.clone(), now + NEW_MEMBER_TIMEOUT);
        self.insert(id, member);
    }

    fn insert(&mut self, id: StrBytes, member: Member) {
        if let Some(instance) = &member.instance {
            self.instances.insert(instance.clone(), id.clone());
        }
        self.leader.get_or_insert_with(|| id.clone());
        self.members.insert(id, member);
    }

    pub fn remove(&mut self, id: &StrBytes) {
        self.pending.remove(id);
        self.sessions.remove(id);
        let Some(mut member) = self.members.remove(id) else { return };
        member.fail_requests(ResponseError::UnknownMemberId, StrBytes::default());
        if let Some(instance) = &member.instance {
            self.instances.remove(instance);
        }
        if self.is_leader(id) {
            self.leader = self.members.iter().next().map(|(id, _)| id.clone());
        }
        if self.members.is_empty() {
            // An emptied tree keeps its first node.
            self.instances = BTreeMap::new();
        }
    }

    pub fn leave(&mut self, who: &MemberIdentity) -> Result<(), ResponseError> {
        let (id, instance) = (&who.member_id, who.group_instance_id.as_ref());
        if id.is_empty() {
            // An operator names a static member by its instance id alone.
            let id = self.id_of_instance(instance);
            self.remove(&id.ok_or(ResponseError::UnknownMemberId)?.clone());
            return Ok(());
        }
        if !self.pending.contains(id) {
            self.check_member(id, instance)?;
        }
        self.remove(id);
        Ok(())
    }

    /// Returns the ids of those that it removed.
    pub fn remove_all(&mut self, chosen: impl Fn(&Member) -> bool) -> Vec<StrBytes> {
        let ids = self.ids_of(chosen);
        ids.iter().for_each(|id| self.remove(id));
        ids
    }

    /// Gives a static member a new id, and swaps its client and terms with those in `join`. A
    /// second call with the ids reversed undoes it.
    pub fn swap_static(&mut self, from: &StrBytes, to: &StrBytes, join: &mut Join) {
        let mut member = self.members.remove(from).expect("every instance has a member");
        swap(&mut member.terms, &mut join.terms);
        swap(&mut member.client_id, &mut join.joiner.client_id);
        swap(&mut member.client_host, &mut join.joiner.client_host);
        self.leader.take_if(|leader| leader == from);
        if let Some(deadline) = self.sessions.remove(from) {
            self.sessions.set(to.clone(), deadline);
        }
        self.insert(to.clone(), member);
    }

    /// Holds a member's JoinGroup request, in place of any earlier one.
    pub fn hold_join(&mut self, id: &StrBytes) -> PendingReply<JoinGroupResponse> {
        let (mut member, (sender, reply)) = (self.member(id), oneshot::channel());
        member.answer_join(refused_join(ResponseError::RebalanceInProgress, id.clone()));
        member.joining = Some(sender);
        reply
    }

    /// Ends the joining phase. Returns false if there are members, but none has joined to lead them.
    pub fn settle_leader(&mut self) -> bool {
        // A static member keeps its place until its session ends.
        self.remove_all(|member| member.joining.is_none() && member.instance.is_none());
        let joined = self.ids_of(|member| member.joining.is_some());
        if joined.is_empty() && !self.members.is_empty() {
            return false;
        }
        if !joined.iter().any(|id| self.is_leader(id)) {
            self.leader = joined.into_iter().next();
        }
        true
    }

    pub fn renew_session(&mut self, id: &StrBytes, now: Instant) {
        if let Some((id, member)) = self.members.entry(id) {
            let deadline = now + member.terms.session_timeout;
            self.sessions.set(id.clone(), deadline);
        }
    }

    /// Removes pending ids and members whose time is up, and returns the members' ids.
    pub fn expire(&mut self, now: Instant) -> Vec<StrBytes> {
        while self.pending.pop_due(now).is_some() {}
        let due = std::iter::from_fn(|| self.sessions.pop_due(now));
        let is_silent =
            |id: &StrBytes| self.members.get(id).is_some_and(|it| !it.is_exempt_from_heartbeats());
        let silent: Vec<_> = due.filter(is_silent).collect();
        silent.iter().for_each(|id| self.remove(id));
        silent
    }

    /// Replaces all assignments. Returns by how many bytes they exceed ordinary ones.
    pub fn assign(&mut self, assignments: &[SyncGroupRequestAssignment]) -> usize {
        self.clear_assignments();
        for share in assignments {
            if let Some(mut member) = self.members.get_mut(&share.member_id) {
                member.assignment = Bytes::copy_from_slice(&share.assignment);
            }
        }
        let assigned: usize = self.members.values().map(|member| member.assignment.len()).sum();
        assigned.saturating_sub(self.members.len() * Member::OVERHEAD_BYTES)
    }

    pub fn withdraw_assignment(&mut self, error: ResponseError, now: Instant) {
        self.clear_assignments();
        for id in self.ids_of(|member| member.syncing.is_some()) {
            self.member(&id).answer_sync(refused_sync(error));
            self.renew_session(&id, now);
        }
    }

    fn clear_assignments(&mut self) {
        for id in self.ids_of(|member| !member.assignment.is_empty()) {
            self.member(&id).assignment = Bytes::new();
        }
    }
}

//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup for the classic members of a `consumer` group.
//!
//! Such a member's generation is its own epoch, and it never leads. A heartbeat tells it to join
//! again when it has a step to take. Its join reports what it owns, and its sync fetches the result.

use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::ConsumerGroup;
use super::assignment::{Owned, Progress, by_topic};
use super::member::{Member, Profile};
use super::subscriptions::Subscription;
use crate::coordinator::group::PendingReply;
use crate::coordinator::group::catalog::Catalog;
use crate::coordinator::group::classic::{Join, JoinTerms, refuse_join};
use crate::coordinator::group::env::{Env, OnCommit};
use crate::ids::PartitionId;
use crate::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE};
use crate::wire::member_epoch::JOINING;

/// Leaves out the partitions that do not exist.
pub(super) fn partition_ids(named: Option<Assignment>, catalog: &dyn Catalog) -> Owned {
    let mut ids = Owned::new();
    for (name, indexes) in named.unwrap_or_default() {
        let Some(&topic) = catalog.topic_ids().get(&*name) else { continue };
        let existing = 0..catalog.partition_count(topic);
        let indexes = indexes.into_iter().filter(|index| existing.contains(index));
        ids.extend(indexes.map(|index| PartitionId { topic, index }));
    }
    ids
}

/// What a consumer with these terms reads, and what it owns. `None` if that cannot be told.
pub(super) fn read_terms(
    terms: &JoinTerms,
    catalog: &dyn Catalog,
) -> Option<(Rc<Subscription>, Owned)> {
    let (_, metadata) = terms.protocols.first()?;
    let names = consumer_protocol::subscribed_topics(metadata)?;
    let owned = partition_ids(consumer_protocol::owned_partitions(metadata), catalog);
    Some((Rc::new(Subscription::new(&names, "")), owned))
}

/// The member's partitions, as a classic leader would send them.
pub(super) fn classic_assignment(member: &Member, env: &Env<'_>) -> Bytes {
    let topics = by_topic(member.assignment.assigned.keys()).into_iter();
    let named = |(id, indexes)| Some((env.context.topic_name(id)?.to_string(), indexes));
    consumer_protocol::assignment(topics.filter_map(named).collect())
}

pub fn join(
    group: &mut ConsumerGroup,
    env: &mut Env<'_>,
    catalog: &dyn Catalog,
    id: &StrBytes,
    join: Join,
) -> PendingReply<JoinGroupResponse> {
    let mut offered = join.terms.protocols.iter().map(|(name, _)| name);
    let protocol = offered.find(|name| group.members.do_all_classic_offer(name)).cloned();
    let read = read_terms(&join.terms, catalog).filter(|_| &*join.protocol_type == PROTOCOL_TYPE);
    let Some((protocol, (subscription, owned))) = protocol.zip(read) else {
        return refuse_join(InconsistentGroupProtocol, &StrBytes::new());
    };
    let is_new = id.is_empty();
    let own_id = if is_new { join.new_member_id(env.context.random_id()) } else { id.clone() };
    if is_new && join.must_ask_for_id() {
        return refuse_join(MemberIdRequired, &own_id);
    }
    let Join { joiner, instance, terms, .. } = join;
    let (client_id, client_host) = (joiner.client_id, joiner.client_host);
    let profile =
        Profile { instance, client_id, client_host, subscription, terms, ..Profile::default() };
    let admit = || {
        if !is_new && profile.instance.is_some() {
            group.members.find(id, profile.instance.as_ref())?;
        }
        let id = group.admit(env, &own_id, profile)?;
        group.renew_session(&id, env.now);
        group.update_targets(env, catalog);
        // A new process reads nothing, whatever its assignor remembers.
        let is_starting = group.member(&id).assignment.epoch <= JOINING;
        group.reconcile(env, &id, Some(&if is_starting { Owned::new() } else { owned }))?;
        group.rebalances.remove(&id);
        group.await_rebalance(&id, env.now);
        Ok(id)
    };
    let id = match admit() {
        Ok(id) => id,
        Err(error) => return refuse_join(error, &StrBytes::new()),
    };
    let member = group.member(&id);
    let response = JoinGroupResponse::default()
        .with_generation_id(member.assignment.epoch)
        .with_protocol_type(Some(PROTOCOL_TYPE.into()))
        .with_protocol_name(Some(protocol))
        .with_member_id(id);
    env.answer_at(member.written, response, OnCommit::Joined)
}

/// Returns the group's own copy of the id.
fn check_member(
    group: &ConsumerGroup,
    (id, instance): (&StrBytes, &Option<StrBytes>),
    generation: i32,
) -> Result<StrBytes, ResponseError> {
    let (id, member) = group.members.find(id, instance.as_ref())?;
    if !member.profile.is_classic() {
        return Err(UnknownMemberId);
    }
    group.check_epoch(id, generation).map(|()| id.clone())
}

pub fn sync(
    group: &mut ConsumerGroup,
    env: &mut Env<'_>,
    request: &SyncGroupRequest,
) -> Result<PendingReply<SyncGroupResponse>, ResponseError> {
    let who = (&request.member_id, &request.group_instance_id);
    let id = check_member(group, who, request.generation_id)?;
    let Member { profile, assignment, .. } = group.member(&id);
    if request.protocol_type.as_deref().is_some_and(|name| name != PROTOCOL_TYPE)
        || request.protocol_name.as_ref().is_some_and(|it| profile.terms.metadata(it).is_none())
    {
        return Err(InconsistentGroupProtocol);
    }
    // One that must revoke learns from this answer which partitions those are.
    let must_revoke = assignment.progress == Progress::Unrevoked;
    if assignment.epoch != group.target.epoch && !must_revoke {
        group.await_rebalance(&id, env.now);
        return Err(RebalanceInProgress);
    }
    if !must_revoke {
        group.rebalances.remove(&id);
    }
    group.renew_session(&id, env.now);
    let member = group.member(&id);
    let response = SyncGroupResponse::default()
        .with_protocol_type(request.protocol_type.clone())
        .with_protocol_name(request.protocol_name.clone())
        .with_assignment(classic_assignment(member, env));
    Ok(env.answer_at(member.written, response, OnCommit::Synced))
}

pub fn heartbeat(
    group: &mut ConsumerGroup,
    env: &mut Env<'_>,
    catalog: &dyn Catalog,
    request: &HeartbeatRequest,
) -> Result<(), ResponseError> {
    let who = (&request.member_id, &request.group_instance_id);
    let id = check_member(group, who, request.generation_id)?;
    group.renew_session(&id, env.now);
    group.update_targets(env, catalog);
    let Member { assignment, target, .. } = group.member(&id);
    // Each join stops an eager member, so it is called only once all that it waits for is free.
    let is_ready = |it| assignment.assigned.contains_key(it) || group.members.is_free(it);
    let has_step = match assignment.progress {
        _ if assignment.epoch != group.target.epoch => true,
        Progress::Stable => false,
        Progress::Unrevoked => true,
        Progress::Unreleased => target.iter().all(is_ready),
    };
    if has_step {
        group.await_rebalance(&id, env.now);
        return Err(RebalanceInProgress);
    }
    Ok(())
}

/// An operator may remove a member of either protocol this way, and a static one by its instance.
pub fn leave(
    group: &mut ConsumerGroup,
    env: &mut Env<'_>,
    who: &MemberIdentity,
) -> Result<(), ResponseError> {
    let instance = who.group_instance_id.as_ref();
    let of_instance = group.members.id_of_instance(instance).filter(|_| who.member_id.is_empty());
    let id = group.members.find(of_instance.unwrap_or(&who.member_id), instance)?.0.clone();
    group.remove(env, &id, "it left").map(drop)
}

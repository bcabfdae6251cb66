//! The requests that a group coordinator serves.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse,
    ListGroupsRequest, OffsetCommitRequest, SyncGroupRequest, SyncGroupResponse,
    TxnOffsetCommitRequest, consumer_group_describe_response,
};
use kafka_protocol::protocol::StrBytes;

use super::PendingReply;
use super::accepted::Accepted;
use super::any::AnyGroup;
use super::catalog::Catalog;
use super::classic::{Group, Join, Joiner, State, refuse_join};
use super::consumer::heartbeat::{self, Beat, Refused};
use super::consumer::{ConsumerGroup, classic_members, conversion, describe};
use super::env::{Env, Written};
use super::offsets::{Committed, TopicPartition};
use super::share::ShareTurn;
use super::store::GroupStore;
use super::transactional::pending_bytes;
use crate::coordinator::Activity;
use crate::ids::Offset;
use crate::wire::marker::Marker;

const GROUP_ID_NOT_FOUND_FROM: i16 = 9;
/// Commits are refused while this many offsets wait for replicas, as they do when those stall.
const UNREPLICATED_MAX: usize = 100_000;
const UNREPLICATED_BYTES_MAX: usize = 32 << 20;

/// A request that was accepted as a whole.
pub struct Commit {
    /// For each partition, in the request's order.
    pub results: Vec<Result<(), ResponseError>>,
    pub written: Written,
}

/// How a group that does not exist is described.
pub fn dead_group(id: GroupId) -> DescribedGroup {
    DescribedGroup::default().with_group_id(id).with_group_state("Dead".into())
}

/// An empty filter lets everything through.
fn passes<'a>(mut filter: impl ExactSizeIterator<Item = &'a str>, name: &str) -> bool {
    filter.len() == 0 || filter.any(|wanted| wanted.eq_ignore_ascii_case(name))
}

/// A coordinator at one instant, ready for requests.
pub struct Turn<'a> {
    store: &'a mut GroupStore,
    env: Env<'a>,
}

impl<'a> Turn<'a> {
    pub(super) fn new(store: &'a mut GroupStore, env: Env<'a>) -> Self {
        Self { store, env }
    }

    /// For the caller to insert once the log has a record of it.
    fn new_group(&self, id: &str, kind: Activity) -> Result<Group, ResponseError> {
        Ok(Group::new(self.env.admit_group(id, kind)?, Some(self.env.now_ms)))
    }

    pub fn shares(&mut self) -> ShareTurn<'_, 'a> {
        ShareTurn { store: self.store, env: &mut self.env }
    }

    pub fn join(
        &mut self,
        joiner: Joiner,
        request: &JoinGroupRequest,
        catalog: &dyn Catalog,
    ) -> PendingReply<JoinGroupResponse> {
        let (group_id, id) = (&request.group_id.0, &request.member_id);
        let Some(join) = Join::new(joiner, request) else {
            return refuse_join(ResponseError::InvalidRequest, id);
        };
        if id.is_empty()
            && let Err(error) = self.open_to_classic(group_id)
        {
            return refuse_join(error, id);
        }
        let reply = self.serve(group_id, |group, env| match group {
            AnyGroup::Classic(group) => group.join(env, id, join),
            AnyGroup::Consumer(it) if it.is_empty() => {
                refuse_join(ResponseError::UnknownMemberId, id)
            }
            AnyGroup::Consumer(group) => classic_members::join(group, env, catalog, id, join),
            AnyGroup::Share(_) => refuse_join(ResponseError::InconsistentGroupProtocol, id),
        });
        reply.unwrap_or_else(|| refuse_join(ResponseError::UnknownMemberId, id))
    }

    /// Creates a classic group, unless there is one or a `consumer` group with members.
    fn open_to_classic(&mut self, id: &StrBytes) -> Result<(), ResponseError> {
        let unused = match self.store.groups().get(id) {
            None => None,
            Some(AnyGroup::Consumer(group)) if group.is_empty() => Some(group),
            Some(_) => return Ok(()),
        };
        let group = self.new_group(id, Activity::Active)?;
        match unused {
            Some(unused) => conversion::replace(unused, &mut self.env, &group)?,
            None => drop(self.env.save(&group)?),
        }
        self.store.insert(AnyGroup::Classic(group));
        Ok(())
    }

    /// Runs a member's request. `None` if there is no such group.
    fn serve<T>(
        &mut self,
        id: &StrBytes,
        request: impl FnOnce(&mut AnyGroup, &mut Env<'_>) -> T,
    ) -> Option<T> {
        self.store.update(id, |group| {
            let result = request(group, &mut self.env);
            group.downgrade_if_due(&mut self.env);
            result
        })
    }

    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
    ) -> Result<PendingReply<SyncGroupResponse>, ResponseError> {
        let reply = self.serve(&request.group_id, |group, env| match group {
            AnyGroup::Classic(group) => group.sync(env, request),
            AnyGroup::Consumer(group) => classic_members::sync(group, env, request),
            AnyGroup::Share(_) => Err(ResponseError::UnknownMemberId),
        });
        reply.unwrap_or(Err(ResponseError::UnknownMemberId))
    }

    pub fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        catalog: &dyn Catalog,
    ) -> Result<(), ResponseError> {
        let result = self.store.update(&request.group_id, |group| match group {
            AnyGroup::Classic(group) => group.heartbeat(request, self.env.now),
            AnyGroup::Consumer(it) => {
                classic_members::heartbeat(it, &mut self.env, catalog, request)
            }
            AnyGroup::Share(_) => Err(ResponseError::UnknownMemberId),
        });
        result.unwrap_or(Err(ResponseError::UnknownMemberId))
    }

    /// One result for each of `members`.
    pub fn leave(
        &mut self,
        group_id: &StrBytes,
        members: &[MemberIdentity],
    ) -> Vec<Result<(), ResponseError>> {
        let results = self.serve(group_id, |group, env| match group {
            AnyGroup::Classic(group) => Some(group.leave(env, members)),
            AnyGroup::Consumer(group) => {
                Some(members.iter().map(|who| classic_members::leave(group, env, who)).collect())
            }
            AnyGroup::Share(_) => None,
        });
        results
            .flatten()
            .unwrap_or_else(|| vec![Err(ResponseError::UnknownMemberId); members.len()])
    }

    /// The request must have passed [`heartbeat::check_heartbeat`].
    pub fn consumer_heartbeat(
        &mut self,
        sender: Joiner,
        request: &ConsumerGroupHeartbeatRequest,
        catalog: &dyn Catalog,
    ) -> Result<Beat, Refused> {
        let (id, sender, joins) =
            (&request.group_id.0, sender.clipped(), request.member_epoch == 0);
        let beat = |group: &mut ConsumerGroup, env: &mut Env<'_>| {
            heartbeat::serve(group, env, catalog, &sender, request)
        };
        if joins && self.store.groups().get(id).is_none() {
            let id = self.new_group(id, Activity::Active)?.id().clone();
            let mut group = ConsumerGroup::new(id, self.env.now_ms);
            let result = beat(&mut group, &mut self.env);
            if !group.is_empty() {
                self.store.insert(AnyGroup::Consumer(group.into()));
            }
            return result;
        }
        let convert_and_beat = |group: &mut AnyGroup, env: &mut Env<'_>| {
            if let Some(classic) = group.as_classic().filter(|_| joins) {
                let converted = conversion::upgrade(classic, env, catalog, &sender, request)?;
                *group = AnyGroup::Consumer(converted.into());
            }
            match group {
                AnyGroup::Consumer(group) => beat(group, env),
                _ => Err(ResponseError::GroupIdNotFound.into()),
            }
        };
        self.serve(id, convert_and_beat).unwrap_or(Err(ResponseError::GroupIdNotFound.into()))
    }

    /// A member of a `consumer` group names itself when it asks for offsets.
    pub fn check_reader(
        &self,
        group: &StrBytes,
        (member, epoch): (Option<&StrBytes>, i32),
    ) -> Result<(), ResponseError> {
        match self.store.groups().get(group) {
            Some(AnyGroup::Consumer(group)) if member.is_some() || epoch >= 0 => {
                group.check_epoch(member.ok_or(ResponseError::UnknownMemberId)?, epoch)
            }
            _ => Ok(()),
        }
    }

    /// The request's partitions must exist.
    pub fn commit(
        &mut self,
        version: i16,
        request: &OffsetCommitRequest,
    ) -> Result<Commit, ResponseError> {
        let checked = self.store.update(&request.group_id, |group| {
            group.accept_commit(version, request, &self.env)?;
            Ok::<_, ResponseError>((group.id().clone(), group.activity()))
        });
        let ((id, activity), created) = match checked {
            Some(checked) => (checked?, None),
            None if request.generation_id_or_member_epoch < 0 => {
                let group = self.new_group(&request.group_id, Activity::Idle)?;
                ((group.id().clone(), Activity::Idle), Some(group))
            }
            None if version >= GROUP_ID_NOT_FOUND_FROM => {
                return Err(ResponseError::GroupIdNotFound);
            }
            None => return Err(ResponseError::IllegalGeneration),
        };
        self.check_backlog(&id)?;
        let retention_ms = request.retention_time_ms;
        let expire_ms = (retention_ms != -1).then(|| self.env.now_ms.saturating_add(retention_ms));
        let Accepted { results, changes } = Accepted::of_commit(&self.env, request, expire_ms);
        self.env.check_room(&id, activity, self.store.offsets().growth(&id, &changes))?;
        let has_changes = !changes.is_empty();
        let end = has_changes
            .then(|| self.store.write_offsets(&mut self.env, &id, changes))
            .transpose()?;
        Ok(self.finish_commit(results, end, created))
    }

    /// As [`Self::commit`], for offsets that take effect with the producer's commit marker. The
    /// caller has checked that the transaction includes this partition of the offsets topic.
    pub fn commit_in_transaction(
        &mut self,
        request: &TxnOffsetCommitRequest,
    ) -> Result<Commit, ResponseError> {
        let (id, created) = match self.store.groups().get(&request.group_id) {
            Some(group) => (
                group
                    .check_transactional_commit(request, &self.env)
                    .map(|()| group.id().clone())?,
                None,
            ),
            None if request.generation_id_or_member_epoch < 0 => {
                let group = self.new_group(&request.group_id, Activity::Idle)?;
                (group.id().clone(), Some(group))
            }
            None => return Err(ResponseError::GroupIdNotFound),
        };
        self.check_backlog(&id)?;
        let Accepted { results, changes } = Accepted::of_transaction(&self.env, request);
        // A marker cannot be refused, so the room that the offsets will take then is checked now.
        let activity = self.store.groups().get(&id).map_or(Activity::Idle, AnyGroup::activity);
        self.env.check_room(&id, activity, self.store.offsets().growth(&id, &changes))?;
        self.env.check_room(&id, Activity::Active, pending_bytes(&changes))?;
        let (has_changes, producer) =
            (!changes.is_empty(), (request.producer_id.0, request.producer_epoch));
        let end = has_changes
            .then(|| self.store.write_in_transaction(&mut self.env, producer, &id, changes))
            .transpose()?;
        Ok(self.finish_commit(results, end, created))
    }

    /// Appends a marker that the partition has admitted. An error is the log's own.
    pub fn end_transaction(&mut self, marker: Marker) -> Result<Written, ResponseError> {
        let end = self.env.context.append(marker.to_batch(self.env.now_ms))?;
        self.store.on_marker(marker, end);
        Ok(self.env.written(Some(end)))
    }

    fn check_backlog(&self, id: &str) -> Result<(), ResponseError> {
        if self.store.offsets().unreplicated() >= UNREPLICATED_MAX
            || self.store.offsets().unreplicated_bytes() >= UNREPLICATED_BYTES_MAX
        {
            self.env.warn_of(id, "too many offsets wait to be stored; check the disks and the other brokers, or commit less often");
            return Err(ResponseError::CoordinatorNotAvailable);
        }
        Ok(())
    }

    /// `end` is that of the commit's batch, if it had one.
    fn finish_commit(
        &mut self,
        results: Vec<Result<(), ResponseError>>,
        end: Option<Offset>,
        created: Option<Group>,
    ) -> Commit {
        if let Some(group) = created.filter(|_| end.is_some()) {
            self.store.insert(AnyGroup::Classic(group));
        }
        Commit { results, written: self.env.written(end) }
    }

    /// Whether a transaction may yet change what [`Self::offset`] returns.
    pub fn is_unstable(&self, group: &StrBytes, partition: &TopicPartition) -> bool {
        self.store.transactional().is_unstable(group, partition)
    }

    pub fn offset(&self, group: &StrBytes, partition: &TopicPartition) -> Option<&Committed> {
        let committed = self.store.offsets().get(group, partition)?;
        self.is_current(partition, committed).then_some(committed)
    }

    /// By topic and partition.
    pub fn offsets(&self, group: &StrBytes) -> impl Iterator<Item = (TopicPartition, &Committed)> {
        let all = self.store.offsets().replicated(group);
        all.filter(|(partition, committed)| self.is_current(partition, committed))
    }

    fn is_current(&self, (topic, _): &TopicPartition, committed: &Committed) -> bool {
        committed.is_current(self.env.context.topic_id(topic))
    }

    /// Fails if this offset of the group's is unknown, or without a partition, if any is.
    pub fn check_known(
        &self,
        group: &StrBytes,
        partition: Option<&TopicPartition>,
    ) -> Result<(), ResponseError> {
        self.store.check_known(&self.env, group, partition)
    }

    pub fn delete_offsets(
        &mut self,
        group_id: &StrBytes,
        partitions: &[TopicPartition],
    ) -> Result<Commit, ResponseError> {
        let group =
            self.store.groups().get(group_id).filter(|it| !matches!(it, AnyGroup::Share(_)));
        let group = group.ok_or(ResponseError::GroupIdNotFound)?;
        if !group.is_empty() && !group.is_of_consumers() {
            return Err(ResponseError::NonEmptyGroup);
        }
        let (id, logged) = (group.id().clone(), self.store.logged_partitions(group_id));
        let mut deleted = BTreeSet::new();
        let check = |partition: &TopicPartition| {
            if group.is_subscribed_to(&partition.0) {
                return Err(ResponseError::GroupSubscribedToTopic);
            }
            deleted.extend(logged.get(partition).cloned());
            Ok(())
        };
        let results = partitions.iter().map(check).collect();
        let end = self.store.delete_offsets(&mut self.env, &id, deleted)?;
        Ok(Commit { results, written: self.env.written(end) })
    }

    pub fn list(&self, request: &ListGroupsRequest) -> Vec<ListedGroup> {
        // Judged once for each state and type, since the filters may be long.
        let mut verdicts = BTreeMap::new();
        let is_wanted = |listed: &ListedGroup| {
            let (state, kind) = (&listed.group_state, &listed.group_type);
            *verdicts.entry((state.clone(), kind.clone())).or_insert_with(|| {
                passes(request.states_filter.iter().map(|name| name.trim()), state)
                    && passes(request.types_filter.iter().map(StrBytes::as_str), kind)
            })
        };
        self.store.groups().iter().map(AnyGroup::listed).filter(is_wanted).collect()
    }

    /// `None` unless it is a `consumer` group.
    pub fn describe_consumer(
        &self,
        id: &StrBytes,
    ) -> Option<consumer_group_describe_response::DescribedGroup> {
        let AnyGroup::Consumer(group) = self.store.groups().get(id)? else { return None };
        Some(describe::describe(group, &self.env))
    }

    /// `None` unless it is a classic group. Subscriptions are shown only while it has settled on a
    /// protocol.
    pub fn describe(&self, id: &StrBytes) -> Option<DescribedGroup> {
        let AnyGroup::Classic(group) = self.store.groups().get(id)? else { return None };
        let is_stable = group.state() == State::Stable;
        let members = group.membership().members().iter().map(|(id, member)| {
            let described = DescribedGroupMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(member.instance.clone())
                .with_client_id(member.client_id.clone())
                .with_client_host(member.client_host.clone())
                .with_member_assignment(member.assignment.clone());
            if !is_stable {
                return described;
            }
            described.with_member_metadata(group.generation().metadata_of(member))
        });
        let described = DescribedGroup::default()
            .with_group_id(GroupId(group.id().clone()))
            .with_group_state(group.state().name().into())
            .with_protocol_type(group.generation().protocol_type().cloned().unwrap_or_default())
            .with_protocol_data(
                group.generation().protocol().cloned().filter(|_| is_stable).unwrap_or_default(),
            )
            .with_members(members.collect());
        Some(described)
    }

    pub fn delete(&mut self, id: &StrBytes) -> Result<Written, ResponseError> {
        let group = self.store.groups().get(id).ok_or(ResponseError::GroupIdNotFound)?;
        if !group.is_empty() {
            return Err(ResponseError::NonEmptyGroup);
        }
        let id = group.id().clone();
        let end = self.store.delete_group(&mut self.env, &id)?;
        Ok(self.env.written(Some(end)))
    }

    /// Appends every group and its last readable offsets again. Once they are replicated, the log
    /// before them may be deleted.
    pub fn write_all_again(&mut self) -> Result<Written, ResponseError> {
        let end = self.store.write_all_again(&mut self.env)?;
        Ok(self.env.written(end))
    }

    /// The damaged records have been deleted.
    pub fn forget_damage(&mut self) {
        self.store.forget_damage();
    }
}

//! The requests that a group coordinator serves for share groups.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError::{self, GroupIdNotFound, NonEmptyGroup};
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::protocol::StrBytes;

use super::records::damage_key;
use super::{ShareGroup, Sizes};
use crate::coordinator::Activity;
use crate::coordinator::group::any::AnyGroup;
use crate::coordinator::group::catalog::Catalog;
use crate::coordinator::group::classic::Joiner;
use crate::coordinator::group::consumer::heartbeat::{self, Beat, Refused};
use crate::coordinator::group::consumer::records::write_whole;
use crate::coordinator::group::consumer::{ConsumerGroup, describe};
use crate::coordinator::group::env::{Env, Written};
use crate::coordinator::group::store::GroupStore;
use crate::coordinator::share::Window;
use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};
use crate::wire::share_state::{StateReply, StateRequest};

/// How far a group is in a partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub start: Offset,
    pub leader_epoch: LeaderEpoch,
    end: Offset,
    unfinished: i64,
}

impl Position {
    /// How many offsets below `log_end` are not finished.
    pub fn lag(&self, log_end: Offset) -> i64 {
        self.unfinished + (log_end - self.end).max(0)
    }
}

/// Each answer may be given once its [`Written`] is.
pub struct ShareTurn<'t, 'a> {
    pub(in crate::coordinator::group) store: &'t mut GroupStore,
    pub(in crate::coordinator::group) env: &'t mut Env<'a>,
}

impl ShareTurn<'_, '_> {
    fn group(&self, id: &StrBytes) -> Result<&ShareGroup, ResponseError> {
        match self.store.groups().get(id) {
            Some(AnyGroup::Share(group)) => Ok(group),
            _ => Err(GroupIdNotFound),
        }
    }

    fn update<T>(
        &mut self,
        id: &StrBytes,
        change: impl FnOnce(&mut ShareGroup, &mut Env<'_>) -> Result<T, ResponseError>,
    ) -> Result<(T, Written), ResponseError> {
        let changed = self.store.update_share(id, |it| Ok((change(it, self.env)?, it.written)));
        let (result, end) = changed.unwrap_or(Err(GroupIdNotFound))?;
        Ok((result, self.env.replicated_to(end)))
    }

    fn new_members(&self, id: &str, kind: Activity) -> Result<ConsumerGroup, ResponseError> {
        Ok(ConsumerGroup::sharing(self.env.admit_group(id, kind)?, self.env.now_ms))
    }

    fn insert(&mut self, members: ConsumerGroup) {
        self.store.insert(AnyGroup::Share(ShareGroup::new(members, BTreeMap::new()).into()));
    }

    /// Takes a ShareGroupHeartbeat in the form of a member that owns nothing.
    pub fn heartbeat(
        &mut self,
        sender: Joiner,
        request: &ConsumerGroupHeartbeatRequest,
        catalog: &dyn Catalog,
    ) -> Result<Beat, Refused> {
        let (id, sender) = (&request.group_id.0, sender.clipped());
        if request.member_epoch == 0 && self.store.groups().get(id).is_none() {
            let mut members = self.new_members(id, Activity::Active)?;
            let beat = heartbeat::serve(&mut members, self.env, catalog, &sender, request);
            if !members.is_empty() {
                self.insert(members);
            }
            return beat;
        }
        let beat = self.store.update_share(id, |group| {
            heartbeat::serve(&mut group.members, self.env, catalog, &sender, request)
        });
        let why = "No share group has this id. A group of another type may be using it.";
        beat.unwrap_or(Err(Refused(GroupIdNotFound, why.into())))
    }

    pub fn describe(&self, id: &StrBytes) -> Option<DescribedGroup> {
        Some(describe::describe(&self.group(id).ok()?.members, self.env))
    }

    /// Loads and stores state for the leaders of partitions. Gives one reply for each request.
    pub fn serve_leader(
        &mut self,
        id: &StrBytes,
        requests: &[StateRequest],
        sizes: Sizes<'_>,
    ) -> Result<(Vec<StateReply>, Written), ResponseError> {
        let is_damaged = !self.store.offsets().unknown.is_empty();
        let check = |it: &StateRequest| match is_damaged {
            true => self.store.check_known(self.env, id, Some(&damage_key(it.partition))),
            false => Ok(()),
        };
        let checks: Vec<_> = requests.iter().map(check).collect();
        let requests = requests.iter().zip(checks).map(|(request, check)| check.map(|()| request));
        self.update(id, |group, env| group.serve(env, requests, sizes))
    }

    /// A partition in which the group has yet to find its start has `None`.
    pub fn positions(
        &mut self,
        id: &StrBytes,
    ) -> Result<(BTreeMap<PartitionId, Option<Position>>, Written), ResponseError> {
        self.store.check_known(self.env, id, None)?;
        self.update(id, |group, _| {
            let each = group.partitions.iter().map(|(&id, stored)| {
                let position =
                    Window::restore(&stored.state.snapshot).map(|(window, _)| Position {
                        start: window.start(),
                        leader_epoch: stored.leader_epoch,
                        end: window.end(),
                        unfinished: window.unfinished(),
                    });
                (id, position)
            });
            Ok(each.collect())
        })
    }

    /// Creates the group if there is none.
    pub fn alter_offsets(
        &mut self,
        id: &StrBytes,
        starts: &[(PartitionId, Offset)],
        sizes: Sizes<'_>,
    ) -> Result<Written, ResponseError> {
        if self.store.groups().get(id).is_none() {
            let members = self.new_members(id, Activity::Idle)?;
            write_whole(&members, self.env, [])?;
            self.insert(members);
        }
        let id = self.empty_group(id)?.members.id().clone();
        let ((), written) = self.update(&id, |group, env| group.reset(env, starts, sizes))?;
        starts
            .iter()
            .for_each(|&(partition, _)| self.store.mark_known(&id, &damage_key(partition)));
        Ok(written)
    }

    /// Gives those of `topics` that had any.
    pub fn delete_offsets(
        &mut self,
        id: &StrBytes,
        topics: &BTreeSet<TopicId>,
    ) -> Result<(BTreeSet<TopicId>, Written), ResponseError> {
        let read = self.empty_group(id)?.partitions.keys().map(|id| id.topic);
        let found = read.filter(|topic| topics.contains(topic)).collect();
        self.update(id, |group, env| {
            group.delete_where(env, |_, id| topics.contains(&id.topic)).map(|()| found)
        })
    }

    fn empty_group(&self, id: &StrBytes) -> Result<&ShareGroup, ResponseError> {
        Some(self.group(id)?).filter(|group| group.members.is_empty()).ok_or(NonEmptyGroup)
    }
}

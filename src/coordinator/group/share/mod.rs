//! A share group (KIP-932): its members, and what the partitions' leaders have stored for it.
//!
//! Its members are those of a `consumer` group that shares partitions and so revokes none. What is
//! stored for a partition is a snapshot of its [`Window`], which each write replaces.

pub(super) mod records;
mod turn;

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;

pub use self::turn::{Position, ShareTurn};
use super::consumer::ConsumerGroup;
use super::consumer::records::write_whole;
use super::env::Env;
use crate::coordinator::Activity;
use crate::coordinator::share::Window;
use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};
use crate::wire::share_state::{CALL_BYTES, State, StateReply, StateRequest};

/// A partition's place in a tree that is half full.
const PARTITION_BYTES: usize = 192;
/// Every snapshot counts as this large, so that a load takes the room for usual writes.
const SNAPSHOT_BYTES_MIN: usize = 128;

#[derive(Clone, Debug, Default)]
pub(super) struct Stored {
    /// Of the last leader to load it.
    leader_epoch: LeaderEpoch,
    /// How many partitions the topic had when the group took it up.
    first_size: i32,
    state: State,
}

impl Stored {
    fn memory_bytes(&self) -> usize {
        PARTITION_BYTES + self.state.snapshot.len().max(SNAPSHOT_BYTES_MIN)
    }
}

type Change = (PartitionId, Option<Stored>);
/// Gives a topic's present number of partitions.
type Sizes<'a> = &'a dyn Fn(TopicId) -> i32;

pub(super) struct ShareGroup {
    pub members: ConsumerGroup,
    partitions: BTreeMap<PartitionId, Stored>,
    bytes: usize,
    /// The end of the last record of a partition.
    written: Offset,
}

impl ShareGroup {
    pub fn new(members: ConsumerGroup, partitions: BTreeMap<PartitionId, Stored>) -> Self {
        let bytes = partitions.values().map(Stored::memory_bytes).sum();
        Self { members, partitions, bytes, written: 0 }
    }

    pub fn memory_bytes(&self) -> usize {
        self.members.memory_bytes() + self.bytes
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.len()
    }

    fn growth(&self, (id, new): &Change) -> usize {
        let bytes = |stored: Option<&Stored>| stored.map_or(0, Stored::memory_bytes);
        bytes(new.as_ref()).saturating_sub(bytes(self.partitions.get(id)))
    }

    fn check_room(&self, env: &Env<'_>, bytes: usize) -> Result<(), ResponseError> {
        let kind = if self.members.is_empty() { Activity::Idle } else { Activity::Active };
        env.check_room(self.members.id(), kind, bytes)
    }

    /// After an error, some of the changes may take effect at the next coordinator.
    fn write(&mut self, env: &mut Env<'_>, changes: Vec<Change>) -> Result<(), ResponseError> {
        let id = self.members.id();
        let end = env.append_in_batches(id, changes.iter().map(|it| records::encode(id, it)))?;
        self.written = end.unwrap_or(self.written);
        for (id, new) in changes {
            self.bytes += new.as_ref().map_or(0, Stored::memory_bytes);
            let old = match new {
                Some(new) => self.partitions.insert(id, new),
                None => self.partitions.remove(&id),
            };
            self.bytes -= old.as_ref().map_or(0, Stored::memory_bytes);
        }
        Ok(())
    }

    pub fn delete_where(
        &mut self,
        env: &mut Env<'_>,
        is_deleted: impl Fn(&Env<'_>, PartitionId) -> bool,
    ) -> Result<(), ResponseError> {
        let deleted = self.partitions.keys().filter(|&&id| is_deleted(env, id));
        let changes = deleted.map(|&id| (id, None)).collect();
        self.write(env, changes)
    }

    /// Returns the end of its records.
    pub fn write_again(&self, env: &mut Env<'_>) -> Result<Offset, ResponseError> {
        let (group, all) = (self.members.id(), self.partitions.clone().into_iter());
        env.append_in_batches(group, all.map(|(id, it)| records::encode(group, &(id, Some(it)))))?;
        write_whole(&self.members, env, [])
    }

    fn first_size(&self, topic: TopicId, sizes: Sizes<'_>) -> i32 {
        let next = self.partitions.range(PartitionId { topic, index: 0 }..).next();
        next.filter(|(id, _)| id.topic == topic)
            .map_or_else(|| sizes(topic), |(_, it)| it.first_size)
    }

    /// What is to be stored for a leader's request.
    fn decide(
        &self,
        env: &mut Env<'_>,
        request: &StateRequest,
        sizes: Sizes<'_>,
    ) -> Result<Stored, ResponseError> {
        let first_size = self.first_size(request.partition.topic, sizes);
        let (stored, leader_epoch) =
            (self.partitions.get(&request.partition), request.leader_epoch);
        let Some(state) = request.write.clone() else {
            // The state of a topic that this shard has yet to hear of would be deleted.
            let topic = env.context.topic_name(request.partition.topic);
            let topic = topic.ok_or(ResponseError::CoordinatorLoadInProgress)?;
            let snapshot = match stored {
                Some(it) if leader_epoch < it.leader_epoch => {
                    Err(ResponseError::NotLeaderOrFollower)
                }
                Some(it) => Ok(it.state.snapshot.clone()),
                None if !self.members.is_subscribed_to(&topic) => {
                    Err(ResponseError::UnknownTopicOrPartition)
                }
                // All records of a partition that was added came after the group's start.
                None if request.partition.index >= first_size => {
                    Ok(Window::starting_at(0).snapshot(None))
                }
                None => Ok(Bytes::new()),
            }?;
            return Ok(Stored { leader_epoch, first_size, state: fresh_state(env, snapshot) });
        };
        let is_latest =
            |it: &Stored| it.state.token == state.token && it.state.sequence < state.sequence;
        if !stored.is_some_and(is_latest) {
            return Err(ResponseError::FencedStateEpoch);
        }
        Ok(Stored { leader_epoch, first_size, state })
    }

    /// Every request that is granted is written, so a coordinator that has been replaced without
    /// knowing can grant none.
    fn serve<'a>(
        &mut self,
        env: &mut Env<'_>,
        requests: impl Iterator<Item = Result<&'a StateRequest, ResponseError>>,
        sizes: Sizes<'_>,
    ) -> Result<Vec<StateReply>, ResponseError> {
        let (mut changes, mut growth, mut reply_bytes) = (Vec::new(), 0, 0);
        let serve = |request: Result<&StateRequest, ResponseError>| {
            let request = request?;
            let stored = self.decide(env, request, sizes)?;
            let reply =
                if request.write.is_some() { State::default() } else { stored.state.clone() };
            if reply_bytes >= CALL_BYTES && request.write.is_none() {
                return Err(ResponseError::CoordinatorLoadInProgress);
            }
            let change = (request.partition, Some(stored));
            // Writes are never refused: a snapshot shrinks only by deliveries, which need writes.
            if request.write.is_none() && self.growth(&change) > 0 {
                self.check_room(env, growth + self.growth(&change))?;
            }
            (growth, reply_bytes) =
                (growth + self.growth(&change), reply_bytes + reply.snapshot.len());
            changes.push(change);
            Ok(reply)
        };
        let replies = requests.map(serve).collect();
        self.write(env, changes).map(|()| replies)
    }

    /// A negative offset leaves the start to `share.auto.offset.reset`.
    fn reset(
        &mut self,
        env: &mut Env<'_>,
        starts: &[(PartitionId, Offset)],
        sizes: Sizes<'_>,
    ) -> Result<(), ResponseError> {
        let change = |&(id, start): &(PartitionId, Offset)| {
            let snapshot = (start >= 0).then(|| Window::starting_at(start).snapshot(None));
            let leader_epoch =
                self.partitions.get(&id).map(|it| it.leader_epoch).unwrap_or_default();
            (
                id,
                Some(Stored {
                    leader_epoch,
                    first_size: self.first_size(id.topic, sizes),
                    state: fresh_state(env, snapshot.unwrap_or_default()),
                }),
            )
        };
        let changes: Vec<_> = starts.iter().map(change).collect();
        self.check_room(env, changes.iter().map(|change| self.growth(change)).sum())?;
        self.write(env, changes)
    }
}

/// The token is random, so that it differs from those of a deleted group of the same name too.
fn fresh_state(env: &mut Env<'_>, snapshot: Bytes) -> State {
    let (high, low) = env.context.random_id().as_u64_pair();
    State { token: high ^ low, sequence: 0, snapshot }
}

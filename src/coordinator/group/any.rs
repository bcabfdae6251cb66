//! A group of any protocol. All kinds share one space of ids, and keep offsets in the same way.

use std::time::Instant;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{GroupId, OffsetCommitRequest, TxnOffsetCommitRequest};
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, State};
use super::consumer::{Committer, ConsumerGroup, conversion};
use super::env::Env;
use super::share::ShareGroup;
use crate::coordinator::Activity;
use crate::wire::consumer_protocol::PROTOCOL_TYPE;

/// The first version of OffsetCommit that can answer STALE_MEMBER_EPOCH.
const MEMBER_EPOCH_FROM: i16 = 9;

#[expect(clippy::large_enum_variant, reason = "the table boxes it, and most groups are classic")]
pub(super) enum AnyGroup {
    Classic(Group),
    Consumer(Box<ConsumerGroup>),
    Share(Box<ShareGroup>),
}

impl AnyGroup {
    pub fn id(&self) -> &StrBytes {
        match self {
            Self::Classic(group) => group.id(),
            Self::Consumer(group) => group.id(),
            Self::Share(group) => group.members.id(),
        }
    }

    pub fn activity(&self) -> Activity {
        match self {
            Self::Classic(group) => group.activity(),
            _ if self.is_empty() => Activity::Idle,
            _ => Activity::Active,
        }
    }

    /// Whether it is in the state Empty.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Classic(group) => group.state() == State::Empty,
            Self::Consumer(group) => group.is_empty(),
            Self::Share(group) => group.members.is_empty(),
        }
    }

    /// An estimate, without its offsets.
    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Classic(group) => group.memory_bytes(),
            Self::Consumer(group) => group.memory_bytes(),
            Self::Share(group) => group.memory_bytes(),
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self {
            Self::Classic(group) => group.next_deadline(),
            Self::Consumer(group) => group.next_deadline(),
            Self::Share(group) => group.members.next_deadline(),
        }
    }

    /// Starts the sessions of a group that was loaded.
    pub fn resume(&mut self, env: &mut Env<'_>) {
        match self {
            Self::Classic(group) => group.resume(env),
            Self::Consumer(group) => group.resume(env),
            Self::Share(group) => group.members.resume(env),
        }
    }

    pub fn on_deadline(&mut self, env: &mut Env<'_>) {
        match self {
            Self::Classic(group) => group.on_deadline(env),
            Self::Consumer(group) => group.on_deadline(env),
            Self::Share(group) => group.members.on_deadline(env),
        }
        self.downgrade_if_due(env);
    }

    /// Call it after whatever may leave only classic members in a `consumer` group, or settle them.
    pub fn downgrade_if_due(&mut self, env: &mut Env<'_>) {
        if let Self::Consumer(group) = self
            && let Some(classic) = conversion::downgrade(group, env)
        {
            *self = Self::Classic(classic);
        }
    }

    pub fn as_classic(&mut self) -> Option<&mut Group> {
        match self {
            Self::Classic(group) => Some(group),
            _ => None,
        }
    }

    /// Whether the topics that its members read can be told.
    pub fn is_of_consumers(&self) -> bool {
        match self {
            Self::Classic(group) => group.generation().is_of_consumers(),
            _ => true,
        }
    }

    pub fn is_subscribed_to(&self, topic: &StrBytes) -> bool {
        match self {
            Self::Classic(group) => group.generation().is_subscribed_to(topic),
            Self::Consumer(group) => group.is_subscribed_to(topic),
            Self::Share(group) => group.members.is_subscribed_to(topic),
        }
    }

    /// Checks who commits.
    pub fn accept_commit(
        &mut self,
        version: i16,
        request: &OffsetCommitRequest,
        env: &Env<'_>,
    ) -> Result<(), ResponseError> {
        let group = match self {
            Self::Classic(group) => return group.accept_commit(request, env.now),
            Self::Consumer(group) => group,
            Self::Share(_) => return Err(ResponseError::GroupIdNotFound),
        };
        let committer = Committer {
            id: &request.member_id,
            epoch: request.generation_id_or_member_epoch,
            knows_member_epochs: version >= MEMBER_EPOCH_FROM,
        };
        let partitions = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|partition| (&topic.name.0, partition.partition_index))
        });
        group.check_commit(committer, partitions, env)
    }

    pub fn check_transactional_commit(
        &self,
        request: &TxnOffsetCommitRequest,
        env: &Env<'_>,
    ) -> Result<(), ResponseError> {
        let group = match self {
            Self::Classic(group) => return group.check_transactional_commit(request),
            Self::Consumer(group) => group,
            Self::Share(_) => return Err(ResponseError::GroupIdNotFound),
        };
        let (id, epoch) = (&request.member_id, request.generation_id_or_member_epoch);
        // An old producer names no member.
        if epoch == -1 && id.is_empty() && request.group_instance_id.is_none() {
            return Ok(());
        }
        let partitions = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|partition| (&topic.name.0, partition.partition_index))
        });
        let committer = Committer { id, epoch, knows_member_epochs: true };
        group.check_commit(committer, partitions, env)
    }

    pub fn listed(&self) -> ListedGroup {
        let (kind, state, protocol_type) = match self {
            Self::Classic(group) => {
                ("classic", group.state().name(), group.generation().protocol_type().cloned())
            }
            Self::Consumer(group) => ("consumer", group.state(), Some(PROTOCOL_TYPE.into())),
            Self::Share(group) => ("share", group.members.state(), Some("share".into())),
        };
        ListedGroup::default()
            .with_group_id(GroupId(self.id().clone()))
            .with_protocol_type(protocol_type.unwrap_or_default())
            .with_group_state(state.into())
            .with_group_type(kind.into())
    }
}

//! What a group's members agreed on in its last rebalance.

use std::collections::BTreeSet;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::member::{JoinTerms, Member};
use super::membership::Membership;
use crate::wire::consumer_protocol::{self, PROTOCOL_TYPE};

/// A topic name's place in a tree.
const ENTRY_BYTES: usize = 96;

#[derive(Debug, Default)]
pub struct Generation {
    id: i32,
    /// `None` for a group that only stores offsets.
    protocol_type: Option<StrBytes>,
    protocol: Option<StrBytes>,
    /// The members' topics, if they are consumers whose metadata can be read.
    subscribed: Option<BTreeSet<StrBytes>>,
    subscribed_bytes: usize,
}

impl Generation {
    pub fn new(id: i32, protocol_type: Option<StrBytes>, protocol: Option<StrBytes>) -> Self {
        Self { id, protocol_type, protocol, ..Self::default() }
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    pub fn protocol_type(&self) -> Option<&StrBytes> {
        self.protocol_type.as_ref()
    }

    pub fn protocol(&self) -> Option<&StrBytes> {
        self.protocol.as_ref()
    }

    pub fn memory_bytes(&self) -> usize {
        self.protocol_type.as_ref().map_or(0, |name| name.len()) + self.subscribed_bytes
    }

    pub fn set_protocol_type(&mut self, name: StrBytes) {
        self.protocol_type = Some(name);
    }

    /// Becomes the next generation, with these members.
    pub fn advance(&mut self, membership: &Membership) {
        self.id = self.id.checked_add(1).unwrap_or(1);
        self.protocol = membership.elect_protocol();
        self.note_subscriptions(membership);
    }

    pub fn check_id(&self, claimed: i32) -> Result<(), ResponseError> {
        if claimed == self.id { Ok(()) } else { Err(ResponseError::IllegalGeneration) }
    }

    pub fn check_protocol(&self, request: &SyncGroupRequest) -> Result<(), ResponseError> {
        let differs = |asked: &Option<StrBytes>, actual| asked.is_some() && asked != actual;
        if differs(&request.protocol_type, &self.protocol_type)
            || differs(&request.protocol_name, &self.protocol)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        Ok(())
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type.as_deref() == Some(PROTOCOL_TYPE)
    }

    /// What a member with these terms reads, if it is a consumer whose metadata can be read.
    pub fn topics_of(&self, terms: &JoinTerms) -> Option<BTreeSet<StrBytes>> {
        let metadata =
            terms.metadata(self.protocol.as_ref().filter(|_| self.is_of_consumers())?)?;
        Some(consumer_protocol::subscribed_topics(metadata)?.into_iter().collect())
    }

    pub fn note_subscriptions(&mut self, membership: &Membership) {
        let lists = membership.members().values().map(|member| self.topics_of(&member.terms));
        let lists = self.is_of_consumers().then(|| lists.collect::<Option<Vec<_>>>()).flatten();
        self.subscribed = lists.map(|lists| lists.into_iter().flatten().collect());
        let names = self.subscribed.iter().flatten();
        self.subscribed_bytes = names.map(|name| ENTRY_BYTES + name.len()).sum();
    }

    /// Consumers whose subscriptions are unknown may be reading anything.
    pub fn is_subscribed_to(&self, topic: &StrBytes) -> bool {
        self.subscribed.as_ref().map_or(self.is_of_consumers(), |topics| topics.contains(topic))
    }

    pub fn metadata_of(&self, member: &Member) -> Bytes {
        let metadata = self.protocol.as_ref().and_then(|name| member.terms.metadata(name));
        metadata.cloned().unwrap_or_default()
    }

    /// Only the leader is told of the other members.
    pub fn join_response(&self, membership: &Membership, id: &StrBytes) -> JoinGroupResponse {
        let listed = |(id, member): (&StrBytes, &Member)| {
            JoinGroupResponseMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(member.instance.clone())
                .with_metadata(self.metadata_of(member))
        };
        let members =
            membership.is_leader(id).then(|| membership.members().iter().map(listed).collect());
        JoinGroupResponse::default()
            .with_generation_id(self.id)
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_name(self.protocol.clone())
            .with_leader(membership.leader().cloned().unwrap_or_default())
            .with_member_id(id.clone())
            .with_members(members.unwrap_or_default())
    }

    pub fn sync_response(&self, member: &Member) -> SyncGroupResponse {
        SyncGroupResponse::default()
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_name(self.protocol.clone())
            .with_assignment(member.assignment.clone())
    }
}

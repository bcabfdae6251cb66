//! A member of the classic protocol. It gives up all its partitions whenever the group rebalances.

use std::collections::BTreeMap;
use std::time::Instant;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::assignor::{self, Subscriber};
use super::cluster::LOOKUP_TIMEOUT;
use super::coordinator_link::{CoordinatorLink, REBALANCE_TIMEOUT, Starts, TOPICS_MAX_AGE};
use super::groups::{Offsets, check_group, group_id};
use super::{Client, Error, Result, Subscription};
use crate::wire::consumer_protocol::{self, PROTOCOL_TYPE};

pub struct Membership {
    link: CoordinatorLink,
    subscription: Subscription,
    /// The topics that the subscription matched when it last joined.
    topics: Vec<String>,
    session_timeout_ms: i32,
    id: StrBytes,
    generation: i32,
    /// The partition counts that it last shared out, if it leads.
    sizes: BTreeMap<String, usize>,
    sizes_seen: Instant,
}

/// Whether the remedy for `error` is to join again.
pub fn calls_for_joining(error: &Error) -> bool {
    use ResponseError::*;
    matches!(
        error.code(),
        Some(
            RebalanceInProgress
                | IllegalGeneration
                | UnknownMemberId
                | MemberIdRequired
                | GroupIdNotFound
                | FencedMemberEpoch
        )
    )
}

impl Membership {
    pub fn new(
        client: Client,
        group: String,
        subscription: Subscription,
        session_timeout_ms: i32,
    ) -> Self {
        Self {
            link: CoordinatorLink::new(client, group),
            subscription,
            topics: Vec::new(),
            session_timeout_ms,
            id: StrBytes::default(),
            generation: -1,
            sizes: BTreeMap::new(),
            sizes_seen: Instant::now(),
        }
    }

    /// One try at joining, which ends early if `go_on` says so. Returns this member's partitions,
    /// each with the group's offset.
    pub fn join(&mut self, go_on: &dyn Fn() -> bool) -> Result<Starts> {
        self.topics = self.subscription.names(&mut self.link.client)?;
        let joined = self.enter_generation(go_on)?;
        let protocol = joined.protocol_name.clone();
        self.sizes.clear();
        let assignments =
            if joined.leader == self.id { self.share_out(joined)? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(group_id(&self.link.group))
            .with_generation_id(self.generation)
            .with_member_id(self.id.clone())
            .with_protocol_type(Some(PROTOCOL_TYPE.into()))
            .with_protocol_name(protocol)
            .with_assignments(assignments);
        let synced = self.link.call(&request, REBALANCE_TIMEOUT, go_on)?;
        self.check(check_group(synced.error_code, &self.link.group))?;
        let assigned = consumer_protocol::assigned_partitions(&synced.assignment);
        let assigned = assigned.ok_or_else(|| Error::Protocol {
            address: format!("the leader of group {:?}", self.link.group),
            problem: "sent a malformed assignment".to_owned(),
        })?;
        let places = assigned
            .iter()
            .flat_map(|(topic, indexes)| indexes.iter().map(move |&index| (topic.clone(), index)));
        self.link.starts(places)
    }

    fn enter_generation(&mut self, go_on: &dyn Fn() -> bool) -> Result<JoinGroupResponse> {
        let protocols = assignor::PROTOCOLS.map(|name| {
            let metadata = consumer_protocol::subscription(&self.topics);
            JoinGroupRequestProtocol::default().with_name(name.into()).with_metadata(metadata)
        });
        let request = JoinGroupRequest::default()
            .with_group_id(group_id(&self.link.group))
            .with_session_timeout_ms(self.session_timeout_ms)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_member_id(self.id.clone())
            .with_protocol_type(PROTOCOL_TYPE.into())
            .with_protocols(protocols.into());
        let joined = self.link.call(&request, REBALANCE_TIMEOUT + LOOKUP_TIMEOUT, go_on)?;
        if !joined.member_id.is_empty() {
            self.id = joined.member_id.clone();
        }
        self.check(check_group(joined.error_code, &self.link.group))?;
        self.generation = joined.generation_id;
        Ok(joined)
    }

    fn share_out(
        &mut self,
        mut joined: JoinGroupResponse,
    ) -> Result<Vec<SyncGroupRequestAssignment>> {
        joined
            .members
            .sort_by_key(|member| (member.group_instance_id.clone(), member.member_id.clone()));
        let subscribers = joined.members.iter().map(|member| {
            let topics = consumer_protocol::subscribed_topics(&member.metadata).unwrap_or_default();
            Subscriber {
                topics: topics.iter().map(|topic| topic.to_string()).collect(),
                owned: consumer_protocol::owned_partitions(&member.metadata).unwrap_or_default(),
            }
        });
        let subscribers: Vec<_> = subscribers.collect();
        self.sizes = self.sizes_of(subscribers.iter().flat_map(|s| s.topics.clone()).collect())?;
        let protocol = joined.protocol_name.unwrap_or_default();
        let shares = assignor::assign(&protocol, &subscribers, &self.sizes);
        let assignments = joined.members.into_iter().zip(shares).map(|(member, share)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id)
                .with_assignment(consumer_protocol::assignment(share))
        });
        Ok(assignments.collect())
    }

    fn sizes_of(&mut self, topics: Vec<String>) -> Result<BTreeMap<String, usize>> {
        let mut sizes: BTreeMap<_, _> = topics.into_iter().map(|topic| (topic, 0)).collect();
        for (name, size) in &mut sizes {
            match self.link.client.topic(name) {
                Ok(topic) => *size = topic.partitions.len(),
                Err(Error::Refused { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.sizes_seen = Instant::now();
        Ok(sizes)
    }

    /// Keeps the session alive. It fails with REBALANCE_IN_PROGRESS when it is time to join again.
    pub fn heartbeat(&mut self) -> Result<()> {
        let request = HeartbeatRequest::default()
            .with_group_id(group_id(&self.link.group))
            .with_generation_id(self.generation)
            .with_member_id(self.id.clone());
        let mut code = self.link.call(&request, LOOKUP_TIMEOUT, &|| true)?.error_code;
        if code == 0
            && self.sizes_seen.elapsed() > TOPICS_MAX_AGE
            && (self.sizes_of(self.sizes.keys().cloned().collect())? != self.sizes
                || self.subscription.names(&mut self.link.client)? != self.topics)
        {
            code = ResponseError::RebalanceInProgress.code();
        }
        self.check(check_group(code, &self.link.group))
    }

    /// One try at committing offsets.
    pub fn commit(&mut self, offsets: &Offsets) -> Result<()> {
        let result = self.link.commit((&self.id, self.generation), offsets);
        self.check(result)
    }

    /// Leaves the group, so that the others need not wait for its session to end.
    pub fn leave(&mut self) -> Result<()> {
        if self.id.is_empty() {
            return Ok(());
        }
        let request = LeaveGroupRequest::default()
            .with_group_id(group_id(&self.link.group))
            .with_member_id(self.id.clone());
        let code = self.link.call(&request, LOOKUP_TIMEOUT, &|| true)?.error_code;
        self.check(check_group(code, &self.link.group))
    }

    /// Forgets whatever the error shows to be out of date.
    fn check(&mut self, result: Result<()>) -> Result<()> {
        if result.as_ref().err().and_then(Error::code) == Some(ResponseError::UnknownMemberId) {
            self.id = StrBytes::default();
        }
        self.link.check(result)
    }
}

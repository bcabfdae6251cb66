//! A member of a consumer group. It gives up all its partitions whenever the group rebalances.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::assignor::{self, Subscriber};
use super::cluster::LOOKUP_TIMEOUT;
use super::groups::{Offsets, check_commit, check_group, commit_request, group_id};
use super::{Client, Connection, Error, PartitionName, Result, Subscription};
use crate::wire::consumer_protocol::{self, PROTOCOL_TYPE};

const REBALANCE_TIMEOUT: Duration = Duration::from_secs(300);
/// How soon a caller that wants to stop is noticed during a rebalance.
const WAIT_STEP: Duration = Duration::from_millis(100);
/// How often a member looks for added topics, and a leader for added partitions.
const SIZES_MAX_AGE: Duration = Duration::from_secs(30);

pub struct Membership {
    client: Client,
    coordinator: Option<Connection>,
    group: String,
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
            client,
            coordinator: None,
            group,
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
    pub fn join(
        &mut self,
        go_on: &dyn Fn() -> bool,
    ) -> Result<BTreeMap<PartitionName, Option<i64>>> {
        self.topics = self.subscription.names(&mut self.client)?;
        let joined = self.enter_generation(go_on)?;
        let protocol = joined.protocol_name.clone();
        self.sizes.clear();
        let assignments =
            if joined.leader == self.id { self.share_out(joined)? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_generation_id(self.generation)
            .with_member_id(self.id.clone())
            .with_protocol_type(Some(PROTOCOL_TYPE.into()))
            .with_protocol_name(protocol)
            .with_assignments(assignments);
        let synced = self.call(&request, REBALANCE_TIMEOUT, go_on)?;
        self.check(check_group(synced.error_code, &self.group))?;
        let assigned = consumer_protocol::assigned_partitions(&synced.assignment);
        let assigned = assigned.ok_or_else(|| Error::Protocol {
            address: format!("the leader of group {:?}", self.group),
            problem: "sent a malformed assignment".to_owned(),
        })?;
        let committed = self.client.group_admin().committed(&self.group)?;
        let places = assigned
            .iter()
            .flat_map(|(topic, indexes)| indexes.iter().map(move |&index| (topic.clone(), index)));
        Ok(places.map(|place| (place.clone(), committed.get(&place).copied())).collect())
    }

    fn enter_generation(&mut self, go_on: &dyn Fn() -> bool) -> Result<JoinGroupResponse> {
        let protocols = assignor::PROTOCOLS.map(|name| {
            let metadata = consumer_protocol::subscription(&self.topics);
            JoinGroupRequestProtocol::default().with_name(name.into()).with_metadata(metadata)
        });
        let request = JoinGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_session_timeout_ms(self.session_timeout_ms)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_member_id(self.id.clone())
            .with_protocol_type(PROTOCOL_TYPE.into())
            .with_protocols(protocols.into());
        let joined = self.call(&request, REBALANCE_TIMEOUT + LOOKUP_TIMEOUT, go_on)?;
        if !joined.member_id.is_empty() {
            self.id = joined.member_id.clone();
        }
        self.check(check_group(joined.error_code, &self.group))?;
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
            match self.client.topic(name) {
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
            .with_group_id(group_id(&self.group))
            .with_generation_id(self.generation)
            .with_member_id(self.id.clone());
        let mut code = self.call(&request, LOOKUP_TIMEOUT, &|| true)?.error_code;
        if code == 0
            && self.sizes_seen.elapsed() > SIZES_MAX_AGE
            && (self.sizes_of(self.sizes.keys().cloned().collect())? != self.sizes
                || self.subscription.names(&mut self.client)? != self.topics)
        {
            code = ResponseError::RebalanceInProgress.code();
        }
        self.check(check_group(code, &self.group))
    }

    /// One try at committing offsets.
    pub fn commit(&mut self, offsets: &Offsets) -> Result<()> {
        let request = commit_request(&self.group, offsets)
            .with_generation_id_or_member_epoch(self.generation)
            .with_member_id(self.id.clone());
        let reply = self.call(&request, LOOKUP_TIMEOUT, &|| true)?;
        self.check(check_commit(reply, &self.group))
    }

    /// Leaves the group, so that the others need not wait for its session to end.
    pub fn leave(&mut self) -> Result<()> {
        if self.id.is_empty() {
            return Ok(());
        }
        let request = LeaveGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone());
        let code = self.call(&request, LOOKUP_TIMEOUT, &|| true)?.error_code;
        self.check(check_group(code, &self.group))
    }

    fn call<R: Request>(
        &mut self,
        request: &R,
        timeout: Duration,
        go_on: &dyn Fn() -> bool,
    ) -> Result<R::Response> {
        let mut connection = match self.coordinator.take() {
            Some(connection) => connection,
            None => {
                let found = self.client.group_admin().coordinator(&self.group);
                let found = found.and_then(|id| self.client.open(id));
                found.inspect_err(|_| self.client.change_contact())?
            }
        };
        connection.send(request, LOOKUP_TIMEOUT)?;
        let deadline = Instant::now() + timeout;
        while !connection.awaits_reading(WAIT_STEP) && Instant::now() < deadline && go_on() {}
        let reply = connection.receive::<R>(if go_on() { LOOKUP_TIMEOUT } else { WAIT_STEP })?;
        self.coordinator = Some(connection);
        Ok(reply)
    }

    /// Forgets whatever the error shows to be out of date.
    fn check(&mut self, result: Result<()>) -> Result<()> {
        match result.as_ref().err().and_then(Error::code) {
            Some(ResponseError::NotCoordinator | ResponseError::CoordinatorNotAvailable) => {
                self.coordinator = None;
            }
            Some(ResponseError::UnknownMemberId) => self.id = StrBytes::default(),
            _ => {}
        }
        result
    }
}

//! Scripted stories, on a virtual clock and a log that replicates when told to.

mod consumer_protocol;
mod consumers;
mod conversion;
mod costs;
mod damage;
mod offsets;
mod rebalance;
mod share;
mod static_members;
mod transactions;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use self::consumers::Topics;
use super::*;
use crate::config::{GroupConfig, NodeConfig};
use crate::coordinator::{Activity, Loader, StateMachine, TurnContext};
use crate::ids::{Offset, TopicId};
use crate::wire::consumer_protocol::subscription;

const SESSION_MS: u64 = 10_000;
const REBALANCE_MS: u64 = 30_000;
const DELAY_MS: u64 = 3000;
const GROUP: StrBytes = StrBytes::from_static_str("g");

#[derive(Default)]
struct Log {
    /// One offset each.
    batches: Vec<Bytes>,
    /// Where replication is stuck, if it is.
    stalled_at: Option<Offset>,
    refusal: Option<ResponseError>,
    topics: BTreeMap<&'static str, TopicId>,
    ids: u128,
    batch_bytes_max: Option<usize>,
    /// The kind of group that may not grow.
    full: Option<Activity>,
}

impl TurnContext for Log {
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError> {
        self.refusal.map_or(Ok(()), Err)?;
        self.batches.push(batch);
        Ok(self.batches.len() as Offset)
    }

    fn leadership(&self) -> crate::coordinator::Leadership {
        unreachable!("groups do not ask")
    }

    fn topic_name(&self, id: TopicId) -> Option<StrBytes> {
        self.topics.iter().find(|(_, known)| **known == id).map(|(&name, _)| name.into())
    }

    fn batch_bytes_max(&self) -> usize {
        self.batch_bytes_max.unwrap_or(10_000)
    }

    fn is_only_replica(&self) -> bool {
        false
    }

    fn replicated(&self) -> Offset {
        self.stalled_at.unwrap_or(self.batches.len() as Offset)
    }

    fn topic_id(&self, name: &str) -> Option<TopicId> {
        self.topics.get(name).copied()
    }

    fn random_id(&mut self) -> Uuid {
        self.ids += 1;
        Uuid::from_u128(self.ids)
    }

    fn spare_bytes(&self, kind: Activity) -> usize {
        if self.full == Some(kind) { 0 } else { usize::MAX }
    }

    fn warn(&self, _: &'static str, _: std::fmt::Arguments<'_>) {}
}

struct World {
    coordinator: Coordinator,
    config: GroupConfig,
    log: Log,
    catalog: Topics,
    start: Instant,
    now: Instant,
    /// Its consumers' heartbeats are those of a share group.
    is_share: bool,
}

fn join_request(id: &StrBytes, protocols: &[&'static str]) -> JoinGroupRequest {
    let protocol = |&name: &&'static str| {
        JoinGroupRequestProtocol::default()
            .with_name(name.into())
            .with_metadata(subscription(&["t"]))
    };
    JoinGroupRequest::default()
        .with_group_id(GroupId(GROUP))
        .with_member_id(id.clone())
        .with_session_timeout_ms(SESSION_MS as i32)
        .with_rebalance_timeout_ms(REBALANCE_MS as i32)
        .with_protocol_type("consumer".into())
        .with_protocols(protocols.iter().map(protocol).collect())
}

#[track_caller]
fn answered<T>(mut later: PendingReply<T>) -> T {
    later.try_recv().expect("it was not dropped").expect("it has been answered")
}

fn is_waiting<T>(later: &mut PendingReply<T>) -> bool {
    matches!(later.try_recv(), Ok(None))
}

impl World {
    fn new(settings: &[(&str, &str)]) -> Self {
        let (config, now) = (NodeConfig::from_pairs(settings).unwrap().groups, Instant::now());
        let topics = [("t", 1), ("u", 2)].map(|(name, id)| (name, TopicId(Uuid::from_u128(id))));
        let mut log = Log { topics: topics.into(), ..Log::default() };
        let coordinator = Loader::<Coordinator>::default().finish(config.clone(), now, 0, &mut log);
        let catalog = Topics::of(&log.topics);
        Self { coordinator, config, log, catalog, start: now, now, is_share: false }
    }

    fn now_ms(&self) -> i64 {
        (self.now - self.start).as_millis() as i64
    }

    fn turn(&mut self) -> Turn<'_> {
        self.coordinator.turn(self.now, self.now_ms(), &mut self.log)
    }

    fn with_catalog<T>(&mut self, work: impl FnOnce(&mut Turn<'_>, &dyn Catalog) -> T) -> T {
        work(&mut self.coordinator.turn(self.now, self.now_ms(), &mut self.log), &self.catalog)
    }

    /// Takes a turn only when the coordinator asks for one.
    fn pass(&mut self, ms: u64) {
        let until = self.now + Duration::from_millis(ms);
        while let Some(at) = self.coordinator.next_deadline().filter(|&at| at <= until) {
            self.now = at.max(self.now);
            self.turn();
        }
        self.now = until;
    }

    fn stall(&mut self) {
        self.log.stalled_at = Some(self.log.replicated());
    }

    fn replicate(&mut self) {
        self.log.stalled_at = None;
        self.turn();
    }

    fn fail_over(&mut self) {
        let mut loader = Loader::<Coordinator>::default();
        self.log.batches.iter().for_each(|batch| loader.replay(batch).unwrap());
        assert_eq!(loader.skipped(), 0);
        self.coordinator =
            loader.finish(self.config.clone(), self.now, self.now_ms(), &mut self.log);
    }

    fn send_join(
        &mut self,
        version: i16,
        request: &JoinGroupRequest,
    ) -> PendingReply<JoinGroupResponse> {
        let joiner = Joiner { version, client_id: "client".into(), client_host: "/host".into() };
        self.with_catalog(|turn, catalog| turn.join(joiner, request, catalog))
    }

    /// A new member, at a version that needs no invitation.
    fn arrive(&mut self) -> PendingReply<JoinGroupResponse> {
        self.send_join(3, &join_request(&"".into(), &["range"]))
    }

    fn rejoin(&mut self, id: &StrBytes) -> PendingReply<JoinGroupResponse> {
        self.send_join(9, &join_request(id, &["range"]))
    }

    /// A leader gives each member its own id as its assignment.
    fn sync(
        &mut self,
        joined: &JoinGroupResponse,
    ) -> Result<PendingReply<SyncGroupResponse>, ResponseError> {
        let shares = joined.members.iter().map(|member| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(member.member_id.clone().into_bytes())
        });
        let request = SyncGroupRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(joined.member_id.clone())
            .with_generation_id(joined.generation_id)
            .with_assignments(shares.collect());
        self.turn().sync(&request)
    }

    /// Takes the first joins to a stable group. The first member leads.
    fn settle<const N: usize>(
        &mut self,
        joins: [PendingReply<JoinGroupResponse>; N],
    ) -> [JoinGroupResponse; N] {
        self.pass(2 * DELAY_MS);
        let members = joins.map(answered);
        let syncs = members.each_ref().map(|member| self.sync(member).unwrap());
        self.replicate();
        for (sync, member) in syncs.into_iter().zip(&members) {
            assert_eq!(answered(sync).assignment, member.member_id.as_bytes());
        }
        members
    }

    fn stable<const N: usize>(&mut self) -> [JoinGroupResponse; N] {
        let joins = std::array::from_fn(|_| self.arrive());
        self.settle(joins)
    }

    fn heartbeat(&mut self, member: &JoinGroupResponse) -> Result<(), ResponseError> {
        let request = HeartbeatRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(member.member_id.clone())
            .with_generation_id(member.generation_id);
        self.with_catalog(|turn, catalog| turn.heartbeat(&request, catalog))
    }

    /// Lets time pass while `member` sends its heartbeats.
    fn pass_beating(&mut self, ms: u64, member: &JoinGroupResponse) {
        for _ in 0..ms / 1000 {
            assert!(matches!(self.heartbeat(member), Ok(()) | Err(RebalanceInProgress)));
            self.pass(1000);
        }
    }

    fn leave(&mut self, member: &JoinGroupResponse) {
        let leaving = MemberIdentity::default().with_member_id(member.member_id.clone());
        assert_eq!(self.turn().leave(&GROUP, &[leaving]), [Ok(())]);
    }

    /// The state and the number of members, as in "Stable 2".
    fn state(&mut self) -> String {
        let group = self.turn().describe(&GROUP);
        group
            .map_or("Dead".into(), |group| format!("{} {}", group.group_state, group.members.len()))
    }
}

#[test]
fn groups_are_placed_as_java_hashes_their_names() {
    // The third name's hash is the one number that has no absolute value.
    let places = ["my-group", "gruppé😀", "polygenelubricants", ""].map(|id| partition_for(id, 50));
    assert_eq!(places, [12, 26, 0, 0]);
}

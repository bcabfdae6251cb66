//! A client of a group coordinator. It commits offsets and reads them back.
//!
//! The offsets that it commits are for the partitions of `__consumer_offsets` itself, because the
//! operator deletes the other topics, and their committed offsets go with them.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelane::ids::{NodeId, OFFSETS_TOPIC};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest,
    OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::counts::Event;
use super::offsets::{Asked, OffsetKey};
use super::world::World;
use crate::sim::{Client, Reply, ensure};

pub const REQUEST_TIMEOUT: Duration = Duration::from_millis(1500);
const SESSION_TIMEOUT_MS: i32 = 1000;
const REBALANCE_TIMEOUT_MS: i32 = 700;
const NO_GENERATION: i32 = -1;
const PARTITIONS: [i32; 2] = [0, 1];

pub struct Member {
    world: Rc<World>,
    group: &'static str,
    /// Otherwise it commits as a consumer that assigns its own partitions.
    joins: bool,
    id: StrBytes,
    generation: i32,
    /// It goes back there now and then without asking, as a client with stale metadata does.
    coordinator: Option<NodeId>,
}

pub async fn find_coordinator(world: &World, group: &'static str) -> Option<NodeId> {
    let mut client = Client::connect(&world.tcp, world.among(&world.nodes)).await?;
    let request = FindCoordinatorRequest::default().with_key(group.into());
    let response = client.call(&request, REQUEST_TIMEOUT, |response| response).await?;
    (response.error_code == 0).then_some(NodeId(response.node_id.0))
}

impl Member {
    pub fn new(world: Rc<World>, group: &'static str, joins: bool) -> Self {
        let (id, generation) = (StrBytes::new(), NO_GENERATION);
        Self { world, group, joins, id, generation, coordinator: None }
    }

    /// Ends once it has committed offsets after the faults, and has read them back.
    pub async fn run(mut self) {
        while self.talk_to_coordinator().await.is_none() {
            self.world.sleep(10..200).await;
        }
    }

    fn group_id(&self) -> GroupId {
        GroupId(self.group.into())
    }

    async fn talk_to_coordinator(&mut self) -> Option<()> {
        let world = self.world.clone();
        let node = match self.coordinator.filter(|_| world.one_in(3)) {
            Some(node) => node,
            None => find_coordinator(&world, self.group).await?,
        };
        self.coordinator = Some(node);
        let client = &mut Client::connect(&world.tcp, node).await?;
        // A new coordinator must be asked before any commit hides what it has loaded. It refuses
        // an offset that damage has made unknown, until that offset is committed again.
        if self.fetch_offsets(client, node).await?.is_err() && !world.one_in(4) {
            return None;
        }
        loop {
            if self.joins && self.generation == NO_GENERATION {
                self.join(client).await?;
            }
            if world.faults_are_over.get() {
                self.commit(client, node, &PARTITIONS).await?;
                self.fetch_offsets(client, node).await?.ok()?;
                self.leave(client).await;
                return Some(());
            }
            match world.draw(|random| random.u8(..24)) {
                // The last commit for partition 1 is mostly an old one, in a compacted segment.
                0..2 => self.commit(client, node, &PARTITIONS).await?,
                2..16 => self.commit(client, node, &PARTITIONS[..1]).await?,
                16..19 if self.joins => self.heartbeat(client).await?,
                19 if self.joins => self.leave(client).await?,
                _ => self.fetch_offsets(client, node).await?.ok()?,
            }
            let to_fault = world.next_fault.get().saturating_duration_since(world.clock.now());
            let pause = world.among(&[world.millis(0..10), world.millis(50..600)]);
            // Aims the next request at the next fault.
            let aimed = to_fault.checked_sub(world.millis(0..4)).filter(|_| world.has_faults());
            world.clock.sleep(aimed.map_or(pause, |aimed| aimed.min(pause))).await;
        }
    }

    /// `None` after any error. It notes whether the member must join again.
    fn check(&mut self, error_code: i16) -> Option<()> {
        use ResponseError::{IllegalGeneration, RebalanceInProgress, UnknownMemberId};
        match error_code.err() {
            None => return Some(()),
            Some(UnknownMemberId) => (self.id, self.generation) = (StrBytes::new(), NO_GENERATION),
            Some(IllegalGeneration | RebalanceInProgress) => self.generation = NO_GENERATION,
            Some(_) => {}
        }
        None
    }

    async fn join(&mut self, client: &mut Client) -> Option<()> {
        let joined = loop {
            let protocol = JoinGroupRequestProtocol::default().with_name("any".into());
            let request = JoinGroupRequest::default()
                .with_group_id(self.group_id())
                .with_member_id(self.id.clone())
                .with_session_timeout_ms(SESSION_TIMEOUT_MS)
                .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
                .with_protocol_type("simulated".into())
                .with_protocols(vec![protocol]);
            let joined = client.call(&request, REQUEST_TIMEOUT, |response| response).await?;
            if joined.error_code.err() != Some(ResponseError::MemberIdRequired) {
                break joined;
            }
            self.id = joined.member_id;
        };
        self.check(joined.error_code)?;
        let assignment_of = |id: &str| Bytes::from(format!("{id} in {}", joined.generation_id));
        let assignments = joined.members.iter().map(|member| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(assignment_of(&member.member_id))
        });
        let request = SyncGroupRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.id.clone())
            .with_generation_id(joined.generation_id)
            .with_assignments(assignments.collect());
        let synced = client.call(&request, REQUEST_TIMEOUT, |response| response).await?;
        self.check(synced.error_code)?;
        ensure!(
            synced.assignment == assignment_of(&self.id),
            "a member gets the assignment of its generation",
            "{} got {:?} in generation {}",
            &*self.id,
            synced.assignment,
            joined.generation_id
        );
        self.world.count(Event::GroupJoins);
        self.generation = joined.generation_id;
        Some(())
    }

    async fn heartbeat(&mut self, client: &mut Client) -> Option<()> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.id.clone())
            .with_generation_id(self.generation);
        self.check(client.call(&request, REQUEST_TIMEOUT, |response| response.error_code).await?)
    }

    async fn leave(&mut self, client: &mut Client) -> Option<()> {
        self.generation = NO_GENERATION;
        let id = Some(std::mem::take(&mut self.id)).filter(|id| !id.is_empty())?;
        let request =
            LeaveGroupRequest::default().with_group_id(self.group_id()).with_member_id(id);
        client.call(&request, REQUEST_TIMEOUT, drop).await
    }

    /// Sends one or several commits at once, and now and then a fetch behind them.
    async fn commit(&mut self, client: &mut Client, node: NodeId, indexes: &[i32]) -> Option<()> {
        let world = self.world.clone();
        let asked = world.offsets.on_request(&world, node, self.group);
        let count = world.among(&[1, 1, 1, 2, 5]);
        let commits: Vec<_> =
            (0..count).map(|_| self.send_commit(client, asked, indexes)).collect();
        let fetch = world.one_in(5).then(|| self.send_fetch(client, asked));
        for reply in &commits {
            let error_code = self.receive(client, reply).await?;
            self.check(error_code)?;
        }
        if let Some(reply) = fetch {
            // It is refused while any offset is unknown, which the next commit may mend.
            let _ = self.receive(client, &reply).await?;
        }
        Some(())
    }

    async fn receive<T>(&self, client: &mut Client, reply: &Reply<T>) -> Option<T> {
        self.world.clock.within(REQUEST_TIMEOUT, client.receive(reply)).await?
    }

    fn send_commit(&self, client: &mut Client, asked: Asked, indexes: &[i32]) -> Reply<i16> {
        let (world, group, count) = (self.world.clone(), self.group, indexes.len());
        // No two commits have the same offset, so the checks can find each one's record.
        let offset = world.next_serial();
        let partitions = indexes.iter().map(|&index| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(index)
                .with_committed_offset(offset)
        });
        let topic = OffsetCommitRequestTopic::default()
            .with_name(TopicName(OFFSETS_TOPIC.into()))
            .with_partitions(partitions.collect());
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic]);
        client.send(&request, move |response| {
            let answers = &response.topics[0].partitions;
            ensure!(answers.len() == count, "each partition has one answer", "{answers:?}");
            for answer in answers.iter().filter(|answer| answer.error_code == 0) {
                let key = OffsetKey { group, partition: answer.partition_index };
                world.offsets.on_acknowledged(&world, asked, key, offset);
            }
            answers[0].error_code
        })
    }

    async fn fetch_offsets(
        &self,
        client: &mut Client,
        node: NodeId,
    ) -> Option<Result<(), ResponseError>> {
        let asked = self.world.offsets.on_request(&self.world, node, self.group);
        let reply = self.send_fetch(client, asked);
        self.receive(client, &reply).await
    }

    fn send_fetch(&self, client: &mut Client, asked: Asked) -> Reply<Result<(), ResponseError>> {
        let (world, group) = (self.world.clone(), self.group);
        let topic = OffsetFetchRequestTopic::default()
            .with_name(TopicName(OFFSETS_TOPIC.into()))
            .with_partition_indexes(PARTITIONS.into());
        let request = OffsetFetchRequest::default()
            .with_group_id(self.group_id())
            .with_topics(Some(vec![topic]));
        client.send(&request, move |response| {
            response.error_code.err().map_or(Ok(()), Err)?;
            let answers = &response.topics[0].partitions;
            ensure!(
                answers.len() == PARTITIONS.len(),
                "each partition has one answer",
                "{answers:?}"
            );
            for answer in answers {
                let key = OffsetKey { group, partition: answer.partition_index };
                world.offsets.on_fetched(&world, asked, key, answer.committed_offset);
            }
            Ok(())
        })
    }
}

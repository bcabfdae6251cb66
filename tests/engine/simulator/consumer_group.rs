//! The members of a `consumer` group. They check that no partition has two owners, and that the
//! group settles once the faults have stopped.
//!
//! A member owns a partition from the reply that assigns it until it lets go, or until its session
//! may have ended. Only the true coordinator renews a session: one that has been replaced without
//! knowing still answers, in Kafka too.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use corelane::coordinator::group::partition_for;
use corelane::ids::{
    LeaderEpoch, NodeId, OFFSETS_TOPIC, Offset, PartitionId, TRANSACTIONS_TOPIC, TopicId,
};
use kafka_protocol::ResponseError::*;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, GroupId, TopicName,
};

use super::counts::Event;
use super::member::{REQUEST_TIMEOUT, find_coordinator};
use super::world::World;
use crate::sim::{Client, ensure};

pub const SESSION_MS: &str = "1000";
const GROUP: &str = "consumers";
const MEMBERS: usize = 3;
const TOPICS: [&str; 4] = ["a", "b", OFFSETS_TOPIC, TRANSACTIONS_TOPIC];
/// Longer than a run, so that only its session can end a member.
const REBALANCE_TIMEOUT_MS: i32 = 600_000;

type Partitions = BTreeSet<PartitionId>;

/// What the true coordinator last granted to a member.
#[derive(Clone, Copy)]
struct Lease {
    log: PartitionId,
    leader_epoch: LeaderEpoch,
    /// The end of what was committed then.
    end: Offset,
    until: Instant,
}

impl Lease {
    /// A later leader may commit an earlier one's records that the coordinator never saw, as long as
    /// that has written nothing. They may end the member's session.
    fn holds(&self, world: &World) -> bool {
        let next = world.history(self.log).committed_at(self.end).map(|written| written.epoch);
        world.clock.now() < self.until && next.is_none_or(|epoch| epoch >= self.leader_epoch)
    }
}

#[derive(Default)]
struct Member {
    id: i64,
    epoch: i32,
    owned: Partitions,
    lease: Option<Lease>,
    /// The epochs that it has had under this id.
    epochs: Vec<i32>,
    /// The epoch and the partitions of each heartbeat that it gave up, and that may yet arrive.
    unanswered: Vec<(i32, Partitions)>,
}

impl Member {
    /// A late heartbeat counts while its epoch is the present or the previous one. The protocol
    /// cannot tell it from a new one, so the coordinator may take it to release a partition.
    fn is_sure_of(&self, partition: &PartitionId) -> bool {
        let accepted = &self.epochs[self.epochs.len().saturating_sub(2)..];
        let mut late = self.unanswered.iter().filter(|(epoch, _)| accepted.contains(epoch));
        self.owned.contains(partition) && late.all(|(_, owned)| owned.contains(partition))
    }
}

pub struct ConsumerGroup {
    world: Rc<World>,
    members: [RefCell<Member>; MEMBERS],
    last_owners: RefCell<BTreeMap<PartitionId, usize>>,
    has_settled: Cell<bool>,
}

/// The group's partition, if `node` is its true coordinator and no fault has cost it records.
fn sound_log(world: &World, node: NodeId) -> Option<(PartitionId, LeaderEpoch, Offset)> {
    let topic = world.image().topic_named(OFFSETS_TOPIC)?.clone();
    let id = PartitionId { topic: topic.id, index: partition_for(GROUP, topic.partitions.len()) };
    let is_true = world.is_coordinator(node, GROUP) && !world.has_corrupted_records.get();
    let history = world.history(id);
    (is_true && history.is_whole()).then_some((
        id,
        history.partition.leader_epoch,
        history.committed_end(),
    ))
}

impl ConsumerGroup {
    pub fn start(world: &Rc<World>) {
        let (members, last_owners, has_settled) = Default::default();
        let group = Rc::new(Self { world: world.clone(), members, last_owners, has_settled });
        for at in 0..MEMBERS {
            group.restart(at);
            world.start_client(format!("member {at} of the consumer group"), group.clone().run(at));
        }
    }

    async fn run(self: Rc<Self>, at: usize) {
        let mut known = None;
        while !self.has_settled.get() {
            if known.is_none() || !self.world.one_in(3) {
                known = find_coordinator(&self.world, GROUP).await;
            }
            if let Some(node) = known {
                self.talk_to(at, node).await;
            }
            self.world.sleep(10..200).await;
        }
    }

    /// It goes on as a new process, with nothing.
    fn restart(&self, at: usize) {
        self.members[at].replace(Member { id: self.world.next_serial(), ..Member::default() });
    }

    /// Member 0 is static, and member 1 subscribes by a pattern.
    fn request(&self, at: usize) -> ConsumerGroupHeartbeatRequest {
        let member = self.members[at].borrow();
        let owned = member.owned.iter().map(|id| {
            TopicPartitions::default().with_topic_id(id.topic.0).with_partitions(vec![id.index])
        });
        let names = TOPICS.map(|name| TopicName(name.into()));
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_member_id(member.id.to_string().into())
            .with_member_epoch(member.epoch)
            .with_instance_id((at == 0).then(|| "static".into()))
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
            .with_subscribed_topic_names((at != 1).then(|| names.into()))
            .with_subscribed_topic_regex((at == 1).then(|| "a|b|__.*".into()))
            .with_topic_partitions(Some(owned.collect()))
    }

    async fn talk_to(&self, at: usize, node: NodeId) -> Option<()> {
        let world = &self.world;
        let mut client = Client::connect(&world.tcp, node).await?;
        client.version = Some(1);
        while !self.has_settled.get() {
            let (request, sent) = (self.request(at), world.clock.now());
            if request.member_epoch > 0 && !world.faults_are_over.get() && world.one_in(12) {
                self.restart(at);
                // It leaves, says that it is away, or just dies.
                let epoch = world.among(&[Some(-1), Some(-1 - i32::from(at == 0)), None])?;
                return client.call(&request.with_member_epoch(epoch), REQUEST_TIMEOUT, drop).await;
            }
            let watcher = world.clone();
            let check = move |response| (response, sound_log(&watcher, node));
            let Some((response, log)) = client.call(&request, REQUEST_TIMEOUT, check).await else {
                self.on_unanswered(at);
                return None;
            };
            match response.error_code.err() {
                None => {}
                Some(UnknownMemberId | FencedMemberEpoch | FencedInstanceId | GroupIdNotFound) => {
                    self.restart(at);
                    continue;
                }
                Some(error) => {
                    let is_expected = error.is_retriable() || error == UnreleasedInstanceId;
                    ensure!(is_expected, "a sound heartbeat is not refused", "{response:?}");
                    return None;
                }
            }
            let interval = Duration::from_millis(response.heartbeat_interval_ms as u64);
            let until = sent + Duration::from_millis(SESSION_MS.parse().unwrap());
            let lease = log.map(|(log, leader_epoch, end)| Lease { log, leader_epoch, end, until });
            self.adopt(at, response, lease);
            self.check_owners(at);
            self.check_settled();
            world.clock.sleep(interval).await;
        }
        Some(())
    }

    fn on_unanswered(&self, at: usize) {
        let mut member = self.members[at].borrow_mut();
        let late = (member.epoch, member.owned.clone());
        member.unanswered.push(late);
        // A late join would count at any epoch.
        if member.epoch == 0 {
            drop(member);
            self.restart(at);
        }
    }

    fn adopt(&self, at: usize, response: ConsumerGroupHeartbeatResponse, lease: Option<Lease>) {
        let mut member = self.members[at].borrow_mut();
        let topics = response.assignment.expect("a full request gets it").topic_partitions;
        let partitions = topics.iter().flat_map(|it| {
            it.partitions.iter().map(|&index| PartitionId { topic: TopicId(it.topic_id), index })
        });
        if let Some((old, new)) = member.lease.zip(lease).filter(|_| !member.owned.is_empty())
            && old.leader_epoch < new.leader_epoch
        {
            self.world.count(Event::MembersReloaded);
        }
        if member.epoch != response.member_epoch {
            member.epochs.push(response.member_epoch);
        }
        (member.epoch, member.owned, member.lease) =
            (response.member_epoch, partitions.collect(), lease);
    }

    fn check_owners(&self, at: usize) {
        let (world, member) = (&self.world, self.members[at].borrow());
        let Some(lease) = member.lease.filter(|lease| lease.holds(world)) else { return };
        for partition in member.owned.iter().filter(|it| member.is_sure_of(it)) {
            for other in (0..MEMBERS).filter(|&other| other != at) {
                let other = self.members[other].borrow();
                let is_live = other.lease.is_some_and(|it| it.log == lease.log && it.holds(world));
                ensure!(
                    !(is_live && other.is_sure_of(partition)),
                    "no partition has two owners",
                    "members {} and {} own {partition:?}, at epochs {} and {}",
                    other.id,
                    member.id,
                    other.epoch,
                    member.epoch
                );
            }
            if self.last_owners.borrow_mut().insert(*partition, at).is_some_and(|last| last != at) {
                self.world.count(Event::PartitionsHandedOver);
            }
        }
    }

    /// All are at one epoch, and have even shares of every partition.
    fn check_settled(&self) {
        let members = self.members.each_ref().map(RefCell::borrow);
        let mut owned: Vec<_> = members.iter().flat_map(|it| it.owned.iter().copied()).collect();
        owned.sort();
        let is_even = |it: &Member| it.owned.len().abs_diff(owned.len() / MEMBERS) <= 1;
        let has_settled = self.world.faults_are_over.get()
            && members.iter().all(|it| it.epoch > 0 && it.epoch == members[0].epoch && is_even(it))
            && self.world.image().partitions().map(|(id, _)| id).eq(owned.iter().copied());
        self.has_settled.set(self.has_settled.get() || has_settled);
    }
}

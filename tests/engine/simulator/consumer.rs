//! A consumer that follows one partition from leader to leader, and to the followers that they
//! name.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{LeaderEpoch, NodeId, Offset, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::counts::Event;
use super::history::State;
use super::world::{World, rack_of};
use crate::sim::{Client, ensure, fetch_request, list_offsets_request};

/// How long a reply may take beyond the time that its fetch asks to wait.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
/// Longer than the cluster has to heal, so that a fetch which nothing wakes fails the run.
const ENDLESS_WAIT: Duration = Duration::from_secs(600);
const EARLIEST: i64 = -2;

#[derive(Clone, Copy, Default)]
pub struct Position {
    pub offset: Offset,
    /// The epoch of the last record that was read.
    epoch: Option<LeaderEpoch>,
    /// The epoch of the leader that served it. A client never goes back to an older leader.
    leader_epoch: LeaderEpoch,
}

impl Position {
    pub fn at(offset: Offset) -> Self {
        Self { offset, ..Self::default() }
    }
}

/// What a fetch asked of whom.
#[derive(Clone, Copy)]
pub struct Fetch {
    pub id: PartitionId,
    pub node: NodeId,
    pub leader_epoch: LeaderEpoch,
    pub from: Position,
    pub read_committed: bool,
}

pub enum Fetched {
    Records {
        next: Position,
        /// How far the consumer may read at its isolation level.
        end: Offset,
    },
    /// A fetch session leaves out a partition that has not changed.
    Unchanged,
    OutOfRange,
    Diverged,
    SentTo(NodeId),
    Refused,
}

pub struct Consumer {
    world: Rc<World>,
    id: PartitionId,
    position: Position,
    /// The end in the last reply.
    end: Option<Offset>,
    /// Empty for none.
    rack: String,
}

impl Consumer {
    pub fn new(world: Rc<World>, id: PartitionId) -> Self {
        let rack = if world.one_in(2) { rack_of(NodeId(id.index)) } else { String::new() };
        Self { world, id, position: Position::default(), end: None, rack }
    }

    /// Ends once it has read a record that was written after the faults, and all before it.
    pub async fn run(mut self) {
        while let Some(node) = self.world.guess_leader(self.id).filter(|_| !self.is_done()) {
            if let Some(follower) = self.read_from(node).await {
                self.read_from(follower).await;
            }
            self.world.sleep(10..300).await;
        }
    }

    fn is_done(&self) -> bool {
        let history = self.world.history(self.id);
        history.is_writable && self.end.is_some() && self.position.offset >= history.committed_end()
    }

    fn leader_epoch(&self) -> Option<LeaderEpoch> {
        Some(self.world.image().partition(self.id)?.leader_epoch)
    }

    /// Reads until something fails, or until it is sent to the follower that it returns.
    async fn read_from(&mut self, node: NodeId) -> Option<NodeId> {
        let (world, id) = (self.world.clone(), self.id);
        let incarnation = || world.process(node).map(|process| process.incarnation);
        let mut client = Client::connect(&world.tcp, node).await?;
        let (leader_epoch, connected_to) = (self.leader_epoch()?, incarnation());
        if leader_epoch < self.position.leader_epoch {
            // The metadata has been restored from an older copy.
            self.position = Position::default();
        }
        let mut session = (0, world.among(&[0, -1]));
        self.end = None;
        let read_committed = !world.may_hang(id) && world.one_in(2);
        while !self.is_done() {
            let faults_are_over = world.faults_are_over.get();
            let is_endless = faults_are_over && self.end == Some(self.position.offset);
            let wait = if is_endless { ENDLESS_WAIT } else { world.millis(0..400) };
            let fetch = Fetch { id, node, leader_epoch, from: self.position, read_committed };
            let mut request = fetch_request(&[(id, leader_epoch, fetch.from.offset)], wait);
            (request.session_id, request.session_epoch) = session;
            request.isolation_level = read_committed.into();
            request.rack_id = self.rack.clone().into();
            let partition = &mut request.topics[0].partitions[0];
            partition.last_fetched_epoch = fetch.from.epoch.map_or(-1, |epoch| epoch.0);
            partition.partition_max_bytes =
                world.among(&[if faults_are_over { 8000 } else { 1 }, 2000, 1 << 20]);

            let checker = world.clone();
            let reply =
                client.send(&request, move |it| (it.session_id, fetch.check(&checker, &it)));
            // Once the faults are over, even a very slow read must end.
            let deadline = (!faults_are_over).then(|| world.clock.now() + wait + REQUEST_TIMEOUT);
            let (session_id, fetched) = loop {
                if let Some(reply) =
                    world.clock.within(REQUEST_TIMEOUT, client.receive(&reply)).await
                {
                    break reply?;
                }
                let is_late = deadline.is_some_and(|deadline| deadline < world.clock.now());
                let has_moved =
                    self.leader_epoch()? != leader_epoch || incarnation() != connected_to;
                let may_hang = read_committed && world.may_hang(id);
                if is_late || has_moved || may_hang || self.is_done() {
                    return None;
                }
            };
            session = if session_id == 0 { (0, -1) } else { (session_id, session.1 + 1) };
            match fetched {
                Fetched::Records { next, end } => {
                    if next.offset > self.position.offset && !world.history(id).state(node).leads {
                        world.count(Event::FollowerReads);
                    }
                    (self.position, self.end) = (next, Some(end));
                }
                Fetched::Unchanged => {}
                // The old session would not tell it the end again.
                Fetched::Diverged => (self.position, session) = (Position::default(), (0, 0)),
                Fetched::OutOfRange => {
                    let offset = self.ask_for_start(&mut client).await?;
                    self.position = Position::at(offset);
                }
                Fetched::SentTo(follower) => {
                    let is_near = rack_of(follower) == self.rack && rack_of(node) != self.rack;
                    ensure!(is_near, "a consumer is sent to its rack", "{node} names {follower}");
                    return Some(follower);
                }
                Fetched::Refused => return None,
            }
            if !faults_are_over && world.one_in(10) {
                self.position = Position::default();
            }
            world.sleep(if faults_are_over { 0..5 } else { 0..400 }).await;
        }
        None
    }

    async fn ask_for_start(&self, client: &mut Client) -> Option<Offset> {
        let name = self.world.image().topics.get(&self.id.topic)?.name.clone();
        let request = list_offsets_request(&name, self.id.index, EARLIEST);
        let response = client.call(&request, 4 * REQUEST_TIMEOUT, |response| response).await?;
        let answer = &response.topics[0].partitions[0];
        // The broker may still know an earlier topic by this name.
        (answer.error_code == 0).then(|| answer.offset.min(self.world.history(self.id).start))
    }
}

/// Only damage, a failed disk, or a broker that is not the leader that the client meant, may fail a read.
pub fn check_read_refusal(world: &World, node: NodeId, error: ResponseError) {
    use ResponseError::*;
    let has_cause = match error {
        NotLeaderOrFollower | FencedLeaderEpoch | UnknownLeaderEpoch | OffsetNotAvailable => true,
        UnknownTopicId | UnknownTopicOrPartition | ReplicaNotAvailable => true,
        KafkaStorageError => world.may_be_damaged(node) || world.has_lost_a_disk(node),
        _ => false,
    };
    ensure!(has_cause, "an error has a cause", "node {node} refuses a read with {error:?}");
}

impl Fetch {
    fn check(self, world: &World, response: &FetchResponse) -> Fetched {
        let answer = response.responses.first().map(|topic| &topic.partitions[0]);
        tracing::info!(
            "{}: a fetch from {} on node {} gets {:?}",
            world.history(self.id).name,
            self.from.offset,
            self.node,
            answer.map(|it| {
                let bytes = it.records.as_ref().map_or(0, |records| records.len());
                (it.error_code.err(), it.preferred_read_replica.0, it.last_stable_offset, bytes)
            })
        );
        match answer {
            _ if response.error_code != 0 => Fetched::Refused,
            None => Fetched::Unchanged,
            Some(answer) => self.check_partition(world, answer),
        }
    }

    pub fn check_partition(self, world: &World, answer: &PartitionData) -> Fetched {
        let (Self { node, leader_epoch, from, .. }, history) = (self, world.history(self.id));
        let (state, high_watermark) = (history.state(node), answer.high_watermark);
        let must_agree = history.loss_excused_before.is_none()
            || (state.epoch == leader_epoch
                && state.epoch == history.partition.leader_epoch
                && history.must_agree(node, State { high_watermark, ..state }));
        let check_taken_back = || {
            ensure!(
                !must_agree
                    || from.epoch.is_none()
                    || history.loss_excused_before.is_some_and(|epoch| from.leader_epoch < epoch)
                    || history.behind.contains(&node),
                "nothing read is taken back",
                "{}: the leader of epoch {leader_epoch} lacks what was read up to {}",
                history.name,
                from.offset
            );
        };
        match answer.error_code.err() {
            Some(ResponseError::OffsetOutOfRange) => {
                if from.offset >= history.start {
                    check_taken_back();
                }
                Fetched::OutOfRange
            }
            Some(error) => {
                check_read_refusal(world, node, error);
                Fetched::Refused
            }
            None if answer.diverging_epoch.epoch >= 0 => {
                check_taken_back();
                Fetched::Diverged
            }
            None if answer.preferred_read_replica.0 >= 0 => {
                Fetched::SentTo(NodeId(answer.preferred_read_replica.0))
            }
            None if history.has_skipped => Fetched::Refused,
            None => {
                ensure!(
                    !must_agree || high_watermark <= history.committed_end().max(state.start),
                    "only committed records are read",
                    "{} on node {node} shows a high watermark of {high_watermark}",
                    history.name
                );
                let records = answer.records.as_slice();
                let (offset, epochs) = history.check_read((node, must_agree), from.offset, records);
                world.counts.borrow_mut().add(Event::BatchesRead, epochs.len());
                if !must_agree {
                    return Fetched::Refused;
                }
                let end =
                    if self.read_committed { answer.last_stable_offset } else { high_watermark };
                ensure!(
                    epochs.is_empty() || offset <= end,
                    "no open transaction is read",
                    "{} up to {offset}",
                    history.name
                );
                if self.read_committed {
                    let aborted = answer.aborted_transactions.iter().flatten();
                    let aborted = aborted.map(|it| (it.producer_id.0, it.first_offset)).collect();
                    let count = history.check_committed_read(node, &records.concat(), aborted);
                    world.counts.borrow_mut().add(Event::AbortedBatchesRead, count);
                }
                let next = match epochs.last() {
                    Some(&epoch) => Position { offset, epoch: Some(epoch), leader_epoch },
                    None => from,
                };
                Fetched::Records { next, end }
            }
        }
    }
}

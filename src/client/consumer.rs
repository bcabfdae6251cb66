//! Reads partitions from their leaders, or from the followers that those name.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::aborted::Aborted;
use super::admin::LogEnd;
use super::cluster::{LOOKUP_TIMEOUT, topic_name};
use super::groups::Offsets;
use super::{Client, Connection, Error, PartitionName, Result, Subscription, Topic};
use crate::wire::batch::{self, BatchHeader};
use crate::wire::records::{Record, for_each_record};

const FETCH_WAIT: Duration = Duration::from_millis(500);
pub(super) const FETCH_BYTES: i32 = 16 << 20;
const PARTITION_FETCH_BYTES: i32 = 1 << 20;
/// How soon added partitions and topics are noticed.
const METADATA_MAX_AGE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    End(LogEnd),
    At(i64),
}

pub struct Consumed<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub batch: &'a BatchHeader,
    pub record: Record<'a>,
}

/// A broker's connection, which carries one fetch at a time.
struct BrokerConnection {
    connection: Connection,
    asked_at: Option<Instant>,
    asked: BTreeSet<PartitionName>,
}

pub struct Consumer {
    client: Client,
    subscription: Subscription,
    topics: BTreeMap<String, Topic>,
    refresh_at: Instant,
    is_assigned: bool,
    positions: BTreeMap<PartitionName, Position>,
    /// For `client.rack`.
    pub rack: String,
    /// Forgotten with each refresh of the metadata, so that the leaders choose again.
    followers: BTreeMap<PartitionName, i32>,
    links: BTreeMap<i32, BrokerConnection>,
    /// Rotates the order within a fetch, so that no partition always comes last to its budget.
    turn: usize,
}

impl Consumer {
    /// Reads `topics` from `start`, and whatever joins the subscription later from its beginning.
    pub fn new(
        client: Client,
        subscription: Subscription,
        topics: Vec<Topic>,
        start: Position,
    ) -> Self {
        Self {
            positions: topics.iter().flat_map(places).map(|place| (place, start)).collect(),
            client,
            subscription,
            topics: topics.into_iter().map(|topic| (topic.name.clone(), topic)).collect(),
            refresh_at: Instant::now() + METADATA_MAX_AGE,
            is_assigned: false,
            rack: String::new(),
            followers: BTreeMap::new(),
            links: BTreeMap::new(),
            turn: 0,
        }
    }

    /// Reads these partitions from now on, and no others.
    pub fn assign(&mut self, positions: BTreeMap<PartitionName, Position>) {
        (self.positions, self.is_assigned, self.refresh_at) = (positions, true, Instant::now());
        self.links.clear();
    }

    /// Where it stands in each partition.
    pub fn positions(&self) -> &BTreeMap<PartitionName, Position> {
        &self.positions
    }

    /// The offset of the next record to deliver, in the partitions where that is known.
    pub fn offsets(&self) -> Offsets {
        let known = |(place, position): (&PartitionName, &Position)| match *position {
            Position::At(offset) => Some((place.clone(), offset)),
            Position::End(_) => None,
        };
        self.positions.iter().filter_map(known).collect()
    }

    /// Waits up to `wait` for records and shows each to `visit`.
    ///
    /// The partitions that can be read are read even when others give an error. After a retriable
    /// error, or OFFSET_OUT_OF_RANGE, the caller may go on: the latter moves that partition to
    /// the nearer end of its log.
    pub fn poll(
        &mut self,
        wait: Duration,
        visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut errors = Vec::new();
        if Instant::now() >= self.refresh_at {
            self.followers.clear();
            errors.extend(self.refresh().err());
        }
        let mut by_broker = BTreeMap::<_, Vec<_>>::new();
        for place in self.positions.keys() {
            match self.topics.get(&place.0).map(|topic| topic.leader(place.1)) {
                Some(Ok(leader)) => {
                    let broker = self.followers.get(place).copied().unwrap_or(leader);
                    by_broker.entry(broker).or_default().push(place.clone());
                }
                Some(Err(error)) => errors.push(error),
                None => {}
            }
        }
        for (broker, partitions) in by_broker {
            if let Err(error) = self.ask(broker, partitions) {
                self.links.remove(&broker);
                errors.push(error);
            }
        }
        // With trouble to report, a long wait would only delay the next try.
        let wait = if errors.is_empty() { wait } else { wait.min(FETCH_WAIT / 10) };
        let answered = self.answered(wait);
        'brokers: for broker in answered.map_err(|cause| network("waiting for brokers", cause))? {
            let partitions = self.receive(broker).unwrap_or_else(|error| {
                self.links.remove(&broker);
                errors.push(error);
                Vec::new()
            });
            for (place, data) in &partitions {
                match self.deliver(broker, place, data, visit) {
                    Ok(ControlFlow::Continue(())) => {}
                    Ok(ControlFlow::Break(())) => break 'brokers,
                    Err(error) => errors.push(error),
                }
            }
        }
        let Some(error) = errors.into_iter().min_by_key(Error::is_retriable) else { return Ok(()) };
        self.client.change_contact();
        self.refresh_at = Instant::now();
        Err(error)
    }

    fn refresh(&mut self) -> Result<()> {
        let topics = self.subscription.topics(&mut self.client)?;
        let beginning = Position::End(LogEnd::Earliest);
        for topic in &topics {
            if self.topics.get(&topic.name).is_some_and(|known| known.id != topic.id) {
                // Deleted and made again: the old offsets mean nothing now.
                self.positions.retain(|(name, index), at| {
                    if *name == topic.name {
                        *at = beginning;
                    }
                    *name != topic.name || (*index as usize) < topic.partitions.len()
                });
                self.links.clear();
            }
            for place in places(topic).filter(|_| !self.is_assigned) {
                self.positions.entry(place).or_insert(beginning);
            }
        }
        let topics = topics.into_iter().map(|topic| (topic.name.clone(), topic)).collect();
        let before = std::mem::replace(&mut self.topics, topics);
        for ((name, _), at) in &mut self.positions {
            // Deleted: there is nothing to commit, and a topic that takes its name is all new.
            if before.contains_key(name) && !self.topics.contains_key(name) {
                *at = beginning;
            }
        }
        self.positions.retain(|(name, _), _| self.is_assigned || self.topics.contains_key(name));
        let misses_one = self.positions.keys().any(|(name, _)| !self.topics.contains_key(name));
        self.refresh_at = Instant::now() + if misses_one { FETCH_WAIT } else { METADATA_MAX_AGE };
        Ok(())
    }

    /// Makes sure that a fetch is in flight to `broker`.
    fn ask(&mut self, broker: i32, mut partitions: Vec<PartitionName>) -> Result<()> {
        if self.links.get(&broker).is_some_and(|link| link.asked_at.is_some()) {
            return Ok(());
        }
        for of_topic in partitions.chunk_by(|a, b| a.0 == b.0) {
            self.resolve(broker, of_topic, LogEnd::Earliest)?;
            self.resolve(broker, of_topic, LogEnd::Latest)?;
        }
        self.turn += 1;
        let first = self.turn % partitions.len();
        partitions.rotate_left(first);
        let mut connection = match self.links.remove(&broker) {
            Some(link) => link.connection,
            None => self.client.open(broker)?,
        };
        connection.send(&self.request(&partitions), LOOKUP_TIMEOUT)?;
        let asked = partitions.into_iter().collect();
        self.links
            .insert(broker, BrokerConnection { connection, asked_at: Some(Instant::now()), asked });
        Ok(())
    }

    fn resolve(&mut self, broker: i32, of_topic: &[PartitionName], end: LogEnd) -> Result<()> {
        let at_end = of_topic.iter().filter(|place| self.positions[place] == Position::End(end));
        let unresolved: Vec<_> = at_end.map(|place| place.1).collect();
        if !unresolved.is_empty() {
            let topic = &self.topics[&of_topic[0].0];
            for (index, offset) in
                self.client.topic_admin().offsets(topic, broker, &unresolved, end)?
            {
                let position = self.positions.entry((topic.name.clone(), index));
                position.and_modify(|at| *at = Position::At(offset));
            }
        }
        Ok(())
    }

    fn request(&self, partitions: &[PartitionName]) -> FetchRequest {
        let wanted = |place: &PartitionName| {
            let Position::At(offset) = self.positions[place] else { return None };
            let partition = FetchPartition::default().with_partition(place.1);
            Some(
                partition.with_fetch_offset(offset).with_partition_max_bytes(PARTITION_FETCH_BYTES),
            )
        };
        let topics = partitions.chunk_by(|a, b| a.0 == b.0).map(|of_topic| {
            FetchTopic::default()
                .with_topic(topic_name(&of_topic[0].0))
                .with_partitions(of_topic.iter().filter_map(wanted).collect())
        });
        FetchRequest::default()
            .with_max_wait_ms(FETCH_WAIT.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(FETCH_BYTES)
            .with_isolation_level(self.client.reads_committed.into())
            .with_rack_id(self.rack.clone().into())
            .with_topics(topics.collect())
    }

    /// The brokers whose reply has begun to arrive, or is overdue.
    fn answered(&self, wait: Duration) -> io::Result<Vec<i32>> {
        let mut poll = Poll::new()?;
        let waiting = || self.links.iter().filter(|(_, link)| link.asked_at.is_some());
        for (&broker, link) in waiting() {
            let fd = link.connection.as_raw_fd();
            poll.registry().register(
                &mut SourceFd(&fd),
                Token(broker as usize),
                Interest::READABLE,
            )?;
        }
        let mut events = Events::with_capacity(self.links.len().max(1));
        match poll.poll(&mut events, Some(wait)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        let due = waiting().filter(|(broker, link)| {
            events.iter().any(|event| event.token() == Token(**broker as usize))
                || link.asked_at.is_some_and(|at| at.elapsed() > LOOKUP_TIMEOUT)
        });
        Ok(due.map(|(broker, _)| *broker).collect())
    }

    fn receive(&mut self, broker: i32) -> Result<Vec<(PartitionName, PartitionData)>> {
        let Some(link) = self.links.get_mut(&broker) else { return Ok(Vec::new()) };
        link.asked_at = None;
        let reply = link.connection.receive::<FetchRequest>(FETCH_WAIT * 4)?;
        Error::check(reply.error_code, None, || format!("a fetch from broker {broker}"))?;
        let partitions = reply.responses.into_iter().flat_map(|topic| {
            let name = topic.topic.to_string();
            topic
                .partitions
                .into_iter()
                .map(move |data| ((name.clone(), data.partition_index), data))
        });
        Ok(partitions.filter(|(place, _)| link.asked.contains(place)).collect())
    }

    fn deliver(
        &mut self,
        broker: i32,
        place: &PartitionName,
        data: &PartitionData,
        visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let (index, mut flow) = (place.1, ControlFlow::Continue(()));
        let (Some(&Position::At(mut next)), Some(topic)) =
            (self.positions.get(place), self.topics.get(&place.0))
        else {
            return Ok(flow);
        };
        if data.error_code != 0 && topic.leader(index).is_ok_and(|it| it != broker) {
            self.followers.remove(place);
            return Ok(flow);
        }
        if data.error_code == 0 && data.preferred_read_replica.0 >= 0 {
            self.followers.insert(place.clone(), data.preferred_read_replica.0);
        }
        if data.error_code == ResponseError::OffsetOutOfRange.code() {
            return Err(self.move_into_range(broker, place, next)?);
        }
        Error::check(data.error_code, None, || topic.subject(index))?;
        let mut aborted = Aborted::new(data.aborted_transactions.as_deref().unwrap_or_default());
        for batch @ (header, _) in batch::batches(data.records.as_deref().unwrap_or_default()) {
            flow = visit_batch(broker, (topic, index), batch, aborted.holds(header), |consumed| {
                // A batch is served whole, so it may begin before the offset that was asked for.
                if consumed.record.offset < next {
                    return ControlFlow::Continue(());
                }
                next = consumed.record.offset + 1;
                visit(consumed)
            })?;
            if flow.is_continue() {
                next = next.max(header.next_offset());
            }
            self.positions.insert(place.clone(), Position::At(next));
            if flow.is_break() {
                break;
            }
        }
        Ok(flow)
    }

    /// Moves a partition to the nearer end of its log, and returns the error that says so.
    fn move_into_range(
        &mut self,
        broker: i32,
        place: &PartitionName,
        offset: i64,
    ) -> Result<Error> {
        let (topic, index, mut moved) = (&self.topics[&place.0], place.1, offset);
        for end in [LogEnd::Earliest, LogEnd::Latest] {
            for (_, bound) in self.client.topic_admin().offsets(topic, broker, &[index], end)? {
                moved = if end == LogEnd::Earliest { moved.max(bound) } else { moved.min(bound) };
            }
        }
        self.positions.insert(place.clone(), Position::At(moved));
        Ok(Error::Refused {
            subject: topic.subject(index),
            code: ResponseError::OffsetOutOfRange,
            explanation: format!("offset {offset} is outside the log, so reading from {moved}"),
        })
    }
}

/// Checks a batch, and shows its records unless it is a marker or aborted.
pub(super) fn visit_batch(
    broker: i32,
    (topic, partition): (&Topic, i32),
    (header, bytes): (&BatchHeader, &[u8]),
    is_aborted: bool,
    mut visit: impl FnMut(Consumed<'_>) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let damaged = |why: String| Error::Protocol {
        address: format!("broker {broker}"),
        problem: format!(
            "sent a damaged batch at offset {} of {}: {why}",
            header.base_offset(),
            topic.subject(partition)
        ),
    };
    if !batch::checksum_holds(bytes) {
        return Err(damaged("its checksum does not match".to_owned()));
    }
    let mut flow = ControlFlow::Continue(());
    if !is_aborted && !header.is_control() {
        for_each_record(bytes, |record| {
            flow = visit(Consumed { topic: &topic.name, partition, batch: header, record });
            flow
        })
        .map_err(|error| damaged(error.to_string()))?;
    }
    Ok(flow)
}

fn places(topic: &Topic) -> impl Iterator<Item = PartitionName> {
    topic.partitions.iter().map(|partition| (topic.name.clone(), partition.index))
}

fn network(doing: &str, cause: io::Error) -> Error {
    Error::Network { address: doing.to_owned(), cause }
}

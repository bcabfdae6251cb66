//! Reads a topic's partitions from their leaders.

use std::collections::BTreeMap;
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

use super::admin::LogEnd;
use super::cluster::{LOOKUP_TIMEOUT, topic_name};
use super::{Client, Connection, Error, Result, Topic};
use crate::wire::batch::{self, BatchHeader};
use crate::wire::records::{Record, for_each_record};

const FETCH_WAIT: Duration = Duration::from_millis(500);
const FETCH_BYTES: i32 = 16 << 20;
const PARTITION_FETCH_BYTES: i32 = 1 << 20;
/// How soon added partitions are noticed.
const METADATA_MAX_AGE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    End(LogEnd),
    At(i64),
}

pub struct Consumed<'a> {
    pub partition: i32,
    pub batch: &'a BatchHeader,
    pub record: Record<'a>,
}

/// A leader's connection, which carries one fetch at a time.
struct Link {
    connection: Connection,
    asked_at: Option<Instant>,
    asked: Vec<i32>,
}

pub struct Consumer {
    client: Client,
    topic: Topic,
    refresh_at: Instant,
    whole_topic: bool,
    positions: BTreeMap<i32, Position>,
    links: BTreeMap<i32, Link>,
    /// Rotates the order within a fetch, so that no partition always comes last to its budget.
    turn: usize,
}

impl Consumer {
    /// Reads one partition, or all of them, from `start`.
    pub fn new(client: Client, topic: Topic, only: Option<i32>, start: Position) -> Self {
        let indexes = topic.partitions.iter().map(|partition| partition.index);
        let chosen = indexes.filter(|index| only.is_none_or(|only| only == *index));
        Self {
            positions: chosen.map(|index| (index, start)).collect(),
            client,
            topic,
            refresh_at: Instant::now() + METADATA_MAX_AGE,
            whole_topic: only.is_none(),
            links: BTreeMap::new(),
            turn: 0,
        }
    }

    /// Reads these partitions from now on, and no others.
    pub fn assign(&mut self, positions: BTreeMap<i32, Position>) {
        (self.positions, self.whole_topic, self.refresh_at) = (positions, false, Instant::now());
        self.links.clear();
    }

    /// The offset of the next record to deliver, in the partitions where that is known.
    pub fn offsets(&self) -> BTreeMap<i32, i64> {
        let known = |(&index, position): (&i32, &Position)| match *position {
            Position::At(offset) => Some((index, offset)),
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
            errors.extend(self.refresh().err());
        }
        errors.extend(self.positions.keys().find_map(|index| self.topic.leader(*index).err()));
        for (leader, partitions) in self.topic.by_leader() {
            if let Err(error) = self.ask(leader, partitions) {
                self.links.remove(&leader);
                errors.push(error);
            }
        }
        // With trouble to report, a long wait would only delay the next try.
        let wait = if errors.is_empty() { wait } else { wait.min(FETCH_WAIT / 10) };
        let answered = self.answered(wait);
        'leaders: for leader in answered.map_err(|cause| network("waiting for brokers", cause))? {
            let partitions = self.receive(leader).unwrap_or_else(|error| {
                self.links.remove(&leader);
                errors.push(error);
                Vec::new()
            });
            for data in &partitions {
                match self.deliver(leader, data, visit) {
                    Ok(ControlFlow::Continue(())) => {}
                    Ok(ControlFlow::Break(())) => break 'leaders,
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
        let topic = self.client.topic(&self.topic.name)?;
        if topic.id != self.topic.id {
            // Deleted and made again: the old offsets mean nothing now.
            self.positions.values_mut().for_each(|at| *at = Position::End(LogEnd::Earliest));
            self.positions.retain(|index, _| (*index as usize) < topic.partitions.len());
            self.links.clear();
        }
        for partition in topic.partitions.iter().filter(|_| self.whole_topic) {
            self.positions.entry(partition.index).or_insert(Position::End(LogEnd::Earliest));
        }
        self.topic = topic;
        self.refresh_at = Instant::now() + METADATA_MAX_AGE;
        Ok(())
    }

    /// Makes sure that a fetch is in flight to `leader`.
    fn ask(&mut self, leader: i32, mut partitions: Vec<i32>) -> Result<()> {
        partitions.retain(|index| self.positions.contains_key(index));
        let busy = self.links.get(&leader).is_some_and(|link| link.asked_at.is_some());
        if busy || partitions.is_empty() {
            return Ok(());
        }
        self.resolve(leader, &partitions, LogEnd::Earliest)?;
        self.resolve(leader, &partitions, LogEnd::Latest)?;
        self.turn += 1;
        let first = self.turn % partitions.len();
        partitions.rotate_left(first);
        let mut connection = match self.links.remove(&leader) {
            Some(link) => link.connection,
            None => self.client.open(leader)?,
        };
        connection.send(&self.request(&partitions), LOOKUP_TIMEOUT)?;
        let link = Link { connection, asked_at: Some(Instant::now()), asked: partitions };
        self.links.insert(leader, link);
        Ok(())
    }

    fn resolve(&mut self, leader: i32, partitions: &[i32], end: LogEnd) -> Result<()> {
        let is_at_end = |index: &i32| self.positions[index] == Position::End(end);
        let unresolved: Vec<_> = partitions.iter().copied().filter(is_at_end).collect();
        if !unresolved.is_empty() {
            for (index, offset) in self.client.offsets(&self.topic, leader, &unresolved, end)? {
                self.positions.entry(index).and_modify(|at| *at = Position::At(offset));
            }
        }
        Ok(())
    }

    fn request(&self, partitions: &[i32]) -> FetchRequest {
        let wanted = partitions.iter().filter_map(|&index| {
            let Position::At(offset) = self.positions[&index] else { return None };
            let partition = FetchPartition::default().with_partition(index);
            Some(
                partition.with_fetch_offset(offset).with_partition_max_bytes(PARTITION_FETCH_BYTES),
            )
        });
        let topic = FetchTopic::default()
            .with_topic(topic_name(&self.topic.name))
            .with_partitions(wanted.collect());
        FetchRequest::default()
            .with_max_wait_ms(FETCH_WAIT.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(FETCH_BYTES)
            .with_topics(vec![topic])
    }

    /// The leaders whose reply has begun to arrive, or is overdue.
    fn answered(&self, wait: Duration) -> io::Result<Vec<i32>> {
        let mut poll = Poll::new()?;
        let waiting = || self.links.iter().filter(|(_, link)| link.asked_at.is_some());
        for (&leader, link) in waiting() {
            let fd = link.connection.as_raw_fd();
            poll.registry().register(
                &mut SourceFd(&fd),
                Token(leader as usize),
                Interest::READABLE,
            )?;
        }
        let mut events = Events::with_capacity(self.links.len().max(1));
        match poll.poll(&mut events, Some(wait)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        let due = waiting().filter(|(leader, link)| {
            events.iter().any(|event| event.token() == Token(**leader as usize))
                || link.asked_at.is_some_and(|at| at.elapsed() > LOOKUP_TIMEOUT)
        });
        Ok(due.map(|(leader, _)| *leader).collect())
    }

    fn receive(&mut self, leader: i32) -> Result<Vec<PartitionData>> {
        let Some(link) = self.links.get_mut(&leader) else { return Ok(Vec::new()) };
        link.asked_at = None;
        let reply = link.connection.receive::<FetchRequest>(FETCH_WAIT * 4)?;
        Error::check(reply.error_code, None, || format!("a fetch from broker {leader}"))?;
        let partitions = reply.responses.into_iter().flat_map(|topic| topic.partitions);
        Ok(partitions.filter(|data| link.asked.contains(&data.partition_index)).collect())
    }

    fn deliver(
        &mut self,
        leader: i32,
        data: &PartitionData,
        visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let index = data.partition_index;
        let mut flow = ControlFlow::Continue(());
        let Some(&Position::At(mut next)) = self.positions.get(&index) else { return Ok(flow) };
        if data.error_code == ResponseError::OffsetOutOfRange.code() {
            return Err(self.move_into_range(leader, index, next)?);
        }
        Error::check(data.error_code, None, || self.topic.subject(index))?;
        for (header, bytes) in batch::batches(data.records.as_deref().unwrap_or_default()) {
            let damaged = |why: String| Error::Protocol {
                address: format!("broker {leader}"),
                problem: format!(
                    "sent a damaged batch at offset {} of {}: {why}",
                    header.base_offset(),
                    self.topic.subject(index)
                ),
            };
            if !batch::checksum_holds(bytes) {
                return Err(damaged("its checksum does not match".to_owned()));
            }
            if !header.is_control() {
                // A batch is served whole, so it may begin before the offset that was asked for.
                for_each_record(bytes, |record| {
                    if record.offset >= next {
                        next = record.offset + 1;
                        flow = visit(Consumed { partition: index, batch: header, record });
                    }
                    flow
                })
                .map_err(|error| damaged(error.to_string()))?;
            }
            if flow.is_continue() {
                next = next.max(header.next_offset());
            }
            self.positions.insert(index, Position::At(next));
            if flow.is_break() {
                break;
            }
        }
        Ok(flow)
    }

    /// Moves a partition to the nearer end of its log, and returns the error that says so.
    fn move_into_range(&mut self, leader: i32, index: i32, offset: i64) -> Result<Error> {
        let mut moved = offset;
        for end in [LogEnd::Earliest, LogEnd::Latest] {
            for (_, bound) in self.client.offsets(&self.topic, leader, &[index], end)? {
                moved = if end == LogEnd::Earliest { moved.max(bound) } else { moved.min(bound) };
            }
        }
        self.positions.insert(index, Position::At(moved));
        Ok(Error::Refused {
            subject: self.topic.subject(index),
            code: ResponseError::OffsetOutOfRange,
            explanation: format!("offset {offset} is outside the log, so reading from {moved}"),
        })
    }
}

fn network(doing: &str, cause: io::Error) -> Error {
    Error::Network { address: doing.to_owned(), cause }
}

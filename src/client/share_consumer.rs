//! A member of a share group (KIP-932).
//!
//! It asks one broker at a time, for no more records than its caller wants. A record that it took
//! and gave back would lose one of its deliveries.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use kafka_protocol::messages::share_acknowledge_request::{
    AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch,
};
use kafka_protocol::messages::share_fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::{
    ShareAcknowledgeRequest, ShareFetchRequest, ShareGroupHeartbeatRequest,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::cluster::{LOOKUP_TIMEOUT, topic_name};
use super::consumer::{Consumed, FETCH_BYTES, visit_batch};
use super::consumer_member::{Partitions, after};
use super::coordinator_link::{CoordinatorLink, TOPICS_MAX_AGE};
use super::groups::{check_group, group_id};
use super::{Client, Connection, Error, Result, Subscription, Topic};
use crate::wire::batch;
use crate::wire::fetch::next_session_epoch;
use crate::wire::member_epoch::{JOINING, LEAVING};

/// The first in which a fetch can set an exact limit.
const VERSION: i16 = 2;
const RECORD_LIMIT_MODE: i8 = 1;
const ACCEPT: i8 = 1;
const FETCH_RECORDS: u64 = 2000;
/// For one round of all the brokers.
const FETCH_WAIT: Duration = Duration::from_millis(300);

struct Session {
    connection: Connection,
    partitions: Partitions,
    epoch: i32,
}

pub struct ShareConsumer {
    link: CoordinatorLink,
    subscription: Subscription,
    id: StrBytes,
    epoch: i32,
    heartbeat_at: Instant,
    assigned: Partitions,
    topics: BTreeMap<Uuid, Topic>,
    refresh_at: Instant,
    sessions: BTreeMap<i32, Session>,
    /// The broker that was asked last, and what it has delivered.
    broker: i32,
    delivered: Vec<AcknowledgeTopic>,
    empty_fetches: usize,
}

impl ShareConsumer {
    pub fn new(client: Client, group: String, subscription: Subscription) -> Self {
        Self {
            link: CoordinatorLink::new(client, group),
            subscription,
            id: Uuid::new_v4().to_string().into(),
            epoch: JOINING,
            heartbeat_at: Instant::now(),
            assigned: Partitions::new(),
            topics: BTreeMap::new(),
            refresh_at: Instant::now(),
            sessions: BTreeMap::new(),
            broker: -1,
            delivered: Vec::new(),
            empty_fetches: 0,
        }
    }

    /// Joins, or stays in the group. Returns whether its partitions have changed.
    pub fn heartbeat_if_due(&mut self) -> Result<bool> {
        if Instant::now() >= self.refresh_at {
            let topics = self.subscription.topics(&mut self.link.client)?;
            self.topics = topics.into_iter().map(|topic| (topic.id, topic)).collect();
            self.refresh_at = Instant::now() + TOPICS_MAX_AGE;
        }
        if Instant::now() < self.heartbeat_at || self.topics.is_empty() {
            return Ok(false);
        }
        let names = self.topics.values().map(|topic| topic_name(&topic.name));
        let request = self.heartbeat(self.epoch).with_subscribed_topic_names(Some(names.collect()));
        let reply = self.link.call(&request, LOOKUP_TIMEOUT, &|| true)?;
        let error = (reply.error_code, reply.error_message.as_ref());
        if !self.link.check_heartbeat(error, self.epoch == JOINING)? {
            self.epoch = JOINING;
            return Ok(false);
        }
        (self.epoch, self.heartbeat_at) = (reply.member_epoch, after(reply.heartbeat_interval_ms));
        let Some(assignment) = reply.assignment else { return Ok(false) };
        let topics = assignment.topic_partitions.iter();
        let assigned = topics.flat_map(|it| it.partitions.iter().map(|&at| (it.topic_id, at)));
        let has_changed =
            std::mem::replace(&mut self.assigned, assigned.collect()) != self.assigned;
        if has_changed {
            self.refresh_at = Instant::now();
        }
        Ok(has_changed)
    }

    /// Whether the coordinator has yet to give it any partition.
    pub fn is_unassigned(&self) -> bool {
        self.assigned.is_empty() && !self.topics.is_empty()
    }

    /// Shows up to `wanted` records to `visit`. They stay locked until [`Self::accept`].
    pub fn poll(
        &mut self,
        (wait, wanted): (Duration, u64),
        visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let (mut by_broker, mut leaders) = (BTreeMap::<_, Partitions>::new(), Ok(()));
        for &(id, index) in &self.assigned {
            match self.topics.get(&id).map(|topic| topic.leader(index)) {
                Some(Ok(leader)) => drop(by_broker.entry(leader).or_default().insert((id, index))),
                Some(Err(error)) => leaders = Err(error),
                None => {}
            }
        }
        self.sessions.retain(|broker, it| by_broker.get(broker) == Some(&it.partitions));
        let brokers: BTreeSet<_> = by_broker.keys().copied().collect();
        let wait = wait.min(FETCH_WAIT) / brokers.len().max(1) as u32;
        let fetched = match brokers.range(self.broker + 1..).chain(&brokers).next() {
            None => {
                std::thread::sleep(wait);
                Ok(())
            }
            Some(&broker) => {
                // While another broker has records, this one must not hold them up.
                let wait = if self.empty_fetches < brokers.len() { Duration::ZERO } else { wait };
                (self.broker, self.empty_fetches) = (broker, self.empty_fetches + 1);
                self.fetch(&by_broker[&broker], (wait, wanted), visit)
            }
        };
        fetched.and(leaders).inspect_err(|_| {
            self.link.client.change_contact();
            self.refresh_at = Instant::now();
        })
    }

    fn fetch(
        &mut self,
        partitions: &Partitions,
        (wait, wanted): (Duration, u64),
        visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut session = match self.sessions.remove(&self.broker) {
            Some(session) => session,
            None => {
                let connection = self.link.client.open(self.broker)?;
                Session { connection, partitions: partitions.clone(), epoch: 0 }
            }
        };
        let added: Vec<_> = partitions.iter().filter(|_| session.epoch == 0).collect();
        let topics = added.chunk_by(|a, b| a.0 == b.0).map(|run| {
            let each = run.iter().map(|it| FetchPartition::default().with_partition_index(it.1));
            FetchTopic::default().with_topic_id(run[0].0).with_partitions(each.collect())
        });
        let records = wanted.min(FETCH_RECORDS) as i32;
        let request = ShareFetchRequest::default()
            .with_group_id(Some(group_id(&self.link.group)))
            .with_member_id(Some(self.id.clone()))
            .with_share_session_epoch(session.epoch)
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(FETCH_BYTES)
            .with_max_records(records)
            .with_batch_size(records)
            .with_share_acquire_mode(RECORD_LIMIT_MODE)
            .with_topics(topics.collect());
        let reply = session.connection.call_at(VERSION, &request, LOOKUP_TIMEOUT)?;
        self.link.check_reply(reply.error_code, reply.error_message.as_ref())?;
        session.epoch = next_session_epoch(session.epoch);
        self.sessions.insert(self.broker, session);
        let (mut outcome, mut flow) = (Ok(()), ControlFlow::Continue(()));
        for of_topic in reply.responses {
            let Some(topic) = self.topics.get(&of_topic.topic_id) else { continue };
            let mut partitions = Vec::new();
            for data in &of_topic.partitions {
                let mut shown_to = 0;
                if flow.is_continue() {
                    match show(self.broker, topic, data, &mut shown_to, visit) {
                        Ok(next) => flow = next,
                        Err(error) => outcome = Err(error),
                    }
                }
                partitions.extend(acceptance(data, shown_to));
            }
            if !partitions.is_empty() {
                let delivered = AcknowledgeTopic::default().with_topic_id(topic.id);
                self.delivered.push(delivered.with_partitions(partitions));
                self.empty_fetches = 0;
            }
        }
        outcome
    }

    /// Accepts what the last poll has shown. After an error, some of it may be delivered again.
    pub fn accept(&mut self) -> Result<()> {
        let topics = std::mem::take(&mut self.delivered);
        let session = (!topics.is_empty()).then(|| self.sessions.remove(&self.broker));
        let Some(mut session) = session.flatten() else { return Ok(()) };
        let request = ShareAcknowledgeRequest::default()
            .with_group_id(Some(group_id(&self.link.group)))
            .with_member_id(Some(self.id.clone()))
            .with_share_session_epoch(session.epoch)
            .with_topics(topics);
        let reply = session.connection.call_at(VERSION, &request, LOOKUP_TIMEOUT)?;
        let codes = reply.responses.iter().flat_map(|it| &it.partitions).map(|it| it.error_code);
        codes.chain([reply.error_code]).try_for_each(|code| check_group(code, &self.link.group))?;
        session.epoch = next_session_epoch(session.epoch);
        self.sessions.insert(self.broker, session);
        Ok(())
    }

    /// The end of its connections releases whatever it has not accepted.
    pub fn leave(mut self) -> Result<()> {
        if self.epoch == JOINING {
            return Ok(());
        }
        let reply = self.link.call(&self.heartbeat(LEAVING), LOOKUP_TIMEOUT, &|| true)?;
        check_group(reply.error_code, &self.link.group)
    }

    fn heartbeat(&self, epoch: i32) -> ShareGroupHeartbeatRequest {
        ShareGroupHeartbeatRequest::default()
            .with_group_id(group_id(&self.link.group))
            .with_member_id(self.id.clone())
            .with_member_epoch(epoch)
    }
}

/// Shows the records that were acquired, since batches are served whole. `shown_to` follows it.
fn show(
    broker: i32,
    topic: &Topic,
    data: &PartitionData,
    shown_to: &mut i64,
    visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let index = data.partition_index;
    Error::check(data.error_code, data.error_message.as_ref(), || topic.subject(index))?;
    let mut acquired = data.acquired_records.iter().peekable();
    for batch in batch::batches(data.records.as_deref().unwrap_or_default()) {
        let flow = visit_batch(broker, (topic, index), batch, false, |consumed| {
            let offset = consumed.record.offset;
            while acquired.next_if(|range| range.last_offset < offset).is_some() {}
            *shown_to = offset + 1;
            match acquired.peek().is_some_and(|range| range.first_offset <= offset) {
                true => visit(consumed),
                false => ControlFlow::Continue(()),
            }
        })?;
        if flow.is_break() {
            return Ok(flow);
        }
    }
    *shown_to = i64::MAX;
    Ok(ControlFlow::Continue(()))
}

/// For the acquired offsets below `end`.
fn acceptance(data: &PartitionData, end: i64) -> Option<AcknowledgePartition> {
    let batches = data.acquired_records.iter().filter(|it| it.first_offset < end).map(|range| {
        AcknowledgementBatch::default()
            .with_first_offset(range.first_offset)
            .with_last_offset(range.last_offset.min(end - 1))
            .with_acknowledge_types(vec![ACCEPT])
    });
    let partition = AcknowledgePartition::default().with_partition_index(data.partition_index);
    Some(partition.with_acknowledgement_batches(batches.collect()))
        .filter(|it| !it.acknowledgement_batches.is_empty())
}

//! The requests with which a mirror reads and writes partitions.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiKey, DeleteRecordsRequest, FetchRequest, ProduceRequest};
use uuid::Uuid;

use crate::client::admin::{LogEnd, PATIENCE};
use crate::client::{Backoff, Client, Connection, Error, Result, Topic, topic_name};
use crate::ids::Offset;
use crate::wire::TOPIC_IDS_FROM;
use crate::wire::mirror::{self, Run};

/// A little longer than a broker is given.
const REPLY_TIMEOUT: Duration = PATIENCE.saturating_add(Duration::from_secs(15));
/// Below a whole fetch, so that two busy partitions can share one.
const PARTITION_FETCH_BYTES: i32 = 4 << 20;

/// A partition in one of the clusters.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub topic: &'a str,
    pub id: Uuid,
    pub index: i32,
}

impl<'a> Place<'a> {
    pub fn of(topic: &'a Topic, index: i32) -> Self {
        Self { topic: &topic.name, id: topic.id, index }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}

#[derive(Clone, Copy, Default)]
pub struct FetchOptions {
    pub bytes: i32,
    pub wait: Duration,
    pub reads_committed: bool,
}

/// The answer for each of `wanted`. A broker leaves some out while it enforces a quota.
pub fn fetch(
    connection: &mut Connection,
    wanted: &[(Place, Offset)],
    options: FetchOptions,
) -> Result<Vec<Option<Result<PartitionData>>>> {
    // By its id, a topic that has been created again is never taken for the old one.
    let by_id = wanted.iter().all(|(place, _)| !place.id.is_nil())
        && connection.pin_version(ApiKey::Fetch, TOPIC_IDS_FROM).is_ok();
    let topics = wanted.chunk_by(|a, b| a.0.topic == b.0.topic).map(|of_topic| {
        let partitions = of_topic.iter().map(|&(place, offset)| {
            let partition = FetchPartition::default().with_partition(place.index);
            let bytes = options.bytes.min(PARTITION_FETCH_BYTES);
            partition.with_fetch_offset(offset).with_partition_max_bytes(bytes)
        });
        let (topic, place) =
            (FetchTopic::default().with_partitions(partitions.collect()), of_topic[0].0);
        if by_id {
            topic.with_topic_id(place.id)
        } else {
            topic.with_topic(topic_name(place.topic))
        }
    });
    let request = FetchRequest::default()
        .with_max_wait_ms(options.wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_max_bytes(options.bytes)
        .with_isolation_level(options.reads_committed.into())
        .with_topics(topics.collect());
    let mut reply = connection.call(&request, REPLY_TIMEOUT)?;
    Error::check(reply.error_code, None, || "a fetch".into())?;
    let mut found = HashMap::new();
    for topic in &mut reply.responses {
        let key = |index| (topic.topic_id, topic.topic.clone(), index);
        found.extend(topic.partitions.drain(..).map(|it| (key(it.partition_index), it)));
    }
    let answer = |&(place, _): &(Place, Offset)| {
        let (id, name) = if by_id { (place.id, "") } else { (Uuid::nil(), place.topic) };
        let data = found.remove(&(id, topic_name(name), place.index))?;
        Some(Error::check(data.error_code, None, || place.to_string()).map(|()| data))
    };
    Ok(wanted.iter().map(answer).collect())
}

pub fn fetch_one(
    (client, leader): (&mut Client, i32),
    wanted: (Place, Offset),
    options: FetchOptions,
) -> Result<PartitionData> {
    let mut found = client.with_broker(leader, |it| fetch(it, &[wanted], options))?;
    found.pop().flatten().unwrap_or_else(|| Err(unanswered(wanted.0)))
}

/// The batch that holds `offset` or else the next one, and maybe more. None outside the log.
pub fn batch_at(leader: (&mut Client, i32), place: Place, offset: Offset) -> Result<Bytes> {
    match fetch_one(leader, (place, offset), FetchOptions { bytes: 1, ..FetchOptions::default() }) {
        Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => Ok(Bytes::new()),
        data => Ok(data?.records.unwrap_or_default()),
    }
}

fn unanswered(place: Place) -> Error {
    Error::refused(place.to_string(), ResponseError::RequestTimedOut, None)
}

/// Appends nothing. Its answer says where the copy ends.
pub fn probe() -> Bytes {
    Run::encode(Vec::new(), 0)
}

/// Sends each partition's encoded [`Run`], behind `in_flight` requests that are unanswered.
pub fn send_runs(
    connection: &mut Connection,
    runs: &[(Place, Bytes)],
    in_flight: usize,
) -> Result<()> {
    connection.pin_version(ApiKey::Produce, TOPIC_IDS_FROM)?;
    let topics = runs.chunk_by(|a, b| a.0.id == b.0.id).map(|of_topic| {
        let partitions = of_topic.iter().map(|(place, run)| {
            PartitionProduceData::default().with_index(place.index).with_records(Some(run.clone()))
        });
        let topic = TopicProduceData::default().with_topic_id(of_topic[0].0.id);
        topic.with_partition_data(partitions.collect())
    });
    let request = ProduceRequest::default()
        .with_acks(mirror::ACKS)
        .with_timeout_ms(PATIENCE.as_millis() as i32)
        .with_topic_data(topics.collect());
    match in_flight {
        0 => connection.send(&request, REPLY_TIMEOUT),
        _ => connection.send_behind(&request, REPLY_TIMEOUT),
    }
}

/// A copy's first offset and its committed end, or why its run was refused.
pub type Stored = Result<(Offset, Offset)>;

/// The answer to the runs for `places`, behind which `later` more requests have been sent.
pub fn receive_runs(
    connection: &mut Connection,
    places: &[Place],
    later: usize,
) -> Result<Vec<Stored>> {
    let reply = connection.receive_before::<ProduceRequest>(later, REPLY_TIMEOUT)?;
    let mut found = HashMap::new();
    for topic in &reply.responses {
        found.extend(topic.partition_responses.iter().map(|it| ((topic.topic_id, it.index), it)));
    }
    let answer = |&place: &Place| {
        let it = found.get(&(place.id, place.index)).ok_or_else(|| unanswered(place))?;
        Error::check(it.error_code, it.error_message.as_ref(), || place.to_string())?;
        Ok((it.log_start_offset, it.base_offset))
    };
    Ok(places.iter().map(answer).collect())
}

pub fn append_runs(connection: &mut Connection, runs: &[(Place, Bytes)]) -> Result<Vec<Stored>> {
    send_runs(connection, runs, 0)?;
    receive_runs(connection, &runs.iter().map(|run| run.0).collect::<Vec<_>>(), 0)
}

/// Raises each partition's start to its offset.
pub fn delete_before(
    connection: &mut Connection,
    starts: &[(Place, Offset)],
) -> Result<Vec<Result<Offset>>> {
    let topics = starts.iter().map(|&(place, offset)| {
        let partition = DeleteRecordsPartition::default().with_partition_index(place.index);
        let topic = DeleteRecordsTopic::default().with_name(topic_name(place.topic));
        topic.with_partitions(vec![partition.with_offset(offset)])
    });
    let request = DeleteRecordsRequest::default()
        .with_topics(topics.collect())
        .with_timeout_ms(PATIENCE.as_millis() as i32);
    let (reply, mut found) = (connection.call(&request, REPLY_TIMEOUT)?, HashMap::new());
    for topic in &reply.topics {
        found.extend(
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it)),
        );
    }
    let answer = |&(place, _): &(Place, Offset)| {
        let it = found.get(&(place.topic, place.index)).ok_or_else(|| unanswered(place))?;
        Error::check(it.error_code, None, || format!("deleting records of {place}"))?;
        Ok(it.low_watermark)
    };
    Ok(starts.iter().map(answer).collect())
}

/// Asks each leader of a topic about its partitions, and again until all have answered.
pub fn ask_leaders<T>(
    client: &mut Client,
    name: &str,
    mut ask: impl FnMut(&mut Client, &Topic, i32, &[i32]) -> Result<Vec<(i32, T)>>,
) -> Result<BTreeMap<i32, T>> {
    let mut ask_all = |client: &mut Client| {
        let topic = client.topic(name)?;
        ask_leaders_once(client, &topic, &mut ask)
    };
    Backoff::new(PATIENCE).retry(|| ask_all(client).inspect_err(|_| client.change_contact()))
}

/// One try at that, for where a failing topic must not hold up the others.
pub fn ask_leaders_once<T>(
    client: &mut Client,
    topic: &Topic,
    mut ask: impl FnMut(&mut Client, &Topic, i32, &[i32]) -> Result<Vec<(i32, T)>>,
) -> Result<BTreeMap<i32, T>> {
    let mut answers = BTreeMap::new();
    topic.partitions.iter().try_for_each(|it| topic.leader(it.index).map(drop))?;
    for (leader, indexes) in topic.by_leader() {
        answers.extend(ask(client, topic, leader, &indexes)?);
    }
    Ok(answers)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Bound {
    Start,
    /// The last stable offset.
    Stable,
    /// The high watermark.
    End,
}

/// One try at asking a leader for the offsets of its partitions.
fn list_offsets(
    (client, leader): (&mut Client, i32),
    topic: &Topic,
    indexes: &[i32],
    bound: Bound,
) -> Result<Vec<(i32, Offset)>> {
    client.reads_committed = bound == Bound::Stable;
    let end = if bound == Bound::Start { LogEnd::Earliest } else { LogEnd::Latest };
    client.topic_admin().offsets(topic, leader, indexes, end)
}

/// By partition.
pub fn offsets(client: &mut Client, name: &str, bound: Bound) -> Result<BTreeMap<i32, Offset>> {
    ask_leaders(client, name, |client, topic, leader, indexes| {
        list_offsets((client, leader), topic, indexes, bound)
    })
}

/// One try at that.
pub fn offsets_once(
    client: &mut Client,
    topic: &Topic,
    bound: Bound,
) -> Result<BTreeMap<i32, Offset>> {
    ask_leaders_once(client, topic, |client, topic, leader, indexes| {
        list_offsets((client, leader), topic, indexes, bound)
    })
}

/// One try at finding an offset of one partition.
pub fn offset_of(client: &mut Client, place: Place, bound: Bound) -> Result<Offset> {
    let topic = client.topic(place.topic)?;
    let mut found =
        list_offsets((client, topic.leader(place.index)?), &topic, &[place.index], bound)?;
    let found = found.pop().filter(|_| topic.id == place.id);
    found.map(|(_, offset)| offset).ok_or_else(|| unanswered(place))
}

/// Sends a [`probe`] for each of a leader's partitions.
pub fn probe_leader(
    client: &mut Client,
    topic: &Topic,
    leader: i32,
    indexes: &[i32],
) -> Result<Vec<Stored>> {
    let runs: Vec<_> = indexes.iter().map(|&index| (Place::of(topic, index), probe())).collect();
    client.with_broker(leader, |it| append_runs(it, &runs))
}

//! What consumers put inside JoinGroup and SyncGroup: subscriptions and assignments.
//!
//! Later versions only add fields at the end, so every version reads as version 0.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::reader::Reader;

pub const PROTOCOL_TYPE: &str = "consumer";

/// Partitions by topic.
pub type Assignment = BTreeMap<String, Vec<i32>>;

pub fn subscribed_topics(metadata: &Bytes) -> Option<Vec<StrBytes>> {
    let mut reader = Reader::new(metadata, false);
    reader.i16().ok()?;
    Some(reader.array::<[_; 1]>(2, Reader::string).ok()?.into_vec())
}

/// A member that was given nothing may get no bytes at all.
pub fn assigned_partitions(assignment: &Bytes) -> Option<Assignment> {
    if assignment.is_empty() {
        return Some(Assignment::new());
    }
    let mut reader = Reader::new(assignment, false);
    reader.i16().ok()?;
    read_partitions(&mut reader)
}

/// Whether the leader's assignor has put data of its own in an assignment.
pub fn has_user_data(assignment: &Bytes) -> bool {
    let mut reader = Reader::new(assignment, false);
    let partitions = reader.i16().ok().and_then(|_| read_partitions(&mut reader));
    partitions.and_then(|_| reader.nullable_bytes().ok()?).is_some_and(|data| !data.is_empty())
}

/// What a member says that it is still reading; subscriptions tell from version 1.
pub fn owned_partitions(metadata: &Bytes) -> Option<Assignment> {
    let mut reader = Reader::new(metadata, false);
    reader.i16().ok().filter(|&version| version >= 1)?;
    reader.array::<[_; 1]>(2, Reader::string).ok()?;
    reader.nullable_bytes().ok()?;
    read_partitions(&mut reader)
}

fn read_partitions(reader: &mut Reader<'_>) -> Option<Assignment> {
    let topics = reader.array::<[_; 1]>(6, |reader| {
        Ok((reader.string()?.to_string(), reader.array::<[_; 1]>(4, Reader::i32)?.into_vec()))
    });
    Some(topics.ok()?.into_iter().collect())
}

pub fn subscription(topics: &[impl ToString]) -> Bytes {
    let topics = topics.iter().map(|topic| StrBytes::from_string(topic.to_string())).collect();
    with_version(&ConsumerProtocolSubscription::default().with_topics(topics))
}

pub fn assignment(partitions: Assignment) -> Bytes {
    let topics = partitions.into_iter().map(|(topic, partitions)| {
        TopicPartition::default().with_topic(TopicName(topic.into())).with_partitions(partitions)
    });
    with_version(&ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect()))
}

fn with_version(message: &impl Encodable) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(0);
    message.encode(&mut bytes, 0).expect("topics' names are short");
    bytes.into()
}

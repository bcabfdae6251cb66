//! The keys and values of `__transaction_state`, in the format that Kafka 4 writes.
//!
//! Two tagged fields are added, which Kafka's tools skip: each topic's id, and the producer's
//! previous identity. A value's size depends only on its partitions, so a transaction that could be
//! written while it was ongoing can also be ended.

use bytes::{BufMut, Bytes};
use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;
use uuid::Uuid;

use super::state::{Phase, Producer, Transaction, union};
use crate::coordinator::TurnContext;
use crate::coordinator::writes::Record;
use crate::ids::{PartitionId, TopicId};
use crate::wire::reader::{DecodeError, Reader};
use crate::wire::varint;

const KEY_KIND: i16 = 0;
const VALUE_VERSION: i16 = 1;
const PROTOCOL_TAG: i32 = 2;
/// Far above Kafka's own. A topic has its id under this tag, and a value its previous producer.
const OWN_TAG: i32 = 10_000;
/// The `transaction.version` from which the end of a transaction raises the epoch.
const RAISING_PROTOCOL: i16 = 2;

/// `None` gives a tombstone.
pub(super) fn encode(id: &str, state: Option<&Transaction>, context: &dyn TurnContext) -> Record {
    let mut key = KEY_KIND.to_be_bytes().to_vec();
    key.put_i16(i16::try_from(id.len()).expect("a request holds no longer string"));
    key.put_slice(id.as_bytes());
    (key, state.map(|state| value(state, context)))
}

fn value(state: &Transaction, context: &dyn TurnContext) -> Vec<u8> {
    let mut value = Vec::with_capacity(192);
    value.put_i16(VALUE_VERSION);
    put_producer(&mut value, state.producer);
    value.put_i32(state.timeout_ms);
    value.put_i8(state.phase as i8);
    let expected = if state.phase == Phase::Ongoing { &state.expected[..] } else { &[] };
    put_partitions(&mut value, &union(&state.partitions, expected), context);
    value.put_i64(state.updated_ms);
    value.put_i64(state.start_ms);
    value.put_u8(2);
    put_tag(&mut value, PROTOCOL_TAG, size_of::<i16>());
    value.put_i16(if state.raised_epoch { RAISING_PROTOCOL } else { 0 });
    put_tag(&mut value, OWN_TAG, size_of::<i64>() + size_of::<i16>());
    put_producer(&mut value, state.previous.unwrap_or(Producer { id: -1, epoch: -1 }));
    value
}

/// Leaves out the topics that have been deleted, which need no marker.
fn put_partitions(value: &mut Vec<u8>, partitions: &[PartitionId], context: &dyn TurnContext) {
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic);
    let topics: SmallVec<[_; 2]> =
        topics.filter_map(|ids| Some((context.topic_name(ids[0].topic)?, ids))).collect();
    varint::put_unsigned(value, topics.len() as u64 + 1);
    for (name, ids) in topics {
        varint::put_unsigned(value, name.len() as u64 + 1);
        value.put_slice(name.as_bytes());
        varint::put_unsigned(value, ids.len() as u64 + 1);
        ids.iter().for_each(|id| value.put_i32(id.index));
        value.put_u8(1);
        put_tag(value, OWN_TAG, size_of::<Uuid>());
        value.put_slice(ids[0].topic.0.as_bytes());
    }
}

fn put_producer(value: &mut Vec<u8>, producer: Producer) {
    value.put_i64(producer.id);
    value.put_i16(producer.epoch);
}

fn put_tag(value: &mut Vec<u8>, tag: i32, bytes: usize) {
    varint::put_unsigned(value, tag as u64);
    varint::put_unsigned(value, bytes as u64);
}

/// `None` for a record that is of another kind, or cannot be read.
pub(super) fn decode(key: &[u8], value: Option<&[u8]>) -> Option<(StrBytes, Option<Transaction>)> {
    let (key, value) = (Bytes::copy_from_slice(key), value.map(Bytes::copy_from_slice));
    let mut key = Reader::new(&key, false);
    key.i16().ok().filter(|&kind| kind == KEY_KIND)?;
    let state = value.as_ref().map(|value| read_value(Reader::new(value, true)));
    Some((key.string().ok()?, state.transpose().ok()?))
}

fn read_value(mut value: Reader<'_>) -> Result<Transaction, DecodeError> {
    match value.i16()? {
        VALUE_VERSION => {}
        other => return Err(DecodeError::UnsupportedVersion(other)),
    }
    let mut state = Transaction::empty(read_producer(&mut value)?, None, value.i32()?, 0);
    let phase = Phase::ALL.get(value.i8()? as usize);
    state.phase = *phase.ok_or(DecodeError::Invalid("an unknown transaction state"))?;
    state.partitions = union(&value.array::<[_; 1]>(3, read_topic)?.concat(), &[]);
    (state.updated_ms, state.start_ms) = (value.i64()?, value.i64()?);
    value.tags(|tag, field| {
        match tag {
            PROTOCOL_TAG => state.raised_epoch = field.i16()? >= RAISING_PROTOCOL,
            OWN_TAG => state.previous = Some(read_producer(field)?).filter(|it| it.id >= 0),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok(state)
}

fn read_producer(value: &mut Reader<'_>) -> Result<Producer, DecodeError> {
    Ok(Producer { id: value.i64()?, epoch: value.i16()? })
}

fn read_topic(value: &mut Reader<'_>) -> Result<Vec<PartitionId>, DecodeError> {
    value.string()?;
    let (indexes, mut topic) = (value.array::<[_; 4]>(4, Reader::i32)?, None);
    value.tags(|tag, field| {
        if tag == OWN_TAG {
            topic = Some(TopicId(Uuid::from_u64_pair(field.i64()? as u64, field.i64()? as u64)));
        }
        Ok(tag == OWN_TAG)
    })?;
    let topic = topic.ok_or(DecodeError::Invalid("a topic without its id"))?;
    Ok(indexes.into_iter().map(|index| PartitionId { topic, index }).collect())
}

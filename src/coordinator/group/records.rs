//! The keys and values of `__consumer_offsets`, in the formats that Kafka 4 writes.
//!
//! A key starts with its kind and a value with its version. `consumer/records.rs` has the kinds of
//! the `consumer` protocol, and `share/records.rs` that of share groups. Others are skipped.

use bytes::{BufMut, Bytes};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::classic::{Generation, Group, JoinTerms, Member, Membership, millis};
use super::consumer::records as consumer;
use super::copy_text;
use super::offsets::{Change, Committed};
use super::share::{Stored, records as share};
use crate::coordinator::writes::Record;
use crate::ids::{PartitionId, TopicId};
use crate::wire::reader::{DecodeError, Reader};
use crate::wire::varint;

const OFFSET_KIND: i16 = 1;
const GROUP_KIND: i16 = 2;
/// The only version with an expiry time.
const EXPIRING_OFFSET_VERSION: i16 = 1;
const OFFSET_VERSION: i16 = 4;
const GROUP_VERSION: i16 = 3;
const FLEXIBLE_FROM: i16 = 4;
const TOPIC_ID_TAG: u8 = 0;

pub(super) enum Entry {
    Offset(StrBytes, Change),
    Group(Box<Group>),
    GroupDeleted(StrBytes),
    Consumer(consumer::Entry),
    ShareState(StrBytes, (PartitionId, Option<Stored>)),
}

pub(super) fn offset(group: &str, ((topic, partition), committed): &Change) -> Record {
    let mut key = OFFSET_KIND.to_be_bytes().to_vec();
    put_text(&mut key, Some(group));
    put_text(&mut key, Some(topic));
    key.put_i32(*partition);
    (key, committed.as_ref().map(offset_value))
}

fn offset_value(committed: &Committed) -> Vec<u8> {
    let mut value = Vec::with_capacity(48 + committed.metadata.len());
    if let Some(expire_ms) = committed.expire_ms {
        value.put_i16(EXPIRING_OFFSET_VERSION);
        value.put_i64(committed.offset);
        put_text(&mut value, Some(&committed.metadata));
        value.put_i64(committed.commit_ms);
        value.put_i64(expire_ms);
        return value;
    }
    value.put_i16(OFFSET_VERSION);
    value.put_i64(committed.offset);
    value.put_i32(committed.leader_epoch);
    varint::put_unsigned(&mut value, committed.metadata.len() as u64 + 1);
    value.put_slice(committed.metadata.as_bytes());
    value.put_i64(committed.commit_ms);
    value.put_u8(committed.topic_id.is_some().into());
    if let Some(TopicId(id)) = committed.topic_id {
        value.put_slice(&[TOPIC_ID_TAG, size_of::<Uuid>() as u8]);
        value.put_slice(id.as_bytes());
    }
    value
}

pub(super) fn group(id: &str, group: Option<&Group>) -> Record {
    let mut key = GROUP_KIND.to_be_bytes().to_vec();
    put_text(&mut key, Some(id));
    (key, group.map(group_value))
}

fn group_value(group: &Group) -> Vec<u8> {
    let (generation, membership) = (group.generation(), group.membership());
    let mut value = GROUP_VERSION.to_be_bytes().to_vec();
    put_text(&mut value, Some(generation.protocol_type().map_or("", StrBytes::as_str)));
    value.put_i32(generation.id());
    put_text(&mut value, generation.protocol().map(StrBytes::as_str));
    put_text(&mut value, membership.leader().map(StrBytes::as_str));
    value.put_i64(group.state_since_ms().unwrap_or(-1));
    value.put_i32(membership.members().len() as i32);
    for (id, member) in membership.members().iter() {
        put_text(&mut value, Some(id));
        put_text(&mut value, member.instance.as_deref());
        put_text(&mut value, Some(&member.client_id));
        put_text(&mut value, Some(&member.client_host));
        value.put_i32(member.terms.rebalance_timeout.as_millis() as i32);
        value.put_i32(member.terms.session_timeout.as_millis() as i32);
        for bytes in [&generation.metadata_of(member), &member.assignment] {
            value.put_i32(bytes.len() as i32);
            value.put_slice(bytes);
        }
    }
    value
}

pub(super) fn put_text(output: &mut Vec<u8>, text: Option<&str>) {
    let length = |text: &str| i16::try_from(text.len()).expect("long texts are refused on arrival");
    output.put_i16(text.map_or(-1, length));
    output.put_slice(text.unwrap_or_default().as_bytes());
}

/// `None` for a record that is of another kind, or cannot be read.
pub(super) fn decode(key: &[u8], value: Option<&[u8]>) -> Option<Entry> {
    let (key, value) = (Bytes::copy_from_slice(key), value.map(Bytes::copy_from_slice));
    let mut key = Reader::new(&key, false);
    let (kind, id) = (key.i16().ok()?, copy_text(&key.string().ok()?));
    let value = value.as_ref().map(|value| Reader::new(value, false));
    match (kind, value) {
        (0..=OFFSET_KIND, value) => {
            let partition = (copy_text(&key.string().ok()?), key.i32().ok()?);
            Some(Entry::Offset(id, (partition, value.map(read_offset).transpose().ok()?)))
        }
        (GROUP_KIND, Some(value)) => Some(Entry::Group(Box::new(read_group(id, value).ok()?))),
        (GROUP_KIND, None) => Some(Entry::GroupDeleted(id)),
        (share::KIND, value) => Some(Entry::ShareState(id, share::decode(key, value).ok()?)),
        (_, value) => consumer::decode((kind, id), key, value).map(Entry::Consumer),
    }
}

fn read_version(value: &mut Reader<'_>) -> Result<i16, DecodeError> {
    let version = value.i16()?;
    if !(0..=FLEXIBLE_FROM).contains(&version) {
        return Err(DecodeError::UnsupportedVersion(version));
    }
    value.set_flexible(version == FLEXIBLE_FROM);
    Ok(version)
}

fn read_offset(mut value: Reader<'_>) -> Result<Committed, DecodeError> {
    let version = read_version(&mut value)?;
    let mut committed = Committed {
        offset: value.i64()?,
        leader_epoch: if version >= 3 { value.i32()? } else { -1 },
        metadata: copy_text(&value.string()?),
        commit_ms: value.i64()?,
        expire_ms: None,
        topic_id: None,
    };
    if version == EXPIRING_OFFSET_VERSION {
        committed.expire_ms = Some(value.i64()?).filter(|&at| at != -1);
    }
    value.tags(|tag, field| {
        let is_known = tag == i32::from(TOPIC_ID_TAG);
        if is_known {
            let id = Uuid::from_u64_pair(field.i64()? as u64, field.i64()? as u64);
            committed.topic_id = (!id.is_nil()).then_some(TopicId(id));
        }
        Ok(is_known)
    })?;
    Ok(committed)
}

fn read_group(id: StrBytes, mut value: Reader<'_>) -> Result<Group, DecodeError> {
    let version = read_version(&mut value)?;
    let protocol_type = Some(value.string()?).filter(|name| !name.is_empty());
    let generation = Generation::new(value.i32()?, protocol_type, value.nullable_string()?);
    let leader = value.nullable_string()?;
    let since_ms = if version >= 2 { Some(value.i64()?).filter(|&at| at != -1) } else { None };
    let protocol = generation.protocol().cloned().unwrap_or_default();
    let members = value.array::<[_; 1]>(1, |value| read_member(value, version, &protocol))?;
    Ok(Group::restore(id, since_ms, generation, Membership::restore(members, leader)))
}

fn read_member(
    value: &mut Reader<'_>,
    version: i16,
    protocol: &StrBytes,
) -> Result<(StrBytes, Member), DecodeError> {
    let id = value.string()?;
    let instance = if version >= 3 { value.nullable_string()? } else { None };
    let (client_id, client_host) = (value.string()?, value.string()?);
    let rebalance_ms = if version >= 1 { Some(value.i32()?) } else { None };
    let session_ms = value.i32()?;
    let terms = JoinTerms {
        session_timeout: millis(session_ms),
        rebalance_timeout: millis(rebalance_ms.unwrap_or(session_ms)),
        protocols: vec![(protocol.clone(), value.nullable_bytes()?.unwrap_or_default())],
    };
    let assignment = value.nullable_bytes()?.unwrap_or_default();
    value.skip_tags()?;
    Ok((id, Member { instance, client_id, client_host, terms, assignment, ..Member::default() }))
}

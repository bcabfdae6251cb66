//! The records of `consumer` groups in `__consumer_offsets`, in the formats that Kafka 4 writes.
//!
//! Kafka's records of targets and of resolved patterns are not written. One tagged field is added,
//! which Kafka's tools skip: on a group the time of its last change, and on a member its session
//! timeout. Another marks a share group, whose members have these records too.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::BufMut;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::ConsumerGroup;
use super::assignment::{Assignment, Held, Progress, by_topic};
use super::member::Profile;
use super::subscriptions::Subscription;
use crate::config::Assignor;
use crate::coordinator::group::classic::{JoinTerms, millis};
use crate::coordinator::group::copy_text;
use crate::coordinator::group::env::Env;
use crate::coordinator::group::records::put_text;
use crate::coordinator::writes::Record;
use crate::ids::{Offset, PartitionId, TopicId};
use crate::wire::reader::{DecodeError, Reader};
use crate::wire::varint;

const GROUP_KIND: i16 = 3;
const PROFILE_KIND: i16 = 5;
const ASSIGNMENT_KIND: i16 = 8;
const VERSION: i16 = 0;
const CLASSIC_TAG: i32 = 0;
const EPOCHS_TAG: i32 = 0;
/// Far above Kafka's own.
const OWN_TAG: i32 = 10_000;
const SHARE_TAG: i32 = OWN_TAG + 1;

/// A group's epoch, when it rose, and whether it is a share group.
type GroupValue = (i32, i64, bool);

fn record(kind: i16, names: &[&str], write: Option<impl FnOnce(&mut Vec<u8>)>) -> Record {
    let mut key = kind.to_be_bytes().to_vec();
    names.iter().for_each(|name| put_text(&mut key, Some(name)));
    let value = write.map(|write| {
        let mut value = VERSION.to_be_bytes().to_vec();
        write(&mut value);
        value
    });
    (key, value)
}

fn put_length(value: &mut Vec<u8>, length: usize) {
    varint::put_unsigned(value, length as u64 + 1);
}

fn put_bytes(value: &mut Vec<u8>, bytes: &[u8]) {
    put_length(value, bytes.len());
    value.put_slice(bytes);
}

fn put_nullable(value: &mut Vec<u8>, text: Option<&str>) {
    match text {
        Some(text) => put_bytes(value, text.as_bytes()),
        None => value.put_u8(0),
    }
}

fn put_numbers(value: &mut Vec<u8>, numbers: impl ExactSizeIterator<Item = i32>) {
    put_length(value, numbers.len());
    numbers.for_each(|number| value.put_i32(number));
}

/// Ends a structure.
fn put_tags(value: &mut Vec<u8>, fields: &[(i32, &[u8])]) {
    varint::put_unsigned(value, fields.len() as u64);
    for &(tag, field) in fields {
        varint::put_unsigned(value, tag as u64);
        varint::put_unsigned(value, field.len() as u64);
        value.put_slice(field);
    }
}

pub fn group(id: &str, stored: Option<GroupValue>) -> Record {
    let write = stored.map(|(epoch, changed_ms, is_share)| {
        move |value: &mut Vec<u8>| {
            value.put_i32(epoch);
            let tags = [(OWN_TAG, &changed_ms.to_be_bytes()[..]), (SHARE_TAG, &[])];
            put_tags(value, &tags[..1 + usize::from(is_share)]);
        }
    });
    record(GROUP_KIND, &[id], write)
}

pub(super) fn profile(group: &str, member: &str, profile: Option<&Profile>) -> Record {
    let write = profile.map(|profile| |value: &mut Vec<u8>| put_profile(value, profile));
    record(PROFILE_KIND, &[group, member], write)
}

fn put_profile(value: &mut Vec<u8>, profile: &Profile) {
    let Profile { instance, rack, client_id, client_host, subscription, assignor, terms } = profile;
    put_nullable(value, instance.as_deref());
    put_nullable(value, rack.as_deref());
    put_bytes(value, client_id.as_bytes());
    put_bytes(value, client_host.as_bytes());
    put_length(value, subscription.names.len());
    subscription.names.iter().for_each(|name| put_bytes(value, name.as_bytes()));
    put_bytes(value, subscription.pattern.as_bytes());
    value.put_i32(terms.rebalance_timeout.as_millis() as i32);
    put_nullable(value, assignor.map(Assignor::name));
    let session_ms = (terms.session_timeout.as_millis() as i32).to_be_bytes();
    if !profile.is_classic() {
        return put_tags(value, &[(OWN_TAG, &session_ms)]);
    }
    // The first byte says that the structure is not null.
    let mut classic = [&[1], &session_ms[..]].concat();
    put_length(&mut classic, terms.protocols.len());
    for (name, metadata) in &terms.protocols {
        put_bytes(&mut classic, name.as_bytes());
        put_bytes(&mut classic, metadata);
        put_tags(&mut classic, &[]);
    }
    put_tags(&mut classic, &[]);
    put_tags(value, &[(CLASSIC_TAG, &classic)]);
}

pub(super) fn assignment(group: &str, member: &str, assignment: Option<&Assignment>) -> Record {
    let write = assignment.map(|assignment| {
        |value: &mut Vec<u8>| {
            value.put_i32(assignment.epoch);
            value.put_i32(assignment.previous_epoch);
            value.put_i8(assignment.progress as i8);
            put_held(value, &assignment.assigned);
            put_held(value, &assignment.revoking);
            put_tags(value, &[]);
        }
    });
    record(ASSIGNMENT_KIND, &[group, member], write)
}

fn put_held(value: &mut Vec<u8>, held: &Held) {
    let (topics, mut epochs) = (by_topic(held.keys()), held.values().copied());
    put_length(value, topics.len());
    for (topic, indexes) in topics {
        let mut field = Vec::new();
        put_numbers(&mut field, epochs.by_ref().take(indexes.len()));
        value.put_slice(topic.0.as_bytes());
        put_numbers(value, indexes.into_iter());
        put_tags(value, &[(EPOCHS_TAG, &field)]);
    }
}

pub(super) fn member_tombstones(group: &str, member: &str) -> [Record; 2] {
    [assignment(group, member, None), profile(group, member, None)]
}

pub fn delete_members<'a>(
    env: &mut Env<'_>,
    group: &str,
    members: impl IntoIterator<Item = &'a StrBytes>,
) -> Result<(), ResponseError> {
    let tombstones = members.into_iter().flat_map(|id| member_tombstones(group, id));
    env.append_in_batches(group, tombstones).map(drop)
}

/// Writes every member, and then in one batch the group's own record and `also`.
pub fn write_whole(
    whole: &ConsumerGroup,
    env: &mut Env<'_>,
    also: impl IntoIterator<Item = Record>,
) -> Result<Offset, ResponseError> {
    let id = &whole.id;
    let members = whole.members.iter().flat_map(|(member, it)| {
        [profile(id, member, Some(&it.profile)), assignment(id, member, Some(&it.assignment))]
    });
    env.append_in_batches(id, members)?;
    let own = group(id, Some((whole.epoch, whole.changed_ms, whole.is_share)));
    env.append(id, also.into_iter().chain([own]))
}

/// One record's key and value. `None` is a tombstone.
pub struct Entry(StrBytes, Part);

enum Part {
    Group(Option<GroupValue>),
    Profile(StrBytes, Option<Box<Profile>>),
    Assignment(StrBytes, Option<Assignment>),
}

/// `key` has been read as far as the group's id. `None` for a record that is of another kind, or
/// cannot be read.
pub fn decode(
    (kind, group): (i16, StrBytes),
    mut key: Reader<'_>,
    mut value: Option<Reader<'_>>,
) -> Option<Entry> {
    if let Some(value) = &mut value {
        value.i16().ok().filter(|&version| version == VERSION)?;
        value.set_flexible(true);
    }
    let mut member = || key.string().ok().map(|id| copy_text(&id));
    let part = match kind {
        GROUP_KIND => Part::Group(value.map(read_group).transpose().ok()?),
        PROFILE_KIND => Part::Profile(member()?, value.map(read_profile).transpose().ok()?),
        ASSIGNMENT_KIND => {
            Part::Assignment(member()?, value.map(read_assignment).transpose().ok()?)
        }
        _ => return None,
    };
    Some(Entry(group, part))
}

fn read_group(mut value: Reader<'_>) -> Result<GroupValue, DecodeError> {
    let (epoch, mut changed_ms, mut is_share) = (value.i32()?, 0, false);
    value.tags(|tag, field| {
        is_share |= tag == SHARE_TAG;
        if tag == OWN_TAG {
            changed_ms = field.i64()?;
        }
        Ok(tag == OWN_TAG)
    })?;
    Ok((epoch, changed_ms, is_share))
}

fn read_profile(mut value: Reader<'_>) -> Result<Box<Profile>, DecodeError> {
    let mut text = || Ok::<_, DecodeError>(value.nullable_string()?.as_deref().map(copy_text));
    let (instance, rack) = (text()?, text()?);
    let (client_id, client_host) = (text()?.unwrap_or_default(), text()?.unwrap_or_default());
    let names = value.array::<[_; 1]>(1, Reader::string)?;
    let pattern = value.nullable_string()?.unwrap_or_default();
    let mut terms = JoinTerms { rebalance_timeout: millis(value.i32()?), ..JoinTerms::default() };
    let assignor = value.nullable_string()?.as_deref().and_then(Assignor::named);
    value.tags(|tag, field| {
        match tag {
            OWN_TAG => terms.session_timeout = millis(field.i32()?),
            CLASSIC_TAG if field.i8()? > 0 => {
                terms.session_timeout = millis(field.i32()?);
                let protocols = field.array::<[_; 1]>(3, |protocol| {
                    let read = (protocol.string()?, protocol.nullable_bytes()?.unwrap_or_default());
                    protocol.skip_tags().map(|()| read)
                });
                terms.protocols = protocols?.into_vec();
                field.skip_tags()?;
            }
            _ => return Ok(tag == CLASSIC_TAG),
        }
        Ok(true)
    })?;
    let subscription = Rc::new(Subscription::new(&names, &pattern));
    Ok(Box::new(Profile { instance, rack, client_id, client_host, subscription, assignor, terms }))
}

fn read_assignment(mut value: Reader<'_>) -> Result<Assignment, DecodeError> {
    let (epoch, previous_epoch) = (value.i32()?, value.i32()?);
    let all = [Progress::Stable, Progress::Unrevoked, Progress::Unreleased];
    let progress = all.get(value.i8()? as usize);
    let progress = *progress.ok_or(DecodeError::Invalid("an unknown state of a member"))?;
    let (assigned, revoking) = (read_held(&mut value, epoch)?, read_held(&mut value, epoch)?);
    Ok(Assignment { epoch, previous_epoch, progress, assigned, revoking })
}

fn read_held(value: &mut Reader<'_>, member_epoch: i32) -> Result<Held, DecodeError> {
    let mut held = Held::new();
    value.array::<[_; 1]>(size_of::<Uuid>(), |value| {
        let topic = TopicId(Uuid::from_u64_pair(value.i64()? as u64, value.i64()? as u64));
        let (indexes, mut epochs) = (value.array::<[_; 4]>(4, Reader::i32)?, Vec::new());
        value.tags(|tag, field| {
            if tag == EPOCHS_TAG {
                epochs = field.array::<[_; 4]>(4, Reader::i32)?.into_vec();
            }
            Ok(tag == EPOCHS_TAG)
        })?;
        let epochs = epochs.into_iter().chain(std::iter::repeat(member_epoch));
        held.extend(indexes.into_iter().map(|index| PartitionId { topic, index }).zip(epochs));
        Ok(())
    })?;
    Ok(held)
}

/// The last record of each key. Compaction leaves them in any order, so groups are put together
/// only when the whole log has been read.
#[derive(Default)]
pub struct Replayed {
    groups: BTreeMap<StrBytes, GroupValue>,
    /// By group and member.
    profiles: BTreeMap<(StrBytes, StrBytes), Box<Profile>>,
    assignments: BTreeMap<(StrBytes, StrBytes), Assignment>,
}

impl Replayed {
    pub fn apply(&mut self, Entry(group, part): Entry) {
        fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
        match part {
            Part::Group(value) => set(&mut self.groups, group, value),
            Part::Profile(member, value) => set(&mut self.profiles, (group, member), value),
            Part::Assignment(member, value) => set(&mut self.assignments, (group, member), value),
        }
    }

    /// Also returns the group and id of each member whose records belong to no group.
    pub fn finish(mut self) -> (Vec<ConsumerGroup>, Vec<(StrBytes, StrBytes)>) {
        let (mut members, mut strays) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (key, profile) in self.profiles {
            let assignment = self.assignments.remove(&key).unwrap_or_default();
            match self.groups.contains_key(&key.0) {
                true => members.entry(key.0).or_default().push((key.1, *profile, assignment)),
                false => strays.push(key),
            }
        }
        strays.extend(self.assignments.into_keys());
        let groups = self.groups.into_iter().map(|(id, (epoch, changed_ms, is_share))| {
            let members = members.remove(&id).unwrap_or_default();
            ConsumerGroup { is_share, ..ConsumerGroup::restore(id, epoch, changed_ms, members) }
        });
        (groups.collect(), strays)
    }
}

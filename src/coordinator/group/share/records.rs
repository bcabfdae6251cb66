//! The record in `__consumer_offsets` that holds a share group's state in one partition.
//!
//! Kafka has a topic of its own for that state, so this kind is Corelane's, and Kafka's tools skip it.

use std::collections::BTreeMap;

use bytes::BufMut;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{Change, Stored};
use crate::coordinator::group::offsets::TopicPartition;
use crate::coordinator::group::records::put_text;
use crate::coordinator::writes::Record;
use crate::ids::{LeaderEpoch, PartitionId, TopicId};
use crate::wire::reader::{DecodeError, Reader};
use crate::wire::share_state::State;

/// Far above Kafka's own.
pub const KIND: i16 = 10_000;
const VERSION: i16 = 0;

pub(super) fn encode(group: &str, (id, stored): &Change) -> Record {
    let mut key = KIND.to_be_bytes().to_vec();
    put_text(&mut key, Some(group));
    key.put_slice(id.topic.0.as_bytes());
    key.put_i32(id.index);
    let value = stored.as_ref().map(|Stored { leader_epoch, first_size, state }| {
        let mut value = Vec::with_capacity(30 + state.snapshot.len());
        value.put_i16(VERSION);
        value.put_i32(leader_epoch.0);
        value.put_i32(*first_size);
        value.put_u64(state.token);
        value.put_u64(state.sequence);
        value.put_i32(state.snapshot.len() as i32);
        value.put_slice(&state.snapshot);
        value
    });
    (key, value)
}

/// `key` has been read as far as the group's id.
pub(in crate::coordinator::group) fn decode(
    mut key: Reader<'_>,
    value: Option<Reader<'_>>,
) -> Result<Change, DecodeError> {
    let topic = TopicId(Uuid::from_u64_pair(key.i64()? as u64, key.i64()? as u64));
    let read = |mut value: Reader<'_>| {
        let version = value.i16()?;
        if version != VERSION {
            return Err(DecodeError::UnsupportedVersion(version));
        }
        let (leader_epoch, first_size, token) =
            (LeaderEpoch(value.i32()?), value.i32()?, value.i64()? as u64);
        let (sequence, snapshot) =
            (value.i64()? as u64, value.nullable_bytes()?.unwrap_or_default());
        Ok(Stored { leader_epoch, first_size, state: State { token, sequence, snapshot } })
    };
    Ok((PartitionId { topic, index: key.i32()? }, value.map(read).transpose()?))
}

/// The name under which damage withholds a partition's state, as it does an offset.
pub fn damage_key(id: PartitionId) -> TopicPartition {
    (id.topic.to_string().into(), id.index)
}

/// The last record of each partition, by group.
#[derive(Default)]
pub(in crate::coordinator::group) struct Replayed(
    pub BTreeMap<StrBytes, BTreeMap<PartitionId, Stored>>,
);

impl Replayed {
    pub fn apply(&mut self, group: StrBytes, (id, stored): Change) {
        let partitions = self.0.entry(group.clone()).or_default();
        partitions.remove(&id);
        partitions.extend(stored.map(|stored| (id, stored)));
        if partitions.is_empty() {
            self.0.remove(&group);
        }
    }
}

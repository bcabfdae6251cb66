//! Lanes in Kafka's requests. These are additions to its protocol, in tagged fields.
//!
//! A DescribeLogDirs request with the [`TAG`] gets the broker's number of shards back under it, and
//! each replica's lane. A partition with it in AlterPartitionReassignments changes its lane and
//! nothing else. Its list of replicas is then empty, which any other broker refuses.

use std::collections::BTreeMap;

use bytes::Bytes;

/// Kafka numbers its own tags from 0.
pub const TAG: i32 = 100;

pub fn field(number: u32) -> BTreeMap<i32, Bytes> {
    [(TAG, Bytes::copy_from_slice(&number.to_be_bytes()))].into()
}

pub fn read(fields: &BTreeMap<i32, Bytes>) -> Option<u32> {
    Some(u32::from_be_bytes(fields.get(&TAG)?[..].try_into().ok()?))
}

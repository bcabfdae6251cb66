//! What a leader knows of its replicas' pace. It is Corelane's one addition to the protocol: a
//! DescribeCluster request with the tagged field [`TAG`] gets it back there, as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Kafka numbers its own tags from 0. This one still takes a single byte.
pub const TAG: i32 = 100;

/// Asks for [`PartitionLags`] in the same way.
pub const PARTITIONS_TAG: i32 = 101;

/// The partitions that the broker leads and whose followers are furthest behind: each one's topic
/// id and index, and the records that its slowest follower lacks.
pub type PartitionLags = Vec<(u128, i32, u64)>;

/// By node id, over the partitions that the answering broker leads.
pub type Lags = BTreeMap<i32, Lag>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lag {
    /// Recent writes that waited for this replica among others.
    pub samples: u64,
    /// For how long, in all and at most, it was the only one that they waited for.
    pub held_us: u64,
    pub held_us_max: u64,
    /// Records that the leader has and this replica has not stored.
    pub records_behind: u64,
}

impl Lag {
    pub fn merge(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.held_us = self.held_us.saturating_add(other.held_us);
        self.held_us_max = self.held_us_max.max(other.held_us_max);
        self.records_behind = self.records_behind.saturating_add(other.records_behind);
    }
}

pub fn merge(into: &mut Lags, from: Lags) {
    from.into_iter().for_each(|(node, lag)| into.entry(node).or_default().merge(lag));
}

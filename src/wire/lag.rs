//! What a broker knows of its replicas' pace and of its own faults. This is an addition to Kafka's
//! protocol: a DescribeCluster request with one of these tagged fields gets it back there, as
//! JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Asks for [`Lags`]. Kafka numbers its own tags from 0. This one still takes a single byte.
pub const TAG: i32 = 100;

/// Asks for [`PartitionLags`] in the same way.
pub const PARTITIONS_TAG: i32 = 101;

/// Asks for [`Faults`].
pub const FAULTS_TAG: i32 = 102;

/// Asks for the broker's version, as a string.
pub const VERSION_TAG: i32 = 103;

/// Asks for what a plan needs to know of the broker's load.
pub const LOAD_TAG: i32 = 120;

/// Asks what the balancer is doing. The answer is `null` while it is off.
pub const BALANCER_TAG: i32 = 121;

/// Keeps a reply small however many partitions a broker has.
const FAULTS_MAX: usize = 10_000;

/// What makes a broker refuse clients and does not show in the metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    CertificateExpired,
    ConnectionLimit,
    CoordinatorFailed,
    Damaged,
    DiskFull,
    DiskOffline,
    /// One of several disks completes no write.
    DiskStalled,
    /// A follower in the ISR does not fetch.
    Stalled,
    /// For the replication factor with which `__consumer_offsets` is to be created.
    TooFewBrokers,
    /// One that a newer release has added.
    #[serde(other)]
    Unknown,
}

/// Each with its partition's topic and index, unless it is the whole broker's.
pub type Faults = Vec<(Option<(String, i32)>, Fault)>;

#[derive(Clone, Debug, Default)]
pub struct BrokerReport {
    pub lags: Lags,
    pub faults: Faults,
}

impl BrokerReport {
    pub fn sum(shards: Vec<Self>) -> Self {
        let mut sum = Self::default();
        for shard in shards {
            merge(&mut sum.lags, shard.lags);
            sum.faults.extend(shard.faults);
        }
        sum.faults.sort_by_key(|(partition, fault)| (partition.is_some(), *fault));
        sum.faults.truncate(FAULTS_MAX);
        sum
    }
}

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
    /// On average. `None` if nothing was written lately that waited for it.
    pub fn held_ms(&self) -> Option<f64> {
        self.held_us.checked_div(self.samples).map(|us| us as f64 / 1000.0)
    }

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

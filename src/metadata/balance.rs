//! What brokers and the controller tell each other about loads, and about the balancer's moves.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::Tolerances;
use crate::ids::{Lane, PartitionId, TopicId};

/// Why a plan moves something. The metadata stores its number, so new ones go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MoveReason {
    Decommission,
    ReplicationFactor,
    BrokerDown,
    ReplicaOffline,
    DiskFull,
    Racks,
    Traffic,
    Bytes,
    ReplicaCount,
    LeaderTraffic,
    LeaderCount,
    DiskTraffic,
    DiskBytes,
    ShardTraffic,
}

/// Each reason's name, which JSON and metrics promise, and its words.
#[rustfmt::skip]
pub const MOVE_REASONS: [(MoveReason, &str, &str); 14] = [
    (MoveReason::Decommission, "decommission", "its broker is being removed"),
    (MoveReason::ReplicationFactor, "replication-factor", "its replication factor changes"),
    (MoveReason::BrokerDown, "broker-down", "its broker has been down for long"),
    (MoveReason::ReplicaOffline, "replica-offline", "a replica has been offline for long"),
    (MoveReason::DiskFull, "disk-full", "its disk is nearly full"),
    (MoveReason::Racks, "racks", "two of its replicas share a rack"),
    (MoveReason::Traffic, "traffic", "the brokers' traffic is uneven"),
    (MoveReason::Bytes, "bytes", "the brokers' bytes are uneven"),
    (MoveReason::ReplicaCount, "replica-count", "the brokers' replica counts are uneven"),
    (MoveReason::LeaderTraffic, "leader-traffic", "the leaders' traffic is uneven"),
    (MoveReason::LeaderCount, "leader-count", "the brokers' leader counts are uneven"),
    (MoveReason::DiskTraffic, "disk-traffic", "the traffic of the broker's disks is uneven"),
    (MoveReason::DiskBytes, "disk-bytes", "the broker's disks are unevenly filled"),
    (MoveReason::ShardTraffic, "shard-traffic", "the traffic of a broker's shards is uneven"),
];

impl MoveReason {
    pub fn from_number(number: u8) -> Option<Self> {
        MOVE_REASONS.get(usize::from(number)).map(|row| row.0)
    }

    /// Whether the move replaces a replica that is out of service or about to be.
    pub fn is_repair(self) -> bool {
        self <= Self::DiskFull
    }
}

impl fmt::Display for MoveReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MOVE_REASONS[*self as usize].2)
    }
}

/// Marks a reassignment that the balancer began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutomaticMove {
    pub reason: MoveReason,
    /// The bytes a second that a new replica gets on top of the throttle, so that it catches up
    /// however fast producers write.
    pub write_allowance: u64,
}

/// What a partition or one of its replicas weighs. Rates are in bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub bytes: u64,
    /// From producers, so a follower has none.
    pub write_rate: u64,
    /// To consumers.
    pub read_rate: u64,
}

impl Load {
    /// Adds one replica's load to that of its partition.
    pub fn merge(&mut self, replica: Self) {
        self.bytes = self.bytes.max(replica.bytes);
        self.write_rate = self.write_rate.saturating_add(replica.write_rate);
        self.read_rate = self.read_rate.saturating_add(replica.read_rate);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "ReplicaRow", into = "ReplicaRow")]
pub struct ReplicaLoad {
    pub partition: PartitionId,
    pub lane: Lane,
    /// An index into its report's directories.
    pub directory: u16,
    pub load: Load,
}

/// A [`ReplicaLoad`] in JSON, where names for its fields would take most of the room.
type ReplicaRow = (u128, i32, u32, u16, [u64; 3]);

impl From<ReplicaLoad> for ReplicaRow {
    fn from(ReplicaLoad { partition, lane, directory, load }: ReplicaLoad) -> Self {
        let numbers = [load.bytes, load.write_rate, load.read_rate];
        (partition.topic.0.as_u128(), partition.index, lane.0, directory, numbers)
    }
}

impl From<ReplicaRow> for ReplicaLoad {
    fn from((topic, index, lane, directory, [bytes, write_rate, read_rate]): ReplicaRow) -> Self {
        let partition = PartitionId { topic: TopicId(Uuid::from_u128(topic)), index };
        Self { partition, lane: Lane(lane), directory, load: Load { bytes, write_rate, read_rate } }
    }
}

/// A data directory's volume. One that has failed has no bytes at all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DirectorySpace {
    pub path: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl DirectorySpace {
    /// The share of the volume that is in use once `added` more bytes are. `None` if it has failed.
    pub fn fill_with(&self, added: u64) -> Option<f64> {
        let used = self.total_bytes.saturating_sub(self.free_bytes).saturating_add(added);
        (self.total_bytes > 0).then(|| used as f64 / self.total_bytes as f64)
    }
}

/// What one broker holds and serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadReport {
    pub directories: Vec<DirectorySpace>,
    /// Those that are empty and idle are left out.
    pub replicas: Vec<ReplicaLoad>,
    /// Some replica is on its way from one of the directories to another.
    pub is_moving_replicas: bool,
}

/// What `corelane cluster` needs of each broker to make a plan.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanningFacts {
    pub report: LoadReport,
    pub shard_count: usize,
    pub tolerances: Tolerances,
}

/// What the balancer is doing, as of the active controller's last answer to a broker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BalancerStatus {
    /// A sentence that says what it does, or what it waits for.
    pub state: String,
    /// The reassignments under way, each as a line with its reason.
    pub moving: Vec<String>,
    /// How many moves of its plan have not begun.
    pub waiting: u32,
    /// The last moves that it began, the latest first.
    pub recent: Vec<String>,
    /// How many it has begun since this controller became active.
    pub begun: BTreeMap<MoveReason, u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_has_its_own_row_and_its_name_in_json() {
        for (number, (reason, name, _)) in (0..).zip(MOVE_REASONS) {
            assert_eq!((reason as u8, MoveReason::from_number(number)), (number, Some(reason)));
            assert_eq!(serde_json::to_value(reason).unwrap(), name);
        }
    }
}

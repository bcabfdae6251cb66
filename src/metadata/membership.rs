//! How a broker process joins the cluster and stays in it.

use super::{Broker, Position};
use crate::ids::{BrokerEpoch, DirectoryId, NodeId, PartitionId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Registration {
    /// The controller sets its epoch, its status and what it copies from the fields below.
    pub broker: Broker,
    /// A random number drawn when the process starts, so that its retry is not taken for a
    /// second process.
    pub incarnation: u64,
    /// Replicas that may have lost records which they had reported as stored.
    pub suspect_partitions: Vec<PartitionId>,
    /// The metadata that its data directory had applied.
    pub applied: Option<Position>,
    /// Its data directory is a copy that was taken while the node ran, or after a crash.
    pub is_snapshot: bool,
    /// What each directory that is online holds. Empty if the broker does not say.
    pub disks: Vec<DiskContents>,
    /// Every other directory that it has had, whether or not that is still in `log.dirs`.
    pub lost_disks: Vec<DirectoryId>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiskContents {
    pub id: DirectoryId,
    /// The version of the metadata that this directory shows as applied.
    pub applied_version: u64,
    pub partitions: Vec<PartitionId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Granted(BrokerEpoch),
    /// Another process with this node id seems to be alive.
    Duplicate,
    /// Ask again in a moment.
    Later,
    /// The cluster's metadata lacks changes that this broker has applied.
    OlderMetadata,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    pub node: NodeId,
    pub epoch: BrokerEpoch,
    /// The version of the broker's image.
    pub version: u64,
    /// The version that its data directory shows as applied, once this process has stored one.
    pub stored_version: u64,
    /// Asks for a controlled shutdown.
    pub leaving: bool,
}

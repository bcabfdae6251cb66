//! How a broker process joins the cluster and stays in it.

use super::Broker;
use crate::ids::{BrokerEpoch, NodeId, PartitionId};

#[derive(Clone, Debug, PartialEq)]
pub struct Registration {
    /// The controller sets its epoch and status.
    pub broker: Broker,
    /// Drawn when the process starts, so that its retry is not taken for a second process.
    pub incarnation: u64,
    /// Replicas that may have lost records which they had reported as stored.
    pub suspect_partitions: Vec<PartitionId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Granted(BrokerEpoch),
    /// Another process with this node id seems to be alive.
    Duplicate,
    /// Ask again in a moment.
    Later,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    pub node: NodeId,
    pub epoch: BrokerEpoch,
    /// The version of the broker's image.
    pub version: u64,
    /// Asks for a controlled shutdown.
    pub leaving: bool,
}

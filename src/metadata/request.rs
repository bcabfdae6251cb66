//! What a broker asks of the controller on behalf of its shards and clients.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;

use super::{BalancerStatus, GrantChange, Image, LoadReport, Partition, QuorumStatus, VoterChange};
use crate::config::Edit;
use crate::ids::{
    BrokerEpoch, DirectoryId, Lane, LeaderEpoch, NodeId, Offset, PartitionEpoch, PartitionId,
    TopicId,
};

/// The longest that clients are kept waiting for a change of leaders that seems near.
pub const FAILOVER_WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    CreateTopics {
        topics: Vec<NewTopic>,
        validate_only: bool,
    },
    DeleteTopics(Vec<TopicRef>),
    AlterIsr {
        leader: NodeId,
        broker_epoch: BrokerEpoch,
        proposals: Vec<IsrProposal>,
    },
    AllocateProducerIds,
    AlterConfigs {
        changes: Vec<ConfigChange>,
        validate_only: bool,
    },
    CreatePartitions {
        topics: Vec<NewPartitions>,
        validate_only: bool,
    },
    ReportLogEnds {
        replica: NodeId,
        broker_epoch: BrokerEpoch,
        logs: Vec<LogEnd>,
    },
    /// From feature level 2 on.
    ReportDiskFailure(DiskFailure),
    ElectLeaders {
        election: Election,
        partitions: Vec<PartitionId>,
    },
    Reassign {
        partitions: Vec<NewReassignment>,
        may_change_factor: bool,
    },
    /// Moves partitions to other shards.
    ChangeLanes(Vec<(PartitionId, Lane)>),
    /// A leader asks to drain and to go on in a new epoch, unless the given one is over already.
    EndLeaderEpochs(Vec<(PartitionId, LeaderEpoch)>),
    /// From feature level 2 on.
    ReportLoad {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
        report: LoadReport,
    },
    UnregisterBroker(NodeId),
    DescribeQuorum,
    ChangeVoter(VoterChange),
    /// Each list is applied whole or not at all.
    ChangeGrants(Vec<Vec<GrantChange>>),
}

/// The answer to the [`Request`] of the same name, with results in the order asked.
#[derive(Clone, Debug, PartialEq)]
pub enum Response {
    CreateTopics(Vec<Result<CreatedTopic, Refusal>>),
    DeleteTopics(Vec<Result<DeletedTopic, Refusal>>),
    /// An accepted proposal's result arrives with the image, as a newer partition epoch.
    AlterIsr(Vec<Result<(), ResponseError>>),
    AllocateProducerIds(Range<i64>),
    DescribeQuorum(QuorumStatus),
    ReportLoad {
        status: BalancerStatus,
        /// Replicas that the broker is to move, each with the index of its new directory.
        directory_moves: Vec<(PartitionId, u16)>,
    },
    /// To every other request. It is empty for `ReportLogEnds` and `ReportDiskFailure`.
    Outcomes(Vec<Result<(), Refusal>>),
}

/// A Kafka error code, and a message that names the cause and the remedy.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub error: ResponseError,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewTopic {
    pub name: String,
    pub layout: Layout,
    pub configs: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Layout {
    /// `None` takes the cluster's default.
    Spread { partitions: Option<i32>, replication_factor: Option<i16> },
    /// The replicas of each partition, in partition order.
    Assigned(Vec<Vec<NodeId>>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CreatedTopic {
    pub id: TopicId,
    pub partitions: i32,
    pub replication_factor: i16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TopicRef {
    Name(String),
    Id(TopicId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeletedTopic {
    pub id: TopicId,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConfigChange {
    pub target: ConfigTarget,
    /// Whether the target's present settings are dropped first.
    pub replaces_all: bool,
    pub edits: Vec<Edit>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ConfigTarget {
    Topic(String),
    /// One broker, or the default of all.
    Brokers(Option<NodeId>),
    /// From feature level 2 on. The group need not exist.
    Group(String),
}

impl fmt::Display for ConfigTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {}", name.escape_debug()),
            Self::Group(name) => write!(f, "group {}", name.escape_debug()),
            Self::Brokers(Some(node)) => write!(f, "broker {node}"),
            Self::Brokers(None) => f.write_str("all brokers"),
        }
    }
}

/// More partitions for a topic.
#[derive(Clone, Debug, PartialEq)]
pub struct NewPartitions {
    pub topic: String,
    /// How many it is to have in all.
    pub count: i32,
    /// The replicas of each new partition.
    pub assignment: Option<Vec<Vec<NodeId>>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewReassignment {
    pub partition: PartitionId,
    /// The replicas that it is to have. `None` cancels its reassignment.
    pub target: Option<Vec<NodeId>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct IsrProposal {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub isr: Vec<(NodeId, BrokerEpoch)>,
    /// The leader has drained, so its successor may take over.
    pub hands_over: bool,
    /// Why a replica withdraws. Other proposals ignore it.
    pub cause: WithdrawalCause,
}

/// Why a replica asks to be taken out. Only a leader gives a cause other than `Damage`, and only
/// from feature level 2 on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WithdrawalCause {
    #[default]
    Damage,
    /// Its disk is full, and that of `successor` is not.
    NoRoom { successor: NodeId },
    /// A follower knows records to be committed that it does not have.
    LacksCommitted,
    /// It has appended nothing, and this process of `successor` has stored its whole log and more.
    Shorter { successor: NodeId, epoch: BrokerEpoch },
}

impl IsrProposal {
    /// A proposal with no members is a replica's request to be taken out. `hands_over` then says
    /// that a leader will not wait to drain.
    pub fn is_withdrawal(&self) -> bool {
        self.isr.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Election {
    /// Of the first replica, if it is in sync.
    Preferred,
    /// Of any replica, for a partition that has no leader.
    Unclean,
}

impl Election {
    pub fn is_needed(self, partition: &Partition) -> bool {
        match self {
            Self::Preferred => partition.leader != partition.replicas.first().copied(),
            Self::Unclean => partition.leader.is_none(),
        }
    }
}

/// A data directory has gone offline. Each of the broker's shards reports its own partitions.
#[derive(Clone, Debug, PartialEq)]
pub struct DiskFailure {
    pub node: NodeId,
    pub broker_epoch: BrokerEpoch,
    pub disk: DirectoryId,
    pub partitions: Vec<PartitionId>,
}

/// How far a replica of a leaderless partition reaches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogEnd {
    pub partition: PartitionId,
    /// The epoch in which the partition has no leader.
    pub leader_epoch: LeaderEpoch,
    /// Of its last record.
    pub last_epoch: Option<LeaderEpoch>,
    pub end: Offset,
    pub high_watermark: Offset,
}

/// No controller answered in time. The request may or may not have been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no controller answered in time; check that a majority of the controllers is running")]
pub struct Unanswered;

pub type OnAnswer = Box<dyn FnOnce(Result<Response, Unanswered>) + Send>;

/// A broker's connection to the controller, usable from any thread.
pub trait ControllerLink: Send + Sync {
    /// Sends `request` without blocking, and calls `on_answer` exactly once, from any thread.
    /// Before an answer, the [`ImageSink`] has been given an image that shows its effect.
    fn submit(&self, request: Request, timeout: Duration, on_answer: OnAnswer);

    /// Reports that this shard and its disk are working. Heartbeats stop if a shard stops calling.
    fn report_progress(&self, shard: usize);

    /// A connection to an active broker has broken, so its process may have died.
    fn report_lost_connection(&self);

    /// The version of the latest image; `None` while some process seems to have died and the
    /// controller has yet to act on that.
    fn settled_version(&self) -> Option<u64>;

    /// Whether this node's voter is the active controller, or has lately heard from a leader.
    fn has_majority(&self) -> bool;
}

/// Takes images in version order, from the first that holds this process's own registration,
/// whose epoch comes with each. It may skip versions.
pub type ImageSink = Box<dyn Fn(Arc<Image>, BrokerEpoch) + Send>;

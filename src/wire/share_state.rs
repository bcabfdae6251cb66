//! What a partition's leader asks of a share group's coordinator, which stores the group's state.

use bytes::Bytes;
use kafka_protocol::ResponseError;

use crate::ids::{LeaderEpoch, PartitionId};

#[derive(Clone, Debug, PartialEq)]
pub struct StateRequest {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    /// `None` loads the state under a new token, which fences whoever loaded it before.
    pub write: Option<State>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// Only the holder of the latest token may write.
    pub token: u64,
    /// Rises with each write under one token, so that a late copy cannot undo a later write.
    pub sequence: u64,
    /// Empty while the group has no position in the partition, and in the reply to a write.
    pub snapshot: Bytes,
}

pub type StateReply = Result<State, ResponseError>;

/// Neither a call nor its answer takes another snapshot once it has this many bytes of them.
pub const CALL_BYTES: usize = 128 << 10;

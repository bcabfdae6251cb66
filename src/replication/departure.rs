//! A replica on its way to another shard or disk of its node.
//!
//! Meanwhile no shard hosts it, and its requests are refused as by a broker that does not lead. A
//! leader leaves only as its epoch ends, so it never leads twice in one. A follower may leave at
//! any time: it subscribes again, and stays in the ISR as it would across a broken connection.

use std::time::Instant;

use super::leader::{BatchSequence, HeldReplies};
use crate::ids::PartitionId;
use crate::log::LogKey;

/// A replica that has given up its role. Its log is frozen, and the shard must transfer it.
pub struct Departure {
    pub key: LogKey,
    pub id: PartitionId,
    pub was_in_sync: bool,
    /// To be kept until the replica has arrived, so that producers come back no sooner.
    pub held: HeldReplies,
}

/// What a replica takes along besides its log.
pub struct Arrival {
    pub was_in_sync: bool,
    /// A connection outlasts the move. So a producer's next batch may reach the new shard, after
    /// the old one has refused the batch before it.
    pub refusals: Vec<(BatchSequence, Instant)>,
}

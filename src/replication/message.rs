//! The messages between a follower and its leader.
//!
//! A follower subscribes to each partition under a number of its own choosing, which from then on
//! stands for the partition and the leader epoch. It never uses a number twice, so a message from
//! an old epoch cannot be mistaken for a current one.

use std::ops::Range;
use std::time::Duration;

use crate::ids::{BrokerEpoch, ClusterId, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::log::{EpochEnd, Records};

pub type SubscriptionId = u64;

/// The first message on a follower's connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hello {
    pub cluster: ClusterId,
    pub follower: NodeId,
    pub broker_epoch: BrokerEpoch,
    /// The follower's incarnation, as registered in the metadata for that broker epoch.
    pub incarnation: u64,
    pub leader: NodeId,
    /// The leader's shard that is to take the connection.
    pub shard: usize,
}

/// Only the fetch gets a reply. The rest is one-way, and is read even while a fetch is parked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FromFollower {
    pub unsubscribe: Vec<SubscriptionId>,
    pub subscribe: Vec<Subscribe>,
    /// The offsets that the follower would hold after a crash.
    pub stored: Vec<(SubscriptionId, Range<Offset>)>,
    pub statuses: Vec<(SubscriptionId, Status)>,
    pub objections: Vec<Objection>,
    pub fetch: Option<Fetch>,
}

/// A follower's state in one partition. It is sent when it changes, and a new subscription
/// starts with the default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    /// Below this, the follower has no record left that a tombstone hides.
    pub compacted_end: Offset,
    /// Its disk has no room for the partition's records.
    pub is_full: bool,
    /// Consumers read from it. So it needs each high watermark at once, and the same one again at
    /// each of the leader's reviews, to know that it is still fed.
    pub has_readers: bool,
}

/// A follower serves no consumer after this long without word from its leader, and a leader sends
/// none to a follower that has been silent as long. Reviews are about a second apart at most.
pub const SILENCE_MAX: Duration = Duration::from_secs(3);

/// A follower's refusal to cut its log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Objection {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub cut: Offset,
    /// The follower knows that its record at `cut` is committed. If false, it objects because it
    /// has stored the leader's whole log and more.
    pub is_committed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subscribe {
    pub id: SubscriptionId,
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    /// The follower's log end, and the epoch of the record before it.
    pub from: Offset,
    pub last_epoch: Option<LeaderEpoch>,
}

/// Asks for whatever is new in any subscription.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fetch {
    pub max_wait: Duration,
    pub max_bytes: usize,
    pub partition_max_bytes: usize,
}

/// One subscription's share of a fetch reply. The leader has its records as `R = Records`; the
/// follower learns their length first, `R = usize`, and the bytes follow the reply's header.
#[derive(Clone, Debug, PartialEq)]
pub struct Part<R = Records> {
    pub subscription: SubscriptionId,
    pub payload: Payload<R>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Payload<R> {
    /// Records that follow on from offset `from`; there may be none. If the follower ends before
    /// `from` and the leader's `log_start` is not before that, the follower starts again there.
    Records { from: Offset, log_start: Offset, high_watermark: Offset, records: R },
    /// The follower holds records that the leader does not. The subscription is over. With the
    /// epoch [`FORGOTTEN`], it is to drop all that it has and start again at the offset.
    Diverged(Divergence),
    /// Every replica has compacted up to `bound`, so tombstones below it may go. The leader has
    /// dropped some below `removed_below`.
    Tombstones { bound: Offset, removed_below: Offset },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Divergence {
    pub at: EpochEnd,
    /// `None` below feature level 2, where a leader takes no objections.
    pub leader: Option<LeaderState>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeaderState {
    pub high_watermark: Offset,
    /// The leader's log ends where the two diverge, and it would step down for a longer log.
    pub yields_to_longer: bool,
}

/// The leader has deleted the records by which it could tell whether a follower's log agrees.
pub const FORGOTTEN: LeaderEpoch = LeaderEpoch(-1);

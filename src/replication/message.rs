//! What a follower and its leader say to each other.
//!
//! A follower subscribes once to each partition under a number of its own choosing, which stands
//! for the partition and the leader epoch from then on. It never uses a number twice, so nothing
//! said under an old epoch can be taken for news.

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
    pub fetch: Option<Fetch>,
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
    pub news: News<R>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum News<R> {
    /// Records that follow on from offset `from`; there may be none. If the follower ends before
    /// `from` and the leader's `log_start` is not before that, the follower starts again there.
    Records { from: Offset, log_start: Offset, high_watermark: Offset, records: R },
    /// The follower holds records that the leader does not. The subscription is over. With the
    /// epoch [`FORGOTTEN`], it is to drop all that it has and start again at the offset.
    Diverged(EpochEnd),
}

/// The leader has deleted the records by which it could tell whether a follower's log agrees.
pub const FORGOTTEN: LeaderEpoch = LeaderEpoch(-1);

//! The identifiers and counters that every layer shares.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use uuid::Uuid;

/// A record's position in its partition.
pub type Offset = i64;

/// The topic that holds consumer groups and their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The topic that holds transactional ids and their transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

macro_rules! unique_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub Uuid);

        /// Kafka's spelling of a UUID: URL-safe base64 without padding.
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&URL_SAFE_NO_PAD.encode(self.0.as_bytes()))
            }
        }
    };
}

number!(
    /// A node's `node.id`.
    NodeId(i32)
);
number!(
    /// Rises whenever a partition's leader changes, to none or to a restarted process too.
    LeaderEpoch(i32)
);
number!(
    /// Rises on every change to a partition; the compare-and-swap token of ISR proposals.
    PartitionEpoch(i32)
);
number!(
    /// Names one registration of one broker process.
    BrokerEpoch(i64)
);
number!(
    /// Places a partition on a shard. It is the same on every replica, and changes only with the
    /// leader epoch.
    Lane(u32)
);
unique_id!(
    /// Tells a topic from an earlier one of the same name.
    TopicId
);
unique_id!(
    /// Made when a cluster first forms.
    ClusterId
);
unique_id!(
    /// Made when a data directory is first used, so that a wiped one is recognised.
    DirectoryId
);

impl LeaderEpoch {
    /// Kafka sends -1 for "not known".
    pub fn from_wire(epoch: i32) -> Option<Self> {
        (epoch != -1).then_some(Self(epoch))
    }
}

impl Lane {
    /// The shard that owns this lane on a node with `shard_count` shards.
    pub fn shard(self, shard_count: usize) -> usize {
        self.0 as usize % shard_count
    }
}

/// One partition of one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl PartitionId {
    /// In a list of partitions that may have lost records: all of them.
    pub const EVERY: Self = Self { topic: TopicId(Uuid::nil()), index: -1 };
}

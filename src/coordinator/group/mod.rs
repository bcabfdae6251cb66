//! Consumer groups under the classic and `consumer` protocols, their committed offsets, and
//! share groups.
//!
//! A [`Coordinator`] is the state machine of one partition of `__consumer_offsets`.
//!
//! - Offsets, deletions and assignments change in memory only if the log took their records, and
//!   reach clients only once those are replicated.
//! - A classic rebalance in progress is not in the log. A new coordinator starts from the last assignment.
//! - Dropping a coordinator cancels every [`PendingReply`], which stands for NOT_COORDINATOR.

mod accepted;
mod any;
mod catalog;
mod classic;
mod consumer;
mod coordinator;
mod counts;
mod damage;
mod deadlines;
mod env;
mod expiry;
mod offsets;
mod records;
mod share;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod transactional;
mod turn;

use kafka_protocol::protocol::StrBytes;

pub use catalog::{Catalog, TopicIds};
pub use classic::{Joiner, refused_join, refused_sync};
pub use consumer::heartbeat::{Beat, Refused, check_heartbeat};
pub use coordinator::Coordinator;
pub use env::Written;
pub use offsets::{Committed, TopicPartition};
pub use share::{Position, ShareTurn};
pub use turn::{Commit, Turn, dead_group};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The longest string that a record, or an old version of a reply, can carry.
const TEXT_BYTES_MAX: usize = i16::MAX as usize;

/// A reply that may have to wait for other members, or for replicas.
pub type PendingReply<T> = futures_channel::oneshot::Receiver<T>;

type ReplySender<T> = futures_channel::oneshot::Sender<T>;

/// Kafka's choice, from Java's hash of the name, so that its tools look in the right partition.
pub fn partition_for(group: &str, partitions: usize) -> i32 {
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    let hash = group.encode_utf16().fold(0, step);
    hash.checked_abs().unwrap_or(0) % partitions as i32
}

/// A copy that does not keep the request or batch that `text` came from in memory.
fn copy_text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

#[cfg(test)]
thread_local! {
    /// How many members, topics and partitions have been looked at in passes over many.
    static VISITS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Lets tests measure how a group's cost grows, without a clock.
fn note_visits(_count: usize) {
    #[cfg(test)]
    VISITS.set(VISITS.get() + _count);
}

//! Consumer groups under the classic protocol, and their committed offsets.
//!
//! A [`Coordinator`] holds the groups of one partition of `__consumer_offsets`. It does no I/O and
//! reads no clock: each [`Turn`] is given the time and a [`Host`], which takes its records.
//!
//! - Offsets, deletions and assignments change in memory only if the log took their records, and
//!   reach clients only once those are replicated.
//! - A rebalance in progress is not in the log. A new coordinator starts from the last assignment.
//! - Dropping a coordinator cancels every [`Later`], which stands for NOT_COORDINATOR.

mod admin;
mod classic;
mod commits;
mod coordinator;
mod damage;
mod deadlines;
mod expiry;
mod join;
mod loader;
mod member;
mod members;
mod offsets;
mod rebalance;
mod records;
mod session;
#[cfg(test)]
mod tests;
mod writes;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

pub use admin::dead_group;
pub use commits::Commit;
pub use coordinator::{Coordinator, Turn};
pub use join::{Joiner, refused_join};
pub use loader::Loader;
pub use offsets::{Committed, TopicPartition};
pub use session::refused_sync;
pub use writes::Written;

use crate::ids::{Offset, TopicId};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The longest string that a record, or an old version of a reply, can carry.
const TEXT_BYTES_MAX: usize = i16::MAX as usize;

/// A reply that may have to wait for other members, or for replicas.
pub type Later<T> = futures_channel::oneshot::Receiver<T>;
type Waiter<T> = futures_channel::oneshot::Sender<T>;

/// The two kinds of group have separate limits on memory, so that neither can lock the other out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has members, or expects some.
    Active,
    /// It only keeps offsets.
    Idle,
}

/// The partition and the cluster, as a coordinator sees them.
pub trait Host {
    /// Returns the offset after the batch. After an error, nothing of it is in the log.
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError>;

    fn batch_bytes_max(&self) -> usize;

    /// The high watermark.
    fn replicated(&self) -> Offset;

    fn topic_id(&self, name: &str) -> Option<TopicId>;

    fn random_id(&mut self) -> Uuid;

    /// How much more memory groups of this kind may take, as of the start of this turn.
    fn spare_bytes(&self, kind: Activity) -> usize;

    /// Logs that a client met a limit, unless lines of this `kind` come too often.
    fn warn(&self, kind: &'static str, line: std::fmt::Arguments<'_>);
}

/// Kafka's choice, from Java's hash of the name, so that its tools look in the right partition.
pub fn partition_for(group: &str, partitions: usize) -> i32 {
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    let hash = group.encode_utf16().fold(0, step);
    hash.checked_abs().unwrap_or(0) % partitions as i32
}

/// A copy that does not keep its request, or its batch, in memory.
fn own(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

//! A leader's side of replication.
//!
//! `Leaders` owns a [`Leader`] for each partition that the shard leads, and a `FollowerSession` for
//! each follower's connection. A `Feed` joins the two: one partition's flow to one follower.

mod append;
mod feed;
mod fencing;
mod handover;
mod inbound;
mod isr;
mod leaders;
mod leadership;
mod partition;
mod pending_acks;
mod progress;
mod refusals;
mod session;
mod sessions;
mod shared;
mod stragglers;
mod tombstones;
mod waiting;

pub use append::{Append, AppendOptions, Appended, Origin};
pub use feed::FollowerSessionId;
pub use fencing::{Guard, Verified};
pub use handover::HeldReplies;
pub(super) use leaders::Leaders;
pub use partition::Leader;
pub use pending_acks::{PendingAcks, Settled};
pub use refusals::BatchSequence;
pub use waiting::Acks;

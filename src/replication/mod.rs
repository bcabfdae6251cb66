//! The rules for leaders and followers: the ISR, the high watermark and truncation.
//!
//! [`Replicas`] is a state machine over one shard's [`Store`](crate::log::Store). It is given
//! images, peers' messages, completed commits and the time, and does no I/O. The shard takes the
//! work that results from its [`Effects`], and by polling its sessions and links.
//!
//! `roles` makes each replica a leader or a follower, as the image says. `leader/` and `follower/`
//! own the state of those two roles, and do not know of each other.

mod catch_up;
mod departure;
mod effects;
mod env;
mod follower;
mod hosted;
mod leader;
mod leaderless;
pub mod message;
mod offline;
mod partition_map;
mod replicas;
mod roles;
mod stats;
mod watchers;
mod withdrawal;

pub use catch_up::{CatchUpMode, DiskRead};
pub use departure::{Arrival, Departure};
pub use effects::{Effects, LeaderLinkId, Truncation, Waiter, Watcher};
pub use hosted::Replica;
pub use leader::{
    Acks, Append, AppendOptions, Appended, BatchSequence, FollowerSessionId, Guard, Leader, Origin,
    PendingAcks, Settled, Verified,
};
pub use replicas::{FOLLOWER_REFUSAL, Readable, Replicas};

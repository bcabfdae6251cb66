//! Leader and follower rules: the ISR, the high watermark and truncation.
//!
//! [`Replicas`] is a state machine over one shard's [`Store`](crate::log::Store). It takes images,
//! peers' messages, completed commits and the time, and does no I/O: what it wants done waits in
//! its [`Effects`], sessions and links until the shard comes for it.

mod chase;
mod cold;
mod delays;
mod drain;
mod follower;
mod isr;
mod leader;
mod leaderless;
pub mod message;
mod receipt;
mod refusals;
mod replicas;
mod roles;
mod session;
mod standing;
mod stragglers;
mod throttle;
mod timing;
mod tombstones;
mod truncation;
mod withdrawal;

pub use cold::{CatchUpMode, DiskRead};
pub use follower::{LeaderLinkId, Truncation};
pub use leader::{Acks, AppendOptions, Appended, Leader, Origin, Waiter, Watcher};
pub use receipt::PendingAcks;
pub use refusals::BatchSequence;
pub use replicas::{Effects, Replica, Replicas};
pub use session::FollowerSessionId;

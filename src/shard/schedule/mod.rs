//! Decides which work gets the shard's core and disk next.

mod commits;
mod disk;
mod read_ahead;
mod shares;
mod turn;

pub use commits::CommitLoop;
pub use disk::{DiskScheduler, QUEUE_DEPTH};
pub use shares::{Class, SharedLoad};
pub use turn::{Turn, cost_of};

//! Decides which work gets the shard's core and disk next.

mod commits;
mod cpu;
mod disk;
mod read_ahead;
mod shares;
mod turn;

pub use commits::CommitLoop;
pub(crate) use cpu::CpuSample;
pub use disk::{DiskScheduler, QUEUE_DEPTH};
pub use shares::{Class, SharedLoad};
pub use turn::{Turn, cost_of};

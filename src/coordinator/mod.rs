//! Runs state machines whose state is stored in the partitions of an internal topic.
//!
//! A [`Driver`] keeps one [`StateMachine`] for each partition that its shard leads:
//!
//! 1. **Load.** The log is replayed, and all of it must be replicated before any request is served.
//! 2. **Append.** A request gets a turn, in which the machine may append records.
//! 3. **Commit.** The machine gets another turn once those are replicated, and at its deadlines.
//! 4. **Unload.** The machine is dropped when the leader epoch ends, even if the same broker leads
//!    the next one: the log may have been truncated in between.
//!
//! Time, randomness and I/O all come from a [`CoordinatorHost`], so a simulation is repeatable.

mod driver;
mod epoch;
pub mod group;
mod host;
mod loader;
mod machine;
pub mod share;
#[cfg(test)]
mod tests;
pub mod transaction;
mod writes;

pub use driver::Driver;
pub use epoch::Limits;
pub use host::{CoordinatorHost, Leadership, LogRead, LogStatus};
pub use loader::Loader;
pub use machine::{Activity, Replay, StateMachine, TurnContext};

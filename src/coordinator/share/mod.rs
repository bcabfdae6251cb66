//! The records of share groups (KIP-932), as each partition's leader tracks them.
//!
//! The leader changes a group's state in memory, and the group's coordinator stores it. The leader
//! confirms an acknowledgement only after a write that includes it. It delivers records only after
//! a write that began after their fetch arrived, which shows that no other leader has taken over.
//! Locks are not stored, so a new leader delivers every unfinished record again.

mod partition;
mod table;
#[cfg(test)]
mod tests;
mod window;

pub use partition::{Offer, Plan, SharePartition, Stored};
pub use table::{Call, Effects, SharePartitions};
pub use window::{Acknowledgement, Batch, Claim, Holder, Lock, UNFINISHED_MAX, Verdict, Window};

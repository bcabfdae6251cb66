//! Connects the coordinators of transactions and share groups with partitions, on whichever shard and broker each is.

pub mod callee;
mod caller;
mod calls;
pub mod markers;
mod requests;

pub use calls::{call_leader, verify};
pub use requests::{coordinate_transaction, transaction_route};

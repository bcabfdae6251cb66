//! Messages between nodes.

mod changes;
pub mod control;
pub mod flat;
pub mod generated;
mod grants;
pub mod metadata;
mod quorum;
pub mod replica;
mod requests;
pub mod transactions;

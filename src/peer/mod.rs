//! Messages between nodes.

mod changes;
pub mod control;
pub mod flat;
pub mod generated;
mod grants;
mod loads;
pub mod metadata;
mod quorum;
pub mod replica;
mod requests;
pub mod transactions;

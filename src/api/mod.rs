//! One handler for each Kafka request.

mod access;
pub mod cluster;
pub mod configs;
pub mod context;
mod coordinator_call;
mod dispatch;
#[cfg(test)]
mod fake;
pub mod groups;
pub mod records;
mod security;
mod share;
pub mod topics;
mod transactions;

pub use dispatch::handler;

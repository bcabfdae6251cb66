//! One handler for each Kafka request.

pub mod api_versions;
pub mod context;
pub mod create_topics;
pub mod delete_topics;
pub mod describe_configs;
mod dispatch;
#[cfg(test)]
mod fake;
mod fetch;
pub mod find_coordinator;
pub mod init_producer_id;
mod list_offsets;
pub mod metadata;
mod offset_for_leader_epoch;
mod produce;
mod redirect;
mod topic_names;

pub use dispatch::handler;

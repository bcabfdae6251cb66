//! One handler for each Kafka request.

pub mod api_versions;
pub mod context;
pub mod create_topics;
pub mod delete_topics;
pub mod describe_configs;
#[cfg(test)]
mod fake;
pub mod find_coordinator;
pub mod init_producer_id;
pub mod metadata;
mod topic_names;

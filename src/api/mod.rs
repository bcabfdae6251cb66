//! One handler for each Kafka request.

mod access;
mod acls;
mod alter_configs;
mod alter_partition_reassignments;
pub mod api_versions;
mod client_quotas;
pub mod context;
mod create_partitions;
pub mod create_topics;
mod delete_records;
pub mod delete_topics;
mod describe_cluster;
pub mod describe_configs;
mod describe_log_dirs;
mod describe_quorum;
mod describe_topic_partitions;
mod dispatch;
mod elect_leaders;
#[cfg(test)]
mod fake;
mod fetch;
pub mod find_coordinator;
mod groups;
pub mod init_producer_id;
mod list_offsets;
mod list_partition_reassignments;
pub mod metadata;
mod offset_for_leader_epoch;
mod produce;
mod raft_voters;
mod redirect;
mod sasl;
mod scram_credentials;
mod unregister_broker;

pub use dispatch::handler;

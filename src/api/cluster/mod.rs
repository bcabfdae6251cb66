//! Requests about brokers, controllers and the protocol itself.

pub mod alter_replica_log_dirs;
pub mod api_versions;
pub mod describe_cluster;
pub mod describe_log_dirs;
pub mod describe_quorum;
pub mod metadata;
pub mod raft_voters;
mod traffic;
pub mod unregister_broker;
pub mod unregister_controller;
pub mod update_features;

//! Corelane's internals, public only so that its tests and benches can reach them.
//!
//! The promised interface is the wire protocol, the command line, the settings and the files on
//! disk. `docs/internals/architecture.md` maps these modules.
#![doc(hidden)]

pub mod api;
pub mod balance;
pub mod checksum;
pub mod cli;
pub mod client;
pub mod config;
pub mod controller;
pub mod coordinator;
pub mod ids;
pub mod log;
pub mod logging;
pub mod metadata;
pub mod monitoring;
pub mod node;
pub mod peer;
pub mod quorum;
pub mod replication;
pub mod runtime;
pub mod security;
pub mod shard;
pub mod tuning;
pub mod wire;

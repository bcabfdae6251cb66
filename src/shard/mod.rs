//! One core's part of a node: its connections, logs and replicas, and the tasks that drive them.
//!
//! Shards share no lock. They reach one another only by [`Mailbox`], and the outside world only
//! through a [`Runtime`](crate::runtime::Runtime). Each folder may use those above it in this list:
//!
//! - `stats/`: counters, and the snapshots for monitoring.
//! - `memory/`: the memory plan, and who holds or waits for each share.
//! - `schedule/`: the disk scheduler, and the order of work on the core.
//! - `connection/`: sockets, authentication, limits, and the task that serves a client.
//! - `drivers/`: the standing tasks. Only they see the whole [`Shard`].

mod appender;
mod connection;
mod drivers;
mod log_walk;
mod mail;
mod memory;
mod metadata_cache;
mod producer_limit;
mod schedule;
mod start;
mod state;
mod stats;
mod transaction_links;
mod warnings;

pub use appender::{AppendResult, Appending};
pub use connection::{
    AuthState, Close, Connection, Handler, Handling, ReadTime, Reply, reserved_descriptors,
};
pub use drivers::coordinator_host::ShardHost;
pub use drivers::load_reporter::load_report;
pub use drivers::markers::write_marker;
pub use drivers::moves::{move_to_directory, prefer_directory};
pub use drivers::traffic::{TrafficTotals, traffic_report, traffic_totals};
pub use drivers::transactions::{call_leader, coordinate_transaction, transaction_route, verify};
pub use memory::{MemoryPlan, Share};
pub use metadata_cache::{Route, TopicEntry};
pub use schedule::{DiskScheduler, QUEUE_DEPTH as DISK_QUEUE_DEPTH};
pub use start::start;
pub use state::{Mailbox, Setup, Shard};
pub use stats::{Activity, Latencies, TopicMeter, Vitals, WriteTimes};

//! What a shard counts about itself, and what it reports to monitoring.

mod busiest;
mod connection_meter;
mod coordinator_writes;
mod health;
mod latencies;
mod meters;
mod request_log;
mod request_notes;
mod slow_requests;
mod tally;
mod topic_meter;
mod traffic;
mod vitals;

pub use connection_meter::{ClientProfile, ConnectionMeter};
pub use coordinator_writes::{CoordinatorWrite, CoordinatorWrites};
pub use health::Health;
pub use latencies::Latencies;
pub use meters::Meters;
pub use request_notes::{Answered, WriteTimes};
pub use tally::WINDOW;
pub use topic_meter::TopicMeter;
pub use traffic::{ErrorCounts, Traffic};
pub use vitals::{Activity, Vitals};

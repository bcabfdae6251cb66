//! What a shard counts about itself, and what it reports to monitoring.

mod health;
mod latencies;
mod meters;
mod vitals;

pub use health::Health;
pub use latencies::Latencies;
pub use meters::Meters;
pub use vitals::{Activity, Vitals};

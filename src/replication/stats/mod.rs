//! What replication measures, for metrics, health checks and the disk scheduler.

mod delays;
mod live_bytes;
mod timing;

pub use delays::{DelaySampler, Delays};
pub use live_bytes::LiveBytes;
pub use timing::{Probes, Timing};

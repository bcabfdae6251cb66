//! How a leader paces a follower that is behind.

mod backpressure;
mod disk_reads;
mod throttle;

pub use backpressure::Backpressure;
pub use disk_reads::{CatchUpMode, DiskRead, DiskReadQueue, Urgency};
pub use throttle::{Allowance, Throttle, ThrottleShares};

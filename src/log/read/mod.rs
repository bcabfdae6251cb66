//! Reads that may need the disk.
//!
//! A [`LogReader`] finds the segment, and a [`SegmentReader`] reads it. No batch leaves here
//! unchecked, and a read that meets damage has the log repaired.

mod consumer;
mod cut;
mod detect;
mod error;
mod log_reader;
mod segment_reader;
mod time;
mod transactions;

pub use self::consumer::read_for_consumer;
pub use self::cut::find_cut;
pub use self::error::{Hole, ReadError};
pub use self::log_reader::LogReader;
pub use self::segment_reader::{COLD_READ_EXTRA_BYTES, SegmentReader};
pub use self::time::{TimedOffset, find_latest_time, find_time};
pub use self::transactions::{find_aborted, rebuild_transactions};

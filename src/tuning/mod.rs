//! Compares a host with a profile from the top-level `tuning/`, and changes it reversibly.

mod cpu_set;
mod disks;
mod host;
mod network;
mod profile;
mod review;
mod sync_time;
mod undo;

pub(crate) use disks::Mount;
pub use host::Host;
pub use profile::{Item, Profile};
pub use review::{Finding, Node, Verdict, review};
pub use sync_time::{SyncTime, measure_sync};
pub use undo::{Step, UNDO_RECORD, apply, undo};

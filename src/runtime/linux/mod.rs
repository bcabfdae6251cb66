//! What the io_uring runtime and the portable one have in common.

pub mod blocking_pool;
pub mod blocking_write;
pub mod deferred_unlink;
pub mod disk;
pub mod doorbell;
pub mod file_systems;
pub mod page_cache;
pub mod pinned_pages;
pub mod read_buffer;
pub mod resubmit;
pub mod socket;
pub mod timer;
pub mod write_layout;

use rustix::process::{Resource, getrlimit};

/// Read each time, since `prlimit` can change it.
pub fn descriptors_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

//! tokio's threads for blocking calls, as both backends use them.

use std::io;
use std::time::Duration;

use rustix::thread::{sched_getaffinity, sched_setaffinity};
use tokio::runtime::Builder;

/// Call it before the shard's thread is pinned. A thread starts only when all others are busy.
pub fn builder(thread_name: &str, threads_max: usize) -> io::Result<Builder> {
    let (all_cores, mut builder) = (sched_getaffinity(None)?, Builder::new_current_thread());
    builder
        .max_blocking_threads(threads_max)
        // A shard without any would have to start one, which a limit on processes may refuse.
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .thread_name(thread_name)
        // A new thread inherits the shard's core, where it would wait for the shard.
        .on_thread_start(move || sched_setaffinity(None, &all_cores).unwrap_or(()));
    Ok(builder)
}

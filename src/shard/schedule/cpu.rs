//! Tells whether a shard has CPU time to spare.

use std::time::{Duration, Instant};

use crate::runtime::Runtime;

/// A core that works for more than this share of the time has none to spare.
const BUSY_SHARE: f64 = 0.7;

pub struct CpuSample {
    pub at: Instant,
    thread: Duration,
    process: Duration,
}

impl CpuSample {
    pub fn take(runtime: &impl Runtime) -> Self {
        Self { at: runtime.now(), thread: runtime.cpu_time(), process: runtime.process_cpu_time() }
    }

    /// Other threads fill the page cache for a shard, on the shards' cores, so its own thread may
    /// be idle while its core is not.
    pub fn was_busy_since(&self, earlier: &Self, shards: usize) -> bool {
        let for_each_shard = self.process.saturating_sub(earlier.process) / shards as u32;
        let used = self.thread.saturating_sub(earlier.thread).max(for_each_shard);
        used > (self.at - earlier.at).mul_f64(BUSY_SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_busy_by_its_own_thread_or_by_its_part_of_the_process() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let earlier = CpuSample { at: start, thread: ms(0), process: ms(0) };
        let is_busy = |thread, process, shards| {
            let later = CpuSample { at: start + ms(100), thread: ms(thread), process: ms(process) };
            later.was_busy_since(&earlier, shards)
        };
        assert!(is_busy(80, 80, 4) && is_busy(30, 95, 1) && is_busy(30, 380, 4));
        assert!(!is_busy(30, 60, 1) && !is_busy(30, 200, 4));
    }
}

//! How many shards fit into the process's cgroup, and how much memory each gets.

use std::sync::LazyLock;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::cores::allowed_cores;
use super::table::SHARD_MEMORY_MIN;
use crate::checksum::crc32c;

const SHARD_MEMORY_MAX: usize = 256 << 20;
/// By default, the node runs fewer shards if each would get less than this.
const SHARD_MEMORY_WANTED: usize = 64 << 20;

/// The lowest limit of the cgroup and its parents, in version 1 or 2, or else the machine's memory.
static MEMORY_LIMIT: LazyLock<Option<u64>> = LazyLock::new(|| {
    let (mut system, me) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[me]), false, nothing);
    Some(system.process(me)?.cgroup_limits()?.total_memory)
});

/// What this process may use.
pub struct Resources {
    cores: Vec<usize>,
    /// The CPU quota, in whole cores.
    cpus: usize,
    /// Half of the memory limit, for the shards' budgets. The other half is for the extra memory
    /// that `docs/limits.md` lists, and for the kernel's socket buffers.
    memory_bytes: usize,
}

impl Resources {
    pub fn of_process() -> Self {
        Self {
            cores: allowed_cores(),
            cpus: std::thread::available_parallelism().map_or(usize::MAX, Into::into),
            memory_bytes: MEMORY_LIMIT.map_or(usize::MAX, |limit| (limit / 2) as usize),
        }
    }

    /// The cores for the shards of `node`. A quota names no cores, so the containers of one host
    /// choose by their host names, or they would all pin their shards to the first few.
    pub fn shard_cores(&self, node: usize) -> Vec<usize> {
        let count = self.cpus.min(self.memory_bytes / SHARD_MEMORY_WANTED).max(1);
        let host = crc32c(rustix::system::uname().nodename().to_bytes()) as usize;
        let mut cores = self.cores.clone();
        if count < cores.len() {
            cores.rotate_left((host + node * count) % self.cores.len());
            cores.truncate(count);
            cores.sort_unstable();
        }
        cores
    }

    /// The memory budget of each of `shards` shards, in whole MiB.
    pub fn shard_memory_bytes(&self, shards: usize) -> usize {
        (self.memory_bytes / shards).clamp(SHARD_MEMORY_MIN, SHARD_MEMORY_MAX) >> 20 << 20
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_64_cores(cpus: usize, limit_mib: usize) -> Resources {
        Resources { cores: (0..64).collect(), cpus, memory_bytes: (limit_mib << 20) / 2 }
    }

    #[test]
    fn shards_fit_the_quota_and_half_of_the_memory_limit() {
        for (cpus, limit_mib, expected) in [
            (64, 1 << 20, (64, 256)),
            (2, 1 << 20, (2, 256)),
            (4, 1024, (4, 128)),
            (64, 1024, (8, 64)),
            (3, 1000, (3, 166)),
            (64, 100, (1, 50)),
            (64, 20, (1, 16)),
        ] {
            let resources = on_64_cores(cpus, limit_mib);
            let shards = resources.shard_cores(1).len();
            assert_eq!((shards, resources.shard_memory_bytes(shards) >> 20), expected);
        }
    }

    #[test]
    fn nodes_with_a_quota_on_one_host_take_different_cores() {
        let mut cores: Vec<_> =
            (1..=16).flat_map(|node| on_64_cores(4, 4096).shard_cores(node)).collect();
        cores.sort_unstable();
        assert_eq!(cores, Vec::from_iter(0..64));
    }
}

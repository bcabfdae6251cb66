//! The real shard and its logs on a simulated disk, clock and network.
//!
//! `CORELANE_SEEDS=5000` runs more seeds, and `CORELANE_SEEDS=41..42` only those.

mod allocation;
mod aside;
mod bypass;
mod cleaning;
mod compaction;
mod crashes;
mod damage;
mod erasure;
mod failing;
mod full;
mod future_copy;
mod lost_commits;
mod overlap;
mod page_cache;
mod producers;
mod replication;
mod runtimes;
mod sim;
mod simulated_runtime;
mod simulator;
mod storage;
mod transactions;
mod two_copies;

/// The broker's own, which also keeps the simulator from spending its time on page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

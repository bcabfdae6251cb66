//! A simulated disk, clock, network and runtime, in which one seed decides the order of events.

mod batches;
mod broker;
mod cleanup;
mod client;
mod clock;
mod disk;
mod executor;
mod files;
mod machine;
mod network;
mod runtime;
mod socket;
mod threads;

pub use batches::{batch, filler, keyed, pairs, values, visible_batches};
pub use broker::{ControlThread, Shard, endpoint, start_shards};
pub use cleanup::CountingHost;
pub use client::{
    CLIENTS, CONNECT_TIMEOUT, Client, Reply, fetch_request, list_offsets_request, produce_request,
};
pub use clock::{Alarm, Clock};
pub use disk::{Breakage, MemoryDisk};
pub use executor::{Executor, Task};
pub use machine::{EVERYTHING, Machine, ROOT, identity};
pub use network::{End, Network};
pub use runtime::{Hardware, PORT, Simulated};
pub use socket::{Listener, Tcp};

/// Ends the run if an invariant is broken. Unlike a panic it prints nothing, so a sweep's output
/// stays readable.
macro_rules! ensure {
    ($holds:expr, $invariant:literal, $($detail:tt)+) => {
        if !$holds {
            let message = format!("{}: {}", $invariant, format_args!($($detail)+));
            std::panic::resume_unwind(Box::new(message));
        }
    };
}
pub(crate) use ensure;

/// The seeds that `CORELANE_SEEDS` names, if it is set.
pub fn chosen_seeds() -> Option<std::ops::Range<u64>> {
    let number = |text: &str| text.parse::<u64>().expect("CORELANE_SEEDS is N or FROM..TO");
    let text = std::env::var("CORELANE_SEEDS").ok()?;
    let (from, to) = text.split_once("..").unwrap_or(("0", &text));
    Some(number(from)..number(to))
}

/// Runs `scenario` for each seed, and names the seed that fails.
pub fn for_each_seed(default_count: u64, scenario: impl Fn(u64) + std::panic::RefUnwindSafe) {
    for seed in chosen_seeds().unwrap_or(0..default_count) {
        let outcome = std::panic::catch_unwind(|| scenario(seed));
        assert!(outcome.is_ok(), "repeat with CORELANE_SEEDS={seed}..{}", seed + 1);
    }
}

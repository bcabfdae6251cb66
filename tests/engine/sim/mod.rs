//! A world in which one seed decides the order of everything.

mod batches;
mod disk;
mod executor;
mod files;
mod machine;

pub use batches::{batch, filler, keyed, pairs, values};
pub use disk::MemoryDisk;
pub use executor::{Clock, Executor, Task};
pub use machine::{EVERYTHING, Machine, ROOT, identity};

/// Runs `scenario` for each seed, and names the seed that fails.
pub fn for_each_seed(default_count: u64, scenario: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let number = |text: &str| text.parse::<u64>().expect("CORELANE_SEEDS is N or FROM..TO");
    let seeds = std::env::var("CORELANE_SEEDS").map_or(0..default_count, |text| {
        let (from, to) = text.split_once("..").unwrap_or(("0", &text));
        number(from)..number(to)
    });
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| scenario(seed));
        assert!(outcome.is_ok(), "repeat with CORELANE_SEEDS={seed}..{}", seed + 1);
    }
}

//! A whole cluster under faults, from one seed. `docs/internals/testing.md` says what is real, what is
//! modelled and what is checked.

mod admin;
mod clone;
mod consumer;
mod counts;
mod faults;
mod healing;
mod history;
mod host;
mod link;
mod process;
mod producer;
mod quorum;
mod reads;
mod restore;
mod rot;
mod simulation;
mod sweep;
mod trace;
mod world;

use std::ops::Range;

use self::simulation::simulate;
use crate::sim::chosen_seeds;

/// Enough for the rarest event, a salvaged journal, which about one seed in a hundred meets.
const QUICK_SEEDS: Range<u64> = 0..400;

/// Ends the run. Unlike a panic it prints nothing, so a sweep's output stays readable.
macro_rules! ensure {
    ($holds:expr, $invariant:literal, $($detail:tt)+) => {
        if !$holds {
            let message = format!("{}: {}", $invariant, format_args!($($detail)+));
            std::panic::resume_unwind(Box::new(message));
        }
    };
}
use ensure;

#[test]
fn sweep() {
    let seeds = chosen_seeds().unwrap_or(QUICK_SEEDS);
    let count = seeds.end.saturating_sub(seeds.start);
    if count == 1 {
        let (outcome, lines) = trace::record(|| simulate(seeds.start));
        println!("{lines}");
        return println!("{}", outcome.unwrap_or_else(|failure| panic!("{failure}")));
    }
    let (counts, failures) = sweep::run(seeds);
    println!("{counts}");
    let failed: Vec<_> = failures.keys().collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed; CORELANE_SEEDS=N..N+1 traces seed N");
    assert_eq!(counts.zeroes(count >= 1000), [""; 0], "these never happened in {count} seeds");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let run = |seed| trace::record(|| simulate(seed));
    for seed in 0..3 {
        let elsewhere = std::thread::spawn(move || run(seed)).join().unwrap();
        assert!(elsewhere.1.lines().count() > 100);
        assert_eq!(run(seed), elsewhere);
        assert_eq!(simulate(seed), elsewhere.0, "tracing changes the run");
    }
}

//! A whole cluster under faults, from one seed. `docs/internals/testing.md` says what is real,
//! what is modelled and what is checked.

mod admin;
mod balancer;
mod bit_flips;
mod clone;
mod consumer;
mod consumer_group;
mod counts;
mod failed_disks;
mod faults;
mod healing;
mod history;
mod host;
mod isolation;
mod link;
mod member;
mod multi_consumer;
mod multi_producer;
mod offsets;
mod outcomes;
mod process;
mod produced;
mod producer;
mod quorum;
mod reads;
mod restore;
mod share_group;
mod simulation;
mod stalled;
mod sweep;
mod trace;
mod transactor;
mod unreliable;
mod world;

use std::ops::Range;

use self::counts::Event;
use self::simulation::simulate;
use crate::sim::{chosen_seeds, ensure};

/// The quick set. If some kind of event has not happened by its end, more seeds are run.
const QUICK_SEEDS: Range<u64> = 0..80;
const MORE_SEEDS: u64 = 10;
const QUICK_SEEDS_MAX: u64 = 400;

#[test]
fn sweep() {
    let seeds = chosen_seeds().unwrap_or(QUICK_SEEDS);
    let count = seeds.end.saturating_sub(seeds.start);
    if count == 1 {
        let (outcome, lines) = trace::record(|| simulate(seeds.start));
        println!("{lines}");
        return println!("{}", outcome.unwrap_or_else(|failure| panic!("{failure}")));
    }
    let ((mut counts, mut failures), mut count) = (sweep::run(seeds), count);
    while chosen_seeds().is_none() && count < QUICK_SEEDS_MAX && !counts.zeroes(false).is_empty() {
        println!("not yet seen: {:?}", counts.zeroes(false));
        let (more, more_failures) = sweep::run(count..count + MORE_SEEDS);
        counts.merge(&more);
        failures.extend(more_failures);
        count += MORE_SEEDS;
    }
    println!("{counts}");
    let failed: Vec<_> = failures.keys().collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed; CORELANE_SEEDS=N..N+1 traces seed N");
    assert_eq!(counts.zeroes(count >= 1000), [""; 0], "these never happened in {count} seeds");
    let (strict, excused) = (counts.of(Event::PartitionsKept), counts.of(Event::PartitionsExcused));
    assert!(strict > excused, "most partitions end with a loss excused, so little is checked");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let run = |seed| trace::record(|| simulate(seed));
    for seed in 0..3 {
        let elsewhere = std::thread::spawn(move || run(seed)).join().unwrap();
        assert!(elsewhere.0.is_ok() && elsewhere.1.lines().count() > 100, "{:?}", elsewhere.0);
        assert_eq!(run(seed), elsewhere);
        assert_eq!(trace::watch(|| simulate(seed)), elsewhere.0, "tracing changes the run");
    }
}

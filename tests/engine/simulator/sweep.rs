//! Many seeds, on several threads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use super::counts::Counts;
use super::simulation::simulate;
use super::trace;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

fn thread_count() -> usize {
    match std::env::var("CORELANE_THREADS") {
        Ok(text) => text.parse().expect("CORELANE_THREADS is a number"),
        Err(_) => std::thread::available_parallelism().map_or(1, usize::from),
    }
}

/// The counts of the seeds that passed, and why each other one failed.
pub fn run(seeds: Range<u64>) -> (Counts, BTreeMap<u64, String>) {
    let (total, started) = (seeds.end.saturating_sub(seeds.start), Instant::now());
    let (remaining, (sender, outcomes)) = (Mutex::new(seeds), channel());
    let next_seed = || remaining.lock().unwrap().next();
    let (mut counts, mut failures) = (Counts::default(), BTreeMap::new());
    std::thread::scope(|scope| {
        for sender in vec![sender; thread_count().max(1)] {
            scope.spawn(move || {
                while let Some(seed) = next_seed() {
                    sender.send((seed, trace::watch(|| simulate(seed)))).unwrap();
                }
            });
        }
        let mut reported = started;
        for (done, (seed, outcome)) in (1..).zip(outcomes) {
            match outcome {
                Ok(more) => counts.merge(&more),
                Err(failure) => {
                    println!("seed {seed}: {failure}");
                    failures.insert(seed, failure);
                }
            }
            if done == total || reported.elapsed() >= PROGRESS_INTERVAL {
                reported = Instant::now();
                let rate = done as f64 / started.elapsed().as_secs_f64();
                println!("{done} of {total} seeds, {} failed, {rate:.1} a second", failures.len());
            }
        }
    });
    (counts, failures)
}

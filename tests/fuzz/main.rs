//! Gives every parser's check inputs drawn from fixed seeds. `target.rs` gives them libFuzzer's.
//!
//! `CORELANE_SEEDS=100000` runs more seeds, and `CORELANE_SEEDS=41..42` only those.

mod checks;

use std::sync::Mutex;

use checks::{Input, LIES, Outcome, requests};

fn holds(name: &str, seeds: u64) {
    let (check, outcomes) = (checks::named(name), Mutex::new(Vec::new()));
    checks::sim::for_each_seed(seeds, |seed| {
        let mut bytes = [0; 128];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let outcome = check(&mut Input::new(&bytes));
        outcomes.lock().unwrap().push(outcome);
    });
    let outcomes = outcomes.into_inner().unwrap();
    // Damage that is always refused, as by a checksum, would test nothing behind that.
    for wanted in [Outcome::Unharmed, Outcome::Accepted, Outcome::Refused] {
        let count = outcomes.iter().filter(|outcome| **outcome == wanted).count();
        println!("{name}: {count} {wanted:?}");
        assert!(count >= outcomes.len() / 100, "only {count} inputs were {wanted:?}");
    }
}

macro_rules! seeded {
    ($($name:ident: $seeds:expr,)*) => {$(
        #[test]
        fn $name() {
            holds(stringify!($name), $seeds);
        }
    )*};
}

seeded! {
    requests: 50_000,
    batches: 5000,
    groups: 5000,
    peers: 20_000,
    raft: 10_000,
    quorum: 1000,
    journal: 500,
    checkpoints: 500,
    segments: 500,
}

#[test]
fn no_request_is_trusted_with_a_length_at_any_position() {
    for requests::Sample { frame, .. } in &*requests::SAMPLES {
        assert!(requests::is_read(frame));
        for (at, lie) in (0..frame.len()).flat_map(|at| LIES.iter().map(move |lie| (at, lie))) {
            let rest = frame.get(at + lie.len()..).unwrap_or_default();
            requests::is_read(&[&frame[..at], lie, rest].concat());
        }
    }
}

#[test]
fn a_checkpoint_with_segments_out_of_order_is_refused() {
    let outcome = checks::named("checkpoints")(&mut Input::new(&[
        1, 47, 227, 1, 61, 203, 1, 61, 203, 203, 203, 203, 203,
    ]));
    assert_eq!(outcome, Outcome::Refused);
}

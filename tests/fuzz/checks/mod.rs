//! What must hold for each parser, whatever it is given.
//!
//! A check picks a sound sample and damages it, both as its [`Input`] says. So any bytes make a
//! useful input, and no corpus is needed.

#[allow(dead_code)]
#[path = "../../wire/allocations.rs"]
mod allocations;
mod batches;
mod directory;
mod groups;
mod input;
mod peers;
mod quorum;
mod recovery;
pub mod requests;
#[allow(dead_code, unused_imports)]
#[path = "../../engine/sim/mod.rs"]
pub mod sim;

#[allow(unused_imports)]
pub use input::{Input, LIES};

pub type Check = fn(&mut Input) -> Outcome;

const CHECKS: &[(&str, Check)] = &[
    ("requests", requests::check),
    ("batches", batches::check),
    ("groups", groups::check),
    ("peers", peers::check),
    ("raft", quorum::check_message),
    ("quorum", quorum::check_files),
    ("journal", recovery::check_journal),
    ("checkpoints", recovery::check_checkpoint),
    ("segments", recovery::check_segment),
];

pub fn named(name: &str) -> Check {
    let names: Vec<_> = CHECKS.iter().map(|(name, _)| name).collect();
    let found = CHECKS.iter().find(|(known, _)| *known == name);
    found.unwrap_or_else(|| panic!("set CORELANE_FUZZ to one of {names:?}")).1
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Unharmed,
    Accepted,
    Refused,
}

impl Outcome {
    fn of(is_unharmed: bool, is_accepted: bool) -> Self {
        match (is_unharmed, is_accepted) {
            (true, true) => Self::Unharmed,
            (true, false) => panic!("a sound sample was refused"),
            (false, true) => Self::Accepted,
            (false, false) => Self::Refused,
        }
    }
}

/// Fails if `work` asks for more than `bytes_max` in one piece.
fn within<T>(bytes_max: usize, work: impl FnOnce() -> T) -> T {
    let (result, usage) = allocations::measure(work);
    assert!(usage.largest_bytes <= bytes_max, "{usage:?} is over {bytes_max} bytes");
    result
}

/// One byte may stand for a structure in memory, but not for an array of them.
fn in_proportion<T>(bytes: &[u8], work: impl FnOnce() -> T) -> T {
    within(200 * (bytes.len() + 128), work)
}

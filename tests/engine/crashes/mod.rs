//! Random work on the real storage, cut short at any point, and checked against a model.

mod model;
mod restart;
mod work;

use std::cell::RefCell;
use std::rc::Rc;

use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{Identity, LogSettings};

use self::model::History;
use crate::sim::{Machine, Task, for_each_seed};

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Live,
    /// A newer topic has its name, and its shard has yet to hear of it.
    Replaced,
    /// The deletion may not be synced yet.
    Deleted,
}

/// A log, and what has been promised about it.
struct Subject {
    identity: Identity,
    settings: LogSettings,
    life: Life,
    epoch: LeaderEpoch,
    history: History,
    /// The histories before cuts that may not be synced yet.
    before_cuts: Vec<History>,
    stored_start: Offset,
    /// Records below this have counted as stored.
    stored: Offset,
    /// Records below this survive a power cut even if the log is relaxed.
    synced: Offset,
    /// Its creation is synced.
    is_known: bool,
    is_truncating: bool,
}

struct World {
    machine: Machine,
    random: fastrand::Rng,
    subjects: Vec<Rc<RefCell<Subject>>>,
    version: u64,
    /// Reads and truncations that are under way.
    tasks: Vec<Task<()>>,
}

#[test]
fn whatever_counted_as_stored_survives_any_crash() {
    for_each_seed(100, |seed| {
        let random = fastrand::Rng::with_seed(seed);
        let mut world = World {
            machine: Machine::new(seed),
            random,
            subjects: vec![],
            version: 0,
            tasks: vec![],
        };
        world.machine.start(2).unwrap();
        for _ in 0..6 {
            for _ in 0..world.random.usize(..250) {
                world.act();
            }
            world.restart();
        }
    });
}

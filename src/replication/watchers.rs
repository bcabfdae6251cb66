//! The consumers that wait on one replica.

use std::time::Instant;

use super::effects::{Effects, Watcher};

/// Consumers that wait for the partition to change, each with the time at which its fetch ends.
#[derive(Default)]
pub(super) struct Watchers(Vec<(Watcher, Instant)>);

impl Watchers {
    pub fn add(&mut self, watcher: Watcher, until: Instant, now: Instant) {
        self.0.retain(|&(known, until)| known != watcher && until > now);
        self.0.push((watcher, until));
    }

    pub fn remove(&mut self, watcher: Watcher) {
        self.0.retain(|&(known, _)| known != watcher);
    }

    pub fn has_any(&self, now: Instant) -> bool {
        self.0.iter().any(|&(_, until)| until > now)
    }

    pub fn wake(&mut self, effects: &mut Effects) {
        if !self.0.is_empty() {
            effects.woken.extend(self.0.drain(..).map(|(watcher, _)| watcher));
            effects.work.raise();
        }
    }
}

//! Where a classic group is in the rebalance cycle, and until when.
//!
//! ```text
//! Empty ---------------> PreparingRebalance     a first member joins
//! PreparingRebalance --> CompletingRebalance    all have joined, or time is up
//! PreparingRebalance --> Empty                  nobody is left
//! CompletingRebalance -> Stable                 the leader's assignment is replicated
//! CompletingRebalance,
//! Stable --------------> PreparingRebalance     a member comes, goes or changes
//! ```

use std::time::{Duration, Instant};

use crate::ids::Offset;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Stable,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::PreparingRebalance => "PreparingRebalance",
            Self::CompletingRebalance => "CompletingRebalance",
            Self::Stable => "Stable",
        }
    }
}

/// An empty group's first rebalance waits `group.initial.rebalance.delay.ms` for more members, and
/// does so again as long as some keep coming.
#[derive(Clone, Copy, Debug)]
struct InitialDelay {
    /// How much longer than the present wait it may last.
    extension_left: Duration,
    has_new_member: bool,
}

#[derive(Debug, Default)]
pub struct Phase {
    state: State,
    since_ms: Option<i64>,
    /// When joining ends, or after that, when members must have asked for their assignments.
    deadline: Option<Instant>,
    initial_delay: Option<InitialDelay>,
    /// The end of the assignment's record, while it is being replicated.
    saving: Option<Offset>,
}

impl Phase {
    pub fn new(state: State, since_ms: Option<i64>) -> Self {
        Self { state, since_ms, ..Self::default() }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn since_ms(&self) -> Option<i64> {
        self.since_ms
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn enter(&mut self, state: State, now_ms: i64, deadline: Option<Instant>) {
        *self = Self { deadline, ..Self::new(state, Some(now_ms)) };
    }

    pub fn extend_until(&mut self, deadline: Instant) {
        self.deadline = Some(deadline);
    }

    /// Whether the deadline has passed. It is reported only once.
    pub fn take_timeout(&mut self, now: Instant) -> bool {
        self.deadline.take_if(|deadline| *deadline <= now).is_some()
    }

    /// Waits for `delay`, which may be extended up to `total`.
    pub fn start_initial_delay(&mut self, now: Instant, delay: Duration, total: Duration) {
        let extension_left = total.saturating_sub(delay);
        self.initial_delay = Some(InitialDelay { extension_left, has_new_member: false });
        self.deadline = Some(now + delay);
    }

    pub fn is_in_initial_delay(&self) -> bool {
        self.initial_delay.is_some()
    }

    pub fn note_new_member(&mut self) {
        if let Some(delay) = &mut self.initial_delay {
            delay.has_new_member = true;
        }
    }

    /// Ends the initial delay, unless a member came during it. Returns whether it goes on.
    pub fn extend_initial_delay(&mut self, now: Instant, delay: Duration) -> bool {
        if let Some(InitialDelay { extension_left, has_new_member: true }) =
            self.initial_delay.take()
            && !extension_left.is_zero()
        {
            self.start_initial_delay(now, delay.min(extension_left), extension_left);
        }
        self.is_in_initial_delay()
    }

    pub fn saving(&self) -> Option<Offset> {
        self.saving
    }

    pub fn note_saving(&mut self, end: Offset) {
        self.saving = Some(end);
    }
}

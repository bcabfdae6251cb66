//! Whether a leader's log is fit to lead, as far as its followers can tell.
//!
//! The controller elects a replica that has reported every committed record as stored. But a disk
//! can lose records unnoticed, and then only a follower's log shows it.
//!
//! ```text
//! Comparing -> Serving     its followers agree with its log, or are not heard from in time
//! any -> Yielding          a follower objects to a cut, and the leader has committed nothing there
//! Yielding -> Serving      the follower with the longer log has gone before it could be elected
//! ```
//!
//! Only a leader that comes from outside the ISR, as after a restart of all replicas, compares.

use std::time::{Duration, Instant};

use crate::ids::PartitionEpoch;
use crate::metadata::WithdrawalCause;

/// Replicas that start together subscribe within this time of each other.
const COMPARING_TIME_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Serving,
    Comparing {
        until: Instant,
    },
    /// A request to step down may be applied until the partition epoch rises.
    Yielding {
        cause: WithdrawalCause,
        since: PartitionEpoch,
    },
}

pub(super) struct Leadership {
    state: State,
    /// Its log may have lost its end while it was outside the ISR.
    is_unproven: bool,
}

impl Leadership {
    pub fn new(is_unproven: bool, now: Instant) -> Self {
        let until = now + COMPARING_TIME_MAX;
        Self {
            state: if is_unproven { State::Comparing { until } } else { State::Serving },
            is_unproven,
        }
    }

    pub fn serves_clients(&self) -> bool {
        matches!(self.state, State::Serving)
    }

    /// Why the leader wants to step down, if it does.
    pub fn cause(&self) -> Option<WithdrawalCause> {
        if let State::Yielding { cause, .. } = self.state { Some(cause) } else { None }
    }

    pub fn on_partition_epoch(&mut self, epoch: PartitionEpoch) {
        if matches!(self.state, State::Yielding { cause: WithdrawalCause::Shorter { .. }, since } if since < epoch)
        {
            self.state = State::Serving;
        }
    }

    pub fn is_unproven(&self) -> bool {
        self.is_unproven
    }

    /// Starts to serve, if the leader was comparing and has waited for long enough or `all_agree`.
    pub fn finish_comparing(&mut self, all_agree: impl FnOnce() -> bool, now: Instant) -> bool {
        let is_over =
            matches!(self.state, State::Comparing { until } if until <= now || all_agree());
        if is_over {
            self.state = State::Serving;
        }
        is_over
    }

    /// False if the leader is already yielding. Only the loss of committed records overrides an
    /// earlier cause.
    pub fn begin_yielding(&mut self, cause: WithdrawalCause, since: PartitionEpoch) -> bool {
        let is_loss = |cause| cause == WithdrawalCause::LacksCommitted;
        let is_new = self.cause().is_none_or(|known| !is_loss(known) && is_loss(cause));
        if is_new {
            self.state = State::Yielding { cause, since };
        }
        is_new
    }
}

//! Keeps a connection whose socket is never empty from having its shard to itself.

use std::task::Context;
use std::time::{Duration, Instant};

use crate::runtime::Runtime;

/// After this much at a stretch, a connection lets the others and the disk have a turn.
const TURN_BYTES: usize = 1 << 20;
/// It also does after this time, which includes the storage's work between its messages.
const TURN_TIME: Duration = Duration::from_micros(500);
/// The clock is read once for this much, so that small requests do not pay for it.
const TIMED_BYTES: usize = 16 << 10;
/// What a message costs beyond its own bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 512;

pub fn cost_of(message: &[u8]) -> usize {
    message.len() + MESSAGE_OVERHEAD_BYTES
}

/// What a task has read since it was last woken.
#[derive(Default)]
pub struct Turn {
    spent: usize,
    /// When it first read the clock.
    timed_from: Option<Instant>,
    is_over: bool,
}

impl Turn {
    pub fn begin(&mut self) {
        *self = Self::default();
    }

    /// If so, the task must stop reading. It will be woken in the next turn.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn spend(&mut self, runtime: &impl Runtime, cx: &Context<'_>, cost: usize) {
        let before = self.spent;
        self.spent += cost;
        if self.spent / TIMED_BYTES == before / TIMED_BYTES {
            return;
        }
        let now = runtime.now();
        if self.spent >= TURN_BYTES || now >= *self.timed_from.get_or_insert(now) + TURN_TIME {
            self.is_over = true;
            runtime.wake_next_turn(cx);
        }
    }
}

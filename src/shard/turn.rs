//! Keeps a connection that never runs dry from having its shard to itself.

use std::task::Context;

use crate::runtime::Runtime;

/// After this much at a stretch, a connection lets the others and the disk have a turn.
const TURN_BYTES: usize = 1 << 20;
/// What a message costs beyond its own bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 512;

pub(super) fn cost_of(message: &[u8]) -> usize {
    message.len() + MESSAGE_OVERHEAD_BYTES
}

/// What a task has read since it was last woken.
#[derive(Default)]
pub(super) struct Turn {
    spent: usize,
}

impl Turn {
    pub fn begin(&mut self) {
        self.spent = 0;
    }

    /// Once it is, the task must read no more until it is woken, which has been arranged.
    pub fn is_over(&self) -> bool {
        self.spent >= TURN_BYTES
    }

    pub fn spend(&mut self, runtime: &impl Runtime, cx: &Context<'_>, cost: usize) {
        self.spent += cost;
        if self.is_over() {
            runtime.wake_next_turn(cx);
        }
    }
}

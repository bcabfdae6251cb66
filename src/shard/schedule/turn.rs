//! Keeps a connection whose socket is never empty from having its shard to itself.

use std::task::Context;

use crate::runtime::Runtime;

/// After this much at a stretch, a connection lets the others and the disk have a turn.
const TURN_BYTES: usize = 1 << 20;
/// What a message costs beyond its own bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 512;

pub fn cost_of(message: &[u8]) -> usize {
    message.len() + MESSAGE_OVERHEAD_BYTES
}

/// What a task has read since it was last woken.
#[derive(Default)]
pub struct Turn {
    spent: usize,
}

impl Turn {
    pub fn begin(&mut self) {
        self.spent = 0;
    }

    /// If so, the task must stop reading. It will be woken in the next turn.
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

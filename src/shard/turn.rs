//! Keeps a connection that never runs dry from having its shard to itself.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use glommio::timer::Timer;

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
    next: Option<Timer>,
}

impl Turn {
    /// Completes once the sockets and the disk have had a turn.
    pub async fn pass() {
        let mut timer: Option<Timer> = None;
        std::future::poll_fn(|cx| match &mut timer {
            Some(timer) => Pin::new(timer).poll(cx).map(drop),
            None => {
                timer = Some(wake_after_next_poll(cx));
                Poll::Pending
            }
        })
        .await;
    }

    pub fn begin(&mut self) {
        self.spent = 0;
    }

    /// Once it is, the task must read no more until it is woken, which has been arranged.
    pub fn is_over(&self) -> bool {
        self.spent >= TURN_BYTES
    }

    pub fn spend(&mut self, cx: &mut Context<'_>, cost: usize) {
        self.spent += cost;
        if self.is_over() {
            self.next = Some(wake_after_next_poll(cx));
        }
    }
}

/// Timers ring when the executor looks at its sockets and disk again, whereas a plain yield only
/// lets the tasks run that are awake already. One that is due when first polled never rings.
fn wake_after_next_poll(cx: &mut Context<'_>) -> Timer {
    let mut delay = Duration::from_micros(1);
    loop {
        let mut timer = Timer::new(delay);
        if Pin::new(&mut timer).poll(cx).is_pending() {
            return timer;
        }
        delay *= 2;
    }
}

//! Wakes the tasks of one thread that wait for some state to change.

use std::task::Waker;

use smallvec::SmallVec;

#[derive(Debug, Default)]
pub struct Signal {
    waiting: SmallVec<[Waker; 1]>,
}

impl Signal {
    pub fn register(&mut self, waker: &Waker) {
        if !self.waiting.iter().any(|known| known.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
    }

    pub fn raise(&mut self) {
        while let Some(waker) = self.waiting.pop() {
            waker.wake();
        }
    }
}

//! Counts that can tell their recent rate, though nothing visits them while they are idle.

use std::time::{Duration, Instant};

use crate::wire::traffic::{Counts, Usage};

/// A rate covers the present window and the one before it.
pub const WINDOW: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy)]
pub struct Window {
    pub number: u64,
    /// Of the window before, and of this one.
    starts: [Instant; 2],
}

impl Window {
    pub fn first(now: Instant) -> Self {
        Self { number: 0, starts: [now; 2] }
    }

    pub fn next(self, now: Instant) -> Self {
        Self { number: self.number + 1, starts: [self.starts[1], now] }
    }
}

#[derive(Clone, Default)]
pub struct Tally {
    total: Counts,
    /// The last window in which it has counted.
    window: u64,
    /// The total at the start of the window before that one, and of that one.
    marks: [Counts; 2],
}

impl Tally {
    /// The total, to add to.
    #[inline]
    pub fn at(&mut self, window: u64) -> &mut Counts {
        if self.window != window {
            self.marks = [self.mark(window), self.total];
            self.window = window;
        }
        &mut self.total
    }

    /// The total at the start of the window before `window`.
    fn mark(&self, window: u64) -> Counts {
        *self.marks.get((window - self.window) as usize).unwrap_or(&self.total)
    }

    pub fn total(&self) -> &Counts {
        &self.total
    }

    pub fn recent(&self, window: u64) -> Counts {
        self.total.since(&self.mark(window))
    }

    /// Takes over what `other` has counted, each part in its own window.
    pub fn absorb(&mut self, mut other: Self, window: u64) {
        *self.at(window) += *other.at(window);
        self.marks.iter_mut().zip(other.marks).for_each(|(mark, more)| *mark += more);
    }

    /// For a move to another shard, which numbers its windows differently.
    pub fn renumber(&mut self, window: u64) {
        self.window = window;
    }

    pub fn usage(&self, window: Window, now: Instant) -> Usage {
        let (recent, time) = (self.recent(window.number), (now - window.starts[0]).max(WINDOW));
        let per_second = recent.combine(&recent, |count, _| count as f64 / time.as_secs_f64());
        Usage { per_second, total: self.total }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_covers_two_windows_and_then_falls_to_zero() {
        let (start, mut tally) = (Instant::now(), Tally::default());
        let (mut window, mut rates) = (Window::first(start), Vec::new());
        for (number, requests) in (1..).zip([250, 250, 750, 0, 0, 0, 500]) {
            if requests > 0 {
                tally.at(window.number).requests += requests;
            }
            let now = start + number * WINDOW;
            rates.push(tally.usage(window, now).per_second.requests);
            window = window.next(now);
        }
        assert_eq!(rates, [100.0, 100.0, 200.0, 150.0, 0.0, 0.0, 100.0]);
        assert_eq!(tally.total().requests, 1750);
    }
}

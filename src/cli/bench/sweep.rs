//! The search for the highest rate that stays under a bound on the 99th percentile.

use serde::{Deserialize, Serialize};

use super::report::Report;
use super::workload::RATE_MAX;

/// Where the search starts for a workload that has no rate of its own.
pub const FIRST_RATE: u32 = 1000;
/// The search ends when the highest rate held is this close to the lowest missed.
const PRECISION: f64 = 1.05;
/// Fewer requests than this have no 99th percentile.
const REQUESTS_MIN: u64 = 100;

/// What one run of a sweep showed.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Step {
    pub p99_ms_max: f64,
    pub held: bool,
}

impl Step {
    pub fn judge(report: &Report, p99_ms_max: f64) -> Self {
        let is_quick = report.latency().is_some_and(|latency| latency.ms.p99 <= p99_ms_max);
        Self { p99_ms_max, held: is_quick && report.void.is_empty() }
    }
}

/// Doubles or halves the rate until the bound lies between two, and then bisects.
pub struct Search {
    first: u32,
    lowest: u32,
    highest_held: Option<u32>,
    lowest_missed: Option<u32>,
}

impl Search {
    pub fn new(first: u32, measured_seconds: u64) -> Self {
        let lowest = REQUESTS_MIN.div_ceil(measured_seconds) as u32;
        Self { first: first.max(lowest), lowest, highest_held: None, lowest_missed: None }
    }

    pub fn next_rate(&self) -> Option<u32> {
        match (self.highest_held, self.lowest_missed) {
            (None, None) => Some(self.first),
            (Some(held), None) => (held < RATE_MAX).then(|| (held * 2).min(RATE_MAX)),
            (None, Some(missed)) => (missed > self.lowest).then(|| (missed / 2).max(self.lowest)),
            (Some(held), Some(missed)) => {
                let is_open = missed > held + 1 && f64::from(missed) > f64::from(held) * PRECISION;
                let middle = (f64::from(held) * f64::from(missed)).sqrt() as u32;
                is_open.then(|| middle.max(held + 1))
            }
        }
    }

    pub fn record(&mut self, rate: u32, held: bool) {
        *(if held { &mut self.highest_held } else { &mut self.lowest_missed }) = Some(rate);
    }
}

/// The step with the highest rate that was held.
pub fn best<'a>(steps: &[&'a Report]) -> Option<&'a Report> {
    let held = steps.iter().filter(|report| report.sweep.is_some_and(|step| step.held));
    held.max_by_key(|report| report.workload.rate).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rates tried against brokers that hold up to `capacity`.
    fn tried(first: u32, capacity: u32) -> Vec<u32> {
        let mut search = Search::new(first, 10);
        let step = || search.next_rate().inspect(|&rate| search.record(rate, rate <= capacity));
        std::iter::from_fn(step).collect()
    }

    #[test]
    fn the_highest_rate_is_found_to_five_percent_from_either_side() {
        assert_eq!(tried(1000, 5000), [1000, 2000, 4000, 8000, 5656, 4756, 5186, 4966]);
        for capacity in [10, 11, 19, 999, 1000, 1001, 123_456, RATE_MAX - 1] {
            for first in [1, 1000, RATE_MAX] {
                let held = tried(first, capacity).into_iter().filter(|&rate| rate <= capacity);
                let found = f64::from(held.max().unwrap());
                assert!(found * PRECISION >= f64::from(capacity), "{found} of {capacity}");
            }
        }
    }

    #[test]
    fn the_search_ends_at_both_ends_of_the_scale() {
        assert_eq!(tried(100, 0), [100, 50, 25, 12, 10]);
        assert_eq!(tried(RATE_MAX - 1, u32::MAX), [RATE_MAX - 1, RATE_MAX]);
    }
}

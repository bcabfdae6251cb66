//! A histogram of durations that costs the hot path a search and two additions.

use std::time::Duration;

#[rustfmt::skip]
const BOUNDS_US: [u64; 18] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000,
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    /// The last is for what exceeds every bound.
    counts: [u64; BOUNDS_US.len() + 1],
    sum_us: u64,
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.counts[BOUNDS_US.partition_point(|&bound| bound < micros)] += 1;
        self.sum_us += micros;
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum_us += other.sum_us;
    }

    /// What was recorded after the copy `earlier` was taken.
    pub fn since(&self, earlier: &Self) -> Self {
        let counts = std::array::from_fn(|at| self.counts[at] - earlier.counts[at]);
        Self { counts, sum_us: self.sum_us - earlier.sum_us }
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_us as f64 / 1e6
    }

    /// Each bound in seconds, with how many took no longer.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        BOUNDS_US.iter().zip(self.counts).scan(0, |within, (&bound, count)| {
            *within += count;
            Some((bound as f64 / 1e6, *within))
        })
    }

    /// In seconds, interpolated within its bucket as Prometheus does.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let rank = share * Some(self.count()).filter(|&count| count > 0)? as f64;
        let (mut lower, mut below) = (0.0, 0);
        for (bound, within) in self.buckets() {
            if within as f64 >= rank && within > below {
                let part = (rank - below as f64) / (within - below) as f64;
                return Some(lower + (bound - lower) * part);
            }
            (lower, below) = (bound, within);
        }
        Some(lower)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(micros: &[u64]) -> Latencies {
        let mut latencies = Latencies::default();
        micros.iter().for_each(|&micros| latencies.record(Duration::from_micros(micros)));
        latencies
    }

    #[test]
    fn a_bucket_includes_its_bound() {
        let latencies = of(&[50, 51, 100, 31_000_000]);
        assert_eq!(latencies.buckets().take(2).collect::<Vec<_>>(), [(0.00005, 1), (0.0001, 3)]);
        assert_eq!((latencies.buckets().last(), latencies.count()), (Some((30.0, 3)), 4));
    }

    #[test]
    fn quantiles_cover_only_what_came_since() {
        let mut later = of(&[1]);
        later.add(&of(&[600, 900]));
        assert_eq!(later.since(&of(&[1])).quantile(0.5), Some(0.00075));
        assert_eq!(later.since(&later).quantile(0.5), None);
        assert_eq!(of(&[u32::MAX.into()]).quantile(0.99), Some(30.0));
    }
}

//! Counts and latencies, by the second and over the measured window.

use std::ops::Range;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::clock::SECOND_NS;

const LATENCY_US_MAX: u64 = 600_000_000;

/// One second of the run, the warm-up included.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Second {
    pub measured: bool,
    pub requests: u64,
    pub acknowledged_bytes: u64,
    pub consumed_bytes: u64,
    pub ack_ms: Option<Percentiles>,
    pub end_to_end_ms: Option<Percentiles>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Percentiles {
    pub fn of(histogram: &Histogram<u64>) -> Option<Self> {
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1000.0;
        let all =
            || Self { p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) };
        (!histogram.is_empty()).then(all)
    }
}

/// Latencies in microseconds.
pub struct Latencies {
    this_second: Histogram<u64>,
    pub window: Histogram<u64>,
}

impl Latencies {
    fn new() -> Self {
        let empty = Histogram::new_with_max(LATENCY_US_MAX, 3).expect("the bounds are valid");
        Self { this_second: empty.clone(), window: empty }
    }

    /// A request counts for the window if it was sent in it, however late it ends, so that a final
    /// stall is not missed.
    fn record(&mut self, sent_ns: u64, now_ns: u64, window_ns: &Range<u64>) {
        let micros = now_ns.saturating_sub(sent_ns) / 1000;
        self.this_second.saturating_record(micros);
        if window_ns.contains(&sent_ns) {
            self.window.saturating_record(micros);
        }
    }

    fn end_second(&mut self) -> Option<Percentiles> {
        let percentiles = Percentiles::of(&self.this_second);
        self.this_second.reset();
        percentiles
    }
}

pub struct Recorder {
    pub window_ns: Range<u64>,
    pub timeline: Vec<Second>,
    pub ack: Latencies,
    pub end_to_end: Latencies,
    /// When a batch was last acknowledged or read.
    pub progress_ns: u64,
    current: Second,
    batch_payload_bytes: u64,
}

impl Recorder {
    pub fn new(window_ns: Range<u64>, batch_payload_bytes: u64) -> Self {
        Self {
            window_ns,
            timeline: Vec::new(),
            ack: Latencies::new(),
            end_to_end: Latencies::new(),
            progress_ns: 0,
            current: Second::default(),
            batch_payload_bytes,
        }
    }

    /// Closes the seconds that have ended, up to the end of the window.
    pub fn advance(&mut self, now_ns: u64) {
        while (self.timeline.len() as u64 + 1) * SECOND_NS <= now_ns.min(self.window_ns.end) {
            let second = Second {
                measured: self.timeline.len() as u64 * SECOND_NS >= self.window_ns.start,
                ack_ms: self.ack.end_second(),
                end_to_end_ms: self.end_to_end.end_second(),
                ..std::mem::take(&mut self.current)
            };
            self.timeline.push(second);
        }
    }

    pub fn acknowledged(&mut self, sent_ns: u64, now_ns: u64, batches: u64) {
        self.current.requests += 1;
        self.current.acknowledged_bytes += batches * self.batch_payload_bytes;
        self.ack.record(sent_ns, now_ns, &self.window_ns);
        self.progress_ns = now_ns;
    }

    pub fn consumed(&mut self, sent_ns: u64, now_ns: u64) {
        self.current.consumed_bytes += self.batch_payload_bytes;
        self.end_to_end.record(sent_ns, now_ns, &self.window_ns);
        self.progress_ns = now_ns;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_count_when_acknowledged_and_latency_when_sent() {
        let mut recorder = Recorder::new(SECOND_NS..2 * SECOND_NS, 100);
        for (sent_ms, acknowledged_ms) in [(900, 1100), (1200, 1201), (1999, 5999)] {
            recorder.advance(acknowledged_ms * 1_000_000);
            recorder.acknowledged(sent_ms * 1_000_000, acknowledged_ms * 1_000_000, 1);
        }
        let seconds = recorder.timeline.iter().map(|s| (s.measured, s.acknowledged_bytes));
        assert_eq!(seconds.collect::<Vec<_>>(), [(false, 0), (true, 200)]);
        let latency = Percentiles::of(&recorder.ack.window).unwrap();
        assert_eq!((latency.p50, (latency.max / 100.0).round()), (1.0, 40.0));
    }
}

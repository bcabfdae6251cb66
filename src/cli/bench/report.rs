//! A run's result, and whether it counts.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::clock::SECOND_NS;
use super::cluster::Cluster;
use super::recorder::{Percentiles, Recorder, Second};
use super::replay::Totals;
use super::sweep::Step;
use super::usage::{Sample, Usage};
use super::workload::{Workload, count};
use crate::cli::tool::Pair;
use crate::client::Topic;

/// A consumer that ends the window further behind than this has not kept up.
const LAG_SECONDS_MAX: f64 = 0.5;
/// A paced run must have this share of its rate acknowledged within the window.
const PACE_SHARE_MIN: f64 = 0.95;

#[derive(Default)]
pub struct Observations {
    pub samples: Vec<Sample>,
    pub verified_records: Option<u64>,
    pub faults: Vec<String>,
    pub is_overloaded: bool,
}

impl Observations {
    /// Takes an error as a fault of the run.
    pub fn note<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.faults.push(format!("{error:#}"))).ok()
    }
}

/// Rates count acknowledged payload only, or a replay's batches. MB and GB are powers of ten.
#[derive(Debug, Deserialize, Serialize)]
pub struct Report {
    pub label: Option<String>,
    /// When the run began, in RFC 3339's form. Older saved runs have neither this nor the cluster.
    pub date: Option<String>,
    pub cluster: Option<Cluster>,
    pub workload: Workload,
    pub topic: String,
    /// As given with `--topic-config`.
    #[serde(default)]
    pub topic_config: Vec<Pair>,
    pub brokers: usize,
    pub replication_factor: usize,
    pub warmup_seconds: u64,
    pub measured_seconds: u64,
    /// How long a replay took.
    pub elapsed_seconds: Option<f64>,
    /// Why the figures must not be used. Empty for a sound run.
    pub void: Vec<String>,
    /// It is void because the brokers or the consumer could not keep up.
    #[serde(default)]
    pub overloaded: bool,
    pub sweep: Option<Step>,
    pub requests_per_second: f64,
    pub records_per_second: f64,
    pub mb_per_second: f64,
    pub ack_latency: Option<Latency>,
    pub end_to_end_latency: Option<Latency>,
    /// Those read back and found right, the warm-up's included.
    pub verified_records: Option<u64>,
    pub usage: Option<Usage>,
    pub timeline: Vec<Second>,
    /// Taken at the start of the run and at the end of each second of the timeline.
    pub usage_timeline: Vec<Sample>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Latency {
    pub ms: Percentiles,
    /// Each occupied bucket's highest value in microseconds, and its count.
    pub histogram: Vec<(u64, u64)>,
}

impl Latency {
    fn of(histogram: &Histogram<u64>) -> Option<Self> {
        let buckets = histogram.iter_recorded();
        Some(Self {
            ms: Percentiles::of(histogram)?,
            histogram: buckets.map(|at| (at.value_iterated_to(), at.count_at_value())).collect(),
        })
    }
}

impl Report {
    /// A report without figures.
    fn blank(workload: &Workload, topic: &Topic, brokers: usize, seen: Observations) -> Self {
        Self {
            label: None,
            date: None,
            cluster: None,
            workload: workload.clone(),
            topic: topic.name.clone(),
            topic_config: Vec::new(),
            brokers,
            replication_factor: topic.partitions[0].replicas.len(),
            warmup_seconds: 0,
            measured_seconds: 0,
            elapsed_seconds: None,
            void: seen.faults,
            overloaded: seen.is_overloaded,
            sweep: None,
            requests_per_second: 0.0,
            records_per_second: 0.0,
            mb_per_second: 0.0,
            ack_latency: None,
            end_to_end_latency: None,
            verified_records: seen.verified_records,
            usage: None,
            timeline: Vec::new(),
            usage_timeline: seen.samples,
        }
    }

    pub fn of_replay(
        workload: &Workload,
        topic: &Topic,
        brokers: usize,
        (totals, seconds): (Totals, f64),
        observations: Observations,
    ) -> Self {
        let bytes_per_second = totals.bytes as f64 / seconds;
        let mut report = Self {
            measured_seconds: seconds as u64,
            elapsed_seconds: Some(seconds),
            requests_per_second: totals.fetches as f64 / seconds,
            records_per_second: totals.records as f64 / seconds,
            mb_per_second: bytes_per_second / 1e6,
            usage: Usage::over(&observations.samples, bytes_per_second),
            ..Self::blank(workload, topic, brokers, observations)
        };
        if !workload.writes_backlog {
            let bytes = totals.bytes / u64::from(workload.consumers);
            report.workload.backlog_mb = Some((bytes as f64 / 1e6).round() as u32);
        }
        report
    }

    pub fn new(
        workload: &Workload,
        topic: &Topic,
        brokers: usize,
        recorder: Recorder,
        observations: Observations,
    ) -> Self {
        let warmup_seconds = recorder.window_ns.start / SECOND_NS;
        let measured = recorder.timeline.get(warmup_seconds as usize..).unwrap_or_default();
        let rate = |count: fn(&Second) -> u64| {
            measured.iter().map(count).sum::<u64>() as f64 / measured.len().max(1) as f64
        };
        let bytes_per_second = rate(|second| second.acknowledged_bytes);
        let window_samples =
            observations.samples.get(warmup_seconds as usize..).unwrap_or_default();
        let mut report = Self {
            warmup_seconds,
            measured_seconds: measured.len() as u64,
            requests_per_second: rate(|second| second.requests),
            records_per_second: bytes_per_second / f64::from(workload.record_bytes),
            mb_per_second: bytes_per_second / 1e6,
            ack_latency: Latency::of(&recorder.ack.window),
            end_to_end_latency: Latency::of(&recorder.end_to_end.window)
                .filter(|_| workload.has_consumer),
            usage: Usage::over(window_samples, bytes_per_second),
            timeline: recorder.timeline,
            ..Self::blank(workload, topic, brokers, observations)
        };
        if report.void.is_empty() {
            report.void.extend(report.shortfall());
            report.overloaded = !report.void.is_empty();
        }
        report
    }

    /// When it ran, and on what.
    pub fn origin(&self) -> Option<String> {
        Some(format!("{}, {}", self.date.as_ref()?, self.cluster.as_ref()?))
    }

    /// All that was asked of the brokers. Runs that differ in this cannot be compared fairly.
    pub fn load(&self) -> Vec<String> {
        let mut parts = self.workload.parts();
        // Each sweep ends at a rate of its own.
        let sweep = self.sweep.map(|step| format!("any rate with a p99 of {} ms", step.p99_ms_max));
        parts.extend(sweep.or(self.workload.pace()));
        parts.push(count(self.brokers as u32, "broker"));
        parts.push(count(self.replication_factor as u32, "replica"));
        parts.extend(self.topic_config.iter().map(|(key, value)| format!("{key}={value}")));
        parts
    }

    /// End to end, or to the acknowledgement if nothing consumes.
    pub fn latency(&self) -> Option<&Latency> {
        if self.workload.has_consumer { &self.end_to_end_latency } else { &self.ack_latency }
            .as_ref()
    }

    /// Voids a run that had no error but did not do the work that its workload asks for.
    fn shortfall(&self) -> Option<String> {
        if self.requests_per_second == 0.0 {
            return Some("nothing was acknowledged in the measured window".to_owned());
        }
        if let Some(rate) = self.workload.rate
            && self.requests_per_second < f64::from(rate) * PACE_SHARE_MIN
        {
            let held = self.requests_per_second;
            return Some(format!("the brokers held {held:.0} of {rate} requests a second"));
        }
        let lag = |second: &Second| second.acknowledged_bytes as f64 - second.consumed_bytes as f64;
        let lag_seconds = self.timeline.iter().map(lag).sum::<f64>() / (self.mb_per_second * 1e6);
        (self.workload.has_consumer && lag_seconds > LAG_SECONDS_MAX)
            .then(|| format!("the consumer fell {lag_seconds:.1} s behind"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::bench::workload::{Name, Overrides};
    use crate::client::Partition;

    /// A one-second paced run on one broker, which asks for 2,000 requests.
    fn paced(acknowledged: u64, consumed: u64) -> Report {
        let workload = Workload::new(Name::Paced, 1, &Overrides::default()).unwrap();
        let mut recorder = Recorder::new(0..SECOND_NS, workload.batch_payload_bytes());
        (0..acknowledged).for_each(|_| recorder.acknowledged(0, 1000, 1));
        (0..consumed).for_each(|_| recorder.consumed(0, 2000));
        recorder.advance(SECOND_NS);
        let partition = Partition { index: 0, leader: Some(1), replicas: vec![1], isr: vec![1] };
        let (name, id) = Default::default();
        let topic = Topic { name, id, is_internal: false, partitions: vec![partition] };
        Report::new(&workload, &topic, 1, recorder, Observations::default())
    }

    #[test]
    fn a_run_is_void_if_the_brokers_or_the_consumer_fall_behind() {
        let sound = paced(2000, 1990);
        assert_eq!((sound.void.len(), sound.mb_per_second), (0, 2.048));
        assert_eq!(paced(1500, 1500).void, ["the brokers held 1500 of 2000 requests a second"]);
        assert_eq!(paced(2000, 400).void, ["the consumer fell 0.8 s behind"]);
    }

    #[test]
    fn a_step_of_a_sweep_holds_only_if_it_is_sound_and_quick_end_to_end() {
        let holds = |report, p99_ms_max| Step::judge(&report, p99_ms_max).held;
        assert!(holds(paced(2000, 2000), 0.002));
        assert!(!holds(paced(2000, 2000), 0.001), "only the acknowledgement is that quick");
        assert!(paced(1500, 1500).overloaded && !holds(paced(1500, 1500), 1000.0));
    }
}

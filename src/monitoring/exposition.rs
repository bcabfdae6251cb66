//! Gathers one scrape's samples in a recorder of its own, and renders Prometheus's text format.

use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::formatting::{
    write_help_line, write_metric_line, write_type_line,
};
use metrics_exporter_prometheus::{LabelSet, PrometheusBuilder, PrometheusRecorder};

use crate::shard::Latencies;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4";
const METADATA: Metadata<'static> = Metadata::new(module_path!(), Level::INFO, None);
const NO_BOUND: Option<(&str, &str)> = None;

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) struct Exposition {
    recorder: PrometheusRecorder,
    /// Text for fractional counters and for histograms. The recorder's counters are whole numbers,
    /// and its histograms would need every sample since the start.
    unrecorded: String,
}

impl Exposition {
    pub fn new() -> Self {
        Self { recorder: PrometheusBuilder::new().build_recorder(), unrecorded: String::new() }
    }

    /// A name that ends in `_total` is a counter's, and any other a gauge's.
    pub fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let recorder = &self.recorder;
        let samples = samples.into_iter().map(|(labels, value)| (key(name, labels), value));
        if name.ends_with("_total") {
            recorder.describe_counter(name.into(), None, help.into());
            for (key, value) in samples {
                recorder.register_counter(&key, &METADATA).absolute(value as u64);
            }
        } else {
            recorder.describe_gauge(name.into(), None, help.into());
            samples.for_each(|(key, value)| recorder.register_gauge(&key, &METADATA).set(value));
        }
    }

    pub fn add_one(&mut self, name: &'static str, help: &'static str, value: f64) {
        self.add(name, help, [(Vec::new(), value)]);
    }

    /// A counter that keeps its fraction.
    pub fn add_seconds(
        &mut self,
        name: &'static str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, Duration)>,
    ) {
        self.write_family(name, help, "counter", samples, |out, labels, time| {
            write_metric_line(out, name, None, labels, NO_BOUND, time.as_secs_f64(), None);
        });
    }

    pub fn add_histograms(
        &mut self,
        name: &'static str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, Latencies)>,
    ) {
        self.write_family(name, help, "histogram", samples, |out, labels, latencies| {
            let (count, sum) = (latencies.count(), latencies.sum_seconds());
            let buckets = latencies.buckets().map(|(bound, within)| (bound.to_string(), within));
            for (bound, within) in buckets.chain([("+Inf".to_owned(), count)]) {
                let bound = Some(("le", bound));
                write_metric_line(out, name, Some("bucket"), labels, bound, within, None);
            }
            write_metric_line(out, name, Some("sum"), labels, NO_BOUND, sum, None);
            write_metric_line(out, name, Some("count"), labels, NO_BOUND, count, None);
        });
    }

    fn write_family<T>(
        &mut self,
        name: &'static str,
        help: &str,
        kind: &str,
        samples: impl IntoIterator<Item = (Labels, T)>,
        write: impl Fn(&mut String, &LabelSet, T),
    ) {
        for (at, (labels, sample)) in samples.into_iter().enumerate() {
            if at == 0 {
                write_help_line(&mut self.unrecorded, name, None, None, help);
                write_type_line(&mut self.unrecorded, name, None, None, kind);
            }
            let labels = LabelSet::from_key_and_global(&key(name, labels), &Default::default());
            write(&mut self.unrecorded, &labels, sample);
        }
    }

    pub fn finish(self) -> String {
        self.recorder.handle().render() + &self.unrecorded
    }
}

fn key(name: &'static str, labels: Labels) -> Key {
    // The exporter takes a backslash for the start of an escape, and would give the groups `a\b`
    // and `a\\b` one series.
    let labels = labels.into_iter().map(|(key, text)| Label::new(key, text.replace('\\', r"\\")));
    Key::from_parts(name, labels.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_keeps_a_series_of_its_own() {
        let names = [r"a\b", r"a\\b", "a\"", "a\\\"", "a\n", r"a\n", "a\\\n", r"a\"];
        let mut out = Exposition::new();
        out.add("lag", "Lag.", names.map(|name| (vec![("group", name.to_owned())], 1.0)));
        let text = out.finish();
        for name in names {
            assert!(text.contains(&format!("\nlag{{group={name:?}}} 1\n")), "{name}: {text}");
        }
    }

    #[test]
    fn counters_and_histograms_keep_their_types_and_fractions() {
        let (mut out, mut latencies) = (Exposition::new(), Latencies::default());
        [60, 31_000_000].into_iter().for_each(|us| latencies.record(Duration::from_micros(us)));
        out.add_one("calls_total", "Calls.", 3.0);
        out.add_seconds("cpu_total", "CPU.", [(Vec::new(), Duration::from_millis(1250))]);
        out.add_histograms("wait", "Waits.", [(vec![("stage", "disk".to_owned())], latencies)]);
        out.add_histograms("unused", "None.", []);
        let text = out.finish();
        for lines in [
            "# TYPE calls_total counter\ncalls_total 3\n",
            "# TYPE cpu_total counter\ncpu_total 1.25\n",
            "# TYPE wait histogram\nwait_bucket{stage=\"disk\",le=\"0.00005\"} 0\n",
            "le=\"30\"} 1\nwait_bucket{stage=\"disk\",le=\"+Inf\"} 2\n",
            "wait_sum{stage=\"disk\"} 31.00006\nwait_count{stage=\"disk\"} 2\n",
        ] {
            assert!(text.contains(lines), "{text}");
        }
        assert!(!text.contains("unused"));
    }
}

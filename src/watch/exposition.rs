//! Gathers samples into Prometheus's text format.

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use crate::shard::Latencies;

pub(super) type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub(super) struct Exposition(Vec<MetricFamily>);

impl Exposition {
    /// A name that ends in `_total` is a counter's, and any other a gauge's.
    pub fn add(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let is_counter = name.ends_with("_total");
        let metrics = samples.into_iter().map(|(labels, value)| {
            let mut metric = labelled(labels);
            if is_counter {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
            } else {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
            }
            metric
        });
        let kind = if is_counter { MetricType::COUNTER } else { MetricType::GAUGE };
        self.push(name, help, kind, metrics.collect());
    }

    pub fn add_one(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [(Vec::new(), value)]);
    }

    pub fn add_histograms(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, Latencies)>,
    ) {
        let metrics = samples.into_iter().map(|(labels, latencies)| {
            let buckets = latencies.buckets().map(|(bound, within)| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(bound);
                bucket.set_cumulative_count(within);
                bucket
            });
            let mut histogram = Histogram::default();
            histogram.set_bucket(buckets.collect());
            histogram.set_sample_count(latencies.count());
            histogram.set_sample_sum(latencies.sum_seconds());
            let mut metric = labelled(labels);
            metric.set_histogram(histogram);
            metric
        });
        self.push(name, help, MetricType::HISTOGRAM, metrics.collect());
    }

    fn push(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        // The encoder refuses a family without samples.
        if !metrics.is_empty() {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(kind);
            family.set_metric(metrics);
            self.0.push(family);
        }
    }

    pub fn finish(self) -> anyhow::Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.0)?)
    }
}

fn labelled(labels: Labels) -> Metric {
    let pairs = labels.into_iter().map(|(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    });
    Metric::from_label(pairs.collect())
}

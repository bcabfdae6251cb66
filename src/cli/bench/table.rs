//! Reports side by side, a column for each.

use std::fmt::Write;

use indicatif::HumanCount;

use super::report::{Latency, Report};
use super::usage::BrokerUsage;

type Row = (&'static str, fn(&Report) -> Option<f64>);

const ROWS: &[Row] = &[
    ("requests/s", |r| Some(r.requests_per_second)),
    ("records/s", |r| Some(r.records_per_second)),
    ("MB/s", |r| Some(r.mb_per_second)),
    ("to the ack, p50 ms", |r| Some(ack(r)?.ms.p50)),
    ("to the ack, p99 ms", |r| Some(ack(r)?.ms.p99)),
    ("to the ack, p99.9 ms", |r| Some(ack(r)?.ms.p999)),
    ("to the ack, max ms", |r| Some(ack(r)?.ms.max)),
    ("end to end, p50 ms", |r| Some(end_to_end(r)?.ms.p50)),
    ("end to end, p99 ms", |r| Some(end_to_end(r)?.ms.p99)),
    ("end to end, p99.9 ms", |r| Some(end_to_end(r)?.ms.p999)),
    ("end to end, max ms", |r| Some(end_to_end(r)?.ms.max)),
    ("generator, cores", |r| Some(r.usage.as_ref()?.generator_cores)),
    ("brokers, cores", |r| Some(brokers(r)?.cores)),
    ("machine, cores", |r| Some(r.usage.as_ref()?.machine_cores)),
    ("brokers, CPU-s/GB", |r| brokers(r)?.cpu_seconds_per_gb),
    ("machine, CPU-s/GB", |r| r.usage.as_ref()?.machine_cpu_seconds_per_gb),
    ("brokers, resident MB", |r| Some(brokers(r)?.resident_bytes as f64 / 1e6)),
    ("brokers, disk MB/s", |r| brokers(r)?.disk_mb_per_second),
    ("records checked", |r| Some(r.verified_records? as f64)),
];

fn ack(report: &Report) -> Option<&Latency> {
    report.ack_latency.as_ref()
}

fn end_to_end(report: &Report) -> Option<&Latency> {
    report.end_to_end_latency.as_ref()
}

fn brokers(report: &Report) -> Option<&BrokerUsage> {
    report.usage.as_ref()?.brokers.as_ref()
}

pub fn render(reports: &[Report]) -> String {
    let mut table = String::new();
    let mut line = |label: &str, cell: &dyn Fn(&Report) -> String| {
        let cells: String = reports.iter().map(|report| format!("{:>12}", cell(report))).collect();
        let _ = writeln!(table, "{label:<20}{cells}");
    };
    line("", &|report| report.workload.name.to_string());
    line("brokers/replicas", &|report| format!("{}/{}", report.brokers, report.replication_factor));
    for (label, figure) in ROWS {
        if reports.iter().any(|report| figure(report).is_some()) {
            line(label, &|report| figure(report).map_or("-".to_owned(), number));
        }
    }
    line("result", &|report| if report.void.is_empty() { "ok" } else { "VOID" }.to_owned());
    table
}

/// Three significant digits or more.
fn number(value: f64) -> String {
    match value {
        100.0.. => HumanCount(value.round() as u64).to_string(),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

//! Reports side by side, a column for each.

use indicatif::HumanCount;

use super::report::{Latency, Report};
use super::runs::{Column, Run, by_workload};
use super::usage::BrokerUsage;
use super::workload::Name;

const CELL_WIDTH: usize = 12;
pub const RATIO: &str = "ratio";

type Row = (&'static str, fn(&Report) -> Option<f64>);

const ROWS: &[Row] = &[
    ("requests/s", |r| Some(r.requests_per_second)),
    ("records/s", |r| moves_records(r).then_some(r.records_per_second)),
    ("MB/s", |r| moves_records(r).then_some(r.mb_per_second)),
    ("seconds", |r| r.elapsed_seconds),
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

fn moves_records(report: &Report) -> bool {
    !matches!(report.workload.name, Name::Lookups | Name::Commits)
}

fn ack(report: &Report) -> Option<&Latency> {
    report.ack_latency.as_ref()
}

fn end_to_end(report: &Report) -> Option<&Latency> {
    report.end_to_end_latency.as_ref()
}

fn brokers(report: &Report) -> Option<&BrokerUsage> {
    report.usage.as_ref()?.brokers.as_ref()
}

/// A cell for each column, followed by one for its ratio if it has a base.
pub fn cells<T>(
    columns: &[Column<'_>],
    own: impl Fn(&Column<'_>) -> T,
    ratio: impl Fn(&Report, &Report) -> T,
) -> Vec<T> {
    let both = |column: &Column<'_>| {
        [own(column)].into_iter().chain(column.base.map(|(_, base)| ratio(column.report, base)))
    };
    columns.iter().flat_map(both).collect()
}

/// Each row's title and cells. A row that no column has a figure for is left out.
pub fn rows(columns: &[Column<'_>]) -> Vec<(&'static str, Vec<String>)> {
    let words = |cell: &dyn Fn(&Report) -> String| {
        cells(columns, |column| cell(column.report), |_, _| String::new())
    };
    let size = |report: &Report| format!("{}/{}", report.brokers, report.replication_factor);
    let mut rows = vec![("brokers/replicas", words(&size))];
    for (title, figure) in ROWS {
        let ratio = |report: &Report, base: &Report| {
            let are_sound = report.void.is_empty() && base.void.is_empty();
            Some(figure(report)? / figure(base)?).filter(|ratio| are_sound && ratio.is_finite())
        };
        let figures = cells(columns, |column| figure(column.report), ratio);
        if figures.iter().any(Option::is_some) {
            let texts = figures.into_iter().map(|figure| figure.map_or("-".to_owned(), number));
            rows.push((title, texts.collect()));
        }
    }
    rows.push(("result", words(&|report| result(report).to_owned())));
    rows
}

fn result(report: &Report) -> &'static str {
    match report.sweep {
        Some(_) if report.overloaded => "overloaded",
        _ if !report.void.is_empty() => "VOID",
        Some(step) if !step.held => "too slow",
        _ => "ok",
    }
}

/// What a sweep found.
pub fn finding(column: &Column<'_>) -> Option<String> {
    let (step, rate) = column.report.sweep.zip(column.report.workload.rate)?;
    let (bound, rate) = (step.p99_ms_max, HumanCount(rate.into()));
    Some(match step.held {
        true => format!("The highest rate with a p99 within {bound} ms is {rate} requests/s"),
        false => format!("No rate down to {rate} requests/s has a p99 within {bound} ms"),
    })
}

pub fn render(runs: &[Run]) -> String {
    let columns: Vec<_> = by_workload(runs).into_iter().flat_map(|(_, columns)| columns).collect();
    let label = |column: &Column<'_>| column.label.escape_debug().to_string();
    let names = cells(&columns, |it| it.report.workload.name.to_string(), |_, _| String::new());
    let mut table = line("", names);
    if runs.len() > 1 {
        let cut = |column: &Column<'_>| label(column).chars().take(CELL_WIDTH - 1).collect();
        table += &line("run", cells(&columns, cut, |_, _| RATIO.to_owned()));
    }
    table.extend(rows(&columns).into_iter().map(|(title, cells)| line(title, cells)));
    for (column, finding) in columns.iter().filter_map(|it| Some((it, finding(it)?))) {
        let title = format!("\n{}, {}:\n", column.report.workload.name, label(column));
        table += &(title + &steps(&column.steps) + &finding + ".\n");
    }
    let origin = |run: &Run| Some(format!("{}: {}", run.label, run.reports.first()?.origin()?));
    let notes = runs.iter().filter_map(origin).chain(columns.iter().filter_map(Column::warning));
    let notes: String = notes.map(|note| printable(&note) + "\n").collect();
    if notes.is_empty() { table } else { format!("{table}\n{notes}") }
}

/// Labels, and what a broker says of itself, must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn steps(steps: &[&Report]) -> String {
    let titles = ["held", "MB/s", "p50 ms", "p99 ms", "result"];
    let mut table = line("requests/s asked for", titles.map(str::to_owned));
    for step in steps {
        let (p50, p99) = step.latency().map(|latency| (latency.ms.p50, latency.ms.p99)).unzip();
        let figures = [Some(step.requests_per_second), Some(step.mb_per_second), p50, p99];
        let cells = figures.map(|figure| figure.map_or("-".to_owned(), number));
        let rate = HumanCount(step.workload.rate.unwrap_or(0).into()).to_string();
        table += &line(&rate, cells.into_iter().chain([result(step).to_owned()]));
    }
    table
}

fn line(title: &str, cells: impl IntoIterator<Item = String>) -> String {
    let cells: String = cells.into_iter().map(|cell| format!("{cell:>CELL_WIDTH$}")).collect();
    format!("{title:<20}{cells}\n")
}

/// Three significant digits or more.
fn number(value: f64) -> String {
    match value {
        100.0.. => HumanCount(value.round() as u64).to_string(),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

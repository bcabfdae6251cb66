//! `--report`: one HTML file with no script, which loads nothing from elsewhere.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{Chart, Line, Scale, css_colour};
use super::recorder::Second;
use super::report::{Latency, Report};
use super::runs::{Column, Run, by_workload};
use super::table;
use super::workload::Name;

const SECONDS: (&str, Scale) = ("seconds, the warm-up included", Scale::Linear);
const MILLISECONDS: (&str, Scale) = ("ms", Scale::Logarithmic);
/// The percentile curve has a point for each such step along its axis.
const NINES_STEP: f64 = 0.02;

pub fn render(runs: &[Run]) -> Result<String> {
    let sections = by_workload(runs).into_iter().map(|(name, columns)| section(name, &columns));
    let sections: Vec<_> = sections.collect::<Result<_>>()?;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "corelane bench" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "corelane bench" }
                p.note {
                    "Only acknowledged payload counts, at acks=all. "
                    "Latency counts from when a request was meant to be sent. "
                    "A ratio is a run's figure divided by that of the first run."
                }
                @for section in sections { (section) }
            }
        }
    };
    Ok(page.into_string())
}

fn section(name: Name, columns: &[Column<'_>]) -> Result<Markup> {
    let mut figures = Vec::new();
    for (caption, chart) in charts(columns) {
        if chart.lines.iter().any(|line| !line.points.is_empty()) {
            figures.push(html! { figure { figcaption { (caption) } (PreEscaped(chart.svg()?)) } });
        }
    }
    Ok(html! {
        h2 { (name) }
        @for column in columns {
            p {
                (swatch(column)) ": " (column.report.load().join(", ")) ". "
                @if let Some(finding) = table::finding(column) { strong { (finding) "." } }
            }
            @if let Some(origin) = column.report.origin() { p.note { (origin) } }
            @if let Some(warning) = column.warning() { p.void { (warning) } }
            @for reason in &column.report.void { p.void { "Void: " (reason) } }
        }
        .results { (figures_table(columns)) .charts { @for figure in figures { (figure) } } }
    })
}

fn swatch(column: &Column<'_>) -> Markup {
    html! { span.run style={ "--colour:" (css_colour(column.run)) } { (column.label) } }
}

fn figures_table(columns: &[Column<'_>]) -> Markup {
    let headings = table::cells(columns, swatch, |_, _| html! { (table::RATIO) });
    html! {
        table {
            tr { td {} @for heading in headings { th scope="col" { (heading) } } }
            @for (title, cells) in table::rows(columns) {
                tr { th scope="row" { (title) } @for cell in cells { td { (cell) } } }
            }
        }
    }
}

fn charts(columns: &[Column<'_>]) -> Vec<(&'static str, Chart)> {
    let chart = |x, y, points: &dyn Fn(&Column<'_>) -> Vec<(f64, f64)>| {
        let lines = columns.iter().map(|column| Line { run: column.run, points: points(column) });
        Chart { x, y, lines: lines.collect(), bound: None }
    };
    let over_time = |y, value: fn(&Second) -> Option<f64>| {
        chart(SECONDS, y, &|column| {
            let seconds = column.report.timeline.iter().zip(1..);
            seconds.filter_map(|(second, end)| Some((f64::from(end), value(second)?))).collect()
        })
    };
    let curve = |latency: fn(&Report) -> Option<&Latency>| {
        chart(("percentile", Scale::Nines), MILLISECONDS, &|column| {
            latency(column.report).map(|it| percentile_curve(&it.histogram)).unwrap_or_default()
        })
    };
    let sweep = chart(("requests/s asked for", Scale::Logarithmic), MILLISECONDS, &|column| {
        let point = |step: &&Report| Some((step.workload.rate?.into(), step.latency()?.ms.p99));
        column.steps.iter().filter_map(point).collect()
    });
    let bound = columns.iter().rev().find_map(|column| Some(column.report.sweep?.p99_ms_max));
    let throughput = if columns.iter().any(|column| column.report.mb_per_second > 0.0) {
        over_time(("MB/s", Scale::Linear), |it| Some(it.acknowledged_bytes as f64 / 1e6))
    } else {
        over_time(("requests/s", Scale::Linear), |it| Some(it.requests as f64))
    };
    vec![
        ("p99 at each rate of the sweep, and its bound", Chart { bound, ..sweep }),
        ("Throughput over time", throughput),
        ("p99 to the ack over time", over_time(MILLISECONDS, |it| Some(it.ack_ms.as_ref()?.p99))),
        ("Latency to the ack, by percentile", curve(|it| it.ack_latency.as_ref())),
        ("Latency end to end, by percentile", curve(|it| it.end_to_end_latency.as_ref())),
    ]
}

/// Milliseconds against the number of nines, as far as there are samples to support it.
fn percentile_curve(histogram: &[(u64, u64)]) -> Vec<(f64, f64)> {
    let total: f64 = histogram.iter().map(|&(_, count)| count as f64).sum();
    let (mut points, mut left) = (Vec::new(), total);
    for &(micros, count) in histogram {
        left -= count as f64;
        let nines = (total / left.max(1.0)).log10();
        while points.len() as f64 * NINES_STEP <= nines {
            points.push((points.len() as f64 * NINES_STEP, micros as f64 / 1000.0));
        }
    }
    // The slowest of all ends the curve.
    points.extend(histogram.last().map(|&(micros, _)| (total.log10(), micros as f64 / 1000.0)));
    points
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_curve_gives_each_percentile_its_latency() {
        let curve = percentile_curve(&[(1000, 950), (2000, 45), (8000, 4), (50_000, 1)]);
        let at = |nines: f64| curve.iter().rfind(|(x, _)| *x <= nines + 1e-9).unwrap().1;
        assert_eq!([at(0.0), at(1.0), at(2.0), at(2.9), at(3.0)], [1.0, 1.0, 2.0, 8.0, 50.0]);
        assert_eq!(percentile_curve(&[]), []);
    }
}

//! The text of `corelane top`. Names come last in a row, so that a long one hides no number.

use indicatif::{DecimalBytes, HumanDuration};
use serde_json::{Value, json};

use super::View;
use crate::cli::table::{Table, printable};
use crate::cli::tool;
use crate::client::traffic::ClusterTraffic;
use crate::wire::traffic::{self, Measure, OpenConnection, SlowRequest, Usage};

const HEADER_LINES: usize = 3;
/// An empty line, the headings, and the row for the others.
const LINES_AROUND_ROWS: usize = 3;
/// One long name would otherwise push the next column of every row out of sight.
const NAME_WIDTH_MAX: usize = 48;

pub struct Screen<'a> {
    pub views: &'a [View],
    pub order: Measure,
    /// The row for the others would then sum up what has not been asked for.
    pub is_filtered: bool,
}

pub fn missing_brokers(traffic: &ClusterTraffic) -> impl Iterator<Item = String> {
    let warning = |(id, why)| printable(&format!("warning: broker {id} is not counted: {why}"));
    traffic.missing_brokers.iter().map(warning)
}

fn bytes(count: f64) -> String {
    DecimalBytes(count as u64).to_string()
}

fn rate(count: f64) -> String {
    format!("{count:.*}", usize::from(count > 0.0 && count < 10.0))
}

fn millis(micros: u64) -> Value {
    json!((micros > 0).then(|| format!("{:.1}", micros as f64 / 1000.0)))
}

fn short(name: &str) -> String {
    console::truncate_str(&printable(name), NAME_WIDTH_MAX, "...").into_owned()
}

fn age(millis: u64) -> String {
    format!("{:#}", HumanDuration(std::time::Duration::from_millis(millis)))
}

impl Screen<'_> {
    /// For each list, in a terminal of this height.
    pub fn rows_within(&self, height: usize) -> usize {
        let lines = height.saturating_sub(HEADER_LINES + 1) / self.views.len();
        lines.saturating_sub(LINES_AROUND_ROWS).max(1)
    }

    pub fn text(&self, traffic: &ClusterTraffic) -> String {
        let (report, sum) = (&traffic.report, traffic.report.totals().per_second);
        let mut text = format!(
            "Brokers {}: {} connections, {} requests/s, {} errors/s\n\
             In {}/s, {} records/s. Out {}/s, {} records/s.\n",
            tool::commas(&traffic.brokers),
            report.connection_count,
            rate(sum.requests),
            rate(sum.errors),
            bytes(sum.bytes_in),
            rate(sum.records_in),
            bytes(sum.bytes_out),
            rate(sum.records_out),
        );
        text.extend(missing_brokers(traffic).map(|line| line + "\n"));
        for view in self.views {
            let table = match view {
                View::Clients => self.by_name(&["CLIENT", "USER"], &report.clients),
                View::Users => self.by_name(&["USER"], &report.users),
                View::Topics => self.by_name(&["TOPIC"], &report.topics),
                View::Connections => self.connections(&report.connections),
                View::Slow => slow_requests(&report.slow_requests),
            };
            let none = || format!("No {} to show.\n", view.json_key().replace('_', " "));
            text += "\n";
            text += &Some(table.text()).filter(|text| !text.is_empty()).unwrap_or_else(none);
        }
        text
    }

    fn by_name(&self, names: &[&'static str], rows: &traffic::Table) -> Table {
        let total = match self.order {
            Measure::Bytes => "ALL-BYTES",
            Measure::Requests => "ALL-REQUESTS",
            Measure::Errors => "ALL-ERRORS",
            Measure::Throttled => "ALL-THROTTLED",
        };
        let numbers = ["IN/S", "OUT/S", "REQ/S", "ERR/S", "THROTTLED", total];
        let mut table = Table::new(&[&numbers, names].concat());
        let named = rows.rows.iter().map(|row| (&row.usage, &*row.name, row.user.as_deref()));
        let shows_others = rows.others.total.requests > 0 && !self.is_filtered;
        let others = shows_others.then_some((&rows.others, "(others)", None));
        for (Usage { per_second: now, total }, name, user) in named.chain(others) {
            let total = match (self.order, self.order.of(total)) {
                (Measure::Bytes, count) => bytes(count as f64),
                (Measure::Throttled, micros) => format!("{:.1} s", micros as f64 / 1e6),
                (_, count) => count.to_string(),
            };
            let name = if user.is_some() { short(name) } else { name.to_owned() };
            let (sent, received) = (bytes(now.bytes_in), bytes(now.bytes_out));
            let (requests, errors) = (rate(now.requests), rate(now.errors));
            let throttled = format!("{:.0}%", now.throttled_us / 1e4);
            table.push(json!([sent, received, requests, errors, throttled, total, name, user]));
        }
        table
    }

    fn connections(&self, connections: &[OpenConnection]) -> Table {
        let mut table = Table::new(&[
            "IN/S", "OUT/S", "REQ/S", "ERR/S", "BROKER", "ADDRESS", "CLIENT", "SOFTWARE", "AGE",
            "USER",
        ]);
        for OpenConnection { origin, age_ms, usage: Usage { per_second: now, .. }, .. } in
            connections
        {
            table.push(json!([
                bytes(now.bytes_in),
                bytes(now.bytes_out),
                rate(now.requests),
                rate(now.errors),
                origin.broker,
                origin.address,
                short(&origin.client_id),
                short(&origin.software),
                age(*age_ms),
                origin.user,
            ]));
        }
        table
    }
}

fn slow_requests(requests: &[SlowRequest]) -> Table {
    let mut table = Table::new(&[
        "TOOK-MS",
        "QUEUE",
        "DISK",
        "FOLLOWER",
        "OTHER",
        "AGO",
        "BROKER",
        "REQUEST",
        "PARTITION",
        "CLIENT",
        "ADDRESS",
    ]);
    for it in requests {
        let on = it.follower.map(|node| format!(" on {node}")).unwrap_or_default();
        let partition = it.topic.as_ref().zip(it.partition);
        table.push(json!([
            millis(it.total_us),
            millis(it.queue_us),
            millis(it.disk_us),
            millis(it.replication_us).as_str().map(|time| format!("{time}{on}")),
            millis(it.other_us),
            age(it.age_ms),
            it.origin.broker,
            it.request,
            partition.map(|(topic, index)| format!("{}-{index}", short(topic))),
            short(&it.origin.client_id),
            it.origin.address,
        ]));
    }
    table
}

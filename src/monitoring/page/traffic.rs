//! Who loads the cluster: its totals, its busiest clients, users, topics and connections, and its
//! slowest requests.

use maud::{Markup, html};

use super::table::{Table, search_form};
use super::text::{amount, bytes, count, figures, link, name};
use super::{Content, Context, Query};
use crate::monitoring::traffic_survey::{ROWS_MAX, Traffic};
use crate::wire::traffic::{
    Counts, Measure, OpenConnection, Origin, Report, Row, SlowRequest, Usage,
};

const UNKNOWN: &str = "–";
const ORDERS: [(Measure, &str); 4] = [
    (Measure::Bytes, "bytes"),
    (Measure::Requests, "requests"),
    (Measure::Errors, "errors"),
    (Measure::Throttled, "throttling"),
];

/// The order, and the text that is sought.
pub fn question(query: &Query) -> (Measure, &str) {
    let order = ORDERS.into_iter().find(|(_, name)| *name == query.get("by"));
    (order.map_or(Measure::Bytes, |it| it.0), query.get("find").trim())
}

/// `facts`, and the rates of one topic or of the whole cluster.
pub fn totals(traffic: &Traffic, topic: Option<&str>, facts: &[(&str, String)]) -> Markup {
    let usage = traffic.as_ref().ok().and_then(|it| match topic {
        None => Some(it.report.totals()),
        Some(topic) => {
            let rows = &it.report.topics.rows;
            // An idle topic has no row. Nor may a busy one, if others have filled the list.
            let idle = (rows.len() < ROWS_MAX).then(Usage::default);
            rows.iter().find(|row| row.name == topic).map(|row| row.usage).or(idle)
        }
    });
    let rate = |of: fn(Counts<f64>) -> String| usage.map_or(UNKNOWN.into(), |it| of(it.per_second));
    let rates = [
        ("Records/s in", rate(|it| amount(it.records_in))),
        ("Records/s out", rate(|it| amount(it.records_out))),
        ("Bytes/s in", rate(|it| bytes(it.bytes_in))),
        ("Bytes/s out", rate(|it| bytes(it.bytes_out))),
        ("Requests/s", rate(|it| amount(it.requests))),
    ];
    html! {
        section #totals {
            (figures(&[&rates, facts].concat()))
            p.note {
                "Rates are of the whole cluster, without replication. Bytes include batch framing, "
                "so with small records they are well above the keys and values alone."
            }
            @match traffic {
                Err(why) => p.bad { "The traffic is not known: " (why) },
                Ok(it) => @for (broker, why) in &it.missing_brokers {
                    p.bad { "The traffic of broker " (broker) " is missing: " (why) }
                },
            }
        }
    }
}

pub fn render(cx: &Context, traffic: &Traffic) -> Content {
    let (report, order) = (traffic.as_ref().ok().map(|it| &it.report), question(&cx.query).0);
    let connection_count = report.map_or(UNKNOWN.into(), |it| count(it.connection_count as u64));
    let body = html! {
        (totals(traffic, None, &[("Connections", connection_count)]))
        #choices {
            nav aria-label="Order" {
                span.note { "Busiest by" }
                @for (measure, name) in ORDERS {
                    a href=(cx.query.clone().with("by", name).link())
                        aria-current=[(measure == order).then_some("true")] { (name) }
                }
            }
            (search_form(&cx.query, "find", "Find a name or address"))
        }
        @if let Some(report) = report { (lists(cx, report)) }
    };
    Content::new("Traffic", body)
}

fn lists(cx: &Context, report: &Report) -> Markup {
    let topics = Table::new("topics", "Topics", &report.topics.rows)
        .text("Topic", |row| link("topic", &row.name));
    html! {
        @match cx.visitor.may_see_clients(&cx.config) {
            Ok(()) => {
                (with_usage(clients(report), |row| row.usage).render(&cx.query))
                (with_usage(users(report), |row| row.usage).render(&cx.query))
                (with_usage(topics, |row| row.usage).render(&cx.query))
                (connections(report).render(&cx.query))
                (slow_requests(report).render(&cx.query))
            }
            Err(remedy) => {
                section #clients { h2 { "Clients" } p.note { (remedy) } }
                (with_usage(topics, |row| row.usage).render(&cx.query))
            }
        }
        p.note {
            "Each list has the first " (ROWS_MAX) ", and a search reaches the rest. Errors and "
            "throttling are sums since each broker started. A client's bytes are those of whole "
            "requests and replies."
        }
    }
}

fn with_usage<'a, T: 'a>(table: Table<'a, T>, of: fn(&T) -> Usage) -> Table<'a, T> {
    let rate = move |row: &T| of(row).per_second;
    (table.brief().in_fixed_order())
        .bytes("Bytes/s in", move |row| rate(row).bytes_in)
        .bytes("Bytes/s out", move |row| rate(row).bytes_out)
        .amount("Records/s in", move |row| rate(row).records_in)
        .amount("Records/s out", move |row| rate(row).records_out)
        .amount("Requests/s", move |row| rate(row).requests)
        .count("Errors", move |row| of(row).total.errors)
        .amount("Throttled, s", move |row| of(row).total.throttled_us as f64 / 1e6)
}

fn clients(report: &Report) -> Table<'_, &Row> {
    Table::new("clients", "Clients", &report.clients.rows)
        .text("Client", |row| client_id(&row.name))
        .text("User", |row| name(row.user.as_deref().unwrap_or_default()))
}

fn users(report: &Report) -> Table<'_, &Row> {
    Table::new("users", "Users", &report.users.rows).text("User", |row| name(&row.name))
}

fn connections(report: &Report) -> Table<'_, &OpenConnection> {
    (Table::new("connections", "Connections", &report.connections).brief().in_fixed_order())
        .text("Client", |it| origin(&it.origin))
        .text("Software", |it| html! { small { (name(&it.origin.software)) } })
        .text("To", |it| html! { "broker " (it.origin.broker) small.note { (name(&it.listener)) } })
        .count("Age, s", |it| it.age_ms / 1000)
        .bytes("Bytes/s in", |it| it.usage.per_second.bytes_in)
        .bytes("Bytes/s out", |it| it.usage.per_second.bytes_out)
        .amount("Requests/s", |it| it.usage.per_second.requests)
        .count("Errors", |it| it.usage.total.errors)
}

fn slow_requests(report: &Report) -> Table<'_, &SlowRequest> {
    let ms = |us: u64| us as f64 / 1e3;
    (Table::new("slow", "Slowest recent requests", &report.slow_requests).brief().in_fixed_order())
        .text("Client", |it| origin(&it.origin))
        .text("Request", |it| html! { (name(&it.request)) " to broker " (it.origin.broker) })
        .text("Partition", |it| {
            html! {
                @if let Some(topic) = &it.topic { (link("topic", topic)) }
                @if let Some(index) = it.partition { "-" (index) }
            }
        })
        .count("Age, s", |it| it.age_ms / 1000)
        .amount("Total, ms", move |it| ms(it.total_us))
        .amount("Queue", move |it| ms(it.queue_us))
        .amount("Disk", move |it| ms(it.disk_us))
        .number(
            "Follower",
            move |it| ms(it.replication_us),
            move |it| {
                html! {
                    @if let Some(follower) = it.follower { span.note { "broker " (follower) ": " } }
                    (amount(ms(it.replication_us)))
                }
            },
        )
        .amount("Other", move |it| ms(it.other_us))
}

fn client_id(id: &str) -> Markup {
    html! { @if id.is_empty() { i.note { "no id" } } @else { (name(id)) } }
}

fn origin(origin: &Origin) -> Markup {
    html! {
        (client_id(&origin.client_id))
        small.note { (name(&origin.user)) " from " (name(&origin.address)) }
    }
}

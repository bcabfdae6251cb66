//! The first page: the cluster's totals and brokers, this node's load, and the first groups and
//! topics.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use super::chart::chart;
use super::table::{Table, has};
use super::text::{count, few, judged, link, name};
use super::{Content, Context, groups, topics, traffic};
use crate::client::health::BrokerState;
use crate::config::host_and_port;
use crate::ids::NodeId;
use crate::metadata::{Broker, BrokerStatus};
use crate::monitoring::history::{History, Point};
use crate::monitoring::traffic_survey::Traffic;
use crate::shard::Vitals;

pub fn render(cx: &Context, vitals: &[Vitals], history: &History, traffic: &Traffic) -> Content {
    let partitions = cx.image.topics.values().map(|topic| topic.partitions.len()).sum::<usize>();
    let body = html! {
        (traffic::totals(traffic, None, &[("Partitions", count(partitions as u64))]))
        #charts.pair { (charts(history)) }
        (brokers(cx))
        (balancer(cx, vitals))
        (shards(cx, vitals, history.back()))
        (transactions(cx, vitals))
        (groups::table(cx, None).brief().render(&cx.query))
        (topics::table(cx).brief().render(&cx.query))
    };
    Content::new("Overview", body)
}

fn charts(history: &History) -> Markup {
    let megabytes = |of: fn(&Point) -> f64| history.iter().map(|at| Some(of(at) / 1e6)).collect();
    let millis = |share| {
        history.iter().map(|at| Some(at.produce_latencies.quantile(share)? * 1e3)).collect()
    };
    let throughput = [
        ("produced", megabytes(|at| at.produced_bytes)),
        ("consumed", megabytes(|at| at.fetched_bytes)),
        ("from leaders", megabytes(|at| at.replicated_bytes)),
    ];
    let latency = [("median", millis(0.5)), ("99th percentile", millis(0.99))];
    html! {
        (chart("This node's MB/s", &throughput))
        (chart("This node's produce latency, ms", &latency))
    }
}

#[derive(Clone, Copy, Default)]
struct Holdings {
    leaders: u64,
    replicas: u64,
    out_of_sync: u64,
}

fn brokers(cx: &Context) -> Markup {
    let mut holdings = BTreeMap::<NodeId, Holdings>::new();
    for (_, partition) in cx.image.partitions() {
        for node in &partition.replicas {
            let held = holdings.entry(*node).or_default();
            held.leaders += u64::from(partition.leader == Some(*node));
            held.replicas += 1;
            held.out_of_sync += u64::from(!partition.isr.contains(node));
        }
    }
    let state = |broker: &Broker| match (broker.status, cx.health.brokers.get(&broker.id.0)) {
        (BrokerStatus::Fenced, _) => "down",
        (_, Some(BrokerState::Unreachable(_))) => "unreachable",
        (BrokerStatus::ShuttingDown, _) => "stopping",
        (BrokerStatus::Active, _) => "up",
    };
    let held = |broker: &Broker| holdings.get(&broker.id).copied().unwrap_or_default();
    let mut brokers: Vec<_> = cx.image.brokers.values().collect();
    brokers.sort_by_key(|it| (state(it) == "up", Reverse(held(it).out_of_sync)));
    Table::new("brokers", "Brokers", brokers)
        .text("Broker", |it| html! {
            "Broker " (it.id) @if it.id == cx.config.node_id { span.note { " (this)" } }
        })
        .text("State", |it| judged(state(it) == "up", state(it)))
        .text("Address", |it| html! {
            @if let Some(at) = it.endpoints.first() { (name(&host_and_port(&at.host, at.port))) }
        })
        .text("Rack", |it| html! { @if let Some(rack) = &it.rack { (name(rack)) } })
        .count("Leaders", |it| held(it).leaders)
        .count("Replicas", |it| held(it).replicas)
        .number("Out of sync", |it| held(it).out_of_sync as f64, |it| html! {
            span.bad[held(it).out_of_sync > 0] { (count(held(it).out_of_sync)) }
        })
        .render(&cx.query)
}

/// Nothing while it is off.
fn balancer(cx: &Context, vitals: &[Vitals]) -> Markup {
    let Some(status) = vitals.iter().find_map(|shard| shard.balancer.as_ref()) else {
        return html! {};
    };
    let earlier = status.recent.iter().filter(|line| !status.moving.contains(line));
    let moves = status.moving.iter().map(|line| (line, "under way"));
    Table::new("balancer", "The balancer's moves", moves.chain(earlier.map(|it| (it, "earlier"))))
        .brief()
        .footer(html! { p { "Balancer: " (status.state) } })
        .text("Move", |(line, _)| html! { bdi { (line) } })
        .text("When", |(_, when)| html! { (when) })
        .render(&cx.query)
}

fn shards(cx: &Context, vitals: &[Vitals], latest: Option<&Point>) -> Markup {
    let load = |at: usize| latest.and_then(|point| point.loads.get(at)).copied().unwrap_or(0.0);
    Table::new("shards", "This node's shards", vitals.iter().enumerate())
        .text("Shard", |(at, _)| html! { "Shard " (at) })
        .number(
            "Load",
            |it| load(it.0),
            |it| {
                html! {
                    meter value=(format!("{:.2}", load(it.0))) high="0.8" {}
                    span.share { (format!("{:.0}%", load(it.0) * 100.0)) }
                }
            },
        )
        .count("Leaders", |(_, shard)| shard.leaders as u64)
        .count("Replicas", |(_, shard)| shard.replicas as u64)
        .count("Connections", |(_, shard)| shard.connections as u64)
        .bytes("Logs", |(_, shard)| shard.log_bytes as f64)
        .render(&cx.query)
}

fn transactions(cx: &Context, vitals: &[Vitals]) -> Markup {
    let held = vitals.iter().flat_map(|shard| &shard.held_back);
    let mut held: Vec<_> = held
        .filter_map(|it| Some((it, &*cx.image.topics.get(&it.partition.topic)?.name)))
        .collect();
    if held.is_empty() {
        return html! {};
    }
    held.sort_by_key(|(it, _)| Reverse(it.age));
    Table::new("transactions", "Open transactions in this node's partitions", held)
        .brief()
        .search("Find a topic", |(_, topic), sought| has(topic, sought))
        .text("Partition", |(it, topic)| html! { (link("topic", topic)) "-" (it.partition.index) })
        .text("Producer id", |(it, _)| html! { (it.producer_id) })
        .text("First offset", |(it, _)| html! { (it.first) })
        .count("Age, s", |(it, _)| it.age.as_secs())
        .count("Records held back", |(it, _)| it.records)
        .text("Groups that read it", |(_, topic)| {
            let readers = cx.findings.groups.iter().filter(|group| group.lags.contains_key(*topic));
            few(Vec::from_iter(readers).into_iter().map(|group| link("group", &group.name)))
        })
        .render(&cx.query)
}

//! The live page. It is rendered on the server and reloads itself, so it needs no script.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::chart;
use super::health::Health;
use super::history::{History, Point};
use super::survey::Findings;
use crate::client::health::{BrokerState, Kind, Verdict};
use crate::config::{NodeConfig, host_and_port};
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{Broker, BrokerStatus, Image, Partition, Topic, topic_names};
use crate::shard::Vitals;

const RELOAD_SECONDS: u32 = 2;
const ROWS_MAX: usize = 200;
const NAME_CHARS_MAX: usize = 120;
const NAMES_PER_CELL: usize = 5;

/// What the query string asks for.
#[derive(Default)]
pub(super) struct View {
    is_paused: bool,
    /// Shows this topic's partitions in place of the topics.
    topic: Option<String>,
}

impl View {
    pub fn parse(query: &str) -> Self {
        let parts = || query.split('&');
        let topic = parts().find_map(|part| part.strip_prefix("topic=")).map(String::from);
        Self { is_paused: parts().any(|part| part == "paused"), topic }
    }
}

/// How far the slowest follower of each partition is behind.
type Lags = BTreeMap<PartitionId, u64>;

pub(super) fn render(
    view: &View,
    config: &NodeConfig,
    image: &Image,
    vitals: &[Vitals],
    findings: &Findings,
    health: &Health,
    history: &History,
) -> String {
    let me = config.node_id;
    let chosen = view.topic.as_deref().and_then(|name| image.topic_named(name));
    let query = chosen.map(|topic| format!("topic={}&", topic.name)).unwrap_or_default();
    let lags = &findings.follower_lags;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if !view.is_paused { meta http-equiv="refresh" content=(RELOAD_SECONDS); }
                title { "Corelane node " (me) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "Corelane node " (me) }
                    (headline(health))
                    span.note { "version " (env!("CARGO_PKG_VERSION")) }
                    @if view.is_paused { a href={ "?" (query) } { "Resume" } }
                    @else { a href={ "?" (query) "paused" } { "Pause" } }
                }
                @if !health.verdict.problems.is_empty() {
                    ul #problems { @for it in &health.verdict.problems { li { (it.text) } } }
                }
                @if config.is_broker {
                    .pair { (charts(history)) }
                    .pair { (brokers(image, &health.brokers, me)) (shards(vitals, history.back())) }
                    (groups(findings))
                    (transactions(image, vitals, findings))
                    @match chosen {
                        Some(topic) => (partitions(topic, &health.verdict, lags)),
                        None => (topics(image, &health.verdict, lags)),
                    }
                } @else {
                    p { "This node is only a controller. A broker's page shows the cluster." }
                }
            }
        }
    };
    page.into_string()
}

/// Orders the worst trouble first, and none last.
fn rank(trouble: Option<Kind>) -> (bool, Option<Kind>) {
    (trouble.is_none(), trouble)
}

fn condition(trouble: Option<Kind>) -> Markup {
    match trouble {
        Some(kind) => html! { span.bad { (kind.name()) } },
        None => html! { span.good { "healthy" } },
    }
}

fn headline(health: &Health) -> Markup {
    html! {
        span #verdict {
            @match health.unreadiness {
                Some(reason) => span.bad { "not ready: " (reason) },
                None => (condition(health.verdict.problems.first().map(|problem| problem.kind))),
            }
        }
    }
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
    html! {
        (chart("This node's MB/s", &throughput))
        (chart("Produce latency, ms", &[("median", millis(0.5)), ("99th percentile", millis(0.99))]))
    }
}

fn table(title: &str, columns: &[&str], rows: impl ExactSizeIterator<Item = Markup>) -> Markup {
    let count = rows.len();
    html! {
        h2 { (title) }
        table {
            thead { tr { @for column in columns { th scope="col" { (column) } } } }
            tbody { @for row in rows.take(ROWS_MAX) { tr { (row) } } }
        }
        @if count == 0 { p.note { "None." } }
        @if count > ROWS_MAX { p.note { "And " (count - ROWS_MAX) " more." } }
    }
}

/// Text from a user, cut short, without control characters, and isolated so that right-to-left
/// text cannot reorder what is around it.
fn name(text: &str) -> Markup {
    let shown = text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c });
    let shown: String = shown.take(NAME_CHARS_MAX).collect();
    html! { bdi { (shown) @if text.chars().nth(NAME_CHARS_MAX).is_some() { "…" } } }
}

fn few(items: impl ExactSizeIterator<Item = Markup>) -> Markup {
    let more = items.len().saturating_sub(NAMES_PER_CELL);
    html! {
        @for (at, item) in items.take(NAMES_PER_CELL).enumerate() { @if at > 0 { ", " } (item) }
        @if more > 0 { span.note { " and " (more) " more" } }
    }
}

fn nodes(ids: &[NodeId]) -> String {
    ids.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}

fn brokers(image: &Image, states: &BTreeMap<i32, BrokerState>, me: NodeId) -> Markup {
    let mut counts = BTreeMap::<NodeId, [usize; 3]>::new();
    for (_, partition) in image.partitions() {
        for node in &partition.replicas {
            let [leaders, replicas, behind] = counts.entry(*node).or_default();
            *leaders += usize::from(partition.leader == Some(*node));
            *replicas += 1;
            *behind += usize::from(!partition.isr.contains(node));
        }
    }
    let state = |broker: &Broker| match (broker.status, states.get(&broker.id.0)) {
        (BrokerStatus::Fenced, _) => "down",
        (_, Some(BrokerState::Unreachable(_))) => "unreachable",
        (BrokerStatus::ShuttingDown, _) => "stopping",
        (BrokerStatus::Active, _) => "up",
    };
    let counts = |broker: &Broker| counts.get(&broker.id).copied().unwrap_or_default();
    let mut brokers: Vec<_> = image.brokers.values().collect();
    brokers.sort_by_key(|broker| (state(broker) == "up", Reverse(counts(broker)[2])));
    let rows = brokers.into_iter().map(|broker| {
        let ([leaders, replicas, behind], state) = (counts(broker), state(broker));
        html! {
            td { (broker.id) @if broker.id == me { span.note { " (this)" } } }
            td { span.good[state == "up"].bad[state != "up"] { (state) } }
            td { @if let Some(at) = broker.endpoints.first() { (name(&host_and_port(&at.host, at.port))) } }
            td { (name(broker.rack.as_deref().unwrap_or("–"))) }
            td { (leaders) } td { (replicas) } td.bad[behind > 0] { (behind) }
        }
    });
    let columns = ["Id", "State", "Address", "Rack", "Leaders", "Replicas", "Out of sync"];
    html! { section #brokers { (table("Brokers", &columns, rows)) } }
}

fn shards(vitals: &[Vitals], latest: Option<&Point>) -> Markup {
    let load = |at: usize| latest.and_then(|point| point.loads.get(at)).copied().unwrap_or(0.0);
    let mut shards: Vec<_> = vitals.iter().enumerate().collect();
    // Rows that changed places at every reload would be hard to read.
    if shards.len() > ROWS_MAX {
        shards.sort_by(|a, b| load(b.0).total_cmp(&load(a.0)));
    }
    let rows = shards.into_iter().map(|(at, shard)| {
        let load = load(at);
        html! {
            td { (at) }
            td { meter value=(format!("{load:.2}")) high="0.8" {} (format!("{:.0}%", load * 100.0)) }
            td { (shard.leaders) } td { (shard.replicas) } td { (shard.connections) }
            td { (format!("{:.1}", shard.log_bytes as f64 / 1e6)) }
        }
    });
    let columns = ["Shard", "Load", "Leaders", "Replicas", "Connections", "Logs, MB"];
    html! { section #shards { (table("This node's shards", &columns, rows)) } }
}

fn groups(findings: &Findings) -> Markup {
    let rows = findings.groups.iter().map(|group| {
        let mut lags: Vec<_> = group.lags.iter().collect();
        lags.sort_by_key(|(_, lag)| Reverse((lag.unwrap_or(0), lag.is_none())));
        let lags = lags.into_iter().map(|(topic, lag)| {
            html! { (name(topic)) ": " (lag.map_or("unknown".into(), |lag| lag.to_string())) }
        });
        html! {
            td { (name(&group.name)) } td { (group.kind) } td { (group.state) }
            td { (group.coordinator) }
            td { (few(group.clients.iter().map(|client| name(client)))) }
            td { @if group.has_unknown_lag() { span.bad { "at least " } } (group.known_lag()) }
            td { (few(lags)) }
        }
    });
    let columns =
        ["Group", "Protocol", "State", "Coordinator", "Members", "Lag in records", "Lag by topic"];
    html! {
        section #groups {
            (table("Groups", &columns, rows))
            @for failure in &findings.failures { p.bad { "Groups and lags are incomplete: " (name(failure)) } }
        }
    }
}

fn transactions(image: &Image, vitals: &[Vitals], findings: &Findings) -> Markup {
    let held = vitals.iter().flat_map(|shard| &shard.held_back);
    let mut held: Vec<_> =
        held.filter_map(|it| Some((it, &*image.topics.get(&it.partition.topic)?.name))).collect();
    held.sort_by_key(|(it, _)| Reverse(it.age));
    let rows = held.iter().map(|&(it, topic)| {
        let readers = findings.groups.iter().filter(|group| group.lags.contains_key(topic));
        let readers: Vec<_> = readers.map(|group| name(&group.name)).collect();
        html! {
            td { (name(topic)) "-" (it.partition.index) } td { (it.producer_id) } td { (it.first) }
            td { (it.age.as_secs()) } td { (it.records) } td { (few(readers.into_iter())) }
        }
    });
    let title = "Open transactions in this node's partitions";
    let columns = [
        "Partition",
        "Producer id",
        "First offset",
        "Age, s",
        "Records held back",
        "Groups that read it",
    ];
    html! { @if !held.is_empty() { section #transactions { (table(title, &columns, rows)) } } }
}

fn topics(image: &Image, verdict: &Verdict, lags: &Lags) -> Markup {
    let topics = image.topics.values().map(|topic| {
        let name = |index| (topic.name.to_string(), index);
        let worst = verdict.troubles.range(name(0)..=name(i32::MAX)).map(|(_, &kind)| kind).min();
        let id = |index| PartitionId { topic: topic.id, index };
        (topic, worst, lags.range(id(0)..=id(i32::MAX)).map(|(_, lag)| lag).sum::<u64>())
    });
    let mut topics: Vec<_> = topics.collect();
    topics.sort_by_key(|&(topic, worst, lag)| {
        (rank(worst), Reverse(lag), topic_names::is_internal(&topic.name), &topic.name)
    });
    let rows = topics.into_iter().map(|(topic, worst, lag)| {
        let mut led = BTreeMap::<NodeId, usize>::new();
        topic
            .partitions
            .iter()
            .filter_map(|p| p.leader)
            .for_each(|id| *led.entry(id).or_default() += 1);
        let mut led = Vec::from_iter(led);
        led.sort_by_key(|&(_, count)| Reverse(count));
        let leaders = led.iter().map(|(node, count)| html! { (node) span.note { " ×" (count) } });
        let sum = |of: fn(&Partition) -> usize| topic.partitions.iter().map(of).sum::<usize>();
        html! {
            td { a href={ "?topic=" (topic.name) } { (name(&topic.name)) } }
            td { (condition(worst)) } td { (topic.partitions.len()) } td { (few(leaders)) }
            td { (sum(|p| p.isr.len())) " of " (sum(|p| p.replicas.len())) }
            td { (lag) }
        }
    });
    let columns = ["Topic", "State", "Partitions", "Leaders", "Replicas in sync", "Follower lag"];
    html! { section #topics { (table("Topics", &columns, rows)) } }
}

fn partitions(topic: &Topic, verdict: &Verdict, lags: &Lags) -> Markup {
    let partitions = (0..).zip(&topic.partitions).map(|(index, partition)| {
        let trouble = verdict.troubles.get(&(topic.name.to_string(), index)).copied();
        let lag = lags.get(&PartitionId { topic: topic.id, index }).copied().unwrap_or(0);
        (index, partition, trouble, lag)
    });
    let mut partitions: Vec<_> = partitions.collect();
    partitions.sort_by_key(|&(.., trouble, lag)| (rank(trouble), Reverse(lag)));
    let rows = partitions.into_iter().map(|(index, partition, trouble, lag)| {
        html! {
            td { (index) } td { (condition(trouble)) }
            td { (nodes(partition.leader.as_slice())) }
            td { (nodes(&partition.replicas)) } td { (nodes(&partition.isr)) }
            td { (lag) }
        }
    });
    let columns = ["Partition", "State", "Leader", "Replicas", "ISR", "Follower lag"];
    html! {
        section #partitions {
            (table(&format!("Topic {}", topic.name), &columns, rows))
            p { a href="?" { "All topics" } }
        }
    }
}

//! The live page. It is made whole on the server and reloads itself, so it needs no script.

use std::collections::BTreeMap;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Watch;
use super::chart::chart;
use super::history::{History, Point};
use super::survey::Findings;
use crate::config::host_and_port;
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{BrokerStatus, Image, Partition, Topic, topic_names};
use crate::shard::{Shard, Vitals};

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

impl Watch {
    pub(super) async fn page(&self, view: &View) -> Result<String> {
        let (vitals, findings) =
            (self.ask_shards(Shard::vitals).await?, self.whole_cluster().await);
        let (image, me) = (self.state().image.clone(), self.config.node_id);
        let history = self.history.lock().expect("its holders do not panic").clone();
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
                        (verdict(self.unreadiness(), &image))
                        span.note { "version " (env!("CARGO_PKG_VERSION")) }
                        @if view.is_paused { a href={ "?" (query) } { "Resume" } }
                        @else { a href={ "?" (query) "paused" } { "Pause" } }
                    }
                    @if self.config.is_broker {
                        .pair { (charts(&history)) }
                        .pair { (brokers(&image, me)) (shards(&vitals, history.back())) }
                        (groups(&findings))
                        @match chosen {
                            Some(topic) => (partitions(topic, lags)),
                            None => (topics(&image, lags)),
                        }
                    } @else {
                        p { "This node is only a controller. A broker's page shows the cluster." }
                    }
                }
            }
        };
        Ok(page.into_string())
    }
}

/// The worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    Offline,
    UnderMinIsr,
    UnderReplicated,
    Healthy,
}

impl Condition {
    fn of(partition: &Partition) -> Self {
        match partition.isr.len() {
            _ if partition.leader.is_none() => Self::Offline,
            size if size < partition.min_isr.into() => Self::UnderMinIsr,
            size if size < partition.replication_factor() => Self::UnderReplicated,
            _ => Self::Healthy,
        }
    }

    fn worst<'a>(partitions: impl IntoIterator<Item = &'a Partition>) -> Self {
        partitions.into_iter().map(Self::of).min().unwrap_or(Self::Healthy)
    }

    fn show(self) -> Markup {
        match self {
            Self::Offline => html! { span.bad { "offline" } },
            Self::UnderMinIsr => html! { span.bad { "under min ISR" } },
            Self::UnderReplicated => html! { span.bad { "under-replicated" } },
            Self::Healthy => html! { span.good { "healthy" } },
        }
    }
}

fn verdict(unreadiness: Option<&str>, image: &Image) -> Markup {
    let worst = Condition::worst(image.partitions().map(|(_, partition)| partition));
    html! {
        span #verdict {
            @match unreadiness {
                Some(reason) => span.bad { (reason) },
                None => (worst.show()),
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

/// A user's text: short, without control characters, and unable to turn its neighbours around.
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

fn brokers(image: &Image, me: NodeId) -> Markup {
    let mut counts = BTreeMap::<NodeId, [usize; 3]>::new();
    for (_, partition) in image.partitions() {
        for node in &partition.replicas {
            let [leaders, replicas, behind] = counts.entry(*node).or_default();
            *leaders += usize::from(partition.leader == Some(*node));
            *replicas += 1;
            *behind += usize::from(!partition.isr.contains(node));
        }
    }
    let rows = image.brokers.values().map(|broker| {
        let [leaders, replicas, behind] = counts.get(&broker.id).copied().unwrap_or_default();
        html! {
            td { (broker.id) @if broker.id == me { span.note { " (this)" } } }
            td {
                @match broker.status {
                    BrokerStatus::Active => span.good { "up" },
                    BrokerStatus::ShuttingDown => span.bad { "stopping" },
                    BrokerStatus::Fenced => span.bad { "down" },
                }
            }
            td { @if let Some(at) = broker.endpoints.first() { (name(&host_and_port(&at.host, at.port))) } }
            td { (name(broker.rack.as_deref().unwrap_or("–"))) }
            td { (leaders) } td { (replicas) } td.bad[behind > 0] { (behind) }
        }
    });
    let columns = ["Id", "State", "Address", "Rack", "Leaders", "Replicas", "Out of sync"];
    html! { section #brokers { (table("Brokers", &columns, rows)) } }
}

fn shards(vitals: &[Vitals], latest: Option<&Point>) -> Markup {
    let rows = vitals.iter().enumerate().map(|(at, shard)| {
        let load = latest.and_then(|point| point.loads.get(at)).copied().unwrap_or(0.0);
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
        let lags = group.lags.iter().map(|(topic, lag)| {
            html! { (name(topic)) ": " (lag.map_or("unknown".into(), |lag| lag.to_string())) }
        });
        html! {
            td { (name(&group.name)) } td { (group.state) } td { (group.coordinator) }
            td { (few(group.clients.iter().map(|client| name(client)))) }
            td { (few(lags)) }
        }
    });
    let columns = ["Group", "State", "Coordinator", "Members", "Lag in records"];
    html! {
        section #groups {
            (table("Groups", &columns, rows))
            @for failure in &findings.failures { p.bad { "Groups and lags are incomplete: " (name(failure)) } }
        }
    }
}

fn topics(image: &Image, lags: &Lags) -> Markup {
    let mut topics: Vec<_> =
        image.topics.values().map(|topic| (Condition::worst(&topic.partitions), topic)).collect();
    topics
        .sort_by_key(|&(worst, topic)| (worst, topic_names::is_internal(&topic.name), &topic.name));
    let rows = topics.into_iter().map(|(worst, topic)| {
        let mut led = BTreeMap::<NodeId, usize>::new();
        topic
            .partitions
            .iter()
            .filter_map(|p| p.leader)
            .for_each(|id| *led.entry(id).or_default() += 1);
        let leaders = led.iter().map(|(node, count)| html! { (node) span.note { " ×" (count) } });
        let sum = |of: fn(&Partition) -> usize| topic.partitions.iter().map(of).sum::<usize>();
        let ids = PartitionId { topic: topic.id, index: 0 }..=PartitionId {
            topic: topic.id,
            index: i32::MAX,
        };
        html! {
            td { a href={ "?topic=" (topic.name) } { (name(&topic.name)) } }
            td { (worst.show()) } td { (topic.partitions.len()) } td { (few(leaders)) }
            td { (sum(|p| p.isr.len())) " of " (sum(|p| p.replicas.len())) }
            td { (lags.range(ids).map(|(_, lag)| lag).sum::<u64>()) }
        }
    });
    let columns = ["Topic", "State", "Partitions", "Leaders", "Replicas in sync", "Follower lag"];
    html! { section #topics { (table("Topics", &columns, rows)) } }
}

fn partitions(topic: &Topic, lags: &Lags) -> Markup {
    let mut partitions: Vec<_> = (0..).zip(&topic.partitions).collect();
    partitions.sort_by_key(|(_, partition)| Condition::of(partition));
    let rows = partitions.into_iter().map(|(index, partition)| {
        html! {
            td { (index) } td { (Condition::of(partition).show()) }
            td { (nodes(partition.leader.as_slice())) }
            td { (nodes(&partition.replicas)) } td { (nodes(&partition.isr)) }
            td { (lags.get(&PartitionId { topic: topic.id, index }).unwrap_or(&0)) }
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

//! `corelane cluster` with no subcommand: is the cluster well, and if not, which node is to blame?

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::Common;
use super::layout::{Layout, Placed};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::Client;
use crate::client::nodes::{Controller, Quorum};
use crate::wire::lag::{self, Lags};

/// Many of the leader's heartbeats.
const VOTER_SILENCE_MS_MAX: i64 = 3000;
/// JSON lists them all.
const PARTITIONS_SHOWN: usize = 20;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// A broker is slow if acknowledgements wait this long for it alone, on average
    #[arg(long, value_name = "MS", default_value_t = 100)]
    slow_ms: u32,
}

#[derive(Serialize)]
struct Report {
    cluster_id: String,
    healthy: bool,
    problems: Vec<String>,
    active_controller: Option<i32>,
    nodes: Vec<Node>,
    partitions: usize,
    reassignments: usize,
    troubled_partitions: Vec<Trouble>,
}

#[derive(Default, Serialize)]
struct Node {
    id: i32,
    address: Option<String>,
    rack: Option<String>,
    /// `up`, `fenced` or `unreachable`.
    broker: Option<&'static str>,
    /// `active`, `voter`, `down` or `waiting`.
    controller: Option<&'static str>,
    replicas: usize,
    leaders: usize,
    out_of_sync: usize,
    records_behind: u64,
    /// `None` if nothing was written lately that waited for it.
    holds_acks_ms: Option<f64>,
    holds_acks_ms_max: Option<f64>,
}

#[derive(Serialize)]
struct Trouble {
    topic: String,
    partition: i32,
    trouble: &'static str,
    leader: Option<i32>,
    replicas: Vec<i32>,
    isr: Vec<i32>,
}

const TROUBLES: [(&str, &str); 3] = [
    ("offline", "have no leader"),
    ("under-min-isr", "are below min.insync.replicas and refuse acks=all"),
    ("under-replicated", "have replicas out of sync"),
];

pub fn run(args: &Args) -> Result<()> {
    let report = examine(&mut args.common.connect()?, args.slow_ms)?;
    if args.common.json { tool::print_json(&report) } else { report.print() }?;
    ensure!(report.healthy, "the cluster is unhealthy: {}", report.problems[0]);
    Ok(())
}

fn examine(client: &mut Client, slow_ms: u32) -> Result<Report> {
    let (layout, mut problems) = (Layout::read(client)?, Vec::new());
    let troubled_partitions = troubles(client, &layout)?;
    let quorum = client.quorum().inspect_err(|error| problems.push(error.to_string())).ok();
    let mut nodes = brokers(client, &layout, &mut problems);
    if let Some(quorum) = &quorum {
        quorum.controllers.iter().for_each(|it| add_controller(&mut nodes, it, quorum));
    }
    for node in nodes.values() {
        let id = node.id;
        if node.controller == Some("down") {
            problems.push(format!("controller {id} does not answer the active controller"));
        }
        if let Some(ms) = node.holds_acks_ms.filter(|&ms| ms >= slow_ms.into()) {
            problems
                .push(format!("broker {id} holds back acknowledgements by {ms:.0} ms on average"));
        }
    }
    for (kind, words) in TROUBLES {
        let count = troubled_partitions.iter().filter(|it| it.trouble == kind).count();
        problems.extend((count > 0).then(|| format!("{count} partition(s) {words}")));
    }
    Ok(Report {
        healthy: problems.is_empty(),
        problems,
        active_controller: quorum.map(|quorum| quorum.leader),
        nodes: nodes.into_values().collect(),
        partitions: layout.partitions.len(),
        reassignments: layout.partitions.values().filter(|it| it.ongoing.is_some()).count(),
        troubled_partitions,
        cluster_id: layout.cluster_id,
    })
}

fn brokers(client: &Client, layout: &Layout, problems: &mut Vec<String>) -> BTreeMap<i32, Node> {
    // All at once, so that frozen brokers cost one timeout together.
    let answers: Vec<_> = thread::scope(|scope| {
        let ask = |id| scope.spawn(move || client.lags(id));
        let asked: Vec<_> =
            layout.brokers.iter().map(|b| (!b.is_fenced).then(|| ask(b.id))).collect();
        asked.into_iter().map(|it| it.map(|it| it.join().expect("a panic aborts"))).collect()
    });
    let (mut nodes, mut lags) = (BTreeMap::new(), Lags::new());
    for (broker, answer) in layout.brokers.iter().zip(answers) {
        let (id, address, rack) = (broker.id, Some(broker.address.clone()), broker.rack.clone());
        let state = match answer {
            Some(Ok(own)) => {
                lag::merge(&mut lags, own);
                "up"
            }
            Some(Err(error)) => {
                problems.push(format!("broker {id} does not answer: {error}"));
                "unreachable"
            }
            None => {
                problems.push(format!("broker {id} is fenced: it is down, or cut off"));
                "fenced"
            }
        };
        nodes.insert(id, Node { id, address, rack, broker: Some(state), ..Node::default() });
    }
    for node in nodes.values_mut() {
        let lag = lags.get(&node.id).copied().unwrap_or_default();
        node.records_behind = lag.records_behind;
        node.holds_acks_ms = lag.held_us.checked_div(lag.samples).map(|us| us as f64 / 1000.0);
        node.holds_acks_ms_max = node.holds_acks_ms.map(|_| lag.held_us_max as f64 / 1000.0);
    }
    for Placed { state, .. } in layout.partitions.values() {
        for &id in &state.replicas {
            nodes.entry(id).and_modify(|node| {
                node.replicas += 1;
                node.leaders += usize::from(state.leader == Some(id));
                node.out_of_sync += usize::from(!state.isr.contains(&id));
            });
        }
    }
    nodes
}

fn add_controller(nodes: &mut BTreeMap<i32, Node>, controller: &Controller, quorum: &Quorum) {
    let (id, address) = (controller.id, controller.address.clone());
    let node = nodes.entry(id).or_insert(Node { id, address, ..Node::default() });
    node.controller.get_or_insert(match controller.silence_ms {
        _ if !controller.is_voter => "waiting",
        _ if id == quorum.leader => "active",
        Some(..VOTER_SILENCE_MS_MAX) => "voter",
        _ => "down",
    });
}

/// The worst first, and users' topics before the many partitions of internal ones. A replica that a
/// reassignment is still copying is no trouble.
fn troubles(client: &mut Client, layout: &Layout) -> Result<Vec<Trouble>> {
    let is_short = |placed: &Placed| placed.state.isr.len() < placed.original().len();
    let short: Vec<_> = layout.partitions.iter().filter(|(_, placed)| is_short(placed)).collect();
    let topics: BTreeSet<_> = short.iter().map(|((topic, _), _)| &topic[..]).collect();
    let settings = client.topic_settings(&Vec::from_iter(topics))?;
    let min_isr = |topic: &str| settings.get(topic)?.get("min.insync.replicas")?.value.parse().ok();
    let describe = |((topic, partition), placed): (&(String, i32), &Placed)| {
        let state = &placed.state;
        let rank = match state.leader {
            None => 0,
            Some(_) if Some(state.isr.len()) < min_isr(topic) => 1,
            Some(_) => 2,
        };
        let (topic, replicas, isr) = (topic.clone(), state.replicas.clone(), state.isr.clone());
        let (partition, trouble, leader) = (*partition, TROUBLES[rank].0, state.leader);
        ((rank, placed.is_internal), Trouble { topic, partition, trouble, leader, replicas, isr })
    };
    let mut ranked: Vec<_> = short.into_iter().map(describe).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, trouble)| trouble).collect())
}

impl Report {
    fn print(&self) -> Result<()> {
        let controller = self.active_controller.map_or("none".to_owned(), |id| id.to_string());
        tool::print(&format!(
            "Cluster {}: active controller {controller}, {} partition(s), {} moving\n\n",
            self.cluster_id, self.partitions, self.reassignments
        ))?;
        let mut nodes = Table::new(&[
            "NODE",
            "ADDRESS",
            "RACK",
            "BROKER",
            "CONTROLLER",
            "REPLICAS",
            "LEADERS",
            "OUT-OF-SYNC",
            "BEHIND",
            "HOLDS-ACKS",
        ]);
        for it in &self.nodes {
            let held = it.holds_acks_ms.zip(it.holds_acks_ms_max);
            let held = held.map(|(mean, max)| format!("{mean:.1} ms (max {max:.0})"));
            nodes.push(json!([
                it.id,
                it.address,
                it.rack,
                it.broker,
                it.controller,
                it.replicas,
                it.leaders,
                it.out_of_sync,
                it.records_behind,
                held
            ]));
        }
        nodes.print(false)?;
        let mut troubles =
            Table::new(&["TOPIC", "PARTITION", "TROUBLE", "LEADER", "REPLICAS", "ISR"]);
        for it in self.troubled_partitions.iter().take(PARTITIONS_SHOWN) {
            troubles.push(json!([
                it.topic,
                it.partition,
                it.trouble,
                it.leader,
                it.replicas,
                it.isr
            ]));
        }
        tool::print(if self.troubled_partitions.is_empty() { "" } else { "\n" })?;
        troubles.print(false)?;
        if let more @ 1.. = self.troubled_partitions.len().saturating_sub(PARTITIONS_SHOWN) {
            tool::print(&format!("and {more} more, which --json lists\n"))?;
        }
        let problems: String = self.problems.iter().map(|it| format!("- {it}\n")).collect();
        let verdict = if self.healthy { "Healthy." } else { "Unhealthy:" };
        tool::print(&format!("\n{verdict}\n{problems}"))
    }
}

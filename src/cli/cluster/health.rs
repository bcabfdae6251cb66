//! `corelane cluster` with no subcommand: is the cluster well, and if not, which node is to blame?

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use anyhow::{Result, ensure};
use kafka_protocol::ResponseError::RequestTimedOut;
use serde::Serialize;
use serde_json::json;

use super::Common;
use super::layout::{Layout, PartitionPlacement};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::health::{self, BrokerState, Facts, Replication, Verdict};
use crate::client::nodes::{Broker, Controller, Quorum, broker_report};
use crate::client::{Client, Partition};
use crate::metadata::BalancerStatus;
use crate::wire::lag::Lags;

/// The text report lists at most this many partitions. JSON lists them all.
const PARTITIONS_SHOWN: usize = 20;
const BALANCER_MOVES_SHOWN: usize = 5;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// A broker is slow if acknowledgements wait this long for it alone, on average
    #[arg(long, value_name = "MS", default_value_t = health::SLOW_MS)]
    slow_ms: u32,
}

#[derive(Serialize)]
struct Report {
    cluster_id: String,
    healthy: bool,
    problems: Vec<String>,
    warnings: Vec<String>,
    active_controller: Option<i32>,
    nodes: Vec<Node>,
    partitions: usize,
    reassignments: usize,
    /// `None` while it is off.
    balancer: Option<BalancerStatus>,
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

pub fn run(args: &Args) -> Result<()> {
    let report = examine(&mut args.common.connect()?, args.slow_ms)?;
    if args.common.json { tool::print_json(&report) } else { report.print() }?;
    ensure!(report.healthy, "the cluster is unhealthy: {}", report.problems[0]);
    Ok(())
}

fn examine(client: &mut Client, slow_ms: u32) -> Result<Report> {
    let layout = Layout::read(client)?;
    let min_isrs = min_isrs(client, &layout)?;
    let (quorum, brokers) = (client.node_admin().quorum(), broker_states(client, &layout));
    let down_voters = match &quorum {
        Ok(quorum) => {
            let down = quorum.controllers.iter().filter(|it| role(it, quorum) == "down");
            Ok(down.map(|it| it.id).collect())
        }
        Err(error) if error.code() == Some(RequestTimedOut) => Err(health::NO_CONTROLLER.into()),
        Err(error) => Err(error.to_string()),
    };
    let partitions = layout.partitions.iter().map(|((topic, index), placed)| {
        let replication = Replication {
            leader: placed.state.leader,
            in_sync: placed.state.isr.len(),
            replication_factor: placed.original().len(),
            min_isr: min_isrs.get(topic).copied().unwrap_or(1),
        };
        (&topic[..], *index, replication)
    });
    let verdict = Verdict::of(Facts { down_voters, brokers: &brokers, partitions, slow_ms });

    let mut nodes = broker_rows(&layout, &brokers, &verdict.lags);
    if let Ok(quorum) = &quorum {
        for controller in &quorum.controllers {
            let (id, address) = (controller.id, controller.address.clone());
            let node = nodes.entry(id).or_insert(Node { id, address, ..Node::default() });
            node.controller.get_or_insert(role(controller, quorum));
        }
    }
    let up = brokers.iter().find(|(_, state)| matches!(state, BrokerState::Up(_)));
    Ok(Report {
        balancer: up.and_then(|(&id, _)| client.node_admin().balancer_status(id).ok()?),
        healthy: verdict.problems.is_empty(),
        troubled_partitions: troubles(&layout, &verdict),
        problems: verdict.problems.into_iter().map(|problem| problem.text).collect(),
        warnings: verdict.warnings,
        active_controller: quorum.ok().map(|quorum| quorum.leader),
        nodes: nodes.into_values().collect(),
        partitions: layout.partitions.len(),
        reassignments: layout.partitions.values().filter(|it| it.ongoing.is_some()).count(),
        cluster_id: layout.cluster_id,
    })
}

/// `min.insync.replicas` of each topic that has an under-replicated partition.
fn min_isrs(client: &mut Client, layout: &Layout) -> Result<BTreeMap<String, usize>> {
    let short = layout.partitions.iter().filter(|(_, it)| it.state.isr.len() < it.original().len());
    let topics: BTreeSet<_> = short.map(|((topic, _), _)| &topic[..]).collect();
    let topics = client.topic_admin().topic_settings(&Vec::from_iter(topics))?.into_iter();
    let min_isrs = topics.filter_map(|(topic, settings)| {
        Some((topic, settings.get("min.insync.replicas")?.value.parse().ok()?))
    });
    Ok(min_isrs.collect())
}

/// Asks all at once, so that frozen brokers cost one timeout together.
fn broker_states(client: &Client, layout: &Layout) -> BTreeMap<i32, BrokerState> {
    let ask = |broker: &Broker| match broker.is_fenced {
        true => BrokerState::Fenced,
        false => client.open(broker.id).and_then(|mut it| broker_report(&mut it)).into(),
    };
    thread::scope(|scope| {
        let asked = layout.brokers.iter().map(|it| (it.id, scope.spawn(move || ask(it))));
        let asked: Vec<_> = asked.collect();
        asked.into_iter().map(|(id, it)| (id, it.join().expect("a panic aborts"))).collect()
    })
}

fn broker_rows(
    layout: &Layout,
    states: &BTreeMap<i32, BrokerState>,
    lags: &Lags,
) -> BTreeMap<i32, Node> {
    let mut nodes = BTreeMap::new();
    for Broker { id, address, rack, .. } in layout.brokers.iter().cloned() {
        let lag = lags.get(&id).copied().unwrap_or_default();
        let node = Node {
            id,
            address: Some(address),
            rack,
            broker: Some(states[&id].name()),
            records_behind: lag.records_behind,
            holds_acks_ms: lag.held_ms(),
            holds_acks_ms_max: lag.held_ms().map(|_| lag.held_us_max as f64 / 1000.0),
            ..Node::default()
        };
        nodes.insert(id, node);
    }
    for PartitionPlacement { state, .. } in layout.partitions.values() {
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

fn role(controller: &Controller, quorum: &Quorum) -> &'static str {
    match controller.id {
        _ if !controller.is_voter => "waiting",
        id if id == quorum.leader => "active",
        _ if health::is_voter_down(controller.silence_ms) => "down",
        _ => "voter",
    }
}

/// The worst first, and users' topics before the many partitions of internal ones.
fn troubles(layout: &Layout, verdict: &Verdict) -> Vec<Trouble> {
    let known = verdict.troubles.iter().filter_map(|(name, &kind)| {
        layout.partitions.get(name).map(|placed| (name.clone(), kind, placed))
    });
    let mut ranked: Vec<_> = known.collect();
    ranked.sort_by_key(|(_, kind, placed)| (*kind, placed.is_internal));
    let troubles = ranked.into_iter().map(|((topic, partition), kind, placed)| {
        let Partition { leader, replicas, isr, .. } = placed.state.clone();
        Trouble { topic, partition, trouble: kind.name(), leader, replicas, isr }
    });
    troubles.collect()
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
        self.balancer.iter().try_for_each(print_balancer)?;
        let remarks = self.problems.iter().chain(&self.warnings);
        let remarks: String = remarks.map(|it| format!("- {it}\n")).collect();
        let verdict = match (self.healthy, self.warnings.is_empty()) {
            (true, true) => "Healthy.",
            (true, false) => "Healthy, but:",
            (false, _) => "Unhealthy:",
        };
        tool::print(&format!("\n{verdict}\n{remarks}"))
    }
}

fn print_balancer(status: &BalancerStatus) -> Result<()> {
    let (label, lines) = match status.moving.is_empty() {
        true => ("moved", &status.recent),
        false => ("moving", &status.moving),
    };
    let lines = lines.iter().take(BALANCER_MOVES_SHOWN).map(|line| format!("  {label} {line}\n"));
    tool::print(&format!("\nBalancer: {}\n{}", status.state, String::from_iter(lines)))
}

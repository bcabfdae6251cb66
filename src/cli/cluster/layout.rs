//! Where a cluster's partitions are, and the moves that would put them elsewhere.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

use super::balance::{self, Goal};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::admin::PATIENCE;
use crate::client::moves::Ongoing;
use crate::client::nodes::Broker;
use crate::client::{Backoff, Client, Partition, PartitionName};

pub struct Layout {
    pub cluster_id: String,
    pub brokers: Vec<Broker>,
    pub partitions: BTreeMap<PartitionName, PartitionPlacement>,
}

pub struct PartitionPlacement {
    pub state: Partition,
    pub is_internal: bool,
    pub ongoing: Option<Ongoing>,
}

impl PartitionPlacement {
    /// Its replicas before any reassignment that is under way.
    pub fn original(&self) -> Vec<i32> {
        self.all_but(self.ongoing.as_ref().map_or(&[], |ongoing| &ongoing.adding))
    }

    /// Its replicas once any reassignment that is under way has finished.
    pub fn target(&self) -> Vec<i32> {
        self.all_but(self.ongoing.as_ref().map_or(&[], |ongoing| &ongoing.removing))
    }

    fn all_but(&self, left_out: &[i32]) -> Vec<i32> {
        let replicas = self.ongoing.as_ref().map_or(&self.state.replicas, |it| &it.replicas);
        replicas.iter().copied().filter(|id| !left_out.contains(id)).collect()
    }
}

#[derive(Serialize)]
pub struct Move {
    #[serde(skip)]
    pub name: PartitionName,
    topic: String,
    partition: i32,
    pub from: Vec<i32>,
    pub to: Vec<i32>,
    /// The size of one replica.
    pub bytes: u64,
}

impl Move {
    pub fn new_replicas(&self) -> impl Iterator<Item = i32> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    pub fn bytes_to_copy(&self) -> u64 {
        self.bytes * self.new_replicas().count() as u64
    }
}

/// A broker's counts before and after.
#[derive(Serialize)]
struct Load {
    broker: i32,
    rack: Option<String>,
    replicas: [usize; 2],
    leaders: [usize; 2],
}

#[derive(Serialize)]
pub struct Plan {
    pub moves: Vec<Move>,
    brokers: Vec<Load>,
    /// Partitions whose first replica should lead once the plan is done.
    #[serde(skip)]
    pub elections: Vec<PartitionName>,
    leader_changes: usize,
    bytes_to_copy: u64,
    pub executed: bool,
}

impl Layout {
    pub fn read(client: &mut Client) -> Result<Self> {
        let (cluster_id, brokers) = client.node_admin().brokers()?;
        // A move may begin or end meanwhile, so its own list of replicas is the one that counts.
        let mut ongoing = client.partition_admin().reassignments()?;
        let topics = Backoff::new(PATIENCE).retry(|| client.topics())?;
        ongoing.append(&mut client.partition_admin().reassignments()?);
        let mut partitions = BTreeMap::new();
        for topic in topics {
            for state in topic.partitions {
                let name = (topic.name.clone(), state.index);
                let ongoing = ongoing.remove(&name);
                partitions.insert(
                    name,
                    PartitionPlacement { state, is_internal: topic.is_internal, ongoing },
                );
            }
        }
        Ok(Self { cluster_id, brokers, partitions })
    }

    /// A goal that may use every running broker, and changes nothing else.
    pub fn goal(&self) -> Goal {
        Goal {
            racks: self.brokers.iter().map(|broker| (broker.id, broker.rack.clone())).collect(),
            open: self.brokers.iter().filter(|it| !it.is_fenced).map(|it| it.id).collect(),
            leaving: None,
            replication_factor: None,
        }
    }

    /// Moves that are under way count as decided, and are part of the plan.
    pub fn plan(&self, client: &mut Client, goal: &Goal) -> Plan {
        let mut topics = BTreeMap::new();
        let assign = |((topic, _), placed): (&PartitionName, &PartitionPlacement)| {
            let next = topics.len();
            (*topics.entry(topic.clone()).or_insert(next), placed.target())
        };
        let targets = balance::plan(&self.partitions.iter().map(assign).collect::<Vec<_>>(), goal);
        let sizes = sizes(client, self.goal().open);

        let load = |broker: &Broker| {
            let rack = broker.rack.clone();
            (broker.id, Load { broker: broker.id, rack, replicas: [0; 2], leaders: [0; 2] })
        };
        let mut loads: BTreeMap<_, _> = self.brokers.iter().map(load).collect();
        let (mut moves, mut elections, mut leader_changes) = (Vec::new(), Vec::new(), 0);
        for ((name, placed), to) in self.partitions.iter().zip(targets) {
            let (from, leader) = (placed.original(), placed.state.leader);
            let is_move = from != to || placed.ongoing.is_some();
            let is_elected = (is_move || goal.leaving.is_none()) && goal.open.contains(&to[0]);
            let next_leader = if is_elected { Some(to[0]) } else { leader };
            for (when, replicas, leader) in [(0, &from, leader), (1, &to, next_leader)] {
                for &id in replicas {
                    loads.entry(id).and_modify(|load| {
                        load.replicas[when] += 1;
                        load.leaders[when] += usize::from(leader == Some(id));
                    });
                }
            }
            elections.extend(is_elected.then(|| name.clone()));
            leader_changes += usize::from(next_leader != leader);
            if is_move {
                let held = sizes.values().filter_map(|of_broker| of_broker.get(name));
                let (bytes, (topic, partition)) = (held.copied().max().unwrap_or(0), name.clone());
                moves.push(Move { name: name.clone(), topic, partition, from, to, bytes });
            }
        }
        Plan {
            bytes_to_copy: moves.iter().map(Move::bytes_to_copy).sum(),
            leader_changes,
            brokers: loads.into_values().collect(),
            moves,
            elections,
            executed: false,
        }
    }
}

/// Sizes only inform the operator, so a broker that does not answer is left out.
pub fn sizes(
    client: &mut Client,
    brokers: impl IntoIterator<Item = i32>,
) -> BTreeMap<i32, BTreeMap<PartitionName, u64>> {
    brokers
        .into_iter()
        .filter_map(|id| Some((id, client.partition_admin().replica_sizes(id).ok()?)))
        .collect()
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.moves.is_empty() && self.leader_changes == 0
    }

    pub fn print(&self) -> Result<()> {
        let mut moves = Table::new(&["TOPIC", "PARTITION", "FROM", "TO", "COPIES"]);
        for it in &self.moves {
            let copies =
                it.new_replicas().next().map(|_| HumanBytes(it.bytes_to_copy()).to_string());
            moves.push(json!([it.topic, it.partition, it.from, it.to, copies]));
        }
        moves.print(false)?;
        tool::print(if self.moves.is_empty() { "" } else { "\n" })?;
        let mut brokers = Table::new(&["BROKER", "RACK", "REPLICAS", "LEADERS"]);
        let change = |[old, new]: [usize; 2]| format!("{old} -> {new}");
        for it in &self.brokers {
            brokers.push(json!([it.broker, it.rack, change(it.replicas), change(it.leaders)]));
        }
        brokers.print(false)?;
        let copies: usize = self.moves.iter().map(|it| it.new_replicas().count()).sum();
        let (bytes, leaders) = (HumanBytes(self.bytes_to_copy), self.leader_changes);
        tool::print(&format!(
            "\n{copies} replica(s) to copy ({bytes}), {leaders} leader(s) to change.\n"
        ))
    }
}

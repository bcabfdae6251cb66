//! Asks the planner for moves, and shows them.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

use super::layout::Layout;
use super::survey::Survey;
use crate::balance::{self, Change, Goal, Scope};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::{Client, PartitionName};
use crate::ids::NodeId;
use crate::metadata::MoveReason;

/// What a plan is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Rebalance {
        replication_factor: Option<usize>,
    },
    /// Only the replicas of this broker move.
    Decommission(i32),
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
    /// `None` for a move that was under way already.
    reason: Option<MoveReason>,
}

impl Move {
    pub fn new_replicas(&self) -> impl Iterator<Item = i32> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    pub fn bytes_to_copy(&self) -> u64 {
        self.bytes * self.new_replicas().count() as u64
    }
}

/// A move within brokers: of one replica between directories, or of a partition between lanes.
#[derive(Serialize)]
pub struct LocalMove<Place> {
    topic: String,
    partition: i32,
    /// For a lane, the preferred leader.
    pub broker: i32,
    from: Place,
    pub to: Place,
    bytes: u64,
    reason: MoveReason,
}

impl<Place> LocalMove<Place> {
    pub fn name(&self) -> PartitionName {
        (self.topic.clone(), self.partition)
    }
}

/// What a broker carries before and after.
#[derive(Default, Serialize)]
struct BrokerLoad {
    broker: i32,
    rack: Option<String>,
    replicas: [usize; 2],
    leaders: [usize; 2],
    bytes: [u64; 2],
    /// What it stores from producers and leaders, and what it sends to consumers.
    bytes_per_second: [u64; 2],
}

#[derive(Default, Serialize)]
pub struct Plan {
    pub moves: Vec<Move>,
    pub directory_moves: Vec<LocalMove<String>>,
    pub lane_moves: Vec<LocalMove<u32>>,
    brokers: Vec<BrokerLoad>,
    /// Partitions whose first replica should lead once the plan is done.
    #[serde(skip)]
    pub elections: Vec<PartitionName>,
    leader_changes: usize,
    /// Between brokers.
    bytes_to_copy: u64,
    pub executed: bool,
}

fn numbers(nodes: &[NodeId]) -> Vec<i32> {
    nodes.iter().map(|node| node.0).collect()
}

impl Plan {
    /// Moves that are under way count as decided, and are part of the plan.
    pub fn new(client: &mut Client, layout: &Layout, purpose: Purpose) -> Self {
        let (scope, replication_factor, leaving) = match purpose {
            Purpose::Rebalance { replication_factor } => {
                (Scope::Everything, replication_factor, None)
            }
            Purpose::Decommission(id) => (Scope::UnwantedReplicas, None, Some(id)),
        };
        let Survey { cluster, tolerances } = Survey::take(client, layout, leaving);
        let goal = Goal {
            scope,
            replication_factor,
            evens_leaders: true,
            is_attended: true,
            tolerances,
            steps_max: usize::MAX,
        };
        let mut plan = Self::default();
        let targets = plan.sort_moves(layout, &cluster, balance::plan(&cluster, &goal));
        plan.add_targets(layout, &cluster, targets, leaving.is_none());
        plan.bytes_to_copy = plan.moves.iter().map(Move::bytes_to_copy).sum();
        plan
    }

    /// Keeps the moves within brokers, and returns each partition's replicas with their reason.
    fn sort_moves(
        &mut self,
        layout: &Layout,
        cluster: &balance::Cluster,
        moves: Vec<balance::Move>,
    ) -> Vec<(Vec<i32>, Option<MoveReason>)> {
        let names: Vec<_> = layout.partitions.keys().collect();
        let mut targets: Vec<_> =
            cluster.partitions.iter().map(|it| (numbers(&it.replicas), None)).collect();
        for balance::Move { partition: at, change, reason } in moves {
            let ((topic, partition), bytes) =
                (names[at].clone(), cluster.partitions[at].load.bytes);
            match change {
                Change::Replicas { to, .. } => targets[at] = (numbers(&to), Some(reason)),
                Change::Directory { broker, from, to } => {
                    let directories = &cluster.brokers[&broker].directories;
                    let [from, to] = [from, to].map(|index| directories[index].path.clone());
                    let broker = broker.0;
                    let local = LocalMove { topic, partition, broker, from, to, bytes, reason };
                    self.directory_moves.push(local);
                }
                Change::Lane { from, to } => {
                    let (broker, from, to) = (targets[at].0[0], from.0, to.0);
                    let local = LocalMove { topic, partition, broker, from, to, bytes, reason };
                    self.lane_moves.push(local);
                }
            }
        }
        targets
    }

    fn add_targets(
        &mut self,
        layout: &Layout,
        cluster: &balance::Cluster,
        targets: Vec<(Vec<i32>, Option<MoveReason>)>,
        elects_all: bool,
    ) {
        let loads = layout.brokers.iter().map(|it| {
            (it.id, BrokerLoad { broker: it.id, rack: it.rack.clone(), ..BrokerLoad::default() })
        });
        let mut loads: BTreeMap<_, _> = loads.collect();
        let is_open = |id| cluster.brokers.get(&NodeId(id)).is_some_and(|it| it.is_open);
        let partitions = layout.partitions.iter().zip(&cluster.partitions);
        for (((name, placed), planned), (to, reason)) in partitions.zip(targets) {
            let (from, leader, load) = (placed.original(), placed.state.leader, planned.load);
            let is_move = from != to || placed.ongoing.is_some();
            let is_elected = (is_move || elects_all) && is_open(to[0]);
            let next_leader = if is_elected { Some(to[0]) } else { leader };
            for (when, replicas, leader) in [(0, &from, leader), (1, &to, next_leader)] {
                for &id in replicas {
                    let (Some(sum), leads) = (loads.get_mut(&id), leader == Some(id)) else {
                        continue;
                    };
                    sum.replicas[when] += 1;
                    sum.leaders[when] += usize::from(leads);
                    sum.bytes[when] += load.bytes;
                    sum.bytes_per_second[when] +=
                        load.write_rate + u64::from(leads) * load.read_rate;
                }
            }
            self.elections.extend(is_elected.then(|| name.clone()));
            self.leader_changes += usize::from(next_leader != leader);
            if is_move {
                let ((topic, partition), name, bytes) = (name.clone(), name.clone(), load.bytes);
                self.moves.push(Move { name, topic, partition, from, to, bytes, reason });
            }
        }
        self.brokers = loads.into_values().collect();
    }

    pub fn is_empty(&self) -> bool {
        let local_moves = self.directory_moves.len() + self.lane_moves.len();
        self.moves.len() + local_moves + self.leader_changes == 0
    }

    pub fn print(&self) -> Result<()> {
        self.print_moves()?;
        let mut brokers =
            Table::new(&["BROKER", "RACK", "REPLICAS", "LEADERS", "BYTES", "BYTES-PER-SECOND"]);
        for it in &self.brokers {
            let counts = [it.replicas, it.leaders].map(|[old, new]| format!("{old} -> {new}"));
            let sizes = [it.bytes, it.bytes_per_second].map(|it| it.map(HumanBytes));
            let sizes = sizes.map(|[old, new]| format!("{old} -> {new}"));
            brokers.push(json!([it.broker, it.rack, counts[0], counts[1], sizes[0], sizes[1]]));
        }
        brokers.print(false)?;
        let copies: usize = self.moves.iter().map(|it| it.new_replicas().count()).sum();
        let (bytes, leaders) = (HumanBytes(self.bytes_to_copy), self.leader_changes);
        let local = match (self.directory_moves.len(), self.lane_moves.len()) {
            (0, 0) => String::new(),
            (disks, lanes) => format!(", {disks} move(s) between disks, {lanes} between shards"),
        };
        tool::print(&format!(
            "\n{copies} replica(s) to copy ({bytes}), {leaders} leader(s) to change{local}.\n"
        ))
    }

    fn print_moves(&self) -> Result<()> {
        let mut rows = Vec::new();
        for it in &self.moves {
            let copies =
                it.new_replicas().next().map(|_| HumanBytes(it.bytes_to_copy()).to_string());
            let why = it.reason.map_or("it is under way".into(), |reason| reason.to_string());
            rows.push(json!([it.topic, it.partition, it.from, it.to, copies, why]));
        }
        for it in &self.directory_moves {
            let [from, to] = [&it.from, &it.to].map(|path| format!("{}:{path}", it.broker));
            let (copies, why) = (HumanBytes(it.bytes).to_string(), it.reason.to_string());
            rows.push(json!([it.topic, it.partition, from, to, copies, why]));
        }
        for it in &self.lane_moves {
            let [from, to] = [it.from, it.to].map(|lane| format!("lane {lane}"));
            rows.push(json!([it.topic, it.partition, from, to, null, it.reason.to_string()]));
        }
        let gap = if rows.is_empty() { "" } else { "\n" };
        let mut table = Table::new(&["TOPIC", "PARTITION", "FROM", "TO", "COPIES", "WHY"]);
        rows.into_iter().for_each(|row| table.push(row));
        table.print(false)?;
        tool::print(gap)
    }
}

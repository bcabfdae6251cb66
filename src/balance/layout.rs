//! Where everything is while a plan is being made, and why it has moved.

use std::collections::{BTreeMap, BTreeSet};

use super::space::{Disk, Space};
use super::spread::Shift;
use super::{Change, Cluster, Goal, Mobility, Move, Partition};
use crate::ids::NodeId;
use crate::metadata::MoveReason;

/// Repairs are urgent and quick to plan, so even a short plan may have this many.
const REPAIRS_MIN: usize = 1000;

/// What a broker is counted for. A leader changes only by the order of replicas, which copies
/// nothing.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Replica,
    Leader,
}

/// The partitions for which one broker has the role.
#[derive(Default)]
pub struct Holdings {
    pub count: usize,
    pub by_topic: BTreeMap<usize, BTreeSet<usize>>,
}

impl Holdings {
    pub fn of_topic(&self, topic: usize) -> usize {
        self.by_topic.get(&topic).map_or(0, BTreeSet::len)
    }

    pub fn partitions(&self) -> impl Iterator<Item = usize> {
        self.by_topic.values().flatten().copied()
    }
}

pub struct Layout<'a> {
    pub cluster: &'a Cluster,
    pub goal: &'a Goal,
    pub space: Space,
    /// The brokers that may be given replicas.
    pub open: Vec<NodeId>,
    /// The same number for brokers of the same rack.
    racks: BTreeMap<NodeId, usize>,
    replicas: Vec<Vec<NodeId>>,
    /// Why each partition's replicas first changed.
    reasons: Vec<Option<MoveReason>>,
    directory_reasons: BTreeMap<(usize, NodeId), MoveReason>,
    role: Role,
    holdings: BTreeMap<NodeId, Holdings>,
    steps: usize,
}

impl<'a> Layout<'a> {
    pub fn new(cluster: &'a Cluster, goal: &'a Goal) -> Self {
        let Cluster { brokers, partitions } = cluster;
        let number = |rack: &Option<String>| {
            brokers.values().take_while(|other| other.rack != *rack).count()
        };
        let mut layout = Self {
            cluster,
            goal,
            space: Space::new(cluster, goal),
            open: brokers.iter().filter(|(_, it)| it.is_open).map(|(&id, _)| id).collect(),
            racks: brokers.iter().map(|(&id, it)| (id, number(&it.rack))).collect(),
            replicas: partitions.iter().map(|it| it.replicas.clone()).collect(),
            reasons: vec![None; partitions.len()],
            directory_reasons: BTreeMap::new(),
            role: Role::Replica,
            holdings: BTreeMap::new(),
            steps: 0,
        };
        layout.count();
        layout
    }

    /// Makes [`Self::holdings`] and [`Self::shift`] refer to `role`.
    pub fn turn_to(&mut self, role: Role) {
        if std::mem::replace(&mut self.role, role) != role {
            self.count();
        }
    }

    fn count(&mut self) {
        self.holdings = self.open.iter().map(|&id| (id, Holdings::default())).collect();
        for partition in 0..self.replicas.len() {
            for rank in 0..self.holders(partition).len() {
                self.give(self.replicas[partition][rank], partition);
            }
        }
    }

    /// The brokers that have the role for the partition.
    pub fn holders(&self, partition: usize) -> &[NodeId] {
        let replicas = &self.replicas[partition];
        if self.role == Role::Leader { &replicas[..1] } else { replicas }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn holdings(&self, broker: NodeId) -> &Holdings {
        &self.holdings[&broker]
    }

    /// The partition as it was before the plan.
    pub fn before(&self, partition: usize) -> &'a Partition {
        &self.cluster.partitions[partition]
    }

    pub fn replicas(&self, partition: usize) -> &[NodeId] {
        &self.replicas[partition]
    }

    pub fn has_steps_left(&self) -> bool {
        self.steps < self.goal.steps_max
    }

    pub fn has_repairs_left(&self) -> bool {
        self.steps < self.goal.steps_max.max(REPAIRS_MIN)
    }

    pub fn count_step(&mut self) {
        self.steps += 1;
    }

    pub fn why_unwanted(&self, partition: usize, broker: NodeId) -> Option<MoveReason> {
        self.before(partition).unwanted.iter().find(|it| it.0 == broker).map(|it| it.1)
    }

    /// How many of the partition's wanted replicas, other than `except`, are in `broker`'s rack.
    pub fn rack_mates(&self, partition: usize, broker: NodeId, except: Option<NodeId>) -> usize {
        let is_mate = |&&other: &&NodeId| {
            Some(other) != except
                && self.racks.get(&other) == self.racks.get(&broker)
                && self.why_unwanted(partition, other).is_none()
        };
        self.replicas[partition].iter().filter(is_mate).count()
    }

    pub fn may_join(&self, partition: usize, broker: NodeId) -> bool {
        !self.replicas[partition].contains(&broker)
            && self.why_unwanted(partition, broker).is_none()
    }

    /// Whether a replica can move without using fewer racks.
    pub fn keeps_racks(&self, (partition, from, to): Shift<NodeId>) -> bool {
        let mates = |broker| self.rack_mates(partition, broker, Some(from));
        mates(to) <= mates(from)
    }

    /// Whether a shift may be made only to even something out.
    pub fn may_even(&self, shift @ (partition, from, to): Shift<NodeId>) -> bool {
        let before = self.before(partition);
        match self.role {
            Role::Leader => {
                self.replicas[partition].contains(&to)
                    && self.why_unwanted(partition, to).is_none()
                    && (before.mobility == Mobility::Everything || self.is_free(shift))
            }
            Role::Replica => {
                self.may_join(partition, to)
                    && (before.mobility >= Mobility::Brokers || !before.replicas.contains(&from))
                    && !before.has_left.contains(&to)
                    && self.keeps_racks(shift)
                    && {
                        let fill_max = self.space.fill_max_for_evening(partition, from);
                        self.space.has_room(to, before.load.bytes, fill_max)
                    }
            }
        }
    }

    /// Whether a shift costs nothing, because it only redirects a move that is already planned.
    pub fn is_free(&self, (partition, from, to): Shift<NodeId>) -> bool {
        let before = &self.before(partition).replicas;
        match self.role {
            Role::Leader => *before != self.replicas[partition],
            Role::Replica => !before.contains(&from) || before.contains(&to),
        }
    }

    pub fn shift(&mut self, (partition, from, to): Shift<NodeId>, reason: MoveReason) {
        let replicas = &mut self.replicas[partition];
        if self.role == Role::Leader {
            replicas.sort_by_key(|&broker| broker != to);
        } else {
            replicas.iter_mut().filter(|broker| **broker == from).for_each(|broker| *broker = to);
            self.space.remove(partition, self.before(partition).load.bytes, from);
            self.find_disk(partition, to);
        }
        self.take(from, partition);
        self.give(to, partition);
        self.note(partition, reason);
    }

    pub fn add_replica(&mut self, partition: usize, broker: NodeId, reason: MoveReason) {
        self.replicas[partition].push(broker);
        self.find_disk(partition, broker);
        self.give(broker, partition);
        self.note(partition, reason);
    }

    pub fn remove_replica(&mut self, partition: usize, broker: NodeId, reason: MoveReason) {
        self.replicas[partition].retain(|&other| other != broker);
        self.space.remove(partition, self.before(partition).load.bytes, broker);
        self.take(broker, partition);
        self.note(partition, reason);
    }

    /// Moves a replica to another disk of its broker.
    pub fn change_disk(&mut self, partition: usize, to: Disk, reason: MoveReason) {
        let bytes = self.before(partition).load.bytes;
        self.space.remove(partition, bytes, to.0);
        self.space.add(partition, bytes, to);
        self.directory_reasons.entry((partition, to.0)).or_insert(reason);
        self.count_step();
    }

    /// A replica that the plan returns to its broker is still on its old disk.
    fn find_disk(&mut self, partition: usize, broker: NodeId) {
        let Partition { load, directories, .. } = self.before(partition);
        let old = directories.iter().copied().find(|disk| disk.0 == broker);
        if let Some(disk) = old.or_else(|| Some(self.space.emptiest(broker, load.bytes)?.0)) {
            self.space.add(partition, load.bytes, disk);
        }
    }

    fn note(&mut self, partition: usize, reason: MoveReason) {
        let is_moved = self.replicas[partition] != self.before(partition).replicas;
        self.reasons[partition] = self.reasons[partition].or(Some(reason)).filter(|_| is_moved);
        self.count_step();
    }

    fn give(&mut self, broker: NodeId, partition: usize) {
        let (topic, holdings) = self.entry(broker, partition);
        holdings.count += 1;
        holdings.by_topic.entry(topic).or_default().insert(partition);
    }

    fn take(&mut self, broker: NodeId, partition: usize) {
        let (topic, holdings) = self.entry(broker, partition);
        holdings.count -= 1;
        holdings.by_topic.entry(topic).or_default().remove(&partition);
    }

    fn entry(&mut self, broker: NodeId, partition: usize) -> (usize, &mut Holdings) {
        (self.before(partition).topic, self.holdings.entry(broker).or_default())
    }

    pub fn moves(&self) -> Vec<Move> {
        let of_replicas = self.reasons.iter().enumerate().filter_map(|(partition, &reason)| {
            let (from, to) = (&self.before(partition).replicas, &self.replicas[partition]);
            let reason = reason?;
            let change = Change::Replicas { from: from.clone(), to: to.clone() };
            Some(Move { partition, change, reason })
        });
        let of_disks =
            self.directory_reasons.iter().filter_map(|(&(partition, broker), &reason)| {
                let &(_, from) =
                    self.before(partition).directories.iter().find(|it| it.0 == broker)?;
                let (_, to) = self.space.disk_of(partition, broker).filter(|it| it.1 != from)?;
                Some(Move { partition, change: Change::Directory { broker, from, to }, reason })
            });
        of_replicas.chain(of_disks).collect()
    }
}

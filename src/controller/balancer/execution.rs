//! Carries out a plan, a few copies at a time, and watches over the reassignments that it began.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::history::History;
use super::loads::Loads;
use super::survey::{mobility_of, target_of};
use crate::balance::{Change, Mobility};
use crate::config::BalancerConfig;
use crate::controller::reassignment::{original_to_return_to, with_target};
use crate::controller::{Draft, lanes};
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{
    AutomaticMove, Image, Load, LoadReport, MoveReason, Reassignment, Topic, TopicSubset,
};

/// How many replicas are copied to one broker, or between its disks, at a time.
const COPIES_MAX: usize = 4;

pub(super) struct Step {
    pub id: PartitionId,
    pub change: Change,
    pub reason: MoveReason,
}

/// A reassignment that this controller or an earlier one began.
pub(super) struct OwnMove {
    pub id: PartitionId,
    pub reassignment: Reassignment,
    pub automatic: AutomaticMove,
}

impl OwnMove {
    pub fn new_replicas(&self) -> impl Iterator<Item = NodeId> {
        let Reassignment { original, target, .. } = &self.reassignment;
        target.iter().copied().filter(|node| !original.contains(node))
    }

    pub fn describe(&self, image: &Image) -> String {
        let Reassignment { original, target, .. } = &self.reassignment;
        line(image, self.id, &replica_change(original, target), self.automatic.reason)
    }

    /// Returns the partition to its original replicas, unless that would lose records.
    pub fn call_off(&self, draft: &mut Draft, why: &str) {
        let current = draft.image().partition(self.id).expect("it was just listed");
        if let Ok(original) = original_to_return_to(current)
            && original != self.reassignment.target
        {
            let next = with_target(current, original, Some(self.automatic));
            draft.change_partition(self.id, next, &format!("the balancer's move is off: {why}"));
        }
    }

    /// Lets the new replicas keep up with producers that have become faster.
    pub fn allow_for(&self, draft: &mut Draft, write_rate: u64) {
        if write_rate > self.automatic.write_allowance {
            let mut next = draft.image().partition(self.id).expect("it was just listed").clone();
            let automatic = Some(automatic(self.automatic.reason, write_rate));
            next.reassignment =
                Some(Box::new(Reassignment { automatic, ..self.reassignment.clone() }));
            draft.change_partition(self.id, next, "its copy must keep up with faster producers");
        }
    }
}

/// The allowance has a quarter to spare, so that it seldom has to be raised.
fn automatic(reason: MoveReason, write_rate: u64) -> AutomaticMove {
    AutomaticMove { reason, write_allowance: write_rate.saturating_add(write_rate / 4) }
}

/// The emptiest disk, unless every disk has room for a new replica and the broker may choose.
fn disk_to_name(report: &LoadReport, bytes: u64, config: &BalancerConfig) -> Option<u16> {
    let disks = (0..).zip(&report.directories);
    let fills = disks.filter_map(|(index, disk)| Some((index, disk.fill_with(bytes)?)));
    let is_any_tight = fills.clone().any(|(_, fill)| fill > config.tolerances.fill_target());
    let emptiest = fills.clone().min_by(|a, b| a.1.total_cmp(&b.1))?;
    (is_any_tight && fills.count() > 1).then_some(emptiest.0)
}

fn line(image: &Image, id: PartitionId, what: &str, reason: MoveReason) -> String {
    format!("{}-{}: {what}: {reason}", image.topics[&id.topic].name, id.index)
}

fn replica_change(from: &[NodeId], to: &[NodeId]) -> String {
    let ids = |nodes: &[NodeId]| Vec::from_iter(nodes.iter().map(|node| node.0));
    format!("replicas {:?} -> {:?}", ids(from), ids(to))
}

#[derive(Default)]
pub(super) struct Execution {
    /// The steps of the plan that have not begun, in order.
    pub waiting: Vec<Step>,
    /// For each broker, the moves between its disks that the answer to its next report asks for.
    orders: BTreeMap<NodeId, Vec<(PartitionId, u16)>>,
    /// The brokers whose last answer asked for any.
    ordered: BTreeSet<NodeId>,
    moving: TopicSubset,
}

/// What is on its way to one broker.
#[derive(Clone, Copy, Default)]
struct Incoming {
    copies: usize,
    bytes: u64,
}

enum Verdict {
    Begin,
    Wait,
    /// The cluster has changed since the step was planned.
    Drop,
}

impl Execution {
    pub fn own_moves(&mut self, image: &Image) -> Vec<OwnMove> {
        let is_moving = |topic: &Topic| topic.partitions.iter().any(|p| p.reassignment.is_some());
        let topics = self.moving.of(image, is_moving);
        let own = topics.into_iter().flat_map(|it| it.partitions_by_id()).filter_map(|(id, it)| {
            let reassignment = it.reassignment.as_deref()?;
            Some(OwnMove {
                id,
                automatic: reassignment.automatic?,
                reassignment: reassignment.clone(),
            })
        });
        own.collect()
    }

    pub fn take_orders(&mut self, broker: NodeId) -> Vec<(PartitionId, u16)> {
        let orders = self.orders.remove(&broker).unwrap_or_default();
        match orders.is_empty() {
            true => self.ordered.remove(&broker),
            false => self.ordered.insert(broker),
        };
        orders
    }

    /// Whether replicas are moving between the broker's disks, or are about to.
    pub fn has_disk_moves(&self, broker: NodeId, loads: &Loads) -> bool {
        self.orders.contains_key(&broker) || self.is_copying_locally(broker, loads)
    }

    fn is_copying_locally(&self, broker: NodeId, loads: &Loads) -> bool {
        self.ordered.contains(&broker)
            || loads.report_of(broker).is_some_and(|report| report.is_moving_replicas)
    }

    /// Forgets every step that has not begun.
    pub fn abandon(&mut self) {
        *self = Self { moving: std::mem::take(&mut self.moving), ..Self::default() };
    }

    /// Begins the steps for which there is room now.
    pub fn advance(
        &mut self,
        draft: &mut Draft,
        (config, loads, history): (&BalancerConfig, &Loads, &mut History),
        now: Instant,
    ) {
        let bytes_of = |id| loads.of(id).map_or(0, |it| it.latest.bytes);
        let mut incoming = BTreeMap::<NodeId, Incoming>::new();
        let expect = |incoming: &mut BTreeMap<_, Incoming>, node, id| {
            let Incoming { copies, bytes } = incoming.entry(node).or_default();
            (*copies, *bytes) = (*copies + 1, bytes.saturating_add(bytes_of(id)));
        };
        for own in self.own_moves(draft.image()) {
            own.new_replicas().for_each(|node| expect(&mut incoming, node, own.id));
        }
        let mut held_up = BTreeSet::new();
        for step in std::mem::take(&mut self.waiting) {
            let verdict = match held_up.contains(&step.id) {
                true => Verdict::Wait,
                false => self.judge(draft.image(), &step, (config, loads), &incoming),
            };
            match verdict {
                Verdict::Drop => {}
                Verdict::Wait => {
                    held_up.insert(step.id);
                    self.waiting.push(step);
                }
                Verdict::Begin => {
                    step.takers().for_each(|node| expect(&mut incoming, node, step.id));
                    if let Some(what) = self.begin(draft, &step, (config, loads)) {
                        let line = line(draft.image(), step.id, &what, step.reason);
                        history.note_move((step.id, &step.change, step.reason), line, now);
                    }
                }
            }
        }
    }

    fn judge(
        &self,
        image: &Image,
        step: &Step,
        (config, loads): (&BalancerConfig, &Loads),
        incoming: &BTreeMap<NodeId, Incoming>,
    ) -> Verdict {
        let Some(current) = image.partition(step.id) else { return Verdict::Drop };
        let (mobility, is_repair) = (mobility_of(current), step.reason.is_repair());
        if mobility == Mobility::Nothing {
            return Verdict::Drop;
        }
        if !is_repair && (current.reassignment.is_some() || current.is_draining()) {
            return Verdict::Wait;
        }
        let bytes = loads.of(step.id).map_or(0, |it| it.latest.bytes);
        let limit = config.tolerances.fill_max();
        let incoming = |node| incoming.get(&node).copied().unwrap_or_default();
        let disks = |node| loads.report_of(node).map_or(&[][..], |report| &report.directories);
        let fits = |node, index: usize| {
            let added = bytes.saturating_add(incoming(node).bytes);
            disks(node).get(index).and_then(|it| it.fill_with(added)).is_some_and(|it| it <= limit)
        };
        let has_room = |node| (0..disks(node).len()).any(|index| fits(node, index));
        let (is_valid, is_busy) = match step.change {
            Change::Replicas { ref from, .. } => (
                from == target_of(current)
                    && step.takers().all(|node| image.is_active(node) && has_room(node)),
                step.takers().any(|node| incoming(node).copies >= COPIES_MAX),
            ),
            Change::Directory { broker, to, .. } => (
                current.replicas.contains(&broker) && fits(broker, to),
                self.is_copying_locally(broker, loads)
                    || self.orders.get(&broker).is_some_and(|it| it.len() >= COPIES_MAX),
            ),
            Change::Lane { from, .. } => (from == current.lane, false),
        };
        match is_valid && (is_repair || mobility == Mobility::Everything) {
            _ if is_busy => Verdict::Wait,
            true => Verdict::Begin,
            false => Verdict::Drop,
        }
    }

    /// Returns what has begun, in words.
    fn begin(
        &mut self,
        draft: &mut Draft,
        step: &Step,
        (config, loads): (&BalancerConfig, &Loads),
    ) -> Option<String> {
        let (id, why) = (step.id, format!("the balancer moves it: {}", step.reason));
        match step.change {
            Change::Replicas { ref from, ref to } => {
                let Load { bytes, write_rate: rate, .. } =
                    loads.of(id).map(|it| it.latest).unwrap_or_default();
                for node in step.takers() {
                    if let Some(disk) = disk_to_name(loads.report_of(node)?, bytes, config) {
                        self.orders.entry(node).or_default().push((id, disk));
                    }
                }
                let current = draft.image().partition(id)?;
                let next = with_target(current, to.clone(), Some(automatic(step.reason, rate)));
                draft.change_partition(id, next, &why);
                Some(replica_change(from, to))
            }
            Change::Directory { broker, from, to } => {
                let disks = &loads.report_of(broker)?.directories;
                let (from_path, to_path) = (&disks.get(from)?.path, &disks.get(to)?.path);
                let what = format!("directory {from_path:?} -> {to_path:?} on broker {broker}");
                self.orders.entry(broker).or_default().push((id, to as u16));
                // The metadata does not change, and a draft's notes are logged only with a change.
                let name = &draft.image().topics[&id.topic].name;
                tracing::info!("{name}-{}: {what}: {why}", id.index);
                Some(what)
            }
            Change::Lane { from, to } => {
                lanes::change(draft, id, to, &why).ok()?;
                Some(format!("lane {from} -> {to}"))
            }
        }
    }
}

impl Step {
    /// The brokers that it copies the partition to.
    fn takers(&self) -> impl Iterator<Item = NodeId> {
        let (from, to) = match &self.change {
            Change::Replicas { from, to } => (&from[..], &to[..]),
            _ => Default::default(),
        };
        to.iter().copied().filter(move |node| !from.contains(node))
    }
}

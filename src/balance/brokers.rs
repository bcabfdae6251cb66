//! Evens out what brokers carry: first each weight in order of importance, and then the counts.

use super::layout::{Layout, Role};
use super::spread::{Shift, Spread, Unit};
use super::{Partition, Scope, counts};
use crate::ids::NodeId;
use crate::metadata::MoveReason;

/// Redirecting a planned move is this much cheaper than making another.
const REDIRECTION_COST: f64 = 0.1;

type Weigh = fn(&Partition) -> f64;
type Measure = (Weigh, Unit, MoveReason);

const OF_REPLICAS: &[Measure] = &[
    (replica_traffic, Unit::BytesPerSecond, MoveReason::Traffic),
    (|partition| partition.load.bytes as f64, Unit::Bytes, MoveReason::Bytes),
];
const OF_LEADERS: &[Measure] = &[(leader_traffic, Unit::BytesPerSecond, MoveReason::LeaderTraffic)];

/// Every replica stores all that is written, and any of them may come to serve the consumers.
fn replica_traffic(Partition { load, replicas, .. }: &Partition) -> f64 {
    load.write_rate as f64 + load.read_rate as f64 / replicas.len() as f64
}

pub fn leader_traffic(Partition { load, .. }: &Partition) -> f64 {
    load.write_rate as f64 + load.read_rate as f64
}

/// The weights that have been evened out so far, which later shifts must respect.
#[derive(Default)]
pub struct Evened(Vec<(Weigh, Spread<NodeId>)>);

impl Evened {
    pub fn allows(&self, layout: &Layout, shift @ (partition, from, to): Shift<NodeId>) -> bool {
        let partition = layout.before(partition);
        layout.may_even(shift)
            && self.0.iter().all(|(weigh, spread)| spread.tolerates(weigh(partition), from, to))
    }

    /// For shifts that are each allowed alone.
    pub fn allows_together(&self, layout: &Layout, shifts: &[Shift<NodeId>]) -> bool {
        self.0.iter().all(|(weigh, spread)| {
            let (mut spread, mut harm) = (spread.clone(), 0.0);
            for &(partition, from, to) in shifts {
                let weight = weigh(layout.before(partition));
                harm += spread.harm(weight, from, to);
                spread.shift(weight, from, to);
            }
            harm <= 0.0
        })
    }

    pub fn shift(&mut self, layout: &mut Layout, shift: Shift<NodeId>, reason: MoveReason) {
        let (partition, from, to) = shift;
        for (weigh, spread) in &mut self.0 {
            spread.shift(weigh(layout.before(partition)), from, to);
        }
        layout.shift(shift, reason);
    }
}

/// Below [`Scope::Everything`] it only redirects the moves that repairs have planned.
pub fn even_out(layout: &mut Layout, role: Role) {
    layout.turn_to(role);
    let (measures, by_count) = match role {
        Role::Replica => (OF_REPLICAS, MoveReason::ReplicaCount),
        Role::Leader => (OF_LEADERS, MoveReason::LeaderCount),
    };
    let (mut evened, only_free) = (Evened::default(), layout.goal.scope < Scope::Everything);
    for &(weigh, unit, reason) in measures {
        let mut spread = spread_of(layout, weigh, unit);
        while layout.has_steps_left()
            && let Some(shift @ (partition, from, to)) =
                next_shift(layout, (weigh, &spread), &evened, only_free)
        {
            spread.shift(weigh(layout.before(partition)), from, to);
            evened.shift(layout, shift, reason);
        }
        evened.0.push((weigh, spread));
    }
    counts::even_out(layout, &mut evened, true, by_count);
    if !only_free {
        counts::even_out(layout, &mut evened, false, by_count);
    }
}

fn spread_of(layout: &Layout, weigh: Weigh, unit: Unit) -> Spread<NodeId> {
    let items = layout.cluster.partitions.iter().enumerate().flat_map(|(index, partition)| {
        layout.holders(index).iter().map(move |&broker| (broker, weigh(partition)))
    });
    Spread::new(layout.open.iter().map(|&id| (id, 1.0)), items, (&layout.goal.tolerances, unit))
}

fn next_shift(
    layout: &Layout,
    (weigh, spread): (Weigh, &Spread<NodeId>),
    evened: &Evened,
    only_free: bool,
) -> Option<Shift<NodeId>> {
    let items =
        |broker| layout.holdings(broker).partitions().map(|it| (it, weigh(layout.before(it))));
    spread.next_shift(items, |shift| {
        let cost = if layout.is_free(shift) { Some(REDIRECTION_COST) } else { None };
        cost.or((!only_free).then_some(1.0)).filter(|_| evened.allows(layout, shift))
    })
}

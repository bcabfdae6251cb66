//! Evens out the traffic of each broker's shards, by giving partitions other lanes.
//!
//! A lane holds for all of a partition's replicas. So a change that helps one broker is made only
//! if it does the others much less harm.

use std::collections::BTreeMap;

use super::brokers::leader_traffic;
use super::layout::{Layout, Role};
use super::spread::{Shift, Spread, Unit};
use super::{Change, Mobility, Move};
use crate::ids::{Lane, NodeId};
use crate::metadata::MoveReason;

/// How many of the lanes that lead to one shard are tried. They differ on brokers that have
/// another number of shards.
const LANES_TRIED: usize = 8;
/// The other brokers may lose this much of what one gains.
const HARM_MAX: f64 = 0.5;

struct Shards {
    lanes: Vec<Lane>,
    /// For each broker with several shards: how many, and their traffic.
    brokers: BTreeMap<NodeId, (usize, Spread<usize>)>,
}

pub fn even_out(layout: &mut Layout) -> Vec<Move> {
    if !layout.has_steps_left() {
        return Vec::new();
    }
    layout.turn_to(Role::Replica);
    let mut shards = Shards::new(layout);
    for broker in Vec::from_iter(shards.brokers.keys().copied()) {
        while layout.has_steps_left()
            && let Some((partition, lane)) = shards.next_change(layout, broker)
        {
            shards.change(layout, partition, lane);
            layout.count_step();
        }
    }
    let moves = shards.lanes.into_iter().enumerate().filter_map(|(partition, to)| {
        let (from, reason) = (layout.before(partition).lane, MoveReason::ShardTraffic);
        (from != to).then_some(Move { partition, change: Change::Lane { from, to }, reason })
    });
    moves.collect()
}

/// Every replica stores what is written, and the leader also serves the clients.
fn weight(layout: &Layout, partition: usize, broker: NodeId) -> f64 {
    let (before, leads) = (layout.before(partition), layout.replicas(partition)[0] == broker);
    before.load.write_rate as f64 + if leads { leader_traffic(before) } else { 0.0 }
}

impl Shards {
    fn new(layout: &Layout) -> Self {
        let lanes: Vec<_> = layout.cluster.partitions.iter().map(|it| it.lane).collect();
        let brokers = layout.cluster.brokers.iter();
        let brokers =
            brokers.filter(|(_, it)| it.is_open && it.shard_count > 1).map(|(&id, it)| {
                let (count, held) = (it.shard_count, layout.holdings(id).partitions());
                let items = held.map(|it| (lanes[it].shard(count), weight(layout, it, id)));
                let tolerance = (&layout.goal.tolerances, Unit::BytesPerSecond);
                (id, (count, Spread::new((0..count).map(|shard| (shard, 1.0)), items, tolerance)))
            });
        Self { brokers: brokers.collect(), lanes }
    }

    fn next_change(&self, layout: &Layout, broker: NodeId) -> Option<(usize, Lane)> {
        let (count, spread) = &self.brokers[&broker];
        let items = |shard| {
            let held = layout.holdings(broker).partitions();
            let own = held.filter(move |&it| self.lanes[it].shard(*count) == shard);
            own.map(|it| (it, weight(layout, it, broker)))
        };
        let shift =
            spread.next_shift(items, |it| self.lane_for(layout, broker, it).map(|_| 1.0))?;
        Some((shift.0, self.lane_for(layout, broker, shift)?))
    }

    /// The lane that makes this shift on `broker`, and is best for the other replicas.
    fn lane_for(
        &self,
        layout: &Layout,
        broker: NodeId,
        (partition, from, to): Shift<usize>,
    ) -> Option<Lane> {
        if layout.before(partition).mobility < Mobility::Everything {
            return None;
        }
        let harm_to_others = |lane: Lane| -> f64 {
            let others = layout.replicas(partition).iter().filter(|&&other| other != broker);
            let harms = others.filter_map(|&other| {
                let (count, spread) = self.brokers.get(&other)?;
                let (from, to) = (self.lanes[partition].shard(*count), lane.shard(*count));
                Some(spread.harm(weight(layout, partition, other), from, to))
            });
            harms.sum()
        };
        let (count, spread) = &self.brokers[&broker];
        let lanes = (0..LANES_TRIED).map(|turn| Lane((to + turn * count) as u32));
        let scored = lanes.map(|lane| (harm_to_others(lane), lane));
        let (harm, lane) = scored.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let gain = -spread.harm(weight(layout, partition, broker), from, to);
        (harm < gain * HARM_MAX).then_some(lane)
    }

    fn change(&mut self, layout: &Layout, partition: usize, lane: Lane) {
        let old = std::mem::replace(&mut self.lanes[partition], lane);
        for &broker in layout.replicas(partition) {
            if let Some((count, spread)) = self.brokers.get_mut(&broker) {
                spread.shift(
                    weight(layout, partition, broker),
                    old.shard(*count),
                    lane.shard(*count),
                );
            }
        }
    }
}

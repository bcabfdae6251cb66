//! The moves that a cluster needs however even it is.

use std::cmp::Reverse;

use super::layout::Layout;
use super::space::Disk;
use super::{Mobility, Scope};
use crate::ids::NodeId;
use crate::metadata::MoveReason;

/// Gives each partition its replication factor, replaces unwanted replicas, and spreads the rest
/// over as many racks as it can.
pub fn make_valid(layout: &mut Layout) {
    for step in [fit_factor, replace_unwanted, spread_over_racks] {
        for partition in 0..layout.cluster.partitions.len() {
            if layout.before(partition).mobility >= Mobility::Repairs && layout.has_repairs_left() {
                step(layout, partition);
            }
        }
    }
}

fn fit_factor(layout: &mut Layout, partition: usize) {
    let Some(factor) = layout.goal.replication_factor else { return };
    while layout.replicas(partition).len() > factor {
        let surplus = most_crowded(layout, partition);
        layout.remove_replica(partition, surplus, MoveReason::ReplicationFactor);
    }
    while layout.replicas(partition).len() < factor
        && let Some(broker) = needed_replica(layout, partition, None)
    {
        layout.add_replica(partition, broker, MoveReason::ReplicationFactor);
    }
}

fn replace_unwanted(layout: &mut Layout, partition: usize) {
    for &(from, reason) in &layout.before(partition).unwanted {
        if layout.replicas(partition).contains(&from)
            && let Some(to) = needed_replica(layout, partition, Some(from))
        {
            layout.shift((partition, from, to), reason);
        }
    }
}

fn spread_over_racks(layout: &mut Layout, partition: usize) {
    let before = layout.before(partition);
    if layout.goal.scope < Scope::Everything || before.mobility < Mobility::Brokers {
        return;
    }
    loop {
        let from = most_crowded(layout, partition);
        let mates = |broker| layout.rack_mates(partition, broker, Some(from));
        let own_mates = mates(from);
        let is_better = |to| mates(to) < own_mates && layout.may_even((partition, from, to));
        let Some(to) = least_crowded(layout, partition, Some(from), is_better) else { return };
        layout.shift((partition, from, to), MoveReason::Racks);
    }
}

fn crowding(
    layout: &Layout,
    partition: usize,
    broker: NodeId,
    except: Option<NodeId>,
) -> (usize, usize, usize) {
    let holdings = layout.holdings(broker);
    let of_topic = holdings.of_topic(layout.before(partition).topic);
    (layout.rack_mates(partition, broker, except), holdings.count, of_topic)
}

/// The replica that is best moved away. A tie goes to the last one, so that the leader stays.
fn most_crowded(layout: &Layout, partition: usize) -> NodeId {
    let crowding = |&broker: &NodeId| {
        let is_unwanted = layout.why_unwanted(partition, broker).is_some();
        (is_unwanted, crowding(layout, partition, broker, Some(broker)))
    };
    layout.replicas(partition).iter().copied().max_by_key(crowding).expect("it has a replica")
}

fn least_crowded(
    layout: &Layout,
    partition: usize,
    replacing: Option<NodeId>,
    fits: impl Fn(NodeId) -> bool,
) -> Option<NodeId> {
    let open = layout.open.iter().copied().filter(|&to| layout.may_join(partition, to) && fits(to));
    open.min_by_key(|&broker| crowding(layout, partition, broker, replacing))
}

/// Where to put a replica that the partition cannot do without.
fn needed_replica(layout: &Layout, partition: usize, replacing: Option<NodeId>) -> Option<NodeId> {
    let (space, bytes) = (&layout.space, layout.before(partition).load.bytes);
    let best = |fill_max| {
        least_crowded(layout, partition, replacing, |to| space.has_room(to, bytes, fill_max))
    };
    let last_resort = layout.goal.is_attended.then_some(f64::INFINITY);
    let candidates = [space.target, space.limit].into_iter().chain(last_resort).filter_map(best);
    // Another rack counts for more than room to spare.
    candidates.min_by_key(|&to| layout.rack_mates(partition, to, replacing))
}

/// Moves replicas off each disk that is over the limit: to another disk of its broker if one has
/// room, and else to another broker.
pub fn relieve_full_disks(layout: &mut Layout) {
    for broker in layout.open.clone() {
        let disks: Vec<_> =
            layout.space.disks_of(broker).map(|(at, it)| (at, it.clone())).collect();
        for (index, disk) in disks {
            let over = disk.fill_with(0).unwrap_or(0.0) - layout.space.limit;
            if over > 0.0 {
                relieve(layout, (broker, index), disk.total_bytes as f64, over);
            }
        }
    }
}

/// `over` is the share of the disk's `total_bytes` by which it exceeds the limit.
fn relieve(layout: &mut Layout, disk: Disk, total_bytes: f64, over: f64) {
    let is_movable = |&partition: &usize| {
        let before = layout.before(partition);
        before.directories.contains(&disk) && before.mobility >= Mobility::Repairs
    };
    let held = layout.holdings(disk.0).partitions().filter(is_movable);
    let mut held: Vec<_> = held.map(|it| (layout.before(it).load.bytes, it)).collect();
    held.retain(|&(bytes, _)| bytes > 0);
    held.sort_by_key(|&it| Reverse(it));
    // If other files fill the disk, moving every replica away would not help.
    if held.iter().map(|&(bytes, _)| bytes as f64).sum::<f64>() < over * total_bytes {
        return;
    }
    while layout.has_steps_left() && !held.is_empty() {
        let over = layout.space.fill_with(disk, 0).unwrap_or(0.0) - layout.space.target;
        if over <= 0.0 {
            return;
        }
        // The smallest that is enough, or else the largest.
        let enough = held.partition_point(|&(bytes, _)| bytes as f64 >= over * total_bytes);
        let (bytes, partition) = held.remove(enough.saturating_sub(1));
        move_off(layout, partition, bytes, disk.0);
    }
}

fn move_off(layout: &mut Layout, partition: usize, bytes: u64, from: NodeId) {
    let (space, target) = (&layout.space, layout.space.target);
    let fits = |to| layout.keeps_racks((partition, from, to)) && space.has_room(to, bytes, target);
    if let Some((disk, _)) = space.emptiest(from, bytes).filter(|&(_, fill)| fill <= target) {
        layout.change_disk(partition, disk, MoveReason::DiskFull);
    } else if let Some(to) = least_crowded(layout, partition, Some(from), fits) {
        layout.shift((partition, from, to), MoveReason::DiskFull);
    }
}

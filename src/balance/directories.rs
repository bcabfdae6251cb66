//! Evens out what is written to each disk of a broker, and then how full the disks are.

use super::layout::{Layout, Role};
use super::spread::{Shift, Spread, Unit};
use super::{Mobility, Partition};
use crate::ids::NodeId;
use crate::metadata::MoveReason;

type Weigh = fn(&Partition) -> f64;

pub fn even_out(layout: &mut Layout) {
    for broker in layout.open.clone() {
        if layout.space.disks_of(broker).count() > 1 {
            layout.turn_to(Role::Replica);
            even_broker(layout, broker);
        }
    }
}

fn even_broker(layout: &mut Layout, broker: NodeId) {
    // Consumers mostly read from memory, so only writes count.
    let written: Weigh = |partition| partition.load.write_rate as f64;
    let stored: Weigh = |partition| partition.load.bytes as f64;
    let mut evened: Vec<(Weigh, Spread<usize>)> = Vec::new();
    for (weigh, unit, reason) in [
        (written, Unit::BytesPerSecond, MoveReason::DiskTraffic),
        (stored, Unit::Bytes, MoveReason::DiskBytes),
    ] {
        let capacities = layout.space.disks_of(broker).map(|(index, disk)| match unit {
            Unit::Bytes => (index, disk.total_bytes as f64),
            Unit::BytesPerSecond => (index, 1.0),
        });
        let items = placed(layout, broker).map(|(it, index)| (index, weigh(layout.before(it))));
        evened.push((weigh, Spread::new(capacities, items, (&layout.goal.tolerances, unit))));
        while layout.has_steps_left()
            && let Some((partition, from, to)) = next_shift(layout, broker, &evened)
        {
            for (weigh, spread) in &mut evened {
                spread.shift(weigh(layout.before(partition)), from, to);
            }
            layout.change_disk(partition, (broker, to), reason);
        }
    }
}

/// The broker's partitions, each with the index of its directory.
fn placed(layout: &Layout, broker: NodeId) -> impl Iterator<Item = (usize, usize)> {
    let partitions = layout.holdings(broker).partitions();
    partitions.filter_map(move |it| Some((it, layout.space.disk_of(it, broker)?.1)))
}

/// Evens out the last of the spreads, and respects the others.
fn next_shift(
    layout: &Layout,
    broker: NodeId,
    spreads: &[(Weigh, Spread<usize>)],
) -> Option<Shift<usize>> {
    let ((weigh, spread), earlier) = spreads.split_last()?;
    let items = |disk| {
        let own = placed(layout, broker).filter(move |&(_, index)| index == disk);
        own.map(|(it, _)| (it, weigh(layout.before(it))))
    };
    spread.next_shift(items, |(partition, from, to)| {
        let (before, space) = (layout.before(partition), &layout.space);
        // The broker itself chooses the disk of a new replica.
        let is_allowed = before.mobility == Mobility::Everything
            && before.replicas.contains(&broker)
            && space.fill_with((broker, to), before.load.bytes)?
                <= space.fill_max_for_evening(partition, broker)
            && earlier.iter().all(|(weigh, it)| it.tolerates(weigh(before), from, to));
        is_allowed.then_some(1.0)
    })
}

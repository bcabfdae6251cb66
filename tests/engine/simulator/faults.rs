//! Chooses each fault, its node and its time.

use std::time::{Duration, Instant};

use corelane::ids::NodeId;

use super::counts::{Activity, Fault};
use super::simulation::Simulation;
use super::stalled::stall_clients;
use super::world::{CONTROLLER, World};
use crate::sim::CLIENTS;

/// A fault that waits for some steps of a node's disk, to strike in the middle of its work.
pub struct AimedFault {
    host: usize,
    activity: Activity,
    steps_left: u32,
}

pub struct Faults {
    /// Each seed leaves some kinds out, so that the others meet each other more often.
    kinds: Vec<Fault>,
    interval_ms_max: u64,
    aimed: Option<AimedFault>,
    aimed_left: u32,
    /// Cut links, each with the time to mend them.
    pub cuts: Vec<(Instant, Vec<(NodeId, NodeId)>)>,
}

impl Faults {
    pub fn new(world: &World) -> Self {
        // These leave less to check afterwards, or little time for anything else.
        let is_drastic = |fault: Fault| {
            matches!(
                fault,
                Fault::WipedDisk | Fault::Blackout | Fault::RestoredQuorum | Fault::LongAbsence
            )
        };
        let is_chosen = |&fault: &Fault| world.one_in(3) == is_drastic(fault);
        let mut kinds: Vec<_> = Fault::ALL.iter().copied().filter(is_chosen).collect();
        kinds.push(Fault::Partition);
        kinds.extend((world.disk_count > 1).then_some(Fault::FailedDisk));
        Self {
            kinds: if world.has_only_planned_stops { vec![Fault::PlannedStop] } else { kinds },
            interval_ms_max: world.among(&[400, 900, 1500]),
            aimed: None,
            aimed_left: if world.has_only_planned_stops { 0 } else { 8 },
            cuts: Vec::new(),
        }
    }
}

impl Simulation {
    pub fn strike_at_random(&mut self) {
        let world = self.world.clone();
        world.next_fault.set(world.clock.now() + world.millis(0..self.faults.interval_ms_max));
        if world.has_only_planned_stops && !self.is_in_sync() {
            return;
        }
        self.take_backups();
        // Leaders are chosen more often, because their faults are more likely to lose records.
        let image = world.image();
        let partitions = image.topics.values().flat_map(|topic| &topic.partitions);
        let victims: Vec<_> =
            partitions.filter_map(|p| p.leader).chain(world.nodes.clone()).collect();
        let victim = world.among(&victims);
        self.strike(self.hosts.iter().position(|host| host.node == victim).unwrap(), None);
    }

    /// A host has begun some work.
    pub fn consider_aiming(&mut self, host: usize, activity: Activity) {
        let (odds, steps_max) = match activity {
            Activity::Truncation => (1, 24),
            Activity::Deletion => (5, 8),
            Activity::Transfer => (3, 30),
            Activity::Retention => (12, 12),
            Activity::Compaction => (12, 60),
        };
        let faults = &mut self.faults;
        if faults.aimed.is_none() && faults.aimed_left > 0 && self.world.one_in(odds) {
            let steps_left = self.world.draw(|random| random.u32(..steps_max));
            faults.aimed = Some(AimedFault { host, activity, steps_left });
        }
    }

    /// A host has taken a turn.
    pub fn advance_aimed_fault(&mut self, host: usize, was_disk: bool) {
        let Some(aimed) = self.faults.aimed.as_mut().filter(|a| a.host == host) else { return };
        if self.hosts[host].is_idle() || self.hosts[host].process().is_none() {
            self.faults.aimed = None;
        } else if aimed.steps_left == 0 {
            let activity = aimed.activity;
            (self.faults.aimed, self.faults.aimed_left) = (None, self.faults.aimed_left - 1);
            self.strike(host, Some(activity));
        } else {
            aimed.steps_left -= u32::from(was_disk);
        }
    }

    fn strike(&mut self, index: usize, during: Option<Activity>) {
        let world = self.world.clone();
        let fault = world.among(if during.is_some() { Fault::ALL } else { &self.faults.kinds });
        let time = world.millis(world.among(&[0..50, 50..600, 400..1000, 400..2500]));
        let flips = matches!(fault, Fault::FlippedBit | Fault::DamagedJournalEnd);
        let corrupted_node = world.corrupted_node.get().filter(|_| flips && during.is_none());
        let index =
            world.nodes.iter().position(|&node| Some(node) == corrupted_node).unwrap_or(index);
        let (host, node) = (&mut self.hosts[index], world.nodes[index]);
        let has_nothing_to_strike = match fault {
            Fault::PlannedStop => host.process().is_none(),
            Fault::PowerLoss | Fault::Blackout | Fault::WipedDisk => false,
            Fault::ControllerFailover => !world
                .depose_controller(world.among(&[Duration::ZERO, world.millis(0..1000)]), time),
            Fault::FlippedBit => !host.flip_bit(),
            Fault::DamagedJournalEnd => !host.damage_journal_end(time),
            Fault::RestoredDirectory => !host.restore(time),
            Fault::EmptyMount => !host.unmount(time),
            Fault::FailedDisk => !host.break_disk(time),
            Fault::RestoredQuorum => !world.may_restore_quorum(),
            Fault::FullDisk => false,
            _ => host.is_down(),
        };
        if has_nothing_to_strike {
            return;
        }
        tracing::info!("FAULT {fault:?} on node {node} for {time:?}, during {during:?}");
        world.counts.borrow_mut().add_fault(fault, during);
        match fault {
            Fault::Crash => host.kill(time),
            Fault::PowerLoss => host.lose_power(time),
            Fault::Blackout => {
                self.hosts.iter_mut().for_each(|host| host.lose_power(world.millis(0..600)));
                world.depose_controller(Duration::ZERO, world.millis(0..600));
            }
            Fault::WipedDisk => host.wipe(time),
            Fault::SlowDisk => host.slow_disk(time),
            Fault::Pause => host.pause(time),
            Fault::Partition => self.cut(node, time, true),
            Fault::OneWayPartition => self.cut(node, time, false),
            Fault::LostConnections => world.network.reset(node),
            Fault::StalledClients => stall_clients(&world, node, time),
            Fault::PlannedStop => host.stop(),
            Fault::FullDisk => host.fill_disk(time),
            Fault::RestoredQuorum => self.restore_quorum(time),
            Fault::ClonedNode => world.run_clone(node, time),
            Fault::LongAbsence => host.kill(world.millis(1500..4000)),
            Fault::ControllerFailover
            | Fault::FailedDisk
            | Fault::FlippedBit
            | Fault::DamagedJournalEnd
            | Fault::RestoredDirectory
            | Fault::EmptyMount => {}
        }
        if matches!(fault, Fault::RestoredDirectory | Fault::DamagedJournalEnd) && world.one_in(2) {
            // With the others down too, the node that has lost records may be the first to lead.
            let others = self.hosts.iter_mut().filter(|host| host.node != node);
            others.for_each(|host| host.kill(time + world.millis(0..600)));
            world.depose_controller(Duration::ZERO, time);
        }
        if matches!(fault, Fault::Crash | Fault::PowerLoss | Fault::Blackout) && world.one_in(4) {
            // Perhaps in the middle of the recovery.
            world.next_fault.set(world.clock.now() + time + world.millis(0..60));
        }
    }

    /// Cuts `node` off from some or all other nodes, and now and then from the clients.
    fn cut(&mut self, node: NodeId, time: Duration, is_both_ways: bool) {
        let world = &self.world;
        let (is_total, is_inbound) = (world.one_in(2), world.one_in(2));
        let others = world.nodes.iter().copied().chain([CONTROLLER]).filter(|&other| other != node);
        let mut others: Vec<_> = others.filter(|_| is_total || world.one_in(2)).collect();
        others.extend((others.is_empty() || world.one_in(6)).then_some(CLIENTS));
        let mut links = Vec::new();
        for other in others {
            links.extend((is_both_ways || is_inbound).then_some((other, node)));
            links.extend((is_both_ways || !is_inbound).then_some((node, other)));
        }
        tracing::info!("cut {:?}", links.iter().map(|(a, b)| (a.0, b.0)).collect::<Vec<_>>());
        world.network.cut(&links);
        let cuts = &mut self.faults.cuts;
        cuts.push((world.clock.now() + time, links));
        cuts.sort_by_key(|(until, _)| std::cmp::Reverse(*until));
    }
}

//! A machine: its disk, the process on it, and the pace of both.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corelane::ids::{DirectoryId, NodeId, Offset, PartitionId};
use corelane::log::{LogKey, RecoveryError, Store};
use corelane::wire::batch::batches;

use super::counts::{Activity, Event};
use super::ensure;
use super::failed_disks::{DiskChange, Member, Outage};
use super::history::State;
use super::process::{Identity, Process, Setup};
use super::world::{RESERVE_BYTES, World};
use super::{bit_flips, trace};
use crate::sim::{EVERYTHING, Executor, Hardware, MemoryDisk, ROOT, Task};

/// The longest that a task waits between being woken and being run.
const CPU_DELAY_MICROS_MAX: u64 = 40;

enum Phase {
    Down { until: Instant },
    Recovering(Task<Result<Rc<Process>, RecoveryError>>),
    Running(Rc<Process>),
}

#[derive(Clone, Copy)]
pub enum Turn {
    Start,
    Cpu,
    Disk,
}

pub struct Host {
    pub node: NodeId,
    pub disk: MemoryDisk,
    pub world: Rc<World>,
    executor: Rc<Executor>,
    phase: Phase,
    pub identity: Rc<Cell<Identity>>,
    pub backup: Option<(MemoryDisk, Identity)>,
    /// The node's own disk while it runs on an empty one, and when that is mounted again.
    pub unmounted: Option<(Instant, MemoryDisk, Rc<Cell<Identity>>)>,
    /// Its data directories that are broken, offline or not listed.
    pub outages: Vec<Outage>,
    /// Logs that the restored metadata does not know, and that must be kept.
    pub unknown_logs: Vec<String>,
    boot: u32,
    cpu_due: Option<Instant>,
    disk_due: Option<Instant>,
    paused_until: Instant,
    full_until: Option<Instant>,
    /// The longest that a step of the disk normally takes.
    disk_micros_max: u64,
    /// The same while the disk is slow, and until when it is.
    slowness: (u64, Instant),
    /// For each shard, its replicas as they were after the last step.
    seen: Vec<Vec<(LogKey, State)>>,
    /// The replicas in transit, each with the shard and the root that it has left, and its state.
    departed: BTreeMap<PartitionId, (usize, usize, State)>,
}

pub fn new_disk(world: &World) -> (MemoryDisk, Rc<Cell<Identity>>) {
    let id = || DirectoryId(uuid::Uuid::from_u128(world.draw(|random| random.u128(..))));
    let members = [(); _].map(|()| Member::new(id()));
    let (directory, change) = (members[0].id, DiskChange::None);
    let identity = Identity { directory, applied: None, is_snapshot: false, members, change };
    let disk = MemoryDisk::new(world.draw(|random| random.u64(..)));
    for root in (0..world.disk_count).filter(|_| world.disk_count > 1) {
        disk.format(&world.root_path(root));
    }
    (disk, Rc::new(identity.into()))
}

/// Shows a partition's history what its leader has appended in the last step, from offset `from`.
fn note_appends(world: &World, (store, key): (&mut Store, LogKey), id: PartitionId, from: Offset) {
    let records = store.read_hot(key, from, EVERYTHING).unwrap_or_default();
    let appended = records.parts.iter().flat_map(|part| batches(part));
    // The only copy of a log skips offsets with an empty batch after it has lost records.
    for (header, bytes) in appended.filter(|(header, _)| header.record_count() > 0) {
        world.history(id).on_append(header, bytes);
    }
}

impl Host {
    pub fn new(world: &Rc<World>, node: NodeId) -> Self {
        let ((disk, identity), now) = (new_disk(world), world.clock.now());
        Self {
            node,
            disk,
            world: world.clone(),
            executor: Rc::new(Executor::new(world.draw(|random| random.u64(..)))),
            phase: Phase::Down { until: now },
            identity,
            backup: None,
            unmounted: None,
            outages: Vec::new(),
            unknown_logs: Vec::new(),
            boot: 0,
            cpu_due: None,
            disk_due: None,
            paused_until: now,
            full_until: None,
            disk_micros_max: world.among(&[50, 300, 1500]),
            slowness: (0, now),
            seen: Vec::new(),
            departed: BTreeMap::new(),
        }
    }

    pub fn process(&self) -> Option<&Rc<Process>> {
        if let Phase::Running(process) = &self.phase { Some(process) } else { None }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.phase, Phase::Down { .. })
    }

    pub fn is_idle(&self) -> bool {
        !self.executor.is_ready() && !self.disk.is_busy()
    }

    /// The machine's next step, and when it is due.
    pub fn next_turn(&mut self, now: Instant) -> Option<(Instant, Turn)> {
        if self.full_until.take_if(|until| *until <= now).is_some() {
            self.disk.limit_bytes(u64::MAX);
        }
        self.mount_if_due(now);
        self.remedy_if_due(now);
        if let Phase::Down { until } = self.phase {
            return Some((until, Turn::Start));
        }
        let up_to = |micros| Duration::from_micros(self.world.draw(|random| random.u64(..micros)));
        if self.cpu_due.is_none() && self.executor.is_ready() {
            self.cpu_due = Some(now.max(self.paused_until) + up_to(CPU_DELAY_MICROS_MAX));
        }
        if self.disk_due.is_none() && self.disk.is_busy() {
            let (slow_micros_max, until) = self.slowness;
            self.disk_due = Some(if now < until {
                until.min(now + up_to(slow_micros_max))
            } else {
                now + up_to(self.disk_micros_max)
            });
        }
        match (self.cpu_due, self.disk_due) {
            (Some(cpu), disk) if disk.is_none_or(|disk| cpu <= disk) => Some((cpu, Turn::Cpu)),
            (_, disk) => disk.map(|disk| (disk, Turn::Disk)),
        }
    }

    /// Takes the turn and checks what came of it. Returns the work that it began, if any.
    pub fn take_turn(&mut self, turn: Turn) -> Option<Activity> {
        match turn {
            Turn::Start => self.start(),
            Turn::Disk => {
                self.disk_due = None;
                self.disk.step();
                return (self.disk.take_rewrites_begun() > 0).then_some(Activity::Compaction);
            }
            Turn::Cpu => {
                self.cpu_due = None;
                self.executor.step();
                self.check_disks();
                self.check_logged_failures();
                if let Phase::Recovering(task) = &self.phase {
                    let process = task.take()?.map_err(|error| self.on_refusal(&error)).ok()?;
                    self.seen = vec![Vec::new(); process.shards.len()];
                    self.departed.clear();
                    self.phase = Phase::Running(process);
                }
                let began = self.observe();
                if self.process()?.has_exited.get() {
                    tracing::info!("has stopped");
                    self.kill(self.world.millis(0..500));
                }
                return began;
            }
        }
        None
    }

    /// The node has refused to start, and its operator does what the message says.
    fn on_refusal(&mut self, error: &RecoveryError) {
        tracing::info!("cannot start: {error}");
        let (node, downtime) = (self.node, self.world.millis(100..300));
        match error {
            RecoveryError::Io(error) if error.kind() == ErrorKind::StorageFull => {
                self.kill(downtime)
            }
            RecoveryError::Io(_) if !self.outages.is_empty() => self.kill(downtime),
            // A journal without its first commit looks like one whose files were moved.
            RecoveryError::JournalDamaged { lsn: 0, .. } if self.world.may_be_damaged(node) => {
                self.wipe(downtime);
            }
            _ => ensure!(false, "a node recovers", "node {node}: {error}"),
        }
    }

    fn start(&mut self) {
        let (world, node) = (&self.world, self.node);
        world.network.set_dark(node, false);
        let (disk, executor) = (self.disk.clone(), self.executor.clone());
        let hardware = Hardware { node, disk, executor, tcp: world.tcp.clone() };
        // The port is open during recovery too.
        let (listener, identity) = (world.tcp.listen(node), self.identity.clone());
        let setup = Setup { hardware, listener, identity, boot: self.boot };
        self.phase = Phase::Recovering(self.executor.spawn(Process::start(world.clone(), setup)));
    }

    /// The shard only logs a failure of its own reads and rewrites, and tries again later.
    fn check_logged_failures(&self) {
        for line in trace::take_failures() {
            let is_for_room = line.contains(&ErrorKind::StorageFull.to_string());
            let has_cause =
                is_for_room || !self.outages.is_empty() || self.world.may_be_damaged(self.node);
            ensure!(has_cause, "a log can be read", "node {}: {line}", self.node);
        }
    }

    /// Shows each replica that has changed to its partition's history.
    fn observe(&mut self) -> Option<Activity> {
        let Phase::Running(process) = &self.phase else { return None };
        let (world, mut began) = (&self.world, None);
        for (shard, seen) in process.shards.iter().zip(&mut self.seen) {
            if !shard.runtime.take_has_run() {
                continue;
            }
            let (replicas, mut store) = (shard.replicas(), shard.storage.store());
            if !replicas.effects.truncations.is_empty() {
                began = Some(Activity::Truncation);
            }
            let states = || {
                replicas.iter().map(|(key, r)| {
                    (key, State::of(r, replicas.leader(key).is_some(), &store[key]))
                })
            };
            if states().eq(seen.iter().copied()) {
                continue;
            }
            let states: Vec<_> = states().collect();
            for (&(key, state), (_, replica)) in states.iter().zip(replicas.iter()) {
                let old = seen.iter().find(|(known, _)| *known == key).map(|(_, old)| *old);
                if old == Some(state) {
                    continue;
                }
                tracing::info!("{}: {state:?}", store[key].identity());
                let departed = self.departed.remove(&replica.id);
                let has_arrived = |_: &_| shard.storage.disks().offline_roots().count() == 0;
                if let Some((index, root, left)) = departed.filter(has_arrived) {
                    let kept = |it: State| (it.start, it.end, it.high_watermark);
                    ensure!(
                        kept(state) >= kept(left),
                        "a replica arrives as it has departed",
                        "{} on node {}: {left:?}",
                        store[key].identity(),
                        self.node
                    );
                    let mut counts = world.counts.borrow_mut();
                    counts.add(Event::ShardMoves, usize::from(index != shard.index));
                    counts.add(Event::DiskMoves, usize::from(root != store[key].root()));
                }
                let has_cause = !state.is_damaged || world.may_be_damaged(self.node);
                ensure!(has_cause, "only a flipped bit damages a log", "{}", store[key].identity());
                if state.is_damaged != old.is_some_and(|old| old.is_damaged) {
                    world.count(if state.is_damaged {
                        Event::DamageFound
                    } else {
                        Event::DamageGone
                    });
                }
                let is_emptied = state.end == state.start;
                let unclean = replicas.image().partition(replica.id).map(|it| it.unclean_epoch);
                // A cut that falls among damaged records goes back to the last readable one.
                let may_cut = |old: State| {
                    state.high_watermark >= old.high_watermark
                        || old.last_record_epoch < unclean
                        || old.is_damaged
                };
                ensure!(
                    old.is_none_or(may_cut) || is_emptied,
                    "only an unclean election cuts what a replica knows to be committed",
                    "{} on node {}",
                    store[key].identity(),
                    self.node
                );
                if old.is_some_and(|old| state.end < old.end) {
                    world.count(Event::Truncations);
                    began = Some(Activity::Truncation);
                } else if old.is_some_and(|old| state.start > old.start) {
                    world.count(Event::LogStartsRaised);
                    began = Some(Activity::Retention);
                }
                if let Some(old) = old.filter(|old| state.leads && state.end > old.end) {
                    note_appends(world, (&mut store, key), replica.id, old.end);
                }
                // A node that has lost journal entries cannot tell a new partition from a lost one.
                if old.is_none() && state.end > i32::MAX.into() && world.may_be_damaged(self.node) {
                    world.history(replica.id).has_lost_records = true;
                }
                let observer = (self.node, process.incarnation);
                let commits = world.history(replica.id).observe(observer, state, &store[key]);
                world.counts.borrow_mut().add(Event::Commits, commits);
            }
            for &(gone, state) in seen.iter().filter(|(old, _)| replicas.get(*old).is_none()) {
                began = Some(Activity::Deletion);
                if let Some((_, log)) = store.logs().find(|(key, _)| *key == gone) {
                    self.departed.insert(log.identity().id(), (shard.index, log.root(), state));
                    began = Some(Activity::Transfer);
                }
            }
            // A replica may be deleted as it arrives.
            let is_ours = |id| {
                replicas.image().partition(id).is_some_and(|it| it.replicas.contains(&self.node))
            };
            self.departed.retain(|&id, _| is_ours(id));
            *seen = states;
        }
        began
    }

    /// `kill -9`. It starts again after `downtime`.
    pub fn kill(&mut self, downtime: Duration) {
        let (world, now) = (&self.world, self.world.clock.now());
        for shard in self.process().iter().flat_map(|process| &process.shards) {
            let bytes = shard.storage.store().bypassed_bytes() as usize;
            world.counts.borrow_mut().add(Event::BypassedBytes, bytes);
            let calls = shard.meters.cross_shard_calls.get() as usize;
            world.counts.borrow_mut().add(Event::CrossShardCalls, calls);
        }
        world.processes.borrow_mut().remove(&self.node);
        self.executor.kill();
        world.network.close_all(self.node);
        self.disk.abandon_operations();
        self.phase = Phase::Down { until: now + downtime };
        (self.cpu_due, self.disk_due, self.paused_until) = (None, None, now);
    }

    pub fn lose_power(&mut self, downtime: Duration) {
        self.world.network.set_dark(self.node, true);
        self.kill(downtime);
        self.world.counts.borrow_mut().add(Event::UnsyncedAtPowerLoss, self.disk.lose_power());
        self.boot += 1;
    }

    pub fn wipe(&mut self, downtime: Duration) {
        self.kill(downtime);
        (self.disk, self.identity) = new_disk(&self.world);
        (self.backup, self.unmounted, self.unknown_logs, self.outages) = Default::default();
        let mut histories = self.world.histories.borrow_mut();
        let own = histories.values_mut().filter(|h| h.partition.replicas.contains(&self.node));
        own.for_each(|history| history.on_loss(self.node));
    }

    /// False if it found nothing to strike, or another node's disk is the one that gets corrupted.
    pub fn flip_bit(&mut self) -> bool {
        if self.world.corrupted_node.get().is_some_and(|node| node != self.node) {
            return false;
        }
        let copy = self.node.0 as usize % 2;
        let Some(place) = self.world.draw(|random| bit_flips::flip_bit(&self.disk, copy, random))
        else {
            return false;
        };
        tracing::info!("flipped {place}");
        let is_spare = place.contains(".idx") || place.contains("/checkpoint");
        self.world.has_corrupted_records.update(|has| has || !is_spare);
        self.world.corrupted_node.set(Some(self.node));
        // A journal is read only by a restart, and only until the next checkpoint.
        if place.contains(".journal") && !self.is_down() && self.world.one_in(2) {
            self.kill(self.world.millis(0..300));
        }
        true
    }

    pub fn fill_disk(&mut self, time: Duration) {
        let free = self.world.among(&[0, 20 << 10, RESERVE_BYTES * 3 / 4, RESERVE_BYTES + 9000]);
        self.disk.limit_bytes(self.disk.files(ROOT).values().sum::<u64>() + free);
        self.full_until = Some(self.world.clock.now() + time);
    }

    pub fn pause(&mut self, time: Duration) {
        (self.paused_until, self.cpu_due) = (self.world.clock.now() + time, None);
    }

    pub fn slow_disk(&mut self, time: Duration) {
        let step_micros_max = self.world.among(&[10_000, 100_000, 10_000_000]);
        (self.slowness, self.disk_due) = ((step_micros_max, self.world.clock.now() + time), None);
    }

    pub fn has_been_slow(&self) -> bool {
        self.slowness.0 > 0
    }

    pub fn stop(&self) {
        if let Some(process) = self.process() {
            self.executor.spawn(process.clone().stop());
        }
    }
}

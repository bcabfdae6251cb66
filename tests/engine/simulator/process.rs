//! One run of a broker: its recovery, its real shards, and its planned stop. It stands in for
//! `src/node/run.rs`.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corelane::config::NodeConfig;
use corelane::ids::{BrokerEpoch, DirectoryId, NodeId, PartitionId};
use corelane::log::{Disk, RecoveryError, TICK, recover};
use corelane::metadata::{Broker, Image, OnAnswer, Position, Registration, Request, Unanswered};
use corelane::runtime::Runtime;
use corelane::shard::MemoryPlan;
use futures_channel::mpsc;
use futures_util::StreamExt;
use futures_util::future::join_all;

use super::counts::Event;
use super::failed_disks::{DiskChange, Member};
use super::link::ControllerClient;
use super::world::{DISKS_MAX, World, rack_of};
use crate::sim::{
    ControlThread, Executor, Hardware, Listener, Shard, endpoint, ensure, start_shards,
};

const LEAVE_DEADLINE: Duration = Duration::from_secs(5);
const LINGER_MAX: Duration = Duration::from_secs(1);
const SHARD_COUNTS: [usize; 12] = [1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 4, 8];

type Delivery = Box<dyn FnOnce(&Shard)>;

/// What a data directory's identity file holds.
#[derive(Clone, Copy)]
pub struct Identity {
    pub directory: DirectoryId,
    pub applied: Option<Position>,
    pub is_snapshot: bool,
    pub members: [Member; DISKS_MAX],
    pub change: DiskChange,
}

/// What a process finds on its machine.
pub struct Setup {
    pub hardware: Hardware,
    pub listener: Listener,
    pub identity: Rc<Cell<Identity>>,
    pub boot: u32,
}

pub struct Process {
    pub world: Rc<World>,
    pub node: NodeId,
    pub incarnation: u64,
    pub shards: Vec<Rc<Shard>>,
    pub link: Rc<ControllerClient>,
    pub identity: Rc<Cell<Identity>>,
    pub has_exited: Cell<bool>,
    control: Rc<Control>,
    is_stopping: Cell<bool>,
    shards_running: Rc<Cell<usize>>,
}

/// Carries requests from the shards to the controller, and images and answers back.
#[derive(Clone)]
struct Control {
    world: Rc<World>,
    executor: Rc<Executor>,
    link: Rc<ControllerClient>,
    /// One queue for each shard, so that an answer comes behind the images that show its effect.
    deliveries: Vec<mpsc::UnboundedSender<Delivery>>,
}

impl Control {
    fn deliver(&self, shard: usize, delivery: impl FnOnce(&Shard) + 'static) {
        self.deliveries[shard].unbounded_send(Box::new(delivery)).expect("its task never ends");
    }
}

impl ControlThread for Control {
    fn submit(&self, shard: usize, request: Request, timeout: Duration, on_answer: OnAnswer) {
        let control = self.clone();
        self.executor.spawn(async move {
            let response = control.world.clock.within(timeout, control.link.ask(request)).await;
            control.deliver(shard, move |_| on_answer(response.ok_or(Unanswered)));
        });
    }

    fn image_version(&self) -> u64 {
        self.link.image_version()
    }
}

fn registration(config: &NodeConfig, identity: Identity, incarnation: u64) -> Registration {
    let Identity { directory, applied, is_snapshot, .. } = identity;
    let broker = Broker {
        id: config.node_id,
        directory,
        rack: Some(rack_of(config.node_id)),
        shard_count: config.shard_cores.len() as u32,
        endpoints: vec![endpoint(config)],
        ..Broker::default()
    };
    Registration { broker, incarnation, applied, is_snapshot, ..Registration::default() }
}

/// The shares are tiny, so that a light load fills them. The limits that would then refuse every
/// client are those of a larger shard.
fn memory_plan(world: &World) -> MemoryPlan {
    let large = MemoryPlan::new(1 << 20);
    MemoryPlan {
        active_group_bytes: large.active_group_bytes,
        idle_group_bytes: large.idle_group_bytes,
        share_partition_bytes: large.share_partition_bytes,
        share_session_bytes: large.share_session_bytes,
        connections_max: large.connections_max,
        producers_max: large.producers_max,
        key_map_bytes: world.among(&[0, large.key_map_bytes]),
        ..MemoryPlan::new(world.config.shard_memory_bytes)
    }
}

impl Process {
    pub async fn start(world: Rc<World>, setup: Setup) -> Result<Rc<Self>, RecoveryError> {
        let Setup { hardware, listener, identity, boot } = setup;
        let (node, executor) = (hardware.node, hardware.executor.clone());
        let (shard_count, incarnation) = (world.among(&SHARD_COUNTS), world.draw(|r| r.u64(..)));
        let shard_cores = (0..shard_count).collect();
        let config = Arc::new(NodeConfig { node_id: node, shard_cores, ..(*world.config).clone() });
        let (disks, boot_id, now_ms) =
            (&world.disks(&identity.get()).into(), boot.to_string(), world.clock.now_ms());
        let recovered = loop {
            match recover(&hardware.disk, disks, shard_count, incarnation, &boot_id, now_ms).await {
                // The damaged commit had created it. The operator moves it, as the message says.
                Err(RecoveryError::UnknownDirectory(path))
                    if world.has_damaged_journal_end.get() && world.may_be_damaged(node) =>
                {
                    let moved = path.with_added_extension(format!("{incarnation}.aside"));
                    hardware.disk.rename(&path, &moved).await?;
                }
                recovered => break recovered?,
            }
        };

        let mut registration = registration(&config, identity.get(), incarnation);
        registration.suspect_partitions = recovered.iter().flat_map(|r| r.suspects()).collect();
        registration.broker.disks.failed = disks.offline_ids();
        registration.disks = corelane::node::disk_contents(disks, &recovered);
        let (deliveries, queues): (_, Vec<_>) = recovered.iter().map(|_| mpsc::unbounded()).unzip();
        let link = Rc::<ControllerClient>::default();
        let control = Rc::new(Control {
            world: world.clone(),
            executor: executor.clone(),
            link: link.clone(),
            deliveries,
        });
        let plan = memory_plan(&world);
        let (shards, shards_running) = start_shards(
            (&hardware, listener),
            (config, plan),
            recovered,
            control.clone(),
            incarnation,
        );
        let process = Rc::new(Self {
            world: world.clone(),
            node,
            incarnation,
            shards,
            link,
            identity,
            has_exited: Cell::new(false),
            control,
            is_stopping: Cell::new(false),
            shards_running,
        });
        // A doubt lasts until the controller has heard of it, which may be several starts later.
        let may_have_lost_cache = world.has_lost_a_disk(node);
        process.check_recovery(&registration.suspect_partitions, boot > 0 || may_have_lost_cache);
        process.identity.update(|mut identity| {
            let is_online = |id| registration.disks.iter().any(|disk| disk.id == id);
            identity.members.iter_mut().for_each(|it| it.was_offline &= !is_online(it.id));
            Identity { change: DiskChange::None, ..identity }
        });
        for (shard, queue) in process.shards.iter().zip(queues) {
            shard.runtime.spawn(Box::pin(take_deliveries(world.clone(), shard.clone(), queue)));
            shard.runtime.spawn(Box::pin(speed_up_log_clock(world.clone(), shard.clone())));
            shard.runtime.spawn(Box::pin(audit_now_and_then(world.clone(), shard.clone())));
        }
        executor.spawn(process.clone().store_applied());
        executor.spawn(process.clone().follow_controller(registration));
        world.processes.borrow_mut().insert(node, process.clone());
        Ok(process)
    }

    fn check_recovery(&self, suspects: &[PartitionId], has_rebooted: bool) {
        tracing::info!("recovered on {} shards; {} suspect", self.shards.len(), suspects.len());
        self.world.count(Event::Recoveries);
        let has_lost_track = suspects.contains(&PartitionId::EVERY);
        if has_lost_track {
            self.world.count(Event::JournalsSalvaged);
            let has_cause = self.world.may_be_damaged(self.node);
            ensure!(has_cause, "a node recovers", "node {} has lost journal entries", self.node);
        }
        for (id, history) in self.world.histories.borrow_mut().iter_mut() {
            let is_hosted = history.partition.replicas.contains(&self.node);
            ensure!(
                !suspects.contains(id)
                    || (history.skips_syncs && has_rebooted)
                    || self.world.may_be_damaged(self.node),
                "what is stored survives a restart",
                "node {} doubts {} for no reason",
                self.node,
                history.name
            );
            if suspects.contains(id) || (has_lost_track && is_hosted) {
                history.on_loss(self.node);
            }
            // Its lane may have changed while the node was down.
            let stores: Vec<_> = self.shards.iter().map(|shard| shard.storage.store()).collect();
            let logs = stores.iter().flat_map(|store| store.logs());
            let mut logs = logs.filter(|(_, log)| log.identity().id() == *id);
            let log = logs.next();
            ensure!(logs.next().is_none(), "recovery finds one log", "{}", history.name);
            let has_offline_disk = self.shards[0].storage.disks().offline_roots().count() > 0;
            match (log, self.identity.get().change) {
                (None, DiskChange::Replaced) if is_hosted => history.on_loss(self.node),
                (None, DiskChange::Replaced | DiskChange::Unlisted) => history.on_swap(self.node),
                // It is checked when the disk is back.
                (None, DiskChange::None) if has_offline_disk => {}
                _ => history.on_recovery(self.node, log.map(|(_, log)| log.end())),
            }
        }
    }

    /// All shards stop at the same image.
    pub fn post_image(&self, image: &Arc<Image>, epoch: BrokerEpoch) {
        for index in (0..self.shards.len()).filter(|_| !self.is_stopping.get()) {
            let image = image.clone();
            self.control.deliver(index, move |shard| shard.apply_image(image, epoch));
        }
    }

    /// What SIGTERM does.
    pub async fn stop(self: Rc<Self>) {
        let world = &self.world;
        let until = async |holds: &dyn Fn() -> bool| {
            while !holds() {
                world.sleep(1..20).await;
            }
        };
        self.link.leave();
        world.clock.within(LEAVE_DEADLINE, until(&|| self.has_left())).await;
        let quiet = self.shards.iter().map(|shard| shard.until_clients_are_quiet());
        world.clock.within(LINGER_MAX, join_all(quiet)).await;
        self.is_stopping.set(true);
        (0..self.shards.len()).for_each(|index| self.control.deliver(index, Shard::stop));
        until(&|| self.shards_running.get() == 0).await;
        self.has_exited.set(true);
    }
}

/// Now and then a shard hears of an image much later than its neighbours.
async fn take_deliveries(
    world: Rc<World>,
    shard: Rc<Shard>,
    mut queue: mpsc::UnboundedReceiver<Delivery>,
) {
    while let Some(delivery) = queue.next().await {
        let is_late = world.has_faults() && world.one_in(30);
        world.sleep(if is_late { 0..300 } else { 0..1 }).await;
        delivery(&shard);
    }
}

/// Runs the clock of some shards' logs fast, because a quiet shard makes a checkpoint only every 30
/// seconds. The logs keep the later of this time and the one that their shard tells them. One
/// jump must be shorter than a repair's patience with its leader, or no long repair would end.
async fn speed_up_log_clock(world: Rc<World>, shard: Rc<Shard>) {
    let (clock, started, speed) = (&world.clock, world.clock.now(), world.among(&[1, 15, 45]));
    if speed == 1 {
        return;
    }
    loop {
        clock.sleep(2 * TICK).await;
        shard.storage.tick(started + (clock.now() - started) * speed, clock.now_ms());
    }
}

/// Reads every replica, because consumers read only from leaders, and seldom far back.
async fn audit_now_and_then(world: Rc<World>, shard: Rc<Shard>) {
    loop {
        world.sleep(0..4000).await;
        let keys: Vec<_> = shard.replicas().iter().map(|(key, _)| key).collect();
        for key in keys {
            world.audit(&shard, key).await;
        }
    }
}

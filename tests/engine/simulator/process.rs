//! One run of a broker: its recovery, its shards' standing tasks, and its planned stop.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use corelane::config::NodeConfig;
use corelane::ids::{BrokerEpoch, DirectoryId, NodeId, PartitionId};
use corelane::log::{Disk, ReadError, RecoveryError, Storage, TICK, recover};
use corelane::metadata::{Broker, Endpoint, Image, Position, Registration, Response};
use corelane::replication::CatchUpMode;
use corelane::shard::MemoryPlan;
use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;

use super::counts::{Activity, Event};
use super::ensure;
use super::link::Link;
use super::world::{RESERVE_BYTES, World};
use crate::sim::{Executor, MemoryDisk, ROOT, Shard, Task};

const ISR_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_DEADLINE: Duration = Duration::from_secs(5);

type Letter = Box<dyn FnOnce(&Shard)>;

/// What a data directory's identity file holds.
#[derive(Clone, Copy)]
pub struct Identity {
    pub directory: DirectoryId,
    pub applied: Option<Position>,
    pub is_snapshot: bool,
}

/// What a process finds on its machine.
pub struct Setup {
    pub node: NodeId,
    pub disk: MemoryDisk,
    pub executor: Rc<Executor>,
    pub identity: Rc<Cell<Identity>>,
    pub boot: u32,
}

pub struct Process {
    pub world: Rc<World>,
    pub node: NodeId,
    pub incarnation: u64,
    pub shards: Vec<Rc<Shard>>,
    pub link: Link,
    pub identity: Rc<Cell<Identity>>,
    /// What its last step began, for the faults that are aimed at it.
    pub began: Cell<Option<Activity>>,
    pub has_exited: Cell<bool>,
    mailboxes: Vec<mpsc::UnboundedSender<Letter>>,
    storages: RefCell<Vec<Task<()>>>,
}

fn registration(config: &NodeConfig, identity: Identity, incarnation: u64) -> Registration {
    let Identity { directory, applied, is_snapshot } = identity;
    let listener = config.inter_broker_listener.clone();
    let broker = Broker {
        id: config.node_id,
        directory,
        shard_count: config.shard_cores.len() as u32,
        endpoints: vec![Endpoint { listener, host: String::new(), port: 0 }],
        ..Broker::default()
    };
    Registration { broker, incarnation, suspect_partitions: Vec::new(), applied, is_snapshot }
}

impl Process {
    pub async fn start(world: Rc<World>, setup: Setup) -> Result<Rc<Self>, RecoveryError> {
        let Setup { node, disk, executor, identity, boot } = setup;
        let (shard_count, incarnation) = (world.among(&[1, 1, 2]), world.draw(|r| r.u64(..)));
        let shard_cores = (0..shard_count).collect();
        let config = Arc::new(NodeConfig { node_id: node, shard_cores, ..(*world.config).clone() });
        let (root, boot, now_ms) = (&[ROOT.into()], boot.to_string(), world.clock.now_ms());
        let recovered = loop {
            match recover(&disk, root, shard_count, incarnation, &boot, now_ms).await {
                // The damaged commit had created it. The operator moves it, as the message says.
                Err(RecoveryError::UnknownDirectory(path))
                    if world.has_damaged_journal_end.get() && world.may_be_damaged(node) =>
                {
                    let moved = path.with_added_extension(format!("{incarnation}.aside"));
                    disk.rename(&path, &moved).await?;
                }
                recovered => break recovered?,
            }
        };

        let mut registration = registration(&config, identity.get(), incarnation);
        registration.suspect_partitions = recovered.iter().flat_map(|r| r.suspects()).collect();
        let open = |(index, recovered)| {
            let (disk, memory_bytes) = (Rc::new(disk.clone()), config.shard_memory_bytes);
            let (now, now_ms) = (world.clock.now(), world.clock.now_ms());
            let storage = Rc::new(Storage::new(
                disk,
                recovered,
                MemoryPlan::new(memory_bytes).log,
                now,
                now_ms,
            ));
            storage.reserve(RESERVE_BYTES);
            let neighbours = (world.network.clone(), world.peers.clone());
            Shard::new((config.clone(), index), storage, executor.clone(), neighbours)
        };
        let shards: Vec<_> = recovered.into_iter().enumerate().map(open).collect();
        if node.0 % 2 == 0 {
            shards.iter().for_each(|shard| shard.catch_up_mode.set(CatchUpMode::Stepped(16 << 10)));
        }
        let (mailboxes, letters): (_, Vec<_>) = shards.iter().map(|_| mpsc::unbounded()).unzip();
        let process = Rc::new(Self {
            world: world.clone(),
            node,
            incarnation,
            storages: RefCell::new(shards.iter().map(Shard::run).collect()),
            shards,
            link: Link::default(),
            identity,
            began: Cell::new(None),
            has_exited: Cell::new(false),
            mailboxes,
        });
        process.check_recovery(&registration.suspect_partitions, setup.boot > 0);
        for (index, letters) in letters.into_iter().enumerate() {
            executor.spawn(process.clone().read_mail(index, letters));
            executor.spawn(process.clone().tick(index));
            executor.spawn(process.clone().propose(index));
            executor.spawn(process.clone().enforce_retention(index));
            executor.spawn(process.clone().compact(index));
            executor.spawn(process.clone().audit_now_and_then(index));
        }
        executor.spawn(process.clone().store_applied());
        executor.spawn(process.clone().follow_controller(registration));
        world.peers.borrow_mut().insert(node, process.shards.clone());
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
            let store =
                self.shards[history.partition.lane.shard(self.shards.len())].storage.store();
            let log = store.logs().find(|(_, log)| log.identity().id() == *id);
            history.on_recovery(self.node, log.map(|(_, log)| log.end()));
        }
    }

    fn post(&self, index: usize, letter: impl FnOnce(&Shard) + 'static) {
        self.mailboxes[index].unbounded_send(Box::new(letter)).expect("the shard reads its mail");
    }

    pub fn post_image(&self, image: &Arc<Image>, epoch: BrokerEpoch) {
        for index in 0..self.shards.len() {
            let (image, clock) = (image.clone(), self.world.clock.clone());
            self.post(index, move |shard| {
                let mut replicas = shard.replicas.borrow_mut();
                replicas.apply_image(&mut shard.storage.store(), image, epoch, clock.now());
            });
        }
    }

    /// A busy shard hears of an image later than its neighbours.
    async fn read_mail(self: Rc<Self>, index: usize, mut letters: mpsc::UnboundedReceiver<Letter>) {
        while let Some(letter) = letters.next().await {
            let is_busy = self.world.is_stormy() && self.world.one_in(30);
            self.world.sleep(if is_busy { 0..300 } else { 0..1 }).await;
            letter(&self.shards[index]);
        }
    }

    /// The storage's own clock may run fast: its checkpoints come only every 30 seconds.
    async fn tick(self: Rc<Self>, index: usize) {
        let (shard, clock) = (&self.shards[index], &self.world.clock);
        let (started, haste) = (clock.now(), self.world.among(&[1, 15, 60]));
        loop {
            shard.storage.tick(started + (clock.now() - started) * haste, clock.now_ms());
            shard.replicas.borrow_mut().tick(&mut shard.storage.store(), clock.now());
            clock.sleep(TICK).await;
        }
    }

    async fn propose(self: Rc<Self>, index: usize) {
        let (shard, clock) = (&self.shards[index], &self.world.clock);
        loop {
            let (request, proposals) = poll_fn(|cx| {
                let mut replicas = shard.replicas.borrow_mut();
                replicas.effects.proposals.register(cx.waker());
                replicas.take_proposals(clock.now()).map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let results = match clock.within(ISR_REQUEST_TIMEOUT, self.link.ask(request)).await {
                Some(Response::AlterIsr(results)) => results,
                _ => Vec::new(),
            };
            // The answer comes by mail too, behind the images that came before it.
            let (delivery, delivered) = oneshot::channel::<()>();
            self.post(index, move |_| drop(delivery));
            let _ = delivered.await;
            for (at, proposal) in proposals.iter().enumerate() {
                if results.get(at) != Some(&Ok(())) {
                    let error = results.get(at).and_then(|result| result.err());
                    shard.replicas.borrow_mut().on_isr_refusal(proposal, error, clock.now());
                }
            }
        }
    }

    async fn enforce_retention(self: Rc<Self>, index: usize) {
        let shard = &self.shards[index];
        loop {
            self.world.clock.sleep(shard.config.retention_check_interval).await;
            shard.replicas.borrow_mut().enforce_retention(&mut shard.storage.store());
        }
    }

    async fn compact(self: Rc<Self>, index: usize) {
        let (shard, world) = (&self.shards[index], &self.world);
        loop {
            let due = shard.storage.store().logs_to_compact();
            for key in due {
                self.began.set(Some(Activity::Compaction));
                let map_bytes = world.among(&[0, 1 << 20]);
                match shard.storage.compact(key, map_bytes, futures_lite::future::yield_now).await {
                    Ok(()) => world.count(Event::Compactions),
                    Err(ReadError::Io(error)) if error.kind() == ErrorKind::StorageFull => {}
                    Err(error) => world.check_read_error(self.node, &error),
                }
            }
            let due = shard.storage.store().logs_to_purge();
            for key in due {
                match shard.storage.purge(key, futures_lite::future::yield_now).await {
                    Ok(()) => {}
                    Err(ReadError::Io(error)) if error.kind() == ErrorKind::StorageFull => {}
                    Err(error) => world.check_read_error(self.node, &error),
                }
            }
            world.clock.sleep(shard.config.cleaner_backoff).await;
        }
    }

    /// Consumers read only from leaders, and seldom far back.
    async fn audit_now_and_then(self: Rc<Self>, index: usize) {
        let shard = &self.shards[index];
        loop {
            self.world.sleep(0..4000).await;
            let keys: Vec<_> = shard.replicas.borrow().iter().map(|(key, _)| key).collect();
            for key in keys {
                self.world.audit(shard, key).await;
            }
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
        for index in 0..self.shards.len() {
            self.post(index, |shard| {
                shard.replicas.borrow_mut().stop();
                shard.storage.stop();
            });
        }
        until(&|| self.storages.borrow().iter().all(Task::is_done)).await;
        self.has_exited.set(true);
    }
}

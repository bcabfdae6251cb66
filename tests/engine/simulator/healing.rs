//! What must come true once the faults have stopped.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::PartitionId;
use corelane::log::{Log, ReadError};
use corelane::metadata::{AbsentCopy, Request, TopicRef};
use corelane::runtime::{Runtime, RuntimeExt};
use corelane::shard::DISK_QUEUE_DEPTH;
use futures_util::FutureExt as _;
use futures_util::future::join_all;
use tokio::sync::Barrier;

use super::admin::{abort_oldest, setting};
use super::counts::Event;
use super::ensure;
use super::host::Host;
use super::simulation::Simulation;
use crate::sim::{EVERYTHING, ROOT, Shard};

const HEALING_TIME_MAX: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// Ends only if the shard's disk scheduler can still run a full queue for every disk at once.
fn fill_disk_queue(shard: Rc<Shard>) -> impl Future<Output = ()> {
    shard.runtime.clone().spawn_task(async move {
        let places = shard.storage.disks().volume_count() * DISK_QUEUE_DEPTH;
        let barrier = Rc::new(Barrier::new(places));
        let job = |place: usize| {
            let barrier = barrier.clone();
            shard.disk.start(place / DISK_QUEUE_DEPTH, async move |_| barrier.wait().await)
        };
        join_all((0..places).map(job)).await;
    })
}

impl Simulation {
    pub fn heal(&mut self) {
        self.run_while(Self::unhealed);
        self.run_while(|it| it.unfinished_client().or_else(|| it.unhealed()));
        self.run_while(|it| it.unstable_replica().or_else(|| it.unhealed()));
        if self.world.has_only_planned_stops {
            self.check_leader_acks();
        }
        let audits = self.world.executor.spawn(join_all(self.audit_every_replica()));
        self.run_while(|_| (!audits.is_done()).then(|| "a read hangs".into()));
        let queues = self.shards().into_iter().map(fill_disk_queue).collect::<Vec<_>>();
        let queues = self.world.executor.spawn(join_all(queues));
        self.run_while(|_| (!queues.is_done()).then(|| "a disk queue has lost a place".into()));
        // Those reads may have found damage.
        self.run_while(|it| {
            it.unhealed().or_else(|| it.unstable_replica()).or_else(|| it.held_memory())
        });
        self.world.outcomes.check(&self.world);
        for id in self.partitions() {
            let is_kept = self.world.history(id).loss_excused_before.is_none();
            self.world.count(if is_kept {
                Event::PartitionsKept
            } else {
                Event::PartitionsExcused
            });
        }
    }

    fn unfinished_client(&self) -> Option<String> {
        let clients = self.world.clients.borrow();
        let (name, _) = clients.iter().find(|(_, task)| !task.is_done())?;
        Some(format!("{name} has not finished"))
    }

    /// A replica whose last stable offset has not reached its end. After a loss, a follower may have
    /// a transaction open that its leader does not know of.
    fn unstable_replica(&self) -> Option<String> {
        self.shards().into_iter().find_map(|shard| {
            let (node, store) = (shard.config.node_id, shard.storage.store());
            let (_, log) = store.logs().find(|(_, log)| {
                let (id, transactions) = (log.identity().id(), log.transactions());
                let is_lost = |first| {
                    let history = self.world.history(id);
                    !history.state(node).leads
                        && (first < history.start || history.ending(first).is_none())
                };
                transactions.is_in_doubt()
                    || transactions
                        .oldest_open()
                        .is_some_and(|open| !(self.world.may_hang(id) && is_lost(open.first)))
            })?;
            let (name, open) = (log.identity(), log.transactions().oldest_open());
            Some(format!(
                "{name} on node {node} is stable only to {}, with {open:?}",
                log.last_stable_offset()
            ))
        })
    }

    /// What a shard still holds for clients that have gone.
    fn held_memory(&self) -> Option<String> {
        self.shards().into_iter().find_map(|shard| {
            let vitals = shard.clone().vitals().now_or_never().expect("it takes no virtual time");
            let held =
                [vitals.connections, vitals.connections_awaiting_memory, vitals.connection_bytes];
            let (node, index) = (shard.config.node_id, shard.index);
            (held != [0; 3]).then(|| {
                format!("shard {index} of node {node} has {held:?} connections, waiters and bytes")
            })
        })
    }

    pub fn shards(&self) -> Vec<Rc<Shard>> {
        self.hosts.iter().filter_map(Host::process).flat_map(|it| it.shards.clone()).collect()
    }

    fn run_while(&mut self, problem: impl Fn(&Self) -> Option<String>) {
        let deadline = self.world.clock.now() + HEALING_TIME_MAX;
        while let Some(problem) = problem(self) {
            let now = self.world.clock.now();
            ensure!(now < deadline, "the cluster heals", "{problem}");
            self.allow_unclean_if_needed();
            self.partitions().into_iter().for_each(|id| self.delete_if_unrecoverable(id));
            for id in self.partitions() {
                if self.world.needs_operator(id) && self.world.one_in(5) {
                    abort_oldest(&self.world, id);
                }
            }
            self.run_until(|| now + LOOK_INTERVAL);
        }
    }

    fn partitions(&self) -> Vec<PartitionId> {
        let (image, histories) = (self.world.image(), self.world.histories.borrow());
        histories.keys().copied().filter(|&id| image.partition(id).is_some()).collect()
    }

    /// A partition may run out of replicas that it can trust, and then waits for its operator.
    fn allow_unclean_if_needed(&self) {
        let image = self.world.image();
        if self.inactive_host().is_some() {
            return;
        }
        let is_back = |copy: &AbsentCopy| {
            image.brokers[&copy.node].online_disks().any(|it| it == copy.directory)
        };
        for id in self.partitions() {
            let history = self.world.history(id);
            let absent = &history.partition.absent;
            let elects_itself = !absent.is_empty() && absent.iter().all(is_back);
            if history.partition.complete().next().is_none() && !elects_itself {
                ensure!(
                    history.has_lost_records,
                    "the cluster heals",
                    "{} has no replica to elect, though none has lost a record",
                    history.name
                );
                let topic = &image.topics[&id.topic].name;
                self.world.submit(setting(topic, "unclean.leader.election.enable", "true"));
            }
        }
    }

    /// Deletes the topic if its leader has the only copy of a damaged record, or has skipped offsets.
    fn delete_if_unrecoverable(&self, id: PartitionId) {
        let world = self.world.clone();
        if world.history(id).has_skipped {
            return world.submit(Request::DeleteTopics(vec![TopicRef::Id(id.topic)]));
        }
        let partition = world.history(id).partition.clone();
        let Some(leader) = partition.leader.filter(|&node| partition.isr == [node]) else { return };
        let Some(shard) = world.shard(leader, id) else { return };
        let Ok((key, ..)) = shard.replicas().leading(id, None) else { return };
        if !shard.storage.store().is_damaged(key) || !partition.eligible.is_empty() {
            return;
        }
        shard.runtime.clone().spawn(Box::pin(async move {
            for &node in partition.replicas.iter().filter(|&&node| node != leader) {
                let Some(start) = shard.storage.store().get(key).map(Log::start) else { return };
                let from = world.history(id).state(node).end.max(start);
                let read = shard.storage.read(key, from, EVERYTHING).await;
                if !matches!(read, Err(ReadError::Damaged { .. })) {
                    return;
                }
            }
            world.submit(Request::DeleteTopics(vec![TopicRef::Id(id.topic)]));
        }));
    }

    pub fn is_in_sync(&self) -> bool {
        self.missing_member().is_none()
    }

    fn inactive_host(&self) -> Option<&Host> {
        let image = self.world.image();
        self.hosts.iter().find(|host| {
            let epoch = host.process().and_then(|process| process.link.serving_epoch());
            !image.is_active(host.node)
                || epoch != Some(image.brokers[&host.node].epoch)
                || host.unmounted.is_some()
                || !host.outages.is_empty()
        })
    }

    fn missing_member(&self) -> Option<String> {
        if let Some(host) = self.inactive_host() {
            return Some(format!("node {} is not active", host.node));
        }
        self.partitions().into_iter().find_map(|id| {
            let history = self.world.history(id);
            let (name, partition) = (&history.name, &history.partition);
            (partition.isr.len() < partition.replicas.len() || partition.reassignment.is_some())
                .then(|| format!("{name}: {partition:?}"))
        })
    }

    /// The first broker, replica or file that has not recovered yet.
    fn unhealed(&self) -> Option<String> {
        let lagging = |id| {
            let history = self.world.history(id);
            let (name, end) = (&history.name, history.committed_end());
            if !(history.is_writable || history.is_internal) || history.has_skipped {
                return Some(format!("{name} has acknowledged nothing new"));
            }
            history.partition.replicas.iter().find_map(|&node| {
                let state = history.state(node);
                // A history that has started over knows nothing of deleted records.
                let end =
                    if history.loss_excused_before.is_some() { end.max(state.start) } else { end };
                ((state.high_watermark, state.end) != (end, end) || state.is_damaged)
                    .then(|| format!("{name} has committed {end}, but node {node} has {state:?}"))
            })
        };
        (self.missing_member())
            .or_else(|| self.partitions().into_iter().find_map(lagging))
            .or_else(|| self.unfinished_move())
            .or_else(|| self.leftover())
            .or_else(|| self.hosts.iter().find_map(Host::deleted_unknown_log))
    }

    fn unfinished_move(&self) -> Option<String> {
        let image = self.world.image();
        let draining = image.partitions().find(|(_, it)| it.next_lane.is_some());
        let on_a_node = |shard: Rc<Shard>| {
            let (node, store) = (shard.config.node_id, shard.storage.store());
            let frozen =
                store.logs().find(|(_, log)| !log.is_in_use()).map(|it| it.1.identity().id());
            let id = frozen.or(shard.storage.destinations().all().into_keys().next())?;
            Some(format!("{id:?} is still moving on node {node}"))
        };
        let draining = draining.map(|(_, it)| format!("a lane has yet to change: {it:?}"));
        draining.or_else(|| self.shards().into_iter().find_map(on_a_node))
    }

    fn check_leader_acks(&self) {
        for id in self.partitions() {
            let history = self.world.history(id);
            // An unclean election may take a replica that was added while the only copy was down.
            let acks = history.leader_acks.iter().filter(|_| history.loss_excused_before.is_none());
            for (base, batch) in acks {
                let (name, is_kept) = (&history.name, history.holds(*base, batch));
                ensure!(is_kept, "a planned stop loses nothing at acks=1", "{name} at {base}");
            }
        }
    }

    /// A file of a partition that is gone.
    fn leftover(&self) -> Option<String> {
        self.hosts.iter().find_map(|host| {
            let histories = self.partitions().into_iter().map(|id| self.world.history(id));
            let own = histories.filter(|history| history.partition.replicas.contains(&host.node));
            let directories: Vec<_> = own.map(|history| history.name.clone()).collect();
            let mut segments = host.disk.files(ROOT).into_keys();
            let stray = segments.find(|path| {
                path.extension().is_some_and(|extension| extension == "log")
                    && ![".damaged", ".aside"]
                        .iter()
                        .any(|mark| path.to_string_lossy().contains(mark))
                    && !directories
                        .iter()
                        .any(|directory| path.parent().unwrap().ends_with(directory))
            })?;
            Some(format!("node {} still has {}", host.node, stray.display()))
        })
    }

    fn audit_every_replica(&self) -> Vec<impl Future<Output = ()> + use<>> {
        let mut audits = Vec::new();
        for shard in self.shards() {
            for (key, replica) in shard.replicas().iter() {
                let (world, own, id) = (self.world.clone(), shard.clone(), replica.id);
                let end = shard.storage.store()[key].high_watermark();
                audits.push(shard.runtime.spawn_task(async move {
                    // Retention, or a deletion or move that was on its way, may cut a read short.
                    let is_owed = |from| {
                        let start = own.storage.store().get(key).map(Log::start);
                        world.image().partition(id).is_some()
                            && start.is_some_and(|start| start.max(from) < end)
                    };
                    while is_owed(world.audit(&own, key).await) {
                        world.sleep(50..100).await;
                    }
                }));
            }
        }
        audits
    }
}

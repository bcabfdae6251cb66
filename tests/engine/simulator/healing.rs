//! What must come true once the faults have stopped.

use std::time::Duration;

use corelane::ids::PartitionId;
use corelane::log::{Log, ReadError};
use corelane::metadata::{AbsentCopy, Request, TopicRef};

use super::admin::setting;
use super::ensure;
use super::host::Host;
use super::simulation::Simulation;
use crate::sim::{EVERYTHING, ROOT, Task};

const HEALING_TIME_MAX: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

impl Simulation {
    pub fn heal(&mut self) {
        self.run_while(Self::ailment);
        if self.world.is_gentle {
            self.check_leader_acks();
        }
        let audits = self.audit_every_replica();
        self.run_while(|_| (!audits.iter().all(Task::is_done)).then(|| "a read hangs".into()));
        // Those reads may have found damage.
        self.run_while(Self::ailment);
    }

    fn run_while(&mut self, complaint: impl Fn(&Self) -> Option<String>) {
        let deadline = self.world.clock.now() + HEALING_TIME_MAX;
        while let Some(complaint) = complaint(self) {
            let now = self.world.clock.now();
            ensure!(now < deadline, "the cluster heals", "{complaint}");
            self.revive_stranded();
            self.partitions().into_iter().for_each(|id| self.give_up_if_ruined(id));
            self.run_until(|| now + LOOK_INTERVAL);
        }
    }

    fn partitions(&self) -> Vec<PartitionId> {
        let (image, histories) = (self.world.image(), self.world.histories.borrow());
        histories.keys().copied().filter(|&id| image.partition(id).is_some()).collect()
    }

    /// A partition may run out of replicas that it can trust, and then waits for its operator.
    fn revive_stranded(&self) {
        let image = self.world.image();
        if self.inactive_host().is_some() {
            return;
        }
        let is_back = |copy: &AbsentCopy| image.brokers[&copy.node].directory == copy.directory;
        for id in self.partitions() {
            let history = self.world.history(id);
            let absent = &history.partition.absent;
            let elects_itself = !absent.is_empty() && absent.iter().all(is_back);
            if history.partition.complete().next().is_none() && !elects_itself {
                ensure!(
                    history.is_robbed,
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
    fn give_up_if_ruined(&self, id: PartitionId) {
        let world = self.world.clone();
        if world.history(id).has_skipped {
            return world.submit(Request::DeleteTopics(vec![TopicRef::Id(id.topic)]));
        }
        let partition = world.history(id).partition.clone();
        let Some(leader) = partition.leader.filter(|&node| partition.isr == [node]) else { return };
        let Some(shard) = world.shard(leader, id) else { return };
        let Ok((key, ..)) = shard.replicas.borrow().leading(id, None) else { return };
        if !shard.storage.store().is_damaged(key) || !partition.eligible.is_empty() {
            return;
        }
        shard.executor.clone().spawn(async move {
            for &node in partition.replicas.iter().filter(|&&node| node != leader) {
                let Some(start) = shard.storage.store().get(key).map(Log::start) else { return };
                let from = world.history(id).state(node).end.max(start);
                let read = shard.storage.read(key, from, EVERYTHING).await;
                if !matches!(read, Err(ReadError::Damaged { .. })) {
                    return;
                }
            }
            world.submit(Request::DeleteTopics(vec![TopicRef::Id(id.topic)]));
        });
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

    /// The first thing that is not yet as it should be.
    fn ailment(&self) -> Option<String> {
        let lagging = |id| {
            let history = self.world.history(id);
            let (name, end) = (&history.name, history.committed_end());
            if !history.is_writable || history.has_skipped {
                return Some(format!("{name} has acknowledged nothing new"));
            }
            history.partition.replicas.iter().find_map(|&node| {
                let state = history.state(node);
                // A history that has started over knows nothing of deleted records.
                let end =
                    if history.forgiven_before.is_some() { end.max(state.start) } else { end };
                ((state.high_watermark, state.end) != (end, end) || state.is_damaged)
                    .then(|| format!("{name} has committed {end}, but node {node} has {state:?}"))
            })
        };
        (self.missing_member())
            .or_else(|| self.partitions().into_iter().find_map(lagging))
            .or_else(|| self.leftover())
            .or_else(|| self.hosts.iter().find_map(Host::deleted_unknown_log))
    }

    fn check_leader_acks(&self) {
        for id in self.partitions() {
            let history = self.world.history(id);
            // An unclean election may take a replica that was added while the only copy was down.
            let acks = history.leader_acks.iter().filter(|_| history.forgiven_before.is_none());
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
            let directories: Vec<_> =
                own.map(|history| format!("{ROOT}{}", history.name)).collect();
            let mut segments = host.disk.files(ROOT).into_keys();
            let stray = segments.find(|path| {
                path.extension().is_some_and(|extension| extension == "log")
                    && ![".damaged", ".aside"]
                        .iter()
                        .any(|mark| path.to_string_lossy().contains(mark))
                    && !directories.iter().any(|directory| path.starts_with(directory))
            })?;
            Some(format!("node {} still has {}", host.node, stray.display()))
        })
    }

    fn audit_every_replica(&self) -> Vec<Task<()>> {
        let mut audits = Vec::new();
        for shard in self.world.peers.borrow().values().flatten() {
            for (key, replica) in shard.replicas.borrow().iter() {
                let (world, own, id) = (self.world.clone(), shard.clone(), replica.id);
                let end = shard.storage.store()[key].high_watermark();
                audits.push(shard.executor.spawn(async move {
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

//! Disks and metadata that go back in time.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane::controller::restore::recover;
use corelane::ids::NodeId;

use super::counts::Event;
use super::history::History;
use super::host::{Host, new_disk};
use super::process::Identity;
use super::simulation::Simulation;
use super::world::{CONTROLLER, World};
use super::{bit_flips, ensure};
use crate::sim::ROOT;

impl Host {
    fn for_each_history(&self, mut act: impl FnMut(&mut History, bool)) {
        for history in self.world.histories.borrow_mut().values_mut() {
            act(history, history.partition.replicas.contains(&self.node));
        }
    }

    fn lose_records(&mut self, is_noticed: bool) {
        self.unknown_logs.clear();
        self.for_each_history(|history, is_hosted| match (is_hosted, is_noticed) {
            (false, _) => history.on_swap(self.node),
            (true, true) => history.on_loss(self.node),
            (true, false) => history.on_unnoticed_loss(self.node),
        });
    }

    /// False if it has no backup.
    pub fn restore(&mut self, downtime: Duration) -> bool {
        let Some((disk, identity)) =
            self.backup.take_if(|_| self.unmounted.is_none() && self.outages.is_empty())
        else {
            return false;
        };
        self.kill(downtime);
        let recorded = self.world.image().stored_versions.get(&self.node).copied().unwrap_or(0);
        let is_noticed =
            identity.is_snapshot || identity.applied.map_or(0, |at| at.version) < recorded;
        tracing::info!("restored to {:?}; noticed: {is_noticed}", identity.applied);
        (self.disk, self.identity) = (disk, Rc::new(identity.into()));
        self.lose_records(is_noticed);
        true
    }

    /// False if it found nothing to strike, or another node's disk is the one that gets corrupted.
    pub fn damage_journal_end(&mut self, downtime: Duration) -> bool {
        let world = self.world.clone();
        if self.is_down() || world.corrupted_node.get().is_some_and(|node| node != self.node) {
            return false;
        }
        if world.one_in(2) {
            self.kill(downtime)
        } else {
            self.lose_power(downtime)
        }
        let Some(place) = world.draw(|random| bit_flips::flip_at_journal_end(&self.disk, random))
        else {
            return false;
        };
        tracing::info!("flipped {place}");
        world.corrupted_node.set(Some(self.node));
        world.has_corrupted_records.set(true);
        world.has_damaged_journal_end.set(true);
        self.lose_records(false);
        true
    }

    /// False if its disk is already unmounted, or has lost records that the cluster counts on.
    pub fn unmount(&mut self, time: Duration) -> bool {
        let mut is_behind = false;
        self.for_each_history(|history, _| is_behind |= history.behind.contains(&self.node));
        if self.unmounted.is_some() || !self.outages.is_empty() || is_behind {
            return false;
        }
        self.kill(self.world.millis(0..100));
        let (disk, identity) = new_disk(&self.world);
        self.world.empty_mounts.borrow_mut().insert(identity.get().directory);
        let disk = std::mem::replace(&mut self.disk, disk);
        let identity = std::mem::replace(&mut self.identity, identity);
        self.unmounted = Some((self.world.clock.now() + time, disk, identity));
        self.for_each_history(|history, _| history.on_swap(self.node));
        true
    }

    pub fn mount_if_due(&mut self, now: Instant) {
        let Some((_, disk, identity)) = self.unmounted.take_if(|(until, ..)| *until <= now) else {
            return;
        };
        tracing::info!("node {} has its disk again", self.node);
        self.kill(self.world.millis(0..100));
        disk.limit_bytes(u64::MAX);
        (self.disk, self.identity) = (disk, identity);
        self.for_each_history(|history, _| history.on_swap(self.node));
    }

    pub fn deleted_unknown_log(&self) -> Option<String> {
        let is_kept = |name: &&String| {
            let mut paths = self.disk.files(ROOT).into_keys();
            paths.any(|path| path.to_string_lossy().contains(&format!("/{name}.")))
        };
        // A damaged journal may have had all that there was of a log.
        let is_sound = !self.world.may_be_damaged(self.node);
        let deleted = self.unknown_logs.iter().find(|name| is_sound && !is_kept(name))?;
        Some(format!("node {} has not set {deleted} aside", self.node))
    }
}

impl Simulation {
    pub fn take_backups(&mut self) {
        let world = &self.world;
        for host in self
            .hosts
            .iter_mut()
            .filter(|it| it.unmounted.is_none() && it.outages.is_empty() && world.one_in(3))
        {
            // A node can tell that its files were copied, but not that its block device was.
            let old = host.identity.get();
            let identity = Identity { is_snapshot: old.is_snapshot || world.one_in(2), ..old };
            host.backup = Some((host.disk.snapshot(world.draw(|random| random.u64(..))), identity));
        }
        if world.one_in(3) && world.image().position().is_some() {
            world.quorum.backup.replace(Some(world.image()));
        }
    }

    pub fn restore_quorum(&mut self, downtime: Duration) {
        let (world, lost) = (self.world.clone(), self.world.image());
        let backup = world.quorum.backup.take().expect("it may be restored");
        for host in &mut self.hosts {
            let is_sound = host.process().is_some()
                && host.unmounted.is_none()
                && host.outages.is_empty()
                && !world.may_be_damaged(host.node);
            host.kill(downtime + world.millis(0..300));
            for (id, partition) in
                lost.partitions().filter(|(id, _)| backup.partition(*id).is_none())
            {
                let history = world.history(id);
                let has_records = history.state(host.node).stored > 0 && history.deletable == 0;
                if is_sound
                    && has_records
                    && !history.skips_syncs
                    && partition.isr.contains(&host.node)
                {
                    host.unknown_logs.push(history.name.clone());
                }
            }
        }
        world.quorum.is_restored.set(true);
        world.quorum.is_copy.set(true);
        world.replace_metadata(backup, downtime);
    }
}

impl World {
    pub fn may_restore_quorum(&self) -> bool {
        self.has_controller()
            && self.quorum.backup.borrow().is_some()
            && !self.quorum.is_restored.get()
    }

    /// The operator does what the refusal says.
    pub fn on_older_metadata(self: &Rc<Self>, node: NodeId) {
        ensure!(self.quorum.is_restored.get(), "only restored metadata is refused", "node {node}");
        let image = self.image();
        if image.history.recovery.is_none() && self.has_controller() && self.one_in(2) {
            tracing::info!("the operator recovers the metadata");
            self.count(Event::MetadataRecoveries);
            let recovered = recover(image, CONTROLLER, &[], self.clock.now_ms());
            self.replace_metadata(Arc::new(recovered), self.millis(0..300));
        }
    }
}

//! One of a node's several data directories fails, and its operator deals with that.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corelane::ids::{DirectoryId, NodeId};
use corelane::log::{DataDirectory, Disks, Journals};

use super::counts::Event;
use super::ensure;
use super::host::Host;
use super::process::{Identity, Process};
use super::world::World;
use crate::sim::{Breakage, ROOT};

/// What one directory's identity file holds of its own.
#[derive(Clone, Copy)]
pub struct Member {
    pub id: DirectoryId,
    pub applied_version: u64,
    pub was_offline: bool,
    pub is_listed: bool,
}

/// Since the last recovery.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum DiskChange {
    #[default]
    None,
    Unlisted,
    Replaced,
}

#[derive(Clone, Copy, Debug)]
pub enum Remedy {
    Remount,
    Replace,
    /// The node runs without it in `log.dirs` for a while, so it returns with stale copies.
    Unlist,
}

pub struct Outage {
    until: Instant,
    root: usize,
    remedy: Remedy,
}

impl Member {
    pub fn new(id: DirectoryId) -> Self {
        Self { id, applied_version: 0, was_offline: false, is_listed: true }
    }
}

impl World {
    pub fn root_path(&self, root: usize) -> PathBuf {
        if self.disk_count == 1 { ROOT.into() } else { format!("{ROOT}disk{root}").into() }
    }

    pub fn has_lost_a_disk(&self, node: NodeId) -> bool {
        let has_offline =
            |it: Rc<Process>| it.shards[0].storage.disks().offline_roots().count() > 0;
        self.nodes_with_outages.borrow().contains(&node)
            || self.process(node).is_some_and(has_offline)
    }

    pub fn disks(&self, identity: &Identity) -> Disks {
        let members = identity.members.iter().take(self.disk_count).enumerate();
        let directory = |(root, member): (usize, &Member)| DataDirectory {
            path: self.root_path(root),
            id: member.id,
            applied_version: member.applied_version,
            was_offline: member.was_offline,
        };
        let disks =
            Disks::new(members.filter(|(_, it)| it.is_listed).map(directory), Journals::Own);
        disks.allow_offline();
        disks
    }
}

impl Host {
    /// False if it has no disk that it can do without.
    pub fn break_disk(&mut self, time: Duration) -> bool {
        let world = self.world.clone();
        if world.disk_count == 1 || self.unmounted.is_some() || self.outages.len() > 1 {
            return false;
        }
        let root = world.draw(|random| random.usize(..world.disk_count));
        if self.outages.iter().any(|outage| outage.root == root) {
            return false;
        }
        let hangs = self.process().is_some() && world.one_in(3);
        let breakage = if hangs { Breakage::Hangs } else { Breakage::Fails };
        let remedy = world.among(&[Remedy::Remount, Remedy::Replace, Remedy::Unlist]);
        tracing::info!("disk {root} {breakage:?}, and then {remedy:?}");
        self.disk.break_directory(&world.root_path(root), breakage);
        let time = if hangs { time + world.config.log_dir_stall_timeout } else { time };
        self.begin_outage(Outage { until: world.clock.now() + time, root, remedy });
        true
    }

    fn begin_outage(&mut self, outage: Outage) {
        self.outages.push(outage);
        self.unknown_logs.clear();
        self.world.nodes_with_outages.borrow_mut().insert(self.node);
    }

    /// Notices the disks that the process has given up, of which some may only be slow, full or
    /// damaged.
    pub fn check_disks(&mut self) {
        let Some(process) = self.process().cloned() else { return };
        let (world, disks) = (self.world.clone(), process.shards[0].storage.disks());
        for offline in disks.offline_roots() {
            let root = (0..).find(|&it| world.root_path(it) == disks.path(offline)).unwrap();
            if self.outages.iter().any(|outage| outage.root == root) {
                continue;
            }
            let cause = disks.failure(offline).unwrap();
            let is_damaged = cause.contains("is damaged") && world.may_be_damaged(self.node);
            let is_slow = cause.contains("log.dir.stall.timeout.ms") && self.has_been_slow();
            let is_full = cause.contains(&ErrorKind::StorageFull.to_string());
            ensure!(is_damaged || is_slow || is_full, "a sound disk stays online", "{cause}");
            let remedy = if is_damaged { Remedy::Replace } else { Remedy::Remount };
            self.begin_outage(Outage {
                until: world.clock.now() + world.millis(0..600),
                root,
                remedy,
            });
        }
        if !disks.can_serve() {
            self.kill(world.millis(100..300));
        }
    }

    pub fn remedy_if_due(&mut self, now: Instant) {
        let Some(at) = self.outages.iter().position(|outage| outage.until <= now) else { return };
        let (world, Outage { root, remedy, .. }) = (self.world.clone(), self.outages.remove(at));
        tracing::info!("node {}: {remedy:?} disk {root}", self.node);
        self.kill(world.millis(0..100));
        let (mut identity, path) = (self.identity.get(), world.root_path(root));
        let others =
            identity.members[..world.disk_count].iter().filter(|it| it.is_listed).count() - 1;
        let member = &mut identity.members[root];
        match remedy {
            Remedy::Unlist if others > 0 => {
                member.is_listed = false;
                if identity.change == DiskChange::None {
                    identity.change = DiskChange::Unlisted;
                }
                let until = now + world.millis(200..2000);
                self.outages.push(Outage { until, root, remedy: Remedy::Remount });
            }
            Remedy::Remount | Remedy::Unlist => {
                self.disk.mend_directory(&path);
                if !std::mem::replace(&mut member.is_listed, true) {
                    world.count(Event::StaleDisksReturned);
                    let mut histories = world.histories.borrow_mut();
                    histories.values_mut().for_each(|history| history.on_swap(self.node));
                }
                member.was_offline = true;
            }
            Remedy::Replace => {
                self.disk.format(&path);
                *member =
                    Member::new(DirectoryId(uuid::Uuid::from_u128(world.draw(|it| it.u128(..)))));
                identity.change = DiskChange::Replaced;
                world.count(Event::DisksReplaced);
            }
        }
        self.identity.set(identity);
    }
}

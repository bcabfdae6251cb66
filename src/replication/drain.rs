//! A leader's part in a planned move: it takes no more writes, waits until the ISR has stored all
//! that it has and knows the high watermark, and then tells the controller.

use std::time::{Duration, Instant};

use super::receipt::Claim;
use super::replicas::Replicas;
use crate::ids::PartitionEpoch;
use crate::log::{LogKey, Store};
use crate::metadata::{DRAIN_TIME_MAX, Partition};

/// The controller ends every move in time. A leader that has not heard so by this much later has
/// lost it, and takes writes again.
const CONTROLLER_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Drain {
    seen: Option<PartitionEpoch>,
    /// Set while the leader drains.
    until: Option<Instant>,
    /// Producers that were refused. They hear of it when the reply can name the next leader.
    held: Vec<Claim>,
}

impl Drain {
    pub fn is_on(&self) -> bool {
        self.until.is_some()
    }

    pub fn adopt(&mut self, partition: &Partition, now: Instant) {
        if self.seen.replace(partition.epoch) == Some(partition.epoch) {
            return;
        }
        match partition.successor {
            Some(_) => self.until = Some(now + DRAIN_TIME_MAX + CONTROLLER_GRACE),
            None => self.end(),
        }
    }

    pub fn hold(&mut self, refused: Claim) {
        self.held.push(refused);
    }

    pub fn end(&mut self) {
        self.until = None;
        self.held.drain(..).for_each(|claim| claim.settle(Ok(())));
    }
}

impl Replicas {
    pub(super) fn tend_drain(&mut self, store: &Store, key: LogKey, now: Instant) {
        let Some(leader) = self.table.leader_mut(key) else { return };
        if leader.drain.until.is_none_or(|until| until <= now) {
            return leader.drain.end();
        }
        let (isr, log) = (&mut leader.isr, &store[key]);
        let mut members = isr.followers.iter().filter(|follower| follower.is_member);
        // With the high watermark at the end, no producer has to send a stored batch again.
        let has_drained = !isr.is_proposing()
            && log.stored() == log.end()
            && members.all(|follower| follower.stored_end() == Some(log.end()))
            && (log.high_watermark() == log.end() || !isr.has_minimum());
        if !has_drained {
            return;
        }
        // A successor that is left below the minimum could not raise it by itself.
        let mut all_know = true;
        for member in isr.followers.iter_mut().filter(|follower| follower.is_member) {
            all_know &= self.sessions.confirm_high_watermark(key, member, log.high_watermark());
        }
        if all_know {
            let members = isr.members(self.config.node_id, &self.image, |f| f.is_member);
            self.propose(key, members, true, now);
        }
    }
}

//! What a replica does about damage to its own log.
//!
//! It asks the controller to do without it, for as long as another replica could lead. As a
//! follower it reports nothing as stored, and so stays out of the ISR. Once it knows that its log
//! agrees with the leader's, it subscribes only to the offsets that the log wants patched.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::replicas::Replicas;
use crate::ids::{NodeId, PartitionEpoch};
use crate::log::{LogKey, Store};
use crate::metadata::IsrProposal;

const REPORT_RETRY: Duration = Duration::from_millis(500);
/// After this a leader goes without having drained: its followers may need the damaged records.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Withdrawals {
    reported: BTreeMap<LogKey, Report>,
    pub due: Vec<IsrProposal>,
}

struct Report {
    first_at: Instant,
    last: Option<(PartitionEpoch, Instant)>,
}

impl Replicas {
    pub(super) fn tend_damage(&mut self, store: &Store, now: Instant) {
        let me = self.config.node_id;
        let mut earlier = std::mem::take(&mut self.withdrawals.reported);
        for key in store.damaged_logs() {
            self.turn_to_patching(key);
            let Some(id) = self.table.get_mut(key).map(|replica| replica.id) else { continue };
            let Some(partition) = self.image.partition(id) else { continue };
            let complete = || partition.isr.iter().chain(&partition.eligible);
            let could_lead = |&node: &NodeId| node != me && self.image.is_active(node);
            if !complete().any(|&node| node == me) || !complete().any(could_lead) {
                continue;
            }
            let mut report = earlier.remove(&key).unwrap_or(Report { first_at: now, last: None });
            let is_recent = |(epoch, at)| epoch == partition.epoch && now < at + REPORT_RETRY;
            if !report.last.is_some_and(is_recent) {
                report.last = Some((partition.epoch, now));
                self.withdrawals.due.retain(|unsent| unsent.partition != id);
                self.withdrawals.due.push(IsrProposal {
                    partition: id,
                    leader_epoch: partition.leader_epoch,
                    partition_epoch: partition.epoch,
                    isr: Vec::new(),
                    hands_over: now >= report.first_at + DRAIN_PATIENCE,
                });
                self.effects.proposals.raise();
            }
            self.withdrawals.reported.insert(key, report);
        }
    }
}

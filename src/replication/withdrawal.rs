//! A replica's requests that the controller do without it.
//!
//! A damaged replica asks for as long as another could lead. As a follower it reports nothing as
//! stored, and so stays out of the ISR. Once it knows that its log agrees with the leader's, it
//! subscribes only to the offsets that the log wants patched.
//!
//! A leader also asks when its disk is full and a follower's is not, and when it
//! [yields](super::standing) to a follower's log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::replicas::Replicas;
use crate::ids::{NodeId, PartitionEpoch};
use crate::log::{LogKey, Store};
use crate::metadata::{FeatureLevel, IsrProposal, WithdrawalCause};

const REPORT_RETRY: Duration = Duration::from_millis(500);
/// After this a leader goes without having drained: its followers may need the damaged records, or
/// its disk may have no room for its last appends.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Withdrawals {
    reported: BTreeMap<LogKey, Report>,
    pub due: BTreeMap<LogKey, IsrProposal>,
}

struct Report {
    first_at: Instant,
    last: Option<(PartitionEpoch, WithdrawalCause, Instant)>,
}

impl Replicas {
    pub(super) fn tend_withdrawals(&mut self, store: &Store, now: Instant) {
        let damaged: Vec<_> = store.damaged_logs().collect();
        damaged.iter().for_each(|&key| self.turn_to_patching(key));
        // Of several causes, the last counts.
        let mut causes: BTreeMap<_, _> = self.leaders_without_room(store).collect();
        let replaceable = damaged.into_iter().filter(|&key| self.is_replaceable(key));
        causes.extend(replaceable.map(|key| (key, WithdrawalCause::Damage)));
        let yielding = |&key| Some((key, self.table.get(key)?.leader()?.standing.cause()?));
        causes.extend(self.unsettled.iter().filter_map(yielding));

        let mut earlier = std::mem::take(&mut self.withdrawals.reported);
        for (key, cause) in causes {
            let id = self.table[key].id;
            let Some(partition) = self.image.partition(id) else { continue };
            let mut report = earlier.remove(&key).unwrap_or(Report { first_at: now, last: None });
            let is_recent = |(epoch, told, at)| {
                (epoch, told) == (partition.epoch, cause) && now < at + REPORT_RETRY
            };
            if !report.last.is_some_and(is_recent) {
                report.last = Some((partition.epoch, cause, now));
                let proposal = IsrProposal {
                    partition: id,
                    leader_epoch: partition.leader_epoch,
                    partition_epoch: partition.epoch,
                    isr: Vec::new(),
                    hands_over: now >= report.first_at + DRAIN_PATIENCE,
                    cause,
                };
                self.withdrawals.due.insert(key, proposal);
                self.effects.proposals.raise();
            }
            self.withdrawals.reported.insert(key, report);
        }
    }

    /// Whether this replica could be elected, and so could another that is up.
    fn is_replaceable(&self, key: LogKey) -> bool {
        let me = self.config.node_id;
        let partition = self.table.get(key).and_then(|replica| self.image.partition(replica.id));
        let could_lead = |node: NodeId| node != me && self.image.is_active(node);
        partition.is_some_and(|partition| {
            partition.complete().any(|node| node == me) && partition.complete().any(could_lead)
        })
    }

    /// Below feature level 2 a follower may not say whether it has room.
    fn leaders_without_room(
        &self,
        store: &Store,
    ) -> impl Iterator<Item = (LogKey, WithdrawalCause)> {
        let applies = !store.has_room() && self.image.feature_level >= FeatureLevel::V2;
        let replicas = applies.then(|| self.table.iter()).into_iter().flatten();
        replicas.filter_map(|(key, replica)| {
            let mut followers =
                replica.leader().filter(|_| !store.has_room_in(key))?.isr.followers.iter();
            let successor = followers.find(|follower| {
                follower.is_member
                    && follower.stored_end().is_some()
                    && !follower.status.is_full
                    && self.image.is_active(follower.node)
            })?;
            Some((key, WithdrawalCause::NoRoom { successor: successor.node }))
        })
    }
}

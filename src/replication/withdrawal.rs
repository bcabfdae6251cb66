//! A replica's requests to be taken out of the ISR, or relieved as leader.
//!
//! A damaged replica asks for as long as another one could lead. As a follower it reports nothing
//! as stored, and so stays out of the ISR. Once it knows that its log agrees with the leader's, it
//! subscribes only to the offsets that need repair.
//!
//! A leader also asks when its disk is full and a follower's is not, and when a follower's log
//! shows that its own has lost records.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::env::{Env, NodeView};
use super::hosted::HostedReplicas;
use super::leader::Leaders;
use crate::ids::{NodeId, PartitionEpoch};
use crate::log::LogKey;
use crate::metadata::{IsrProposal, Partition, WithdrawalCause};

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// After this long a leader leaves without having drained. Its followers may be waiting for the
/// damaged records, or its disk may have no room for its last appends.
const DRAIN_WAIT_MAX: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Withdrawals {
    ongoing: BTreeMap<LogKey, Withdrawal>,
    unsent: BTreeMap<LogKey, IsrProposal>,
}

struct Withdrawal {
    since: Instant,
    last_request: Option<(PartitionEpoch, WithdrawalCause, Instant)>,
}

impl Withdrawals {
    /// Finds the replicas that should withdraw, and queues the requests that are due.
    pub fn refresh(&mut self, hosted: &HostedReplicas, leaders: &Leaders, env: &mut Env) {
        let (node, now) = (env.node, env.now);
        let partition_of = |key| {
            let id = hosted.get(key)?.id;
            Some((id, node.image.partition(id)?))
        };
        // If a replica has several causes, the last one here counts.
        let mut causes: BTreeMap<_, _> = leaders.without_room(env.store, node).collect();
        let can_go = |&key: &_| partition_of(key).is_some_and(|(_, it)| is_replaceable(it, node));
        let damaged = env.store.damaged_logs().filter(can_go);
        causes.extend(damaged.map(|key| (key, WithdrawalCause::Damage)));
        causes.extend(leaders.yielding());

        let mut earlier = std::mem::take(&mut self.ongoing);
        for (key, cause) in causes {
            let Some((id, partition)) = partition_of(key) else { continue };
            let mut withdrawal =
                earlier.remove(&key).unwrap_or(Withdrawal { since: now, last_request: None });
            let is_recent = |(epoch, told, at)| {
                (epoch, told) == (partition.epoch, cause) && now < at + RETRY_AFTER
            };
            if !withdrawal.last_request.is_some_and(is_recent) {
                withdrawal.last_request = Some((partition.epoch, cause, now));
                let proposal = IsrProposal {
                    partition: id,
                    leader_epoch: partition.leader_epoch,
                    partition_epoch: partition.epoch,
                    isr: Vec::new(),
                    hands_over: now >= withdrawal.since + DRAIN_WAIT_MAX,
                    cause,
                };
                self.unsent.insert(key, proposal);
                env.effects.proposals.raise();
            }
            self.ongoing.insert(key, withdrawal);
        }
    }

    pub fn take(&mut self) -> Vec<IsrProposal> {
        std::mem::take(&mut self.unsent).into_values().collect()
    }
}

/// Whether this node's replica could be elected, and so could another one that is up.
fn is_replaceable(partition: &Partition, node: &NodeView) -> bool {
    let could_lead = |other: NodeId| other != node.id() && node.image.is_active(other);
    partition.complete().any(|it| it == node.id()) && partition.complete().any(could_lead)
}

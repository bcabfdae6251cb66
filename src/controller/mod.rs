//! Decisions about the cluster: placement, fencing, elections and reassignment.
//!
//! A [`Controller`] lives for one term of office. Each of its methods takes an event and edits a
//! [`Draft`] of the next image. Its driver commits the draft as one log entry, and only then
//! passes on the answers. If the commit fails, the driver discards the controller too.

mod brokers;
mod census;
mod configs;
mod default_replicas;
mod directories;
mod draft;
mod election;
mod feature_level;
mod grants;
mod growth;
mod isr;
mod moves;
mod placement;
mod reassignment;
mod requested;
pub mod restore;
#[cfg(test)]
mod tests;
mod topics;
mod unclean;
mod withdrawal;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

pub use brokers::{ConnectionId, Probe};
pub use draft::Draft;
pub use feature_level::BrokerLevels;
use kafka_protocol::ResponseError::NotController;
pub(crate) use topics::refuse;
use uuid::Uuid;

use crate::config::NodeConfig;
use crate::ids::{ClusterId, NodeId};
use crate::metadata::{ControllerAddress, NewReassignment, Request, Response};

/// As in Kafka: large enough that a broker seldom asks, small enough to waste on a restart.
const PRODUCER_ID_BLOCK: i64 = 1000;

pub struct Controller {
    config: Arc<NodeConfig>,
    sessions: BTreeMap<NodeId, brokers::Session>,
    census: census::Census,
    underreplicated: default_replicas::Underreplicated,
    moves: moves::Moves,
    log_ends: unclean::LogEnds,
    /// Its id in the history.
    term: u64,
    took_office: Instant,
    last_tick: Instant,
    rng: fastrand::Rng,
}

impl Controller {
    /// Takes office, and names the cluster if it is new. `seed` decides the ids that it makes.
    pub fn new(config: Arc<NodeConfig>, draft: &mut Draft, seed: u64, now: Instant) -> Self {
        let mut controller = Controller {
            moves: moves::Moves::new(now + config.leader_imbalance_check_interval),
            census: census::Census::default(),
            underreplicated: default_replicas::Underreplicated::default(),
            log_ends: unclean::LogEnds::default(),
            config,
            sessions: BTreeMap::new(),
            term: seed,
            took_office: now,
            last_tick: now,
            rng: fastrand::Rng::with_seed(seed),
        };
        if draft.image().cluster_id == ClusterId::default() {
            let id = ClusterId(controller.new_uuid());
            draft.edit().cluster_id = id;
            draft.note(format!("formed cluster {id}"));
        }
        controller.note_term(draft);
        controller.inherit_sessions(draft.image(), now);
        // This controller's settings may allow an election that the last one's did not.
        let reason = "a controller took office";
        controller.review_min_isr(draft, reason);
        controller.review_partitions(draft, reason);
        controller
    }

    pub fn request(&mut self, draft: &mut Draft, request: Request) -> Response {
        match request {
            Request::CreateTopics { topics, validate_only } => {
                Response::CreateTopics(self.create_topics(draft, &topics, validate_only))
            }
            Request::DeleteTopics(topics) => {
                Response::DeleteTopics(self.delete_topics(draft, &topics))
            }
            Request::AlterIsr { leader, broker_epoch, proposals } => Response::AlterIsr(
                proposals.iter().map(|p| isr::alter(draft, leader, broker_epoch, p)).collect(),
            ),
            Request::AlterConfigs { changes, validate_only } => {
                Response::Outcomes(self.alter_configs(draft, &changes, validate_only))
            }
            Request::CreatePartitions { topics, validate_only } => {
                Response::Outcomes(self.create_partitions(draft, &topics, validate_only))
            }
            Request::ReportLogEnds { replica, broker_epoch, logs } => {
                self.note_log_ends(draft, replica, broker_epoch, logs);
                Response::Outcomes(Vec::new())
            }
            Request::ElectLeaders { election, partitions } => Response::Outcomes(
                partitions.into_iter().map(|id| self.elect(draft, id, election)).collect(),
            ),
            Request::Reassign { partitions, may_change_factor } => {
                let reassign = |relocation: &NewReassignment| {
                    let before = draft.image().partition(relocation.partition).cloned();
                    self.reassign(draft, relocation, may_change_factor)?;
                    let before = before.expect("it was reassigned");
                    default_replicas::respect_choice(draft, relocation, &before);
                    Ok(())
                };
                Response::Outcomes(partitions.iter().map(reassign).collect())
            }
            Request::UnregisterBroker(node) => {
                Response::Outcomes(vec![self.unregister(draft, node)])
            }
            Request::ChangeGrants(lists) => Response::Outcomes(
                lists.into_iter().map(|list| grants::change(draft, list)).collect(),
            ),
            Request::DescribeQuorum | Request::ChangeVoter(_) => Response::Outcomes(vec![refuse(
                NotController,
                "Only the quorum's driver knows its voters.",
            )]),
            Request::AllocateProducerIds => {
                let start = draft.image().next_producer_id;
                draft.edit().next_producer_id += PRODUCER_ID_BLOCK;
                Response::AllocateProducerIds(start..start + PRODUCER_ID_BLOCK)
            }
        }
    }

    /// Keeps the image's copy of the quorum's voters current.
    pub fn note_controllers(&self, draft: &mut Draft, seats: Vec<ControllerAddress>) {
        if draft.image().controllers != seats {
            draft.edit().controllers = seats;
        }
    }

    fn new_uuid(&mut self) -> Uuid {
        // Without its top bit, an id's base64 never starts with '-' and passes for a flag.
        let bits = self.rng.u128(..) >> 1;
        uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid()
    }
}

//! Decisions about the cluster: placement, fencing, elections and reassignment.
//!
//! A [`Controller`] lives while its node is the active controller. Each of its methods takes an
//! event and edits a [`Draft`] of the next image. Its driver commits the draft as one log entry,
//! and only then passes on the answers. If the commit fails, the driver discards the controller too.

mod balancer;
mod brokers;
mod configs;
mod default_replicas;
mod directories;
mod draft;
mod election;
mod failed_disks;
mod feature_level;
mod grants;
mod inventory;
mod isr;
mod lanes;
mod leader_returns;
mod moves;
mod new_partitions;
mod placement;
mod reassignment;
mod registry;
pub mod restore;
#[cfg(test)]
mod tests;
mod topics;
mod unclean;
mod withdrawal;

use std::sync::Arc;
use std::time::Instant;

pub use brokers::{ConnectionId, Probe};
pub use draft::Draft;
pub use feature_level::BrokerLevels;
use kafka_protocol::ResponseError::{self, NotController};
use uuid::Uuid;

use self::balancer::Balancer;
use self::brokers::Brokers;
use self::default_replicas::Underreplicated;
use self::election::Elections;
use self::inventory::Inventory;
use self::moves::Moves;
use self::topics::TopicCreator;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, NodeId};
use crate::metadata::{
    Admission, ControllerAddress, Heartbeat, Image, Refusal, Registration, Request, Response,
};

/// As in Kafka: large enough that a broker seldom asks, small enough to waste on a restart.
const PRODUCER_ID_BLOCK: i64 = 1000;

pub struct Controller {
    config: Arc<NodeConfig>,
    brokers: Brokers,
    elections: Elections,
    inventory: Inventory,
    underreplicated: Underreplicated,
    moves: Moves,
    balancer: Balancer,
    /// The id of its term in the metadata's history.
    term: u64,
    rng: fastrand::Rng,
}

impl Controller {
    /// Takes over as the active controller, and names the cluster if it is new. `seed` decides the
    /// ids that it makes.
    pub fn new(config: Arc<NodeConfig>, draft: &mut Draft, seed: u64, now: Instant) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        if draft.image().cluster_id == ClusterId::default() {
            let id = ClusterId(new_uuid(&mut rng));
            draft.edit().cluster_id = id;
            draft.note(format!("formed cluster {id}"));
        }
        restore::note_term(draft, seed);
        let elections = Elections::new(config.clone());
        // This controller's settings may allow an election that the last one's did not.
        elections.review_settings(draft, "a controller became active");
        Controller {
            brokers: Brokers::new(draft.image(), config.broker_session_timeout, now),
            elections,
            inventory: Inventory::default(),
            underreplicated: Underreplicated::default(),
            moves: Moves::default(),
            balancer: Balancer::new(config.clone(), now),
            config,
            term: seed,
            rng,
        }
    }

    pub fn request(&mut self, draft: &mut Draft, request: Request) -> Response {
        match request {
            Request::CreateTopics { topics, validate_only } => {
                let (inventory, rng) = (self.inventory.of(draft.image()), &mut self.rng);
                let creator = TopicCreator { config: &self.config, inventory, rng };
                Response::CreateTopics(creator.create(draft, &topics, validate_only))
            }
            Request::DeleteTopics(topics) => {
                Response::DeleteTopics(topics::delete(draft, &self.config, &topics))
            }
            Request::AlterIsr { leader, broker_epoch, proposals } => Response::AlterIsr(
                proposals.iter().map(|p| isr::alter(draft, leader, broker_epoch, p)).collect(),
            ),
            Request::AlterConfigs { changes, validate_only } => {
                let inventory = self.inventory.of(draft.image());
                Response::Outcomes(configs::alter(
                    draft,
                    inventory,
                    (&self.elections, &self.config.groups),
                    &changes,
                    validate_only,
                ))
            }
            Request::CreatePartitions { topics, validate_only } => {
                let (inventory, config) = (self.inventory.of(draft.image()), &self.config);
                let outcomes =
                    new_partitions::create(draft, inventory, config, &topics, validate_only);
                Response::Outcomes(outcomes)
            }
            Request::ReportLogEnds { replica, broker_epoch, logs } => {
                self.elections.note_log_ends(draft, replica, broker_epoch, logs);
                Response::Outcomes(Vec::new())
            }
            Request::ReportDiskFailure(failure) => {
                failed_disks::take_offline(draft, &self.elections, failure);
                Response::Outcomes(Vec::new())
            }
            Request::ElectLeaders { election, partitions } => Response::Outcomes(
                partitions
                    .into_iter()
                    .map(|id| self.elections.elect(draft, id, election))
                    .collect(),
            ),
            Request::Reassign { partitions, may_change_factor } => {
                partitions.iter().for_each(|it| self.balancer.leave_alone(draft, it.partition));
                let reassign = |it| reassignment::reassign(draft, it, may_change_factor);
                Response::Outcomes(partitions.iter().map(reassign).collect())
            }
            Request::ChangeLanes(lanes) => {
                lanes.iter().for_each(|&(id, _)| self.balancer.leave_alone(draft, id));
                let change = |(id, lane)| lanes::change(draft, id, lane, "an operator asked");
                Response::Outcomes(lanes.into_iter().map(change).collect())
            }
            Request::EndLeaderEpochs(epochs) => {
                let end = |(id, epoch)| lanes::end_epoch(draft, id, epoch);
                Response::Outcomes(epochs.into_iter().map(end).collect())
            }
            Request::ReportLoad { broker, broker_epoch, report } => {
                self.balancer.note_report(draft.image(), (broker, broker_epoch), report)
            }
            Request::UnregisterBroker(node) => {
                Response::Outcomes(vec![registry::unregister(draft, node)])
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
    pub fn note_controllers(&self, draft: &mut Draft, controllers: Vec<ControllerAddress>) {
        if draft.image().controllers != controllers {
            draft.edit().controllers = controllers;
        }
    }

    /// Gives more replicas to topics with the default replication factor, if brokers have joined.
    /// Call it after every batch of events.
    pub fn add_default_replicas(&mut self, draft: &mut Draft) {
        self.underreplicated.add_replicas(draft, &mut self.inventory);
    }

    /// Acts on the time. Call it after every batch of events, and by [`Self::next_tick`].
    pub fn tick(&mut self, draft: &mut Draft, now: Instant) -> Vec<Probe> {
        self.excuse_own_stall(now);
        self.brokers.fence_silent(draft, &self.elections, now);
        self.balancer.tick(draft, now);
        self.moves.tick(draft, &self.config, now);
        self.brokers.finish_shutdowns(draft, &self.elections, now);
        restore::note_term(draft, self.term);
        self.brokers.record_stored_versions(draft);
        self.brokers.due_probes(draft.image(), now)
    }

    pub fn next_tick(&self, image: &Image) -> Instant {
        self.brokers.next_tick(image)
    }

    fn excuse_own_stall(&mut self, now: Instant) {
        if self.brokers.excuse_own_stall(now) {
            self.moves.restart_deadlines(now);
        }
    }

    pub fn register(
        &mut self,
        draft: &mut Draft,
        connection: ConnectionId,
        registration: Registration,
        now: Instant,
    ) -> Admission {
        self.excuse_own_stall(now);
        self.brokers.register(draft, &self.elections, connection, registration, now)
    }

    pub fn heartbeat(
        &mut self,
        draft: &mut Draft,
        connection: ConnectionId,
        beat: Heartbeat,
        now: Instant,
    ) {
        self.brokers.heartbeat(draft, &self.elections, connection, beat, now);
    }

    pub fn closed(&mut self, connection: ConnectionId, now: Instant) {
        self.brokers.closed(connection, now);
    }

    /// A broker's port has refused the probe's connection.
    pub fn refused(&mut self, draft: &mut Draft, probe: &Probe) {
        self.brokers.refused(draft, &self.elections, probe);
    }

    /// The image version that a broker last reported, and when that was.
    pub fn last_heard(&self, node: NodeId) -> Option<(u64, Instant)> {
        self.brokers.last_heard(node)
    }

    /// Whether this is some broker's latest connection. A request from any other may have been
    /// retried and answered since, and must be dropped.
    pub fn is_current(&self, connection: ConnectionId) -> bool {
        self.brokers.is_current(connection)
    }

    /// False while a broker has just lost its connection, and may be fenced in a moment.
    pub fn is_settled(&self, image: &Image, now: Instant) -> bool {
        self.brokers.is_settled(image, now)
    }
}

pub(crate) fn refuse<T>(error: ResponseError, message: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal { error, message: message.into() })
}

fn new_uuid(rng: &mut fastrand::Rng) -> Uuid {
    // Without its top bit, an id's base64 never starts with '-', so no tool takes it for a flag.
    let bits = rng.u128(..) >> 1;
    uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid()
}

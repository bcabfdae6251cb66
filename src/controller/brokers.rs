//! Brokers' registrations and sessions.
//!
//! ```text
//! registers -> Fenced        (from any status, with a new broker epoch)
//! Fenced -> Active           it heartbeats, having stored its own registration
//! Active -> ShuttingDown     it asks to leave
//! ShuttingDown -> Fenced     it has drained, and every active broker has seen the new leaders
//! any -> Fenced              its session ends, or its process is gone
//! any -> unregistered        an operator asks, and it holds no replica
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{BrokerIdNotRegistered, InvalidRequest};

use super::directories::Arrival;
use super::topics::refuse;
use super::{Controller, Draft};
use crate::ids::{BrokerEpoch, NodeId};
use crate::metadata::{
    Admission, Broker, BrokerStatus, Endpoint, FeatureLevel, Heartbeat, Image, Refusal,
    Registration,
};

/// How long live brokers get to find a new controller before it probes them.
const TAKEOVER_GRACE: Duration = Duration::from_millis(200);
/// This long after taking office or losing a connection, the first probes have been answered.
const SURVEY_TIME: Duration = Duration::from_millis(350);
/// Probes repeat because a dying process may close its listener after its connections.
const PROBE_INTERVAL: Duration = Duration::from_millis(50);
/// A broker whose disk is full or stalled holds up another's shutdown no longer than this.
const STORE_WAIT_MAX: Duration = Duration::from_secs(1);

/// Numbers a controller's connections in the order that it accepted them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// Asks the driver to connect to a broker, and to call [`Controller::refused`] if it is refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub node: NodeId,
    pub epoch: BrokerEpoch,
    pub endpoint: Endpoint,
}

/// What this controller has heard from a broker. None of it is replicated.
pub(super) struct Session {
    expires: Instant,
    /// The latest, open or not.
    connection: ConnectionId,
    /// When to probe it next; `None` while its connection is open.
    probe_at: Option<Instant>,
    /// When its connection last closed.
    lost_at: Option<Instant>,
    /// Known if it registered with this controller.
    incarnation: Option<u64>,
    seen_version: u64,
    stored_version: u64,
    heard_at: Option<Instant>,
    /// A version in which it leads nothing any more, if it is shutting down, and since when.
    left_version: Option<(u64, Instant)>,
}

impl Session {
    fn new(expires: Instant) -> Self {
        Session {
            expires,
            connection: ConnectionId::default(),
            probe_at: None,
            lost_at: None,
            incarnation: None,
            seen_version: 0,
            stored_version: 0,
            heard_at: None,
            left_version: None,
        }
    }

    fn is_connected(&self) -> bool {
        self.probe_at.is_none()
    }

    fn renew(&mut self, connection: ConnectionId, expires: Instant) {
        self.connection = connection;
        self.probe_at = None;
        self.expires = expires;
    }
}

impl Controller {
    pub(super) fn inherit_sessions(&mut self, image: &Image, now: Instant) {
        for &node in image.brokers.keys() {
            let session = Session {
                probe_at: Some(now + TAKEOVER_GRACE),
                lost_at: Some(now),
                ..Session::new(now + self.config.broker_session_timeout)
            };
            self.sessions.insert(node, session);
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
        if registration.applied.is_some_and(|applied| !draft.image().follows(applied)) {
            return Admission::OlderMetadata;
        }
        let node = registration.broker.id;
        let expires = now + self.config.broker_session_timeout;
        let epoch = BrokerEpoch(draft.next_version() as i64);
        if let Some(old) = draft.image().brokers.get(&node) {
            let session = self.sessions.get_mut(&node).expect("every broker has a session");
            if session.incarnation == Some(registration.incarnation) {
                session.renew(connection.max(session.connection), expires);
                return Admission::Granted(old.epoch);
            }
            // A dead process's request may be delayed, but it connected before its successor did.
            if connection < session.connection {
                return Admission::Duplicate;
            }
            // A data directory is locked, so whoever holds the old one has outlived its process.
            let is_unfenced = old.status != BrokerStatus::Fenced;
            let may_run_elsewhere = is_unfenced && old.directory != registration.broker.directory;
            if now < session.expires && (session.is_connected() || may_run_elsewhere) {
                return Admission::Duplicate;
            }
            if old.epoch == epoch || (is_unfenced && self.is_surveying(draft.image(), node, now)) {
                return Admission::Later;
            }
        }
        let incarnation = Some(registration.incarnation);
        self.sessions.insert(node, Session { connection, incarnation, ..Session::new(expires) });
        self.admit(draft, registration, epoch);
        Admission::Granted(epoch)
    }

    /// After a power cut, brokers that stay down must leave the ISRs before those that return do.
    /// The last to leave are the ones that may lead.
    fn is_surveying(&self, image: &Image, asking: NodeId, now: Instant) -> bool {
        now < self.took_office + SURVEY_TIME && self.unheard(image).any(|b| b.id != asking)
    }

    /// Unfenced brokers with no open connection.
    fn unheard<'a>(&self, image: &'a Image) -> impl Iterator<Item = &'a Arc<Broker>> {
        unfenced(image).filter(|broker| !self.sessions[&broker.id].is_connected())
    }

    fn admit(&self, draft: &mut Draft, registration: Registration, epoch: BrokerEpoch) {
        let arrival = Arrival::new(draft.image(), &registration, epoch);
        let mut broker = Broker { epoch, status: BrokerStatus::Fenced, ..registration.broker };
        let (node, image) = (broker.id, draft.edit());
        if image.feature_level >= FeatureLevel::V2 {
            broker.incarnation = registration.incarnation;
            broker.applied_version = registration.applied.map(|position| position.version);
            image.stored_versions.insert(node, broker.applied_version.unwrap_or(0));
        }
        image.brokers.insert(node, Arc::new(broker));
        let reason = format!("broker {node} registered with epoch {epoch}{}", arrival.describe());
        self.review_partitions_after(draft, &reason, |id, partition| arrival.judge(id, partition));
        draft.note(reason);
    }

    /// What the brokers have said that they stored.
    pub(super) fn stored_versions(&self) -> impl Iterator<Item = (NodeId, u64)> {
        let all = self.sessions.iter().map(|(&node, session)| (node, session.stored_version));
        all.filter(|&(_, version)| version > 0)
    }

    /// Only an empty broker may go. Once its data directory is forgotten, nothing could tell whether
    /// a broker that returns with its id still has the records.
    pub(super) fn unregister(&mut self, draft: &mut Draft, node: NodeId) -> Result<(), Refusal> {
        let image = draft.image();
        if !image.brokers.contains_key(&node) {
            return refuse(BrokerIdNotRegistered, format!("The cluster has no broker {node}."));
        }
        let held = image.partitions().filter(|(_, p)| p.replicas.contains(&node)).count();
        if held > 0 {
            let message = format!(
                "Broker {node} still holds {held} replica(s). Move them first, as `corelane \
                 cluster decommission {node}` does."
            );
            return refuse(InvalidRequest, message);
        }
        // Its session stays: the committed image lists it until this draft replaces that.
        let image = draft.edit();
        image.brokers.remove(&node);
        image.stored_versions.remove(&node);
        Arc::make_mut(&mut image.broker_configs).remove(&Some(node));
        draft.note(format!("broker {node} is unregistered: an operator asked"));
        Ok(())
    }

    /// A replaced process is ignored: it learns of its fate from the image.
    pub fn heartbeat(
        &mut self,
        draft: &mut Draft,
        connection: ConnectionId,
        beat: Heartbeat,
        now: Instant,
    ) {
        let Some(broker) = draft.image().brokers.get(&beat.node) else { return };
        let session = self.sessions.get_mut(&beat.node).expect("every broker has a session");
        if broker.epoch != beat.epoch || connection < session.connection {
            return;
        }
        session.renew(connection, now + self.config.broker_session_timeout);
        (session.seen_version, session.heard_at) = (beat.version, Some(now));
        session.stored_version = beat.stored_version;
        // From then on, any earlier copy of its directory is known to be older.
        let has_history = draft.image().position().is_some();
        let applied = if has_history { beat.stored_version } else { beat.version };
        match (broker.status, beat.leaving) {
            (BrokerStatus::Fenced, false) if applied >= beat.epoch.0 as u64 => {
                self.set_status(draft, &[beat.node], BrokerStatus::Active, "it has caught up");
            }
            (BrokerStatus::Active, true) => {
                self.set_status(draft, &[beat.node], BrokerStatus::ShuttingDown, "it asked to");
            }
            _ => {}
        }
    }

    /// The image version that a broker last reported, and when that was.
    pub fn last_heard(&self, node: NodeId) -> Option<(u64, Instant)> {
        let session = self.sessions.get(&node)?;
        session.heard_at.map(|at| (session.seen_version, at))
    }

    /// Whether this is some broker's latest connection. A request from any other may have been
    /// retried and answered since, and must be dropped.
    pub fn is_current(&self, connection: ConnectionId) -> bool {
        self.sessions.values().any(|session| session.connection == connection)
    }

    pub fn closed(&mut self, connection: ConnectionId, now: Instant) {
        for session in self.sessions.values_mut().filter(|s| s.connection == connection) {
            (session.probe_at, session.lost_at) = (Some(now), Some(now));
        }
    }

    /// False while a broker has just lost its connection, and may be fenced in a moment.
    pub fn is_settled(&self, image: &Image, now: Instant) -> bool {
        let mut lost_at = self.unheard(image).filter_map(|b| self.sessions[&b.id].lost_at);
        lost_at.all(|at| at + SURVEY_TIME <= now)
    }

    pub fn refused(&mut self, draft: &mut Draft, probe: &Probe) {
        if self.unheard(draft.image()).any(|b| b.id == probe.node && b.epoch == probe.epoch) {
            let why = "it has no connection to the controller, and its port refuses new ones";
            self.set_status(draft, &[probe.node], BrokerStatus::Fenced, why);
        }
    }

    /// Acts on the time. Call it after every batch of events, and by [`Self::next_tick`].
    pub fn tick(&mut self, draft: &mut Draft, now: Instant) -> Vec<Probe> {
        let timeout = self.config.broker_session_timeout;
        self.excuse_own_stall(now);
        self.last_tick = now;

        // All at once, so that one dead broker is never elected in place of another.
        let silent: Vec<_> = unfenced(draft.image())
            .map(|broker| broker.id)
            .filter(|node| self.sessions[node].expires <= now)
            .collect();
        if !silent.is_empty() {
            let why = format!("no heartbeat came for {} ms", timeout.as_millis());
            self.set_status(draft, &silent, BrokerStatus::Fenced, &why);
        }
        self.tend_moves(draft, now);
        self.finish_shutdowns(draft, now);
        self.note_term(draft);
        self.record_stored_versions(draft);
        self.due_probes(draft.image(), now)
    }

    /// After a stall the silence was ours: heartbeats may be waiting unread.
    fn excuse_own_stall(&mut self, now: Instant) {
        let timeout = self.config.broker_session_timeout;
        if now.duration_since(self.last_tick) > timeout / 2 {
            self.sessions.values_mut().for_each(|session| session.expires = now + timeout);
            self.moves.grant_afresh(now);
        }
    }

    pub fn next_tick(&self, image: &Image) -> Instant {
        let probes = unfenced(image).filter_map(|broker| self.sessions[&broker.id].probe_at);
        probes.fold(self.last_tick + self.config.broker_session_timeout / 8, Instant::min)
    }

    fn finish_shutdowns(&mut self, draft: &mut Draft, now: Instant) {
        let image = draft.image();
        let with_status = |status| unfenced(image).filter(move |b| b.status == status);
        for node in with_status(BrokerStatus::ShuttingDown).map(|broker| broker.id) {
            let session = self.sessions.get_mut(&node).expect("every broker has a session");
            if session.left_version.is_none()
                && image.partitions().all(|(_, p)| p.leader != Some(node))
            {
                session.left_version = Some((image.version, now));
            }
        }
        let seen_by_all = with_status(BrokerStatus::Active)
            .map(|broker| self.sessions[&broker.id].seen_version)
            .fold(draft.next_version() - 1, u64::min);
        // The entry that ends the shutdown then records it, so the node that stops will know an
        // earlier copy of any other's directory when it returns.
        let stored_by_all = with_status(BrokerStatus::Active)
            .map(|broker| self.sessions[&broker.id].stored_version)
            .filter(|&version| version > 0)
            .fold(u64::MAX, u64::min);
        let may_go = |(left, since)| {
            left <= seen_by_all && (left <= stored_by_all || since + STORE_WAIT_MAX <= now)
        };
        let done: Vec<_> = with_status(BrokerStatus::ShuttingDown)
            .map(|broker| broker.id)
            .filter(|node| self.sessions[node].left_version.is_some_and(may_go))
            .collect();
        if !done.is_empty() {
            self.set_status(draft, &done, BrokerStatus::Fenced, "its shutdown is complete");
        }
    }

    fn due_probes(&mut self, image: &Image, now: Instant) -> Vec<Probe> {
        let mut probes = Vec::new();
        for broker in unfenced(image) {
            let session = self.sessions.get_mut(&broker.id).expect("every broker has a session");
            if session.probe_at.is_some_and(|at| at <= now) {
                session.probe_at = Some(now + PROBE_INTERVAL);
                probes.extend(broker.endpoints.first().map(|endpoint| Probe {
                    node: broker.id,
                    epoch: broker.epoch,
                    endpoint: endpoint.clone(),
                }));
            }
        }
        probes
    }

    fn set_status(&self, draft: &mut Draft, nodes: &[NodeId], status: BrokerStatus, why: &str) {
        let state = match status {
            BrokerStatus::Fenced => "fenced",
            BrokerStatus::Active => "active",
            BrokerStatus::ShuttingDown => "shutting down",
        };
        let mut reasons = Vec::new();
        for node in nodes {
            let broker = draft.edit().brokers.get_mut(node).expect("callers name known brokers");
            Arc::make_mut(broker).status = status;
            draft.note(format!("broker {node} is {state}: {why}"));
            reasons.push(format!("broker {node} is {state}"));
        }
        self.review_partitions(draft, &reasons.join(", "));
    }
}

fn unfenced(image: &Image) -> impl Iterator<Item = &Arc<Broker>> {
    image.brokers.values().filter(|broker| broker.status != BrokerStatus::Fenced)
}

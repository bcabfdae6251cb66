//! Brokers' sessions with the active controller, and the changes of status that they lead to.
//!
//! ```text
//! registers -> Fenced        (from any status, with a new broker epoch)
//! Fenced -> Active           it heartbeats, having stored its own registration
//! Active -> ShuttingDown     it asks to leave
//! ShuttingDown -> Fenced     it has drained, and every active broker has seen the new leaders
//! any -> Fenced              its session ends, or its process is gone
//! any -> unregistered        an operator asks, and it holds no replica
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Draft;
use super::election::Elections;
use super::registry::{admit, set_status};
use crate::ids::{BrokerEpoch, NodeId};
use crate::metadata::{Admission, Broker, BrokerStatus, Endpoint, Heartbeat, Image, Registration};

/// How long live brokers get to find a new controller before it probes them.
const TAKEOVER_GRACE: Duration = Duration::from_millis(200);
/// The first probes have been answered this long after a takeover, or a lost connection.
const PROBE_WAIT: Duration = Duration::from_millis(350);
/// Probes repeat because a dying process may close its listener after its connections.
const PROBE_INTERVAL: Duration = Duration::from_millis(50);
/// A broker whose disk is full or stalled holds up another's shutdown no longer than this.
const STORE_WAIT_MAX: Duration = Duration::from_secs(1);

/// Numbers a controller's connections in the order that it accepted them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// Asks the driver to connect to a broker, and to call `Controller::refused` if it is refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub node: NodeId,
    pub epoch: BrokerEpoch,
    pub endpoint: Endpoint,
}

/// What this controller has heard from a broker. None of it is replicated.
struct BrokerSession {
    expires: Instant,
    /// Its latest connection, whether open or closed.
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
    /// If it is shutting down: the first version in which it leads nothing, and when that was.
    left_version: Option<(u64, Instant)>,
}

impl BrokerSession {
    fn new(expires: Instant) -> Self {
        BrokerSession {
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

pub(super) struct Brokers {
    sessions: BTreeMap<NodeId, BrokerSession>,
    session_timeout: Duration,
    /// When this controller became the active one.
    since: Instant,
    last_tick: Instant,
}

impl Brokers {
    /// Every broker of `image` gets a full session timeout to find this controller.
    pub fn new(image: &Image, session_timeout: Duration, now: Instant) -> Self {
        let inherited = || BrokerSession {
            probe_at: Some(now + TAKEOVER_GRACE),
            lost_at: Some(now),
            ..BrokerSession::new(now + session_timeout)
        };
        let sessions = image.brokers.keys().map(|&node| (node, inherited())).collect();
        Self { sessions, session_timeout, since: now, last_tick: now }
    }

    pub fn register(
        &mut self,
        draft: &mut Draft,
        elections: &Elections,
        connection: ConnectionId,
        registration: Registration,
        now: Instant,
    ) -> Admission {
        if registration.applied.is_some_and(|applied| !draft.image().follows(applied)) {
            return Admission::OlderMetadata;
        }
        let node = registration.broker.id;
        let expires = now + self.session_timeout;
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
            // A data directory is locked while in use. So the old process is dead if the new one
            // has its directory, but may be running elsewhere if not.
            let is_unfenced = old.status != BrokerStatus::Fenced;
            let may_run_elsewhere = is_unfenced && old.directory != registration.broker.directory;
            if now < session.expires && (session.is_connected() || may_run_elsewhere) {
                return Admission::Duplicate;
            }
            if old.epoch == epoch
                || (is_unfenced && self.is_probing_others(draft.image(), node, now))
            {
                return Admission::Later;
            }
        }
        let incarnation = Some(registration.incarnation);
        self.sessions
            .insert(node, BrokerSession { connection, incarnation, ..BrokerSession::new(expires) });
        admit(draft, elections, registration, epoch);
        Admission::Granted(epoch)
    }

    /// After a power cut, brokers that stay down must leave the ISRs before those that return do.
    /// The last to leave are the ones that may lead.
    fn is_probing_others(&self, image: &Image, asking: NodeId, now: Instant) -> bool {
        now < self.since + PROBE_WAIT && self.unheard(image).any(|b| b.id != asking)
    }

    /// Unfenced brokers with no open connection.
    fn unheard<'a>(&self, image: &'a Image) -> impl Iterator<Item = &'a Arc<Broker>> {
        unfenced(image).filter(|broker| !self.sessions[&broker.id].is_connected())
    }

    /// Copies into the metadata the versions that brokers have reported as stored. It does so only
    /// together with another change. Alone, each such entry would be stored and cause the next.
    pub fn record_stored_versions(&self, draft: &mut Draft) {
        if draft.base_version() == draft.image().version {
            return;
        }
        for (node, &BrokerSession { stored_version, .. }) in &self.sessions {
            let image = draft.image();
            let recorded = image.stored_versions.get(node).copied().unwrap_or(0);
            if image.brokers.contains_key(node) && recorded < stored_version {
                draft.edit().stored_versions.insert(*node, stored_version);
            }
        }
    }

    /// A process that has been replaced is ignored. It learns of that from the image.
    pub fn heartbeat(
        &mut self,
        draft: &mut Draft,
        elections: &Elections,
        connection: ConnectionId,
        beat: Heartbeat,
        now: Instant,
    ) {
        let Some(broker) = draft.image().brokers.get(&beat.node) else { return };
        let session = self.sessions.get_mut(&beat.node).expect("every broker has a session");
        if broker.epoch != beat.epoch || connection < session.connection {
            return;
        }
        session.renew(connection, now + self.session_timeout);
        (session.seen_version, session.heard_at) = (beat.version, Some(now));
        session.stored_version = beat.stored_version;
        // A broker becomes active only once it has stored its registration. From then on, any
        // earlier copy of its directory is known to be older.
        let has_history = draft.image().position().is_some();
        let applied = if has_history { beat.stored_version } else { beat.version };
        match (broker.status, beat.leaving) {
            (BrokerStatus::Fenced, false) if applied >= beat.epoch.0 as u64 => {
                set_status(
                    draft,
                    elections,
                    &[beat.node],
                    BrokerStatus::Active,
                    "it has caught up",
                );
            }
            (BrokerStatus::Active, true) => {
                set_status(
                    draft,
                    elections,
                    &[beat.node],
                    BrokerStatus::ShuttingDown,
                    "it asked to",
                );
            }
            _ => {}
        }
    }

    pub fn last_heard(&self, node: NodeId) -> Option<(u64, Instant)> {
        let session = self.sessions.get(&node)?;
        session.heard_at.map(|at| (session.seen_version, at))
    }

    pub fn is_current(&self, connection: ConnectionId) -> bool {
        self.sessions.values().any(|session| session.connection == connection)
    }

    pub fn closed(&mut self, connection: ConnectionId, now: Instant) {
        for session in self.sessions.values_mut().filter(|s| s.connection == connection) {
            (session.probe_at, session.lost_at) = (Some(now), Some(now));
        }
    }

    pub fn is_settled(&self, image: &Image, now: Instant) -> bool {
        let mut lost_at = self.unheard(image).filter_map(|b| self.sessions[&b.id].lost_at);
        lost_at.all(|at| at + PROBE_WAIT <= now)
    }

    pub fn refused(&mut self, draft: &mut Draft, elections: &Elections, probe: &Probe) {
        if self.unheard(draft.image()).any(|b| b.id == probe.node && b.epoch == probe.epoch) {
            let why = "it has no connection to the controller, and its port refuses new ones";
            set_status(draft, elections, &[probe.node], BrokerStatus::Fenced, why);
        }
    }

    /// Fences the brokers whose sessions have expired.
    pub fn fence_silent(&mut self, draft: &mut Draft, elections: &Elections, now: Instant) {
        self.last_tick = now;
        // All at once, so that one dead broker is never elected in place of another.
        let silent: Vec<_> = unfenced(draft.image())
            .map(|broker| broker.id)
            .filter(|node| self.sessions[node].expires <= now)
            .collect();
        if !silent.is_empty() {
            let why = format!("no heartbeat came for {} ms", self.session_timeout.as_millis());
            set_status(draft, elections, &silent, BrokerStatus::Fenced, &why);
        }
    }

    /// Renews every session if this controller has itself been stalled, since heartbeats may be
    /// waiting unread. Returns whether it has.
    pub fn excuse_own_stall(&mut self, now: Instant) -> bool {
        let has_stalled = now.duration_since(self.last_tick) > self.session_timeout / 2;
        if has_stalled {
            let expires = now + self.session_timeout;
            self.sessions.values_mut().for_each(|session| session.expires = expires);
        }
        has_stalled
    }

    pub fn next_tick(&self, image: &Image) -> Instant {
        let probes = unfenced(image).filter_map(|broker| self.sessions[&broker.id].probe_at);
        probes.fold(self.last_tick + self.session_timeout / 8, Instant::min)
    }

    pub fn finish_shutdowns(&mut self, draft: &mut Draft, elections: &Elections, now: Instant) {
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
        // The entry that ends the shutdown records these versions. So when the stopping node
        // returns, it can recognise an earlier copy of any other broker's directory.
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
            set_status(draft, elections, &done, BrokerStatus::Fenced, "its shutdown is complete");
        }
    }

    pub fn due_probes(&mut self, image: &Image, now: Instant) -> Vec<Probe> {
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
}

fn unfenced(image: &Image) -> impl Iterator<Item = &Arc<Broker>> {
    image.brokers.values().filter(|broker| broker.status != BrokerStatus::Fenced)
}

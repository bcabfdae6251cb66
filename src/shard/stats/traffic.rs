//! Who loads one shard: its counts by client, user, topic and error, and its slowest requests.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use slab::Slab;

use super::busiest::Busiest;
use super::connection_meter::{ClientProfile, ConnectionMeter, Uncollected, clip};
use super::request_log::RequestLog;
use super::request_notes::Answered;
use super::slow_requests::SlowRequests;
use super::tally::Window;
use super::topic_meter::TopicMeter;
use crate::security::Caller;
use crate::shard::warnings::ClientWarnings;
use crate::wire::error_name;
use crate::wire::traffic::{Counts, OpenConnection, Report, Row, Table};

/// A connection's meter, and who is logged in on it.
pub type Client<'a> = (&'a ConnectionMeter, &'a Caller);

/// By API key and error code: the replies that had it.
pub type ErrorCounts = BTreeMap<(i16, i16), u64>;

pub struct Traffic {
    window: Cell<Window>,
    clients: RefCell<Busiest>,
    users: RefCell<Busiest>,
    /// Those that have had traffic. The metadata cache holds each until its topic is deleted.
    topics: RefCell<Slab<Weak<TopicMeter>>>,
    errors: RefCell<ErrorCounts>,
    slow_requests: RefCell<SlowRequests>,
    request_log: RefCell<RequestLog>,
    warnings: Rc<ClientWarnings>,
}

/// Counting.
impl Traffic {
    pub(crate) fn new(warnings: Rc<ClientWarnings>, now: Instant) -> Self {
        let (clients, users, topics, errors, slow_requests, request_log) = Default::default();
        let window = Cell::new(Window::first(now));
        Self { window, clients, users, topics, errors, slow_requests, request_log, warnings }
    }

    /// For a connection that is new, or has come from another shard.
    pub(crate) fn new_connection(&self, mut profile: ClientProfile) -> ConnectionMeter {
        profile.tally.renumber(self.window.get().number);
        ConnectionMeter::new(profile)
    }

    pub(crate) fn new_topic(&self, name: &str) -> Rc<TopicMeter> {
        let meter = Rc::new(TopicMeter { name: name.into(), tally: RefCell::default() });
        self.topics.borrow_mut().insert(Rc::downgrade(&meter));
        meter
    }

    #[inline]
    pub fn count_for_topic(&self, topic: &TopicMeter, add: impl FnOnce(&mut Counts)) {
        add(topic.tally.borrow_mut().at(self.window.get().number));
    }

    /// Takes the client id of a request that has just been read.
    #[inline]
    pub fn identify(&self, client: Client<'_>, client_id: &[u8]) {
        let (meter, client_id) = (client.0, clip(client_id));
        if meter.profile.borrow().client_id != client_id {
            self.collect(client);
            client_id.clone_into(&mut meter.profile.borrow_mut().client_id);
        }
    }

    /// `elapsed` is the time from its reading to its answer.
    #[inline]
    pub(crate) fn on_answer(&self, client: Client<'_>, request: &Answered, elapsed: Duration) {
        let (meter, caller) = client;
        if !meter.notes().errors.is_empty() {
            self.on_errors(client, request);
        }
        let (mut log, profile) = (self.request_log.borrow_mut(), meter.profile.borrow());
        if log.covers(&profile.client_id) {
            log.write(profile.origin(caller), request, &meter.notes());
        }
        meter.finish(request, elapsed);
    }

    #[cold]
    fn on_errors(&self, (meter, caller): Client<'_>, request: &Answered) {
        use ResponseError::*;
        let Some(key) = request.key() else { return };
        for &error in &meter.notes().errors {
            self.count_error(key, error);
            let is_unsupported = match error {
                // That is how a newer client finds out which versions to use.
                UnsupportedVersion => key != ApiKey::ApiVersions,
                UnsupportedAssignor
                | UnsupportedCompressionType
                | UnsupportedEndpointType
                | UnsupportedForMessageFormat
                | UnsupportedSaslMechanism => true,
                _ => false,
            };
            if is_unsupported {
                let (from, who) = (caller.address, meter.describe(caller));
                let line =
                    format_args!("refused {key:?} from {from}: {} ({who})", error_name(error));
                self.warnings.warn("unsupported", line);
            }
        }
    }

    /// The errors of replies are counted by themselves. This is for a request that gets none.
    pub fn count_error(&self, key: ApiKey, error: ResponseError) {
        *self.errors.borrow_mut().entry((key as i16, error.code())).or_default() += 1;
    }

    /// Moves what a connection has counted to the rows of its client and its user.
    pub(crate) fn collect(&self, (meter, caller): Client<'_>) {
        let (Uncollected { counts, slowest }, window) = (meter.take(), self.window.get().number);
        let mut profile = meter.profile.borrow_mut();
        *profile.tally.at(window) += counts;
        if counts != Counts::default() {
            let (client_id, user) = profile.names(caller);
            self.users.borrow_mut().add((user.clone(), None), counts, window);
            self.clients.borrow_mut().add((client_id, Some(user)), counts, window);
        }
        if let Some(slow) = slowest {
            self.slow_requests.borrow_mut().add(profile.origin(caller), slow);
        }
    }

    /// Call this once every connection has been collected.
    pub(crate) fn begin_window(&self, now: Instant) {
        self.window.update(|window| window.next(now));
    }

    pub(crate) fn log_requests_of(&self, client_ids: Vec<String>) {
        self.request_log.borrow_mut().client_ids = client_ids;
    }
}

/// Reporting.
impl Traffic {
    pub fn errors(&self) -> ErrorCounts {
        self.errors.borrow().clone()
    }

    pub(crate) fn users(&self, now: Instant) -> Table {
        self.users.borrow().table(self.window.get(), now)
    }

    /// Without its topics and connections, which can be too many to list in one step.
    pub(crate) fn report(&self, now: Instant) -> Report {
        Report {
            clients: self.clients.borrow().table(self.window.get(), now),
            users: self.users(now),
            slow_requests: self.slow_requests.borrow().list(now),
            ..Report::default()
        }
    }

    pub(crate) fn topic_slots(&self) -> usize {
        self.topics.borrow().capacity()
    }

    /// Frees the slot if its topic has been deleted.
    pub(crate) fn topic_at(&self, slot: usize) -> Option<Rc<TopicMeter>> {
        let mut topics = self.topics.borrow_mut();
        let topic = topics.get(slot)?.upgrade();
        if topic.is_none() {
            topics.remove(slot);
        }
        topic
    }

    pub(crate) fn topic_row(&self, topic: &TopicMeter, now: Instant) -> Row {
        let usage = topic.tally.borrow().usage(self.window.get(), now);
        Row { name: topic.name.to_string(), user: None, usage }
    }

    pub(crate) fn connection_row(
        &self,
        (meter, caller): Client<'_>,
        listener: &str,
        now: Instant,
    ) -> OpenConnection {
        let profile = meter.profile.borrow();
        OpenConnection {
            origin: profile.origin(caller),
            listener: listener.to_owned(),
            age_ms: (now - profile.opened_at).as_millis() as u64,
            usage: profile.tally.usage(self.window.get(), now),
        }
    }
}

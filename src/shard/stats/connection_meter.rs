//! What one connection counts as it serves requests. [`Traffic`](super::Traffic) collects it every
//! few seconds, so that no request has to look up its client's name.

use std::cell::{RefCell, RefMut};
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;

use super::request_notes::{Answered, Breakdown, RequestNotes};
use super::tally::Tally;
use crate::security::Caller;
use crate::wire::traffic::{Counts, Origin};

/// Only this much is kept of a name that a client chooses.
const NAME_BYTES_MAX: usize = 256;
/// A request that takes no longer is never listed as slow.
const SLOW_FROM: Duration = Duration::from_millis(1);

pub(super) fn clip(name: &[u8]) -> &[u8] {
    &name[..name.len().min(NAME_BYTES_MAX)]
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(clip(name)).into_owned()
}

/// The part that goes along when the connection moves to another shard.
#[derive(Clone)]
pub struct ClientProfile {
    peer: Option<SocketAddr>,
    /// Of its last request.
    pub(super) client_id: Vec<u8>,
    software: String,
    pub(super) opened_at: Instant,
    /// What has been collected.
    pub(super) tally: Tally,
}

impl ClientProfile {
    pub fn new(peer: Option<SocketAddr>, opened_at: Instant) -> Self {
        let peer = peer.map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let (client_id, software, tally) = Default::default();
        Self { peer, client_id, software, opened_at, tally }
    }

    pub(super) fn names(&self, caller: &Caller) -> (String, String) {
        (text(&self.client_id), text(caller.principal.as_bytes()))
    }

    /// Its broker is left for the report to fill in.
    pub(super) fn origin(&self, caller: &Caller) -> Origin {
        let address = self.peer.map(|peer| peer.to_string()).unwrap_or_default();
        let (client_id, user) = self.names(caller);
        Origin { broker: -1, address, client_id, user, software: self.software.clone() }
    }
}

#[derive(Clone)]
pub(super) struct Slow {
    pub key: ApiKey,
    pub partition: Option<(Rc<str>, i32)>,
    pub answered_at: Instant,
    pub time: Breakdown,
}

/// What has happened since the last collection.
#[derive(Default)]
pub(super) struct Uncollected {
    pub counts: Counts,
    pub slowest: Option<Slow>,
}

struct State {
    uncollected: Uncollected,
    notes: RequestNotes,
    last_answered_at: Instant,
    /// When it last answered a request that had waited on purpose.
    wait_ended_at: Instant,
    /// By how much its last request has lengthened its throttle.
    last_throttle_us: u64,
}

pub struct ConnectionMeter {
    pub(super) profile: RefCell<ClientProfile>,
    state: RefCell<State>,
}

impl ConnectionMeter {
    pub(super) fn new(profile: ClientProfile) -> Self {
        let state = State {
            uncollected: Uncollected::default(),
            notes: RequestNotes::default(),
            last_answered_at: profile.opened_at,
            wait_ended_at: profile.opened_at,
            last_throttle_us: 0,
        };
        Self { profile: profile.into(), state: state.into() }
    }

    pub fn profile(&self) -> ClientProfile {
        self.profile.borrow().clone()
    }

    #[inline]
    pub fn counts(&self) -> RefMut<'_, Counts> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.uncollected.counts)
    }

    /// Those of the request that is being answered, so only a reply may use them.
    #[inline]
    pub fn notes(&self) -> RefMut<'_, RequestNotes> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.notes)
    }

    pub fn set_software(&self, name: &str, version: &str) {
        let [name, version] = [name, version].map(|part| text(part.as_bytes()));
        self.profile.borrow_mut().software = format!("{name} {version}").trim().to_owned();
    }

    pub fn add_throttle(&self, time: Duration) {
        let state = &mut *self.state.borrow_mut();
        state.last_throttle_us = time.as_micros() as u64;
        state.uncollected.counts.throttled_us += state.last_throttle_us;
    }

    /// What the request that has just been given `throttle_time_ms` has added to the throttle.
    /// Requests in flight together are each told nearly the same pause, which counts only once.
    #[inline]
    pub fn throttled_us(&self, throttle_time_ms: i32) -> u64 {
        if throttle_time_ms > 0 { self.state.borrow().last_throttle_us } else { 0 }
    }

    /// Counts a request that took `elapsed` since it was read, and clears its notes.
    #[inline]
    pub(super) fn finish(&self, request: &Answered, elapsed: Duration) {
        let state = &mut *self.state.borrow_mut();
        state.uncollected.counts.errors += u64::from(!state.notes.errors.is_empty());
        let slowest = state.uncollected.slowest.as_ref().map_or(SLOW_FROM, |it| it.time.total);
        if elapsed > slowest {
            let start = request.read_at.max(state.wait_ended_at);
            let time = state.notes.breakdown(request, start, state.last_answered_at);
            if let Some(key) = request.key().filter(|_| time.total > slowest) {
                let (partition, answered_at) = (state.notes.partition.take(), request.answered_at);
                state.uncollected.slowest = Some(Slow { key, partition, answered_at, time });
            }
        }
        state.last_answered_at = request.answered_at;
        if state.notes.has_waited {
            state.wait_ended_at = request.answered_at;
        }
        state.notes = RequestNotes::default();
    }

    pub(super) fn take(&self) -> Uncollected {
        std::mem::take(&mut self.state.borrow_mut().uncollected)
    }

    /// Names the client in a log line.
    pub fn describe(&self, caller: &Caller) -> impl fmt::Display + use<> {
        let Origin { client_id, user, software, .. } = self.profile.borrow().origin(caller);
        format!("client_id={client_id:?} software={software:?} user={user:?}")
    }
}

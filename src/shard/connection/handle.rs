//! The part of a client's connection that request handlers and the rest of the shard can see.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Instant;

use futures_lite::FutureExt;

use super::auth::Authentication;
use super::placement::Traffic;
use crate::replication::Watcher;
use crate::runtime::Timer;
use crate::security::ConnectionQuota;
use crate::shard::memory::Holder;
use crate::shard::stats::{self, ClientProfile, ConnectionMeter};
use crate::wire::Output;

/// Closes a connection once the earlier replies have been sent. It holds the reason to log, or
/// `None` if there is nothing more to log.
#[derive(Debug)]
pub struct Close(pub Option<String>);

impl Close {
    pub fn because(reason: impl Into<String>) -> Self {
        Self(Some(reason.into()))
    }
}

/// What another task has asked the connection's task to do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Interrupt {
    /// Close the socket without sending what is left, and drop the first reply. The requests that
    /// have arrived behind it are still carried out.
    ShutDown,
    /// Close at once, and start no further request.
    Abort,
}

/// What is known of a client, which goes along when its connection moves to another shard.
pub struct ClientState {
    pub auth: Authentication,
    peer: Option<SocketAddr>,
    minds_dead_brokers: bool,
    quotas: [ConnectionQuota; 2],
    muted_until: Option<Instant>,
    profile: ClientProfile,
}

impl ClientState {
    pub fn new(auth: Authentication, peer: Option<SocketAddr>, now: Instant) -> Self {
        let (minds_dead_brokers, quotas, muted_until) = Default::default();
        Self {
            auth,
            peer,
            minds_dead_brokers,
            quotas,
            muted_until,
            profile: ClientProfile::new(peer, now),
        }
    }
}

pub struct Connection {
    pub listener: Rc<str>,
    pub peer: Option<SocketAddr>,
    pub auth: Authentication,
    pub memory: Rc<Holder>,
    pub output: RefCell<Output>,
    pub meter: ConnectionMeter,
    /// Its client may fail if Metadata lists a broker that is dead.
    pub minds_dead_brokers: Cell<bool>,
    /// When one of its fetches last went to the disk.
    pub read_disk_at: Cell<Option<Instant>>,
    /// By `QuotaKind`.
    pub(super) quotas: RefCell<[ConnectionQuota; 2]>,
    /// It is over a quota, and is not read until then.
    pub(super) muted_until: Cell<Option<Instant>>,
    /// Since when nothing has moved. `None` while the client is only waiting for a reply.
    pub(super) idle_since: Cell<Option<Instant>>,
    /// It holds memory for a request that has not fully arrived.
    pub(super) is_mid_request: Cell<bool>,
    /// It has been shut down for holding memory that others need.
    pub(super) was_evicted: Cell<bool>,
    pub(super) traffic: Cell<Traffic>,
    watcher: Watcher,
    waker: Waker,
    has_change: Cell<bool>,
    has_ended: Cell<bool>,
    interrupt: Cell<Option<Interrupt>>,
    extra_request_bytes: Cell<usize>,
    is_request_released: Cell<bool>,
}

impl Connection {
    pub(super) fn new(
        listener: Rc<str>,
        client: ClientState,
        watcher: Watcher,
        waker: Waker,
        traffic: &stats::Traffic,
    ) -> Self {
        Self {
            listener,
            peer: client.peer,
            auth: client.auth,
            memory: Rc::new(Holder::new(waker.clone())),
            output: RefCell::default(),
            meter: traffic.new_connection(client.profile),
            minds_dead_brokers: Cell::new(client.minds_dead_brokers),
            read_disk_at: Cell::new(None),
            quotas: RefCell::new(client.quotas),
            muted_until: Cell::new(client.muted_until),
            idle_since: Cell::new(None),
            is_mid_request: Cell::new(false),
            was_evicted: Cell::new(false),
            traffic: Cell::default(),
            watcher,
            waker,
            has_change: Cell::new(false),
            has_ended: Cell::new(false),
            interrupt: Cell::new(None),
            extra_request_bytes: Cell::new(0),
            is_request_released: Cell::new(false),
        }
    }

    pub(super) fn take_state(&self) -> ClientState {
        ClientState {
            auth: self.auth.take(),
            peer: self.peer,
            minds_dead_brokers: self.minds_dead_brokers.get(),
            quotas: self.quotas.take(),
            muted_until: self.muted_until.get(),
            profile: self.meter.profile(),
        }
    }

    /// Says which shards own the partitions of the request being handled. A connection moves to the
    /// shard that most of its requests are for.
    #[inline]
    pub fn note_owners(&self, mut owners: impl Iterator<Item = usize>) {
        if let Some(first) = owners.next() {
            let sole = owners.all(|owner| owner == first).then_some(first);
            self.traffic.update(|traffic| traffic.with(sole));
        }
    }

    pub(super) fn peer_name(&self) -> String {
        self.peer.map(|peer| peer.to_string()).unwrap_or_default()
    }

    /// Says that the request being handled takes this much memory beyond its own bytes.
    pub fn charge(&self, bytes: usize) {
        self.extra_request_bytes.set(bytes);
    }

    pub(super) fn take_charge(&self) -> usize {
        self.extra_request_bytes.take()
    }

    /// Says that the request being answered no longer takes memory, though its reply will wait.
    pub fn release_request(&self) {
        self.is_request_released.set(true);
    }

    pub(super) fn take_release(&self) -> bool {
        self.is_request_released.take()
    }

    /// Whether the client will send nothing more.
    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    pub(super) fn note_end(&self) {
        self.has_ended.set(true);
    }

    /// Completes with `timer`, or once the client has gone. It registers no waker for the latter,
    /// so only this connection's own replies may await it.
    pub async fn wait_until(&self, timer: impl Timer) {
        self.meter.notes().note_wait();
        poll_fn(|_| if self.has_ended() { Poll::Ready(()) } else { Poll::Pending }).or(timer).await;
    }

    /// Identifies the connection to the shards whose partitions its fetches wait for.
    pub fn watcher(&self) -> Watcher {
        self.watcher
    }

    /// Call this before reading partitions, and then wait with [`Self::partition_change`].
    pub fn forget_changes(&self) {
        self.has_change.set(false);
    }

    /// Completes once a watched partition has changed. Only this connection's replies may await it.
    pub async fn partition_change(&self) {
        poll_fn(|_| if self.has_change.get() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub(super) fn note_partition_change(&self) {
        if !self.has_change.replace(true) {
            self.wake();
        }
    }

    pub(super) fn interrupt(&self, interrupt: Interrupt) {
        self.interrupt.update(|earlier| earlier.max(Some(interrupt)));
        self.wake();
    }

    pub(super) fn take_interrupt(&self) -> Option<Interrupt> {
        self.interrupt.take()
    }

    pub(super) fn wake(&self) {
        self.waker.wake_by_ref();
    }
}

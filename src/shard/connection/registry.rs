//! The client connections of one shard, and the rules for closing those that are idle or stalled.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::rc::Rc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::handle::{Connection, Interrupt};
use super::handler::Handler;
use crate::metadata::Grants;
use crate::replication::{Waiter, Watcher};
use crate::shard::memory::{Budget, Share};
use crate::shard::warnings::ClientWarnings;

/// How long a connection may hold memory that others need, without progress. It is counted in
/// ticks, so that a shard that was held up itself does not blame its clients.
const GRACE_TICKS: u32 = 40;
/// The same, while more connections wait for a share than hold it.
const CROWDED_GRACE_TICKS: u32 = 10;
/// A reply that is stuck for this long is copied, which frees the larger buffers it points into.
const UNPIN_TICKS: u32 = 4;

pub struct Connections {
    shard: usize,
    all: RefCell<Slab<Rc<Connection>>>,
    warnings: Rc<ClientWarnings>,
    last_tick: Cell<Instant>,
    consumer_wakeups: Cell<u64>,
}

impl Connections {
    pub fn new(shard: usize, warnings: Rc<ClientWarnings>, now: Instant) -> Self {
        let (all, consumer_wakeups) = Default::default();
        Self { shard, all, warnings, last_tick: Cell::new(now), consumer_wakeups }
    }

    pub fn count(&self) -> usize {
        self.all.borrow().len()
    }

    /// Every connection's key is below this.
    pub fn slots(&self) -> usize {
        self.all.borrow().capacity()
    }

    pub fn get(&self, key: usize) -> Option<Rc<Connection>> {
        self.all.borrow().get(key).cloned()
    }

    /// Returns the connection's key too.
    pub(super) fn insert(
        &self,
        make: impl FnOnce(Watcher) -> Connection,
    ) -> (usize, Rc<Connection>) {
        let mut all = self.all.borrow_mut();
        let watcher = Watcher { shard: self.shard, waiter: Waiter::Connection(all.vacant_key()) };
        let connection = Rc::new(make(watcher));
        (all.insert(connection.clone()), connection)
    }

    pub(super) fn remove(&self, key: usize) {
        self.all.borrow_mut().remove(key);
    }

    /// A clock that is precise enough for idle times, and costs nothing to read.
    pub(super) fn last_tick(&self) -> Instant {
        self.last_tick.get()
    }

    /// Wakes whoever waits for a partition that has changed. If a new connection has taken the key
    /// of a closed one, it merely reads once for nothing.
    pub fn wake_consumer(&self, waiter: Waiter, handler: &dyn Handler) {
        self.consumer_wakeups.update(|count| count + 1);
        match waiter {
            Waiter::Connection(key) => {
                self.all.borrow().get(key).into_iter().for_each(|it| it.note_partition_change());
            }
            Waiter::Session { slot, partition } => handler.on_partition_change(slot, partition),
        }
    }

    pub(super) fn consumer_wakeups(&self) -> u64 {
        self.consumer_wakeups.get()
    }

    pub fn close_idle(&self, idle_max: Duration, now: Instant) {
        for (_, connection) in self.all.borrow().iter() {
            if connection.idle_since.get().is_some_and(|since| now - since > idle_max) {
                connection.interrupt(Interrupt::ShutDown);
            }
        }
    }

    pub fn close_those_of_deleted_users(&self, grants: &Grants) {
        for (_, connection) in self.all.borrow().iter() {
            if connection.auth.is_credential_deleted(grants) {
                let (peer, user) = (connection.peer_name(), &connection.auth.caller().principal);
                let line = format_args!(
                    "closed the connection from {peer}: the password of {user:?} was deleted"
                );
                self.warnings.warn("deleted user", line);
                connection.interrupt(Interrupt::Abort);
            }
        }
    }

    /// Takes memory back from the connections that hold it without making progress.
    pub fn tick(&self, budget: &Budget, now: Instant) {
        self.last_tick.set(now);
        for share in [Share::Requests, Share::Oversized, Share::Replies] {
            if budget.held(share) > 0 {
                self.review_holders(budget, share);
            }
        }
    }

    fn review_holders(&self, budget: &Budget, share: Share) {
        let (is_wanted, all) = (budget.take_demand(share), self.all.borrow());
        let holders = all.iter().map(|(_, it)| &**it).filter(|it| it.memory.held(share) > 0);
        let holders: Vec<_> = holders.collect();
        for holder in &holders {
            holder.memory.tick(share);
            if share == Share::Replies && holder.memory.stalled_ticks(share) >= UNPIN_TICKS {
                holder.output.borrow_mut().unpin();
                if is_wanted {
                    // A socket reports room only once it has a lot. Trying to send shows whether
                    // the client is reading slowly or not at all.
                    holder.wake();
                }
            }
        }
        if is_wanted {
            self.close_stalled(budget, share, holders);
        }
    }

    /// Frees up to half of the share. Connections that wait for their client are closed before
    /// those that wait for the broker, as a long poll does.
    fn close_stalled(&self, budget: &Budget, share: Share, mut holders: Vec<&Connection>) {
        let is_crowded = budget.waiting(share) > holders.len();
        let awaits_broker = |it: &Connection| share == Share::Requests && !it.is_mid_request.get();
        let stalled_ticks = |it: &Connection| it.memory.stalled_ticks(share);
        let held = |it: &Connection| it.memory.held(share);
        let mut all: usize = holders.iter().map(|it| held(it)).sum();
        let mut parked: usize = holders.iter().filter(|h| awaits_broker(h)).map(|h| held(h)).sum();
        holders.sort_by_key(|holder| (awaits_broker(holder), Reverse(stalled_ticks(holder))));
        for holder in holders {
            let is_parked = awaits_broker(holder);
            let grace = if is_crowded && !is_parked { CROWDED_GRACE_TICKS } else { GRACE_TICKS };
            let left = if is_parked { parked } else { all };
            if stalled_ticks(holder) < grace || left <= budget.limit(share) / 2 {
                continue;
            }
            let (bytes, peer) = (held(holder), holder.peer_name());
            all -= bytes;
            parked -= if is_parked { bytes } else { 0 };
            let what = match share {
                Share::Replies => "replies that it does not read",
                _ if is_parked => "requests that wait",
                _ => "a request that it does not finish",
            };
            let line = format_args!(
                "closed the connection from {peer}: it holds {bytes} bytes for {what}, and others \
                 need the memory; fix the client or raise shard.memory.bytes"
            );
            // It may outlive its socket for many ticks, while it carries out its last requests.
            if !holder.was_evicted.replace(true) {
                self.warnings.warn(what, line);
            }
            holder.interrupt(Interrupt::ShutDown);
        }
    }
}

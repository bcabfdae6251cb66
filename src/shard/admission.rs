//! Counts client connections against their limits, and divides the file descriptors.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mail::Mailbox;
use super::state::Shard;
use crate::runtime::Runtime;

/// A shard has this much of its memory for each connection that it may serve.
const MEMORY_PER_CONNECTION: usize = 8 << 10;
/// Callers past a limit that are being given the time to say that they are followers.
const ON_TRIAL_MAX: usize = 16;

/// What a node needs with no client: its own, and each shard's rings, journal and reads.
pub fn reserved_descriptors(shard_count: usize) -> u64 {
    80 + 15 * shard_count as u64
}

/// Of the whole node, kept by the shard that accepts.
#[derive(Default)]
pub(super) struct Census {
    by_address: RefCell<HashMap<IpAddr, usize>>,
    by_listener: RefCell<HashMap<Arc<str>, usize>>,
    creation_rate: CreationRate,
    clients: Cell<usize>,
    on_trial: Cell<usize>,
    /// How many segment files each shard was last told that it may keep open.
    open_segments_max: Cell<Option<usize>>,
}

/// Holds new connections to `max.connection.creation.rate`.
#[derive(Default)]
pub(super) struct CreationRate {
    /// Until when the connections so far have used the rate up.
    spent_until: Cell<Option<Instant>>,
}

impl CreationRate {
    /// Counts a connection, and returns how long it must wait. As in Kafka, a rate of 0 lets one in
    /// each second.
    fn charge(&self, per_second: Option<u32>, burst: Duration, now: Instant) -> Duration {
        let Some(per_second) = per_second else { return Duration::ZERO };
        let start = self.spent_until.get().map_or(now, |end| end.max(now));
        let end = start + Duration::from_secs(1) / per_second.max(1);
        self.spent_until.set(Some(end));
        (end - now).saturating_sub(burst)
    }
}

/// A connection's place in the census, until it is dropped.
pub(super) struct Ticket<R: Runtime> {
    home: Arc<Mailbox<R>>,
    address: IpAddr,
    listener: Arc<str>,
    /// Why it may stay only if it is a follower.
    pub refusal: Option<Refusal>,
}

pub(super) struct Refusal {
    limit: &'static str,
    line: String,
}

impl<R: Runtime> Drop for Ticket<R> {
    fn drop(&mut self) {
        let (address, is_on_trial) = (self.address, self.refusal.is_some());
        let listener = self.listener.clone();
        self.home.post(move |shard| {
            let census = &shard.census;
            if is_on_trial {
                return census.on_trial.set(census.on_trial.get() - 1);
            }
            census.clients.set(census.clients.get() - 1);
            census.by_listener.borrow_mut().entry(listener).and_modify(|count| *count -= 1);
            let mut by_address = census.by_address.borrow_mut();
            match by_address.get_mut(&address) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(by_address.remove(&address)),
            }
        });
    }
}

impl<R: Runtime> Shard<R> {
    /// How long a new connection must wait. `own` is its listener's rate.
    pub(super) fn creation_delay(&self, listener: &str, own: &CreationRate) -> Duration {
        let (config, now) = (&self.config, self.runtime.now());
        let (limits, burst) = (&config.connection_limits, config.security.quota_burst);
        // As in Kafka, a flood of clients must not hold up followers that have their own listener.
        let is_spared = listener == config.inter_broker_listener
            && config.listeners.iter().filter(|it| !it.is_controller).count() > 1;
        let shared = limits.node.per_second.filter(|_| !is_spared);
        let delay = own.charge(limits.listeners[listener].per_second, burst, now);
        delay.max(self.census.creation_rate.charge(shared, burst, now))
    }

    /// `None` if the connection is to be closed at once.
    pub(super) fn admit(&self, address: IpAddr, listener: Arc<str>) -> Option<Ticket<R>> {
        let (census, refusal) = (&self.census, self.refusal_for(address, &listener));
        let may_be_follower = *listener == self.config.inter_broker_listener;
        match &refusal {
            None => {
                census.clients.set(census.clients.get() + 1);
                *census.by_address.borrow_mut().entry(address).or_default() += 1;
                *census.by_listener.borrow_mut().entry(listener.clone()).or_default() += 1;
                self.share_out_descriptors();
            }
            Some(_) if may_be_follower && census.on_trial.get() < ON_TRIAL_MAX => {
                census.on_trial.set(census.on_trial.get() + 1);
            }
            Some(refusal) => {
                self.warn_of_refusal(refusal);
                return None;
            }
        }
        Some(Ticket { home: self.mailboxes[self.index].clone(), address, listener, refusal })
    }

    /// Whether the next client would be refused, whatever its address. Only the shard that accepts
    /// knows.
    pub(super) fn is_at_connection_limit(&self) -> bool {
        self.node_limits().into_iter().any(|(count, most, _)| count >= most)
    }

    pub(super) fn warn_of_refusal(&self, refusal: &Refusal) {
        self.warn_of_limit(refusal.limit, format_args!("{}", refusal.line));
    }

    /// Each limit's count of clients, its greatest value and its name.
    fn node_limits(&self) -> [(usize, usize, &'static str); 3] {
        let (config, all) = (&self.config, self.census.clients.get());
        let by_memory = config.shard_memory_bytes / MEMORY_PER_CONNECTION * self.shard_count();
        [
            (all, config.connection_limits.node.count, "max.connections"),
            (
                all,
                self.lendable(self.runtime.descriptors_max()),
                "the limit on open files (ulimit -n)",
            ),
            (all, by_memory, "shard.memory.bytes"),
        ]
    }

    fn refusal_for(&self, address: IpAddr, listener: &str) -> Option<Refusal> {
        let (census, limits) = (&self.census, &self.config.connection_limits);
        let own = census.by_address.borrow().get(&address).copied().unwrap_or(0);
        let of_address = match limits.overrides.get(&address.to_string()) {
            Some(&most) => (own, most, "max.connections.per.ip.overrides"),
            None => (own, limits.per_address, "max.connections.per.ip"),
        };
        let beside = census.by_listener.borrow().get(listener).copied().unwrap_or(0);
        let of_listener =
            (beside, limits.listeners[listener].count, "its listener's max.connections");
        let mut limits = [of_address, of_listener].into_iter().chain(self.node_limits());
        let (_, most, limit) = limits.find(|(count, most, _)| count >= most)?;
        let line = format!(
            "refused a connection from {address}: {limit} allows {most} clients; raise it, or \
             close some"
        );
        Some(Refusal { limit, line })
    }

    /// How many of its `descriptors` the node does not keep for itself.
    fn lendable(&self, descriptors: u64) -> usize {
        let shards = self.shard_count();
        // A link in each direction between each shard and each other broker.
        let links = 2 * shards * self.image().brokers.len().saturating_sub(1);
        let kept = (descriptors / 4).max(reserved_descriptors(shards)) + links as u64;
        descriptors.saturating_sub(kept) as usize
    }

    /// For the shard that accepts: tells all shards how many segments they may keep open.
    pub(super) fn share_out_descriptors(&self) {
        let (descriptors, clients) = (self.runtime.descriptors_max(), self.census.clients.get());
        let all = open_segments_max(descriptors as usize, self.lendable(descriptors), clients);
        let each = all / self.shard_count();
        if self.census.open_segments_max.replace(Some(each)) != Some(each) {
            for mailbox in self.mailboxes.iter() {
                mailbox.post(move |shard| shard.storage.store().keep_segments_open(each));
            }
        }
    }
}

/// What `clients` leave of the `lendable` descriptors, but at least an eighth of all. It moves in
/// steps, so that few connections cause mail.
fn open_segments_max(descriptors: usize, lendable: usize, clients: usize) -> usize {
    let taken = clients.next_multiple_of((descriptors / 16).max(1));
    lendable.saturating_sub(taken).max(descriptors / 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_wait_once_a_burst_is_spent_and_until_it_has_refilled() {
        let (rate, start, second) =
            (CreationRate::default(), Instant::now(), Duration::from_secs(1));
        let delay = |now| rate.charge(Some(2), second, now).as_millis();
        assert_eq!([start; 4].map(delay), [0, 0, 500, 1000]);
        assert_eq!([start + 60 * second; 3].map(delay), [0, 0, 500]);
        assert!(rate.charge(None, second, start).is_zero());
    }

    #[test]
    fn segments_get_the_descriptors_that_the_node_and_its_clients_leave() {
        let beside = |clients| open_segments_max(1600, 1200, clients);
        assert_eq!([0, 1, 100, 101, 1000, 1200].map(beside), [1200, 1100, 1100, 1000, 200, 200]);
        assert_eq!([464, 0].map(|lendable| open_segments_max(1024, lendable, 0)), [464, 128]);
    }
}

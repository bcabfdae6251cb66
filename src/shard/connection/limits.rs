//! Counts the node's client connections against their limits, and divides the file descriptors.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::NodeConfig;
use crate::runtime::Runtime;
use crate::shard::memory::MemoryPlan;
use crate::shard::metadata_cache::MetadataCache;

/// Slots that are reserved for replication, so that followers can connect when clients have reached
/// a limit. A connection keeps one only until it has shown whether it is a follower.
const FOLLOWER_SLOTS: usize = 16;

/// The descriptors that a node needs without any client: its own, each shard's, and those of a
/// shard's journal on each further disk.
pub fn reserved_descriptors(config: &NodeConfig) -> u64 {
    (80 + (15 + 10 * config.other_log_dirs.len()) * config.shard_cores.len()) as u64
}

/// Holds new connections to `max.connection.creation.rate`.
#[derive(Default)]
pub struct CreationRate {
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

/// What a connection is counted as, until it is [released](ConnectionLimits::release).
#[derive(Clone)]
pub enum Slot {
    Client(IpAddr, Arc<str>),
    /// One of the [`FOLLOWER_SLOTS`]. If the peer turns out to be a client, it is refused.
    FollowerOnly(Refusal),
}

#[derive(Clone)]
pub struct Refusal {
    pub limit: &'static str,
    pub line: String,
}

#[derive(Default)]
struct Counts {
    clients: usize,
    by_address: HashMap<IpAddr, usize>,
    by_listener: HashMap<Arc<str>, usize>,
    follower_slots: usize,
    /// How many segment files each shard was last allowed to keep open.
    open_segments_max: Option<usize>,
}

/// The counts are for the whole node, and only the shard that accepts connections has any.
pub struct ConnectionLimits<R> {
    runtime: R,
    config: Arc<NodeConfig>,
    metadata: Rc<MetadataCache>,
    shard_count: usize,
    max_by_memory: usize,
    creation_rate: CreationRate,
    counts: RefCell<Counts>,
}

impl<R: Runtime> ConnectionLimits<R> {
    pub fn new(
        runtime: R,
        config: Arc<NodeConfig>,
        metadata: Rc<MetadataCache>,
        plan: &MemoryPlan,
        shard_count: usize,
    ) -> Self {
        let (creation_rate, counts) = Default::default();
        let max_by_memory = plan.connections_max * shard_count;
        Self { runtime, config, metadata, shard_count, max_by_memory, creation_rate, counts }
    }

    /// How long a new connection must wait. `own` is its listener's rate.
    pub fn creation_delay(&self, listener: &str, own: &CreationRate) -> Duration {
        let (config, now) = (&self.config, self.runtime.now());
        let (limits, burst) = (&config.connection_limits, config.security.quota_burst);
        // As in Kafka, a flood of clients must not hold up followers that have their own listener.
        let is_exempt = listener == config.inter_broker_listener
            && config.listeners.iter().filter(|it| !it.is_controller).count() > 1;
        let shared = limits.node.per_second.filter(|_| !is_exempt);
        let delay = own.charge(limits.listeners[listener].per_second, burst, now);
        delay.max(self.creation_rate.charge(shared, burst, now))
    }

    pub fn admit(&self, address: IpAddr, listener: &Arc<str>) -> Result<Slot, Refusal> {
        let refusal = self.refusal_for(address, listener);
        let may_be_follower = **listener == self.config.inter_broker_listener;
        let mut counts = self.counts.borrow_mut();
        match refusal {
            None => {
                counts.clients += 1;
                *counts.by_address.entry(address).or_default() += 1;
                *counts.by_listener.entry(listener.clone()).or_default() += 1;
                Ok(Slot::Client(address, listener.clone()))
            }
            Some(refusal) if may_be_follower && counts.follower_slots < FOLLOWER_SLOTS => {
                counts.follower_slots += 1;
                Ok(Slot::FollowerOnly(refusal))
            }
            Some(refusal) => Err(refusal),
        }
    }

    pub fn release(&self, slot: Slot) {
        let mut counts = self.counts.borrow_mut();
        let Slot::Client(address, listener) = slot else { return counts.follower_slots -= 1 };
        counts.clients -= 1;
        counts.by_listener.entry(listener).and_modify(|count| *count -= 1);
        match counts.by_address.get_mut(&address) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.by_address.remove(&address)),
        }
    }

    /// Whether the next client would be refused, whatever its address.
    pub fn is_full(&self) -> bool {
        self.node_limits().into_iter().any(|(count, most, _)| count >= most)
    }

    /// For each limit: its count of clients, its maximum and its name.
    fn node_limits(&self) -> [(usize, usize, &'static str); 3] {
        let clients = self.counts.borrow().clients;
        let spare = self.spare_descriptors(self.runtime.descriptors_max());
        [
            (clients, self.config.connection_limits.node.count, "max.connections"),
            (clients, spare, "the limit on open files (ulimit -n)"),
            (clients, self.max_by_memory, "shard.memory.bytes"),
        ]
    }

    fn refusal_for(&self, address: IpAddr, listener: &str) -> Option<Refusal> {
        let (counts, limits) = (self.counts.borrow(), &self.config.connection_limits);
        let own = counts.by_address.get(&address).copied().unwrap_or(0);
        let of_address = match limits.overrides.get(&address.to_string()) {
            Some(&most) => (own, most, "max.connections.per.ip.overrides"),
            None => (own, limits.per_address, "max.connections.per.ip"),
        };
        let beside = counts.by_listener.get(listener).copied().unwrap_or(0);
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

    /// How many of its `descriptors` the node can give to clients and open segments.
    fn spare_descriptors(&self, descriptors: u64) -> usize {
        // Each shard connects to and from each other broker, for records and for transactions.
        let peers = 4 * self.shard_count * self.metadata.image().brokers.len().saturating_sub(1);
        let kept = (descriptors / 4).max(reserved_descriptors(&self.config)) + peers as u64;
        descriptors.saturating_sub(kept) as usize
    }

    /// How many segment files each shard may keep open, if that has changed since the last call.
    pub fn new_open_segments_max(&self) -> Option<usize> {
        let (descriptors, mut counts) = (self.runtime.descriptors_max(), self.counts.borrow_mut());
        let spare = self.spare_descriptors(descriptors);
        let each =
            open_segments_max(descriptors as usize, spare, counts.clients) / self.shard_count;
        (counts.open_segments_max.replace(each) != Some(each)).then_some(each)
    }
}

/// What `clients` leave of the `spare` descriptors, but at least an eighth of all. It moves in
/// steps, so that few new connections cause a message to every shard.
fn open_segments_max(descriptors: usize, spare: usize, clients: usize) -> usize {
    let taken = clients.next_multiple_of((descriptors / 16).max(1));
    spare.saturating_sub(taken).max(descriptors / 8)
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
        assert_eq!([464, 0].map(|spare| open_segments_max(1024, spare, 0)), [464, 128]);
    }
}

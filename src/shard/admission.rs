//! Counts client connections against their limits, and divides the file descriptors.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use super::mail::Mailbox;
use super::state::Shard;

/// A shard has this much of its memory for each connection that it may serve.
const MEMORY_PER_CONNECTION: usize = 8 << 10;
/// Callers past a limit that are being given the time to say that they are followers.
const ON_TRIAL_MAX: usize = 16;

/// What a node needs with no client: its own, and each shard's rings, journal and reads.
pub fn reserved_descriptors(shard_count: usize) -> u64 {
    80 + 15 * shard_count as u64
}

/// Read each time, since `prlimit` can change it.
pub(super) fn descriptors_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Of the whole node, kept by the shard that accepts.
#[derive(Default)]
pub(super) struct Census {
    by_address: RefCell<HashMap<IpAddr, usize>>,
    clients: Cell<usize>,
    on_trial: Cell<usize>,
    /// How many segment files each shard was last told that it may keep open.
    open_segments_max: Cell<Option<usize>>,
}

/// A connection's place in the census, until it is dropped.
pub(super) struct Ticket {
    home: Arc<Mailbox>,
    address: IpAddr,
    /// Why it may stay only if it is a follower.
    pub refusal: Option<Refusal>,
}

pub(super) struct Refusal {
    limit: &'static str,
    line: String,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (address, is_on_trial) = (self.address, self.refusal.is_some());
        self.home.post(move |shard| {
            let census = &shard.census;
            if is_on_trial {
                return census.on_trial.set(census.on_trial.get() - 1);
            }
            census.clients.set(census.clients.get() - 1);
            let mut by_address = census.by_address.borrow_mut();
            match by_address.get_mut(&address) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(by_address.remove(&address)),
            }
        });
    }
}

impl Shard {
    /// `None` if the connection is to be closed at once.
    pub(super) fn admit(&self, address: IpAddr, may_be_follower: bool) -> Option<Ticket> {
        let (census, refusal) = (&self.census, self.refusal_for(address));
        match &refusal {
            None => {
                census.clients.set(census.clients.get() + 1);
                *census.by_address.borrow_mut().entry(address).or_default() += 1;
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
        Some(Ticket { home: self.mailboxes[self.index].clone(), address, refusal })
    }

    /// Whether the next client would be refused, whatever its address. Only the shard that accepts
    /// knows.
    #[allow(dead_code)]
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
            (all, config.connections_max, "max.connections"),
            (all, self.lendable(descriptors_max()), "the limit on open files (ulimit -n)"),
            (all, by_memory, "shard.memory.bytes"),
        ]
    }

    fn refusal_for(&self, address: IpAddr) -> Option<Refusal> {
        let own = self.census.by_address.borrow().get(&address).copied().unwrap_or(0);
        let own = (own, self.config.connections_per_address_max, "max.connections.per.ip");
        let mut limits = [own].into_iter().chain(self.node_limits());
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
        let (descriptors, clients) = (descriptors_max(), self.census.clients.get());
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
    fn segments_get_the_descriptors_that_the_node_and_its_clients_leave() {
        let beside = |clients| open_segments_max(1600, 1200, clients);
        assert_eq!([0, 1, 100, 101, 1000, 1200].map(beside), [1200, 1100, 1100, 1000, 200, 200]);
        assert_eq!([464, 0].map(|lendable| open_segments_max(1024, lendable, 0)), [464, 128]);
    }
}

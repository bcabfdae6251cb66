//! Chooses the shard that serves a client: at first the next in turn, and later the one that owns
//! most of its traffic.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A connection is first judged by this many requests. Each move doubles the number, so that a
/// client that keeps changing partitions soon stays where it is.
const WINDOW_MIN: u32 = 64;
const WINDOW_MAX: u32 = 1 << 20;
/// No connection moves to a shard that has this many more clients than its own. Otherwise all the
/// clients of one busy partition would gather on one core, and their socket work with them.
const SURPLUS_MAX: usize = 4;

/// Deals new connections to the shards in turn.
pub struct Dealer {
    next: Cell<usize>,
    /// How many clients each shard has.
    clients: Arc<[AtomicUsize]>,
}

impl Dealer {
    pub fn new(shard_count: usize) -> Self {
        Self { next: Cell::new(0), clients: (0..shard_count).map(|_| 0.into()).collect() }
    }

    pub fn deal(&self) -> Placement {
        let shard = self.next.replace((self.next.get() + 1) % self.clients.len());
        self.clients[shard].fetch_add(1, Relaxed);
        Placement { clients: self.clients.clone(), shard, window: WINDOW_MIN }
    }
}

/// Finds the shard that most of a connection's requests are for, by Boyer and Moore's majority vote.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    requests: u32,
    candidate: Option<usize>,
    /// The candidate's requests that no request for another shard has cancelled.
    lead: u32,
}

impl Traffic {
    /// `owner` is `None` for a request that is for several shards.
    #[inline]
    pub fn with(self, owner: Option<usize>) -> Self {
        let requests = self.requests.saturating_add(1);
        if self.lead == 0 || owner == self.candidate {
            Self { requests, candidate: owner, lead: self.lead.saturating_add(1) }
        } else {
            Self { requests, lead: self.lead - 1, ..self }
        }
    }
}

/// The shard that a connection belongs on, among whose clients it counts until this is dropped.
pub struct Placement {
    clients: Arc<[AtomicUsize]>,
    shard: usize,
    window: u32,
}

impl Placement {
    pub fn shard(&self) -> usize {
        self.shard
    }

    /// After each window of requests, goes over to a shard that had about three quarters of them.
    #[inline]
    pub(super) fn review(&mut self, traffic: &Cell<Traffic>) {
        if traffic.get().requests < self.window {
            return;
        }
        let Traffic { requests, candidate, lead } = traffic.take();
        let Some(owner) = candidate.filter(|&it| it != self.shard && lead >= requests / 2) else {
            return;
        };
        let (own, other) = (&self.clients[self.shard], &self.clients[owner]);
        let enter = |count| (count < own.load(Relaxed) + SURPLUS_MAX).then_some(count + 1);
        if other.fetch_update(Relaxed, Relaxed, enter).is_ok() {
            own.fetch_sub(1, Relaxed);
            (self.shard, self.window) = (owner, (2 * self.window).min(WINDOW_MAX));
        }
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        self.clients[self.shard].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Repeats `owners` for `requests` requests, and returns the connection's shard.
    fn after(placement: &mut Placement, owners: &[Option<usize>], requests: u32) -> usize {
        let traffic = Cell::new(Traffic::default());
        for &owner in owners.iter().cycle().take(requests as usize) {
            traffic.update(|traffic| traffic.with(owner));
            placement.review(&traffic);
        }
        placement.shard()
    }

    #[test]
    fn only_a_clear_majority_moves_a_connection_and_each_move_takes_longer() {
        let placement = &mut Dealer::new(4).deal();
        assert_eq!(after(placement, &[Some(1), Some(1), Some(2)], 1000), 0);
        assert_eq!(after(placement, &[None, None, None, Some(1)], 1000), 0);
        assert_eq!(after(placement, &[Some(1), Some(1), Some(1), Some(2)], WINDOW_MIN), 1);
        assert_eq!(after(placement, &[Some(3)], 2 * WINDOW_MIN - 1), 1);
        assert_eq!(after(placement, &[Some(3)], 2 * WINDOW_MIN), 3);
    }

    #[test]
    fn the_clients_of_one_partition_stay_spread_until_some_of_them_leave() {
        let dealer = Dealer::new(4);
        let mut clients: Vec<_> = (0..100).map(|_| dealer.deal()).collect();
        let shards = clients.iter_mut().map(|client| after(client, &[Some(2)], 1000));
        let gathered = shards.filter(|&shard| shard == 2).count();
        assert!((26..=25 + SURPLUS_MAX).contains(&gathered), "{gathered}");
        clients.clear();
        assert_eq!(after(&mut dealer.deal(), &[Some(2)], WINDOW_MIN), 2);
    }
}

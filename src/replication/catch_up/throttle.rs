//! Kafka's replication throttles, which slow down followers that are outside the ISR.
//!
//! The image says which replicas are being copied, and has every broker's rates. A broker's rate
//! is split evenly among its throttled copies, so each leader shard can work out its own share of
//! both ends' rates without talking to another shard. A member of the ISR is never throttled.
//!
//! The balancer's copies share a rate of their own in the same way.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::config::{NodeConfig, Side};
use crate::ids::{NodeId, PartitionId};
use crate::log::{LogKey, TICK};
use crate::metadata::{Image, Topic, TopicSubset};
use crate::replication::message::SubscriptionId;

/// Unused allowance is saved for at most this long, which bounds a burst.
const SAVINGS_MAX: Duration = TICK.saturating_mul(4);

/// One follower's throttled partitions on this shard, and the rate that they share.
#[derive(Clone, Default)]
pub struct Allowance {
    throttled: BTreeSet<LogKey>,
    bytes_per_second: f64,
}

/// A token bucket that keeps one follower's session to its allowance.
pub struct Throttle {
    allowance: Allowance,
    /// Below zero after a batch that was larger than what was left.
    balance: f64,
    credited_at: Instant,
    /// Feeds that wait for the balance, in the order of their turns.
    held: Vec<(SubscriptionId, LogKey)>,
}

impl Throttle {
    pub fn new(allowance: Allowance, debt_bytes: f64, now: Instant) -> Self {
        Self { allowance, balance: -debt_bytes, credited_at: now, held: Vec::new() }
    }

    pub fn set_allowance(&mut self, allowance: Allowance) {
        self.allowance = allowance;
    }

    pub fn hold(&mut self, feed: (SubscriptionId, LogKey)) {
        self.held.push(feed);
    }

    pub fn held_count(&self) -> usize {
        self.held.len()
    }

    pub fn release(&mut self) -> impl Iterator<Item = (SubscriptionId, LogKey)> {
        self.held.drain(..)
    }

    /// What the follower has been sent ahead of its rate.
    pub fn debt_bytes(&self) -> f64 {
        (-self.balance).max(0.0)
    }

    pub fn applies_to(&self, key: LogKey) -> bool {
        self.allowance.throttled.contains(&key)
    }

    /// How many of the `wanted` bytes may be read from the log now. `None` means to wait.
    pub fn permit(&self, key: LogKey, wanted: usize) -> Option<usize> {
        if !self.applies_to(key) {
            return Some(wanted);
        }
        self.is_open().then(|| wanted.min(self.balance as usize))
    }

    pub fn charge(&mut self, key: LogKey, bytes: usize) {
        if self.applies_to(key) {
            self.balance -= bytes as f64;
        }
    }

    pub fn credit(&mut self, now: Instant) {
        let time = now.saturating_duration_since(std::mem::replace(&mut self.credited_at, now));
        let earned = |time: Duration| self.allowance.bytes_per_second * time.as_secs_f64();
        self.balance = (self.balance + earned(time)).min(earned(SAVINGS_MAX));
    }

    pub fn is_open(&self) -> bool {
        self.balance > 0.0
    }
}

/// A rate that several copies share: whose it is, and at which end of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Limit {
    node: NodeId,
    side: Side,
    is_balancers: bool,
}

/// A follower outside the ISR, and the throttles that apply to it.
struct Transfer {
    partition: PartitionId,
    follower: NodeId,
    rates: Vec<(Limit, u64)>,
    /// What it gets on top of its share of the balancer's rate.
    write_allowance: u64,
}

fn throttled_copies(
    image: &Image,
    config: &NodeConfig,
    catching_up: &mut TopicSubset,
) -> Vec<Transfer> {
    let rate = |node, side: Side| {
        [Some(node), None].iter().find_map(|whose| side.rate(image.broker_configs.get(whose)?))
    };
    let balancers_rate = LazyCell::new(|| image.balancer(config).throttle_bytes_per_second);
    let mut copies = Vec::new();
    let has_copies = |topic: &Topic| {
        topic.partitions.iter().any(|p| p.leader.is_some() && p.isr.len() < p.replicas.len())
    };
    for topic in catching_up.of(image, has_copies) {
        let lists = Side::BOTH.map(|side| side.replicas(&topic.configs));
        for (id, partition) in topic.partitions_by_id() {
            let Some(leader) = partition.leader else { continue };
            let is_copying = |node: &&NodeId| !partition.isr.contains(node);
            for &follower in partition.replicas.iter().filter(is_copying) {
                let adding = partition.reassignment.as_ref();
                let adding = adding.filter(|it| !it.original.contains(&follower));
                let automatic = adding.and_then(|it| it.automatic);
                let mut rates = Vec::new();
                let ends = [leader, follower].into_iter().zip(Side::BOTH);
                for ((node, side), list) in ends.zip(&lists) {
                    let limit = |is_balancers| Limit { node, side, is_balancers };
                    if list.as_ref().is_some_and(|list| list.contains(id.index, node)) {
                        rates.extend(rate(node, side).map(|rate| (limit(false), rate)));
                    }
                    rates.extend(automatic.map(|_| (limit(true), *balancers_rate)));
                }
                if !rates.is_empty() {
                    let write_allowance = automatic.map_or(0, |it| it.write_allowance);
                    copies.push(Transfer { partition: id, follower, rates, write_allowance });
                }
            }
        }
    }
    copies
}

/// Works out this shard's share of the cluster's throttles.
#[derive(Default)]
pub struct ThrottleShares {
    catching_up: TopicSubset,
}

impl ThrottleShares {
    /// Each follower's allowance. `led` gives the log of a partition that this shard leads.
    pub fn allowances(
        &mut self,
        (image, config): (&Image, &NodeConfig),
        led: impl Fn(PartitionId) -> Option<LogKey>,
    ) -> BTreeMap<NodeId, Allowance> {
        let copies = throttled_copies(image, config, &mut self.catching_up);
        let mut sharers = BTreeMap::<_, f64>::new();
        let is_active = |copy: &&Transfer| image.is_active(copy.follower);
        for (end, _) in copies.iter().filter(is_active).flat_map(|copy| &copy.rates) {
            *sharers.entry(end).or_default() += 1.0;
        }
        let mut allowances = BTreeMap::<_, Allowance>::new();
        for copy in &copies {
            let Some(key) = led(copy.partition) else { continue };
            let parts = copy.rates.iter().map(|(end, rate)| {
                let extra = if end.is_balancers { copy.write_allowance } else { 0 };
                *rate as f64 / sharers[end] + extra as f64
            });
            let allowance = allowances.entry(copy.follower).or_default();
            allowance.throttled.insert(key);
            // A broker that is starting may fetch before it is active, and has no share until then.
            if is_active(&copy) {
                allowance.bytes_per_second += parts.fold(f64::INFINITY, f64::min);
            }
        }
        allowances
    }
}

//! Deletes expired offsets, the offsets of deleted topics, and groups with nothing left.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::any::AnyGroup;
use super::classic::State;
use super::env::Env;
use super::offsets::Committed;
use super::store::GroupStore;
use crate::coordinator::Activity;
use crate::ids::PartitionId;

/// How many groups and offsets one turn looks at, so that a sweep does not hold up the shard.
const TURN_ITEMS: usize = 2000;

/// A pass over all groups, which may take many turns.
struct Sweep {
    /// When its next step became due.
    due: Instant,
    /// The first group that it has not visited.
    next: StrBytes,
    /// If false, it only looks for deleted topics.
    expires: bool,
}

pub(super) struct Sweeper {
    interval: Duration,
    next_expiry: Instant,
    sweep: Option<Sweep>,
}

impl Sweeper {
    pub fn new(interval: Duration, now: Instant) -> Self {
        let mut sweeper = Self { interval, next_expiry: now + interval, sweep: None };
        // Topics may have been deleted while the partition had no coordinator.
        sweeper.on_topics_deleted(now);
        sweeper
    }

    pub fn next_deadline(&self) -> Instant {
        self.sweep.as_ref().map_or(self.next_expiry, |sweep| sweep.due)
    }

    /// Their offsets are hidden already; this has them deleted.
    pub fn on_topics_deleted(&mut self, now: Instant) {
        let expires = self.sweep.as_ref().is_some_and(|sweep| sweep.expires);
        self.sweep = Some(Sweep { due: now, next: StrBytes::new(), expires });
    }

    pub fn step(&mut self, store: &mut GroupStore, env: &mut Env<'_>) {
        if self.sweep.is_none() && self.next_expiry <= env.now {
            self.next_expiry = env.now + self.interval;
            self.sweep = Some(Sweep { due: env.now, next: StrBytes::new(), expires: true });
        }
        self.sweep = self.sweep.take().and_then(|sweep| sweep.step(store, env));
    }
}

impl Sweep {
    /// Returns what is left of the sweep.
    fn step(mut self, store: &mut GroupStore, env: &mut Env<'_>) -> Option<Self> {
        let mut items = 0;
        while items < TURN_ITEMS {
            let mut ids = store.groups().starting_at(&self.next).map(|group| group.id().clone());
            let (id, next) = (ids.next()?, ids.next());
            drop(ids);
            // What the log refuses now is left to the next sweep.
            items += 1 + self.visit(store, env, &id).unwrap_or(0);
            self.next = next?;
        }
        Some(Self { due: env.now, ..self })
    }

    /// Returns how many offsets it looked at.
    fn visit(
        &self,
        store: &mut GroupStore,
        env: &mut Env<'_>,
        id: &StrBytes,
    ) -> Result<usize, ResponseError> {
        let shared = store.update_share(id, |group| {
            let is_deleted =
                |env: &Env<'_>, id: PartitionId| env.context.topic_name(id.topic).is_none();
            group.delete_where(env, is_deleted).map(|()| group.partition_count())
        });
        // A share group's state never expires, or records would be skipped or delivered again.
        if let Some(partitions @ 1..) = shared.transpose()? {
            return Ok(partitions);
        }
        let group = store.groups().get(id).expect("the sweep just found it");
        let logged = store.offsets().logged(id);
        let retention_ms = env.config.offsets_retention.as_millis() as i64;
        let expired = logged.iter().filter(|(partition, committed)| {
            let expiry_ms = expiry_ms(group, &partition.0, committed, retention_ms);
            let is_over = !committed.is_current(env.context.topic_id(&partition.0))
                || expiry_ms.is_some_and(|at| self.expires && at <= env.now_ms);
            // A damaged record may have renewed it, and a transaction may be about to.
            is_over
                && !store.offsets().unknown.contains(id, partition)
                && !store.transactional().is_unstable(id, partition)
        });
        let expired: Vec<_> = expired.map(|(partition, _)| partition.clone()).collect();
        let count = logged.len();
        let is_unused = group.is_empty()
            && group.activity() == Activity::Idle
            && store.transactional().partitions(id).next().is_none();
        if self.expires && is_unused && expired.len() == count {
            store.delete_group(env, id)?;
        } else {
            store.delete_offsets(env, id, expired)?;
        }
        Ok(count)
    }
}

/// An offset that members may still need does not expire (KIP-211).
fn expiry_ms(
    group: &AnyGroup,
    topic: &StrBytes,
    committed: &Committed,
    retention_ms: i64,
) -> Option<i64> {
    let empty_since_ms = match group {
        AnyGroup::Classic(it) if it.generation().protocol_type().is_none() => None,
        AnyGroup::Classic(it) if it.state() == State::Empty => it.state_since_ms().or(Some(0)),
        AnyGroup::Classic(it) if it.state() != State::Stable => return None,
        AnyGroup::Consumer(it) if it.is_empty() => Some(it.changed_ms()),
        _ if group.is_of_consumers() && !group.is_subscribed_to(topic) => None,
        _ => return None,
    };
    // An operator who resets a long-empty group's offsets expects them to stay.
    let unused_since_ms =
        empty_since_ms.map_or(committed.commit_ms, |at| at.max(committed.commit_ms));
    Some(committed.expire_ms.unwrap_or(unused_since_ms.saturating_add(retention_ms)))
}

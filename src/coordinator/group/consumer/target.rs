//! When a group's target assignment is worked out again, and from what.
//!
//! Targets are not stored. A new coordinator starts from what the members hold, which the
//! assignors leave alone if it is complete and even.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::assignor::{self, Subscriber, Topic};
use super::members::Members;
use crate::config::Assignor;
use crate::coordinator::group::catalog::Catalog;
use crate::coordinator::group::note_visits;
use crate::ids::{PartitionId, TopicId};

/// A run's time grows with the members, topics and partitions that it looks at. A pause of a
/// millisecond for this many keeps it to a few percent of a core, and lets many joins share it.
const ITEMS_PER_MS: usize = 100;
/// A topic's size in a list.
const TOPIC_BYTES: usize = size_of::<(TopicId, i32)>();

pub type Topics = BTreeMap<TopicId, Topic>;

#[derive(Default)]
pub struct Target {
    /// The group epoch that the members' targets are for.
    pub epoch: i32,
    /// Something changed that did not raise the group epoch, and that may change the targets.
    pub is_stale: bool,
    /// When the targets for that epoch were worked out.
    pub since: Option<Instant>,
    /// The subscribed topics' sizes at the last run, and the metadata version last checked.
    sizes: Vec<(TopicId, i32)>,
    version: u64,
    pause: Duration,
    paused_until: Option<Instant>,
    /// The last run's result could not be stored.
    is_put_off: bool,
    /// When to try again for partitions that were left out for lack of memory.
    grows_at: Option<Instant>,
}

impl Target {
    pub fn new(epoch: i32) -> Self {
        Self { epoch, is_stale: true, ..Self::default() }
    }

    pub fn memory_bytes(&self) -> usize {
        self.sizes.len() * TOPIC_BYTES
    }

    /// How many were shared out.
    pub fn partitions(&self) -> usize {
        self.sizes.iter().map(|&(_, count)| count as usize).sum()
    }

    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn is_put_off(&self) -> bool {
        self.is_put_off
    }

    /// The subscribed topics, if it is time to run the assignor.
    pub fn due(
        &mut self,
        group_epoch: i32,
        members: &Members,
        catalog: &dyn Catalog,
        now: Instant,
    ) -> Option<Topics> {
        let is_behind = self.is_stale || self.epoch != group_epoch;
        let may_grow = self.grows_at.is_some_and(|at| at <= now);
        let is_current = !is_behind && !may_grow && self.version == catalog.version();
        if is_current || self.paused_until.is_some_and(|until| now < until) {
            return None;
        }
        self.grows_at = None;
        let topics = subscribed_topics(members, catalog);
        let items = topics.values().map(|it| it.partitions as usize + it.subscriptions.len());
        let items = members.len() + items.sum::<usize>().max(members.targeted());
        self.pause = Duration::from_millis((items / ITEMS_PER_MS) as u64);
        (self.version, self.paused_until) = (catalog.version(), Some(now + self.pause));
        self.is_stale |= !sizes(&topics).eq(self.sizes.iter().copied());
        (is_behind || self.is_stale).then_some(topics)
    }

    /// Cuts `topics` down to the partitions that were shared out before.
    pub fn defer_growth(&mut self, topics: &mut Topics, members: &Members, until: Instant) {
        let mut known: BTreeMap<_, _> = self.sizes.iter().copied().collect();
        // A new coordinator has no sizes, only what the members hold.
        for partition in members.iter().flat_map(|(_, member)| &member.target) {
            let size = known.entry(partition.topic).or_default();
            *size = partition.index.saturating_add(1).max(*size);
        }
        topics.retain(|id, topic| {
            topic.partitions = topic.partitions.min(known.get(id).copied().unwrap_or(0));
            topic.partitions > 0
        });
        self.grows_at = Some(until);
    }

    pub fn on_assigned(&mut self, epoch: i32, topics: &Topics, now: Instant) {
        // A run that changes nothing must not hurry the heartbeats again.
        self.since = self.since.filter(|_| epoch == self.epoch).or(Some(now));
        (self.epoch, self.is_stale, self.is_put_off) = (epoch, false, false);
        self.sizes = sizes(topics).collect();
    }

    pub fn put_off(&mut self, until: Instant) {
        (self.paused_until, self.is_put_off) = (Some(until), true);
    }
}

fn sizes(topics: &Topics) -> impl Iterator<Item = (TopicId, i32)> {
    topics.iter().map(|(&id, topic)| (id, topic.partitions))
}

fn subscribed_topics(members: &Members, catalog: &dyn Catalog) -> Topics {
    let (subscriptions, mut topics) = (members.subscriptions(), Topics::new());
    for (number, subscription) in subscriptions.iter().enumerate() {
        let names = subscriptions.topics_of(subscription).inspect(|_| note_visits(1));
        for &id in names.filter_map(|name| catalog.topic_ids().get(name)) {
            let new = || Topic { partitions: catalog.partition_count(id), subscriptions: vec![] };
            let readers = &mut topics.entry(id).or_insert_with(new).subscriptions;
            if readers.last() != Some(&number) {
                readers.push(number);
            }
        }
    }
    topics
}

/// The one that most members ask for. A tie goes to the earliest of `offered`.
pub fn chosen_assignor(members: &Members, offered: &[Assignor]) -> Assignor {
    let votes = |assignor: &&Assignor| {
        members.iter().filter(|(_, member)| member.profile.assignor == Some(**assignor)).count()
    };
    *offered.iter().rev().max_by_key(votes).expect("the settings name at least one")
}

/// A target for each member, in the order of their ids. Without an assignor they share partitions.
pub fn compute(
    members: &Members,
    topics: &Topics,
    assignor: Option<Assignor>,
) -> Vec<Vec<PartitionId>> {
    // By address, since comparing two long subscriptions would take as long as their lists.
    let numbers: BTreeMap<_, _> = members.subscriptions().iter().map(Rc::as_ptr).zip(0..).collect();
    let subscribers = members.iter().map(|(_, member)| Subscriber {
        subscription: numbers[&Rc::as_ptr(&member.profile.subscription)],
        instance: member.profile.instance.as_deref(),
        previous: &member.target,
    });
    let subscribers: Vec<_> = subscribers.collect();
    match assignor {
        Some(assignor) => assignor::assign(assignor, topics, &subscribers),
        None => assignor::share(topics, &subscribers),
    }
}

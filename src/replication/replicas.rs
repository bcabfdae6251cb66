//! The replicas of one shard.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

use super::delays::Delays;
use super::follower::{Follower, LeaderLinkId, Link, Truncation};
use super::leader::{Leader, Watcher};
use super::message::SubscriptionId;
use super::refusals::{BatchSequence, Refusals};
use super::session::Sessions;
use super::stragglers::Stopwatch;
use super::timing::Timing;
use super::withdrawal::Withdrawals;
use crate::config::{NodeConfig, TopicConfig};
use crate::ids::{BrokerEpoch, LeaderEpoch, NodeId, PartitionId, TopicId};
use crate::log::{Log, LogKey, Signal, Store};
use crate::metadata::{Image, Request, TopicSubset, topic_names};

/// The ISR is reviewed eight times within the allowed lag, and at least this often.
const REVIEW_INTERVAL_MAX: Duration = Duration::from_secs(1);

pub struct Replica {
    pub id: PartitionId,
    pub config: Rc<TopicConfig>,
    pub leader_epoch: LeaderEpoch,
    pub(super) role: Role,
    /// This process was in the ISR by the last image, so the log has not been reopened since.
    pub(super) was_in_sync: bool,
    /// A leader has told this process which tombstones are gone.
    pub(super) knows_removed_tombstones: bool,
}

pub(super) enum Role {
    Leader(Box<Leader>),
    Follower(Follower),
    /// The partition has no leader, or the node is stopping.
    Idle,
}

impl Replica {
    pub(super) fn idle(id: PartitionId, config: Rc<TopicConfig>) -> Self {
        Self {
            id,
            config,
            leader_epoch: LeaderEpoch(-1),
            role: Role::Idle,
            was_in_sync: false,
            knows_removed_tombstones: false,
        }
    }

    pub fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }
}

/// Work for the shard.
#[derive(Default)]
pub struct Effects {
    /// Consumers whose partitions have news.
    pub woken: Vec<Watcher>,
    /// Links that need a connection for as long as they last.
    pub new_links: Vec<LeaderLinkId>,
    pub truncations: Vec<Truncation>,
    /// Followers for the other shards' [`Replicas::remove_straggler`].
    pub stragglers: BTreeSet<NodeId>,
    /// Raised when any of the above is added.
    pub work: Signal,
    /// Raised when [`Replicas::take_proposals`] may have something.
    pub proposals: Signal,
    pub timings: Vec<Timing>,
}

/// Replicas by the slot of their log.
#[derive(Default)]
pub(super) struct Table(Vec<Option<(LogKey, Replica)>>);

impl Table {
    pub fn get(&self, key: LogKey) -> Option<&Replica> {
        let (known, replica) = self.0.get(key.slot())?.as_ref()?;
        (*known == key).then_some(replica)
    }

    pub fn get_mut(&mut self, key: LogKey) -> Option<&mut Replica> {
        let (known, replica) = self.0.get_mut(key.slot())?.as_mut()?;
        (*known == key).then_some(replica)
    }

    pub fn leader_mut(&mut self, key: LogKey) -> Option<&mut Leader> {
        if let Role::Leader(leader) = &mut self.get_mut(key)?.role { Some(leader) } else { None }
    }

    pub fn follower_mut(&mut self, key: LogKey) -> Option<&mut Follower> {
        if let Role::Follower(follower) = &mut self.get_mut(key)?.role {
            Some(follower)
        } else {
            None
        }
    }

    pub fn set(&mut self, key: LogKey, replica: Option<Replica>) {
        if self.0.len() <= key.slot() {
            self.0.resize_with(key.slot() + 1, || None);
        }
        self.0[key.slot()] = replica.map(|replica| (key, replica));
    }

    pub fn iter(&self) -> impl Iterator<Item = (LogKey, &Replica)> {
        self.0.iter().flatten().map(|(key, replica)| (*key, replica))
    }
}

impl Index<LogKey> for Table {
    type Output = Replica;

    fn index(&self, key: LogKey) -> &Replica {
        &self.0[key.slot()].as_ref().expect("the key names a replica").1
    }
}

impl IndexMut<LogKey> for Table {
    fn index_mut(&mut self, key: LogKey) -> &mut Replica {
        self.get_mut(key).expect("the key names a replica")
    }
}

pub struct Replicas {
    pub(super) config: Arc<NodeConfig>,
    pub(super) shard: usize,
    pub(super) image: Arc<Image>,
    pub(super) topics_catching_up: TopicSubset,
    pub(super) topics_leaderless: TopicSubset,
    /// Topics with a log that waits for its name to be free.
    pub(super) deferred_topics: BTreeSet<TopicId>,
    pub(super) broker_epoch: BrokerEpoch,
    pub(super) is_stopped: bool,
    pub(super) keys: FxHashMap<PartitionId, LogKey>,
    pub(super) table: Table,
    pub(super) sessions: Sessions,
    pub(super) links: BTreeMap<LeaderLinkId, Link>,
    pub(super) next_subscription: SubscriptionId,
    pub(super) awaited_bytes: u64,
    /// Leaders that may have producers waiting, whose deadlines the tick watches.
    pub(super) awaited: Vec<LogKey>,
    /// Leaders that may have an ISR proposal to send.
    pub(super) proposing: Vec<LogKey>,
    /// Leaders whose high watermark may be short of their end, where the tick looks for stragglers.
    pub(super) uncommitted: Vec<LogKey>,
    /// Leaders that may be comparing logs or yielding.
    pub(super) unsettled: BTreeSet<LogKey>,
    pub(super) stopwatch: Stopwatch,
    pub(super) delays: Delays,
    /// A report on leaderless partitions that has yet to be sent.
    pub(super) log_ends: Option<Request>,
    pub(super) withdrawals: Withdrawals,
    next_review: Instant,
    pub(super) refusals: Refusals,
    pub effects: Effects,
}

/// Commits of offsets do not count, or a consumer of old records would hold itself back.
pub(super) fn awaited_part(log: &Log, bytes: usize) -> u64 {
    if topic_names::is_internal(log.identity().topic_name()) { 0 } else { bytes as u64 }
}

impl Replicas {
    /// The logs in `store` do nothing until the first image gives them a role.
    pub fn new(config: Arc<NodeConfig>, shard: usize, store: &Store, now: Instant) -> Self {
        let (mut keys, mut table) = (FxHashMap::default(), Table::default());
        let defaults = Rc::new(TopicConfig::default());
        for (key, log) in store.logs() {
            let (id, config) = (log.identity().id(), defaults.clone());
            keys.insert(id, key);
            table.set(key, Some(Replica::idle(id, config)));
        }
        Self {
            config,
            shard,
            image: Arc::default(),
            topics_catching_up: TopicSubset::default(),
            topics_leaderless: TopicSubset::default(),
            deferred_topics: BTreeSet::new(),
            broker_epoch: BrokerEpoch(-1),
            is_stopped: false,
            keys,
            table,
            sessions: Sessions::default(),
            links: BTreeMap::new(),
            next_subscription: 0,
            awaited_bytes: 0,
            awaited: Vec::new(),
            proposing: Vec::new(),
            uncommitted: Vec::new(),
            unsettled: BTreeSet::new(),
            stopwatch: Stopwatch::new(now),
            delays: Delays::new(now),
            log_ends: None,
            withdrawals: Withdrawals::default(),
            next_review: now,
            refusals: Refusals::default(),
            effects: Effects::default(),
        }
    }

    /// A count of producers' records that were appended, or fetched before they were committed.
    pub fn awaited_bytes(&self) -> u64 {
        self.awaited_bytes
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.image
    }

    /// Remembers a batch that was refused with a retriable error before it reached `append`.
    pub fn note_refusal(&mut self, batch: BatchSequence, now: Instant) {
        self.refusals.note(batch, now);
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn iter(&self) -> impl Iterator<Item = (LogKey, &Replica)> {
        self.table.iter()
    }

    /// The replica of `id`, if it leads for clients, and under `claimed` where they named an epoch.
    pub fn leading(
        &self,
        id: PartitionId,
        claimed: Option<LeaderEpoch>,
    ) -> Result<(LogKey, &Replica, &Leader), ResponseError> {
        let (key, replica, leader) = self.elected(id, claimed)?;
        let serves = leader.standing.serves_clients();
        serves.then_some((key, replica, leader)).ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// As [`Self::leading`], even while the leader keeps clients waiting to compare logs.
    pub fn elected(
        &self,
        id: PartitionId,
        claimed: Option<LeaderEpoch>,
    ) -> Result<(LogKey, &Replica, &Leader), ResponseError> {
        let key = *self.keys.get(&id).ok_or(ResponseError::NotLeaderOrFollower)?;
        let replica = &self.table[key];
        match claimed {
            Some(epoch) if epoch < replica.leader_epoch => Err(ResponseError::FencedLeaderEpoch),
            Some(epoch) if epoch > replica.leader_epoch => Err(ResponseError::UnknownLeaderEpoch),
            _ => Ok((key, replica, replica.leader().ok_or(ResponseError::NotLeaderOrFollower)?)),
        }
    }

    /// These logs' stored offsets have risen.
    pub fn on_stored(&mut self, store: &mut Store, keys: &[LogKey], now: Instant) {
        for &key in keys {
            match self.table.get_mut(key).map(|replica| &replica.role) {
                Some(Role::Leader(_)) => self.advance(store, key, now),
                Some(Role::Follower(_)) => self.report_stored(key),
                Some(Role::Idle) | None => {}
            }
        }
    }

    pub fn tick(&mut self, store: &mut Store, now: Instant) {
        self.create_deferred_logs(store, now);
        self.expire_producers_waiting(store, now);
        self.sessions.tick(now);
        self.watch_for_stragglers(store, now);
        self.delays.tick(now);
        self.tend_unsettled(store, now);
        self.tend_withdrawals(store, now);
        if !self.proposing.is_empty() {
            self.effects.proposals.raise();
        }
        if now >= self.next_review {
            self.next_review =
                now + (self.config.replica_lag_time_max / 8).min(REVIEW_INTERVAL_MAX);
            self.review_all(store, now);
            self.report_leaderless(store);
            self.report_changed_statuses(store);
            self.links.values_mut().for_each(Link::retry_failed);
        }
    }
}

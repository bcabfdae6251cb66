//! A leader's end of one follower's connection. Its work is proportional to the partitions that
//! have changed, however many are subscribed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::task::{Context, Poll};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::feed::{Feed, FollowerSessionId, Outbox};
use super::partition::LeaderMap;
use super::progress::Progress;
use crate::config::NodeConfig;
use crate::ids::{BrokerEpoch, NodeId, Offset};
use crate::log::{Limit, Log, LogKey, Records, Signal, Store, TICK};
use crate::replication::catch_up::{
    Allowance, Backpressure, CatchUpMode, DiskRead, DiskReadQueue, Throttle, Urgency,
};
use crate::replication::message::{
    Divergence, Fetch, Hello, Part, Payload, Status, Subscribe, SubscriptionId,
};

/// Bounds a session's subscriptions and all that is queued for them. It allows several entries for
/// each partition that a cluster may have.
const ENTRIES_MAX: usize = 1 << 20;
/// Reading from disk for a follower pauses while this much waits for its next fetch.
const READ_AHEAD_BYTES: usize = 4 << 20;
const IS_FED: &str = "the subscription has a feed";

/// A subscription to a leader epoch that this shard does not lead, perhaps because the follower
/// heard of the election first. It keeps the follower's latest reports.
pub(super) struct EarlySubscription {
    pub subscribe: Subscribe,
    pub stored: Option<Range<Offset>>,
    pub status: Status,
}

/// Who is at the other end of a session.
#[derive(Clone, Copy)]
struct Peer {
    session: FollowerSessionId,
    node: NodeId,
    broker_epoch: BrokerEpoch,
}

impl Peer {
    /// The follower's progress, if this subscription is still the one that feeds it.
    fn progress(
        self,
        leaders: &mut LeaderMap,
        (subscription, key): (SubscriptionId, LogKey),
    ) -> Option<&mut Progress> {
        let follower = leaders.get_mut(key)?.follower_mut(self.node)?;
        let feed = follower.feed.as_ref()?;
        ((feed.session, feed.subscription) == (self.session, subscription)).then_some(follower)
    }

    fn urgency(self, leaders: &mut LeaderMap, throttle: &Throttle, key: LogKey) -> Urgency {
        let Some(leader) = leaders.get_mut(key) else { return Urgency::Ordinary };
        let is_endangered = leader.isr().is_below_floor();
        match leader.follower_mut(self.node) {
            Some(follower) if follower.is_member() => Urgency::Member,
            // A subscription for a repair reports nothing as stored.
            Some(follower) if is_endangered || follower.stored_end().is_none() => Urgency::Repair,
            _ if throttle.applies_to(key) => Urgency::Throttled,
            _ => Urgency::Ordinary,
        }
    }
}

pub(in crate::replication) struct FollowerSession {
    peer: Peer,
    subscriptions: FxHashMap<SubscriptionId, LogKey>,
    early: BTreeMap<SubscriptionId, EarlySubscription>,
    /// Feeds that have something to send, in the order of their turns.
    changed: VecDeque<(SubscriptionId, LogKey)>,
    disk_reads: DiskReadQueue,
    throttle: Throttle,
    backpressure: Backpressure,
    outbox: Outbox,
    /// Leaders whose handover waits for the follower's next fetch.
    awaiting_fetch: BTreeSet<LogKey>,
    /// A fetch is to be answered at once. A new high watermark alone does not set this: it goes
    /// with the next reply, or after a tick or two.
    is_reply_due: bool,
    /// The fetch that has yet to be answered, and its deadline.
    parked: Option<(Fetch, Instant)>,
    fetched_at: Instant,
    reply_ready: Signal,
    disk_read_ready: Signal,
}

/// The follower's messages.
impl FollowerSession {
    pub(super) fn new(
        id: FollowerSessionId,
        hello: &Hello,
        throttle: Throttle,
        config: &NodeConfig,
        now: Instant,
    ) -> Self {
        Self {
            peer: Peer { session: id, node: hello.follower, broker_epoch: hello.broker_epoch },
            subscriptions: FxHashMap::default(),
            early: BTreeMap::new(),
            changed: VecDeque::new(),
            disk_reads: DiskReadQueue::default(),
            throttle,
            backpressure: Backpressure::new(config.replica_fetch_response_max_bytes),
            outbox: Outbox::default(),
            awaiting_fetch: BTreeSet::new(),
            is_reply_due: false,
            parked: None,
            fetched_at: now,
            reply_ready: Signal::default(),
            disk_read_ready: Signal::default(),
        }
    }

    pub(super) fn close(mut self, leaders: &mut LeaderMap) {
        self.wake_driver();
        for feed in self.subscriptions {
            if let Some(follower) = self.peer.progress(leaders, feed) {
                follower.feed = None;
            }
        }
    }

    pub(super) fn process(&self) -> (NodeId, BrokerEpoch) {
        (self.peer.node, self.peer.broker_epoch)
    }

    pub(super) fn has_room_for(&self, subscriptions: usize) -> bool {
        let queued = self.changed.len() + self.disk_reads.len() + self.throttle.held_count();
        let known = self.subscriptions.len() + self.early.len();
        known + queued + self.outbox.part_count() + subscriptions <= ENTRIES_MAX
    }

    /// Parks the message's fetch, if it has one, and returns the leaders that waited for it.
    pub(super) fn on_message(&mut self, fetch: Option<Fetch>, now: Instant) -> BTreeSet<LogKey> {
        if !self.disk_reads.is_empty() {
            self.disk_read_ready.raise();
        }
        let Some(fetch) = fetch else { return BTreeSet::new() };
        (self.parked, self.fetched_at) = (Some((fetch, now + fetch.max_wait)), now);
        self.outbox.on_fetch();
        self.wake_driver();
        std::mem::take(&mut self.awaiting_fetch)
    }

    pub(super) fn fetched_at(&self, now: Instant) -> Instant {
        if self.parked.is_some() { now } else { self.fetched_at }
    }

    pub(super) fn fetch_due(&self) -> Option<Instant> {
        self.parked.map(|(_, due)| due)
    }

    pub(super) fn start_feed(&mut self, key: LogKey, subscribe: &Subscribe, log: &Log) -> Feed {
        self.subscriptions.insert(subscribe.id, key);
        let mut feed = Feed::new(self.peer.session, self.peer.broker_epoch, subscribe);
        self.announce(key, &mut feed, subscribe.from < log.end() || log.start() > 0);
        feed
    }

    pub(super) fn unsubscribe(&mut self, subscription: SubscriptionId, leaders: &mut LeaderMap) {
        if let Some((_, follower)) = self.subscriber(subscription, leaders) {
            follower.feed = None;
        }
        self.early.remove(&subscription);
        self.subscriptions.remove(&subscription);
    }

    /// The log that a subscription is for, and the follower's progress in it.
    pub(super) fn subscriber<'a>(
        &self,
        subscription: SubscriptionId,
        leaders: &'a mut LeaderMap,
    ) -> Option<(LogKey, &'a mut Progress)> {
        let key = *self.subscriptions.get(&subscription)?;
        Some((key, self.peer.progress(leaders, (subscription, key))?))
    }

    pub(super) fn keep_early(&mut self, subscribe: Subscribe) {
        let early = EarlySubscription { subscribe, stored: None, status: Status::default() };
        self.early.insert(subscribe.id, early);
    }

    pub(super) fn early_mut(&mut self, id: SubscriptionId) -> Option<&mut EarlySubscription> {
        self.early.get_mut(&id)
    }

    pub(super) fn take_early(&mut self) -> impl Iterator<Item = EarlySubscription> + use<> {
        std::mem::take(&mut self.early).into_values()
    }
}

/// Replies.
impl FollowerSession {
    /// The partition has changed. Unless `at_once`, the follower hears of it with the next reply.
    #[inline]
    pub(super) fn announce(&mut self, key: LogKey, feed: &mut Feed, at_once: bool) {
        if !feed.set_queued(true) {
            self.changed.push_back((feed.subscription, key));
        }
        if at_once {
            self.reply_soon();
        }
    }

    /// Whether the follower is known to have this high watermark. If not, it is sent at once, and
    /// the leader's handover continues with the follower's next fetch.
    pub(super) fn confirm_high_watermark(
        &mut self,
        key: LogKey,
        feed: &mut Feed,
        at: Offset,
    ) -> bool {
        let is_known = feed.has_delivered(&self.outbox, at);
        if !is_known {
            self.awaiting_fetch.insert(key);
            self.announce(key, feed, true);
        }
        is_known
    }

    pub(super) fn send_tombstones(&mut self, feed: &mut Feed, bound: Offset, removed: Offset) {
        feed.send_tombstones(&mut self.outbox, bound, removed);
    }

    pub(super) fn send_divergence(&mut self, subscription: SubscriptionId, at: Divergence) {
        self.outbox.post(subscription, Payload::Diverged(at));
        self.reply_soon();
    }

    /// Makes the task that carries the session poll it again.
    pub(super) fn wake_driver(&mut self) {
        self.reply_ready.raise();
    }

    fn reply_soon(&mut self) {
        self.is_reply_due = true;
        if self.parked.is_some() {
            self.wake_driver();
        }
    }

    pub fn poll_reply(
        &mut self,
        cx: &Context<'_>,
        leaders: &mut LeaderMap,
        store: &mut Store,
        now: Instant,
    ) -> Poll<Vec<Part>> {
        if let Some((fetch, due)) = self.parked
            && (self.is_reply_due || due <= now)
        {
            self.gather(leaders, store, fetch);
            if self.outbox.part_count() > 0 || due <= now {
                self.parked = None;
                self.disk_read_ready.raise();
                return Poll::Ready(self.outbox.take_reply());
            }
        }
        self.reply_ready.register(cx.waker());
        Poll::Pending
    }

    /// Fills the outbox from the logs' tails. A partition that has more goes to the queue's back.
    fn gather(&mut self, leaders: &mut LeaderMap, store: &mut Store, fetch: Fetch) {
        self.is_reply_due = false;
        for _ in 0..self.changed.len() {
            if self.outbox.bytes() > 0 && self.outbox.bytes() >= fetch.max_bytes {
                self.is_reply_due = true;
                break;
            }
            let (subscription, key) = self.changed.pop_front().expect("it was counted");
            let Some(follower) = self.peer.progress(leaders, (subscription, key)) else { continue };
            let (is_member, feed) = (follower.is_member(), follower.feed.as_mut().expect(IS_FED));
            feed.skip_to(store[key].start());
            let from = feed.next();
            let permitted = self.throttle.permit(key, fetch.partition_max_bytes);
            if permitted.is_none() && from < store[key].end() {
                // A new log start goes out all the same, because DeleteRecords waits for it.
                feed.send(&mut self.outbox, Records::default(), &store[key]);
                self.throttle.hold((subscription, key));
                continue;
            }
            let limit =
                Limit { end: Offset::MAX, bytes: permitted.unwrap_or(0), at_least_one: true };
            let Some(records) = store.read_hot(key, from, limit) else {
                let urgency = self.peer.urgency(leaders, &self.throttle, key);
                let read = DiskRead { subscription, urgency, is_step: false, key, from, limit };
                self.disk_reads.push(read);
                self.disk_read_ready.raise();
                continue;
            };
            self.account_for(key, records.len, is_member);
            feed.send(&mut self.outbox, records, &store[key]);
            let has_more = feed.next() < store[key].end();
            feed.set_queued(has_more);
            if has_more {
                self.changed.push_back((subscription, key));
                self.is_reply_due = true;
            }
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        self.backpressure.tick(now);
        // A high watermark is not held back for long. If the leader dies, its successor can show
        // consumers only what it knows to be committed.
        if !self.changed.is_empty() && self.fetched_at + TICK <= now {
            self.reply_soon();
        }
        if !self.disk_reads.is_empty() {
            self.disk_reads.mark_stale();
            self.disk_read_ready.raise();
        }
        self.throttle.credit(now);
        if self.throttle.is_open() {
            self.release_throttled();
        }
    }
}

/// Catching up.
impl FollowerSession {
    pub fn poll_disk_read(
        &mut self,
        cx: &Context<'_>,
        leaders: &mut LeaderMap,
        mode: CatchUpMode,
    ) -> Poll<DiskRead> {
        let peer = self.peer;
        self.disk_reads.retain_unstored(|feed, end| {
            peer.progress(leaders, feed).is_some_and(|it| it.stored_end() < Some(end))
        });
        self.disk_reads.refresh(|key| peer.urgency(leaders, &self.throttle, key));
        while self.outbox.bytes() < READ_AHEAD_BYTES
            && let Some(read) = self.disk_reads.pop(mode, self.backpressure.is_losing_ground())
        {
            // Earlier reads may have spent what the throttle permitted when this one was queued.
            match self.throttle.permit(read.key, read.limit.bytes) {
                Some(bytes) => {
                    return Poll::Ready(DiskRead { limit: Limit { bytes, ..read.limit }, ..read });
                }
                None => self.throttle.hold((read.subscription, read.key)),
            }
        }
        self.disk_read_ready.register(cx.waker());
        Poll::Pending
    }

    pub fn on_disk_read(
        &mut self,
        leaders: &mut LeaderMap,
        store: &Store,
        read: DiskRead,
        records: Records,
    ) {
        let Some(follower) = self.peer.progress(leaders, (read.subscription, read.key)) else {
            return;
        };
        self.account_for(read.key, records.len, follower.is_member());
        self.disk_reads.note_sent(&read, &records);
        let feed = follower.feed.as_mut().expect(IS_FED);
        feed.set_queued(false);
        feed.send(&mut self.outbox, records, &store[read.key]);
        self.announce(read.key, feed, true);
    }

    fn account_for(&mut self, key: LogKey, bytes: usize, is_member: bool) {
        self.throttle.charge(key, bytes);
        if !is_member {
            self.backpressure.on_send(bytes);
        }
    }

    /// The follower is outside this partition's ISR, and has `bytes` more to catch up with.
    pub(super) fn add_debt(&mut self, key: LogKey, bytes: usize) {
        if !self.throttle.applies_to(key) {
            self.backpressure.on_append(bytes);
        }
    }

    pub(super) fn is_outrun(&self, key: LogKey) -> bool {
        self.backpressure.is_on() && !self.throttle.applies_to(key)
    }

    pub(super) fn throttle_debt(&self) -> f64 {
        self.throttle.debt_bytes()
    }

    pub(super) fn set_allowance(&mut self, allowance: Allowance) {
        self.throttle.set_allowance(allowance);
        self.release_throttled();
    }

    fn release_throttled(&mut self) {
        if self.throttle.held_count() > 0 {
            self.changed.extend(self.throttle.release());
            self.reply_soon();
        }
    }
}

//! A leader's end of a follower's connection. Its work follows the partitions that have news,
//! however many are subscribed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::task::{Context, Poll};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::chase::Chase;
use super::cold::{CatchUpMode, ColdQueue, DiskRead, Need};
use super::isr::Progress;
use super::message::{
    Divergence, FORGOTTEN, Fetch, FromFollower, Hello, Part, Payload, Status, Subscribe,
    SubscriptionId,
};
use super::replicas::{Replicas, Table};
use super::throttle::{Allowance, Throttle};
use crate::ids::{BrokerEpoch, NodeId, Offset};
use crate::log::{EpochEnd, Limit, Log, LogKey, Records, Signal, Store, TICK};
use crate::metadata::Image;

/// Of subscriptions and what is queued for them; several for each partition that a cluster may have.
const ENTRIES_MAX: usize = 1 << 20;
/// Reading from disk for a follower pauses while this much waits for its next fetch.
const READ_AHEAD_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FollowerSessionId(u64);

/// One partition's flow of records to one follower.
pub(super) struct Feed {
    session: FollowerSessionId,
    broker_epoch: BrokerEpoch,
    subscription: SubscriptionId,
    next: Offset,
    /// The log start and the high watermark that the follower was told last.
    sent: Option<(Offset, Offset)>,
    /// The number of the reply that carries it.
    sent_in: u64,
    /// The tombstone bound that it was told last, and how far tombstones were gone.
    tombstones: (Offset, Offset),
    /// It is in its session's `changed` or `cold`, held by its throttle, or being read from disk.
    is_queued: bool,
}

struct Session {
    follower: NodeId,
    broker_epoch: BrokerEpoch,
    admitted: FxHashMap<SubscriptionId, LogKey>,
    /// Subscriptions that this shard does not lead for, perhaps because the follower heard of the
    /// election first; each with the last stored offsets and status reported.
    waiting: BTreeMap<SubscriptionId, (Subscribe, Option<Range<Offset>>, Status)>,
    changed: VecDeque<(SubscriptionId, LogKey)>,
    cold: ColdQueue,
    throttle: Throttle,
    chase: Chase,
    /// Parts that are ready to go.
    outbox: Vec<Part>,
    outbox_bytes: usize,
    /// How many replies have gone out, and how many of them the follower has answered with a fetch.
    replies: u64,
    replies_taken: u64,
    /// Draining leaders that wait for that fetch.
    awaiting_fetch: BTreeSet<LogKey>,
    /// A high watermark alone waits for the next reply, or a tick or two; records do not.
    has_records: bool,
    parked: Option<(Fetch, Instant)>,
    fetched_at: Instant,
    reply_ready: Signal,
    cold_ready: Signal,
}

#[derive(Default)]
pub(super) struct Sessions {
    open: BTreeMap<FollowerSessionId, Session>,
    opened: u64,
    allowances: BTreeMap<NodeId, Allowance>,
    /// The throttle debt of each follower's last session, so that reconnecting gains nothing.
    debts: BTreeMap<NodeId, f64>,
}

impl Sessions {
    /// The partition has new records, or else a new high watermark, for this follower.
    pub fn announce(&mut self, key: LogKey, follower: &mut Progress, has_records: bool) {
        let Some(feed) = &mut follower.feed else { return };
        let Some(session) = self.open.get_mut(&feed.session) else {
            follower.feed = None;
            return;
        };
        if !std::mem::replace(&mut feed.is_queued, true) {
            session.changed.push_back((feed.subscription, key));
        }
        if has_records {
            session.wake();
        }
    }

    /// Whether the follower is known to have taken this high watermark. If not, it is sent at once,
    /// and the leader's drain is looked at again with the follower's next fetch.
    pub fn confirm_high_watermark(
        &mut self,
        key: LogKey,
        follower: &mut Progress,
        high_watermark: Offset,
    ) -> bool {
        let Some(feed) = &follower.feed else { return false };
        let Some(session) = self.open.get_mut(&feed.session) else { return false };
        let is_sent = feed.sent.map_or(0, |(_, sent)| sent) == high_watermark;
        if is_sent && feed.sent_in <= session.replies_taken {
            return true;
        }
        session.awaiting_fetch.insert(key);
        session.wake();
        self.announce(key, follower, true);
        false
    }

    /// Goes with the next reply, if the follower does not know it yet.
    pub fn tell_tombstones(
        &mut self,
        follower: &mut Progress,
        bound: Offset,
        removed_below: Offset,
    ) {
        if let Some(feed) = &mut follower.feed
            && let Some(session) = self.open.get_mut(&feed.session)
            && std::mem::replace(&mut feed.tombstones, (bound, removed_below)) != feed.tombstones
        {
            session.post(feed.subscription, Payload::Tombstones { bound, removed_below });
        }
    }

    /// A follower that is outside the partition's ISR has this much more to catch up with.
    pub fn charge_chase(&mut self, key: LogKey, follower: &Progress, bytes: usize) {
        if let Some(session) = follower.feed.as_ref().and_then(|f| self.open.get_mut(&f.session))
            && !session.throttle.applies_to(key)
        {
            session.chase.on_append(bytes);
        }
    }

    /// Whether the partition's producers are to wait for a follower that they [outrun](Chase).
    pub fn is_outrun(&self, key: LogKey, follower: &Progress) -> bool {
        let session = follower.feed.as_ref().and_then(|feed| self.open.get(&feed.session));
        session.is_some_and(|it| it.chase.is_awaited() && !it.throttle.applies_to(key))
    }

    pub fn fetched_at(&self, feed: &Feed, now: Instant) -> Option<Instant> {
        let session = self.open.get(&feed.session)?;
        Some(if session.parked.is_some() { now } else { session.fetched_at })
    }

    pub fn set_allowances(&mut self, allowances: BTreeMap<NodeId, Allowance>) {
        for session in self.open.values_mut() {
            let allowance = allowances.get(&session.follower);
            session.throttle.allowance = allowance.cloned().unwrap_or_default();
            session.release_held();
        }
        self.allowances = allowances;
    }

    pub fn tick(&mut self, now: Instant) {
        for session in self.open.values_mut() {
            session.chase.tick(now);
            // Should the leader die, the follower shows consumers what it knows to be committed.
            if !session.changed.is_empty() && session.fetched_at + TICK <= now {
                session.wake();
            }
            if !session.cold.reads.is_empty() {
                session.cold.is_stale = true;
                session.cold_ready.raise();
            }
            session.throttle.credit(now);
            if session.throttle.is_open() {
                session.release_held();
            }
        }
    }

    /// Ends the sessions of processes that have been replaced.
    pub fn close_stale(&mut self, image: &Image) {
        self.open.retain(|_, session| {
            let current = image.brokers.get(&session.follower).map(|broker| broker.epoch);
            session.reply_ready.raise();
            self.debts.insert(session.follower, session.throttle.debt_bytes());
            current == Some(session.broker_epoch)
        });
    }
}

impl Session {
    fn entries(&self) -> usize {
        let queued = self.changed.len() + self.cold.reads.len() + self.outbox.len();
        self.admitted.len() + self.waiting.len() + self.throttle.held.len() + queued
    }

    fn release_held(&mut self) {
        if !self.throttle.held.is_empty() {
            self.changed.extend(self.throttle.held.drain(..));
            self.wake();
        }
    }

    fn account_for(&mut self, key: LogKey, bytes: usize, is_member: bool) {
        self.throttle.charge(key, bytes);
        if !is_member {
            self.chase.on_send(bytes);
        }
    }

    fn wake(&mut self) {
        self.has_records = true;
        if self.parked.is_some() {
            self.reply_ready.raise();
        }
    }

    fn post(&mut self, subscription: SubscriptionId, payload: Payload<Records>) {
        if let Payload::Records { records, .. } = &payload {
            self.outbox_bytes += records.len;
        }
        self.outbox.push(Part { subscription, payload });
    }

    fn need(&self, table: &mut Table, key: LogKey) -> Need {
        let Some(isr) = table.leader_mut(key).map(|it| &mut it.isr) else { return Need::Ordinary };
        let is_endangered = isr.is_below_floor();
        match isr.follower_mut(self.follower) {
            Some(follower) if follower.is_member => Need::Member,
            // A subscription for a patch reports nothing as stored.
            Some(follower) if is_endangered || follower.stored_end().is_none() => Need::Pressing,
            _ if self.throttle.applies_to(key) => Need::Throttled,
            _ => Need::Ordinary,
        }
    }

    fn next_cold_read(
        &mut self,
        id: FollowerSessionId,
        table: &mut Table,
        mode: CatchUpMode,
    ) -> Option<DiskRead> {
        let mut unstored = std::mem::take(&mut self.cold.unstored);
        unstored.retain(|sent| {
            self.progress(id, table, sent.feed).is_some_and(|it| it.stored_end() < Some(sent.end))
        });
        self.cold.unstored = unstored;
        if std::mem::take(&mut self.cold.is_stale) {
            for at in 0..self.cold.reads.len() {
                self.cold.reads[at].need = self.need(table, self.cold.reads[at].key);
            }
            self.cold.reorder();
        }
        let has_room = self.outbox_bytes < READ_AHEAD_BYTES;
        has_room.then(|| self.cold.pop(mode, self.chase.is_pressed()))?
    }

    /// The follower's progress, if this subscription is still the one that feeds it.
    fn progress<'a>(
        &self,
        id: FollowerSessionId,
        table: &'a mut Table,
        (subscription, key): (SubscriptionId, LogKey),
    ) -> Option<&'a mut Progress> {
        let follower = table.leader_mut(key)?.isr.follower_mut(self.follower)?;
        let feed = follower.feed.as_ref()?;
        ((feed.session, feed.subscription) == (id, subscription)).then_some(follower)
    }
}

impl Replicas {
    /// Refuses with the reason, for the log.
    pub fn open_session(
        &mut self,
        hello: &Hello,
        now: Instant,
    ) -> Result<FollowerSessionId, &'static str> {
        if hello.cluster != self.image.cluster_id || hello.leader != self.config.node_id {
            return Err("it meant another cluster or node");
        }
        let registered = self.image.brokers.get(&hello.follower);
        match registered.map(|broker| (broker.epoch, broker.incarnation)) {
            Some(process) if process == (hello.broker_epoch, hello.incarnation) => {}
            Some((epoch, _)) if epoch > hello.broker_epoch => {
                return Err("a newer process has its node id");
            }
            _ => {
                return Err("this cluster's controller has not registered that process; if it is \
                            a copy of a node, it belongs to another cluster and should be stopped");
            }
        }
        let id = FollowerSessionId(self.sessions.opened);
        self.sessions.opened += 1;
        let allowance = self.sessions.allowances.get(&hello.follower).cloned().unwrap_or_default();
        let last = self.sessions.open.values().rfind(|it| it.follower == hello.follower);
        let closed = self.sessions.debts.remove(&hello.follower);
        let debt_bytes = last.map(|it| it.throttle.debt_bytes()).or(closed).unwrap_or(0.0);
        let session = Session {
            follower: hello.follower,
            broker_epoch: hello.broker_epoch,
            admitted: FxHashMap::default(),
            waiting: BTreeMap::new(),
            changed: VecDeque::new(),
            cold: ColdQueue::default(),
            throttle: Throttle::new(allowance, debt_bytes, now),
            chase: Chase::new(self.config.replica_fetch_response_max_bytes),
            outbox: Vec::new(),
            outbox_bytes: 0,
            replies: 0,
            replies_taken: 0,
            awaiting_fetch: BTreeSet::new(),
            has_records: false,
            parked: None,
            fetched_at: now,
            reply_ready: Signal::default(),
            cold_ready: Signal::default(),
        };
        self.sessions.open.insert(id, session);
        Ok(id)
    }

    pub fn close_session(&mut self, id: FollowerSessionId) {
        let Some(mut session) = self.sessions.open.remove(&id) else { return };
        session.reply_ready.raise();
        self.sessions.debts.insert(session.follower, session.throttle.debt_bytes());
        for (&subscription, &key) in &session.admitted {
            if let Some(follower) = session.progress(id, &mut self.table, (subscription, key)) {
                follower.feed = None;
            }
        }
    }

    pub fn on_follower_message(
        &mut self,
        store: &mut Store,
        id: FollowerSessionId,
        message: FromFollower,
        now: Instant,
    ) {
        let Some(session) = self.sessions.open.get_mut(&id) else { return };
        if session.entries() + message.subscribe.len() > ENTRIES_MAX {
            return self.close_session(id);
        }
        if !session.cold.reads.is_empty() {
            session.cold_ready.raise();
        }
        let (process, mut draining) = ((session.follower, session.broker_epoch), BTreeSet::new());
        if let Some(fetch) = message.fetch {
            session.parked = Some((fetch, now + fetch.max_wait));
            (session.fetched_at, session.replies_taken) = (now, session.replies);
            draining = std::mem::take(&mut session.awaiting_fetch);
            session.reply_ready.raise();
        }
        for subscription in message.unsubscribe {
            session.waiting.remove(&subscription);
            let key = session.admitted.remove(&subscription);
            if let Some(follower) =
                key.and_then(|key| session.progress(id, &mut self.table, (subscription, key)))
            {
                follower.feed = None;
            }
        }
        for subscribe in message.subscribe {
            self.admit(store, id, subscribe, now);
        }
        for (subscription, status) in message.statuses {
            self.on_follower_status(id, subscription, status);
        }
        for (subscription, stored) in message.stored {
            self.on_follower_stored(store, id, subscription, stored, now);
        }
        for objection in message.objections {
            self.on_objection(store, process, objection, now);
        }
        draining.into_iter().for_each(|key| self.tend_drain(store, key, now));
    }

    /// Starts a feed if we lead under the subscription's epoch and the two logs agree.
    fn admit(
        &mut self,
        store: &mut Store,
        id: FollowerSessionId,
        subscribe: Subscribe,
        now: Instant,
    ) {
        let key =
            self.elected(subscribe.partition, Some(subscribe.leader_epoch)).ok().map(|it| it.0);
        let diverged = key.and_then(|key| {
            let at = divergence(&store[key], &subscribe)?;
            Some(Divergence { at, leader: self.leader_state(store, key, at.end) })
        });
        let Some(session) = self.sessions.open.get_mut(&id) else { return };
        let follower =
            key.and_then(|key| self.table.leader_mut(key)?.isr.follower_mut(session.follower));
        let Some((key, follower)) = key.zip(follower) else {
            session.waiting.insert(subscribe.id, (subscribe, None, Status::default()));
            return;
        };
        // A connection that the follower has given up may still deliver its last words. Whichever
        // loses is closed: if it is in use after all, its follower calls and subscribes again.
        let age = (session.broker_epoch, subscribe.id);
        let rival =
            follower.feed.as_ref().map(|it| (it.session, (it.broker_epoch, it.subscription)));
        if rival.is_some_and(|(_, rivals_age)| rivals_age > age) {
            return self.close_session(id);
        }
        if let Some(diverged) = diverged {
            session.post(subscribe.id, Payload::Diverged(diverged));
            return session.wake();
        }
        session.admitted.insert(subscribe.id, key);
        let (log, subscription, next) = (&store[key], subscribe.id, subscribe.from);
        let feed = Feed {
            session: id,
            broker_epoch: session.broker_epoch,
            subscription,
            next,
            sent: None,
            sent_in: 0,
            tombstones: (0, 0),
            is_queued: false,
        };
        follower.on_subscribe(feed, log.end(), now);
        self.sessions.announce(key, follower, next < log.end() || log.start() > 0);
        if let Some((displaced, _)) = rival.filter(|&(session, _)| session != id) {
            self.close_session(displaced);
        }
        self.share_tombstone_bound(store, key);
        self.finish_comparing(store, key, now);
    }

    pub(super) fn admit_waiting(&mut self, store: &mut Store, now: Instant) {
        let open = self.sessions.open.iter_mut();
        let waiting: Vec<_> =
            open.map(|(&id, session)| (id, std::mem::take(&mut session.waiting))).collect();
        for (id, subscriptions) in waiting {
            for (subscribe, stored, status) in subscriptions.into_values() {
                self.admit(store, id, subscribe, now);
                self.on_follower_status(id, subscribe.id, status);
                if let Some(stored) = stored {
                    self.on_follower_stored(store, id, subscribe.id, stored, now);
                }
            }
        }
    }

    fn on_follower_status(
        &mut self,
        id: FollowerSessionId,
        subscription: SubscriptionId,
        status: Status,
    ) {
        let Some(session) = self.sessions.open.get_mut(&id) else { return };
        let Some(&key) = session.admitted.get(&subscription) else {
            session.waiting.entry(subscription).and_modify(|(.., known)| *known = status);
            return;
        };
        if let Some(follower) = session.progress(id, &mut self.table, (subscription, key)) {
            follower.status = status;
        }
    }

    fn on_follower_stored(
        &mut self,
        store: &mut Store,
        id: FollowerSessionId,
        subscription: SubscriptionId,
        stored: Range<Offset>,
        now: Instant,
    ) {
        let Some(session) = self.sessions.open.get_mut(&id) else { return };
        let Some(&key) = session.admitted.get(&subscription) else {
            session.waiting.entry(subscription).and_modify(|(_, known, _)| *known = Some(stored));
            return;
        };
        let Some(follower) = session.progress(id, &mut self.table, (subscription, key)) else {
            return;
        };
        if follower.feed.as_ref().is_some_and(|feed| stored.end <= feed.next) {
            follower.start = stored.start;
            follower.on_stored(stored.end, session.broker_epoch, store[key].end(), now);
            if follower.is_member {
                self.advance(store, key, now)
            } else {
                self.review(store, key, now)
            }
        }
    }

    /// When the session's parked fetch must be answered at the latest.
    pub fn fetch_due(&self, id: FollowerSessionId) -> Option<Instant> {
        self.sessions.open.get(&id)?.parked.map(|(_, due)| due)
    }

    /// The reply to the parked fetch, once it has records or is due. `None` ends the session.
    pub fn poll_reply(
        &mut self,
        cx: &Context<'_>,
        store: &mut Store,
        id: FollowerSessionId,
        now: Instant,
    ) -> Poll<Option<Vec<Part>>> {
        let Some(session) = self.sessions.open.get_mut(&id) else { return Poll::Ready(None) };
        if let Some((fetch, due)) = session.parked
            && (session.has_records || due <= now)
        {
            session.gather(id, &mut self.table, store, fetch);
            if !session.outbox.is_empty() || due <= now {
                (session.parked, session.outbox_bytes) = (None, 0);
                session.replies += 1;
                session.cold_ready.raise();
                return Poll::Ready(Some(std::mem::take(&mut session.outbox)));
            }
        }
        session.reply_ready.register(cx.waker());
        Poll::Pending
    }

    /// The next read from disk that the session needs; its result goes to [`Self::on_disk_read`].
    pub fn poll_disk_read(
        &mut self,
        cx: &Context<'_>,
        id: FollowerSessionId,
        mode: CatchUpMode,
    ) -> Poll<DiskRead> {
        let Some(session) = self.sessions.open.get_mut(&id) else { return Poll::Pending };
        while let Some(read) = session.next_cold_read(id, &mut self.table, mode) {
            // The reads before it may have spent what it was permitted.
            match session.throttle.permit(read.key, read.limit.bytes) {
                Some(bytes) => {
                    return Poll::Ready(DiskRead { limit: Limit { bytes, ..read.limit }, ..read });
                }
                None => session.throttle.held.push((read.subscription, read.key)),
            }
        }
        session.cold_ready.register(cx.waker());
        Poll::Pending
    }

    /// Empty `records` make the feed try again.
    pub fn on_disk_read(
        &mut self,
        store: &Store,
        id: FollowerSessionId,
        read: DiskRead,
        records: Records,
    ) {
        let Some(session) = self.sessions.open.get_mut(&id) else { return };
        let Some(follower) = session.progress(id, &mut self.table, (read.subscription, read.key))
        else {
            return;
        };
        let feed = follower.feed.as_mut().expect("the subscription feeds it");
        feed.is_queued = false;
        session.account_for(read.key, records.len, follower.is_member);
        session.cold.note_sent(&read, &records);
        feed.send(session, records, &store[read.key]);
        self.sessions.announce(read.key, follower, true);
    }
}

fn divergence(log: &Log, subscribe: &Subscribe) -> Option<EpochEnd> {
    if subscribe.from < log.start() {
        // It is about to drop all that it has.
        return None;
    }
    // Its old records may differ unseen, and its producers' sequences with them.
    let is_forgotten = |last| log.epochs().first().is_none_or(|first| first > last);
    if log.start() > 0 && subscribe.last_epoch.is_some_and(is_forgotten) {
        return Some(EpochEnd { epoch: FORGOTTEN, end: log.start() });
    }
    // A log that was started again and is still empty has an end but no epoch.
    let past_end = EpochEnd { epoch: subscribe.leader_epoch, end: log.end() };
    let diverged = log.divergence(subscribe.last_epoch, subscribe.from);
    diverged.or((subscribe.from > log.end()).then_some(past_end))
}

impl Feed {
    fn send(&mut self, session: &mut Session, records: Records, log: &Log) {
        let (from, log_start, high_watermark) = (self.next, log.start(), log.high_watermark());
        if records.len > 0 {
            self.next = records.next;
        } else if self.sent == Some((log_start, high_watermark)) {
            return;
        }
        (self.sent, self.sent_in) = (Some((log_start, high_watermark)), session.replies + 1);
        session
            .post(self.subscription, Payload::Records { from, log_start, high_watermark, records });
    }
}

impl Session {
    /// Fills the outbox from the tails. Partitions that have more go to the back of the queue.
    fn gather(
        &mut self,
        id: FollowerSessionId,
        table: &mut Table,
        store: &mut Store,
        fetch: Fetch,
    ) {
        self.has_records = false;
        for _ in 0..self.changed.len() {
            if self.outbox_bytes > 0 && self.outbox_bytes >= fetch.max_bytes {
                self.has_records = true;
                break;
            }
            let (subscription, key) = self.changed.pop_front().expect("it was counted");
            let Some(follower) = self.progress(id, table, (subscription, key)) else { continue };
            let feed = follower.feed.as_mut().expect("the subscription feeds it");
            if feed.next < store[key].start() {
                (feed.next, feed.sent) = (store[key].start(), None);
            }
            let permitted = self.throttle.permit(key, fetch.partition_max_bytes);
            if permitted.is_none() && feed.next < store[key].end() {
                // A new log start goes out all the same: DeleteRecords waits for it.
                feed.send(self, Records::default(), &store[key]);
                self.throttle.held.push((subscription, key));
                continue;
            }
            let limit =
                Limit { end: Offset::MAX, bytes: permitted.unwrap_or(0), at_least_one: true };
            let Some(records) = store.read_hot(key, feed.next, limit) else {
                let from = feed.next;
                let need = self.need(table, key);
                self.cold.push(DiskRead { subscription, need, is_step: false, key, from, limit });
                self.cold_ready.raise();
                continue;
            };
            self.account_for(key, records.len, follower.is_member);
            feed.send(self, records, &store[key]);
            feed.is_queued = feed.next < store[key].end();
            if feed.is_queued {
                self.changed.push_back((subscription, key));
                self.has_records = true;
            }
        }
    }
}

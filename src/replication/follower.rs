//! A follower's end of replication: one link to each leader shard, shared by their partitions.

use std::collections::BTreeSet;
use std::task::{Context, Poll};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::message::{
    Divergence, Fetch, FromFollower, Hello, Objection, Part, Payload, Status, Subscribe,
    SubscriptionId,
};
use super::replicas::{Replicas, Role, awaited_part};
use super::truncation::{Election, Verdict, judge};
use crate::ids::{NodeId, Offset};
use crate::log::{AppendOrigin, Cut, Log, LogKey, Signal, Store};
use crate::metadata::Endpoint;
use crate::wire::batch::{batches, checksum_holds};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaderLinkId {
    pub leader: NodeId,
    pub shard: usize,
}

/// A log must lose its records from `offset` on before it can follow.
#[derive(Clone, Copy, Debug)]
pub struct Truncation {
    pub key: LogKey,
    pub offset: Offset,
    subscription: SubscriptionId,
}

pub(super) struct Follower {
    pub link: LeaderLinkId,
    state: State,
    has_report: bool,
    /// What its subscription has said last.
    status: Status,
    /// This leader has found no divergence in the log.
    is_checked: bool,
    /// Its subscription, present or next, is for a patch and not for the log's end.
    is_patching: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unsubscribed,
    Subscribed(SubscriptionId),
    Truncating(SubscriptionId),
}

#[derive(Default)]
pub(super) struct Link {
    partitions: BTreeSet<LogKey>,
    subscriptions: FxHashMap<SubscriptionId, LogKey>,
    to_subscribe: BTreeSet<LogKey>,
    to_unsubscribe: Vec<SubscriptionId>,
    to_report: Vec<LogKey>,
    /// Those whose status may have changed.
    to_review: BTreeSet<LogKey>,
    objections: Vec<Objection>,
    /// To subscribe again after a pause, or when a repair has moved on.
    failed: BTreeSet<LogKey>,
    is_fetching: bool,
    work: Signal,
}

impl Link {
    pub fn wake(&mut self) {
        self.work.raise();
    }

    pub fn retry_failed(&mut self) {
        if !self.failed.is_empty() {
            self.to_subscribe.append(&mut self.failed);
            self.work.raise();
        }
    }

    fn unsubscribe(&mut self, subscription: SubscriptionId) {
        self.subscriptions.remove(&subscription);
        self.to_unsubscribe.push(subscription);
        self.work.raise();
    }
}

/// Starts a log again if the leader no longer has what comes next, and returns the offset that
/// `records` follow on from.
fn catch_up_with_start(
    store: &mut Store,
    key: LogKey,
    (from, log_start): (Offset, Offset),
    records: &[u8],
) -> Offset {
    let log = &store[key];
    // A log's start may lie inside a batch, which is copied whole.
    let first = batches(records).next().map(|(header, _)| header.base_offset());
    let at = first.filter(|base| (0..from).contains(base)).unwrap_or(from);
    let is_behind = log.end() < from && from <= log_start;
    if is_behind || (at < from && from == log.end() && log.size_bytes() == 0) {
        start_again(store, key, at);
        return at;
    }
    from
}

fn warn_of_committed_cut(log: &Log, from: Offset, leader: NodeId) {
    if from < log.high_watermark() {
        tracing::warn!(
            "{}: cutting acknowledged records at offsets {from} to {}, which leader {leader} lacks",
            log.identity(),
            log.high_watermark() - 1
        );
    }
}

fn status_of(store: &Store, key: LogKey) -> Status {
    let log = &store[key];
    let compacted_end = if log.settings().cleanup.compacts { log.compacted_end() } else { 0 };
    Status { compacted_end, is_full: !store.has_room_in(key) }
}

pub(super) fn start_again(store: &mut Store, key: LogKey, at: Offset) {
    let partition = store[key].identity();
    tracing::info!("{partition}: starting again at offset {at}, where the leader's log starts");
    store.restart(key, at);
}

impl Replicas {
    pub(super) fn follow(&mut self, key: LogKey, id: LeaderLinkId) {
        self.table[key].role = Role::Follower(Follower {
            link: id,
            state: State::Unsubscribed,
            has_report: false,
            status: Status::default(),
            is_checked: false,
            is_patching: false,
        });
        let link = self.links.entry(id).or_insert_with(|| {
            self.effects.new_links.push(id);
            self.effects.work.raise();
            Link::default()
        });
        link.partitions.insert(key);
        link.to_subscribe.insert(key);
        link.work.raise();
    }

    pub(super) fn unfollow(&mut self, key: LogKey, follower: Follower) {
        let link = self.link(follower.link);
        link.partitions.remove(&key);
        link.to_subscribe.remove(&key);
        link.failed.remove(&key);
        if let State::Subscribed(subscription) = follower.state {
            link.unsubscribe(subscription);
        }
        link.work.raise();
    }

    fn link(&mut self, id: LeaderLinkId) -> &mut Link {
        self.links.get_mut(&id).expect("a link lasts until its driver retires it")
    }

    /// Starts the link afresh: whom to call, and what to say first. `None` retires a link that no
    /// partition needs any more, and its driver must end.
    pub fn restart_link(&mut self, id: LeaderLinkId) -> Option<(Option<Endpoint>, Hello)> {
        let partitions = self.links.remove(&id)?.partitions;
        if partitions.is_empty() {
            return None;
        }
        let mut link = Link::default();
        for &key in &partitions {
            let follower = self.table.follower_mut(key).expect("a link lists followers");
            follower.has_report = false;
            if !matches!(follower.state, State::Truncating(_)) {
                follower.state = State::Unsubscribed;
                link.to_subscribe.insert(key);
            }
        }
        self.links.insert(id, Link { partitions, ..link });
        let leader = self.image.brokers.get(&id.leader);
        let endpoint =
            leader.and_then(|broker| broker.endpoint(&self.config.inter_broker_listener));
        let hello = Hello {
            cluster: self.image.cluster_id,
            follower: self.config.node_id,
            broker_epoch: self.broker_epoch,
            incarnation: self
                .image
                .brokers
                .get(&self.config.node_id)
                .map_or(0, |me| me.incarnation),
            leader: id.leader,
            shard: id.shard,
        };
        Some((endpoint.cloned(), hello))
    }

    /// Whether some ISR waits for what this link fetches.
    pub fn is_awaited(&self, id: LeaderLinkId) -> bool {
        let partition = |&key: &LogKey| self.image.partition(self.table[key].id);
        let mut partitions = self.links[&id].partitions.iter().filter_map(partition);
        partitions.any(|partition| partition.isr.contains(&self.config.node_id))
    }

    /// The log is damaged, so it stops following once it is known to agree with the leader's.
    pub(super) fn turn_to_patching(&mut self, key: LogKey) {
        let follower = self.table.follower_mut(key);
        if follower.is_some_and(|follower| follower.is_checked && !follower.is_patching) {
            self.subscribe_again(key);
        }
    }

    pub(super) fn subscribe_again(&mut self, key: LogKey) {
        let follower = self.table.follower_mut(key).expect("only a follower subscribes");
        let link = self.links.get_mut(&follower.link).expect("a follower has a link");
        match follower.state {
            State::Truncating(_) => return,
            State::Subscribed(subscription) => link.unsubscribe(subscription),
            State::Unsubscribed => drop(link.failed.remove(&key)),
        }
        follower.state = State::Unsubscribed;
        link.to_subscribe.insert(key);
        link.work.raise();
    }

    pub(super) fn report_changed_statuses(&mut self, store: &Store) {
        for (key, replica) in self.table.iter() {
            if let Role::Follower(follower) = &replica.role
                && follower.status != status_of(store, key)
                && let Some(link) = self.links.get_mut(&follower.link)
            {
                link.to_review.insert(key);
                link.work.raise();
            }
        }
    }

    pub(super) fn report_stored(&mut self, key: LogKey) {
        let Some(follower) = self.table.follower_mut(key) else { return };
        if follower.is_patching || follower.state == State::Unsubscribed {
            return self.subscribe_again(key);
        }
        if matches!(follower.state, State::Subscribed(_))
            && !std::mem::replace(&mut follower.has_report, true)
        {
            let id = follower.link;
            let link = self.link(id);
            link.to_report.push(key);
            link.work.raise();
        }
    }

    /// The next message for the leader; it fetches only if `may_fetch`. `None` when the link is
    /// of no more use as it was started with `hello`.
    pub fn poll_link(
        &mut self,
        cx: &Context<'_>,
        store: &Store,
        (id, hello): (LeaderLinkId, &Hello),
        may_fetch: bool,
    ) -> Poll<Option<FromFollower>> {
        let link = self.links.get_mut(&id).expect("a link lasts until its driver retires it");
        if link.partitions.is_empty() || hello.broker_epoch != self.broker_epoch {
            return Poll::Ready(None);
        }
        let mut message = FromFollower {
            unsubscribe: std::mem::take(&mut link.to_unsubscribe),
            objections: std::mem::take(&mut link.objections),
            ..Default::default()
        };
        for key in std::mem::take(&mut link.to_subscribe) {
            let (subscription, log) = (self.next_subscription, &store[key]);
            let follower = self.table.follower_mut(key).expect("a link lists followers");
            follower.is_patching = follower.is_checked && store.is_damaged(key);
            let (from, last_epoch) = match store.wanted_patch(key) {
                _ if !follower.is_patching => (log.end(), log.epochs().last()),
                Some(from) => (from, None),
                None => {
                    link.failed.insert(key);
                    continue;
                }
            };
            (follower.state, follower.status) =
                (State::Subscribed(subscription), Status::default());
            self.next_subscription += 1;
            link.subscriptions.insert(subscription, key);
            link.to_report.push(key);
            link.to_review.insert(key);
            let replica = &self.table[key];
            message.subscribe.push(Subscribe {
                id: subscription,
                partition: replica.id,
                leader_epoch: replica.leader_epoch,
                from,
                last_epoch,
            });
        }
        while let Some(key) = link.to_review.pop_first() {
            if let Some(follower) = self.table.follower_mut(key).filter(|f| f.link == id)
                && let State::Subscribed(subscription) = follower.state
                && std::mem::replace(&mut follower.status, status_of(store, key)) != follower.status
            {
                message.statuses.push((subscription, follower.status));
            }
        }
        for key in link.to_report.drain(..) {
            let Some(follower) = self.table.follower_mut(key).filter(|f| f.link == id) else {
                continue;
            };
            follower.has_report = false;
            // It must not join the ISR while a crash could bring back what it has cut: after an
            // unclean election those records lie below its high watermark.
            if let State::Subscribed(subscription) = follower.state
                && !follower.is_patching
                && !store.is_damaged(key)
                && !store[key].has_unstored_cut()
            {
                message.stored.push((subscription, store[key].stored_start()..store[key].stored()));
            }
        }
        if may_fetch && !std::mem::replace(&mut link.is_fetching, true) {
            message.fetch = Some(Fetch {
                max_wait: self.config.replica_fetch_wait_max,
                max_bytes: self.config.replica_fetch_response_max_bytes,
                partition_max_bytes: self.config.replica_fetch_max_bytes,
            });
        }
        if message == FromFollower::default() {
            link.work.register(cx.waker());
            return Poll::Pending;
        }
        Poll::Ready(Some(message))
    }

    /// All of a fetch reply's parts have been given to [`Self::on_part`].
    pub fn on_reply_end(&mut self, id: LeaderLinkId) {
        let link = self.link(id);
        link.is_fetching = false;
        link.work.raise();
    }

    /// Takes one part of a fetch reply, with the record bytes that came for it.
    pub fn on_part(
        &mut self,
        store: &mut Store,
        id: LeaderLinkId,
        part: &Part<usize>,
        records: &[u8],
        now: Instant,
    ) {
        let subscription = part.subscription;
        let Some(&key) = self.link(id).subscriptions.get(&subscription) else { return };
        let follower = self.table.follower_mut(key).expect("only a follower subscribes");
        follower.is_checked = !matches!(part.payload, Payload::Diverged(_));
        let is_patch = follower.is_patching;
        let state = match part.payload {
            Payload::Records { from, log_start, high_watermark, .. } => {
                // Records that find no room are dropped, but the new start may make some.
                let is_taken = !is_patch && (records.is_empty() || store.has_room_in(key));
                let mut stored = Ok(());
                if !is_patch {
                    let from = catch_up_with_start(store, key, (from, log_start), records);
                    if is_taken {
                        stored = self.store_records(store, key, from, records);
                    }
                }
                if let Err(fault) = stored {
                    let (partition, leader) = (store[key].identity(), id.leader);
                    tracing::warn!("{partition}: broker {leader} sent {fault}; fetching again");
                } else {
                    if store[key].end() > high_watermark {
                        self.awaited_bytes += awaited_part(&store[key], records.len());
                    }
                    store[key].raise_high_watermark(high_watermark);
                    store.advance_start(key, log_start);
                    if is_taken || records.is_empty() {
                        return;
                    }
                }
                if is_patch {
                    store.offer_patch(key, from, records);
                }
                self.link(id).failed.insert(key);
                State::Unsubscribed
            }
            Payload::Tombstones { bound, removed_below } => {
                return self.on_tombstones(store, key, bound, removed_below);
            }
            Payload::Diverged(divergence) => {
                let Some(state) =
                    self.on_divergence(store, (id, key), subscription, divergence, now)
                else {
                    return;
                };
                state
            }
        };
        self.link(id).unsubscribe(subscription);
        self.table.follower_mut(key).expect("only a follower subscribes").state = state;
    }

    /// The follower's next state, or `None` if it has been replaced.
    fn on_divergence(
        &mut self,
        store: &mut Store,
        (id, key): (LeaderLinkId, LogKey),
        subscription: SubscriptionId,
        divergence: Divergence,
        now: Instant,
    ) -> Option<State> {
        let replica = &self.table[key];
        let election = Election {
            partition: replica.id,
            leader_epoch: replica.leader_epoch,
            unclean_epoch: self.image.partition(replica.id).expect("it has a role").unclean_epoch,
        };
        let link = self.link(id);
        match judge(&store[key], &election, divergence) {
            Verdict::Cut(offset) => {
                self.effects.truncations.push(Truncation { key, offset, subscription });
                self.effects.work.raise();
                return Some(State::Truncating(subscription));
            }
            Verdict::StartAgain(at) => {
                warn_of_committed_cut(&store[key], at, id.leader);
                start_again(store, key, at);
                link.to_subscribe.insert(key);
            }
            Verdict::Object(objection) => {
                link.objections.push(objection);
                link.failed.insert(key);
            }
            Verdict::Wait => drop(link.failed.insert(key)),
            Verdict::SetAside(from) => {
                tracing::error!(
                    "{}: its acknowledged records at offsets {from} to {} are no longer served, \
                     since leader {} had lost them and has committed others there. This replica \
                     is set aside with them, and fetched anew",
                    store[key].identity(),
                    store[key].high_watermark() - 1,
                    id.leader
                );
                self.replace_log(store, key, now);
                return None;
            }
        }
        Some(State::Unsubscribed)
    }

    fn store_records(
        &self,
        store: &mut Store,
        key: LogKey,
        from: Offset,
        records: &[u8],
    ) -> Result<(), &'static str> {
        if from != store[key].end() {
            return Err("records from the wrong offset");
        }
        let mut stored_bytes = 0;
        for (header, batch) in batches(records) {
            if !checksum_holds(batch) {
                return Err("a batch with a wrong checksum");
            }
            let log = &store[key];
            let epochs = log.epochs().last().unwrap_or_default()..=self.table[key].leader_epoch;
            let offsets_rise =
                log.end() <= header.base_offset() && header.base_offset() < header.next_offset();
            if !offsets_rise || !epochs.contains(&header.leader_epoch()) {
                return Err("a batch whose offset or epoch is out of order");
            }
            store.append(key, batch, AppendOrigin::Leader);
            stored_bytes += batch.len();
        }
        if stored_bytes == records.len() { Ok(()) } else { Err("part of a batch") }
    }

    /// Applies the `cut` found for a truncation, unless the replica's role has changed since.
    /// Without one, the follower asks again after a pause.
    pub fn finish_truncation(
        &mut self,
        store: &mut Store,
        truncation: Truncation,
        cut: Option<Cut>,
    ) {
        let Truncation { key, subscription, .. } = truncation;
        let follower = self.table.follower_mut(key);
        let Some(follower) = follower.filter(|f| f.state == State::Truncating(subscription)) else {
            return;
        };
        follower.state = State::Unsubscribed;
        let id = follower.link;
        let link = self.link(id);
        let Some(cut) = cut else {
            link.failed.insert(key);
            return;
        };
        let old_end = store[key].end();
        warn_of_committed_cut(&store[key], truncation.offset, id.leader);
        store.truncate(key, cut);
        let (partition, end, leader) = (store[key].identity(), store[key].end(), id.leader);
        tracing::info!(
            "{partition}: cut offsets {end} to {}, which leader {leader} lacks",
            old_end - 1
        );
        link.to_subscribe.insert(key);
        link.work.raise();
    }
}

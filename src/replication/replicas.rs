//! The front of one shard's replication. It passes each event to the part that owns the state.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, NotLeaderOrFollower};

use super::catch_up::{CatchUpMode, DiskRead};
use super::departure::Arrival;
use super::effects::{Effects, LeaderLinkId, Truncation, Watcher};
use super::env::{Env, NodeView};
use super::follower::Followers;
use super::hosted::{HostedReplicas, Replica};
use super::leader::{
    Append, AppendOptions, Appended, BatchSequence, FollowerSessionId, Guard, Leader, Leaders,
    Origin, PendingAcks,
};
use super::leaderless::LogEndReports;
use super::message::{FromFollower, Hello, Part};
use super::roles::RoleChange;
use super::watchers::Watchers;
use super::withdrawal::Withdrawals;
use crate::config::NodeConfig;
use crate::ids::{BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::log::{Cut, Log, LogKey, Records, Store};
use crate::metadata::{Endpoint, Image, IsrProposal, Request};
use crate::wire::lag::Lags;
use crate::wire::marker::Marker;
use crate::wire::validate::{Rejection, validate};

/// The error on which clients go back from a follower to the leader.
pub const FOLLOWER_REFUSAL: ResponseError = ResponseError::ReplicaNotAvailable;

/// What a consumer may read of a partition on this shard.
#[derive(Clone, Copy, Debug)]
pub struct Readable {
    pub key: LogKey,
    pub leader_epoch: LeaderEpoch,
    /// The read's upper bound: records from here on must not be shown.
    pub end: Offset,
    /// False while an earlier leader may have shown consumers a later end.
    pub is_end_current: bool,
}

pub struct Replicas {
    node: NodeView,
    hosted: HostedReplicas,
    leaders: Leaders,
    followers: Followers,
    withdrawals: Withdrawals,
    log_ends: LogEndReports,
    pub effects: Effects,
}

/// An [`Env`] that borrows only two fields of the `Replicas`, which a method could not do.
macro_rules! env_of {
    ($self:ident, $store:ident, $now:ident) => {
        Env { node: &$self.node, store: $store, effects: &mut $self.effects, now: $now }
    };
}

/// Images, time and the controller.
impl Replicas {
    /// The logs in `store` are idle until the first image gives them a role.
    pub fn new(config: Arc<NodeConfig>, shard: usize, store: &Store, now: Instant) -> Self {
        let (image, broker_epoch) = (Arc::default(), BrokerEpoch(-1));
        Self {
            node: NodeView { config, shard, image, broker_epoch, is_stopped: false },
            hosted: HostedReplicas::new(store),
            leaders: Leaders::new(now),
            followers: Followers::default(),
            withdrawals: Withdrawals::default(),
            log_ends: LogEndReports::default(),
            effects: Effects::default(),
        }
    }

    pub fn apply_image(
        &mut self,
        store: &mut Store,
        image: Arc<Image>,
        epoch: BrokerEpoch,
        now: Instant,
    ) {
        if self.node.is_stopped {
            return;
        }
        let old = std::mem::replace(&mut self.node.image, image);
        if std::mem::replace(&mut self.node.broker_epoch, epoch) != epoch {
            self.followers.wake_links();
        }
        if self.node.has_level_2() {
            store.allow_format_2();
        }
        self.role_change(store, now).apply_image(&old);
        self.report_log_ends(store, now);
    }

    /// Whether a log waits for another shard to drop one of the same name. A tick tries again.
    pub fn has_deferred_logs(&self) -> bool {
        self.hosted.has_deferred()
    }

    /// Gives up every role for good, so that no log changes any more.
    pub fn stop(&mut self) {
        self.node.is_stopped = true;
        for (key, _) in self.hosted.iter() {
            self.leaders.remove(key, &mut self.effects);
            self.followers.remove(key, &mut self.effects);
        }
    }

    /// A commit has raised these logs' stored offsets.
    pub fn on_stored(&mut self, store: &mut Store, keys: &[LogKey], now: Instant) {
        let mut env = env_of!(self, store, now);
        for &key in keys {
            self.leaders.advance(key, &mut env);
            self.followers.report_stored(key);
        }
    }

    /// Gives up the replicas on disks that have failed, and reports them until the controller knows.
    /// Returns whether any roles have ended.
    pub fn drop_offline_replicas(&mut self, store: &mut Store, now: Instant) -> bool {
        self.role_change(store, now).drop_offline_replicas()
    }

    pub fn tick(&mut self, store: &mut Store, now: Instant) {
        self.role_change(store, now).create_deferred_logs();
        self.leaders.tick(&mut env_of!(self, store, now));
        self.review_withdrawals(store, now);
    }

    /// Visits a few of the leaders that had waiting requests or uncommitted records at a tick.
    /// Returns whether more are left.
    pub fn visit_busy_leaders(&mut self, store: &mut Store, now: Instant) -> bool {
        self.leaders.visit_busy(&mut env_of!(self, store, now))
    }

    /// Has a leader review its ISR, and a follower send what it has put off. To be called for every
    /// log, several times within `replica.lag.time.max.ms`.
    pub fn review(&mut self, store: &mut Store, key: LogKey, now: Instant) {
        self.leaders.review(key, &mut env_of!(self, store, now));
        self.followers.review(key, &mut env_of!(self, store, now));
    }

    /// Only a leader applies retention. Its followers take its log start, so all replicas agree.
    pub fn enforce_retention(&mut self, store: &mut Store, key: LogKey) {
        // An idle log may not have been told its topic's settings.
        if !is_idle(key, &self.leaders, &self.followers) {
            store.roll_if_aged(key);
            self.leaders.enforce_retention(key, store, &mut self.effects);
        }
    }

    /// The ISR changes that are due, as one request. Refusals go to [`Self::on_isr_refusal`].
    /// The request may instead report a failed disk or leaderless logs, and its answer is ignored.
    pub fn take_proposals(&mut self, now: Instant) -> Option<(Request, Vec<IsrProposal>)> {
        if let Some(report) = self.hosted.offline.take() {
            return Some((report, Vec::new()));
        }
        let mut proposals = self.withdrawals.take();
        self.leaders.take_proposals(&mut proposals, now);
        let (leader, broker_epoch) = (self.node.id(), self.node.broker_epoch);
        let request = match proposals.is_empty() {
            true => self.log_ends.take()?,
            false => Request::AlterIsr { leader, broker_epoch, proposals: proposals.clone() },
        };
        Some((request, proposals))
    }

    /// `error` is `None` when no controller answered. An accepted proposal needs no call.
    pub fn on_isr_refusal(
        &mut self,
        sent: &IsrProposal,
        error: Option<ResponseError>,
        now: Instant,
    ) {
        self.leaders.on_isr_refusal(sent, error, &self.node, now);
    }

    /// Proposes to take `node` out of every ISR that this shard leads and that can do without it.
    pub fn remove_straggler(&mut self, store: &mut Store, node: NodeId, now: Instant) {
        self.leaders.remove_straggler(node, &mut env_of!(self, store, now));
    }

    fn role_change<'a>(&'a mut self, store: &'a mut Store, now: Instant) -> RoleChange<'a> {
        let Self { hosted, leaders, followers, .. } = self;
        RoleChange { hosted, leaders, followers, env: env_of!(self, store, now) }
    }

    fn review_withdrawals(&mut self, store: &mut Store, now: Instant) {
        store.damaged_logs().for_each(|key| self.followers.on_damaged(key));
        self.withdrawals.refresh(&self.hosted, &self.leaders, &mut env_of!(self, store, now));
    }

    /// Tells the controller where the logs of partitions without a leader end.
    pub fn report_log_ends(&mut self, store: &mut Store, now: Instant) {
        let idle_log =
            |id| self.hosted.key_of(id).filter(|&key| is_idle(key, &self.leaders, &self.followers));
        self.log_ends.refresh(idle_log, &mut env_of!(self, store, now));
    }
}

/// Moves within the node.
impl Replicas {
    /// Has the replica depart, so that its log can go to another disk. A leader does so only as its
    /// epoch ends, and then this is the request that ends it.
    pub fn depart(&mut self, store: &mut Store, key: LogKey, now: Instant) -> Option<Request> {
        self.hosted.get(key).filter(|_| !self.node.is_stopped)?;
        if self.leaders.get(key).is_none() {
            self.role_change(store, now).depart(key);
            return None;
        }
        let replica = self.hosted.replica_mut(key);
        replica.leaves_with_epoch = true;
        Some(Request::EndLeaderEpochs(vec![(replica.id, replica.leader_epoch)]))
    }

    /// Takes back [`Self::depart`], unless the replica has departed already.
    pub fn stay(&mut self, key: LogKey) {
        if self.hosted.get(key).is_some() {
            self.hosted.replica_mut(key).leaves_with_epoch = false;
        }
    }

    /// This shard's refusals that may concern the partition, for its [`Arrival`].
    pub fn refusals_in(&self, id: PartitionId, now: Instant) -> Vec<(BatchSequence, Instant)> {
        self.leaders.refusals_in(id.index, now)
    }

    /// The image must be no older than the one with which the replica departed.
    pub fn arrive(&mut self, store: &mut Store, key: LogKey, arrival: Arrival, now: Instant) {
        if !self.node.is_stopped {
            self.role_change(store, now).arrive(key, arrival);
        }
    }
}

fn readable_end(log: &Log, read_committed: bool) -> Offset {
    if read_committed { log.last_stable_offset() } else { log.high_watermark() }
}

fn is_idle(key: LogKey, leaders: &Leaders, followers: &Followers) -> bool {
    leaders.get(key).is_none() && followers.link_of(key).is_none()
}

/// Queries.
impl Replicas {
    pub fn image(&self) -> &Arc<Image> {
        &self.node.image
    }

    pub fn is_stopped(&self) -> bool {
        self.node.is_stopped
    }

    pub fn iter(&self) -> impl Iterator<Item = (LogKey, &Replica)> {
        self.hosted.iter()
    }

    pub fn get(&self, key: LogKey) -> Option<&Replica> {
        self.hosted.get(key)
    }

    pub fn key_of(&self, id: PartitionId) -> Option<LogKey> {
        self.hosted.key_of(id)
    }

    /// The state of a replica that is the elected leader.
    pub fn leader(&self, key: LogKey) -> Option<&Leader> {
        self.leaders.get(key)
    }

    /// The replica of `id`, if it is the leader and serves clients. `claimed` is the leader epoch
    /// that the client named, if any.
    pub fn leading(
        &self,
        id: PartitionId,
        claimed: Option<LeaderEpoch>,
    ) -> Result<(LogKey, &Replica, &Leader), ResponseError> {
        let found = self.elected(id, claimed)?;
        found.2.serves_clients().then_some(found).ok_or(NotLeaderOrFollower)
    }

    /// As [`Self::leading`], but also while the leader compares logs or is stepping down.
    pub fn elected(
        &self,
        id: PartitionId,
        claimed: Option<LeaderEpoch>,
    ) -> Result<(LogKey, &Replica, &Leader), ResponseError> {
        let (key, replica) = self.hosted_in(id, claimed)?;
        Ok((key, replica, self.leader(key).ok_or(NotLeaderOrFollower)?))
    }

    fn hosted_in(
        &self,
        id: PartitionId,
        claimed: Option<LeaderEpoch>,
    ) -> Result<(LogKey, &Replica), ResponseError> {
        let key = self.hosted.key_of(id).ok_or(NotLeaderOrFollower)?;
        let replica = self.hosted.get(key).ok_or(NotLeaderOrFollower)?;
        match claimed {
            Some(epoch) if epoch < replica.leader_epoch => Err(ResponseError::FencedLeaderEpoch),
            Some(epoch) if epoch > replica.leader_epoch => Err(ResponseError::UnknownLeaderEpoch),
            _ => Ok((key, replica)),
        }
    }

    /// Whether consumers may read `id` from its leader here, and how far.
    pub fn readable(
        &self,
        store: &Store,
        id: PartitionId,
        claimed: Option<LeaderEpoch>,
        read_committed: bool,
    ) -> Result<Readable, ResponseError> {
        let (key, replica, leader) = self.leading(id, claimed)?;
        let (log, leader_epoch) = (&store[key], replica.leader_epoch);
        let end = readable_end(log, read_committed);
        let is_end_current = log.high_watermark() >= leader.epoch_start()
            && !(read_committed && log.transactions().is_in_doubt());
        Ok(Readable { key, leader_epoch, end, is_end_current })
    }

    /// A running count of producers' bytes that were appended, or fetched before they committed.
    pub fn awaited_bytes(&self) -> u64 {
        self.leaders.live_bytes() + self.followers.live_bytes()
    }

    /// How much each replica has lately delayed this shard's producers.
    pub fn recent_delays(&self) -> Lags {
        self.leaders.recent_delays()
    }

    /// Whether a follower in the ISR has not fetched for `silence`. Nothing commits until it
    /// returns or the controller removes it.
    pub fn has_silent_member(&self, leader: &Leader, silence: Duration, now: Instant) -> bool {
        self.leaders.has_silent_member(leader, silence, now)
    }
}

/// Requests of clients and coordinators.
impl Replicas {
    /// Validates and appends a batch, however long validation takes.
    pub fn append(
        &mut self,
        store: &mut Store,
        (id, records): (PartitionId, Bytes),
        options: &AppendOptions,
        ack: (&PendingAcks, usize),
    ) -> Result<Appended, Rejection> {
        let append = self.begin_append(store, (id, &records), options, ack)?;
        let is_marker = options.origin == Origin::Coordinator && Marker::of(&records).is_some();
        let validated =
            if is_marker { Ok(records) } else { validate(records, append.rules(), options.now_ms) };
        append.finish(validated)
    }

    /// Checks that the partition takes writes, and leaves validating the batch to the caller.
    ///
    /// An append that has to wait for copies joins the `PendingAcks` under the given number. So
    /// does one that is refused during a handover, until the next leader is known.
    #[inline]
    pub fn begin_append<'a>(
        &'a mut self,
        store: &'a mut Store,
        batch: (PartitionId, &[u8]),
        options: &'a AppendOptions,
        ack: (&'a PendingAcks, usize),
    ) -> Result<Append<'a>, Rejection> {
        self.leaders.begin_append(store, batch, options, ack)
    }

    /// To be taken before a coordinator is asked whether the producer may write to the partition.
    pub fn guard(
        &mut self,
        store: &Store,
        id: PartitionId,
        producer_id: i64,
        producer_epoch: i16,
    ) -> Result<Guard, ResponseError> {
        let (key, epoch) = self.leading(id, None).map(|it| (it.0, it.1.leader_epoch))?;
        self.leaders.fencing().guard((&store[key], (key, epoch)), producer_id, producer_epoch)
    }

    /// Fails if the guard's transaction may have ended in the partition since it was taken.
    pub fn check_guard(
        &mut self,
        store: &Store,
        id: PartitionId,
        guard: &Guard,
    ) -> Result<(), ResponseError> {
        let (key, epoch) = self.leading(id, None).map(|it| (it.0, it.1.leader_epoch))?;
        self.leaders.fencing().check((&store[key], (key, epoch)), guard)
    }

    /// To be called just before a marker is appended. Returns the partition's log.
    pub fn admit_marker(
        &mut self,
        store: &Store,
        id: PartitionId,
        marker: &Marker,
        raises_epoch: bool,
    ) -> Result<LogKey, ResponseError> {
        let key = self.leading(id, None)?.0;
        self.leaders.fencing().admit_marker((&store[key], key), marker, raises_epoch)?;
        Ok(key)
    }

    /// Remembers a batch that was refused with a retriable error before it reached `append`.
    pub fn note_refusal(&mut self, batch: BatchSequence, now: Instant) {
        self.leaders.note_refusal(batch, now);
    }

    /// Times the append that the partition has just taken. The result goes to `effects.timings`.
    pub fn time_last_append(&mut self, store: &Store, id: PartitionId, now: Instant) {
        if let Some(leader) = self.leaders.by_id_mut(id) {
            leader.time_last_append(store, now);
        }
    }

    /// Drops the records before `offset`, or all committed ones, and returns the log's new start.
    /// The `PendingAcks` completes once every live replica has stored that start.
    pub fn delete_records(
        &mut self,
        store: &mut Store,
        (id, offset): (PartitionId, Option<Offset>),
        (now, deadline): (Instant, Instant),
    ) -> Result<(Offset, PendingAcks), ResponseError> {
        self.leaders.delete_records(id, offset, deadline, &mut env_of!(self, store, now))
    }

    /// As [`Self::readable`], for a consumer that can also read from a follower.
    pub fn readable_anywhere(
        &mut self,
        store: &Store,
        (id, claimed): (PartitionId, Option<LeaderEpoch>),
        read_committed: bool,
        now: Instant,
    ) -> Result<Readable, ResponseError> {
        let (key, leader_epoch) =
            self.hosted_in(id, claimed).map(|it| (it.0, it.1.leader_epoch))?;
        let end = readable_end(&store[key], read_committed);
        match self.followers.admit_reader(key, store, &self.node, now) {
            None => self.readable(store, id, claimed, read_committed),
            Some(true) => Ok(Readable { key, leader_epoch, end, is_end_current: false }),
            Some(false) => Err(FOLLOWER_REFUSAL),
        }
    }

    /// The log of a read that began in `epoch`, if the read may go on.
    pub fn still_readable(
        &mut self,
        store: &Store,
        (id, epoch): (PartitionId, LeaderEpoch),
        now: Instant,
    ) -> Result<LogKey, ResponseError> {
        self.readable_anywhere(store, (id, Some(epoch)), false, now).map(|readable| readable.key)
    }

    /// Wakes `watcher` once, when the high watermark or the log start rises, or the leader changes.
    pub fn watch(&mut self, key: LogKey, watcher: Watcher, until: Instant, now: Instant) {
        if let Some((watchers, _)) = self.watchers_of(key) {
            watchers.add(watcher, until, now);
        }
    }

    /// The log's last stable offset has risen while its high watermark has not.
    pub fn wake_watchers(&mut self, key: LogKey) {
        if let Some((watchers, effects)) = self.watchers_of(key) {
            watchers.wake(effects);
        }
    }

    pub fn unwatch(&mut self, id: PartitionId, watcher: Watcher) {
        if let Some((watchers, _)) = self.hosted.key_of(id).and_then(|key| self.watchers_of(key)) {
            watchers.remove(watcher);
        }
    }

    fn watchers_of(&mut self, key: LogKey) -> Option<(&mut Watchers, &mut Effects)> {
        let of_leader = self.leaders.get_mut(key).map(|leader| leader.watchers_mut());
        Some((of_leader.or_else(|| self.followers.watchers_mut(key))?, &mut self.effects))
    }
}

/// A leader's end of a follower's connection.
impl Replicas {
    /// An error is the reason for the refusal, to be logged.
    pub fn open_session(
        &mut self,
        hello: &Hello,
        now: Instant,
    ) -> Result<FollowerSessionId, &'static str> {
        self.leaders.sessions().0.open(hello, &self.node, now)
    }

    pub fn close_session(&mut self, id: FollowerSessionId) {
        let (sessions, leaders) = self.leaders.sessions();
        sessions.close(id, leaders);
    }

    pub fn on_follower_message(
        &mut self,
        store: &mut Store,
        id: FollowerSessionId,
        message: FromFollower,
        now: Instant,
    ) {
        let is_yielding = self.leaders.on_message(id, message, &mut env_of!(self, store, now));
        if is_yielding {
            self.review_withdrawals(store, now);
        }
    }

    /// When the session's parked fetch must be answered at the latest.
    pub fn fetch_due(&self, id: FollowerSessionId) -> Option<Instant> {
        self.leaders.fetch_due(id)
    }

    /// The reply to the parked fetch, once it has records or is due. `None` ends the session.
    pub fn poll_reply(
        &mut self,
        cx: &Context<'_>,
        store: &mut Store,
        id: FollowerSessionId,
        now: Instant,
    ) -> Poll<Option<Vec<Part>>> {
        let (sessions, leaders) = self.leaders.sessions();
        let Some(session) = sessions.get_mut(id) else { return Poll::Ready(None) };
        session.poll_reply(cx, leaders, store, now).map(Some)
    }

    /// The next read from disk that the session needs; its result goes to [`Self::on_disk_read`].
    pub fn poll_disk_read(
        &mut self,
        cx: &Context<'_>,
        id: FollowerSessionId,
        mode: CatchUpMode,
    ) -> Poll<DiskRead> {
        let (sessions, leaders) = self.leaders.sessions();
        let Some(session) = sessions.get_mut(id) else { return Poll::Pending };
        session.poll_disk_read(cx, leaders, mode)
    }

    /// If `records` is empty, the read is tried again.
    pub fn on_disk_read(
        &mut self,
        store: &Store,
        id: FollowerSessionId,
        read: DiskRead,
        records: Records,
    ) {
        let (sessions, leaders) = self.leaders.sessions();
        if let Some(session) = sessions.get_mut(id) {
            session.on_disk_read(leaders, store, read, records);
        }
    }
}

/// A follower's end of its connection to a leader.
impl Replicas {
    /// Resets the link for a new connection, and returns the leader's address and the first
    /// message. `None` means that no partition needs the link any more, and its driver must end.
    pub fn restart_link(&mut self, id: LeaderLinkId) -> Option<(Option<Endpoint>, Hello)> {
        self.followers.restart_link(id, &self.node)
    }

    /// Whether this node is in the ISR of some partition that the link fetches.
    pub fn is_awaited(&self, id: LeaderLinkId) -> bool {
        self.followers.is_awaited(id, &self.node)
    }

    /// The next message for the leader, which includes a fetch only if `may_fetch`. `None` means
    /// that the connection which began with the `Hello` is no longer of use.
    pub fn poll_link(
        &mut self,
        cx: &Context<'_>,
        store: &Store,
        link: (LeaderLinkId, &Hello),
        may_fetch: bool,
    ) -> Poll<Option<FromFollower>> {
        self.followers.poll_link(cx, store, link, may_fetch, &self.node)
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
        let to_replace = self.followers.on_part(id, part, records, &mut env_of!(self, store, now));
        if let Some(key) = to_replace {
            self.role_change(store, now).replace_log(key);
        }
    }

    /// All the parts of a fetch reply have been given to [`Self::on_part`].
    pub fn on_reply_end(&mut self, id: LeaderLinkId) {
        self.followers.on_reply_end(id);
    }

    /// Applies the `cut` that was found for a truncation, unless the replica's role has changed
    /// since. Without a cut, the follower subscribes again after a pause.
    pub fn finish_truncation(
        &mut self,
        store: &mut Store,
        truncation: Truncation,
        cut: Option<Cut>,
    ) {
        self.followers.finish_truncation(store, truncation, cut);
    }
}

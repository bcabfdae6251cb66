//! The leader of one partition, for one leader epoch.

use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use super::handover::{Handover, HeldReplies};
use super::isr::{Isr, Members};
use super::leadership::Leadership;
use super::pending_acks::PendingAcks;
use super::progress::Progress;
use super::refusals::EXPLAINS_FOR;
use super::shared::Shared;
use super::tombstones;
use super::waiting::{Acks, WaitingWrites};
use crate::config::TopicConfig;
use crate::ids::{BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::log::{AppendOrigin, Log, LogKey, Store};
use crate::metadata::{Image, IsrProposal, Partition, WithdrawalCause};
use crate::replication::effects::Effects;
use crate::replication::env::{Env, NodeView};
use crate::replication::hosted::Replica;
use crate::replication::message::{LeaderState, Objection};
use crate::replication::partition_map::PartitionMap;
use crate::replication::stats::{DelaySampler, Probes};
use crate::replication::watchers::Watchers;
use crate::wire::lag::Lags;
use crate::wire::validate::Rejection;

/// Boxed, because the map also has a slot for each log that the shard does not lead.
pub(in crate::replication) type LeaderMap = PartitionMap<Box<Leader>>;

pub struct Leader {
    pub(super) key: LogKey,
    pub(super) id: PartitionId,
    pub(super) epoch: LeaderEpoch,
    config: Rc<TopicConfig>,
    since: Instant,
    leadership: Leadership,
    isr: Isr,
    handover: Handover,
    waiting: WaitingWrites,
    watchers: Watchers,
    sampler: DelaySampler,
    probes: Probes,
    /// Whether it is in the lists of `BusyLeaders` that have these names.
    is_awaited: bool,
    is_uncommitted: bool,
}

/// Queries.
impl Leader {
    /// Where the log ended when this leader took over.
    pub fn epoch_start(&self) -> Offset {
        self.isr.epoch_start()
    }

    pub fn is_under_replicated(&self) -> bool {
        self.isr.is_under_replicated()
    }

    /// The records that each follower lacks. One that has not reported lacks at least this epoch's.
    pub fn lags(&self, log_end: Offset) -> impl Iterator<Item = (NodeId, u64)> {
        self.isr.followers().iter().map(move |follower| {
            let stored = follower.stored_end().unwrap_or(self.epoch_start());
            (follower.node, (log_end - stored).max(0) as u64)
        })
    }

    /// The follower in `rack` that has stored the most, of those that can serve `offset`.
    pub fn follower_in(
        &self,
        rack: &str,
        offset: Offset,
        image: &Image,
        now: Instant,
    ) -> Option<NodeId> {
        let able = self.isr.followers().iter().filter(|it| it.can_serve(offset, image, now));
        let near = able.filter(|it| image.rack_of(it.node) == Some(rack));
        near.max_by_key(|it| it.stored_end()).map(|it| it.node)
    }

    pub(in crate::replication) fn serves_clients(&self) -> bool {
        self.leadership.serves_clients()
    }

    pub(super) fn config(&self) -> &TopicConfig {
        &self.config
    }

    pub(super) fn isr(&self) -> &Isr {
        &self.isr
    }

    pub(super) fn follower_mut(&mut self, node: NodeId) -> Option<&mut Progress> {
        self.isr.follower_mut(node)
    }

    pub(super) fn reason_to_yield(&self) -> Option<WithdrawalCause> {
        self.leadership.cause()
    }

    /// Whether producers may still have batches to resend that went to the previous leader.
    pub(super) fn has_just_taken_over(&self, now: Instant) -> bool {
        let had_rival = self.epoch > LeaderEpoch(0) && !self.isr.followers().is_empty();
        had_rival && now < self.since + EXPLAINS_FOR
    }

    /// Adds the delay of a write that is still waiting, and how far each follower is behind.
    pub fn add_lags(&self, lags: &mut Lags, log: &Log, now: Instant) {
        self.sampler.add_ongoing(lags, now);
        for follower in self.isr.followers() {
            let Some(stored) = follower.stored_end() else { continue };
            let behind = log.end() - stored.max(log.start());
            lags.entry(follower.node.0).or_default().records_behind += behind.max(0) as u64;
        }
    }
}

/// Its epoch, and its requests.
impl Leader {
    pub(in crate::replication) fn new(
        key: LogKey,
        replica: &Replica,
        partition: &Partition,
        env: &Env,
    ) -> Self {
        // A leader from outside the ISR may have followers that know better. But the first epoch
        // has no records before it, and an unclean election has already compared the logs.
        let is_unproven = env.node.has_level_2()
            && !replica.was_in_sync
            && partition.isr.len() == 1
            && partition.replicas.len() > 1
            && partition.leader_epoch > partition.unclean_epoch;
        Self {
            key,
            id: replica.id,
            epoch: partition.leader_epoch,
            config: replica.config.clone(),
            since: env.now,
            leadership: Leadership::new(is_unproven, env.now),
            isr: Isr::new(env.node.id(), partition, env.store[key].end(), env.now),
            handover: Handover::default(),
            waiting: WaitingWrites::default(),
            watchers: Watchers::default(),
            sampler: DelaySampler::new(env.now),
            probes: Probes::default(),
            is_awaited: false,
            is_uncommitted: true,
        }
    }

    /// Follows a change of the partition or its topic within the leader epoch.
    pub(super) fn adopt(&mut self, config: Rc<TopicConfig>, partition: &Partition, env: &Env) {
        self.config = config;
        self.isr.adopt(env.node.id(), partition, env.now);
        if self.handover.is_on() || !self.declines_move(partition, env) {
            self.handover.adopt(partition, env.now);
        }
        self.leadership.on_partition_epoch(partition.epoch);
    }

    /// Whether the move is only a preference, and would give the partition to a replica that must
    /// refuse its writes. The controller cannot see that, and calls the move off when it is overdue.
    fn declines_move(&self, partition: &Partition, env: &Env) -> bool {
        let is_full = |it: &Progress| Some(it.node) == partition.successor && it.status.is_full;
        self.isr.members().any(is_full)
            && env.store.has_room_in(self.key)
            && env.node.image.is_active(env.node.id())
            && partition.reassignment.is_none()
            && partition.next_lane.is_none()
    }

    pub(in crate::replication) fn take_held_replies(&mut self) -> HeldReplies {
        self.handover.take_held()
    }

    pub(super) fn resign(&mut self, effects: &mut Effects) {
        self.waiting.fail_all(ResponseError::NotLeaderOrFollower);
        self.handover.end();
        self.watchers.wake(effects);
    }

    #[inline]
    pub(super) fn check_writable(
        &mut self,
        store: &Store,
        acks: Acks,
        (pending, number): (&PendingAcks, usize),
    ) -> Result<(), Rejection> {
        if !self.serves_clients() {
            return Err(ResponseError::NotLeaderOrFollower.into());
        }
        if self.handover.is_on() {
            self.handover.hold(pending.join(number));
            return Err(ResponseError::NotLeaderOrFollower.into());
        }
        if !store.has_room_in(self.key) {
            let cause = if store.is_on_stalled_disk(self.key) {
                "the broker's disk has stopped completing writes; its log names the disk"
            } else {
                "the broker's disk is full; delete records or add space"
            };
            let message = Some(cause.into());
            return Err(Rejection { message, ..ResponseError::KafkaStorageError.into() });
        }
        if acks == Acks::All && !self.isr.has_minimum() {
            return Err(ResponseError::NotEnoughReplicas.into());
        }
        Ok(())
    }

    /// Appends a batch that has passed every check, and returns its base offset.
    #[inline]
    pub(super) fn append(
        &mut self,
        shared: &mut Shared,
        store: &mut Store,
        (batch, origin): (&[u8], AppendOrigin),
        now: Instant,
    ) -> Offset {
        let (key, old_end) = (self.key, store[self.key].end());
        let base = store.append(key, batch, origin);
        shared.live_bytes.add(&store[key], batch.len());
        for follower in self.isr.followers_mut() {
            follower.on_append(old_end, now);
            let is_catching_up = !follower.is_member() && !follower.probation.lasts(now);
            if let Some((session, feed)) = shared.sessions.feeding(follower) {
                session.announce(key, feed, true);
                if is_catching_up {
                    session.add_debt(key, batch.len());
                }
            }
        }
        if !std::mem::replace(&mut self.is_uncommitted, true) {
            shared.busy.uncommitted.push(key);
        }
        self.sampler.on_append(store[key].end(), now);
        base
    }

    /// Makes a producer wait until its `acks` are met for an offset, or until its deadline.
    #[inline]
    pub(super) fn await_copies(
        &mut self,
        shared: &mut Shared,
        log: &Log,
        wanted: (Acks, Offset, Instant),
        ack: (&PendingAcks, usize),
    ) {
        if self.waiting.add_producer(log, wanted, ack) {
            self.list_as_awaited(shared);
        }
    }

    fn list_as_awaited(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.is_awaited, true) {
            shared.busy.awaited.push(self.key);
        }
    }

    /// Returns whether any request still waits.
    pub(super) fn expire_requests(&mut self, store: &Store, now: Instant) -> bool {
        self.is_awaited = self.waiting.expire(&store[self.key], now);
        self.is_awaited
    }

    pub(in crate::replication) fn time_last_append(&mut self, store: &Store, now: Instant) {
        self.probes.start(&store[self.key], now);
    }

    pub(in crate::replication) fn watchers_mut(&mut self) -> &mut Watchers {
        &mut self.watchers
    }

    pub(super) fn delete_records(
        &mut self,
        shared: &mut Shared,
        (offset, deadline): (Option<Offset>, Instant),
        env: &mut Env,
    ) -> Result<(Offset, PendingAcks), ResponseError> {
        let only_compacts = self.config.cleanup.compacts && !self.config.cleanup.deletes;
        // Giving up damaged records is the last remedy for a sole copy of any topic.
        // A mirror follows its source's start.
        if only_compacts && !self.config.is_mirror && !env.store.is_damaged(self.key) {
            return Err(ResponseError::PolicyViolation);
        }
        let high_watermark = env.store[self.key].high_watermark();
        let offset = offset.unwrap_or(high_watermark);
        if !(0..=high_watermark).contains(&offset) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        if env.store.advance_start(self.key, offset) {
            self.announce(shared, env.effects, true);
        }
        let start = env.store[self.key].start();
        let pending = self.waiting.add_deletion(start, deadline);
        self.list_as_awaited(shared);
        self.advance(shared, env);
        Ok((start, pending))
    }

    /// Tells consumers and followers of a new log start or high watermark.
    pub(super) fn announce(&mut self, shared: &mut Shared, effects: &mut Effects, at_once: bool) {
        self.watchers.wake(effects);
        for follower in self.isr.followers_mut() {
            let at_once = at_once || follower.status.has_readers;
            if let Some((session, feed)) = shared.sessions.feeding(follower) {
                session.announce(self.key, feed, at_once);
            }
        }
    }

    /// Tells the members that have consumers that they are still fed.
    fn repeat_offsets(&mut self, shared: &mut Shared) {
        let followers = self.isr.followers_mut().iter_mut();
        for member in followers.filter(|it| it.status.has_readers && it.is_member()) {
            if let Some((session, feed)) = shared.sessions.feeding(member) {
                feed.repeat_offsets();
                // A parked fetch may wait for longer than the follower trusts a silent leader.
                session.announce(self.key, feed, true);
            }
        }
    }
}

/// The high watermark and the ISR.
impl Leader {
    /// Raises the high watermark as far as it may go, and answers those who waited for that.
    pub(super) fn advance(&mut self, shared: &mut Shared, env: &mut Env) {
        let (key, node, now, log) = (self.key, env.node, env.now, &mut env.store[self.key]);
        self.waiting.acknowledge_stored(log, now);
        let stored_by = |it: &Progress| (it.node, it.stored_end().unwrap_or(0));
        let members = self.isr.members().map(stored_by).chain([(node.id(), log.stored())]);
        self.sampler.observe(members, !self.isr.followers().is_empty(), &mut shared.delays, now);
        let is_outrun = |follower: &_| shared.sessions.is_outrun(key, follower);
        let committed = self.isr.committed_end(log.stored(), &node.image, is_outrun, now);
        // A leader that may yet yield must commit nothing that its successor would cut.
        if self.serves_clients() && committed.is_some_and(|end| log.raise_high_watermark(end)) {
            self.announce(shared, env.effects, false);
        }
        // After the watchers, so that the shard knows of them when it comes to these producers.
        let followers = self.isr.members().map(stored_by);
        self.waiting.acknowledge_committed(log, followers, now);
        self.probes.advance(log, now, &mut env.effects.timings);
        let low_watermark = || self.isr.low_watermark(log.stored_start(), &node.image);
        self.waiting.acknowledge_deletions(low_watermark);
        if self.handover.is_on() {
            self.continue_handover(shared, env);
        }
    }

    /// Advances the high watermark, and proposes the ISR that the followers' progress calls for.
    pub(super) fn review(&mut self, shared: &mut Shared, env: &mut Env) {
        self.advance(shared, env);
        self.share_tombstone_bound(shared, env.store);
        self.repeat_offsets(shared);
        for follower in self.isr.followers_mut() {
            follower.on_fetch(shared.sessions.last_fetch(follower, env.now));
        }
        // A new partition epoch would void a yielding leader's request to step down.
        if !self.isr.is_proposing()
            && self.reason_to_yield().is_none()
            && let Some(members) = self.isr.review(&env.store[self.key], env.node, env.now)
        {
            self.propose(shared, members, false, env);
        }
    }

    /// Returns the stragglers, and whether some records are still uncommitted.
    pub(super) fn find_stragglers(
        &mut self,
        awake: Duration,
        env: &Env,
    ) -> (SmallVec<[NodeId; 2]>, bool) {
        let (log, allowed) = (&env.store[self.key], env.node.config.replica_straggler_time_max);
        self.is_uncommitted = log.high_watermark() < log.end();
        (self.isr.find_stragglers(log, awake, allowed), self.is_uncommitted)
    }

    fn propose(&mut self, shared: &mut Shared, members: Members, hands_over: bool, env: &mut Env) {
        self.isr.propose(members, hands_over, env.now);
        shared.busy.proposing.push(self.key);
        env.effects.proposals.raise();
    }

    pub(super) fn take_proposal(&mut self, now: Instant) -> Option<IsrProposal> {
        let (isr, hands_over) = self.isr.take_proposal(now)?;
        Some(IsrProposal {
            partition: self.id,
            leader_epoch: self.epoch,
            partition_epoch: self.isr.partition_epoch(),
            isr,
            // A leader that has given up on the handover has taken writes since.
            hands_over: hands_over && self.handover.is_on(),
            cause: WithdrawalCause::default(),
        })
    }

    /// Returns whether another proposal is now waiting to be sent.
    pub(super) fn on_isr_refusal(
        &mut self,
        sent: &IsrProposal,
        error: Option<ResponseError>,
        node: &NodeView,
        now: Instant,
    ) -> bool {
        sent.leader_epoch == self.epoch && self.isr.on_refusal(sent, error, node, now)
    }

    /// Tells the controller once the ISR has the whole log and knows the high watermark.
    pub(super) fn continue_handover(&mut self, shared: &mut Shared, env: &mut Env) {
        if !self.handover.is_in_time(env.now) {
            return self.handover.end();
        }
        let log = &env.store[self.key];
        if !self.isr.has_drained(log) {
            return;
        }
        // A successor whose ISR is below the minimum could not raise the high watermark by itself.
        let mut all_know = true;
        for member in self.isr.followers_mut().iter_mut().filter(|it| it.is_member()) {
            all_know &= shared.sessions.feeding(member).is_some_and(|(session, feed)| {
                session.confirm_high_watermark(self.key, feed, log.high_watermark())
            });
        }
        if all_know {
            self.propose(shared, self.isr.present_members(env.node), true, env);
        }
    }

    pub(super) fn share_tombstone_bound(&mut self, shared: &mut Shared, store: &mut Store) {
        tombstones::share_bound(
            &mut store[self.key],
            self.isr.followers_mut(),
            &mut shared.sessions,
        );
    }
}

/// Whether its log is fit to lead.
impl Leader {
    /// What a follower is told whose log diverges from this one at `cut`. Below feature level 2
    /// unclean elections are not recorded, so a follower could not know when to object.
    pub(super) fn state_for(&self, cut: Offset, env: &Env) -> Option<LeaderState> {
        let log = &env.store[self.key];
        env.node.has_level_2().then(|| LeaderState {
            high_watermark: log.high_watermark(),
            // Once the leader has appended, giving way would lose records too.
            yields_to_longer: self.leadership.is_unproven()
                && log.end() == self.epoch_start()
                && cut == log.end(),
        })
    }

    /// Returns whether the leader now has a new reason to step down.
    pub(super) fn on_objection(
        &mut self,
        (follower, epoch): (NodeId, BrokerEpoch),
        Objection { is_committed, cut, .. }: Objection,
        env: &Env,
    ) -> bool {
        let Some(own) = self.state_for(cut, env) else { return false };
        let cause = match is_committed {
            true if own.high_watermark <= cut => WithdrawalCause::LacksCommitted,
            false if own.yields_to_longer => {
                WithdrawalCause::Shorter { successor: follower, epoch }
            }
            _ => return false,
        };
        if self.isr.follower_mut(follower).is_none()
            || !self.leadership.begin_yielding(cause, self.isr.partition_epoch())
        {
            return false;
        }
        let partition = env.store[self.key].identity();
        if is_committed {
            tracing::error!(
                "{partition}: stepping down, since broker {follower} has committed records from \
                 offset {cut} on that this replica has lost"
            );
        } else {
            tracing::info!("{partition}: giving way to broker {follower}, whose log is longer");
        }
        true
    }

    /// Starts to serve once the followers' logs agree. A fenced follower is waited for only until
    /// another has agreed.
    pub(super) fn finish_comparing(&mut self, shared: &mut Shared, env: &mut Env) {
        let followers = || self.isr.followers().iter();
        let all_agree = || {
            followers().any(|follower| follower.feed.is_some())
                && followers().all(|it| it.feed.is_some() || !env.node.image.is_active(it.node))
        };
        if self.leadership.finish_comparing(all_agree, env.now) {
            self.advance(shared, env);
        }
    }
}

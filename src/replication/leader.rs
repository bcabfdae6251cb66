//! A leader's appends, and the producers and consumers that wait on it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::delays::Sampler;
use super::drain::Drain;
use super::isr::Isr;
use super::receipt::{Claim, PendingAcks};
use super::refusals::{BatchSequence, EXPLAINS_FOR};
use super::replicas::{Effects, Replicas, Role, awaited_part};
use super::standing::Leadership;
use super::timing::Probes;
use crate::ids::{LeaderEpoch, NodeId, Offset, PartitionId};
use crate::log::{Admission, AppendOrigin, LogKey, LogSettings, Store};
use crate::metadata::Partition;
use crate::wire::batch::BatchHeader;
use crate::wire::validate::{Rejection, Rules, validate};

/// In Kafka a producer's timeout is for the followers alone, so a lone leader meets even one of 0.
const OWN_COPY_GRACE: Duration = Duration::from_secs(10);

/// What a producer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None,
    Leader,
    All,
}

/// Who wrote a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A producer. Old versions of the Produce request may not carry zstd.
    Client { zstd_allowed: bool },
    /// A coordinator on this shard, writing to its internal topic.
    Coordinator,
}

/// The options that the appends of one request share.
#[derive(Clone, Copy, Debug)]
pub struct AppendOptions {
    pub acks: Acks,
    pub origin: Origin,
    pub now: Instant,
    pub now_ms: i64,
    pub deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base: Offset,
    pub log_start: Offset,
    pub log_append_time_ms: Option<i64>,
}

/// Who wants to hear that a partition has changed, and on which shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watcher {
    pub shard: usize,
    pub waiter: Waiter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waiter {
    /// Its parked fetch looks at all its partitions again.
    Connection(usize),
    /// A fetch session looks only at the partition that is named.
    Session { slot: u32, partition: PartitionId },
}

struct Waiting {
    end: Offset,
    deadline: Instant,
    claim: Claim,
}

/// Producers in the order of the offsets that they wait for.
#[derive(Default)]
struct WaitQueue(VecDeque<Waiting>);

impl WaitQueue {
    fn add(&mut self, waiting: Waiting) {
        // Only a retried batch waits for an earlier offset than the last.
        let behind = self.0.iter().rev().take_while(|known| known.end > waiting.end).count();
        self.0.insert(self.0.len() - behind, waiting);
    }

    fn settle_through(&mut self, end: Offset, result: Result<(), ResponseError>) {
        while let Some(waiting) = self.0.pop_front_if(|waiting| waiting.end <= end) {
            waiting.claim.settle(result);
        }
    }

    fn expire(&mut self, now: Instant, stored: Offset) {
        let grace =
            |waiting: &Waiting| if waiting.end > stored { OWN_COPY_GRACE } else { Duration::ZERO };
        let is_late = |waiting: &Waiting| waiting.deadline + grace(waiting) <= now;
        if self.0.iter().any(is_late) {
            let (late, kept): (VecDeque<_>, _) = self.0.drain(..).partition(is_late);
            self.0 = kept;
            late.into_iter().for_each(|w| w.claim.settle(Err(ResponseError::RequestTimedOut)));
        }
    }
}

pub struct Leader {
    since: Instant,
    pub(super) standing: Leadership,
    pub(super) isr: Isr,
    pub(super) drain: Drain,
    pub(super) sampler: Sampler,
    /// Whether it is in `Replicas::uncommitted`.
    pub(super) has_uncommitted: bool,
    pub(super) probes: Probes,
    for_own_copy: WaitQueue,
    for_all_copies: WaitQueue,
    /// DeleteRecords requests, each for a log start.
    for_deletion: WaitQueue,
    is_awaited: bool,
    /// Each with the time at which its fetch ends anyway.
    watchers: Vec<(Watcher, Instant)>,
}

impl Leader {
    pub(super) fn new(
        me: NodeId,
        partition: &Partition,
        log_end: Offset,
        standing: Leadership,
        now: Instant,
    ) -> Self {
        Self {
            since: now,
            standing,
            isr: Isr::new(me, partition, log_end, now),
            drain: Drain::default(),
            sampler: Sampler::new(now),
            has_uncommitted: true,
            probes: Probes::default(),
            for_own_copy: WaitQueue::default(),
            for_all_copies: WaitQueue::default(),
            for_deletion: WaitQueue::default(),
            is_awaited: false,
            watchers: Vec::new(),
        }
    }

    /// Where the log ended when this leader took over.
    pub fn epoch_start(&self) -> Offset {
        self.isr.epoch_start
    }

    pub fn is_under_replicated(&self) -> bool {
        self.isr.is_under_replicated()
    }

    /// The records that each follower lacks. One that has not reported lacks this epoch's at least.
    pub fn lags(&self, log_end: Offset) -> impl Iterator<Item = (NodeId, u64)> {
        self.isr.followers.iter().map(move |follower| {
            let stored = follower.stored_end().unwrap_or(self.isr.epoch_start);
            (follower.node, (log_end - stored).max(0) as u64)
        })
    }

    pub(super) fn adopt(&mut self, me: NodeId, partition: &Partition, now: Instant) {
        self.isr.adopt(me, partition, now);
        self.drain.adopt(partition, now);
        self.standing.on_partition_epoch(partition.epoch);
    }

    pub(super) fn resign(mut self, error: ResponseError, effects: &mut Effects) {
        self.for_own_copy.settle_through(Offset::MAX, Err(error));
        self.for_all_copies.settle_through(Offset::MAX, Err(error));
        self.for_deletion.settle_through(Offset::MAX, Err(error));
        self.drain.end();
        self.wake_watchers(effects);
    }

    fn wake_watchers(&mut self, effects: &mut Effects) {
        if !self.watchers.is_empty() {
            effects.woken.extend(self.watchers.drain(..).map(|(watcher, _)| watcher));
            effects.work.raise();
        }
    }
}

impl Replicas {
    /// Appends a client's batch. If it has to wait for copies, it joins `receipt` as `number`.
    /// So does one that a draining leader refuses, until the next leader is known.
    pub fn append(
        &mut self,
        store: &mut Store,
        batch: (PartitionId, Bytes),
        terms: &AppendOptions,
        claim: (&PendingAcks, usize),
    ) -> Result<Appended, Rejection> {
        let check = |records, rules: &Rules| validate(records, rules, terms.now_ms);
        self.append_checked(store, batch, terms, claim, check)
    }

    /// As [`Self::append`], with `check` in the place of [`validate`].
    pub fn append_checked(
        &mut self,
        store: &mut Store,
        (id, records): (PartitionId, Bytes),
        terms: &AppendOptions,
        claim: (&PendingAcks, usize),
        check: impl FnOnce(Bytes, &Rules) -> Result<Bytes, Rejection>,
    ) -> Result<Appended, Rejection> {
        let sequenced = BatchSequence::of(&records, id.index);
        self.try_append(store, (id, records), terms, claim, check).map_err(|rejection| {
            let Some(batch) = sequenced else { return rejection };
            if rejection.error.is_retriable() {
                self.refusals.note(batch, terms.now);
            } else if rejection.error == ResponseError::OutOfOrderSequenceNumber
                && self.is_gap_explained(store, id, batch, terms.now)
            {
                // Told that it is out of order, librdkafka starts a new producer epoch, in which
                // the batches that it retries on any partition are stored a second time.
                let message = Some("an earlier batch is missing; send that one again first".into());
                return Rejection { message, ..ResponseError::NotLeaderOrFollower.into() };
            }
            rejection
        })
    }

    /// Whether the batches before this one were just refused here, or may be with the last leader.
    fn is_gap_explained(
        &self,
        store: &Store,
        id: PartitionId,
        batch: BatchSequence,
        now: Instant,
    ) -> bool {
        self.leading(id, None).is_ok_and(|(key, replica, leader)| {
            let known = store[key].producers();
            let is_successor =
                replica.leader_epoch > LeaderEpoch(0) && !leader.isr.followers.is_empty();
            (is_successor && now < leader.since + EXPLAINS_FOR && batch.skips_ahead_of(known))
                || self.refusals.explain_gap(batch, known, now)
        })
    }

    fn try_append(
        &mut self,
        store: &mut Store,
        (id, records): (PartitionId, Bytes),
        terms: &AppendOptions,
        (receipt, number): (&PendingAcks, usize),
        check: impl FnOnce(Bytes, &Rules) -> Result<Bytes, Rejection>,
    ) -> Result<Appended, Rejection> {
        let (key, replica, leader) = self.leading(id, None)?;
        if leader.drain.is_on() {
            let leader = self.table.leader_mut(key).expect("it was just found");
            leader.drain.hold(receipt.join(number));
            return Err(ResponseError::NotLeaderOrFollower.into());
        }
        if !store.has_room_in(key) {
            let message = Some("the broker's disk is full; delete records or add space".into());
            return Err(Rejection { message, ..ResponseError::KafkaStorageError.into() });
        }
        if terms.acks == Acks::All && !leader.isr.has_minimum() {
            return Err(ResponseError::NotEnoughReplicas.into());
        }
        let (config, epoch) = (&replica.config, replica.leader_epoch);
        let LogSettings { codec, levels, .. } = store[key].settings();
        let rules = Rules {
            max_bytes: config.max_message_bytes,
            zstd_allowed: terms.origin == Origin::Client { zstd_allowed: true },
            log_append_time: config.log_append_time,
            timestamp_before_max_ms: config.timestamp_before_max_ms,
            timestamp_after_max_ms: config.timestamp_after_max_ms,
            keys_required: config.cleanup.compacts,
            record_bytes_max: config.max_decompressed_bytes,
            codec: codec.map(|codec| (codec, levels)),
        };
        let batch = check(records, &rules)?;
        if batch.len() as u64 > config.segment_bytes {
            return Err(ResponseError::RecordListTooLarge.into());
        }
        let header = BatchHeader::peek(&batch).expect("the batch was validated");
        let is_new = store[key].end() == 0;
        let is_stranger = |_: &_| !store[key].producers().knows(header.producer_id());
        let latest_start = match BatchSequence::of(&batch, id.index).filter(is_stranger) {
            None => i32::MAX,
            // What an earlier leader refused is not known here.
            Some(_) if is_new && epoch > LeaderEpoch(0) => 0,
            Some(batch) => self.refusals.latest_start(batch, terms.now),
        };
        let admission = store[key].producers().admit(header, latest_start)?;

        let leader = self.table.leader_mut(key).expect("it was just found");
        let (base, end, timestamp) = match admission {
            Admission::Duplicate { base, end, max_timestamp } => (base, end, max_timestamp),
            Admission::New => {
                let base = store.append(key, &batch, AppendOrigin::Client(epoch));
                self.awaited_bytes += awaited_part(&store[key], batch.len());
                for follower in &mut leader.isr.followers {
                    follower.on_append(base, terms.now);
                    self.sessions.announce(key, follower, true);
                    if !follower.is_member && !follower.probation.lasts(terms.now) {
                        self.sessions.charge_chase(key, follower, batch.len());
                    }
                }
                if !std::mem::replace(&mut leader.has_uncommitted, true) {
                    self.uncommitted.push(key);
                }
                leader.sampler.on_append(store[key].end(), terms.now);
                (base, store[key].end(), header.max_timestamp())
            }
        };

        let log = &store[key];
        let queue = match terms.acks {
            Acks::Leader if log.stored() < end => Some(&mut leader.for_own_copy),
            Acks::All if log.high_watermark().min(log.stored()) < end => {
                Some(&mut leader.for_all_copies)
            }
            _ => None,
        };
        if let Some(queue) = queue {
            queue.add(Waiting { end, deadline: terms.deadline, claim: receipt.join(number) });
            if !std::mem::replace(&mut leader.is_awaited, true) {
                self.awaited.push(key);
            }
        }
        // Kafka answers a retry with its original's largest timestamp, whoever set that.
        let is_timed = rules.log_append_time || admission != Admission::New;
        let log_append_time_ms = is_timed.then_some(timestamp);
        Ok(Appended { base, log_start: log.start(), log_append_time_ms })
    }

    /// Raises the high watermark as far as it may go, and answers those who waited for that.
    pub(super) fn advance(&mut self, store: &mut Store, key: LogKey, now: Instant) {
        let Some(leader) = self.table.leader_mut(key) else { return };
        let log = &mut store[key];
        leader.for_own_copy.settle_through(log.stored(), Ok(()));
        let own = (self.config.node_id, log.stored());
        leader.sampler.observe(&leader.isr, own, &mut self.delays, now);
        let is_outrun = |follower: &_| self.sessions.is_outrun(key, follower);
        let committed = leader.isr.committed_end(log.stored(), &self.image, is_outrun, now);
        // A leader that may yet yield must commit nothing that its successor would cut.
        if leader.standing.serves_clients()
            && committed.is_some_and(|end| log.raise_high_watermark(end))
        {
            leader.wake_watchers(&mut self.effects);
            for follower in &mut leader.isr.followers {
                self.sessions.announce(key, follower, false);
            }
        }
        // After the watchers, so that the shard knows of them when it comes to these producers.
        leader.for_all_copies.settle_through(log.high_watermark().min(log.stored()), Ok(()));
        leader.probes.advance(log, now, &mut self.effects.timings);
        if !leader.for_deletion.0.is_empty() {
            let low_watermark = leader.isr.low_watermark(log.stored_start(), &self.image);
            leader.for_deletion.settle_through(low_watermark, Ok(()));
        }
        if leader.drain.is_on() {
            self.tend_drain(store, key, now);
        }
    }

    /// Drops the records before `offset`, or all committed ones, and returns the log's new start.
    /// The receipt completes once every live replica has stored that.
    pub fn delete_records(
        &mut self,
        store: &mut Store,
        (id, offset): (PartitionId, Option<Offset>),
        (now, deadline): (Instant, Instant),
    ) -> Result<(Offset, PendingAcks), ResponseError> {
        let (key, replica, _) = self.leading(id, None)?;
        let only_compacts = replica.config.cleanup.compacts && !replica.config.cleanup.deletes;
        // Giving up damaged records is the last remedy for a sole copy of any topic.
        if only_compacts && !store.is_damaged(key) {
            return Err(ResponseError::PolicyViolation);
        }
        let high_watermark = store[key].high_watermark();
        let offset = offset.unwrap_or(high_watermark);
        if !(0..=high_watermark).contains(&offset) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        if store.advance_start(key, offset) {
            self.announce_start(key);
        }
        let (start, receipt) = (store[key].start(), PendingAcks::default());
        let leader = self.table.leader_mut(key).expect("it was just found");
        leader.for_deletion.add(Waiting { end: start, deadline, claim: receipt.join(0) });
        if !std::mem::replace(&mut leader.is_awaited, true) {
            self.awaited.push(key);
        }
        self.advance(store, key, now);
        Ok((start, receipt))
    }

    /// Only a leader applies retention. Its followers take its start, so all replicas agree.
    pub fn enforce_retention(&mut self, store: &mut Store) {
        // An idle log may not have been told its topic's settings.
        let active = self.table.iter().filter(|(_, replica)| !matches!(replica.role, Role::Idle));
        for key in active.map(|(key, _)| key).collect::<Vec<_>>() {
            store.roll_if_aged(key);
            if self.table[key].leader().is_some() && store.enforce_retention(key) {
                self.announce_start(key);
            }
        }
    }

    fn announce_start(&mut self, key: LogKey) {
        let leader = self.table.leader_mut(key).expect("only a leader announces");
        leader.wake_watchers(&mut self.effects);
        for follower in &mut leader.isr.followers {
            self.sessions.announce(key, follower, true);
        }
    }

    /// Wakes `watcher` once, when the high watermark or the start rises, or the leader changes.
    pub fn watch(&mut self, key: LogKey, watcher: Watcher, until: Instant, now: Instant) {
        if let Some(leader) = self.table.leader_mut(key) {
            leader.watchers.retain(|&(known, until)| known != watcher && until > now);
            leader.watchers.push((watcher, until));
        }
    }

    pub fn unwatch(&mut self, id: PartitionId, watcher: Watcher) {
        if let Some(leader) = self.keys.get(&id).and_then(|&key| self.table.leader_mut(key)) {
            leader.watchers.retain(|&(known, _)| known != watcher);
        }
    }

    pub(super) fn expire_producers_waiting(&mut self, store: &Store, now: Instant) {
        self.awaited.retain(|&key| {
            let Some(leader) = self.table.leader_mut(key) else { return false };
            let (end, start) = (store[key].stored(), store[key].stored_start());
            let mut queues = [
                (&mut leader.for_own_copy, end),
                (&mut leader.for_all_copies, end),
                (&mut leader.for_deletion, start),
            ];
            queues.iter_mut().for_each(|(queue, stored)| queue.expire(now, *stored));
            leader.is_awaited = queues.iter().any(|(queue, _)| !queue.0.is_empty());
            leader.is_awaited
        });
    }
}

//! Who is in sync, and how far the in-sync replicas have stored.
//!
//! Only the controller changes an ISR. The leader proposes, one change at a time, and until an
//! image shows a newer partition epoch it counts both the old and the proposed members: the
//! controller could elect any of them.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use super::leader::Leader;
use super::message::Status;
use super::replicas::Replicas;
use super::session::{Feed, Sessions};
use super::stragglers::{Backlog, Probation};
use crate::ids::{BrokerEpoch, NodeId, Offset, PartitionEpoch};
use crate::log::{LogKey, Store};
use crate::metadata::{BrokerStatus, Image, IsrProposal, Partition, Request, WithdrawalCause};

/// A follower outside the ISR that is this close holds the high watermark back too. Under steady
/// load it could otherwise chase it for ever.
const NEARLY_IN_SYNC: Duration = Duration::from_millis(200);
const PROPOSAL_RETRY: Duration = Duration::from_millis(200);

/// A follower as its leader sees it.
pub(super) struct Progress {
    pub node: NodeId,
    pub is_member: bool,
    /// Proposed as a member under the current partition epoch.
    is_joining: bool,
    pub feed: Option<Feed>,
    /// What it has reported, since its log was checked against ours, and as which process.
    stored: Option<(Offset, BrokerEpoch)>,
    /// The log start that it has reported as stored.
    pub start: Offset,
    pub status: Status,
    /// It has stored all that the leader had at this time.
    caught_up_at: Option<Instant>,
    /// The log's end at a recent time: reaching it makes that time `caught_up_at`.
    goal: (Offset, Instant),
    fetched_at: Instant,
    pub probation: Probation,
}

impl Progress {
    pub fn stored_end(&self) -> Option<Offset> {
        self.stored.map(|(end, _)| end)
    }

    pub fn on_subscribe(&mut self, feed: Feed, log_end: Offset, now: Instant) {
        self.feed = Some(feed);
        (self.stored, self.status) = (None, Status::default());
        self.goal = (log_end, now);
        self.fetched_at = now;
    }

    /// The log is about to grow from `log_end`.
    pub fn on_append(&mut self, log_end: Offset, now: Instant) {
        if self.stored_end() == Some(log_end) {
            self.caught_up_at = Some(now);
        }
    }

    pub fn on_stored(&mut self, stored: Offset, epoch: BrokerEpoch, log_end: Offset, now: Instant) {
        self.stored = Some((stored, epoch));
        self.fetched_at = now;
        if stored >= self.goal.0 {
            let reached = if stored >= log_end { now } else { self.goal.1 };
            self.caught_up_at = self.caught_up_at.max(Some(reached));
            self.goal = (log_end, now);
        }
    }

    fn last_fetch(&self, sessions: &Sessions, now: Instant) -> Instant {
        let in_session = self.feed.as_ref().and_then(|feed| sessions.fetched_at(feed, now));
        in_session.map_or(self.fetched_at, |at| at.max(self.fetched_at))
    }

    fn caught_up_within(&self, lag: Duration, now: Instant) -> bool {
        self.caught_up_at.is_some_and(|at| now <= at + lag)
    }

    fn is_in_sync(&self, log_end: Offset, lag: Duration, now: Instant) -> bool {
        let keeps_up = self.stored_end() == Some(log_end) || self.caught_up_within(lag, now);
        keeps_up && now <= self.fetched_at + lag
    }

    /// Whether the controller would take it, as the very process whose reports we hold.
    fn may_join(&self, image: &Image) -> bool {
        let broker = image.brokers.get(&self.node).filter(|b| b.status == BrokerStatus::Active);
        self.feed.is_some()
            && broker.zip(self.stored).is_some_and(|(b, (_, epoch))| b.epoch == epoch)
    }
}

struct Proposal {
    members: Vec<(NodeId, BrokerEpoch)>,
    hands_over: bool,
    /// `None` while it is with the controller, or accepted and waiting for its image.
    send_at: Option<Instant>,
}

pub(super) struct Isr {
    pub epoch_start: Offset,
    pub partition_epoch: PartitionEpoch,
    min_members: usize,
    replication_factor: usize,
    pub followers: SmallVec<[Progress; 2]>,
    pub backlog: Backlog,
    proposal: Option<Proposal>,
}

impl Isr {
    pub fn new(me: NodeId, partition: &Partition, log_end: Offset, now: Instant) -> Self {
        let mut isr = Self {
            epoch_start: log_end,
            partition_epoch: PartitionEpoch(-1),
            min_members: 0,
            replication_factor: 0,
            followers: SmallVec::new(),
            backlog: Backlog::default(),
            proposal: None,
        };
        isr.adopt(me, partition, now);
        isr
    }

    pub fn adopt(&mut self, me: NodeId, partition: &Partition, now: Instant) {
        self.min_members = partition.min_isr.into();
        self.replication_factor = partition.replication_factor();
        if partition.epoch <= self.partition_epoch {
            return;
        }
        self.partition_epoch = partition.epoch;
        self.proposal = None;
        self.backlog.overdue = None;
        self.followers.retain(|follower| partition.replicas.contains(&follower.node));
        for &node in partition.replicas.iter().filter(|&&node| node != me) {
            let is_member = partition.isr.contains(&node);
            match self.follower_mut(node) {
                Some(follower) => {
                    (follower.is_member, follower.is_joining) = (is_member, false);
                    follower.probation.on_partition_epoch(is_member, now);
                }
                None => self.followers.push(Progress {
                    node,
                    is_member,
                    is_joining: false,
                    feed: None,
                    stored: None,
                    start: 0,
                    status: Status::default(),
                    caught_up_at: is_member.then_some(now),
                    goal: (self.epoch_start, now),
                    fetched_at: now,
                    probation: Probation::default(),
                }),
            }
        }
    }

    pub fn follower_mut(&mut self, node: NodeId) -> Option<&mut Progress> {
        self.followers.iter_mut().find(|follower| follower.node == node)
    }

    fn size(&self) -> usize {
        1 + self.followers.iter().filter(|follower| follower.is_member).count()
    }

    pub fn has_minimum(&self) -> bool {
        self.size() >= self.min_members
    }

    pub fn is_under_replicated(&self) -> bool {
        self.size() < self.replication_factor
    }

    /// Stragglers are neither removed nor kept out if that leaves fewer members than this.
    pub fn floor(&self) -> usize {
        self.min_members.max(2)
    }

    pub fn is_below_floor(&self) -> bool {
        self.size() < self.floor()
    }

    pub fn is_proposing(&self) -> bool {
        self.proposal.is_some()
    }

    fn may_admit(&self, follower: &Progress, image: &Image) -> bool {
        follower.may_join(image)
            && (!follower.probation.lasts(follower.fetched_at) || self.is_below_floor())
    }

    /// Of the members that are `kept` otherwise, those that have held a record back for too long.
    pub fn stragglers(&self, kept: impl Fn(&Progress) -> bool) -> SmallVec<[NodeId; 2]> {
        let members = || self.followers.iter().filter(|f| f.is_member && kept(f));
        let late =
            members().filter(|f| f.probation.is_accused || f.stored_end() < self.backlog.overdue);
        let late: SmallVec<_> = late.map(|follower| follower.node).collect();
        if 1 + members().count() - late.len() >= self.floor() { late } else { SmallVec::new() }
    }

    /// How far every replica that counts has stored. `None` while one has not said, and while the
    /// ISR is below its minimum: replicas that left it then stay eligible only if nothing commits.
    pub fn committed_end(
        &self,
        own: Offset,
        image: &Image,
        is_outrun: impl Fn(&Progress) -> bool,
        now: Instant,
    ) -> Option<Offset> {
        let counts = |follower: &&Progress| {
            follower.is_member
                || follower.is_joining
                || ((follower.caught_up_within(NEARLY_IN_SYNC, now) || is_outrun(follower))
                    && self.may_admit(follower, image))
        };
        let mut ends = self.followers.iter().filter(counts).map(Progress::stored_end);
        ends.try_fold(own, |lowest, end| Some(lowest.min(end?))).filter(|_| self.has_minimum())
    }

    /// The lowest log start of the live replicas, in sync or not: any of them may come to lead.
    pub fn low_watermark(&self, own: Offset, image: &Image) -> Offset {
        let is_live = |follower: &&Progress| {
            image.brokers.get(&follower.node).is_some_and(|b| b.status != BrokerStatus::Fenced)
        };
        self.followers.iter().filter(is_live).map(|follower| follower.start).fold(own, Offset::min)
    }

    pub fn members(
        &self,
        me: NodeId,
        image: &Image,
        keep: impl Fn(&Progress) -> bool,
    ) -> Vec<(NodeId, BrokerEpoch)> {
        let nodes = self.followers.iter().filter(|follower| keep(follower)).map(|f| f.node);
        let with_epoch =
            |node| (node, image.brokers.get(&node).map_or(BrokerEpoch(-1), |b| b.epoch));
        [me].into_iter().chain(nodes).map(with_epoch).collect()
    }
}

impl Replicas {
    /// Whether a follower in the ISR has not fetched for `silence`. Nothing commits until it
    /// returns or the controller removes it.
    pub fn has_silent_member(&self, leader: &Leader, silence: Duration, now: Instant) -> bool {
        let mut members = leader.isr.followers.iter().filter(|follower| follower.is_member);
        members.any(|follower| follower.last_fetch(&self.sessions, now) + silence < now)
    }

    pub(super) fn review_all(&mut self, store: &mut Store, now: Instant) {
        let leaders = self.table.iter().filter(|(_, replica)| replica.leader().is_some());
        for key in leaders.map(|(key, _)| key).collect::<Vec<_>>() {
            self.review(store, key, now);
        }
    }

    /// Proposes the ISR that the followers' progress calls for, and advances the high watermark.
    pub(super) fn review(&mut self, store: &mut Store, key: LogKey, now: Instant) {
        self.advance(store, key, now);
        self.share_tombstone_bound(store, key);
        let Some(leader) = self.table.leader_mut(key) else { return };
        let (isr, log, lag) = (&mut leader.isr, &store[key], self.config.replica_lag_time_max);
        for follower in &mut isr.followers {
            follower.fetched_at = follower.last_fetch(&self.sessions, now);
        }
        // A new partition epoch would void its request to step down.
        if isr.proposal.is_some() || leader.standing.cause().is_some() {
            return;
        }
        // A new leader's high watermark may be stale: the start of its epoch is not.
        let needed = log.high_watermark().max(isr.epoch_start);
        let is_spare = isr.size() > isr.min_members;
        let belongs = |follower: &Progress| {
            // It drops what it fetches, so waiting for it is of no use.
            if follower.status.is_full && follower.stored_end() < Some(log.end()) && is_spare {
                return false;
            }
            let may_stay = follower.is_member
                || (follower.stored_end() >= Some(needed) && isr.may_admit(follower, &self.image));
            may_stay && follower.is_in_sync(log.end(), lag, now)
        };
        let stragglers = isr.stragglers(belongs);
        let belongs =
            |follower: &Progress| belongs(follower) && !stragglers.contains(&follower.node);
        if isr.followers.iter().all(|follower| follower.is_member == belongs(follower)) {
            isr.followers.iter_mut().for_each(|follower| follower.probation.is_accused = false);
            return;
        }
        let members = isr.members(self.config.node_id, &self.image, belongs);
        for follower in isr.followers.iter_mut().filter(|f| stragglers.contains(&f.node)) {
            follower.probation.on_removal_proposed(self.config.replica_straggler_time_max, now);
        }
        self.propose(key, members, false, now);
    }

    pub(super) fn propose(
        &mut self,
        key: LogKey,
        members: Vec<(NodeId, BrokerEpoch)>,
        hands_over: bool,
        now: Instant,
    ) {
        let isr = &mut self.table.leader_mut(key).expect("only a leader proposes").isr;
        for follower in &mut isr.followers {
            follower.is_joining = members.iter().any(|&(node, _)| node == follower.node);
        }
        isr.proposal = Some(Proposal { members, hands_over, send_at: Some(now) });
        self.proposing.push(key);
        self.effects.proposals.raise();
    }

    /// The proposals that are due, as one request. Refusals go to [`Self::on_isr_refusal`].
    /// With none due, it may be a report on leaderless partitions, whose answer needs no call.
    pub fn take_proposals(&mut self, now: Instant) -> Option<(Request, Vec<IsrProposal>)> {
        let mut proposals: Vec<_> =
            std::mem::take(&mut self.withdrawals.due).into_values().collect();
        self.proposing.retain(|&key| {
            let Some(replica) = self.table.get_mut(key) else { return false };
            let (partition, leader_epoch) = (replica.id, replica.leader_epoch);
            let Some(Leader { isr, drain, .. }) = self.table.leader_mut(key) else { return false };
            let Some(proposal) = &mut isr.proposal else { return false };
            if proposal.send_at.take_if(|at| *at <= now).is_some() {
                let (partition_epoch, isr) = (isr.partition_epoch, proposal.members.clone());
                // A leader that has given up waiting has taken writes since.
                let hands_over = proposal.hands_over && drain.is_on();
                proposals.push(IsrProposal {
                    partition,
                    leader_epoch,
                    partition_epoch,
                    isr,
                    hands_over,
                    cause: WithdrawalCause::default(),
                });
            }
            proposal.send_at.is_some()
        });
        let (leader, broker_epoch) = (self.config.node_id, self.broker_epoch);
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
        let Ok((key, ..)) = self.elected(sent.partition, Some(sent.leader_epoch)) else { return };
        let isr = &mut self.table.leader_mut(key).expect("it was just found").isr;
        if isr.partition_epoch != sent.partition_epoch || sent.is_withdrawal() {
            return;
        }
        // An earlier copy of the proposal may still be on its way. Proposing the present ISR
        // raises the partition epoch, and only that makes it void.
        let (members, send_at) = if error == Some(ResponseError::IneligibleReplica) {
            let present =
                isr.members(self.config.node_id, &self.image, |follower| follower.is_member);
            let is_repeat = present == sent.isr;
            (present, if is_repeat { now + PROPOSAL_RETRY } else { now })
        } else {
            (sent.isr.clone(), now + PROPOSAL_RETRY)
        };
        let hands_over = sent.hands_over && members == sent.isr;
        isr.proposal = Some(Proposal { members, hands_over, send_at: Some(send_at) });
        self.proposing.push(key);
    }
}

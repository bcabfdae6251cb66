//! Who is in sync, and how far the in-sync replicas have stored.
//!
//! Only the controller changes an ISR. The leader proposes, one change at a time, and until an
//! image shows a newer partition epoch it counts both the old and the proposed members: the
//! controller could elect any of them.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use super::progress::Progress;
use super::stragglers::Backlog;
use crate::ids::{BrokerEpoch, NodeId, Offset, PartitionEpoch};
use crate::log::Log;
use crate::metadata::{BrokerStatus, Image, IsrProposal, Partition};
use crate::replication::env::NodeView;

/// The high watermark also waits for a follower outside the ISR that was caught up this recently.
/// Under steady load the follower might otherwise never reach it.
const NEARLY_IN_SYNC: Duration = Duration::from_millis(200);
const PROPOSAL_RETRY: Duration = Duration::from_millis(200);

pub(super) type Members = Vec<(NodeId, BrokerEpoch)>;

struct Proposal {
    members: Members,
    hands_over: bool,
    /// `None` while it is with the controller, or accepted and waiting for its image.
    send_at: Option<Instant>,
}

pub(super) struct Isr {
    epoch_start: Offset,
    partition_epoch: PartitionEpoch,
    min_members: usize,
    replication_factor: usize,
    /// Every replica but the leader, in the ISR or not.
    followers: SmallVec<[Progress; 2]>,
    backlog: Backlog,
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
        self.backlog.clear_overdue();
        self.followers.retain(|follower| partition.replicas.contains(&follower.node));
        for &node in partition.replicas.iter().filter(|&&node| node != me) {
            let is_member = partition.isr.contains(&node);
            match self.follower_mut(node) {
                Some(follower) => follower.on_partition_epoch(is_member, now),
                None => self.followers.push(Progress::new(node, is_member, self.epoch_start, now)),
            }
        }
    }

    pub fn epoch_start(&self) -> Offset {
        self.epoch_start
    }

    pub fn partition_epoch(&self) -> PartitionEpoch {
        self.partition_epoch
    }

    pub fn followers(&self) -> &[Progress] {
        &self.followers
    }

    pub fn followers_mut(&mut self) -> &mut [Progress] {
        &mut self.followers
    }

    pub fn follower_mut(&mut self, node: NodeId) -> Option<&mut Progress> {
        self.followers.iter_mut().find(|follower| follower.node == node)
    }

    /// The followers that are in the ISR.
    pub fn members(&self) -> impl Iterator<Item = &Progress> + Clone {
        self.followers.iter().filter(|follower| follower.is_member())
    }

    fn size(&self) -> usize {
        1 + self.members().count()
    }

    pub fn has_minimum(&self) -> bool {
        self.size() >= self.min_members
    }

    pub fn is_under_replicated(&self) -> bool {
        self.size() < self.replication_factor
    }

    /// Stragglers are neither removed nor kept out if that leaves fewer members than this.
    fn floor(&self) -> usize {
        self.min_members.max(2)
    }

    pub fn is_below_floor(&self) -> bool {
        self.size() < self.floor()
    }

    pub fn is_proposing(&self) -> bool {
        self.proposal.is_some()
    }

    fn may_admit(&self, follower: &Progress, image: &Image) -> bool {
        follower.is_admissible(image)
            && (!follower.probation.lasts(follower.fetched_at()) || self.is_below_floor())
    }

    /// How far every replica that counts has stored. `None` while one of them has not reported.
    ///
    /// Also `None` while the ISR is below its minimum. The replicas that have left it then stay
    /// eligible for election, which is safe only if nothing commits without them (KIP-966).
    pub fn committed_end(
        &self,
        own: Offset,
        image: &Image,
        is_outrun: impl Fn(&Progress) -> bool,
        now: Instant,
    ) -> Option<Offset> {
        let counts = |follower: &&Progress| {
            follower.may_be_member()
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
        self.followers.iter().filter(is_live).map(Progress::stored_start).fold(own, Offset::min)
    }

    /// Whether the whole ISR has stored the whole log, and no change to the ISR is under way.
    pub fn has_drained(&self, log: &Log) -> bool {
        // With the high watermark at the end, no producer has to send a stored batch again.
        !self.is_proposing()
            && log.stored() == log.end()
            && self.members().all(|follower| follower.stored_end() == Some(log.end()))
            && (log.high_watermark() == log.end() || !self.has_minimum())
    }

    /// Notes which records wait for a few members only, and returns the stragglers among those.
    pub fn find_stragglers(
        &mut self,
        log: &Log,
        awake: Duration,
        allowed: Duration,
    ) -> SmallVec<[NodeId; 2]> {
        let reached = self.end_without_stragglers(log.stored());
        self.backlog.sample((reached, log.high_watermark()), awake, allowed);
        let is_due = self.backlog.overdue().is_some() && !self.is_proposing();
        if is_due { self.stragglers(|_| true) } else { SmallVec::new() }
    }

    /// How far the fewest members that must remain have stored. `None` if none can be spared.
    fn end_without_stragglers(&self, own: Offset) -> Option<Offset> {
        let mut ends: SmallVec<[_; 4]> = self.members().map(Progress::stored_end).collect();
        ends.sort_unstable();
        let spare = (1 + ends.len()).checked_sub(self.floor()).filter(|&spare| spare > 0)?;
        Some(ends[spare].unwrap_or(0).min(own))
    }

    /// Of the members that are otherwise `kept`, those that have held a record back for too long.
    fn stragglers(&self, kept: impl Fn(&Progress) -> bool) -> SmallVec<[NodeId; 2]> {
        let members = || self.members().filter(|follower| kept(follower));
        let is_late =
            |it: &&Progress| it.probation.is_reported() || it.stored_end() < self.backlog.overdue();
        let late: SmallVec<_> = members().filter(is_late).map(|follower| follower.node).collect();
        if 1 + members().count() - late.len() >= self.floor() { late } else { SmallVec::new() }
    }

    /// The ISR that the followers' progress calls for, if it differs from the present one. The
    /// caller must propose it.
    pub fn review(&mut self, log: &Log, node: &NodeView, now: Instant) -> Option<Members> {
        // A new leader's high watermark may be stale, but the start of its epoch is not.
        let needed = log.high_watermark().max(self.epoch_start);
        let can_spare_one = self.size() > self.min_members;
        let belongs = |follower: &Progress| {
            // A follower with a full disk drops what it fetches, so waiting for it is of no use.
            if follower.status.is_full && follower.stored_end() < Some(log.end()) && can_spare_one {
                return false;
            }
            let may_stay = follower.is_member()
                || (follower.stored_end() >= Some(needed) && self.may_admit(follower, &node.image));
            may_stay && follower.is_in_sync(log.end(), node.config.replica_lag_time_max, now)
        };
        let stragglers = self.stragglers(belongs);
        let belongs =
            |follower: &Progress| belongs(follower) && !stragglers.contains(&follower.node);
        if self.followers.iter().all(|follower| follower.is_member() == belongs(follower)) {
            self.followers.iter_mut().for_each(|follower| follower.probation.set_reported(false));
            return None;
        }
        let members = self.list(node, belongs);
        for follower in self.followers.iter_mut().filter(|f| stragglers.contains(&f.node)) {
            follower.probation.on_removal_proposed(node.config.replica_straggler_time_max, now);
        }
        Some(members)
    }

    pub fn present_members(&self, node: &NodeView) -> Members {
        self.list(node, Progress::is_member)
    }

    fn list(&self, me: &NodeView, keep: impl Fn(&Progress) -> bool) -> Members {
        let nodes = self.followers.iter().filter(|follower| keep(follower)).map(|f| f.node);
        let with_epoch =
            |node| (node, me.image.brokers.get(&node).map_or(BrokerEpoch(-1), |b| b.epoch));
        [me.id()].into_iter().chain(nodes).map(with_epoch).collect()
    }

    pub fn has_unsent_proposal(&self) -> bool {
        self.proposal.as_ref().is_some_and(|proposal| proposal.send_at.is_some())
    }

    pub fn propose(&mut self, members: Members, hands_over: bool, now: Instant) {
        for follower in &mut self.followers {
            follower.on_proposal(members.iter().any(|&(node, _)| node == follower.node));
        }
        self.proposal = Some(Proposal { members, hands_over, send_at: Some(now) });
    }

    /// The proposal's members and whether it hands over, if it is due to be sent.
    pub fn take_proposal(&mut self, now: Instant) -> Option<(Members, bool)> {
        let proposal = self.proposal.as_mut()?;
        proposal.send_at.take_if(|at| *at <= now)?;
        Some((proposal.members.clone(), proposal.hands_over))
    }

    /// Prepares the next proposal. False if `sent` no longer matters.
    pub fn on_refusal(
        &mut self,
        sent: &IsrProposal,
        error: Option<ResponseError>,
        node: &NodeView,
        now: Instant,
    ) -> bool {
        if self.partition_epoch != sent.partition_epoch || sent.is_withdrawal() {
            return false;
        }
        // An earlier copy of the proposal may still be on its way. Proposing the present ISR
        // raises the partition epoch, and only that makes the copy void.
        let (members, send_at) = if error == Some(ResponseError::IneligibleReplica) {
            let present = self.present_members(node);
            let is_repeat = present == sent.isr;
            (present, if is_repeat { now + PROPOSAL_RETRY } else { now })
        } else {
            (sent.isr.clone(), now + PROPOSAL_RETRY)
        };
        let hands_over = sent.hands_over && members == sent.isr;
        self.proposal = Some(Proposal { members, hands_over, send_at: Some(send_at) });
        true
    }
}

//! One follower of one partition, as its leader sees it.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::feed::Feed;
use super::stragglers::Probation;
use crate::ids::{BrokerEpoch, NodeId, Offset};
use crate::metadata::{BrokerStatus, Image};
use crate::replication::message::{SILENCE_MAX, Status};

pub(super) struct Progress {
    pub node: NodeId,
    /// Present while it is subscribed and its log agrees with the leader's.
    pub feed: Option<Feed>,
    pub status: Status,
    pub probation: Probation,
    is_member: bool,
    /// It has been proposed as a member under the current partition epoch.
    is_joining: bool,
    /// The end that it has reported as stored since it last subscribed, and the broker epoch of the
    /// process that reported it.
    stored: Option<(Offset, BrokerEpoch)>,
    stored_start: Offset,
    /// It has stored all that the leader had at this time.
    caught_up_at: Option<Instant>,
    /// The log's end at a recent time: reaching it makes that time `caught_up_at`.
    goal: (Offset, Instant),
    fetched_at: Instant,
}

impl Progress {
    pub fn new(node: NodeId, is_member: bool, epoch_start: Offset, now: Instant) -> Self {
        Self {
            node,
            feed: None,
            status: Status::default(),
            probation: Probation::default(),
            is_member,
            is_joining: false,
            stored: None,
            stored_start: 0,
            caught_up_at: is_member.then_some(now),
            goal: (epoch_start, now),
            fetched_at: now,
        }
    }

    pub fn is_member(&self) -> bool {
        self.is_member
    }

    /// Whether the controller has it in the ISR, or may already have added it.
    pub fn may_be_member(&self) -> bool {
        self.is_member || self.is_joining
    }

    pub fn stored_end(&self) -> Option<Offset> {
        self.stored.map(|(end, _)| end)
    }

    pub fn stored_start(&self) -> Offset {
        self.stored_start
    }

    pub fn fetched_at(&self) -> Instant {
        self.fetched_at
    }

    pub fn on_partition_epoch(&mut self, is_member: bool, now: Instant) {
        (self.is_member, self.is_joining) = (is_member, false);
        self.probation.on_partition_epoch(is_member, now);
    }

    pub fn on_proposal(&mut self, is_included: bool) {
        self.is_joining = is_included;
    }

    pub fn on_fetch(&mut self, at: Instant) {
        self.fetched_at = at;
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

    /// Returns false, and ignores the report, if it covers records that were never sent.
    pub fn on_stored(&mut self, stored: Range<Offset>, log_end: Offset, now: Instant) -> bool {
        let Some(feed) = self.feed.as_ref().filter(|feed| stored.end <= feed.next()) else {
            return false;
        };
        (self.stored_start, self.stored) = (stored.start, Some((stored.end, feed.broker_epoch)));
        self.fetched_at = now;
        if stored.end >= self.goal.0 {
            let reached = if stored.end >= log_end { now } else { self.goal.1 };
            self.caught_up_at = self.caught_up_at.max(Some(reached));
            self.goal = (log_end, now);
        }
        true
    }

    pub fn caught_up_within(&self, lag: Duration, now: Instant) -> bool {
        self.caught_up_at.is_some_and(|at| now <= at + lag)
    }

    pub fn is_in_sync(&self, log_end: Offset, lag: Duration, now: Instant) -> bool {
        let keeps_up = self.stored_end() == Some(log_end) || self.caught_up_within(lag, now);
        keeps_up && now <= self.fetched_at + lag
    }

    /// Whether a consumer could read from it at `offset`, and go on from there.
    pub fn can_serve(&self, offset: Offset, image: &Image, now: Instant) -> bool {
        let holds =
            self.stored_end().is_some_and(|end| (self.stored_start..=end).contains(&offset));
        let keeps_up =
            self.is_member && !self.status.is_full && now < self.fetched_at + SILENCE_MAX;
        holds && keeps_up && self.is_admissible(image)
    }

    /// Whether the controller would admit it to the ISR, as the same process that sent its reports.
    pub fn is_admissible(&self, image: &Image) -> bool {
        let broker = image.brokers.get(&self.node).filter(|b| b.status == BrokerStatus::Active);
        self.feed.is_some()
            && broker.zip(self.stored).is_some_and(|(b, (_, epoch))| b.epoch == epoch)
    }
}

//! Whether a leader's log is fit to lead, as far as its followers can tell.
//!
//! The controller elects a replica that has reported every committed record as stored. But a disk
//! can lose records unnoticed, and then only a follower's log shows it.
//!
//! ```text
//! Comparing -> Serving     its followers agree with its log, or are not heard from in time
//! any -> Yielding          a follower objects to a cut, and the leader has committed nothing there
//! Yielding -> Serving      the longer follower has gone before it could be elected
//! ```
//!
//! Only a leader that comes from outside the ISR, as after a restart of all replicas, compares.

use std::time::{Duration, Instant};

use super::message::{LeaderState, Objection};
use super::replicas::Replicas;
use crate::ids::{BrokerEpoch, NodeId, Offset, PartitionEpoch};
use crate::log::{LogKey, Store};
use crate::metadata::{FeatureLevel, WithdrawalCause};

/// Replicas that start together subscribe within this time of each other.
const COMPARING_TIME_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Serving,
    Comparing {
        until: Instant,
    },
    /// A request to step down may be applied until the partition epoch rises.
    Yielding {
        cause: WithdrawalCause,
        since: PartitionEpoch,
    },
}

pub(super) struct Leadership {
    state: State,
    /// Its log may have lost its end while it was outside the ISR.
    is_unproven: bool,
}

impl Leadership {
    pub fn new(is_unproven: bool, now: Instant) -> Self {
        let until = now + COMPARING_TIME_MAX;
        Self {
            state: if is_unproven { State::Comparing { until } } else { State::Serving },
            is_unproven,
        }
    }

    pub fn serves_clients(&self) -> bool {
        matches!(self.state, State::Serving)
    }

    /// Why it wants to step down.
    pub fn cause(&self) -> Option<WithdrawalCause> {
        if let State::Yielding { cause, .. } = self.state { Some(cause) } else { None }
    }

    pub fn on_partition_epoch(&mut self, epoch: PartitionEpoch) {
        if matches!(self.state, State::Yielding { cause: WithdrawalCause::Shorter { .. }, since } if since < epoch)
        {
            self.state = State::Serving;
        }
    }
}

impl Replicas {
    /// What a follower is told whose log parts from this one at `cut`. Below feature level 2 nobody
    /// records unclean elections, so no follower could know when a cut is meant.
    pub(super) fn leader_state(
        &self,
        store: &Store,
        key: LogKey,
        cut: Offset,
    ) -> Option<LeaderState> {
        let (leader, log) = (self.table[key].leader()?, &store[key]);
        (self.image.feature_level >= FeatureLevel::V2).then(|| LeaderState {
            high_watermark: log.high_watermark(),
            // Once it has appended, giving way would lose records too.
            yields_to_longer: leader.standing.is_unproven
                && log.end() == leader.epoch_start()
                && cut == log.end(),
        })
    }

    pub(super) fn on_objection(
        &mut self,
        store: &Store,
        (follower, epoch): (NodeId, BrokerEpoch),
        objection: Objection,
        now: Instant,
    ) {
        let Ok((key, ..)) = self.elected(objection.partition, Some(objection.leader_epoch)) else {
            return;
        };
        let Some(own) = self.leader_state(store, key, objection.cut) else { return };
        let cause = match objection {
            Objection { is_committed: true, cut, .. } if own.high_watermark <= cut => {
                WithdrawalCause::LacksCommitted
            }
            Objection { is_committed: false, .. } if own.yields_to_longer => {
                WithdrawalCause::Shorter { successor: follower, epoch }
            }
            _ => return,
        };
        let leader = self.table.leader_mut(key).expect("it was just found");
        let is_news = leader.standing.cause().is_none_or(|known| {
            known != WithdrawalCause::LacksCommitted && cause == WithdrawalCause::LacksCommitted
        });
        if !is_news || leader.isr.follower_mut(follower).is_none() {
            return;
        }
        let (partition, cut) = (store[key].identity(), objection.cut);
        if cause == WithdrawalCause::LacksCommitted {
            tracing::error!(
                "{partition}: stepping down, since broker {follower} has committed records from \
                 offset {cut} on that this replica has lost"
            );
        } else {
            tracing::info!("{partition}: giving way to broker {follower}, whose log is longer");
        }
        leader.standing.state = State::Yielding { cause, since: leader.isr.partition_epoch };
        self.unsettled.insert(key);
        self.tend_withdrawals(store, now);
    }

    /// A fenced replica is waited for only until another has agreed.
    pub(super) fn finish_comparing(&mut self, store: &mut Store, key: LogKey, now: Instant) {
        let Some(leader) = self.table.leader_mut(key) else { return };
        let State::Comparing { until } = leader.standing.state else { return };
        let followers = || leader.isr.followers.iter();
        let all_agree = followers().any(|follower| follower.feed.is_some())
            && followers().all(|it| it.feed.is_some() || !self.image.is_active(it.node));
        if all_agree || until <= now {
            leader.standing.state = State::Serving;
            self.advance(store, key, now);
        }
    }

    pub(super) fn tend_unsettled(&mut self, store: &mut Store, now: Instant) {
        for key in std::mem::take(&mut self.unsettled) {
            self.finish_comparing(store, key, now);
            if self.table.leader_mut(key).is_some_and(|leader| !leader.standing.serves_clients()) {
                self.unsettled.insert(key);
            }
        }
    }
}

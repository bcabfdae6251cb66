//! Followers that make everyone else wait.
//!
//! A follower holds a record back from the moment at which the leader and enough others have stored
//! it for the ISR to do without that follower. So a stall that the replicas share blames nobody,
//! and no removal leaves fewer than two replicas or `min.insync.replicas`.
//!
//! A straggler leaves all of this leader's ISRs together. A producer with few requests in flight
//! would otherwise wait the allowed time for one partition after another.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::isr::Isr;
use super::replicas::Replicas;
use crate::ids::{NodeId, Offset};
use crate::log::{Log, Store, TICK};

/// A tick that comes later than this counts for no more: the followers' reports may be unread.
const TICK_GAP_MAX: Duration = TICK.saturating_mul(2);
/// How many marks a backlog keeps within the allowed time.
const MARKS: u32 = 16;
const PROBATION_MAX: Duration = Duration::from_secs(60);
/// This long after its probation, a follower starts with a clean record.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);

/// The time for which the shard has been running, without its own pauses.
pub(super) struct Stopwatch {
    ticked_at: Instant,
    awake: Duration,
}

impl Stopwatch {
    pub fn new(now: Instant) -> Self {
        Self { ticked_at: now, awake: Duration::ZERO }
    }

    fn tick(&mut self, now: Instant) -> Duration {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.ticked_at, now));
        self.awake += gap.min(TICK_GAP_MAX);
        self.awake
    }
}

/// The records that wait for some follower. It is sampled on the tick, so appends pay nothing.
#[derive(Default)]
pub(super) struct Backlog {
    /// Rising offsets, each with the stopwatch's time at which enough replicas had reached it.
    marks: VecDeque<(Offset, Duration)>,
    /// A member that has not stored up to here is a straggler.
    pub overdue: Option<Offset>,
}

/// Keeps a follower that keeps straggling out for ever longer.
#[derive(Default)]
pub(super) struct Probation {
    /// It has straggled in some partition, and this one has yet to act on that.
    pub is_accused: bool,
    /// How long the probation will be if the proposed removal is committed.
    pending: Option<Duration>,
    /// The last one's length and end.
    last: Option<(Duration, Instant)>,
}

impl Probation {
    pub fn on_removal_proposed(&mut self, allowed: Duration, now: Instant) {
        let remembered = self.last.filter(|&(_, end)| now < end + FORGIVEN_AFTER);
        let length = 2 * remembered.map_or(allowed, |(length, _)| length);
        self.pending = Some(length.min(PROBATION_MAX));
    }

    pub fn on_partition_epoch(&mut self, is_member: bool, now: Instant) {
        self.is_accused &= is_member;
        if let Some(length) = self.pending.take().filter(|_| !is_member) {
            self.last = Some((length, now + length));
        }
    }

    /// It ends only with a sign of life: a frozen follower looks caught up in an idle partition.
    pub fn lasts(&self, heard_at: Instant) -> bool {
        self.last.is_some_and(|(_, end)| heard_at < end)
    }
}

impl Isr {
    /// How far the fewest members that may remain have stored, if there are more than those.
    fn end_without_stragglers(&self, own: Offset) -> Option<Offset> {
        let members = self.followers.iter().filter(|follower| follower.is_member);
        let mut ends: SmallVec<[_; 4]> = members.map(|follower| follower.stored_end()).collect();
        ends.sort_unstable();
        let spare = (1 + ends.len()).checked_sub(self.floor()).filter(|&spare| spare > 0)?;
        Some(ends[spare].unwrap_or(0).min(own))
    }

    fn sample_backlog(&mut self, log: &Log, awake: Duration, allowed: Duration) {
        let reached = self.end_without_stragglers(log.stored());
        let Backlog { marks, overdue } = &mut self.backlog;
        marks.retain(|&(offset, _)| offset > log.high_watermark() && reached.is_some());
        if let Some(reached) = reached.filter(|&reached| reached > log.high_watermark())
            && marks.len() <= MARKS as usize
            && marks
                .back()
                .is_none_or(|&(last, at)| last < reached && at + allowed / MARKS <= awake)
        {
            marks.push_back((reached, awake));
        }
        *overdue = marks.front().filter(|&&(_, at)| at + allowed <= awake).map(|&(end, _)| end);
    }
}

impl Replicas {
    pub(super) fn watch_for_stragglers(&mut self, store: &mut Store, now: Instant) {
        let (awake, allowed) = (self.stopwatch.tick(now), self.config.replica_straggler_time_max);
        let mut keys = std::mem::take(&mut self.uncommitted);
        // A leader of an earlier epoch may have listed it too.
        keys.sort_unstable();
        keys.dedup();
        let mut found = BTreeSet::new();
        keys.retain(|&key| {
            // Time alone can end the wait for a follower outside the ISR.
            self.advance(store, key, now);
            let Some(leader) = self.table.leader_mut(key) else { return false };
            leader.isr.sample_backlog(&store[key], awake, allowed);
            leader.has_uncommitted = store[key].high_watermark() < store[key].end();
            if leader.isr.backlog.overdue.is_some() && !leader.isr.is_proposing() {
                found.extend(leader.isr.stragglers(|_| true));
            }
            leader.has_uncommitted
        });
        self.uncommitted = keys;
        for node in found {
            self.remove_straggler(store, node, now);
            self.effects.stragglers.insert(node);
            self.effects.work.raise();
        }
    }

    /// Proposes to take `node` out of every ISR that this shard leads and that can do without it.
    pub fn remove_straggler(&mut self, store: &mut Store, node: NodeId, now: Instant) {
        for key in self.table.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let follower = self.table.leader_mut(key).and_then(|l| l.isr.follower_mut(node));
            if let Some(follower) = follower.filter(|follower| follower.is_member) {
                follower.probation.is_accused = true;
                self.review(store, key, now);
            }
        }
    }
}

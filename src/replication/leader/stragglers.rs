//! Finds followers that keep `acks=all` producers waiting, and keeps them out of the ISR.
//!
//! A follower holds a record back from the moment at which the leader and enough others have stored
//! it for the ISR to do without that follower. So a stall that all replicas share blames nobody,
//! and no removal leaves fewer than two replicas or `min.insync.replicas`.
//!
//! A straggler leaves all of this broker's ISRs together. A producer with few requests in flight
//! would otherwise wait the allowed time for one partition after another.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::ids::Offset;
use crate::log::TICK;

/// A longer gap between ticks counts as only this long: the shard itself was paused, and its
/// followers' reports may be waiting unread.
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

    pub fn tick(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.ticked_at, now));
        self.awake += gap.min(TICK_GAP_MAX);
    }

    pub fn awake(&self) -> Duration {
        self.awake
    }
}

/// The records that wait for some follower. It is sampled on the tick, so appends pay nothing.
#[derive(Default)]
pub(super) struct Backlog {
    /// Rising offsets, each with the stopwatch's time at which enough replicas had reached it.
    marks: VecDeque<(Offset, Duration)>,
    /// A member that has not stored up to here is a straggler.
    overdue: Option<Offset>,
}

impl Backlog {
    pub fn overdue(&self) -> Option<Offset> {
        self.overdue
    }

    pub fn clear_overdue(&mut self) {
        self.overdue = None;
    }

    /// `reached` is where the high watermark would be without the slowest members, if the ISR can
    /// spare any.
    pub fn sample(
        &mut self,
        (reached, high_watermark): (Option<Offset>, Offset),
        awake: Duration,
        allowed: Duration,
    ) {
        let Self { marks, overdue } = self;
        marks.retain(|&(offset, _)| offset > high_watermark && reached.is_some());
        if let Some(reached) = reached.filter(|&reached| reached > high_watermark)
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

/// Keeps a straggler out of the ISR, for twice as long after each repeat.
#[derive(Default)]
pub(super) struct Probation {
    /// The follower has straggled in some partition, and this one has not yet proposed its removal.
    is_reported: bool,
    /// How long the probation will be if the proposed removal is committed.
    pending: Option<Duration>,
    /// The length and the end of the last probation.
    last: Option<(Duration, Instant)>,
}

impl Probation {
    pub fn is_reported(&self) -> bool {
        self.is_reported
    }

    pub fn set_reported(&mut self, is_reported: bool) {
        self.is_reported = is_reported;
    }

    pub fn on_removal_proposed(&mut self, allowed: Duration, now: Instant) {
        let remembered = self.last.filter(|&(_, end)| now < end + FORGIVEN_AFTER);
        let length = 2 * remembered.map_or(allowed, |(length, _)| length);
        self.pending = Some(length.min(PROBATION_MAX));
    }

    pub fn on_partition_epoch(&mut self, is_member: bool, now: Instant) {
        self.is_reported &= is_member;
        if let Some(length) = self.pending.take().filter(|_| !is_member) {
            self.last = Some((length, now + length));
        }
    }

    /// Probation ends only once the follower is heard from after its end, because a frozen follower
    /// looks caught up in an idle partition.
    pub fn lasts(&self, heard_at: Instant) -> bool {
        self.last.is_some_and(|(_, end)| heard_at < end)
    }
}

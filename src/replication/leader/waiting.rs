//! The requests that wait on one leader: producers and DeleteRecords.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::pending_acks::{PendingAck, PendingAcks};
use crate::ids::{NodeId, Offset};
use crate::log::Log;

/// Added to a request's deadline while it waits for the leader's own disk. In Kafka the timeout
/// covers only the followers, so a leader without followers meets even a timeout of 0.
const OWN_COPY_GRACE: Duration = Duration::from_secs(10);

/// What a producer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None,
    Leader,
    All,
}

struct Waiting {
    end: Offset,
    deadline: Instant,
    /// When the leader's own copy reached `end`.
    stored_at: Option<Instant>,
    ack: PendingAck,
}

/// When a wait ends, and for which follower the leader has last waited.
type Ending = (Option<Instant>, Option<NodeId>);

impl Waiting {
    #[inline]
    fn settle(self, result: Result<(), ResponseError>, (at, follower): Ending) {
        self.ack.note_wait([self.stored_at, at], follower);
        self.ack.settle(result);
    }
}

/// Requests in the order of the offsets that they wait for.
#[derive(Default)]
struct WaitQueue(VecDeque<Waiting>);

impl WaitQueue {
    fn add(&mut self, waiting: Waiting) {
        // Only a retried batch waits for an earlier offset than the last.
        let behind = self.0.iter().rev().take_while(|known| known.end > waiting.end).count();
        self.0.insert(self.0.len() - behind, waiting);
    }

    fn note_stored(&mut self, stored: Offset, now: Instant) {
        let count = self.0.partition_point(|waiting| waiting.end <= stored);
        let unnoted = self.0.range_mut(..count).rev().take_while(|it| it.stored_at.is_none());
        unnoted.for_each(|waiting| waiting.stored_at = Some(now));
    }

    fn settle_through(&mut self, end: Offset, result: Result<(), ResponseError>, ending: Ending) {
        while let Some(waiting) = self.0.pop_front_if(|waiting| waiting.end <= end) {
            waiting.settle(result, ending);
        }
    }

    fn expire(&mut self, now: Instant, stored: Offset, follower: Option<NodeId>) {
        let grace =
            |waiting: &Waiting| if waiting.end > stored { OWN_COPY_GRACE } else { Duration::ZERO };
        let is_late = |waiting: &Waiting| waiting.deadline + grace(waiting) <= now;
        if self.0.iter().any(is_late) {
            let (late, kept): (VecDeque<_>, _) = self.0.drain(..).partition(is_late);
            self.0 = kept;
            let timed_out = Err(ResponseError::RequestTimedOut);
            late.into_iter().for_each(|waiting| waiting.settle(timed_out, (Some(now), follower)));
        }
    }
}

/// Requests that wait until an offset has been stored.
#[derive(Default)]
pub(super) struct WaitingWrites {
    for_own_copy: WaitQueue,
    for_all_copies: WaitQueue,
    /// DeleteRecords requests, each for a log start.
    for_deletion: WaitQueue,
    /// The follower that had stored least when writes were last left waiting.
    slowest_follower: Option<NodeId>,
}

impl WaitingWrites {
    /// Queues a producer whose batch ends at `end`. False if it has nothing to wait for.
    #[inline]
    pub fn add_producer(
        &mut self,
        log: &Log,
        (acks, end, deadline): (Acks, Offset, Instant),
        (pending, number): (&PendingAcks, usize),
    ) -> bool {
        let queue = match acks {
            Acks::Leader if log.stored() < end => &mut self.for_own_copy,
            Acks::All if log.high_watermark().min(log.stored()) < end => &mut self.for_all_copies,
            _ => return false,
        };
        queue.add(Waiting { end, deadline, stored_at: None, ack: pending.join(number) });
        true
    }

    pub fn add_deletion(&mut self, start: Offset, deadline: Instant) -> PendingAcks {
        let pending = PendingAcks::default();
        self.for_deletion.add(Waiting {
            end: start,
            deadline,
            stored_at: None,
            ack: pending.join(0),
        });
        pending
    }

    pub fn acknowledge_stored(&mut self, log: &Log, now: Instant) {
        self.for_own_copy.settle_through(log.stored(), Ok(()), (Some(now), None));
        self.for_all_copies.note_stored(log.stored(), now);
    }

    /// `followers` are those in the ISR, with the offset that each has stored.
    pub fn acknowledge_committed(
        &mut self,
        log: &Log,
        followers: impl Iterator<Item = (NodeId, Offset)>,
        now: Instant,
    ) {
        let committed = log.high_watermark().min(log.stored());
        self.for_all_copies.settle_through(committed, Ok(()), (Some(now), self.slowest_follower));
        // A follower that has dropped out of the ISR keeps the blame until another is behind.
        if let Some(next) = self.for_all_copies.0.front()
            && let Some((node, _)) = followers.filter(|it| it.1 < next.end).min_by_key(|it| it.1)
        {
            self.slowest_follower = Some(node);
        }
    }

    pub fn acknowledge_deletions(&mut self, low_watermark: impl FnOnce() -> Offset) {
        if !self.for_deletion.0.is_empty() {
            self.for_deletion.settle_through(low_watermark(), Ok(()), (None, None));
        }
    }

    pub fn fail_all(&mut self, error: ResponseError) {
        for queue in [&mut self.for_own_copy, &mut self.for_all_copies, &mut self.for_deletion] {
            queue.settle_through(Offset::MAX, Err(error), (None, self.slowest_follower));
        }
    }

    /// Fails the requests that are past their deadlines. Returns whether any still wait.
    pub fn expire(&mut self, log: &Log, now: Instant) -> bool {
        self.for_own_copy.expire(now, log.stored(), None);
        self.for_all_copies.expire(now, log.stored(), self.slowest_follower);
        self.for_deletion.expire(now, log.stored_start(), None);
        let queues = [&self.for_own_copy, &self.for_all_copies, &self.for_deletion];
        queues.iter().any(|queue| !queue.0.is_empty())
    }
}

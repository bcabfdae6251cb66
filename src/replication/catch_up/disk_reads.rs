//! The queue of disk reads for one follower: their order, and how far they may run ahead of it.

use std::collections::VecDeque;

use crate::ids::Offset;
use crate::log::{Limit, LogKey, Records};
use crate::replication::message::SubscriptionId;

/// Reading pauses while this much has been sent and not yet stored. New records of the follower's
/// other partitions queue behind those bytes, which could make it a straggler there.
const UNSTORED_BYTES_MAX: usize = 2 << 20;
/// The same limit for a follower that producers are outrunning, which needs to catch up faster.
const UNSTORED_BYTES_MAX_OUTRUN: usize = 8 << 20;

/// What a read is for, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The follower is in the ISR, so producers wait for it.
    Member,
    /// It repairs a damaged replica, or a partition with too few replicas in sync.
    Repair,
    /// A replication throttle sets its rate. It has the same rank as an ordinary read.
    Throttled,
    Ordinary,
}

/// How fast the shard lets a follower catch up. It limits only reads that are not urgent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatchUpMode {
    Unpaced,
    /// At most this many bytes a read, and only once the follower has stored the previous read.
    Stepped(usize),
    Paused,
}

/// Records that a follower needs and the tail no longer holds.
#[derive(Clone, Copy, Debug)]
pub struct DiskRead {
    pub(in crate::replication) subscription: SubscriptionId,
    pub(in crate::replication) urgency: Urgency,
    /// It is a step of [`CatchUpMode::Stepped`].
    pub is_step: bool,
    pub key: LogKey,
    pub from: Offset,
    pub limit: Limit,
}

/// Records that were read and sent, and that the follower has not reported as stored.
struct Unstored {
    feed: (SubscriptionId, LogKey),
    end: Offset,
    bytes: usize,
}

#[derive(Default)]
pub struct DiskReadQueue {
    reads: VecDeque<DiskRead>,
    unstored: Vec<Unstored>,
    /// The reads' urgency may have changed since they were queued.
    is_stale: bool,
}

fn rank(read: &DiskRead) -> Urgency {
    read.urgency.min(Urgency::Throttled)
}

impl DiskReadQueue {
    pub fn push(&mut self, read: DiskRead) {
        self.reads.insert(self.reads.partition_point(|it| rank(it) <= rank(&read)), read);
    }

    pub fn len(&self) -> usize {
        self.reads.len()
    }

    pub fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Sorts the reads again by their present urgency, if the queue was marked stale.
    pub fn refresh(&mut self, mut urgency: impl FnMut(LogKey) -> Urgency) {
        if std::mem::take(&mut self.is_stale) {
            self.reads.iter_mut().for_each(|read| read.urgency = urgency(read.key));
            self.reads.make_contiguous().sort_by_key(rank);
        }
    }

    /// Keeps only the sent reads whose feed is still to store up to their end.
    pub fn retain_unstored(
        &mut self,
        mut is_unstored: impl FnMut((SubscriptionId, LogKey), Offset) -> bool,
    ) {
        self.unstored.retain(|sent| is_unstored(sent.feed, sent.end));
    }

    /// Takes the next read, if the follower is ready for it.
    pub fn pop(&mut self, mode: CatchUpMode, is_losing_ground: bool) -> Option<DiskRead> {
        let mut read = *self.reads.front()?;
        let unstored_bytes: usize = self.unstored.iter().map(|sent| sent.bytes).sum();
        let is_ready = match (read.urgency, mode) {
            (Urgency::Member, _) => true,
            _ if is_losing_ground => unstored_bytes < UNSTORED_BYTES_MAX_OUTRUN,
            (Urgency::Ordinary, CatchUpMode::Paused) => false,
            (Urgency::Ordinary, CatchUpMode::Stepped(bytes)) => {
                (read.is_step, read.limit.bytes) = (true, bytes.min(read.limit.bytes));
                unstored_bytes == 0
            }
            _ => unstored_bytes < UNSTORED_BYTES_MAX,
        };
        self.reads.pop_front_if(|_| is_ready).map(|_| read)
    }

    pub fn note_sent(&mut self, read: &DiskRead, records: &Records) {
        if records.len > 0 {
            let feed = (read.subscription, read.key);
            self.unstored.push(Unstored { feed, end: records.next, bytes: records.len });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::Urgency::*;
    use super::*;
    use crate::ids::{Lane, PartitionId, TopicId};
    use crate::log::{Identity, LogSettings, Store};
    use crate::shard::MemoryPlan;

    /// The reads that come out, in order, of these that went in.
    fn served(
        urgencies: &[Urgency],
        mode: CatchUpMode,
        is_losing_ground: bool,
    ) -> Vec<(Urgency, bool)> {
        let id = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };
        let key = Store::new(MemoryPlan::new(1 << 20).log, Instant::now(), 0)
            .create(Identity::new(id, "t", 1, Lane(0)), LogSettings::default());
        let limit = Limit { end: Offset::MAX, bytes: 1 << 20, at_least_one: true };
        let mut queue = DiskReadQueue::default();
        for &urgency in urgencies {
            queue.push(DiskRead { subscription: 0, urgency, is_step: false, key, from: 0, limit });
        }
        let reads = std::iter::from_fn(|| queue.pop(mode, is_losing_ground));
        reads.map(|read| (read.urgency, read.is_step)).collect()
    }

    #[test]
    fn urgent_reads_overtake_and_only_ordinary_ones_are_paced() {
        let urgencies = [Throttled, Ordinary, Throttled, Repair, Member];
        let all = [Member, Repair, Throttled, Ordinary, Throttled];
        assert_eq!(
            served(&urgencies, CatchUpMode::Stepped(1), false),
            all.map(|it| (it, it == Ordinary))
        );
        let unpaced = all.map(|it| (it, false));
        assert_eq!(served(&urgencies, CatchUpMode::Paused, false), unpaced[..3]);
        assert_eq!(served(&urgencies, CatchUpMode::Paused, true), unpaced);
    }
}

//! The reads from disk that one follower waits for: in which order, and how far ahead of it.

use std::collections::VecDeque;

use super::message::SubscriptionId;
use crate::ids::Offset;
use crate::log::{Limit, LogKey, Records};

/// Reading pauses while the follower has yet to store this much of what was read: its other
/// partitions' new records queue behind that, and would make it a straggler there.
const UNSTORED_BYTES_MAX: usize = 2 << 20;
/// One that producers are outrunning needs more of its disk's time.
const UNSTORED_BYTES_MAX_PRESSED: usize = 8 << 20;

/// What a read is for, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// Producers wait for it.
    Member,
    /// A repair, or a partition with too few copies in sync.
    Pressing,
    /// The operator has chosen its rate. It takes turns with the ordinary ones.
    Throttled,
    Ordinary,
}

/// How a follower may catch up, if nothing presses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatchUpMode {
    Unpaced,
    /// This many bytes at a time, each step once it has stored the last.
    Stepped(usize),
    Paused,
}

/// Records that a follower needs and the tail no longer holds.
#[derive(Clone, Copy, Debug)]
pub struct DiskRead {
    pub(super) subscription: SubscriptionId,
    pub(super) need: Need,
    /// It is one of [`CatchUpMode::Stepped`].
    pub is_step: bool,
    pub key: LogKey,
    pub from: Offset,
    pub limit: Limit,
}

/// What a read has sent, until the follower has stored it.
pub(super) struct Unstored {
    pub feed: (SubscriptionId, LogKey),
    pub end: Offset,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct ColdQueue {
    pub reads: VecDeque<DiskRead>,
    pub unstored: Vec<Unstored>,
    /// The reads' needs may have changed since they were judged.
    pub is_stale: bool,
}

fn rank(read: &DiskRead) -> Need {
    read.need.min(Need::Throttled)
}

impl ColdQueue {
    pub fn push(&mut self, read: DiskRead) {
        self.reads.insert(self.reads.partition_point(|it| rank(it) <= rank(&read)), read);
    }

    pub fn reorder(&mut self) {
        self.reads.make_contiguous().sort_by_key(rank);
    }

    /// Takes the next read, if the follower is ready for it.
    pub fn pop(&mut self, mode: CatchUpMode, is_losing_ground: bool) -> Option<DiskRead> {
        let mut read = *self.reads.front()?;
        let unstored_bytes: usize = self.unstored.iter().map(|sent| sent.bytes).sum();
        let is_ready = match (read.need, mode) {
            (Need::Member, _) => true,
            _ if is_losing_ground => unstored_bytes < UNSTORED_BYTES_MAX_PRESSED,
            (Need::Ordinary, CatchUpMode::Paused) => false,
            (Need::Ordinary, CatchUpMode::Stepped(bytes)) => {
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

    use super::Need::*;
    use super::*;
    use crate::ids::{Lane, PartitionId, TopicId};
    use crate::log::{Identity, LogSettings, MemoryLimits, Store};

    /// The reads that come out, in order, of these that went in.
    fn served(needs: &[Need], mode: CatchUpMode, is_losing_ground: bool) -> Vec<(Need, bool)> {
        let id = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };
        let key = Store::new(MemoryLimits::for_shard(1 << 20), Instant::now(), 0)
            .create(Identity::new(id, "t", 1, Lane(0)), LogSettings::default());
        let limit = Limit { end: Offset::MAX, bytes: 1 << 20, at_least_one: true };
        let mut queue = ColdQueue::default();
        for &need in needs {
            queue.push(DiskRead { subscription: 0, need, is_step: false, key, from: 0, limit });
        }
        let reads = std::iter::from_fn(|| queue.pop(mode, is_losing_ground));
        reads.map(|read| (read.need, read.is_step)).collect()
    }

    #[test]
    fn urgent_reads_overtake_and_only_ordinary_ones_are_paced() {
        let needs = [Throttled, Ordinary, Throttled, Pressing, Member];
        let all = [Member, Pressing, Throttled, Ordinary, Throttled];
        assert_eq!(
            served(&needs, CatchUpMode::Stepped(1), false),
            all.map(|it| (it, it == Ordinary))
        );
        let unpaced = all.map(|it| (it, false));
        assert_eq!(served(&needs, CatchUpMode::Paused, false), unpaced[..3]);
        assert_eq!(served(&needs, CatchUpMode::Paused, true), unpaced);
    }
}

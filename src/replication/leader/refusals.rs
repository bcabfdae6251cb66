//! Remembers idempotent producers' batches that were refused with a retriable error.
//!
//! The producer will send such a batch again, and its later batches may already be in flight. A log
//! that does not know the producer would accept a later one first (KAFKA-15591). A log that knows
//! it would call the later one out of order, though it only needs to be sent again too.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use crate::log::Producers;
use crate::wire::batch::BatchHeader;

/// Beyond this many, about a megabyte, the oldest refusal is forgotten.
const REFUSALS_MAX: usize = 10_000;
/// The batches that were in flight behind a refused one have long arrived by then.
const LIFETIME: Duration = Duration::from_secs(60);
/// How long a refusal, or a change of leader, is taken as the cause of a gap in sequence numbers.
/// It is short, because after an unclean election the gap may be real, and the producer is stuck
/// until it is told so.
pub const EXPLAINS_FOR: Duration = Duration::from_secs(5);

/// A producer's id and epoch, and a partition's index. The topic is left out, because requests may
/// name an unknown topic by name or by id. Mixing topics up can only cause an extra retry.
type Stream = (i64, i16, i32);

/// The producer, partition and first sequence number of a batch.
#[derive(Clone, Copy, Debug)]
pub struct BatchSequence {
    stream: Stream,
    sequence: i32,
}

impl BatchSequence {
    /// `None` unless `records` are an idempotent producer's.
    pub fn of(records: &[u8], partition: i32) -> Option<Self> {
        let header = BatchHeader::peek(records).filter(|header| header.producer_id() >= 0)?;
        let stream = (header.producer_id(), header.producer_epoch(), partition);
        Some(Self { stream, sequence: header.base_sequence() })
    }

    /// Whether the log lacks some of its producer's earlier batches.
    pub(super) fn skips_ahead_of(self, known: &Producers) -> bool {
        self.sequence > known.next_sequence(self.stream.0, self.stream.1).unwrap_or(0)
    }
}

#[derive(Default)]
pub struct Refusals {
    /// The lowest and highest refused sequence numbers, and the time of the last refusal.
    by_stream: BTreeMap<Stream, (RangeInclusive<i32>, Instant)>,
    oldest_first: VecDeque<Stream>,
}

impl Refusals {
    pub fn note(&mut self, batch: BatchSequence, now: Instant) {
        let BatchSequence { stream, sequence } = batch;
        let (lowest, highest) =
            self.within(LIFETIME, stream, now).unwrap_or(sequence..=sequence).into_inner();
        let refused = lowest.min(sequence)..=highest.max(sequence);
        // A refusal from another shard may be older than the last one here.
        let last = self.by_stream.get(&stream).map_or(now, |&(_, at)| at.max(now));
        if self.by_stream.insert(stream, (refused, last)).is_none() {
            self.oldest_first.push_back(stream);
        }
        if self.oldest_first.len() > REFUSALS_MAX {
            self.oldest_first.pop_front().and_then(|stream| self.by_stream.remove(&stream));
        }
    }

    pub fn note_if_retriable(
        &mut self,
        batch: Option<BatchSequence>,
        error: ResponseError,
        now: Instant,
    ) {
        if let Some(batch) = batch.filter(|_| error.is_retriable()) {
            self.note(batch, now);
        }
    }

    /// What another shard must [`note`](Self::note) to take over a partition with this index.
    pub fn of_partition(&self, index: i32, now: Instant) -> Vec<(BatchSequence, Instant)> {
        let streams = self.by_stream.iter();
        let recent = streams.filter(|(stream, (_, at))| stream.2 == index && now < *at + LIFETIME);
        let ends = recent.flat_map(|(&stream, (refused, at))| {
            [*refused.start(), *refused.end()]
                .map(|it| (BatchSequence { stream, sequence: it }, *at))
        });
        ends.collect()
    }

    /// The highest sequence number that an unknown producer may start at without overtaking a
    /// refused batch.
    pub(super) fn latest_start(&self, batch: BatchSequence, now: Instant) -> i32 {
        self.within(LIFETIME, batch.stream, now).map_or(i32::MAX, |refused| *refused.start())
    }

    /// Whether the batch that the log waits for is an earlier one that was refused.
    pub(super) fn explain_gap(
        &self,
        batch: BatchSequence,
        known: &Producers,
        now: Instant,
    ) -> bool {
        let (producer, epoch, _) = batch.stream;
        self.within(EXPLAINS_FOR, batch.stream, now).is_some_and(|refused| {
            let awaited = known.next_sequence(producer, epoch).unwrap_or(*refused.start());
            awaited < batch.sequence && refused.contains(&awaited)
        })
    }

    fn within(&self, age: Duration, stream: Stream, now: Instant) -> Option<RangeInclusive<i32>> {
        let (refused, at) = self.by_stream.get(&stream)?;
        (now < *at + age).then(|| refused.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(producer: i64, sequence: i32) -> BatchSequence {
        BatchSequence { stream: (producer, 0, 0), sequence }
    }

    #[test]
    fn the_lowest_refused_sequence_counts_for_a_while() {
        let (mut refusals, now) = (Refusals::default(), Instant::now());
        [5, 3, 4].into_iter().for_each(|sequence| refusals.note(batch(1, sequence), now));
        assert_eq!([1, 2].map(|id| refusals.latest_start(batch(id, 9), now)), [3, i32::MAX]);
        refusals.note(batch(1, 8), now + LIFETIME);
        assert_eq!(refusals.latest_start(batch(1, 9), now + LIFETIME), 8);
    }

    #[test]
    fn a_refusal_explains_a_gap_only_briefly() {
        let (mut refusals, now) = (Refusals::default(), Instant::now());
        refusals.note(batch(1, 3), now);
        let explains = |at| refusals.explain_gap(batch(1, 4), &Producers::default(), at);
        assert_eq!([explains(now), explains(now + EXPLAINS_FOR)], [true, false]);
    }

    #[test]
    fn the_oldest_makes_room() {
        let (mut refusals, now) = (Refusals::default(), Instant::now());
        (0..=REFUSALS_MAX as i64).for_each(|id| refusals.note(batch(id, 0), now));
        assert_eq!([0, 1].map(|id| refusals.latest_start(batch(id, 9), now)), [i32::MAX, 0]);
    }
}

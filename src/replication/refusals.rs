//! Batches that their producers will send again. A log that knows nothing of a producer cannot tell
//! from sequence numbers that a later batch is about to overtake such a one (KAFKA-15591).

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::wire::batch::BatchHeader;

/// Beyond this the oldest is forgotten. It is about a megabyte.
const REFUSALS_MAX: usize = 10_000;
/// The batches that were in flight behind a refused one have long arrived by then.
const LIFETIME: Duration = Duration::from_secs(60);

/// A producer's id and epoch, and a partition's index. The topic is left out, since an unknown
/// one may be named in either of two ways. That can only make a partition stricter.
type Stream = (i64, i16, i32);

/// A batch's place among its producer's.
#[derive(Clone, Copy, Debug)]
pub struct Sequenced {
    stream: Stream,
    sequence: i32,
}

impl Sequenced {
    /// `None` unless `records` are an idempotent producer's.
    pub fn of(records: &[u8], partition: i32) -> Option<Self> {
        let header = BatchHeader::peek(records).filter(|header| header.producer_id() >= 0)?;
        let stream = (header.producer_id(), header.producer_epoch(), partition);
        Some(Self { stream, sequence: header.base_sequence() })
    }
}

#[derive(Default)]
pub struct Refusals {
    /// The lowest sequence that was refused, and when a batch last was.
    by_stream: BTreeMap<Stream, (i32, Instant)>,
    oldest_first: VecDeque<Stream>,
}

impl Refusals {
    pub fn note(&mut self, batch: Sequenced, now: Instant) {
        let lowest = self.latest_start(batch, now).min(batch.sequence);
        if self.by_stream.insert(batch.stream, (lowest, now)).is_none() {
            self.oldest_first.push_back(batch.stream);
        }
        if self.oldest_first.len() > REFUSALS_MAX {
            self.oldest_first.pop_front().and_then(|stream| self.by_stream.remove(&stream));
        }
    }

    /// The highest sequence with which the producer of `batch` overtakes nothing.
    pub(super) fn latest_start(&self, batch: Sequenced, now: Instant) -> i32 {
        let recent = self.by_stream.get(&batch.stream).filter(|(_, at)| now < *at + LIFETIME);
        recent.map_or(i32::MAX, |(sequence, _)| *sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(producer: i64, sequence: i32) -> Sequenced {
        Sequenced { stream: (producer, 0, 0), sequence }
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
    fn the_oldest_makes_room() {
        let (mut refusals, now) = (Refusals::default(), Instant::now());
        (0..=REFUSALS_MAX as i64).for_each(|id| refusals.note(batch(id, 0), now));
        assert_eq!([0, 1].map(|id| refusals.latest_start(batch(id, 9), now)), [i32::MAX, 0]);
    }
}

//! The sequence numbers of idempotent producers, rebuilt on every replica from batch headers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kafka_protocol::ResponseError;

use crate::ids::Offset;
use crate::wire::batch::BatchHeader;
use crate::wire::mirror::is_copied_producer;

/// An idempotent producer has at most this many batches in flight, so it retries no older one.
const WINDOW: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producers {
    pub(in crate::log) by_id: BTreeMap<i64, Producer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Producer {
    pub epoch: i16,
    pub next_sequence: i32,
    pub window: VecDeque<Written>,
    /// The end of the last batch that left the window.
    pub forgotten_end: Option<Offset>,
    /// By this node's clock: a record's own timestamp may be back-dated.
    pub seen_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Written {
    pub first_sequence: i32,
    pub last_sequence: i32,
    pub base: Offset,
    pub end: Offset,
    pub max_timestamp: i64,
}

impl Written {
    fn of(batch: &BatchHeader) -> Self {
        Self {
            first_sequence: batch.base_sequence(),
            last_sequence: batch.last_sequence(),
            base: batch.base_offset(),
            end: batch.next_offset(),
            max_timestamp: batch.max_timestamp(),
        }
    }

    fn next_sequence(&self) -> i32 {
        self.last_sequence.checked_add(1).unwrap_or(0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// A retry of the batch that the log holds at `base..end`.
    Duplicate {
        base: Offset,
        end: Offset,
        max_timestamp: i64,
    },
}

impl Producers {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn knows(&self, id: i64) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = i64> {
        self.by_id.keys().copied()
    }

    pub fn last_batch(&self, id: i64, epoch: i16) -> Option<&Written> {
        self.by_id.get(&id).filter(|known| known.epoch == epoch)?.window.back()
    }

    /// What the producer's next batch in this epoch must begin with, if it is known.
    pub fn next_sequence(&self, id: i64, epoch: i16) -> Option<i32> {
        self.by_id.get(&id).map(|known| if known.epoch == epoch { known.next_sequence } else { 0 })
    }

    /// Decides whether a leader may append `batch`. A producer that is not known may begin with
    /// any sequence up to `latest_start`.
    pub fn admit(
        &self,
        batch: &BatchHeader,
        latest_start: i32,
    ) -> Result<Admission, ResponseError> {
        if batch.producer_id() < 0 {
            return Ok(Admission::New);
        }
        let expected = match self.by_id.get(&batch.producer_id()) {
            None => batch.base_sequence().min(latest_start),
            Some(known) if batch.producer_epoch() < known.epoch => {
                return Err(ResponseError::InvalidProducerEpoch);
            }
            Some(known) if batch.producer_epoch() > known.epoch => 0,
            Some(known) => {
                let sequences = (batch.base_sequence(), batch.last_sequence());
                let same = |w: &&Written| (w.first_sequence, w.last_sequence) == sequences;
                if let Some(&Written { base, end, max_timestamp, .. }) =
                    known.window.iter().find(same)
                {
                    return Ok(Admission::Duplicate { base, end, max_timestamp });
                }
                known.next_sequence
            }
        };
        if batch.base_sequence() == expected {
            Ok(Admission::New)
        } else {
            Err(ResponseError::OutOfOrderSequenceNumber)
        }
    }

    pub(in crate::log) fn has_batch_from(&self, id: i64, offset: Offset) -> bool {
        self.by_id.get(&id).and_then(|it| it.window.back()).is_some_and(|last| last.base >= offset)
    }

    pub(in crate::log) fn observe(&mut self, batch: &BatchHeader, now_ms: i64) {
        if batch.producer_id() < 0 || batch.is_control() || is_copied_producer(batch.producer_id())
        {
            return;
        }
        let producer = self.by_id.entry(batch.producer_id()).or_insert_with(|| Producer {
            epoch: batch.producer_epoch(),
            next_sequence: 0,
            window: VecDeque::new(),
            forgotten_end: None,
            seen_ms: now_ms,
        });
        let keep = if producer.epoch == batch.producer_epoch() { WINDOW - 1 } else { 0 };
        while producer.window.len() > keep {
            producer.forgotten_end = producer.window.pop_front().map(|written| written.end);
        }
        producer.epoch = batch.producer_epoch();
        let written = Written::of(batch);
        (producer.next_sequence, producer.seen_ms) = (written.next_sequence(), now_ms);
        producer.window.push_back(written);
    }

    /// As [`Self::observe`], for a batch from anywhere in the log, which may be known already.
    pub(super) fn merge(&mut self, batch: &BatchHeader, now_ms: i64) {
        let base = batch.base_offset();
        let known = self.by_id.get_mut(&batch.producer_id()).filter(|_| !batch.is_control());
        let Some(known) = known else {
            return self.observe(batch, now_ms);
        };
        if known.forgotten_end.is_some_and(|end| end > base) {
            return;
        }
        known.window.retain(|written| written.base != base);
        let at = known.window.partition_point(|written| written.base < base);
        if at == known.window.len() {
            self.observe(batch, now_ms);
        } else if known.epoch == batch.producer_epoch() {
            known.window.insert(at, Written::of(batch));
            if known.window.len() > WINDOW {
                known.forgotten_end = known.window.pop_front().map(|written| written.end);
            }
        }
    }

    /// The batch at `base` has turned out to be another producer's.
    pub(super) fn forget_batch(&mut self, id: i64, base: Offset) {
        let Some(known) = self.by_id.get_mut(&id) else { return };
        known.window.retain(|written| written.base != base);
        match known.window.back() {
            Some(last) => known.next_sequence = last.next_sequence(),
            None => drop(self.by_id.remove(&id)),
        }
    }

    /// Whether `batch` is one of its producer's last, which a new replica must learn of.
    pub(in crate::log) fn remembers(&self, batch: &BatchHeader) -> bool {
        let producer = self.by_id.get(&batch.producer_id());
        producer.is_some_and(|known| known.window.iter().any(|w| w.base == batch.base_offset()))
    }

    /// The producers whose state before offset `end` only the log can tell: their window lies
    /// wholly after it, and does not follow on from their last batch before it.
    pub(in crate::log) fn lost_by_cut(&self, end: Offset) -> BTreeSet<i64> {
        let is_lost = |producer: &Producer| {
            let first = producer.window.front();
            let begins_epoch = first.is_some_and(|it| it.end > end && it.first_sequence == 0);
            producer.forgotten_end.is_some_and(|forgotten| forgotten > end || begins_epoch)
        };
        self.by_id.iter().filter(|(_, producer)| is_lost(producer)).map(|(&id, _)| id).collect()
    }

    pub(in crate::log) fn has_batch_of(&self, id: i64) -> bool {
        self.by_id.get(&id).is_some_and(|producer| !producer.window.is_empty())
    }

    /// Takes over the producers that a [`ProducerSearch`](super::ProducerSearch) has found.
    pub(in crate::log) fn restore(&mut self, found: Self) {
        self.by_id.extend(found.by_id);
    }

    /// Forgets the batches from `end` on. The producers [`lost_by_cut`](Self::lost_by_cut) are
    /// then to be restored.
    pub(in crate::log) fn truncate(&mut self, end: Offset) {
        self.by_id.retain(|_, producer| {
            while let Some(cut) = producer.window.pop_back_if(|written| written.end > end) {
                // Damage may have hidden a batch between these two.
                producer.next_sequence =
                    producer.window.back().map_or(cut.first_sequence, Written::next_sequence);
            }
            !producer.window.is_empty() || producer.forgotten_end.is_some_and(|known| known <= end)
        });
    }

    pub(in crate::log) fn expire(&mut self, seen_before_ms: i64, must_stay: impl Fn(i64) -> bool) {
        self.by_id.retain(|&id, producer| producer.seen_ms >= seen_before_ms || must_stay(id));
    }
}

#[cfg(test)]
mod tests {
    use ResponseError::{InvalidProducerEpoch, OutOfOrderSequenceNumber};

    use super::*;
    use crate::ids::LeaderEpoch;
    use crate::wire::batch::stamp;
    use crate::wire::records::{BatchBuilder, Codec};

    /// A log of one producer, whose batches have two records each.
    #[derive(Default)]
    struct Log {
        producers: Producers,
        end: Offset,
    }

    impl Log {
        /// The batch's base offset.
        fn send(&mut self, epoch: i16, sequence: i32) -> Result<Offset, ResponseError> {
            let mut builder = BatchBuilder::new(Codec::None);
            builder.producer(7, epoch, sequence).push(0, None, None, &[]).push(0, None, None, &[]);
            let mut batch = builder.finish().to_vec();
            stamp(&mut batch, self.end, LeaderEpoch(0));
            let header = BatchHeader::peek(&batch).unwrap();
            if let Admission::Duplicate { base, .. } = self.producers.admit(header, i32::MAX)? {
                return Ok(base);
            }
            self.producers.observe(header, 1000);
            self.end += 2;
            Ok(header.base_offset())
        }

        fn with_batches(count: i32) -> Self {
            let mut log = Self::default();
            (0..count).for_each(|n| assert_eq!(log.send(0, 2 * n), Ok(2 * Offset::from(n))));
            log
        }

        fn truncate(&mut self, end: Offset) {
            self.producers.truncate(end);
            self.end = end;
        }
    }

    #[test]
    fn only_the_last_five_batches_may_be_retried() {
        let mut log = Log::with_batches(6);
        assert_eq!([2, 10].map(|sequence| log.send(0, sequence)), [Ok(2), Ok(10)]);
        assert_eq!(
            [0, 3, 13].map(|sequence| log.send(0, sequence)),
            [Err(OutOfOrderSequenceNumber); 3]
        );
        assert_eq!(log.end, 12);
    }

    #[test]
    fn a_cut_goes_back_past_a_batch_that_damage_has_hidden() {
        let mut log = Log::with_batches(3);
        log.producers.by_id.values_mut().for_each(|it| it.window.retain(|batch| batch.base != 2));
        log.truncate(2);
        assert_eq!([4, 2].map(|it| log.send(0, it)), [Err(OutOfOrderSequenceNumber), Ok(2)]);
    }

    #[test]
    fn an_unknown_producer_starts_anywhere() {
        assert_eq!(Log { end: 9, ..Log::default() }.send(0, 4), Ok(9));
    }

    #[test]
    fn a_new_epoch_starts_at_zero_and_fences_the_old() {
        let mut log = Log::with_batches(2);
        assert_eq!(log.send(1, 4), Err(OutOfOrderSequenceNumber));
        assert_eq!([log.send(1, 0), log.send(1, 2)], [Ok(4), Ok(6)]);
        assert_eq!(log.send(0, 2), Err(InvalidProducerEpoch));
    }

    #[test]
    fn sequences_wrap() {
        for (last, next) in [(i32::MAX - 1, 0), (i32::MAX, 1)] {
            let mut log = Log { end: 9, ..Log::default() };
            assert_eq!(
                [last, next + 1, next].map(|n| log.send(0, n)),
                [Ok(9), Err(OutOfOrderSequenceNumber), Ok(11)]
            );
        }
    }

    #[test]
    fn a_cut_batch_is_written_again_and_none_may_overtake_it() {
        for end in [8, 4] {
            let mut log = Log::with_batches(7);
            log.truncate(end);
            assert_eq!(log.send(0, end as i32 + 2), Err(OutOfOrderSequenceNumber));
            assert_eq!((log.send(0, end as i32), log.end), (Ok(end), end + 2));
        }
    }

    #[test]
    fn a_cut_below_the_window_loses_the_producer() {
        let mut log = Log::with_batches(7);
        assert_eq!([2, 4, 6].map(|end| log.producers.lost_by_cut(end).len()), [1, 0, 0]);
        log.truncate(2);
        assert_eq!(log.producers, Producers::default());
    }

    #[test]
    fn a_producer_expires_by_when_it_was_seen() {
        let mut log = Log::with_batches(1);
        log.producers.expire(1000, |_| false);
        assert_eq!(log.send(0, 0), Ok(0));
        log.producers.expire(1001, |_| false);
        assert_eq!(log.send(0, 0), Ok(2));
    }
}

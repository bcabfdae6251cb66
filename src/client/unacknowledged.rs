//! The records that a producer holds for one partition, and the batches that it has made of them.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::wire::records::{BatchBuilder, Codec, Header};

/// About what a record's or a header's framing takes.
const FRAMING_BYTES: usize = 12;

/// A name and a value.
pub type OwnedHeader = (Vec<u8>, Option<Vec<u8>>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The caller's own number for it, by which `Producer::unacknowledged` names it.
    pub tag: u64,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<OwnedHeader>,
}

impl Record {
    fn bytes(&self) -> usize {
        let length = |field: &Option<Vec<u8>>| field.as_ref().map_or(0, Vec::len);
        let headers = self.headers.iter().map(|(key, value)| key.len() + length(value));
        (1 + self.headers.len()) * FRAMING_BYTES
            + length(&self.key)
            + length(&self.value)
            + headers.sum::<usize>()
    }
}

#[derive(Default)]
pub(super) struct Queue {
    records: VecDeque<Record>,
    /// The first of those records as they are sent, and how many are in each batch.
    sealed: VecDeque<(Bytes, usize)>,
    /// How many of the batches are in flight.
    sent: usize,
    /// The producer id and epoch that `next_sequence` counts under.
    identity: Option<(i64, i16)>,
    is_transactional: bool,
    /// That of the first record.
    next_sequence: i32,
    /// The leader has lately taken a batch of this identity, and so will refuse one that skips a
    /// sequence number. Only then can several be in flight without one overtaking another.
    is_known: bool,
}

impl Queue {
    pub fn push(&mut self, record: Record) {
        self.records.push_back(record);
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn tags(&self) -> impl Iterator<Item = u64> {
        self.records.iter().map(|record| record.tag)
    }

    /// Takes `identity` unless it has one.
    pub fn identify(&mut self, identity: Option<(i64, i16)>, is_transactional: bool) {
        self.is_transactional = is_transactional;
        self.identity = self.identity.or(identity);
    }

    /// The batch to send next, unless there is none or it must wait for those in flight.
    pub fn next_batch(&mut self, codec: Codec, bytes_max: usize) -> Option<Bytes> {
        if self.sent > 0 && !self.is_known {
            return None;
        } else if self.sent == self.sealed.len() {
            self.seal(codec, bytes_max);
        }
        Some(self.sealed.get(self.sent)?.0.clone())
    }

    fn seal(&mut self, codec: Codec, bytes_max: usize) {
        let taken: usize = self.sealed.iter().map(|(_, count)| count).sum();
        let mut builder = BatchBuilder::new(codec);
        if let Some((id, epoch)) = self.identity {
            builder.producer(id, epoch, self.sequence_after(taken));
        }
        if self.is_transactional {
            builder.transactional();
        }
        let expected = self.records.get(taken).map_or(0, Record::bytes) * (self.len() - taken);
        builder.reserve(expected.min(bytes_max));
        for record in self.records.range(taken..) {
            if builder.record_count() > 0 && builder.plain_bytes() + record.bytes() > bytes_max {
                break;
            }
            let headers: Vec<_> = (record.headers.iter())
                .map(|(key, value)| Header { key, value: value.as_deref() })
                .collect();
            let (key, value) = (record.key.as_deref(), record.value.as_deref());
            builder.push(record.timestamp, key, value, &headers);
        }
        if let count @ 1.. = builder.record_count() as usize {
            self.sealed.push_back((builder.finish(), count));
        }
    }

    fn sequence_after(&self, records: usize) -> i32 {
        self.next_sequence.wrapping_add(records as i32) & i32::MAX
    }

    pub fn note_sent(&mut self) {
        self.sent += 1;
    }

    /// Drops the first batch, which was in flight.
    pub fn acknowledge(&mut self) {
        if let Some((_, count)) = self.sealed.pop_front() {
            self.records.drain(..count);
            (self.next_sequence, self.sent) = (self.sequence_after(count), self.sent - 1);
            self.is_known = self.identity.is_some();
        }
    }

    /// Has the batches in flight sent again, at first one at a time.
    pub fn rewind(&mut self) {
        (self.sent, self.is_known) = (0, false);
    }

    /// The first batch was too large. Returns false if it is a single record.
    pub fn split(&mut self) -> bool {
        let is_splittable = self.sealed.front().is_some_and(|(_, count)| *count > 1);
        if is_splittable {
            self.sealed.clear();
        }
        is_splittable
    }

    /// Gives up its identity. Returns false if nothing was acknowledged under that, or if a
    /// transaction rests on it.
    pub fn start_afresh(&mut self) -> bool {
        let has_begun = self.next_sequence > 0 && !self.is_transactional;
        if has_begun {
            *self = Self { records: std::mem::take(&mut self.records), ..Self::default() };
        }
        has_begun
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::batch::BatchHeader;

    fn fill(queue: &mut Queue, records: usize) {
        let record = Record { value: Some(vec![0; 100]), ..Record::default() };
        queue.records.extend(vec![record; records]);
    }

    /// The first sequence number and the size of each batch that may be sent now.
    fn send_all(queue: &mut Queue) -> Vec<(i32, i32)> {
        let next = || {
            let batch = queue.next_batch(Codec::None, 400)?;
            queue.note_sent();
            BatchHeader::peek(&batch).map(|it| (it.base_sequence(), it.record_count()))
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_batch_is_resent_unchanged_and_the_next_continue_its_sequence() {
        let mut queue = Queue { identity: Some((7, 0)), ..Queue::default() };
        fill(&mut queue, 2);
        let first = queue.next_batch(Codec::None, 400);
        fill(&mut queue, 7);
        assert_eq!(queue.next_batch(Codec::None, 400), first);
        assert_eq!(send_all(&mut queue), [(0, 2)]);
        queue.acknowledge();
        assert_eq!(send_all(&mut queue), [(2, 3), (5, 3), (8, 1)]);

        queue.rewind();
        fill(&mut queue, 1);
        assert_eq!(send_all(&mut queue), [(2, 3)]);
        queue.acknowledge();
        assert_eq!(send_all(&mut queue), [(5, 3), (8, 1), (9, 1)]);
    }

    #[test]
    fn without_sequence_numbers_only_one_batch_is_in_flight() {
        let mut queue = Queue::default();
        fill(&mut queue, 9);
        for _ in 0..3 {
            assert_eq!(send_all(&mut queue), [(-1, 3)]);
            queue.acknowledge();
        }
        assert!(queue.is_empty());
    }
}

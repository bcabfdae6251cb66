//! What a log should hold, kept the plain way.

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{Admission, Limit, Log, Records, TimedOffset};
use corelane::wire::batch::{BatchHeader, stamp};
use corelane::wire::records::{BatchBuilder, Codec};
use fastrand::Rng;

use crate::sim::filler;

const PRODUCERS: i64 = 3;
const PRODUCER_WINDOW: usize = 5;

#[derive(Clone)]
pub struct Batch {
    pub bytes: Bytes,
    timestamps: Vec<i64>,
    /// A retry of it must be recognised.
    is_remembered: bool,
}

impl Batch {
    pub fn header(&self) -> &BatchHeader {
        BatchHeader::peek(&self.bytes).unwrap()
    }
}

/// One version of a log's contents; a truncation starts another.
#[derive(Clone, Default)]
pub struct History {
    pub batches: Vec<Batch>,
}

impl History {
    pub fn end(&self) -> Offset {
        self.batches.last().map_or(0, |batch| batch.header().next_offset())
    }

    pub fn truncate(&mut self, end: Offset) {
        self.batches.retain(|batch| batch.header().next_offset() <= end);
    }

    fn next_sequence(&self, producer: i64) -> i32 {
        let last = self.batches.iter().rfind(|batch| batch.header().producer_id() == producer);
        last.map_or(0, |batch| batch.header().last_sequence() + 1)
    }

    /// Makes up the next batch.
    pub fn extend(&mut self, random: &mut Rng, epoch: LeaderEpoch, now_ms: i64) -> Bytes {
        let mut builder = BatchBuilder::new(Codec::None);
        let producer = random.i64(-1..PRODUCERS);
        if producer >= 0 {
            builder.producer(producer, 0, self.next_sequence(producer));
        }
        let bytes_max = match random.u8(..40) {
            0 => 100_000,
            1..8 => 9000,
            _ => 300,
        };
        let timestamps: Vec<_> =
            (0..random.u8(1..4)).map(|_| now_ms - random.i64(0..2000)).collect();
        for &timestamp in &timestamps {
            let len = random.usize(..bytes_max);
            builder.push(timestamp, None, Some(filler(random, len)), &[]);
        }
        let mut bytes = builder.finish().to_vec();
        stamp(&mut bytes, self.end(), epoch);
        let bytes = Bytes::from(bytes);
        self.batches.push(Batch { bytes: bytes.clone(), timestamps, is_remembered: producer >= 0 });
        let own = self.batches.iter_mut().rev().filter(|b| b.header().producer_id() == producer);
        own.skip(PRODUCER_WINDOW).take(1).for_each(|batch| batch.is_remembered = false);
        bytes
    }

    /// Whether `contents` are this history's batches below `end`.
    pub fn explains(&self, contents: &[u8], end: Offset) -> bool {
        let mut prefix = self.clone();
        prefix.truncate(end);
        let expected: Vec<_> = prefix.batches.iter().map(|batch| &batch.bytes[..]).collect();
        prefix.end() == end && expected.concat() == contents
    }

    pub fn agrees_below(&self, other: &Self, end: Offset) -> bool {
        let mut below =
            other.batches.iter().enumerate().filter(|(_, b)| b.header().next_offset() <= end);
        below.all(|(at, batch)| self.batches.get(at).is_some_and(|own| own.bytes == batch.bytes))
    }

    /// A read may stop early, but not before it has something.
    pub fn check_read(&self, from: Offset, limit: Limit, records: &Records) {
        let contents = records.parts.concat();
        assert_eq!(contents.len(), records.len);
        let is_wanted =
            |batch: &&Batch| (from + 1..=limit.end).contains(&batch.header().next_offset());
        let mut rest = &contents[..];
        for (at, batch) in self.batches.iter().filter(is_wanted).enumerate() {
            if rest.is_empty() {
                assert!(at > 0 || (!limit.at_least_one && batch.bytes.len() > limit.bytes));
                break;
            }
            rest = rest.strip_prefix(&batch.bytes[..]).expect("the read holds another batch");
            assert!(records.len <= limit.bytes || (limit.at_least_one && rest.is_empty()));
            assert!(!rest.is_empty() || records.next == batch.header().next_offset());
        }
        assert!(rest.is_empty(), "the read goes past its limit");
    }

    fn timed_offsets(&self) -> impl Iterator<Item = TimedOffset> {
        self.batches.iter().flat_map(|batch| {
            let (base, epoch) = (batch.header().base_offset(), batch.header().leader_epoch());
            let timed = move |(offset, &timestamp)| TimedOffset { offset, timestamp, epoch };
            (base..).zip(&batch.timestamps).map(timed)
        })
    }

    pub fn find_time(&self, timestamp: i64) -> Option<TimedOffset> {
        self.timed_offsets().find(|record| record.timestamp >= timestamp)
    }

    pub fn find_latest_time(&self) -> Option<TimedOffset> {
        self.find_time(self.timed_offsets().map(|record| record.timestamp).max()?)
    }

    /// Checks the state that a log derives from its batches.
    pub fn check_state(&self, log: &Log) {
        assert_eq!(log.end(), self.end());
        assert_eq!(log.epochs().last(), self.batches.last().map(|b| b.header().leader_epoch()));
        for batch in &self.batches {
            let header = batch.header();
            let (base, end) = (header.base_offset(), header.next_offset());
            assert_eq!(log.epochs().at(base), Some(header.leader_epoch()));
            if batch.is_remembered {
                let duplicate =
                    Admission::Duplicate { base, end, max_timestamp: header.max_timestamp() };
                assert_eq!(log.producers().admit(header, log.end()), Ok(duplicate));
            }
        }
        for producer in 0..PRODUCERS {
            let mut builder = BatchBuilder::new(Codec::None);
            builder.producer(producer, 0, self.next_sequence(producer)).push(0, None, None, &[]);
            let next = builder.finish();
            let admission = log.producers().admit(BatchHeader::peek(&next).unwrap(), log.end());
            assert_eq!(admission, Ok(Admission::New));
        }
    }
}

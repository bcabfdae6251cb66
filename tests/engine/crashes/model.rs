//! What a log should hold, kept the plain way: every batch as it was appended.

use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{Admission, Limit, Log, Records, TimedOffset};
use corelane::wire::batch::{BatchHeader, batches, checksum_holds, stamp};
use corelane::wire::records::{BatchBuilder, Codec, for_each_record};
use fastrand::Rng;

use crate::sim::filler;

const PRODUCERS: i64 = 3;
const PRODUCER_WINDOW: usize = 5;
const KEYS: usize = 12;

#[derive(Clone)]
struct Record {
    at: TimedOffset,
    key: u8,
    value: Option<&'static [u8]>,
    /// Compaction may have dropped it.
    is_expendable: bool,
}

#[derive(Clone)]
struct Batch {
    bytes: Bytes,
    header: BatchHeader,
    /// A retry of it must be recognised.
    is_remembered: bool,
}

/// One version of a log's contents; a truncation starts another.
#[derive(Clone, Default)]
pub struct History {
    origin: Offset,
    /// The highest start that the log has had.
    pub start: Offset,
    batches: Vec<Batch>,
    /// One for each offset from `origin` on.
    records: Vec<Record>,
}

impl History {
    pub fn starting_at(origin: Offset) -> Self {
        Self { origin, start: origin, ..Self::default() }
    }

    pub fn end(&self) -> Offset {
        self.origin + self.records.len() as Offset
    }

    pub fn truncate(&mut self, end: Offset) {
        self.batches.retain(|batch| batch.header.next_offset() <= end);
        self.records.truncate((end - self.origin) as usize);
    }

    fn next_sequence(&self, producer: i64) -> i32 {
        let last = self.batches.iter().rfind(|batch| batch.header.producer_id() == producer);
        last.map_or(0, |batch| batch.header.last_sequence() + 1)
    }

    /// Makes up the next batch.
    pub fn extend(&mut self, random: &mut Rng, epoch: LeaderEpoch, now_ms: i64) -> Bytes {
        let (base, producer) = (self.end(), random.i64(-1..PRODUCERS));
        let bytes_max = match random.u8(..40) {
            0 => 100_000,
            1..8 => 9000,
            _ => 300,
        };
        let is_compressed = bytes_max == 300 && random.u8(..8) == 0;
        let mut builder =
            BatchBuilder::new(if is_compressed { Codec::Snappy } else { Codec::None });
        if producer >= 0 {
            builder.producer(producer, 0, self.next_sequence(producer));
        }
        for offset in base..base + random.i64(1..4) {
            let (timestamp, key) = (now_ms - random.i64(0..2000), random.u8(..KEYS as u8));
            let len = random.usize(..bytes_max);
            let value = (random.u8(..5) > 0).then(|| filler(random, len));
            builder.push(timestamp, Some(&[key]), value, &[]);
            let at = TimedOffset { offset, timestamp, epoch };
            self.records.push(Record { at, key, value, is_expendable: false });
        }
        let mut bytes = builder.finish().to_vec();
        stamp(&mut bytes, base, epoch);
        let (header, bytes) = (*BatchHeader::peek(&bytes).unwrap(), Bytes::from(bytes));
        self.batches.push(Batch { bytes: bytes.clone(), header, is_remembered: producer >= 0 });
        let own = self.batches.iter_mut().rev().filter(|b| b.header.producer_id() == producer);
        own.skip(PRODUCER_WINDOW).take(1).for_each(|batch| batch.is_remembered = false);
        bytes
    }

    /// Below `high_watermark`, compaction may drop tombstones and all but each key's last record.
    pub fn allow_compaction(&mut self, high_watermark: Offset) {
        let mut is_seen = [false; KEYS];
        for record in self.records.iter_mut().rev().filter(|r| r.at.offset < high_watermark) {
            let is_superseded = std::mem::replace(&mut is_seen[usize::from(record.key)], true);
            record.is_expendable |= is_superseded || record.value.is_none();
        }
    }

    pub fn agrees_below(&self, other: &Self, end: Offset) -> bool {
        let mut below =
            other.batches.iter().enumerate().filter(|(_, b)| b.header.next_offset() <= end);
        below.all(|(at, batch)| self.batches.get(at).is_some_and(|own| own.bytes == batch.bytes))
    }

    /// The offsets of the records in `batch`, if it is one of ours or what compaction left of one.
    fn recognise(&self, header: &BatchHeader, batch: &[u8]) -> Option<Vec<Offset>> {
        let at =
            self.batches.binary_search_by_key(&header.base_offset(), |b| b.header.base_offset());
        let original = &self.batches[at.ok()?];
        if original.bytes == batch {
            return Some((header.base_offset()..header.next_offset()).collect());
        }
        let marks = |h: &BatchHeader| {
            (h.next_offset(), h.leader_epoch(), h.producer_id(), h.base_sequence())
        };
        let (mut offsets, mut agrees) = (Vec::new(), marks(header) == marks(&original.header));
        let read = for_each_record(batch, |record| {
            agrees &= self.record(record.offset).is_some_and(|own| {
                (record.timestamp, record.key, record.value)
                    == (own.at.timestamp, Some(&[own.key]), own.value)
            });
            offsets.push(record.offset);
            ControlFlow::Continue(())
        });
        (agrees && read.is_ok() && checksum_holds(batch)).then_some(offsets)
    }

    fn record(&self, offset: Offset) -> Option<&Record> {
        self.records.get(usize::try_from(offset - self.origin).ok()?)
    }

    /// The offsets in `contents`, if those are our batches, and lack nothing that `range` needs.
    fn covers(&self, contents: &[u8], range: Range<Offset>) -> Option<Vec<Offset>> {
        let (mut offsets, mut end, mut len) = (Vec::new(), None, 0);
        for (header, batch) in batches(contents) {
            offsets.extend(self.recognise(header, batch)?);
            (end, len) = (Some(header.next_offset()), len + batch.len());
        }
        let is_accounted = |offset| {
            self.record(offset).is_some_and(|r| r.is_expendable)
                || offsets.binary_search(&offset).is_ok()
        };
        let is_whole = len == contents.len() && end.unwrap_or(range.start) == range.end;
        (is_whole && offsets.is_sorted_by(|a, b| a < b) && range.into_iter().all(is_accounted))
            .then_some(offsets)
    }

    /// Whether a log with these `contents`, start and end could have come from this history.
    pub fn explains(&self, contents: &[u8], range: Range<Offset>) -> bool {
        let Some(offsets) = self.covers(contents, range.clone()) else { return false };
        // A key whose record has gone must not show an older value.
        let mut has_value = [false; KEYS];
        let mut records = self.records.iter().filter(|record| range.contains(&record.at.offset));
        let hides_nothing = records.all(|record| {
            let is_present = offsets.binary_search(&record.at.offset).is_ok();
            !std::mem::replace(&mut has_value[usize::from(record.key)], is_present) || is_present
        });
        hides_nothing
            && (self.origin..=self.start).contains(&range.start)
            && range.end <= self.end()
    }

    /// A read may stop early, but not before it has something.
    pub fn check_read(&self, from: Offset, limit: Limit, records: &Records) {
        let contents = records.parts.concat();
        assert_eq!(contents.len(), records.len);
        if let Some((first, batch)) = batches(&contents).next() {
            assert!(self.covers(&contents, from..records.next).is_some(), "the read is wrong");
            assert!(first.next_offset() > from && records.next <= limit.end);
            assert!(
                records.len <= limit.bytes || (limit.at_least_one && records.len == batch.len())
            );
        } else if let Some(next) = self.batches.iter().find(|b| b.header.next_offset() > from) {
            let mut offsets = next.header.base_offset()..next.header.next_offset();
            let may_differ = offsets.any(|offset| self.record(offset).unwrap().is_expendable);
            let is_too_large = !limit.at_least_one && next.bytes.len() > limit.bytes;
            assert!(may_differ || is_too_large || next.header.next_offset() > limit.end);
        }
    }

    fn certain(&self, range: Range<Offset>) -> impl Iterator<Item = TimedOffset> {
        let records = self.records.iter().filter(|record| !record.is_expendable);
        records.map(|record| record.at).filter(move |at| range.contains(&at.offset))
    }

    /// Checks a search of the offsets in `range` for the first record at `timestamp` or later.
    pub fn check_search(&self, range: Range<Offset>, timestamp: i64, found: Option<TimedOffset>) {
        let mut passed = self.certain(range.start..found.map_or(range.end, |at| at.offset));
        assert!(passed.all(|at| at.timestamp < timestamp), "the search passed a record");
        assert!(
            found.is_none_or(
                |at| at.timestamp >= timestamp && self.record(at.offset).unwrap().at == at
            )
        );
    }

    pub fn check_latest(&self, range: Range<Offset>, found: Option<TimedOffset>) {
        let latest = found.map_or(i64::MIN, |at| at.timestamp);
        assert!(self.certain(range.clone()).all(|at| at.timestamp <= latest));
        assert!(found.is_none_or(|at| at.offset < range.end));
        // A deleted record counts until its segment goes.
        if found.is_none_or(|at| at.offset >= range.start) {
            self.check_search(range, latest, found);
        }
    }

    /// Checks the state that a log derives from its batches.
    pub fn check_state(&self, log: &Log) {
        assert_eq!(log.end(), self.end());
        assert!((log.start()..=log.end()).contains(&log.high_watermark()));
        if log.start() < log.end() {
            assert_eq!(log.epochs().last(), self.records.last().map(|record| record.at.epoch));
        }
        for Batch { header, is_remembered, .. } in &self.batches {
            let (base, end) = (header.base_offset(), header.next_offset());
            assert!(end <= log.start() || log.epochs().at(base) == Some(header.leader_epoch()));
            if *is_remembered {
                let duplicate =
                    Admission::Duplicate { base, end, max_timestamp: header.max_timestamp() };
                assert_eq!(log.producers().admit(header, i32::MAX), Ok(duplicate));
            }
        }
        for producer in 0..PRODUCERS {
            let mut builder = BatchBuilder::new(Codec::None);
            builder.producer(producer, 0, self.next_sequence(producer)).push(0, None, None, &[]);
            let next = builder.finish();
            let admission = log.producers().admit(BatchHeader::peek(&next).unwrap(), i32::MAX);
            assert_eq!(admission, Ok(Admission::New));
        }
    }
}

//! Producer state that has to be rebuilt from the log.

use bytes::Bytes;
use corelane::ids::Offset;
use corelane::log::Admission;
use corelane::wire::batch::{BatchHeader, Codec};
use corelane::wire::records::BatchBuilder;

use crate::damage::{JOURNAL, find};
use crate::sim::{EVERYTHING, keyed};
use crate::storage::Fixture;

/// The last byte of the producer id in a batch's header.
const PRODUCER_ID_AT: usize = 50;

/// A batch of one record, whose key and value are its sequence number.
fn sent(producer: i64, epoch: i16, sequence: i32) -> Bytes {
    let text = format!("record-{sequence}");
    let mut builder = BatchBuilder::new(Codec::None);
    builder.producer(producer, epoch, sequence);
    builder.push(-1, Some(text.as_bytes()), Some(text.as_bytes()), &[]).finish()
}

impl Fixture {
    fn send(&mut self, producer: i64, epoch: i16, sequences: std::ops::Range<i32>) {
        sequences.for_each(|sequence| self.commit(&sent(producer, epoch, sequence)));
    }

    pub fn cut_at(&mut self, offset: Offset) {
        let (shard, key) = self.find();
        self.machine.block_on(async move {
            let cut = shard.find_cut(key, offset).await.unwrap().unwrap();
            shard.store().truncate(key, cut);
        });
        self.machine.settle();
    }

    fn next_sequence(&self, producer: i64) -> Option<i32> {
        let (shard, key) = self.find();
        shard.store()[key].producers().next_sequence(producer, 0)
    }

    /// The offset that a retry of this batch is answered with, if it is known for a retry.
    fn retry(&self, producer: i64, sequence: i32) -> Option<Offset> {
        let ((shard, key), batch) = (self.find(), sent(producer, 0, sequence));
        match shard.store()[key].producers().admit(BatchHeader::peek(&batch).unwrap(), i32::MAX) {
            Ok(Admission::Duplicate { base, .. }) => Some(base),
            _ => None,
        }
    }

    /// Checks now, after a replay of the journal, and after a start from a checkpoint.
    fn assert_across_restarts(&mut self, check: impl Fn(&Self)) {
        check(self);
        self.assert_survives_a_power_loss();
        check(self);
        self.restart();
        check(self);
    }

    /// Damages the journal while the log is stopped, and sends it the original batches.
    pub fn damage_and_repair(
        &mut self,
        from: Offset,
        damage: impl Fn(&mut [u8]),
        check: impl Fn(&Self),
    ) {
        let copy = self.read(from, EVERYTHING).unwrap();
        self.machine.crash();
        self.machine.disk.tamper(JOURNAL, |journal| damage(journal));
        self.machine.start(1).unwrap();
        assert!(self.is_damaged());
        check(self);
        let (shard, key) = self.find();
        shard.store().offer_patch(key, from, &copy.parts.concat());
        assert!(!self.is_damaged());
    }
}

#[test]
fn a_cut_below_the_window_rebuilds_the_producer_from_earlier_segments() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 2000);
    log.send(7, 0, 0..3);
    log.append(4, 1000);
    log.send(8, 0, 0..1);
    log.send(7, 0, 3..12);
    log.send(9, 0, 0..7);
    log.cut_at(8);
    log.assert_across_restarts(|log| {
        assert_eq!([7, 8, 9].map(|id| log.next_sequence(id)), [Some(3), Some(1), None]);
        assert_eq!([1, 2, 3].map(|sequence| log.retry(7, sequence)), [Some(1), Some(2), None]);
    });
}

#[test]
fn a_second_cut_below_a_rebuilt_window_searches_further_back() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 300);
    log.send(7, 0, 0..20);
    for end in [10, 2] {
        log.cut_at(end);
        assert_eq!(log.next_sequence(7), Some(end as i32));
    }
    log.assert_across_restarts(|log| assert_eq!(log.retry(7, 1), Some(1)));
}

#[test]
fn cutting_a_producers_new_epoch_brings_back_its_old_one() {
    let mut log = Fixture::new();
    log.send(7, 0, 0..3);
    log.send(7, 1, 0..2);
    log.cut_at(3);
    log.assert_across_restarts(|log| {
        assert_eq!((log.next_sequence(7), log.retry(7, 2)), (Some(3), Some(2)));
    });
}

#[test]
fn a_producer_whose_last_batch_before_a_cut_may_have_been_compacted_is_unknown() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.cleanup.compacts = true);
    log.send(7, 0, 0..2);
    log.commit(&keyed(0, "record-1=newer"));
    log.send(7, 0, 2..9);
    log.configure(|settings| settings.segment_bytes = 1);
    log.append(1, 10);
    assert_eq!(log.machine.compact(1 << 20).unwrap(), 1);
    log.cut_at(3);
    assert_eq!(log.served(), [0, 2]);
    log.assert_across_restarts(|log| assert_eq!(log.next_sequence(7), None));
}

#[test]
fn a_repair_puts_a_hidden_batch_back_in_the_middle_of_the_window() {
    let mut log = Fixture::new();
    log.send(7, 0, 0..4);
    let wipe_second_commit = |journal: &mut [u8]| journal[4096..8192].fill(0);
    log.damage_and_repair(1, wipe_second_commit, |log| assert_eq!(log.retry(7, 1), None));
    log.assert_across_restarts(|log| {
        assert_eq!([0, 1, 2, 3].map(|sequence| log.retry(7, sequence)), [0, 1, 2, 3].map(Some));
    });
}

#[test]
fn a_repair_takes_a_batch_from_the_producer_that_a_garbled_header_gave_it_to() {
    let mut log = Fixture::new();
    log.send(6, 0, 0..1);
    log.send(7, 0, 5..6);
    log.append(2, 10);
    let value_at = find(&sent(7, 0, 5), "record-5").unwrap();
    let garble = |journal: &mut [u8]| {
        journal[find(journal, "record-5").unwrap() - value_at + PRODUCER_ID_AT] ^= 1;
    };
    let sequences = |log: &Fixture| [6, 7].map(|id| log.next_sequence(id));
    log.damage_and_repair(1, garble, |log| assert_eq!(sequences(log), [Some(6), None]));
    log.assert_across_restarts(|log| assert_eq!(sequences(log), [Some(1), Some(6)]));
}

#[test]
fn a_garbled_epoch_does_not_fence_its_producer() {
    let mut log = Fixture::new();
    log.send(7, 0, 4..6);
    log.append(2, 10);
    let value_at = find(&sent(7, 0, 5), "record-5").unwrap();
    let garble = |journal: &mut [u8]| {
        journal[find(journal, "record-5").unwrap() - value_at + PRODUCER_ID_AT + 2] ^= 64;
    };
    log.damage_and_repair(1, garble, |log| assert_eq!(log.next_sequence(7), Some(6)));
}

//! What compaction leaves for consumers and for other replicas, and what it costs.

use std::ops::ControlFlow;

use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, Limit, Records};
use corelane::wire::batch::{BatchHeader, batches, stamp};
use corelane::wire::records::{BatchBuilder, Codec, for_each_record};
use corelane::wire::rewrite::emptied;

use crate::cleaning::{HOUR, HOUR_MS, MAP_BYTES};
use crate::sim::{CountingHost, EVERYTHING, for_each_seed, keyed, pairs};
use crate::storage::{Fixture, SEGMENT};

fn offsets(bytes: &[u8]) -> Vec<Offset> {
    let mut offsets = Vec::new();
    for (_, batch) in batches(bytes) {
        for_each_record(batch, |record| {
            offsets.push(record.offset);
            ControlFlow::Continue(())
        })
        .unwrap();
    }
    offsets
}

impl Fixture {
    fn fetch(&mut self, from: Offset, bytes: usize) -> Records {
        let ((shard, key), limit) = (self.find(), Limit { bytes, ..EVERYTHING });
        let hot = shard.store().read_hot_for_consumer(key, from, limit);
        let cold = async move { shard.read_for_consumer(key, from, limit).await.unwrap() };
        hot.unwrap_or_else(|| self.machine.block_on(cold))
    }

    /// As a client that moves on only by the records that it gets.
    fn consume(&mut self, bytes: usize) -> Vec<Offset> {
        let mut seen = Vec::new();
        loop {
            let from = seen.last().map_or(0, |last| last + 1);
            let reply = self.fetch(from, bytes);
            let count = seen.len();
            seen.extend(offsets(&reply.parts.concat()).into_iter().filter(|&at| at >= from));
            if seen.len() == count {
                let next = if reply.is_empty_batch() { reply.next } else { from };
                assert_eq!(next, self.end(), "the consumer is stuck at {from}");
                return seen;
            }
        }
    }

    fn empty_batches(&mut self) -> usize {
        let contents = self.machine.read_all(&self.identity).unwrap();
        batches(&contents).filter(|(header, _)| header.record_count() == 0).count()
    }

    fn set_tombstone_bound(&self, bound: Offset) {
        let (shard, key) = self.find();
        shard.store()[key].set_tombstone_bound(bound);
    }

    fn compacted_end(&self) -> Offset {
        let (shard, key) = self.find();
        shard.store()[key].compacted_end()
    }

    fn tombstones_removed_below(&self) -> Offset {
        let (shard, key) = self.find();
        shard.store()[key].tombstones_removed_below()
    }

    /// The format of the shard's checkpoint, once it has made one.
    fn format(&mut self) -> u8 {
        self.machine.checkpoint();
        self.machine.disk.contents("/checkpoint/shard-0")[8]
    }
}

#[test]
fn every_reply_has_a_new_record_until_the_log_ends() {
    for_each_seed(20, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut log = Fixture::compacted(|cleanup| cleanup.delete_retention_ms = 0);
        log.configure(|settings| settings.segment_bytes = 1000);
        for _ in 0..100 {
            let mut builder = BatchBuilder::new(Codec::None);
            builder.producer(random.i64(-1..30), 0, 0);
            for _ in 0..random.u8(1..4) {
                builder.push(0, Some(&[random.u8(..60)]), random.bool().then_some(&[0; 40]), &[]);
            }
            log.commit(&builder.finish());
        }
        log.wait(HOUR);
        log.compact(MAP_BYTES);
        assert!(log.empty_batches() > 0);
        let survivors = offsets(&log.machine.read_all(&log.identity).unwrap());
        for bytes in [1, 200, 1 << 20] {
            assert_eq!(log.consume(bytes), survivors);
        }
    });
}

#[test]
fn a_consumer_gets_past_whole_segments_of_empty_batches_in_memory_and_on_disk() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 200);
    let (shard, key) = log.find();
    for offset in 0..20 {
        let mut batch = keyed(0, "a=1").to_vec();
        stamp(&mut batch, offset, LeaderEpoch(0));
        if offset % 9 != 8 {
            batch = emptied(BatchHeader::peek(&batch).unwrap());
        }
        shard.store().append(key, &batch, AppendOrigin::Leader);
    }
    assert_eq!(log.consume(1), [8, 17]);
    log.restart();
    assert_eq!(log.consume(1), [8, 17]);
    assert_eq!(log.fetch(0, 1 << 20).len, keyed(0, "a=1").len());
}

#[test]
fn only_a_batch_that_is_much_work_is_compacted_on_another_thread() {
    // A codec, a count of records and their size, and the calls of the two passes over the batch.
    let cases = [
        (Codec::None, 100, 1000, 0),
        (Codec::Zstd, 100, 100, 0),
        (Codec::None, 3000, 1, 2),
        (Codec::None, 3, 200_000, 2),
        (Codec::Zstd, 3, 200_000, 2),
        (Codec::Gzip, 3, 10_000, 1),
    ];
    for (codec, count, bytes, calls) in cases {
        let (mut log, mut builder) = (Fixture::compacted(|_| {}), BatchBuilder::new(codec));
        for offset in 0..count {
            builder.push(0, Some(&[offset as u8 % 2]), Some(&vec![7; bytes]), &[]);
        }
        log.commit(&builder.finish());
        log.wait(HOUR);
        let (shard, key) = log.find();
        let host = log.machine.block_on(async move {
            let host = CountingHost::default();
            shard.store().roll_if_aged(key);
            shard.compact(key, MAP_BYTES, &host).await.map(|()| host).unwrap()
        });
        assert_eq!(host.blocking_calls.get(), calls, "{codec:?}, {count} of {bytes} bytes");
        assert_eq!(log.consume(1 << 20), [count - 2, count - 1]);
    }
}

#[test]
fn segments_that_lose_all_their_records_leave_no_empty_batch() {
    let mut log = Fixture::compacted(|_| {});
    log.configure(|settings| settings.segment_bytes = 1000);
    (0..200).for_each(|n| log.write(&[&format!("{}={n}", n % 30)]));
    log.wait(HOUR);
    log.compact(MAP_BYTES);
    assert_eq!(log.consume(1 << 20), Vec::from_iter(170..200));
    assert_eq!(log.empty_batches(), 1, "the first of the leader epoch");
}

#[test]
fn a_tombstone_goes_only_below_the_bound_and_a_held_one_causes_no_more_passes() {
    let mut log = Fixture::compacted(|cleanup| cleanup.delete_retention_ms = HOUR_MS);
    log.set_tombstone_bound(0);
    log.write(&["a=1 b=1", "a=", "b=", "c=1"]);
    log.wait(HOUR);
    log.compact(MAP_BYTES);
    log.wait(2 * HOUR);
    let steps = [
        (0, 0, "2:a= 3:b= 4:c=1"),
        (2, 1, "2:a= 3:b= 4:c=1"),
        (2, 0, "2:a= 3:b= 4:c=1"),
        (3, 1, "3:b= 4:c=1"),
        (5, 1, "4:c=1"),
    ];
    for (bound, passes, left) in steps {
        log.set_tombstone_bound(bound);
        assert_eq!((log.compact(MAP_BYTES), log.pairs()), (passes, left.into()), "{bound}");
    }
}

#[test]
fn a_tombstone_stays_if_the_bound_falls_during_the_pass() {
    let mut log = Fixture::compacted(|cleanup| cleanup.delete_retention_ms = HOUR_MS);
    log.write(&["a=1", "a=", "b=1"]);
    log.wait(HOUR);
    log.compact(MAP_BYTES);
    log.wait(2 * HOUR);
    let (shard, key) = log.find();
    log.machine.disk.hold(".cleaned");
    let pass = async move { shard.compact(key, MAP_BYTES, &CountingHost::default()).await };
    let pass = log.machine.executor.spawn(pass);
    log.machine.settle();
    log.set_tombstone_bound(0);
    log.machine.disk.release(".cleaned");
    assert!(log.machine.finish(&pass).is_err());
    assert_eq!(log.pairs(), "1:a= 2:b=1");
    assert!(log.files().iter().all(|name| name.ends_with(".log")), "{:?}", log.files());
}

#[test]
fn the_compacted_end_counts_only_what_is_synced_and_whole() {
    let mut log = Fixture::compacted(|_| {});
    let (shard, key) = log.find();
    log.write(&["a=1", "a=2"]);
    log.wait(HOUR);
    shard.store().roll_if_aged(key);
    log.machine.disk.hold(".cleaned");
    let pass = log
        .machine
        .executor
        .spawn(async move { shard.compact(key, 999, &CountingHost::default()).await });
    log.machine.settle();
    log.machine.disk.hold("journal");
    log.machine.disk.release(".cleaned");
    assert_eq!((log.machine.settle(), log.pairs(), log.compacted_end()), ((), "1:a=2".into(), 0));
    log.machine.disk.release("journal");
    log.machine.finish(&pass).unwrap();
    log.machine.lose_power();
    log.machine.start(1).unwrap();
    assert_eq!(log.compacted_end(), 2);

    log.machine.disk.tamper(SEGMENT, |segment| segment[125] ^= 1);
    assert!(log.read(1, EVERYTHING).is_err());
    assert_eq!(log.compacted_end(), 0);
}

#[test]
fn the_last_removed_tombstone_is_stored_but_only_once_format_2_is_allowed() {
    let mut log = Fixture::compacted(|c| (c.delete_retention_ms, c.min_dirty_ratio) = (0, 0.0));
    let delete_a_key = |log: &mut Fixture| {
        log.write(&["a=1", "a=", "b=1"]);
        log.wait(HOUR);
        log.compact(MAP_BYTES);
    };
    delete_a_key(&mut log);
    assert_eq!((log.pairs(), log.tombstones_removed_below(), log.format()), ("2:b=1".into(), 0, 1));
    log.find().0.store().allow_format_2();
    delete_a_key(&mut log);
    for _ in 0..2 {
        log.machine.lose_power();
        log.machine.start(1).unwrap();
        assert_eq!(log.tombstones_removed_below(), 5);
    }
    log.write(&["c=1"]);
    assert_eq!(log.format(), 2);
}

#[test]
fn ten_times_the_keys_take_ten_times_the_writes() {
    // The map holds 896 keys.
    let written_bytes = |keys: usize| {
        let mut log = Fixture::compacted(|cleanup| cleanup.min_dirty_ratio = 0.0);
        let records: Vec<_> = (0..2 * keys).map(|n| format!("{:04}={n:0100}", n % keys)).collect();
        records.chunks(100).for_each(|records| log.write(&[&records.join(" ")]));
        log.machine.checkpoint();
        log.machine.disk.take_written_bytes();
        assert_eq!(log.compact(32 << 10), 1);
        let left = pairs(&log.machine.read_all(&log.identity).unwrap());
        let latest = (keys..).zip(&records[keys..]).map(|(at, record)| format!("{at}:{record}"));
        assert!(left.split(' ').eq(latest));
        log.machine.disk.take_written_bytes()
    };
    let (few, many) = (written_bytes(500), written_bytes(5000));
    assert!(many <= 10 * few, "{few} and {many} bytes");
}

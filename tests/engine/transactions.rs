//! One log's transactions through restarts, truncation, damage and compaction.

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, Limit};
use corelane::wire::batch::{HEADER_BYTES, batches};
use corelane::wire::marker::Marker;
use corelane::wire::records::{BatchBuilder, Codec};

use crate::cleaning::{HOUR, HOUR_MS, MAP_BYTES};
use crate::damage::find;
use crate::sim::{EVERYTHING, for_each_seed, pairs, visible_batches};
use crate::storage::{Fixture, SEGMENT};

/// `7:a=1` is a record in producer 7's transaction, `7:commit` its marker, and `a=1` is in none.
fn step(text: &str) -> Bytes {
    let (producer, what) = text.split_once(':').unwrap_or(("-1", text));
    let producer_id = producer.parse().unwrap();
    let Some((key, value)) = what.split_once('=') else {
        let commits = what == "commit";
        return Marker { producer_id, producer_epoch: 0, coordinator_epoch: 0, commits }
            .to_batch(0);
    };
    let mut builder = BatchBuilder::new(Codec::None);
    if producer_id >= 0 {
        builder.producer(producer_id, 0, 0).transactional();
    }
    builder.push(0, Some(key.as_bytes()), Some(value.as_bytes()), &[]).finish()
}

impl Fixture {
    fn play(&mut self, steps: &str) {
        steps.split(' ').for_each(|text| self.commit(&step(text)));
    }

    /// As [`Self::play`], above the high watermark and in one run.
    fn play_unreplicated(&mut self, steps: &str) {
        let (shard, key) = self.find();
        for text in steps.split(' ') {
            shard.store().append(key, &step(text), AppendOrigin::Client(LeaderEpoch(0)));
        }
        self.machine.settle();
    }

    /// The last stable offset, once the high watermark has reached `replicated`.
    fn stable_at(&self, replicated: Offset) -> Offset {
        let (shard, key) = self.find();
        shard.store()[key].raise_high_watermark(replicated);
        shard.store()[key].last_stable_offset()
    }

    /// What a `read_committed` consumer gets from the whole log, in fetches of `bytes`.
    fn committed_in(&mut self, bytes: usize) -> String {
        let ((shard, key), end) = (self.find(), self.stable_at(Offset::MAX));
        self.machine.block_on(async move {
            let (mut from, mut seen) = (shard.store()[key].start(), Vec::new());
            while from < end {
                let limit = Limit { end, bytes, ..EVERYTHING };
                let read = shard.read_for_consumer(key, from, limit).await.unwrap();
                let aborted = shard.find_aborted(key, from..read.next).await.unwrap();
                let aborted = aborted.iter().map(|it| (it.producer_id, it.first)).collect();
                seen.extend(visible_batches(&read.parts.concat(), aborted).concat());
                from = read.next;
            }
            pairs(&seen)
        })
    }

    fn committed(&mut self) -> String {
        let whole = self.committed_in(1 << 20);
        assert_eq!([self.committed_in(1), self.committed_in(250)], [whole.as_str(); 2]);
        whole
    }

    /// Checks now, after a replay of the journal, and after a start from a checkpoint.
    #[track_caller]
    fn assert_always_committed(&mut self, expected: &str) {
        for restart in [|_: &mut Self| {}, Self::assert_survives_a_power_loss, Self::restart] {
            restart(self);
            self.rebuild_if_due();
            assert_eq!(self.committed(), expected);
        }
    }

    fn rebuild_if_due(&mut self) -> bool {
        let (shard, key) = self.find();
        let is_due = shard.store().is_rebuild_due(key);
        self.machine.block_on(async move { shard.rebuild_transactions(key).await.unwrap() });
        is_due
    }

    fn markers(&mut self) -> Vec<Offset> {
        let all = self.machine.read_all(&self.identity).unwrap();
        batches(&all).filter(|(it, _)| it.is_control()).map(|(it, _)| it.base_offset()).collect()
    }

    fn damage_first_record(&mut self) {
        self.restart();
        self.machine.disk.tamper(SEGMENT, |segment| segment[HEADER_BYTES] ^= 1);
        assert!(self.read(0, EVERYTHING).is_err());
    }

    fn expire_producers(&self) {
        let (shard, key) = self.find();
        shard.store().expire_producers(key, i64::MAX);
    }

    fn compact_later(&mut self) {
        self.wait(2 * HOUR);
        self.compact(MAP_BYTES);
    }
}

fn compacted() -> Fixture {
    Fixture::compacted(|it| (it.delete_retention_ms, it.min_dirty_ratio) = (HOUR_MS, 0.0))
}

#[test]
fn a_transaction_holds_the_last_stable_offset_until_its_marker_is_replicated() {
    let mut log = Fixture::new();
    log.play_unreplicated("a=0 7:a=1 8:a=2 7:commit 7:a=4 8:abort 9:abort 7:commit");
    for restart in [Fixture::assert_survives_a_power_loss, Fixture::restart] {
        restart(&mut log);
    }
    assert_eq!([0, 1, 3, 4, 5, 6, 7, 8].map(|it| log.stable_at(it)), [0, 1, 1, 2, 2, 4, 4, 8]);
    log.assert_always_committed("0:a=0 1:a=1 4:a=4");
}

#[test]
fn a_marker_that_bypasses_the_journal_keeps_its_outcome() {
    let (mut log, large) = (Fixture::new(), "x".repeat(200_000));
    log.play_unreplicated(&format!("7:a=1 8:a=2 7:abort 8:commit 9:a={large}"));
    assert!(log.find().0.store().bypassed_bytes() > 200_300);
    log.assert_always_committed("1:a=2");
}

#[test]
fn a_truncated_marker_reopens_its_transaction() {
    let mut log = Fixture::new();
    log.play("7:a=1 8:a=2");
    log.play_unreplicated("7:commit 8:abort 7:a=3 7:abort 9:a=4");
    log.restart();
    log.cut_at(2);
    assert!(!log.rebuild_if_due());
    log.assert_always_committed("");
    log.play("7:abort 8:commit a=5");
    log.assert_always_committed("1:a=2 4:a=5");
}

#[test]
fn cutting_the_first_batch_after_a_raised_epoch_needs_no_search() {
    let mut log = Fixture::new();
    log.play("7:a=0");
    log.append(100, 10_000);
    let marker = Marker { producer_id: 7, producer_epoch: 1, coordinator_epoch: 0, commits: true };
    log.commit(&marker.to_batch(0));
    let mut next = BatchBuilder::new(Codec::None);
    log.commit(&next.producer(7, 1, 0).transactional().push(0, None, None, &[]).finish());
    log.machine.checkpoint();
    log.machine.disk.take_read_bytes();
    log.cut_at(102);
    assert!(log.machine.disk.take_read_bytes() < 300_000);
    let (shard, key) = log.find();
    assert_eq!(shard.store()[key].producers().next_sequence(7, 1), Some(0));
}

#[test]
fn a_cut_below_the_high_watermark_shows_nothing_in_doubt_until_the_log_is_read_again() {
    let mut log = Fixture::new();
    log.play("a=0 6:a=1 6:abort a=3 7:a=4 8:a=5 7:commit 8:abort");
    log.cut_at(6);
    log.assert_survives_a_power_loss();
    log.play("7:abort 8:commit");
    log.restart();
    assert_eq!(log.stable_at(8), 4);
    assert!(log.rebuild_if_due());
    log.assert_always_committed("0:a=0 3:a=3 5:a=5");
}

#[test]
fn a_marker_that_a_damaged_journal_hid_is_found_after_the_repair() {
    let mut log = Fixture::new();
    log.play("7:a=1 7:abort 7:a=2 7:commit");
    let wipe_second_commit = |journal: &mut [u8]| journal[4096..8192].fill(0);
    log.damage_and_repair(1, wipe_second_commit, |log| assert_eq!(log.stable_at(4), 0));
    log.assert_always_committed("2:a=2");
}

#[test]
fn a_first_transaction_that_a_damaged_journal_garbled_is_found_after_the_repair() {
    let mut log = Fixture::new();
    log.play("a=0 7:a=hidden a=2");
    let garble = |journal: &mut [u8]| journal[find(journal, "hidden").unwrap()] ^= 1;
    log.damage_and_repair(1, garble, |_| {});
    for restart in [Fixture::assert_survives_a_power_loss, Fixture::restart] {
        restart(&mut log);
        assert!(log.stable_at(3) <= 1, "it is held back even before the log is read again");
    }
    log.assert_always_committed("0:a=0");
}

#[test]
fn a_repair_that_brings_a_record_back_without_its_marker_leaves_nothing_open() {
    let mut log = compacted();
    let (shard, _) = log.find();
    shard.store().allow_format_2();
    log.play("7:a=0 7:commit a=2 8:b=3 8:commit");
    let record = log.read(0, Limit { bytes: 1, ..EVERYTHING }).unwrap().parts.concat();
    log.expire_producers();
    (0..3).for_each(|_| log.compact_later());
    assert_eq!(log.markers(), [4]);
    let rest = log.read(1, EVERYTHING).unwrap().parts.concat();
    log.restart();
    log.machine.disk.tamper(SEGMENT, |segment| segment.fill(0));
    assert!(log.read(0, EVERYTHING).is_err() && log.is_damaged());
    let (shard, key) = log.find();
    shard.store().offer_patch(key, 0, &[record, rest].concat());
    assert!(!log.is_damaged() && log.rebuild_if_due());
    log.assert_always_committed("0:a=0 2:a=2 3:b=3");
}

#[test]
fn a_repair_that_brings_compacted_records_back_keeps_them_aborted() {
    let mut log = compacted();
    log.play("a=0 7:b=1 7:abort 7:c=2 7:commit");
    let uncompacted = log.machine.read_all(&log.identity).unwrap();
    log.compact_later();
    log.restart();
    log.machine.disk.tamper(SEGMENT, |segment| segment.fill(0));
    assert!(log.read(0, EVERYTHING).is_err() && log.is_damaged());
    let (shard, key) = log.find();
    shard.store().offer_patch(key, 0, &uncompacted);
    assert!(!log.is_damaged() && log.pairs().contains("1:b=1"));
    log.assert_always_committed("0:a=0 3:c=2");
}

#[test]
fn an_open_transaction_outlasts_expiry_and_the_deletion_of_its_first_records() {
    let mut log = Fixture::new();
    log.play("7:a=0 8:a=1 8:abort 7:a=3");
    log.expire_producers();
    let (shard, key) = log.find();
    shard.store().advance_start(key, 3);
    assert_eq!([7, 8].map(|id| shard.store()[key].producer_epoch(id)), [Some(0), None]);
    assert_eq!(log.stable_at(4), 3);
    log.play("7:abort a=5");
    log.assert_always_committed("5:a=5");
}

#[test]
fn aborted_transactions_that_the_list_has_no_room_for_are_found_in_the_log() {
    for_each_seed(6, |seed| {
        let (mut log, mut random) = (compacted(), fastrand::Rng::with_seed(seed));
        log.configure(|settings| settings.segment_bytes = 2000);
        let (mut open, mut expected) = (<[Vec<Offset>; 4]>::default(), Vec::new());
        for offset in 0..304 {
            let producer = if offset < 300 { random.usize(..4) } else { offset as usize - 300 };
            if offset < 300 && random.usize(..2 + 3 * producer) > 0 {
                open[producer].push(offset);
                log.play(&format!("{producer}:{offset}=x"));
            } else {
                let commits = random.u8(..4) == 0;
                expected.extend(open[producer].drain(..).filter(|_| commits));
                log.play(&format!("{producer}:{}", if commits { "commit" } else { "abort" }));
            }
        }
        let (shard, key) = log.find();
        let aborted = shard.store()[key].transactions().aborted().clone();
        assert!(aborted.listed_in(0..304).count() <= 8 && aborted.search_length(0..304).is_some());
        expected.sort_unstable();
        let expected = Vec::from_iter(expected.iter().map(|at| format!("{at}:{at}=x"))).join(" ");
        assert_eq!(log.committed(), expected);
        let settings = shard.store()[key].settings();
        log.assert_always_committed(&expected);
        log.configure(|own| *own = settings);
        log.wait(HOUR);
        log.compact(if seed % 2 == 0 { MAP_BYTES } else { 1000 });
        log.assert_always_committed(&expected);
    });
}

#[test]
fn the_fetches_within_a_long_unlisted_transaction_read_ahead_only_once() {
    let (mut log, value) = (Fixture::new(), "x".repeat(20_000));
    (0..12).for_each(|producer| log.play(&format!("{producer}:a=1")));
    (0..120).for_each(|at| log.play(&format!("{}:a={value}", at % 12)));
    (0..12).for_each(|producer| log.play(&format!("{producer}:abort")));
    log.play("b=2");
    log.restart();
    let (shard, key) = log.find();
    assert!(shard.store()[key].transactions().aborted().search_length(12..13).is_some());
    log.machine.disk.take_read_bytes();
    assert_eq!(log.committed_in(50_000), "144:b=2");
    let (read, stored) = (log.machine.disk.take_read_bytes(), 120 * 20_000);
    assert!(read < 4 * stored, "{read} bytes were read");
}

#[test]
fn damage_from_before_the_first_transaction_holds_no_reader_back() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 5100);
    // Longer than a block, or recovery would restore it from the checkpoint.
    log.play(&format!("a={} a=1", "x".repeat(5000)));
    log.damage_first_record();
    log.restart();
    log.play("7:a=2 7:commit");
    assert!(log.is_damaged() && log.stable_at(4) == 4);
    log.restart();
    assert!(log.is_damaged() && log.stable_at(4) == 4);
    log.cut_at(3);
    log.play("7:commit");
    assert!(log.is_damaged() && log.rebuild_if_due());
    assert_eq!(log.stable_at(4), 4);
}

#[test]
fn a_hidden_first_batch_of_a_logs_first_transaction_stays_aborted_after_the_repair() {
    let mut log = Fixture::new();
    log.play("a=0 7:a=hidden 7:a=2 7:abort a=4");
    let garble = |journal: &mut [u8]| journal[find(journal, "hidden").unwrap()] ^= 1;
    log.damage_and_repair(1, garble, |_| {});
    assert_eq!(log.committed(), "0:a=0");
    log.assert_always_committed("0:a=0 4:a=4");
}

#[test]
fn damage_before_a_doubt_does_not_keep_it_from_ending() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 100);
    log.play("a=0 a=1 a=2 7:a=3 7:commit");
    log.damage_first_record();
    log.cut_at(4);
    log.play("7:commit");
    assert!(log.is_damaged() && log.rebuild_if_due());
    assert_eq!(log.stable_at(5), 5);
}

#[test]
fn compaction_stops_at_an_open_transaction_and_lets_no_aborted_record_supersede() {
    let mut log = compacted();
    log.play("a=0 b=1 7:a=2 8:b=3 8:commit");
    log.compact_later();
    assert!(log.pairs().starts_with("0:a=0 1:b=1 2:a=2 3:b=3"));
    log.play("7:abort");
    log.compact_later();
    assert!(log.pairs().starts_with("0:a=0 3:b=3"));
    log.assert_always_committed("0:a=0 3:b=3");
}

#[test]
fn a_marker_goes_after_its_records_its_retention_and_every_replica() {
    let mut log = compacted();
    let (shard, key) = log.find();
    shard.store().allow_format_2();
    shard.store()[key].set_tombstone_bound(0);
    log.play("7:a=0 7:abort 7:b=2 7:commit 7:c=4 7:commit b=6 7:abort");
    log.compact_later();
    log.compact_later();
    // The records of the marker at 3 went for the one at 6, which a replica has yet to compact.
    shard.store()[key].set_tombstone_bound(6);
    log.compact_later();
    assert_eq!(log.markers(), [1, 3, 5, 7]);
    shard.store()[key].set_tombstone_bound(Offset::MAX);
    log.compact_later();
    assert_eq!((log.markers(), shard.store()[key].tombstones_removed_below()), (vec![5, 7], 4));

    log.expire_producers();
    log.play("d=8");
    log.compact_later();
    assert_eq!(log.markers(), [5, 7], "the retention of the last has only begun");
    log.compact_later();
    assert_eq!(log.markers(), [5]);
    log.assert_always_committed("4:c=4 6:b=6 8:d=8");
}

#[test]
fn a_copy_of_a_compacted_log_has_no_transaction_open() {
    let (mut log, mut copy) = (compacted(), Fixture::new());
    log.play("7:a=0 7:abort 7:a=2 7:commit a=4 7:commit");
    (0..2).for_each(|_| log.compact_later());
    assert_eq!(log.markers(), [5]);
    let ((shard, key), all) = (copy.find(), log.machine.read_all(&log.identity).unwrap());
    for (header, batch) in batches(&all) {
        shard.store().append(key, batch, AppendOrigin::Leader);
        assert_eq!(copy.stable_at(Offset::MAX), header.next_offset());
    }
    assert_eq!(copy.committed(), "4:a=4");
}

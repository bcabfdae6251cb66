//! Retention and compaction of one log.

use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use corelane::config::Cleanup;
use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, ReadError};
use corelane::wire::batch::{HEADER_BYTES, batches};
use corelane::wire::records::{BatchBuilder, Codec, EXPANDED_BYTES_MAX, Header, for_each_record};

use crate::sim::{CountingHost, EVERYTHING, batch, keyed, pairs};
use crate::storage::{Fixture, SEGMENT};

pub const HOUR: Duration = Duration::from_secs(3600);
pub const HOUR_MS: i64 = 3_600_000;
pub const MAP_BYTES: usize = 1 << 20;

impl Fixture {
    pub fn with(change: impl FnOnce(&mut Cleanup)) -> Self {
        let log = Self::new();
        log.configure(|settings| change(&mut settings.cleanup));
        log
    }

    /// Its segments close after a minute.
    pub fn compacted(change: impl FnOnce(&mut Cleanup)) -> Self {
        Self::with(|cleanup| {
            (cleanup.compacts, cleanup.deletes, cleanup.segment_ms) = (true, false, 60_000);
            change(cleanup);
        })
    }

    pub fn wait(&mut self, time: Duration) {
        self.machine.tick(time);
        self.machine.settle();
    }

    /// Applies retention, and returns the log's start.
    pub fn retain(&mut self) -> Offset {
        let (shard, key) = self.find();
        shard.store().roll_if_aged(key);
        shard.store().enforce_retention(key);
        self.wait(Duration::ZERO);
        shard.store()[key].start()
    }

    /// One batch for each of `records`, written as for [`keyed`].
    pub fn write(&mut self, records: &[&str]) {
        records.iter().for_each(|record| self.commit(&keyed(self.machine.clock.now_ms(), record)));
    }

    /// Returns the number of passes that were due.
    pub fn compact(&mut self, map_bytes: usize) -> usize {
        let passes = self.machine.compact(map_bytes).unwrap();
        self.machine.settle();
        passes
    }

    pub fn pairs(&mut self) -> String {
        pairs(&self.machine.read_all(&self.identity).unwrap())
    }

    /// The names of its files but for indexes, without leading zeroes.
    pub fn files(&self) -> Vec<String> {
        let paths = self.machine.disk.files("/t-0").into_keys();
        let names = paths.map(|path| path.to_str().unwrap()["/t-0/".len() + 18..].to_owned());
        names.filter(|name| !name.ends_with(".idx")).collect()
    }
}

#[test]
fn old_segments_go_and_a_quiet_log_empties() {
    let mut log = Fixture::with(|c| (c.segment_ms, c.retention_ms) = (60_000, Some(2 * HOUR_MS)));
    for _ in 0..2 {
        log.append(2, 10);
        log.wait(HOUR);
    }
    assert_eq!(log.retain(), 0);
    log.wait(Duration::from_millis(1));
    assert_eq!(log.retain(), 2);
    assert_eq!(log.files(), ["00.log.deleted", "02.log"]);
    assert!(matches!(log.read(1, EVERYTHING), Err(ReadError::BeforeStart)));
    log.wait(HOUR);
    assert_eq!(log.retain(), 4);
    log.wait(HOUR);
    assert_eq!(log.files(), [""; 0]);
    log.machine.lose_power();
    log.machine.start(1).unwrap();
    log.append(1, 10);
    assert_eq!((log.retain(), log.read(4, EVERYTHING).unwrap().next), (4, 5));
}

#[test]
fn a_log_keeps_at_least_its_retention_bytes() {
    let mut log =
        Fixture::with(|c| (c.retention_bytes, c.file_delete_delay) = (Some(5000), Duration::ZERO));
    log.configure(|settings| settings.segment_bytes = 2500);
    log.append(10, 1000);
    assert_eq!(log.retain(), 4);
    log.machine.checkpoint();
    assert_eq!(log.files(), ["04.log", "06.log", "08.log"]);
}

#[test]
fn retention_stops_at_the_high_watermark_and_obeys_the_policy() {
    let mut log =
        Fixture::with(|c| (c.retention_bytes, c.segment_ms, c.deletes) = (Some(0), 1, false));
    let (shard, key) = log.find();
    log.append(1, 10);
    log.wait(HOUR);
    shard.store().append(key, &batch(0, "not committed"), AppendOrigin::Client(LeaderEpoch(0)));
    assert_eq!(log.retain(), 0);
    log.configure(|settings| settings.cleanup.deletes = true);
    assert_eq!(log.retain(), 1);
}

#[test]
fn a_cut_that_the_start_overtakes_empties_the_log() {
    let mut log = Fixture::new();
    let (shard, key) = log.find();
    log.append(2, 10);
    log.machine.disk.hold("t-0");
    let storage = shard.clone();
    let cut = log.machine.executor.spawn(async move { storage.find_cut(key, 1).await });
    log.machine.settle();
    shard.store().advance_start(key, 2);
    log.machine.disk.release("t-0");
    let cut = log.machine.finish(&cut).unwrap().unwrap();
    shard.store().truncate(key, cut);
    assert_eq!(log.end(), 0);
}

#[test]
fn appends_after_a_cut_into_a_compacted_segment_reach_its_new_file() {
    let mut log = Fixture::compacted(|_| {});
    let (shard, key) = log.find();
    log.write(&["a=1 a=2", "b=1"]);
    log.machine.tick(Duration::from_secs(1));
    log.configure(|settings| settings.cleanup.segment_ms = 1);
    assert_eq!(log.compact(MAP_BYTES), 1);
    log.configure(|settings| settings.cleanup.segment_ms = HOUR_MS);
    let storage = shard.clone();
    let cut = log.machine.block_on(async move { storage.find_cut(key, 2).await });
    shard.store().truncate(key, cut.unwrap().unwrap());
    log.write(&["c=1"]);
    log.restart();
    assert_eq!(log.pairs(), "1:a=2 2:c=1");
}

#[test]
fn records_without_a_timestamp_age_by_the_clock() {
    let mut log = Fixture::with(|cleanup| cleanup.retention_ms = Some(HOUR_MS));
    log.commit(&batch(-1, "x"));
    assert_eq!(log.retain(), 0);
    log.wait(2 * HOUR);
    assert_eq!(log.retain(), 1);
}

#[test]
fn a_segment_rolls_by_its_records_timestamps_too() {
    let mut log = Fixture::with(|cleanup| cleanup.segment_ms = 1000);
    [5000, 6000, 6001].into_iter().for_each(|timestamp| log.commit(&batch(timestamp, "x")));
    log.machine.checkpoint();
    assert_eq!(log.files(), ["00.log", "02.log"]);
}

#[test]
fn jitter_makes_segments_roll_early_by_differing_amounts() {
    let mut log = Fixture::with(|c| (c.segment_ms, c.segment_jitter_ms) = (10_000, 5000));
    for _ in 0..90 {
        log.append(1, 10);
        log.wait(Duration::from_secs(1));
    }
    let bases: Vec<i64> = log.files().iter().map(|name| name[..2].parse().unwrap()).collect();
    let ages: std::collections::BTreeSet<_> =
        bases.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(ages.len() > 1 && ages.iter().all(|age| (6..=11).contains(age)), "{ages:?}");
}

#[test]
fn compaction_keeps_each_keys_last_record_and_merges_segments() {
    let mut log = Fixture::compacted(|_| {});
    for records in [["a=1 b=1", "c=1"], ["a=2", "d=1 c=2"]] {
        log.write(&records);
        log.wait(HOUR);
    }
    log.write(&["b=open"]);
    assert_eq!(log.compact(MAP_BYTES), 1);
    assert_eq!(log.pairs(), "1:b=1 3:a=2 4:d=1 5:c=2 6:b=open");
    log.machine.lose_power();
    log.machine.start(1).unwrap();
    assert_eq!(log.pairs(), "1:b=1 3:a=2 4:d=1 5:c=2 6:b=open");
    assert_eq!(log.files(), ["00.log", "06.log"]);
}

#[test]
fn a_tombstone_outlasts_its_first_compaction_by_delete_retention() {
    let mut log = Fixture::compacted(|cleanup| cleanup.delete_retention_ms = HOUR_MS);
    log.write(&["a=1 b=1", "a="]);
    log.wait(5 * HOUR);
    assert_eq!((log.compact(MAP_BYTES), log.pairs()), (1, "1:b=1 2:a=".into()));
    log.wait(HOUR - Duration::from_millis(1));
    assert_eq!(log.compact(MAP_BYTES), 0);
    log.wait(Duration::from_millis(1));
    assert_eq!((log.compact(MAP_BYTES), log.pairs()), (1, "1:b=1".into()));
    assert_eq!(log.read(2, EVERYTHING).unwrap().next, 3, "a reader still reaches the end");
}

#[test]
fn the_lags_and_the_dirty_ratio_decide_when() {
    let mut log = Fixture::compacted(|c| {
        (c.min_compaction_lag_ms, c.max_compaction_lag_ms) = (HOUR_MS, 5 * HOUR_MS)
    });
    log.write(&["a=1", "b=1", "c=1", "a=2"]);
    log.wait(HOUR / 2);
    assert_eq!(log.compact(MAP_BYTES), 0, "too young");
    log.wait(HOUR / 2);
    assert_eq!(log.compact(MAP_BYTES), 1);
    log.write(&["b=2"]);
    log.wait(4 * HOUR);
    assert_eq!(log.compact(MAP_BYTES), 0, "too little is new");
    log.wait(2 * HOUR);
    assert_eq!((log.compact(MAP_BYTES), log.pairs()), (1, "2:c=1 3:a=2 4:b=2".into()));
}

#[test]
fn an_uncommitted_record_supersedes_nothing() {
    let mut log = Fixture::compacted(|_| {});
    let (shard, key) = log.find();
    log.write(&["a=1"]);
    log.wait(HOUR);
    shard.store().append(key, &keyed(0, "a=2"), AppendOrigin::Client(LeaderEpoch(0)));
    log.wait(HOUR);
    assert_eq!((log.compact(MAP_BYTES), log.pairs()), (1, "0:a=1 1:a=2".into()));
}

#[test]
fn more_records_than_the_memory_can_mark_take_more_passes() {
    let mut log = Fixture::compacted(|cleanup| cleanup.min_dirty_ratio = 0.0);
    let round = |value| (0..50).map(|key| format!("{key}={value}")).collect::<Vec<_>>().join(" ");
    log.write(&[&round(1), &round(2)]);
    log.wait(HOUR);
    assert!(log.compact(0) > 5);
    assert_eq!(
        log.pairs(),
        (0..50).map(|key| format!("{}:{key}=2", key + 50)).collect::<Vec<_>>().join(" ")
    );
}

#[test]
fn a_rewritten_batch_keeps_its_codec_timestamps_and_headers() {
    for codec in Codec::ALL {
        let mut log = Fixture::compacted(|_| {});
        let header = Header { key: b"h", value: Some(b"v") };
        let mut builder = BatchBuilder::new(codec);
        builder.push(900, Some(b"a"), Some(b"old"), &[]).push(700, Some(b"a"), None, &[header]);
        log.commit(&builder.finish());
        log.wait(HOUR);
        log.compact(MAP_BYTES);
        let contents = log.machine.disk.contents(SEGMENT);
        let (stored, _) = batches(&contents).next().unwrap();
        assert_eq!(
            (stored.codec(), stored.record_count(), stored.max_timestamp()),
            (Some(codec), 1, 700)
        );
        for_each_record(&contents, |record| {
            assert_eq!((record.offset, record.timestamp), (1, 700));
            assert!(record.headers.eq([header]));
            ControlFlow::Continue(())
        })
        .unwrap();
    }
}

#[test]
fn a_pass_pauses_often_and_appends_commit_meanwhile() {
    let mut log = Fixture::compacted(|_| {});
    let (shard, key) = log.find();
    let record = format!("a={}", "x".repeat(50_000));
    log.write(&[record.as_str(); 40]);
    log.wait(HOUR);
    let (host, storage) = (Rc::<CountingHost>::default(), shard.clone());
    let counted = host.clone();
    log.machine.disk.hold(".cleaned");
    let pass = log.machine.executor.spawn(async move {
        storage.store().roll_if_aged(key);
        storage.compact(key, MAP_BYTES, &*counted).await
    });
    log.machine.settle();
    log.write(&["b=1"]);
    assert_eq!((shard.store()[key].stored(), pass.is_done()), (41, false));
    log.machine.disk.release(".cleaned");
    log.machine.finish(&pass).unwrap();
    assert!(host.pauses.get() >= 16);
}

#[test]
fn a_damaged_segment_is_not_compacted() {
    let mut log = Fixture::compacted(|_| {});
    log.write(&["a=1", "a=2"]);
    log.wait(HOUR);
    log.machine.checkpoint();
    log.machine.disk.tamper(SEGMENT, |segment| segment[130] ^= 1);
    assert!(matches!(log.machine.compact(MAP_BYTES), Err(ReadError::Damaged { .. })));
    log.machine.disk.tamper(SEGMENT, |segment| segment[130] ^= 1);
    assert_eq!((log.pairs(), log.files()), ("0:a=1 1:a=2".into(), vec!["00.log".into()]));
}

#[test]
fn a_pass_deletes_nothing_once_the_policy_has_changed() {
    let mut log = Fixture::compacted(|_| {});
    let (shard, key) = log.find();
    log.write(&["a=1", "a=2"]);
    log.wait(HOUR);
    log.machine.disk.hold(".cleaned");
    let pass = log.machine.executor.spawn(async move {
        shard.store().roll_if_aged(key);
        shard.compact(key, MAP_BYTES, &CountingHost::default()).await
    });
    log.machine.settle();
    log.configure(|settings| settings.cleanup.compacts = false);
    log.machine.disk.release(".cleaned");
    assert!(matches!(log.machine.finish(&pass), Err(ReadError::Changed)));
    assert_eq!((log.pairs(), log.files()), ("0:a=1 1:a=2".into(), vec!["00.log".into()]));
}

#[test]
fn a_tombstone_in_the_largest_batch_does_not_make_it_unreadable() {
    let mut log = Fixture::compacted(|cleanup| cleanup.min_dirty_ratio = 0.0);
    let (mut builder, now_ms) = (BatchBuilder::new(Codec::Zstd), log.machine.clock.now_ms());
    let value = vec![0; EXPANDED_BYTES_MAX - 22];
    builder.push(now_ms, Some(b"a"), Some(&value), &[]).push(now_ms, Some(b"b"), None, &[]);
    assert_eq!(builder.plain_bytes(), HEADER_BYTES + EXPANDED_BYTES_MAX);
    log.commit(&builder.finish());
    log.wait(HOUR);
    log.compact(MAP_BYTES);
    log.write(&["a=1"]);
    log.wait(HOUR);
    log.compact(MAP_BYTES);
    assert_eq!(log.pairs(), "1:b= 2:a=1");
}

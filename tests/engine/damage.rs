//! Files that were damaged after they had been synced.

use std::path::{Path, PathBuf};

use corelane::ids::{LeaderEpoch, Offset, PartitionId};
use corelane::log::{AppendOrigin, Disk, LogSettings, ReadError, RecoveryError, TICK};
use corelane::wire::batch::{Codec, batches};
use corelane::wire::records::BatchBuilder;

use crate::sim::{EVERYTHING, Machine, ROOT, batch, identity, keyed, values};
use crate::storage::{Fixture, SEGMENT};

/// Recovery fails, and leaves every file as it is.
fn refusal(machine: &mut Machine) -> RecoveryError {
    let snapshot = |machine: &Machine| -> Vec<(PathBuf, Vec<u8>)> {
        let paths = machine.disk.files(ROOT).into_keys();
        paths.map(|path| (path.clone(), machine.disk.contents(path))).collect()
    };
    let before = snapshot(machine);
    let error = machine.start(1).unwrap_err();
    assert!(snapshot(machine) == before, "recovery changed a file");
    error
}

pub const JOURNAL: &str = "/journal/0-0.journal";

impl Fixture {
    /// The base offset of every batch that can be read.
    pub fn served(&mut self) -> Vec<Offset> {
        let (mut bases, mut next) = (Vec::new(), 0);
        while next < self.end() {
            next = match self.read(next, EVERYTHING) {
                Ok(records) => {
                    let bytes = records.parts.concat();
                    bases.extend(batches(&bytes).map(|(header, _)| header.base_offset()));
                    records.next
                }
                Err(ReadError::Damaged { hole, .. }) => hole.offsets.end,
                Err(error) => panic!("{error}"),
            };
        }
        bases
    }

    pub fn is_damaged(&mut self) -> bool {
        self.machine.settle();
        let (shard, key) = self.find();
        shard.store()[key].is_damaged()
    }

    pub fn kept_aside(&self, text: &str) -> bool {
        let files = self.machine.disk.files(ROOT).into_keys();
        let mut aside = files.filter(|path| path.to_str().unwrap().contains(".damaged"));
        aside.any(|path| find(&self.machine.disk.contents(path), text).is_some())
    }
}

pub fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

#[test]
fn a_damaged_batch_in_the_journal_costs_only_itself() {
    let (mut log, other) = (Fixture::new(), identity("other", 2, 0));
    let (shard, key) = log.find();
    let other_key = shard.store().create(other.clone(), LogSettings::default());
    for value in ["first", "second", "third"] {
        shard.store().append(
            key,
            &batch(log.machine.clock.now_ms(), value),
            AppendOrigin::Client(LeaderEpoch(0)),
        );
    }
    shard.store().append(other_key, &batch(0, "neighbour"), AppendOrigin::Client(LeaderEpoch(0)));
    log.machine.settle();
    log.append(1, 100);
    log.machine.crash();
    let at = find(&log.machine.disk.contents(JOURNAL), "second").unwrap();
    log.machine.disk.tamper(JOURNAL, |journal| journal[at] ^= 1);
    log.machine.start(1).unwrap();
    assert_eq!(log.machine.suspects, []);
    assert_eq!(values(&log.machine.read_all(&other).unwrap()), ["neighbour"]);
    log.append(1, 100);
    log.restart();
    assert!(log.is_damaged());
    assert_eq!(log.served(), [0, 2, 3, 4]);
}

#[test]
fn no_damaged_byte_of_a_commit_is_served_or_costs_a_record_silently() {
    for at in 0..200 {
        let mut log = Fixture::new();
        ["a", "b", "c"].iter().for_each(|value| log.commit(&batch(0, value)));
        log.machine.crash();
        log.machine.disk.tamper(JOURNAL, |journal| journal[4096 + at] ^= 4);
        log.machine.start(1).unwrap();
        let served = log.served();
        if served == [0, 1, 2] {
            assert_eq!(values(&log.machine.read_all(&log.identity).unwrap()), ["a", "b", "c"]);
        } else {
            assert!(served == [0, 2] && log.is_damaged(), "byte {at}: {served:?}");
        }
    }
}

#[test]
fn a_lost_commit_puts_every_replica_in_doubt_until_the_controller_knows() {
    let mut log = Fixture::new();
    log.append(2, 100);
    let (shard, key) = log.find();
    // Nobody can tell where this epoch began, so the log cannot go on past the gap.
    shard.store().append(key, &batch(0, "unplaced"), AppendOrigin::Client(LeaderEpoch(1)));
    log.machine.settle();
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[4096..8192].fill(0));
    for _ in 0..2 {
        log.machine.start(1).unwrap();
        assert_eq!((log.served(), &log.machine.suspects[..]), (vec![0], &[PartitionId::EVERY][..]));
        assert!(log.kept_aside("unplaced"));
        log.machine.crash();
    }
    log.machine.start(1).unwrap();
    log.find().0.store().clear_suspicion();
    log.restart();
    assert_eq!(log.machine.suspects, []);
}

#[test]
fn a_lost_commit_whose_batch_reached_its_segment_is_still_counted_for_its_producer() {
    let (mut log, mut builder) = (Fixture::new(), BatchBuilder::new(Codec::None));
    log.append(1, 100);
    let now_ms = log.machine.clock.now_ms();
    log.commit(&builder.producer(7, 0, 0).push(now_ms, None, Some(b"once"), &[]).finish());
    while log.machine.disk.files(ROOT).get(Path::new(SEGMENT)).is_none_or(|&len| len == 0) {
        log.append(1, 40_000);
    }
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[4096..8192].fill(0));
    log.machine.start(1).unwrap();
    let (shard, key) = log.find();
    assert_eq!(shard.store()[key].producers().next_sequence(7, 0), Some(1), "before any task runs");
    assert_eq!(log.machine.suspects, [PartitionId::EVERY]);
    assert_eq!((log.is_damaged(), log.served()), (false, (0..log.end()).collect()));
}

#[test]
fn a_producer_that_a_repair_brings_back_does_not_expire_early() {
    let (mut log, mut builder) = (Fixture::new(), BatchBuilder::new(Codec::None));
    log.append(1, 100);
    let now_ms = log.machine.clock.now_ms();
    log.commit(&builder.producer(7, 0, 0).push(now_ms, None, Some(b"once"), &[]).finish());
    log.append(2, 100);
    let copy = log.read(1, EVERYTHING).unwrap().parts.concat();
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[4096..8192].fill(0));
    log.machine.start(1).unwrap();
    assert!(log.is_damaged());
    let (shard, key) = log.find();
    shard.store().offer_patch(key, 1, &copy);
    assert!(!log.is_damaged());
    shard.store().expire_producers(key, now_ms - 1);
    assert_eq!(shard.store()[key].producers().next_sequence(7, 0), Some(1));
}

#[test]
fn the_files_of_a_log_whose_creation_is_lost_are_kept() {
    let mut log = Fixture::new();
    log.commit(&batch(0, "flushed"));
    log.append(2, 40_000);
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[..4096].fill(0));
    log.machine.start(1).unwrap();
    assert_eq!(log.machine.suspects, [PartitionId::EVERY]);
    assert!(log.kept_aside("flushed"));
}

#[test]
fn a_quiet_journal_vouches_for_its_last_commit() {
    let mut log = Fixture::new();
    log.append(3, 100);
    for _ in 0..2 {
        log.machine.tick(TICK);
        log.machine.settle();
    }
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[2 * 4096 + 200] ^= 1);
    log.machine.start(1).unwrap();
    assert_eq!((log.end(), log.served(), log.is_damaged()), (3, vec![0, 1], true));
}

#[test]
fn a_bad_last_commit_after_a_power_loss_is_a_torn_tail() {
    let mut log = Fixture::new();
    log.append(3, 100);
    log.machine.lose_power();
    log.machine.disk.tamper("/journal/0-0.journal", |journal| journal[2 * 4096 + 80] ^= 1);
    log.machine.start(1).unwrap();
    assert_eq!((log.end(), log.machine.suspects.len()), (2, 0));
}

#[test]
fn a_short_or_missing_segment_keeps_its_offsets_and_serves_the_rest() {
    let mut log = Fixture::new();
    log.append(10, 1000);
    log.machine.stop();
    let intact = log.machine.disk.contents(SEGMENT);
    log.machine.disk.tamper(SEGMENT, |segment| segment.truncate(5000));
    log.machine.start(1).unwrap();
    assert_eq!((log.is_damaged(), log.end(), log.served()), (true, 10, vec![0, 1, 2, 3]));

    log.machine.stop();
    log.machine.disk.tamper(SEGMENT, |segment| *segment = intact);
    log.machine.start(1).unwrap();
    assert!(!log.is_damaged(), "the file was restored");

    log.machine.stop();
    log.machine.disk.unlink(SEGMENT);
    log.machine.start(1).unwrap();
    log.append(1, 1000);
    assert_eq!((log.is_damaged(), log.served()), (true, vec![10]));
}

#[test]
fn replay_past_the_end_of_a_short_segment_leaves_a_known_hole() {
    let mut log = Fixture::new();
    log.append(10, 1000);
    log.machine.checkpoint();
    log.append(1, 1000);
    log.machine.crash();
    log.machine.disk.tamper(SEGMENT, |segment| segment.truncate(5000));
    log.machine.start(1).unwrap();
    // The checkpoint holds the last block, and with it two batches.
    assert_eq!((log.is_damaged(), log.served()), (true, vec![0, 1, 2, 3, 8, 9, 10]));
}

#[test]
fn a_checkpoint_outlives_damage_to_either_copy_and_is_refused_without_both() {
    let mut log = Fixture::new();
    log.append(1, 100);
    for (file, at) in [("base", 30), ("shard-0", 30), ("shard-0", 4096 + 30)] {
        log.machine.stop();
        log.machine.disk.tamper(format!("/checkpoint/{file}"), |file| file[at] ^= 1);
        log.machine.start(1).unwrap();
        assert_eq!(log.served(), [0]);
    }
    log.machine.stop();
    log.machine.disk.tamper("/checkpoint/shard-0", |file| file.fill(0));
    assert!(matches!(refusal(&mut log.machine), RecoveryError::CheckpointDamaged(_)));
    log.machine.disk.unlink("/checkpoint/base");
    assert!(matches!(refusal(&mut log.machine), RecoveryError::CheckpointDamaged(_)));
    log.machine.disk.unlink("/journal");
    assert!(matches!(refusal(&mut log.machine), RecoveryError::UnknownDirectory(_)));
}

#[test]
fn a_batch_with_any_damaged_byte_is_never_served_and_its_neighbours_are() {
    let mut log = Fixture::new();
    log.append(3, 10);
    log.restart();
    let len = log.machine.disk.contents(SEGMENT).len() / 3;
    for at in len..2 * len {
        log.machine.disk.tamper(SEGMENT, |segment| segment[at] ^= 2);
        assert_eq!(log.served(), [0, 2], "byte {at}");
        let error = log.read(1, EVERYTHING).unwrap_err().to_string();
        let bytes = format!("{len} to {}", 2 * len - 1);
        assert_eq!(error, format!("{SEGMENT}: offsets 1 to 1, at bytes {bytes}, are damaged"));
        log.machine.disk.tamper(SEGMENT, |segment| segment[at] ^= 2);
    }
}

#[test]
fn a_damaged_offset_cannot_hide_in_a_gap_that_compaction_left() {
    let mut log = Fixture::new();
    log.configure(|settings| {
        (settings.cleanup.compacts, settings.cleanup.segment_ms) = (true, 1000);
    });
    for records in ["a=1", "b=1", "c=1", "b=2", "b=3", "b=4"] {
        log.commit(&keyed(log.machine.clock.now_ms(), records));
    }
    log.machine.checkpoint();
    log.machine.compact(1 << 20).unwrap();
    log.restart();
    assert_eq!(log.served(), [0, 2, 5]);
    let second = batches(&log.machine.disk.contents(SEGMENT)).next().unwrap().1.len();
    log.machine.disk.tamper(SEGMENT, |segment| segment[second + 7] ^= 1);
    assert!(!log.served().contains(&3));
    assert!(log.is_damaged());
}

#[test]
fn deleting_the_damaged_records_makes_a_sole_copy_whole() {
    let mut log = Fixture::new();
    log.append(3, 10);
    log.restart();
    log.machine.disk.tamper(SEGMENT, |segment| segment[100] ^= 1);
    assert_eq!((log.served(), log.is_damaged()), (vec![0, 2], true));
    let (shard, key) = log.find();
    shard.store().advance_start(key, 2);
    log.machine.tick(TICK);
    log.machine.settle();
    assert_eq!(log.read(2, EVERYTHING).unwrap().next, 3);
    assert!(!log.is_damaged());
}

#[test]
fn recovery_reads_neither_segments_nor_retired_journals() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 1 << 20);
    log.append(400, 10_000);
    log.machine.tick(std::time::Duration::from_secs(31));
    log.machine.settle();
    log.append(5, 10_000);
    log.machine.crash();
    log.machine.disk.take_read_bytes();
    log.machine.start(1).unwrap();
    log.machine.settle();
    assert!(log.machine.disk.take_read_bytes() < 600_000);
    assert_eq!(log.end(), 405);
}

#[test]
fn a_lost_or_damaged_index_is_rebuilt() {
    let index = SEGMENT.replace(".log", ".idx");
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 1 << 20);
    log.append(110, 10_000);
    log.restart();
    let cost = |log: &mut Fixture| {
        log.machine.disk.take_read_bytes();
        let limit = corelane::log::Limit { bytes: 1, ..EVERYTHING };
        assert_eq!(log.read(100, limit).unwrap().next, 101);
        log.machine.disk.take_read_bytes()
    };
    let indexed = cost(&mut log);
    assert!(indexed < 200_000);
    for is_lost in [false, true] {
        log.machine.stop();
        if is_lost {
            log.machine.disk.unlink(&index);
        } else {
            log.machine.disk.tamper(&index, |file| file[9] ^= 1);
        }
        log.machine.start(1).unwrap();
        assert!(cost(&mut log) > 1_000_000);
        assert!(cost(&mut log) <= indexed);
        log.restart();
        assert!(cost(&mut log) <= indexed);
    }
}

#[test]
fn a_journal_whose_end_cannot_be_read_is_not_taken_for_torn() {
    let mut log = Fixture::new();
    log.append(1, 10);
    log.commit(&batch(0, "beyond the bad block"));
    log.machine.crash();
    let at = find(&log.machine.disk.contents(JOURNAL), "beyond the bad block").unwrap();
    log.machine.disk.fail_reads(JOURNAL, at as u64);
    log.machine.start(1).unwrap();
    assert_eq!((log.end(), &log.machine.suspects[..]), (1, &[PartitionId::EVERY][..]));
    assert!(log.kept_aside("beyond the bad block"));
}

#[test]
fn blocks_that_were_only_allocated_are_not_kept_aside() {
    let mut log = Fixture::new();
    log.append(8, 200_000);
    log.commit(&batch(0, "beyond the bad block"));
    log.machine.crash();
    assert!(log.machine.disk.contents(SEGMENT).len() > 9 * 200_000);
    let at = find(&log.machine.disk.contents(JOURNAL), "beyond the bad block").unwrap();
    log.machine.disk.fail_reads(JOURNAL, at as u64);
    log.machine.start(1).unwrap();
    assert!(log.kept_aside("beyond the bad block"));
    let mut files = log.machine.disk.files("/t-0").into_keys();
    assert_eq!(files.find(|path| path.to_str().unwrap().contains(".damaged")), None);
}

#[test]
fn an_empty_directory_that_no_log_knows_does_not_keep_its_name_from_use() {
    let mut log = Fixture::new();
    log.machine.stop();
    log.machine.block_on(log.machine.disk.create_dir("/late-0".as_ref())).unwrap();
    log.machine.start(1).unwrap();
    let shard = log.machine.shards[0].clone();
    let key = shard.store().create(identity("late", 2, 0), LogSettings::default());
    shard.store().append(key, &batch(0, "flushed"), AppendOrigin::Client(LeaderEpoch(0)));
    log.machine.checkpoint();
    assert_eq!(shard.store().unflushed_bytes(), 0);
}

/// Gives the envelope at `start` format 99, and the checksum that goes with it.
fn raise_format(file: &mut [u8], start: usize) {
    let envelope = &mut file[start..];
    envelope[8] = 99;
    let body_bytes = u32::from_le_bytes(envelope[12..16].try_into().unwrap()) as usize;
    let checksum = crc32c::crc32c(&envelope[8..16 + body_bytes]);
    envelope[4..8].copy_from_slice(&checksum.to_le_bytes());
}

#[test]
fn a_later_format_is_refused_wherever_it_begins() {
    let places =
        [("/checkpoint/base", 0), ("/checkpoint/shard-0", 0), (JOURNAL, 0), (JOURNAL, 2 * 4096)];
    for (path, start) in places {
        let mut log = Fixture::new();
        log.append(1, 100);
        log.machine.checkpoint();
        log.append(3, 100);
        log.machine.crash();
        log.machine.disk.tamper(path, |file| raise_format(file, start));
        let error = refusal(&mut log.machine).to_string();
        assert!(error.starts_with(&format!("{path}: written in format 99")), "{error}");
    }
}

#[test]
fn a_scrub_finds_damage_that_nobody_reads_and_reads_each_byte_once() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 500_000);
    log.append(120, 10_000);
    log.restart();
    let scrub = |log: &mut Fixture| {
        let shard = log.find().0;
        let mut round = shard.new_scrub();
        shard.store().logs().for_each(|(key, log)| round.add(key, log));
        log.machine.block_on(async move { shard.scrub(&round, async |_| {}).await });
        log.is_damaged()
    };
    log.machine.disk.take_read_bytes();
    assert!(!scrub(&mut log));
    assert!((1_200_000..1_350_000).contains(&log.machine.disk.take_read_bytes()));
    for (segment, at) in [(SEGMENT, 400_000), ("/t-0/00000000000000000098.log", 200_000)] {
        log.machine.disk.tamper(segment, |bytes| bytes[at] ^= 1);
        assert!(scrub(&mut log));
        let (shard, key) = log.find();
        assert!(shard.store().wanted_patch(key).is_some());
        log.machine.disk.tamper(segment, |bytes| bytes[at] ^= 1);
        log.restart();
        assert!(!log.is_damaged());
    }
}

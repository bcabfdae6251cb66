//! The blocks that a busy segment is given ahead of its writes.

use std::path::Path;
use std::time::Duration;

use corelane::log::BLOCK_BYTES;

use crate::sim::EVERYTHING;
use crate::storage::{Fixture, SEGMENT};

/// Such a batch bypasses the journal, and so is in its segment once it is stored.
const LARGE: usize = 200_000;

fn busy_log() -> Fixture {
    let mut log = Fixture::new();
    log.append(8, LARGE);
    log
}

/// How far the file goes on past the block of its last record.
fn ahead_bytes(log: &Fixture) -> u64 {
    let (shard, key) = log.find();
    let filled = shard.store()[key].size_bytes().next_multiple_of(BLOCK_BYTES as u64);
    log.machine.disk.files("/t-0")[Path::new(SEGMENT)].saturating_sub(filled)
}

#[test]
fn a_segment_takes_no_more_ahead_than_it_holds_and_nothing_for_its_first_writes() {
    let mut log = Fixture::new();
    let ahead = (0..40).map(|_| {
        log.append(1, LARGE);
        ahead_bytes(&log)
    });
    let ahead: Vec<u64> = ahead.collect();
    assert_eq!(ahead[..4], [0; 4]);
    assert!(ahead[4..].iter().filter(|&&bytes| bytes > 0).count() > 30, "{ahead:?}");
    assert!(ahead.iter().zip(1..).all(|(&bytes, count)| bytes <= count * LARGE as u64));
}

#[test]
fn it_takes_nothing_beyond_the_size_of_a_segment() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 4_000_000);
    for _ in 0..19 {
        log.append(1, LARGE);
        assert!(log.machine.disk.files("/t-0")[Path::new(SEGMENT)] <= 4_000_000);
    }
}

#[test]
fn it_takes_nothing_from_a_disk_that_is_nearly_full() {
    let mut log = Fixture::new();
    log.append(1, LARGE);
    let used: u64 = log.machine.disk.files("/").values().sum();
    log.machine.disk.limit_bytes(used + 20_000_000);
    log.machine.shards[0].reserve(0);
    for _ in 0..20 {
        log.append(1, LARGE);
        assert_eq!(ahead_bytes(&log), 0);
    }
}

#[test]
fn a_write_does_without_the_blocks_that_the_disk_refuses() {
    let mut log = Fixture::new();
    log.append(4, LARGE);
    let used: u64 = log.machine.disk.files("/").values().sum();
    // The shard learns of it only at its next tick.
    log.machine.disk.limit_bytes(used + 2 * LARGE as u64);
    log.append(1, LARGE);
    let (shard, key) = log.find();
    assert_eq!(shard.store()[key].stored(), 5);
    assert_eq!(ahead_bytes(&log), 0);
    assert!(shard.store().has_room());
}

#[test]
fn a_quiet_log_gives_them_back_and_goes_on() {
    let mut log = busy_log();
    assert!(ahead_bytes(&log) > 0);
    for _ in 0..3 {
        log.machine.tick(Duration::from_secs(31));
        log.machine.settle();
    }
    assert_eq!(ahead_bytes(&log), 0);
    log.append(2, LARGE);
    log.assert_survives_a_power_loss();
}

#[test]
fn a_full_disk_gets_them_back_within_seconds() {
    let mut log = busy_log();
    assert!(ahead_bytes(&log) > 0);
    let used: u64 = log.machine.disk.files("/").values().sum();
    log.machine.disk.limit_bytes(used + 20_000_000);
    log.machine.shards[0].reserve(50_000_000);
    for _ in 0..3 {
        log.machine.tick(Duration::from_secs(3));
        log.machine.settle();
    }
    assert_eq!(ahead_bytes(&log), 0);
}

#[test]
fn a_stop_gives_them_back() {
    let mut log = busy_log();
    assert!(ahead_bytes(&log) > 0);
    let contents = log.machine.read_all(&log.identity).unwrap();
    log.machine.stop();
    let file = log.machine.disk.contents(SEGMENT);
    assert!(file.starts_with(&contents) && file.len() < contents.len() + BLOCK_BYTES);
}

#[test]
fn the_start_after_a_crash_gives_them_back() {
    let mut log = busy_log();
    let contents = log.machine.read_all(&log.identity).unwrap();
    log.machine.crash();
    assert!(log.machine.disk.contents(SEGMENT).len() > contents.len() + BLOCK_BYTES);
    log.machine.start(1).unwrap();
    assert!(log.machine.disk.contents(SEGMENT) == contents);
}

#[test]
fn large_chunks_of_the_tail_lie_in_memory_as_they_do_in_their_blocks() {
    let mut log = Fixture::new();
    let (shard, key) = log.find();
    log.machine.disk.hold("t-0");
    log.append(1, 1000);
    log.append(3, LARGE);
    let parts = shard.store().read_hot(key, 0, EVERYTHING).unwrap().parts;
    let mut position = parts[0].len();
    for part in &parts[1..] {
        assert_eq!(part.as_ptr().addr() % BLOCK_BYTES, position % BLOCK_BYTES);
        position += part.len();
    }
    assert!(position > 3 * LARGE);
}

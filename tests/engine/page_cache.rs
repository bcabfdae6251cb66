//! Which reads and writes go through the page cache, and the files that stay open for them.

use std::time::Duration;

use corelane::log::{AppendOrigin, Limit, LogSettings, Mode};
use corelane::wire::batch::BatchHeader;

use crate::sim::{EVERYTHING, batch, identity};
use crate::storage::{Fixture, SEGMENT};

const ONE_BATCH: Limit = Limit { bytes: 1, ..EVERYTHING };
const READING_AHEAD: Mode = Mode::CachedRead { reads_ahead: true };
/// Such a batch is written to its segment at once.
const LARGE: usize = 200_000;

impl Fixture {
    /// The modes in which the segment has been opened since the last call.
    fn take_opens(&self) -> Vec<Mode> {
        self.machine.disk.take_opens(SEGMENT)
    }

    fn note_consumer(&self, from: i64) {
        let (shard, key) = self.find();
        shard.store()[key].note_consumer(from, self.machine.clock.now());
    }
}

fn backlog() -> Fixture {
    let mut log = Fixture::new();
    log.append(8, LARGE);
    log.restart();
    log.take_opens();
    log
}

#[test]
fn only_records_that_consumers_have_yet_to_come_for_are_written_through_the_cache() {
    let mut log = Fixture::new();
    log.append(3, LARGE);
    assert_eq!(log.take_opens(), [Mode::CachedWrite]);

    log.note_consumer(0);
    log.append(1, LARGE);
    assert_eq!(log.take_opens(), [], "a consumer that is behind has yet to come");

    log.note_consumer(log.end());
    log.append(2, LARGE);
    assert_eq!(log.take_opens(), [Mode::Write]);

    log.machine.tick(Duration::from_secs(3));
    log.append(1, LARGE);
    assert_eq!(log.take_opens(), [Mode::CachedWrite]);
    log.assert_survives_a_power_loss();
}

#[test]
fn nothing_is_written_through_the_cache_when_producers_would_pay_for_it() {
    let mut log = Fixture::new();
    let (shard, _) = log.find();
    for (is_busy, mode) in [(true, Mode::Write), (false, Mode::CachedWrite)] {
        shard.store().set_core_busy(is_busy);
        log.append(1, LARGE);
        assert_eq!(log.take_opens(), [mode]);
    }
    for other in 2..200 {
        let mut store = shard.store();
        let key = store.create(identity(&format!("t{other}"), other, 0), LogSettings::default());
        store.append(key, &batch(0, vec![b'x']), AppendOrigin::Leader);
    }
    log.machine.settle();
    log.append(1, LARGE);
    assert_eq!(log.take_opens(), [Mode::Write]);
}

#[test]
fn a_follower_writes_past_the_cache() {
    let mut log = Fixture::new();
    let (shard, key) = log.find();
    shard.store().append(key, &batch(0, vec![b'x'; LARGE]), AppendOrigin::Leader);
    log.machine.settle();
    assert_eq!(log.take_opens(), [Mode::Write]);
}

#[test]
fn a_file_stays_open_while_it_is_read_and_no_longer() {
    let mut log = backlog();
    let idle = log.machine.disk.open_descriptors();
    for offset in 0..8 {
        assert_eq!(log.read(offset, ONE_BATCH).unwrap().next, offset + 1);
        log.machine.tick(Duration::from_millis(500));
    }
    assert_eq!(log.take_opens(), [READING_AHEAD]);
    let open = log.machine.disk.open_descriptors();
    log.machine.tick(Duration::from_secs(1));
    assert!(open > idle && log.machine.disk.open_descriptors() == open - 1);
}

#[test]
fn readers_keep_no_file_open_beyond_the_limit() {
    let mut log = backlog();
    log.read(0, ONE_BATCH).unwrap();
    let open = log.machine.disk.open_descriptors();
    log.machine.shards[0].store().keep_segments_open(0);
    log.read(1, ONE_BATCH).unwrap();
    assert_eq!(log.machine.disk.open_descriptors(), open - 1);
}

#[test]
fn the_kernel_reads_ahead_only_while_it_is_allowed_to() {
    let mut log = backlog();
    for is_allowed in [true, true, false, false, true] {
        log.machine.shards[0].store().allow_read_ahead(is_allowed);
        log.read(0, ONE_BATCH).unwrap();
    }
    let exact = Mode::CachedRead { reads_ahead: false };
    assert_eq!(log.take_opens(), [READING_AHEAD, exact, READING_AHEAD]);
}

#[test]
fn a_large_read_fills_the_cache_only_with_what_is_replayed_again_from_a_slow_disk() {
    assert_eq!([false, true].map(direct_reads_of_replays), [[3, 3, 0], [3, 3, 3]]);
}

/// Of a replay, a consumer that trails it, and a later replay.
fn direct_reads_of_replays(is_core_busy: bool) -> [usize; 3] {
    let (mut log, limit) = (backlog(), Limit { bytes: 5 * LARGE / 2, ..EVERYTHING });
    log.machine.disk.empty_cache();
    let direct_reads = |pause_ms| {
        log.machine.tick(Duration::from_millis(pause_ms));
        log.find().0.store().set_core_busy(is_core_busy);
        [0, 2, 4]
            .into_iter()
            .for_each(|from| assert_eq!(log.read(from, limit).unwrap().next, from + 2));
        log.take_opens().into_iter().filter(|&mode| mode == Mode::Read).count()
    };
    [0, 100, 600].map(direct_reads)
}

#[test]
fn a_bad_page_is_neither_served_nor_taken_for_damage_on_the_device() {
    let mut log = backlog();
    let contents = log.machine.read_all(&log.identity).unwrap();
    log.machine.disk.garble_cached_reads();
    assert!(log.machine.read_all(&log.identity).unwrap() == contents);
    assert!(log.take_opens().contains(&Mode::Read));
    let (shard, key) = log.find();
    assert!(!shard.store().is_damaged(key));
}

#[test]
fn a_segment_that_was_cut_and_written_again_is_read_anew() {
    let mut log = backlog();
    log.read(0, EVERYTHING).unwrap();
    let (shard, key) = log.find();
    shard.store().restart(key, 0);
    log.commit(&batch(0, vec![b'y'; LARGE]));
    log.append(1, LARGE);
    let read = log.read(0, ONE_BATCH).unwrap();
    assert!(read.parts[0][LARGE / 2] == b'y' && !log.take_opens().contains(&Mode::Read));
}

#[test]
fn a_reader_that_goes_on_reads_no_earlier_batch_again() {
    let mut log = Fixture::new();
    log.append(400, 1000);
    log.restart();
    let limit = Limit { bytes: 10_000, ..EVERYTHING };
    let mut next = log.read(100, limit).unwrap().next;
    log.machine.disk.take_read_bytes();
    while next < log.end() {
        let read = log.read(next, limit).unwrap();
        assert_eq!(BatchHeader::peek(&read.parts[0]).unwrap().base_offset(), next);
        assert!(log.machine.disk.take_read_bytes() <= limit.bytes);
        next = read.next;
    }
}

#[test]
fn a_truncation_takes_its_block_out_of_the_cache_before_it_cuts_the_file() {
    let mut log = Fixture::new();
    log.append(3, LARGE);
    let (shard, key) = log.find();
    let finder = shard.clone();
    let cut = log.machine.block_on(async move { finder.find_cut(key, 2).await });
    log.take_opens();
    shard.store().truncate(key, cut.unwrap().unwrap());
    log.machine.settle();
    assert_eq!(log.take_opens().first(), Some(&Mode::Write));
    log.assert_survives_a_power_loss();
}

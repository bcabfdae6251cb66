//! A disk that runs out of room.

use std::time::Duration;

use corelane::ids::LeaderEpoch;
use corelane::log::{AppendOrigin, LogSettings, TICK};

use crate::sim::{EVERYTHING, batch, identity};
use crate::storage::Fixture;

const RESERVE: u64 = 1 << 20;

fn has_room(log: &Fixture) -> bool {
    log.machine.shards[0].store().has_room()
}

/// Appends for as long as a leader would.
fn fill(log: &mut Fixture) {
    while has_room(log) {
        while has_room(log) {
            log.append(1, 10_000);
        }
        log.machine.tick(TICK);
    }
}

#[test]
fn appends_stop_at_the_reserve_and_resume_once_records_are_deleted() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = 100_000);
    log.machine.disk.limit_bytes(4 << 20);
    log.machine.shards[0].reserve(RESERVE);
    fill(&mut log);
    let end = log.end();
    assert!(log.machine.disk.room() > RESERVE / 2 && end > 50);

    log.machine.lose_power();
    log.machine.start(1).unwrap();
    log.machine.shards[0].reserve(2 * RESERVE);
    assert!(!has_room(&log));
    assert_eq!((log.end(), log.read(end - 1, EVERYTHING).unwrap().next), (end, end));

    // Its files go at once, although `file.delete.delay.ms` is a minute.
    let (shard, key) = log.find();
    shard.store()[key].raise_high_watermark(end);
    shard.store().advance_start(key, end);
    log.machine.tick_until(|machine| machine.shards[0].store().has_room());
}

#[test]
fn shards_that_share_a_disk_leave_the_reserve_between_them() {
    let mut log = Fixture::new();
    log.machine.stop();
    log.machine.start(2).unwrap();
    log.machine.disk.limit_bytes(6 << 20);
    log.machine.shards[1].store().create(identity("other", 2, 1), LogSettings::default());
    log.machine.shards.iter().for_each(|shard| shard.reserve(RESERVE));
    let shards = log.machine.shards.clone();
    while shards.iter().any(|shard| shard.store().has_room()) {
        for shard in &shards {
            let key = shard.store().logs().next().unwrap().0;
            while shard.store().has_room() {
                shard.store().append(
                    key,
                    &batch(0, [0; 10_000]),
                    AppendOrigin::Client(LeaderEpoch(0)),
                );
            }
        }
        log.machine.settle();
        log.machine.tick(TICK);
    }
    assert!((RESERVE / 2..3 * RESERVE).contains(&log.machine.disk.room()));
}

#[test]
fn writes_that_another_program_left_no_room_for_wait_and_lose_nothing() {
    let mut log = Fixture::new();
    log.append(1, 10);
    log.machine.disk.limit_bytes(0);
    // More than the journal's files hold, so commits, flushes and a checkpoint all have to wait.
    log.append(40, 10_000);
    log.machine.checkpoint();
    let (shard, key) = log.find();
    assert!(!has_room(&log) && shard.store()[key].stored() < 41);

    log.machine.disk.limit_bytes(u64::MAX);
    log.machine.tick_until(|machine| machine.shards[0].store().has_room());
    assert_eq!(shard.store()[key].stored(), 41);
    log.assert_survives_a_power_loss();
}

#[test]
fn with_no_room_at_all_a_log_is_deleted_and_the_shard_stops() {
    let (mut log, doomed) = (Fixture::new(), identity("doomed", 2, 0));
    let shard = log.machine.shards[0].clone();
    let key = shard.store().create(doomed.clone(), LogSettings::default());
    shard.store().append(key, &batch(0, "flushed"), AppendOrigin::Client(LeaderEpoch(0)));
    log.machine.checkpoint();
    log.machine.disk.limit_bytes(0);
    shard.store().append(key, &batch(0, [0; 10_000]), AppendOrigin::Client(LeaderEpoch(0)));
    log.append(1, 10_000);
    log.machine.tick(Duration::from_secs(31));
    log.machine.settle();
    shard.store().delete(key);
    log.machine.tick_until(|machine| machine.disk.files("/doomed-0").is_empty());
    log.machine.stop();

    let refusal = log.machine.start(1).unwrap_err().to_string();
    assert!(refusal.contains("free some space"), "{refusal}");
    log.machine.disk.limit_bytes(u64::MAX);
    log.machine.start(1).unwrap();
    assert!(log.end() == 1 && log.machine.find(&doomed).is_none());
}

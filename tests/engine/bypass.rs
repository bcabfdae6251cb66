//! Large runs, which go to their segment without passing through the journal.

use corelane::ids::LeaderEpoch;
use corelane::log::{AppendOrigin, LogSettings, StallWatch, TICK};

use crate::sim::{batch, for_each_seed, identity};
use crate::storage::Fixture;

const LARGE: usize = 200_000;

fn stored(log: &Fixture) -> i64 {
    let (shard, key) = log.find();
    shard.store()[key].stored()
}

fn bypassed_bytes(log: &Fixture) -> u64 {
    log.machine.shards[0].store().bypassed_bytes()
}

#[test]
fn a_large_run_is_written_once_and_outlasts_a_power_loss() {
    let mut log = Fixture::new();
    for bytes in [10, LARGE, 10, LARGE] {
        log.append(1, bytes);
    }
    assert_eq!((stored(&log), bypassed_bytes(&log) / LARGE as u64), (4, 2));
    let journals = log.machine.disk.files("/journal").into_keys();
    let journaled = journals.flat_map(|path| log.machine.disk.contents(path));
    assert!(journaled.filter(|&byte| byte == b'x').count() < LARGE / 10);
    log.assert_survives_a_power_loss();
}

#[test]
fn it_is_not_stored_before_its_segment_is() {
    let mut log = Fixture::new();
    log.machine.disk.hold("t-0");
    log.append(1, LARGE);
    assert_eq!(stored(&log), 0);
    log.machine.disk.release("t-0");
    log.machine.settle();
    assert_eq!(stored(&log), 1);
}

#[test]
fn it_goes_through_the_journal_when_its_segment_cannot_be_opened() {
    let mut log = Fixture::new();
    log.append(1, 10);
    log.machine.disk.limit_descriptors(0);
    log.append(1, LARGE);
    log.machine.tick(TICK);
    log.machine.settle();
    assert_eq!((stored(&log), bypassed_bytes(&log)), (2, 0));
    log.machine.disk.limit_descriptors(usize::MAX);
    log.assert_survives_a_power_loss();
}

#[test]
fn it_holds_up_no_other_log_and_a_stuck_one_shows_as_a_stall() {
    let mut log = Fixture::new();
    let (shard, mut watch) = (log.machine.shards[0].clone(), StallWatch::default());
    let slow = shard.store().create(identity("slow", 2, 0), LogSettings::default());
    log.machine.disk.hold("slow");
    shard.store().append(slow, &batch(0, [0; LARGE]), AppendOrigin::Client(LeaderEpoch(0)));
    let stalls = [10, LARGE].map(|bytes| {
        log.append(1, bytes);
        // The entry of a later bypass waits for that of an older one, but only until a tick.
        if bytes == LARGE {
            log.machine.tick(TICK);
            log.machine.settle();
        }
        assert_eq!(stored(&log), log.end());
        watch.is_stalled(&shard.store())
    });
    assert_eq!((stored(&log), stalls), (2, [false, true]));
    assert_eq!(shard.store()[slow].stored(), 0);
}

#[test]
fn a_change_to_its_log_sends_it_through_the_journal_after_all() {
    let mut log = Fixture::new();
    log.configure(|settings| settings.segment_bytes = LARGE as u64 + 1000);
    log.machine.disk.hold("t-0");
    log.append(1, LARGE);
    log.append(1, 2000);
    assert_eq!(stored(&log), 2);
    log.machine.disk.release("t-0");
    log.machine.settle();
    assert_eq!(bypassed_bytes(&log), 0);
    log.assert_survives_a_power_loss();
}

#[test]
fn a_log_deleted_meanwhile_holds_up_no_other() {
    let mut log = Fixture::new();
    let shard = log.machine.shards[0].clone();
    let doomed = shard.store().create(identity("doomed", 2, 0), LogSettings::default());
    log.machine.disk.hold("doomed");
    shard.store().append(doomed, &batch(0, [0; LARGE]), AppendOrigin::Client(LeaderEpoch(0)));
    log.append(1, 10);
    shard.store().delete(doomed);
    log.machine.settle();
    assert_eq!(stored(&log), 1);
}

#[test]
fn a_power_loss_at_any_step_spares_the_checkpointed_block_that_it_rewrites() {
    for_each_seed(60, |steps| {
        let mut log = Fixture::new();
        log.append(1, LARGE);
        log.append(1, 3000);
        log.machine.checkpoint();
        let before = log.machine.read_all(&log.identity).unwrap();
        let (shard, key) = log.find();
        shard.store().append(key, &batch(0, [0; LARGE]), AppendOrigin::Client(LeaderEpoch(0)));
        for _ in 0..steps {
            log.machine.step();
        }
        log.machine.lose_power();
        log.machine.start(1).unwrap();
        assert!(log.machine.read_all(&log.identity).unwrap().starts_with(&before));
    });
}

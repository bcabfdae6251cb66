//! Files that were damaged after they had been synced.

use std::path::PathBuf;

use corelane::log::{ReadError, RecoveryError};

use crate::sim::{EVERYTHING, Machine, ROOT};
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

#[test]
fn a_damaged_commit_below_a_synced_mark_is_refused() {
    let mut log = Fixture::new();
    log.append(3, 100);
    log.machine.crash();
    log.machine.disk.tamper("/journal/0-0.journal", |journal| journal[4096 + 80] ^= 1);
    assert!(matches!(refusal(&mut log.machine), RecoveryError::JournalDamaged { .. }));
}

#[test]
fn a_damaged_last_commit_is_a_torn_tail() {
    let mut log = Fixture::new();
    log.append(3, 100);
    log.machine.crash();
    log.machine.disk.tamper("/journal/0-0.journal", |journal| journal[2 * 4096 + 80] ^= 1);
    log.machine.start(1).unwrap();
    assert_eq!(log.end(), 2);
}

#[test]
fn a_short_or_missing_segment_is_refused() {
    let mut log = Fixture::new();
    log.append(10, 1000);
    log.machine.stop();
    log.machine.disk.tamper(SEGMENT, |segment| segment.truncate(5000));
    assert!(matches!(refusal(&mut log.machine), RecoveryError::SegmentShort { found: 5000, .. }));
    log.machine.disk.unlink(SEGMENT);
    assert!(matches!(refusal(&mut log.machine), RecoveryError::SegmentShort { found: 0, .. }));
}

#[test]
fn replay_does_not_write_past_the_end_of_a_short_segment() {
    let mut log = Fixture::new();
    log.append(10, 1000);
    log.machine.checkpoint();
    log.append(1, 1000);
    log.machine.crash();
    log.machine.disk.tamper(SEGMENT, |segment| segment.truncate(5000));
    assert!(matches!(refusal(&mut log.machine), RecoveryError::SegmentShort { found: 5000, .. }));
}

#[test]
fn a_damaged_or_missing_checkpoint_is_refused() {
    let mut log = Fixture::new();
    log.append(1, 100);
    log.machine.stop();
    log.machine.disk.tamper("/checkpoint/shard-0", |file| file[30] ^= 1);
    assert!(matches!(refusal(&mut log.machine), RecoveryError::CheckpointDamaged(_)));
    log.machine.disk.unlink("/checkpoint/base");
    assert!(matches!(refusal(&mut log.machine), RecoveryError::CheckpointDamaged(_)));
    log.machine.disk.unlink("/journal");
    assert!(matches!(refusal(&mut log.machine), RecoveryError::UnknownDirectory(_)));
}

#[test]
fn a_batch_with_any_damaged_byte_is_never_served() {
    let mut log = Fixture::new();
    log.append(3, 10);
    log.restart();
    let intact = log.machine.disk.contents(SEGMENT);
    let batch_bytes = intact.len() / 3;
    for at in batch_bytes..2 * batch_bytes {
        log.machine.disk.tamper(SEGMENT, |segment| segment[at] ^= 2);
        assert_eq!(
            log.read(0, EVERYTHING).unwrap().parts.concat(),
            intact[..batch_bytes],
            "byte {at}"
        );
        let error = log.read(1, EVERYTHING).unwrap_err();
        assert!(
            matches!(error, ReadError::Damaged { position, .. } if position == batch_bytes as u64)
        );
        log.machine.disk.tamper(SEGMENT, |segment| segment[at] ^= 2);
    }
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

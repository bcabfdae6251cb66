//! A disk that fails one write or sync, and would take it if asked again.

use std::time::Duration;

use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, LogSettings};

use crate::sim::{CountingHost, Machine, identity, keyed};

/// Commits through the journal and past it, checkpoints and compacts. Returns whether the disk had
/// more than `spared` writes and syncs to do.
fn work_until_failure(spared: usize) -> bool {
    let (mut machine, identity) = (Machine::new(1), identity("t", 1, 0));
    machine.recover(1).unwrap();
    machine.disk.fail_once_after(spared);
    let (shard, storage) = (machine.shards[0].clone(), machine.shards[0].clone());
    let run = machine.executor.spawn(async move { storage.run(|_| {}, || {}, async || {}).await });
    let mut settings = LogSettings::default();
    (settings.cleanup.compacts, settings.cleanup.segment_ms) = (true, 1000);
    let key = shard.store().create(identity.clone(), settings);
    for record in ["a=1".to_owned(), format!("a={}", "x".repeat(300_000))] {
        shard.store().append(
            key,
            &keyed(machine.clock.now_ms(), &record),
            AppendOrigin::Client(LeaderEpoch(0)),
        );
        machine.settle();
    }
    shard.store()[key].raise_high_watermark(Offset::MAX);
    machine.tick(Duration::from_secs(31));
    machine.settle();
    let (is_due, storage) = (shard.store().dirty_ratio_if_due(key).is_some(), shard.clone());
    let pass = machine
        .executor
        .spawn(async move { storage.compact(key, 1 << 20, &CountingHost::default()).await });
    machine.checkpoint();

    if !machine.disk.has_failed() {
        assert_eq!((is_due, pass.take().map(Result::unwrap)), (true, Some(())));
        return false;
    }
    assert!(run.take().is_some_and(|outcome| outcome.is_err()), "it ran on after {spared}");
    let stored = shard.store()[key].stored();
    machine.lose_power();
    machine.start(1).unwrap();
    if stored > 0 {
        let (shard, key) = machine.find(&identity).unwrap();
        assert!(shard.store()[key].end() >= stored, "a record was lost after {spared}");
        assert!(!machine.read_all(&identity).unwrap().is_empty());
    }
    true
}

#[test]
fn any_failed_write_or_sync_ends_the_run_and_loses_nothing_stored() {
    let failures = (0..).take_while(|&spared| work_until_failure(spared)).count();
    assert!(failures > 20, "only {failures} writes and syncs");
}

//! A journal that has lost its end, and a log that no other replica can complete.

use corelane::ids::{LeaderEpoch, Offset, PartitionId};
use corelane::log::{AppendOrigin, LogSettings, TICK};

use crate::damage::{JOURNAL, find};
use crate::sim::{EVERYTHING, batch, identity, values};
use crate::storage::Fixture;

impl Fixture {
    /// Starts as a node does that has the only replica, and returns the offset of its next record.
    fn go_on_alone(&mut self) -> Offset {
        self.machine.start(1).unwrap();
        let shard = self.machine.shards[0].clone();
        let key = match self.machine.find(&self.identity) {
            Some((_, key)) => key,
            None => shard.store().create(self.identity.clone(), LogSettings::default()),
        };
        shard.store().skip_lost_offsets(key);
        shard.store().clear_suspicion();
        shard.store().append(key, &batch(0, "next"), AppendOrigin::Client(LeaderEpoch(1)))
    }

    fn has_lost_track(&self) -> bool {
        self.machine.suspects == [PartitionId::EVERY]
    }
}

#[test]
fn a_journal_whose_last_commits_are_wiped_is_known_to_have_gone_on() {
    for kept_blocks in 0..3 {
        let mut log = Fixture::new();
        log.append(3, 100);
        log.wait(TICK);
        log.machine.crash();
        log.machine.disk.tamper(JOURNAL, |journal| journal[kept_blocks * 4096..].fill(0));
        assert!(log.go_on_alone() >= 3 && log.has_lost_track(), "{kept_blocks}");
    }
}

#[test]
fn the_loss_of_the_newest_journal_file_is_noticed() {
    let mut log = Fixture::new();
    log.append(20, 10_000);
    log.commit(&batch(0, "newest"));
    log.wait(TICK);
    log.machine.crash();
    let (disk, mut files) = (&log.machine.disk, log.machine.disk.files("/journal").into_keys());
    disk.unlink(files.find(|path| find(&disk.contents(path), "newest").is_some()).unwrap());
    assert!(log.go_on_alone() >= 21 && log.has_lost_track());
}

#[test]
fn without_a_reboot_a_bad_last_commit_of_one_block_is_damage() {
    // In the entry, and in its batch.
    for at in [60, 200] {
        let mut log = Fixture::new();
        log.append(3, 100);
        log.machine.crash();
        log.machine.disk.tamper(JOURNAL, |journal| journal[2 * 4096 + at] ^= 1);
        assert!(log.go_on_alone() >= 3 && (log.has_lost_track() || log.is_damaged()));
    }
}

#[test]
fn skipped_offsets_outlast_restarts_and_a_consumer_gets_past_them() {
    let mut log = Fixture::new();
    ["kept", "lost"].into_iter().for_each(|value| log.commit(&batch(0, value)));
    log.wait(TICK);
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[4096..].fill(0));
    // This run ends before it learns that the log has no other replica.
    log.machine.start(1).unwrap();
    log.machine.stop();
    let next = log.go_on_alone();
    log.machine.settle();
    log.machine.lose_power();
    assert_eq!((next > 1, log.go_on_alone()), (true, next + 1));
    log.machine.stop();
    assert_eq!(log.go_on_alone(), next + 2);
    for from in [1, 2] {
        let (shard, key) = log.find();
        let read = async move { shard.read_for_consumer(key, from, EVERYTHING).await };
        assert_eq!(values(&log.machine.block_on(read).unwrap().parts.concat())[0], "next");
    }
}

#[test]
fn a_log_whose_later_append_shows_where_it_ends_skips_nothing() {
    let mut log = Fixture::new();
    let shard = log.machine.shards[0].clone();
    let other = shard.store().create(identity("other", 2, 0), LogSettings::default());
    log.append(1, 100);
    shard.store().append(other, &batch(0, "lost"), AppendOrigin::Client(LeaderEpoch(0)));
    log.machine.settle();
    log.append(1, 100);
    log.machine.crash();
    log.machine.disk.tamper(JOURNAL, |journal| journal[4096..8192].fill(0));
    assert_eq!((log.go_on_alone(), log.has_lost_track()), (2, true));
}

//! No file keeps a removed record for long after `file.delete.delay.ms`.

use std::path::PathBuf;
use std::time::Duration;

use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, LogKey, LogSettings, TICK};

use crate::cleaning::{HOUR, MAP_BYTES};
use crate::damage::find;
use crate::sim::{CountingHost, ROOT, batch, identity};
use crate::storage::Fixture;

const DELAY: Duration = Duration::from_secs(60);
const SECRET: &str = "secret";

/// Each removes the record at offset 0, and says what is left.
const REMOVALS: [fn(&mut Fixture) -> Option<&'static str>; 5] = [
    |log| {
        let (shard, key) = log.find();
        shard.store().delete(key);
        None
    },
    |log| {
        log.configure(|settings| settings.cleanup.retention_ms = Some(0));
        log.wait(TICK);
        assert_eq!(log.retain(), 3);
        Some("")
    },
    |log| {
        let (shard, key) = log.find();
        assert!(shard.store().advance_start(key, 1));
        Some("1:b=kept 2:a=new")
    },
    |log| {
        log.configure(|it| (it.cleanup.compacts, it.cleanup.segment_ms) = (true, 1));
        log.wait(TICK);
        assert_eq!(log.compact(MAP_BYTES), 1);
        Some("1:b=kept 2:a=new")
    },
    |log| {
        let (shard, key) = log.find();
        shard.store().restart(key, 9);
        Some("")
    },
];

impl Fixture {
    fn with_secret() -> Self {
        let mut log = Self::new();
        log.write(&[&format!("a={SECRET} b=kept"), "a=new"]);
        log
    }

    fn files_with_secret(&self) -> Vec<PathBuf> {
        let (disk, holds) = (&self.machine.disk, |bytes: Vec<u8>| find(&bytes, SECRET).is_some());
        let paths = disk.files(ROOT).into_keys();
        paths.filter(|it| holds(disk.contents(it)) || holds(disk.durable_contents(it))).collect()
    }

    fn logs_to_purge(&self) -> Vec<LogKey> {
        let store = self.machine.shards[0].store();
        store.logs().map(|(key, _)| key).filter(|&key| store.is_purge_due(key)).collect()
    }

    /// Lets 15 s pass as a shard would, and calls `meanwhile` in each quarter of a second.
    fn run_on(&mut self, mut meanwhile: impl FnMut(&mut Self)) {
        for _ in 0..60 {
            self.wait(5 * TICK);
            meanwhile(self);
            let shard = self.machine.shards[0].clone();
            if let Some((_, key)) = self.machine.find(&self.identity) {
                shard.store()[key].raise_high_watermark(Offset::MAX);
            }
            let due = self.logs_to_purge();
            self.machine.block_on(async move {
                for key in due {
                    shard.purge(key, &CountingHost::default()).await.unwrap();
                }
            });
        }
    }

    #[track_caller]
    fn assert_erased(&mut self, left: Option<&str>) {
        assert_eq!(self.files_with_secret(), [] as [PathBuf; 0]);
        self.machine.lose_power();
        self.machine.start(1).unwrap();
        assert_eq!(self.machine.find(&self.identity).map(|_| self.pairs()).as_deref(), left);
    }
}

#[test]
fn a_quiet_shard_erases_what_was_removed_in_this_run_or_written_in_the_last() {
    for (remove, is_from_last_run) in REMOVALS.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut log = Fixture::with_secret();
        if is_from_last_run {
            log.machine.stop();
            log.machine.start(3).unwrap();
            log.restart();
        }
        let left = remove(&mut log);
        assert!(!log.files_with_secret().is_empty());
        log.wait(DELAY);
        log.run_on(|_| {});
        log.assert_erased(left);
    }
}

#[test]
fn a_restart_or_a_crash_does_not_forget_an_erasure() {
    for (remove, is_clean) in REMOVALS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut log = Fixture::with_secret();
        let left = remove(&mut log);
        log.machine.settle();
        if is_clean {
            log.machine.stop();
        }
        log.machine.lose_power();
        log.machine.start(1).unwrap();
        log.run_on(|_| {});
        log.assert_erased(left);
    }
}

#[test]
fn a_busy_shard_erases_them_too_and_writes_little_more_for_it() {
    let written_bytes = |deletes: bool| {
        let mut log = Fixture::new();
        let shard = log.machine.shards[0].clone();
        let doomed = shard.store().create(identity("doomed", 2, 0), LogSettings::default());
        for _ in 0..30 {
            shard.store().append(
                doomed,
                &batch(0, SECRET.repeat(2000)),
                AppendOrigin::Client(LeaderEpoch(0)),
            );
            log.machine.settle();
        }
        if deletes {
            shard.store().delete(doomed);
        }
        log.machine.disk.take_written_bytes();
        for _ in 0..4 {
            log.append(15, 30_000);
            log.wait(DELAY / 4);
        }
        log.run_on(|log| log.append(2, 30_000));
        assert_eq!(log.files_with_secret().is_empty(), deletes);
        log.machine.disk.take_written_bytes()
    };
    let (with, without) = (written_bytes(true), written_bytes(false));
    assert!(with < without + without / 10, "{with} and {without} bytes");
}

#[test]
fn a_purged_segment_is_not_written_again_after_a_restart() {
    let mut log = Fixture::with_secret();
    REMOVALS[2](&mut log);
    log.wait(HOUR);
    log.run_on(|_| {});
    log.restart();
    log.machine.disk.hold(".cleaned");
    log.run_on(|_| {});
    assert_eq!(log.logs_to_purge(), []);
}

//! The copy of a log to another disk, while the log changes in every way that it can.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use corelane::ids::Lane;
use corelane::log::{BLOCK_BYTES, FutureCopy};
use fastrand::Rng;

use crate::cleaning::MAP_BYTES;
use crate::sim::for_each_seed;
use crate::storage::Fixture;

impl Fixture {
    fn change_at_random(&mut self, random: &mut Rng) {
        let (shard, key) = self.find();
        let end = self.end();
        let start = shard.store()[key].start();
        match random.u8(..16) {
            0 | 1 => {
                let (own, offset) = (shard.clone(), random.i64(start..=end));
                let cut = self.machine.block_on(async move { own.find_cut(key, offset).await });
                cut.unwrap().into_iter().for_each(|cut| shard.store().truncate(key, cut));
            }
            2 => drop(shard.store().advance_start(key, random.i64(start..=(start + end) / 2))),
            3 if random.u8(..4) == 0 => shard.store().restart(key, random.i64(0..=end + 1)),
            4 | 5 => drop(self.machine.compact(MAP_BYTES).unwrap()),
            6 => self.machine.tick(Duration::from_secs(31)),
            _ => {
                let value = random.alphabetic().to_string().repeat(random.usize(1..6000));
                self.write(&[&format!("{}={value}", random.u8(..8))]);
            }
        }
    }
}

#[test]
fn a_copy_follows_appends_cuts_retention_and_compaction() {
    for_each_seed(40, |seed| {
        let (mut log, mut random) = (Fixture::new(), Rng::with_seed(seed));
        log.machine.stop();
        log.machine.add_root();
        log.machine.start(1).unwrap();
        log.configure(|it| (it.segment_bytes, it.cleanup.compacts) = (16 << 10, true));
        (0..20).for_each(|_| log.change_at_random(&mut random));

        let ((shard, key), allowed) = (log.find(), Rc::new(Cell::new(Some(0))));
        let (own, steps, clock) = (shard.clone(), allowed.clone(), log.machine.clock.clone());
        let copying = log.machine.executor.spawn(async move {
            let mut copy = FutureCopy::new(own.transfers(), key, 1);
            copy.begin(own.transfers()).await.unwrap();
            while let Some(left) = steps.get() {
                if left == 0 {
                    clock.sleep(Duration::from_millis(1)).await;
                    continue;
                }
                steps.set(Some(left - 1));
                copy.step(own.transfers(), BLOCK_BYTES).await.unwrap();
            }
            copy
        });
        for _ in 0..60 {
            allowed.set(Some(random.u8(..6)));
            log.machine.clock.advance(Duration::from_millis(1));
            // The change finds the copy in the middle of a step.
            (0..random.u8(..20)).for_each(|_| _ = log.machine.step());
            log.change_at_random(&mut random);
        }
        allowed.set(None);
        log.machine.clock.advance(Duration::from_millis(1));
        let mut copy = log.machine.finish(&copying);

        let contents = log.machine.read_all(&log.identity).unwrap();
        log.machine.block_on(async move {
            let transfers = shard.transfers();
            shard.store().freeze(key);
            transfers.settle(key).await.unwrap();
            copy.finish(transfers, BLOCK_BYTES).await.unwrap();
            let frozen = transfers.describe(key, Lane(0), Some(&copy)).unwrap();
            let adopted = transfers.adopt(frozen).unwrap();
            transfers.until_adopted(adopted).await.unwrap();
            transfers.confirm(adopted, true).await.unwrap();
            transfers.release(key, (0, 1)).await;
            assert!(shard.store().thaw(adopted));
        });
        assert!(log.machine.read_all(&log.identity).unwrap() == contents);
        let segments = |log: &Fixture| {
            let mut files = log.machine.disk.files("/disk1/t-0");
            files.retain(|path, _| path.extension().unwrap() == "log");
            files
        };
        let copied = segments(&log);
        log.assert_survives_a_power_loss();
        // Recovery would have removed a segment that the log no longer has.
        assert_eq!(segments(&log), copied);
        assert!(log.machine.disk.files("/t-0").is_empty());
    });
}

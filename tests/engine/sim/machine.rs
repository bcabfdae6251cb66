//! One node's shards on a disk of their own.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corelane::ids::{Lane, Offset, PartitionId, TopicId};
use corelane::log::{
    Disk, Disks, Identity, Journals, Limit, LogKey, ReadError, RecoveryError, Storage, TICK,
    recover,
};
use corelane::shard::MemoryPlan;
use futures_lite::future::yield_now;

use super::executor::Task;
use super::{Clock, CountingHost, Executor, MemoryDisk};

pub const ROOT: &str = "/";
pub const EVERYTHING: Limit = Limit { end: Offset::MAX, bytes: usize::MAX / 2, at_least_one: true };
/// Far more than any test needs, so that a task that spins fails it.
const STEPS_MAX: usize = 2_000_000;

/// Partition 0 of the topic that metadata `version` created.
pub fn identity(name: &str, version: u64, lane: u32) -> Identity {
    let topic = TopicId(uuid::Uuid::from_u128(version.into()));
    Identity::new(PartitionId { topic, index: 0 }, name, version, Lane(lane))
}

pub struct Machine {
    pub disk: MemoryDisk,
    pub executor: Rc<Executor>,
    pub clock: Rc<Clock>,
    pub shards: Vec<Rc<Storage>>,
    pub roots: Vec<PathBuf>,
    pub journals: Journals,
    pub suspects: Vec<PartitionId>,
    /// Also sets the size of journal files, which are recycled all the sooner.
    pub memory_bytes: usize,
    random: fastrand::Rng,
    boot: u32,
    running: Vec<Task<()>>,
}

impl Machine {
    pub fn new(seed: u64) -> Self {
        Self {
            disk: MemoryDisk::new(seed),
            executor: Rc::new(Executor::new(seed)),
            clock: Rc::default(),
            shards: Vec::new(),
            roots: vec![ROOT.into()],
            journals: Journals::Own,
            suspects: Vec::new(),
            memory_bytes: 2 << 20,
            random: fastrand::Rng::with_seed(seed),
            boot: 0,
            running: Vec::new(),
        }
    }

    /// Gives the next start one more data directory.
    pub fn add_root(&mut self) {
        let (disk, root) =
            (self.disk.clone(), PathBuf::from(format!("{ROOT}disk{}", self.roots.len())));
        self.roots.push(root.clone());
        self.block_on(async move {
            disk.create_dir(&root).await.unwrap();
            disk.sync_dir(ROOT.as_ref()).await.unwrap();
        });
    }

    pub fn begin_recovery(
        &mut self,
        shard_count: usize,
    ) -> Task<Result<Vec<corelane::log::Recovered>, RecoveryError>> {
        let (disk, run) = (self.disk.clone(), self.random.u64(..));
        let disks = Arc::new(Disks::at(&self.roots, self.journals));
        let (boot, now_ms) = (self.boot.to_string(), self.clock.now_ms());
        self.executor
            .spawn(async move { recover(&disk, &disks, shard_count, run, &boot, now_ms).await })
    }

    /// Fills `shards`, but leaves it to the caller to run them.
    pub fn recover(&mut self, shard_count: usize) -> Result<(), RecoveryError> {
        let recovery = self.begin_recovery(shard_count);
        let recovered = self.finish(&recovery)?;
        self.suspects = recovered.iter().flat_map(|shard| shard.suspects()).collect();
        let open = |shard| {
            let clock = self.clock.clone();
            Storage::new(
                Rc::new(self.disk.clone()),
                shard,
                MemoryPlan::new(self.memory_bytes).log,
                Box::new(move || clock.now()),
                self.clock.now_ms(),
            )
        };
        self.shards = recovered.into_iter().map(open).map(Rc::new).collect();
        Ok(())
    }

    pub fn start(&mut self, shard_count: usize) -> Result<(), RecoveryError> {
        self.recover(shard_count)?;
        let run =
            |shard: Rc<Storage>| async move { shard.run(|_| {}, || {}, yield_now).await.unwrap() };
        self.running = self.shards.iter().map(|s| self.executor.spawn(run(s.clone()))).collect();
        Ok(())
    }

    /// Lets a task or the disk go on. False if neither can.
    pub fn step(&mut self) -> bool {
        let disk_goes_first = self.random.u8(..4) == 0;
        (disk_goes_first && self.disk.step()) || self.executor.step() || self.disk.step()
    }

    /// Runs until nothing more happens without the clock.
    pub fn settle(&mut self) {
        assert!((0..STEPS_MAX).any(|_| !self.step()), "the machine never comes to rest");
    }

    pub fn tick(&self, by: Duration) {
        self.clock.advance(by);
        self.shards.iter().for_each(|shard| shard.tick(self.clock.now(), self.clock.now_ms()));
    }

    /// Runs until the task is done, which must not take a tick.
    pub fn finish<T>(&mut self, task: &Task<T>) -> T {
        for _ in 0..STEPS_MAX {
            if let Some(result) = task.take() {
                return result;
            }
            assert!(self.step(), "the task has stalled");
        }
        panic!("the task never ends");
    }

    pub fn block_on<T: 'static>(&mut self, work: impl Future<Output = T> + 'static) -> T {
        self.finish(&self.executor.spawn(work))
    }

    /// Ticks until `holds`; some work waits for a directory or a descriptor.
    pub fn tick_until(&mut self, holds: impl Fn(&Self) -> bool) {
        for _ in 0..200 {
            self.settle();
            if holds(self) {
                return;
            }
            self.tick(TICK);
        }
        panic!("the machine has stalled");
    }

    /// Lets enough time pass for a checkpoint, and for the cache to expire after it.
    pub fn checkpoint(&mut self) {
        for _ in 0..2 {
            self.tick(Duration::from_secs(31));
            self.settle();
        }
    }

    /// Compacts until nothing is due, and returns the number of passes.
    pub fn compact(&mut self, map_bytes: usize) -> Result<usize, ReadError> {
        let shards = self.shards.clone();
        self.block_on(async move {
            let mut passes = 0;
            for shard in shards {
                let keys: Vec<_> = shard.store().logs().map(|(key, _)| key).collect();
                let is_due = |&key: &LogKey| shard.store().dirty_ratio_if_due(key).is_some();
                let next_due = || keys.iter().copied().find(is_due);
                while let Some(key) = next_due() {
                    shard.compact(key, map_bytes, &CountingHost::default()).await?;
                    passes += 1;
                }
            }
            Ok(passes)
        })
    }

    pub fn stop(&mut self) {
        self.shards.iter().for_each(|shard| shard.stop());
        self.tick_until(|machine| machine.running.iter().all(Task::is_done));
        self.crash();
    }

    /// `kill -9`.
    pub fn crash(&mut self) {
        self.executor.kill();
        self.shards.clear();
        self.disk.abandon_operations();
    }

    pub fn lose_power(&mut self) {
        self.crash();
        self.disk.lose_power();
        self.boot += 1;
    }

    /// The shard and key of a live log.
    pub fn find(&self, identity: &Identity) -> Option<(Rc<Storage>, LogKey)> {
        let shard = &self.shards[identity.lane().shard(self.shards.len())];
        let key = shard.store().logs().find(|(_, log)| log.identity() == identity)?.0;
        Some((shard.clone(), key))
    }

    /// A log's batches, end to end.
    pub fn read_all(&mut self, identity: &Identity) -> Result<Vec<u8>, ReadError> {
        let (shard, key) = self.find(identity).expect("the log exists");
        self.block_on(async move {
            let (mut bytes, mut next) = (Vec::new(), shard.store()[key].start());
            loop {
                let records = shard.read(key, next, EVERYTHING).await?;
                if records.len == 0 {
                    return Ok(bytes);
                }
                records.parts.iter().for_each(|part| bytes.extend_from_slice(part));
                next = records.next;
            }
        })
    }
}

impl Drop for Machine {
    /// Tasks and pending operations refer to what holds them.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.crash();
        }
    }
}

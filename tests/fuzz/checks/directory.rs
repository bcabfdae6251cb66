//! Sound data directories, and what their logs hold.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::LazyLock;

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, Disk, Identity, LogKey, LogSettings, Mode, ReadError, Store};
use corelane::wire::batch::batches;
use corelane::wire::records::{BatchBuilder, Codec};

use super::sim::{EVERYTHING, Machine, ROOT, batch, identity, keyed};

pub const SHARDS: usize = 2;
/// Makes journal files of 32 KiB, so that a shard has several.
const MEMORY_BYTES: usize = 512 << 10;

pub type Files = BTreeMap<PathBuf, Vec<u8>>;
/// Each log's start and batches, by its directory's name.
pub type Logs = BTreeMap<String, (Offset, Vec<u8>)>;

pub struct Directory {
    pub files: Files,
    pub logs: Logs,
    /// The [`contents`] of every batch that a log held at some time.
    pub written: BTreeSet<Vec<u8>>,
}

/// After a clean stop, with a segment that is large enough for an index.
pub static STOPPED: LazyLock<Directory> = LazyLock::new(|| {
    let mut story = Story::new();
    let large = story.create("large", 1, |_| {});
    for time in 0..3 {
        story.append(&large, 1, batch(story.machine.clock.now_ms() + time, [b'x'; 70_000]));
    }
    story.fill(&large, 1, 1);
    story.change(&large, |store, key| {
        let settings = LogSettings { segment_bytes: 1000, ..store[key].settings() };
        store[key].configure(settings);
    });
    story.fill(&large, 2, 1);
    story.with_every_change();
    story.end(Machine::stop)
});

/// After `kill -9`, with logs in each checkpoint and every kind of entry in the journal.
pub static CRASHED: LazyLock<Directory> = LazyLock::new(|| {
    let mut story = Story::new();
    let old =
        [("even", 0), ("odd", 1)].map(|(name, lane)| story.create(name, lane, small_segments));
    old.iter().for_each(|log| story.fill(log, 1, 4));
    story.machine.stop();
    story.machine.start(SHARDS).unwrap();
    story.fill(&old[0], 2, 2);
    story.machine.checkpoint();
    story.with_every_change();
    // The last commit of each shard vouches for all before it.
    old.iter().for_each(|log| story.fill(log, 3, 2));
    story.end(Machine::crash)
});

/// A batch without its offset and epoch, which are the log's to give.
pub fn contents(batch: &[u8]) -> &[u8] {
    &batch[16..]
}

fn small_segments(settings: &mut LogSettings) {
    settings.segment_bytes = 250;
}

struct Story {
    machine: Machine,
    topics: u64,
    written: BTreeSet<Vec<u8>>,
}

impl Story {
    fn new() -> Self {
        let mut machine = machine_with(&Files::new());
        machine.start(SHARDS).unwrap();
        Self { machine, topics: 0, written: BTreeSet::new() }
    }

    fn create(&mut self, name: &str, lane: u32, set: impl FnOnce(&mut LogSettings)) -> Identity {
        self.topics += 1;
        let (log, mut settings) = (identity(name, self.topics, lane), LogSettings::default());
        set(&mut settings);
        self.machine.shards[lane as usize].store().create(log.clone(), settings);
        log
    }

    fn change<T>(&mut self, log: &Identity, change: impl FnOnce(&mut Store, LogKey) -> T) {
        let (shard, key) = self.machine.find(log).unwrap();
        change(&mut shard.store(), key);
        self.machine.settle();
        for (_, bytes) in read_logs(&mut self.machine).0.into_values() {
            self.written.extend(batches(&bytes).map(|(_, batch)| contents(batch).to_vec()));
        }
    }

    fn append(&mut self, log: &Identity, epoch: i32, batch: Bytes) {
        self.change(log, |store, key| {
            store.append(key, &batch, AppendOrigin::Client(LeaderEpoch(epoch)));
            store[key].raise_high_watermark(Offset::MAX)
        });
    }

    /// Appends idempotent batches that all differ.
    fn fill(&mut self, log: &Identity, epoch: i32, count: usize) {
        for _ in 0..count {
            let (number, now_ms) = (self.written.len() as i32, self.machine.clock.now_ms());
            let mut builder = BatchBuilder::new(Codec::None);
            builder.producer(5, 0, number).push(now_ms, None, Some(&number.to_be_bytes()), &[]);
            self.append(log, epoch, builder.finish());
        }
    }

    fn with_every_change(&mut self) {
        let cut = self.create("cut", 0, small_segments);
        self.fill(&cut, 1, 8);
        self.change(&cut, |store, key| store.advance_start(key, 3));
        let (shard, key) = self.machine.find(&cut).unwrap();
        let place = self.machine.block_on(async move { shard.find_cut(key, 5).await });
        self.change(&cut, |store, key| store.truncate(key, place.unwrap().unwrap()));
        self.fill(&cut, 2, 1);

        let moved = self.create("moved", 1, |settings| settings.flush_messages = 100);
        self.fill(&moved, 1, 1);
        self.change(&moved, |store, key| store.restart(key, 100));
        self.fill(&moved, 2, 1);

        let gone = self.create("gone", 0, |_| {});
        self.fill(&gone, 1, 1);
        self.change(&gone, Store::delete);

        let compacted = self.create("compacted", 1, |settings| {
            small_segments(settings);
            settings.cleanup.compacts = true;
        });
        for records in ["a=1 b=1", "a=2", "c=1", "a=3", "c=", "d=1", "e=1"] {
            self.append(&compacted, 1, keyed(self.machine.clock.now_ms(), records));
        }
        assert_ne!(self.machine.compact(1 << 16).unwrap(), 0);
        self.append(&compacted, 2, keyed(self.machine.clock.now_ms(), "f=1"));
    }

    fn end(mut self, end: fn(&mut Machine)) -> Directory {
        let logs = read_logs(&mut self.machine).0;
        end(&mut self.machine);
        Directory { files: files_of(&self.machine), logs, written: self.written }
    }
}

pub fn files_of(machine: &Machine) -> Files {
    let paths = machine.disk.files(ROOT).into_keys();
    paths.map(|path| (path.clone(), machine.disk.contents(path))).collect()
}

/// A machine that is yet to start.
pub fn machine_with(files: &Files) -> Machine {
    let mut machine = Machine::new(1);
    machine.memory_bytes = MEMORY_BYTES;
    for (path, contents) in files {
        // It fails for all but a directory's first file.
        let _ = machine.block_on(machine.disk.create_dir(path.parent().unwrap()));
        machine.block_on(machine.disk.open(path, Mode::Write)).unwrap();
        machine.disk.tamper(path, |file| file.clone_from(contents));
    }
    machine
}

pub fn identities(machine: &Machine) -> Vec<Identity> {
    let mut all = Vec::new();
    for shard in &machine.shards {
        all.extend(shard.store().logs().map(|(_, log)| log.identity().clone()));
    }
    all
}

/// All that can be read, and whether that was everything.
pub fn read_logs(machine: &mut Machine) -> (Logs, bool) {
    let (mut logs, mut is_whole) = (Logs::new(), true);
    for log in identities(machine) {
        let (shard, key) = machine.find(&log).unwrap();
        let (start, mut bytes) = (shard.store()[key].start(), Vec::new());
        let mut next = start;
        loop {
            let shard = shard.clone();
            let after =
                match machine.block_on(async move { shard.read(key, next, EVERYTHING).await }) {
                    Ok(records) if records.len == 0 => break,
                    Ok(records) => {
                        bytes.extend_from_slice(&records.parts.concat());
                        records.next
                    }
                    Err(ReadError::Damaged { hole, .. }) => {
                        is_whole = false;
                        if hole.offsets.end <= next {
                            break;
                        }
                        hole.offsets.end
                    }
                    Err(error) => panic!("{log}: {error}"),
                };
            assert!(after > next, "a reader of {log} is stuck at {next}");
            next = after;
        }
        logs.insert(log.to_string(), (start, bytes));
    }
    (logs, is_whole)
}

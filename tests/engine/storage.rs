//! Scripted tests of one shard's storage.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{
    AppendOrigin, Identity, Limit, LogKey, LogSettings, ReadError, Records, Storage, TICK,
};

use crate::sim::{EVERYTHING, Machine, batch, identity};

pub const SEGMENT: &str = "/t-0/00000000000000000000.log";

/// A machine with one log.
pub struct Fixture {
    pub machine: Machine,
    pub identity: Identity,
}

impl Fixture {
    pub fn new() -> Self {
        let (mut machine, identity) = (Machine::new(1), identity("t", 1, 0));
        machine.start(1).unwrap();
        machine.shards[0].store().create(identity.clone(), LogSettings::default());
        Self { machine, identity }
    }

    pub fn find(&self) -> (Rc<Storage>, LogKey) {
        self.machine.find(&self.identity).unwrap()
    }

    pub fn configure(&self, change: impl FnOnce(&mut LogSettings)) {
        let (shard, key) = self.find();
        let mut settings = shard.store()[key].settings();
        change(&mut settings);
        shard.store()[key].configure(settings);
    }

    /// Commits `count` batches of one record, one by one.
    pub fn append(&mut self, count: usize, value_bytes: usize) {
        for _ in 0..count {
            self.commit(&batch(self.machine.clock.now_ms(), vec![b'x'; value_bytes]));
        }
    }

    pub fn commit(&mut self, batch: &[u8]) {
        let (shard, key) = self.find();
        shard.store().append(key, batch, AppendOrigin::Client(LeaderEpoch(0)));
        self.machine.settle();
        shard.store()[key].raise_high_watermark(Offset::MAX);
    }

    pub fn end(&self) -> Offset {
        let (shard, key) = self.find();
        shard.store()[key].end()
    }

    pub fn read(&mut self, from: Offset, limit: Limit) -> Result<Records, ReadError> {
        let (shard, key) = self.find();
        self.machine.block_on(async move { shard.read(key, from, limit).await })
    }

    pub fn assert_survives_a_power_loss(&mut self) {
        let contents = self.machine.read_all(&self.identity).unwrap();
        self.machine.lose_power();
        self.machine.start(1).unwrap();
        assert!(self.machine.read_all(&self.identity).unwrap() == contents);
    }

    pub fn restart(&mut self) {
        self.machine.stop();
        self.machine.start(1).unwrap();
    }
}

#[test]
fn nothing_counts_as_stored_before_the_disk_has_it() {
    let mut log = Fixture::new();
    let (shard, key) = log.find();
    log.machine.disk.hold("journal");
    log.append(1, 10);
    assert_eq!(shard.store()[key].stored(), 0);
    log.machine.disk.release("journal");
    log.machine.settle();
    assert_eq!(shard.store()[key].stored(), 1);
}

#[test]
fn memory_is_bounded_while_appending_and_freed_after_flushing() {
    let mut log = Fixture::new();
    let (shard, key) = log.find();
    log.append(1, 50_000);
    let first = shard.store().read_hot(key, 0, EVERYTHING).unwrap().parts.remove(0);
    assert!(!first.is_unique());
    for _ in 0..100 {
        log.append(1, 50_000);
        assert!(shard.store().unflushed_bytes() <= log.machine.memory_bytes / 4);
    }
    assert!(first.is_unique());
    log.machine.checkpoint();
    assert_eq!(shard.store().unflushed_bytes(), 0);
    assert!(shard.store().read_hot(key, 100, EVERYTHING).is_none());
}

#[test]
fn journal_files_are_recycled_and_a_quiet_shard_gives_them_back() {
    let mut log = Fixture::new();
    let journals = |log: &Fixture| log.machine.disk.files("/journal").len();
    log.append(40, 50_000);
    assert!(journals(&log) > 10);
    for _ in 0..10 {
        log.machine.checkpoint();
        log.append(3, 50_000);
        assert!(journals(&log) <= 4);
    }
    log.machine.lose_power();
    log.machine.start(1).unwrap();
    assert_eq!(log.end(), 70);
}

/// Zeroes before old commits would look like damage to `corelane dump`.
#[test]
fn a_start_leaves_the_commits_in_its_spare_journal_files_alone() {
    let mut log = Fixture::new();
    log.append(3, 10);
    log.machine.stop();
    let journals = |log: &Fixture| {
        let paths = log.machine.disk.files("/journal").into_keys();
        paths.map(|path| log.machine.disk.contents(path)).collect::<Vec<_>>()
    };
    let before = journals(&log);
    log.machine.start(1).unwrap();
    log.machine.settle();
    assert!(journals(&log) == before);
}

#[test]
fn a_busy_shard_zeroes_its_next_journal_file_just_ahead_of_its_commits() {
    let mut log = Fixture::new();
    let lengths = |machine: &Machine| Vec::from_iter(machine.disk.files("/journal").into_values());
    log.machine.settle();
    let whole = lengths(&log.machine)[1];
    let commit_until = |log: &mut Fixture, holds: &dyn Fn(Vec<u64>) -> bool| {
        let commit = |_: &usize| {
            log.append(1, 100);
            holds(lengths(&log.machine))
        };
        (1..100).find(commit).expect("the zeroing goes on")
    };
    log.append(1, 100);
    log.machine.tick(TICK);
    commit_until(&mut log, &|lengths| lengths.len() == 3);
    assert_eq!(lengths(&log.machine), [whole, whole, 32 << 10]);
    let commits = commit_until(&mut log, &|lengths| lengths[2] == 64 << 10);
    assert_eq!(commits, 5, "each takes a block");
    log.machine.tick_until(|machine| lengths(machine) == [whole; 3]);
}

#[test]
fn a_short_flush_interval_syncs_before_a_record_counts_as_stored() {
    let mut log = Fixture::new();
    log.configure(|settings| {
        (settings.flush_messages, settings.flush_interval) = (100, Some(std::time::Duration::ZERO));
    });
    log.append(1, 10);
    let end = log.end();
    log.machine.lose_power();
    log.machine.start(1).unwrap();
    assert_eq!((log.end(), log.machine.suspects.len()), (end, 0));
}

#[test]
fn a_relaxed_log_is_suspect_after_a_reboot_until_that_is_reported() {
    let mut log = Fixture::new();
    let suspects_after = |log: &mut Fixture, end: fn(&mut Machine)| {
        end(&mut log.machine);
        log.machine.start(1).unwrap();
        log.configure(|settings| settings.flush_messages = 100);
        log.append(1, 10);
        log.machine.suspects.len()
    };
    log.append(1, 10);
    assert_eq!(suspects_after(&mut log, Machine::lose_power), 0, "it always synced");
    assert_eq!(suspects_after(&mut log, Machine::crash), 0, "the machine stayed up");
    let stop_and_reboot = |machine: &mut Machine| {
        machine.stop();
        machine.lose_power();
    };
    assert_eq!(suspects_after(&mut log, stop_and_reboot), 0);
    assert_eq!(suspects_after(&mut log, Machine::lose_power), 1);
    assert_eq!(suspects_after(&mut log, Machine::stop), 1);
    log.find().0.store().clear_suspicion();
    assert_eq!(suspects_after(&mut log, Machine::stop), 0);
}

#[test]
fn a_checkpoint_waits_for_the_deletion_that_overtook_it() {
    let mut log = Fixture::new();
    let (shard, key) = log.find();
    log.append(1, 10);
    log.machine.disk.hold("t-0");
    log.machine.tick(Duration::from_secs(31));
    log.machine.settle();
    log.machine.disk.hold("journal");
    shard.store().delete(key);
    log.machine.disk.release("t-0");
    log.machine.settle();
    assert!(
        !log.machine
            .disk
            .files("/checkpoint")
            .contains_key(std::path::Path::new("/checkpoint/shard-0"))
    );
    log.machine.lose_power();
    log.machine.start(1).unwrap();
    assert_eq!(log.end(), 1);
}

#[test]
fn a_segment_stays_open_until_its_log_is_quiet() {
    let mut log = Fixture::new();
    let shard = log.machine.shards[0].clone();
    let other = shard.store().create(identity("other", 2, 0), LogSettings::default());
    log.machine.settle();
    log.wait(TICK);
    let (own, none) = (log.find().1, log.machine.disk.open_descriptors());
    let mut open_after_writing = |keys: &[LogKey]| {
        for &key in keys {
            shard.store().append(key, &batch(0, "news"), AppendOrigin::Client(LeaderEpoch(0)));
        }
        log.machine.settle();
        log.machine.tick(Duration::from_secs(31));
        log.machine.settle();
        log.machine.disk.open_descriptors() - none
    };
    let rounds: [&[LogKey]; 4] = [&[own, other], &[own, other], &[own], &[]];
    assert_eq!(rounds.map(&mut open_after_writing), [2, 2, 1, 0]);
}

#[test]
fn more_busy_logs_than_descriptors_are_all_flushed() {
    let mut machine = Machine::new(1);
    machine.start(1).unwrap();
    machine.disk.limit_descriptors(10);
    let logs: Vec<_> = (1..40).map(|n| identity(&format!("t{n}"), n, 0)).collect();
    for log in &logs {
        let mut store = machine.shards[0].store();
        let key = store.create(log.clone(), LogSettings::default());
        store.append(key, &batch(0, "value"), AppendOrigin::Client(LeaderEpoch(0)));
    }
    machine.stop();
    machine.disk.limit_descriptors(usize::MAX);
    machine.lose_power();
    machine.start(1).unwrap();
    for log in &logs {
        assert_eq!(crate::sim::values(&machine.read_all(log).unwrap()), ["value"]);
    }
}

#[test]
fn recovery_can_be_interrupted_while_a_newer_topic_takes_over_a_directory() {
    let mut log = Fixture::new();
    log.machine.stop();
    log.machine.start(2).unwrap();
    log.append(10, 1000);
    log.machine.checkpoint();
    log.append(1, 10);
    let newer = identity("t", 2, 1);
    log.machine.shards[1].store().create(newer.clone(), LogSettings::default());
    log.machine.settle();
    log.machine.crash();

    log.machine.disk.hold("base.new");
    log.machine.begin_recovery(2);
    log.machine.settle();
    log.machine.crash();
    log.machine.start(2).unwrap();
    assert!(log.machine.find(&log.identity).is_none() && log.machine.find(&newer).is_some());
}

#[test]
fn a_checkpoint_of_many_logs_syncs_every_segment_and_directory() {
    for seed in 0..8 {
        let mut machine = Machine::new(seed);
        machine.start(1).unwrap();
        let logs: Vec<_> = (1..80).map(|topic| identity(&format!("t{topic}"), topic, 0)).collect();
        for log in &logs {
            let mut store = machine.shards[0].store();
            let settings = LogSettings { segment_bytes: 100, ..LogSettings::default() };
            let key = store.create(log.clone(), settings);
            for value in ["closed", "active"] {
                store.append(key, &batch(0, value), AppendOrigin::Client(LeaderEpoch(1)));
            }
        }
        machine.checkpoint();
        machine.lose_power();
        machine.start(1).unwrap();
        for log in &logs {
            assert!(machine.read_all(log).unwrap().ends_with(b"active\0"), "{log}");
        }
    }
}
